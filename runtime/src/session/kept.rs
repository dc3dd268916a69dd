//! The memory of one piece of a session's state.

use opweld_ir::{DType, RunError, byte_length};

use crate::memory::{Side, Store};

type Result<T = ()> = std::result::Result<T, RunError>;

/// The least capacity of a cache, which spares a short sequence most of its copies.
const LEAST_CAPACITY: usize = 64;

/// The capacity that a cache gets for `len` entries. Doubling keeps the copies to a constant for each entry.
pub(super) fn capacity_for(len: usize, capacity: usize) -> usize {
    if len <= capacity { capacity } else { len.saturating_mul(2).max(LEAST_CAPACITY) }
}

pub(super) struct Kept {
    dtype: DType,
    /// For a cache that grows, this has its capacity.
    pub shape: Vec<usize>,
    /// How much of that is in use.
    pub len: usize,
    pub address: u64,
    store: Store,
    /// Where a step that replaces it writes.
    spare: Store,
}

impl Kept {
    pub fn zeros(side: &mut Side, dtype: DType, shape: Vec<usize>) -> Result<Self> {
        let mut store = Store::default();
        let bytes = byte_length(dtype, &shape)?;
        let address = side.reserve(&mut store, bytes)?;
        // The host's memory comes zeroed.
        if side.stream.is_some() {
            // SAFETY: the store has that many bytes.
            unsafe { side.clear(address, bytes) }?;
        }
        Ok(Self { dtype, shape, len: 0, address, store, spare: Store::default() })
    }

    pub fn release(self, side: &mut Side) {
        side.release(self.store);
        side.release(self.spare);
    }

    pub fn copy(&self, side: &mut Side) -> Result<Self> {
        let copy = Self::zeros(side, self.dtype, self.shape.clone())?;
        if let bytes @ 1.. = byte_length(self.dtype, &self.shape)? {
            // SAFETY: both have that many bytes.
            unsafe { side.copy(copy.address, self.address, bytes) }?;
        }
        Ok(Self { len: self.len, ..copy })
    }

    /// Where each sequence along `axis` starts, and the bytes of one of its entries.
    fn sequences(&self, axis: usize) -> (impl Iterator<Item = u64> + use<>, usize) {
        let entry = self.shape[axis + 1..].iter().product::<usize>() * self.dtype.bytes();
        let stride = self.shape[axis] * entry;
        let count = if stride == 0 { 0 } else { self.shape[..axis].iter().product() };
        let start = self.address;
        ((0..count).map(move |number| start + (number * stride) as u64), entry)
    }

    /// Makes room for `len` entries along `axis`.
    pub fn reserve(&mut self, side: &mut Side, axis: usize, len: usize) -> Result {
        if len <= self.shape[axis] {
            return Ok(());
        }
        let mut shape = self.shape.clone();
        shape[axis] = capacity_for(len, shape[axis]);
        let larger = Self { len: self.len, ..Self::zeros(side, self.dtype, shape)? };
        let (sources, entry) = self.sequences(axis);
        for (from, to) in sources.zip(larger.sequences(axis).0) {
            // SAFETY: each sequence of both has room for what is in use.
            unsafe { side.copy(to, from, self.len * entry) }?;
        }
        // A GPU must be done with the old memory.
        side.wait()?;
        std::mem::replace(self, larger).release(side);
        Ok(())
    }

    /// Leaves `len` entries in use, and zeroes those from there up to `written`.
    pub fn cut(&mut self, side: &Side, axis: usize, len: usize, written: usize) -> Result {
        let (sequences, entry) = self.sequences(axis);
        for start in sequences.filter(|_| len < written) {
            // SAFETY: no more is ever written than there is room for.
            unsafe { side.clear(start + (len * entry) as u64, (written - len) * entry) }?;
        }
        self.len = len;
        Ok(())
    }

    /// Memory for its next value, which [`Self::replace`] then takes.
    pub fn next(&mut self, side: &mut Side, shape: &[usize]) -> Result<u64> {
        side.reserve(&mut self.spare, byte_length(self.dtype, shape)?)
    }

    pub fn replace(&mut self, shape: &[usize]) {
        std::mem::swap(&mut self.store, &mut self.spare);
        self.address = self.store.address();
        self.shape = shape.to_vec();
    }
}
