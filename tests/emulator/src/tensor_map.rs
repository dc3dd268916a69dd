//! What a tensor copy is told of its tensor. NVIDIA's encoding is secret, so this one is our own.

use std::ops::Range;

use crate::fault::{Result, ensure};
use crate::format::{Format, Rounding};
use crate::swizzle::{CHUNK, Swizzle};

/// Marks bytes as a map.
const MAGIC: u64 = u64::from_le_bytes(*b"tilemap!");

#[derive(Clone, Debug)]
pub struct TensorMap {
    pub address: u64,
    /// In bytes.
    pub element: u64,
    /// A load rounds f32s to tf32.
    pub rounds: bool,
    pub swizzle: Swizzle,
    /// Innermost first.
    pub axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub extent: u64,
    /// In bytes.
    pub stride: u64,
    /// A box spans so many elements, and holds one in each `step`.
    pub side: u64,
    pub step: u64,
}

/// The part of a box's row that is inside the tensor.
pub(crate) struct Row {
    address: u64,
    pub in_box: Range<usize>,
}

impl Row {
    pub fn span(&self) -> (u64, usize) {
        (self.address, self.in_box.len())
    }
}

impl Axis {
    fn count(&self) -> u64 {
        self.side.div_ceil(self.step)
    }
}

impl TensorMap {
    pub const SIZE: usize = 128;
    pub const ALIGNMENT: u64 = 64;

    /// Refuses what `cuTensorMapEncodeTiled` does, by the rules in `cuda.h`.
    pub fn encode(&self) -> Result<[u8; Self::SIZE]> {
        let Self { address, element, rounds, swizzle, ref axes } = *self;
        let rank = axes.len();
        ensure!((1..=5).contains(&rank), BadLaunch, "a tensor map cannot have {rank} axes");
        ensure!(address % 16 == 0, BadLaunch, "a tensor at {address:#x} is not aligned to 16");
        for (index, &Axis { extent, stride, side, step }) in axes.iter().enumerate() {
            ensure!((1..=1 << 31).contains(&extent), BadLaunch, "an extent cannot be {extent}");
            let is_sound = index == 0 || stride % 16 == 0 && stride < 1 << 40;
            ensure!(is_sound, BadLaunch, "a stride cannot be {stride} bytes");
            ensure!((1..=256).contains(&side), BadLaunch, "a box's side cannot be {side}");
            ensure!((1..=8).contains(&step), BadLaunch, "a step cannot be {step} elements");
        }
        let row = axes[0].side * element;
        let fits = swizzle == Swizzle::None || row <= swizzle.width();
        ensure!(row % 16 == 0 && fits, BadLaunch, "a box's row cannot be {row} bytes");

        let header = [rank as u8, element as u8, rounds.into(), swizzle as u8, 0, 0, 0, 0];
        let mut words = vec![MAGIC, u64::from_le_bytes(header), address];
        for Axis { extent, stride, side, step } in axes {
            words.extend([extent | side << 32 | step << 48, *stride]);
        }
        let mut bytes = [0; Self::SIZE];
        for (bytes, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = word.to_le_bytes();
        }
        Ok(bytes)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let [MAGIC, header, address, ref rest @ ..] = words[..] else { return None };
        let [rank, element, rounds, width, ..] = header.to_le_bytes();
        let axis = |&[sizes, stride]: &[u64; 2]| Axis {
            extent: sizes & 0xffff_ffff,
            stride,
            side: sizes >> 32 & 0xffff,
            step: sizes >> 48,
        };
        Some(Self {
            address,
            element: element.into(),
            rounds: rounds != 0,
            swizzle: Swizzle::ALL.into_iter().find(|&swizzle| swizzle as u8 == width)?,
            axes: rest.as_chunks().0.iter().take(rank.into()).map(axis).collect(),
        })
    }

    /// The innermost axis has no step.
    fn row_bytes(&self) -> usize {
        (self.axes[0].side * self.element) as usize
    }

    pub(crate) fn box_bytes(&self) -> usize {
        self.row_bytes() * self.axes[1..].iter().map(Axis::count).product::<u64>() as usize
    }

    /// Checks that a copy with these coordinates is one that a GPU would make.
    pub(crate) fn check(&self, corner: &[i64]) -> Result<()> {
        let rank = self.axes.len();
        ensure!(corner.len() == rank, Undefined, "the tensor map has {rank} axes");
        let offset = corner[0] * self.element as i64;
        ensure!(offset % CHUNK as i64 == 0, Misaligned, "a box starts {offset} bytes into a row");
        let is_whole = self.swizzle == Swizzle::None || self.row_bytes() == self.swizzle as usize;
        ensure!(is_whole, UnknownInstruction, "a row narrower than its swizzle is not emulated");
        Ok(())
    }

    /// Of the box that starts at `corner`.
    pub(crate) fn rows(&self, corner: &[i64]) -> Vec<Row> {
        let Axis { extent, side, .. } = self.axes[0];
        let first = corner[0].max(0);
        let end = (corner[0] + side as i64).min(extent as i64);
        if first >= end {
            return Vec::new();
        }
        let bytes = |elements: i64| elements as usize * self.element as usize;
        let address = self.address + bytes(first) as u64;
        let in_box = bytes(first - corner[0])..bytes(end - corner[0]);

        // Each further axis repeats the rows so far, at each of its indices that is inside.
        let mut rows = vec![Row { address, in_box }];
        let mut pitch = self.row_bytes();
        for (axis, &start) in self.axes.iter().zip(corner).skip(1) {
            let inner = std::mem::take(&mut rows);
            for position in 0..axis.count() {
                let index = start.wrapping_add_unsigned(position * axis.step) as u64;
                if index >= axis.extent {
                    continue;
                }
                let shift = position as usize * pitch;
                rows.extend(inner.iter().map(|Row { address, in_box }| Row {
                    address: address + index * axis.stride,
                    in_box: in_box.start + shift..in_box.end + shift,
                }));
            }
            pitch *= axis.count() as usize;
        }
        rows
    }

    pub(crate) fn round(&self, bytes: &mut [u8]) {
        if !self.rounds {
            return;
        }
        for word in bytes.as_chunks_mut().0 {
            let code = Format::TF32.encode(f32::from_le_bytes(*word).into(), Rounding::Nearest);
            *word = ((code as u32) << (32 - Format::TF32.bits())).to_le_bytes();
        }
    }
}
