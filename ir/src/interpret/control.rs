//! The walk through a graph's nodes, and into the regions that they run.

use itertools::{Itertools, chain};
use rustc_hash::FxHashMap;

use super::{Evaluator, evaluate_expansion, movement};
use crate::{Bindings, Graph, MOST_TRIPS, Node, Op, RunError, Tensor, checkpoint};

type Result<T = Vec<Tensor>> = std::result::Result<T, RunError>;

pub(super) struct Walk<'a, 'e> {
    primitive: &'a mut Evaluator<'e>,
    /// Those of all the loops so far.
    trips: usize,
}

impl<'a, 'e> Walk<'a, 'e> {
    pub fn new(primitive: &'a mut Evaluator<'e>) -> Self {
        Self { primitive, trips: 0 }
    }

    /// Checks the inputs, and gives the outputs the shapes that a caller sees.
    pub fn call(&mut self, graph: &Graph, inputs: &[&Tensor]) -> Result {
        let mut bindings = graph.signature().bind(inputs)?;
        let graph = &graph.without_gradient_marks().expect("zeros can take any value's type");
        let outputs = self.through(graph, inputs, &mut bindings)?;
        let shaped = |(tensor, ty): (Tensor, _)| tensor.reshaped(&bindings.outer_shape(ty)?);
        outputs.into_iter().zip(graph.output_types()).map(shaped).collect()
    }

    pub fn through(
        &mut self,
        graph: &Graph,
        inputs: &[&Tensor],
        bindings: &mut Bindings,
    ) -> Result {
        let live = graph.liveness();
        let needed = || graph.values().filter(|value| live[value.index()]);
        let mut uses = vec![0usize; live.len()];
        let outputs = graph.outputs().iter().map(|(_, value)| value);
        for arg in needed().flat_map(|value| &graph.node(value).args).chain(outputs.clone()) {
            uses[arg.index()] += 1;
        }

        let signature = graph.late_sizes().next().map(|_| graph.signature());
        let mut tensors: Vec<Option<Tensor>> = vec![None; live.len()];
        let mut region_results = FxHashMap::<_, Vec<Tensor>>::default();
        for value in needed() {
            let node = graph.node(value);
            let args: Vec<_> = node.args.iter().flat_map(|arg| &tensors[arg.index()]).collect();
            let tensor = match &node.op {
                Op::Input(position) => inputs[*position].reshaped(&bindings.shape(&node.ty)?)?,
                Op::BindSize { to } => {
                    bindings.declare_size(&node.name, to, args[0].to_i128()[0] as i64)?;
                    args[0].clone()
                }
                Op::ResultOf { position, .. } => {
                    declared(node, &region_results[&node.args[0]][*position], bindings)?
                }
                op if op.is_control() => {
                    let results = self.regions(node, &args, bindings)?;
                    declared(node, &region_results.entry(value).or_insert(results)[0], bindings)?
                }
                op if op.is_named() => evaluate_expansion(node, &args, bindings, self.primitive)?,
                _ => (self.primitive)(node, &args, bindings)?,
            };
            tensors[value.index()] = Some(tensor);
            if let Some(signature) = signature.as_ref().filter(|_| node.op.is_control()) {
                signature.check_sizes(bindings)?;
            }
            for arg in &node.args {
                uses[arg.index()] -= 1;
                tensors[arg.index()].take_if(|_| uses[arg.index()] == 0);
            }
        }
        Ok(outputs.flat_map(|value| tensors[value.index()].clone()).collect())
    }

    fn regions(&mut self, node: &Node, args: &[&Tensor], bindings: &Bindings) -> Result {
        match &node.op {
            Op::If { then, otherwise, .. } => {
                let (first, second) = args[1..].split_at(then.inputs().len());
                if is_true(args[0]) { self.call(then, first) } else { self.call(otherwise, second) }
            }
            Op::Loop { body, trips, carried, conditional, .. } => {
                let most = trips.as_ref().map_or(Ok(usize::MAX), |trips| bindings.len(trips))?;
                let mut state = args[..*carried].iter().copied().cloned().collect_vec();
                let mut stacks = vec![Vec::new(); body.outputs().len() - carried];
                for trip in 0..most {
                    if *conditional && !is_true(&state[0]) {
                        break;
                    }
                    self.count_trip(node)?;
                    let number = Tensor::new(&[], &[trip as i64])?;
                    let inputs = chain!([&number], &state, args[*carried..].iter().copied());
                    state = self.call(body, &inputs.collect_vec())?;
                    for (stack, result) in stacks.iter_mut().zip(state.split_off(*carried)) {
                        stack.push(result);
                    }
                }
                for (stack, ty) in stacks.iter().zip(body.output_types().skip(*carried)) {
                    state.push(match stack.first() {
                        Some(first) => stacked(node, stack, first.shape())?,
                        None => Tensor::zeros(ty.dtype, &vec![0; ty.rank() + 1])?,
                    });
                }
                Ok(state)
            }
            op => self.call(op.regions()[0], args),
        }
    }

    fn count_trip(&mut self, node: &Node) -> Result<()> {
        checkpoint();
        self.trips += 1;
        if self.trips > MOST_TRIPS { Err(RunError::trips(&node.name)) } else { Ok(()) }
    }
}

fn is_true(scalar: &Tensor) -> bool {
    scalar.bytes()[0] != 0
}

fn stacked(node: &Node, stack: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    if let Some(other) = stack.iter().find(|tensor| tensor.shape() != shape) {
        return Err(RunError::ragged(&node.name, shape, other.shape()));
    }
    let rows: Vec<_> =
        stack.iter().map(|tensor| tensor.reshaped(&[&[1], shape].concat())).try_collect()?;
    movement::concat(&rows.iter().collect_vec(), 0, &[&[stack.len()], shape].concat())
}

/// A region's result, once its sizes have been bound or checked.
fn declared(node: &Node, result: &Tensor, bindings: &mut Bindings) -> Result<Tensor> {
    let mut shape = result.shape().to_vec();
    bindings.declare_result(&node.name, &node.ty.shape, &mut shape)?;
    result.reshaped(&shape)
}
