//! What a right result is, and how far a computed one is from it.

use std::collections::HashMap;
use std::fmt;

use anyhow::Result;
use itertools::{Itertools, izip};
use opweld::{DType, Graph, Node, Op, Part, PrecisionPlan, Tensor, Type, Unary, Value, interpret};

const F32_TOLERANCE: f64 = 1e-5;
const F64_TOLERANCE: f64 = 1e-12;

/// The share of codes that may differ, because what they were rounded from lay next to a tie.
const FLIPS: f64 = 1e-3;

/// One output of one call.
#[derive(Debug, Clone)]
pub struct Expected {
    pub name: String,
    pub tensor: Tensor,
    /// The largest relative L2 error of floats. Of the dtypes that hold codes, the share that
    /// may differ. Other dtypes must be equal.
    pub tolerance: f64,
    /// The result without any rounding. If it is there, the error is measured from it.
    pub unrounded: Option<Tensor>,
}

/// How a result compares with what was expected.
pub struct Verdict {
    pub passed: bool,
    detail: String,
}

impl Expected {
    /// The interpreter's outputs, with the tolerance that the graph's narrowest float allows.
    ///
    /// Below f32, another order of summation flips later roundings, so two right results drift
    /// apart. There a result may be twice as far from the unrounded one as the interpreter's is.
    pub fn interpreted(
        graph: &Graph,
        plan: &PrecisionPlan,
        inputs: &[&Tensor],
    ) -> Result<Vec<Self>> {
        graph.signature().bind(inputs)?;
        let rounded = opweld::rounded(graph, plan)?;
        let nodes = || rounded.values().map(|value| rounded.node(value));
        let is_narrow = is_narrow(&rounded);
        let has_f32 = is_narrow || nodes().any(|node| node.ty.dtype == DType::F32);
        let least = if has_f32 { F32_TOLERANCE } else { F64_TOLERANCE };
        let outputs = interpret(&rounded, inputs)?;
        let mut unrounded =
            if is_narrow { interpret_in_f64(graph, inputs)? } else { Vec::new() }.into_iter();
        let expected = graph.outputs().iter().zip(outputs).map(|((name, value), tensor)| {
            let unrounded = unrounded.next().filter(|_| !is_counted(tensor.dtype()));
            let drift = unrounded
                .as_ref()
                .map_or(0.0, |exact| relative_error(&tensor.to_f64(), &exact.to_f64()));
            let may_flip = tensor.dtype().is_float() || is_quantized(graph, *value);
            let (tolerance, unrounded) = if is_counted(tensor.dtype()) {
                (if may_flip { FLIPS } else { 0.0 }, None)
            } else if drift.is_finite() {
                (least.max(2.0 * drift), unrounded)
            } else {
                // From an exact zero, twice as far as the interpreter is within all of its result.
                (1.0, None)
            };
            Self { name: name.clone(), tensor, tolerance, unrounded }
        });
        Ok(expected.collect())
    }

    pub fn judge(&self, found: &Tensor) -> Verdict {
        let outcome = match found.dtype() {
            _ if Type::of(found) != Type::of(&self.tensor) => {
                Err(format!("expected {:?}, but found {found:?}", self.tensor))
            }
            dtype if !is_counted(dtype) => self.judge_floats(&found.to_f64()),
            _ => self.judge_codes(&codes(found)),
        };
        let (Ok(detail) | Err(detail)) = &outcome;
        Verdict { passed: outcome.is_ok(), detail: format!("{} {found:?}: {detail}", self.name) }
    }

    fn judge_codes(&self, found: &[i128]) -> Result<String, String> {
        let expected = codes(&self.tensor);
        let wrong = izip!(&expected, found).positions(|(a, b)| a != b).collect_vec();
        let Some(&first) = wrong.first() else { return Ok("equal".into()) };
        let example = self.element(first, expected[first], found[first]);
        let detail = format!("{} of {} elements differ, first {example}", wrong.len(), found.len());
        let holds_codes =
            matches!(self.tensor.dtype(), DType::U8 | DType::U32 | DType::F8E4M3 | DType::F8E5M2);
        let allowed = if holds_codes { (self.tolerance * found.len() as f64).ceil() } else { 0.0 };
        if wrong.len() as f64 <= allowed { Ok(detail) } else { Err(detail) }
    }

    fn judge_floats(&self, found: &[f64]) -> Result<String, String> {
        let expected = self.tensor.to_f64();
        let are_alike = |a: f64, b: f64| {
            a == b || (a.is_finite() && b.is_finite()) || (a.is_nan() && b.is_nan())
        };
        let wrong = izip!(&expected, found).positions(|(&a, &b)| !are_alike(a, b)).collect_vec();
        if let Some(&first) = wrong.first() {
            let example = self.element(first, expected[first], found[first]);
            let wrong = wrong.len();
            let all = found.len();
            return Err(format!(
                "NaNs or infinities differ in {wrong} of {all} elements, first {example}"
            ));
        }

        let (reference, origin) = match &self.unrounded {
            Some(unrounded) => (unrounded.to_f64(), " from the unrounded result"),
            None => (expected, ""),
        };
        let error = relative_error(found, &reference);
        let tolerance = self.tolerance;
        let measure = format!("relative error {error:.1e}{origin}");
        if error <= tolerance {
            return Ok(format!("{measure}, within {tolerance:.1e}"));
        }
        let gaps = izip!(&reference, found).map(|(a, b)| (a - b).abs());
        let worst = gaps
            .map(|gap| if gap.is_finite() { gap } else { 0.0 })
            .position_max_by(f64::total_cmp)
            .unwrap_or(0);
        let example = self.element(worst, reference[worst], found[worst]);
        Err(format!("{measure} exceeds {tolerance:.1e}, worst {example}"))
    }

    fn element<T: fmt::Debug>(&self, mut offset: usize, expected: T, found: T) -> String {
        let mut index = self.tensor.shape().to_vec();
        for entry in index.iter_mut().rev() {
            (offset, *entry) = (offset / *entry, offset % *entry);
        }
        format!("at {index:?}: expected {expected:?}, but found {found:?}")
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<4}  {}", if self.passed { "ok" } else { "FAIL" }, self.detail)
    }
}

/// Whether anything in the graph is rounded to less than an f32.
pub(crate) fn is_narrow(graph: &Graph) -> bool {
    graph.values().map(|value| graph.node(value)).any(|node| {
        node.ty.dtype != node.ty.dtype.widened()
            || matches!(node.op, Op::Quantize { .. } | Op::Unary(Unary::RoundTf32))
    })
}

/// Whether elements are compared one by one, and the ones that differ are counted.
fn is_counted(dtype: DType) -> bool {
    !dtype.is_float() || dtype.bytes() == 1
}

fn codes(tensor: &Tensor) -> Vec<i128> {
    if !tensor.dtype().is_float() {
        return tensor.to_i128();
    }
    // Every NaN is as good as another.
    izip!(tensor.bytes(), tensor.to_f64())
        .map(|(&code, x)| if x.is_nan() { 0x7f } else { code.into() })
        .collect()
}

fn is_quantized(graph: &Graph, value: Value) -> bool {
    match graph.node(value) {
        Node { op: Op::Reshape { .. } | Op::Transpose { .. }, args, .. } => {
            is_quantized(graph, args[0])
        }
        node => matches!(node.op, Op::Quantize { .. }),
    }
}

/// |found - expected| / |expected| in the L2 norm, over the places where both are finite.
pub(crate) fn relative_error(found: &[f64], expected: &[f64]) -> f64 {
    let finite = izip!(found, expected).filter(|(a, b)| a.is_finite() && b.is_finite());
    // Scaled, because the squares of large or small f64s overflow or vanish.
    let scale = finite.clone().map(|(a, b)| a.abs().max(b.abs())).fold(f64::MIN_POSITIVE, f64::max);
    let mut gap = 0.0;
    let mut norm = 0.0;
    for (found, expected) in finite.map(|(a, b)| (a / scale, b / scale)) {
        gap += (found - expected).powi(2);
        norm += expected.powi(2);
    }
    if gap == 0.0 { 0.0 } else { (gap / norm).sqrt() }
}

/// Runs the graph with f64 in place of every float type, and with no trip through a quantised format.
fn interpret_in_f64(graph: &Graph, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let widen = |graph: &mut Graph, value| {
        if graph.ty(value).dtype.is_float() {
            graph.add(Op::Cast { to: DType::F64 }, &[value])
        } else {
            Ok(value)
        }
    };
    let mut sources = HashMap::new();
    let wide = graph.rebuild(|wide, value, args| {
        let node = graph.node(value);
        if let Op::Quantize { part: Part::Codes, .. } = node.op {
            sources.insert(value, args[0]);
        }
        let source = node.args.first().and_then(|codes| sources.get(codes));
        match (&node.op, source) {
            (Op::Dequantize { .. }, Some(&source)) if wide.ty(source).shape == node.ty.shape => {
                Ok(source)
            }
            (Op::Unary(Unary::RoundTf32), _) => Ok(args[0]),
            (Op::Cast { to }, _) if to.is_float() => wide.add(Op::Cast { to: DType::F64 }, args),
            _ if args.is_empty()
                || matches!(node.op, Op::Quantize { .. } | Op::Dequantize { .. }) =>
            {
                let narrow = izip!(&node.args, args)
                    .map(|(&own, &arg)| wide.add(Op::Cast { to: graph.ty(own).dtype }, &[arg]));
                let narrow: Vec<_> = narrow.try_collect()?;
                let result = wide.copy(node, &narrow);
                widen(wide, result)
            }
            _ => wide.add(node.op.clone(), args),
        }
    })?;
    Ok(interpret(&wide, inputs)?)
}
