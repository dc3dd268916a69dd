//! The passes along a row, and what each leaves in scratch memory for later ones.

use itertools::{Itertools, chain};
use opweld_ir::{DType, Graph, Op, Size, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::rows::Rows;
use crate::analysis::sites::keeps_order;
use crate::cost;
use crate::fuse::{Frame, Role};
use crate::schedule::emit::passes::{
    aligned_operands, depths, in_step, is_reduction, reduction_passes,
};

/// A value is kept if computing it again would take this many instructions. Anything cheaper is not
/// worth crowding the row itself out of the cache.
const WORTH_KEEPING: f64 = 12.0;

/// What a view is taken to cost, with whatever is under it.
const VIEW: f64 = 6.0;

/// One trip along the row.
pub(super) struct Pass {
    pub work: Work,
    /// Whether it asks for the next row. A lone reduction is served well by the processor.
    pub fetches: bool,
    /// The values that it wants at each element.
    pub roots: Vec<Value>,
    /// The values that it keeps for later passes, and those that it takes from earlier ones.
    pub keeps: Vec<Value>,
    pub takes: Vec<Value>,
}

impl Pass {
    /// Whether its formula takes longer than a sum does to carry from one vector to the next.
    pub fn is_long(&self, body: &Graph) -> bool {
        instructions(body, &self.roots, &self.takes) >= 16.0
    }
}

pub(super) enum Work {
    /// These reductions of the row.
    Reduce(Vec<Value>),
    /// The results at these positions, which reduce parts of this length.
    ReduceParts(Vec<usize>, Size),
    /// Stores the results at these positions, adds the row to its block's sums, and stages what is
    /// to be quantised.
    Store(Vec<usize>),
    /// Only keeps its roots, which are to be padded. A border would compute them again and again.
    Stage,
    /// Stores the results at these positions, of which a row has this many elements.
    StoreResized(Vec<usize>, Size),
}

pub(super) fn passes(body: &Graph, frame: &Frame) -> Vec<Pass> {
    let rows = &frame.rows;
    let result = |&position: &usize| body.outputs()[position].1;
    let terms = |value: Value| body.node(value).args[0];
    let rows_of = |value| Rows::of(body, body.node(value));
    let by_size = |role, size: &dyn Fn(Value) -> Option<Size>| {
        let sized = frame
            .results(body, role)
            .filter_map(|(position, value)| Some((size(value)?, position)));
        sized.into_group_map().into_iter().sorted()
    };

    let statistics = reduction_passes(body, |value| rows_of(value).as_ref() == Some(rows));
    let statistics = statistics
        .into_iter()
        .map(|pass| (pass.iter().copied().map(terms).collect(), Work::Reduce(pass)));
    let parts = by_size(Role::Parts, &|value| Some(rows_of(value)?.run)).map(|(len, results)| {
        (results.iter().map(result).map(terms).collect(), Work::ReduceParts(results, len))
    });
    let full = frame.results(body, Role::Elements).map(|(position, _)| position).collect_vec();
    let sums = frame.block_sums(body).collect_vec();
    let quantized = frame.results(body, Role::Quantized).map(|(_, value)| terms(value)).unique();
    let roots = chain!(full.iter().map(result), sums.iter().map(|(_, sum)| sum.terms), quantized)
        .collect_vec();
    let store = (!roots.is_empty()).then_some((roots, Work::Store(full)));
    let resized = by_size(Role::Resized, &|value| body.ty(value).count().exact_div(rows.count()))
        .map(|(len, results)| (Vec::new(), Work::StoreResized(results, len)));

    let staged = costly_padded(body, frame);
    let stage = (!staged.is_empty()).then_some((staged, Work::Stage));

    let all = chain!(statistics, parts, store, stage, resized).collect_vec();
    let count = all.len();
    let pass = |(number, (roots, work)): (_, (Vec<_>, _))| Pass {
        keeps: if matches!(work, Work::Stage) { roots.clone() } else { Vec::new() },
        fetches: number + 1 == count && !matches!(work, Work::Reduce(_) if count == 1),
        work,
        roots,
        takes: Vec::new(),
    };
    let mut passes = all.into_iter().enumerate().map(pass).collect_vec();
    keep_costly_values(body, &mut passes);
    passes
}

/// The operands of pads within a row that are worth keeping.
fn costly_padded(body: &Graph, frame: &Frame) -> Vec<Value> {
    let depths = depths(body);
    let rows = &frame.rows;
    let resized = in_step(body, frame.results(body, Role::Resized).map(|(_, value)| value));
    let pads = resized.into_iter().map(|value| body.node(value));
    let operands = pads.filter(|node| matches!(node.op, Op::Pad { .. })).map(|pad| pad.args[0]);
    // What depends on a statistic can be wanted only within its row.
    let pays = |&value: &Value| {
        depths[value.index()] > 0
            && body.ty(value).count() == rows.elements()
            && body.ty(value).dtype != DType::Bool
            && instructions(body, &[value], &[]) >= 2.0 * WORTH_KEEPING
    };
    operands.filter(pays).unique().collect()
}

fn keep_costly_values(body: &Graph, passes: &mut [Pass]) {
    // The pass that first computes each value.
    let mut origin = FxHashMap::default();
    let mut kept = Vec::new();
    for number in 0..passes.len() {
        let mut pending = passes[number].roots.clone();
        let mut seen = FxHashSet::default();
        while let Some(value) = pending.pop() {
            if !seen.insert(value) || body.node(value).args.is_empty() || is_reduction(body, value)
            {
                continue;
            }
            let first = *origin.entry(value).or_insert(number);
            let pays = || {
                body.ty(value).dtype != DType::Bool
                    && instructions(body, &[value], &kept) >= WORTH_KEEPING
            };
            if first < number && !kept.contains(&value) && pays() {
                kept.push(value);
                passes[first].keeps.push(value);
            }
            if kept.contains(&value) {
                passes[number].takes.push(value)
            } else {
                pending.extend(aligned_operands(body, value))
            }
        }
    }
}

/// What computing `values` takes, loads included, if those in `kept` are loaded.
fn instructions(body: &Graph, values: &[Value], kept: &[Value]) -> f64 {
    let mut pending = values.to_vec();
    let mut seen = FxHashSet::default();
    let mut total = 0.0;
    while let Some(value) = pending.pop() {
        let op = &body.node(value).op;
        if !seen.insert(value) {
            continue;
        } else if kept.contains(&value) || matches!(op, Op::Input(_)) {
            total += 1.0;
        } else if keeps_order(op) {
            total += cost::instructions(op);
            pending.extend(aligned_operands(body, value));
        } else {
            total += VIEW;
        }
    }
    total
}
