//! The gradients that are one op, spelled as their products.

use rustc_hash::FxHashMap;

use super::{Result, attention_gradients};
use crate::{Graph, Op, expand};

impl Graph {
    /// With each `conv_filter_gradient` as a product, which a policy can round along its own axis.
    pub fn without_filter_gradients(&self) -> Result<Graph> {
        let graph =
            self.rebuild_those(&vec![true; self.values().len()], |graph, value, args| {
                let node = self.node(value);
                if node.op.is_filter_gradient() {
                    expand(graph, &node.op, args)
                } else {
                    Ok(graph.copy(node, args))
                }
            })?;
        // One that had its channels last has become one that has them first.
        let is_left = |value| matches!(graph.node(value).op, Op::ConvFilterGradient { .. });
        if graph.values().any(is_left) { graph.without_filter_gradients() } else { Ok(graph) }
    }

    /// The same for `attention_gradient` too. Neither has a gradient rule of its own.
    pub(super) fn without_fused_gradients(&self) -> Result<Graph> {
        // The results of one op share their weights.
        let mut expanded = FxHashMap::default();
        let graph =
            self.rebuild_those(&vec![true; self.values().len()], |graph, value, args| {
                let node = self.node(value);
                let Some(attention) = node.op.differentiated_attention() else {
                    return Ok(graph.copy(node, args));
                };
                let key = (node.op.plain(), args.to_vec(), node.precision);
                if !expanded.contains_key(&key) {
                    expanded.insert(key.clone(), attention_gradients(graph, &attention, args)?);
                }
                Ok(expanded[&key][node.op.position()])
            })?;
        graph.without_filter_gradients()
    }
}
