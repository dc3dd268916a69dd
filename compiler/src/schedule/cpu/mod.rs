//! The skeletons for CPUs. A kernel computes a range of tiles, which the runtime shares among threads.

mod attention;
mod column;
mod contraction;
mod map;
mod pack;
mod quantize;
mod row;
mod scan;
mod scatter;
mod stencil;
mod sweep;
mod tile;
mod transpose;
mod writer;

use opweld_ir::Op;

pub(crate) use contraction::Panels;
pub(super) use contraction::is_packable;

use super::{Schedule, Task};
use crate::fuse::Frame;

/// How many places a kernel that waits for memory reads at once. Memory serves several streams half
/// as fast again as one.
const STREAMS: i64 = 4;

/// `is_norm` says whether the body had a norm, before that was expanded.
pub(super) fn schedule(task: Task, frame: Option<&Frame>, is_norm: bool) -> Schedule {
    let body = task.body;
    let own_nest = body.values().find_map(|value| match body.node(value).op {
        Op::Matmul => Some(contraction::schedule(task, value)),
        Op::Attention { .. } => Some(attention::schedule(task, value).into()),
        Op::Cumsum { axis, reverse } => Some(scan::schedule(task, value, axis, reverse).into()),
        Op::Scatter { axis, update } => Some(scatter::schedule(task, value, axis, update).into()),
        _ => None,
    });
    own_nest.unwrap_or_else(|| match frame {
        Some(frame) => stencil::schedule(task, frame)
            .or_else(|| column::schedule(task, frame))
            .unwrap_or_else(|| row::schedule(task, frame, is_norm))
            .into(),
        None => map::schedule(task).into(),
    })
}
