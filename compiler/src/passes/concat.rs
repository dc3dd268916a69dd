//! Makes a concatenation of many operands a tree of smaller ones.
//!
//! A kernel has code for each operand of a `concat`, and both the search for a fusion and the code
//! generators take more than linear time in the size of one kernel. Fusion can cut a tree where it
//! has to, and branches that are alike then share their kernel.

use itertools::Itertools;
use opweld_ir::{Graph, GraphError, Op, Value};

/// A `concat` of up to so many operands is left whole, and so copies its data only once. The
/// longest in common models, such as the steps of an unrolled layer, have tens.
const MOST_OPERANDS: usize = 128;

/// The operands of a branch. With two or three ops for each, it still fits in one kernel.
const BRANCH: usize = 64;

/// The graph must be canonical, and stays so but for branches that happen to be equal.
pub(crate) fn split_long_concats(source: &Graph) -> Result<Graph, GraphError> {
    source.rebuild(|graph, value, args| {
        let node = source.node(value);
        let mut parts = args.to_vec();
        while matches!(node.op, Op::Concat { .. }) && parts.len() > MOST_OPERANDS {
            let join = |branch: &[Value]| match branch {
                &[only] => Ok(only),
                _ => graph.add(node.op.clone(), branch),
            };
            parts = parts.chunks(BRANCH).map(join).try_collect()?;
        }
        Ok(graph.copy(node, &parts))
    })
}
