//! Allocations, copies and fills.

use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use super::context::{current, current_in_any_state};
use super::error::{Code, Result};
use super::stream::{Work, on};
use super::{Gpu, Handle, Out};

const DEFAULT_STREAM: Handle = 0;

/// Memory of the host that kernels can reach, through a twin on the device.
pub struct Mapped {
    host: Box<[AtomicU64]>,
    /// What the host had there when the two were last made alike.
    seen: Vec<u64>,
    address: u64,
}

impl Gpu {
    /// Shows kernels what the host has written to mapped memory.
    pub fn update_mapped(&mut self) -> Result<()> {
        for Mapped { host, seen, address } in &mut self.mapped {
            for (address, (word, seen)) in (*address..).step_by(8).zip(host.iter().zip(seen)) {
                let word = word.load(Ordering::Relaxed);
                if std::mem::replace(seen, word) != word {
                    self.device.write(address, &word.to_le_bytes())?;
                }
            }
        }
        Ok(())
    }

    /// Shows the host what kernels have written there.
    pub fn show_mapped(&mut self) -> Result<()> {
        self.update_mapped()?;
        for Mapped { host, seen, address } in &mut self.mapped {
            let (words, _) = self.device.read(*address, 8 * host.len())?.as_chunks();
            for (&bytes, (word, seen)) in words.iter().zip(host.iter().zip(seen)) {
                *seen = u64::from_le_bytes(bytes);
                word.store(*seen, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    fn allocate(&mut self, size: usize) -> Result<u64> {
        Code::InvalidValue.unless(size > 0)?;
        let address = self.device.allocate(size)?;
        self.log.allocations += 1;
        Ok(address)
    }

    fn mapped_at(&self, host: *const AtomicU64) -> Result<usize> {
        Ok(self
            .mapped
            .iter()
            .position(|own| own.host.as_ptr() == host)
            .ok_or(Code::InvalidValue)?)
    }
}

/// # Safety
/// `from` has `size` bytes.
unsafe fn upload(to: u64, from: *const u8, size: usize, stream: Handle) -> Result<()> {
    let mut gpu = on(stream)?;
    gpu.refuse_if_captured(stream)?;
    if size > 0 {
        // SAFETY: the caller's promise.
        gpu.device.write(to, unsafe { slice::from_raw_parts(from, size) })?;
    }
    gpu.log.uploaded += size;
    Ok(())
}

/// # Safety
/// `to` has room for `size` bytes.
unsafe fn download(to: *mut u8, from: u64, size: usize, stream: Handle) -> Result<()> {
    let mut gpu = on(stream)?;
    // A copy to pageable memory returns only once it is done.
    gpu.wait_for(stream)?;
    if size > 0 {
        let bytes = gpu.device.read(from, size)?;
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), size) };
    }
    gpu.log.downloaded += size;
    Ok(())
}

fn copy(to: u64, from: u64, size: usize, stream: Handle) -> Result<()> {
    on(stream)?.queue(stream, Work::Copy { to, from, size })
}

fn fill(to: u64, byte: u8, size: usize, stream: Handle) -> Result<()> {
    on(stream)?.queue(stream, Work::Fill { to, byte, size })
}

export! {
    fn cuMemAlloc_v2(address: Out<u64>, size: usize) {
        let mut gpu = current()?;
        gpu.refuse_if_unsafe()?;
        address.set(gpu.allocate(size)?)
    }

    fn cuMemFree_v2(address: u64) {
        let mut gpu = current_in_any_state()?;
        gpu.refuse_if_unsafe()?;
        Code::InvalidValue.unless(address == 0 || gpu.device.free(address).is_ok())
    }

    fn cuMemAllocAsync(address: Out<u64>, size: usize, stream: Handle) {
        address.set(on(stream)?.allocate(size)?)
    }

    fn cuMemFreeAsync(address: u64, stream: Handle) {
        let mut gpu = on(stream)?;
        // A graph has the same address at each replay, so its memory stays.
        let is_captured = gpu.stream(stream).capture.is_some();
        Code::InvalidValue.unless(is_captured || gpu.device.free(address).is_ok())
    }

    fn cuMemHostAlloc(start: Out<*const AtomicU64>, size: usize, _flags: u32) {
        const RUBBISH: u64 = 0x5555_5555_5555_5555;
        let mut gpu = current()?;
        gpu.refuse_if_unsafe()?;
        let words = size.div_ceil(8);
        let host: Box<[_]> = (0..words).map(|_| AtomicU64::new(RUBBISH)).collect();
        let address = gpu.device.allocate(8 * words)?;
        start.set(host.as_ptr())?;
        gpu.mapped.push(Mapped { host, seen: vec![!RUBBISH; words], address });
        gpu.update_mapped()
    }

    fn cuMemHostGetDevicePointer_v2(address: Out<u64>, start: *const AtomicU64, _flags: u32) {
        let gpu = current()?;
        address.set(gpu.mapped[gpu.mapped_at(start)?].address)
    }

    fn cuMemFreeHost(start: *const AtomicU64) {
        let mut gpu = current_in_any_state()?;
        let position = gpu.mapped_at(start)?;
        let address = gpu.mapped.remove(position).address;
        Ok(gpu.device.free(address)?)
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let device = &current()?.device;
        free.set(device.free_bytes())?;
        total.set(device.model.memory)
    }

    fn cuMemcpyHtoD_v2(to: u64, from: *const u8, size: usize) {
        // SAFETY: the driver asks the same of its caller.
        unsafe { upload(to, from, size, DEFAULT_STREAM) }
    }

    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, size: usize, stream: Handle) {
        // SAFETY: the driver asks the same of its caller.
        unsafe { upload(to, from, size, stream) }
    }

    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, size: usize) {
        // SAFETY: the driver asks the same of its caller.
        unsafe { download(to, from, size, DEFAULT_STREAM) }
    }

    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: Handle) {
        // SAFETY: the driver asks the same of its caller.
        unsafe { download(to, from, size, stream) }
    }

    fn cuMemcpyDtoD_v2(to: u64, from: u64, size: usize) {
        copy(to, from, size, DEFAULT_STREAM)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: Handle) {
        copy(to, from, size, stream)
    }

    fn cuMemsetD8_v2(to: u64, byte: u8, size: usize) {
        fill(to, byte, size, DEFAULT_STREAM)
    }

    fn cuMemsetD8Async(to: u64, byte: u8, size: usize, stream: Handle) {
        fill(to, byte, size, stream)
    }
}
