//! The ops that change only a gradient: `stop_gradient`, and `with_gradient` with its `upstream`.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::Sweep;
use super::term::Term;
use crate::op::broadcast_shapes;
use crate::{Graph, GraphError, Op, Value};

impl Graph {
    /// The same function without the marks, or the ops that only they needed.
    pub fn without_gradient_marks(&self) -> Result<Graph, GraphError> {
        let plain = self.rebuild(|graph, value, args| match self.node(value).op {
            Op::StopGradient | Op::WithGradient => Ok(args[0]),
            Op::Upstream => {
                let ty = self.ty(value);
                let zero = graph.scalar(self.ty(value).dtype, 0.0);
                graph.add(Op::Broadcast { shape: ty.shape.clone() }, &[zero])
            }
            _ => Ok(graph.copy(self.node(value), args)),
        })?;
        plain.rebuild(|graph, value, args| Ok(graph.copy(plain.node(value), args)))
    }
}

/// The results of one call name the same operands and gradients. This gives each call's first.
pub(super) fn first_results(graph: &Graph) -> FxHashMap<&[Value], Value> {
    let marks = graph.values().rev().filter(|&value| graph.node(value).op == Op::WithGradient);
    marks.map(|value| (&graph.node(value).args[2..], value)).collect()
}

impl<'t> Sweep<'t> {
    /// A call's gradient needs those of all its results, so it waits for the first of them.
    pub(super) fn own_gradient(&mut self, value: Value, dy: Option<Term<'t>>) {
        let args = &self.source.node(value).args;
        let upstream = args[1];
        let pairs = &args[2..];
        self.arrived.entry(pairs).or_default().extend(dy.map(|dy| (upstream, dy.value)));
        if self.first_results[pairs] != value {
            return;
        }
        let mut new = self.arrived.remove(pairs).unwrap_or_default();
        let Some(first) = new.keys().min().map(|first| first.index()) else { return };

        // Whatever was built on a stand-in is built again on the real gradient.
        for value in self.source.values().take(value.index()).skip(first + 1) {
            let node = self.source.node(value);
            if !new.contains_key(&value) && node.args.iter().any(|arg| new.contains_key(arg)) {
                let args = node.args.iter().map(|arg| *new.get(arg).unwrap_or(arg)).collect_vec();
                new.insert(value, self.tape.graph.borrow_mut().copy(node, &args));
            }
        }
        for (&operand, gradient) in pairs.iter().tuples() {
            let gradient = self.tape.term(*new.get(gradient).unwrap_or(gradient));
            if !gradient.is_scalar(0.0) {
                let shape = broadcast_shapes(&gradient.shape(), &self.source.ty(operand).shape);
                self.add(operand, gradient.broadcast(shape.expect("the type rule checks it")));
            }
        }
    }
}
