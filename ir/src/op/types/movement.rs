//! Type rules of the ops that move elements, and of their adjoints.

use super::{Result, Rules, alike, indexable, numbers, of_kind};
use crate::{DType, PadMode, Size, Type, Update};

impl Rules<'_> {
    pub(super) fn reshape(&mut self, shape: &[Size]) -> Result<Type> {
        let x = self.args[0];
        let ty = self.shaped(x.dtype, shape.to_vec())?;
        self.require_equal(&x.count(), &ty.count(), || {
            format!("{x} and {ty} to have the same number of elements")
        })?;
        Ok(ty)
    }

    pub(super) fn slice(
        &mut self,
        axis: usize,
        start: &Size,
        len: &Size,
        step: i64,
    ) -> Result<Type> {
        let x = self.args[0];
        let size = indexable(x, axis)?;
        if step == 0 {
            return Err("the step cannot be 0".into());
        }
        for end in [start.clone(), start + (len - 1) * step] {
            // An empty slice reads nothing, wherever it starts.
            for slack in [size - &end - 1, end] {
                self.require(slack.maximum(-len), || {
                    format!("{len} entries from {start} in steps of {step} to lie within axis {axis} of {x}")
                })?;
            }
        }
        let mut shape = x.shape.clone();
        shape[axis] = len.clone();
        self.shaped(x.dtype, shape)
    }

    pub(super) fn pad(&mut self, x: &Type, pads: &[(Size, Size)], mode: PadMode) -> Result<Type> {
        let dtype = alike(self.args)?;
        one_for_each_axis(pads, x)?;
        if let Some(fill) = self.args.get(1).filter(|fill| fill.rank() > 0) {
            return Err(format!("expected a scalar to fill with, but found {fill}"));
        }
        let mut shape = x.shape.clone();
        for (axis, (before, after)) in
            pads.iter().enumerate().filter(|(_, (a, b))| *a != 0 || *b != 0)
        {
            let size = indexable(x, axis)?;
            shape[axis] = size + before + after;
            let what = format!("axis {axis} of size {size} with {mode} pads [{before}, {after}]");
            self.require(shape[axis].clone(), || {
                format!("{what} to lose no more entries than it has: the amounts must add up to {} or more", -size)
            })?;
            let source = match mode {
                PadMode::Constant => continue,
                PadMode::Circular => size + before.minimum(0) + after.minimum(0),
                _ => size.clone(),
            };
            let slack = (source - 1).maximum(-&shape[axis]);
            self.require(slack, || {
                let fix = match mode {
                    PadMode::Circular => {
                        "circular mode crops first, so leave an entry or use constant mode"
                    }
                    _ => "only constant mode pads an empty axis",
                };
                format!("{what} to have an entry to copy; {fix}")
            })?;
        }
        Ok(Type { dtype, shape })
    }

    pub(super) fn window(
        &mut self,
        x: &Type,
        axis: usize,
        len: &Size,
        stride: i64,
        dilation: i64,
    ) -> Result<Type> {
        let slack = indexable(x, axis)? - (len - 1) * dilation - 1;
        if stride < 1 || dilation < 1 || slack.overflowed() {
            return Err(format!(
                "expected a positive stride and dilation within 64 bits, but found {stride} and {dilation}"
            ));
        }
        self.require(len - 1, || format!("a window of at least one entry, not {len}"))?;
        self.require(slack.clone(), || {
            format!("{len} entries, {dilation} apart, to fit within axis {axis} of {x}")
        })?;
        let mut ty = x.clone();
        ty.shape[axis] = slack.floor_div(stride) + 1;
        ty.shape.push(len.clone());
        Ok(ty)
    }

    /// Of `stretch` and its adjoint, which give `result` entries along `axis`.
    pub(super) fn stretch(
        &mut self,
        axis: usize,
        short: &Size,
        long: &Size,
        result: &Size,
    ) -> Result<Type> {
        let x = self.args[0];
        // Zero if the two are equal, and otherwise negative.
        let likeness = |a: &Size, b: &Size| (a - b).minimum(b - a);
        self.require(likeness(short, long).maximum(likeness(short, &1.into())), || {
            format!("{short} to be 1 or {long}, for axis {axis} of {x} to broadcast")
        })?;
        let mut shape = x.shape.clone();
        shape[axis] = result.clone();
        self.shaped(x.dtype, shape)
    }

    pub(super) fn concat(&self, axis: usize) -> Result<Type> {
        alike(self.args)?;
        let mut ty = self.args[0].clone();
        let mut total = Size::default();
        for &arg in self.args {
            total = total + indexable(arg, axis)?;
            ty.shape[axis] = arg.shape[axis].clone();
            if ty != *arg {
                return Err(format!(
                    "{} and {arg} must be alike on every axis but {axis}",
                    self.args[0]
                ));
            }
        }
        ty.shape[axis] = total;
        Ok(ty)
    }

    pub(super) fn unpad(&mut self, pads: &[(Size, Size)], mode: PadMode) -> Result<Type> {
        let padded = self.args[0];
        let dtype = numbers(self.args)?;
        one_for_each_axis(pads, padded)?;
        let sizes =
            padded.shape.iter().zip(pads).map(|(size, (before, after))| size - before - after);
        let ty = self.shaped(dtype, sizes.collect())?;
        self.pad(&ty, pads, mode).map(|_| ty)
    }

    pub(super) fn unwindow(
        &mut self,
        axis: usize,
        size: &Size,
        stride: i64,
        dilation: i64,
    ) -> Result<Type> {
        let windows = self.args[0];
        let dtype = numbers(self.args)?;
        let Some((len, shape)) = windows.shape.split_last().filter(|(_, shape)| axis < shape.len())
        else {
            return Err(format!(
                "expected windows along axis {axis} with their entries last, but found {windows}"
            ));
        };
        let mut ty = Type::new(dtype, shape.to_vec());
        ty.shape[axis] = size.clone();
        let count = self.window(&ty, axis, len, stride, dilation)?.shape.swap_remove(axis);
        self.require_equal(&count, &shape[axis], || {
            format!("the {count} windows that {size} entries have along axis {axis} of {windows}")
        })?;
        Ok(ty)
    }

    pub(super) fn gather(&self, axis: usize) -> Result<Type> {
        of_kind(&self.args[1..2], "integer indices", DType::is_integer)?;
        indexable(self.args[0], axis)?;
        let mut ty = self.args[0].clone();
        ty.shape.splice(axis..=axis, self.args[1].shape.iter().cloned());
        Ok(ty)
    }

    pub(super) fn argsort(&mut self, axis: usize, len: Option<&Size>) -> Result<Type> {
        let x = self.args[0];
        let size = indexable(x, axis)?;
        let len = len.unwrap_or(size);
        self.require(size - len, || format!("axis {axis} of {x} to have at least {len} entries"))?;
        let mut shape = x.shape.clone();
        shape[axis] = len.clone();
        self.shaped(DType::I64, shape)
    }

    pub(super) fn splice(&self, axis: usize) -> Result<Type> {
        let [x, updates, starts] = self.args[..] else { unreachable!("they were counted") };
        indexable(x, axis)?;
        let mut expected = x.clone();
        expected.shape[axis] = indexable(updates, axis)?.clone();
        if axis == 0 || *updates != expected {
            return Err(format!(
                "{x} and {updates} must be alike on every axis but {axis}, which cannot be the first"
            ));
        }
        if !starts.dtype.is_integer() || starts.shape != x.shape[..1] {
            return Err(format!(
                "expected an integer start for each of {}, but found {starts}",
                x.shape[0]
            ));
        }
        Ok(x.clone())
    }

    pub(super) fn scatter(&self, axis: usize, update: Update) -> Result<Type> {
        let x = self.args[0];
        let updates = self.args[2];
        let gathered = self.gather(axis)?;
        match update {
            Update::Add | Update::Mul => numbers(&[x, updates])?,
            _ => alike(&[x, updates])?,
        };
        super::stretches(updates, &gathered.shape).map(|()| x.clone())
    }
}

fn one_for_each_axis(pads: &[(Size, Size)], x: &Type) -> Result<()> {
    match pads.len() {
        found if found == x.rank() => Ok(()),
        found => Err(format!("expected a [before, after] for each axis of {x}, but found {found}")),
    }
}
