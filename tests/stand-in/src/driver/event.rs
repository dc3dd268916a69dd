//! Events: points in a stream's work.

use std::time::Instant;

use super::context::{current, current_in_any_state};
use super::error::{Code, Result};
use super::stream::{new_handle, on};
use super::{Gpu, Handle, Out};

#[derive(Clone, Copy)]
pub enum Event {
    Unrecorded,
    /// After so many pieces of a stream's work.
    Recorded {
        stream: Handle,
        after: usize,
        time: Instant,
    },
    /// In the capture that has this number.
    Captured(Handle),
}

impl Gpu {
    fn event(&self, handle: Handle) -> Result<Event> {
        Ok(*self.events.get(&handle).ok_or(Code::InvalidHandle)?)
    }

    /// The stream that the host would have to wait for, if it has not yet.
    fn stream_before(&mut self, event: Handle) -> Result<Option<Handle>> {
        self.refuse_if_unsafe()?;
        match self.event(event)? {
            Event::Unrecorded => Ok(None),
            Event::Captured(_) => Err(Code::CapturedEvent.into()),
            Event::Recorded { stream, after, .. } => {
                let is_pending = self.streams.get(&stream).is_some_and(|own| own.awaited < after);
                Ok(is_pending.then_some(stream))
            }
        }
    }
}

export! {
    fn cuEventCreate(event: Out<Handle>, _flags: u32) {
        let handle = new_handle();
        current_in_any_state()?.events.insert(handle, Event::Unrecorded);
        event.set(handle)
    }

    fn cuEventDestroy_v2(event: Handle) {
        Code::InvalidHandle.unless(current_in_any_state()?.events.remove(&event).is_some())
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let mut gpu = on(stream)?;
        let own = gpu.stream(stream);
        let recorded = match &own.capture {
            Some(capture) => Event::Captured(capture.number),
            None => Event::Recorded { stream, after: own.queued, time: Instant::now() },
        };
        *gpu.events.get_mut(&event).ok_or(Code::InvalidHandle)? = recorded;
        Ok(())
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        let mut gpu = on(stream)?;
        let capture = gpu.stream(stream).capture.as_ref().map(|capture| capture.number);
        match (gpu.event(event)?, capture) {
            (Event::Unrecorded, _) | (Event::Recorded { .. }, None) => Ok(()),
            (Event::Captured(number), Some(own)) if number == own => Ok(()),
            // That would bring this stream into the capture, which is not emulated.
            (Event::Captured(_), None) => Err(Code::NotSupported.into()),
            (_, Some(_)) => gpu.spoil_captures(Code::CaptureIsolation, |own, _| own == stream),
        }
    }

    fn cuEventQuery(event: Handle) {
        Code::NotReady.unless(current()?.stream_before(event)?.is_none())
    }

    fn cuEventSynchronize(event: Handle) {
        let mut gpu = current()?;
        gpu.stream_before(event)?.map_or(Ok(()), |stream| gpu.wait_for(stream))
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        let mut gpu = current()?;
        let mut time = |event| {
            Code::NotReady.unless(gpu.stream_before(event)?.is_none())?;
            match gpu.event(event)? {
                Event::Recorded { time, .. } => Result::Ok(time),
                _ => Err(Code::InvalidHandle.into()),
            }
        };
        milliseconds.set((time(end)? - time(start)?).as_secs_f32() * 1e3)
    }
}
