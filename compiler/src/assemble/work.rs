//! The arithmetic and the traffic of a launch, for the runtime's choice of threads and for reports.

use itertools::Itertools;
use opweld_ir::{Graph, Op, Size};

use crate::cost;
use crate::fuse::Group;
use crate::schedule::{Skeleton, Stage};

/// The flops of a stage, and the bytes that it must move.
pub(crate) fn stage_work(body: &Graph, stage: &Stage) -> (Size, Size) {
    let result_bytes = || cost::bytes(body.ty(body.outputs()[0].1));
    match stage.skeleton {
        Skeleton::Pack => {
            let product =
                body.values().map(|value| body.node(value)).find(|node| node.op.is_contraction());
            let right = product.map_or(0.into(), |product| cost::bytes(body.ty(product.args[1])));
            (0.into(), right * 2 * stage.tiles.minimum(1))
        }
        // The squares are up to four times the image, and are written and then mixed in place.
        Skeleton::Transform => (0.into(), result_bytes() * 8 * stage.tiles.minimum(1)),
        Skeleton::Merge => (0.into(), result_bytes()),
        Skeleton::Copy => (0.into(), result_bytes() * 2),
        Skeleton::Partial => (0.into(), work(body).1 - result_bytes()),
        Skeleton::Sort => (0.into(), 0.into()),
        _ => work(body),
    }
}

/// The flops that would take as long as a stage's arithmetic, by the cost model.
/// It is known at the expected sizes, and grows with the kernel's sums, or else with its results.
pub(crate) fn stage_cost(group: &Group, stage: &Stage) -> Size {
    /// The cost for each unit is a whole number of such parts.
    const PARTS: i64 = 64;
    if stage.skeleton.is_auxiliary() && stage.skeleton != Skeleton::Partial {
        return 0.into();
    }
    let body = &group.body;
    let mut units = body.ty(body.outputs()[0].1).count();
    for node in body.values().map(|value| body.node(value)) {
        let args = node.args.iter().map(|&arg| body.ty(arg)).collect_vec();
        units = units + cost::summing_flops(&node.op, &args, &node.ty);
    }
    let each = group.arithmetic.total(stage.speedup) / units.expected().max(1.0);
    let parts = (each * PARTS as f64).round().min(f64::from(i32::MAX)) as i64;
    (units * parts).floor_div(PARTS)
}

/// The flops of a kernel, at one for each elementwise op, and the bytes that it must move.
fn work(body: &Graph) -> (Size, Size) {
    let mut flops = Size::default();
    let mut read = vec![Size::default(); body.values().len()];
    for node in body.values().map(|value| body.node(value)) {
        let args = node.args.iter().map(|&arg| body.ty(arg)).collect_vec();
        let each = if node.op.is_contraction() || node.op.has_windows() {
            0
        } else if node.op.is_named() {
            5
        } else {
            node.op.is_elementwise().into()
        };
        flops = flops + cost::summing_flops(&node.op, &args, &node.ty) + node.ty.count() * each;
        for (position, (arg, ty)) in node.args.iter().zip(args).enumerate() {
            let is_partial =
                position == 0 && matches!(node.op, Op::Gather { .. } | Op::Slice { .. });
            read[arg.index()] =
                &read[arg.index()] + if is_partial { node.ty.count() } else { ty.count() };
        }
    }
    let inputs = body.inputs().iter().map(|&input| {
        read[input.index()].minimum(body.ty(input).count()) * body.ty(input).dtype.bytes() as i64
    });
    let outputs = body.outputs().iter().map(|(_, value)| cost::bytes(body.ty(*value)));
    (flops, inputs.chain(outputs).fold(Size::default(), |sum, bytes| sum + bytes))
}
