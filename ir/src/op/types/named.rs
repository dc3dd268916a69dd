//! Type rules of the named ops.

use super::{Result, Rules, finite, floats, indexable, of_kind, stretches};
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

    pub(super) fn divisible(&mut self, size: &Size, groups: i64, what: &str) -> Result<()> {
        if !(1..1 << 31).contains(&groups) {
            return Err(format!("expected from 1 to 2^31 groups, but found {groups}"));
        }
        self.require(size.floor_div(groups) * groups - size, || {
            format!("the {size} {what} to divide into {groups} groups")
        })
    }

    pub(super) fn further_result(&mut self, of: &Op, position: usize) -> Result<Type> {
        if !(1..of.results().len()).contains(&position) {
            return Err(format!("there is no further result {position}"));
        }
        if let Op::AttentionGradient { .. } = of {
            return self.attention_gradient(of, position);
        }
        // Attention's log-sum-exp is the only other.
        let Type { dtype, shape } = self.result(of)?;
        Ok(Type::new(dtype.widened(), shape[..shape.len() - 1].to_vec()))
    }

    /// By attention's operand at `position`, or in the mask's place by the scores.
    pub(super) fn attention_gradient(&mut self, op: &Op, position: usize) -> Result<Type> {
        let (&dy, args) = self.args.split_first().expect("its arity was checked");
        let attention = op.differentiated_attention().expect("it is attention's gradient");
        let mut y = Rules { args, conditions: Vec::new() }.result(&attention)?;
        if *dy != y {
            return Err(format!("expected the gradient of a {y} first, but found {dy}"));
        }
        let rows = |operand: &Type| operand.shape[operand.rank() - 2].clone();
        let matrix = match args[..3].get(position) {
            Some(operand) => operand.shape[operand.rank() - 2..].to_vec(),
            None => vec![rows(args[0]), rows(args[1])],
        };
        y.shape.truncate(y.rank() - 2);
        Ok(Type::new(y.dtype.widened(), [y.shape, matrix].concat()))
    }

    pub(super) fn attention(&self) -> Result<Type> {
        let dtype = floats(&self.args[..3])?;
        let q = self.args[0];
        let k = self.args[1];
        let v = self.args[2];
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
        }
        if let Some(keep) = self.args.get(4) {
            of_kind(&[keep], "bools for the weights to keep", |keep| keep == DType::Bool)?;
        }
        for mask in &self.args[3..] {
            stretches(mask, &[&batch[..], &[s.clone(), t.clone()]].concat())?;
        }
        Ok(Type::new(dtype, batch.into_iter().chain([s.clone(), e.clone()])))
    }
}
