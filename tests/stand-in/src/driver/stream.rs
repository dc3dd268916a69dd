//! Streams, and the work that they take.

use std::collections::HashMap;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::capture::Capture;
use super::context::current;
use super::error::{Code, Result};
use super::launch::KernelCall;
use super::{Gpu, Handle, Out};

/// The handles below this are the default streams.
const FIRST_HANDLE: Handle = 3;

/// `CU_STREAM_NON_BLOCKING`.
const NON_BLOCKING: u32 = 1;

#[derive(Default)]
pub struct Stream {
    /// Whether it takes turns with the default stream.
    pub is_blocking: bool,
    /// How many pieces of work it has been given, and how many of them the host has waited for.
    pub queued: usize,
    pub awaited: usize,
    pub capture: Option<Capture>,
}

#[derive(Clone)]
pub enum Work {
    Launch(KernelCall),
    Copy { to: u64, from: u64, size: usize },
    Fill { to: u64, byte: u8, size: usize },
}

pub fn defaults() -> HashMap<Handle, Stream> {
    (0..FIRST_HANDLE).map(|handle| (handle, Stream::default())).collect()
}

pub fn is_default(stream: Handle) -> bool {
    stream < FIRST_HANDLE
}

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The current GPU, which must be the stream's.
pub fn on(stream: Handle) -> Result<MutexGuard<'static, Gpu>> {
    let mut gpu = current()?;
    Code::InvalidHandle.unless(gpu.streams.contains_key(&stream))?;
    if is_default(stream) {
        gpu.spoil_captures(Code::CaptureImplicit, |_, other| other.is_blocking)?;
    }
    Ok(gpu)
}

impl Gpu {
    pub fn stream(&mut self, handle: Handle) -> &mut Stream {
        self.streams.get_mut(&handle).expect("the handle has been checked")
    }

    /// Runs the work, unless the stream is being captured.
    pub fn queue(&mut self, stream: Handle, work: Work) -> Result<()> {
        if let Some(capture) = &mut self.stream(stream).capture {
            return capture.add(work);
        }
        self.stream(stream).queued += 1;
        match work {
            Work::Launch(call) => self.launch(&call, stream)?,
            Work::Copy { size: 0, .. } | Work::Fill { size: 0, .. } => {}
            Work::Copy { to, from, size } => {
                let bytes = self.device.read(from, size)?.to_vec();
                self.device.write(to, &bytes)?;
                self.log.copied += size;
            }
            Work::Fill { to, byte, size } => self.device.write(to, &vec![byte; size])?,
        }
        Ok(())
    }

    pub fn wait_for(&mut self, handle: Handle) -> Result<()> {
        self.refuse_if_captured(handle)?;
        self.refuse_if_unsafe()?;
        let stream = self.stream(handle);
        stream.awaited = stream.queued;
        self.log.waits += 1;
        self.show_mapped()
    }

    pub fn wait_for_all(&mut self) -> Result<()> {
        self.spoil_captures(Code::CaptureUnsupported, |_, _| true)?;
        for stream in self.streams.values_mut() {
            stream.awaited = stream.queued;
        }
        self.log.waits += 1;
        self.show_mapped()
    }
}

export! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        let handle = new_handle();
        let is_blocking = flags & NON_BLOCKING == 0;
        current()?.streams.insert(handle, Stream { is_blocking, ..Stream::default() });
        stream.set(handle)
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        let mut gpu = super::context::current_in_any_state()?;
        Code::InvalidHandle.unless(!is_default(stream) && gpu.streams.remove(&stream).is_some())
    }

    fn cuStreamSynchronize(stream: Handle) {
        on(stream)?.wait_for(stream)
    }

    fn cuStreamQuery(stream: Handle) {
        let mut gpu = on(stream)?;
        gpu.refuse_if_captured(stream)?;
        let Stream { queued, awaited, .. } = *gpu.stream(stream);
        Code::NotReady.unless(awaited == queued)
    }
}
