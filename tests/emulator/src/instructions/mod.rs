//! The meaning of each instruction: a function that reads its modifiers and operands, and returns what
//! a warp does to run it.

mod access;
mod bits;
mod collective;
mod compare;
mod convert;
mod descriptor;
mod float;
mod integer;
mod matrix;
mod mbarrier;
mod movement;
mod tensor;
mod warpgroup;

pub use warpgroup::Operands;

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
        "mapa" => movement::map_address(d),
        "ld" => access::load(d),
        "st" => access::store(d),
        "atom" | "red" => access::atomic(name, d),
        "cp" => {
            d.require(&["async"])?;
            match d.one_of(&["bulk", "mbarrier"]) {
                Some("bulk") => tensor::decode(d),
                Some(_) => mbarrier::arrive_after_copies(d),
                None => access::copy(d),
            }
        }
        "prefetch" if d.flag("tensormap") => tensor::prefetch(d),
        "prefetch" => access::prefetch(d),
        "mbarrier" => mbarrier::decode(d),
        "fence" => mbarrier::fence(d),
        "barrier" if d.flag("cluster") => collective::cluster_barrier(d),
        "bar" | "barrier" => collective::barrier(d),
        "elect" => collective::elect(d),
        "shfl" => collective::shuffle(d),
        "vote" => collective::vote(d),
        "redux" => collective::reduce(d),
        "activemask" => collective::active_mask(d),
        "ldmatrix" => matrix::load(d),
        "stmatrix" => matrix::store(d),
        "mma" => matrix::multiply(d),
        "wgmma" => warpgroup::decode(d),
        "setmaxnreg" => warpgroup::set_registers(d),
        "bra" => branch(d),
        "ret" | "exit" => Ok(Op::Exit),
        "trap" => Ok(Op::Trap),
        _ => Err(fault!(UnknownInstruction, "`{name}`")),
    }
}

fn branch(d: &mut Decoder) -> Result<Op> {
    let uniform = d.flag("uni");
    let Operand::Name(label) = d.operand()? else { return Err(unknown()) };
    let target = d.names.label(label).ok_or_else(|| fault!(Malformed, "no label is `{label}`"))?;
    Ok(Op::Branch { target, uniform })
}
