//! Folds away the control that is known now, and makes each region that is left one graph's own.
//!
//! A call, and a branch whose condition is constant, are spelled out in place. A size that is bound to
//! a constant becomes that number. The other regions get their constant operands inside them, where
//! those can be packed, and their sizes are put in the outer graph's symbols, so that hints reach them.

use itertools::{Itertools, izip};
use opweld_ir::{Graph, GraphError, Loop, Node, Op, Size, Type, Value};
use rustc_hash::FxHashMap;

use crate::passes::fold::fold;

type Result<T = Vec<Value>> = std::result::Result<T, GraphError>;

pub(crate) fn settled(source: &Graph) -> Result<Graph> {
    let mut target = Target::new(Graph::new(source.name()));
    let inputs = source.inputs().iter().map(|&input| target.graph.copy(source.node(input), &[]));
    let inputs = inputs.collect_vec();
    let results = target.inline(source, &inputs)?;
    Ok(target.finish(source, results))
}

/// A graph that others are spelled out in.
struct Target {
    graph: Graph,
    /// For each value so far, whether it depends on no input and no symbol.
    is_static: Vec<bool>,
}

/// What the symbols of a graph that is being spelled out stand for.
#[derive(Default)]
struct Sizes(FxHashMap<String, Size>);

impl Sizes {
    fn learn(&mut self, own: &[Size], found: &[Size]) {
        for (own, found) in own.iter().zip(found) {
            if let Some(symbol) = own.as_symbol() {
                self.0.entry(symbol.into()).or_insert_with(|| found.clone());
            }
        }
    }

    fn of(&self, size: &Size) -> Size {
        size.substitute(&|symbol| self.0.get(symbol).cloned())
    }
}

impl Target {
    fn new(graph: Graph) -> Self {
        Self { graph, is_static: Vec::new() }
    }

    /// With the outputs of `source`, and without what neither they nor a check of sizes need.
    fn finish(mut self, source: &Graph, results: Vec<Value>) -> Graph {
        for ((name, _), result) in source.outputs().iter().zip(results) {
            self.graph.output(name, result);
        }
        self.graph.pruned(self.graph.values())
    }

    /// Adds what `source` makes of `args`.
    fn inline(&mut self, source: &Graph, args: &[Value]) -> Result {
        let mut sizes = Sizes::default();
        for (ty, &arg) in source.input_types().zip(args) {
            sizes.learn(&ty.shape, &self.graph.ty(arg).shape);
        }
        let mut new: Vec<Value> = Vec::new();
        let mut results = FxHashMap::default();
        for value in source.values() {
            let node = source.node(value);
            let operands = node.args.iter().map(|arg| new[arg.index()]).collect_vec();
            self.graph.label(&node.name);
            self.graph.precision(node.precision);
            let result = match &node.op {
                Op::Input(position) => args[*position],
                Op::BindSize { to } => self.bind_size(to, operands[0], &mut sizes)?,
                Op::ResultOf { position, .. } => results
                    .get(&node.args[0])
                    .map(|all: &Vec<_>| all[*position])
                    .expect("it was verified"),
                op if op.is_control() => {
                    let all = self.control(node, &operands, &sizes)?;
                    self.graph.label(&node.name);
                    results.entry(value).or_insert(all)[0]
                }
                op => self.graph.add(op.map_sizes(|size| sizes.of(size)), &operands)?,
            };
            if node.op.is_control() {
                sizes.learn(&node.ty.shape, &self.graph.ty(result).shape);
            }
            new.push(self.with_shape(result, node.ty.shape.iter().map(|size| sizes.of(size)))?);
        }
        Ok(source.outputs().iter().map(|(_, output)| new[output.index()]).collect())
    }

    /// One axis at a time, so that a call checks each.
    fn with_shape(&mut self, mut x: Value, wanted: impl Iterator<Item = Size>) -> Result<Value> {
        for (axis, size) in wanted.enumerate() {
            let mut shape = self.graph.ty(x).shape.clone();
            if shape[axis] != size {
                shape[axis] = size;
                x = self.graph.add(Op::Reshape { shape }, &[x])?;
            }
        }
        Ok(x)
    }

    fn bind_size(&mut self, to: &Size, x: Value, sizes: &mut Sizes) -> Result<Value> {
        let own = std::slice::from_ref(to);
        let known = self.number(x)?.filter(|&number| number >= 0).map(Size::from);
        sizes.learn(own, &[known.clone().unwrap_or_else(|| self.graph.fresh_symbol(&[]))]);
        let to = sizes.of(to);
        if known.as_ref() != Some(&to) {
            self.graph.add(Op::BindSize { to: to.clone() }, &[x])?;
        }
        // Users take the number from the size, so that the runtime need hold it nowhere.
        self.graph.add(Op::Size { of: to }, &[])
    }

    fn control(&mut self, node: &Node, args: &[Value], sizes: &Sizes) -> Result {
        match &node.op {
            Op::If { then, otherwise, .. } => {
                let (first, second) = args[1..].split_at(then.inputs().len());
                match self.number(args[0])? {
                    Some(0) => self.inline(otherwise, second),
                    Some(_) => self.inline(then, first),
                    None => {
                        let branches =
                            [self.region(then, &[], first)?, self.region(otherwise, &[], second)?];
                        self.graph.add_if(args[0], branches)
                    }
                }
            }
            Op::Loop { body, trips, carried, conditional, .. } => {
                let (initial, fixed) = args.split_at(*carried);
                let state = self.state_types(body, initial);
                let (body, operands) = self.region(body, &state, fixed)?;
                let trips = trips.as_ref().map(|trips| sizes.of(trips));
                let how = Loop { trips, carried: *carried, conditional: *conditional };
                self.graph.add_loop(body, [initial, &operands].concat(), how)
            }
            op => self.inline(op.regions()[0], args),
        }
    }

    /// The types of the trip's number and of the carried values. An axis that a trip may change has a new symbol.
    fn state_types(&self, body: &Graph, initial: &[Value]) -> Vec<Type> {
        let mut types = body.input_types().take(1 + initial.len()).cloned().collect_vec();
        let mut fresh = Vec::new();
        let mut renamed = FxHashMap::default();
        for (ty, after, &first) in izip!(&mut types[1..], body.output_types(), initial) {
            for (size, after, first) in
                izip!(&mut ty.shape, &after.shape, &self.graph.ty(first).shape)
            {
                if size == after {
                    *size = first.clone();
                    continue;
                }
                let symbol =
                    renamed.entry(size.clone()).or_insert_with(|| self.graph.fresh_symbol(&fresh));
                fresh.push(symbol.clone());
                *size = symbol.clone();
            }
        }
        types
    }

    /// `source` as a region of this graph, and those of `operands` that it still takes. Its first
    /// inputs have the types `leading`.
    fn region(
        &mut self,
        source: &Graph,
        leading: &[Type],
        operands: &[Value],
    ) -> Result<(Graph, Vec<Value>)> {
        let mut inner = Target::new(self.graph.nested(source.name()));
        let mut names = source.inputs().iter().map(|&input| &source.node(input).name);
        let mut args = Vec::new();
        for (ty, name) in leading.iter().zip(&mut names) {
            args.push(inner.graph.input(name, ty.clone()));
        }
        let mut passed = Vec::new();
        for (&operand, name) in operands.iter().zip(names) {
            if self.is_static(operand) {
                args.push(copy_with_operands(&self.graph, operand, &mut inner.graph));
            } else {
                args.push(inner.graph.input(name, self.graph.ty(operand).clone()));
                passed.push(operand);
            }
        }
        let results = inner.inline(source, &args)?;
        Ok((inner.finish(source, results), passed))
    }

    fn is_static(&mut self, value: Value) -> bool {
        for earlier in self.graph.values().take(value.index() + 1).skip(self.is_static.len()) {
            let Node { op, args, .. } = self.graph.node(earlier);
            let varies = matches!(op, Op::Input(_) | Op::CallNumber)
                || op.is_control()
                || op.sizes().iter().any(|size| size.as_constant().is_none());
            self.is_static.push(!varies && args.iter().all(|arg| self.is_static[arg.index()]));
        }
        self.is_static[value.index()]
    }

    /// What a scalar is, if folding can tell.
    fn number(&mut self, value: Value) -> Result<Option<i64>> {
        if !self.is_static(value) {
            return Ok(None);
        }
        let mut alone = Graph::new("");
        let copy = copy_with_operands(&self.graph, value, &mut alone);
        alone.output("", copy);
        let folded = fold(alone)?;
        let Op::Constant(tensor) = &folded.node(folded.outputs()[0].1).op else { return Ok(None) };
        Ok(Some(tensor.to_i128()[0] as i64))
    }
}

/// Copies a value that depends on no input.
fn copy_with_operands(source: &Graph, value: Value, to: &mut Graph) -> Value {
    let is_needed = source.needed_for([value].into_iter());
    let mut new = FxHashMap::default();
    for own in source.values().filter(|own| is_needed[own.index()]) {
        let node = source.node(own);
        let args = node.args.iter().map(|arg| new[arg]).collect_vec();
        new.insert(own, to.copy(node, &args));
    }
    new[&value]
}
