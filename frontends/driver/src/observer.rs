//! What a request has to say while it runs.

use std::sync::Once;

use crate::progress::Progress;

/// By default it hears nothing.
pub trait Observer: Send + Sync {
    /// One line, such as a warning or what a search has found.
    fn notice(&self, _message: &str) {}

    /// That the cache is not used, and why. Every request that would use it says so.
    fn unused_cache(&self, _message: &str) {}

    /// Starts a long search. What it gives is called with the steps that are done, and all there are.
    fn progress(&self, _search: &'static str) -> Box<dyn Fn(usize, usize) + Send + Sync> {
        Box::new(|_, _| ())
    }
}

pub(crate) struct Silent;

impl Observer for Silent {}

/// Prints as the command does.
pub struct Stderr;

impl Observer for Stderr {
    fn notice(&self, message: &str) {
        eprintln!("{message}");
    }

    fn unused_cache(&self, message: &str) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| eprintln!("warning: {message}"));
    }

    fn progress(&self, search: &'static str) -> Box<dyn Fn(usize, usize) + Send + Sync> {
        let bar = Progress::new(search);
        Box::new(move |done, all| bar.show(done, all))
    }
}
