//! Type rules of `quantize` and `dequantize`.

use itertools::Itertools;

use super::{Result, Rules, of_kind, size_of_axis};
use crate::op::named::Swizzle;
use crate::{Blocks, DType, Format, Op, Part, ScaleRule, Size, Type};

const SOURCES: &str = "f32, f16 or bf16";

fn is_source(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

pub(super) fn check_options(format: Format, group: Option<i64>, rule: ScaleRule) -> Result<()> {
    match group {
        Some(_) if format.minifloat().is_some() => {
            Err(format!("{format} takes no `group`; only the integer formats do"))
        }
        Some(group) if ![32, 64, 128].contains(&group) => {
            Err(format!("expected a group of 32, 64 or 128, but found {group}"))
        }
        _ if rule != ScaleRule::Ceil && !format.is_mx() => {
            Err(format!("{format} takes no `rule`; only the MX formats do"))
        }
        _ => Ok(()),
    }
}

/// The type of one part of `x` in a format.
fn part_of(x: &Type, op: &Op, format: Format, axis: usize, part: Part) -> Result<Type> {
    let has_part = match part {
        Part::SwizzledScales => format.is_mx() || format == Format::Nvfp4,
        _ => format.parts().contains(&part),
    };
    if !has_part {
        return Err(format!(
            "{format} has no {part}; its parts are {}",
            format.parts().iter().join(", ")
        ));
    } else if part == Part::TensorScale {
        return Ok(Type::new(DType::F32, []));
    }
    let Some(blocks) = Blocks::of(op) else { return Ok(Type::new(format.word(), x.shape.clone())) };
    let words = size_of_axis(x, axis)?.ceil_div(format.codes_per_word());
    let scale = match format {
        _ if format.is_mx() => DType::U8,
        Format::Nvfp4 => DType::F8E4M3,
        _ => x.dtype,
    };
    Ok(match part {
        Part::Codes => {
            let mut shape = x.shape.clone();
            shape[axis] = words;
            Type::new(format.word(), shape)
        }
        Part::SwizzledScales => {
            Type::new(scale, [Swizzle::of(&blocks.scales_shape(&x.shape), axis).count()])
        }
        _ => Type::new(scale, blocks.scales_shape(&x.shape)),
    })
}

impl Rules<'_> {
    pub(super) fn quantize(
        &mut self,
        op: &Op,
        format: Format,
        axis: usize,
        part: Part,
    ) -> Result<Type> {
        let (x, given) = self.args.split_at(1);
        of_kind(x, SOURCES, is_source)?;
        if axis > 0 {
            size_of_axis(x[0], axis)?;
        }
        for scale in given {
            self.require_type(scale, &Type::new(DType::F32, []), Part::TensorScale)?;
        }
        part_of(x[0], op, format, axis, part)
    }

    pub(super) fn dequantize(
        &mut self,
        op: &Op,
        format: Format,
        (axis, len): (usize, Option<&Size>),
        swizzled: bool,
        to: DType,
    ) -> Result<Type> {
        let args = self.args;
        let mut shape = self.args[0].shape.clone();
        if !is_source(to) {
            return Err(format!("expected `to` to be {SOURCES}, but found {to}"));
        }
        if Blocks::of(op).is_some() || len.is_some() {
            let all = size_of_axis(args[0], axis)? * format.codes_per_word();
            shape[axis] = len.cloned().unwrap_or(all);
        }
        let mut source = self.shaped(to, shape)?;
        if format.minifloat().is_none() {
            source.dtype =
                of_kind(&args[1..], &format!("scales and biases of {SOURCES}"), is_source)?;
        }
        if swizzled {
            part_of(&source, op, format, axis, Part::SwizzledScales)?;
        }
        for (&part, arg) in format.parts().iter().zip(args) {
            let part = if swizzled && part == Part::Scales { Part::SwizzledScales } else { part };
            self.require_type(arg, &part_of(&source, op, format, axis, part)?, part)?;
        }
        Ok(Type { dtype: to, ..source })
    }

    fn require_type(&mut self, found: &Type, expected: &Type, part: Part) -> Result<()> {
        let needs = || format!("{part} of type {expected}, not {found}");
        if (found.dtype, found.rank()) != (expected.dtype, expected.rank()) {
            return Err(format!("needs {}", needs()));
        }
        found
            .shape
            .iter()
            .zip(&expected.shape)
            .try_for_each(|(a, b)| self.require_equal(a, b, needs))
    }
}
