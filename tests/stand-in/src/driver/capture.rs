//! Capturing a stream's work in a graph, and what is forbidden meanwhile.

use std::cell::Cell;

use super::context::current;
use super::error::{Code, Result};
use super::stream::{Stream, Work, is_default, new_handle, on};
use super::{Gpu, Handle, Out};

/// Of `CUstreamCaptureMode`. The mode between them is taken for the global one, which is stricter.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub struct Capture {
    pub number: Handle,
    work: Vec<Work>,
    is_relaxed: bool,
    is_spoilt: bool,
}

impl Capture {
    pub fn add(&mut self, work: Work) -> Result<()> {
        self.work.push(work);
        Code::CaptureInvalidated.unless(!self.is_spoilt)
    }
}

impl Gpu {
    /// Fails with `code` if any of the chosen streams is being captured. So does its capture, later.
    pub fn spoil_captures(
        &mut self,
        code: Code,
        is_chosen: impl Fn(Handle, &Stream) -> bool,
    ) -> Result<()> {
        let mut is_harmless = true;
        for (&handle, stream) in &mut self.streams {
            if is_chosen(handle, stream)
                && let Some(capture) = &mut stream.capture
            {
                capture.is_spoilt = true;
                is_harmless = false;
            }
        }
        code.unless(is_harmless)
    }

    pub fn refuse_if_captured(&mut self, stream: Handle) -> Result<()> {
        self.spoil_captures(Code::CaptureUnsupported, |own, _| own == stream)
    }

    /// For the calls that NVIDIA terms potentially unsafe during any capture, such as allocating.
    pub fn refuse_if_unsafe(&mut self) -> Result<()> {
        self.spoil_captures(Code::CaptureUnsupported, |_, stream| {
            MODE.get() != RELAXED && stream.capture.as_ref().is_some_and(|own| !own.is_relaxed)
        })
    }
}

export! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        // SAFETY: the caller passes a mode.
        unsafe { *mode = MODE.replace(*mode) };
        Ok(())
    }

    fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) {
        Code::CaptureUnsupported.unless(!is_default(stream))?;
        let mut gpu = on(stream)?;
        let capture = &mut gpu.stream(stream).capture;
        Code::IllegalState.unless(capture.is_none())?;
        let is_relaxed = mode == RELAXED;
        *capture = Some(Capture { number: new_handle(), work: Vec::new(), is_relaxed, is_spoilt: false });
        Ok(())
    }

    fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) {
        let mut gpu = on(stream)?;
        status.set(gpu.stream(stream).capture.as_ref().map_or(0, |own| 1 + u32::from(own.is_spoilt)))
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let mut gpu = on(stream)?;
        let capture = gpu.stream(stream).capture.take().ok_or(Code::IllegalState)?;
        Code::CaptureInvalidated.unless(!capture.is_spoilt)?;
        gpu.graphs.insert(capture.number, capture.work);
        graph.set(capture.number)
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        let graphs = &mut current()?.graphs;
        let handle = new_handle();
        graphs.insert(handle, graphs.get(&graph).ok_or(Code::InvalidValue)?.clone());
        executable.set(handle)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let mut gpu = on(stream)?;
        let work = gpu.graphs.get(&executable).ok_or(Code::InvalidValue)?.clone();
        work.into_iter().try_for_each(|work| gpu.queue(stream, work))
    }

    fn cuGraphDestroy(graph: Handle) {
        Code::InvalidValue.unless(current()?.graphs.remove(&graph).is_some())
    }

    fn cuGraphExecDestroy(executable: Handle) {
        Code::InvalidValue.unless(current()?.graphs.remove(&executable).is_some())
    }
}
