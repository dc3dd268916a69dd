//! Ctrl-C while native code runs. Python handles a signal only when its main thread asks.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use opweld_ir::Cancellation;
use pyo3::prelude::*;

use crate::error;

/// Asking takes the GIL, which a busy Python thread gives up only after 5 ms.
const PERIOD: Duration = Duration::from_millis(100);

/// As much as a main thread has, since the compiler recurses.
const STACK_BYTES: usize = 8 << 20;

/// Runs the compiler or the interpreter on a thread of its own, while this one watches for signals.
pub(crate) fn cancellable<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    py.detach(|| {
        thread::scope(|scope| {
            let cancellation = Cancellation::default();
            let watched = cancellation.clone();
            let (running, ended) = channel::<()>();
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            let worker = builder.spawn_scoped(scope, move || {
                let _running = running;
                watched.watch(work)
            });
            let worker =
                worker.map_err(|cause| error(format!("cannot start a thread: {cause}")))?;

            let mut signals = Ok(());
            while signals.is_ok() && ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                signals = Python::attach(|py| py.check_signals());
            }
            cancellation.cancel();
            let result = worker.join();
            signals?;
            result.ok().flatten().ok_or_else(|| error("opweld failed, by a fault of its own"))
        })
    })
}

/// Watches for signals between the pieces of a compiled call.
#[derive(Default)]
pub(crate) struct Signals(Mutex<State>);

#[derive(Default)]
enum State {
    #[default]
    Starting,
    AskedAt(Instant),
    Raised(PyErr),
}

impl Signals {
    /// Whether a signal's handler has raised an exception.
    pub fn have_raised(&self) -> bool {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match *state {
            State::Starting => *state = State::AskedAt(Instant::now()),
            State::AskedAt(time) if time.elapsed() > PERIOD => {
                *state = match Python::attach(|py| py.check_signals()) {
                    Ok(()) => State::AskedAt(Instant::now()),
                    Err(raised) => State::Raised(raised),
                }
            }
            State::AskedAt(_) | State::Raised(_) => {}
        }
        matches!(*state, State::Raised(_))
    }

    pub fn into_result(self) -> PyResult<()> {
        match self.0.into_inner().unwrap_or_else(PoisonError::into_inner) {
            State::Raised(raised) => Err(raised),
            _ => Ok(()),
        }
    }
}
