//! The stencil skeleton: a pool or a depthwise convolution along one axis or two.
//!
//! Each entry that a tile needs is copied to scratch memory once, pad and prologue included. Then
//! neighbouring windows are reduced together in registers, and share their loads. The lanes lie across
//! the channels if those are last ([`pixels`]), and otherwise along a line ([`planes`]).

mod filters;
mod pixels;
mod planes;
mod transposed;

use itertools::Itertools;
use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{Size, Value};

use crate::analysis::windows::{Kind, Windows};
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::reduction::Reducer;
use crate::schedule::{Skeleton, Stage, Task};

/// How a window of known length moves along an axis.
#[derive(Clone, Copy)]
struct Slide {
    taps: i64,
    stride: i64,
    dilation: i64,
}

impl Slide {
    /// Along an axis that is not there.
    const STILL: Self = Self { taps: 1, stride: 1, dilation: 1 };

    /// The entries that so many windows span.
    fn span(self, windows: impl Into<Size>) -> Size {
        (windows.into() - 1) * self.stride + self.reach()
    }

    fn reach(self) -> i64 {
        (self.taps - 1) * self.dilation + 1
    }
}

struct Stencil<'a> {
    result: Value,
    image: Value,
    filters: Option<Value>,
    windows: &'a Windows,
    down: Slide,
    across: Slide,
    /// These two are of the result.
    height: Size,
    width: &'a Size,
}

pub(super) fn schedule(task: Task, result: Value, windows: &Windows) -> Stage {
    match windows.kind {
        Kind::FilterGradient => return filters::schedule(task, result, windows),
        Kind::Transposed => return transposed::schedule(task, result, windows),
        Kind::Convolution | Kind::Pool(_) => {}
    }
    let slides = windows.slides.iter().map(|slide| Slide {
        taps: slide.taps.as_constant().expect("the method needs them to be known"),
        stride: slide.stride,
        dilation: slide.dilation,
    });
    let (down, across, height) = match slides.collect_vec()[..] {
        [down, across] => (down, across, windows.slides[0].output.clone()),
        [across] => (Slide::STILL, across, 1.into()),
        _ => unreachable!("a stencil has one axis or two"),
    };
    let args = &task.body.node(result).args;
    let width = &windows.slides[windows.slides.len() - 1].output;
    let stencil = Stencil {
        result,
        image: args[0],
        filters: args.get(1).copied(),
        windows,
        down,
        across,
        height,
        width,
    };
    task.stage(Skeleton::Stencil, task.lanes(Scalar::F32), |cx| {
        if windows.is_channels_last { stencil.by_pixels(cx) } else { stencil.by_planes(cx) }
    })
}

impl Stencil<'_> {
    fn reducer<'b>(&self, cx: &Emitter<'b>) -> Reducer<'b> {
        Reducer::new(cx, self.windows.reduction(), self.windows.dtype, &self.windows.taps())
    }

    /// The axes of the image that come before those of the windows.
    fn leading<'b>(&self, cx: &Emitter<'b>) -> &'b [Size] {
        let shape = &cx.body.ty(self.image).shape;
        &shape[..self.windows.first_axis(shape.len())]
    }

    /// The index of a line of the image, if that has more than one.
    fn line<'b>(&self, cx: &Emitter<'b>, line: Val<'b>) -> Option<Size> {
        let [down, _] = &self.windows.slides[..] else { return None };
        Some(cx.uniform(line, &down.input))
    }

    /// The length of a line of the image.
    fn source_width(&self) -> &Size {
        &self.windows.slides[self.windows.slides.len() - 1].input
    }
}
