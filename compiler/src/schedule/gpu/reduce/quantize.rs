//! The quantised results of a row kernel.
//!
//! A block along a row lies in neighbouring threads, which agree on its scale by shuffles. Blocks
//! across the rows have a launch of their own, which is handed each row's reductions.

use itertools::Itertools;
use opweld_ir::kernel::{Conversion, Pointer, Scalar, Val};
use opweld_ir::{Blocks, DType, Graph, Op, Part, Size, Value};

use super::row::Slot;
use crate::fuse::{Band, Frame, Role};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::passes::is_reduction;
use crate::schedule::emit::quantized::block::{self, Encoder};
use crate::schedule::emit::scalar;
use crate::schedule::gpu::THREADS;
use crate::schedule::gpu::team::Team;

/// The rows of a band that are read at a time. No word has more codes.
const TOGETHER: i64 = 8;

/// The results that are parts of one quantised tensor.
pub(super) struct Quantizer {
    pub blocks: Blocks,
    pub band: Option<Band>,
    /// The length of the axis that is cut into blocks.
    pub len: Size,
    source: Value,
    tensor_scale: Option<Value>,
    results: Vec<(usize, Part)>,
}

impl Quantizer {
    pub fn all(body: &Graph, frame: &Frame) -> Vec<Self> {
        let results = frame.results(body, Role::Quantized).collect_vec();
        let key = |value: Value| (Blocks::of(&body.node(value).op), &body.node(value).args);
        let quantizer = |&(_, value): &(usize, Value)| {
            let part = |&(position, other): &(usize, Value)| match body.node(other).op {
                Op::Quantize { part, .. } if key(other) == key(value) => Some((position, part)),
                _ => None,
            };
            let (blocks, args) = key(value);
            Some(Self {
                blocks: blocks?,
                band: Band::of(body, value),
                len: body.ty(args[0]).shape[blocks?.axis].clone(),
                source: args[0],
                tensor_scale: args.get(1).copied(),
                results: results.iter().filter_map(part).collect(),
            })
        };
        results.iter().unique_by(|(_, value)| key(*value)).filter_map(quantizer).collect()
    }

    /// Whether its blocks follow each other all along a row of `width`.
    pub fn spans(&self, width: &Size) -> bool {
        self.len == *width || self.len.exact_div(self.blocks.len).is_some()
    }

    /// The measures of entries, or for those that do not exist some that are no greater than any.
    fn measures<'b>(&self, entries: Val<'b>, exist: Val<'b>) -> Vec<Val<'b>> {
        let or_least = |measure: Val<'b>| {
            if measure.scalar().is_float() {
                exist.select(measure, f64::NEG_INFINITY)
            } else {
                exist.select(measure, 0)
            }
        };
        block::measures(self.blocks.format, entries).into_iter().map(or_least).collect()
    }

    fn encoder<'b>(&self, cx: &Emitter<'b>, greatest: &[Val<'b>]) -> Encoder<'b> {
        let tensor_scale =
            self.tensor_scale.map(|scale| cx.point(None).at(scale, Vec::new()).lane(0));
        Encoder::new(self.blocks, greatest, tensor_scale)
    }

    fn store_parameters<'b>(
        &self,
        cx: &Emitter<'b>,
        encoder: &Encoder<'b>,
        offset: Val<'b>,
        is_wanted: Val<'b>,
    ) {
        for &(position, part) in self.results.iter().filter(|(_, part)| *part != Part::Codes) {
            let dtype = cx.body.ty(cx.body.outputs()[position].1).dtype;
            cx.result(position)
                .at(offset)
                .store_masked(encoder.stored(part, dtype), Some(is_wanted));
        }
    }

    fn codes<'b>(&self, cx: &Emitter<'b>) -> Vec<Pointer<'b>> {
        let codes = self.results.iter().filter(|(_, part)| *part == Part::Codes);
        codes.map(|&(position, _)| cx.result(position)).collect()
    }

    /// Quantises one vector of the line of this `number`, which has `len` entries if it `exists`.
    pub fn along<'b>(
        &self,
        cx: &Emitter<'b>,
        threads: i64,
        (number, len): (Val<'b>, &Size),
        exists: Val<'b>,
        slot: &mut Slot<'_, 'b>,
    ) {
        let Blocks { format, len: block, .. } = self.blocks;
        let lanes = cx.lanes as i64;
        let entries = slot.point.at_offset(self.source, &slot.offset).splat(cx.lanes);
        let team = Team { low: cx.b.index(0), high: cx.b.index((block / lanes).ilog2().into()) };
        let greatest = self.measures(entries, slot.is_wanted).into_iter().map(|measure| {
            let dtype = if measure.scalar().is_float() { DType::F32 } else { DType::I32 };
            team.combine(cx, threads, (measure.fold_lanes(block::greater), dtype), block::greater)
        });
        let encoder = self.encoder(cx, &greatest.collect_vec());
        let offset = number * cx.size(&len.ceil_div(block)) + slot.number.floor_div(block / lanes);
        self.store_parameters(cx, &encoder, offset, slot.is_wanted & team.member(cx).eq(0));

        // The last word of a line is filled up with zeros.
        let codes = slot.is_wanted.select(encoder.code(entries), 0);
        let (bytes, first, is_own) = match (format.bits(), lanes) {
            (8, _) => (codes, slot.number * lanes, exists),
            (_, 1) => (
                codes | (codes.shuffle_xor(1) << 4),
                slot.number >> 1,
                exists & (slot.number & 1).eq(0),
            ),
            (_, 2) => (codes.lane(0) | (codes.lane(1) << 4), slot.number, exists),
            _ => (block::nibbles(codes), slot.number * (lanes / 2), exists),
        };
        let line = cx.size(&(len.ceil_div(format.codes_per_word()) * format.word().bytes() as i64));
        for result in self.codes(cx) {
            result
                .cast(Scalar::I8)
                .at(number * line + first)
                .store_masked(bytes, Some(is_own & first.lt(line)));
        }
    }

    /// Each thread goes down one vector of a band's columns: for its scales, and then for its codes.
    /// It gives the number of tiles.
    pub fn across(&self, cx: &Emitter, band: &Band, frame: &Frame) -> Size {
        let Blocks { format, len, .. } = self.blocks;
        let width = &frame.rows.run;
        let b = cx.b;
        let bands = band.per_matrix() * &band.matrices;
        let vectors = cx.vectors(width);
        let per_word = format.codes_per_word();
        let thread = cx.tile() * THREADS + b.thread();
        let (number, column) = cx.split(thread, &bands, &vectors);
        let (matrix, within) = cx.split(number, &band.matrices, &band.per_matrix());
        let top = within * len;
        let columns = cx.vector(column, width);
        let height = (cx.size(&band.rows) - top).min(len);
        let entries = |place| {
            let place: Val = place;
            let row = matrix * cx.size(&band.rows) + top + place;
            let exists = place.lt(height);
            let mut point = cx.point_if(exists);
            for (value, handed) in handed_over(cx, frame) {
                point.give(
                    value,
                    scalar::decode(
                        handed.at(row).load_masked(1, Some(exists)),
                        cx.body.ty(value).dtype,
                    ),
                );
            }
            let offset = cx.uniform(row, &frame.rows.outer) * width + &columns;
            (point.at_offset(self.source, &offset).splat(cx.lanes), exists)
        };
        let measures = |place| {
            let (entries, exist) = entries(place);
            self.measures(entries, exist)
        };
        b.when(thread.lt(cx.size(&(&bands * &vectors))), || {
            let greatest =
                measures(b.index(0)).into_iter().map(|first| b.variable(first)).collect_vec();
            b.repeat(0, height, TOGETHER, |first| {
                for (old, new) in
                    (0..TOGETHER).flat_map(|place| greatest.iter().zip(measures(first + place)))
                {
                    old.set(block::greater(old.get(), new));
                }
            });
            let encoder =
                self.encoder(cx, &greatest.iter().map(|measure| measure.get()).collect_vec());
            let start = cx.first_of(&columns);
            let always = b.index(0).eq(0);
            self.store_parameters(cx, &encoder, number * cx.size(width) + start, always);

            let word = scalar::stored_as(format.word());
            let first_word =
                matrix * cx.size(&band.rows.ceil_div(per_word)) + top.floor_div(per_word);
            b.repeat(0, height, TOGETHER, |first| {
                let rows = (0..TOGETHER).map(|place| entries(first + place)).collect_vec();
                for (step, rows) in (0..).zip(rows.chunks(per_word as usize)) {
                    let codes = (0..).zip(rows).map(|(place, &(entries, exist)): (i64, _)| {
                        exist.select(
                            encoder.code(entries).convert(Conversion::Unsigned, word)
                                << (place * format.bits()),
                            0,
                        )
                    });
                    let line = first_word + first.floor_div(per_word) + step as i64;
                    let codes = codes.reduce(|a, b| a | b);
                    for (result, codes) in self.codes(cx).into_iter().cartesian_product(codes) {
                        result
                            .at(line * cx.size(width) + start)
                            .store_masked(codes, Some(rows[0].1));
                    }
                }
            });
        });
        (bands * vectors).ceil_div(THREADS)
    }
}

/// The reductions that the launch for bands may need.
fn reductions<'a>(body: &'a Graph, frame: &'a Frame) -> impl Iterator<Item = Value> + 'a {
    let is_of_rows =
        |&value: &Value| is_reduction(body, value) && body.ty(value).count() == frame.rows.count();
    let has_bands = frame.bands(body).next().is_some();
    body.values().filter(move |_| has_bands).filter(is_of_rows)
}

/// Each of those, and where it is kept for each row.
pub(super) fn handed_over<'b>(cx: &Emitter<'b>, frame: &Frame) -> Vec<(Value, Pointer<'b>)> {
    let place = |(number, value): (i64, Value)| {
        let start = cx.panels(Scalar::I64).at(cx.size(&frame.rows.count()) * number);
        (value, start.cast(scalar::stored_as(cx.body.ty(value).dtype)))
    };
    (0..).zip(reductions(cx.body, frame)).map(place).collect()
}

pub(super) fn handed_bytes(body: &Graph, frame: &Frame) -> Size {
    frame.rows.count() * (reductions(body, frame).count() * Scalar::I64.bytes()) as i64
}
