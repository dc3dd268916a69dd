//! Moves between registers.

use crate::decoder::{Decoder, Fit, only_if};
use crate::fault::Result;
use crate::kernel::Op;
use crate::memory::{Space, in_block};
use crate::syntax::Operand;
use crate::types::{Kind, Type};
use crate::warp::{LANES, lanes, mask_where};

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
        let source = d.sources(1, ty, fit)?[0];
        d.uses.is_rename = d.uses.reads.len() == 1;
        return Ok(Op::map(result, [source], |[a]| a));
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

/// `mapa`.
pub fn map_address(d: &mut Decoder) -> Result<Op> {
    d.needs(90)?;
    let space = d.space();
    let ty = d.ty()?;
    only_if(ty.kind == Kind::Unsigned)?;
    only_if(matches!((space, ty.bits), (Space::Cluster, 32 | 64) | (Space::Generic, 64)))?;
    let (result, sources @ [_, rank]) = d.result_and_sources(ty, [ty, Type::WORD])?;
    Ok(Op::plain(move |step| {
        let ranks = step.values(rank);
        let (values, defined) = step.compute(sources, |[address, rank]| in_block(address, rank));
        // Compilers map an address in lanes that do not go on to use it.
        let exists = mask_where(|lane| ranks[lane] < step.memory.block_count() as u64);
        step.write(result, &values, defined & exists);
        Ok(())
    }))
}
