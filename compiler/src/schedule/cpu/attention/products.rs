//! The two products of a tile's queries: with the keys, and of their weights with the values.

use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Val};

use super::{Attention, ScoreTile, Scratch};
use crate::schedule::cpu::pack::{Matrix, Source};
use crate::schedule::cpu::tile::Operands;
use crate::schedule::emit::emitter::Emitter;

impl Attention<'_> {
    pub(super) fn pack_keys_and_values<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        head: &[Size],
        keys: (Val<'b>, Val<'b>),
    ) {
        let columns = self.tile.columns();
        let index = |_: &Emitter, row: &Size, column: &Size| {
            [head, &[row.clone(), column.clone()]].concat()
        };
        let transposed = |cx: &Emitter, row: &Size, column: &Size| index(cx, column, row);
        let source = Source {
            value: self.args[1],
            rows: self.depth,
            columns: self.keys,
            index: &transposed,
        };
        cx.b.repeat(0, (keys.1 - keys.0).ceil_div(columns), 1, |panel| {
            let whole = (cx.b.index(0), cx.size(self.depth));
            let to = scratch.keys.row(panel);
            source.pack_panel(cx, to, whole, self.depth, keys.0 + panel * columns, columns);
        });
        let source =
            Source { value: self.args[2], rows: self.keys, columns: self.width, index: &index };
        cx.b.repeat(0, cx.size(self.width).ceil_div(columns), 1, |panel| {
            // A causal block may stop short of a whole vector of keys, which a sweep may not.
            let end = (keys.1.ceil_div(self.tile.lanes) * self.tile.lanes).min(cx.size(self.keys));
            let to = scratch.values.row(panel);
            let most = self.block_keys.into();
            source.pack_panel(cx, to, (keys.0, end), &most, panel * columns, columns);
        });
    }

    fn multiply<'b>(
        &self,
        cx: &Emitter<'b>,
        score_tile: &ScoreTile<'_, 'b>,
        (left, right): (Matrix<'b>, Pointer<'b>),
        depth: Val<'b>,
        finish: impl Fn(i64, i64, Val<'b>),
    ) {
        let operands = Operands {
            left,
            rows: score_tile.rows,
            right,
            right_dtype: self.wide,
            dot: None,
            depth,
            ahead: None,
        };
        self.tile.multiply(cx, operands, self.queries.as_constant(), finish);
    }

    pub(super) fn score<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        score_tile: &ScoreTile<'_, 'b>,
    ) {
        let b = cx.b;
        let columns = self.tile.columns();
        b.repeat(0, score_tile.keys.ceil_div(columns), 1, |panel| {
            let operands = (scratch.queries.below(score_tile.row), scratch.keys.row(panel));
            let corner = scratch.scores.start.at(panel * columns);
            self.multiply(cx, score_tile, operands, cx.size(self.depth), |row, column, sum| {
                corner.at(scratch.scores.stride * row + column).store(sum)
            });
        });
    }

    pub(super) fn accumulate<'b>(
        &self,
        cx: &Emitter<'b>,
        scratch: &Scratch<'b>,
        score_tile: &ScoreTile<'_, 'b>,
    ) {
        let columns = self.tile.columns();
        cx.b.repeat(0, cx.size(self.width).ceil_div(columns), 1, |panel| {
            let corner = scratch.sums.row(score_tile.row).at(panel * columns);
            let operands = (scratch.scores, scratch.values.row(panel));
            self.multiply(cx, score_tile, operands, score_tile.keys, |row, column, sum| {
                let place = corner.at(scratch.sums.stride * row + column);
                place.store(place.load(cx.lanes).mul_add(scratch.decays.at(row).load(1), sum));
            });
        });
    }
}
