//! Gives every stored value a place.

use itertools::Itertools;
use opweld_ir::{Graph, Op, Size, Value};
use opweld_runtime::plan::Place;
use rustc_hash::FxHashMap;

use super::weights::Source;
use crate::analysis::values::base;
use crate::cost;
use crate::fuse::Group;
use crate::schedule::{PanelSource, Schedule};

pub(super) struct Memory<'a> {
    graph: &'a Graph,
    pub blobs: Vec<Source>,
    places: FxHashMap<Value, Place>,
    /// The bytes of each.
    pub temporaries: Vec<Size>,
}

impl<'a> Memory<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let outputs = graph.outputs().iter().map(|(_, value)| base(graph, *value));
        let places = outputs.zip((0..).map(Place::Output)).collect();
        Self { graph, blobs: Vec::new(), places, temporaries: Vec::new() }
    }

    /// What a group's launches take: its operands, its results, and then any panels and shared memory.
    pub fn buffers(
        &mut self,
        group: &Group,
        schedule: &Schedule,
        weights: Option<Source>,
    ) -> Vec<Place> {
        let mut panels = weights.map(|weights| self.blob(weights));
        let mut replaced = Vec::new();
        match &schedule.panels {
            Some(PanelSource::Temporary(bytes)) => panels = Some(self.temporary(bytes.clone())),
            // The artifact keeps the plain layout too only if something else reads it.
            Some(PanelSource::Constant(positions, _)) => {
                let is_replaced = |&&position: &&usize| {
                    is_only_right_operand(&group.body, group.body.inputs()[position])
                };
                replaced.extend(
                    positions.iter().filter(is_replaced).map(|&position| group.operands[position]),
                );
            }
            None => {}
        }
        let shared =
            schedule.stages.iter().map(|stage| &stage.shared_bytes).find(|bytes| **bytes != 0);
        let shared = shared.map(|bytes| self.temporary(bytes.clone()));
        let place = |&value: &Value| {
            panels.filter(|_| replaced.contains(&value)).unwrap_or_else(|| self.place(value))
        };
        group.operands.iter().chain(&group.results).map(place).chain(panels).chain(shared).collect()
    }

    fn place(&mut self, value: Value) -> Place {
        let value = base(self.graph, value);
        let node = self.graph.node(value);
        let place = match (&node.op, self.places.get(&value)) {
            (_, Some(&place)) => place,
            (Op::Input(position), _) => Place::Input(*position),
            (Op::Constant(tensor), _) => self.blob(Source::Plain(tensor.clone())),
            _ => self.temporary(cost::bytes(&node.ty)),
        };
        self.places.insert(value, place);
        place
    }

    /// Gives its number.
    pub fn add_blob(&mut self, source: Source) -> usize {
        self.blobs.push(source);
        self.blobs.len() - 1
    }

    fn blob(&mut self, source: Source) -> Place {
        Place::Blob(self.add_blob(source))
    }

    fn temporary(&mut self, bytes: Size) -> Place {
        self.temporaries.push(bytes);
        Place::Temporary(self.temporaries.len() - 1)
    }
}

/// Whether the one use of `value` leads to a product's right operand, and to nothing else on the way.
fn is_only_right_operand(body: &Graph, value: Value) -> bool {
    let users = body.values().flat_map(|user| {
        body.node(user).args.iter().filter(move |&&arg| arg == value).map(move |_| user)
    });
    let is_result = body.outputs().iter().any(|(_, result)| *result == value);
    !is_result
        && users.exactly_one().is_ok_and(|user| {
            body.node(user).op.is_contraction() || is_only_right_operand(body, user)
        })
}
