//! Instructions for four warps at once: `wgmma` and `setmaxnreg`.
//!
//! A product has 64 rows, 16 for each warp. The first warp to run it reads and decodes what is in
//! shared memory, for all four. In each 8 columns, lane `4 * group + position` has four sums: of rows
//! `group` and `group + 8`, and columns `2 * position` and the next.

use std::array;
use std::sync::LazyLock;

use super::descriptor::{Descriptor, LINE, Line};
use super::matrix::truncate;
use crate::decoder::{Decoder, Fit, only_if, unknown};
use crate::fault::{Result, ensure};
use crate::flights::{Role, Uses};
use crate::format::Format;
use crate::kernel::{Members, Op};
use crate::memory::{Actor, Party};
use crate::syntax::Operand;
use crate::types::{Kind, Type};
use crate::warp::{Mask, Slot, Step, WARPGROUP};

const ROWS: usize = 64;
const ROWS_OF_WARP: usize = ROWS / WARPGROUP;
const DESCRIPTOR: Type = Type::untyped(64);

/// What the first warp of a warpgroup leaves for the rest.
#[derive(Clone, Default)]
pub struct Operands {
    /// How many warps have yet to run the product.
    awaited: usize,
    /// A's descriptor, B's, and whether the sums are kept.
    uniform: [u64; 3],
    /// By row and then by k. It is empty if A is in registers.
    left: Vec<f64>,
    /// By group of 8 columns and then by k.
    right: Vec<[f64; 8]>,
}

/// How a multiplicand's bytes are read.
#[derive(Clone, Copy)]
struct Factor {
    ty: Type,
    is_negated: bool,
    is_mn_major: bool,
}

enum Left {
    Registers(Vec<Slot>),
    Shared(Slot),
}

struct Product {
    columns: usize,
    depth: usize,
    sum: Type,
    saturates: bool,
    sums: Vec<Slot>,
    left: Left,
    right: Slot,
    accumulates: Slot,
    factors: [Factor; 2],
}

pub fn decode(d: &mut Decoder) -> Result<Op> {
    d.require(&["sync", "aligned"])?;
    d.needs_family(&[9])?;
    d.needs_views();
    d.names.layout.has_products = true;
    match d.one_of(&["fence", "commit_group", "wait_group", "mma_async"]).ok_or_else(unknown)? {
        "fence" => Ok(Op::collective(Members::Warpgroup, |step| {
            step.registers.flights.fence();
            Ok(())
        })),
        "commit_group" => Ok(Op::collective(Members::Warpgroup, |step| {
            let end = step.memory.clock.close(Actor::Products(step.warpgroup()));
            step.registers.flights.commit(end);
            Ok(())
        })),
        "wait_group" => {
            let latest = d.immediate()? as usize;
            Ok(Op::collective(Members::Warpgroup, move |step| {
                if let Some(end) = step.registers.flights.wait(latest) {
                    step.memory.clock.learn(Party::warp(step.warp), end);
                }
                Ok(())
            }))
        }
        _ => {
            let product = Product::decode(d)?;
            Ok(Op::collective(Members::Warpgroup, move |step| product.run(step)))
        }
    }
}

pub fn set_registers(d: &mut Decoder) -> Result<Op> {
    d.require(&["sync", "aligned", "u32"])?;
    d.needs_family(&[9, 10, 11, 12])?;
    let grows = d.choose(&[("inc", true), ("dec", false)]).ok_or_else(unknown)?;
    let count = d.immediate()?;
    let is_sound = (24..=256).contains(&count) && count % 8 == 0;
    ensure!(is_sound, Malformed, "a thread cannot have {count} registers");
    Ok(Op::SetRegisters { count: count as u32, grows })
}

/// The columns and the depth in `m64n128k16`.
fn shape(name: &str) -> Option<(usize, usize)> {
    let (columns, depth) = name.strip_prefix("m64n")?.split_once('k')?;
    Some((columns.parse().ok()?, depth.parse().ok()?))
}

/// An immediate that must be one of two values.
fn switch(d: &mut Decoder, off: i64, on: i64) -> Result<bool> {
    let value = d.immediate()? as i64;
    only_if(value == off || value == on)?;
    Ok(value == on)
}

impl Product {
    fn decode(d: &mut Decoder) -> Result<Self> {
        let (columns, depth) = d.modifier(shape).ok_or_else(unknown)?;
        let sum = d.ty()?;
        let types = [d.ty()?, d.ty()?];
        let is_integer = Some(sum) == Type::parse("s32");
        let saturates = is_integer && d.flag("satfinite");
        only_if(is_integer || Some(sum) == Type::parse("f32"))?;
        only_if(columns % 8 == 0 && (8..=256).contains(&columns))?;
        only_if(!is_integer || columns <= 32 || columns % 16 == 0)?;
        for ty in types {
            only_if(ty.count == 1 && depth * ty.bits as usize == 8 * LINE)?;
            only_if(match ty.kind {
                Kind::Signed | Kind::Unsigned => is_integer && ty.bits == 8,
                Kind::Float(Format::E4M3 | Format::E5M2) => !is_integer,
                Kind::Float(Format::F16 | Format::BF16 | Format::TF32) => {
                    !is_integer && types[0] == types[1]
                }
                _ => false,
            })?;
        }

        let sums = d.destinations(columns / 2, sum, Fit::Exact)?;
        let left = match d.peek() {
            Some(Operand::Vector(_)) => Left::Registers(d.sources(4, Type::WORD, Fit::Exact)?),
            _ => Left::Shared(d.source(DESCRIPTOR)?),
        };
        // Its matrices have rules of their own.
        d.uses = Uses::default();
        let right = d.source(DESCRIPTOR)?;
        let accumulates = d.source(Type::PREDICATE)?;
        let mut factors = types.map(|ty| Factor { ty, is_negated: false, is_mn_major: false });
        if !is_integer {
            factors[0].is_negated = switch(d, 1, -1)?;
            factors[1].is_negated = switch(d, 1, -1)?;
        }
        if types[0].bits == 16 {
            factors[0].is_mn_major = matches!(left, Left::Shared(_)) && switch(d, 0, 1)?;
            factors[1].is_mn_major = switch(d, 0, 1)?;
        }
        Ok(Self { columns, depth, sum, saturates, sums, left, right, accumulates, factors })
    }

    fn run(&self, step: &mut Step) -> Result<()> {
        self.claim_registers(step)?;
        let left = match self.left {
            Left::Registers(_) => 0,
            Left::Shared(descriptor) => step.uniform(descriptor, "a descriptor")?,
        };
        let right = step.uniform(self.right, "a descriptor")?;
        let uniform = [left, right, step.uniform(self.accumulates, "scale-d")?];

        let warpgroup = usize::from(step.warpgroup());
        let mut operands = std::mem::take(&mut step.operands[warpgroup]);
        if operands.awaited == 0 {
            operands = self.read_operands(step, uniform)?;
        }
        ensure!(
            operands.uniform == uniform,
            Divergence,
            "the warps of a warpgroup disagree on a descriptor or on scale-d"
        );
        let rows = match &self.left {
            Left::Registers(words) => &self.factors[0].numbers(&fragment(step, words)?)[..],
            Left::Shared(_) => {
                let size = ROWS_OF_WARP * self.depth;
                &operands.left[(step.warp - warpgroup) * size..][..size]
            }
        };
        self.multiply(step, rows, &operands.right, uniform[2] != 0)?;
        operands.awaited -= 1;
        step.operands[warpgroup] = operands;
        Ok(())
    }

    fn claim_registers(&self, step: &mut Step) -> Result<()> {
        let flights = &mut step.registers.flights;
        for (index, &slot) in (0..).zip(&self.sums) {
            let role = Role::Sum { columns: self.columns as u16, depth: self.depth as u16, index };
            flights.issue(slot, role)?;
        }
        if let Left::Registers(words) = &self.left {
            for &slot in words {
                flights.issue(slot, Role::Multiplicand)?;
            }
        }
        Ok(())
    }

    fn read_operands(&self, step: &mut Step, uniform: [u64; 3]) -> Result<Operands> {
        let warpgroup = step.warpgroup();
        let mut read = |side: usize, count: usize| -> Result<Vec<f64>> {
            let factor = self.factors[side];
            let descriptor = Descriptor::decode(uniform[side])?;
            Ok(factor.numbers(&descriptor.read(
                step.memory,
                warpgroup,
                count,
                factor.is_mn_major,
            )?))
        };
        let left = match self.left {
            Left::Registers(_) => Vec::new(),
            Left::Shared(_) => read(0, ROWS)?,
        };
        let depth = self.depth;
        let mut right = Vec::with_capacity(self.columns / 8 * depth);
        for group in read(1, self.columns)?.chunks(8 * depth) {
            right.extend((0..depth).map(|k| array::from_fn(|column| group[column * depth + k])));
        }
        Ok(Operands { awaited: WARPGROUP, uniform, left, right })
    }

    /// A warp's rows. As for `mma`, the products are added in f64 and then rounded toward zero.
    fn multiply(
        &self,
        step: &mut Step,
        left: &[f64],
        right: &[[f64; 8]],
        adds: bool,
    ) -> Result<()> {
        for (slots, right) in self.sums.chunks(4).zip(right.chunks(self.depth)) {
            let mut products = [[0.0; 32]; 4];
            for (row, left) in left.chunks(self.depth).enumerate() {
                let mut sums = [-0.0; 8];
                for (left, right) in left.iter().zip(right) {
                    for (sum, right) in sums.iter_mut().zip(right) {
                        *sum += left * right;
                    }
                }
                for (column, sum) in sums.into_iter().enumerate() {
                    products[row / 8 * 2 + column % 2][row % 8 * 4 + column / 2] = sum;
                }
            }
            for (&slot, products) in slots.iter().zip(&products) {
                let old = if adds { step.known(slot, "an accumulator")? } else { &[0; 32] };
                let totals = if self.sum.is_signed() {
                    array::from_fn(|lane| self.add_integers(old[lane], products[lane]))
                } else {
                    array::from_fn(|lane| truncate(Format::F32.decode(old[lane]) + products[lane]))
                };
                step.write(slot, &totals, Mask::MAX);
            }
        }
        Ok(())
    }

    fn add_integers(&self, old: u64, products: f64) -> u64 {
        let old = old as i32;
        let products = products as i32;
        let total =
            if self.saturates { old.saturating_add(products) } else { old.wrapping_add(products) };
        total as u64
    }
}

/// A warp's rows of A, which its registers hold as they do for `mma`.
fn fragment(step: &Step, words: &[Slot]) -> Result<[Line; ROWS_OF_WARP]> {
    let mut lines = [[0; LINE]; ROWS_OF_WARP];
    for (index, &slot) in words.iter().enumerate() {
        for (lane, &word) in step.known(slot, "part of a matrix")?.iter().enumerate() {
            let line = &mut lines[index % 2 * 8 + lane / 4];
            line.as_chunks_mut().0[index / 2 * 4 + lane % 4] = (word as u32).to_le_bytes();
        }
    }
    Ok(lines)
}

impl Factor {
    fn numbers(self, lines: &[Line]) -> Vec<f64> {
        static HALVES: LazyLock<Vec<f32>> =
            LazyLock::new(|| (0..1 << 16).map(|code| Format::F16.decode(code) as f32).collect());
        let bytes = lines.as_flattened();
        let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
        let words = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let mut numbers: Vec<f64> = match self.ty.format() {
            Some(Format::F16) => {
                let table = &HALVES[..];
                halves.map(|code| table[usize::from(code)].into()).collect()
            }
            Some(Format::BF16) => halves.map(|code| Format::BF16.decode(code.into())).collect(),
            // Tensor cores ignore the low bits of a tf32.
            Some(Format::TF32) => {
                words.map(|code| Format::TF32.decode((code >> 13).into())).collect()
            }
            Some(format) => bytes.iter().map(|&code| format.decode(code.into())).collect(),
            None => bytes.iter().map(|&code| self.ty.extend(code.into()) as i64 as f64).collect(),
        };
        if self.is_negated {
            numbers.iter_mut().for_each(|number| *number = -*number);
        }
        numbers
    }
}
