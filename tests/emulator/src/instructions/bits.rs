//! Logic, shifts and bit fields.

use crate::decoder::{Decoder, only_if, unknown};
use crate::fault::Result;
use crate::kernel::Op;
use crate::types::{Kind, Type, low_bits};
use crate::warp::mask_where;

const WORD: Type = Type::WORD;

fn scalar(d: &mut Decoder) -> Result<Type> {
    let ty = d.ty()?;
    only_if(
        matches!(ty.kind, Kind::Bits | Kind::Signed | Kind::Unsigned)
            && ty.count == 1
            && ty.bits != 8,
    )?;
    Ok(ty)
}

pub fn logic(name: &str, d: &mut Decoder) -> Result<Op> {
    let ty = scalar(d)?;
    only_if(ty.kind == Kind::Bits)?;
    match name {
        "and" | "or" if ty == Type::PREDICATE => connective(d, u64::from(name == "or")),
        "and" => d.lanewise(ty, [ty; 2], |[a, b]| a & b),
        "or" => d.lanewise(ty, [ty; 2], |[a, b]| a | b),
        "xor" => d.lanewise(ty, [ty; 2], |[a, b]| a ^ b),
        "not" => d.lanewise(ty, [ty], |[a]| !a),
        "cnot" => d.lanewise(ty, [ty], |[a]| u64::from(a == 0)),
        _ => d.lanewise(WORD, [WORD; 4], |[a, b, c, table]| {
            let literal = |value: u64, wanted: u64| if wanted == 0 { !value } else { value };
            let rows = (0..8).filter(|row| table >> row & 1 == 1);
            rows.fold(0, |all, row| {
                all | literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1)
            })
        }),
    }
}

/// One operand that is `decisive` settles the result, whether or not the other is defined.
fn connective(d: &mut Decoder, decisive: u64) -> Result<Op> {
    let (result, sources) = d.result_and_sources(Type::PREDICATE, [Type::PREDICATE; 2])?;
    Ok(Op::plain(move |step| {
        let (values, defined) = step.compute(sources, |[a, b]| if a == decisive { a } else { b });
        let [first, second] = sources.map(|slot| {
            step.defined(slot) & mask_where(|lane| step.values(slot)[lane] == decisive)
        });
        step.write(result, &values, defined | first | second);
        Ok(())
    }))
}

/// A shift by the width or more is a shift by the width.
pub fn shift(name: &str, d: &mut Decoder) -> Result<Op> {
    let ty = scalar(d)?;
    match name {
        "shl" => d.lanewise(ty, [ty, WORD], |[a, by]| a.unbounded_shl(by as u32)),
        "shr" if ty.is_signed() => d.lanewise(ty, [ty, WORD], move |[a, by]| {
            (ty.extend(a) as i64).unbounded_shr(by as u32) as u64
        }),
        "shr" => d.lanewise(ty, [ty, WORD], |[a, by]| a.unbounded_shr(by as u32)),
        _ => {
            let left = d.choose(&[("l", true), ("r", false)]).ok_or_else(unknown)?;
            let amount = amount(d)?;
            d.lanewise(ty, [WORD; 3], move |[low, high, by]| {
                (high << 32 | low) >> if left { 32 - amount(by) } else { amount(by) }
            })
        }
    }
}

/// How `.clamp` or `.wrap` brings a number of bits into a word's range.
fn amount(d: &mut Decoder) -> Result<impl Fn(u64) -> u32 + use<>> {
    let clamps = d.choose(&[("clamp", true), ("wrap", false)]).ok_or_else(unknown)?;
    Ok(move |count: u64| if clamps { count.min(32) } else { count % 32 } as u32)
}

pub fn count(name: &str, d: &mut Decoder) -> Result<Op> {
    let ty = scalar(d)?;
    only_if(ty.bits >= 32)?;
    let unused = 64 - ty.bits;
    match name {
        "popc" => d.lanewise(WORD, [ty], |[a]| a.count_ones().into()),
        "clz" => d.lanewise(WORD, [ty], move |[a]| (a.leading_zeros() - unused).into()),
        "brev" => d.lanewise(ty, [ty], move |[a]| a.reverse_bits() >> unused),
        _ => {
            let from_top = d.flag("shiftamt");
            d.lanewise(WORD, [ty], move |[a]| {
                let value = ty.integer(a);
                let highest = if value < 0 { !value } else { value }.checked_ilog2();
                highest
                    .map_or(u32::MAX, |bit| if from_top { ty.bits - 1 - bit } else { bit })
                    .into()
            })
        }
    }
}

pub fn field(name: &str, d: &mut Decoder) -> Result<Op> {
    let ty = scalar(d)?;
    only_if(ty.bits >= 32)?;
    let extend = move |value: u64, bits: u32| match bits {
        0 => 0,
        _ => Type { bits: bits.min(64), ..ty }.extend(value),
    };
    let byte = |value: u64| u32::from(value as u8);
    match name {
        "bfe" => d.lanewise(ty, [ty, WORD, WORD], move |[a, position, length]| {
            extend((ty.integer(a) >> byte(position).min(64)) as u64, byte(length))
        }),
        "bfi" => d.lanewise(ty, [ty, ty, WORD, WORD], move |[field, base, position, length]| {
            let mask = low_bits(byte(length).min(64)).unbounded_shl(byte(position));
            base & !mask | field.unbounded_shl(byte(position)) & mask
        }),
        "szext" => {
            let amount = amount(d)?;
            d.lanewise(ty, [WORD; 2], move |[a, bits]| extend(a, amount(bits)))
        }
        _ => {
            let amount = amount(d)?;
            d.lanewise(ty, [WORD; 2], move |[position, length]| {
                low_bits(amount(length)) << amount(position)
            })
        }
    }
}

pub fn permute(d: &mut Decoder) -> Result<Op> {
    d.require(&["b32"])?;
    // For each value of the selector's low two bits, the general selector that a mode stands for.
    let mode = d.choose(&[
        ("f4e", [0x3210, 0x4321, 0x5432, 0x6543]),
        ("b4e", [0x5670, 0x6701, 0x7012, 0x0123]),
        ("rc8", [0x0000, 0x1111, 0x2222, 0x3333]),
        ("ecl", [0x3210, 0x3211, 0x3222, 0x3333]),
        ("ecr", [0x0000, 0x1110, 0x2210, 0x3210]),
        ("rc16", [0x1010, 0x3232, 0x1010, 0x3232]),
    ]);
    let (result, sources @ [low, high, selector]) = d.result_and_sources(WORD, [WORD; 3])?;
    Ok(Op::plain(move |step| {
        let (values, _) = step.compute(sources, |[low, high, selector]| {
            let selector = mode.map_or(selector, |table| table[selector as usize % 4]);
            let bytes = (high << 32 | low).to_le_bytes();
            let pick = |code: u64| match bytes[code as usize % 8] {
                byte if code & 8 == 0 => byte,
                byte => (byte as i8 >> 7) as u8,
            };
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| pick(selector >> shift))).into()
        });
        // As when packing with `mov`, one source may be filler.
        step.write(
            result,
            &values,
            (step.defined(low) | step.defined(high)) & step.defined(selector),
        );
        Ok(())
    }))
}
