//! Machine code in executable memory.

use std::io;

use memmap2::{Mmap, MmapMut};

/// Copies code to the start of fresh pages, which are never writable and executable at once.
pub(crate) fn executable(image: &[u8]) -> io::Result<Mmap> {
    let mut pages = MmapMut::map_anon(image.len().max(1))?;
    pages[..image.len()].copy_from_slice(image);
    let pages = pages.make_exec()?;
    #[cfg(target_arch = "aarch64")]
    make_coherent(&pages);
    Ok(pages)
}

/// Makes this thread forget the instructions that it has fetched ahead, which may be those of a
/// module that was at the same address before.
pub(crate) fn refetch() {
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the barrier changes no state.
    unsafe {
        std::arch::asm!("isb", options(nostack, preserves_flags));
    }
}

/// AArch64 does not keep its instruction caches in step with its data caches.
#[cfg(target_arch = "aarch64")]
fn make_coherent(code: &[u8]) {
    use std::arch::asm;

    let geometry: u64;
    // SAFETY: Linux lets programs read the cache type register.
    unsafe { asm!("mrs {}, ctr_el0", out(reg) geometry, options(nomem, nostack, preserves_flags)) };
    let lines = |field: u32| code.chunks(4 << (geometry >> field & 0xf)).map(<[u8]>::as_ptr);
    // SAFETY: the lines are mapped and readable, and cleaning them changes none of their bytes.
    unsafe {
        for line in lines(16) {
            asm!("dc cvau, {}", in(reg) line, options(nostack));
        }
        asm!("dsb ish", options(nostack));
        for line in lines(0) {
            asm!("ic ivau, {}", in(reg) line, options(nostack));
        }
        asm!("dsb ish", options(nostack));
    }
}
