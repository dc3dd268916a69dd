//! The meaning of each instruction: a function that reads its modifiers and operands, and returns what
//! a warp does to run it.

mod access;
mod bits;
mod collective;
mod compare;
mod convert;
mod float;
mod integer;
mod matrix;
mod movement;

use crate::decoder::{Decoder, unknown};
use crate::fault::{Result, fault};
use crate::kernel::Op;
use crate::syntax::Operand;

pub fn decode(name: &str, d: &mut Decoder) -> Result<Op> {
    match name {
        "add" | "sub" | "mul" | "mad" | "div" | "min" | "max" | "abs" | "neg" if d.is_float() => {
            float::decode(name, d)
        }
        "fma" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" | "copysign" => {
            float::decode(name, d)
        }
        "add" | "sub" | "mul" | "mad" | "div" | "rem" | "min" | "max" | "abs" | "neg" => {
            integer::decode(name, d)
        }
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" => bits::logic(name, d),
        "shl" | "shr" | "shf" => bits::shift(name, d),
        "popc" | "clz" | "brev" | "bfind" => bits::count(name, d),
        "bfe" | "bfi" | "szext" | "bmsk" => bits::field(name, d),
        "prmt" => bits::permute(d),
        "setp" => compare::set_predicate(d),
        "selp" => compare::select(d),
        "testp" => compare::classify(d),
        "cvt" => convert::decode(d),
        "mov" => movement::mov(d),
        "cvta" => movement::convert_address(d),
        "ld" => access::load(d),
        "st" => access::store(d),
        "atom" | "red" => access::atomic(name, d),
        "cp" => access::copy(d),
        "prefetch" => access::prefetch(d),
        "bar" | "barrier" => collective::barrier(d),
        "shfl" => collective::shuffle(d),
        "vote" => collective::vote(d),
        "redux" => collective::reduce(d),
        "activemask" => collective::active_mask(d),
        "ldmatrix" => matrix::load(d),
        "stmatrix" => matrix::store(d),
        "mma" => matrix::multiply(d),
        "bra" => branch(d),
        "ret" | "exit" => Ok(Op::Exit),
        "trap" => Ok(Op::Trap),
        _ => Err(fault!(UnknownInstruction, "`{name}`")),
    }
}

fn branch(d: &mut Decoder) -> Result<Op> {
    let uniform = d.flag("uni");
    let Operand::Name(label) = d.operand()? else { return Err(unknown()) };
    let target =
        d.names.labels.get(label).ok_or_else(|| fault!(Malformed, "no label is `{label}`"))?;
    Ok(Op::Branch { target: *target, uniform })
}
