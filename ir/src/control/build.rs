//! Adds ops that run regions, and works out the shapes of their results.

use itertools::{Itertools, chain, izip};
use rustc_hash::FxHashMap;

use crate::{Graph, GraphError, Op, Region, Size, Type, Value};

type Result<T = Vec<Value>> = std::result::Result<T, GraphError>;

/// A result's sizes in the outer graph's terms, as far as they can be put so.
type Shape = Vec<Option<Size>>;

/// The attributes of [`Op::Loop`] that say how it runs.
#[derive(Debug, Clone, Default)]
pub struct Loop {
    pub trips: Option<Size>,
    pub carried: usize,
    pub conditional: bool,
}

/// What a region's symbols stand for outside it.
#[derive(Default)]
struct Meanings(FxHashMap<String, Size>);

impl Meanings {
    fn learn(&mut self, inner: &Size, outer: &Size) {
        if let Some(symbol) = inner.as_symbol() {
            self.0.entry(symbol.into()).or_insert_with(|| outer.clone());
        }
    }

    fn learn_all<'t>(
        &mut self,
        inputs: impl Iterator<Item = &'t Type>,
        graph: &Graph,
        args: &[Value],
    ) {
        for (input, &arg) in inputs.zip(args) {
            for (inner, outer) in input.shape.iter().zip(&graph.ty(arg).shape) {
                self.learn(inner, outer);
            }
        }
    }

    fn shape(&self, ty: &Type) -> Shape {
        let outer = |size: &Size| {
            if !size.symbols().iter().all(|&symbol| self.0.contains_key(symbol)) {
                return None;
            }
            Some(size.substitute(&|symbol| self.0.get(symbol).cloned()))
        };
        ty.shape.iter().map(outer).collect()
    }
}

impl Graph {
    /// The results of the branch that `condition` chooses. Each is a [nested](Self::nested) graph, with
    /// its operands. An axis whose size they do not agree on gets a late size.
    pub fn add_if(&mut self, condition: Value, branches: [(Graph, Vec<Value>); 2]) -> Result {
        let [then, otherwise] = branches.map(|(graph, operands)| self.region(graph, operands));
        let (then, first) = then?;
        let (otherwise, second) = otherwise?;
        let agreed = |(a, b): (Shape, Shape)| {
            izip!(a, b).map(|(a, b)| a.filter(|a| Some(a) == b.as_ref())).collect()
        };
        let shapes =
            izip!(self.shapes(&then, &first), self.shapes(&otherwise, &second)).map(agreed);
        let shapes = shapes.collect();
        let args = chain!([condition], first, second).collect_vec();
        self.add_with_results(|shape| Op::If { then, otherwise, shape }, &args, shapes)
    }

    /// The last carried values, and then the stacked ones. `body` is a [nested](Self::nested) graph.
    pub fn add_loop(&mut self, body: Graph, operands: Vec<Value>, how: Loop) -> Result {
        let Loop { trips, carried, conditional } = how;
        let (body, args) = self.region(body, operands)?;
        let mut meanings = Meanings::default();
        let fixed = args.get(carried..).unwrap_or_default();
        meanings.learn_all(body.input_types().skip(carried.saturating_add(1)), self, fixed);

        let mut shapes = Vec::new();
        for (before, after, &arg) in
            izip!(body.input_types().skip(1), body.output_types(), &args).take(carried)
        {
            let mut shape = vec![None; after.rank()];
            for (size, before, after, outer) in
                izip!(&mut shape, &before.shape, &after.shape, &self.ty(arg).shape)
            {
                if before == after {
                    meanings.learn(before, outer);
                    *size = Some(outer.clone());
                }
            }
            shapes.push(shape);
        }
        let count =
            trips.clone().filter(|_| !conditional).unwrap_or_else(|| self.fresh_symbol(&[]));
        for ty in body.output_types().skip(carried) {
            shapes.push(chain([Some(count.clone())], meanings.shape(ty)).collect());
        }
        self.add_with_results(
            |shape| Op::Loop { body, trips, carried, conditional, shape },
            &args,
            shapes,
        )
    }

    /// The results of a [nested](Self::nested) graph.
    pub fn add_call(&mut self, body: Graph, operands: Vec<Value>) -> Result {
        let (body, args) = self.region(body, operands)?;
        let shapes = self.shapes(&body, &args);
        self.add_with_results(|shape| Op::Call { body, shape }, &args, shapes)
    }

    /// Closes `graph`, and adds the operands that pass sizes to it.
    pub fn region(
        &mut self,
        mut graph: Graph,
        mut operands: Vec<Value>,
    ) -> Result<(Region, Vec<Value>)> {
        for size in graph.close() {
            operands.push(self.size_operand(size)?);
        }
        Ok((Region::new(graph)?, operands))
    }

    fn shapes(&self, region: &Region, args: &[Value]) -> Vec<Shape> {
        let mut meanings = Meanings::default();
        meanings.learn_all(region.input_types(), self, args);
        region.output_types().map(|ty| meanings.shape(ty)).collect()
    }

    fn add_with_results(
        &mut self,
        op: impl FnOnce(Vec<Size>) -> Op,
        args: &[Value],
        shapes: Vec<Shape>,
    ) -> Result {
        let mut taken = shapes.iter().flatten().flatten().cloned().collect_vec();
        let mut named = |size: Option<Size>| {
            size.unwrap_or_else(|| {
                let fresh = self.fresh_symbol(&taken);
                taken.push(fresh.clone());
                fresh
            })
        };
        let shapes =
            shapes.into_iter().map(|shape| shape.into_iter().map(&mut named).collect_vec());
        let mut shapes = shapes.collect_vec().into_iter();

        let op = op(shapes.next().unwrap_or_default());
        let dtypes = op.regions()[0].output_types().map(|ty| ty.dtype).collect_vec();
        let first = self.add(op, args)?;
        let mut results = vec![first];
        for (position, shape) in (1..).zip(shapes) {
            results.push(
                self.add(Op::ResultOf { position, dtype: dtypes[position], shape }, &[first])?,
            );
        }
        Ok(results)
    }
}
