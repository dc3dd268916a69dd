//! Pads and the adjoints of pads and windows, at a point.
//!
//! The interior is read as whole vectors. The few entries of a border are read one at a time,
//! which is several times faster than a gather of the vector that they are in.

use opweld_ir::kernel::{Scalar, Val};
use opweld_ir::{PadMode, Size, Value};

use super::emitter::Emitter;
use super::index::{Range, Spread};
use super::point::Point;
use super::scalar;

/// A border of up to this many entries is visited whole, which takes no bookkeeping.
const NARROW: i64 = 4;

/// One padded axis. Positions are those of the source, so the border before it is negative.
struct Axis<'b> {
    number: usize,
    mode: PadMode,
    /// The positions that the result has.
    extent: Range<'b>,
    /// The positions that are copied as they are. A circular pad crops first.
    interior: Range<'b>,
    /// Whether each border is shorter than the interior, and so wraps only once.
    is_short: Val<'b>,
    /// Whether an amount may be negative.
    crops: bool,
    /// Each amount, if it is a constant.
    amounts: [Option<i64>; 2],
}

impl<'b> Axis<'b> {
    fn padded(cx: &Emitter<'b>, shape: &[Size], pads: &[(Size, Size)], mode: PadMode) -> Vec<Self> {
        let axis = |(number, (before, after)): (usize, &(Size, Size))| {
            let size = &shape[number];
            let (first, end) = match mode {
                PadMode::Circular => ((-before).maximum(0), size + after.minimum(0)),
                _ => (Size::default(), size.clone()),
            };
            let is_short = cx.size(&before.maximum(after)).lt(cx.size(&(&end - &first)));
            let extent = (cx.size(&-before), cx.size(&(size + after)));
            let interior = (cx.size(&first), cx.size(&end));
            let crops = !(before.is_never_negative() && after.is_never_negative());
            Self {
                number,
                mode,
                extent,
                interior,
                is_short,
                crops,
                amounts: [before, after].map(Size::as_constant),
            }
        };
        pads.iter().enumerate().filter(|(_, pads)| **pads != Default::default()).map(axis).collect()
    }

    /// The entry that is copied to position `i`.
    fn source(&self, cx: &Emitter<'b>, i: Val<'b>, is_hoisted: bool) -> Val<'b> {
        let (first, end) = self.interior;
        let wrapped = |i: Val<'b>, period: Val<'b>| {
            let once = i.lt(0).select(i + period, i.ge(period).select(i - period, i));
            match self.is_short.as_integer() {
                Some(1) => once,
                _ if is_hoisted => i.floor_mod(period),
                _ => {
                    // Reading the variable keeps the slow division inside its branch.
                    let result = cx.b.variable(i);
                    cx.b.branch(
                        self.is_short,
                        || result.set(once),
                        || result.set(result.get().floor_mod(period)),
                    );
                    result.get()
                }
            }
        };
        let mirrored = |j: Val<'b>, turn: Val<'b>| j.min(turn - j);
        match self.mode {
            PadMode::Reflect => mirrored(wrapped(i, end * 2 - 2), end * 2 - 2),
            PadMode::Symmetric => mirrored(wrapped(i, end * 2), end * 2 - 1),
            PadMode::Circular => first + wrapped(i - first, end - first),
            _ => i.min(end - 1).max(0),
        }
    }

    /// The entries that the result has in their own place.
    fn kept(&self) -> Range<'b> {
        (self.interior.0.max(self.extent.0), self.interior.1.min(self.extent.1))
    }

    /// Entries that include those at `index` in all lanes.
    fn sources(&self, cx: &Emitter<'b>, index: Spread<'b>) -> Range<'b> {
        match index {
            Spread::Uniform(entry) => (entry, entry + 1),
            Spread::Consecutive(first) => (first, first + cx.lanes as i64),
            Spread::Strided(..) | Spread::Scattered(_) => self.interior,
        }
    }

    /// Whether one of these entries may be cropped, or copied to a border.
    fn is_near_border(&self, (start, stop): Range<'b>) -> Val<'b> {
        let reach = (self.interior.0 - self.extent.0).max(self.extent.1 - self.interior.1).max(0);
        let (first, end) = self.kept();
        start.le(first + reach) | stop.ge(end - reach)
    }

    /// For each border, positions that include all those whose source is in `start..stop`.
    fn copies(&self, (start, stop): Range<'b>) -> [Range<'b>; 2] {
        let (first, end) = self.interior;
        let (least, most) = self.extent;
        let mirrored = |turn: Val<'b>| (turn - stop + 1, turn - start + 1);
        let moved = |by: Val<'b>| (start + by, stop + by);
        let near = match self.mode {
            PadMode::Reflect => [mirrored(first), mirrored(end * 2 - 2)],
            PadMode::Symmetric => [mirrored(first - 1), mirrored(end * 2 - 1)],
            PadMode::Circular => [moved(first - end), moved(end - first)],
            _ => [
                (start.le(first).select(least, first), first),
                (end, stop.ge(end).select(most, end)),
            ],
        };
        near.map(|(start, stop)| {
            (self.is_short.select(start, least), self.is_short.select(stop, most))
        })
    }

    /// Visits at least what lies in each border of the positions that are given for it.
    fn each_in_border(
        &self,
        cx: &Emitter<'b>,
        wanted: [Range<'b>; 2],
        mut visit: impl FnMut(Val<'b>),
    ) {
        let extent = self.extent;
        let interior = self.interior;
        let borders = [(extent.0, interior.0.min(extent.1)), (interior.1.max(extent.0), extent.1)];
        for ((wanted, border), amount) in wanted.into_iter().zip(borders).zip(self.amounts) {
            let start = wanted.0.max(border.0);
            let stop = wanted.1.min(border.1);
            match amount.filter(|&amount| !self.crops && amount <= NARROW) {
                Some(amount) => cx.b.when(start.lt(stop), || {
                    cx.b.repeat(0, amount, 1, |step| visit(border.0 + step))
                }),
                None => cx.b.repeat(start, stop, 1, &mut visit),
            }
        }
    }
}

impl<'b> Point<'_, 'b> {
    /// `interior` where a whole vector lies in `range`, and otherwise `border`, which must be right
    /// anywhere. Under a mask there is only that: the vector is at some border already.
    fn by_region(
        &self,
        index: Spread<'b>,
        range: Range<'b>,
        interior: impl FnOnce(Self) -> Val<'b>,
        border: impl FnOnce(Self) -> Val<'b>,
        zero: Val<'b>,
    ) -> Val<'b> {
        let cx = self.cx;
        let Some([least, greatest]) = cx.ends_of(index).filter(|_| !self.is_masked()) else {
            return border(self.clone());
        };
        let result = cx.b.variable(zero.splat(cx.lanes));
        let is_interior = least.ge(range.0) & greatest.lt(range.1);
        cx.b.branch(
            is_interior,
            || result.set(interior(self.clone())),
            || result.set(border(self.clone())),
        );
        result.get()
    }

    pub(crate) fn constant_pad(
        &mut self,
        args: &[Value],
        pads: &[(Size, Size)],
        mut index: Vec<Size>,
    ) -> Val<'b> {
        let cx = self.cx;
        let ty = self.cx.body.ty(args[0]);
        let mut inside = cx.b.integer(Scalar::Bool, 1);
        let mut along_lanes = None;
        for (axis, (before, _)) in
            pads.iter().enumerate().filter(|(_, pads)| **pads != Default::default())
        {
            let position = &index[axis] - before;
            let size = &ty.shape[axis];
            if cx.lies_below(&position, size) {
                index[axis] = position;
                continue;
            }
            let spread = cx.spread(&position);
            let range = (cx.b.index(0), cx.size(size));
            match spread {
                Spread::Consecutive(_) | Spread::Strided(..) if along_lanes.is_none() => {
                    along_lanes = Some((spread, range))
                }
                _ => inside = inside & cx.is_between(spread, range),
            }
            // Under a name it is known to be in range, as it is in the lanes that count.
            index[axis] = cx.name(spread, size);
        }
        let fill =
            args.get(1).map_or(self.zero(ty.dtype), |&fill| self.clone().at(fill, Vec::new()));
        let filled = |point: Self, inside: Val<'b>| {
            inside.select(point.only_where(inside).at(args[0], index.clone()), fill)
        };
        match along_lanes {
            None => filled(self.clone(), inside),
            Some((spread, range)) => {
                let border = |point| filled(point, inside & cx.is_between(spread, range));
                self.by_region(
                    spread,
                    range,
                    |point| filled(point, inside),
                    border,
                    self.zero(ty.dtype),
                )
            }
        }
    }

    pub(crate) fn copying_pad(
        &mut self,
        x: Value,
        pads: &[(Size, Size)],
        mode: PadMode,
        mut index: Vec<Size>,
    ) -> Val<'b> {
        let cx = self.cx;
        let ty = self.cx.body.ty(x);
        let varying = index
            .iter()
            .filter(|position| !matches!(cx.spread(position), Spread::Uniform(_)))
            .count();
        let mut along_lanes = None;
        for axis in Axis::padded(cx, &ty.shape, pads, mode) {
            let number = axis.number;
            let spread = cx.spread(&(&index[axis.number] - &pads[axis.number].0));
            let source = match spread {
                Spread::Uniform(position) => Spread::Uniform(axis.source(cx, position, true)),
                Spread::Consecutive(first) if varying == 1 => {
                    along_lanes = Some((axis, first));
                    spread
                }
                _ => Spread::Scattered(axis.source(cx, cx.lanes_of(spread), false)),
            };
            index[number] = cx.name(source, &ty.shape[number]);
        }
        let Some((axis, first)) = along_lanes else { return self.at(x, index) };

        let spread = Spread::Consecutive(first);
        let vector = (first, first + cx.lanes as i64);
        let border = |point: Self| {
            let inside =
                point.only_where(cx.is_between(spread, axis.interior)).at(x, index.clone());
            let result = cx.b.variable(inside.splat(cx.lanes));
            let mut index = index.clone();
            axis.each_in_border(cx, [vector; 2], |position| {
                index[axis.number] =
                    cx.uniform(axis.source(cx, position, false), &ty.shape[axis.number]);
                result.set(
                    cx.lane_is(position - first)
                        .select(point.clone().at(x, index.clone()), result.get()),
                );
            });
            result.get()
        };
        self.by_region(
            spread,
            axis.interior,
            |mut point| point.at(x, index.clone()),
            border,
            self.zero(ty.dtype),
        )
    }

    pub(crate) fn unpad(
        &mut self,
        value: Value,
        pads: &[(Size, Size)],
        mode: PadMode,
        index: Vec<Size>,
    ) -> Val<'b> {
        let cx = self.cx;
        let node = self.cx.body.node(value);
        let padded = node.args[0];
        let ty = cx.body.ty(node.args[0]);
        let axes = Axis::padded(cx, &node.ty.shape, pads, mode);
        // Most entries were copied to one place only.
        let mut is_single = cx.b.integer(Scalar::Bool, 1);
        let mut own = index.clone();
        for axis in &axes {
            let spread = cx.spread(&index[axis.number]);
            is_single = is_single & !axis.is_near_border(axis.sources(cx, spread));
            own[axis.number] = cx.name(spread.plus(-axis.extent.0), &ty.shape[axis.number]);
        }
        let sum = cx.b.variable(self.zero(ty.dtype).splat(cx.lanes));
        let several =
            || sum.set(scalar::round(self.clone().sum_of_copies(padded, &axes, index), ty.dtype));
        cx.b.branch(is_single, || sum.set(self.clone().at(padded, own)), several);
        // A sum starts from zero, so it is never -0.
        sum.get() + self.zero(ty.dtype)
    }

    /// `index` is into the source on `axes`, and into `padded` on the rest.
    fn sum_of_copies(&mut self, padded: Value, axes: &[Axis<'b>], index: Vec<Size>) -> Val<'b> {
        let Some((axis, rest)) = axes.split_first() else { return self.at(padded, index) };
        let cx = self.cx;
        let ty = self.cx.body.ty(padded);
        let copy = |position: Spread<'b>, is_copy: Val<'b>| {
            let mut index = index.clone();
            index[axis.number] = cx.name(position.plus(-axis.extent.0), &ty.shape[axis.number]);
            is_copy.select(
                self.only_where(is_copy).sum_of_copies(padded, rest, index),
                self.zero(ty.dtype),
            )
        };
        let spread = cx.spread(&index[axis.number]);
        let is_kept = if axis.crops {
            cx.is_between(spread, axis.kept())
        } else {
            cx.b.integer(Scalar::Bool, 1)
        };
        let sum = cx.b.variable(copy(spread, is_kept).splat(cx.lanes));
        let sources = axis.sources(cx, spread);
        cx.b.when(axis.is_near_border(sources), || {
            axis.each_in_border(cx, axis.copies(sources), |position| {
                let source = axis.source(cx, position, false);
                let is_copy = match spread {
                    Spread::Consecutive(first) => {
                        cx.lane_is((source - first).max(-1).min(cx.lanes as i64))
                    }
                    _ => cx.lanes_of(spread).eq(source),
                };
                sum.set(sum.get() + copy(Spread::Uniform(position), is_copy));
            });
        });
        sum.get()
    }

    pub(crate) fn unwindow(
        &mut self,
        windows: Value,
        axis: usize,
        (stride, dilation): (i64, i64),
        mut index: Vec<Size>,
    ) -> Val<'b> {
        let cx = self.cx;
        let ty = self.cx.body.ty(windows);
        let count = &ty.shape[axis];
        let len = &ty.shape[ty.rank() - 1];
        // Many terms are added up in f64, as in any long sum.
        let is_long = ty.dtype.is_float() && len.as_constant().is_none_or(|len| len > 64);
        let wide = if is_long { Scalar::F64 } else { scalar::held_as(ty.dtype) };
        let sum = cx.b.variable(cx.b.integer(wide, 0).splat(cx.lanes));
        let spread = cx.spread(&index[axis]);
        // Where all lanes are at one position, only every `stride`th entry can be in a window.
        let (first, step) = match spread {
            Spread::Uniform(position) if dilation == 1 => (position.floor_mod(stride), stride),
            _ => (cx.b.index(0), 1),
        };
        cx.b.repeat(first, cx.size(len), step, |entry| {
            let mut window = spread.plus(entry * -dilation);
            let mut is_there =
                cx.is_between(window, (cx.b.index(0), (cx.size(count) - 1) * stride + 1));
            if stride != 1 {
                let start = cx.lanes_of(window);
                is_there = is_there & start.floor_mod(stride).eq(0);
                window = Spread::of(start.floor_div(stride));
            }
            index[axis] = cx.name(window, count);
            index.push(cx.uniform(entry, len));
            let term = is_there.select(self.only_where(is_there).at(windows, index), 0);
            sum.set(sum.get() + term.to(wide));
        });
        scalar::round(sum.get(), ty.dtype)
    }
}
