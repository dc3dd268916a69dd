//! Attention's backward pass, in five products and with no score matrix.
//!
//! A block of queries keeps its scores for all the keys, so it makes its own softmax, and needs nothing
//! that the forward pass computed. Those scores lie in panels, as the right operand of a product does.
//! That makes the sums for the keys and the values plain products too, if they are kept transposed.
//!
//! ```text
//! for each tile of work (a head, a part of its queries):
//!     pack the keys and the values; clear dkᵀ and dvᵀ
//!     for each block of queries in the part:
//!         for each panel of keys that the block sees: S = q kᵀ, scaled and masked; find the peaks
//!         for each of those panels: E = exp(S - peak); dP = dy vᵀ; add up E, and E dP
//!         for each of those panels:
//!             P = E / ΣE; dS = scale P (dP - ΣE dP / ΣE)
//!             dvᵀ += dyᵀ P; dkᵀ += qᵀ dS; dq += dS k
//!         run the epilogue on dq
//!     store dk and dv
//! if a head has several parts, a second launch adds up their dk and their dv, in order
//! ```
//!
//! Dropout zeroes dP, and the P that dv takes. If the scores' gradient is wanted, dS is stored as it is made.

mod block;

use std::iter::zip;

use opweld_ir::kernel::{Pointer, Scalar};
use opweld_ir::{DType, NanRows, Op, Size, Value};

use crate::schedule::cpu::pack::{Matrix, Source};
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::cpu::tile::Tile;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::Range;
use crate::schedule::emit::scalar;
use crate::schedule::{PanelSource, Schedule, Skeleton, Task};
use block::Block;

/// The most queries in a block. Each block goes over all the keys, values and their sums once, and a
/// causal one computes half a square of this side in vain.
const QUERIES: i64 = 96;

/// The elements in a tile of the second launch.
const MERGED: i64 = 4096;

/// An operand, as a matrix for each head.
#[derive(Clone, Copy)]
struct Operand<'a> {
    value: Value,
    rows: &'a Size,
    columns: &'a Size,
}

struct Gradient<'a> {
    /// The gradient of the queries.
    value: Value,
    dy: Operand<'a>,
    q: Operand<'a>,
    k: Operand<'a>,
    v: Operand<'a>,
    mask: Option<Value>,
    keep: Option<Value>,
    batch_shape: &'a [Size],
    scale: Option<f64>,
    causal: bool,
    nan_rows: NanRows,
    dtype: DType,
    tile: Tile,
    block_rows: Size,
    /// Of each head. They change the sums, so they are for the nominal cores.
    parts: Size,
}

/// What all the blocks of a head share. A row of each matrix is a panel.
struct Head<'b> {
    number: Size,
    index: Vec<Size>,
    /// These four have a column for each key.
    keys_turned: Matrix<'b>,
    values_turned: Matrix<'b>,
    key_sums: Matrix<'b>,
    value_sums: Matrix<'b>,
    /// This has a row for each key.
    keys: Matrix<'b>,
}

pub(in crate::schedule::cpu) fn schedule(task: Task, value: Value) -> Schedule {
    let gradient = Gradient::of(task, value);
    let lanes = gradient.tile.lanes as usize;
    let mut stages = vec![task.stage(Skeleton::Attention, lanes, |cx| gradient.emit(cx))];
    let is_cut = gradient.parts.exceeds(1);
    if is_cut == 0 {
        return Schedule { stages, panels: None };
    }
    stages.push(task.stage(Skeleton::Merge, lanes, |cx| gradient.merge(cx) * &is_cut));
    let bytes = is_cut * &gradient.parts * gradient.part_len() * gradient.dtype.bytes() as i64;
    Schedule { stages, panels: Some(PanelSource::Temporary(bytes)) }
}

impl<'a> Gradient<'a> {
    fn of(task: Task<'a>, value: Value) -> Self {
        let node = task.body.node(value);
        let Op::AttentionGradient { scale, causal, nan_rows } = node.op else {
            unreachable!("the skeleton was chosen by this op")
        };
        let [dy, q, k, v] = [0, 1, 2, 3].map(|position| {
            let value = node.args[position];
            let [rows, columns] =
                task.body.ty(value).shape.last_chunk().expect("attention is of matrices");
            Operand { value, rows, columns }
        });
        let batch_shape = &node.ty.shape[..node.ty.rank() - 2];
        let dtype = node.ty.dtype;
        let tile = Tile::tuned(
            task,
            task.machine.cpu().attention_tile,
            task.lanes(scalar::held_as(dtype)),
        );

        let blocks = q.rows.ceil_div(task.knobs.get("queries", QUERIES, [48, 192])).maximum(1);
        // A block's queries are the rows of some products, and lie along the lanes in the packing of others.
        let unit = num_integer::lcm(tile.rows, tile.lanes);
        let block_rows = q.rows.ceil_div(&blocks).ceil_div(unit).maximum(1) * unit;
        // A part packs all the keys, which two blocks pay for.
        let for_cores = Size::from(task.machine.rates.cores as i64)
            .ceil_div(Size::product(batch_shape).maximum(1));
        let parts = for_cores.minimum(blocks.floor_div(2)).maximum(1);
        let scale = scale.map(|scale| scale.get());
        Self {
            value,
            dy,
            q,
            k,
            v,
            mask: node.args.get(4).copied(),
            keep: node.args.get(5).copied(),
            batch_shape,
            scale,
            causal,
            nan_rows,
            dtype,
            tile,
            block_rows,
            parts,
        }
    }

    fn held(&self) -> Scalar {
        scalar::held_as(self.dtype)
    }

    fn heads(&self) -> Size {
        Size::product(self.batch_shape)
    }

    /// The elements of an operand's gradient.
    fn count(&self, operand: Operand) -> Size {
        self.heads() * operand.rows * operand.columns
    }

    /// What one part of every head leaves for the second launch: dk, and then dv.
    fn part_len(&self) -> Size {
        self.count(self.k) + self.count(self.v)
    }

    /// For the keys and the values, if their gradient is wanted: where it goes, and its offset in a part.
    fn results_by_key<'b>(&self, cx: &Emitter<'b>) -> [Option<(Pointer<'b>, Size)>; 2] {
        [(1, 0.into()), (2, self.count(self.k))]
            .map(|(number, offset)| Some((cx.further_result(number)?, offset)))
    }

    /// Gives the number of tiles.
    fn emit(&self, cx: &Emitter) -> Size {
        let heads = self.heads();
        let parts = cx.size(&self.parts);
        let block_rows = cx.size(&self.block_rows);
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |work| {
            let number = cx.uniform(work.floor_div(parts), &heads);
            let part = work.floor_mod(parts);
            let head = self.begin(cx, &number);
            // The parts take blocks by turns, since later causal ones see more keys.
            cx.b.repeat(part * block_rows, cx.size(self.q.rows), parts * block_rows, |top| {
                let bottom = (top + block_rows).min(cx.size(self.q.rows));
                Block::new(cx, self, &head, (top, bottom)).emit();
            });
            let all_sums = [(self.k, head.key_sums), (self.v, head.value_sums)];
            for ((operand, sums), result) in zip(all_sums, self.results_by_key(cx)) {
                let Some((mut to, offset)) = result else { continue };
                if self.parts != 1 {
                    let partial = cx
                        .panels(self.held())
                        .at(part * cx.size(&self.part_len()) + cx.size(&offset));
                    to = to.or_unless(parts.eq(1), partial);
                }

                self.store_turned(
                    cx,
                    sums,
                    operand,
                    to.at(cx.size(&(&number * operand.rows * operand.columns))),
                );
            }
        });
        heads * &self.parts
    }

    fn begin<'b>(&self, cx: &Emitter<'b>, number: &Size) -> Head<'b> {
        let Tile { lanes, .. } = self.tile;
        let columns = self.tile.columns();
        // A panel has room for whole register tiles, and for whole squares to turn.
        let panels = |rows: &Size, all_columns: &Size| {
            cx.matrix(
                self.held(),
                all_columns.ceil_div(columns),
                (rows + lanes.max(self.tile.rows)) * columns,
            )
        };
        let head = Head {
            number: number.clone(),
            index: cx.unflatten(number, self.batch_shape),
            keys_turned: panels(self.k.columns, self.k.rows),
            values_turned: panels(self.v.columns, self.v.rows),
            key_sums: panels(self.k.columns, self.k.rows),
            value_sums: panels(self.v.columns, self.v.rows),
            keys: panels(self.k.rows, self.k.columns),
        };
        for (operand, is_turned, to) in [
            (self.k, true, head.keys_turned),
            (self.v, true, head.values_turned),
            (self.k, false, head.keys),
        ] {
            operand.as_source(&head.index, is_turned, |source| {
                let whole: Range = (cx.b.index(0), cx.size(source.rows));
                cx.b.repeat(0, cx.size(source.columns).ceil_div(columns), 1, |panel| {
                    source.pack_panel(
                        cx,
                        to.row(panel),
                        whole,
                        source.rows,
                        panel * columns,
                        columns,
                    )
                });
            });
        }
        for sums in [head.key_sums, head.value_sums] {
            cx.clear(sums.start, cx.size(self.k.rows).ceil_div(columns) * sums.stride, self.held());
        }
        head
    }

    /// Stores `sums`, which have a column for each key, with a row for each.
    fn store_turned<'b>(
        &self,
        cx: &Emitter<'b>,
        sums: Matrix<'b>,
        operand: Operand,
        to: Pointer<'b>,
    ) {
        let columns = self.tile.columns();
        let keys = cx.size(operand.rows);
        let square = cx.matrix(self.held(), self.tile.lanes, self.tile.lanes);
        cx.b.repeat(0, keys, self.tile.lanes, |key| {
            let panel =
                Matrix { start: sums.row(key.floor_div(columns)), stride: cx.b.index(columns) };
            cx.b.repeat(0, cx.size(operand.columns), self.tile.lanes, |entry| {
                for (line, vector) in
                    (0_i64..).zip(cx.turn(panel.below(entry), key.floor_mod(columns)))
                {
                    square.row(line).store(vector);
                }
                let is_whole = operand.columns.exact_div(self.tile.lanes).is_some();
                let tail = if is_whole {
                    None
                } else {
                    Some(cx.first_lanes(cx.size(operand.columns) - entry))
                };
                cx.b.repeat(0, (keys - key).min(self.tile.lanes), 1, |line| {
                    let place = to.at((key + line) * cx.size(operand.columns) + entry);
                    place.store_masked(square.row(line).load(cx.lanes), tail);
                });
            });
        });
    }

    /// Adds up the parts. Gives the number of tiles.
    fn merge(&self, cx: &Emitter) -> Size {
        let (first, end) = cx.tiles();
        for (operand, result) in zip([self.k, self.v], self.results_by_key(cx)) {
            let Some((to, offset)) = result else { continue };
            let count = self.count(operand);
            let [start, end] = [first, end].map(|tile| (tile * MERGED).min(cx.size(&count)));
            Sweep::ragged(&count).over(cx, start, end, |step| {
                let partials = cx.panels(self.held()).at(cx.size(&offset) + step.first);
                let sum = cx.b.variable(cx.b.float(self.held(), 0.0).splat(cx.lanes));
                cx.b.repeat(0, cx.size(&self.parts), 1, |part| {
                    let partial = partials.at(part * cx.size(&self.part_len()));
                    sum.set(sum.get() + partial.load_masked(cx.lanes, step.tail));
                });
                to.at(step.first).store_masked(sum.get(), step.tail);
            });
        }
        self.count(self.k).maximum(self.count(self.v)).ceil_div(MERGED)
    }
}

impl Operand<'_> {
    /// Lends `pack` the matrix of the head at `index`, or its transpose.
    fn as_source(self, index: &[Size], is_turned: bool, pack: impl FnOnce(&Source)) {
        let index = |_: &Emitter, row: &Size, column: &Size| {
            let within = if is_turned { [column, row] } else { [row, column] };
            [index, &within.map(Size::clone)].concat()
        };
        let (rows, columns) =
            if is_turned { (self.columns, self.rows) } else { (self.rows, self.columns) };
        pack(&Source { value: self.value, rows, columns, index: &index })
    }
}
