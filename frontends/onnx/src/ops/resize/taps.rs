//! Which entries of an axis each entry of a resized one is made from, and with what weights.

use opweld_ir::Binary::{And, Ge, Gt, Le, Lt, Max, Min};
use opweld_ir::Unary::{Abs, Ceil, Floor, Round};
use opweld_ir::{DType, Formula, Op, Size, Value};

use super::Target;
use crate::builder::Builder;
use crate::error::Result;
use crate::node::Node;

/// `coordinate_transformation_mode`
#[derive(Clone, Copy, PartialEq)]
enum Transform {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixel,
    Crop,
}

/// `nearest_mode`
#[derive(Clone, Copy)]
enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: down when it enlarges, and up when it shrinks.
    Inward,
}

#[derive(Clone, Copy)]
enum Filter {
    Nearest(Rounding),
    Linear,
    Cubic(f64),
}

pub(super) struct Method {
    transform: Transform,
    filter: Filter,
    antialias: bool,
    excludes_outside: bool,
    /// For what a region of interest has beyond the image.
    fill: f64,
}

impl Method {
    pub fn of(n: &Node) -> Result<Self> {
        let transforms = [
            ("half_pixel", Transform::HalfPixel),
            ("half_pixel_symmetric", Transform::HalfPixelSymmetric),
            ("pytorch_half_pixel", Transform::PytorchHalfPixel),
            ("align_corners", Transform::AlignCorners),
            ("asymmetric", Transform::Asymmetric),
            ("tf_half_pixel_for_nn", Transform::TfHalfPixel),
            ("tf_crop_and_resize", Transform::Crop),
        ];
        let roundings = [
            ("round_prefer_floor", Rounding::HalfDown),
            ("round_prefer_ceil", Rounding::HalfUp),
            ("floor", Rounding::Down),
            ("ceil", Rounding::Up),
        ];
        let mut transform = n.choice("coordinate_transformation_mode", &transforms)?;
        let mut rounding = n.choice("nearest_mode", &roundings)?;
        if n.opset < 11 {
            transform = Transform::Asymmetric;
            rounding = Rounding::Inward;
        }
        let filters = [
            ("nearest", Filter::Nearest(rounding)),
            ("linear", Filter::Linear),
            ("bilinear", Filter::Linear),
            ("cubic", Filter::Cubic(n.float_or("cubic_coeff_a", -0.75)?)),
        ];
        Ok(Self {
            transform,
            filter: n.choice("mode", &filters)?,
            antialias: n.flag("antialias", false)?,
            excludes_outside: n.flag("exclude_outside", false)?,
            fill: n.float_or("extrapolation_value", 0.0)?,
        })
    }

    pub fn crops(&self) -> bool {
        self.transform == Transform::Crop
    }

    /// Integers that are interpolated become floats.
    pub fn apply(&self, g: &mut Builder, x: Value, target: &Target) -> Result<Value> {
        let axis = target.axis;
        let size = g.ty(x).shape[axis].clone();
        let sources = self.sources(g, target, &size)?;
        let y = match self.filter {
            Filter::Nearest(rounding) => nearest(g, x, target, sources, rounding)?,
            _ => self.interpolated(g, x, target, sources)?,
        };
        if !self.crops() {
            return Ok(y);
        }
        let is_inside = g.formula([sources], |[source]| {
            source.binary(Ge, 0.0).binary(And, source.binary(Le, source.size(size - 1)))
        })?;
        let is_inside = g.append_axes(is_inside, g.rank(y) - axis - 1)?;
        g.select(is_inside, y, self.fill)
    }

    /// Where on the old axis each entry of the new one lies. It is in f32, as ONNX Runtime has it.
    fn sources(&self, g: &mut Builder, target: &Target, size: &Size) -> Result<Value> {
        let whole = [g.graph.scalar(DType::F32, 0.0), g.graph.scalar(DType::F32, 1.0)];
        let [start, end] = target.region.unwrap_or(whole);
        g.formula([target.scale, start, end], |[scale, start, end]| {
            let y = scale.offsets(std::slice::from_ref(&target.len)).cast(DType::F32);
            let new = scale.size(target.len.clone());
            let old = scale.size(size.clone());
            let centred = (y + 0.5) / scale - 0.5;
            let has_several = new.binary(Gt, 1.0);
            match self.transform {
                Transform::HalfPixel => centred,
                Transform::HalfPixelSymmetric => old * 0.5 * (1.0 - new / (scale * old)) + centred,
                Transform::PytorchHalfPixel => centred.only_if(has_several),
                Transform::AlignCorners => (y * (old - 1.0) / (new - 1.0)).only_if(has_several),
                Transform::Asymmetric => y / scale,
                Transform::TfHalfPixel => (y + 0.5) / scale,
                Transform::Crop => {
                    let spread =
                        start * (old - 1.0) + y * (end - start) * (old - 1.0) / (new - 1.0);
                    has_several.select(spread, (start + end) * 0.5 * (old - 1.0))
                }
            }
        })
    }

    fn interpolated(
        &self,
        g: &mut Builder,
        x: Value,
        target: &Target,
        sources: Value,
    ) -> Result<Value> {
        let size = g.ty(x).shape[target.axis].clone();
        let support = if let Filter::Cubic(_) = self.filter { 2.0 } else { 1.0 };
        // Against aliasing, the filter is widened as far as the axis shrinks.
        let one = g.graph.scalar(DType::F32, 1.0);
        let sharpness = if self.antialias { g.binary(Min, target.scale, one)? } else { one };
        let reach =
            g.formula([sharpness], |[sharpness]| (support / sharpness).map(Ceil).cast(DType::I64))?;
        let reach = g.late_size(reach)?;
        let reach = g.abbreviated(reach)?;

        let places = g.formula([sources], |[source]| {
            let taps = source.offsets(&[&reach * 2, 1.into()]).cast(DType::F32);
            source.map(Floor) + (taps - source.size(&reach - 1))
        })?;
        let dtype = if g.dtype(x).is_float() { g.dtype(x).widened() } else { DType::F32 };
        let weights = g.formula([places, sources, sharpness], |[place, source, sharpness]| {
            let distance = ((place - source) * sharpness).map(Abs).cast(dtype);
            let mut weights = match self.filter {
                Filter::Cubic(a) => cubic(distance, a),
                _ => (1.0 - distance).binary(Max, 0.0),
            };
            if self.excludes_outside {
                weights = weights.only_if(
                    place.binary(Ge, 0.0).binary(And, place.binary(Lt, place.size(size.clone()))),
                );
            }
            if self.excludes_outside || self.antialias {
                weights / weights.sum(&[0])
            } else {
                weights
            }
        })?;
        let indices = g.formula([places], |[place]| clamped(place, &size))?;
        let x = g.cast(x, dtype)?;
        g.add(Op::Resize { axis: target.axis }, &[x, indices, weights])
    }
}

/// Keys' kernel, whose slope at a distance of 1 is `a`.
pub(crate) fn cubic(distance: Formula, a: f64) -> Formula {
    let near = (distance * (a + 2.0) - (a + 3.0)) * distance * distance + 1.0;
    let far = ((distance * a - 5.0 * a) * distance + 8.0 * a) * distance - 4.0 * a;
    distance.binary(Le, 1.0).select(near, far.only_if(distance.binary(Lt, 2.0)))
}

fn clamped<'t>(place: Formula<'t>, size: &Size) -> Formula<'t> {
    place.binary(Min, place.size(size - 1)).binary(Max, 0.0).cast(DType::I64)
}

fn nearest(
    g: &mut Builder,
    x: Value,
    target: &Target,
    sources: Value,
    rounding: Rounding,
) -> Result<Value> {
    let axis = target.axis;
    let size = g.ty(x).shape[axis].clone();
    let indices = g.formula([sources, target.scale], |[source, scale]| {
        let place = match rounding {
            Rounding::HalfDown => (source - 0.5).map(Ceil),
            Rounding::HalfUp => (source + 0.5).map(Floor),
            Rounding::Down => source.map(Floor),
            Rounding::Up => source.map(Ceil),
            Rounding::Inward => scale.binary(Lt, 1.0).select(source.map(Ceil), source.map(Floor)),
        };
        clamped(place, &size)
    })?;
    if !g.dtype(x).is_float() {
        return g.gather(x, axis, indices);
    }
    // As a resize, unlike a gather, it works with the channels first or last.
    let indices = g.insert_axis(indices, 0)?;
    let ones = g.full(g.dtype(x), 1.0, g.shape(indices))?;
    g.add(Op::Resize { axis }, &[x, indices, ones])
}

pub(super) fn rounded(g: &mut Builder, y: Value, dtype: DType) -> Result<Value> {
    let y = if g.dtype(y).is_float() && !dtype.is_float() { g.add(Round, &[y])? } else { y };
    g.cast(y, dtype)
}
