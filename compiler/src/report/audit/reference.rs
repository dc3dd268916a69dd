//! The interpreter's results, and how far from them right ones can be.
//!
//! No fixed bound serves. A sum that cancels has no right digits, and a value beside a tie may be
//! rounded either way, with any effect on what follows. So a result that misses the usual bound is
//! held to the interpreter itself, run again with a little noise on every op that code may round
//! differently: it may be twice as far off as those runs are.

use fastrand::Rng;
use itertools::{Itertools, izip};
use opweld_ir::{
    Binary, Bindings, DType, Graph, Node, Op, Reduction, RunError, Tensor, Unary, evaluate,
    interpret_with,
};

type Result<T> = std::result::Result<T, RunError>;

/// A run rounds a value beside a tie the other way with even odds at best. They are made only while
/// a result is too far off.
const NOISY_RUNS: usize = 64;

/// An output that the noise moves by this share of itself has no right digits to compare.
const ILL_CONDITIONED: f64 = 0.5;

/// The most relative noise, as a share of the usual bound.
const NOISE: f64 = 0.4;

/// What rounding to bf16 can do.
const WEIGHT_NOISE: f64 = 1.0 / 256.0;

#[derive(Clone)]
pub struct Reference {
    graph: Graph,
    inputs: Vec<Tensor>,
    sizes: Bindings,
    outputs: Vec<Tensor>,
    /// For each output, as far as the runs so far have shown.
    allowed: Vec<Gap>,
    noisy_runs: usize,
    rounds_weights: bool,
}

/// How far one tensor is from another.
#[derive(Clone, Copy, Default)]
struct Gap {
    /// The relative L2 error of the floats that are finite in both.
    error: f64,
    /// How many other elements differ.
    unlike: usize,
}

impl Reference {
    /// Every rounding in `graph` is an op, as in one from [`rounded`](crate::rounded).
    pub fn new(graph: &Graph, inputs: &[&Tensor]) -> Result<Self> {
        let sizes = graph.signature().bind(inputs)?;
        Self::at_sizes(graph.clone(), inputs.iter().copied().cloned().collect(), sizes)
    }

    pub(super) fn at_sizes(graph: Graph, inputs: Vec<Tensor>, sizes: Bindings) -> Result<Self> {
        let outputs = interpret_with(&graph, &inputs.iter().collect_vec(), &sizes, &mut evaluate)?;
        let usual = |output: &Tensor| Gap { error: usual_bound(output.dtype()), unlike: 0 };
        let allowed = outputs.iter().map(usual).collect();
        Ok(Self { graph, inputs, sizes, outputs, allowed, noisy_runs: 0, rounds_weights: false })
    }

    /// For attention on tensor cores, which rounds the left operand of its second product.
    pub fn with_rounded_weights(&self) -> Self {
        Self { rounds_weights: true, noisy_runs: 0, ..self.clone() }
    }

    pub(super) fn into_outputs(self) -> Vec<Tensor> {
        self.outputs
    }

    /// Describes the first of `found` that is further from its output than a right one can be.
    pub fn difference(&mut self, found: &[Tensor]) -> Result<Option<String>> {
        for (position, found) in found.iter().enumerate() {
            let gap = Gap::between(found, &self.outputs[position]);
            while gap.exceeds(self.allowed[position]) {
                if self.noisy_runs == NOISY_RUNS {
                    return Ok(Some(self.describe(position, found, gap)));
                }
                self.run_with_noise()?;
            }
        }
        Ok(None)
    }

    fn run_with_noise(&mut self) -> Result<()> {
        let mut rng = Rng::with_seed(self.noisy_runs as u64);
        let inputs = self.inputs.iter();
        let mut noisy = |node: &Node, args: &[&Tensor], sizes: &Bindings| {
            if is_inexact(node) {
                evaluate_with_noise(node, args, sizes, self.rounds_weights, &mut rng)
            } else {
                evaluate(node, args, sizes)
            }
        };
        let results = interpret_with(&self.graph, &inputs.collect_vec(), &self.sizes, &mut noisy)?;
        for (allowed, result, output) in izip!(&mut self.allowed, &results, &self.outputs) {
            let gap = Gap::between(result, output);
            let bound = if gap.error < ILL_CONDITIONED { 2.0 * gap.error } else { f64::INFINITY };
            allowed.error = allowed.error.max(bound);
            allowed.unlike = allowed.unlike.max(2 * gap.unlike);
        }
        self.noisy_runs += 1;
        Ok(())
    }

    fn describe(&self, position: usize, found: &Tensor, gap: Gap) -> String {
        let expected = &self.outputs[position];
        let allowed = self.allowed[position];
        let ours = found.to_f64();
        let theirs = expected.to_f64();
        let (measure, example) = if gap.unlike > allowed.unlike {
            let first = unlike(found, expected).into_iter().next();
            (format!("{} of {} elements differ, first", gap.unlike, ours.len()), first)
        } else {
            let gaps = izip!(&ours, &theirs).map(|(a, b)| distance(*a, *b, expected.dtype()));
            let measure = format!("relative error {:.1e} exceeds {:.1e}", gap.error, allowed.error);
            (measure + ", worst", gaps.position_max_by(f64::total_cmp))
        };
        let name = &self.graph.outputs()[position].0;
        let offset = example.unwrap_or(0);
        format!(
            "{name} {expected:?}: {measure} at {:?}: expected {:?}, but found {:?}",
            index_of(offset, expected.shape()),
            theirs[offset],
            ours[offset]
        )
    }
}

impl Gap {
    fn between(found: &Tensor, expected: &Tensor) -> Self {
        let dtype = expected.dtype();
        let unlike = unlike(found, expected).len();
        if !dtype.is_float() {
            return Self { error: 0.0, unlike };
        }
        let found = found.to_f64();
        let expected = expected.to_f64();
        let gaps = izip!(found, &expected).map(|(a, &b)| distance(a, b, dtype));
        let gap = norm(&gaps.collect_vec());
        Self { error: if gap == 0.0 { 0.0 } else { gap / norm(&expected) }, unlike }
    }

    fn exceeds(self, allowed: Self) -> bool {
        self.error > allowed.error || self.unlike > allowed.unlike
    }
}

/// The offsets of the integers, NaNs and infinities that differ.
fn unlike(found: &Tensor, expected: &Tensor) -> Vec<usize> {
    if !expected.dtype().is_float() {
        return izip!(found.to_i128(), expected.to_i128()).positions(|(a, b)| a != b).collect();
    }
    let are_alike =
        |a: f64, b: f64| a == b || a.is_finite() && b.is_finite() || a.is_nan() && b.is_nan();
    izip!(found.to_f64(), expected.to_f64()).positions(|(a, b)| !are_alike(a, b)).collect()
}

/// Zero unless both are finite. Subnormals have too few digits to be told apart.
fn distance(a: f64, b: f64, dtype: DType) -> f64 {
    let least = if dtype == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    Some((a - b).abs()).filter(|gap| a.is_finite() && b.is_finite() && *gap >= least).unwrap_or(0.0)
}

/// Of the finite values, which are scaled because their squares may overflow or vanish.
fn norm(values: &[f64]) -> f64 {
    let finite = values.iter().filter(|x| x.is_finite());
    let scale = finite.clone().fold(f64::MIN_POSITIVE, |scale, x| scale.max(x.abs()));
    scale * finite.map(|x| (x / scale).powi(2)).sum::<f64>().sqrt()
}

fn index_of(mut offset: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for entry in index.iter_mut().rev() {
        (offset, *entry) = (offset / *entry, offset % *entry);
    }
    index
}

fn usual_bound(dtype: DType) -> f64 {
    if dtype == DType::F64 { 1e-12 } else { 1e-5 }
}

/// Whether compiled code may give other bits: by the order of a sum, by a reciprocal, or as an
/// elementary function.
fn is_inexact(Node { op, ty, .. }: &Node) -> bool {
    use Unary::{Cos, Erf, Erfc, Exp, Log, Log1p, Sin, Tanh};
    ty.dtype.is_float()
        && matches!(
            op,
            Op::Matmul
                | Op::Reduce { kind: Reduction::Sum | Reduction::Mean | Reduction::Prod, .. }
                | Op::Cumsum { .. }
                | Op::Unpad { .. }
                | Op::Unwindow { .. }
                | Op::Binary(Binary::Div | Binary::Pow)
                | Op::Unary(Exp | Log | Log1p | Sin | Cos | Tanh | Erf | Erfc)
        )
}

/// Noise on the first operand stands for the rounding of a sum's terms, and on the result for the
/// rest. Both come before the result is rounded to its dtype.
fn evaluate_with_noise(
    node: &Node,
    args: &[&Tensor],
    sizes: &Bindings,
    rounds_weights: bool,
    rng: &mut Rng,
) -> Result<Tensor> {
    let amount = NOISE * usual_bound(node.ty.dtype);
    let mut copy = |tensor: &Tensor, dtype, amount: f64| {
        let noisy =
            tensor.to_f64().into_iter().map(|x| x * (1.0 + amount * (2.0 * rng.f64() - 1.0)));
        Tensor::from_f64(dtype, tensor.shape(), &noisy.collect_vec())
    };
    let first = if rounds_weights && node.op == Op::Matmul { WEIGHT_NOISE } else { amount };
    let amounts = [first, 0.0];
    let args: Vec<_> =
        izip!(args, amounts).map(|(arg, amount)| copy(arg, DType::F64, amount)).try_collect()?;
    let mut wide = node.clone();
    wide.ty.dtype = DType::F64;
    copy(&evaluate(&wide, &args.iter().collect_vec(), sizes)?, node.ty.dtype, amount)
}
