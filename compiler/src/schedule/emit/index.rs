//! Indices as polynomials over loop variables.
//!
//! Views compose by substitution, and the divisions that reshapes bring cancel, or resolve through
//! the variables' bounds. What is left shows whether an access is contiguous across the lanes.

use itertools::Itertools;
use num_integer::gcd;
use opweld_ir::kernel::{Argument, Scalar, Val};
use opweld_ir::{Atom, Size, Term};

use super::emitter::Emitter;
use crate::analysis::access::Load;

/// Starts the name of a loop variable, as no size's name does.
const MARK: &str = "opweld.i";

/// How often an index may mention a symbol before it is computed and named.
const LONGEST_INDEX: usize = 64;

/// A symbol that stands for a value of the kernel, which lies in `0..bound`.
pub(crate) struct Variable<'b> {
    bound: Size,
    value: Spread<'b>,
}

/// How an index varies across the lanes.
#[derive(Clone, Copy)]
pub(crate) enum Spread<'b> {
    Uniform(Val<'b>),
    /// This in the first lane, and one more in each after it.
    Consecutive(Val<'b>),
    /// The same, with this step, which is small enough to shuffle whole vectors by.
    Strided(Val<'b>, i64),
    Scattered(Val<'b>),
}

impl<'b> Spread<'b> {
    pub fn of(value: Val<'b>) -> Self {
        if value.lanes() == 1 { Self::Uniform(value) } else { Self::Scattered(value) }
    }

    pub fn plus(self, amount: Val<'b>) -> Self {
        match self {
            Self::Consecutive(first) => Self::Consecutive(first + amount),
            Self::Strided(first, step) => Self::Strided(first + amount, step),
            Self::Uniform(value) | Self::Scattered(value) => Self::of(value + amount),
        }
    }
}

/// An index that is `base + (first + lane) / times`, as in an image that is enlarged.
#[derive(Clone, Copy)]
pub(crate) struct Repeating<'b> {
    pub base: Val<'b>,
    pub first: Val<'b>,
    pub times: i64,
}

impl Variable<'_> {
    pub fn with_value<'c>(&self, value: Val<'c>) -> Variable<'c> {
        Variable { bound: self.bound.clone(), value: Spread::Uniform(value) }
    }
}

fn variable_number(symbol: &str) -> Option<usize> {
    symbol.strip_prefix(MARK)?.parse().ok()
}

fn has_variable(atom: &Atom) -> bool {
    Size::from(atom.clone()).symbols().into_iter().any(|symbol| variable_number(symbol).is_some())
}

/// A term without its variables.
fn stride(term: &Term) -> Size {
    let steady = term.factors.iter().filter(|atom| !has_variable(atom));
    steady.fold(Size::from(term.coefficient), |product, atom| product * Size::from(atom.clone()))
}

/// The terms of `index`, gathered by their factors that have variables: each stride, and those factors.
fn strides(index: &Size) -> Vec<(Size, Vec<Atom>)> {
    let mut strides: Vec<(Size, Vec<Atom>)> = Vec::new();
    for term in index.terms() {
        let variables = term.factors.iter().filter(|atom| has_variable(atom)).cloned().collect();
        match strides.iter_mut().find(|(_, own)| *own == variables) {
            Some((sum, _)) => *sum = &*sum + stride(term),
            None => strides.push((stride(term), variables)),
        }
    }
    strides
}

/// Whether `stride` is never negative, given that `positives` are positive.
fn is_made_of(stride: &Size, positives: &[Size]) -> bool {
    stride.is_never_negative()
        || positives.iter().any(|factor| {
            stride.exact_div(factor).is_some_and(|quotient| is_made_of(&quotient, positives))
        })
}

/// A factor other than one of both `divisor` and the stride of `term`.
fn common_factor(term: &Term, divisor: &Size) -> Option<Size> {
    let number =
        divisor.terms().iter().fold(term.coefficient, |number, own| gcd(number, own.coefficient));
    let symbolic = stride(term).exact_div(term.coefficient)? * number;
    [symbolic, number.into()]
        .into_iter()
        .find(|factor| *factor != 1 && divisor.exact_div(factor).is_some())
}

/// The offset of an element in a row-major array.
pub(crate) fn flatten(index: &[Size], shape: &[Size]) -> Size {
    index
        .iter()
        .zip(shape)
        .fold(Size::default(), |offset, (position, size)| offset * size + position)
}

/// The index into an operand of `shape` that is broadcast to be read at `index`.
pub(crate) fn broadcast(index: &[Size], shape: &[Size]) -> Vec<Size> {
    let index = &index[index.len() - shape.len()..];
    index
        .iter()
        .zip(shape)
        .map(|(position, size)| if *size == 1 { 0.into() } else { position.clone() })
        .collect()
}

impl<'b> Emitter<'b> {
    /// A symbol for `value`, which lies in `0..bound`.
    pub fn name(&self, value: Spread<'b>, bound: &Size) -> Size {
        if *bound == 1 {
            return 0.into();
        }
        let mut variables = self.variables.borrow_mut();
        variables.push(Variable { bound: bound.clone(), value });
        Size::symbol(&format!("{MARK}{}", variables.len() - 1))
    }

    pub fn uniform(&self, value: Val<'b>, bound: &Size) -> Size {
        self.name(Spread::Uniform(value), bound)
    }

    /// The indices from `first` on, one for each lane. Those from `bound` on have to be masked off. So it
    /// is with a bound of one too, where [`Self::name`] would give a single index.
    pub fn consecutive(&self, first: Val<'b>, bound: &Size) -> Size {
        let bound = if *bound == 1 { 2.into() } else { bound.clone() };
        self.name(Spread::Consecutive(first), &bound)
    }

    /// The index of the element at `offset` in a row-major array.
    pub fn unflatten(&self, offset: &Size, shape: &[Size]) -> Vec<Size> {
        let mut index = vec![Size::default(); shape.len()];
        let mut rest = offset.clone();
        // Divisions that do not cancel double in size at each reshape, unless they are given a name.
        if offset.symbols().len() > LONGEST_INDEX {
            rest = self.name(self.spread(offset), &Size::product(shape));
        }
        let Some(first) = shape.iter().position(|size| *size != 1) else { return index };
        for axis in (first + 1..shape.len()).rev() {
            let quotient = self.divide(&rest, &shape[axis]);
            index[axis] = rest - &quotient * &shape[axis];
            rest = quotient;
        }
        index[first] = rest;
        index
    }

    /// The index in `to` of the element at `index` in `from`, which has the same elements in the same
    /// order. Each run of axes is converted by itself, so no other has a division to cancel.
    pub fn reshape(&self, index: &[Size], from: &[Size], to: &[Size]) -> Vec<Size> {
        let mut converted = Vec::new();
        let mut start = 0;
        for end in 1..from.len() {
            let count = Size::product(&from[start..end]);
            let rest = &to[converted.len()..];
            if let Some(len) = (0..=rest.len()).find(|&len| Size::product(&rest[..len]) == count) {
                let offset = flatten(&index[start..end], &from[start..end]);
                converted.extend(self.unflatten(&offset, &rest[..len]));
                start = end;
            }
        }
        let offset = flatten(&index[start..], &from[start..]);
        converted.extend(self.unflatten(&offset, &to[converted.len()..]));
        converted
    }

    /// Rounds down. The divisor is an axis of a tensor that has elements, so it is positive.
    pub fn divide(&self, index: &Size, divisor: &Size) -> Size {
        let (quotient, rest) = index.div_rem(divisor);
        if self.lies_below(&rest, divisor) {
            return quotient;
        }
        // (a g + b) / (d g) = a / d if b is below g, which frees the quotient of the variables in b.
        let coarser =
            rest.terms().iter().filter_map(|term| common_factor(term, divisor)).find_map(|unit| {
                let (units, within) = rest.div_rem(&unit);
                self.lies_below(&within, &unit).then_some((units, divisor.exact_div(unit)?))
            });
        quotient
            + coarser.map_or_else(
                || rest.floor_div(divisor),
                |(units, divisor)| self.divide(&units, &divisor),
            )
    }

    /// True only if the index is sure to be in `0..limit`.
    pub fn lies_below(&self, index: &Size, limit: &Size) -> bool {
        self.is_never_negative(index)
            && self
                .greatest(index)
                .is_some_and(|greatest| (limit - greatest - 1).is_never_negative())
    }

    /// It proves more than a size alone can. An axis such as `n - 2` has no sign of its own, but it is
    /// positive wherever a variable runs over it, and so is a stride that is made of such axes.
    fn is_never_negative(&self, index: &Size) -> bool {
        if index.is_never_negative() {
            return true;
        }
        let bounds = self.bounds_in(index);
        let is_counter = |atom: &Atom| match atom {
            Atom::Div(dividend, _) => self.is_never_negative(dividend),
            _ => Size::from(atom.clone()).is_never_negative(),
        };
        strides(index).iter().all(|(stride, variables)| {
            is_made_of(stride, &bounds) && variables.iter().all(is_counter)
        })
    }

    /// The symbolic bounds of the variables that `index` mentions.
    fn bounds_in(&self, index: &Size) -> Vec<Size> {
        let variables = self.variables.borrow();
        let numbers = index.symbols().into_iter().filter_map(variable_number).unique();
        let bounds = numbers.map(|number| variables[number].bound.clone());
        bounds.filter(|bound| bound.as_constant().is_none()).collect()
    }

    /// For an index that is consecutive across the lanes: true only if it starts at a multiple of them.
    pub fn is_aligned(&self, index: &Size) -> bool {
        index.div_rem(&(self.lanes as i64).into()).1.as_symbol().is_some()
    }

    fn greatest(&self, index: &Size) -> Option<Size> {
        let of_atom = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => {
                Some(&self.variables.borrow()[variable_number(symbol)?].bound - 1)
            }
            Atom::Div(a, b) if self.is_never_negative(a) => {
                let greatest = self.greatest(a)?;
                // Below `n * b`, a quotient is below `n`, which a symbolic `b` would hide.
                let count = (&greatest + 1).exact_div(b);
                Some(count.map_or_else(|| greatest.floor_div(b), |count| count - 1))
            }
            _ => None,
        };
        let bounds = self.bounds_in(index);
        let mut greatest = Size::default();
        for (stride, variables) in strides(index) {
            if !variables.is_empty() && !is_made_of(&stride, &bounds) {
                return None;
            }
            let mut factors = variables.iter().map(of_atom);
            greatest = greatest + factors.try_fold(stride, |product, own| Some(product * own?))?;
        }
        Some(greatest)
    }

    /// The value of a size, or of an index that is the same in all lanes.
    pub fn size(&self, size: &Size) -> Val<'b> {
        self.lanes_of(self.spread(size))
    }

    pub fn lanes_of(&self, spread: Spread<'b>) -> Val<'b> {
        match spread {
            Spread::Uniform(value) | Spread::Scattered(value) => value,
            Spread::Consecutive(first) => first + self.b.lane_numbers(Scalar::I64, self.lanes),
            Spread::Strided(first, step) => {
                first + self.b.lane_numbers(Scalar::I64, self.lanes) * step
            }
        }
    }

    /// The least index of any lane and the greatest, if the lanes are evenly spaced and differ.
    pub fn ends_of(&self, spread: Spread<'b>) -> Option<[Val<'b>; 2]> {
        let (first, step) = match spread {
            Spread::Consecutive(first) => (first, 1),
            Spread::Strided(first, step) => (first, step),
            _ => return None,
        };
        let last = first + (self.lanes as i64 - 1) * step;
        Some(if step > 0 { [first, last] } else { [last, first] })
    }

    pub fn spread(&self, index: &Size) -> Spread<'b> {
        // Outer variables are older. Adding them first lets the builder hoist the partial sums.
        let age = |(_, factors): &(Size, Vec<Atom>)| {
            let symbols = Size::product(&factors.iter().cloned().map(Size::from).collect_vec());
            symbols.symbols().into_iter().filter_map(variable_number).max()
        };
        let terms =
            self.products(index).into_iter().sorted_by_cached_key(age).map(|(stride, factors)| {
                let stride = stride
                    .as_constant()
                    .map_or_else(|| self.size(&stride), |known| self.b.index(known));
                let factors = factors.iter().map(|atom| self.spread_of_atom(atom));
                factors.fold(Spread::Uniform(stride), |product, factor| match (product, factor) {
                    (Spread::Uniform(one), _) if one.as_integer() == Some(1) => factor,
                    (Spread::Uniform(step), Spread::Consecutive(first))
                        if let Some(step) = step.as_integer()
                            && matches!(Load::of(step), Load::Strided(_))
                            && !self.b.is_for_gpu() =>
                    {
                        Spread::Strided(first * step, step)
                    }
                    _ => self.combine(product, factor, |a, b| a * b),
                })
            });
        terms.fold(Spread::Uniform(self.b.index(0)), |sum, term| match (sum, term) {
            (Spread::Uniform(a), Spread::Consecutive(b))
            | (Spread::Consecutive(a), Spread::Uniform(b)) => Spread::Consecutive(a + b),
            (Spread::Uniform(a), Spread::Strided(b, step))
            | (Spread::Strided(a, step), Spread::Uniform(b)) => Spread::Strided(a + b, step),
            _ => self.combine(sum, term, |a, b| a + b),
        })
    }

    /// For an index of the form `base + i / times`, with `i` consecutive and `times` a part of the lanes.
    pub fn as_repeating(&self, index: &Size) -> Option<Repeating<'b>> {
        index.terms().iter().find_map(|term| {
            let ([atom @ Atom::Div(counter, times)], 1) = (&term.factors[..], term.coefficient)
            else {
                return None;
            };
            let is_part = |times: &i64| {
                (2..self.lanes as i64).contains(times) && self.lanes as i64 % times == 0
            };
            let times = times.as_constant().filter(is_part)?;
            let penalty = self.penalty.get();
            let spreads = (self.spread(&(index - Size::from(atom.clone()))), self.spread(counter));
            self.penalty.set(penalty);
            match spreads {
                (Spread::Uniform(base), Spread::Consecutive(first)) => {
                    Some(Repeating { base, first, times })
                }
                _ => None,
            }
        })
    }

    /// The terms, each as a stride and the factors that it multiplies. A GPU has no stack to keep a
    /// stride for each, so there the terms with the same variables share one.
    fn products(&self, index: &Size) -> Vec<(Size, Vec<Atom>)> {
        let plain = |term: &Term| (term.coefficient.into(), term.factors.clone());
        if !self.b.is_for_gpu() {
            return index.terms().iter().map(plain).collect();
        }
        let steady = index.terms().iter().filter(|term| !term.factors.iter().any(has_variable));
        let varying = strides(index).into_iter().filter(|(_, variables)| !variables.is_empty());
        steady.map(plain).chain(varying).collect()
    }

    fn spread_of_atom(&self, atom: &Atom) -> Spread<'b> {
        match atom {
            Atom::Symbol(symbol) => match variable_number(symbol) {
                Some(number) => self.variables.borrow()[number].value,
                None => {
                    let position = self.task.symbols.iter().position(|known| **known == **symbol);
                    Spread::Uniform(self.b.argument(Argument::Size(
                        position.expect("a verified graph binds its symbols"),
                    )))
                }
            },
            Atom::Div(a, b) => {
                let divide =
                    if self.is_never_negative(a) { Val::unsigned_div } else { Val::floor_div };
                let quotient = self.combine(self.spread(a), self.spread(b), divide);
                self.penalty.update(|penalty| {
                    penalty + 4 * u32::from(matches!(quotient, Spread::Scattered(_)))
                });
                quotient
            }
            Atom::Min(a, b) => self.combine(self.spread(a), self.spread(b), Val::min),
            Atom::Max(a, b) => self.combine(self.spread(a), self.spread(b), Val::max),
            Atom::Broadcast(a, b) => {
                self.combine(self.spread(a), self.spread(b), |a, b| a.eq(1).select(b, a))
            }
        }
    }

    fn combine(
        &self,
        a: Spread<'b>,
        b: Spread<'b>,
        op: fn(Val<'b>, Val<'b>) -> Val<'b>,
    ) -> Spread<'b> {
        match (a, b) {
            (Spread::Uniform(a), Spread::Uniform(b)) => Spread::Uniform(op(a, b)),
            _ => Spread::Scattered(op(self.lanes_of(a), self.lanes_of(b))),
        }
    }
}

/// A start and an end.
pub(crate) type Range<'b> = (Val<'b>, Val<'b>);
