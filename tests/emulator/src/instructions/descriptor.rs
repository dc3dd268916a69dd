//! Where a multiplicand of `wgmma` lies in shared memory.
//!
//! A multiplicand is lines along K, of 32 bytes each: A's rows, or B's columns. It is stored in groups
//! of 8 rows of memory, each as wide as the swizzle, or 16 bytes with none.
//!
//! | Order | A row of memory holds | `stride` is between | `leading` is between |
//! |---|---|---|---|
//! | K-major | half a line | groups of 8 lines | the halves of a line |
//! | K-major, swizzled | a line, and more of K | groups of 8 lines | nothing |
//! | MN-major | one k of 8 lines | groups of 8 lines | groups of 8 k |
//! | MN-major, swizzled | one k of a band of lines | groups of 8 k | bands |

use crate::fault::{Result, ensure};
use crate::memory::Memory;
use crate::swizzle::{CHUNK, Swizzle};

pub const LINE: usize = 32;
pub type Line = [u8; LINE];

/// Only halves can be MN-major, so a line then has this many elements.
const DEPTH: usize = LINE / 2;
const FIELD: u64 = 0x3fff;
const BASE_OFFSET: u64 = 7 << 49;
const RESERVED: u64 = !(FIELD | FIELD << 16 | FIELD << 32 | BASE_OFFSET | 3 << 62);

/// Its distances are in bytes.
pub struct Descriptor {
    start: u64,
    leading: u64,
    stride: u64,
    swizzle: Swizzle,
}

impl Descriptor {
    pub fn decode(bits: u64) -> Result<Self> {
        ensure!(bits & RESERVED == 0, Undefined, "descriptor {bits:#x} sets reserved bits");
        let field = |shift: u32| (bits >> shift & FIELD) * CHUNK as u64;
        let modes = [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32];
        let swizzle = modes[(bits >> 62) as usize];
        let is_offset = swizzle != Swizzle::None && bits & BASE_OFFSET != 0;
        ensure!(!is_offset, UnknownInstruction, "a swizzle with a base offset is not emulated");
        let start = field(0);
        ensure!(
            swizzle.apply(start) == start,
            Misaligned,
            "a matrix at {start:#x} does not start in the first row of its swizzle's pattern"
        );
        Ok(Self { start, leading: field(16), stride: field(32), swizzle })
    }

    /// Of one half of a line.
    fn k_major(&self, line: u64, half: u64) -> u64 {
        let apart = if self.swizzle == Swizzle::None { self.leading } else { CHUNK as u64 };
        line / 8 * self.stride + line % 8 * self.swizzle.width() + half * apart
    }

    /// Of element `k` of a group of 8 lines.
    fn mn_major(&self, group: u64, k: u64) -> u64 {
        let width = self.swizzle.width();
        if self.swizzle == Swizzle::None {
            return group * self.stride + k / 8 * self.leading + k % 8 * width;
        }
        let across = group * CHUNK as u64;
        across / width * self.leading + across % width + k / 8 * self.stride + k % 8 * width
    }

    pub fn read(
        &self,
        memory: &mut Memory,
        warpgroup: u16,
        count: usize,
        is_mn_major: bool,
    ) -> Result<Vec<Line>> {
        let mut lines = vec![[0; LINE]; count];
        let chunks = 0..(count * LINE / CHUNK) as u64;
        let place = |offset| self.swizzle.apply(self.start + offset);
        if is_mn_major {
            let depth = DEPTH as u64;
            let addresses = chunks.map(|chunk| place(self.mn_major(chunk / depth, chunk % depth)));
            memory.read_operand(warpgroup, self.start, addresses, |chunk, bytes| {
                for (line, half) in lines[chunk / DEPTH * 8..].iter_mut().zip(bytes.chunks_exact(2))
                {
                    line[chunk % DEPTH * 2..][..2].copy_from_slice(half);
                }
            })?;
        } else {
            let addresses = chunks.map(|chunk| place(self.k_major(chunk / 2, chunk % 2)));
            memory.read_operand(warpgroup, self.start, addresses, |chunk, bytes| {
                lines.as_flattened_mut()[chunk * CHUNK..][..CHUNK].copy_from_slice(bytes);
            })?;
        }
        Ok(lines)
    }
}
