//! The bytes of allocations and variables, and which of them have been written.

use std::ops::{Deref, DerefMut, Range};

use memmap2::{MmapMut, MmapOptions};

use super::order::History;
use crate::fault::{Result, ensure, fault};
use crate::traffic::Counts;

/// An allocation or a variable.
pub struct Region {
    pub name: String,
    pub start: u64,
    pub size: usize,
    /// A local variable has a copy for each thread, one after another.
    pub bytes: Zeros,
    /// 1 for each byte that has been written.
    pub written: Zeros,
    pub history: History,
    pub counts: Counts,
}

impl Region {
    pub fn new(name: String, start: u64, size: usize, copies: usize) -> Self {
        let bytes = Zeros::new(size * copies);
        let written = Zeros::new(size * copies);
        Self {
            name,
            start,
            size,
            bytes,
            written,
            history: History::default(),
            counts: Counts::default(),
        }
    }

    #[inline]
    pub fn is_written(&self, span: Range<usize>) -> bool {
        self.written[span].iter().fold(1, |all, &written| all & written) == 1
    }

    #[inline]
    pub fn read(&self, span: Range<usize>) -> Result<&[u8]> {
        if self.is_written(span.clone()) {
            return Ok(&self.bytes[span]);
        }
        let first = span.into_iter().find(|&byte| self.written[byte] == 0).unwrap_or(0) % self.size;
        Err(fault!(
            Uninitialised,
            "byte {first} of {} ({} bytes) was never written",
            self.name,
            self.size
        ))
    }

    #[inline]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self.written[offset..][..bytes.len()].fill(1);
    }
}

/// Zeroed pages that cost nothing until they are touched, so that any machine has room for a tensor
/// of gigabytes whose ends alone are used.
pub struct Zeros(MmapMut);

impl Zeros {
    fn new(len: usize) -> Self {
        Self(MmapOptions::new().len(len).no_reserve_swap().map_anon().expect("there are addresses"))
    }
}

impl Deref for Zeros {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Zeros {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// A state space: regions in the order of their addresses.
#[derive(Default)]
pub struct Regions(pub Vec<Region>);

impl Regions {
    /// Makes them as they were before anything was written.
    pub fn forget(&mut self) {
        for region in &mut self.0 {
            region.written.fill(0);
            region.history.forget();
        }
    }

    /// The region that holds all of some bytes, and where in it they are.
    #[inline]
    pub fn find(&self, address: u64, size: usize) -> Result<(usize, Range<usize>)> {
        let index = self.0.partition_point(|region| region.start <= address).saturating_sub(1);
        let Some(region) = self.0.get(index) else {
            return Err(fault!(OutOfBounds, "nothing is at address {address:#x}"));
        };
        let offset = address.wrapping_sub(region.start) as usize;
        let fits = offset <= region.size && size <= region.size - offset;
        ensure!(fits, OutOfBounds, "{size} bytes at {}", self.describe(address));
        Ok((index, offset..offset + size))
    }

    #[cold]
    pub fn describe(&self, address: u64) -> String {
        let offset = |region: &Region| address.wrapping_sub(region.start) as i64;
        let distance =
            |region: &&Region| offset(region).abs_diff(offset(region).clamp(0, region.size as i64));
        self.0.iter().min_by_key(distance).map_or(format!("address {address:#x}"), |region| {
            format!("offset {} of {} ({} bytes)", offset(region), region.name, region.size)
        })
    }
}
