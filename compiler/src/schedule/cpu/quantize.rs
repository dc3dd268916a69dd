//! The quantised results of a row kernel.
//!
//! The row's last pass leaves its values in scratch memory, and the blocks are made from there, so
//! they need not line up with that pass's vectors, and can lie along the row or across a band.

use itertools::Itertools;
use opweld_ir::kernel::{Conversion, Pointer, Scalar, Val};
use opweld_ir::{Blocks, Op, Part, Size, Value};

use super::pack::Matrix;
use super::sweep::{Step, Sweep};
use crate::fuse::{Band, Frame, Role};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::point::Point;
use crate::schedule::emit::quantized::block::{self, Encoder};
use crate::schedule::emit::scalar;

/// The most entries of a block that are handled as one vector: a whole MX block.
const PIECE: i64 = 32;

pub(super) struct Quantizers<'e, 'b> {
    /// Each value that is quantised, and its latest rows.
    staged: Vec<(Value, Matrix<'b>)>,
    all: Vec<Quantizer<'e, 'b>>,
}

/// The results that are parts of one quantised tensor.
struct Quantizer<'e, 'b> {
    cx: &'e Emitter<'b>,
    blocks: Blocks,
    band: Option<Band>,
    staged: Matrix<'b>,
    tensor_scale: Option<Val<'b>>,
    /// The length of a row, and of the axis that is cut into blocks.
    width: &'e Size,
    len: &'e Size,
    results: Vec<(usize, Part)>,
}

impl<'e, 'b> Quantizers<'e, 'b> {
    pub fn new(cx: &'e Emitter<'b>, frame: &'e Frame) -> Self {
        let body = cx.body;
        let width = &frame.rows.run;
        let height = frame.bands(body).next().map(|band| band.height);
        let results = frame.results(body, Role::Quantized).collect_vec();
        let key = |value: Value| (Blocks::of(&body.node(value).op), &body.node(value).args);
        let sources = results.iter().map(|&(_, value)| body.node(value).args[0]).unique();
        // The last block of a row may be read whole.
        let stage =
            |source| (source, cx.matrix(Scalar::F32, height.unwrap_or(1), width + 4 * PIECE));
        let staged = sources.map(stage).collect_vec();
        let quantizer = |&(_, value): &(usize, Value)| {
            let (blocks, args) = key(value);
            let part = |&(position, other): &(usize, Value)| match body.node(other).op {
                Op::Quantize { part, .. } if key(other) == key(value) => Some((position, part)),
                _ => None,
            };
            Some(Quantizer {
                cx,
                blocks: blocks?,
                band: Band::of(body, value),
                staged: staged.iter().find(|(source, _)| *source == args[0])?.1,
                tensor_scale: args.get(1).map(|&scale| cx.point(None).at(scale, Vec::new())),
                width,
                len: &body.ty(args[0]).shape[blocks?.axis],
                results: results.iter().filter_map(part).collect(),
            })
        };
        let all =
            results.iter().unique_by(|(_, value)| key(*value)).filter_map(quantizer).collect();
        Self { staged, all }
    }

    /// Keeps one vector of the row that has this `place` in its band.
    pub fn stage(&self, place: Val<'b>, step: &Step<'b>, point: &mut Point<'_, 'b>, offset: &Size) {
        for &(source, staged) in &self.staged {
            let values = point.at_offset(source, offset).splat(point.cx.lanes);
            staged.row(place).at(step.first).store_masked(values, step.tail);
        }
    }

    pub fn end_row(&self, row: Val<'b>, place: Val<'b>) {
        for own in self.all.iter().filter(|own| own.band.is_none()) {
            own.along(row, place);
        }
    }

    pub fn end_band(&self, number: Val<'b>, height: Val<'b>) {
        for (own, band) in self.all.iter().filter_map(|own| Some((own, own.band.as_ref()?))) {
            own.across(band, number, height);
        }
    }
}

impl<'b> Quantizer<'_, 'b> {
    /// Stores the block's parameters at `offset`, and gives the results that take its codes.
    fn store_parameters(
        &self,
        encoder: &Encoder<'b>,
        offset: Val<'b>,
        mask: Option<Val<'b>>,
    ) -> Vec<Pointer<'b>> {
        let (codes, others): (Vec<_>, Vec<_>) =
            self.results.iter().partition(|(_, part)| *part == Part::Codes);
        for &(position, part) in others {
            let dtype = self.cx.body.ty(self.cx.body.outputs()[position].1).dtype;
            self.cx.result(position).at(offset).store_masked(encoder.stored(part, dtype), mask);
        }
        codes.into_iter().map(|&(position, _)| self.cx.result(position)).collect()
    }

    fn along(&self, row: Val<'b>, place: Val<'b>) {
        let cx = self.cx;
        let block = self.blocks.len;
        let lines = cx.size(&self.width.exact_div(self.len).unwrap_or(1.into()));
        let len = cx.size(self.len);
        let whole = cx.size(&self.len.floor_div(block));
        cx.b.repeat(0, lines, 1, |part| {
            let line = row * lines + part;
            let from = self.staged.row(place).at(part * len);
            cx.b.repeat(0, whole, 1, |number| self.block(from, line, number, None));
            if self.len.exact_div(block).is_none() {
                let rest = len - whole * block;
                cx.b.when(rest.gt(0), || self.block(from, line, whole, Some(rest)));
            }
        });
    }

    /// One block of a line, which has only `rest` entries if it is short.
    fn block(&self, from: Pointer<'b>, line: Val<'b>, number: Val<'b>, rest: Option<Val<'b>>) {
        let cx = self.cx;
        let Blocks { format, len, .. } = self.blocks;
        let from = from.at(number * len);
        let lanes = len.min(PIECE) as usize;
        let starts = (0..len).step_by(lanes);
        let or_else = |start: i64, found: Val<'b>, otherwise: &dyn Fn() -> Val<'b>| match rest {
            Some(rest) => {
                cx.b.lane_numbers(Scalar::I32, lanes)
                    .lt((rest - start).to(Scalar::I32))
                    .select(found, otherwise())
            }
            None => found,
        };
        let pieces = starts
            .clone()
            .map(|start| or_else(start, from.at(start).load(lanes), &|| from.load(1)))
            .collect_vec();
        let measures = pieces.iter().map(|&piece| block::measures(format, piece));
        let greatest = measures
            .reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| block::greater(a, b)).collect());
        let greatest = greatest
            .into_iter()
            .flatten()
            .map(|lanes| lanes.fold_lanes(block::greater))
            .collect_vec();
        let encoder = Encoder::new(self.blocks, &greatest, self.tensor_scale);

        let bits = format.bits();
        let word_bytes = format.word().bytes() as i64;
        let bytes_of = |entries: Val<'b>| entries.ceil_div(format.codes_per_word()) * word_bytes;
        let first_byte = line * bytes_of(cx.size(self.len)) + number * (len * bits / 8);
        for result in
            self.store_parameters(&encoder, line * cx.size(&self.len.ceil_div(len)) + number, None)
        {
            let result = result.cast(Scalar::I8).at(first_byte);
            // Few machines can mask a store of bytes.
            let to = if rest.is_some() { cx.scratch(Scalar::I8, len) } else { result };
            for (start, &piece) in starts.clone().zip(&pieces) {
                let codes = or_else(start, encoder.code(piece), &|| cx.b.integer(Scalar::I8, 0));
                to.at(start * bits / 8).store(if bits == 8 {
                    codes
                } else {
                    block::nibbles(codes)
                });
            }
            if let Some(rest) = rest {
                cx.b.repeat(0, bytes_of(rest), 1, |byte| {
                    result.at(byte).store(to.at(byte).load(1))
                });
            }
        }
    }

    /// The blocks of the band of this `number`, which has `height` rows.
    fn across(&self, band: &Band, number: Val<'b>, height: Val<'b>) {
        let cx = self.cx;
        let Blocks { format, len, .. } = self.blocks;
        let per_word = format.codes_per_word();
        let word = scalar::stored_as(format.word());
        let [width, per_matrix, words] =
            [self.width, &band.per_matrix(), &band.rows.ceil_div(per_word)]
                .map(|size| cx.size(size));
        let first_word =
            number.floor_div(per_matrix) * words + number.floor_mod(per_matrix) * (len / per_word);
        Sweep::plain(self.width).all(cx, |step| {
            let entry = |row: Val<'b>| self.staged.row(row).at(step.first).load(cx.lanes);
            let measures = |row| block::measures(format, entry(row));
            let greatest =
                measures(cx.b.index(0)).into_iter().map(|first| cx.b.variable(first)).collect_vec();
            cx.b.repeat(1, height, 1, |row| {
                for (old, new) in greatest.iter().zip(measures(row)) {
                    old.set(block::greater(old.get(), new));
                }
            });
            let greatest = greatest.iter().map(|measure| measure.get()).collect_vec();
            let encoder = Encoder::new(self.blocks, &greatest, self.tensor_scale);
            for result in self.store_parameters(&encoder, number * width + step.first, step.tail) {
                cx.b.repeat(0, height, per_word, |first| {
                    let code = |place: i64| {
                        let code = encoder
                            .code(entry((first + place).min(height - 1)))
                            .convert(Conversion::Unsigned, word);
                        if place == 0 {
                            code
                        } else {
                            (first + place).lt(height).select(code << (place * format.bits()), 0)
                        }
                    };
                    let to =
                        result.at((first_word + first.floor_div(per_word)) * width + step.first);
                    to.store_masked(
                        (1..per_word).fold(code(0), |word, place| word | code(place)),
                        step.tail,
                    );
                });
            }
        });
    }
}
