//! Turns panics into errors, without a word on the host's standard error.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::{Error, Result};

thread_local! {
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`; a panic in it becomes an error. Panics anywhere else still reach the hook that the host had.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static CHAIN_HOOK: Once = Once::new();
    // The hook cannot be changed while a thread unwinds, as when a destructor frees a handle.
    if !std::thread::panicking() {
        CHAIN_HOOK.call_once(|| {
            let host_hook = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                if !CONTAINED.get() {
                    host_hook(info);
                }
            }));
        });
    }
    let outer = CONTAINED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CONTAINED.set(outer);
    outcome.unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
}
