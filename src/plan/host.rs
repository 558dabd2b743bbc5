//! The operation that shows a buffer's rows to code on the host.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::BufferId;
use crate::Result;

/// The hidden states of consecutive tokens of one sequence, as a stage sees them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Activations<'a> {
    /// A row for each token. What is written here is what the rest of the flow sees.
    pub rows: &'a mut [f32],
    /// The length of a row.
    pub width: usize,
    /// How many tokens of the sequence come before the first row.
    pub position: usize,
}

pub(crate) type Function = dyn Fn(Activations<'_>) -> Result<()> + Send + Sync;

/// What becomes of the rows. A *tap* is a list of floats that a call keeps for each of its sequences.
#[derive(Clone)]
pub(crate) enum Action {
    /// They are appended to the tap of this number.
    Capture(usize),
    /// They are replaced by the tap of this number.
    Fill(usize),
    Call(Arc<Function>),
}

impl fmt::Debug for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Capture(_) => "capture",
            Self::Fill(_) => "fill",
            Self::Call(_) => "call",
        })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Visit {
    pub name: String,
    pub buffer: BufferId,
    pub columns: Range<usize>,
    pub action: Action,
}

impl Visit {
    /// Whether the rows must be copied back.
    pub fn writes(&self) -> bool {
        !matches!(self.action, Action::Capture(_))
    }
}
