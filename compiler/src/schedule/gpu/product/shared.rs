//! A tile of an operand in shared memory.

use opweld_ir::kernel::{BAND_BYTES, Pointer, SWIZZLE_ALIGNMENT, Scalar, Val};

use crate::schedule::emit::emitter::Emitter;
use crate::schedule::gpu::vectors::VECTOR_BYTES;

/// So many vectors cover all the banks once.
const BANK_VECTORS: i64 = 8;

/// A part that depends on the thread, and a constant that can go into the instruction.
pub(super) type Position<'b> = (Val<'b>, i64);

/// It lies the way that the operand does in memory. The vectors of each line are permuted, so that
/// those at one place in eight successive lines are in different banks.
#[derive(Clone, Copy)]
pub(super) struct SharedTile<'b> {
    start: Pointer<'b>,
    /// From there to the stage that is meant.
    offset: Val<'b>,
    /// The part of the depth that positions leave out.
    skipped: Val<'b>,
    pub of: Scalar,
    /// Its rows or columns, and its part of the axis that is summed over. Both are powers of two.
    pub outer: i64,
    pub depth: i64,
    /// Whether a line goes along that axis.
    pub is_along_depth: bool,
    /// The same, as the tile was filled. That decides how its vectors are permuted.
    was_along_depth: bool,
    /// Whether its elements are to be rounded to tf32 as they are read.
    pub is_unrounded: bool,
    /// Whether it lies in [bands](BAND_BYTES), as TMA writes it and a warpgroup reads it.
    pub is_banded: bool,
}

impl<'b> SharedTile<'b> {
    pub fn new(
        cx: &Emitter<'b>,
        of: Scalar,
        [outer, depth]: [i64; 2],
        is_along_depth: bool,
        stages: i64,
    ) -> Self {
        let start = cx.scratch(of, stages * outer * depth);
        Self {
            start,
            offset: cx.b.index(0),
            skipped: cx.b.index(0),
            of,
            outer,
            depth,
            is_along_depth,
            was_along_depth: is_along_depth,
            is_unrounded: false,
            is_banded: false,
        }
    }

    /// Its lines are whole bands long.
    pub fn banded(
        cx: &Emitter<'b>,
        of: Scalar,
        [outer, depth]: [i64; 2],
        is_along_depth: bool,
        stages: i64,
    ) -> Self {
        let start = cx.aligned_scratch(of, stages * outer * depth, SWIZZLE_ALIGNMENT);
        Self { start, is_banded: true, ..Self::new(cx, of, [outer, depth], is_along_depth, 0) }
    }

    /// The same memory, for a product that sums over its other axis.
    pub fn transposed(self) -> Self {
        Self { outer: self.depth, depth: self.outer, is_along_depth: !self.is_along_depth, ..self }
    }

    pub fn stage(self, number: Val<'b>) -> Self {
        Self { offset: number * (self.outer * self.depth), ..self }
    }

    /// From the start of one of so many equal steps along the depth.
    pub fn at_step(self, step: Val<'b>, steps: i64) -> Self {
        Self { skipped: step * (self.depth / steps), ..self }
    }

    /// The elements in a vector.
    pub fn lanes(self) -> i64 {
        VECTOR_BYTES / self.of.bytes() as i64
    }

    /// Puts a pair that is about the outer axis and the depth in the order of lines and places along
    /// them, or back.
    pub fn ordered<T>(self, [outer, depth]: [T; 2]) -> [T; 2] {
        if self.is_along_depth { [outer, depth] } else { [depth, outer] }
    }

    pub fn at(self, outer: Position<'b>, depth: Position<'b>) -> Pointer<'b> {
        let depth = (depth.0 + self.skipped, depth.1);
        let [line, place] = self.ordered([outer, depth]);
        let (near, far) =
            if self.is_banded { self.in_bands(line, place) } else { self.in_lines(line, place) };
        self.start.at(near).at(self.offset).at(far)
    }

    fn in_bands(self, line: Position<'b>, place: Position<'b>) -> Position<'b> {
        let [lines, _] = self.ordered([self.outer, self.depth]);
        let width = BAND_BYTES / self.of.bytes() as i64;
        let near_line = line.0 + line.1 % BANK_VECTORS;
        let near_place = place.0 + place.1 % width;
        let within = (near_place & (width - 1)) ^ ((near_line & (BANK_VECTORS - 1)) * self.lanes());
        let near = (near_place.floor_div(width) * lines + near_line) * width + within;
        let far = (place.1 / width * lines + line.1 - line.1 % BANK_VECTORS) * width;
        (near, far)
    }

    fn in_lines(self, line: Position<'b>, place: Position<'b>) -> Position<'b> {
        let [_, len] = self.ordered([self.outer, self.depth]);
        let vectors = (len / self.lanes()).clamp(1, BANK_VECTORS);
        let period = BANK_VECTORS * self.lanes();
        // The permutation repeats, so whole periods stay outside it.
        let lines = if !self.was_along_depth && self.of.bytes() == 1 {
            2 * BANK_VECTORS
        } else {
            BANK_VECTORS
        };
        let near_line = line.0 + line.1 % lines;
        let near_place = place.0 + place.1 % period;
        let far = (line.1 - line.1 % lines) * len + place.1 - place.1 % period;
        // Across the depth, tensor cores want two vectors of words from each of four lines, and
        // bytes from the first or last two of every four. Along it, words are stored a few
        // vectors to each of a few lines, which the bits' reversal spreads evenly.
        let twist = match self.of.bytes() {
            4 if !self.was_along_depth => near_line * 2,
            4 if vectors == BANK_VECTORS => {
                (near_line * 4) | (near_line & 2) | ((near_line >> 2) & 1)
            }
            1 if !self.was_along_depth => {
                ((near_line >> 2) * 2 + (near_line & 1)).floor_div(BANK_VECTORS / vectors)
            }
            _ => near_line.floor_div(BANK_VECTORS / vectors),
        };
        let near = near_line * len + (near_place ^ ((twist & (vectors - 1)) * self.lanes()));
        (near, far)
    }
}
