//! Stopping a compilation, the interpreter or a call from another thread.
//!
//! Long loops pass a [`checkpoint`], which unwinds to [`Cancellation::watch`] once that has been
//! asked for. So no pass has to hand a token down, or an error up.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

thread_local! {
    static WATCHED: RefCell<Cancellation> = RefCell::default();
}

/// A request to stop, which clones share.
///
/// ```
/// # use opweld_ir::{Cancellation, checkpoint};
/// let cancellation = Cancellation::default();
/// assert_eq!(cancellation.watch(checkpoint), Some(()));
/// cancellation.cancel();
/// assert_eq!(cancellation.watch(checkpoint), None);
/// ```
#[derive(Debug, Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

/// What a checkpoint unwinds with.
struct Cancelled;

impl Cancellation {
    /// The one that this thread is watching, for the threads that help it.
    pub fn current() -> Self {
        WATCHED.with_borrow(Self::clone)
    }

    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Runs `work`, or gives `None` if that meets a checkpoint after [`Self::cancel`].
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let outer = WATCHED.replace(self.clone());
        let result = catch_unwind(AssertUnwindSafe(work));
        WATCHED.set(outer);
        match result {
            Ok(value) => Some(value),
            Err(payload) if payload.is::<Cancelled>() => None,
            Err(panic) => resume_unwind(panic),
        }
    }
}

/// Abandons this thread's work if it has been cancelled.
pub fn checkpoint() {
    if WATCHED.with_borrow(Cancellation::is_cancelled) {
        resume_unwind(Box::new(Cancelled));
    }
}
