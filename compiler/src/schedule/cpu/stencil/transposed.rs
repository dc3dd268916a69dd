//! A transposed depthwise convolution with its channels last, as a strided one's gradient is.
//!
//! ```text
//! for each tile (a line of the result), each place of it, and each vector of channels:
//!     for each tap that reaches that place: FMA
//!     run the epilogue
//! ```

use itertools::{Itertools, chain, izip};
use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{Size, Value};

use crate::analysis::windows::Windows;
use crate::schedule::cpu::axis::{Axis, Taps, each_place};
use crate::schedule::cpu::sweep::{Step, Sweep};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::scalar;
use crate::schedule::{Skeleton, Stage, Task};

/// The most places in a tile, so that a long signal still has tiles for many threads.
const STRIP: i64 = 512;

pub(super) fn schedule(task: Task, result: Value, windows: &Windows) -> Stage {
    let axes = windows.slides.iter().map(|slide| Axis::new(slide, true)).collect_vec();
    let (across, outer) = axes.split_last().expect("a convolution slides along some axis");
    let lines =
        chain([&windows.images], outer.iter().map(|axis| &axis.output)).cloned().collect_vec();
    let strips = across.output.ceil_div(STRIP);
    task.stage(Skeleton::Stencil, task.lanes(Scalar::F32), |cx| {
        let (first, end) = cx.tiles();
        cx.b.repeat(first, end, 1, |number| {
            let line = cx.uniform(number.floor_div(cx.size(&strips)), &Size::product(&lines));
            let index = cx.unflatten(&line, &lines);
            let image = cx.uniform(cx.size(&index[0]), &windows.images);
            let start = number.floor_mod(cx.size(&strips)) * STRIP;
            cx.b.repeat(start, (start + STRIP).min(cx.size(&across.output)), 1, |place| {
                let places = chain(index[1..].iter().map(|own| cx.size(own)), [place]);
                let taps =
                    izip!(&axes, places).map(|(axis, own)| axis.taps_at(cx, own)).collect_vec();
                let before =
                    (&line * &across.output + cx.uniform(place, &across.output)) * &windows.groups;
                Sweep::plain(&windows.groups).all(cx, |step| {
                    let sum = sum(cx, result, &axes, &image, &taps, &step);
                    let mut point = cx.point(step.tail);
                    point.give(result, scalar::round(sum, windows.dtype));
                    point.store_all(&(&before + &step.index));
                });
            });
        });
        Size::product(&lines) * &strips
    })
}

/// A vector of channels of the place that has these `taps`.
fn sum<'b>(
    cx: &Emitter<'b>,
    result: Value,
    axes: &[Axis],
    image: &Size,
    taps: &[Taps<'b>],
    step: &Step<'b>,
) -> Val<'b> {
    let args = &cx.body.node(result).args;
    let sum = cx.b.variable(cx.b.float(Scalar::F32, 0.0).splat(cx.lanes));
    let counts = taps.iter().map(|taps| (cx.b.index(0), taps.count)).collect_vec();
    each_place(cx, &counts, Vec::new(), &|numbers| {
        let mut source = vec![image.clone()];
        let mut tap = Vec::new();
        for (axis, taps, &number) in izip!(axes, taps, numbers) {
            source.push(cx.uniform(taps.source + number * taps.source_step, &axis.input));
            tap.push(cx.uniform(taps.first + number * taps.step, &axis.taps.into()));
        }
        source.push(step.index.clone());
        tap.extend([step.index.clone(), 0.into()]);
        let mut point = cx.point(step.tail);
        sum.set(point.at(args[0], source).mul_add(point.at(args[1], tap), sum.get()));
    });
    sum.get()
}
