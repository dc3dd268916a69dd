//! Reshape, in whose shape a 0 copies the operand's size on that axis, and a -1 stands for what the
//! other sizes leave. A symbolic size may turn out to be either only at the call.

use itertools::Itertools;
use opweld_ir::{Atom, Size, Type, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::known::less;
use crate::node::Node;

/// A size that covers 0 or -1 mentions its symbols several times over, which compounds from one
/// Reshape to the next. Past this many mentions the size stays as it is written, and a call in
/// which it is 0 or -1 fails. It is a quarter of what makes the importer give up on a size.
const MOST_MENTIONS: usize = 64;

pub(super) fn reshape(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let mut shape = n.required_sizes(g, "shape", 1)?;
    let copies_zeros = !n.flag("allowzero", false)?;
    if shape.iter().any(|size| g.has_signed_data(size)) {
        let shape = resolved_by_the_call(g, shape, &g.ty(x).clone(), copies_zeros)?;
        return g.reshape(x, shape);
    }
    if copies_zeros {
        copy_zeros(&mut shape, g.ty(x))?;
    }
    let count = g.ty(x).count();
    let open = shape.iter().positions(|size| *size == -1).collect_vec();
    match open[..] {
        [] => shape = with_symbolic_minus_one(&shape, &count),
        [axis] if others(&shape, axis) != 0 => shape[axis] = what_is_left(&shape, axis, &count),
        _ => refuse!("the size that -1 stands for in {shape:?} is ambiguous"),
    }
    g.reshape(x, shape)
}

/// A shape that is data, with a symbol for each step so that no expression grows.
fn resolved_by_the_call(
    g: &mut Builder,
    mut shape: Vec<Size>,
    operand: &Type,
    copies_zeros: bool,
) -> Result<Vec<Size>> {
    let is_open = shape.iter().map(|size| less(size, &0.into())).collect_vec();
    for (axis, (size, is_open)) in shape.iter_mut().zip(&is_open).enumerate() {
        let is_zero = -is_open + 1 - less(&0.into(), size);
        let own = operand.shape.get(axis).filter(|_| copies_zeros).cloned().unwrap_or_default();
        // A -1 becomes 1 for now. Anything less stays negative, and fails the call.
        *size = g.abbreviated(&*size + own * is_zero + is_open * 2)?;
    }
    let left = operand.count().floor_div(Size::product(&shape));
    shape
        .iter()
        .zip(is_open)
        .map(|(size, is_open)| g.abbreviated(size + is_open * (&left - 1)))
        .collect()
}

fn copy_zeros(shape: &mut [Size], operand: &Type) -> Result<()> {
    let count = operand.count();
    let is_split = splits_axes(shape, &count);
    for (axis, size) in shape.iter_mut().enumerate() {
        let own = operand.shape.get(axis);
        if *size == 0 {
            let Some(own) = own else {
                refuse!("a 0 copies the size of axis {axis}, which {operand} lacks");
            };
            *size = own.clone();
        } else if let Some(own) = own
            && own != size
            && !is_split
            && !is_factor(size, &count)
        {
            let is_zero = Size::from(1) - less(size, &0.into()) - less(&0.into(), size);
            *size = unless_too_long(&*size + own * is_zero, size);
        }
    }
    Ok(())
}

/// `shape`, with each symbolic size that can be -1 made to stand for what the others leave.
fn with_symbolic_minus_one(shape: &[Size], count: &Size) -> Vec<Size> {
    if splits_axes(shape, count) {
        return shape.to_vec();
    }
    let resolved = |(axis, size): (usize, &Size)| {
        if size.as_constant().is_some() || is_factor(size, count) {
            return size.clone();
        }
        // A size below -1 comes out too small, and fails the call.
        let is_negative = less(size, &0.into());
        unless_too_long(size + is_negative * (what_is_left(shape, axis, count) + 1), size)
    };
    shape.iter().enumerate().map(resolved).collect()
}

fn others(shape: &[Size], axis: usize) -> Size {
    Size::product(shape[..axis].iter().chain(&shape[axis + 1..]))
}

fn what_is_left(shape: &[Size], axis: usize, count: &Size) -> Size {
    let others = others(shape, axis);
    count.exact_div(&others).unwrap_or_else(|| count.floor_div(&others))
}

/// Whether `size` is a factor of the operand's count, as a transformer's batch and length are. It is
/// then 0 only if the operand is empty, and can be taken as it is written.
fn is_factor(size: &Size, count: &Size) -> bool {
    count.exact_div(size).is_some_and(|quotient| !(-&quotient).is_never_negative())
}

/// Whether `shape` has the operand's count wherever its divisions are exact, as `[h / 7, 7]` has for
/// `[h]`. Where such a quotient is 0, the shape does not fit, whatever the 0 copies.
fn splits_axes(shape: &[Size], count: &Size) -> bool {
    let mut dividends = Size::from(1);
    let mut divisors = Size::from(1);
    for size in shape {
        let constant = size.constant_term();
        if let [term] = (size - constant).terms()
            && let [Atom::Div(dividend, divisor)] = &term.factors[..]
        {
            dividends = dividends * (dividend * term.coefficient + divisor * constant);
            divisors = divisors * divisor;
        } else {
            dividends = dividends * size;
        }
    }
    divisors != 1 && dividends == count * divisors
}

fn unless_too_long(resolved: Size, written: &Size) -> Size {
    if resolved.symbols().len() > MOST_MENTIONS || resolved.overflowed() {
        return written.clone();
    }
    resolved
}
