//! Symbolic sizes: integer polynomials in a canonical form, so that equal sizes compare equal.

use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use itertools::Itertools;

use crate::Symbol;

/// An integer expression over symbols, which stand for numbers that are never negative.
///
/// ```
/// # use opweld_ir::Size;
/// let n = Size::symbol("n");
/// assert_eq!((&n * 6 + 7).floor_div(3), &n * 2 + 2);
/// ```
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(Arc<[Term]>);

/// A coefficient times a sorted list of factors.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub factors: Vec<Atom>,
    pub coefficient: i64,
}

/// A factor that polynomial arithmetic cannot look into.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Atom {
    Symbol(Symbol),
    Div(Size, Size),
    Min(Size, Size),
    Max(Size, Size),
    /// The first, or the second if that is 1.
    Broadcast(Size, Size),
}

impl Size {
    /// The symbol for any number of leading axes, flattened.
    pub const ELLIPSIS: &str = "...";

    /// Starts the names that a launch plan defines. Unlike other symbols, they may be negative.
    pub const DEFINED: &str = "opweld.size";

    /// A size that each call gives, through an input that has an axis of just that size.
    pub fn symbol(name: &str) -> Self {
        Atom::Symbol(Symbol::new(name)).into()
    }

    /// The number, if the size depends on no symbol.
    pub fn as_constant(&self) -> Option<i64> {
        match &*self.0 {
            [] => Some(0),
            [term] if term.factors.is_empty() => Some(term.coefficient),
            _ => None,
        }
    }

    /// The name, if the size is one symbol and nothing more.
    pub fn as_symbol(&self) -> Option<&str> {
        match &*self.0 {
            [Term { factors, coefficient: 1 }] => match &factors[..] {
                [Atom::Symbol(name)] => Some(name),
                _ => None,
            },
            _ => None,
        }
    }

    /// The quotient rounded down. A divisor below one counts as one.
    pub fn floor_div(&self, divisor: impl Into<Size>) -> Size {
        let divisor = divisor.into();
        match (self.as_constant(), divisor.as_constant()) {
            (_, Some(..=1)) | (Some(0), _) => self.clone(),
            (Some(a), Some(b)) => a.div_euclid(b).into(),
            (_, Some(known)) => {
                // The constant under the division is kept in `0..known`. So a strided window's
                // `(n - 1) / 2 + 1` is `(n + 1) / 2`: one factor, and plainly never negative.
                let constant = self.constant_term();
                let (quotient, rest) = (self - constant).div_rem(&divisor);
                let quotient = quotient + constant.div_euclid(known);
                if rest == 0 {
                    return quotient;
                }
                quotient + Size::from(Atom::Div(rest + constant.rem_euclid(known), divisor))
            }
            _ => Atom::Div(self.clone(), divisor).into(),
        }
    }

    /// The quotient by a positive divisor, rounded up.
    pub fn ceil_div(&self, divisor: impl Into<Size>) -> Size {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    /// A condition, as a size: 1 where this is above `limit`, and otherwise 0. It is a constant
    /// wherever that can be decided.
    pub fn exceeds(&self, limit: impl Into<Size>) -> Size {
        (self - limit.into()).maximum(0).minimum(1)
    }

    /// The opposite of [`Self::exceeds`].
    pub fn at_most(&self, limit: impl Into<Size>) -> Size {
        (limit.into() + 1).exceeds(self)
    }

    pub fn minimum(&self, other: impl Into<Size>) -> Size {
        self.extreme(other.into(), Atom::Min, |low, _| low)
    }

    pub fn maximum(&self, other: impl Into<Size>) -> Size {
        self.extreme(other.into(), Atom::Max, |_, high| high)
    }

    fn extreme(&self, b: Size, atom: fn(Size, Size) -> Atom, pick: fn(Size, Size) -> Size) -> Size {
        let a = self.clone();
        if (&b - &a).is_never_negative() {
            pick(a, b)
        } else if (&a - &b).is_never_negative() {
            pick(b, a)
        } else if a < b {
            atom(a, b).into()
        } else {
            atom(b, a).into()
        }
    }

    /// Graded order, so that long division ends.
    fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let merged = terms
            .into_iter()
            .sorted_by(|a, b| b.factors.len().cmp(&a.factors.len()).then(a.factors.cmp(&b.factors)))
            .coalesce(|a, b| {
                if a.factors == b.factors {
                    Ok(Term { coefficient: a.coefficient.saturating_add(b.coefficient), ..a })
                } else {
                    Err((a, b))
                }
            });
        Self(merged.filter(|term| term.coefficient != 0).collect())
    }
}

/// The algebra that opweld's own crates build on.
impl Size {
    /// The compiler's own symbols, for threads and loop variables, have names that no graph's may.
    pub fn is_reserved(symbol: &str) -> bool {
        symbol.starts_with("opweld.")
    }

    pub fn terms(&self) -> &[Term] {
        &self.0
    }

    /// The term that has no symbol.
    pub fn constant_term(&self) -> i64 {
        self.0.iter().find(|term| term.factors.is_empty()).map_or(0, |term| term.coefficient)
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Size {
        sizes.into_iter().fold(1.into(), |product, size| product * size)
    }

    /// Polynomial long division: `self == quotient * divisor + rest`.
    pub fn div_rem(&self, divisor: &Size) -> (Size, Size) {
        let mut quotient = Size::default();
        let mut rest = self.clone();
        let Some(lead) = divisor.0.first() else { return (quotient, rest) };
        while !rest.overflowed() && !divisor.overflowed() {
            let step = Size::from_terms(rest.0.iter().filter_map(|term| term.divided_by(lead)));
            if step == 0 {
                break;
            }
            rest = rest - &step * divisor;
            quotient = quotient + step;
        }
        (quotient, rest)
    }

    /// The polynomial that gives `self` when multiplied by `divisor`, if there is one.
    pub fn exact_div(&self, divisor: impl Into<Size>) -> Option<Size> {
        let divisor = divisor.into();
        let (quotient, rest) = self.div_rem(&divisor);
        (rest == 0 && divisor != 0).then_some(quotient)
    }

    /// True only if that can be proved for all values of the symbols.
    pub fn is_never_negative(&self) -> bool {
        let plain =
            |term: &Term| term.coefficient > 0 && term.factors.iter().all(Atom::is_never_negative);
        if self.0.iter().all(plain) {
            return true;
        }
        // A min or max equals one of its operands and bounds both, so split on the first.
        let split = self.0.iter().find_map(|term| match &term.factors[..] {
            [Atom::Min(a, b)] => Some((term, a, b, term.coefficient < 0)),
            [Atom::Max(a, b)] => Some((term, a, b, term.coefficient > 0)),
            _ => None,
        });
        const MOST_TERMS: usize = 8;
        split.filter(|_| self.0.len() <= MOST_TERMS).is_some_and(|(term, a, b, either)| {
            let others = self - Size::from_terms([term.clone()]);
            let holds = |operand: &Size| (&others + operand * term.coefficient).is_never_negative();
            if either { holds(a) || holds(b) } else { holds(a) && holds(b) }
        })
    }

    /// Whether a coefficient saturated, which leaves the expression meaningless.
    pub fn overflowed(&self) -> bool {
        self.0.iter().any(|term| term.coefficient.unsigned_abs() >= 1 << 62)
    }

    /// Every mention of a symbol, repeats included.
    pub fn symbols(&self) -> Vec<&str> {
        self.hinted_symbols().into_iter().map(|symbol| &**symbol).collect()
    }

    /// The same, with their hints.
    pub fn hinted_symbols(&self) -> Vec<&Symbol> {
        let atoms = self.0.iter().flat_map(|term| &term.factors);
        atoms
            .flat_map(|atom| match atom {
                Atom::Symbol(symbol) => vec![symbol],
                Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) | Atom::Broadcast(a, b) => {
                    [a.hinted_symbols(), b.hinted_symbols()].concat()
                }
            })
            .collect()
    }

    /// Replaces each symbol that `value` knows.
    pub fn substitute(&self, value: &dyn Fn(&str) -> Option<Size>) -> Size {
        self.map_atoms(|atom| match atom {
            Atom::Symbol(name) => value(name).unwrap_or_else(|| atom.clone().into()),
            Atom::Div(a, b) => a.substitute(value).floor_div(b.substitute(value)),
            Atom::Min(a, b) => a.substitute(value).minimum(b.substitute(value)),
            Atom::Max(a, b) => a.substitute(value).maximum(b.substitute(value)),
            Atom::Broadcast(a, b) => a.substitute(value).broadcast(b.substitute(value)),
        })
    }

    /// The same polynomial, of what `change` makes of each factor.
    pub fn map_atoms(&self, mut change: impl FnMut(&Atom) -> Size) -> Size {
        let mut sum = Size::default();
        for Term { factors, coefficient } in &*self.0 {
            let factors = factors.iter().map(&mut change);
            sum = sum + factors.fold(Size::from(*coefficient), |product, factor| product * factor);
        }
        sum
    }

    /// `None` on overflow or for an unknown symbol.
    pub fn evaluate(&self, value: &dyn Fn(&str) -> Option<i64>) -> Option<i64> {
        self.evaluate_with(&|symbol| value(symbol))
    }

    /// What it is with each symbol at its [hint](crate::Graph::with_hints), for estimates of cost.
    pub fn expected(&self) -> f64 {
        self.evaluate_with(&|symbol| Some(symbol.expected())).unwrap_or(i64::MAX).max(0) as f64
    }

    /// The same, if every symbol in it has been given a hint.
    pub fn hinted(&self) -> Option<i64> {
        self.evaluate_with(&|symbol| symbol.hint)
    }

    fn evaluate_with(&self, value: &dyn Fn(&Symbol) -> Option<i64>) -> Option<i64> {
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(name) => value(name),
            Atom::Div(a, b) => {
                Some(a.evaluate_with(value)?.div_euclid(b.evaluate_with(value)?.max(1)))
            }
            Atom::Min(a, b) => Some(a.evaluate_with(value)?.min(b.evaluate_with(value)?)),
            Atom::Max(a, b) => Some(a.evaluate_with(value)?.max(b.evaluate_with(value)?)),
            Atom::Broadcast(a, b) => match a.evaluate_with(value)? {
                1 => b.evaluate_with(value),
                size => Some(size),
            },
        };
        self.0.iter().try_fold(0i64, |sum, term| {
            let mut factors = term.factors.iter();
            sum.checked_add(
                factors.try_fold(term.coefficient, |product, factor| {
                    product.checked_mul(atom(factor)?)
                })?,
            )
        })
    }
}

impl Term {
    fn divided_by(&self, divisor: &Term) -> Option<Term> {
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        if self.coefficient.checked_rem(divisor.coefficient)? == 0 {
            Some(Term { factors, coefficient: self.coefficient / divisor.coefficient })
        } else {
            None
        }
    }
}

impl Atom {
    pub(crate) fn is_never_negative(&self) -> bool {
        match self {
            Self::Symbol(name) => !name.starts_with(Size::DEFINED),
            Self::Div(a, _) => a.is_never_negative(),
            Self::Min(a, b) | Self::Broadcast(a, b) => {
                a.is_never_negative() && b.is_never_negative()
            }
            Self::Max(a, b) => a.is_never_negative() || b.is_never_negative(),
        }
    }
}

impl From<i64> for Size {
    fn from(coefficient: i64) -> Self {
        Self::from_terms([Term { factors: Vec::new(), coefficient }])
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Self {
        size.clone()
    }
}

impl From<Atom> for Size {
    fn from(atom: Atom) -> Self {
        Self([Term { factors: vec![atom], coefficient: 1 }].into())
    }
}

impl PartialEq<i64> for Size {
    fn eq(&self, other: &i64) -> bool {
        self.as_constant() == Some(*other)
    }
}

fn sum(a: &Size, b: &Size) -> Size {
    Size::from_terms(a.0.iter().chain(&*b.0).cloned())
}

fn difference(a: &Size, b: &Size) -> Size {
    sum(a, &-b)
}

fn product(a: &Size, b: &Size) -> Size {
    Size::from_terms(a.0.iter().cartesian_product(&*b.0).map(|(a, b)| Term {
        factors: a.factors.iter().merge(&b.factors).cloned().collect(),
        coefficient: a.coefficient.saturating_mul(b.coefficient),
    }))
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident),*) => {$(
        impl<T: Into<Size>> $trait<T> for &Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                $function(self, &other.into())
            }
        }
        impl<T: Into<Size>> $trait<T> for Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                $function(&self, &other.into())
            }
        }
    )*};
}

operators!(Add add sum, Sub sub difference, Mul mul product);

impl Neg for &Size {
    type Output = Size;
    fn neg(self) -> Size {
        self * -1
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("0");
        }
        for (position, Term { factors, coefficient }) in self.0.iter().enumerate() {
            f.write_str(match (position, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = coefficient.unsigned_abs();
            let number = if magnitude != 1 || factors.is_empty() {
                Some(magnitude.to_string())
            } else {
                None
            };
            f.write_str(&number.into_iter().chain(factors.iter().map(Atom::to_string)).join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operand = |size: &Size| {
            let is_atom =
                matches!(size.terms(), [Term { factors, coefficient: 1 }] if factors.len() == 1);
            if is_atom || size.as_constant().is_some() {
                size.to_string()
            } else {
                format!("({size})")
            }
        };
        match self {
            Self::Symbol(name) if &**name == Size::ELLIPSIS => f.write_str(name),
            Self::Symbol(name) => f.write_str(&crate::text::identifier(name)),
            Self::Div(a, b) => write!(f, "({} / {})", operand(a), operand(b)),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
            Self::Broadcast(a, b) => write!(f, "broadcast({a}, {b})"),
        }
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
