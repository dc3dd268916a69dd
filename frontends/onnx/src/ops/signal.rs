//! Fourier transforms, as products with matrices of twiddle factors, and the windows that go with them.

use std::f64::consts::{LN_10, TAU};

use opweld_ir::Binary::{And, Gt, Le, Lt, Mul, Rem};
use opweld_ir::Unary::{Cos, Floor, Log1p, Sin};
use opweld_ir::{DType, Elementary, Formula, Op, Size, Value};

use super::Table;
use super::Translation::One;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};

pub(super) const OPS: Table = &[
    ("BlackmanWindow", One(|g, n| window(g, n, [0.42, 0.5, 0.08]))),
    ("DFT", One(dft)),
    ("HammingWindow", One(hamming_window)),
    ("HannWindow", One(|g, n| window(g, n, [0.5, 0.5, 0.0]))),
    ("MelWeightMatrix", One(mel_weights)),
    ("STFT", One(stft)),
];

/// A longer transform is cut in two, as Cooley and Tukey do. Up to here one product is faster.
const LONGEST_PRODUCT: i64 = 512;

fn hamming_window(g: &mut Builder, n: &Node) -> Result<Value> {
    if n.opset < 29 {
        return window(g, n, [25.0 / 46.0, 21.0 / 46.0, 0.0]);
    }
    window(g, n, [n.float_or("alpha", 0.54)?, n.float_or("beta", 0.46)?, 0.0])
}

fn window(g: &mut Builder, n: &Node, [a, b, c]: [f64; 3]) -> Result<Value> {
    let len = g.only_size(n.input(0)?)?;
    let len = g.abbreviated(len)?;
    let period = &len - i64::from(!n.flag("periodic", true)?);
    let dtype = n.dtype("output_datatype")?.unwrap_or(DType::F32);
    let places = g.iota(&len)?;
    g.formula([places], |[place]| {
        let place = place.cast(DType::F64);
        let angle = place * TAU / place.size(period);
        (a - angle.map(Cos) * b + (angle * 2.0).map(Cos) * c).cast(dtype)
    })
}

fn mel_weights(g: &mut Builder, n: &Node) -> Result<Value> {
    let [bands, len, rate, low, high] = n.inputs()?;
    let bands = g.only_size(bands)?;
    let bands = g.abbreviated(bands)?;
    let len = g.only_size(len)?;
    let len = g.abbreviated(len)?;
    let dtype = n.dtype("output_datatype")?.unwrap_or(DType::F32);
    g.formula([rate, low, high], |inputs| {
        let [rate, low, high] = inputs.map(|input| input.reshape(Vec::new()).cast(DType::F64));
        let [low, high] = [low, high].map(|hertz| (hertz / 700.0).map(Log1p) * (2595.0 / LN_10));
        let band = rate.offsets(std::slice::from_ref(&bands)).cast(DType::F64);
        let [start, peak, end] = [0.0, 1.0, 2.0].map(|step| {
            let mel = (band + step) * ((high - low) / rate.size(&bands + 2)) + low;
            let hertz = (mel / 2595.0 * LN_10).map(Elementary::Expm1) * 700.0;
            (hertz * rate.size(&len + 1) / rate).map(Floor)
        });
        let bin = rate.offsets(&[len.floor_div(2) + 1, 1.into()]).cast(DType::F64);
        let rising = ((bin - start) / (peak - start)).only_if(bin.binary(Gt, start));
        let falling = ((end - bin) / (end - peak)).only_if(bin.binary(Lt, end));
        bin.equals(peak).select(1.0, bin.binary(Le, peak).select(rising, falling)).cast(dtype)
    })
}

/// The cosine and sine of `turns / len` of a circle. The sine of a half turn is exactly zero.
fn twiddle<'t>(turns: Formula<'t>, len: &Size, sign: f64, dtype: DType) -> [Formula<'t>; 2] {
    let whole = turns.size(len.maximum(1));
    let turns = turns.binary(Rem, whole);
    let angle = turns.cast(DType::F64) * (sign * TAU) / whole.cast(DType::F64);
    [angle.map(Cos), (turns * 2.0).equals(whole).select(0.0, angle.map(Sin))]
        .map(|part| part.cast(dtype))
}

/// The first `bins` of the transform of `[.., len, 1 or 2]`, as `[.., bins, 2]`.
fn transform(g: &mut Builder, x: Value, bins: &Size, sign: f64) -> Result<Value> {
    let shape = g.shape(x);
    let (batch, [len, parts]) = shape.split_last_chunk().expect("its rank was checked");
    let long = len.as_constant().filter(|&len| len > LONGEST_PRODUCT);
    if let Some(across) = long
        .and_then(|len| (2..=len.isqrt().min(LONGEST_PRODUCT)).rfind(|factor| len % factor == 0))
    {
        let whole = in_two_steps(g, x, across, sign)?;
        return g.slice(whole, batch.len(), 0.into(), bins.clone(), 1);
    }
    let matrix = g.formula([x], |[x]| {
        let places = x.offsets(&[len.clone(), 1.into(), 1.into(), 1.into()]);
        let [cos, sin] =
            twiddle(places * x.offsets(&[bins.clone(), 1.into()]), len, sign, x.dtype());
        let from = x.offsets(&[parts.clone(), 1.into(), 1.into()]);
        let to = x.offsets(&[2.into()]);
        from.equals(to)
            .select(cos, from.equals(0.0).select(sin, -sin))
            .reshape(vec![len * parts, bins * 2])
    })?;
    let rows = g.reshape(x, [batch, &[len * parts]].concat())?;
    let y = g.matmul(rows, matrix)?;
    g.reshape(y, [batch, &[bins.clone(), 2.into()]].concat())
}

/// As a matrix with `across` columns: the transforms of its columns, a twiddle, and those of its rows.
fn in_two_steps(g: &mut Builder, x: Value, across: i64, sign: f64) -> Result<Value> {
    let shape = g.shape(x);
    let (batch, [len, parts]) = shape.split_last_chunk().expect("its rank was checked");
    let down = len.floor_div(across);
    let matrix =
        g.reshape(x, [Size::product(batch), down.clone(), across.into(), parts.clone()])?;
    let columns = g.transpose(matrix, [0, 2, 1, 3])?;
    let columns = transform(g, columns, &down, sign)?;
    let swapped = g.reverse(columns, 3)?;
    let turned = g.formula([columns, swapped], |[z, swapped]| {
        let turns = z.offsets(&[across.into(), 1.into(), 1.into()]) * z.offsets(&[down, 1.into()]);
        let [cos, sin] = twiddle(turns, len, sign, z.dtype());
        z * cos + swapped * z.offsets(&[2.into()]).equals(0.0).select(-sin, sin)
    })?;
    let rows = g.transpose(turned, [0, 2, 1, 3])?;
    let rows = transform(g, rows, &across.into(), sign)?;
    let in_order = g.transpose(rows, [0, 2, 1, 3])?;
    g.reshape(in_order, [batch, &[len.clone(), 2.into()]].concat())
}

fn check_parts(g: &Builder, x: Value) -> Result<()> {
    match g.shape_of_rank(x, 2)?.pop().and_then(|parts| parts.as_constant()) {
        Some(1 | 2) => Ok(()),
        _ => refuse!(
            "expected a last axis of 1 for real numbers or 2 for complex ones, but found {}",
            g.ty(x)
        ),
    }
}

fn dft(g: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    check_parts(g, x)?;
    let last = g.rank(x) - 2;
    let stated = n.optional(2).map(|axis| g.number(axis)).transpose()?.map(|axis| axis as i64);
    let axis = node::axis(
        stated.or(n.int("axis")?).unwrap_or(if n.opset < 20 { 1 } else { -2 }),
        last + 2,
    )?;
    let is_inverse = n.flag("inverse", false)?;
    let is_onesided = n.flag("onesided", false)?;
    let size = g.ty(x).shape[axis].clone();
    let own_len = if is_inverse && is_onesided { (&size - 1) * 2 } else { size.clone() };
    let len = n.optional(1).map_or(Ok(own_len), |len| g.only_size(len))?;
    let len = g.abbreviated(len)?;

    g.widened(x, |g, x| {
        let x = g.move_axis(x, axis, last)?;
        let mut x = g.pad(x, last, 0.into(), &len - &size)?;
        if is_inverse && is_onesided {
            // Each bin between the first and the middle stands for its mirror image too.
            let bins = g.positions(&g.shape(x), last)?;
            x = g.formula([x, bins], |[x, bin]| {
                let whole = bin.size(len.clone());
                let is_paired = bin.binary(Gt, 0.0).binary(And, (bin * 2.0).binary(Lt, whole));
                is_paired.select(x * 2.0, x.only_if((bin * 2.0).binary(Le, whole)))
            })?;
        }
        let bins = if is_onesided && !is_inverse { len.floor_div(2) + 1 } else { len.clone() };
        let mut y = transform(g, x, &bins, if is_inverse { 1.0 } else { -1.0 })?;
        if is_inverse {
            y = g.formula([y], |[y]| y / y.size(len.clone()))?;
        }
        if is_inverse && is_onesided {
            y = g.slice(y, last + 1, 0.into(), 1.into(), 1)?;
        }
        g.move_axis(y, last, axis)
    })
}

fn stft(g: &mut Builder, n: &Node) -> Result<Value> {
    let [mut x, step] = n.inputs()?;
    if g.rank(x) == 2 {
        x = g.append_axes(x, 1)?;
    }
    let [_, samples, _] = g.dims(x)?;
    check_parts(g, x)?;
    let step = g.only_size(step)?;
    let len = match (n.optional(2), n.optional(3)) {
        (Some(window), _) => g.ty(window).count(),
        (None, Some(len)) => g.lengths(len)?.pop().unwrap_or_default(),
        (None, None) => samples.clone(),
    };
    let bins = if n.flag("onesided", true)? { len.floor_div(2) + 1 } else { len.clone() };
    g.widened(x, |g, x| {
        let mut frames = if let Some(stride) = step.as_constant() {
            let windows =
                g.add(Op::Window { axis: 1, len: len.clone(), stride, dilation: 1 }, &[x])?;
            g.transpose(windows, [0, 1, 3, 2])?
        } else {
            let count = g.abbreviated((samples - &len).floor_div(&step) + 1)?;
            let starts = g.positions(&[count, 1.into()], 0)?;
            let places = g.formula([starts], |[frame]| {
                frame * frame.size(step) + frame.offsets(std::slice::from_ref(&len))
            })?;
            g.gather(x, 1, places)?
        };
        if let Some(window) = n.optional(2) {
            let window = g.reshape(window, [len, 1.into()])?;
            let window = g.cast(window, g.dtype(x))?;
            frames = g.binary(Mul, frames, window)?;
        }
        transform(g, frames, &bins, -1.0)
    })
}
