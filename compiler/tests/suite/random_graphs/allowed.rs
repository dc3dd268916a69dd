//! The differences from the interpreter that `docs/numerics.md` allows.
//!
//! The graph is interpreted again with each of them made wherever it could be. An element that this
//! changes has more than one right value, and is not judged.

use itertools::{Itertools, izip};
use opweld::{Binary, DType, Graph, Node, Op, Reduction, RunError, Tensor, Unary};
use opweld_ir::{Bindings, evaluate, interpret_with};

/// Attention on a GPU may drop a weight below the first, and make NaN of an infinite value whose
/// weight is below the second. A CPU's limits are lower.
const DROPPED_WEIGHT: f64 = 1.0 / (1_u64 << 40) as f64;
const FAINT_WEIGHT: f64 = 1.0 / (1 << 27) as f64;

/// `found`, with the interpreter's value in each element that is open.
pub fn excused(graph: &Graph, inputs: &[&Tensor], attends: bool, found: &[Tensor]) -> Vec<Tensor> {
    let sizes = graph.signature().bind(inputs).unwrap();
    let expected = opweld::interpret(graph, inputs).unwrap();
    // Ops pass a NaN on, so between them these two reach all that depends on an open element.
    let others = [f64::NAN, 0.375].map(|stand_in| {
        let mut vary = |node: &Node, args: &[&Tensor], sizes: &Bindings| {
            varied(node, args, sizes, attends, stand_in)
        };
        interpret_with(graph, inputs, &sizes, &mut vary).unwrap_or_else(|_| expected.clone())
    });
    let excuse = |(found, expected, first, second): (&Tensor, &Tensor, &Tensor, &Tensor)| {
        let is_same = |a: f64, b: f64| a == b || a.is_nan() && b.is_nan();
        let values = izip!(found.to_f64(), expected.to_f64(), first.to_f64(), second.to_f64());
        let judged = values.map(|(found, expected, first, second)| {
            if is_same(first, expected) && is_same(second, expected) { found } else { expected }
        });
        Tensor::from_f64(found.dtype(), found.shape(), &judged.collect_vec()).unwrap()
    };
    izip!(found, &expected, &others[0], &others[1]).map(excuse).collect()
}

/// An op's result, with `stand_in` wherever compiled code may give anything.
fn varied(
    node: &Node,
    args: &[&Tensor],
    sizes: &Bindings,
    attends: bool,
    stand_in: f64,
) -> Result<Tensor, RunError> {
    let result = evaluate(node, args, sizes)?;
    if !node.ty.dtype.is_float() {
        return Ok(result);
    }
    // The same op in f64, on a function of each operand.
    let on = |op: &Op, functions: &[fn(f64) -> f64]| {
        let mapped = |(arg, function): (&&Tensor, &fn(f64) -> f64)| {
            let values = arg.to_f64().into_iter().map(function).collect_vec();
            Tensor::from_f64(DType::F64, arg.shape(), &values).unwrap()
        };
        let mut wide = node.clone();
        wide.op = op.clone();
        wide.ty.dtype = DType::F64;
        let args = args.iter().zip(functions).map(mapped).collect_vec();
        evaluate(&wide, &args.iter().collect_vec(), sizes).unwrap().to_f64()
    };
    let mut values = result.to_f64();
    let mut replace = |marks: Vec<f64>, is_marked: fn(f64) -> bool, with: f64| {
        for (value, _) in values.iter_mut().zip(marks).filter(|(_, mark)| is_marked(*mark)) {
            *value = with;
        }
    };

    let summing = match &node.op {
        Op::Reduce { kind: Reduction::Sum | Reduction::Mean, axes, keep } => {
            Some(Op::Reduce { kind: Reduction::Sum, axes: axes.clone(), keep: *keep })
        }
        Op::Matmul => Some(Op::Matmul),
        _ => None,
    };
    if let Some(sum) = summing.filter(|_| node.ty.dtype != DType::F64) {
        let magnitude = |x: f64| if x.is_finite() { x.abs() } else { 0.0 };
        replace(on(&sum, &[magnitude, magnitude]), |most| most > f32::MAX.into(), stand_in);
    }

    let is_special = |x: f64| f64::from(!x.is_finite());
    match node.op {
        Op::Matmul if attends => {
            let is_faint = |weight: f64| f64::from(weight.abs() < FAINT_WEIGHT);
            replace(on(&node.op, &[is_faint, is_special]), |count| count > 0.0, stand_in);
        }
        // A mask may hide a key whose score is not a number.
        Op::Binary(Binary::Add) if attends => {
            let hides = |mask: f64| f64::from(mask <= f32::MIN.into());
            replace(on(&node.op, &[is_special, hides]), |count| count == 2.0, f64::NEG_INFINITY);
        }
        Op::Unary(Unary::Exp) if attends => {
            replace(result.to_f64(), |weight| weight < DROPPED_WEIGHT, 0.0);
        }
        _ => {}
    }
    Tensor::from_f64(result.dtype(), result.shape(), &values)
}
