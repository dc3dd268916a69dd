//! Weights of a few bits, with a scale for each block. They stay codes in the artifact.

use opweld_ir::Binary::Add;
use opweld_ir::{DType, Format, Op, Part, ScaleRule, Size, Tensor, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};
use crate::ops::Table;
use crate::ops::Translation::One;
use crate::ops::bits::digits;
use crate::ops::quantization::dequantized;

pub(super) const OPS: Table =
    &[("GatherBlockQuantized", One(gather)), ("MatMulNBits", One(matmul))];

/// That of the IR's formats.
const LONGEST_GROUP: i64 = 128;

/// The `accuracy_level` at which activations are rounded. The others only allow it.
const INT8_ACCURACY: i64 = 4;

/// A matrix whose rows are cut into blocks.
struct Blocks {
    rows: Size,
    len: Size,
    block: i64,
    bits: i64,
}

impl Blocks {
    fn of(n: &Node, rows: Size, len: Size, usual_block: i64) -> Result<Self> {
        let bits = n.int("bits")?.unwrap_or(4);
        let block = n.int("block_size")?.unwrap_or(usual_block);
        if ![2, 4, 8].contains(&bits) || !(16..=1 << 30).contains(&block) || block.count_ones() != 1
        {
            refuse!(
                "expected 2, 4 or 8 bits and a power of two from 16 for a block, but found {bits} and {block}"
            );
        }
        Ok(Self { rows, len, block, bits })
    }

    fn count(&self) -> Size {
        self.len.ceil_div(self.block)
    }

    /// The first `len` codes of each row of bytes.
    fn unpacked(&self, g: &mut Builder, bytes: Value, len: Size) -> Result<Value> {
        let bytes =
            g.reshape(bytes, [self.rows.clone(), g.ty(bytes).count().floor_div(&self.rows)])?;
        if self.bits == 8 {
            return g.slice(bytes, 1, 0.into(), len, 1);
        }
        digits(g, bytes, 1 << self.bits, 8 / self.bits, len)
    }

    /// The f32 scale and zero point of each block.
    fn parameters(
        &self,
        g: &mut Builder,
        scales: Value,
        zeros: Option<Value>,
    ) -> Result<[Value; 2]> {
        let shape = [self.rows.clone(), self.count()];
        let zeros = match zeros {
            Some(packed) if g.dtype(packed) == DType::U8 => {
                self.unpacked(g, packed, self.count())?
            }
            Some(floats) => floats,
            None => g.full(DType::F32, f64::from(1 << (self.bits - 1)), shape.clone())?,
        };
        let mut matrix = |x| g.reshape(x, shape.clone()).and_then(|x| g.cast(x, DType::F32));
        Ok([matrix(scales)?, matrix(zeros)?])
    }

    /// The f32 matrix. `groups` may say which block each column belongs to.
    fn values(
        &self,
        g: &mut Builder,
        [bytes, scales]: [Value; 2],
        zeros: Option<Value>,
        groups: Option<Value>,
    ) -> Result<Value> {
        let parameters = self.parameters(g, scales, zeros)?;
        if groups.is_none()
            && let Some(values) = self.in_a_format(g, bytes, parameters, zeros.is_none())?
        {
            return Ok(values);
        }
        let codes = self.unpacked(g, bytes, self.len.clone())?;
        let columns = g.iota(&self.len)?;
        let groups = groups
            .map_or_else(|| g.formula([columns], |[column]| column / self.block as f64), Ok)?;
        let [scales, zeros] =
            [g.gather(parameters[0], 1, groups)?, g.gather(parameters[1], 1, groups)?];
        g.formula([codes, scales, zeros], |[code, scale, zero]| {
            (code.cast(DType::F32) - zero) * scale
        })
    }

    /// The same as one of the IR's formats, if it is one.
    fn in_a_format(
        &self,
        g: &mut Builder,
        bytes: Value,
        [scales, zeros]: [Value; 2],
        is_symmetric: bool,
    ) -> Result<Option<Value>> {
        let (Some(tensor), Some(rows)) = (g.stored_bytes(bytes), self.rows.as_constant()) else {
            return Ok(None);
        };
        let row_bytes = tensor.count().checked_div(rows as usize).unwrap_or(0);
        if self.bits == 2 || self.block < 32 || row_bytes == 0 || row_bytes % 4 != 0 {
            return Ok(None);
        }
        let format = match (self.bits, is_symmetric) {
            (4, true) => Format::Int4,
            (4, false) => Format::Affine4,
            (_, true) => Format::Int8,
            (_, false) => Format::Affine8,
        };
        let shape = [rows as usize, row_bytes / format.word().bytes()];
        // Turning a code's top bit takes the usual zero point off it.
        let tops = match format {
            Format::Int4 => 0x88,
            Format::Int8 => 0x80,
            _ => 0,
        };
        let words = Tensor::filled(format.word(), &shape, |words| {
            words.iter_mut().zip(tensor.bytes()).for_each(|(to, byte)| *to = byte ^ tops)
        })?;
        let codes = g.graph.constant(words);
        let mut parts = vec![
            g.slice(codes, 1, 0.into(), self.len.ceil_div(format.codes_per_word()), 1)?,
            scales,
        ];
        if !is_symmetric {
            parts.push(g.formula([scales, zeros], |[scale, zero]| -zero * scale)?);
        }
        let group = self.block.min(LONGEST_GROUP);
        if group < self.block {
            let groups = g.iota(&self.len.ceil_div(group))?;
            let blocks = g.formula([groups], |[number]| number / (self.block / group) as f64)?;
            for part in &mut parts[1..] {
                *part = g.gather(*part, 1, blocks)?;
            }
        }
        let len = Some(self.len.clone());
        let op = Op::Dequantize {
            format,
            axis: 1,
            group: Some(group),
            len,
            swizzled: false,
            to: DType::F32,
        };
        g.add(op, &parts).map(Some)
    }
}

fn matmul(g: &mut Builder, n: &Node) -> Result<Value> {
    let [x, bytes, scales] = n.inputs()?;
    if n.flag("weight_prepacked", false)? {
        refuse!(
            "its weights are packed for one kind of GPU; quantise the model without `weight_prepacked`"
        );
    }
    let rounds = n.int("accuracy_level")? == Some(INT8_ACCURACY);
    let blocks = Blocks::of(n, n.positive("N")?.into(), n.positive("K")?.into(), 0)?;
    let weights = blocks.values(g, [bytes, scales], n.optional(3), n.optional(4))?;
    let is_coded = matches!(g.graph.node(weights).op, Op::Dequantize { .. });
    let weights = g.transpose(weights, [1, 0])?;
    g.widened(x, |g, x| {
        let x =
            if rounds && is_coded { in_bytes(g, x, blocks.block.min(LONGEST_GROUP))? } else { x };
        let y = g.matmul(x, weights)?;
        let Some(bias) = n.optional(5) else { return Ok(y) };
        let bias = g.cast(bias, g.dtype(y))?;
        g.binary(Add, y, bias)
    })
}

/// `x`, rounded to int8 in blocks along its last axis.
fn in_bytes(g: &mut Builder, x: Value, group: i64) -> Result<Value> {
    let format = Format::Int8;
    let group = Some(group);
    let axis = g.shape_of_rank(x, 1)?.len() - 1;
    let mut part =
        |part| g.add(Op::Quantize { format, axis, group, rule: ScaleRule::Ceil, part }, &[x]);
    let parts = [part(Part::Codes)?, part(Part::Scales)?];
    g.add(
        Op::Dequantize { format, axis, group, len: None, swizzled: false, to: DType::F32 },
        &parts,
    )
}

fn gather(g: &mut Builder, n: &Node) -> Result<Value> {
    let [data, indices, scales] = n.inputs()?;
    let mut shape = g.shape_of_rank(data, 1)?;
    let gathered = node::axis(n.int("gather_axis")?.unwrap_or(0), shape.len())?;
    let axis = node::axis(n.int("quantize_axis")?.unwrap_or(1), shape.len())?;
    let table = if g.narrow(data).is_some() {
        n.ignore(&["bits"]);
        let block = n.int("block_size")?.unwrap_or(128).max(1);
        let places = g.iota(&shape[axis])?;
        let blocks = g.formula([places], |[place]| place / block as f64)?;
        let scales = g.gather(scales, axis, blocks)?;
        let zeros = n.optional(3).map(|zeros| g.gather(zeros, axis, blocks)).transpose()?;
        dequantized(g, data, scales, zeros)?
    } else {
        if axis != shape.len() - 1 {
            refuse!("expected bytes to be quantised along their last axis, but found axis {axis}");
        }
        shape[axis] = (&shape[axis] * 8).floor_div(n.int("bits")?.unwrap_or(4));
        let blocks = Blocks::of(n, Size::product(&shape[..axis]), shape[axis].clone(), 128)?;
        let matrix = blocks.values(g, [data, scales], n.optional(3), None)?;
        g.reshape(matrix, shape)?
    };
    let rows = g.gather(table, gathered, indices)?;
    g.cast(rows, g.dtype(scales))
}
