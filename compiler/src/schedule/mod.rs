//! Turns a fused group into kernels. Each skeleton is a loop nest that is generic over what it
//! loads and stores: [`point`] supplies any value of the group at any index.

mod attention;
mod column;
mod contraction;
mod emitter;
mod index;
mod map;
mod pack;
mod point;
mod reduction;
mod row;
mod scalar;
mod sweep;
mod tile;

use itertools::Itertools;
use opweld_ir::kernel::Kernel;
use opweld_ir::{Graph, GraphError, Op, Size, Value, expand};

pub(crate) use pack::Panels;

use crate::fuse::Rows;
use crate::machine::Machine;

/// The kinds of launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Skeleton {
    Map,
    Row,
    Column,
    Contraction,
    Attention,
    /// Lays out the right operand of the contraction that follows it.
    Pack,
}

impl Skeleton {
    pub fn name(self) -> &'static str {
        match self {
            Self::Map => "map",
            Self::Row => "row",
            Self::Column => "column",
            Self::Contraction => "contraction",
            Self::Attention => "attention",
            Self::Pack => "pack",
        }
    }
}

/// What a skeleton is given.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub body: &'a Graph,
    /// For each input of the body, whether its data is known now.
    pub constants: &'a [bool],
    pub machine: &'a Machine,
    /// The sizes that kernels are passed.
    pub symbols: &'a [String],
}

/// The launches that compute a group. They take its operands, then its results, then `panels`.
pub(crate) struct Schedule {
    pub stages: Vec<Stage>,
    pub panels: Option<PanelSource>,
}

pub(crate) enum PanelSource {
    /// This operand, packed at compile time.
    Constant(usize, Panels),
    /// A temporary of so many bytes.
    Temporary(Size),
}

pub(crate) struct Stage {
    pub skeleton: Skeleton,
    pub kernel: Kernel,
    pub tiles: Size,
    pub scratch: Size,
    /// The gathers that the kernel checks, in the order of their fault numbers, by their position
    /// among the body's gathers.
    pub checks: Vec<usize>,
}

impl From<Stage> for Schedule {
    fn from(stage: Stage) -> Self {
        Self { stages: vec![stage], panels: None }
    }
}

pub(crate) fn schedule(task: Task, rows: Option<&Rows>) -> Result<Schedule, GraphError> {
    let body = &task.body.rebuild(|graph, value, args| match task.body.node(value) {
        node if node.op.is_named() && !matches!(node.op, Op::Attention { .. }) => {
            expand(graph, &node.op, args)
        }
        node => Ok(graph.copy(node, args)),
    })?;
    let task = Task { body, ..task };
    let find = |wanted: fn(&Op) -> bool| body.values().find(|&value| wanted(&body.node(value).op));
    let is_uniform = body.outputs().iter().map(|(_, value)| body.ty(*value).count()).all_equal();
    Ok(if let Some(product) = find(|op| *op == Op::Matmul) {
        contraction::schedule(task, product)
    } else if let Some(attention) = find(|op| matches!(op, Op::Attention { .. })) {
        attention::schedule(task, attention).into()
    } else if let Some(rows) =
        rows.filter(|_| reduction::reductions(body).next().is_some() || !is_uniform)
    {
        column::schedule(task, rows).unwrap_or_else(|| row::schedule(task, rows)).into()
    } else {
        map::schedule(task).into()
    })
}

/// The body's gathers, in order.
pub(crate) fn gathers(body: &Graph) -> impl Iterator<Item = Value> {
    body.values().filter(|&value| matches!(body.node(value).op, Op::Gather { .. }))
}
