//! Dense row-major tensors and the memory behind them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapMut;

use crate::{DType, Element, RunError};

/// A dense, row-major, little-endian array. Clones share their data, and `==` compares bits.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Owned(Arc<Buffer>),
    Shared(Bytes),
}

impl Tensor {
    /// Copies `values`, which must fill `shape`.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self, RunError> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        check_length(T::DTYPE, shape, bytes.len())?;
        Self::filled(T::DTYPE, shape, |data| data.copy_from_slice(bytes))
    }

    /// Shares `data`, which may be a vector or a mapped file and needs no alignment.
    pub fn from_bytes(
        dtype: DType,
        shape: &[usize],
        data: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self, RunError> {
        let data = Bytes::from_owner(data);
        check_length(dtype, shape, data.len())?;
        Ok(Self { dtype, shape: shape.to_vec(), data: Data::Shared(data) })
    }

    /// An error if there is no memory for it.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, RunError> {
        Self::filled(dtype, shape, |_| ())
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.bytes().len() / self.dtype.bytes()
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::Owned(buffer) => buffer,
            Data::Shared(bytes) => bytes,
        }
    }

    /// The elements, or `None` if they are not of type `T`.
    pub fn to_vec<T: Element>(&self) -> Option<Vec<T>> {
        if self.dtype == T::DTYPE { Some(self.elements().collect()) } else { None }
    }

    pub(crate) fn elements<T: Element>(&self) -> impl Iterator<Item = T> {
        self.bytes().chunks_exact(size_of::<T>()).map(T::read)
    }

    /// Zeros, which `fill` then writes over.
    pub fn filled(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Self, RunError> {
        let mut buffer = Buffer::snug(byte_length(dtype, shape)?)?;
        fill(&mut buffer);
        Ok(Self { dtype, shape: shape.to_vec(), data: Data::Owned(Arc::new(buffer)) })
    }

    /// The data, if no other tensor shares it.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.data {
            Data::Owned(buffer) => Arc::get_mut(buffer).map(|buffer| &mut **buffer),
            Data::Shared(_) => None,
        }
    }

    pub fn reshaped(&self, shape: &[usize]) -> Result<Self, RunError> {
        check_length(self.dtype, shape, self.bytes().len())?;
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }
}

/// An error if the tensor could never be allocated.
pub fn byte_length(dtype: DType, shape: &[usize]) -> Result<usize, RunError> {
    // Empty axes count as one, so that the strides of an empty tensor cannot overflow either.
    let bytes = shape.iter().try_fold(dtype.bytes(), |bytes, &size| bytes.checked_mul(size.max(1)));
    match bytes.filter(|&bytes| bytes < 1 << 60) {
        Some(bytes) => Ok(if shape.contains(&0) { 0 } else { bytes }),
        None => Err(RunError::Memory(format!("a tensor of type {dtype}{shape:?}"))),
    }
}

/// An error unless a tensor of this type takes `found` bytes.
pub fn check_length(dtype: DType, shape: &[usize], found: usize) -> Result<(), RunError> {
    match byte_length(dtype, shape)? {
        expected if expected == found => Ok(()),
        expected => Err(RunError::Data { ty: format!("{dtype}{shape:?}"), expected, found }),
    }
}

impl AsRef<[u8]> for Tensor {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (std::ptr::eq(self.bytes(), other.bytes()) || self.bytes() == other.bytes())
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    /// A prefix tells weights apart without reading them whole.
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape, &self.bytes()[..self.bytes().len().min(256)]).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// Zeroed bytes that start on a cache line, on huge pages if there are enough of them.
#[derive(Default)]
pub struct Buffer {
    memory: Memory,
    start: usize,
    len: usize,
}

enum Memory {
    Heap(Vec<u8>),
    Pages(MmapMut),
}

impl Default for Memory {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl Buffer {
    pub const ALIGNMENT: usize = 64;
    const HUGE_PAGE: usize = 2 << 20;

    pub fn zeroed(len: usize) -> Result<Self, RunError> {
        Self::new(len, len.saturating_add(Self::HUGE_PAGE - 1))
    }

    /// A model has many tensors, so a last huge page has to be nearly full.
    fn snug(len: usize) -> Result<Self, RunError> {
        Self::new(len, len.saturating_add(Self::HUGE_PAGE / 8))
    }

    /// The huge pages are those that end within `reach`.
    fn new(len: usize, reach: usize) -> Result<Self, RunError> {
        if len < Self::HUGE_PAGE / 4 {
            let heap = vec![0; len + Self::ALIGNMENT];
            let start = heap.as_ptr().align_offset(Self::ALIGNMENT);
            return Ok(Self { memory: Memory::Heap(heap), start, len });
        }
        let pages = MmapMut::map_anon(len.saturating_add(2 * Self::HUGE_PAGE))
            .map_err(|_| RunError::Memory(format!("{len} bytes")))?;
        let start = pages.as_ptr().align_offset(Self::HUGE_PAGE);
        // Only advice: without huge pages the memory works as well, if more slowly.
        #[cfg(target_os = "linux")]
        let _ =
            pages.advise_range(memmap2::Advice::HugePage, start, reach - reach % Self::HUGE_PAGE);
        Ok(Self { memory: Memory::Pages(pages), start, len })
    }
}

impl Deref for Buffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        let whole: &[u8] = match &self.memory {
            Memory::Heap(heap) => heap,
            Memory::Pages(pages) => pages,
        };
        &whole[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let whole: &mut [u8] = match &mut self.memory {
            Memory::Heap(heap) => heap,
            Memory::Pages(pages) => pages,
        };
        &mut whole[self.start..][..self.len]
    }
}
