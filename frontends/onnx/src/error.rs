//! Why a model cannot be imported.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use itertools::Itertools;
use opweld_ir::{GraphError, RunError, Size};

use crate::ops::NEWEST_OPSET;

/// A model that cannot be imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read { path: PathBuf, cause: io::Error },
    /// The bytes are not a well-formed model.
    #[error("not a valid ONNX model: {0}")]
    Malformed(String),
    #[error(
        "expected opset {NEWEST_OPSET} or older, but found {found}; export the model with an older opset"
    )]
    #[non_exhaustive]
    Opset { found: i64 },
    /// Every op that has no translation, each with the name of one node that uses it.
    #[error(
        "the model uses ops that opweld cannot import: {}; {}",
        ops.iter().map(|(op, node)| format!("{op} (node `{node}`)")).join(", "),
        advice(ops)
    )]
    #[non_exhaustive]
    UnsupportedOps { ops: Vec<(String, String)> },
    /// Nodes that need each other's results, so that none of them can come first.
    #[error(
        "not a valid ONNX model: the nodes [{}{}] form a cycle; export it again",
        nodes.iter().take(8).join(", "),
        if nodes.len() > 8 { ", ..." } else { "" }
    )]
    #[non_exhaustive]
    Cycle { nodes: Vec<String> },
    /// An input, an output or an initializer is unusable.
    #[error("tensor `{name}`: {message}")]
    #[non_exhaustive]
    Tensor { name: String, message: String },
    /// A node's operands or attributes are wrong, or ask for what opweld cannot do exactly.
    #[error("{op} node `{node}`: {message}")]
    #[non_exhaustive]
    Node { op: String, node: String, message: String },
    /// Give the value with [`Options::value`](crate::Options::value).
    #[error(
        "{op} node `{node}`: the value of input `{input}` decides an axis or a rank; pass `{input}` with --inputs"
    )]
    #[non_exhaustive]
    NeedsValue { op: String, node: String, input: String },
    /// Fix the sizes with [`Options::size`](crate::Options::size).
    #[error(
        "{op} node `{node}`: a shape cannot be worked out from symbolic sizes; fix them with {}",
        sizes.iter().map(|size| format!("--dim {size}=N")).join(" ")
    )]
    #[non_exhaustive]
    NeedsSizes { op: String, node: String, sizes: Vec<String> },
    #[error("there is no size `{name}`; the model's sizes are [{}]", known.join(", "))]
    #[non_exhaustive]
    UnknownSize { name: String, known: Vec<String> },
}

fn advice(ops: &[(String, String)]) -> &'static str {
    let has = |words: &[&str]| ops.iter().any(|(op, _)| words.iter().any(|word| op.contains(word)));
    if has(&["Tree", "SVM", "String", "Regex", "TfIdf", "CategoryMapper", "DictVectorizer"]) {
        "opweld compiles networks, and not trees, support vector machines or ops on strings, so run those in ONNX Runtime"
    } else if has(&["ZipMap"]) {
        "opweld has no maps, so convert it with `zipmap=False`, or take ZipMap's input as the output"
    } else {
        "export it without them"
    }
}

pub(crate) type Result<T, E = Fault> = std::result::Result<T, E>;

/// An error that does not know its node yet.
#[derive(Debug, Clone)]
pub(crate) enum Fault {
    Invalid(String),
    NeedsValue(String),
    NeedsSizes(Vec<String>),
    /// One in a subgraph, which knows its own node. It is never cloned.
    Within(Rc<Error>),
}

/// Returns a [`Fault::Invalid`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Fault::Invalid(format!($($message)*)))
    };
}
pub(crate) use refuse;

impl Fault {
    pub fn needs_sizes<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Self {
        let symbols = sizes.into_iter().flat_map(Size::symbols).unique();
        Self::NeedsSizes(symbols.map(String::from).collect())
    }

    pub fn at(self, op: &str, node: &str) -> Error {
        let op = op.into();
        let node = node.into();
        match self {
            Self::Invalid(message) => Error::Node { op, node, message },
            Self::NeedsValue(input) => Error::NeedsValue { op, node, input },
            Self::NeedsSizes(sizes) => Error::NeedsSizes { op, node, sizes },
            Self::Within(error) => Rc::into_inner(error).expect("it was never cloned"),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Within(error.into())
    }
}

impl From<String> for Fault {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}

impl From<GraphError> for Fault {
    fn from(error: GraphError) -> Self {
        // The IR's name for the op would only confuse beside ONNX's.
        match error {
            GraphError::Op { message, .. } => Self::Invalid(message),
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl From<RunError> for Fault {
    fn from(error: RunError) -> Self {
        Self::Invalid(error.to_string())
    }
}
