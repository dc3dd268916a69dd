//! Branches, loops, sorts and late sizes. What decides them is a graph's first input, as it is given, so
//! that no rounding can change a shape.

use opweld_ir::{Binary, DType, Graph, Loop, Op, Reduction, Size, Type, Unary, Value};

use crate::Generator;

impl Generator {
    pub(crate) fn control(&mut self, x: Value) -> Option<Value> {
        let axis = self.rng.choice(0..self.graph.ty(x).rank())?;
        match self.rng.u8(..4) {
            0 => self.branch(x, axis),
            1 => self.repeat(x),
            2 => {
                let count = self.positives()?;
                let len = self.graph.bind_size(count).ok()?.minimum(&self.graph.ty(x).shape[axis]);
                self.graph.add(Op::Slice { axis, start: 0.into(), len, step: 1 }, &[x]).ok()
            }
            _ => {
                let first = self.graph.inputs()[0];
                let descending = self.rng.bool();
                let order =
                    self.graph.add(Op::Argsort { axis: 1, descending, len: None }, &[first]);
                self.graph.add(Op::Cast { to: self.dtype }, &[order.ok()?]).ok()
            }
        }
    }

    /// One more than how many entries of the first input are positive.
    fn positives(&mut self) -> Option<Value> {
        let first = self.graph.inputs()[0];
        let zero = self.graph.scalar(self.dtype, 0.0);
        let one = self.graph.scalar(DType::I64, 1.0);
        let is_positive = self.graph.add(Binary::Gt, &[first, zero]).ok()?;
        let ones = self.graph.add(Op::Cast { to: DType::I64 }, &[is_positive]).ok()?;
        let sum = Op::Reduce { kind: Reduction::Sum, axes: vec![0, 1], keep: false };
        let count = self.graph.add(sum, &[ones]).ok()?;
        self.graph.add(Binary::Add, &[count, one]).ok()
    }

    fn branch(&mut self, x: Value, axis: usize) -> Option<Value> {
        let count = self.positives()?;
        let one = self.graph.scalar(DType::I64, 1.0);
        let parity = self.graph.add(Binary::And, &[count, one]).ok()?;
        let is_odd = self.graph.add(Binary::Eq, &[parity, one]).ok()?;
        let doubles = self.rng.bool();
        let mut arm = |doubles: bool| {
            let operands = vec![self.graph.inputs()[0], x];
            let mut graph = self.graph.nested("branch");
            graph.input("first", self.graph.ty(operands[0]).clone());
            let own = graph.input("x", self.graph.ty(x).clone());
            let (mut graph, mut y) = self.same_type(graph, own);
            if doubles {
                y = graph.add(Op::Concat { axis }, &[y, own]).ok()?;
            }
            graph.output("y", y);
            Some((graph, operands))
        };
        let arms = [arm(doubles)?, arm(false)?];
        Some(self.graph.add_if(is_odd, arms).ok()?[0])
    }

    fn repeat(&mut self, x: Value) -> Option<Value> {
        let mut body = self.graph.nested("body");
        body.input("trip", Type::new(DType::I64, Vec::<Size>::new()));
        let carried = body.input("x", self.graph.ty(x).clone());
        let (mut body, next) = self.same_type(body, carried);
        let bounded = body.add(Unary::Tanh, &[next]).ok()?;
        body.output("next", bounded);
        body.output("stacked", self.pick(&[carried, next, bounded]));
        let trips = self.pick(&[1.into(), 3.into(), Size::symbol("a").minimum(4)]);
        let how = Loop { trips: Some(trips), carried: 1, conditional: false };
        let results = self.graph.add_loop(body, vec![x], how).ok()?;
        Some(self.pick(&results))
    }

    /// A few steps from `x` in a region, each of which keeps its type and needs no further input.
    fn same_type(&mut self, graph: Graph, mut x: Value) -> (Graph, Value) {
        let mut inner =
            Self { rng: self.rng.fork(), graph, values: vec![x], depth: self.depth - 1, ..*self };
        for _ in 0..8 {
            let before = inner.graph.clone();
            let next = if inner.depth > 0 && inner.rng.u8(..8) == 0 {
                inner.repeat(x)
            } else {
                inner.op(x).and_then(|(op, args)| inner.graph.add(op, &args).ok())
            };
            let is_closed = inner.graph.inputs().len() == before.inputs().len();
            match next.filter(|&next| is_closed && inner.graph.ty(next) == inner.graph.ty(x)) {
                Some(next) => x = next,
                None => inner.graph = before,
            }
        }
        (inner.graph, x)
    }
}
