//! Streams and events, which have nothing to wait for, but do belong to a context.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use super::context::{current, current_context};
use super::error::{Code, Result};
use super::{Gpu, Handle, Out, lock};

/// The handles below this are the default streams.
const FIRST_HANDLE: Handle = 3;

/// Each one's context.
static STREAMS: Mutex<BTreeMap<Handle, Handle>> = Mutex::new(BTreeMap::new());
/// When each was recorded.
static EVENTS: Mutex<BTreeMap<Handle, Option<Instant>>> = Mutex::new(BTreeMap::new());

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_HANDLE);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The current GPU, which must be the stream's.
pub fn on(stream: Handle) -> Result<MutexGuard<'static, Gpu>> {
    let context = current_context()?;
    Code::InvalidHandle
        .unless(stream < FIRST_HANDLE || lock(&STREAMS).get(&stream) == Some(&context))?;
    current()
}

fn recorded(event: Handle) -> Result<Option<Instant>> {
    Ok(*lock(&EVENTS).get(&event).ok_or(Code::InvalidHandle)?)
}

export! {
    fn cuStreamCreate(stream: Out<Handle>, _flags: u32) {
        let handle = new_handle();
        lock(&STREAMS).insert(handle, current_context()?);
        stream.set(handle)
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        Code::InvalidHandle.unless(lock(&STREAMS).remove(&stream).is_some())
    }

    fn cuStreamSynchronize(stream: Handle) {
        on(stream).map(drop)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        recorded(event)?;
        on(stream).map(drop)
    }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) {
        current_context()?;
        let handle = new_handle();
        lock(&EVENTS).insert(handle, None);
        event.set(handle)
    }

    fn cuEventDestroy_v2(event: Handle) {
        Code::InvalidHandle.unless(lock(&EVENTS).remove(&event).is_some())
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        drop(on(stream)?);
        *lock(&EVENTS).get_mut(&event).ok_or(Code::InvalidHandle)? = Some(Instant::now());
        Ok(())
    }

    fn cuEventQuery(event: Handle) {
        recorded(event).map(drop)
    }

    fn cuEventSynchronize(event: Handle) {
        recorded(event).map(drop)
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        let (start, end) = recorded(start)?.zip(recorded(end)?).ok_or(Code::InvalidHandle)?;
        milliseconds.set((end - start).as_secs_f32() * 1e3)
    }
}
