//! What a convolution costs in each layout, counted in vector multiply-adds.

use opweld_ir::{Node, Op, Size};

use super::winograd::Extent;
use crate::target::Machine;

/// Packing a vector that is contiguous in memory.
const COPY: f64 = 4.0;

/// Finding where a run of such vectors starts, and whether it lies in a pad.
const RUN: f64 = 12.0;

/// Packing a vector whose lanes are apart, for each lane.
const LANE: f64 = 4.0;

/// Storing an element in another order, a square at a time.
pub(crate) const TURN: f64 = 1.0;

/// What an op other than a convolution saves with the channels last: a strided pool its gathers.
pub(crate) fn saving(node: &Node) -> f64 {
    match &node.op {
        Op::MaxPool { window, strides, .. } | Op::AvgPool { window, strides, .. }
            if strides.last().is_some_and(|&stride| stride > 1) =>
        {
            (node.ty.count() * Size::product(window)).expected() * LANE
        }
        _ => 0.0,
    }
}

pub(crate) struct Geometry {
    lanes: f64,
    groups: f64,
    /// These two are of one group.
    channels: f64,
    outputs: f64,
    is_depthwise: bool,
    /// The entries of a window in one channel, and of its last axis.
    taps: f64,
    taps_across: f64,
    /// The windows of the whole batch, and those along the last axis.
    positions: f64,
    positions_across: f64,
    /// Whether neighbouring windows, and the entries of one, are apart along that axis.
    is_strided: bool,
    is_dilated: bool,
    /// What one of Winograd's forms gains, given constant filters and the channels last.
    speedup: f64,
}

impl Geometry {
    pub fn of(conv: &Node, filters: &[Size], machine: &Machine) -> Self {
        let Op::Conv { strides, dilations, groups } = &conv.op else {
            unreachable!("{} is not a convolution", conv.op.name())
        };
        let (shape, last) = (&conv.ty.shape, filters.len() - 1);
        let at_least_one = |size: &Size| size.expected().max(1.0);
        Self {
            lanes: (machine.vector_bytes / size_of::<f32>()) as f64,
            speedup: Extent::of(conv, filters)
                .and_then(|extent| extent.best_form(machine))
                .map_or(1.0, |(_, speedup)| speedup),
            groups: *groups as f64,
            channels: at_least_one(&filters[1]),
            outputs: at_least_one(&filters[0].floor_div(*groups)),
            is_depthwise: *groups > 1 && filters[0] == *groups && filters[1] == 1,
            taps: at_least_one(&Size::product(&filters[2..])),
            taps_across: at_least_one(&filters[last]),
            positions: at_least_one(&(&shape[0] * Size::product(&shape[2..]))),
            positions_across: at_least_one(&shape[last]),
            is_strided: strides.last().is_some_and(|&stride| stride > 1),
            is_dilated: dilations.last().is_some_and(|&dilation| dilation > 1),
        }
    }

    pub fn is_depthwise(&self) -> bool {
        self.is_depthwise
    }

    fn vectors(&self, len: f64) -> f64 {
        (len / self.lanes).ceil()
    }

    /// Packing, for each element of a run of `len`.
    fn packing(&self, len: f64, is_scattered: bool) -> f64 {
        (RUN + if is_scattered { len * LANE } else { self.vectors(len) * COPY }) / len
    }

    /// The entries of all windows.
    fn entries(&self) -> f64 {
        self.positions * self.groups * self.channels * self.taps
    }

    /// The filters times a column for each window. The filters are packed at each call.
    pub fn channels_first(&self) -> f64 {
        let sums = self.outputs * self.vectors(self.positions) / self.positions;
        self.entries() * (sums + self.packing(self.positions_across, self.is_strided))
            + self.weights() * COPY / self.lanes
    }

    /// A row for each window times the filters, given an operand with its channels last.
    pub fn channels_last(&self, has_constant_filters: bool) -> f64 {
        let per_entry = match self.is_depthwise {
            // Each entry is one FMA, and a place is copied in and out once for all its entries.
            true => self.vectors(self.groups) * (1.5 + 2.0 * COPY / self.taps) / self.groups,
            false => self.vectors(self.outputs).max(2.0) + self.packing(self.channels, false),
        };
        let direct = self.entries() * per_entry;
        if has_constant_filters { direct / self.speedup } else { direct + self.weights() * LANE }
    }

    fn weights(&self) -> f64 {
        self.groups * self.outputs * self.channels * self.taps
    }

    /// What that costs more, for each entry, if the operand has its channels first instead.
    fn in_place_penalty(&self) -> f64 {
        self.packing(self.taps_across, self.is_dilated) - self.packing(self.channels, false)
    }

    /// With few channels, as in an image, the runs along a window's last axis are the longer ones.
    pub fn is_best_read_in_place(&self) -> bool {
        !self.is_depthwise
            && self.speedup == 1.0
            && self.taps_across > 1.0
            && self.in_place_penalty() * self.taps < LANE
    }
}
