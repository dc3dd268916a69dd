//! Block formats, in the f32 arithmetic that defines their bits.

use itertools::{Itertools, iproduct};

use crate::{Blocks, DType, Format, Minifloat, Part, RunError, ScaleRule, Tensor};

type Result = std::result::Result<Tensor, RunError>;

/// The scale byte of an MX block that has a NaN or an infinity.
const NOT_FINITE: u8 = 255;

/// A tensor as `[outer, len, inner]`, with its blocks along the middle axis.
struct Lines {
    outer: usize,
    len: usize,
    inner: usize,
}

impl Lines {
    fn of(shape: &[usize], axis: usize) -> Self {
        let outer = shape[..axis].iter().product();
        let inner = shape[axis + 1..].iter().product();
        Self { outer, len: shape[axis], inner }
    }

    /// The offset of what stands for an entry, in a tensor that has one element for every `share`,
    /// which is a power of two.
    fn offset(&self, (outer, entry, inner): (usize, usize, usize), share: usize) -> usize {
        let [len, entry] = [self.len + share - 1, entry].map(|count| count >> share.ilog2());
        (outer * len + entry) * self.inner + inner
    }

    /// The byte that has an entry's code, and the code's place in it.
    fn code_place(&self, index: (usize, usize, usize), format: Format) -> (usize, usize) {
        let per_word = format.codes_per_word() as usize;
        let bit = (index.1 & (per_word - 1)) * format.bits() as usize;
        (self.offset(index, per_word) * format.word().bytes() + bit / 8, bit % 8)
    }
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap_or_else(|| tensor.to_f64().into_iter().map(|x| x as f32).collect())
}

/// One block's scale and bias as they are stored, before any rounding to their dtype.
struct Block {
    scale: f32,
    bias: f32,
    code: Box<dyn Fn(f32) -> u8>,
}

pub(super) fn quantize(
    blocks: Blocks,
    part: Part,
    args: &[&Tensor],
    dtype: DType,
    shape: &[usize],
) -> Result {
    if shape.contains(&0) {
        return Tensor::zeros(dtype, shape);
    }
    let x = floats(args[0]);
    let lines = Lines::of(args[0].shape(), blocks.axis);
    let len = blocks.len as usize;
    let tensor_scale = args.get(1).map_or(1.0, |scale| floats(scale)[0]);
    let mut codes =
        vec![
            0;
            if part == Part::Codes { shape.iter().product::<usize>() * dtype.bytes() } else { 0 }
        ];
    let mut parameters = Vec::new();
    for (outer, first, inner) in
        iproduct!(0..lines.outer, (0..lines.len).step_by(len), 0..lines.inner)
    {
        let indices = (first..lines.len.min(first + len)).map(|entry| (outer, entry, inner));
        let values = indices.clone().map(|index| x[lines.offset(index, 1)]).collect_vec();
        let block = match blocks.format.minifloat() {
            Some(kind) if blocks.format.is_mx() => mx(&values, kind, blocks.rule),
            Some(_) => nvfp4(&values, tensor_scale),
            None if blocks.format.is_symmetric() => symmetric(&values, blocks.format),
            None => affine(&values, blocks.format.bits()),
        };
        match part {
            Part::Codes => indices.zip(values).for_each(|(index, value)| {
                let (byte, shift) = lines.code_place(index, blocks.format);
                codes[byte] |= (block.code)(value) << shift;
            }),
            Part::Biases => parameters.push(block.bias.into()),
            _ => parameters.push(block.scale.into()),
        }
    }
    match part {
        Part::Codes => Tensor::from_bytes(dtype, shape, codes),
        _ => Tensor::from_f64(dtype, shape, &parameters),
    }
}

/// NaN if any value is.
fn greatest(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(f32::NEG_INFINITY, |a, b| if a > b || a.is_nan() { a } else { b })
}

/// What an E8M0 byte stands for.
fn power(byte: u8) -> f32 {
    if byte == NOT_FINITE { f32::NAN } else { libm::ldexpf(1.0, i32::from(byte) - 127) }
}

fn mx(values: &[f32], kind: Minifloat, rule: ScaleRule) -> Block {
    let amax = greatest(values.iter().map(|x| x.abs()));
    let exponent = match rule {
        ScaleRule::Floor => libm::ilogbf(amax).saturating_sub(libm::ilogbf(kind.largest())),
        ScaleRule::Ceil => match libm::frexpf(amax * (1.0 / kind.largest())) {
            (0.0, _) => i32::MIN,
            (0.5, exponent) => exponent - 1,
            (_, exponent) => exponent,
        },
    };
    let byte = if amax.is_finite() { (exponent.max(-127) + 127) as u8 } else { NOT_FINITE };
    let factor = 1.0 / power(byte);
    Block {
        scale: byte.into(),
        bias: 0.0,
        code: Box::new(move |x| kind.saturated_code(x * factor)),
    }
}

fn nvfp4(values: &[f32], tensor_scale: f32) -> Block {
    let kind = Minifloat::E4M3;
    let amax = greatest(values.iter().map(|x| x.abs()));
    let wanted = amax / Minifloat::E2M1.largest() / tensor_scale;
    let scale = kind.value(kind.code(wanted.clamp(1.0 / 64.0, kind.largest())));
    let factor = 1.0 / tensor_scale / scale;
    Block { scale, bias: 0.0, code: Box::new(move |x| Minifloat::E2M1.code(x * factor)) }
}

/// The end of the range that is further from zero has code 0, and zero has a code of its own.
fn affine(values: &[f32], bits: i64) -> Block {
    let levels = ((1 << bits) - 1) as f32;
    let min = -greatest(values.iter().map(|x| -x));
    let max = greatest(values.iter().copied());
    let step = greatest([(max - min) / levels, 1e-7].into_iter());
    let (edge, step) = if min.abs() > max.abs() { (min, step) } else { (max, -step) };
    let (scale, bias) = match (edge / step).round_ties_even() {
        0.0 => (step, 0.0),
        steps => (edge / steps, edge),
    };
    let code = move |x: f32| ((x - bias) / scale).round_ties_even().clamp(0.0, levels) as u8;
    Block { scale, bias, code: Box::new(code) }
}

/// Four bits have too few codes to waste one, so there the entry furthest from zero has code -8.
fn symmetric(values: &[f32], format: Format) -> Block {
    let below = greatest(values.iter().map(|x| -x));
    let above = greatest(values.iter().copied());
    let (scale, least, most, mask) = match format {
        Format::Int8 => (greatest(values.iter().map(|x| x.abs())) / 127.0, -127.0, 127.0, 0xff),
        _ if below >= above => (below.abs() / 8.0, -8.0, 7.0, 0xf),
        _ => (above / -8.0, -8.0, 7.0, 0xf),
    };
    let code = move |x: f32| (x / scale).round_ties_even().clamp(least, most) as i8 as u8 & mask;
    Block { scale, bias: 0.0, code: Box::new(code) }
}

pub(super) fn dequantize(
    format: Format,
    blocks: Option<Blocks>,
    args: &[&Tensor],
    to: DType,
    shape: &[usize],
) -> Result {
    let scales = floats(args[1]);
    let Some(blocks) = blocks else {
        let values = floats(args[0]).into_iter().map(|code| f64::from(code * (1.0 / scales[0])));
        return Tensor::from_f64(to, shape, &values.collect_vec());
    };
    if shape.contains(&0) {
        return Tensor::zeros(to, shape);
    }
    let lines = Lines::of(shape, blocks.axis);
    let third = args.get(2).map_or(Vec::new(), |arg| floats(arg));
    let value = |index| {
        let (byte, shift) = lines.code_place(index, format);
        let block = lines.offset(index, blocks.len as usize);
        let code = (args[0].bytes()[byte] >> shift) & (u8::MAX >> (8 - format.bits()));
        f64::from(match format.minifloat() {
            Some(kind) if format.is_mx() => kind.value(code) * power(scales[block] as u8),
            Some(kind) => kind.value(code) * (scales[block] * third[0]),
            None if format.is_symmetric() => {
                let unused = 8 - format.bits();
                f32::from((code << unused) as i8 >> unused) * scales[block]
            }
            None => f32::from(code).mul_add(scales[block], third[block]),
        })
    };
    let values = iproduct!(0..lines.outer, 0..lines.len, 0..lines.inner).map(value);
    Tensor::from_f64(to, shape, &values.collect_vec())
}
