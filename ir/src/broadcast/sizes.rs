//! The size that two sizes broadcast to, and whether one of them can stretch at all.

use itertools::Itertools;
use num_integer::gcd;

use crate::{Atom, Size, Term};

impl Size {
    /// This size, or `other` in a call where this one is 1. That the two are equal unless one is 1
    /// is for the op to check.
    ///
    /// ```
    /// # use opweld_ir::Size;
    /// let n = Size::symbol("n");
    /// assert_eq!(n.broadcast(Size::symbol("m")).to_string(), "broadcast(m, n)");
    /// assert_eq!(n.broadcast(3), 3);
    /// assert_eq!(n.broadcast(n.minimum(512)), n);
    /// ```
    pub fn broadcast(&self, other: impl Into<Size>) -> Size {
        let other = other.into();
        let candidates = [self.candidates(), other.candidates()].concat();
        let mut needed: Vec<&Size> = Vec::new();
        for size in candidates.into_iter().sorted_by(|a, b| a.complexity().cmp(&b.complexity())) {
            // A size that never stretches to another speaks for both.
            if needed.iter().all(|earlier| earlier.may_stretch_to(size)) {
                needed.retain(|earlier| size.may_stretch_to(earlier));
                needed.push(size);
            }
        }
        let nested = needed.into_iter().cloned().reduce(|a, b| Atom::Broadcast(a, b).into());
        nested.expect("the first candidate is needed, or one that speaks for it")
    }

    /// False only if this size is sure not to be 1 in any call where `other` is something else.
    pub fn may_stretch_to(&self, other: &Size) -> bool {
        let common_factor = self.terms().iter().fold(0, |all, term| gcd(all, term.coefficient));
        if self == other || common_factor != 1 || (self - 2).is_never_negative() {
            return false;
        }
        let ones = self.symbols_that_are_one_with_it();
        other.substitute(&|symbol| ones.contains(&symbol).then(|| 1.into())) != 1
    }

    /// Orders the spellings of one size, from the one that simplifies best.
    pub fn complexity(&self) -> impl Ord {
        (self.symbols().len(), self.terms().len(), self)
    }

    /// The sizes that this one is the broadcast of.
    fn candidates(&self) -> Vec<&Size> {
        match self.terms() {
            [Term { factors, coefficient: 1 }] if let [Atom::Broadcast(a, b)] = &factors[..] => {
                [a.candidates(), b.candidates()].concat()
            }
            _ => vec![self],
        }
    }

    fn symbols_that_are_one_with_it(&self) -> Vec<&str> {
        let [Term { factors, coefficient: 1 }] = self.terms() else { return Vec::new() };
        if !factors.iter().all(Atom::is_never_negative) {
            return Vec::new();
        }
        let mut symbols = Vec::new();
        for factor in factors {
            let ones = match factor {
                Atom::Symbol(name) => {
                    symbols.push(&**name);
                    continue;
                }
                Atom::Min(bound, size) | Atom::Min(size, bound)
                    if bound.as_constant().is_some_and(|bound| bound > 1) =>
                {
                    vec![size]
                }
                Atom::Broadcast(a, b) => vec![a, b],
                _ => Vec::new(),
            };
            symbols.extend(ones.into_iter().flat_map(Size::symbols_that_are_one_with_it));
        }
        symbols
    }
}
