//! Shows on stderr how far a long search has come.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// How often a log gets a line.
const PAUSE: Duration = Duration::from_secs(2);

/// A bar on a terminal, which is wiped at the end, and otherwise a line now and then.
pub struct Progress {
    bar: ProgressBar,
    logged: Mutex<Option<Instant>>,
}

impl Progress {
    pub fn new(what: &'static str) -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {msg} {pos} of {len}");
        let bar = ProgressBar::no_length()
            .with_style(style.expect("the template is valid"))
            .with_message(what)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, logged: Mutex::default() }
    }

    pub fn show(&self, done: usize, all: usize) {
        self.bar.set_length(all as u64);
        self.bar.set_position(done as u64);
        if done == all {
            self.bar.finish_and_clear();
        }
        if self.bar.is_hidden()
            && let Ok(mut logged) = self.logged.lock()
            && logged.is_none_or(|logged| logged.elapsed() > PAUSE)
        {
            eprintln!("{} {done} of {all}", self.bar.message());
            *logged = Some(Instant::now());
        }
    }
}
