//! Prints kernels, for `--emit kernel`.

use std::fmt::{self, Debug, Display, Formatter};

use itertools::Itertools;

use super::{Instruction, Kernel, Reg, Statement, Ty, Var};

fn lower(word: impl Debug) -> String {
    format!("{word:?}").to_lowercase()
}

fn masked(mask: &Option<Reg>) -> String {
    mask.map_or(String::new(), |mask| format!(" where {mask}"))
}

fn applied(op: impl Debug, operands: &[Reg]) -> String {
    format!("{} {}", lower(op), operands.iter().join(", ")).trim_end().into()
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel {} {{", self.name)?;
        self.block(f, &self.body, "  ")?;
        writeln!(f, "}}")
    }
}

impl Kernel {
    fn block(&self, f: &mut Formatter<'_>, statements: &[Statement], indent: &str) -> fmt::Result {
        let deeper = format!("{indent}  ");
        for statement in statements {
            f.write_str(indent)?;
            match statement {
                Statement::Let(reg, instruction) => {
                    let ty = self.registers[reg.0];
                    writeln!(f, "{reg}: {ty} = {}", describe(instruction, ty))
                }
                Statement::Assign(var, value) => writeln!(f, "{var} <- {value}"),
                Statement::Store { address, value, mask } => {
                    writeln!(f, "store {value} to {address}{}", masked(mask))
                }
                Statement::Stream { address, value } => writeln!(f, "stream {value} to {address}"),
                Statement::Gpu(effect, operands) => writeln!(f, "{}", applied(effect, operands)),
                Statement::Fence => writeln!(f, "fence"),
                Statement::Prefetch(address) => writeln!(f, "prefetch {address}"),
                Statement::Loop { counter, start, end, step, body } => {
                    writeln!(f, "for {counter} in {start}..{end} by {step} {{")?;
                    self.block(f, body, &deeper)?;
                    writeln!(f, "{indent}}}")
                }
                Statement::If { condition, then, otherwise } => {
                    writeln!(f, "if {condition} {{")?;
                    self.block(f, then, &deeper)?;
                    if !otherwise.is_empty() {
                        writeln!(f, "{indent}}} else {{")?;
                        self.block(f, otherwise, &deeper)?;
                    }
                    writeln!(f, "{indent}}}")
                }
            }?;
        }
        Ok(())
    }
}

fn describe(instruction: &Instruction, ty: Ty) -> String {
    match instruction {
        Instruction::Argument(argument) => lower(argument),
        Instruction::Constant(bits) if ty.scalar.is_float() => {
            format!("{:?}", f64::from_bits(*bits))
        }
        Instruction::Constant(bits) => (*bits as i64).to_string(),
        Instruction::Lanes => "lanes".into(),
        Instruction::Splat(x) => format!("splat {x}"),
        Instruction::Extract(x, lane) => format!("{x}[{lane}]"),
        Instruction::Shuffle(a, b, lanes) => format!("shuffle {a}, {b}, {lanes:?}"),
        Instruction::Any(x) => format!("any {x}"),
        Instruction::Unary(op, x) => format!("{} {x}", lower(op)),
        Instruction::Binary(op, a, b) => format!("{} {a}, {b}", lower(op)),
        Instruction::Compare(op, a, b) => format!("{} {a}, {b}", lower(op)),
        Instruction::Fma(a, b, c) => format!("fma {a}, {b}, {c}"),
        Instruction::Dot(kind, a, b, c) => format!("dot_{kind} {a}, {b}, {c}"),
        Instruction::Select(condition, a, b) => format!("select {condition}, {a}, {b}"),
        Instruction::Convert(conversion, x) => format!("convert.{} {x}", lower(conversion)),
        Instruction::Element { base, index, of } => {
            format!("element.{} {base}, {index}", lower(of))
        }
        Instruction::Load { address, mask } => format!("load {address}{}", masked(mask)),
        Instruction::Gpu(op, operands) => applied(op, operands),
        Instruction::Read(var) => var.to_string(),
    }
}

impl Display for Ty {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&lower(self.scalar))?;
        if self.lanes > 1 { write!(f, "x{}", self.lanes) } else { Ok(()) }
    }
}

impl Display for Reg {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl Display for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "${}", self.0)
    }
}
