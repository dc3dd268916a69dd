//! The skeletons for CPUs. A kernel computes a range of tiles, which the runtime shares among threads.

mod attention;
mod axis;
mod column;
mod contraction;
mod direct;
mod dot;
mod map;
mod pack;
mod quantize;
mod row;
mod scan;
mod scatter;
mod sort;
mod stencil;
mod sweep;
mod tile;
mod transpose;
mod writer;

use opweld_ir::Op;

pub(crate) use contraction::Panels;
pub(super) use contraction::is_packable;

use super::{Schedule, Task};
use crate::analysis::windows::Windows;
use crate::cost::windows::Method;
use crate::fuse::Frame;

/// How many places a kernel that waits for memory reads at once. Memory serves several streams half
/// as fast again as one.
const STREAMS: i64 = 4;

/// `method` is that of the body's convolution or pool. `is_norm` says whether the body had a norm,
/// before that was expanded.
pub(super) fn schedule(
    task: Task,
    frame: Option<&Frame>,
    method: Option<Method>,
    is_norm: bool,
) -> Schedule {
    let body = task.body;
    for value in body.values() {
        let node = body.node(value);
        return match node.op {
            Op::Matmul => contraction::schedule(task, value),
            Op::Attention { .. } => attention::schedule(task, value),
            Op::AttentionGradient { .. } => attention::gradient(task, value),
            Op::Cumsum { axis, reverse } => scan::schedule(task, value, axis, reverse).into(),
            Op::Argsort { axis, descending, .. } => {
                sort::schedule(task, value, axis, descending).into()
            }
            Op::Scatter { axis, update } => scatter::schedule(task, value, axis, update).into(),
            _ if let Some(windows) = Windows::of(body, node) => match method {
                Some(Method::Winograd(form)) => contraction::winograd(task, value, &windows, form),
                Some(Method::Direct) => direct::schedule(task, value, &windows),
                _ => stencil::schedule(task, value, &windows).into(),
            },
            _ => continue,
        };
    }
    let stage = match frame {
        Some(frame) => {
            column::schedule(task, frame).unwrap_or_else(|| row::schedule(task, frame, is_norm))
        }
        None => map::schedule(task),
    };
    stage.into()
}
