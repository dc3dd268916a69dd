//! The translation of each ONNX op, in tables by family.

mod activation;
mod attention;
mod bits;
mod contraction;
mod control;
mod division;
mod einsum;
mod elementwise;
mod indexing;
mod integer;
mod layout;
pub(crate) mod legacy;
mod lookup;
mod loss;
mod microsoft;
mod ml;
mod norm;
mod quantization;
mod random;
mod recurrence;
mod recurrent;
mod reduction;
mod reshape;
mod resize;
mod sampling;
mod selection;
pub(crate) mod sequence;
mod signal;
mod source;
mod suppression;
mod transposed;
mod window;

use opweld_ir::Value;

use crate::builder::Builder;
use crate::error::Result;
use crate::node::Node;
use crate::proto;
use crate::scope::Item;

/// The newest opset whose definitions the tables follow.
pub(crate) const NEWEST_OPSET: i64 = 29;

/// Adds a node's meaning to the graph, and returns its one output or its several.
#[derive(Clone, Copy)]
pub(crate) enum Translation {
    One(fn(&mut Builder, &Node) -> Result<Value>),
    Many(fn(&mut Builder, &Node) -> Result<Vec<Value>>),
    /// Its inputs and outputs may be sequences and optionals.
    Items(fn(&mut Builder, &Node) -> Result<Vec<Item>>),
}

type Table = &'static [(&'static str, Translation)];

const STANDARD: &[Table] = &[
    activation::OPS,
    attention::OPS,
    bits::OPS,
    contraction::OPS,
    control::OPS,
    division::OPS,
    elementwise::OPS,
    indexing::OPS,
    integer::OPS,
    layout::OPS,
    lookup::OPS,
    loss::OPS,
    microsoft::IN_THE_DEFAULT_DOMAIN,
    norm::OPS,
    quantization::OPS,
    random::OPS,
    recurrence::OPS,
    recurrent::OPS,
    reduction::OPS,
    resize::OPS,
    sampling::OPS,
    selection::OPS,
    sequence::OPS,
    signal::OPS,
    source::OPS,
    suppression::OPS,
    transposed::OPS,
    window::OPS,
];

pub(crate) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub(crate) fn find(node: &proto::Node) -> Option<Translation> {
    let families = match &*node.domain {
        domain if is_standard(domain) => STANDARD,
        "ai.onnx.ml" => &[ml::OPS],
        "ai.onnx.preview" => &[attention::PREVIEW],
        "com.microsoft" => microsoft::FAMILIES,
        _ => &[],
    };
    let mut entries = families.iter().copied().flatten();
    entries.find(|(name, _)| *name == node.op_type).map(|&(_, translation)| translation)
}

/// Whether a node may draw random numbers.
pub(crate) fn is_random(node: &proto::Node) -> bool {
    random::OPS.iter().any(|(name, _)| *name == node.op_type)
}

impl Translation {
    pub fn apply(self, g: &mut Builder, node: &Node) -> Result<Vec<Item>> {
        let values = match self {
            Self::One(translate) => {
                node.check_tensors().and_then(|()| Ok(vec![translate(g, node)?]))
            }
            Self::Many(translate) => node.check_tensors().and_then(|()| translate(g, node)),
            Self::Items(translate) => return translate(g, node),
        };
        Ok(values?.into_iter().map(Item::Tensor).collect())
    }
}
