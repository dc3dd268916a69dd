//! Reads one instruction. A modifier or an operand that nothing asks for makes it unknown, so no
//! variant of an instruction is ever run as if it were another.

use std::slice;

use crate::fault::{Fault, Result, ensure, fault};
use crate::flights::Uses;
use crate::format::{Format, Rounding};
use crate::kernel::Op;
use crate::memory::Space;
use crate::names::Names;
use crate::syntax::{Operand, Reach, Target};
use crate::types::Type;
use crate::warp::{Address, Condition, Slot};

pub struct Decoder<'a, 'b> {
    pub names: &'b mut Names<'a>,
    pub target: Target,
    /// Kept only for a target that has `wgmma`.
    pub uses: Uses,
    modifiers: Vec<&'a str>,
    operands: slice::Iter<'b, Operand<'a>>,
}

/// Whether a register must be as wide as its type. Loads, stores and conversions take wider ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    Exact,
    Loose,
}

pub fn unknown() -> Fault {
    fault!(UnknownInstruction, "this form is not one that the emulator knows")
}

/// Refuses a combination of modifiers that the ISA does not have.
pub fn only_if(exists: bool) -> Result<()> {
    if exists { Ok(()) } else { Err(unknown()) }
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn new(
        names: &'b mut Names<'a>,
        target: Target,
        modifiers: Vec<&'a str>,
        operands: &'b [Operand<'a>],
    ) -> Self {
        Self { names, target, uses: Uses::default(), modifiers, operands: operands.iter() }
    }

    pub fn finish(self) -> Result<Uses> {
        let left = self.modifiers.join(".");
        ensure!(left.is_empty(), UnknownInstruction, "`.{left}` is not known here");
        ensure!(self.operands_left() == 0, UnknownInstruction, "it has too many operands");
        Ok(self.uses)
    }

    pub fn needs(&self, capability: u32) -> Result<()> {
        ensure!(self.target.capability >= capability, Architecture, "it needs sm_{capability}");
        Ok(())
    }

    /// For a feature of some families alone, which `sm_120a` has and `sm_120` lacks.
    pub fn needs_family(&self, majors: &[u32]) -> Result<()> {
        let Target { capability, reach } = self.target;
        let has = reach != Reach::Later && majors.contains(&(capability / 10));
        ensure!(has, Architecture, "it needs a specific target such as sm_{}0a", majors[0]);
        Ok(())
    }

    /// For an instruction that synchronises more finely than a whole block or a whole warp.
    pub fn needs_views(&mut self) {
        self.names.layout.needs_views = true;
    }

    fn keeps_uses(&self) -> bool {
        self.target.capability == 90 && self.target.reach == Reach::Exact
    }

    /// A register, a special register, or a variable's address.
    fn value(&mut self, name: &'a str, bits: u32) -> Result<Slot> {
        if self.keeps_uses() {
            self.uses.reads.extend(self.names.register(name));
        }
        self.names.value(name, bits)
    }

    /// Takes the first modifier that `read` understands.
    pub fn modifier<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut modifiers = self.modifiers.iter().enumerate();
        let (position, value) = modifiers.find_map(|(at, name)| Some((at, read(name)?)))?;
        self.modifiers.remove(position);
        Some(value)
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|name| names.contains(&name).then_some(name))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub fn require(&mut self, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| only_if(self.flag(name)))
    }

    pub fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.modifier(|name| choices.iter().find(|choice| choice.0 == name).map(|choice| choice.1))
    }

    pub fn rounding(&mut self) -> Option<Rounding> {
        use Rounding::{Down, Nearest, Up, Zero};
        self.choose(&[("rn", Nearest), ("rz", Zero), ("rm", Down), ("rp", Up)])
    }

    pub fn space(&mut self) -> Space {
        self.modifier(Space::parse).unwrap_or(Space::Generic)
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.modifier(Type::parse).ok_or_else(unknown)
    }

    pub fn is_float(&self) -> bool {
        self.modifiers.iter().any(|name| Type::parse(name).is_some_and(|ty| ty.format().is_some()))
    }

    pub fn operands_left(&self) -> usize {
        self.operands.len()
    }

    pub fn peek(&self) -> Option<&'b Operand<'a>> {
        self.operands.as_slice().first()
    }

    pub fn operand(&mut self) -> Result<&'b Operand<'a>> {
        self.operands.next().ok_or_else(|| fault!(Malformed, "an operand is missing"))
    }

    pub fn read(&mut self, operand: &Operand<'a>, ty: Type, fit: Fit) -> Result<Slot> {
        let float = |value: f64| match ty.format() {
            Some(format @ (Format::F32 | Format::F64)) => {
                Ok(format.encode(value, Rounding::Nearest))
            }
            _ => Err(fault!(Malformed, "{value} is not of the instruction's type")),
        };
        let code = match *operand {
            Operand::Name(name) => return fitted(self.value(name, ty.width())?, ty, fit),
            Operand::Integer(value) if ty == Type::PREDICATE => u64::from(value != 0),
            Operand::Integer(value) if ty.format().is_none() => value,
            Operand::Single(code) if ty.width() == 32 => code.into(),
            Operand::Single(code) => float(f32::from_bits(code).into())?,
            Operand::Double(value) if ty.width() == 64 => value.to_bits(),
            Operand::Double(value) => float(value)?,
            _ => return Err(fault!(Malformed, "{operand:?} is not a value of this type")),
        };
        Ok(self.names.constant(code, ty.width()))
    }

    pub fn written(&mut self, operand: &Operand<'a>, ty: Type, fit: Fit) -> Result<Slot> {
        let slot = match *operand {
            Operand::Name("_") => Some(self.names.fresh(ty.width())),
            Operand::Name(name) => self.names.register(name),
            _ => None,
        };
        if self.keeps_uses() {
            self.uses.writes.extend(slot);
        }
        fitted(slot.ok_or_else(|| fault!(Malformed, "{operand:?} is not a register"))?, ty, fit)
    }

    pub fn source(&mut self, ty: Type) -> Result<Slot> {
        let operand = self.operand()?;
        self.read(operand, ty, Fit::Exact)
    }

    pub fn destination(&mut self, ty: Type) -> Result<Slot> {
        let operand = self.operand()?;
        self.written(operand, ty, Fit::Exact)
    }

    /// `d`, or `d|p` with a predicate.
    pub fn destination_pair(&mut self, ty: Type) -> Result<(Slot, Option<Slot>)> {
        let Some(Operand::Pair(pair)) = self.peek() else {
            return Ok((self.destination(ty)?, None));
        };
        self.operand()?;
        let second = self.written(&pair[1], Type::PREDICATE, Fit::Exact)?;
        Ok((self.written(&pair[0], ty, Fit::Exact)?, Some(second)))
    }

    /// The elements of a vector of `count`. One needs no braces.
    fn vector(&mut self, count: usize) -> Result<&'b [Operand<'a>]> {
        let elements = match self.operand()? {
            Operand::Vector(elements) => elements,
            alone => slice::from_ref(alone),
        };
        ensure!(elements.len() == count, Malformed, "a vector should have {count} elements");
        Ok(elements)
    }

    pub fn sources(&mut self, count: usize, ty: Type, fit: Fit) -> Result<Vec<Slot>> {
        self.vector(count)?.iter().map(|element| self.read(element, ty, fit)).collect()
    }

    pub fn destinations(&mut self, count: usize, ty: Type, fit: Fit) -> Result<Vec<Slot>> {
        self.vector(count)?.iter().map(|element| self.written(element, ty, fit)).collect()
    }

    pub fn condition(&mut self) -> Result<Condition> {
        let (slot, negated) = match *self.operand()? {
            Operand::Not(name) => {
                (self.read(&Operand::Name(name), Type::PREDICATE, Fit::Exact)?, true)
            }
            ref operand => (self.read(operand, Type::PREDICATE, Fit::Exact)?, false),
        };
        Ok(Condition { slot, negated })
    }

    pub fn immediate(&mut self) -> Result<u64> {
        match *self.operand()? {
            Operand::Integer(value) => Ok(value),
            _ => Err(unknown()),
        }
    }

    pub fn address(&mut self, space: Space) -> Result<Address> {
        let operand = self.operand()?;
        self.address_of(operand, space)
    }

    pub fn address_of(&mut self, operand: &Operand<'a>, space: Space) -> Result<Address> {
        if space == Space::Cluster {
            self.needs(90)?;
        }
        let Operand::Address(base, offset) = operand else {
            return Err(fault!(Malformed, "an address is missing"));
        };
        let base = match **base {
            Operand::Name(name) => self.value(name, 64)?,
            ref constant => self.read(constant, Type::untyped(64), Fit::Exact)?,
        };
        let least = if matches!(space, Space::Generic | Space::Global) { 64 } else { 32 };
        ensure!(base.bits >= least, Malformed, "the address needs {least} bits");
        Ok(Address { base, offset: *offset })
    }

    /// An instruction whose operands are a result and then `N` sources, and whose lanes are independent.
    pub fn lanewise<const N: usize>(
        &mut self,
        result: Type,
        types: [Type; N],
        f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
    ) -> Result<Op> {
        let (result, sources) = self.result_and_sources(result, types)?;
        Ok(Op::map(result, sources, f))
    }

    pub fn result_and_sources<const N: usize>(
        &mut self,
        result: Type,
        types: [Type; N],
    ) -> Result<(Slot, [Slot; N])> {
        let result = self.destination(result)?;
        let mut sources = [result; N];
        for (slot, ty) in sources.iter_mut().zip(types) {
            *slot = self.source(ty)?;
        }
        Ok((result, sources))
    }
}

fn fitted(slot: Slot, ty: Type, fit: Fit) -> Result<Slot> {
    let found = slot.bits;
    let wanted = ty.width();
    let fits = found == wanted || fit == Fit::Loose && found > wanted;
    ensure!(fits, Malformed, "a register has {found} bits where {wanted} are wanted");
    Ok(slot)
}
