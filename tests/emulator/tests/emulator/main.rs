//! The emulator's checks and counts, on kernels that are written to trip them. Its arithmetic is
//! tested in `foreign/`, on what other compilers emit.

mod bench;
mod clusters;
mod faults;
mod mbarriers;
mod races;
mod tensors;
mod traffic;
mod warpgroups;
mod warps;
