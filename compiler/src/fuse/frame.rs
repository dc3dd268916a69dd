//! What each result of a row or column kernel is to its rows.
//!
//! This is worked out from the kernel's body alone, so it also proves that the body can be lowered.

use itertools::Itertools;
use opweld_ir::{Blocks, Graph, Node, Op, PadMode, Reduction, Size, Value};
use rustc_hash::FxHashSet;

use crate::analysis::rows::Rows;
use crate::analysis::sites::{Site, operand_sites};
use crate::analysis::values::base;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Frame {
    pub rows: Rows,
    /// One for each result.
    pub roles: Vec<Role>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// An element for each of the rows' elements.
    Elements,
    /// One for each row.
    Statistic,
    /// Some other number for each row, as after a pad.
    Resized,
    /// A reduction of equal parts of each row.
    Parts,
    /// A sum across each block of rows: see [`BlockSum`].
    Blocks,
    /// A part of the rows once they are quantised, along them or across each [`Band`].
    Quantized,
}

/// Rows that are quantised together, column by column.
#[derive(Clone, PartialEq)]
pub(crate) struct Band {
    /// The most rows in a band. Each matrix of `rows` starts a new one.
    pub height: i64,
    pub matrices: Size,
    pub rows: Size,
}

impl Band {
    /// `None` unless `value` is quantised along an axis that is not the last.
    pub fn of(body: &Graph, value: Value) -> Option<Self> {
        let node = body.node(value);
        let Blocks { axis, len, .. } = Blocks::of(&node.op)?;
        let shape = &body.ty(node.args[0]).shape;
        let matrices = Size::product(&shape[..axis]);
        let rows = shape[axis].clone();
        (Size::product(&shape[axis + 1..]) != 1).then_some(Self { height: len, matrices, rows })
    }

    pub fn per_matrix(&self) -> Size {
        self.rows.ceil_div(self.height)
    }
}

/// For each block of contiguous rows, their sum.
pub(crate) struct BlockSum {
    pub terms: Value,
    pub blocks: Size,
    pub height: Size,
}

impl BlockSum {
    pub fn of(body: &Graph, value: Value, rows: &Rows) -> Option<Self> {
        let node = body.node(value);
        let Rows { outer: blocks, runs: height, inner, run } = Rows::of(body, node)?;
        let is_sum = matches!(node.op, Op::Reduce { kind: Reduction::Sum, .. })
            && node.ty.dtype == node.ty.dtype.widened();
        if !(is_sum && rows.are_contiguous() && inner == rows.run && inner != 0 && run == 1) {
            return None;
        }
        if &blocks * &height == rows.outer {
            return Some(Self { terms: node.args[0], blocks, height });
        }
        // The last block may have been filled up with zeros.
        let padded = body.node(base(body, node.args[0]));
        let (Op::Pad { pads, mode: PadMode::Constant }, &[terms]) = (&padded.op, &padded.args[..])
        else {
            return None;
        };
        let filled = [(0.into(), &blocks * &height - &rows.outer), Default::default()];
        let fits = *pads == filled
            && body.ty(terms).shape == [rows.outer.clone(), inner]
            && blocks == rows.outer.ceil_div(&height)
            && (&height - 1).is_never_negative();
        fits.then_some(Self { terms, blocks, height })
    }
}

impl Role {
    /// The first that a kernel along `rows` can give `value`.
    fn of(body: &Graph, value: Value, rows: &Rows, once: &[Value]) -> Option<Self> {
        let count = body.ty(value).count();
        let holds = |value, site| is_computable(body, value, site, once);
        let along_rows = |terms| holds(terms, Site::Row(rows.clone()));

        if let Node { op: Op::Quantize { axis, .. }, args, .. } = body.node(value) {
            let own = Rows::to_quantize(&body.ty(args[0]).shape, *axis);
            let fits = own == *rows || Band::of(body, value).is_none() && are_parts(&own, rows);
            let has_scale = args[1..].iter().all(|&scale| holds(scale, Site::Anywhere));
            return (fits && has_scale && along_rows(args[0])).then_some(Self::Quantized);
        }
        if count == rows.elements() && along_rows(value) {
            return Some(Self::Elements);
        }
        if count == rows.count() && holds(value, Site::PerRow(rows.clone())) {
            return Some(Self::Statistic);
        }
        if reduces_parts(body, value, rows) {
            return along_rows(body.node(value).args[0]).then_some(Self::Parts);
        }
        if let Some(sum) = BlockSum::of(body, value, rows) {
            return along_rows(sum.terms).then_some(Self::Blocks);
        }
        let divides = rows.are_contiguous() && count.exact_div(rows.count()).is_some();
        (divides && holds(value, Site::Within(rows.clone()))).then_some(Self::Resized)
    }
}

impl Frame {
    /// `None` if no kernel along `rows` computes the body, with each of `once` computed only once.
    pub(super) fn of(body: &Graph, rows: &Rows, once: &[Value]) -> Option<Self> {
        let role = |&(_, value): &(String, Value)| Role::of(body, value, rows, once);
        let frame = Self {
            rows: rows.clone(),
            roles: body.outputs().iter().map(role).collect::<Option<_>>()?,
        };
        let cuts_alike =
            frame.block_sums(body).map(|(_, sum)| (sum.blocks, sum.height)).all_equal();
        let bands_alike = frame.bands(body).all_equal()
            && (frame.bands(body).next().is_none() || frame.block_sums(body).next().is_none());
        (cuts_alike && bands_alike).then_some(frame)
    }

    pub fn bands(&self, body: &Graph) -> impl Iterator<Item = Band> {
        self.results(body, Role::Quantized).filter_map(|(_, value)| Band::of(body, value))
    }

    /// The position and value of each result that has `role`.
    pub fn results(&self, body: &Graph, role: Role) -> impl Iterator<Item = (usize, Value)> {
        self.roles
            .iter()
            .positions(move |own| *own == role)
            .map(|position| (position, body.outputs()[position].1))
    }

    pub fn block_sums(&self, body: &Graph) -> impl Iterator<Item = (usize, BlockSum)> {
        self.results(body, Role::Blocks).filter_map(|(position, value)| {
            Some((position, BlockSum::of(body, value, &self.rows)?))
        })
    }
}

/// Whether each of `rows` is contiguous, and holds a whole number of `parts`.
fn are_parts(parts: &Rows, rows: &Rows) -> bool {
    let count = rows.run.exact_div(&parts.run).filter(|count| count * &rows.outer == parts.outer);
    rows.are_contiguous() && parts.are_contiguous() && count.is_some()
}

fn reduces_parts(body: &Graph, value: Value, rows: &Rows) -> bool {
    let node = body.node(value);
    let is_finer = |own: Rows| {
        if rows.are_contiguous() {
            are_parts(&own, rows)
        } else {
            rows.are_columns() && own == rows.ungrouped()
        }
    };
    matches!(node.op, Op::Reduce { .. }) && Rows::of(body, node).is_some_and(is_finer)
}

/// Whether all that `value` depends on can be computed where it is wanted, and none of `once` is
/// wanted out of step.
pub(super) fn is_computable(body: &Graph, value: Value, site: Site, once: &[Value]) -> bool {
    let mut pending = vec![(value, site)];
    let mut seen = FxHashSet::default();
    while let Some((value, site)) = pending.pop() {
        let node = body.node(value);
        if node.op.is_given() || !seen.insert((value, site.clone())) {
            continue;
        }
        match operand_sites(body, value, &site) {
            Ok(sites) if site.is_in_step() || !once.contains(&value) => {
                pending.extend(node.args.iter().copied().zip(sites))
            }
            _ => return false,
        }
    }
    true
}
