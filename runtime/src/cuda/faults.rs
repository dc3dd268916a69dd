//! The words in which kernels report a bad index or divisor.
//!
//! They are in the host's memory, and only a kernel that fails touches them. So a call clears
//! nothing, copies nothing and waits for nothing, and the replays of a CUDA graph report too.

use std::sync::atomic::Ordering;

use opweld_ir::{Bindings, RunError};

use super::driver::{HostWords, Stream};
use crate::GpuError;
use crate::plan::Launch;

pub(super) struct Faults {
    words: HostWords,
    /// The first word of each launch.
    starts: Vec<usize>,
}

impl Faults {
    /// `None` if no launch can fail.
    pub fn new(stream: &Stream, launches: &[Launch]) -> Result<Option<Self>, GpuError> {
        let mut starts = Vec::new();
        let mut len = 0;
        for launch in launches {
            starts.push(len);
            len += launch.fault_words();
        }
        if len == 0 {
            return Ok(None);
        }
        Ok(Some(Self { words: stream.host_words(len)?, starts }))
    }

    pub fn address(&self, launch: usize) -> u64 {
        self.words.address + (self.starts[launch] * size_of::<u64>()) as u64
    }

    /// Whether a kernel has begun to report.
    pub fn any(&self) -> bool {
        self.words.get().iter().any(|word| word.load(Ordering::Relaxed) != 0)
    }

    /// The first launch's fault. All are then forgotten, so no kernel may be running.
    pub fn take(&self, launches: &[Launch], bindings: &Bindings) -> Result<(), RunError> {
        let words = self.words.get();
        let result = launches.iter().zip(&self.starts).try_for_each(|(launch, start)| {
            launch.check(|position| words[start + position].load(Ordering::Relaxed), bindings)
        });
        for word in words.iter() {
            word.store(0, Ordering::Relaxed);
        }
        result
    }
}
