//! What can be wrong with a graph, and with a call of one.

use std::ops::Range;

use crate::DType;

/// A graph that cannot be read or built.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum GraphError {
    /// The text form is wrong at `span`, a range of bytes that starts at `line` and `column`.
    #[error("{line}:{column}: {message}")]
    #[non_exhaustive]
    Text { message: String, span: Range<usize>, line: usize, column: usize },
    /// The JSON form is malformed.
    #[error("not a JSON graph: {0}")]
    Json(String),
    /// An op does not accept its operands or attributes.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    Op { op: String, message: String },
    /// The inputs and outputs do not make a callable graph.
    #[error("{0}")]
    Signature(String),
    /// There is no room for a constant that is computed from the graph's own.
    #[error("cannot allocate {0} while folding constants; free some memory")]
    Memory(String),
}

/// A call that cannot be carried out.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    #[error("expected {expected}, but found {found}")]
    #[non_exhaustive]
    Inputs { expected: String, found: String },
    #[error("input `{name}`: expected {expected}, but found {found}")]
    #[non_exhaustive]
    Input { name: String, expected: String, found: String },
    /// The memory that the caller gave for an output cannot hold it.
    #[error("output `{name}`: expected {expected}, but found {found}")]
    #[non_exhaustive]
    Output { name: String, expected: String, found: String },
    /// The inputs' sizes break what an op needs of them.
    #[error("`{node}` needs {needs}, but the inputs give {found}")]
    #[non_exhaustive]
    Sizes { node: String, needs: String, found: String },
    /// A gather or a scatter met an index outside `least..len`. The code in an artifact of version 1
    /// does not say which.
    #[error(
        "`{node}`: {} is out of range; the axis has {len} entries, so an index must be at least {least} and below {len}",
        index.map_or("an index".into(), |index| format!("the index {index}"))
    )]
    #[non_exhaustive]
    Index { node: String, index: Option<i64>, least: i64, len: i64 },
    #[error("`{node}`: integer division by zero; give it divisors other than 0")]
    #[non_exhaustive]
    Division { node: String },
    /// An earlier call has failed on a GPU since it was queued, so this one was not.
    #[error("an earlier call failed on the GPU: {0}")]
    Earlier(Box<RunError>),
    /// The caller wanted an output's shape, or gave memory for it, before the call had found that shape.
    #[error("the shape of output `{name}` depends on data; use a call that allocates its outputs")]
    #[non_exhaustive]
    LateShape { name: String },
    /// What was asked does not suit a module's state, or its lack of any.
    #[error("{0}")]
    State(String),
    /// The loops of a call have made [`MOST_TRIPS`](crate::MOST_TRIPS) trips.
    #[error(
        "`{node}`: the call's loops have made {} trips, which is the limit; check what should end this one",
        crate::MOST_TRIPS
    )]
    #[non_exhaustive]
    Trips { node: String },
    /// The caller asked for the call to stop.
    #[error("the call was interrupted")]
    Interrupted,
    /// The data given for a tensor does not fill its shape.
    #[error("a tensor of type {ty} takes {expected} bytes, but found {found}")]
    #[non_exhaustive]
    Data { ty: String, expected: usize, found: usize },
    #[error("cannot allocate {0}; use smaller inputs")]
    Memory(String),
    /// The call would pass the limit that its module has been given, and has taken nothing beyond it.
    #[error(
        "the call needs at least {needed} bytes, but the module's limit is {limit}; use smaller inputs, or raise the limit"
    )]
    #[non_exhaustive]
    MemoryLimit { needed: usize, limit: usize },
    /// The caller asked how much memory a call will need, which turns on its inputs' values.
    #[error(
        "this graph's branches, loops or sizes depend on data, and so does its memory; set a limit instead"
    )]
    UnknownMemory,
    /// The tensors are not where the module is, or a GPU failed.
    #[error("{0}")]
    Device(String),
}

impl RunError {
    pub fn output(name: &str, expected: impl ToString, found: impl ToString) -> Self {
        Self::Output { name: name.into(), expected: expected.to_string(), found: found.to_string() }
    }

    pub fn sizes(node: &str, needs: impl ToString, found: impl ToString) -> Self {
        Self::Sizes { node: node.into(), needs: needs.to_string(), found: found.to_string() }
    }

    pub fn check_limit(needed: usize, limit: Option<usize>) -> Result<(), Self> {
        match limit {
            Some(limit) if needed > limit => Err(Self::MemoryLimit { needed, limit }),
            _ => Ok(()),
        }
    }

    pub fn late_shape(name: &str) -> Self {
        Self::LateShape { name: name.into() }
    }

    pub fn trips(node: &str) -> Self {
        Self::Trips { node: node.into() }
    }

    /// The error of a loop whose trips give a stacked result different shapes.
    pub fn ragged(node: &str, first: &[usize], later: &[usize]) -> Self {
        Self::sizes(
            node,
            "one shape for a stacked result at every trip",
            format!("{first:?} and {later:?}"),
        )
    }

    pub fn index(node: &str, index: Option<i64>, valid: Range<i64>) -> Self {
        Self::Index { node: node.into(), index, least: valid.start, len: valid.end }
    }

    /// The error of an integer division by zero in the op of this name.
    pub fn division(node: &str) -> Self {
        Self::Division { node: node.into() }
    }
}

/// "; did you mean `x`?" if a candidate is close to `name`, and otherwise nothing.
pub fn suggestion<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> String {
    let name = name.to_lowercase();
    candidates
        .map(|candidate| (strsim::jaro_winkler(&name, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or_else(String::new, |(_, best)| format!("; did you mean `{best}`?"))
}

/// "; convert it..." for data that differs from what is wanted in the width of its numbers.
pub(crate) fn conversion(found: DType, wanted: DType) -> String {
    let are_alike = found.is_float() == wanted.is_float() && found != wanted;
    let name = match wanted {
        _ if !are_alike => return String::new(),
        DType::BF16 => return "; convert it first, as with `.to(torch.bfloat16)`".into(),
        DType::Bool | DType::F8E4M3 | DType::F8E5M2 => return "; convert it first".into(),
        _ if wanted.is_float() => "float",
        _ if wanted.is_signed_integer() => "int",
        _ => "uint",
    };
    let bits = 8 * wanted.bytes();
    format!("; convert it first, as with `.astype(np.{name}{bits})` or `.to(torch.{name}{bits})`")
}
