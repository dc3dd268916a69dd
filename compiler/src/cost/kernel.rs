//! Prices a fused kernel as its schedule will run it.
//!
//! Fusion walks a candidate kernel from its result down to its loads, and keeps a [`Tally`]. A
//! [`Cursor`] goes with it, and says how often each value is evaluated and how it lies across the
//! lanes. A loop can put its lanes along one of several axes, so each is priced, and the best counts.

use itertools::Itertools;
use opweld_ir::{Binary, DType, Graph, Node, Op, Size, Type, Value};

use super::loads::AccessCost;
use super::windows::{Method, Operands, Plan};
use super::{Arithmetic, instructions, product, summing_flops};
use crate::analysis::access::{Access, IndexMap};
use crate::analysis::copies::has_few_rows;
use crate::analysis::exact::is_decoded;
use crate::analysis::rows::Rows;
use crate::analysis::values::{behind, constant, widens_bytes};
use crate::analysis::windows::{Kind, Windows};
use crate::target::{Machine, Rates};

/// The axes that are tried for a loop's lanes: enough to reach the channels of a volume.
const DIRECTIONS: usize = 4;
/// The instructions for each of attention's scores: its scale, its maximum, and its exponential.
const SOFTMAX: f64 = 20.0;
/// The instructions that apply one update of a scatter whose lines are single elements.
const SINGLE_UPDATE: f64 = 3.0;
/// An entry beside a border adds up to three copies along each padded axis.
const COPIES_PER_BORDER: f64 = 3.0;

/// The ways in which a loop can run through a value.
#[derive(Clone, Copy)]
pub(crate) struct Directions {
    accesses: [Access; DIRECTIONS],
    /// What each costs for an element before any load, in flops. Infinite where there is none.
    turning: [f64; DIRECTIONS],
    /// What its op's own price has for the runs of this loop already, for an element.
    prepaid: f64,
}

/// What one value costs wherever it is computed.
pub(crate) struct OpCost {
    pub count: f64,
    pub element_bytes: f64,
    /// For one element.
    arithmetic: Arithmetic,
    operands: Vec<OperandCost>,
}

struct OperandCost {
    /// How many of its elements are evaluated for one of the result's.
    demand: f64,
    reading: Reading,
}

enum Reading {
    /// In the result's loop and order.
    InStep,
    /// In the result's loop.
    Through(IndexMap),
    /// In a loop of its own, as when it is packed or reduced.
    Apart(Directions),
    /// The same, for the terms of a reduction.
    Reduced(Directions),
}

/// Where the walk is.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    pub evaluations: f64,
    accesses: [Access; DIRECTIONS],
    prepaid: f64,
    /// A position in [`Tally::loops`].
    within: usize,
}

#[derive(Default)]
pub(crate) struct Tally {
    /// Whether the kernel stores whole rows, so that its reductions go along them too.
    stores_rows: bool,
    arithmetic: Arithmetic,
    /// For each loop, what its loads cost in each direction.
    loops: Vec<[AccessCost; DIRECTIONS]>,
}

impl Directions {
    pub fn in_order(ty: &Type) -> Self {
        let mut turning = [f64::INFINITY; DIRECTIONS];
        turning[0] = 0.0;
        Self { accesses: [Access::in_order(&ty.shape); DIRECTIONS], turning, prepaid: 0.0 }
    }

    /// In order, or along one of up to `others` earlier axes, with the elements then turned in registers.
    pub fn turnable(ty: &Type, others: usize, rates: &Rates) -> Self {
        let mut directions = Self::in_order(ty);
        let axes = (0..ty.rank()).rev().filter(|&axis| ty.shape[axis] != 1).skip(1);
        for (slot, axis) in (1..DIRECTIONS).zip(axes.take(others)) {
            // A turned axis takes in those before it, if they lie before it in the operands too.
            let width = Size::product(&ty.shape[axis + 1..]).expected();
            let lines = Size::product(&ty.shape[..=axis]).expected();
            directions.accesses[slot] =
                Access::Even { stride: width.max(1.0) as i64, run: lines.max(1.0) as i64 };
            directions.turning[slot] = rates.turning_flops(ty.shape[axis].expected(), width);
        }
        directions
    }

    /// For a loop that goes along the last axis of `ty` at a time in any case.
    fn by_lines(self, ty: &Type, rates: &Rates) -> Self {
        let line = Access::Even { stride: 1, run: from_end(ty, 1).max(1.0) as i64 };
        Self { prepaid: rates.access(line).of_loop, ..self }
    }

    fn only_in_order(mut self) -> Self {
        self.turning[1..].fill(f64::INFINITY);
        self
    }

    /// In order, or at no cost by `other`.
    fn either(ty: &Type, other: Access) -> Self {
        let mut directions = Self::in_order(ty);
        directions.accesses[1] = other;
        directions.turning[1] = 0.0;
        directions
    }
}

impl Tally {
    pub fn new(stores_rows: bool) -> Self {
        Self { stores_rows, ..Self::default() }
    }

    /// Starts a loop that evaluates so many elements.
    pub fn start(&mut self, directions: &Directions, evaluations: f64) -> Cursor {
        self.loops.push(
            directions
                .turning
                .map(|flops| AccessCost { own: flops * evaluations.max(1.0), of_loop: 0.0 }),
        );
        Cursor {
            evaluations,
            accesses: directions.accesses,
            prepaid: directions.prepaid,
            within: self.loops.len() - 1,
        }
    }

    pub fn compute(&mut self, op: &OpCost, at: Cursor) {
        self.arithmetic = self.arithmetic + op.arithmetic * at.evaluations;
    }

    /// Goes on to the operand at `position` of the op at `at`.
    pub fn operand(&mut self, op: &OpCost, position: usize, at: Cursor) -> Cursor {
        let OperandCost { demand, reading } = &op.operands[position];
        let evaluations = at.evaluations * demand;
        match reading {
            Reading::InStep => Cursor { evaluations, ..at },
            Reading::Through(map) => {
                Cursor { evaluations, accesses: at.accesses.map(|access| map.apply(access)), ..at }
            }
            Reading::Reduced(directions) if self.stores_rows => {
                self.start(&directions.only_in_order(), evaluations)
            }
            Reading::Apart(directions) | Reading::Reduced(directions) => {
                self.start(directions, evaluations)
            }
        }
    }

    pub fn load(&mut self, at: Cursor, rates: &Rates) {
        for (total, access) in self.loops[at.within].iter_mut().zip(at.accesses) {
            if total.own.is_finite() {
                let each = rates.access(access);
                total.own += each.own * at.evaluations;
                total.of_loop = total.of_loop.max((each.of_loop - at.prepaid) * at.evaluations);
            }
        }
    }

    pub fn total(&self) -> Arithmetic {
        let cheapest = |costs: &[AccessCost; DIRECTIONS]| {
            costs.iter().map(|cost| cost.total()).fold(f64::INFINITY, f64::min)
        };
        self.arithmetic + Arithmetic { products: 0.0, rest: self.loops.iter().map(cheapest).sum() }
    }
}

impl OpCost {
    /// The graph is canonical.
    pub fn of(graph: &Graph, value: Value, machine: &Machine) -> Self {
        let node = graph.node(value);
        let count = node.ty.count().expected().max(1.0);
        let (arithmetic, operands) = match node.op {
            Op::Matmul => matmul(graph, node, machine),
            Op::Attention { .. } | Op::AttentionGradient { .. } => attention(graph, node, machine),
            _ if let Some(windows) = Windows::of(graph, node) => {
                sliding(graph, node, &windows, machine)
            }
            _ => plain(graph, node, &machine.rates),
        };
        let per_element = |(evaluations, reading): Evaluated| OperandCost {
            demand: evaluations / count,
            reading,
        };
        Self {
            count,
            element_bytes: node.ty.dtype.bytes() as f64,
            arithmetic: arithmetic * (1.0 / count),
            operands: operands.into_iter().map(per_element).collect(),
        }
    }

    pub fn bytes(&self) -> f64 {
        self.count * self.element_bytes
    }
}

/// How many elements of an operand are evaluated for the whole result, and how they are read.
type Evaluated = (f64, Reading);

fn types<'g>(graph: &'g Graph, node: &Node) -> Vec<&'g Type> {
    node.args.iter().map(|&arg| graph.ty(arg)).collect()
}

fn from_end(ty: &Type, back: usize) -> f64 {
    ty.shape[ty.rank() - back].expected()
}

/// A matrix is packed along its rows or its columns, whichever it lies along.
fn packed(ty: &Type, evaluations: f64, rates: &Rates) -> Evaluated {
    (evaluations, Reading::Apart(Directions::turnable(ty, 1, rates).by_lines(ty, rates)))
}

/// A warpgroup's stage lies as the matrix does, so nothing is turned.
fn staged(ty: &Type, evaluations: f64, rates: &Rates) -> Evaluated {
    let directions = Directions::either(ty, Access::along(&ty.shape, ty.rank() - 2));
    (evaluations, Reading::Apart(directions.by_lines(ty, rates)))
}

fn matmul(graph: &Graph, node: &Node, machine: &Machine) -> (Arithmetic, Vec<Evaluated>) {
    let [left, right] = [0, 1].map(|position| graph.ty(node.args[position]));
    let rows = Size::product(&node.ty.shape[..node.ty.rank() - 1]).expected();
    let depth = from_end(left, 1);
    let columns = from_end(right, 1);
    let weights =
        behind(graph, node.args[1], |op| matches!(op, Op::Cast { .. } | Op::Dequantize { .. }));
    let entries = right.count().expected();
    let unpacked = if constant(graph, weights).is_some() { 0.0 } else { entries };
    // A vector of f64 has half the lanes.
    let widening = node.ty.dtype.widened().bytes() as f64 / size_of::<f32>() as f64;
    let arithmetic = product::arithmetic(machine, [rows, depth, columns], unpacked) * widening;
    let rates = &machine.rates;
    // Codes reach the tensor cores as they are.
    let has_codes = node.args.iter().any(|&operand| is_decoded(graph, operand));
    if machine.has_warpgroups() && !has_few_rows(node) && !has_codes {
        let rows_of_each = rows * depth * columns / entries.max(1.0);
        let left = staged(left, rows * depth * product::stagings(columns), rates);
        return (
            arithmetic,
            vec![left, staged(right, entries * product::stagings(rows_of_each), rates)],
        );
    }
    let left = packed(left, rows * depth * product::packings_of(rows, columns, rates), rates);
    (arithmetic, vec![left, packed(right, entries, rates)])
}

fn attention(graph: &Graph, node: &Node, machine: &Machine) -> (Arithmetic, Vec<Evaluated>) {
    let rates = &machine.rates;
    let args = types(graph, node);
    // The gradient has one more matrix, and packs each both ways.
    let (count, packings) =
        if matches!(node.op, Op::Attention { .. }) { (3, 1.0) } else { (4, 2.0) };
    let (matrices, masks) = args.split_at(count);
    let scores = Size::product(&node.ty.shape[..node.ty.rank() - 1]).expected()
        * from_end(matrices[count - 1], 2);
    let mut operands =
        matrices.iter().map(|ty| packed(ty, packings * ty.count().expected(), rates)).collect_vec();
    let copied: f64 = operands.iter().map(|(evaluations, _)| evaluations).sum();
    if machine.has_warpgroups() {
        // The forward pass stages each query once. Every block stages the other matrices again.
        let met = operands.iter_mut().skip(usize::from(count == 3));
        met.for_each(|(evaluations, _)| *evaluations *= product::stagings(from_end(&node.ty, 2)));
    }
    for mask in masks {
        operands.push((scores, Reading::Apart(Directions::in_order(mask))));
    }
    let is_causal = matches!(
        node.op,
        Op::Attention { causal: true, .. } | Op::AttentionGradient { causal: true, .. }
    );
    let computed = if is_causal { scores / 2.0 } else { scores };
    let products = summing_flops(&node.op, &args, &node.ty).expected();
    (Arithmetic { products, rest: 2.0 * (computed * SOFTMAX + copied * product::COPY) }, operands)
}

fn sliding(
    graph: &Graph,
    node: &Node,
    windows: &Windows,
    machine: &Machine,
) -> (Arithmetic, Vec<Evaluated>) {
    let is_widened = |op: &Op| *op == Op::Cast { to: DType::I32 };
    let has_constant_filters = node
        .args
        .get(1)
        .is_some_and(|&filters| constant(graph, behind(graph, filters, is_widened)).is_some());
    let operands = Operands::of(graph, node, machine, has_constant_filters, &[]);
    let plan = Plan::best_kernel(windows, operands, machine);
    let operand = |(position, ty): (usize, &Type)| {
        let directions = match (plan.method, position) {
            // It copies its band along the channels or along the lines, whichever the image lies along.
            (Method::Direct, 0) if windows.kind != Kind::FilterGradient => {
                Directions::either(ty, Access::along(&ty.shape, ty.rank() - 2))
            }
            (Method::Im2col, 1) if windows.kind != Kind::FilterGradient => {
                Directions::turnable(ty, 1, &machine.rates)
            }
            _ => Directions::in_order(ty),
        };
        (
            ty.count().expected() * plan.demand[position],
            Reading::Apart(directions.by_lines(ty, &machine.rates)),
        )
    };
    (plan.arithmetic, types(graph, node).into_iter().enumerate().map(operand).collect())
}

fn plain(graph: &Graph, node: &Node, rates: &Rates) -> (Arithmetic, Vec<Evaluated>) {
    let args = types(graph, node);
    let count = node.ty.count().expected().max(1.0);
    // Widening counts as part of a load, so that what is stored stays narrow for a product to take so.
    let is_widening = match node.op {
        _ if widens_bytes(graph, node) => true,
        Op::Cast { to } => to != args[0].dtype && to == args[0].dtype.widened(),
        _ => false,
    };
    let instructions = if is_widening {
        0.0
    } else {
        products_of_power(graph, node).unwrap_or(instructions(&node.op))
    };
    let mut rest = summing_flops(&node.op, &args, &node.ty).expected() + 2.0 * instructions * count;
    if let Op::Scatter { axis, .. } = node.op
        && Size::product(&node.ty.shape[axis + 1..]) == 1
    {
        let updates = Size::product(&node.ty.shape[..axis]) * args[1].count();
        rest += updates.expected() * SINGLE_UPDATE * rates.flops_per_instruction();
    }
    let operand = |(position, ty): (usize, &Type)| {
        let whole = ty.count().expected();
        let reading =
            || IndexMap::of(graph, node, position).map_or(Reading::InStep, Reading::Through);
        match node.op {
            Op::Reduce { .. } => (whole, Reading::Reduced(reduced(graph, node, ty))),
            Op::Quantize { .. } | Op::Scatter { .. } | Op::Argsort { .. } | Op::Result { .. } => {
                (whole, Reading::Apart(Directions::in_order(ty)))
            }
            // Along the lanes every entry is tried, and otherwise only those that can be in a window.
            Op::Unwindow { axis, stride, .. } => {
                let is_along_lanes = Size::product(&node.ty.shape[axis + 1..]) == 1;
                let entries = from_end(ty, 1) / if is_along_lanes { 1.0 } else { stride as f64 };
                (count * entries.ceil(), reading())
            }
            Op::Unpad { .. } => (COPIES_PER_BORDER * count, reading()),
            Op::Resize { .. } => (args[1].shape[0].expected() * count, reading()),
            // Each element comes from one operand.
            Op::Concat { .. } => (whole, reading()),
            _ => (count, reading()),
        }
    };
    (Arithmetic { products: 0.0, rest }, args.iter().copied().enumerate().map(operand).collect())
}

/// A square or a cube is made by multiplying.
pub(super) fn products_of_power(graph: &Graph, node: &Node) -> Option<f64> {
    if node.op != Binary::Pow.into() {
        return None;
    }
    let exponent =
        constant(graph, node.args[1]).filter(|exponent| exponent.count() == 1)?.to_f64()[0];
    [2.0, 3.0].contains(&exponent).then_some(exponent - 1.0)
}

/// The lanes lie along the rows of a reduction, or across them.
fn reduced(graph: &Graph, node: &Node, terms: &Type) -> Directions {
    let Some(rows) = Rows::of(graph, node).filter(Rows::are_contiguous) else {
        return Directions::in_order(terms);
    };
    Directions::either(terms, Access::along(&[rows.outer, rows.run], 0))
}
