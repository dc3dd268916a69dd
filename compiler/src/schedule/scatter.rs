//! Scatters. A tile owns a band of the result, and goes through all the indices for those that
//! fall in it. So no two threads meet, and each entry gets its updates in order.

use opweld_ir::kernel::Scalar;
use opweld_ir::{Graph, Op, Size, Update, Value};
use opweld_runtime::plan::THREADS;

use super::sweep::Sweep;
use super::{Skeleton, Stage, Task, scalar};

/// The operand that a scatter's result starts as a copy of, if the kernel reads it for nothing else.
/// Given the same memory for both, the kernel makes only the updates.
pub(crate) fn updated_operand(body: &Graph) -> Option<usize> {
    let nodes = || body.values().map(|value| body.node(value));
    let mut value = nodes().find(|node| matches!(node.op, Op::Scatter { .. }))?.args[0];
    while nodes().flat_map(|node| &node.args).filter(|&&arg| arg == value).count() == 1 {
        match body.node(value).op {
            Op::Input(position) => return Some(position),
            Op::Reshape { .. } => value = body.node(value).args[0],
            _ => break,
        }
    }
    None
}

pub(super) fn schedule(task: Task, value: Value, axis: usize, update: Update) -> Stage {
    let (body, node) = (task.body, task.body.node(value));
    let &[x, indices, updates] = &node.args[..] else {
        unreachable!("a scatter has three operands")
    };
    let (shape, dtype, count) = (&node.ty.shape, node.ty.dtype, body.ty(indices).count());
    let (outer, len, width) =
        (Size::product(&shape[..axis]), &shape[axis], Size::product(&shape[axis + 1..]));
    let gathered = [&shape[..axis], &body.ty(indices).shape, &shape[axis + 1..]].concat();
    let bands = Size::symbol(THREADS).ceil_div(outer.maximum(1)).maximum(1);

    task.stage(Skeleton::Scatter, task.lanes(Scalar::F32), |cx| {
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |tile| {
            let (number, band) = (
                cx.uniform(tile.floor_div(cx.size(&bands)), &outer),
                tile.floor_mod(cx.size(&bands)),
            );
            let [top, bottom] =
                [band, band + 1].map(|band| (band * cx.size(len)).floor_div(cx.size(&bands)));
            let (matrix, stride) = (len * &width, cx.size(&width));
            let result = cx.result(0).at(cx.size(&(&number * &matrix)));
            let copied = match updated_operand(body) {
                Some(operand) => cx.operand(operand).is(cx.result(0)).select(top, bottom),
                None => bottom,
            };
            Sweep::ragged(&matrix).over(cx, top * stride, copied * stride, |step| {
                let old = cx.point(step.tail).at_offset(x, &(&number * &matrix + &step.index));
                result
                    .at(step.first)
                    .store_masked(scalar::encode(old, dtype).splat(cx.lanes), step.tail);
            });

            cx.b.repeat(0, cx.size(&count), 1, |position| {
                let (mut point, position) = (cx.point(None), cx.uniform(position, &count));
                let index = point.at_offset(indices, &position).lane(0);
                let entry = point.checked(value, index, len);
                let apply = |column: &Size, first, lanes, tail| {
                    let index = cx
                        .unflatten(&((&number * &count + &position) * &width + column), &gathered);
                    let (place, mut new) = (
                        result.at(entry * stride + first),
                        cx.point(tail).broadcast_at(updates, &index),
                    );
                    new = if lanes == 1 { new.lane(0) } else { new.splat(lanes) };
                    if let Some(op) = update.op() {
                        new = scalar::binary(
                            op,
                            scalar::decode(place.load_masked(lanes, tail), dtype),
                            new,
                            dtype,
                        );
                    }
                    place.store_masked(scalar::encode(new, dtype), tail);
                };
                cx.b.when(entry.ge(top) & entry.lt(bottom), || match width == 1 {
                    true => apply(&0.into(), cx.b.index(0), 1, None),
                    false => Sweep::plain(&width)
                        .all(cx, |step| apply(&step.index, step.first, cx.lanes, step.tail)),
                });
            });
        });
        outer.clone() * &bands * width.minimum(1)
    })
}
