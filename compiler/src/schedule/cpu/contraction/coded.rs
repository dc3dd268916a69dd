//! A right operand of quantised constants, which stay codes until a kernel multiplies by them.

use itertools::Itertools;
use opweld_ir::kernel::{Conversion, Dot, Pointer, Scalar, Val};
use opweld_ir::{
    Blocks, Buffer, DType, Format, Graph, Minifloat, Op, Part, Size, Tensor, Unary, Value,
};

use super::panels::{Panels, Rows};
use super::right::Packed;
use crate::schedule::cpu::dot::joined;
use crate::schedule::cpu::pack::Matrix;
use crate::schedule::cpu::tile::Tile;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Spread, flatten};
use crate::schedule::emit::quantized::{block, minifloat};
use crate::schedule::emit::scalar;
use crate::schedule::{PanelSource, Task};

/// The rows that one iteration decodes. The left operand is padded to a multiple of it.
pub(super) const STEPS: i64 = 4;

/// The rows in a record, in a format that has no blocks.
const PLAIN_BLOCK: i64 = 32;

/// An FMA waits for the one before it, so it takes this many sums to keep a core busy.
const LEAST_SUMS: i64 = 4;

/// MXFP8's codes are read as the fields of an f32, which makes them too small by this power of two.
const E4M3_IN_F32: i32 = 120;

pub(super) struct Coded {
    pub format: Format,
    /// The rows that share their parameters.
    pub block: i64,
    to: DType,
    /// What a policy rounds the values by, the last first.
    roundings: Vec<Op>,
    /// The codes and the parameters of the blocks, by their positions among the operands.
    positions: Vec<usize>,
    parameters: Vec<DType>,
    tensor_scale: Option<Value>,
    is_transposed: bool,
    /// The gathers that pick a matrix, outermost first, and the shape of the batch that they pick from.
    gathers: Vec<Value>,
    batch: Vec<Size>,
}

/// Whether a constant operand may be packed. Decoding panels is quick because it does not look for
/// NaN codes or for scales that overflow with [`shrinkage`], so operands that have those are left to the general path.
pub(crate) fn is_packable(body: &Graph, position: usize, tensor: &Tensor) -> bool {
    let input = body.inputs()[position];
    let bytes = tensor.bytes().iter();
    body.values().map(|value| body.node(value)).all(|node| match node.op {
        Op::Dequantize { .. } if node.args[0] == input && tensor.dtype() == DType::F8E4M3 => {
            bytes.clone().fold(0, |most, code| most.max(code & 0x7f)) != 0x7f
        }
        Op::Dequantize { format, .. } if node.args[1] == input && format.is_mx() => {
            let greatest = bytes.clone().fold(0, |most, &scale| most.max(scale));
            (2f64.powi(i32::from(greatest) - 127) * shrinkage(format)) <= f32::MAX.into()
        }
        _ => true,
    })
}

/// What a code is too small by when it has been read.
fn shrinkage(format: Format) -> f64 {
    match format {
        Format::Mxfp8 => 2f64.powi(E4M3_IN_F32),
        _ => format.minifloat().map_or(1.0, minifloat::shrinkage),
    }
}

impl Coded {
    /// `None` unless `right` is such constants, with their blocks along the inner axis.
    pub fn of(task: Task, mut right: Value) -> Option<Self> {
        let body = task.body;
        let mut is_transposed = false;
        let mut gathers = Vec::new();
        let mut roundings = Vec::new();
        loop {
            let node = body.node(right);
            let batch_rank = body.ty(*node.args.first()?).rank().checked_sub(2)?;
            match &node.op {
                Op::Dequantize { .. } => break,
                Op::Cast { to: DType::F32 }
                    if body.ty(node.args[0]).dtype.widened() == DType::F32 => {}
                Op::Cast { to: DType::BF16 } | Op::Unary(Unary::RoundTf32)
                    if body.ty(node.args[0]).dtype.widened() == DType::F32 =>
                {
                    roundings.push(node.op.clone())
                }
                Op::Gather { axis } if *axis < batch_rank => gathers.push(right),
                Op::Transpose { perm } if perm[..batch_rank].iter().copied().eq(0..batch_rank) => {
                    is_transposed ^= !perm.is_sorted()
                }
                _ => return None,
            }
            right = node.args[0];
        }
        let node = body.node(right);
        let Op::Dequantize { format, axis, to, .. } = node.op else { return None };
        let blocks = Blocks::of(&node.op);
        let batch_rank = node.ty.rank() - 2;
        if blocks.is_some() && axis != batch_rank + usize::from(is_transposed)
            || node.ty.count() == 0
        {
            return None;
        }
        let has_tensor_scale = format.parts().contains(&Part::TensorScale);
        let (packed, tensor_scale) =
            node.args.split_at(node.args.len() - usize::from(has_tensor_scale));
        let position = |&arg: &Value| match body.node(arg).op {
            Op::Input(position) if task.constants[position] => Some(position),
            _ => None,
        };
        Some(Self {
            format,
            block: blocks.map_or(PLAIN_BLOCK, |blocks| blocks.len),
            to,
            roundings,
            positions: packed.iter().map(position).collect::<Option<_>>()?,
            parameters: packed[1..].iter().map(|&arg| body.ty(arg).dtype).collect(),
            tensor_scale: tensor_scale.first().copied(),
            is_transposed,
            gathers,
            batch: node.ty.shape[..batch_rank].to_vec(),
        })
    }

    fn code_rows(&self) -> i64 {
        self.block * self.format.bits() / 8
    }

    /// How many rows of code bytes are interleaved. MXFP8 has four to a lane, and skips the costly trip
    /// through f16: its subnormal codes become subnormal f32s, which are slow, but they are rare.
    fn word_bytes(&self) -> i64 {
        if self.format == Format::Mxfp8 { STEPS } else { 1 }
    }

    fn parameter_rows(&self) -> i64 {
        self.parameters.iter().map(|dtype| dtype.bytes() as i64).sum()
    }

    /// The bytes of a record.
    pub fn record_len(&self, tile: Tile) -> i64 {
        (self.parameter_rows() + self.code_rows()) * tile.columns()
    }

    pub fn source(&self, tile: Tile) -> PanelSource {
        self.records(tile, self.word_bytes(), 0)
    }

    /// With so many bytes of each column side by side, each xored with `flip`.
    pub fn records(&self, tile: Tile, interleaved: i64, flip: u8) -> PanelSource {
        let rows = Rows::Coded {
            bytes: self.code_rows() as usize,
            interleaved: interleaved as usize,
            is_transposed: self.is_transposed,
            flip,
        };
        PanelSource::Constant(
            self.positions.clone(),
            Panels { width: tile.columns() as usize, rows },
        )
    }

    /// Whether its values are integer codes times a scale, perhaps plus a bias, and are not rounded again.
    pub fn is_linear(&self) -> bool {
        self.format.minifloat().is_none() && self.to == DType::F32 && self.roundings.is_empty()
    }

    /// Where the codes of a record start.
    pub fn header_len(&self, tile: Tile) -> i64 {
        self.parameter_rows() * tile.columns()
    }

    /// The scales of `lanes` columns of a record, and their biases if it has any.
    pub fn parameters<'b>(
        &self,
        record: Pointer<'b>,
        (width, column, lanes): (i64, i64, usize),
    ) -> [Option<Val<'b>>; 2] {
        let mut row = 0;
        let mut parameters = self.parameters.iter().map(|&dtype| {
            let stored =
                record.at(row * width).cast(scalar::stored_as(dtype)).at(column).load(lanes);
            row += dtype.bytes() as i64;
            scalar::decode(stored, dtype)
        });
        [parameters.next(), parameters.next()]
    }

    /// The number of the packed matrix that is at `index` in the operand's batch.
    pub fn matrix<'b>(&self, cx: &Emitter<'b>, index: &[Size]) -> Val<'b> {
        let body = cx.body;
        let mut index = index.to_vec();
        for &gather in &self.gathers {
            let node = body.node(gather);
            let mut point = cx.point(None);
            let Op::Gather { axis } = node.op else { unreachable!("it was found as one") };
            let size = &body.ty(node.args[0]).shape[axis];
            let rank = body.ty(node.args[1]).rank();
            let chosen = point.at(node.args[1], index.drain(axis..axis + rank).collect());
            index.insert(
                axis,
                cx.name(Spread::Uniform(point.checked(gather, chosen, size).max(0).lane(0)), size),
            );
        }
        cx.size(&flatten(&index, &self.batch))
    }

    /// Calls `visit(row, step, vectors)` for each row of a panel, or each pair of rows. `step` counts
    /// the calls that one iteration makes.
    fn each_row<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: Tile,
        records: Packed<'b>,
        dot: Option<Dot>,
        visit: impl Fn(Val<'b>, i64, Vec<Val<'b>>),
    ) {
        let width = tile.columns();
        let bits = self.format.bits();
        let line = Buffer::ALIGNMENT as i64;
        // Bytes are widened to 16 bits first, which two vectors' worth fill a register with.
        let piece = tile.lanes * (2 - tile.vectors % 2);
        let tensor_scale = self.tensor_scale.map(|scale| cx.point(None).at(scale, Vec::new()));
        cx.b.repeat(0, records.depth, self.block, |first| {
            let offset = first.floor_div(self.block) * self.record_len(tile);
            let record = records.start.at(offset);
            let next = records.next.at(offset);
            let decoder =
                |column| self.decoder(record, (width, column, piece as usize), tensor_scale);
            let decoders = (0..width)
                .step_by(piece as usize)
                .map(|column| (column, decoder(column)))
                .collect_vec();
            let header = self.header_len(tile);
            for byte in (0..header).step_by(line as usize) {
                next.at(byte).prefetch();
            }
            cx.b.repeat(0, (records.depth - first).min(self.block), STEPS, |k| {
                let [codes, next] =
                    [record, next].map(|own| own.at(header).at(k * (width * bits / 8)));
                for byte in (0..STEPS * width * bits / 8).step_by(line as usize) {
                    next.at(byte).prefetch();
                }
                let row = |step: i64| {
                    let vectors = decoders.iter().flat_map(|(column, decode)| {
                        let values: Val<'b> =
                            decode(self.codes(codes, (width, *column, piece), step));
                        (0..piece as usize)
                            .step_by(cx.lanes)
                            .map(move |lane| values.shuffle(values, lane..lane + cx.lanes))
                    });
                    vectors.collect_vec()
                };
                if dot.is_some() {
                    let pairs = |step| {
                        row(2 * step)
                            .into_iter()
                            .zip(row(2 * step + 1))
                            .map(|(a, b)| joined(&[a, b]))
                    };
                    for step in 0..STEPS / 2 {
                        visit((first + k).floor_div(2), step, pairs(step).collect())
                    }
                } else {
                    for step in 0..STEPS {
                        visit(first + k, step, row(step));
                    }
                }
            });
        });
    }

    /// The codes of `lanes` columns in the row `step` from `rows` on. Each is in the top bits of its
    /// lane for MXFP8, and otherwise in the bottom ones.
    fn codes<'b>(
        &self,
        rows: Pointer<'b>,
        (width, column, lanes): (i64, i64, i64),
        step: i64,
    ) -> Val<'b> {
        if self.format == Format::Mxfp8 {
            // Starting early spares a shift. The record's scales lie before its first codes.
            return rows.at(step + 1 - STEPS).cast(Scalar::I32).at(column).load(lanes as usize);
        }
        let bit = step * self.format.bits();
        let bytes = rows.at(bit / 8 * width + column).load(lanes as usize);
        let wide = match self.format.minifloat() {
            Some(Minifloat::E2M1) => bytes.convert(Conversion::Unsigned, Scalar::I16),
            Some(_) => bytes,
            None => bytes.convert(Conversion::Unsigned, Scalar::I32),
        };
        if bit % 8 == 0 { wide } else { wide >> (bit % 8) }
    }

    /// What gives the values of `lanes` columns of a record from their [codes](Self::codes).
    fn decoder<'b>(
        &self,
        record: Pointer<'b>,
        columns: (i64, i64, usize),
        tensor_scale: Option<Val<'b>>,
    ) -> impl Fn(Val<'b>) -> Val<'b> + use<'b> {
        let format = self.format;
        let to = self.to;
        let [scale, bias] = self.parameters(record, columns);
        let shrinkage = shrinkage(format);
        let roundings = self.roundings.clone();
        let multiplier = match scale {
            // `is_packable` saw to it that this is a normal number.
            Some(byte) if format == Format::Mxfp8 => {
                ((scalar::cast(byte, DType::U8, DType::I32) + i64::from(E4M3_IN_F32)) << 23)
                    .bits(Scalar::F32)
            }
            _ if format.is_mx() => block::multiplier(format, scale, tensor_scale) * shrinkage,
            _ => block::multiplier(format, scale, tensor_scale),
        };
        move |codes| {
            let number = match format.minifloat() {
                _ if format == Format::Mxfp8 => ((codes >> 4) & 0x87f0_0000).bits(Scalar::F32),
                Some(kind) if format.is_mx() => minifloat::shrunk_value(codes, kind),
                Some(kind) => minifloat::shrunk_value(codes, kind) * shrinkage,
                None if format.is_symmetric() => {
                    (codes << (32 - format.bits()) >> (32 - format.bits())).to(Scalar::F32)
                }
                None => (codes & ((1 << format.bits()) - 1)).to(Scalar::F32),
            };
            roundings.iter().rev().fold(
                block::decoded(number, multiplier, bias, to),
                |value, op| match *op {
                    Op::Unary(op) => scalar::unary(op, value, DType::F32),
                    _ => scalar::round(value, DType::BF16),
                },
            )
        }
    }

    /// Writes the panel that the register tile takes.
    pub fn decode<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: Tile,
        records: Packed<'b>,
        dot: Option<Dot>,
        to: Pointer<'b>,
    ) {
        self.each_row(cx, tile, records, dot, |row, step, vectors| {
            for (column, vector) in (0..).step_by(cx.lanes).zip(vectors) {
                to.at(row * tile.columns()).at(step * tile.columns() + column).store(vector);
            }
        });
    }

    /// Multiplies `height` rows, which are too few to be worth a decoded panel, straight by the codes.
    pub fn multiply<'b>(
        &self,
        cx: &Emitter<'b>,
        tile: Tile,
        (left, height): (Matrix<'b>, i64),
        records: Packed<'b>,
        dot: Option<Dot>,
        finish: impl Fn(i64, i64, Val<'b>),
    ) {
        let chains = if height * tile.vectors < LEAST_SUMS { 2 } else { 1 };
        let zero = cx.b.float(Scalar::F32, 0.0).splat(cx.lanes);
        let places = (0..height).cartesian_product(0..tile.vectors);
        let sums = places
            .map(|place| (place, (0..chains).map(|_| cx.b.variable(zero)).collect_vec()))
            .collect_vec();
        self.each_row(cx, tile, records, dot, |k, step, vectors| {
            for ((row, vector), sums) in &sums {
                let factor = left.row(*row).at(k).at(step).load(1);
                let sum = sums[step as usize % chains];
                sum.set(cx.add_product(sum.get(), [factor, vectors[*vector as usize]], dot));
            }
        });
        for ((row, vector), sums) in &sums {
            finish(
                *row,
                vector * tile.lanes,
                sums[1..].iter().fold(sums[0].get(), |total, sum| total + sum.get()),
            );
        }
    }
}
