//! What the row and column skeletons share: which trips over the data a body takes.

use itertools::Itertools;
use opweld_ir::kernel::{Pointer, Val};
use opweld_ir::{DType, Graph, Node, Op, Size, Value};
use rustc_hash::FxHashSet;

use super::emitter::Emitter;
use super::scalar;
use crate::analysis::sites::keeps_order;
use crate::cost;

pub(crate) fn is_reduction(body: &Graph, value: Value) -> bool {
    matches!(body.node(value).op, Op::Reduce { .. })
}

/// For each value, the longest chain of reductions that ends in it or before it.
pub(crate) fn depths(body: &Graph) -> Vec<usize> {
    let mut depths: Vec<usize> = Vec::new();
    for value in body.values() {
        let deepest = body.node(value).args.iter().map(|arg| depths[arg.index()]).max();
        depths.push(deepest.unwrap_or(0) + usize::from(is_reduction(body, value)));
    }
    depths
}

/// The reductions that `is_included`, each in the first pass that has what it depends on.
pub(crate) fn reduction_passes(
    body: &Graph,
    is_included: impl Fn(Value) -> bool,
) -> Vec<Vec<Value>> {
    let depths = depths(body);
    let reductions = body.values().filter(|&value| is_reduction(body, value) && is_included(value));
    let by_depth = reductions.into_group_map_by(|value| depths[value.index()]);
    by_depth.into_iter().sorted().map(|(_, pass)| pass).collect()
}

/// The operands whose elements line up with those of `value`.
pub(crate) fn aligned_operands(body: &Graph, value: Value) -> impl Iterator<Item = Value> {
    let node = body.node(value);
    node.args
        .iter()
        .copied()
        .filter(|&arg| keeps_order(&node.op) && body.ty(arg).count() == node.ty.count())
}

/// `roots` and all that is computed in step with them.
pub(crate) fn in_step(body: &Graph, roots: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let mut pending = roots.into_iter().collect_vec();
    let mut seen = FxHashSet::default();
    while let Some(value) = pending.pop() {
        if seen.insert(value) {
            pending.extend(aligned_operands(body, value));
        }
    }
    seen.into_iter().sorted().collect()
}

/// What `roots` take from the reductions: values that are the same all along a row.
pub(crate) fn factors(body: &Graph, roots: &[Value]) -> Vec<Value> {
    let depths = depths(body);
    let taken = |value: Value| {
        if is_reduction(body, value) {
            vec![value]
        } else {
            body.node(value)
                .args
                .iter()
                .copied()
                .filter(|&arg| !aligned_operands(body, value).contains(&arg))
                .collect()
        }
    };
    in_step(body, roots.iter().copied())
        .into_iter()
        .flat_map(taken)
        .filter(|value| depths[value.index()] > 0)
        .unique()
        .collect()
}

/// A value for each of some rows or columns, in scratch memory.
#[derive(Clone, Copy)]
pub(crate) struct Array<'b> {
    /// Where the value for row or column 0 would be.
    origin: Pointer<'b>,
    pub dtype: DType,
}

impl<'b> Array<'b> {
    pub fn new(cx: &Emitter<'b>, dtype: DType, len: &Size, first: Val<'b>) -> Self {
        let dtype = dtype.widened();
        Self { origin: cx.scratch(scalar::stored_as(dtype), len).at(-first), dtype }
    }

    pub fn load(self, first: Val<'b>, lanes: usize, mask: Option<Val<'b>>) -> Val<'b> {
        scalar::decode(self.origin.at(first).load_masked(lanes, mask), self.dtype)
    }

    pub fn store(self, first: Val<'b>, value: Val<'b>, mask: Option<Val<'b>>) {
        self.origin.at(first).store_masked(scalar::encode(value, self.dtype), mask);
    }
}

/// The operands that a kernel reads in order, and so can ask for before it needs them.
pub(crate) struct Ahead<'e, 'b> {
    cx: &'e Emitter<'b>,
    operands: Vec<usize>,
}

impl<'e, 'b> Ahead<'e, 'b> {
    /// So many elements take as long to compute as memory takes to answer.
    pub const NEAR: i64 = 1024;

    pub fn of(cx: &'e Emitter<'b>, roots: impl IntoIterator<Item = Value>) -> Self {
        let operands = |value| match &cx.body.node(value) {
            Node { op: Op::Input(position), .. } => vec![*position],
            // A pad at the very end moves nothing.
            Node { op: Op::Pad { pads, .. }, args, .. }
                if pads[0].0 == 0 && pads[1..].iter().all(|pad| *pad == Default::default()) =>
            {
                Self::of(cx, [args[0]]).operands
            }
            _ => Vec::new(),
        };
        Self {
            cx,
            operands: in_step(cx.body, roots).into_iter().flat_map(operands).unique().collect(),
        }
    }

    pub fn fetch(&self, offset: Val<'b>) {
        self.cx.fetch_ahead(&self.operands, offset);
    }
}

impl<'b> Emitter<'b> {
    /// Asks for these operands at `offset`, unless they are small enough to be in a cache already.
    pub fn fetch_ahead(&self, operands: &[usize], offset: Val<'b>) {
        let bytes = operands.iter().fold(Size::default(), |bytes, &position| {
            bytes + cost::bytes(self.body.ty(self.body.inputs()[position]))
        });
        let least = self.task.knobs.get(
            "prefetching_bytes",
            self.task.machine.cpu().streaming_bytes / 2,
            [0, i64::MAX],
        );
        self.b.when(self.size(&bytes).ge(least), || {
            for &position in operands.iter() {
                self.operand(position).at(offset).prefetch();
            }
        });
    }
}
