//! The sizes that a call gives, and what they are expected to be.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use itertools::Itertools;

use crate::{Atom, Graph, GraphError, Size, Type};

/// What a size is expected to be when nothing says.
const USUAL_HINT: i64 = 64;

/// It is known by its name alone. Its hint goes with it through all arithmetic on sizes, so whatever
/// has a [`Size`] can ask what to expect of it.
#[derive(Debug, Clone)]
pub struct Symbol {
    name: Arc<str>,
    pub(crate) hint: Option<i64>,
}

impl Symbol {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: name.into(), hint: None }
    }

    pub fn is_hinted(&self) -> bool {
        self.hint.is_some()
    }

    pub(crate) fn expected(&self) -> i64 {
        self.hint.unwrap_or(USUAL_HINT)
    }
}

impl Deref for Symbol {
    type Target = str;

    fn deref(&self) -> &str {
        &self.name
    }
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

impl PartialEq for Symbol {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Symbol {}

impl Ord for Symbol {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name.cmp(&other.name)
    }
}

impl PartialOrd for Symbol {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Symbol {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl Graph {
    /// The same graph, with these sizes to be expected of the named symbols. It still serves every
    /// size, and storing it drops them.
    pub fn with_hints(&self, hints: &[(&str, usize)]) -> Graph {
        let hinted = |name: &str| {
            let (_, hint) = hints.iter().find(|(own, _)| *own == name)?;
            let hint = Some(i64::try_from(*hint).unwrap_or(i64::MAX));
            Some(Symbol { name: name.into(), hint }.into())
        };
        self.respelled(|size| size.substitute(&hinted))
    }

    /// Each symbol, with the size that is expected of it.
    pub fn hints(&self) -> impl Iterator<Item = (&str, i64)> {
        let sizes = self.inputs().iter().flat_map(|&input| &self.ty(input).shape);
        sizes.flat_map(Size::hinted_symbols).unique().map(|symbol| (&**symbol, symbol.expected()))
    }

    /// Refuses a name that is not one of the graph's symbols.
    pub fn check_symbol(&self, name: &str) -> Result<(), GraphError> {
        if self.symbols().contains(&name) {
            return Ok(());
        }
        Err(GraphError::Signature(format!(
            "there is no size `{name}`; the graph's sizes are [{}]",
            self.symbols().join(", ")
        )))
    }

    /// With `change` applied to every size, which must keep its value. Values keep their numbers.
    pub fn respelled(&self, change: impl Fn(&Size) -> Size) -> Graph {
        let mut graph = Graph::new(self.name());
        for value in self.values() {
            let mut node = self.node(value).clone();
            node.op = node.op.map_sizes(&change);
            node.ty = Type::new(node.ty.dtype, node.ty.shape.iter().map(&change));
            graph.copy(&node, &node.args);
        }
        for (name, value) in self.outputs() {
            graph.output(name, *value);
        }
        graph
    }
}
