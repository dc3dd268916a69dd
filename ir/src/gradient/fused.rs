//! The gradients that are one op, spelled as their products.

use rustc_hash::FxHashMap;

use super::{Result, attention_gradients};
use crate::{Graph, Op, expand};

impl Graph {
    /// With each [fused gradient](Op::is_fused_gradient) as products, which a policy can round and a
    /// rule can differentiate.
    pub fn without_fused_gradients(&self) -> Result<Graph> {
        let mut expanded = FxHashMap::default();
        let graph =
            self.rebuild_those(&vec![true; self.values().len()], |graph, value, args| {
                let node = self.node(value);
                if !node.op.is_fused_gradient() {
                    return Ok(graph.copy(node, args));
                }
                // The three results of attention's share their weights, unless each is rounded.
                let is_wide = node.ty.dtype == node.ty.dtype.widened();
                let Some(attention) = node.op.differentiated_attention().filter(|_| is_wide) else {
                    return expand(graph, &node.op, args);
                };
                let key = (node.op.plain(), args.to_vec(), node.precision);
                if !expanded.contains_key(&key) {
                    expanded.insert(key.clone(), attention_gradients(graph, &attention, args)?);
                }
                Ok(expanded[&key][node.op.position()])
            })?;
        // One that had its channels last has become one that has them first.
        let is_left = |value| matches!(graph.node(value).op, Op::ConvFilterGradient { .. });
        if graph.values().any(is_left) { graph.without_fused_gradients() } else { Ok(graph) }
    }
}
