//! Shows on stderr how far a long search has come.

use std::io::{self, IsTerminal};
use std::sync::Mutex;
use std::time::{Duration, Instant};

const WIDTH: usize = 24;

/// How often a log gets a line.
const PAUSE: Duration = Duration::from_secs(2);

/// A bar on a terminal, which is wiped when all is done, and otherwise a line now and then.
pub struct Progress {
    what: &'static str,
    shown: Mutex<Option<Instant>>,
}

impl Progress {
    pub fn new(what: &'static str) -> Self {
        Self { what, shown: Mutex::default() }
    }

    pub fn show(&self, done: usize, all: usize) {
        let text = format!("{} {done} of {all}", self.what);
        if io::stderr().is_terminal() {
            let bar = "=".repeat(WIDTH * done / all.max(1));
            return if done < all {
                eprint!("[{bar:WIDTH$}] {text}\x1b[K\r")
            } else {
                eprint!("\x1b[K")
            };
        }
        if let Ok(mut shown) = self.shown.lock()
            && shown.is_none_or(|shown| shown.elapsed() > PAUSE)
        {
            eprintln!("{text}");
            *shown = Some(Instant::now());
        }
    }
}
