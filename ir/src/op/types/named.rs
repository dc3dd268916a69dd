//! Type rules of the named ops.

use super::{Result, Rules, finite, floats, indexable, numbers, of_kind, stretches};
use crate::op::named::step_at;
use crate::{DType, Op, Reduction, Size, Type};

impl Rules<'_> {
    pub(super) fn extreme_position(&mut self, axis: usize, keep: bool) -> Result<Type> {
        let x = self.args[0];
        self.require(indexable(x, axis)? - 1, || {
            format!("at least one entry along axis {axis} of {x}")
        })?;
        Ok(Type { dtype: DType::I64, ..self.reduce(Reduction::Max, &[axis], keep)? })
    }

    /// The number of channels of the first operand. The others have an entry for each, or one for all.
    pub(super) fn channels(&self, axis: usize) -> Result<Size> {
        let channels = indexable(self.args[0], axis)?;
        self.args.iter().try_for_each(|arg| floats(&[arg]).map(drop))?;
        match self.args[1..]
            .iter()
            .find(|arg| stretches(arg, std::slice::from_ref(channels)).is_err())
        {
            Some(arg) => Err(format!(
                "expected a vector with an entry for each of the {channels} channels on axis {axis}, but found {arg}"
            )),
            None => Ok(channels.clone()),
        }
    }

    /// A norm with statistics for each sample and each of `groups`, or else for each channel.
    pub(super) fn sample_norm(&mut self, axis: usize, groups: Option<i64>) -> Result<Type> {
        let channels = self.channels(axis)?;
        if axis == 0 {
            return Err("axis 0 holds the samples, so it cannot be that of the channels".into());
        }
        groups.map_or(Ok(()), |groups| self.divisible(&channels, groups, "channels"))?;
        Ok(self.args[0].clone())
    }

    pub(super) fn running(&self, axis: usize, momentum: f64) -> Result<Type> {
        finite("momentum", momentum)?;
        Ok(Type::new(self.args[1].dtype, [self.channels(axis)?]))
    }

    fn divisible(&mut self, size: &Size, groups: i64, what: &str) -> Result<()> {
        if !(1..1 << 31).contains(&groups) {
            return Err(format!("expected from 1 to 2^31 groups, but found {groups}"));
        }
        self.require(size.floor_div(groups) * groups - size, || {
            format!("the {size} {what} to divide into {groups} groups")
        })
    }

    /// The first operand's type, with the number of windows on each of its last axes.
    fn slide(&mut self, lens: &[Size], strides: &[i64], dilations: &[i64]) -> Result<Type> {
        let mut ty = self.args[0].clone();
        let Some(first) = ty.rank().checked_sub(lens.len()) else {
            return Err(format!("a window of {lens:?} has more axes than {ty}"));
        };
        if let Some(steps) =
            [strides, dilations].iter().find(|steps| ![0, lens.len()].contains(&steps.len()))
        {
            return Err(format!(
                "expected {} strides and dilations, but found {steps:?}",
                lens.len()
            ));
        }
        for (number, len) in lens.iter().enumerate() {
            let (axis, stride, dilation) =
                (first + number, step_at(strides, number), step_at(dilations, number));
            ty.shape[axis] =
                self.window(self.args[0], axis, len, stride, dilation)?.shape.swap_remove(axis);
        }
        Ok(ty)
    }

    pub(super) fn pool(
        &mut self,
        op: &Op,
        window: &[Size],
        strides: &[i64],
        dilations: &[i64],
    ) -> Result<Type> {
        if let Op::AvgPool { .. } = op {
            floats(self.args)?;
        }
        self.slide(window, strides, dilations)
    }

    pub(super) fn conv(&mut self, strides: &[i64], dilations: &[i64], groups: i64) -> Result<Type> {
        numbers(self.args)?;
        let (x, filters) = (self.args[0], self.args[1]);
        if x.rank() < 3 || filters.rank() != x.rank() {
            return Err(format!(
                "expected [n, channels, ..] and [outputs, channels / groups, ..] of one rank, 3 or more, but found {x} and {filters}"
            ));
        }
        let outputs = indexable(filters, 0)?;
        self.divisible(outputs, groups, "filters")?;
        self.require_equal(&x.shape[1], &(&filters.shape[1] * groups), || {
            format!(
                "{groups} group(s) of the {} channels that {filters} takes on axis 1 of {x}",
                filters.shape[1]
            )
        })?;
        self.args.get(2).map_or(Ok(()), |bias| stretches(bias, std::slice::from_ref(outputs)))?;
        let mut ty = self.slide(&filters.shape[2..], strides, dilations)?;
        ty.shape[1] = outputs.clone();
        Ok(ty)
    }

    pub(super) fn attention(&self) -> Result<Type> {
        let dtype = floats(&self.args[..3])?;
        let (q, k, v) = (self.args[0], self.args[1], self.args[2]);
        let layout = || {
            format!("expected [.., s, d], [.., t, d] and [.., t, e], but found {q}, {k} and {v}")
        };
        let ([.., s, d], [.., t, key_depth], [.., values, e]) =
            (&q.shape[..], &k.shape[..], &v.shape[..])
        else {
            return Err(layout());
        };
        if d != key_depth || t != values {
            return Err(layout());
        }
        let batch = self.broadcast(2)?;
        if let Some(mask) = self.args.get(3) {
            of_kind(&[mask], &format!("a mask of bool or {dtype}"), |mask| {
                mask == dtype || mask == DType::Bool
            })?;
            stretches(mask, &[&batch[..], &[s.clone(), t.clone()]].concat())?;
        }
        Ok(Type::new(dtype, batch.into_iter().chain([s.clone(), e.clone()])))
    }
}
