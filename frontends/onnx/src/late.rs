//! Sizes that only a call can tell, because they depend on data or pass through a float.
//!
//! Each such element becomes a symbol that the call binds. The other elements of its shape stay as
//! they are known, so one computed size does not cost a tensor its constant ones.

use std::collections::HashMap;

use itertools::Itertools;
use opweld_ir::Binary::{self, Max, Min};
use opweld_ir::{DType, Graph, Op, Reduction, Size, Unary, Update, Value};

use crate::builder::{Builder, LONGEST_SHAPE};
use crate::error::{Fault, Result};
use crate::known::{Known, MOST_ELEMENTS, symbolic};

/// Longer than any axis, yet far from overflowing a size.
pub(crate) const ENDLESS: i64 = 1 << 48;

/// How many ops back an element, or its sign, is followed.
const DEEPEST: usize = 24;

#[derive(Default)]
pub(crate) struct Late {
    elements: HashMap<Value, Vec<Size>>,
    /// The symbols that stand for how far below zero an element is.
    shortfalls: Vec<Size>,
    abbreviations: HashMap<Size, Size>,
    /// For a mask, where it is true.
    nonzero: HashMap<Value, Value>,
}

impl Builder {
    /// The elements of an integer operand.
    pub fn sizes(&mut self, x: Value) -> Result<Vec<Size>> {
        self.check_integers(x)?;
        self.ask_for_values(x)?;
        self.elements(x, DEEPEST)
    }

    /// The same for sizes that cannot be negative.
    pub fn lengths(&mut self, x: Value) -> Result<Vec<Size>> {
        self.sizes(x)?.into_iter().map(|size| self.abbreviated(size)).collect()
    }

    /// The same for an operand that has one element.
    pub fn only_size(&mut self, x: Value) -> Result<Size> {
        let scalar = self.reshape(x, [])?;
        Ok(self.sizes(scalar)?.remove(0))
    }

    /// The same for a count that is data by its nature, so that no input is bound for it.
    pub fn late_size(&mut self, x: Value) -> Result<Size> {
        let scalar = self.reshape(x, [])?;
        Ok(self.elements(scalar, DEEPEST)?.remove(0).maximum(0))
    }

    /// Fails with an input that has been offered a value, if such values would make `x` a constant.
    pub fn ask_for_values(&mut self, x: Value) -> Result<()> {
        if self.offered.is_empty() {
            return Ok(());
        }
        let Err(wanted @ Fault::NeedsValue(_)) = self.known(x) else { return Ok(()) };
        let is_needed = self.graph.needed_for([x].into_iter());
        let needed = self.graph.values().filter(|value| is_needed[value.index()]);
        let can_be_computed =
            needed.map(|value| self.graph.node(value)).all(|node| match &node.op {
                Op::Input(_) => self.offered.iter().any(|name| **name == *node.name),
                Op::Constant(tensor) => tensor.count() <= MOST_ELEMENTS,
                op => !op.is_control() && *op != Op::CallNumber,
            });
        if can_be_computed { Err(wanted) } else { Ok(()) }
    }

    /// Whether a size is made from an element that may be negative.
    pub fn has_signed_data(&self, size: &Size) -> bool {
        size.symbols()
            .into_iter()
            .any(|symbol| self.late.shortfalls.contains(&Size::symbol(symbol)))
    }

    /// A symbol for such a size, which keeps the expressions made from it short. It cannot be negative.
    pub fn abbreviated(&mut self, size: Size) -> Result<Size> {
        if !self.has_signed_data(&size) {
            return Ok(size);
        }
        if let Some(symbol) = self.late.abbreviations.get(&size) {
            return Ok(symbol.clone());
        }
        let value = self.size(&size)?;
        let symbol = self.graph.bind_size(value)?;
        self.late.abbreviations.insert(size, symbol.clone());
        Ok(symbol)
    }

    fn elements(&mut self, x: Value, depth: usize) -> Result<Vec<Size>> {
        let unknown = match self.known(x) {
            Ok(known) => return Ok(known.sizes()),
            Err(fault) => fault,
        };
        if let Some(sizes) = self.late.elements.get(&x) {
            return Ok(sizes.clone());
        }
        let count = self.ty(x).count();
        let Some(count) = count.as_constant() else { return Err(Fault::needs_sizes([&count])) };
        if count > LONGEST_SHAPE {
            return Err(unknown);
        }
        let sizes = match self.followed(x, depth)? {
            Some(sizes) => sizes,
            None => (0..count).map(|position| self.bind(x, position)).try_collect()?,
        };
        self.late.elements.insert(x, sizes.clone());
        Ok(sizes)
    }

    /// The elements of `x` from those of its operands, if some of those may be known.
    fn followed(&mut self, x: Value, depth: usize) -> Result<Option<Vec<Size>>> {
        let node = self.graph.node(x).clone();
        let is_short = |&arg: &Value| {
            let ty = self.ty(arg);
            let is_whole = matches!(ty.dtype, DType::I64 | DType::I32 | DType::Bool);
            is_whole
                && ty
                    .static_shape()
                    .is_some_and(|shape| shape.iter().product::<usize>() <= LONGEST_SHAPE as usize)
        };
        let moves = match node.op {
            Op::Reshape { .. }
            | Op::Transpose { .. }
            | Op::Broadcast { .. }
            | Op::Concat { .. } => true,
            Op::Slice { .. } | Op::Gather { .. } | Op::Cast { .. } => true,
            ref op => op.is_elementwise() && node.ty.count() != 1,
        };
        let is_fixed = node.op.sizes().iter().all(|size| size.as_constant().is_some());
        let shape = node.ty.static_shape().filter(|_| is_fixed && moves && depth > 0);
        let Some(shape) = shape.filter(|_| node.args.iter().all(is_short)) else { return Ok(None) };
        let mut operands = Vec::new();
        for &arg in &node.args {
            let ty = self.ty(arg).clone();
            let sizes = self.elements(arg, depth - 1)?;
            let known = Known::new(ty.dtype, &ty.static_shape().unwrap_or_default(), sizes)?;
            operands.push((ty, known));
        }
        let operands = operands.iter().map(|(ty, known)| (ty, known)).collect_vec();
        Ok(symbolic(&node, &shape, &operands).ok().flatten())
    }

    fn bind(&mut self, x: Value, position: i64) -> Result<Size> {
        let flat = self.flatten(x)?;
        let element = self.entry(flat, 0, position)?;
        let element = self.cast(element, DType::I64)?;
        let mut bind_clamped = |sign: f64| {
            let clamped = self.formula([element], |[element]| {
                (element.binary(Max, -ENDLESS as f64).binary(Min, ENDLESS as f64) * sign)
                    .binary(Max, 0.0)
            })?;
            Ok::<_, Fault>(self.graph.bind_size(clamped)?)
        };
        let excess = bind_clamped(1.0)?;
        let shortfall = bind_clamped(-1.0)?;
        if is_never_negative(&self.graph, x, DEEPEST / 2) {
            return Ok(excess);
        }
        self.late.shortfalls.push(shortfall.clone());
        Ok(excess - shortfall)
    }

    /// The offsets at which a mask is true, in order.
    pub fn nonzero(&mut self, mask: Value) -> Result<Value> {
        if let Some(&offsets) = self.late.nonzero.get(&mask) {
            return Ok(offsets);
        }
        let flat = self.flatten(mask)?;
        let is_set = self.cast(flat, DType::Bool)?;
        let ones = self.cast(is_set, DType::I64)?;
        let total = self.reduce(Reduction::Sum, ones, &[0], false)?;
        let count = self.late_size(total)?;
        // The others all go to a last slot, which is dropped.
        let len = self.ty(mask).count();
        let slots = self.formula([is_set, ones], |[is_set, ones]| {
            is_set.select(ones.map(Op::Cumsum { axis: 0, reverse: false }), ones.size(&len + 1))
                - 1.0
        })?;
        let empty = self.full(DType::I64, 0.0, [&len + 1])?;
        let offsets = self.iota(&len)?;
        let packed =
            self.add(Op::Scatter { axis: 0, update: Update::Set }, &[empty, slots, offsets])?;
        let found = self.slice(packed, 0, 0.into(), count, 1)?;
        self.late.nonzero.insert(mask, found);
        Ok(found)
    }
}

/// True only if that can be proved, for numbers that do not wrap around.
fn is_never_negative(graph: &Graph, x: Value, depth: usize) -> bool {
    let node = graph.node(x);
    let holds = |&arg: &Value| depth > 0 && is_never_negative(graph, arg, depth - 1);
    match &node.op {
        _ if !node.ty.dtype.is_float() && !node.ty.dtype.is_signed_integer() => true,
        Op::Constant(tensor) => {
            tensor.count() <= MOST_ELEMENTS && tensor.to_f64().iter().all(|&x| x >= 0.0)
        }
        Op::Size { of } => of.is_never_negative(),
        Op::Iota { .. } | Op::Argmax { .. } | Op::Argmin { .. } | Op::Argsort { .. } => true,
        Op::Relu | Op::Sigmoid | Op::Unary(Unary::Abs | Unary::Exp | Unary::Sqrt) => true,
        Op::Binary(Max) => node.args.iter().any(holds),
        Op::Binary(Binary::Add | Binary::Mul | Binary::Div | Min) | Op::Concat { .. } => {
            node.args.iter().all(holds)
        }
        Op::Select => node.args[1..].iter().all(holds),
        Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round) => holds(&node.args[0]),
        Op::Cast { .. } | Op::Reduce { .. } | Op::Cumsum { .. } | Op::Gather { .. } => {
            holds(&node.args[0])
        }
        op => op.is_view() && holds(&node.args[0]),
    }
}
