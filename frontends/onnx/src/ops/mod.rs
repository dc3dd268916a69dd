//! The translation of each ONNX op, in tables by family.

mod activation;
mod attention;
mod contraction;
mod division;
mod einsum;
mod elementwise;
mod indexing;
mod layout;
pub(crate) mod legacy;
mod lookup;
mod norm;
mod quantization;
mod reduction;
mod reshape;
mod source;
mod window;

use opweld_ir::Value;

use crate::builder::Builder;
use crate::error::Result;
use crate::node::Node;

/// The newest opset whose definitions the tables follow.
pub(crate) const NEWEST_OPSET: i64 = 29;

/// Adds a node's meaning to the graph, and returns its one output or its several.
#[derive(Clone, Copy)]
pub(crate) enum Translation {
    One(fn(&mut Builder, &Node) -> Result<Value>),
    Many(fn(&mut Builder, &Node) -> Result<Vec<Value>>),
}

type Table = &'static [(&'static str, Translation)];

const FAMILIES: &[Table] = &[
    activation::OPS,
    attention::OPS,
    contraction::OPS,
    elementwise::OPS,
    indexing::OPS,
    layout::OPS,
    lookup::OPS,
    division::OPS,
    norm::OPS,
    quantization::OPS,
    reduction::OPS,
    source::OPS,
    window::OPS,
];

pub(crate) fn find(op: &str) -> Option<Translation> {
    let mut entries = FAMILIES.iter().copied().flatten();
    entries.find(|(name, _)| *name == op).map(|&(_, translation)| translation)
}

impl Translation {
    pub fn apply(self, g: &mut Builder, node: &Node) -> Result<Vec<Value>> {
        match self {
            Self::One(translate) => Ok(vec![translate(g, node)?]),
            Self::Many(translate) => translate(g, node),
        }
    }
}
