//! Subgraphs, and the building of branches and loops.

use itertools::{Itertools, izip};
use opweld_ir::{DType, Graph, Loop, Op, Size, Type, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::scope::{Item, Scope};
use crate::{order, proto};

/// A graph that is an attribute, with the outer values that it reads.
#[derive(Clone)]
pub(crate) struct Subgraph<'m> {
    graph: &'m proto::Graph,
    outer: Vec<(&'m str, Item)>,
}

impl<'m> Subgraph<'m> {
    pub fn new(graph: &'m proto::Graph, scope: &Scope) -> Result<Self> {
        let names = order::free_names(graph).into_iter();
        let outer =
            names.map(|name| scope.get(name).map(|item| (name.as_str(), item))).try_collect()?;
        Ok(Self { graph, outer })
    }

    /// The tensors that it reads from outside.
    pub fn captured(&self) -> Vec<Value> {
        let mut items = self.outer.iter().map(|(_, item)| item.clone()).collect_vec();
        items.iter_mut().flat_map(Item::values_mut).map(|value| *value).collect()
    }

    /// Whether the condition that a loop's body gives may depend on a size.
    pub fn reads_shapes(&self) -> bool {
        let is_query =
            |node: &&proto::Node| ["Shape", "Size", "SequenceLength"].contains(&&*node.op_type);
        let first = self.graph.output.first().map(|port| &port.name);
        let maker = self.graph.node.iter().find(|node| node.output.first() == first);
        let is_passed_on = maker.is_none_or(|node| {
            node.input
                .iter()
                .all(|name| self.graph.input.get(1).is_some_and(|port| port.name == *name))
        });
        !is_passed_on && self.graph.all_nodes().iter().any(is_query)
    }

    /// Adds it to `g`, where `captured` stand for those.
    pub fn translate(
        &self,
        g: &mut Builder,
        inputs: Vec<Item>,
        captured: &[Value],
    ) -> Result<Vec<Item>> {
        if inputs.len() != self.graph.input.len() {
            refuse!(
                "expected a graph of {} input(s), but it has {}",
                inputs.len(),
                self.graph.input.len()
            );
        }
        let mut outer = self.outer.clone();
        for (own, &value) in outer.iter_mut().flat_map(|(_, item)| item.values_mut()).zip(captured)
        {
            *own = value;
        }
        let mut scope = Scope::default();
        for (name, item) in
            self.graph.input.iter().map(|input| input.name.as_str()).zip(inputs).chain(outer)
        {
            scope.define(name, item)?;
        }
        Ok(scope.translate(g, self.graph)?)
    }
}

/// A region that is being built.
pub(crate) struct Nested {
    pub g: Builder,
    /// The outer values that it has taken as inputs.
    pub operands: Vec<Value>,
}

/// What a loop's body is given.
pub(crate) struct Trip {
    pub number: Value,
    pub carried: Vec<Value>,
    pub fixed: Vec<Value>,
}

impl Nested {
    pub fn new(outer: &Builder, name: &str) -> Self {
        Self {
            g: Builder::new(outer.graph.nested(name), outer.setting.clone()),
            operands: Vec::new(),
        }
    }

    fn input(&mut self, name: &str, ty: Type) -> Value {
        let name = self.g.graph.unused_input_name(name);
        self.g.graph.input(&name, ty)
    }

    /// What stands for `values` in here. That which is known of them stays known.
    pub fn capture(&mut self, outer: &mut Builder, values: &[Value]) -> Result<Vec<Value>> {
        if outer.setting.is_random {
            let draw = outer.draw()?;
            self.g.draw = Some(self.input("draw", outer.ty(draw).clone()));
            self.operands.push(draw);
        }
        values.iter().map(|&value| self.capture_one(outer, value)).collect()
    }

    fn capture_one(&mut self, outer: &mut Builder, value: Value) -> Result<Value> {
        let node = outer.graph.node(value).clone();
        self.g.graph.label(&node.name);
        let inner = if let Op::Constant(_) = node.op {
            self.g.graph.copy(&node, &[])
        } else if outer.is_from_a_shape(value) {
            self.g.materialise(node.ty, outer.known(value)?.sizes())?
        } else if let Some(tensor) = outer.constant(value) {
            self.g.graph.constant(tensor)
        } else {
            self.operands.push(value);
            let mut input = self.input(&node.name, node.ty.clone());
            for (axis, size) in node.ty.shape.iter().enumerate() {
                if let Some(shared) =
                    size.as_symbol().and_then(|own| outer.setting.in_branch.get(own))
                {
                    input = self.g.resize(input, axis, shared)?;
                }
            }
            input
        };
        outer.narrow(value).map_or(Ok(inner), |narrow| self.g.mark_narrow(inner, narrow))
    }

    pub fn finish(mut self, results: &[Value]) -> (Graph, Vec<Value>) {
        for (position, &result) in results.iter().enumerate() {
            self.g.graph.output(&format!("y{position}"), result);
        }
        (self.g.finish(), self.operands)
    }
}

impl Builder {
    /// A loop that makes `trips`, and carries all of `initial`.
    pub fn repeat(
        &mut self,
        trips: &Size,
        initial: &[Value],
        fixed: &[Value],
        body: impl Fn(&mut Builder, Trip) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let how = Loop { trips: Some(trips.clone()), carried: initial.len(), conditional: false };
        self.add_loop(how, initial, fixed, body)
    }

    /// `body` gives the next carried values, and then those to stack. It is built again until each axis
    /// that a trip changes has a symbol of its own.
    pub fn add_loop(
        &mut self,
        how: Loop,
        initial: &[Value],
        fixed: &[Value],
        body: impl Fn(&mut Builder, Trip) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let mut types = initial.iter().map(|&value| self.ty(value).clone()).collect_vec();
        let mut varying = Vec::new();
        loop {
            let (mut nested, trip) = self.start_trip(&types, fixed)?;
            let results = body(&mut nested.g, trip)?;
            let known = varying.len();
            for (ty, &result) in types.iter_mut().zip(&results) {
                let next = nested.g.ty(result);
                if (next.dtype, next.rank()) != (ty.dtype, ty.rank()) {
                    refuse!(
                        "expected a carried value to keep its dtype and rank, but {ty} becomes {next}"
                    );
                }
                for (size, next) in izip!(&mut ty.shape, &next.shape) {
                    if size != next && !varying.contains(size) {
                        *size = self.graph.fresh_symbol(&varying);
                        varying.push(size.clone());
                    }
                }
            }
            if varying.len() == known {
                let (graph, captured) = nested.finish(&results);
                return Ok(self.graph.add_loop(graph, [initial, &captured].concat(), how)?);
            }
        }
    }

    /// The start of a loop's body, whose carried values have these types.
    pub fn start_trip(&mut self, types: &[Type], fixed: &[Value]) -> Result<(Nested, Trip)> {
        let mut nested = Nested::new(self, "body");
        let number = nested.input("trip", Type::new(DType::I64, []));
        let carried = types.iter().map(|ty| nested.input("carried", ty.clone())).collect();
        let fixed = nested.capture(self, fixed)?;
        nested.g.graph.label(&self.graph.current_label());
        if let Some(draw) = nested.g.draw {
            let counter = nested.g.cast(number, DType::U64)?;
            nested.g.draw = Some(nested.g.add(Op::RandomBits, &[draw, counter])?);
        }
        Ok((nested, Trip { number, carried, fixed }))
    }
}
