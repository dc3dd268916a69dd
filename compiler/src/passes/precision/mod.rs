//! Precision policies: which one each contraction has, and the roundings that it stands for.

mod contractions;
mod int8;
mod lossless;
mod narrow;
pub(crate) mod plan;
mod quantize;
pub(crate) mod round;

use opweld_ir::{Graph, GraphError, Precision, Region, RunError, Tensor};
use opweld_runtime::Target;
use rustc_hash::FxHashSet;

pub(crate) use lossless::narrow_weights;
pub(crate) use narrow::narrow_operands;
pub use plan::{OpKind, PrecisionPlan};
pub use quantize::WeightFormat;

use super::control::{outlined, parts, settled};
use super::integers::{exact_sums, has_codes};
use super::usual::as_called;
use crate::cost::policies::LEAST_GAIN;
use crate::error::Error;
use crate::target::Machine;
use contractions::unnumbered;
pub(crate) use contractions::{Contraction, Contractions, plans_of_parts};

/// The graph that `plan` makes of `graph`, in which every rounding is an op. It is what every back
/// end compiles, so interpreting it says what they must give.
///
/// ```
/// use opweld::{Graph, Precision, Tensor};
///
/// let graph: Graph = "graph f(a: f32[1, 1], b: f32[1, 1]) -> (y) { y = matmul(a, b) }".parse()?;
/// let rounded = opweld::rounded(&graph, &Precision::Bf32.into())?;
/// let a = Tensor::new(&[1, 1], &[257f32])?;
/// let b = Tensor::new(&[1, 1], &[1f32])?;
/// assert_eq!(opweld::interpret(&rounded, &[&a, &b])?[0].to_vec::<f32>(), Some(vec![256.0]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn rounded(graph: &Graph, plan: &PrecisionPlan) -> Result<Graph, Error> {
    if !graph.has_control() {
        let (rounded, policies) = resolve(graph, plan)?;
        let is_changed = policies.round() || plan.weights.is_some() || has_codes(graph);
        return Ok(if is_changed { rounded } else { graph.clone() });
    }
    graph.verify()?;
    if *plan == PrecisionPlan::default() && !has_policies(graph) && !has_codes(graph) {
        return Ok(graph.clone());
    }
    let flow = outlined(&settled(graph)?)?;
    rounded_by_parts(&flow, &mut plans_of_parts(&parts(&flow), plan)?.into_iter())
}

fn rounded_by_parts(
    flow: &Graph,
    plans: &mut impl Iterator<Item = PrecisionPlan>,
) -> Result<Graph, Error> {
    if !flow.has_control() {
        return rounded(flow, &plans.next().expect("there is one for each part"));
    }
    flow.rebuild(|graph, value, args| {
        let mut node = flow.node(value).clone();
        node.op = node
            .op
            .map_regions(|region| Ok::<_, Error>(Region::new(rounded_by_parts(region, plans)?)?))?;
        Ok(graph.copy(&node, args))
    })
}

/// Runs a verified graph on the reference interpreter, with inputs in the order of its signature. A
/// contraction that has a `precision` of its own is rounded by it.
pub fn interpret(graph: &Graph, inputs: &[&Tensor]) -> Result<Vec<Tensor>, RunError> {
    if !has_policies(graph) {
        return opweld_ir::interpret(graph, inputs);
    }
    // Folding may drop an op, but not what that asks of the inputs.
    let sizes = graph.signature().bind(inputs)?;
    let rounded = rounded(&as_called(graph, Some(&sizes)), &PrecisionPlan::default())
        .expect("a verified graph can be rounded");
    opweld_ir::interpret(&rounded, inputs)
}

/// The policy of each contraction in a graph. They are the same for every target.
#[derive(Clone)]
pub(crate) struct Policies {
    /// Absent if neither the graph nor the plan says anything but fp32, which spares finding them.
    found: Option<Vec<Contraction>>,
}

/// Verifies `source`, drops its gradient marks, and spells its policies as ops.
pub(crate) fn resolve(source: &Graph, plan: &PrecisionPlan) -> Result<(Graph, Policies), Error> {
    source.verify()?;
    let graph = prepared(source, plan)?;
    if *plan == PrecisionPlan::default() && !has_policies(&graph) {
        return Ok((graph, Policies { found: None }));
    }
    let contractions = Contractions::of(&graph, plan)?;
    let rounds = plan.weights.is_some() || contractions.all.iter().any(Contraction::rounds);
    let graph =
        if rounds { exact_sums(round::by_policy(&contractions)?, |_| false)? } else { graph };
    Ok((graph, Policies { found: Some(contractions.all) }))
}

/// Without its gradient marks, and with what it has quantised itself as integer sums, which no policy
/// rounds. An op that is given a policy by name is left to that.
pub(crate) fn prepared(source: &Graph, plan: &PrecisionPlan) -> Result<Graph, GraphError> {
    let named: FxHashSet<_> = plan.ops.keys().flat_map(|name| [name, unnumbered(name)]).collect();
    exact_sums(source.without_gradient_marks()?, |node| {
        node.precision.is_some() || named.contains(&*node.name)
    })
}

fn has_policies(graph: &Graph) -> bool {
    graph.values().map(|value| graph.node(value)).any(|node| {
        node.precision.is_some() || node.op.regions().into_iter().any(|region| has_policies(region))
    })
}

impl Policies {
    /// Whether any of them rounds anything.
    pub fn round(&self) -> bool {
        self.found.iter().flatten().any(Contraction::rounds)
    }

    /// The significant bits to which the policy of every attention lets its weights be rounded.
    /// Where no attention has one, any that rewriting finds later has none either.
    pub fn weight_digits(&self) -> Option<u32> {
        let attention = self.found.iter().flatten().filter(|own| own.kind == OpKind::Attention);
        let digits = attention.map(|own| match own.precision() {
            Precision::Fp32 => None,
            Precision::Tf32 => Some(11),
            _ => Some(8),
        });
        digits.reduce(|a, b| Some(a?.max(b?)))?
    }

    /// The contractions of `source`, which is the graph that these were resolved for.
    pub fn into_contractions(self, source: &Graph) -> Result<Vec<Contraction>, Error> {
        let plain =
            || Contractions::of(&prepared(source, &Default::default())?, &Default::default());
        self.found.map_or_else(|| Ok(plain()?.all), Ok)
    }
}

/// Whether the target's instructions make this kind of op clearly faster under `precision`.
pub fn is_faster(target: Target, kind: OpKind, precision: Precision) -> bool {
    Machine::of(target).speedups.iter().any(|speedup| {
        let gain = if kind == OpKind::Attention { speedup.attention } else { speedup.products };
        speedup.precision == precision && 1.0 - 1.0 / gain > LEAST_GAIN
    })
}
