//! Control flow, and sizes that depend on data.
//!
//! A region is a whole graph, which an op runs on its operands. A *late* size is a symbol that an op
//! binds while the call runs, where the others are bound by the inputs' shapes.

mod build;
mod sizes;

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use build::Loop;
pub(crate) use sizes::SizeScope;

use crate::{DType, Graph, GraphError, Op, Type, Value};

/// A call fails once its loops have made so many trips together.
pub const MOST_TRIPS: usize = 1 << 24;

/// A verified graph that an op holds. Clones share it.
#[derive(Debug, Clone, PartialEq)]
pub struct Region(Arc<Graph>);

impl Eq for Region {}

impl Hash for Region {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name(), self.values().len()).hash(state);
    }
}

impl Deref for Region {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.0
    }
}

impl Region {
    pub fn new(graph: Graph) -> Result<Self, GraphError> {
        graph.verify()?;
        Ok(Self(Arc::new(graph)))
    }

    /// Its graph, which is not copied unless it is shared.
    pub fn into_graph(self) -> Graph {
        Arc::unwrap_or_clone(self.0)
    }
}

impl Serialize for Region {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Region {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Graph::deserialize(deserializer).map(|graph| Self(Arc::new(graph)))
    }
}

impl Op {
    pub fn regions(&self) -> Vec<&Region> {
        match self {
            Self::Call { body, .. } | Self::Loop { body, .. } => vec![body],
            Self::If { then, otherwise, .. } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    /// The op with `change` applied to each of its regions.
    pub fn map_regions<E>(
        &self,
        mut change: impl FnMut(&Region) -> Result<Region, E>,
    ) -> Result<Op, E> {
        let mut op = self.clone();
        match &mut op {
            Self::Call { body, .. } | Self::Loop { body, .. } => *body = change(body)?,
            Self::If { then, otherwise, .. } => {
                *then = change(then)?;
                *otherwise = change(otherwise)?;
            }
            _ => {}
        }
        Ok(op)
    }

    /// The dtype and rank of a result of an op that has regions.
    pub(crate) fn result_kind(&self, position: usize) -> Option<(DType, usize)> {
        let ty = self.regions().first()?.output_types().nth(position)?;
        let is_stacked = matches!(self, Self::Loop { carried, .. } if position >= *carried);
        Some((ty.dtype, ty.rank() + usize::from(is_stacked)))
    }
}

impl Graph {
    pub fn input_types(&self) -> impl Iterator<Item = &Type> {
        self.inputs().iter().map(|&input| self.ty(input))
    }

    pub fn output_types(&self) -> impl Iterator<Item = &Type> {
        self.outputs().iter().map(|(_, output)| self.ty(*output))
    }

    /// Whether any of its ops runs a region or binds a size.
    pub fn has_control(&self) -> bool {
        self.values().any(|value| self.node(value).op.is_control())
    }

    /// Whether `is_wanted` holds for an op here or in any region within.
    pub fn has_op(&self, is_wanted: &impl Fn(&Op) -> bool) -> bool {
        let mut ops = self.values().map(|value| &self.node(value).op);
        ops.any(|op| is_wanted(op) || op.regions().iter().any(|region| region.has_op(is_wanted)))
    }

    /// The graph for the call that has this [number](Op::CallNumber). The interpreter takes it to be 0.
    pub fn for_call(&self, number: i64) -> Result<Graph, GraphError> {
        self.rebuild_those(&vec![true; self.values().len()], |graph, value, args| {
            let mut node = self.node(value).clone();
            if node.op == Op::CallNumber {
                return Ok(graph.scalar(DType::I64, number as f64));
            }
            node.op = node.op.map_regions(|region| Region::new(region.for_call(number)?))?;
            Ok(graph.copy(&node, args))
        })
    }

    /// A type rule sees its operands' types alone, and not which op a `result_of` is given.
    pub(crate) fn verify_control(&self, value: Value) -> Result<(), String> {
        let node = self.node(value);
        let Op::ResultOf { position, .. } = node.op else { return Ok(()) };
        let source = self.node(node.args[0]);
        if source.op.result_kind(position) != Some((node.ty.dtype, node.ty.rank())) {
            return Err(format!(
                "`{}` is {}, but `{}` has no such result at position {position}",
                node.name, node.ty, source.name
            ));
        }
        Ok(())
    }
}
