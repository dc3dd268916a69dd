//! Reading weights into the process's own memory, where no later change to their file reaches them.

use std::io::{self, Read};

use bytes::Bytes;

use crate::{DType, Tensor};

/// The next `len` bytes, aligned as a tensor's are, in memory that is freed with them.
pub fn read_bytes(mut from: impl Read, len: usize) -> io::Result<Bytes> {
    let mut outcome = Ok(());
    let memory = Tensor::filled(DType::U8, &[len], |bytes| outcome = from.read_exact(bytes))
        .map_err(|error| io::Error::new(io::ErrorKind::OutOfMemory, error))?;
    outcome?;
    Ok(Bytes::from_owner(memory))
}
