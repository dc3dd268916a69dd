//! What is known of a value's elements before any call: the interpreter, extended to sizes.
//!
//! It works on IR nodes, so every ONNX op can take part in shape arithmetic through its one
//! translation.

use std::collections::{BTreeSet, HashMap};

use itertools::{Itertools, izip};
use opweld_ir::{
    Binary, Bindings, DType, Graph, Node, Op, Reduction, Size, Tensor, Type, Unary, Value, evaluate,
};

use crate::error::{Fault, Result, refuse};

/// The largest tensor that is computed at import.
pub(crate) const MOST_ELEMENTS: usize = 1 << 16;
/// Nested expressions can double with every op, so one that mentions more symbols is given up.
const MOST_MENTIONS: usize = 256;

#[derive(Clone)]
pub(crate) enum Known {
    Constant(Tensor),
    /// Integers, or bools as 0 and 1, in row-major order. At least one is symbolic.
    Sizes(Vec<Size>),
}

impl Known {
    pub fn new(dtype: DType, shape: &[usize], sizes: Vec<Size>) -> Result<Self> {
        let constants = sizes.iter().map(|size| size.as_constant().map(i128::from));
        Ok(match constants.collect::<Option<Vec<_>>>() {
            Some(constants) => Self::Constant(Tensor::from_i128(dtype, shape, &constants)?),
            None => Self::Sizes(sizes),
        })
    }

    pub fn sizes(&self) -> Vec<Size> {
        let size = |n: i128| Size::from(i64::try_from(n).unwrap_or(i64::MAX));
        match self {
            Self::Constant(tensor) => tensor.to_i128().into_iter().map(size).collect(),
            Self::Sizes(sizes) => sizes.clone(),
        }
    }

    pub fn constant(&self) -> Result<&Tensor> {
        match self {
            Self::Constant(tensor) => Ok(tensor),
            Self::Sizes(sizes) => Err(Fault::needs_sizes(sizes)),
        }
    }
}

/// For each value asked about so far, its elements or the reason that they cannot be known.
#[derive(Default)]
pub(crate) struct Knowledge(HashMap<Value, Result<Known>>);

impl Knowledge {
    pub fn record(&mut self, value: Value, known: Known) {
        self.0.insert(value, Ok(known));
    }

    pub fn of(&mut self, graph: &Graph, value: Value) -> Result<Known> {
        let mut needed = BTreeSet::new();
        let mut stack = vec![value];
        while let Some(value) = stack.pop() {
            if !self.0.contains_key(&value) && needed.insert(value) {
                stack.extend(&graph.node(value).args);
            }
        }
        for value in needed {
            self.0.insert(value, self.derive(graph, graph.node(value)));
        }
        self.0[&value].clone()
    }

    fn derive(&self, graph: &Graph, node: &Node) -> Result<Known> {
        if let Op::Input(_) = node.op {
            return Err(Fault::NeedsValue(node.name.to_string()));
        }
        if node.op.is_control() || node.op == Op::CallNumber {
            refuse!("an axis or a rank depends on `{}`, which only a call can compute", node.name);
        }
        let (args, faults): (Vec<_>, Vec<_>) =
            node.args.iter().map(|arg| self.0[arg].as_ref()).partition_result();
        // An input's value may also fix the sizes that another operand waits for.
        if let Some(fault) = faults.into_iter().find_or_first(|f| matches!(f, Fault::NeedsValue(_)))
        {
            return Err(fault.clone());
        }
        let shape = small_shape(&node.ty)?;
        match &node.op {
            Op::Size { of } => return Known::new(DType::I64, &[], vec![of.clone()]),
            op if op.sizes().iter().any(|size| size.as_constant().is_none()) => {
                return Err(Fault::needs_sizes(&op.sizes()));
            }
            _ => {}
        }
        let blocked = match args.iter().map(|arg| arg.constant()).collect::<Result<Vec<_>>>() {
            Ok(args) => return Ok(Known::Constant(evaluate(node, &args, &Bindings::default())?)),
            Err(fault) => fault,
        };
        let args =
            izip!(&node.args, args).map(|(&arg, known)| (graph.ty(arg), known)).collect_vec();
        match symbolic(node, &shape, &args)? {
            Some(sizes) => Known::new(node.ty.dtype, &shape, sizes),
            None => Err(blocked),
        }
    }
}

fn small_shape(ty: &Type) -> Result<Vec<usize>> {
    let shape = ty.static_shape().ok_or_else(|| Fault::needs_sizes(&ty.shape))?;
    if shape.iter().fold(1, |count, &n| n.max(1).saturating_mul(count)) > MOST_ELEMENTS {
        refuse!(
            "a shape depends on a tensor of type {ty}, which is too large to compute at import"
        );
    }
    Ok(shape)
}

/// The result of a node with a symbolic operand, if sizes can express it.
pub(crate) fn symbolic(
    node: &Node,
    shape: &[usize],
    args: &[(&Type, &Known)],
) -> Result<Option<Vec<Size>>> {
    // A size may wrap around in a narrower or unsigned type, and round in a float.
    if !matches!(node.ty.dtype, DType::I64 | DType::I32 | DType::Bool) {
        return Ok(None);
    }
    Ok(match &node.op {
        Op::Reshape { .. }
        | Op::Transpose { .. }
        | Op::Broadcast { .. }
        | Op::Slice { .. }
        | Op::Pad { .. }
        | Op::Concat { .. } => Some(moved(node, args, None)?),
        Op::Gather { .. } => Some(moved(node, &args[..1], Some(args[1].1.constant()?))?),
        Op::Reduce { kind, .. } if node.ty.count() == 1 => {
            reduced(*kind, args[0].1.sizes()).map(|total| vec![total])
        }
        op if op.is_elementwise() => {
            let mut broadcast = node.clone();
            broadcast.op = Op::Broadcast { shape: node.ty.shape.clone() };
            let columns: Vec<_> =
                args.iter().map(|&arg| moved(&broadcast, &[arg], None)).try_collect()?;
            let element = |index: usize| {
                let operands = columns.iter().map(|column| &column[index]).collect_vec();
                elementwise(op, node.ty.dtype, &operands)
            };
            (0..shape.iter().product()).map(element).collect()
        }
        _ => None,
    })
}

/// Lets the interpreter move the elements' positions, and then looks the elements up.
fn moved(node: &Node, args: &[(&Type, &Known)], indices: Option<&Tensor>) -> Result<Vec<Size>> {
    // Position 0 holds the zero that padding fills with.
    let mut elements = vec![Size::default()];
    let mut positions = Vec::new();
    for (ty, known) in args {
        let first = elements.len() as i64;
        elements.extend(known.sizes());
        positions
            .push(Tensor::new(&small_shape(ty)?, &(first..elements.len() as i64).collect_vec())?);
    }
    let mut node = node.clone();
    node.ty.dtype = DType::I64;
    let result =
        evaluate(&node, &positions.iter().chain(indices).collect_vec(), &Bindings::default())?;
    Ok(result.to_i128().into_iter().map(|position| elements[position as usize].clone()).collect())
}

fn reduced(kind: Reduction, sizes: Vec<Size>) -> Option<Size> {
    let op = Op::Binary(match kind {
        Reduction::Sum => Binary::Add,
        Reduction::Prod => Binary::Mul,
        Reduction::Min => Binary::Min,
        Reduction::Max => Binary::Max,
        _ => return None,
    });
    let (first, rest) = sizes.split_first()?;
    rest.iter().try_fold(first.clone(), |total, size| elementwise(&op, DType::I64, &[&total, size]))
}

pub(crate) fn is_unwieldy(size: &Size) -> bool {
    size.symbols().len() > MOST_MENTIONS
}

fn elementwise(op: &Op, dtype: DType, operands: &[&Size]) -> Option<Size> {
    let tractable = |size: &Size| !size.overflowed() && !is_unwieldy(size);
    let is_bool = dtype == DType::Bool;
    let result = match (op, operands) {
        (Op::Select, &[holds, yes, _]) if *holds == 1 => return Some(yes.clone()),
        (Op::Select, &[holds, _, no]) if *holds == 0 => return Some(no.clone()),
        (Op::Cast { .. }, &[a]) if dtype == DType::I64 => return Some(a.clone()),
        _ if !operands.iter().all(|size| tractable(size)) => return None,
        (Op::Select, &[holds, yes, no]) => no + holds * (yes - no),
        (Op::Cast { .. }, &[a]) if is_bool => differs(a, &0.into()),
        (Op::Cast { .. }, &[a]) => a.clone(),
        (Op::Relu, &[a]) => a.maximum(0),
        (Op::Unary(Unary::Neg), &[a]) => -a,
        (Op::Unary(Unary::Abs), &[a]) => a.maximum(-a),
        (Op::Unary(Unary::Not), &[a]) if is_bool => not(a),
        (Op::Binary(op), &[a, b]) => match op {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => truncated_quotient(a, b)?,
            Binary::Rem => a - truncated_quotient(a, b)? * b,
            Binary::Pow => small_power(a, b.as_constant()?)?,
            Binary::Min => a.minimum(b),
            Binary::Max => a.maximum(b),
            Binary::And if is_bool => a.minimum(b),
            Binary::Or if is_bool => a.maximum(b),
            Binary::Xor if is_bool => differs(a, b),
            Binary::Eq => not(&differs(a, b)),
            Binary::Ne => differs(a, b),
            Binary::Lt => less(a, b),
            Binary::Gt => less(b, a),
            Binary::Le => not(&less(b, a)),
            Binary::Ge => not(&less(a, b)),
            _ => return None,
        },
        _ => return None,
    };
    tractable(&result).then_some(result)
}

/// 1 if `a < b` and otherwise 0. It is a constant wherever the comparison can be decided.
pub(crate) fn less(a: &Size, b: &Size) -> Size {
    b.exceeds(a)
}

fn differs(a: &Size, b: &Size) -> Size {
    less(a, b) + less(b, a)
}

fn not(holds: &Size) -> Size {
    -holds + 1
}

fn truncated_quotient(a: &Size, b: &Size) -> Option<Size> {
    let by_positive = |b: &Size| a.maximum(0).floor_div(b) - (-a).maximum(0).floor_div(b);
    match a.exact_div(b) {
        Some(quotient) => Some(quotient),
        None if *b == 0 => None,
        None if b.is_never_negative() => Some(by_positive(b)),
        None if (-b).is_never_negative() => Some(-&by_positive(&-b)),
        None => None,
    }
}

/// Squares and cubes, as of a grid's side. Higher powers of a sum have too many terms.
fn small_power(base: &Size, exponent: i64) -> Option<Size> {
    let exponent = usize::try_from(exponent).ok().filter(|&exponent| exponent <= 3)?;
    Some(Size::product(std::iter::repeat_n(base, exponent)))
}
