//! Precision policies: which one each contraction has, the roundings that it stands for, and the
//! search for the fastest that keep an error bound.

mod auto;
mod contractions;
mod exact;
mod lossless;
mod plan;
mod round;
mod speed;

use opweld_ir::{Graph, Precision, RunError, Tensor};

pub use auto::choose_precision;
pub(crate) use contractions::Contractions;
pub(crate) use exact::{Exact, fits_bf16, is_decoded, narrow_operands};
pub(crate) use lossless::narrow_weights;
pub use plan::{OpKind, PrecisionError, PrecisionPlan};
pub use speed::is_faster;

use crate::Error;

/// The graph that `plan` makes of `graph`, in which every rounding is an op. It is what every back
/// end compiles, so interpreting it says what they must give.
///
/// ```
/// use opweld::{Graph, Precision, Tensor};
///
/// let graph: Graph = "graph f(a: f32[1, 1], b: f32[1, 1]) -> (y) { y = matmul(a, b) }".parse()?;
/// let rounded = opweld::rounded(&graph, &Precision::Bf32.into())?;
/// let (a, b) = (Tensor::new(&[1, 1], &[257f32])?, Tensor::new(&[1, 1], &[1f32])?);
/// assert_eq!(opweld::interpret(&rounded, &[&a, &b])?[0].to_vec::<f32>(), Some(vec![256.0]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn rounded(graph: &Graph, plan: &PrecisionPlan) -> Result<Graph, Error> {
    graph.verify()?;
    let contractions = Contractions::unless_plain(&graph.without_gradient_marks()?, plan)?;
    Ok(contractions
        .as_ref()
        .map(Contractions::rounded)
        .transpose()?
        .flatten()
        .unwrap_or_else(|| graph.clone()))
}

/// Runs a verified graph on the reference interpreter, with inputs in the order of its signature. A
/// contraction that has a `precision` of its own is rounded by it.
pub fn interpret(graph: &Graph, inputs: &[&Tensor]) -> Result<Vec<Tensor>, RunError> {
    let has_policies = graph.values().any(|value| graph.node(value).precision.is_some());
    if !has_policies {
        return opweld_ir::interpret(graph, inputs);
    }
    // Folding may drop an op, but not what that asks of the inputs.
    graph.signature().bind(inputs)?;
    let rounded =
        rounded(graph, &PrecisionPlan::default()).expect("a verified graph can be rounded");
    opweld_ir::interpret(&rounded, inputs)
}

impl Contractions {
    /// The significant bits to which the policy of every attention lets its weights be rounded.
    pub fn weight_digits(&self) -> Option<u32> {
        let mut attention = self.all.iter().filter(|own| own.kind == OpKind::Attention);
        attention.try_fold(0, |most, own| match own.precision() {
            Precision::Fp32 => None,
            Precision::Tf32 => Some(most.max(11)),
            _ => Some(most.max(8)),
        })
    }

    /// `None` if nothing is rounded.
    pub fn rounded(&self) -> Result<Option<Graph>, Error> {
        let rounds = self.all.iter().any(|contraction| contraction.precision() != Precision::Fp32);
        Ok(rounds.then(|| round::by_policy(self)).transpose()?)
    }
}
