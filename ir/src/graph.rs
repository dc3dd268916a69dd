//! Graphs, and building them.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::control::SizeScope;
use crate::error::{conversion, suggestion};
use crate::{Binary, DType, GraphError, Op, Precision, Size, Tensor, checkpoint, op};

/// The dtype and symbolic shape of a value.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Type {
    pub dtype: DType,
    pub shape: Vec<Size>,
}

impl Type {
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = Size>) -> Self {
        Self { dtype, shape: shape.into_iter().collect() }
    }

    /// The type whose sizes are all the tensor's numbers.
    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape().iter().map(|&size| Size::from(size as i64)))
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Size {
        Size::product(&self.shape)
    }

    /// The shape, if it has no symbols.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(|size| size.as_constant()?.try_into().ok()).collect()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// The result of a node. It means something only to the graph that made it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(u32);

impl Value {
    /// The node's position in its graph, which is after those of its operands.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// An op with its operands, and the type of its one result.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Node {
    pub op: Op,
    pub args: Vec<Value>,
    pub ty: Type,
    /// What messages call the node. Nodes that come from one source op share a name.
    pub name: Arc<str>,
    /// The policy that a contraction asks for itself.
    pub precision: Option<Precision>,
}

impl Node {
    /// The operand that an integer division or remainder divides by, where a zero fails the call.
    pub fn integer_divisor(&self) -> Option<Value> {
        match self.op {
            Op::Binary(Binary::Div | Binary::Rem) if self.ty.dtype.is_integer() => {
                Some(self.args[1])
            }
            _ => None,
        }
    }
}

/// A pure function of tensors. Every node is checked as it is added.
///
/// ```
/// # use opweld_ir::{Binary, DType, Graph, Size, Type};
/// let mut graph = Graph::new("double");
/// let x = graph.input("x", Type::new(DType::F32, [Size::symbol("n")]));
/// let y = graph.add(Binary::Add, &[x, x])?;
/// graph.output("y", y);
/// graph.verify()?;
/// # Ok::<(), opweld_ir::GraphError>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Graph {
    name: String,
    nodes: Vec<Node>,
    inputs: Vec<Value>,
    /// Each is the whole size of some input's axis.
    symbols: Vec<Size>,
    pub(crate) scope: SizeScope,
    outputs: Vec<(String, Value)>,
    label: Option<Arc<str>>,
    precision: Option<Precision>,
}

impl Graph {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            nodes: Vec::new(),
            inputs: Vec::new(),
            symbols: Vec::new(),
            scope: SizeScope::default(),
            outputs: Vec::new(),
            label: None,
            precision: None,
        }
    }

    /// Adds the next input. A call binds each symbol that is the whole size of one of its axes.
    pub fn input(&mut self, name: &str, ty: Type) -> Value {
        for size in ty.shape.iter().filter(|size| size.as_symbol().is_some()) {
            if !self.symbols.contains(size) {
                self.symbols.push(size.clone());
                self.scope.late.retain(|(late, _)| late != size);
            }
        }
        let op = Op::Input(self.inputs.len());
        let value =
            self.push(Node { op, args: Vec::new(), ty, name: name.into(), precision: None });
        self.inputs.push(value);
        value
    }

    /// Gives this name to the nodes added from now on.
    pub fn label(&mut self, name: &str) {
        self.label = Some(name.into());
    }

    /// The name that nodes are being given.
    pub fn current_label(&self) -> Arc<str> {
        self.label.clone().unwrap_or_else(|| self.name.as_str().into())
    }

    /// Gives this policy to the contractions added from now on. With `None`, the options decide.
    pub fn precision(&mut self, precision: Option<Precision>) {
        self.precision = precision;
    }

    /// Adds a constant, which shares the tensor's data.
    pub fn constant(&mut self, tensor: Tensor) -> Value {
        let ty = Type::of(&tensor);
        let op = Op::Constant(tensor);
        self.push(Node { name: self.name_for(&op), op, args: Vec::new(), ty, precision: None })
    }

    /// A constant of rank 0: `value` cast to `dtype`.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Value {
        self.constant(Tensor::scalar(dtype, value))
    }

    /// Adds a node, or leaves the graph as it was if the op does not accept such operands. An operand
    /// that the op broadcasts along a symbolic axis gets a `stretch` first.
    pub fn add(&mut self, op: impl Into<Op>, args: &[Value]) -> Result<Value, GraphError> {
        let op = op.into();
        let len = self.nodes.len();
        match self.infer(&op, args) {
            Ok((ty, _)) => Ok(self.add_typed(op, args, ty)),
            Err(error) if args.iter().any(|arg| arg.index() >= len) => Err(error),
            // The first error speaks of the operands as they were given.
            Err(error) => self.add_stretched(op, args).map_err(|_| {
                self.nodes.truncate(len);
                error
            }),
        }
    }

    fn add_stretched(&mut self, op: Op, args: &[Value]) -> Result<Value, GraphError> {
        let args = self.stretched_operands(&op, args)?;
        let (ty, _) = self.infer(&op, &args)?;
        Ok(self.add_typed(op, &args, ty))
    }

    fn add_typed(&mut self, op: Op, args: &[Value], ty: Type) -> Value {
        let precision = self.precision.filter(|_| op.is_contraction());
        self.push(Node { name: self.name_for(&op), op, args: args.to_vec(), ty, precision })
    }

    /// Makes a value the next output.
    pub fn output(&mut self, name: &str, value: Value) {
        self.outputs.push((name.into(), value));
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Every value, operands before their users.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + ExactSizeIterator + use<> {
        (0..self.nodes.len() as u32).map(Value)
    }

    pub fn value_at(&self, index: usize) -> Option<Value> {
        (index < self.nodes.len()).then_some(Value(index as u32))
    }

    /// It may panic for a value of another graph.
    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.index()]
    }

    pub fn ty(&self, value: Value) -> &Type {
        &self.node(value).ty
    }

    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[(String, Value)] {
        &self.outputs
    }

    /// Checks what single nodes cannot show: that the graph can be called, and is within the limits.
    pub fn verify(&self) -> Result<(), GraphError> {
        let fail = |message| Err(GraphError::Signature(message));
        if self.outputs.is_empty() {
            return fail(format!("graph `{}` has no outputs", self.name));
        }
        if let Some((name, _)) =
            self.outputs.iter().find(|(_, value)| value.index() >= self.nodes.len())
        {
            return fail(format!("output `{name}` belongs to another graph"));
        }
        if let Some(name) =
            self.inputs.iter().map(|&input| &self.node(input).name).duplicates().next()
        {
            return fail(format!("two inputs are named `{name}`"));
        }
        if let Some(name) = self.outputs.iter().map(|(name, _)| name).duplicates().next() {
            return fail(format!("two outputs are named `{name}`"));
        }
        self.values().try_for_each(|value| self.verify_sizes(value).map_err(GraphError::Signature))
    }

    pub(crate) fn verify_sizes(&self, value: Value) -> Result<(), String> {
        self.check_limits(value)?;
        let Node { op, ty, name, .. } = self.node(value);
        let mut sizes = op.sizes();
        if let Op::Input(_) = op {
            if ty.shape.iter().skip(1).any(|size| size.symbols().contains(&Size::ELLIPSIS)) {
                return Err(format!("input `{name}` is {ty}, but `...` can only come first"));
            }
            if let Some(symbol) =
                ty.shape.iter().flat_map(Size::symbols).find(|symbol| Size::is_reserved(symbol))
            {
                return Err(format!(
                    "input `{name}` has the size {symbol:?}, which is reserved; rename it"
                ));
            }
            if ty.count().overflowed()
                || ty.shape.iter().any(|size| size.as_constant().is_some_and(|size| size < 0))
            {
                return Err(format!(
                    "input `{name}` is {ty}, but sizes must be at least 0 and fit in 64 bits"
                ));
            }
            sizes.extend(ty.shape.iter().cloned());
        }
        self.verify_control(value)?;
        match sizes.iter().flat_map(Size::symbols).find(|symbol| !self.is_bound_at(value, symbol)) {
            Some(symbol) => Err(format!(
                "`{name}` uses the size `{symbol}`, but no input has an axis of just that size"
            )),
            None => Ok(()),
        }
    }

    /// The symbols that a call binds, in the order that the inputs show them.
    pub fn symbols(&self) -> impl Iterator<Item = &str> {
        self.symbols.iter().filter_map(Size::as_symbol)
    }

    /// The graph with the named inputs turned into constants, which can be folded and packed.
    /// Symbols in their types take the tensors' sizes.
    pub fn with_constants(&self, constants: &[(&str, &Tensor)]) -> Result<Graph, GraphError> {
        let names = self.inputs.iter().map(|&input| &*self.node(input).name);
        let inputs: FxHashMap<_, _> = names.clone().zip(&self.inputs).collect();
        let mut sizes = Vec::new();
        for &(name, tensor) in constants {
            let Some(&&input) = inputs.get(name) else {
                return Err(GraphError::Signature(format!(
                    "there is no input `{name}`{}",
                    suggestion(name, names)
                )));
            };
            let declared = self.ty(input).shape.iter().zip(tensor.shape());
            sizes.extend(declared.filter_map(|(size, &found)| Some((size.as_symbol()?, found))));
        }
        self.specialised(&sizes, constants)
    }

    /// The graph with the named symbols fixed.
    pub fn with_sizes(&self, sizes: &[(&str, usize)]) -> Result<Graph, GraphError> {
        sizes.iter().try_for_each(|(name, _)| self.check_symbol(name))?;
        self.specialised(sizes, &[])
    }

    fn specialised(
        &self,
        sizes: &[(&str, usize)],
        constants: &[(&str, &Tensor)],
    ) -> Result<Graph, GraphError> {
        let known = |symbol: &str| {
            let (_, size) = sizes.iter().find(|(name, _)| *name == symbol)?;
            Some(Size::from(i64::try_from(*size).unwrap_or(i64::MAX)))
        };
        let fix = |size: &Size| size.substitute(&known);
        // Of two under one name, the first stands.
        let constants: FxHashMap<_, _> = constants.iter().rev().copied().collect();
        self.verify()?;
        let kept = self.live_or_checked(self.values());
        let graph = self.rebuild_those(&kept, |graph, value, args| {
            let Node { op, ty, name, .. } = self.node(value);
            let Op::Input(_) = op else { return graph.add(op.map_sizes(fix), args) };
            let ty = Type::new(ty.dtype, ty.shape.iter().map(fix));
            match constants.get(&**name) {
                None => Ok(graph.input(name, ty)),
                Some(&tensor) if Type::of(tensor) == ty => Ok(graph.constant(tensor.clone())),
                Some(tensor) => Err(GraphError::Signature(format!(
                    "input `{name}`: expected {ty}, but found {tensor:?}{}",
                    conversion(tensor.dtype(), ty.dtype)
                ))),
            }
        })?;
        graph.verify().map(|()| graph)
    }

    /// A new graph in which `visit` stands in for each input and live node, given its operands' new
    /// values.
    pub fn rebuild<E>(
        &self,
        visit: impl FnMut(&mut Graph, Value, &[Value]) -> Result<Value, E>,
    ) -> Result<Graph, E> {
        self.rebuild_those(&self.liveness(), visit)
    }

    /// The same, for each input and each value that is marked in `live`.
    pub fn rebuild_those<E>(
        &self,
        live: &[bool],
        mut visit: impl FnMut(&mut Graph, Value, &[Value]) -> Result<Value, E>,
    ) -> Result<Graph, E> {
        let mut graph = Graph::new(&self.name);
        graph.scope.outer.clone_from(&self.scope.outer);
        let mut new = vec![Value(0); self.nodes.len()];
        for (value, node) in self.values().zip(&self.nodes) {
            if live[value.index()] || matches!(node.op, Op::Input(_)) {
                let args = node.args.iter().map(|arg| new[arg.index()]).collect_vec();
                (graph.label, graph.precision) = (Some(node.name.clone()), node.precision);
                new[value.index()] = visit(&mut graph, value, &args)?;
            }
        }
        (graph.label, graph.precision) = (None, None);
        graph.outputs =
            self.outputs.iter().map(|(name, value)| (name.clone(), new[value.index()])).collect();
        Ok(graph)
    }

    /// Lets go of the data of `value`, if it is a constant. The graph is then fit only to be rebuilt
    /// into one that has no use for it.
    pub fn release(&mut self, value: Value) {
        if let Op::Constant(tensor) = &mut self.nodes[value.index()].op {
            *tensor = Tensor::zeros(tensor.dtype(), &[0]).expect("it takes no memory");
        }
    }

    /// Adds a node of another graph, on operands of the types that it had there.
    pub fn copy(&mut self, node: &Node, args: &[Value]) -> Value {
        match node.op {
            Op::Input(_) => self.input(&node.name, node.ty.clone()),
            _ => self.push(Node { args: args.to_vec(), ..node.clone() }),
        }
    }

    /// For each value, whether an output depends on it.
    pub fn liveness(&self) -> Vec<bool> {
        self.needed_for(self.outputs.iter().map(|(_, value)| *value))
    }

    /// For each value, whether it is one of `roots` or one of them depends on it.
    pub fn needed_for(&self, roots: impl Iterator<Item = Value>) -> Vec<bool> {
        let mut live = vec![false; self.nodes.len()];
        for root in roots {
            live[root.index()] = true;
        }
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if live[index] {
                for arg in node.args.iter() {
                    live[arg.index()] = true;
                }
                for binder in self.binders_of(&node.op) {
                    live[binder.index()] = true;
                }
            }
        }
        live
    }

    pub(crate) fn infer(
        &self,
        op: &Op,
        args: &[Value],
    ) -> Result<(Type, Vec<op::Condition>), GraphError> {
        let types: Option<Vec<_>> =
            args.iter().map(|arg| Some(&self.nodes.get(arg.index())?.ty)).collect();
        types
            .ok_or_else(|| "an operand belongs to another graph".to_owned())
            .and_then(|types| op::infer(op, &types))
            .map_err(|message| GraphError::Op { op: op.name().into(), message })
    }

    fn name_for(&self, op: &Op) -> Arc<str> {
        self.label.clone().unwrap_or_else(|| format!("{}_{}", op.name(), self.nodes.len()).into())
    }

    fn push(&mut self, node: Node) -> Value {
        checkpoint();
        let value = Value(self.nodes.len() as u32);
        self.bind_new_symbols(&node.op, value);
        self.nodes.push(node);
        value
    }
}
