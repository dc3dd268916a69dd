//! How tensor copies and `wgmma` shuffle the 16-byte chunks of a row in shared memory, so that a
//! column lies in different banks. The pattern follows the address, not the start of the tile.

pub const CHUNK: usize = 16;
/// A matrix descriptor keeps only the bits of an address that are below this.
pub const DESCRIPTOR_REACH: u64 = 1 << 18;

/// Its value is the bytes of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swizzle {
    None = 16,
    Bytes32 = 32,
    Bytes64 = 64,
    Bytes128 = 128,
}

impl Swizzle {
    pub(crate) const ALL: [Self; 4] = [Self::None, Self::Bytes32, Self::Bytes64, Self::Bytes128];

    pub(crate) fn width(self) -> u64 {
        self as u64
    }

    /// XORs the bits that number a row's chunks with as many from bit 7 up.
    pub(crate) fn apply(self, address: u64) -> u64 {
        address ^ (address >> 3 & (self.width() - CHUNK as u64))
    }

    /// Swizzles whole rows that lie at `address`, or undoes that.
    pub(crate) fn permute(self, address: u64, bytes: &mut [u8]) {
        let (chunks, _) = bytes.as_chunks_mut::<CHUNK>();
        for index in 0..chunks.len() {
            let other = (self.apply(address + (index * CHUNK) as u64) - address) as usize / CHUNK;
            if index < other {
                chunks.swap(index, other);
            }
        }
    }
}
