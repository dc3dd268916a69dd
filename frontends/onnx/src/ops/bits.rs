//! Ops on the bits of integers. A shift is a product or a quotient by a power of two.

use opweld_ir::Binary::{And, Ge, Lt, Pow, Rem};
use opweld_ir::Unary::Not;
use opweld_ir::{DType, Op, Reduction, Size, Tensor, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{Node, missing};

pub(super) const OPS: Table = &[
    ("BitCast", One(bit_cast)),
    ("BitShift", One(shift)),
    ("Pack", One(pack)),
    ("Unpack", One(unpack)),
];

fn bit_cast(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let to = n.dtype("to")?.ok_or_else(|| missing("to"))?;
    if g.narrow(x).is_some() {
        refuse!("expected a type of 8 bits or more that opweld has");
    }
    let as_number = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    let x = g.cast(x, as_number(g.dtype(x)))?;
    let y = g.add(Op::Bitcast { to: as_number(to) }, &[x])?;
    g.cast(y, to)
}

fn shift(g: &mut Builder, n: &Node) -> Result<Value> {
    let is_left = n.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
    g.formula(n.inputs()?, |[x, by]| {
        let bits = (8 * x.dtype().bytes()) as f64;
        let is_within = by.binary(Ge, 0.0).binary(And, by.binary(Lt, bits));
        let factor = x.number(2.0).binary(Pow, by.only_if(is_within));
        if is_left {
            return (x * factor).only_if(is_within);
        }
        // The complement of a negative number is not negative, and shifts in what are ones to it.
        let is_negative = x.binary(Lt, 0.0);
        let shifted = (is_negative.select(x.map(Not), x) / factor).only_if(is_within);
        is_negative.select(shifted.map(Not), shifted)
    })
}

/// Codes below `radix` make numbers of `digits` digits, which take `width` bits each.
struct Packing {
    radix: u64,
    digits: i64,
    width: i64,
}

impl Packing {
    fn of(n: &Node) -> Result<Self> {
        let (radix, digits) = match n.int("bits")? {
            Some(bits @ 1..=8) => (1 << bits, 1),
            Some(other) => refuse!("expected 1 to 8 `bits`, but found {other}"),
            None => (n.positive("radix")?, n.positive("group_size")?),
        };
        let Some(values) = radix.checked_pow(digits.min(64) as u32).filter(|_| radix > 1) else {
            refuse!("expected groups of 1 to 63 bits, but found {digits} digits of radix {radix}");
        };
        Ok(Self { radix: radix as u64, digits, width: i64::from((values - 1).ilog2()) + 1 })
    }
}

fn powers(g: &mut Builder, radix: u64, count: i64) -> Result<Value> {
    let powers = Vec::from_iter((0..count as u32).map(|exponent| radix.pow(exponent)));
    Ok(g.graph.constant(Tensor::new(&[powers.len()], &powers)?))
}

/// Each number along the last axis becomes `count` digits, the least first. The first `len` are kept.
pub(super) fn digits(
    g: &mut Builder,
    x: Value,
    radix: u64,
    count: i64,
    len: Size,
) -> Result<Value> {
    let mut shape = g.shape_of_rank(x, 1)?;
    let last = shape.len() - 1;
    shape[last] = &shape[last] * count;
    let powers = powers(g, radix, count)?;
    let x = g.append_axes(x, 1)?;
    let all = g.formula([x, powers], |[x, power]| {
        (x / power.cast(x.dtype())).binary(Rem, radix as f64).reshape(shape)
    })?;
    g.slice(all, last, 0.into(), len, 1)
}

/// The reverse, with zeros for the digits that the last number lacks.
fn numbers(g: &mut Builder, digits: Value, radix: u64, count: i64) -> Result<Value> {
    let mut shape = g.shape(digits);
    let len = shape.pop().unwrap_or_default();
    let groups = len.ceil_div(count);
    let padded = g.pad(digits, shape.len(), 0.into(), &groups * count - len)?;
    shape.extend([groups, count.into()]);
    let powers = powers(g, radix, count)?;
    let terms = g.formula([padded, powers], |[digit, power]| digit.reshape(shape) * power)?;
    g.reduce(Reduction::Sum, terms, &[g.rank(terms) - 1], false)
}

/// Runs `steps` on the operand as u64, with its `axis` last.
fn along_axis(
    g: &mut Builder,
    n: &Node,
    to: DType,
    steps: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let x = n.input(0)?;
    let axis = n.axis(-1, g.rank(x))?;
    let last = g.rank(x) - 1;
    let moved = g.move_axis(x, axis, last)?;
    let wide = g.cast(moved, DType::U64)?;
    let y = steps(g, wide)?;
    let y = g.cast(y, to)?;
    g.move_axis(y, last, axis)
}

fn pack(g: &mut Builder, n: &Node) -> Result<Value> {
    let Packing { radix, digits: count, width } = Packing::of(n)?;
    let word = n.dtype("output_type")?.unwrap_or(DType::U8);
    along_axis(g, n, word, |g, codes| {
        let groups = numbers(g, codes, radix, count)?;
        let len = g.shape(groups).pop().unwrap_or_default() * width;
        let bits = digits(g, groups, 2, width, len)?;
        numbers(g, bits, 2, 8 * word.bytes() as i64)
    })
}

fn unpack(g: &mut Builder, n: &Node) -> Result<Value> {
    let Packing { radix, digits: count, width } = Packing::of(n)?;
    let word = g.dtype(n.input(0)?);
    let len = g.only_size(n.input(1)?)?;
    let len = g.abbreviated(len)?;
    along_axis(g, n, DType::U8, |g, words| {
        let bits = digits(g, words, 2, 8 * word.bytes() as i64, len.ceil_div(count) * width)?;
        let groups = numbers(g, bits, 2, width)?;
        digits(g, groups, radix, count, len)
    })
}
