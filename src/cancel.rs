//! Stops work from another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;
use crate::error::ensure;

/// A flag that any thread may raise, once. Clones share it.
#[derive(Debug, Clone, Default)]
pub struct Cancel {
    raised: Arc<AtomicBool>,
    /// Raising one of these counts too.
    others: Vec<Cancel>,
}

impl Cancel {
    pub(crate) fn any<'a>(flags: impl Iterator<Item = &'a Self>) -> Self {
        Self { others: flags.cloned().collect(), ..Self::default() }
    }

    /// Makes the calls that were given this flag fail with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled).
    pub fn cancel(&self) {
        self.raised.store(true, Ordering::Relaxed);
    }

    /// Whether it has been raised.
    pub fn is_cancelled(&self) -> bool {
        self.raised.load(Ordering::Relaxed) || self.others.iter().any(Self::is_cancelled)
    }

    /// Fails if it has been raised.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.is_cancelled(), Cancelled, "the call was cancelled");
        Ok(())
    }
}
