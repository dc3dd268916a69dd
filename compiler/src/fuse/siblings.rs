//! Joins kernels that go over the same data in the same way, so that it is read once.
//!
//! The e-graph gives each kernel one root. A backward pass has several, none of which depends on
//! another: the output, and the gradients of the input, the weight and the bias.

use itertools::{Itertools, chain};
use opweld_ir::{Graph, Op, Size, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Group;
use super::estimate::{MOST_REDUCTIONS, MOST_STEPS, reductions};
use super::frame::{Frame, Role, is_computable};
use crate::analysis::rows::Rows;
use crate::analysis::sites::{Site, own_site};
use crate::analysis::values::base;
use crate::cost::{self, Work};
use crate::passes::canonical::{Canonical, Known, pruned};
use crate::target::Machine;

/// More results than this would take more write buffers than a core has.
const MOST_RESULTS: usize = 16;

/// Kernels that share no data are joined only if that saves this share of their time, since a joined
/// kernel has more streams and needs more registers than the model knows.
const LEAST_UNRELATED_GAIN: f64 = 1.0 / 16.0;
/// Blocks of longer lines may be too few for the threads, which columns would still be shared by.
const SHORT_LINE: i64 = 2048;

/// How many of the latest kernels that touch a value are tried, which keeps the search linear.
const NEAREST: usize = 8;

/// How many kernels may be put off until after a joined one, for the same reason.
const MOST_WAITING: usize = 32;

pub(super) fn join_siblings(graph: &Graph, machine: &Machine, groups: Vec<Group>) -> Vec<Group> {
    let mut order = Order {
        graph,
        machine,
        groups: Vec::new(),
        touching: FxHashMap::default(),
        writers: FxHashMap::default(),
    };
    let mut pending = groups.into_iter().rev().collect_vec();
    while let Some(group) = pending.pop() {
        order.push(group, &mut pending);
    }
    let mut groups = order.groups.into_iter().flatten().collect_vec();

    // What was stored only for a sibling need no longer be.
    let outputs = graph.outputs().iter().map(|(_, value)| value);
    let read = groups.iter().flat_map(|group| &group.operands);
    let wanted: FxHashSet<_> = read.chain(outputs).map(|&value| base(graph, value)).collect();
    for group in groups.iter_mut() {
        group.keep_results(|result| wanted.contains(&result));
    }
    groups
}

/// Kernels in the order that they run. One that has moved leaves a gap.
struct Order<'g> {
    graph: &'g Graph,
    machine: &'g Machine,
    groups: Vec<Option<Group>>,
    /// The positions of the kernels that read or write each value.
    touching: FxHashMap<Value, Vec<usize>>,
    writers: FxHashMap<Value, usize>,
}

/// Where a joined kernel runs.
enum Place {
    /// In the later one's place, and these, which depend on the earlier, after it.
    Later(Vec<usize>),
    Earlier,
}

impl Order<'_> {
    /// Kernels that have to wait for a joined one go back to `pending`, whose last runs first.
    fn push(&mut self, mut group: Group, pending: &mut Vec<Group>) {
        while let Some((position, place, joined)) = self.find_sibling(&group) {
            let Place::Later(waiting) = place else { return self.put(position, joined) };
            self.groups[position] = None;
            pending.extend(waiting.into_iter().rev().flat_map(|later| self.groups[later].take()));
            group = joined;
        }
        self.groups.push(None);
        self.put(self.groups.len() - 1, group);
    }

    fn put(&mut self, position: usize, group: Group) {
        for value in group.touched(self.graph) {
            let positions = self.touching.entry(value).or_default();
            if let Err(place) = positions.binary_search(&position) {
                positions.insert(place, position);
            }
        }
        self.writers.extend(group.results.iter().map(|&result| (result, position)));
        self.groups[position] = Some(group);
    }

    /// A kernel's position, and it joined with `group`.
    fn find_sibling(&self, group: &Group) -> Option<(usize, Place, Group)> {
        let touching = group.touched(self.graph).filter_map(|value| self.touching.get(&value));
        let nearest = touching.flat_map(|positions| {
            positions
                .iter()
                .rev()
                .filter(|&&position| self.groups[position].is_some())
                .take(NEAREST)
        });
        let latest = self.groups.iter().rposition(Option::is_some);
        nearest.copied().chain(latest).sorted().dedup().find_map(|position| {
            let sibling = self.groups[position].as_ref()?;
            let least_gain = least_gain(self.graph, sibling, group)?;
            let place = self.place(position, group)?;
            let apart_ns = self.time_ns(sibling) + self.time_ns(group);
            let pays = |joined: &Group| self.time_ns(joined) < apart_ns * (1.0 - least_gain);
            Some((position, place, join(self.graph, sibling, group, pays)?))
        })
    }

    fn time_ns(&self, group: &Group) -> f64 {
        let tensors =
            group.touched(self.graph).map(|value| cost::bytes(self.graph.ty(value)).expected());
        // No more is read of a table than is picked from it.
        let most = group.elements().expected() * size_of::<f64>() as f64;
        let work = Work::moving(tensors.map(|bytes| bytes.min(most)), group.arithmetic.total(1.0));
        self.machine.rates.time_ns(work.in_tiles(group.tiles(self.machine)))
    }

    /// `None` if a kernel has to run between the one at `position` and `group`, or too many after.
    fn place(&self, position: usize, group: &Group) -> Option<Place> {
        let operands = group.operands.iter().map(|&operand| base(self.graph, operand));
        let mut writers = operands.filter_map(|operand| self.writers.get(&operand));
        match self.dependents(position) {
            Some(waiting) => {
                writers.all(|writer| !waiting.contains(writer)).then_some(Place::Later(waiting))
            }
            None => writers.all(|&writer| writer <= position).then_some(Place::Earlier),
        }
    }

    /// `None` if they are too many to wait.
    fn dependents(&self, position: usize) -> Option<Vec<usize>> {
        let mut found = Vec::new();
        let mut pending = vec![position];
        while let Some(writer) = pending.pop() {
            let results = self.groups[writer].iter().flat_map(|group| &group.results);
            for &reader in results.flat_map(|result| &self.touching[result]) {
                if reader > writer && self.groups[reader].is_some() && !found.contains(&reader) {
                    if found.len() == MOST_WAITING {
                        return None;
                    }
                    found.push(reader);
                    pending.push(reader);
                }
            }
        }
        Some(found.into_iter().sorted().collect())
    }
}

/// The share of their time that joining has to save, or `None` if these are no candidates.
fn least_gain(graph: &Graph, first: &Group, second: &Group) -> Option<f64> {
    if !first.is_joinable() || !second.is_joinable() {
        return None;
    }
    let elements = first.elements().expected().min(second.elements().expected());
    let is_large = |&value: &Value| 2.0 * graph.ty(value).count().expected() >= elements;
    let mut large = first.touched(graph).filter(is_large);
    if second.reads_from(graph, first) || large.any(|value| second.touched(graph).contains(&value))
    {
        return Some(0.0);
    }
    if first.frame.is_some() && first.elements() == second.elements() {
        return Some(LEAST_UNRELATED_GAIN);
    }
    None
}

/// One kernel for both, if there is one that `pays`. `second` may read what `first` gives.
fn join(
    graph: &Graph,
    first: &Group,
    second: &Group,
    pays: impl Fn(&Group) -> bool,
) -> Option<Group> {
    let (mut joined, passed) = concatenated(graph, first, second)?;
    let body = &joined.body;
    let reductions: usize = body.values().map(|value| reductions(&body.node(value).op)).sum();
    if body.values().len() > MOST_STEPS
        || reductions > MOST_REDUCTIONS
        || joined.results.len() > MOST_RESULTS
    {
        return None;
    }

    let frames = chain(&first.frame, &second.frame).collect_vec();
    if frames.is_empty() {
        let is_aligned = |&(_, value): &(String, Value)| {
            body.ty(value).count() == first.elements()
                && is_computable(body, value, Site::Aligned, &passed)
        };
        let is_map = body.outputs().iter().all(is_aligned);
        return Some(joined).filter(|joined| is_map && pays(joined));
    }
    // A result that becomes resized would take a pass of its own.
    let resized = |frame: &Frame| frame.roles.iter().filter(|&&role| role == Role::Resized).count();
    let most_resized: usize = frames.iter().map(|frame| resized(frame)).sum();
    for rows in chain(as_lines(first, second), frames.iter().map(|frame| frame.rows.clone())) {
        joined.frame =
            Frame::of(&joined.body, &rows, &passed).filter(|frame| resized(frame) <= most_resized);
        if joined.frame.is_some() && pays(&joined) {
            return Some(joined);
        }
    }
    None
}

/// Both bodies as one, with no frame yet, and the values in it that `first` passes to `second`.
fn concatenated(graph: &Graph, first: &Group, second: &Group) -> Option<(Group, Vec<Value>)> {
    let mut body = Graph::new(second.body.name());
    let mut known = Known::default();
    let mut builder = Canonical { graph: &mut body, known: &mut known };
    let mut operands = Vec::new();
    let mut results = Vec::new();
    let mut passed = Vec::new();
    let mut stored = FxHashMap::default();
    for group in [first, second] {
        let mut values = Vec::new();
        for node in group.body.values().map(|value| group.body.node(value)) {
            let Op::Input(position) = node.op else {
                let args = node.args.iter().map(|arg| values[arg.index()]).collect_vec();
                values.push(builder.copy(node, &args));
                continue;
            };
            let operand = base(graph, group.operands[position]);
            let whole = *stored.entry(operand).or_insert_with(|| {
                operands.push(operand);
                builder.graph.input(&graph.node(operand).name, graph.ty(operand).clone())
            });
            if results.contains(&operand) {
                passed.push(whole);
            }
            builder.graph.label(&node.name);
            values.push(builder.reshape(whole, node.ty.shape.clone()).ok()?);
        }
        for (&result, (name, value)) in group.results.iter().zip(group.body.outputs()) {
            builder.graph.output(name, values[value.index()]);
            stored.insert(result, values[value.index()]);
            results.push(result);
        }
    }
    let refusals =
        chain(&first.refusals, &second.refusals).filter(|(value, _)| operands.contains(value));
    let refusals = refusals.unique_by(|(value, _)| *value).cloned().collect();
    let arithmetic = first.arithmetic + second.arithmetic;
    Some((Group { body, operands, results, frame: None, arithmetic, refusals }, passed))
}

/// For a map and sums down short lines: those lines as rows, which serves both in one pass.
fn as_lines(first: &Group, second: &Group) -> Option<Rows> {
    let (frame, map) = match (&first.frame, &second.frame) {
        (Some(frame), None) => (frame, second),
        (None, Some(frame)) => (frame, first),
        _ => return None,
    };
    let width = &frame.rows.inner;
    if !(2..=SHORT_LINE).contains(&width.as_constant()?) {
        return None;
    }
    Rows::over(&[map.elements().exact_div(width)?, width.clone()], |axis| axis == 1)
}

impl Group {
    /// The most pieces that threads could share. A GPU's schedules cut long rows further.
    fn tiles(&self, machine: &Machine) -> f64 {
        let Some(frame) = self.frame.as_ref().filter(|_| !machine.is_gpu()) else {
            return f64::INFINITY;
        };
        let blocks = frame.block_sums(&self.body).next().map(|(_, sum)| sum.blocks);
        blocks.unwrap_or_else(|| frame.rows.count()).expected().max(1.0)
    }

    fn is_joinable(&self) -> bool {
        self.body.values().all(|value| !matches!(own_site(&self.body, value), Site::Epilogue(_)))
    }

    /// The size of what it goes over.
    fn elements(&self) -> Size {
        self.frame.as_ref().map_or_else(
            || self.body.ty(self.body.outputs()[0].1).count(),
            |frame| frame.rows.elements(),
        )
    }

    fn touched(&self, graph: &Graph) -> impl Iterator<Item = Value> {
        chain(&self.operands, &self.results).map(|&value| base(graph, value)).unique()
    }

    fn reads_from(&self, graph: &Graph, other: &Group) -> bool {
        self.operands.iter().any(|&operand| other.results.contains(&base(graph, operand)))
    }

    fn keep_results(&mut self, is_wanted: impl Fn(Value) -> bool) {
        let kept = self.results.iter().positions(|&result| is_wanted(result)).collect_vec();
        let mut body = Graph::new(self.body.name());
        for node in self.body.values().map(|value| self.body.node(value)) {
            body.copy(node, &node.args);
        }
        for (name, value) in kept.iter().map(|&position| &self.body.outputs()[position]) {
            body.output(name, *value);
        }
        self.body = pruned(&body);
        self.results = kept.iter().map(|&position| self.results[position]).collect();
        if let Some(Frame { roles, .. }) = &mut self.frame {
            *roles = kept.iter().map(|&position| roles[position]).collect();
        }
    }
}
