//! Comparison and selection.

use std::cmp::Ordering;
use std::ops::{BitAnd, BitOr, BitXor};

use crate::decoder::{Decoder, only_if, unknown};
use crate::fault::Result;
use crate::format::Format;
use crate::kernel::Op;
use crate::types::{Kind, Type};
use crate::warp::{Condition, has, mask_where};

// A relation is the set of outcomes in which it holds.
const LESS: u64 = 1;
const EQUAL: u64 = 2;
const GREATER: u64 = 4;
const UNORDERED: u64 = 8;

fn relation(name: &str, kind: Kind) -> Option<u64> {
    let is_float = matches!(kind, Kind::Float(_));
    Some(match (name, kind) {
        ("eq", _) => EQUAL,
        ("ne", _) => LESS | GREATER,
        (_, Kind::Bits) => return None,
        ("lt", _) | ("lo", Kind::Unsigned) => LESS,
        ("le", _) | ("ls", Kind::Unsigned) => LESS | EQUAL,
        ("gt", _) | ("hi", Kind::Unsigned) => GREATER,
        ("ge", _) | ("hs", Kind::Unsigned) => GREATER | EQUAL,
        _ if !is_float => return None,
        ("num", _) => LESS | EQUAL | GREATER,
        ("nan", _) => UNORDERED,
        _ => relation(name.strip_suffix('u')?, Kind::Signed)? | UNORDERED,
    })
}

fn outcome(order: Option<Ordering>) -> u64 {
    order.map_or(UNORDERED, |order| 1 << (order as i8 + 1))
}

pub fn set_predicate(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let relation = d.modifier(|name| relation(name, ty.kind)).ok_or_else(unknown)?;
    if ty.format() == Some(Format::BF16) {
        d.needs(90)?;
    }
    let flushes = ty.format().is_some() && d.flag("ftz");
    let connective = d.choose::<fn(u64, u64) -> u64>(&[
        ("and", u64::bitand),
        ("or", u64::bitor),
        ("xor", u64::bitxor),
    ]);
    let (first, second) = d.destination_pair(Type::PREDICATE)?;
    only_if(ty.count == 1 || second.is_some())?;
    let a = d.source(ty)?;
    let b = d.source(ty)?;

    let holds = move |a: u64, b: u64| {
        let order = match ty.format() {
            Some(format) if flushes => {
                format.decode(format.flush(a)).partial_cmp(&format.decode(format.flush(b)))
            }
            Some(format) => format.decode(a).partial_cmp(&format.decode(b)),
            None => Some(ty.integer(a).cmp(&ty.integer(b))),
        };
        u64::from(outcome(order) & relation != 0)
    };
    if second.is_none() && connective.is_none() {
        return Ok(Op::map(first, [a, b], move |[a, b]| holds(a, b)));
    }
    let Condition { slot: other, negated } = match connective {
        Some(_) => d.condition()?,
        None => Condition { slot: d.names.constant(1, 1), negated: false },
    };
    let connective = connective.unwrap_or(u64::bitand);
    Ok(Op::plain(move |step| {
        // The second result is for the upper halves of a pair, and otherwise the opposite.
        let [low, high] = [0, 1].map(|index| {
            step.compute([a, b, other], |[a, b, other]| {
                let result = match ty.count {
                    1 => holds(a, b) ^ u64::from(index),
                    _ => holds(ty.element(a, index), ty.element(b, index)),
                };
                connective(result, other ^ u64::from(negated))
            })
        });
        step.write(first, &low.0, low.1);
        if let Some(second) = second {
            step.write(second, &high.0, high.1);
        }
        Ok(())
    }))
}

pub fn select(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let (result, sources @ [yes, no, test]) =
        d.result_and_sources(ty, [ty, ty, Type::PREDICATE])?;
    Ok(Op::plain(move |step| {
        let (values, mut defined) =
            step.compute(sources, |[yes, no, test]| if test != 0 { yes } else { no });
        if step.active & !defined != 0 {
            let chosen = |lane| if step.values(test)[lane] != 0 { yes } else { no };
            defined = step.defined(test) & mask_where(|lane| has(step.defined(chosen(lane)), lane));
        }
        step.write(result, &values, defined);
        Ok(())
    }))
}

pub fn classify(d: &mut Decoder) -> Result<Op> {
    let ty = d.ty()?;
    let format = ty
        .format()
        .filter(|&format| format == Format::F32 || format == Format::F64)
        .ok_or_else(unknown)?;
    // Each is given the value, and whether it is subnormal. Zero counts as normal.
    let test = d.choose::<fn(f64, bool) -> bool>(&[
        ("finite", |value, _| value.is_finite()),
        ("infinite", |value, _| value.is_infinite()),
        ("number", |value, _| !value.is_nan()),
        ("notanumber", |value, _| value.is_nan()),
        ("normal", |value, subnormal| value.is_finite() && !subnormal),
        ("subnormal", |_, subnormal| subnormal),
    ]);
    let test = test.ok_or_else(unknown)?;
    d.lanewise(Type::PREDICATE, [ty], move |[a]| {
        test(format.decode(a), format.is_subnormal(a)).into()
    })
}
