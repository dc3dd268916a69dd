//! Mapped files of weights, which leave the process's memory once they have been copied or checked.

use std::fs::File;
use std::io;
use std::sync::{Arc, RwLock, Weak};

use bytes::Bytes;
use memmap2::Mmap;

/// It is never waited for, since after a fork its holder may no longer exist.
static FILES: RwLock<Vec<Weak<Mmap>>> = RwLock::new(Vec::new());

struct Mapping(Arc<Mmap>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// # Safety
///
/// The file must not change while its bytes are in use.
#[doc(hidden)]
pub unsafe fn map_file(file: &File) -> io::Result<Bytes> {
    // SAFETY: the caller's.
    let pages = Arc::new(unsafe { Mmap::map(file) }?);
    if let Ok(mut files) = FILES.try_write() {
        files.retain(|file| file.strong_count() > 0);
        files.push(Arc::downgrade(&pages));
    }
    Ok(Bytes::from_owner(Mapping(pages)))
}

/// Says that these bytes will not be read soon. They stay readable.
#[doc(hidden)]
pub fn set_aside(bytes: &[u8]) {
    let Ok(files) = FILES.try_read() else { return };
    let holds = |file: &Arc<Mmap>| file.as_ptr_range().contains(&bytes.as_ptr());
    if let Some(file) = files.iter().filter_map(Weak::upgrade).find(holds) {
        let start = bytes.as_ptr().addr() - file.as_ptr().addr();
        // SAFETY: the pages of a read-only mapping come back from the file as they were.
        #[cfg(unix)]
        let _ = unsafe {
            file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, bytes.len())
        };
    }
}
