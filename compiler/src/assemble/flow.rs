//! The steps that join the parts of an outlined graph.

use opweld_ir::{Graph, Node, Op, Value};
use opweld_runtime::plan::{Action, Loop, Routine, Step};
use rustc_hash::FxHashMap;

/// It numbers the parts in the order that [`parts`](crate::passes::control::parts) gives them.
pub(crate) fn routine(flow: &Graph) -> Routine {
    Numbers::default().routine(flow)
}

/// How many there have been so far.
#[derive(Default)]
struct Numbers {
    parts: usize,
    loops: usize,
}

impl Numbers {
    fn routine(&mut self, graph: &Graph) -> Routine {
        if !graph.has_control() {
            self.parts += 1;
            return Routine::Part(self.parts - 1);
        }
        let is_live = graph.liveness();
        let mut places: FxHashMap<Value, usize> = graph.inputs().iter().copied().zip(0..).collect();
        let mut steps = Vec::new();
        for value in graph.values().filter(|value| is_live[value.index()]) {
            let node = graph.node(value);
            let Some(action) = self.action(graph, node) else { continue };
            let reads =
                !matches!(action, Action::Empty(_) | Action::DefineSize(_) | Action::ResultOf(_));
            let operands = node.args.iter().filter(|_| reads).map(|arg| places[arg]).collect();
            let sizes =
                if node.op.is_control() { node.op.declared_sizes() } else { &node.ty.shape };
            steps.push(Step {
                name: node.name.to_string(),
                action,
                operands,
                sizes: sizes.to_vec(),
            });
            places.insert(value, places.len());
        }
        let outputs = graph.outputs().iter().map(|(_, output)| places[output]).collect();
        Routine::Steps { signature: graph.signature(), steps, outputs }
    }

    fn action(&mut self, graph: &Graph, node: &Node) -> Option<Action> {
        Some(match &node.op {
            Op::Broadcast { .. } => Action::Empty(node.ty.dtype),
            Op::BindSize { .. } => match &graph.node(node.args[0]).op {
                Op::Size { of } => Action::DefineSize(of.clone()),
                _ => Action::BindSize,
            },
            Op::Call { body, .. } => Action::Call(self.routine(body)),
            Op::If { then, otherwise, .. } => {
                Action::If(self.routine(then), self.routine(otherwise))
            }
            Op::Loop { body, trips, carried, conditional, .. } => {
                self.loops += 1;
                Action::Loop(Loop {
                    number: self.loops - 1,
                    body: self.routine(body),
                    trips: trips.clone(),
                    carried: *carried,
                    conditional: *conditional,
                })
            }
            Op::ResultOf { position, .. } => Action::ResultOf(*position),
            _ => return None,
        })
    }
}
