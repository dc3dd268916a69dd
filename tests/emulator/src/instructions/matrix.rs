//! Matrices that are spread over a warp. Lane `4 * group + position` holds part of row `group` of each
//! 8-row tile, in one word: the `position`th of the row's four.

use std::array;

use crate::decoder::{Decoder, Fit, only_if, unknown};
use crate::fault::{Result, ensure};
use crate::format::{self, Format};
use crate::kernel::{Members, Op};
use crate::memory::{Access, Actor, Request, Space, little_endian};
use crate::types::{Kind, Type};
use crate::warp::{Address, LANES, Lanes, Mask, Slot, Step};

const WORD: Type = Type::WORD;
const ROWS: usize = 16;
const COLUMNS: usize = 8;
const DEEPEST: usize = 32;

/// How `ldmatrix` and `stmatrix` move tiles of 8 by 8 halves.
#[derive(Clone, Copy)]
struct Tiles {
    count: usize,
    transposed: bool,
    space: Space,
}

impl Tiles {
    fn decode(d: &mut Decoder) -> Result<Self> {
        d.require(&["sync", "aligned", "m8n8", "b16"])?;
        let count = d.choose(&[("x1", 1), ("x2", 2), ("x4", 4)]).ok_or_else(unknown)?;
        Ok(Self { count, transposed: d.flag("trans"), space: d.space() })
    }

    /// Each tile's rows, which eight lanes in turn give the addresses of.
    fn rows(self, step: &Step, address: Address) -> Result<Vec<Request>> {
        let addresses = step.addresses(address, Mask::MAX >> (LANES - 8 * self.count))?;
        let row = |lane: usize| {
            let (space, address) = self.space.resolve(addresses[lane]);
            let is_shared = matches!(space, Space::Shared | Space::Cluster);
            ensure!(is_shared, Undefined, "a row is not in shared memory");
            Ok(step.request(lane, Space::Shared, address, 16))
        };
        (0..8 * self.count).map(row).collect()
    }

    /// The lane that holds an element, and the shift to it in that lane's word.
    fn holder(self, row: usize, column: usize) -> (usize, usize) {
        let (group, along) = if self.transposed { (column, row) } else { (row, column) };
        (4 * group + along / 2, 16 * (along % 2))
    }
}

pub fn load(d: &mut Decoder) -> Result<Op> {
    let tiles = Tiles::decode(d)?;
    let results = d.destinations(tiles.count, WORD, Fit::Exact)?;
    let address = d.address(tiles.space)?;
    Ok(Op::collective(Members::Warp, move |step| {
        for (rows, &result) in tiles.rows(step, address)?.chunks(8).zip(&results) {
            let mut words = [0; LANES];
            for (row, &request) in rows.iter().enumerate() {
                let bytes =
                    step.memory.load_as(request, Actor::Warp(step.warp as u16), Access::Read)?;
                for (column, half) in bytes.chunks(2).enumerate() {
                    let (lane, shift) = tiles.holder(row, column);
                    words[lane] |= little_endian(half) << shift;
                }
            }
            step.write(result, &words, Mask::MAX);
        }
        Ok(())
    }))
}

pub fn store(d: &mut Decoder) -> Result<Op> {
    d.needs(90)?;
    let tiles = Tiles::decode(d)?;
    let address = d.address(tiles.space)?;
    let sources = d.sources(tiles.count, WORD, Fit::Exact)?;
    Ok(Op::collective(Members::Warp, move |step| {
        for (rows, &source) in tiles.rows(step, address)?.chunks(8).zip(&sources) {
            let words = *step.known(source, "part of a matrix")?;
            for (row, &request) in rows.iter().enumerate() {
                let halves: [_; 8] = array::from_fn(|column| {
                    let (lane, shift) = tiles.holder(row, column);
                    ((words[lane] >> shift) as u16).to_le_bytes()
                });
                step.memory.store(request, halves.as_flattened(), &[true; 16])?;
            }
        }
        Ok(())
    }))
}

/// A multiplicand of `mma`, as lines along K: A's rows, or B's columns.
struct Fragment {
    ty: Type,
    words: Vec<Slot>,
    scales: Option<Scales>,
}

/// A register of E8M0 bytes, and the choice of a byte and of lanes in each group.
#[derive(Clone, Copy)]
struct Scales {
    bytes: Slot,
    byte: Slot,
    position: Slot,
}

impl Fragment {
    fn decode(d: &mut Decoder, ty: Type, lines: usize, depth: usize) -> Result<Self> {
        let count = lines * depth * ty.bits as usize / (32 * LANES);
        let words = d.sources(count, WORD, Fit::Exact)?;
        Ok(Self { ty, words, scales: None })
    }

    /// Tensor cores ignore the low bits of a tf32.
    fn number(&self, code: u64) -> f64 {
        match self.ty.format() {
            Some(format) => format.decode(code >> (self.ty.bits - format.bits())),
            None => self.ty.integer(code) as f64,
        }
    }

    /// The registers are tiles of 8 lines by 4 words, which go across the lines first, then along K.
    fn gather<const LINES: usize>(&self, step: &Step) -> Result<[[f64; LINES]; DEEPEST]> {
        let ty = self.ty;
        let per_word = 32 / ty.bits as usize;
        let tiles = LINES / 8;
        let mut matrix = [[0.0; LINES]; DEEPEST];
        for (index, &word) in self.words.iter().enumerate() {
            let first_line = index % tiles * 8;
            let first_word = index / tiles * 4;
            for (lane, &word) in step.known(word, "part of a matrix")?.iter().enumerate() {
                let line = first_line + lane / 4;
                let start = (first_word + lane % 4) * per_word;
                for element in 0..per_word {
                    matrix[start + element][line] = self.number(ty.element(word, element as u32));
                }
            }
        }
        if let Some(scales) = self.scales {
            for line in 0..LINES {
                let scale = scales.of_line(step, line, tiles)?;
                for across in matrix.iter_mut() {
                    across[line] *= scale;
                }
            }
        }
        Ok(matrix)
    }
}

impl Scales {
    fn decode(d: &mut Decoder) -> Result<Self> {
        let bytes = d.source(WORD)?;
        let selector = d.sources(2, Type::untyped(16), Fit::Exact)?;
        Ok(Self { bytes, byte: selector[0], position: selector[1] })
    }

    /// Consecutive lanes of a group, one for each tile of lines, hold the scales of the group's lines.
    fn of_line(self, step: &Step, line: usize, tiles: usize) -> Result<f64> {
        let uniform = |slot, limit: usize| {
            let values: &Lanes = step.known(slot, "a selector")?;
            let valid = values.iter().all(|&value| value == values[0] && value < limit as u64);
            ensure!(
                valid,
                Undefined,
                "a selector must be below {limit}, and the same in every lane"
            );
            Ok(values[0] as usize)
        };
        let lane = 4 * (line % 8) + tiles * uniform(self.position, 4 / tiles)? + line / 8;
        let bytes = step.known_in(self.bytes, 1 << lane, "a scale")?[lane].to_le_bytes();
        Ok(format::scale(bytes[uniform(self.byte, 4)?]))
    }
}

/// `mma` with f32 or s32 accumulators.
pub fn multiply(d: &mut Decoder) -> Result<Op> {
    d.require(&["sync", "aligned", "row", "col"])?;
    let depth = d
        .choose(&[("m16n8k4", 4), ("m16n8k8", 8), ("m16n8k16", 16), ("m16n8k32", DEEPEST)])
        .ok_or_else(unknown)?;
    let saturates = d.flag("satfinite");
    let result = d.ty()?;
    let left = d.ty()?;
    let right = d.ty()?;
    let addend = d.ty()?;
    let is_integer = Some(result) == Type::parse("s32");
    only_if(is_integer || result.format() == Some(Format::F32) && !saturates)?;
    only_if(result == addend && result.count * left.count * right.count == 1)?;
    only_if([128, 256].contains(&(depth as u32 * left.bits)))?;
    let is_byte = |ty: Type| matches!(ty.format(), Some(Format::E4M3 | Format::E5M2));
    let is_integer_byte =
        |ty: Type| ty.bits == 8 && matches!(ty.kind, Kind::Signed | Kind::Unsigned);
    match left.format() {
        _ if is_integer => {
            only_if(is_integer_byte(left) && is_integer_byte(right)).and(d.needs(80))?
        }
        Some(Format::TF32 | Format::F16 | Format::BF16) if left == right => d.needs(80)?,
        _ if is_byte(left) && is_byte(right) => d.needs(89)?,
        _ => return Err(unknown()),
    }
    let kind = d.one_of(&["kind::f8f6f4", "kind::mxf8f6f4"]);
    if kind.is_some() {
        only_if(depth == DEEPEST)?;
        d.needs_family(&[12])?;
    }

    let results = d.destinations(4, result, Fit::Exact)?;
    let mut left = Fragment::decode(d, left, ROWS, depth)?;
    let mut right = Fragment::decode(d, right, COLUMNS, depth)?;
    let addends = d.sources(4, addend, Fit::Exact)?;
    if kind == Some("kind::mxf8f6f4") {
        d.require(&["block_scale", "ue8m0"])?;
        d.flag("scale_vec::1X");
        (left.scales, right.scales) = (Some(Scales::decode(d)?), Some(Scales::decode(d)?));
    }

    Ok(Op::collective(Members::Warp, move |step| {
        let left = left.gather::<ROWS>(step)?;
        let right = right.gather::<COLUMNS>(step)?;
        let mut sums = [[-0.0; COLUMNS]; ROWS];
        for (left, right) in left.iter().zip(&right).take(depth) {
            for (sums, left) in sums.iter_mut().zip(left) {
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum += left * right;
                }
            }
        }
        let mut totals = [[0; LANES]; 4];
        for (index, (totals, &addend)) in totals.iter_mut().zip(&addends).enumerate() {
            let addends = step.known(addend, "an accumulator")?;
            *totals = array::from_fn(|lane| {
                let sum = sums[lane / 4 + 8 * (index / 2)][lane % 4 * 2 + index % 2];
                if !is_integer {
                    return truncate(sum + Format::F32.decode(addends[lane]));
                }
                let total = sum as i128 + result.integer(addends[lane]);
                u64::from(if saturates { result.clamp(total) } else { total } as u32)
            });
        }
        for (&result, totals) in results.iter().zip(&totals) {
            step.write(result, totals, Mask::MAX);
        }
        Ok(())
    }))
}

/// The ISA leaves the rounding of `mma` open, so it is given the less forgiving one: toward zero.
#[inline]
pub fn truncate(value: f64) -> u64 {
    let nearest = value as f32;
    let too_large = nearest.is_finite() && f64::from(nearest.abs()) > value.abs();
    u64::from(if value.is_nan() { u32::MAX >> 1 } else { nearest.to_bits() - u32::from(too_large) })
}
