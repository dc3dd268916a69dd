//! The graph for the usual call, in which no symbolic size stretches.
//!
//! `add(a: f32[n], b: f32[m])` broadcasts if either size is 1. Code that allows for that has to gather
//! its operands, and the `stretch` in its graph hides patterns such as attention from the rewrites.
//! So such a graph is compiled twice: once assuming that the sizes are equal, and once for any call.

use std::borrow::Cow;

use indexmap::IndexSet;
use opweld_ir::{Atom, Bindings, Graph, GraphError, Node, Op, Size, Type, Value};
use rustc_hash::{FxBuildHasher, FxHashMap};

pub(crate) struct Usual {
    pub graph: Graph,
    /// The sizes that are zero in every call that it serves.
    pub assumptions: Vec<Size>,
}

impl Usual {
    /// `None` if nothing in the verified `source` may stretch, or if something always does. A graph
    /// with control ops is cut into parts first.
    pub fn of(source: &Graph) -> Option<Self> {
        let is_live = source.liveness();
        let stretches = |value: Value| {
            is_live[value.index()] && matches!(source.node(value).op, Op::Stretch { .. })
        };
        if source.has_control() || !source.values().any(stretches) {
            return None;
        }
        let mut assumed = Assumptions::default();
        // Symbols that meet are one from the inputs on, so that no reshape comes between two ops.
        for value in source.values().filter(|&value| stretches(value)) {
            for size in source.ty(value).shape.iter() {
                assumed.size(size);
            }
        }
        let graph =
            source.rebuild(|graph, value, args| assumed.add(graph, source.node(value), args));
        let assumptions = Vec::from_iter(assumed.zeros);
        if assumptions.is_empty() || assumptions.iter().any(|size| size.as_constant().is_some()) {
            return None;
        }
        Some(Self { graph: graph.ok()?, assumptions })
    }

    pub fn serves(&self, sizes: &Bindings) -> bool {
        sizes.are_zero(&self.assumptions)
    }
}

/// The graph whose code a call with these sizes runs, or without any, the usual call.
pub(crate) fn as_called<'g>(source: &'g Graph, sizes: Option<&Bindings>) -> Cow<'g, Graph> {
    match Usual::of(source) {
        Some(usual) if sizes.is_none_or(|sizes| usual.serves(sizes)) => Cow::Owned(usual.graph),
        _ => Cow::Borrowed(source),
    }
}

#[derive(Default)]
struct Assumptions {
    zeros: IndexSet<Size, FxBuildHasher>,
    /// For a symbol, another that is to stand for it.
    aliases: FxHashMap<Size, Size>,
}

impl Assumptions {
    fn assume_equal(&mut self, a: &Size, b: &Size) {
        if a != b {
            self.zeros.insert(a - b);
        }
    }

    fn add(&mut self, graph: &mut Graph, node: &Node, args: &[Value]) -> Result<Value, GraphError> {
        let shape: Vec<_> = node.ty.shape.iter().map(|size| self.size(size)).collect();
        let value = match node.op {
            Op::Input(_) => graph.input(&node.name, Type::new(node.ty.dtype, shape.clone())),
            Op::Stretch { axis, .. } if is_at_most_one(&graph.ty(args[0]).shape[axis]) => {
                let one = self.renamed(graph, args[0], axis, &1.into())?;
                graph.add(Op::Broadcast { shape: shape.clone() }, &[one])?
            }
            Op::Unstretch { axis, .. } if is_at_most_one(&shape[axis]) => {
                self.assume_equal(&shape[axis], &1.into());
                graph.add(Op::Unstretch { axis, size: 1.into() }, args)?
            }
            Op::Stretch { axis, .. } | Op::Unstretch { axis, .. } => {
                self.renamed(graph, args[0], axis, &shape[axis])?
            }
            _ => graph.add(node.op.map_sizes(|size| self.size(size)), args)?,
        };
        reshaped(graph, value, shape)
    }

    fn renamed(
        &mut self,
        graph: &mut Graph,
        x: Value,
        axis: usize,
        size: &Size,
    ) -> Result<Value, GraphError> {
        let mut shape = graph.ty(x).shape.clone();
        self.assume_equal(&shape[axis], size);
        shape[axis] = size.clone();
        reshaped(graph, x, shape)
    }

    fn size(&mut self, size: &Size) -> Size {
        size.map_atoms(|atom| {
            let own = Size::from(atom.clone());
            let usual = match atom {
                Atom::Symbol(_) => match self.aliases.get(&own).cloned() {
                    Some(alias) => self.size(&alias),
                    None => return own,
                },
                Atom::Min(a, b) => return self.size(a).minimum(self.size(b)),
                Atom::Max(a, b) => return self.size(a).maximum(self.size(b)),
                Atom::Div(a, b) => {
                    let dividend = self.size(a);
                    let divisor = self.size(b);
                    // What a reshape's -1 stands for may cancel, now that its sizes are spelled alike.
                    match dividend.exact_div(&divisor) {
                        Some(quotient) if dividend != *a || divisor != *b => quotient,
                        _ => return dividend.floor_div(divisor),
                    }
                }
                Atom::Broadcast(a, b) => {
                    let [usual, other] = by_preference([self.size(a), self.size(b)]);
                    if usual != other && is_symbol(&usual) && is_symbol(&other) {
                        self.aliases.insert(other, usual.clone());
                    }
                    usual
                }
            };
            self.assume_equal(&own, &usual);
            usual
        })
    }
}

/// Two sizes that broadcast, with the one that is to stand for both first.
fn by_preference(mut sizes: [Size; 2]) -> [Size; 2] {
    sizes.sort_by(|a, b| {
        (is_at_most_one(a), a.complexity()).cmp(&(is_at_most_one(b), b.complexity()))
    });
    sizes
}

fn is_symbol(size: &Size) -> bool {
    size.as_symbol().is_some_and(|name| name != Size::ELLIPSIS)
}

/// Whether a size is 1 unless its tensor is empty, as `min(1, n)` is after `x[-1:]`. Such a size
/// usually does stretch.
fn is_at_most_one(size: &Size) -> bool {
    *size != 0 && (-size + 1).is_never_negative()
}

fn reshaped(graph: &mut Graph, x: Value, shape: Vec<Size>) -> Result<Value, GraphError> {
    if graph.ty(x).shape == shape { Ok(x) } else { graph.add(Op::Reshape { shape }, &[x]) }
}
