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
        let (results, whole) = (d.destinations(count, part, Fit::Exact)?, d.source(ty)?);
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
        let (mut values, mut any) = ([0; LANES], 0);
        for (index, &source) in (0..).zip(&sources) {
            let (mut codes, defined) = (*step.values(source), step.defined(source));
            lanes(!defined).for_each(|lane| codes[lane] = part.extend(u64::MAX));
            values
                .iter_mut()
                .zip(codes)
                .for_each(|(value, code)| *value |= code << (index * part.bits));
            any |= defined;
        }
        step.write(result, &values, any);
        Ok(())
    }))
}

pub fn convert_address(d: &mut Decoder) -> Result<Op> {
    let (from_generic, space, ty) = (d.flag("to"), d.space(), d.ty()?);
    only_if(space != Space::Generic && ty.bits == 64)?;
    let shift = if from_generic { space.window().wrapping_neg() } else { space.window() };
    d.lanewise(ty, [ty], move |[address]| address.wrapping_add(shift))
}
