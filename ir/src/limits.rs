//! How large a graph may be. The limits lie far above real models, and keep a few lines of input
//! from taking all the time or memory that there is. `docs/limits.md` lists them.

use crate::{Atom, Graph, Size, Value};

type Result<T = ()> = std::result::Result<T, String>;

const MOST_NODES: usize = 1 << 20;
/// NumPy's limit too.
const MOST_AXES: usize = 64;
/// The terms and factors of one size, once it is multiplied out.
const MOST_PARTS: usize = 1 << 14;
/// Quotients, minima and maxima, one inside another.
const DEEPEST_SIZE: usize = 128;

impl Graph {
    /// Readers call this on each node that they add, so that they stop at the first that is too large.
    pub fn check_limits(&self, value: Value) -> Result {
        let node = self.node(value);
        let name = &node.name;
        let rank = node.ty.rank();
        if value.index() >= MOST_NODES {
            return Err(format!(
                "a graph may have {MOST_NODES} nodes, but this has more; split it"
            ));
        }
        if rank > MOST_AXES {
            return Err(format!(
                "`{name}` has {rank} axes, but a value may have {MOST_AXES}; merge some of them"
            ));
        }
        node.ty.shape.iter().try_for_each(check_size)?;
        checked_count(&node.ty.shape).map(drop)
    }
}

pub(crate) fn check_size(size: &Size) -> Result {
    parts(size, 0).map(drop)
}

/// Fails before it multiplies, since each product can double the terms.
pub(crate) fn checked_product(a: &Size, b: &Size) -> Result<Size> {
    let at_most = parts(a, 0)? * b.terms().len() + parts(b, 0)? * a.terms().len();
    if at_most > 2 * MOST_PARTS { Err(too_long()) } else { Ok(a * b) }
}

/// The number of elements in `shape`. An empty axis does not excuse the others, which passes
/// multiply without it.
pub(crate) fn checked_count(shape: &[Size]) -> Result<Size> {
    let mut filled = shape.iter().filter(|size| **size != 0);
    let count = filled.try_fold(1.into(), |count, size| checked_product(&count, size))?;
    Ok(if shape.iter().any(|size| *size == 0) { 0.into() } else { count })
}

fn parts(size: &Size, depth: usize) -> Result<usize> {
    if depth > DEEPEST_SIZE {
        return Err(format!(
            "a size nests `/`, `min` and `max` more than {DEEPEST_SIZE} deep; simplify it, or fix its symbols"
        ));
    }
    let mut total = size.terms().len();
    for atom in size.terms().iter().flat_map(|term| &term.factors) {
        total += match atom {
            Atom::Symbol(_) => 1,
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Max(a, b) | Atom::Broadcast(a, b) => {
                parts(a, depth + 1)? + parts(b, depth + 1)?
            }
        };
        if total > MOST_PARTS {
            return Err(too_long());
        }
    }
    Ok(total)
}

fn too_long() -> String {
    format!(
        "a size has more than {MOST_PARTS} terms and factors once it is multiplied out; simplify it, or fix its symbols"
    )
}
