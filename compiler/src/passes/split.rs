//! Cuts sums and extremes into two stages, so that threads can share the first, or a norm's kernel can do it.
//!
//! The cuts depend on sizes alone, so results still do not depend on the number of threads.

use opweld_ir::Binary::{Add, Div, Lt, Min, Mul, Sub};
use opweld_ir::{Binary, DType, Graph, GraphError, Op, PadMode, Reduction, Size, Type, Value};
use rustc_hash::FxHashSet;

use super::canonical::{Canonical, Known, pruned};
use crate::analysis::rows::Rows;
use crate::analysis::sites::broadcast_statistics;
use crate::cost::Work;
use crate::target::{Machine, Rates};

type Result<T = Value> = std::result::Result<T, GraphError>;

/// The tensors that a norm's backward pass moves. It cannot be shared by threads unless its sums are cut.
const HOSTED_TENSORS: f64 = 3.0;
/// Enough partial sums for any number of threads, and few enough to add up in no time.
const MOST_BLOCKS: i64 = 128;

/// A large launch has work for so many.
const SERVER_CORES: i64 = 64;

/// The most on a GPU: eight for each multiprocessor of an H100.
const MOST_GPU_BLOCKS: i64 = 1056;

/// The most elements that a GPU's block of threads keeps in its registers.
const LONGEST_HELD_ROW: i64 = 1 << 14;

/// The most rows that it adds up there.
pub(crate) const LONGEST_HELD_SUM: i64 = 4096;

/// A block has this many lines and elements or more, so that its results are few beside it.
const LEAST_LINES: i64 = 128;
const LEAST_BLOCK: i64 = 1 << 14;

/// How the terms of a sum are shared out.
enum Cut {
    /// First over this axis of this shape, then over the rest of those that are reduced.
    Axis {
        shape: Vec<Size>,
        first: usize,
        second: usize,
    },
    Blocks(Blocks),
}

/// A matrix that is summed down its columns, so many lines at a time.
struct Blocks {
    lines: Size,
    width: Size,
    height: Size,
}

/// The graph must be canonical, and stays so.
pub(crate) fn split_sums(source: &Graph, machine: &Machine) -> Result<Graph> {
    let statistics = broadcast_statistics(source);
    let mut known = Known::default();
    let mut means = FxHashSet::default();
    let covaried = covaried(source);
    // What has an element for each row of another reduction is small beside that one's work.
    let reductions = source.values().filter_map(|value| Rows::of(source, source.node(value)));
    let counts: FxHashSet<_> = reductions.map(|rows| rows.count()).collect();
    let graph = source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut splitter = Splitter(Canonical { graph, known: &mut known });
        let (Op::Reduce { kind, .. }, Some(rows)) = (&node.op, Rows::of(source, node)) else {
            return Ok(splitter.0.copy(node, args));
        };
        let is_second_stage = rows.count() == 1 && counts.contains(&rows.elements());
        let is_small = is_second_stage && !machine.is_gpu() && rows.run.as_constant().is_none();
        let stands_alone = !is_second_stage && !statistics.contains(&rows);
        let cut = match kind {
            Reduction::Sum | Reduction::Mean if !is_small => cut(&rows, &statistics, machine),
            Reduction::Min | Reduction::Max if stands_alone && node.ty.dtype.is_float() => {
                plain_cut(&rows, machine)
            }
            _ => None,
        };
        let Some(mut cut) = cut else { return Ok(splitter.0.copy(node, args)) };
        if let Cut::Blocks(blocks) = &mut cut
            && !machine.is_gpu()
        {
            blocks.make_even();
        }

        if let (Reduction::Min | Reduction::Max, Cut::Blocks(blocks)) = (kind, &cut) {
            let extreme = splitter.extreme(args[0], *kind, blocks)?;
            return splitter.0.reshape(extreme, node.ty.shape.clone());
        }

        // A covariance waits for the mean in any case, and the squares can go with it.
        let is_alone =
            !source.node(node.args[0]).args.iter().any(|factor| covaried.contains(factor));
        let squares = Squares::of(splitter.0.graph, args[0], &rows, &means).filter(|_| is_alone);
        let mut sum = splitter.sum(args[0], &cut, squares)?;
        // A sum of everything may have been cut into columns first.
        if splitter.0.graph.ty(sum).count() != rows.count() {
            sum = splitter.sum_along(sum, 2)?;
        }
        if *kind == Reduction::Mean {
            let len = splitter.number(rows.len(), node.ty.dtype.widened())?;
            sum = splitter.binary(Div, sum, len)?;
        }
        let sum = splitter.0.cast(sum, node.ty.dtype)?;
        let result = splitter.0.reshape(sum, node.ty.shape.clone())?;
        if *kind == Reduction::Mean {
            means.insert((args[0], result));
        }
        Ok::<_, GraphError>(result)
    })?;
    Ok(pruned(&graph))
}

/// The values whose product with another is reduced.
fn covaried(graph: &Graph) -> FxHashSet<Value> {
    let reductions = graph
        .values()
        .map(|value| graph.node(value))
        .filter(|node| matches!(node.op, Op::Reduce { .. }));
    let products = reductions
        .map(|node| graph.node(node.args[0]))
        .filter(|terms| terms.op == Mul.into() && terms.args[0] != terms.args[1]);
    products.flat_map(|terms| terms.args.iter().copied()).collect()
}

/// Whether a kernel that moves `tensors` of these rows is over sooner on all cores, with a second
/// stage, than on one. Sizes that are not known have to be ready for that.
fn pays(rows: &Rows, tensors: f64, rates: &Rates) -> bool {
    let Some(elements) = rows.elements().as_constant() else { return true };
    let work = Work::new(tensors * elements as f64 * size_of::<f32>() as f64, elements as f64);
    let second_stage = Work::new(0.0, 0.0);
    rates.time_ns(work) + rates.time_ns(second_stage) < rates.time_ns(work.in_tiles(1.0))
}

/// `statistics` are the rows of the graph's norms.
fn cut(rows: &Rows, statistics: &[Rows], machine: &Machine) -> Option<Cut> {
    let Rows { outer, runs, inner, run } = rows;
    let is_worthwhile = pays(rows, 1.0, &machine.rates);
    if is_worthwhile && machine.is_gpu() && leaves_gpu_idle(rows, statistics) {
        return Some(Cut::by_runs(rows));
    }

    let is_matrix = *outer == 1 && *run == 1;
    if statistics.contains(rows) {
        // Each block is read twice, so it has to stay in the cache.
        return Cut::blocks(runs, inner, least_height(inner))
            .filter(|_| is_matrix && is_worthwhile);
    }
    // A norm by columns gives these sums on its way.
    if statistics.iter().any(|host| host.are_columns() && host.ungrouped() == *rows) {
        return None;
    }
    if pays(rows, HOSTED_TENSORS, &machine.rates) {
        let mut hosts = statistics.iter().filter(|host| host.elements() == rows.elements());
        if let Some(cut) = hosts.find_map(|host| hosted_cut(rows, host, machine)) {
            return Some(cut);
        }
    }

    plain_cut(rows, machine)
}

/// For a reduction of a whole tensor, or down the columns of one matrix, in a kernel of its own.
fn plain_cut(rows: &Rows, machine: &Machine) -> Option<Cut> {
    let Rows { outer, runs, inner, run } = rows;
    let is_total = rows.count() == 1;
    let is_matrix = *outer == 1 && *run == 1;
    if !pays(rows, 1.0, &machine.rates) || !(is_total || is_matrix) {
        return None;
    }
    let lines = if is_total { run } else { runs };
    let most_blocks = if machine.is_gpu() { MOST_GPU_BLOCKS } else { MOST_BLOCKS };
    Cut::blocks(lines, inner, lines.ceil_div(most_blocks).maximum(least_height(inner)))
}

fn least_height(width: &Size) -> Size {
    Size::from(LEAST_BLOCK).floor_div(width).maximum(LEAST_LINES)
}

/// One block of threads reduces a row, so a few rows of many runs would.
fn leaves_gpu_idle(rows: &Rows, statistics: &[Rows]) -> bool {
    let are_few = rows.count().expected() < (MOST_GPU_BLOCKS / 4) as f64;
    // A norm may hold its row instead, which spares it two more reads.
    let is_short = rows.len().as_constant().is_none_or(|len| len <= LONGEST_HELD_ROW);
    let may_be_held = statistics.contains(rows) && is_short;
    are_few && !may_be_held && rows.runs != 1 && !rows.are_columns()
}

/// A cut whose first stage the kernel of a norm along `host` can do.
fn hosted_cut(rows: &Rows, host: &Rows, machine: &Machine) -> Option<Cut> {
    let height = |rows| {
        if machine.is_gpu() { hosted_gpu_height(rows) } else { hosted_height(rows, &machine.rates) }
    };
    let Rows { outer, runs, inner, run } = rows;
    let is_matrix = *outer == 1 && *run == 1;
    if !host.are_contiguous() {
        let fits = is_matrix && host.are_columns() && host.ungrouped().inner == *inner;
        let shape = [&host.outer, &host.runs, inner].map(Size::clone).into();
        (fits && host.outer != 1).then_some(Cut::Axis { shape, first: 1, second: 0 })
    } else if is_matrix && host.run == *inner {
        Cut::blocks(runs, inner, height(runs))
    } else if rows.count() == 1 && host.outer != 1 {
        Cut::blocks(&host.outer, &host.run, height(&host.outer))
    } else {
        if *run != 1 && *runs != 1 && host.run.exact_div(run).is_some() {
            Some(Cut::by_runs(rows))
        } else {
            None
        }
    }
}

/// A block of a row kernel is all that a thread has to share, so even a few rows make several.
fn hosted_height(rows: &Size, rates: &Rates) -> Size {
    // The sums of a taller block are too few beside its rows to matter.
    let for_a_server = rows.ceil_div(SERVER_CORES).minimum(64);
    // On its way there, each block's sums cost at most a sixth of its traffic.
    let for_all_cores = rows.ceil_div(rates.cores as i64).minimum(8).maximum(for_a_server);
    // Those of a lower one would be as much traffic as its rows.
    let least = rows.ceil_div(2).minimum(4);
    rows.ceil_div(MOST_BLOCKS).maximum(for_all_cores).maximum(least).maximum(1)
}

/// Blocks first grow in number until they fill a GPU, and then in height until their sums are few
/// beside their rows. None is so tall that its sums could not be kept in f32.
fn hosted_gpu_height(rows: &Size) -> Size {
    let to_fill = rows.ceil_div(MOST_GPU_BLOCKS / 4).minimum(32);
    rows.ceil_div(MOST_GPU_BLOCKS).maximum(to_fill).maximum(16).minimum(LONGEST_HELD_SUM)
}

impl Cut {
    /// Each run first, and then the runs of a row.
    fn by_runs(Rows { outer, runs, inner, run }: &Rows) -> Self {
        Self::Axis { shape: [outer, runs, inner, run].map(Size::clone).into(), first: 3, second: 1 }
    }

    /// `None` if there would be one block, or one for each line.
    fn blocks(lines: &Size, width: &Size, height: Size) -> Option<Self> {
        let is_one = (&height - lines).is_never_negative();
        if !is_one && height != 1 {
            Some(Self::Blocks(Blocks { lines: lines.clone(), width: width.clone(), height }))
        } else {
            None
        }
    }
}

impl Blocks {
    /// Takes a height that divides the lines, if one is within a factor of two. Otherwise the last block
    /// is padded, and every load of every block is masked for that.
    fn make_even(&mut self) {
        let (Some(lines), Some(height)) = (self.lines.as_constant(), self.height.as_constant())
        else {
            return;
        };
        let count = lines / height;
        let counts =
            ((count / 2).max(2)..=(2 * count).min(lines / 2)).take(2 * MOST_BLOCKS as usize);
        if let Some(count) =
            counts.filter(|own| lines % own == 0).min_by_key(|own| own.abs_diff(count))
        {
            self.height = (lines / count).into();
        }
    }

    fn count(&self) -> Size {
        self.lines.ceil_div(&self.height)
    }
}

/// Terms of the form `(x - mean)²`, with the mean of each row of `x`.
struct Squares {
    x: Value,
    mean: Value,
}

impl Squares {
    /// `means` has each value whose mean was split, and that mean.
    fn of(
        graph: &Graph,
        terms: Value,
        rows: &Rows,
        means: &FxHashSet<(Value, Value)>,
    ) -> Option<Self> {
        let operands = |value: Value, op: Binary| {
            let node = graph.node(value);
            if node.op == op.into() { Some((node.args[0], node.args[1])) } else { None }
        };
        // A half float's deviations are rounded, and a rounding may not be moved.
        let ty = graph.ty(terms);
        let (deviation, _) =
            operands(terms, Mul).filter(|(a, b)| a == b && ty.dtype == ty.dtype.widened())?;
        let (x, mean) = operands(deviation, Sub).filter(|pair| means.contains(pair))?;
        let spread = Rows::of_broadcast(&graph.ty(mean).shape, &ty.shape);
        (graph.ty(x) == ty && spread.as_ref() == Some(rows)).then_some(Self { x, mean })
    }
}

struct Splitter<'a>(Canonical<'a>);

impl Splitter<'_> {
    /// The sums along `rows` of `terms`, not yet rounded to a half float.
    fn sum(&mut self, terms: Value, cut: &Cut, squares: Option<Squares>) -> Result {
        let wide = self.0.cast(terms, self.0.graph.ty(terms).dtype.widened())?;
        match cut {
            Cut::Axis { shape, first, second } => {
                let terms = self.0.reshape(wide, shape.clone())?;
                let partials = self.sum_along(terms, *first)?;
                self.sum_along(partials, *second)
            }
            Cut::Blocks(blocks) => {
                let partials = match squares {
                    Some(squares) => self.block_squares(blocks, squares)?,
                    None => {
                        let terms = self.blocked(blocks, wide, None)?;
                        self.sum_along(terms, 1)?
                    }
                };
                self.sum_along(partials, 0)
            }
        }
    }

    fn extreme(&mut self, x: Value, kind: Reduction, blocks: &Blocks) -> Result {
        let neutral = if kind == Reduction::Max { f64::NEG_INFINITY } else { f64::INFINITY };
        let fill = self.0.graph.scalar(self.0.graph.ty(x).dtype, neutral);
        let along = |axis| Op::Reduce { kind, axes: vec![axis], keep: true };
        let blocked = self.blocked(blocks, x, Some(fill))?;
        let partials = self.0.add(along(1), &[blocked])?;
        self.0.add(along(0), &[partials])
    }

    /// Each block's part of Σ (x - mean)², found from deviations about the block's own mean, so that
    /// the pass over `x` need not wait for the mean of all. A covariance cannot be had this way: an
    /// infinite factor would meet deviations of the wrong sign.
    fn block_squares(&mut self, blocks: &Blocks, Squares { x, mean }: Squares) -> Result {
        let dtype = self.0.graph.ty(x).dtype;
        let x = self.blocked(blocks, x, None)?;
        let total = self.sum_along(x, 1)?;
        let lines = self.lines_in_each(blocks, dtype)?;
        let own_mean = self.binary(Div, total, lines)?;
        let deviations = self.binary(Sub, x, own_mean)?;
        let deviations = self.without_padding(blocks, deviations)?;
        let squares = self.binary(Mul, deviations, deviations)?;
        let own = self.sum_along(squares, 1)?;
        let residue = self.sum_along(deviations, 1)?;

        // Σ (d + s)² = Σ d² + s (2 Σ d + n s), and rounding leaves Σ d not quite zero.
        let total = self.stored(total)?;
        let own = self.stored(own)?;
        let residue = self.stored(residue)?;
        let own_mean = self.binary(Div, total, lines)?;
        let mean = self.0.reshape(mean, vec![blocks.width.clone()])?;
        let shift = self.binary(Sub, own_mean, mean)?;
        let twice = self.binary(Add, residue, residue)?;
        let spread = self.binary(Mul, lines, shift)?;
        let weight = self.binary(Add, twice, spread)?;
        let correction = self.binary(Mul, shift, weight)?;
        self.binary(Add, own, correction)
    }

    /// `x` through a view, which keeps what follows, and the mean that it waits for, out of its kernel.
    fn stored(&mut self, x: Value) -> Result {
        let len = self.0.graph.ty(x).shape[0].clone();
        self.0.add(Op::Slice { axis: 0, start: 0.into(), len, step: 1 }, &[x])
    }

    /// `x` as `[blocks, height, width]`, the last block filled up with `fill` or zeros.
    fn blocked(&mut self, blocks: &Blocks, x: Value, fill: Option<Value>) -> Result {
        let Blocks { lines, width, height } = blocks;
        let mut x = self.0.reshape(x, vec![lines.clone(), width.clone()])?;
        let filled = blocks.count() * height;
        if filled != *lines {
            // Made by hand, because the type rules keep users from padding `...`.
            let mut pad = self.0.graph.node(x).clone();
            pad.op = Op::Pad {
                pads: vec![(0.into(), &filled - lines), Default::default()],
                mode: PadMode::Constant,
            };
            pad.ty = Type::new(pad.ty.dtype, [filled, width.clone()]);
            x = self.0.copy(&pad, &Vec::from_iter([x].into_iter().chain(fill)));
        }
        self.0.reshape(x, vec![blocks.count(), height.clone(), width.clone()])
    }

    fn lines_in_each(&mut self, blocks: &Blocks, dtype: DType) -> Result {
        let numbers = self.positions(vec![blocks.count(), 1.into(), 1.into()])?;
        let height = self.number(blocks.height.clone(), DType::I64)?;
        let lines = self.number(blocks.lines.clone(), DType::I64)?;
        let before = self.binary(Mul, numbers, height)?;
        let left = self.binary(Sub, lines, before)?;
        let own = self.binary(Min, left, height)?;
        self.0.cast(own, dtype)
    }

    fn without_padding(&mut self, blocks: &Blocks, x: Value) -> Result {
        let positions = self.positions(vec![blocks.count(), blocks.height.clone(), 1.into()])?;
        let lines = self.number(blocks.lines.clone(), DType::I64)?;
        let zero = self.number(0.into(), self.0.graph.ty(x).dtype)?;
        let is_real = self.binary(Lt, positions, lines)?;
        self.0.add(Op::Select, &[is_real, x, zero])
    }

    fn positions(&mut self, shape: Vec<Size>) -> Result {
        let numbers = self.0.add(Op::Iota { len: Size::product(&shape) }, &[])?;
        self.0.reshape(numbers, shape)
    }

    fn number(&mut self, of: Size, dtype: DType) -> Result {
        let size = self.0.add(Op::Size { of }, &[])?;
        self.0.cast(size, dtype)
    }

    fn binary(&mut self, op: Binary, a: Value, b: Value) -> Result {
        self.0.add(op.into(), &[a, b])
    }

    fn sum_along(&mut self, x: Value, axis: usize) -> Result {
        self.0.add(Op::Reduce { kind: Reduction::Sum, axes: vec![axis], keep: true }, &[x])
    }
}
