//! Where in a kernel a value can be computed. This is all that decides which fusions are legal.

use itertools::Itertools;
use opweld_ir::{Graph, Node, Op, Size, Type, Value};

use super::rows::Rows;

/// How the elements that a kernel wants of a value relate to the elements that it is producing.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Site {
    /// Through a view or a broadcast, or as an operand of a product: any element, any number of times.
    Anywhere,
    /// One for one with the kernel's result.
    Aligned,
    /// One for one with the elements of a row kernel's rows.
    Row(Rows),
    /// One for each of its rows.
    PerRow(Rows),
    /// Of a value with an equal share for each row: any element of the share of the row at hand.
    Within(Rows),
    /// One for one with the result of this product, convolution, pool, attention, scan, sort or scatter.
    Epilogue(Value),
    /// The codes or scales of these rows, which only a kernel's result can be.
    Blocks(Rows),
}

impl Site {
    /// Whether the kernel wants each element just once, and so could store it.
    pub fn is_in_step(&self) -> bool {
        !matches!(self, Self::Anywhere | Self::Within(_))
    }

    pub fn rows(&self) -> Option<&Rows> {
        match self {
            Self::Row(rows) | Self::PerRow(rows) | Self::Within(rows) | Self::Blocks(rows) => {
                Some(rows)
            }
            _ => None,
        }
    }
}

/// Whether an operand with as many elements as the result lines up with it.
pub(crate) fn keeps_order(op: &Op) -> bool {
    op.is_elementwise() || matches!(op, Op::Reshape { .. } | Op::Broadcast { .. })
}

/// The site of a value in a kernel of its own.
pub(crate) fn own_site(graph: &Graph, value: Value) -> Site {
    let node = graph.node(value);
    match (&node.op, Rows::of(graph, node)) {
        (Op::Cumsum { .. } | Op::Scatter { .. } | Op::Argsort { .. }, _) => Site::Epilogue(value),
        (op, _) if op.is_contraction() || op.has_windows() => Site::Epilogue(value),
        (Op::Quantize { axis, .. }, _) => {
            Site::Blocks(Rows::to_quantize(&graph.ty(node.args[0]).shape, *axis))
        }
        (Op::Reduce { .. }, Some(rows)) => Site::PerRow(rows),
        (_, Some(rows)) => Site::Row(rows),
        _ => Site::Aligned,
    }
}

/// The sites of the operands when `value` is computed at `site`, or why it cannot be.
pub(crate) fn operand_sites(
    graph: &Graph,
    value: Value,
    site: &Site,
) -> Result<Vec<Site>, &'static str> {
    let node = graph.node(value);
    let own = own_site(graph, value);
    match (&own, site) {
        _ if node.op.is_given() => {
            return Err("it is given, not computed");
        }
        _ if matches!(node.op, Op::Result { .. }) => {
            return Err("it is a further result of an op, whose kernel stores it");
        }
        (Site::Aligned, _) => {}
        _ if own == *site => {}
        (Site::Row(rows), Site::Within(wanted)) if rows == wanted => {}
        (Site::Blocks(_), _) => return Err("it is quantised, which is done to be stored"),
        (_, Site::Anywhere) => {
            return Err(
                "it is read through a view or a broadcast, or as an operand of a product, so its sums would be repeated",
            );
        }
        (Site::Epilogue(_), _)
            if matches!(node.op, Op::Cumsum { .. } | Op::Scatter { .. } | Op::Argsort { .. }) =>
        {
            return Err("it is made in an order of its own");
        }
        (Site::Epilogue(_), _) if site.rows().is_some() => {
            return Err("a product makes tiles, and its user needs whole rows");
        }
        (Site::Epilogue(_), _) => {
            return Err("a kernel holds one product, and only as the source of its results");
        }
        _ if site.rows().is_some() => return Err("its rows are not those of its user"),
        _ => return Err("it needs whole rows, and its user's kernel does not work by rows"),
    }
    let site_of = |(position, &arg): (usize, &Value)| match (&own, site) {
        (Site::Row(rows) | Site::PerRow(rows) | Site::Blocks(rows), _) if position == 0 => {
            Site::Row(rows.clone())
        }
        (_, Site::Within(rows)) if position == 0 && pads_within(node, rows) => site.clone(),
        _ if !keeps_order(&node.op) => Site::Anywhere,
        // What comes before the product cannot depend on it. Dropping the tag keeps the e-graph linear.
        (_, Site::Epilogue(product))
            if arg < *product && graph.ty(arg).count() == node.ty.count() =>
        {
            Site::Aligned
        }
        _ if graph.ty(arg).count() == node.ty.count() => site.clone(),
        (_, Site::Row(rows)) if is_per_row(node, graph.ty(arg), rows) => Site::PerRow(rows.clone()),
        (_, Site::Within(rows)) if is_per_share(node, graph.ty(arg), rows) => {
            Site::PerRow(rows.clone())
        }
        _ => Site::Anywhere,
    };
    Ok(node.args.iter().enumerate().map(site_of).collect())
}

/// Whether `node` broadcasts one element of `operand` along each row, and along nothing else.
fn is_per_row(node: &Node, operand: &Type, rows: &Rows) -> bool {
    spread(node, operand).as_ref() == Some(rows)
}

/// The same for each row's share of `node`, however long that is.
fn is_per_share(node: &Node, operand: &Type, rows: &Rows) -> bool {
    spread(node, operand)
        .is_some_and(|shares| shares.are_contiguous() && shares.outer == rows.outer)
}

fn spread(node: &Node, operand: &Type) -> Option<Rows> {
    Rows::of_broadcast(&operand.shape, &node.ty.shape)
        .filter(|_| !matches!(node.op, Op::Reshape { .. }))
}

/// Whether `node` is a pad that moves no element from one row's share to another's.
fn pads_within(node: &Node, rows: &Rows) -> bool {
    let Op::Pad { pads, .. } = &node.op else { return false };
    let untouched = pads.iter().take_while(|pad| **pad == Default::default()).count();
    rows.are_contiguous()
        && Size::product(&node.ty.shape[..untouched]).exact_div(&rows.outer).is_some()
}

/// The rows whose statistics are applied to their own elements, as a norm's are.
pub(crate) fn broadcast_statistics(graph: &Graph) -> Vec<Rows> {
    let rows = hosts(graph).into_iter().filter_map(|[_, host]| match host {
        Some(Site::Row(rows)) => Some(rows),
        _ => None,
    });
    rows.unique().collect()
}

/// For each value, the sites of the latest product and the latest row op that it could end the
/// kernel of.
pub(crate) fn hosts(graph: &Graph) -> Vec<[Option<Site>; 2]> {
    let mut latest: Vec<[Option<(Value, Site)>; 2]> = Vec::new();
    for value in graph.values() {
        let node = graph.node(value);
        let inherited = |kind: usize| {
            let through = |&arg: &Value| match latest[arg.index()][kind].clone()? {
                (source, Site::Row(rows) | Site::Within(rows))
                    if arg == node.args[0] && pads_within(node, &rows) =>
                {
                    Some((source, Site::Within(rows)))
                }
                _ if !keeps_order(&node.op) => None,
                host if graph.ty(arg).count() == node.ty.count() => Some(host),
                (source, Site::PerRow(rows)) if is_per_row(node, graph.ty(arg), &rows) => {
                    Some((source, Site::Row(rows)))
                }
                _ => None,
            };
            node.args.iter().filter_map(through).max()
        };
        latest.push(match own_site(graph, value) {
            Site::Aligned => [inherited(0), inherited(1)],
            _ if matches!(
                node.op,
                Op::Scatter { .. } | Op::Argsort { .. } | Op::Quantize { .. } | Op::Result { .. }
            ) =>
            {
                [None, None]
            }
            site @ Site::Epilogue(_) => [Some((value, site)), None],
            site => [None, Some((value, site))],
        });
    }
    latest.into_iter().map(|hosts| hosts.map(|host| Some(host?.1))).collect()
}
