//! Opening a model's files, and decoding one as it is read.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use bytes::{Buf, Bytes};
use opweld_ir::{read_bytes, refuse_lfs_pointer};

pub(crate) fn open(path: &Path) -> io::Result<BufReader<File>> {
    // Opening a named pipe would block.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut reader = BufReader::new(File::open(path)?);
    refuse_lfs_pointer(reader.fill_buf()?)?;
    Ok(reader)
}

/// A file as the decoder's input. Each field of bytes goes to memory of its own, so the file is
/// never held whole, and a weight is freed as soon as the compiler has packed it.
///
/// A [`Buf`] cannot fail. After an error this one gives zeros, and [`FileBuf::finish`] the error.
pub(crate) struct FileBuf {
    reader: BufReader<File>,
    remaining: usize,
    error: Option<io::Error>,
}

impl FileBuf {
    pub fn new(reader: BufReader<File>) -> io::Result<Self> {
        let remaining = reader.get_ref().metadata()?.len() as usize;
        let mut file = Self { reader, remaining, error: None };
        file.refill();
        Ok(file)
    }

    pub fn finish(self) -> io::Result<()> {
        self.error.map_or(Ok(()), Err)
    }

    /// A chunk may be empty only at the end.
    fn refill(&mut self) {
        if self.remaining == 0 || self.error.is_some() {
            return;
        }
        self.error = match self.reader.fill_buf() {
            Ok([]) => Some(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => None,
            Err(error) => Some(error),
        };
    }
}

impl Buf for FileBuf {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn chunk(&self) -> &[u8] {
        let buffered = if self.error.is_some() { &[0; 64] } else { self.reader.buffer() };
        &buffered[..buffered.len().min(self.remaining)]
    }

    fn advance(&mut self, count: usize) {
        self.remaining -= count;
        if let Err(error) = self.reader.seek_relative(count as i64) {
            self.error.get_or_insert(error);
        }
        self.refill();
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        self.remaining -= len;
        let bytes = read_bytes(&mut self.reader, len).unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            Bytes::new()
        });
        self.refill();
        bytes
    }
}
