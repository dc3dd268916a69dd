//! The part of the image that a tile of work reads, in scratch memory.
//!
//! A register tile loads one entry of it at a time, so either order serves. It takes the one that the
//! image lies in, and so an image with its channels first, or with very few, needs no transpose.

use itertools::{Itertools, chain, izip};
use opweld_ir::Size;
use opweld_ir::kernel::{Pointer, Scalar, Val};

use super::Direct;
use crate::analysis::windows::Kind;
use crate::schedule::cpu::axis::each_place;
use crate::schedule::cpu::sweep::Sweep;
use crate::schedule::emit::emitter::Emitter;
use crate::schedule::emit::index::{Range, Spread};

/// The elements in a cache line.
const LINE: i64 = 16;
/// The rows of a register tile would share few sets of the cache if they were a multiple of this apart.
const CONFLICTING: i64 = 256;

pub(super) struct Band<'b> {
    pub start: Pointer<'b>,
    /// The distance between neighbours along each axis, and between channels.
    pub pitches: Vec<i64>,
    pub channel_pitch: i64,
    /// Whether each channel of a line lies by itself.
    is_planar: bool,
}

impl<'b> Band<'b> {
    pub fn new(cx: &Emitter<'b>, direct: &Direct) -> Self {
        let (across, others) = direct.axes.split_last().expect("a convolution has an axis");
        let rank = direct.axes.len() + 2;
        // The rows of the gradient's register tiles are neighbouring channels.
        let is_planar = direct.windows.kind != Kind::FilterGradient
            && copying(cx, direct, rank - 2, &across.input)
                < copying(cx, direct, rank - 1, &direct.channels.into());
        let (pitch, channel_pitch, line_len) = if is_planar {
            let channel_pitch = ((across.span() / LINE + 1) | 1) * LINE;
            (1, channel_pitch, direct.channels * channel_pitch)
        } else {
            let is_conflicting = direct.channels * across.advance() % CONFLICTING == 0;
            let pitch = direct.channels + if is_conflicting { LINE } else { 0 };
            (pitch, 1, across.span() * pitch)
        };
        let mut pitches = vec![pitch];
        let mut len = line_len;
        for axis in others.iter().rev() {
            pitches.insert(0, len);
            len *= axis.span();
        }

        // A register tile may have rows past the band's end, and whole vectors are stored.
        len += direct.tile.rows * across.advance() * pitch + cx.lanes as i64;
        let start = cx.scratch(Scalar::F32, len);
        // Those rows could otherwise be slow subnormals.
        cx.clear(start, cx.b.index(len), Scalar::F32);
        Self { start, pitches, channel_pitch, is_planar }
    }

    /// `sources` has the places of the image along each axis. What a vector stores past the end of its
    /// run is overwritten by the next.
    pub fn copy(
        &self,
        cx: &Emitter<'b>,
        direct: &Direct,
        image: &Size,
        group: Val<'b>,
        sources: &[Range<'b>],
    ) {
        let (&(left, right), lines) = sources.split_last().expect("a convolution has an axis");
        let shape = &cx.body.ty(direct.image).shape;
        let [width, all_channels] = shape.last_chunk().expect("an image has channels");
        let first = group * direct.channels;
        let end = first + direct.channels;
        each_place(cx, lines, Vec::new(), &|line| {
            let mut to = self.start;
            for (&place, &(corner, _), &pitch) in izip!(line, lines, &self.pitches) {
                to = to.at((place - corner) * pitch);
            }
            let line = line
                .iter()
                .zip(&shape[1..])
                .map(|(&place, len)| cx.uniform(place, len))
                .collect_vec();
            let entries = |column: &Size, channel: &Size, tail: Option<Val<'b>>| {
                let index = chain!([image], &line, [column, channel]).cloned().collect();
                cx.point(tail).at(direct.image, index).splat(cx.lanes)
            };
            if self.is_planar {
                return cx.b.repeat(first, end, 1, |channel| {
                    let to = to.at((channel - first) * self.channel_pitch - left);
                    let channel = cx.uniform(channel, all_channels);
                    Sweep::ragged(width).over(cx, left, right, |step| {
                        to.at(step.first).store(entries(&step.index, &channel, step.tail))
                    });
                });
            }
            cx.b.repeat(left, right, 1, |column| {
                let to = to.at((column - left) * self.pitches[line.len()] - first);
                let column = cx.uniform(column, width);
                let sweep = if direct.windows.groups == 1 {
                    Sweep::plain(all_channels)
                } else {
                    Sweep::ragged(all_channels)
                };
                sweep.over(cx, first, end, |step| {
                    to.at(step.first).store(entries(&column, &step.index, step.tail))
                });
            });
        });
    }
}

/// What a vector of the image costs with the lanes along `axis`, in runs of `len`.
fn copying(cx: &Emitter, direct: &Direct, axis: usize, len: &Size) -> f64 {
    let shape = &cx.body.ty(direct.image).shape;
    let penalty = cx.rehearse(|cx| {
        let (any, _) = cx.tiles();
        let mut index = shape.iter().map(|len| cx.uniform(any, len)).collect_vec();
        index[axis] = cx.name(Spread::Consecutive(any), &shape[axis]);
        cx.point(None).at(direct.image, index);
    });
    f64::from(1 + penalty) * Sweep::idleness(cx, len)
}
