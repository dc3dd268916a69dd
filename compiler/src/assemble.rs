//! Schedules the groups of a fused graph, gives every stored value a place, and lists the launches.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use itertools::Itertools;
use opweld_codegen::{Image, Store, in_parallel};
use opweld_ir::kernel::Kernel;
use opweld_ir::{DType, Graph, Node, Op, Size, Tensor, Type, Value, set_aside};
use opweld_runtime::Target;
use opweld_runtime::plan::{Launch, Place, Program, THREADS, UNALIGNED};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::cache::{Cache, Entries};
use crate::canonical::base;
use crate::fuse::{Frame, Fused, Group};
use crate::machine::Machine;
use crate::precision::Exact;
use crate::schedule::{
    Choice, Knob, Knobs, PanelSource, Schedule, Skeleton, Stage, Task, gathers, is_packable,
    schedule, updated_operand,
};
use crate::{Error, cost};

/// The data of an artifact. Targets share what is equal.
pub(crate) type Blobs = IndexSet<Tensor, FxBuildHasher>;

/// A fused graph with its kernels written.
pub(crate) struct Scheduled {
    pub fused: Fused,
    pub target: Target,
    pub machine: Machine,
    symbols: Vec<String>,
    /// One for each set of groups that differ only in their data, as the layers of a model do.
    pub schedules: Vec<Schedule>,
    pub schedule_of_group: Vec<usize>,
    /// What each schedule asked for.
    pub knobs: Vec<BTreeMap<&'static str, Knob>>,
}

/// All that a group's schedule depends on.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    nodes: Vec<(Op, Vec<Value>, Type)>,
    outputs: Vec<Value>,
    constants: Vec<bool>,
    exact: Vec<Exact>,
    frame: Option<Frame>,
}

impl Scheduled {
    /// `choices` are for the schedules in order, as far as they go.
    pub fn new(
        fused: Fused,
        target: Target,
        machine: Machine,
        choices: &[Choice],
    ) -> Result<Self, Error> {
        let symbols = fused
            .graph
            .symbols()
            .chain([THREADS])
            .chain((!machine.is_gpu()).then_some(UNALIGNED))
            .map(String::from)
            .collect_vec();
        let (mut likenesses, mut schedules) = (IndexSet::<_, FxBuildHasher>::default(), Vec::new());
        let (mut schedule_of_group, mut asked) = (Vec::new(), Vec::new());
        for Group { body, operands, frame, .. } in &fused.groups {
            let is_constant = |(position, &operand): (usize, &Value)| {
                constant(&fused.graph, operand)
                    .is_some_and(|tensor| is_packable(body, position, tensor))
            };
            let constants = operands.iter().enumerate().map(is_constant).collect_vec();
            let has = |kind: fn(&Op) -> bool| body.values().any(|value| kind(&body.node(value).op));
            let multiplies = has(Op::is_contraction)
                && (machine.is_gpu() || has(|op| matches!(op, Op::Window { .. })));
            let exact = operands.iter().filter(|_| multiplies);
            let exact = exact.map(|&operand| Exact::of(&fused.graph, operand, &[])).collect_vec();
            let nodes = body
                .values()
                .map(|value| body.node(value))
                .map(|Node { op, args, ty, .. }| (op.clone(), args.clone(), ty.clone()));
            let outputs = body.outputs().iter().map(|(_, value)| *value).collect();
            let (index, is_new) = likenesses.insert_full(Likeness {
                nodes: nodes.collect(),
                outputs,
                constants: constants.clone(),
                exact: exact.clone(),
                frame: frame.clone(),
            });
            if is_new {
                let knobs = Knobs::new(choices.get(index).cloned().unwrap_or_default());
                let mut new = schedule(
                    Task {
                        body,
                        constants: &constants,
                        exact: &exact,
                        machine: &machine,
                        symbols: &symbols,
                        knobs: &knobs,
                    },
                    frame.as_ref(),
                )?;
                let mut kinds = Vec::new();
                for (number, stage) in new.stages.iter_mut().enumerate() {
                    let suffix = if kinds.contains(&stage.skeleton) {
                        format!("_{number}")
                    } else {
                        String::new()
                    };
                    stage.kernel.name = format!("{}_{index}{suffix}", stage.skeleton.name());
                    kinds.push(stage.skeleton);
                }
                schedules.push(new);
                asked.push(knobs.into_asked());
            }
            schedule_of_group.push(index);
        }
        // Code that has no use for an extension is not to be refused for want of it.
        let is_plain =
            target == Target::X86_64V4Bf16 && !schedules.iter().any(|schedule| schedule.is_paired);
        let target = if is_plain { Target::X86_64V4 } else { target };
        Ok(Self { fused, target, machine, symbols, schedules, schedule_of_group, knobs: asked })
    }

    pub fn kernels(&self) -> Vec<&Kernel> {
        self.schedules
            .iter()
            .flat_map(|schedule| &schedule.stages)
            .map(|stage| &stage.kernel)
            .collect()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Group, &Schedule)> {
        self.fused
            .groups
            .iter()
            .zip(self.schedule_of_group.iter().map(|&index| &self.schedules[index]))
    }

    /// For each launch of a call: the number of its group, and the stages that sizes choose from.
    pub fn launches(&self) -> impl Iterator<Item = (usize, &[Stage])> {
        self.groups().enumerate().flat_map(|(number, (_, schedule))| {
            let launches = schedule.stages.chunk_by(|_, next| next.is_variant);
            launches.map(move |variants| (number, variants))
        })
    }

    pub fn generate(&self, cache: Option<&Cache>) -> Result<Image, Error> {
        let entries = cache.map(Entries);
        let store = entries.as_ref().map(|entries| entries as &dyn Store);
        let Machine { backend, processor, .. } = self.machine;
        opweld_codegen::compile(&self.kernels(), backend, processor, store).map_err(Error::codegen)
    }

    pub fn ptx(&self) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.generate(None)?.bytes).into())
    }

    /// Generates the code, packs the weights, and adds both to `blobs`.
    pub fn assemble(&self, blobs: &mut Blobs, cache: Option<&Cache>) -> Result<Program, Error> {
        let (graph, kernels) = (&self.fused.graph, self.kernels());
        let image = self.generate(cache)?;
        let entries: FxHashMap<_, _> =
            kernels.iter().map(|kernel| &kernel.name).zip(image.entries).collect();
        let code =
            blobs.insert_full(Tensor::from_bytes(DType::U8, &[image.bytes.len()], image.bytes)?).0;

        let outputs = graph
            .outputs()
            .iter()
            .enumerate()
            .map(|(position, (_, value))| (base(graph, *value), Place::Output(position)));
        let mut memory =
            Memory { graph, blobs, places: outputs.collect(), temporaries: Vec::new() };
        let mut launches = Vec::new();
        let groups = self.groups().collect_vec();
        let weights = in_parallel(&groups, |(group, schedule)| packed(graph, group, schedule));
        for ((group, schedule), weights) in groups.into_iter().zip(weights) {
            let buffers = memory.buffers(group, schedule, weights?);
            launches.extend(
                schedule.stages.iter().map(|stage| {
                    launch(group, stage, entries[&stage.kernel.name], buffers.clone())
                }),
            );
        }
        Ok(Program {
            target: self.target,
            code,
            symbols: self.symbols.clone(),
            temporaries: memory.temporaries,
            launches,
        })
    }
}

pub(crate) fn constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    match &graph.node(base(graph, value)).op {
        Op::Constant(tensor) => Some(tensor),
        _ => None,
    }
    .filter(|_| graph.ty(value).static_shape().is_some())
}

/// Whether the one use of `value` leads to a product's right operand, and to nothing else on the way.
fn is_only_right_operand(body: &Graph, value: Value) -> bool {
    let users = body.values().flat_map(|user| {
        body.node(user).args.iter().filter(move |&&arg| arg == value).map(move |_| user)
    });
    let is_result = body.outputs().iter().any(|(_, result)| *result == value);
    !is_result
        && users
            .exactly_one()
            .is_ok_and(|user| body.node(user).op == Op::Matmul || is_only_right_operand(body, user))
}

/// The constants that a group takes as panels, if any.
fn packed(graph: &Graph, group: &Group, schedule: &Schedule) -> Result<Option<Tensor>, Error> {
    let Some(PanelSource::Constant(positions, layout)) = &schedule.panels else { return Ok(None) };
    let tensor = |&position: &usize| {
        let operand = group.operands[position];
        let found = constant(graph, operand).zip(graph.ty(operand).static_shape());
        let (tensor, shape) = found.expect("it was scheduled as one");
        tensor.reshaped(&shape)
    };
    let tensors: Vec<_> = positions.iter().map(tensor).try_collect()?;
    let panels = layout.pack(&tensors)?;
    tensors.iter().for_each(|tensor| set_aside(tensor.bytes()));
    Ok(Some(panels))
}

struct Memory<'a> {
    graph: &'a Graph,
    blobs: &'a mut Blobs,
    places: FxHashMap<Value, Place>,
    temporaries: Vec<Size>,
}

impl Memory<'_> {
    fn buffers(
        &mut self,
        group: &Group,
        schedule: &Schedule,
        weights: Option<Tensor>,
    ) -> Vec<Place> {
        let (mut panels, mut replaced) = (weights.map(|weights| self.blob(weights)), Vec::new());
        match &schedule.panels {
            Some(PanelSource::Temporary(bytes)) => panels = Some(self.temporary(bytes.clone())),
            // The artifact keeps the plain layout too only if something else reads it.
            Some(PanelSource::Constant(positions, _)) => {
                let is_replaced = |&&position: &&usize| {
                    is_only_right_operand(&group.body, group.body.inputs()[position])
                };
                replaced.extend(
                    positions.iter().filter(is_replaced).map(|&position| group.operands[position]),
                );
            }
            None => {}
        }
        let place = |&value: &Value| {
            panels.filter(|_| replaced.contains(&value)).unwrap_or_else(|| self.place(value))
        };
        group.operands.iter().chain(&group.results).map(place).chain(panels).collect()
    }

    fn place(&mut self, value: Value) -> Place {
        let value = base(self.graph, value);
        let node = self.graph.node(value);
        let place = match (&node.op, self.places.get(&value)) {
            (_, Some(&place)) => place,
            (Op::Input(position), _) => Place::Input(*position),
            (Op::Constant(tensor), _) => self.blob(tensor.clone()),
            _ => self.temporary(cost::bytes(&node.ty)),
        };
        self.places.insert(value, place);
        place
    }

    fn blob(&mut self, tensor: Tensor) -> Place {
        Place::Blob(self.blobs.insert_full(tensor).0)
    }

    fn temporary(&mut self, bytes: Size) -> Place {
        self.temporaries.push(bytes);
        Place::Temporary(self.temporaries.len() - 1)
    }
}

fn launch(group: &Group, stage: &Stage, entry: usize, buffers: Vec<Place>) -> Launch {
    let body = &group.body;
    let check = |&ordinal: &usize| match gathers(body).nth(ordinal).map(|gather| body.node(gather))
    {
        Some(Node { op: Op::Gather { axis } | Op::Scatter { axis, .. }, args, name, .. }) => {
            (name.to_string(), body.ty(args[0]).shape[*axis].clone())
        }
        _ => unreachable!("equal groups have the same gathers"),
    };
    let (flops, traffic) = stage_work(body, stage);
    // Empty results may have other axes of any length. A scatter still has its indices to check.
    let results = body
        .outputs()
        .iter()
        .fold(Size::default(), |count, (_, value)| count + body.ty(*value).count());
    let has_work = if stage.skeleton == Skeleton::Scatter { 1.into() } else { results.minimum(1) };
    let (name, kind) = (body.name().into(), stage.skeleton.name().into());
    let checks = stage.checks.iter().map(check).collect();
    Launch {
        name,
        kind,
        entry,
        buffers,
        tiles: &stage.tiles * has_work,
        scratch: stage.scratch.clone(),
        flops,
        traffic,
        checks,
        in_place: updated_operand(body).map(|operand| [operand, body.inputs().len()]),
        threads: stage.kernel.block.map(|block| block.threads as u32),
        is_variant: stage.is_variant,
    }
}

/// The flops of a stage, and the bytes that it must move.
pub(crate) fn stage_work(body: &Graph, stage: &Stage) -> (Size, Size) {
    match stage.skeleton {
        Skeleton::Pack => {
            let product =
                body.values().map(|value| body.node(value)).find(|node| node.op == Op::Matmul);
            (
                0.into(),
                product.map_or(0.into(), |product| {
                    cost::bytes(body.ty(product.args[1])) * 2 * stage.tiles.minimum(1)
                }),
            )
        }
        Skeleton::Merge => (0.into(), cost::bytes(body.ty(body.outputs()[0].1))),
        _ => work(body),
    }
}

/// The flops of a kernel, at one for each elementwise op, and the bytes that it must move.
fn work(body: &Graph) -> (Size, Size) {
    let (mut flops, mut read) = (Size::default(), vec![Size::default(); body.values().len()]);
    for node in body.values().map(|value| body.node(value)) {
        let args = node.args.iter().map(|&arg| body.ty(arg)).collect_vec();
        let each = if matches!(node.op, Op::Attention { .. }) {
            0
        } else if node.op.is_named() {
            5
        } else {
            node.op.is_elementwise().into()
        };
        flops = flops + cost::summing_flops(&node.op, &args, &node.ty) + node.ty.count() * each;
        for (position, (arg, ty)) in node.args.iter().zip(args).enumerate() {
            let is_partial =
                position == 0 && matches!(node.op, Op::Gather { .. } | Op::Slice { .. });
            read[arg.index()] =
                &read[arg.index()] + if is_partial { node.ty.count() } else { ty.count() };
        }
    }
    let inputs = body.inputs().iter().map(|&input| {
        read[input.index()].minimum(body.ty(input).count()) * body.ty(input).dtype.bytes() as i64
    });
    let outputs = body.outputs().iter().map(|(_, value)| cost::bytes(body.ty(*value)));
    (flops, inputs.chain(outputs).fold(Size::default(), |sum, bytes| sum + bytes))
}
