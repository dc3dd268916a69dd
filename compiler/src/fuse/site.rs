//! Where in a kernel a value can be computed. This is all that decides which fusions are legal.

use opweld_ir::{Graph, Node, Op, Size, Type, Value};

/// How the elements that a kernel wants of a value relate to the elements that it is producing.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Site {
    /// Through a view or a broadcast, or as an operand of a product: any element, any number of times.
    Anywhere,
    /// One for one with the kernel's result.
    Aligned,
    /// One for one with the elements of a row kernel's rows.
    Row(Rows),
    /// One for each of its rows.
    PerRow(Rows),
    /// One for one with the result of this matmul or attention.
    Epilogue(Value),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Rows {
    pub count: Size,
    pub len: Size,
}

/// The first of the trailing axes that an op reduces its first operand over.
fn first_reduced_axis(op: &Op) -> Option<usize> {
    match op {
        Op::Reduce { axes, .. } => axes.first().copied(),
        Op::Softmax { axis } | Op::LayerNorm { axis, .. } | Op::RmsNorm { axis, .. } => Some(*axis),
        _ => None,
    }
}

/// Whether an operand with as many elements as the result lines up with it.
pub(crate) fn keeps_order(op: &Op) -> bool {
    op.is_elementwise() || matches!(op, Op::Reshape { .. } | Op::Broadcast { .. })
}

fn rows_of(graph: &Graph, node: &Node) -> Option<Rows> {
    let axis = first_reduced_axis(&node.op)?;
    let (outer, inner) = graph.ty(node.args[0]).shape.split_at(axis);
    Some(Rows { count: Size::product(outer), len: Size::product(inner) })
}

/// The site of a value in a kernel of its own.
pub(super) fn own_site(graph: &Graph, value: Value) -> Site {
    let node = graph.node(value);
    match (&node.op, rows_of(graph, node)) {
        (Op::Matmul | Op::Attention { .. }, _) => Site::Epilogue(value),
        (Op::Reduce { .. }, Some(rows)) => Site::PerRow(rows),
        (_, Some(rows)) => Site::Row(rows),
        _ => Site::Aligned,
    }
}

/// The sites of the operands when `value` is computed at `site`, or why it cannot be.
pub(super) fn operand_sites(
    graph: &Graph,
    value: Value,
    site: &Site,
) -> Result<Vec<Site>, &'static str> {
    let (node, own) = (graph.node(value), own_site(graph, value));
    match (&own, site) {
        _ if node.op.is_given() => {
            return Err("it is given, not computed");
        }
        (Site::Aligned, _) => {}
        _ if own == *site => {}
        (_, Site::Anywhere) => {
            return Err(
                "it is read through a view or a broadcast, or as an operand of a product, so its sums would be repeated",
            );
        }
        (Site::Epilogue(_), Site::Row(_) | Site::PerRow(_)) => {
            return Err("a product makes tiles, and its user needs whole rows");
        }
        (Site::Epilogue(_), _) => {
            return Err("a kernel holds one product, and only as the source of its results");
        }
        (_, Site::Row(_) | Site::PerRow(_)) => return Err("its rows are not those of its user"),
        _ => return Err("it needs whole rows, and its user's kernel does not work by rows"),
    }
    let site_of = |(position, &arg): (usize, &Value)| match (&own, site) {
        (Site::Row(rows) | Site::PerRow(rows), _) if position == 0 => Site::Row(rows.clone()),
        _ if !keeps_order(&node.op) => Site::Anywhere,
        // What comes before the product cannot depend on it. Dropping the tag keeps the e-graph linear.
        (_, Site::Epilogue(product))
            if arg < *product && graph.ty(arg).count() == node.ty.count() =>
        {
            Site::Aligned
        }
        _ if graph.ty(arg).count() == node.ty.count() => site.clone(),
        (_, Site::Row(rows)) if is_per_row(node, graph.ty(arg), rows) => Site::PerRow(rows.clone()),
        _ => Site::Anywhere,
    };
    Ok(node.args.iter().enumerate().map(site_of).collect())
}

/// Whether `node` broadcasts one element of `operand` along each row, and along nothing else.
fn is_per_row(node: &Node, operand: &Type, rows: &Rows) -> bool {
    let ones = operand.shape.iter().rev().take_while(|size| **size == 1).count();
    let spread = if ones == operand.rank() { node.ty.rank() } else { ones };
    !matches!(node.op, Op::Reshape { .. })
        && operand.count() == rows.count
        && node.ty.count() == &rows.count * &rows.len
        && Size::product(&node.ty.shape[node.ty.rank() - spread..]) == rows.len
}

/// For each value, the sites of the latest product and the latest row op that it could end the
/// kernel of.
pub(super) fn hosts(graph: &Graph) -> Vec<[Option<Site>; 2]> {
    let mut latest: Vec<[Option<(Value, Site)>; 2]> = Vec::new();
    for value in graph.values() {
        let node = graph.node(value);
        let inherited = |kind: usize| {
            let through = |&arg: &Value| match latest[arg.index()][kind].clone()? {
                host if graph.ty(arg).count() == node.ty.count() => Some(host),
                (source, Site::PerRow(rows)) if is_per_row(node, graph.ty(arg), &rows) => {
                    Some((source, Site::Row(rows)))
                }
                _ => None,
            };
            node.args.iter().filter(|_| keeps_order(&node.op)).filter_map(through).max()
        };
        latest.push(match own_site(graph, value) {
            Site::Aligned => [inherited(0), inherited(1)],
            site @ Site::Epilogue(_) => [Some((value, site)), None],
            site => [None, Some((value, site))],
        });
    }
    latest.into_iter().map(|hosts| hosts.map(|host| Some(host?.1))).collect()
}
