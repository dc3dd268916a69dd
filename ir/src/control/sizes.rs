//! Which symbols are in scope where, and what binds them.

use itertools::{Itertools, chain};

use crate::{DType, Graph, GraphError, Op, Size, Type, Value};

/// The symbols of a graph that its own inputs do not bind.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct SizeScope {
    /// Each with the op that binds it.
    pub late: Vec<(Size, Value)>,
    /// While a region is being built, those of the graphs around it.
    pub outer: Vec<Size>,
}

impl Op {
    /// The sizes that it binds if they are new symbols, and otherwise checks.
    pub fn declared_sizes(&self) -> &[Size] {
        match self {
            Self::BindSize { to } => std::slice::from_ref(to),
            Self::Call { shape, .. }
            | Self::If { shape, .. }
            | Self::Loop { shape, .. }
            | Self::ResultOf { shape, .. } => shape,
            _ => &[],
        }
    }
}

impl Graph {
    /// The symbols that ops bind, each with its op.
    pub fn late_sizes(&self) -> impl Iterator<Item = (&str, Value)> {
        self.scope.late.iter().filter_map(|(size, binder)| Some((size.as_symbol()?, *binder)))
    }

    /// The ops that bind the symbols among the attributes of `op`.
    pub fn binders_of(&self, op: &Op) -> Vec<Value> {
        if self.scope.late.is_empty() {
            return Vec::new();
        }
        let sizes = op.sizes();
        let symbols = sizes.iter().flat_map(Size::symbols).collect_vec();
        let binders = self.late_sizes().filter(|(late, _)| symbols.contains(late));
        binders.map(|(_, binder)| binder).collect()
    }

    /// A new late size, which stands for the i64 scalar `value`. A call fails if that is negative.
    pub fn bind_size(&mut self, value: Value) -> Result<Size, GraphError> {
        let to = self.fresh_symbol(&[]);
        self.add(Op::BindSize { to: to.clone() }, &[value])?;
        Ok(to)
    }

    /// One that is named after the current label, and is neither in scope nor `taken`.
    pub fn fresh_symbol(&self, taken: &[Size]) -> Size {
        // A symbol with a dot could be a reserved one.
        let stem = self.current_label().replace('.', "_");
        let mut candidates = (0..).map(|number| Size::symbol(&format!("{stem}_{number}")));
        let fresh =
            candidates.find(|size| !self.in_scope().contains(size) && !taken.contains(size));
        fresh.expect("there is no end of them")
    }

    /// Whether all the symbols of `size` mean something here.
    pub fn has_in_scope(&self, size: &Size) -> bool {
        size.symbols().into_iter().all(|symbol| self.in_scope().contains(&Size::symbol(symbol)))
    }

    fn in_scope(&self) -> impl Iterator<Item = Size> {
        let late = self.scope.late.iter().map(|(size, _)| size);
        self.symbols().map(Size::symbol).chain(chain(late, &self.scope.outer).cloned())
    }

    pub(crate) fn bind_new_symbols(&mut self, op: &Op, value: Value) {
        for size in op.declared_sizes() {
            let is_name = size.as_symbol().is_some_and(|name| !Size::is_reserved(name));
            if is_name && !self.in_scope().contains(size) {
                self.scope.late.push((size.clone(), value));
            }
        }
    }

    pub(crate) fn is_bound_at(&self, value: Value, symbol: &str) -> bool {
        self.symbols().contains(&symbol)
            || self.late_sizes().any(|(late, binder)| late == symbol && binder <= value)
            || self.scope.outer.iter().any(|outer| outer.as_symbol() == Some(symbol))
    }

    /// An empty graph for a region of this one, which may use the sizes that are in scope here.
    pub fn nested(&self, name: &str) -> Graph {
        let mut graph = Graph::new(name);
        graph.scope.outer = self.in_scope().collect();
        graph
    }

    /// Makes a [nested](Self::nested) graph stand alone. For each outer size that it uses and its
    /// inputs do not give, it gets a last input that is empty but has that size. Those are returned.
    pub fn close(&mut self) -> Vec<Size> {
        let nodes = self.values().map(|value| self.node(value));
        let sizes =
            nodes.flat_map(|node| chain(node.op.sizes(), node.ty.shape.clone())).collect_vec();
        let mentioned = sizes.iter().flat_map(Size::hinted_symbols).unique();
        let mut passed = Vec::new();
        for symbol in mentioned {
            let size = Size::from(symbol.clone());
            if self.scope.outer.contains(&size) && !self.symbols().contains(&&**symbol) {
                let name = self.unused_input_name(&format!("size_{}", &**symbol));
                self.input(&name, Type::new(DType::U8, [size.clone(), 0.into()]));
                passed.push(size);
            }
        }
        self.scope.outer.clear();
        // Within a call `...` is one axis, and under another name it may stand anywhere in an input.
        if self.symbols().contains(&Size::ELLIPSIS) {
            let rows = self.fresh_symbol(&[]);
            let renamed = |symbol: &str| (symbol == Size::ELLIPSIS).then(|| rows.clone());
            *self = self.respelled(|size| size.substitute(&renamed));
        }
        passed
    }

    /// The operand that passes a size to a [closed](Self::close) region.
    pub fn size_operand(&mut self, size: Size) -> Result<Value, GraphError> {
        let zero = self.scalar(DType::U8, 0.0);
        self.add(Op::Broadcast { shape: vec![size, 0.into()] }, &[zero])
    }

    /// `wanted`, with as many underscores after it as it takes.
    pub fn unused_input_name(&self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.inputs().iter().any(|&input| *self.node(input).name == name) {
            name.push('_');
        }
        name
    }
}
