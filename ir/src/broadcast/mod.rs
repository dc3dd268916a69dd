//! Broadcasting between sizes that only a call can compare.
//!
//! The type rules stretch a literal 1 and nothing else, so that every pass can read off the types
//! how an op's operands line up. Where sizes are spelled differently, [`Graph::add`] first puts a
//! `stretch` on the operands that need one:
//!
//! ```text
//! add(a: f32[n], b: f32[m])  =  add(stretch(a, size=broadcast(m, n)), stretch(b, size=broadcast(m, n)))
//! ```

mod sizes;

use itertools::{EitherOrBoth, Itertools};

use crate::{Graph, GraphError, Op, Size, Type, Value};

/// The shape that two shapes broadcast to, if they do.
pub fn broadcast_shape(a: &[Size], b: &[Size]) -> Vec<Size> {
    let backwards = a.iter().rev().zip_longest(b.iter().rev()).map(|pair| match pair {
        EitherOrBoth::Both(a, b) => a.broadcast(b),
        EitherOrBoth::Left(only) | EitherOrBoth::Right(only) => only.clone(),
    });
    backwards.rev().collect()
}

impl Graph {
    /// `x`, ready for an op that broadcasts it to `shape`: each of its axes has that size or is a
    /// literal 1. An axis that can never fit is left for that op to refuse.
    pub fn stretched(&mut self, mut x: Value, shape: &[Size]) -> Result<Value, GraphError> {
        let own = self.ty(x).shape.clone();
        for ((axis, size), target) in own.iter().enumerate().rev().zip(shape.iter().rev()) {
            let has_leading_axes = |size: &Size| size.symbols().contains(&Size::ELLIPSIS);
            if size == target || *size == 1 || has_leading_axes(size) || has_leading_axes(target) {
                continue;
            }
            if *target != 1 && size.may_stretch_to(target) {
                x = self.add(Op::Stretch { axis, size: target.clone() }, &[x])?;
            } else if (size - target).as_constant().is_none() {
                let mut shape = self.ty(x).shape.clone();
                shape[axis] = target.clone();
                x = self.add(Op::Reshape { shape }, &[x])?;
            }
        }
        Ok(x)
    }

    /// The operands of `op`, each stretched as far as the op broadcasts it.
    pub(crate) fn stretched_operands(
        &mut self,
        op: &Op,
        args: &[Value],
    ) -> Result<Vec<Value>, GraphError> {
        let types = args.iter().map(|&arg| self.ty(arg)).collect_vec();
        let shapes = (0..args.len()).map(|position| target(op, &types, position)).collect_vec();
        let stretched = |(&arg, shape): (&Value, Option<Vec<Size>>)| match shape {
            Some(shape) => self.stretched(arg, &shape),
            None => Ok(arg),
        };
        args.iter().zip(shapes).map(stretched).collect()
    }
}

/// The shape that `op` broadcasts its operand at `position` to, if it broadcasts that one.
fn target(op: &Op, args: &[&Type], position: usize) -> Option<Vec<Size>> {
    let x = &args[0].shape;
    let common = |skipped: usize| {
        let shapes = args.iter().map(|arg| &arg.shape[..arg.rank().saturating_sub(skipped)]);
        shapes.fold(Vec::new(), |common, shape| broadcast_shape(&common, shape))
    };
    let along =
        |operand: usize, back: usize| args.get(operand)?.shape.iter().nth_back(back).cloned();
    match op {
        Op::Result { of, .. } => target(of, args, position),
        _ if let Some(attention) = op.differentiated_attention() => target(
            &attention,
            args.get(1..).filter(|args| !args.is_empty())?,
            position.checked_sub(1)?,
        ),
        Op::Binary(_) | Op::Select | Op::RandomBits | Op::Elementary(_) => Some(common(0)),
        Op::Broadcast { shape } => Some(shape.clone()),
        Op::Attention { .. } if position >= 3 => {
            Some([common(2), vec![along(0, 1)?, along(1, 1)?]].concat())
        }
        Op::Matmul => {
            let mut matrix = vec![along(position, 1)?, along(position, 0)?];
            // Scores that a mask may have stretched must still be as long as the values.
            let other = along(1 - position.min(1), 1 - position.min(1))?;
            let inner = &mut matrix[1 - position.min(1)];
            if other != 1 && inner.as_constant().is_none() && inner.broadcast(&other) == *inner {
                *inner = other;
            }
            Some([common(2), matrix].concat())
        }
        Op::Attention { .. } => {
            Some([common(2), vec![along(position, 1)?, along(position, 0)?]].concat())
        }
        _ if position == 0 => None,
        Op::LayerNorm { .. } | Op::RmsNorm { .. } => Some(x.clone()),
        Op::GroupNorm { axis, .. }
        | Op::InstanceNorm { axis, .. }
        | Op::BatchNorm { axis, .. }
        | Op::FrozenBatchNorm { axis, .. }
        | Op::RunningMean { axis, .. }
        | Op::RunningVariance { axis, .. } => Some(vec![x.get(*axis)?.clone()]),
        Op::Conv { .. } if position == 2 => Some(vec![args[1].shape.first()?.clone()]),
        Op::ConvTranspose { groups, .. } if position == 2 => {
            Some(vec![args[1].shape.get(1)? * *groups])
        }
        Op::Scatter { axis, .. } if position == 2 => {
            Some([x.get(..*axis)?, &args[1].shape, x.get(axis + 1..)?].concat())
        }
        _ => None,
    }
}
