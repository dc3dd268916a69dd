//! The graph under construction, and the steps that translations are written in.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use itertools::Itertools;
use opweld_ir::{Binary, DType, Formula, Graph, Op, PadMode, Reduction, Size, Tensor, Type, Value};

use crate::error::{Fault, Result, refuse};
use crate::known::{Knowledge, Known};
use crate::late::Late;
use crate::narrow::Narrow;
use crate::{proto, tensors};

/// Longer results of shape arithmetic are data, such as positions, and stay as their ops.
pub(crate) const LONGEST_SHAPE: i64 = 64;

/// What holds for a whole model.
pub(crate) struct Setting {
    pub opset: i64,
    pub is_random: bool,
    /// How many nodes have been translated.
    pub translated: Cell<usize>,
    /// See [`Inputs::in_branch`](crate::inputs::Inputs::in_branch).
    pub in_branch: HashMap<String, Size>,
}

pub(crate) struct Builder {
    pub graph: Graph,
    pub setting: Rc<Setting>,
    /// The inputs that may be made constants, if they decide a shape.
    pub offered: Vec<String>,
    pub late: Late,
    /// A u64 that differs from call to call, and in a loop from trip to trip.
    pub draw: Option<Value>,
    knowledge: Knowledge,
    from_shapes: HashSet<Value>,
    narrow: HashMap<Value, Narrow>,
    /// Values that a call must be able to compute, even if no output needs them.
    checked: Vec<Value>,
}

/// A value, or a number that takes the dtype of the operand beside it.
#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Value(Value),
    Number(f64),
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl Builder {
    pub fn new(graph: Graph, setting: Rc<Setting>) -> Self {
        Self {
            graph,
            setting,
            offered: Vec::new(),
            late: Late::default(),
            draw: None,
            narrow: HashMap::new(),
            knowledge: Knowledge::default(),
            from_shapes: HashSet::new(),
            checked: Vec::new(),
        }
    }

    /// The graph without what no output needs, which is most of its shape arithmetic.
    pub fn finish(self) -> Graph {
        self.graph.pruned(self.checked.into_iter())
    }

    pub fn stored(&mut self, stored: &proto::Tensor) -> Result<Value, String> {
        let value = self.graph.constant(tensors::read(stored)?);
        self.graph.check_limits(value)?;
        self.narrow.extend(Narrow::of(stored.data_type.into()).map(|narrow| (value, narrow)));
        Ok(value)
    }

    /// The type that `x` has in the model, if the IR lacks that. Ops that move elements keep it.
    pub fn narrow(&self, mut x: Value) -> Option<Narrow> {
        while !self.narrow.contains_key(&x) && self.graph.node(x).op.is_view() {
            x = self.graph.node(x).args[0];
        }
        self.narrow.get(&x).copied()
    }

    /// The same elements, as a value that is known to be of that type.
    pub fn mark_narrow(&mut self, x: Value, narrow: Narrow) -> Result<Value> {
        let marked = self.add(Op::Reshape { shape: self.shape(x) }, &[x])?;
        self.narrow.insert(marked, narrow);
        Ok(marked)
    }

    pub fn ty(&self, x: Value) -> &Type {
        self.graph.ty(x)
    }

    pub fn dtype(&self, x: Value) -> DType {
        self.ty(x).dtype
    }

    pub fn rank(&self, x: Value) -> usize {
        self.ty(x).rank()
    }

    pub fn shape(&self, x: Value) -> Vec<Size> {
        self.ty(x).shape.clone()
    }

    /// The sizes of an operand that must have rank `N`.
    pub fn dims<const N: usize>(&self, x: Value) -> Result<[Size; N]> {
        let wrong = |_| format!("expected an operand of rank {N}, but found {}", self.ty(x)).into();
        self.shape(x).try_into().map_err(wrong)
    }

    /// The shape of an operand that must have rank `least` or more.
    pub fn shape_of_rank(&self, x: Value, least: usize) -> Result<Vec<Size>> {
        if self.rank(x) < least {
            refuse!("expected an operand of rank {least} or more, but found {}", self.ty(x));
        }
        Ok(self.shape(x))
    }
}

/// Arithmetic.
impl Builder {
    pub fn add(&mut self, op: impl Into<Op>, args: &[Value]) -> Result<Value> {
        Ok(self.graph.add(op, args)?)
    }

    /// Several steps of arithmetic, written as they are read.
    pub fn formula<const N: usize>(
        &mut self,
        args: [Value; N],
        build: impl for<'t> FnOnce([Formula<'t>; N]) -> Formula<'t>,
    ) -> Result<Value> {
        Ok(Formula::build(&mut self.graph, &args, |terms| {
            build(std::array::from_fn(|position| terms[position]))
        })?)
    }

    pub fn binary(
        &mut self,
        op: Binary,
        a: impl Into<Operand>,
        b: impl Into<Operand>,
    ) -> Result<Value> {
        let args = self.pair(a.into(), b.into());
        self.add(op, &args)
    }

    pub fn select(
        &mut self,
        condition: Value,
        yes: impl Into<Operand>,
        no: impl Into<Operand>,
    ) -> Result<Value> {
        let [yes, no] = self.pair(yes.into(), no.into());
        self.add(Op::Select, &[condition, yes, no])
    }

    fn pair(&mut self, a: Operand, b: Operand) -> [Value; 2] {
        let dtype = match (a, b) {
            (Operand::Value(x), _) | (_, Operand::Value(x)) => self.dtype(x),
            _ => DType::F32,
        };
        [a, b].map(|operand| match operand {
            Operand::Value(value) => value,
            Operand::Number(number) => self.graph.scalar(dtype, number),
        })
    }

    /// `x * factor`, or just `x` if the factor is 1.
    pub fn scale(&mut self, x: Value, factor: f64) -> Result<Value> {
        if factor == 1.0 { Ok(x) } else { self.binary(Binary::Mul, x, factor) }
    }

    pub fn cast(&mut self, x: Value, to: DType) -> Result<Value> {
        if self.dtype(x) == to { Ok(x) } else { self.add(Op::Cast { to }, &[x]) }
    }

    /// Runs a formula of several steps in f32 if `x` is a half float, so that it rounds once.
    pub fn widened(
        &mut self,
        x: Value,
        formula: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let dtype = self.dtype(x);
        let wide = self.cast(x, dtype.widened())?;
        let result = formula(self, wide)?;
        self.cast(result, dtype)
    }

    pub fn reduce(
        &mut self,
        kind: Reduction,
        x: Value,
        axes: &[usize],
        keep: bool,
    ) -> Result<Value> {
        if axes.is_empty() {
            return Ok(x);
        }
        self.add(Op::Reduce { kind, axes: axes.iter().copied().sorted().collect(), keep }, &[x])
    }

    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        let mut args = [a, b];
        let inner = [self.rank(a).checked_sub(1), Some(self.rank(b).saturating_sub(2))];
        if self.rank(b) > 0 {
            self.equate(&mut args, &inner)?;
        }
        self.add(Op::Matmul, &args)
    }
}

/// Movement. A step that would change nothing adds no node.
impl Builder {
    pub fn reshape(&mut self, x: Value, shape: impl Into<Vec<Size>>) -> Result<Value> {
        let shape = shape.into();
        if self.ty(x).shape == shape { Ok(x) } else { self.add(Op::Reshape { shape }, &[x]) }
    }

    pub fn broadcast(&mut self, x: Value, shape: impl Into<Vec<Size>>) -> Result<Value> {
        let shape = shape.into();
        if self.ty(x).shape == shape { Ok(x) } else { self.add(Op::Broadcast { shape }, &[x]) }
    }

    pub fn transpose(&mut self, x: Value, perm: impl Into<Vec<usize>>) -> Result<Value> {
        let perm = perm.into();
        if perm.iter().copied().eq(0..self.rank(x)) {
            Ok(x)
        } else {
            self.add(Op::Transpose { perm }, &[x])
        }
    }

    pub fn slice(
        &mut self,
        x: Value,
        axis: usize,
        start: Size,
        len: Size,
        step: i64,
    ) -> Result<Value> {
        if start == 0 && step == 1 && self.ty(x).shape.get(axis) == Some(&len) {
            Ok(x)
        } else {
            self.add(Op::Slice { axis, start, len, step }, &[x])
        }
    }

    pub fn concat(&mut self, mut parts: Vec<Value>, axis: usize) -> Result<Value> {
        for other in (0..self.rank(parts[0])).filter(|&other| other != axis) {
            let axes = parts.iter().map(|&part| (other < self.rank(part)).then_some(other));
            let axes = axes.collect_vec();
            self.equate(&mut parts, &axes)?;
        }
        if let [only] = parts[..] { Ok(only) } else { self.add(Op::Concat { axis }, &parts) }
    }

    /// `x` with `count` more axes of size 1, after its own.
    pub fn append_axes(&mut self, x: Value, count: usize) -> Result<Value> {
        self.reshape(x, [self.shape(x), vec![1.into(); count]].concat())
    }

    /// `x` with its axis `from` moved to the position `to`.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let mut perm = (0..self.rank(x)).filter(|&axis| axis != from).collect_vec();
        perm.insert(to, from);
        self.transpose(x, perm)
    }

    pub fn insert_axis(&mut self, x: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape(x);
        shape.insert(axis, 1.into());
        self.reshape(x, shape)
    }

    pub fn flatten(&mut self, x: Value) -> Result<Value> {
        self.reshape(x, [self.ty(x).count()])
    }

    /// The entry at `position`, without `axis`.
    pub fn entry(&mut self, x: Value, axis: usize, position: i64) -> Result<Value> {
        let one = self.slice(x, axis, position.into(), 1.into(), 1)?;
        let mut shape = self.shape(one);
        shape.remove(axis);
        self.reshape(one, shape)
    }

    /// Equal parts along `axis`.
    pub fn chunks(&mut self, x: Value, axis: usize, count: i64) -> Result<Vec<Value>> {
        let len = self.shape_of_rank(x, axis + 1)?[axis].floor_div(count);
        let x = self.resize(x, axis, &(&len * count))?;
        (0..count).map(|number| self.slice(x, axis, &len * number, len.clone(), 1)).collect()
    }

    /// `parts` along a new `axis`.
    pub fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let parts = parts.iter().map(|&part| self.insert_axis(part, axis)).try_collect()?;
        self.concat(parts, axis)
    }

    pub fn reverse(&mut self, x: Value, axis: usize) -> Result<Value> {
        let len = self.ty(x).shape[axis].clone();
        self.slice(x, axis, &len - 1, len, -1)
    }

    /// With zeros along one axis. A negative amount crops.
    pub fn pad(&mut self, x: Value, axis: usize, before: Size, after: Size) -> Result<Value> {
        if before == 0 && after == 0 {
            return Ok(x);
        }
        let mut pads = vec![Default::default(); self.rank(x)];
        pads[axis] = (before, after);
        self.add(Op::Pad { pads, mode: PadMode::Constant }, &[x])
    }

    pub fn gather(&mut self, x: Value, axis: usize, indices: Value) -> Result<Value> {
        self.add(Op::Gather { axis }, &[x, indices])
    }

    pub fn full(
        &mut self,
        dtype: DType,
        number: f64,
        shape: impl Into<Vec<Size>>,
    ) -> Result<Value> {
        let scalar = self.graph.scalar(dtype, number);
        self.broadcast(scalar, shape)
    }

    /// The positions along `axis` of a value of this shape, made to broadcast against it.
    pub fn positions(&mut self, shape: &[Size], axis: usize) -> Result<Value> {
        let positions = self.iota(&shape[axis])?;
        self.append_axes(positions, shape.len() - axis - 1)
    }

    /// The coordinates of row-major offsets into `shape`.
    pub fn unravel(&mut self, offsets: Value, shape: &[Size]) -> Result<Vec<Value>> {
        let coordinate = |axis: usize| {
            self.formula([offsets], |[offset]| {
                let lines = offset / offset.size(Size::product(&shape[axis + 1..]).maximum(1));
                if axis == 0 {
                    lines
                } else {
                    lines.binary(Binary::Rem, offset.size(shape[axis].maximum(1)))
                }
            })
        };
        (0..shape.len()).map(coordinate).collect()
    }

    pub fn iota(&mut self, len: &Size) -> Result<Value> {
        self.add(Op::Iota { len: len.clone() }, &[])
    }
}

/// Sizes that ONNX takes to be equal although they are spelled differently. A reshape renames
/// one to the other, and its condition turns a real mismatch into an error at the call.
impl Builder {
    /// One axis at a time: equal counts would not show that several sizes are each equal.
    pub fn resize(&mut self, x: Value, axis: usize, size: &Size) -> Result<Value> {
        let mut shape = self.shape(x);
        if (&shape[axis] - size).as_constant().is_some_and(|excess| excess != 0) {
            refuse!("expected size {size} on axis {axis}, but found {}", self.ty(x));
        }
        shape[axis] = size.clone();
        self.reshape(x, shape)
    }

    /// Prepares `x` to be broadcast to `shape`.
    pub fn fit(&mut self, x: Value, shape: &[Size]) -> Result<Value> {
        let x = self.graph.stretched(x, shape)?;
        let fits = |(size, target): (&Size, &Size)| size == target || *size == 1;
        let mut pairs = self.ty(x).shape.iter().rev().zip(shape.iter().rev());
        if self.rank(x) > shape.len() || !pairs.all(fits) {
            refuse!("{} does not broadcast to {shape:?}", self.ty(x));
        }
        Ok(x)
    }

    /// Gives each operand that has an entry in `axes` the simplest of their sizes on it.
    pub fn equate(&mut self, args: &mut [Value], axes: &[Option<usize>]) -> Result<()> {
        let size = |(&arg, &axis): (&Value, &Option<usize>)| Some(&self.ty(arg).shape[axis?]);
        let sizes = args.iter().zip(axes).filter_map(size);
        let simplest = sizes.min_by_key(|size| size.complexity());
        let Some(simplest) = simplest.cloned() else { return Ok(()) };
        for (arg, axis) in args.iter_mut().zip(axes) {
            // Constants that differ are left for the op's own error, which shows every operand.
            if let Some(axis) =
                axis.filter(|&axis| self.ty(*arg).shape[axis].as_constant().is_none())
            {
                *arg = self.resize(*arg, axis, &simplest)?;
            }
        }
        Ok(())
    }
}

/// Values that decide shapes, and shapes that become values.
impl Builder {
    pub fn known(&mut self, x: Value) -> Result<Known> {
        self.knowledge.of(&self.graph, x)
    }

    /// The elements of an operand that decides an axis or a rank, and so has to be known now.
    pub fn integers(&mut self, x: Value) -> Result<Vec<i64>> {
        self.check_integers(x)?;
        let constant = |size: &Size| size.as_constant().ok_or_else(|| Fault::needs_sizes([size]));
        self.known(x)?.sizes().iter().map(constant).collect()
    }

    pub fn check_integers(&self, x: Value) -> Result<()> {
        if !self.dtype(x).is_integer() {
            refuse!("expected integers for sizes or axes, but found {}", self.ty(x));
        }
        Ok(())
    }

    /// The only element of such an operand.
    pub fn number(&mut self, x: Value) -> Result<f64> {
        let scalar = self.reshape(x, [])?;
        Ok(self.known(scalar)?.constant()?.to_f64()[0])
    }

    /// The elements of `x`, if they are constants.
    pub fn constant(&mut self, x: Value) -> Option<Tensor> {
        if let Op::Constant(tensor) = &self.graph.node(x).op {
            return Some(tensor.clone());
        }
        self.known(x).ok()?.constant().ok().cloned()
    }

    /// The u8 constant that `x` is, in whatever shape.
    pub fn stored_bytes(&self, x: Value) -> Option<Tensor> {
        let node = self.graph.node(x);
        match &node.op {
            Op::Constant(tensor) if tensor.dtype() == DType::U8 => Some(tensor.clone()),
            Op::Reshape { .. } => self.stored_bytes(node.args[0]),
            _ => None,
        }
    }

    /// A size as an i64 scalar.
    pub fn size(&mut self, size: &Size) -> Result<Value> {
        match size.as_constant() {
            Some(n) => Ok(self.graph.constant(Tensor::new(&[], &[n])?)),
            None => self.add(Op::Size { of: size.clone() }, &[]),
        }
    }

    /// A tensor of type `ty` with these elements.
    pub fn materialise(&mut self, ty: Type, sizes: Vec<Size>) -> Result<Value> {
        let shape = ty.static_shape().ok_or_else(|| Fault::needs_sizes(&ty.shape))?;
        let known = Known::new(ty.dtype, &shape, sizes)?;
        let value = match &known {
            Known::Constant(tensor) => self.graph.constant(tensor.clone()),
            Known::Sizes(sizes) => {
                let mut parts = Vec::new();
                for size in sizes {
                    let scalar = self.size(size)?;
                    parts.push(self.append_axes(scalar, usize::from(sizes.len() > 1))?);
                }
                let joined = self.concat(parts, 0)?;
                let shaped = self.reshape(joined, ty.shape)?;
                self.cast(shaped, ty.dtype)?
            }
        };
        self.knowledge.record(value, known);
        self.from_shapes.insert(value);
        Ok(value)
    }

    /// The shape of `x`, for use as a value. It means nothing in a call that cannot compute `x`.
    pub fn measure(&mut self, x: Value) -> Vec<Size> {
        self.checked.push(x);
        self.shape(x)
    }

    /// Makes a call fail unless a shape that no operand has, `own`, broadcasts to `shape`.
    pub fn check_broadcast(&mut self, own: Vec<Size>, shape: &[Size]) -> Result<()> {
        let scalar = self.graph.scalar(DType::Bool, 0.0);
        let stand_in = self.broadcast(scalar, own)?;
        let stretched = self.fit(stand_in, shape)?;
        self.checked.push(stretched);
        Ok(())
    }

    /// Makes a call fail if `divisor` is zero, although the division is done at import.
    pub fn check_divisor(&mut self, divisor: &Size) -> Result<()> {
        let divisor = self.size(divisor)?;
        let quotient = self.binary(Binary::Div, 1.0, divisor)?;
        self.checked.push(quotient);
        Ok(())
    }

    pub fn is_from_a_shape(&self, x: Value) -> bool {
        self.from_shapes.contains(&x)
    }

    /// A result of shape arithmetic as its elements, free of the ops that computed them.
    pub fn simplified(&mut self, x: Value) -> Result<Value> {
        let ty = self.ty(x).clone();
        let short = ty.count().as_constant().is_some_and(|count| count <= LONGEST_SHAPE);
        if !short || !matches!(ty.dtype, DType::I64 | DType::I32 | DType::Bool) {
            return Ok(x);
        }
        self.known(x).map_or(Ok(x), |known| self.materialise(ty, known.sizes()))
    }
}
