//! The few lines of text that a clone without Git LFS has in place of each large file.

use std::io;

/// `start` is a file, or at least its first line.
pub fn refuse_lfs_pointer(start: &[u8]) -> io::Result<()> {
    if start.starts_with(b"version https://git-lfs.github.com/spec/") {
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it is a Git LFS pointer, not the file that it stands for; run `git lfs pull`",
        ))
    } else {
        Ok(())
    }
}
