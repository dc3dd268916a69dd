//! Makes a program of scheduled groups: their code, their packed weights and their launches.

pub(crate) mod cache;
pub(crate) mod flow;
mod memory;
mod names;
mod weights;
mod work;

use indexmap::IndexSet;
use itertools::Itertools;
use opweld_codegen::{Image, Store};
use opweld_ir::{DType, Graph, Size, Tensor};
use opweld_runtime::plan::{Launch, Place, Program};
use rustc_hash::{FxBuildHasher, FxHashMap};

pub(crate) use weights::renumber_blobs;
pub(crate) use work::{stage_cost, stage_work};

use crate::analysis::values::constant;
use crate::assemble::cache::{Cache, Entries};
use crate::error::Error;
use crate::fuse::Group;
use crate::schedule::checks;
use crate::schedule::{PanelSource, Schedule, Scheduled, Skeleton, Stage, updated_operand};
use crate::target::Machine;
use memory::Memory;
use weights::{Source, Unpacked};

/// The data of an artifact. Targets share what is equal.
pub(crate) type Blobs = IndexSet<Tensor, FxBuildHasher>;

impl Scheduled {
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
        self.unpacked(cache)?.pack(blobs)
    }

    /// Generates the code, and plans the launches and their memory.
    pub fn unpacked(&self, cache: Option<&Cache>) -> Result<Unpacked, Error> {
        let graph = &self.fused.graph;
        let kernels = self.kernels();
        let image = self.generate(cache)?;
        let entries: FxHashMap<_, _> =
            kernels.iter().map(|kernel| &kernel.name).zip(image.entries).collect();
        let code = Tensor::from_bytes(DType::U8, &[image.bytes.len()], image.bytes)?;

        let mut memory = Memory::new(graph);
        let code = memory.add_blob(Source::Plain(code));
        let mut launches = Vec::new();
        for (group, schedule) in self.groups() {
            let buffers = memory.buffers(group, schedule, to_pack(graph, group, schedule)?);
            for stage in &schedule.stages {
                launches.push(launch(group, stage, entries[&stage.kernel.name], buffers.clone()));
            }
        }
        let mut program = Program {
            target: self.target,
            code,
            symbols: self.symbols.clone(),
            definitions: Vec::new(),
            temporaries: memory.temporaries,
            launches,
            fallback: None,
        };
        names::name_sizes(&mut program);
        Ok(Unpacked { program, sources: memory.blobs })
    }
}

/// The constants that a group takes as panels, if any.
fn to_pack(graph: &Graph, group: &Group, schedule: &Schedule) -> Result<Option<Source>, Error> {
    let Some(PanelSource::Constant(positions, layout)) = &schedule.panels else { return Ok(None) };
    let tensor = |&position: &usize| {
        let operand = group.operands[position];
        let found = constant(graph, operand).zip(graph.ty(operand).static_shape());
        let (tensor, shape) = found.expect("it was scheduled as one");
        tensor.reshaped(&shape)
    };
    let tensors: Vec<_> = positions.iter().map(tensor).try_collect()?;
    Ok(Some(Source::Packed(tensors, *layout)))
}

fn launch(group: &Group, stage: &Stage, entry: usize, buffers: Vec<Place>) -> Launch {
    let body = &group.body;
    let (flops, traffic) = stage_work(body, stage);
    // Empty results may have other axes of any length. A scatter still has its indices to check.
    let results = body
        .outputs()
        .iter()
        .fold(Size::default(), |count, (_, value)| count + body.ty(*value).count());
    let reads_indices = matches!(stage.skeleton, Skeleton::Scatter | Skeleton::Sort);
    let has_work = if reads_indices { 1.into() } else { results.minimum(1) };
    let name = body.name().into();
    let kind = stage.skeleton.name().into();
    let checks = if stage.has_checks { checks(body) } else { Vec::new() };
    let persistent = stage.kernel.block.filter(|_| stage.is_persistent);
    Launch {
        name,
        kind,
        entry,
        buffers,
        tiles: &stage.tiles * has_work,
        scratch: stage.scratch.clone(),
        flops,
        cost: Some(stage_cost(group, stage)),
        traffic,
        checks,
        in_place: updated_operand(body).map(|operand| [operand, body.inputs().len()]),
        overwritable: stage.overwritable.clone(),
        only_copies: stage.skeleton == Skeleton::Copy,
        threads: stage.kernel.block.map(|block| block.threads as u32),
        is_variant: stage.is_variant,
        phase: Some(stage.phase).filter(|&phase| phase != 0),
        persistent_cluster: persistent.map(|block| block.cluster as u32),
        tensor_maps: stage.tensor_maps.clone(),
    }
}
