//! The skeletons for GPUs. A kernel is the program of one thread, and a block computes one tile.
//!
//! A thread's lanes are the elements that it moves with one instruction. They always divide the axis
//! that they lie along, so a vector is wholly in range or wholly out of it. Where that depends on a
//! symbol, a launch has [variants](variants::Variants), and the sizes of each call choose one.

mod map;
mod product;
mod reduce;
mod scan;
mod scatter;
mod sort;
mod team;
mod variants;
mod vectors;

use opweld_ir::Op;

pub(crate) use product::expand_unserved_attention;

use super::{Schedule, Task};
use crate::fuse::Frame;

/// The threads in a block, unless a skeleton has a reason for another number. A thread of such a
/// block can still have all 255 registers.
const THREADS: i64 = 256;

/// Two blocks for each multiprocessor of an H100.
const WANTED_BLOCKS: i64 = 264;

pub(super) fn schedule(task: Task, frame: Option<&Frame>) -> Schedule {
    let own_nest = task.body.values().find_map(|value| match task.body.node(value).op {
        Op::Matmul => Some(product::contraction(task, value)),
        Op::Attention { .. } => Some(product::attention(task, value)),
        Op::AttentionGradient { .. } => Some(product::attention_gradient(task, value)),
        Op::Cumsum { axis, reverse } => Some(scan::schedule(task, value, axis, reverse)),
        Op::Argsort { axis, descending, .. } => Some(sort::schedule(task, value, axis, descending)),
        Op::Scatter { axis, update } => Some(scatter::schedule(task, value, axis, update)),
        _ => None,
    });
    own_nest.unwrap_or_else(|| match frame {
        Some(frame) => reduce::schedule(task, frame),
        None => map::schedule(task),
    })
}
