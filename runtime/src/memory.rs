//! Memory on the host or on a GPU, for the values that pass between a flow's parts or a session's calls.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::LazyLock;

use opweld_ir::{Buffer, DType, RunError, Tensor, byte_length};

use crate::cuda::{self, Stream};

type Result<T = ()> = std::result::Result<T, RunError>;

/// Sizes from data can be anything, so those on the host may hold half of the machine's memory at most.
static MOST_BYTES: LazyLock<usize> = LazyLock::new(|| machine_bytes() / 2);

#[cfg(target_os = "linux")]
fn machine_bytes() -> usize {
    let info = rustix::system::sysinfo();
    let installed = info.totalram as usize * info.mem_unit as usize;
    let allowed = std::fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    installed.min(allowed.trim().parse().unwrap_or(usize::MAX))
}

#[cfg(not(target_os = "linux"))]
fn machine_bytes() -> usize {
    usize::MAX
}

/// A tensor in memory that something else owns.
#[derive(Clone)]
pub(crate) struct Held {
    pub address: u64,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Held {
    pub fn bytes(&self) -> Result<usize> {
        byte_length(self.dtype, &self.shape)
    }
}

/// Memory that is kept from call to call, and only grows.
#[derive(Default)]
pub(crate) enum Store {
    #[default]
    Empty,
    Host(Buffer),
    Gpu(cuda::Memory),
}

impl Store {
    pub fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Host(buffer) => buffer.len(),
            Self::Gpu(memory) => memory.len,
        }
    }

    pub fn address(&mut self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Host(buffer) => buffer.as_mut_ptr().expose_provenance() as u64,
            Self::Gpu(memory) => memory.address,
        }
    }
}

/// Where the values are. On a GPU, all that it does is queued on one stream.
pub(crate) struct Side<'a> {
    pub stream: Option<(Stream<'a>, usize)>,
    /// The bytes of all the stores.
    pub total: usize,
    /// The most that the module's owner allows.
    pub limit: Option<usize>,
}

impl Side<'_> {
    /// Makes room for `len` bytes. If the store has to grow, what it held is lost.
    pub fn reserve(&mut self, store: &mut Store, len: usize) -> Result<u64> {
        if store.len() < len {
            self.release(std::mem::take(store));
            self.check_room(len)?;
            *store = match &self.stream {
                Some((stream, _)) => Store::Gpu(stream.allocate(len)?),
                None => Store::Host(Buffer::zeroed(len)?),
            };
            self.total += len;
        }
        Ok(store.address())
    }

    /// Until a GPU has done all that is queued.
    pub fn wait(&self) -> Result {
        self.stream.iter().try_for_each(|(stream, _)| Ok(stream.synchronize()?))
    }

    pub fn release(&mut self, store: Store) {
        self.total -= store.len();
    }

    /// A GPU refuses by itself what it has no room for.
    pub fn check_room(&self, len: usize) -> Result {
        let wanted = self.total.saturating_add(len);
        RunError::check_limit(wanted, self.limit)?;
        if self.stream.is_none() && wanted > *MOST_BYTES {
            return Err(RunError::Memory(format!(
                "{wanted} bytes for sizes that depend on data, where the limit is half of the machine's memory"
            )));
        }
        Ok(())
    }

    /// # Safety
    /// Both addresses have `len` bytes on this side, which do not overlap.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result {
        // SAFETY: the caller's.
        unsafe {
            match &self.stream {
                Some((stream, _)) => Ok(stream.copy(to, from, len)?),
                None => self.write(to, with_exposed_provenance(from as usize), len),
            }
        }
    }

    /// From the host. It waits for a GPU.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn write(&self, to: u64, from: *const u8, len: usize) -> Result {
        // SAFETY: the caller's.
        unsafe {
            match &self.stream {
                _ if len == 0 => {}
                Some((stream, _)) => stream.upload(to, from, len).and(stream.synchronize())?,
                None => from.copy_to_nonoverlapping(with_exposed_provenance_mut(to as usize), len),
            }
        }
        Ok(())
    }

    /// To the host. It waits for a GPU.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn read(&self, to: *mut u8, from: u64, len: usize) -> Result {
        // SAFETY: the caller's.
        unsafe {
            match &self.stream {
                _ if len == 0 => {}
                Some((stream, _)) => stream.download(to, from, len).and(stream.synchronize())?,
                None => to.copy_from_nonoverlapping(with_exposed_provenance(from as usize), len),
            }
        }
        Ok(())
    }

    /// # Safety
    /// The address has `len` bytes on this side.
    pub unsafe fn clear(&self, to: u64, len: usize) -> Result {
        // SAFETY: the caller's.
        unsafe {
            if self.stream.is_some() {
                return self.write(to, vec![0; len].as_ptr(), len);
            }
            with_exposed_provenance_mut::<u8>(to as usize).write_bytes(0, len);
        }
        Ok(())
    }

    /// A bool or an i64.
    ///
    /// # Safety
    /// The value is alive on this side.
    pub unsafe fn scalar(&self, value: &Held) -> Result<i64> {
        let mut bytes = [0; size_of::<i64>()];
        // SAFETY: the caller's, and no element is wider.
        unsafe { self.read(bytes.as_mut_ptr(), value.address, value.dtype.bytes()) }?;
        Ok(i64::from_le_bytes(bytes))
    }

    /// # Safety
    /// As for [`Self::scalar`].
    pub unsafe fn tensor(&self, value: &Held) -> Result<Tensor> {
        let mut copied = Ok(());
        let tensor = Tensor::filled(value.dtype, &value.shape, |to| {
            // SAFETY: the caller's, and the tensor is as large.
            copied = unsafe { self.read(to.as_mut_ptr(), value.address, to.len()) };
        });
        copied.and(tensor)
    }
}
