//! The memory of the calls that bring none of their own.

use super::driver::{Event, Memory, Stream};
use crate::GpuError;

pub(super) struct Arena {
    memory: Option<Memory>,
    /// The end of the last call that used it, which may have been on another stream.
    released: Event,
}

impl Arena {
    pub fn new(stream: &Stream) -> Result<Self, GpuError> {
        Ok(Self { memory: None, released: stream.event()? })
    }

    /// The address of `len` bytes, for what is queued on `stream` until [`Self::release`].
    pub fn acquire(&mut self, stream: &Stream, len: usize) -> Result<u64, GpuError> {
        let memory = match self.memory.take() {
            Some(memory) if memory.len >= len => memory,
            // Growing waits for the GPU, so it doubles, unless there is no room for that.
            old => {
                let doubled = old.map_or(0, |old| 2 * old.len);
                stream.allocate(len.max(doubled)).or_else(|_| stream.allocate(len))?
            }
        };
        let address = self.memory.insert(memory).address;
        stream.wait_for(&self.released)?;
        Ok(address)
    }

    pub fn bytes(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.len)
    }

    /// Freeing waits for the GPU.
    pub fn free(&mut self) {
        self.memory = None;
    }

    pub fn release(&self, stream: &Stream) -> Result<(), GpuError> {
        stream.record(&self.released)
    }
}
