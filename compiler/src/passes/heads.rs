//! Makes the heads that share their keys and values the rows of one matrix, so that a token reads each
//! key and value once for its whole group.

use opweld_ir::{Formula, Graph, GraphError, Node, Op, Size, Value};

use super::fold::fold;
use crate::analysis::values::further_results;

/// With more queries for each head, packing the keys again costs little.
const MOST_QUERIES: i64 = 8;

/// Keys or values that each `group` heads in a row share.
struct Shared {
    source: Value,
    group: Size,
}

/// The graph must be canonical and folded, and stays so.
pub(crate) fn group_heads(source: &Graph) -> Result<Graph, GraphError> {
    let further = further_results(source);
    let is_open = |value: Value| {
        let Node { op, args, ty, .. } = source.node(value);
        matches!(op, Op::Attention { causal: false, .. })
            && args.len() <= 4
            && further[value.index()].is_empty()
            && ty.rank() >= 3
            && source.ty(args[0]).shape[..].split_last().map(|(_, rows)| rows)
                == Some(&ty.shape[..ty.rank() - 1])
            && ty.shape[ty.rank() - 2].as_constant().is_none_or(|queries| queries <= MOST_QUERIES)
    };
    if !source.values().any(is_open) {
        return Ok(source.clone());
    }
    fold(source.rebuild(|graph, value, args| {
        let node = source.node(value);
        if is_open(value)
            && let Some(keys) = Shared::of(graph, args[1], &node.ty.shape)
            && let Some(values) = Shared::of(graph, args[2], &node.ty.shape)
            && keys.group == values.group
        {
            return grouped(graph, node, args, [keys, values]);
        }
        Ok(graph.copy(node, args))
    })?)
}

impl Shared {
    /// The heads are the last axis of the result's batch.
    fn of(graph: &Graph, operand: Value, result: &[Size]) -> Option<Self> {
        let heads = &result[result.len() - 3];
        let shape = &graph.ty(operand).shape;
        if shape.iter().nth_back(2).is_none_or(|own| *own == 1) {
            return (*heads != 1 && heads.as_constant().is_some())
                .then(|| Self { source: operand, group: heads.clone() });
        }
        let Node { op: Op::Reshape { .. }, args, .. } = graph.node(operand) else { return None };
        let Node { op: Op::Broadcast { shape: repeated }, args, .. } = graph.node(args[0]) else {
            return None;
        };
        let (batch, [_, len, depth]) = shape.split_last_chunk()?;
        let group = repeated.iter().nth_back(2)?.clone();
        let with_copies = |copies: Size| {
            Some([batch, &[heads.exact_div(&group)?, copies, len.clone(), depth.clone()]].concat())
        };
        let fits = *repeated == with_copies(group.clone())?
            && graph.ty(args[0]).shape == with_copies(1.into())?;
        fits.then_some(Self { source: args[0], group })
    }
}

fn grouped(
    graph: &mut Graph,
    node: &Node,
    args: &[Value],
    [keys, values]: [Shared; 2],
) -> Result<Value, GraphError> {
    let group = keys.group;
    let [heads, queries, _] = node.ty.shape.last_chunk().expect("its rank was checked");
    let own_shapes = [1, 2].map(|position| graph.ty(args[position]).shape.clone());
    let operands = [&[args[0], keys.source, values.source], &args[3..]].concat();
    Formula::build(graph, &operands, |operands| {
        let mut joined = vec![as_rows(operands[0], heads, queries, &group)];
        for (shared, mut shape) in operands[1..3].iter().zip(own_shapes) {
            if let Some(heads) = shape.iter_mut().nth_back(2).filter(|heads| **heads != 1) {
                *heads = heads.floor_div(&group);
            }
            joined.push(shared.reshape(shape));
        }
        joined.extend(operands.get(3).map(|&mask| as_rows(mask, heads, queries, &group)));
        joined[0].with(node.op.clone(), &joined[1..]).reshape(node.ty.shape.clone())
    })
}

/// `[.., heads, queries, n]` as `[.., heads / group, group * queries, n]`, as far as it has those axes.
fn as_rows<'t>(x: Formula<'t>, heads: &Size, queries: &Size, group: &Size) -> Formula<'t> {
    let mut shape = vec![Size::from(1); 3_usize.saturating_sub(x.rank())];
    shape.extend(x.shape());
    let (batch, [own_heads, own_queries, len]) =
        shape.split_last_chunk().expect("it has three now");
    if *own_heads == 1 && *own_queries == 1 {
        return x;
    }
    let groups = if *own_heads == 1 { 1.into() } else { heads.floor_div(group) };
    let whole = x.broadcast([batch, &[&groups * group, queries.clone(), len.clone()]].concat());
    whole.reshape([batch, &[groups, group * queries, len.clone()]].concat())
}
