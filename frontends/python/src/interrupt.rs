//! Ctrl-C and cancellation while native code runs. Python handles a signal only when its main thread asks.

use std::cell::RefCell;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::{Cancelled, error};

/// Asking takes the GIL, which a busy Python thread gives up only after 5 ms.
const PERIOD: Duration = Duration::from_millis(100);

/// As much as a main thread has, since the compiler recurses.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    /// Those whose `with` blocks this thread is in.
    static ENTERED: RefCell<Vec<opweld::Cancellation>> = const { RefCell::new(Vec::new()) };
}

/// Inside `with cancellation:`, calls and compiles raise `Cancelled` once any thread has cancelled it.
#[pyclass(frozen, module = "opweld")]
#[derive(Default)]
pub(crate) struct Cancellation(opweld::Cancellation);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        ENTERED.with_borrow_mut(|entered| entered.push(this.get().0.clone()));
        this
    }

    fn __exit__(&self, _kind: Bound<PyAny>, _error: Bound<PyAny>, _traceback: Bound<PyAny>) {
        ENTERED.with_borrow_mut(Vec::pop);
    }
}

fn check_cancellations() -> PyResult<()> {
    if ENTERED.with_borrow(|entered| entered.iter().any(opweld::Cancellation::is_cancelled)) {
        return Err(Cancelled::new_err("the work was cancelled"));
    }
    Ok(())
}

/// Runs the compiler or the interpreter on a thread of its own, while this one watches for signals.
pub(crate) fn cancellable<T: Send>(py: Python, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    check_cancellations()?;
    py.detach(|| {
        thread::scope(|scope| {
            let cancellation = opweld::Cancellation::default();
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
                signals =
                    check_cancellations().and_then(|()| Python::attach(|py| py.check_signals()));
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
    /// Whether the call has been cancelled, or a signal's handler has raised an exception.
    pub fn have_raised(&self) -> bool {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(cancelled) = check_cancellations() {
            *state = State::Raised(cancelled);
        }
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
