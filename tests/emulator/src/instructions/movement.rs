//! Moves between registers.

use crate::decoder::{Decoder, Fit, only_if};
use crate::fault::Result;
use crate::kernel::Op;
use crate::memory::Space;
use crate::syntax::Operand;
use crate::types::{Kind, Type};
use crate::warp::{LANES, lanes};

pub fn mov(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let parts = |d: &Decoder| match d.peek() {
        Some(Operand::Vector(elements)) => {
            only_if(ty.kind == Kind::Bits && [1, 2, 4].contains(&elements.len()))?;
            Ok(Some((elements.len(), Type::untyped(ty.bits / elements.len() as u32))))
        }
        _ => Ok(None),
    };
    if let Some((count, part)) = parts(d)? {
        let results = d.destinations(count, part, Fit::Exact)?;
        let whole = d.source(ty)?;
        return Ok(Op::plain(move |step| {
            for (index, &result) in (0..).zip(&results) {
                let (values, defined) = step.compute([whole], |[whole]| part.element(whole, index));
                step.write(result, &values, defined);
            }
            Ok(())
        }));
    }
    let result = d.destination(ty)?;
    let Some((count, part)) = parts(d)? else {
        // Special registers may be read into 16 bits.
        let fit = if ty.bits == 16 { Fit::Loose } else { Fit::Exact };
        return Ok(Op::map(result, [d.sources(1, ty, fit)?[0]], |[a]| a));
    };
    let sources = d.sources(count, part, Fit::Exact)?;
    Ok(Op::plain(move |step| {
        // Compilers fill the unwanted part of a vector with any register, so one defined part is
        // enough. The filler is all ones: a NaN, or an index out of range.
        let mut values = [0; LANES];
        let mut any = 0;
        for (index, &source) in (0..).zip(&sources) {
            let mut codes = *step.values(source);
            let defined = step.defined(source);
            for lane in lanes(!defined) {
                codes[lane] = part.extend(u64::MAX);
            }
            for (value, code) in values.iter_mut().zip(codes) {
                *value |= code << (index * part.bits);
            }
            any |= defined;
        }
        step.write(result, &values, any);
        Ok(())
    }))
}

pub fn convert_address(d: &mut Decoder) -> Result<Op> {
    let from_generic = d.flag("to");
    let space = d.space();
    let ty = d.ty()?;
    only_if(space != Space::Generic && ty.bits == 64)?;
    let shift = if from_generic { space.window().wrapping_neg() } else { space.window() };
    d.lanewise(ty, [ty], move |[address]| address.wrapping_add(shift))
}
