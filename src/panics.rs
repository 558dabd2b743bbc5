//! Turns panics into errors, without a word on the host's standard error.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::error::error;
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

/// [`contain`] on a thread of its own, for work that recurses: the caller's stack may be small.
pub(crate) fn with_stack<T: Send>(bytes: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("tenon-parse".into()).stack_size(bytes);
        let thread = thread.spawn_scoped(scope, || contain(work));
        let thread = thread.map_err(|cause| error!(OutOfMemory, "cannot start a thread: {cause}"))?;
        thread.join().unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
    })
}
