//! Makes a valid graph from a seed. Its sizes are numbers, or the symbols `a` and `b`.

mod control;
mod patterns;

use fastrand::Rng;
use opweld_ir::{
    Binary, DType, Graph, NanRows, Op, PadMode, Reduction, Size, Tensor, Type, Unary, Value,
};

/// Floats lie in -2..2, and integers in -3..3, so they can index any axis of three or more.
pub fn random(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let value = |_| match dtype {
        DType::Bool => f64::from(rng.u8(0..4).min(1)),
        _ if dtype.is_float() => rng.f64() * 4.0 - 2.0,
        _ => f64::from(rng.i8(-3..3)),
    };
    Tensor::from_f64(dtype, shape, &(0..shape.iter().product()).map(value).collect::<Vec<_>>())
        .unwrap()
}

struct Generator {
    rng: Rng,
    graph: Graph,
    dtype: DType,
    values: Vec<Value>,
    is_wild: bool,
    /// How deep branches and loops may still nest.
    depth: usize,
}

impl Generator {
    fn new(seed: u64, dtype: DType, is_wild: bool) -> Self {
        let graph = Graph::new(&format!("seed{seed}"));
        Self { rng: Rng::with_seed(seed), graph, dtype, values: Vec::new(), is_wild, depth: 0 }
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())].clone()
    }

    fn size(&mut self) -> Size {
        let size = self.pick(&["1", "2", "3", "8", "16", "20", "a", "b", "a", "b"]);
        let is_prime = self.is_wild && self.rng.u8(..4) == 0;
        if is_prime { self.pick(&["5", "7", "17", "37"]) } else { size }.parse().unwrap()
    }

    /// An earlier value of this shape, or a new input or constant.
    fn operand(&mut self, shape: Vec<Size>) -> Value {
        let ty = Type::new(self.dtype, shape);
        let earlier: Vec<_> =
            self.values.iter().copied().filter(|&value| *self.graph.ty(value) == ty).collect();
        match ty.static_shape() {
            _ if !earlier.is_empty() && self.rng.u8(..4) > 0 => self.pick(&earlier),
            Some(shape) if self.rng.bool() => {
                self.graph.constant(random(&mut self.rng, self.dtype, &shape))
            }
            _ => self.input(ty),
        }
    }

    /// It is repeated along the axes whose sizes depend on data.
    fn input(&mut self, ty: Type) -> Value {
        let is_early = |size: &Size| size.symbols().iter().all(|own| ["a", "b"].contains(own));
        let early =
            ty.shape.iter().map(|size| if is_early(size) { size.clone() } else { 1.into() });
        let name = format!("x{}", self.graph.inputs().len());
        let input = self.graph.input(&name, Type::new(ty.dtype, early));
        if *self.graph.ty(input) == ty {
            return input;
        }
        self.graph.add(Op::Broadcast { shape: ty.shape }, &[input]).expect("it has the same rank")
    }

    /// Ops that lose no accuracy on any input, so that every difference is a fault.
    fn op(&mut self, x: Value) -> Option<(Op, Vec<Value>)> {
        let mut shape = self.graph.ty(x).shape.clone();
        let rank = shape.len();
        let last = shape.len().checked_sub(1)?;
        let axis = if self.rng.bool() { last } else { self.rng.usize(..rank) };
        let unary = |op: Op| Some((op, vec![x]));
        match self.rng.u8(..24) {
            18 | 19 => {
                let axes = (0..rank).filter(|_| self.rng.bool()).collect();
                unary(Op::Reduce { kind: Reduction::Mean, axes, keep: self.rng.u8(..4) > 0 })
            }
            20 => {
                let eps = 0.5.into();
                let weight = self.operand(vec![shape[axis].clone()]);
                let norms = [
                    Op::BatchNorm { axis, eps },
                    Op::InstanceNorm { axis, eps },
                    Op::GroupNorm { groups: 2, axis, eps },
                ];
                let norm = self.pick(&norms[..2 + usize::from(shape[axis].exact_div(2).is_some())]);
                Some((norm, vec![x, weight]))
            }
            21 => {
                unary(Op::Reduce { kind: Reduction::Sum, axes: (0..last).collect(), keep: false })
            }
            22 => unary(Op::Cumsum { axis, reverse: self.rng.bool() }),
            23 => {
                let mut pads = vec![Default::default(); rank];
                pads[axis] = (shape[axis].floor_div(3), shape[axis].floor_div(4));
                unary(Op::Unpad {
                    pads,
                    mode: self.pick(&[PadMode::Symmetric, PadMode::Replicate, PadMode::Circular]),
                })
            }
            0 => unary(self.pick(&[Unary::Tanh.into(), Unary::Neg.into(), Op::Relu, Op::Silu])),
            1..=4 => {
                // Sometimes it is `x` that stretches, along its axes of one or a new first axis.
                for size in shape.iter_mut().filter(|size| **size == 1) {
                    *size = if self.rng.bool() { self.size() } else { 1.into() };
                }
                if self.rng.u8(..5) == 0 {
                    shape.insert(0, self.size());
                }
                let stretched = shape
                    .into_iter()
                    .map(|size| if self.rng.u8(..5) == 0 { 1.into() } else { size })
                    .collect();
                Some((
                    self.pick(&[Binary::Add, Binary::Mul, Binary::Max]).into(),
                    vec![x, self.operand(stretched)],
                ))
            }
            5 => unary(Op::Reduce {
                kind: self.pick(&[Reduction::Mean, Reduction::Max]),
                axes: vec![axis],
                keep: self.rng.u8(..4) > 0,
            }),
            6 => unary(self.pick(&[
                Op::Softmax { axis },
                Op::LayerNorm { axis, eps: 0.5.into() },
                Op::RmsNorm { axis, eps: 0.5.into() },
            ])),
            7 => {
                let mut perm: Vec<_> = (0..rank).collect();
                self.rng.shuffle(&mut perm);
                unary(Op::Transpose { perm })
            }
            8 => {
                let size = shape.remove(axis);
                match size.exact_div(2) {
                    Some(half) if self.rng.bool() => {
                        drop(shape.splice(axis..axis, [2.into(), half]))
                    }
                    _ => {
                        *shape.get_mut(axis.saturating_sub(1))? =
                            shape.get(axis.saturating_sub(1))? * size
                    }
                }
                unary(Op::Reshape { shape })
            }
            9 => unary(Op::Slice {
                axis,
                start: shape[axis].floor_div(2),
                len: shape[axis].ceil_div(2),
                step: 1,
            }),
            10 => {
                let mut pads = vec![Default::default(); rank];
                pads[axis] = (self.rng.i64(0..3).into(), self.rng.i64(0..3).into());
                unary(Op::Pad {
                    pads,
                    mode: self.pick(&[PadMode::Constant, PadMode::Reflect, PadMode::Circular]),
                })
            }
            11 => Some((Op::Concat { axis }, vec![x, self.operand(shape)])),
            12 => {
                let indices = self.graph.constant(Tensor::new(&[3], &[0i32, -1, 0]).unwrap());
                Some((Op::Gather { axis }, vec![x, indices]))
            }
            13 | 14 => {
                let batch = if self.rng.bool() { 0 } else { last.saturating_sub(1) };
                let columns = self.size();
                let weights =
                    self.operand([&shape[..batch], &[shape[last].clone(), columns]].concat());
                Some((Op::Matmul, vec![x, weights]))
            }
            17 => unary(Op::Window {
                axis,
                len: shape[axis].ceil_div(2),
                stride: self.rng.i64(1..3),
                dilation: 1,
            }),
            15 => unary(Op::Broadcast { shape: [vec![self.size()], shape].concat() }),
            _ => {
                let op = Op::Attention {
                    scale: Some(0.05.into()),
                    causal: self.rng.bool(),
                    nan_rows: NanRows::ZeroMasked,
                };
                Some((op, vec![x, self.operand(shape.clone()), self.operand(shape)]))
            }
        }
    }

    /// The result of a pattern on `x`. Its steps may be used again too, which a rule must notice.
    fn pattern(&mut self, x: Value) -> Option<Value> {
        let pattern = patterns::draw(&mut self.rng, self.graph.ty(x))?;
        let live = pattern.liveness();
        let mut new = std::collections::HashMap::new();
        for value in pattern.values().filter(|value| live[value.index()]) {
            let node = pattern.node(value);
            let args: Vec<_> = node.args.iter().map(|arg| new[arg]).collect();
            let copy = match (&node.op, node.ty.static_shape()) {
                (Op::Input(_), _) if &*node.name == "x" => x,
                (Op::Input(_), Some(shape)) if patterns::WEIGHTS.contains(&&*node.name) => {
                    self.graph.constant(random(&mut self.rng, self.dtype, &shape))
                }
                (Op::Input(_), _) => self.operand(node.ty.shape.clone()),
                _ => self.graph.copy(node, &args),
            };
            new.insert(value, copy);
            if node.ty.dtype == self.dtype && !args.is_empty() && self.rng.u8(..12) == 0 {
                self.values.insert(0, copy);
            }
        }
        Some(new[&pattern.outputs()[0].1])
    }

    fn finish(mut self, steps: std::ops::Range<usize>) -> Graph {
        let first = self.graph.input("x", Type::new(self.dtype, ["a", "b"].map(Size::symbol)));
        let shape = (0..self.rng.usize(2..4)).map(|_| self.size()).collect();
        let second = self.operand(shape);
        self.values = vec![first, second];
        for _ in 0..self.rng.usize(steps) {
            let x = if self.rng.u8(..4) > 0 {
                self.values[self.values.len() - 1]
            } else {
                self.pick(&self.values.clone())
            };
            let added = if self.is_wild && self.rng.bool() {
                self.pattern(x)
            } else if self.depth > 0 && self.rng.u8(..3) == 0 {
                self.control(x)
            } else {
                self.op(x).and_then(|(op, args)| self.graph.add(op, &args).ok())
            };
            let is_small = |value: &Value| {
                let count = self.graph.ty(*value).count().evaluate(&|_| Some(20));
                count.is_some_and(|count| count < 50_000)
            };
            self.values.extend(added.filter(is_small));
        }
        let other = self.pick(&self.values.clone());
        self.graph.output("y", self.values[self.values.len() - 1]);
        self.graph.output("z", other);
        let third = self.pick(&self.values.clone());
        self.graph.output("s", third);
        self.graph
    }
}

/// In f32, and well conditioned.
pub fn tame(seed: u64) -> Graph {
    Generator::new(seed, DType::F32, false).finish(4..20)
}

/// The same with branches, loops, sorts, and sizes that depend on data.
pub fn flowing(seed: u64) -> Graph {
    Generator { depth: 2, ..Generator::new(seed, DType::F32, false) }.finish(3..9)
}

/// In any float type, and half made of patterns, which may round, cancel and branch.
pub fn wild(seed: u64) -> Graph {
    use DType::{BF16, F16, F32, F64};
    let dtypes = [F32, F32, BF16, F32, F64, F32, F16];
    Generator::new(seed, dtypes[seed as usize % dtypes.len()], true).finish(2..9)
}
