//! The ops that can fail a call, and how a kernel says that one has.
//!
//! A kernel writes the op's number to its first fault word, and a bad index and its bound to
//! that op's pair of words. Each word keeps the greatest that it is given, so the report does not depend on which
//! thread meets which fault. Earlier ops have the greater numbers, since their faults cause others.

use itertools::Itertools;
use opweld_ir::kernel::{Argument, Comparison, Operand, Pointer, Scalar, Val};
use opweld_ir::{Graph, Node, Op, Value};
use opweld_runtime::plan::Check;

use super::emitter::Emitter;

pub(crate) fn may_divide_by_zero(body: &Graph, node: &Node) -> bool {
    node.integer_divisor().is_some_and(|divisor| match &body.node(divisor).op {
        Op::Constant(tensor) => tensor.to_i128().contains(&0),
        _ => true,
    })
}

fn check_of(body: &Graph, node: &Node) -> Option<Check> {
    let name = node.name.to_string();
    match node.op {
        Op::Gather { .. } | Op::Scatter { .. } => Some(Check::Index {
            node: name,
            is_signed: body.ty(node.args[1]).dtype.is_signed_integer(),
        }),
        _ if may_divide_by_zero(body, node) => Some(Check::Divisor { node: name }),
        _ => None,
    }
}

/// The checks of a group's body, in the order of their numbers.
pub(crate) fn checks(body: &Graph) -> Vec<Check> {
    body.values().rev().filter_map(|value| check_of(body, body.node(value))).collect()
}

/// The body with each check's number as the name of its op. A name outlasts the rewriting that
/// schedules do, and one schedule serves many groups, whose own names differ.
pub(crate) fn numbered(body: &Graph) -> Graph {
    let mut nodes = body.values().map(|value| body.node(value).clone()).collect_vec();
    let fallible = nodes.iter_mut().rev().filter(|node| check_of(body, node).is_some());
    for (number, node) in (1..).zip(fallible) {
        node.name = i64::to_string(&number).into();
    }
    let mut numbered = Graph::new(body.name());
    for node in &nodes {
        numbered.copy(node, &node.args);
    }
    for (name, value) in body.outputs() {
        numbered.output(name, *value);
    }
    numbered
}

impl<'b> Emitter<'b> {
    /// Reports that `op` has failed if `is_bad` holds in any lane, with any index that it met there
    /// and the length of its axis.
    pub fn report(&self, is_bad: Val<'b>, op: Value, index: Option<[Val<'b>; 2]>) {
        let number: i64 = self.body.node(op).name.parse().expect("each check has a number");
        let words = self.b.memory(Argument::Fault, Scalar::I64);
        self.b.when(is_bad.any(), || {
            self.has_checks.set(true);
            self.raise(words, self.b.index(number));
            if let Some([index, len]) = index {
                let stray = is_bad.select(index, 0.like(index));
                self.raise(words.at(2 * number - 1), stray.fold_lanes(unsigned_max));
                self.raise(words.at(2 * number), len);
            }
        });
    }

    fn raise(&self, word: Pointer<'b>, to: Val<'b>) {
        // A GPU's threads share the words, and its back end makes a store to one an atomic maximum.
        word.store(if self.b.is_for_gpu() { to } else { unsigned_max(word.load(1), to) });
    }
}

fn unsigned_max<'b>(a: Val<'b>, b: Val<'b>) -> Val<'b> {
    a.compare(Comparison::LtUnsigned, b).select(b, a)
}
