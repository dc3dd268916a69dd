//! The parts of quantisation that need no primitive of their own: what concerns a whole tensor, and
//! the swizzled order of scales.

use itertools::{Itertools, chain};

use super::{Expansion, Result};
use crate::Binary::{Div, Eq, Max, Min, Mul};
use crate::Unary::Abs;
use crate::{Blocks, DType, Format, Graph, Minifloat, Op, PadMode, Part, Reduction, Size, Value};

/// Scales as a matrix with a column for each block, in tiles of 128 by 4.
pub(crate) struct Swizzle {
    rows: Size,
    columns: Size,
}

impl Swizzle {
    /// Between `[down, 4, 32, across, 4]` and the stored order, either way.
    const PERM: [usize; 5] = [0, 3, 2, 1, 4];

    pub fn of(scales: &[Size], axis: usize) -> Self {
        let rows = Size::product(chain(&scales[..axis], &scales[axis + 1..]));
        Self { rows, columns: scales[axis].clone() }
    }

    fn tiled(&self) -> [Size; 5] {
        [self.rows.ceil_div(128), 4.into(), 32.into(), self.columns.ceil_div(4), 4.into()]
    }

    fn padded(&self) -> [Size; 2] {
        [self.rows.ceil_div(128) * 128, self.columns.ceil_div(4) * 4]
    }

    pub fn count(&self) -> Size {
        Size::product(&self.padded())
    }

    /// The ops that pad the matrix. Its rows are padded as a flat vector, since they may be a `...`.
    fn padding(&self) -> [Op; 3] {
        let [_, width] = self.padded();
        [
            pad_ends([0.into(), &width - &self.columns]),
            Op::Reshape { shape: vec![&self.rows * &width] },
            pad_ends([self.count() - &self.rows * &width]),
        ]
    }

    /// Those that take the padding off the flat vector again.
    fn cropping(&self) -> [Op; 3] {
        let [_, width] = self.padded();
        [
            pad_ends([&self.rows * &width - self.count()]),
            Op::Reshape { shape: vec![self.rows.clone(), width.clone()] },
            pad_ends([0.into(), &self.columns - width]),
        ]
    }
}

fn pad_ends<const N: usize>(amounts: [Size; N]) -> Op {
    Op::Pad { pads: amounts.map(|amount| (0.into(), amount)).into(), mode: PadMode::Constant }
}

/// `op` for another part.
fn for_part(op: &Op, wanted: Part) -> Op {
    let mut op = op.clone();
    if let Op::Quantize { part, .. } = &mut op {
        *part = wanted;
    }
    op
}

impl Graph {
    /// Adds `quantize` for each part of its format but a tensor scale that is among `args`.
    pub fn add_parts(
        &mut self,
        quantize: &Op,
        args: &[Value],
        swizzled: bool,
    ) -> Result<Vec<Value>> {
        let Op::Quantize { format, .. } = quantize else {
            return Ok(vec![self.add(quantize.clone(), args)?]);
        };
        let has = |part| format.parts().contains(&part).then_some(part);
        let missing = has(Part::TensorScale).filter(|_| args.len() == 1);
        let found = missing.map(|part| self.add(for_part(quantize, part), args)).transpose()?;
        let args = chain(args.iter().copied(), found).collect_vec();
        let scales = if swizzled { Some(Part::SwizzledScales) } else { has(Part::Scales) };
        let parts = chain!([Part::Codes], scales, has(Part::Biases));
        parts.map(|part| self.add(for_part(quantize, part), &args)).chain(found.map(Ok)).collect()
    }
}

impl Expansion<'_> {
    /// The result has `shape`.
    pub(super) fn quantization(&mut self, op: &Op, args: &[Value], shape: Vec<Size>) -> Result {
        match (op, Blocks::of(op)) {
            (&Op::Quantize { format, part: Part::TensorScale, .. }, _) => {
                self.tensor_scale(args[0], format)
            }
            (&Op::Quantize { format, .. }, None) => self.scaled_codes(args[0], args[1], format),
            (&Op::Quantize { axis, .. }, _) => {
                let scales = self.graph.add(for_part(op, Part::Scales), args)?;
                self.swizzle(scales, axis)
            }
            (_, Some(blocks)) => {
                let mut plain = op.clone();
                let mut args = args.to_vec();
                if let Op::Dequantize { swizzled, .. } = &mut plain {
                    *swizzled = false;
                }
                args[1] = self.unswizzle(args[1], &blocks.scales_shape(&shape), blocks.axis)?;
                self.graph.add(plain, &args)
            }
            _ => unreachable!("only blocks have scales to swizzle"),
        }
    }

    fn tensor_scale(&mut self, x: Value, format: Format) -> Result {
        let x = self.cast(x, DType::F32)?;
        let mut amax = self.apply(Abs, [x])?;
        let rank = self.graph.ty(x).rank();
        // Rows come first, so that the kernel of a norm can take them in.
        let last = rank.saturating_sub(1);
        for axes in [last..rank, 0..last] {
            amax = self.apply(
                Op::Reduce { kind: Reduction::Max, axes: axes.collect(), keep: false },
                [amax],
            )?;
        }
        let amax = self.with_number(Max, amax, 0.0)?;
        let largest = f64::from(format.minifloat().map_or(1.0, Minifloat::largest));
        if format == Format::Nvfp4 {
            let scale =
                self.with_number(Div, amax, largest * f64::from(Minifloat::E4M3.largest()))?;
            return self.unless_equal(scale, (scale, 0.0), 1.0);
        }
        let largest = self.number(largest);
        let scale = self.apply(Div, [largest, amax])?;
        let scale = self.with_number(Min, scale, f32::MAX.into())?;
        let scale = self.unless_equal(scale, (amax, f64::INFINITY), f64::NAN)?;
        self.unless_equal(scale, (amax, 0.0), 1.0)
    }

    /// `usual`, or `otherwise` if `x` equals `special`.
    fn unless_equal(&mut self, usual: Value, (x, special): (Value, f64), otherwise: f64) -> Result {
        let is_special = self.with_number(Eq, x, special)?;
        let otherwise = self.number(otherwise);
        self.apply(Op::Select, [is_special, otherwise, usual])
    }

    fn scaled_codes(&mut self, x: Value, scale: Value, format: Format) -> Result {
        let largest = f64::from(format.minifloat().map_or(1.0, Minifloat::largest));
        let x = self.cast(x, DType::F32)?;
        let scaled = self.apply(Mul, [x, scale])?;
        let scaled = self.with_number(Max, scaled, -largest)?;
        let scaled = self.with_number(Min, scaled, largest)?;
        self.cast(scaled, format.word())
    }

    fn swizzle(&mut self, scales: Value, axis: usize) -> Result {
        let shape = self.shape(scales);
        let swizzle = Swizzle::of(&shape, axis);
        let perm = chain!(0..axis, axis + 1..shape.len(), [axis]).collect();
        let [columns, flatten, rows] = swizzle.padding();
        let steps = [
            Op::Transpose { perm },
            Op::Reshape { shape: vec![swizzle.rows.clone(), swizzle.columns.clone()] },
            columns,
            flatten,
            rows,
            Op::Reshape { shape: swizzle.tiled().into() },
            Op::Transpose { perm: Swizzle::PERM.into() },
            Op::Reshape { shape: vec![swizzle.count()] },
        ];
        steps.into_iter().try_fold(scales, |x, step| self.apply(step, [x]))
    }

    fn unswizzle(&mut self, swizzled: Value, shape: &[Size], axis: usize) -> Result {
        let swizzle = Swizzle::of(shape, axis);
        let last = shape.len() - 1;
        let [rows, unflatten, columns] = swizzle.cropping();
        let moved = chain!(&shape[..axis], &shape[axis + 1..], [&shape[axis]]).cloned().collect();
        let steps = [
            Op::Reshape { shape: Swizzle::PERM.map(|axis| swizzle.tiled()[axis].clone()).into() },
            Op::Transpose { perm: Swizzle::PERM.into() },
            Op::Reshape { shape: vec![swizzle.count()] },
            rows,
            unflatten,
            columns,
            Op::Reshape { shape: moved },
            Op::Transpose { perm: chain!(0..axis, [last], axis..last).collect() },
        ];
        steps.into_iter().try_fold(swizzled, |x, step| self.apply(step, [x]))
    }
}
