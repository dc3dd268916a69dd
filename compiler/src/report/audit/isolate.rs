//! Runs one group's launches out of a whole program, on the very code that the program has.

use itertools::Itertools;
use opweld_ir::{Bindings, DType, Size, Tensor};
use opweld_runtime::plan::{Launch, Manifest, Place, Program};
use opweld_runtime::{Artifact, Module};

use crate::assemble::Blobs;
use crate::assemble::cache::Cache;
use crate::error::Error;
use crate::schedule::Scheduled;
use crate::tune::ports::ports;

pub(super) struct Parts<'a> {
    scheduled: &'a Scheduled,
    blobs: Blobs,
    /// Without its launches.
    program: Program,
    launches_of_group: Vec<Vec<Launch>>,
}

impl<'a> Parts<'a> {
    pub fn of(scheduled: &'a Scheduled, cache: Option<&Cache>) -> Result<Self, Error> {
        let mut blobs = Blobs::default();
        let mut program = scheduled.assemble(&mut blobs, cache)?;
        let mut launches = std::mem::take(&mut program.launches).into_iter();
        let launches_of_group = scheduled
            .groups()
            .map(|(_, schedule)| launches.by_ref().take(schedule.stages.len()).collect())
            .collect();
        Ok(Self { scheduled, blobs, program, launches_of_group })
    }

    /// The group's results. Those of `operands` that are constants it takes from the program, packed.
    pub fn run(
        &self,
        group: usize,
        operands: &[Tensor],
        sizes: &Bindings,
    ) -> Result<Vec<Tensor>, Error> {
        let source = &self.scheduled.fused.graph;
        let body = &self.scheduled.fused.groups[group].body;
        let binder = |symbol| Tensor::zeros(DType::U8, &[sizes.len(&Size::symbol(symbol))?, 0]);
        let mut inputs: Vec<_> = source.symbols().map(binder).try_collect()?;
        let mut passed = Vec::new();
        let mut temporaries = Vec::new();
        let mut blobs = vec![self.blobs[self.program.code].clone()];

        // Every launch of a group has the same buffers: operands, results, and then panels.
        let mut launches = self.launches_of_group[group].clone();
        let moved = |(position, &place): (usize, &Place)| match place {
            Place::Blob(index) => {
                blobs.push(self.blobs[index].clone());
                Place::Blob(blobs.len() - 1)
            }
            _ if position < operands.len() => {
                passed.push(body.ty(body.inputs()[position]));
                inputs.push(operands[position].clone());
                Place::Input(inputs.len() - 1)
            }
            Place::Temporary(index) if position >= operands.len() + body.outputs().len() => {
                temporaries.push(self.program.temporaries[index].clone());
                Place::Temporary(temporaries.len() - 1)
            }
            _ => Place::Output(position - operands.len()),
        };
        let buffers = launches[0].buffers.iter().enumerate().map(moved).collect_vec();
        for launch in launches.iter_mut() {
            launch.buffers.clone_from(&buffers);
        }

        let target = self.program.target;
        let symbols = self.program.symbols.clone();
        let programs = vec![Program {
            target,
            code: 0,
            symbols,
            definitions: self.program.definitions.clone(),
            temporaries,
            launches,
            fallback: None,
        }];
        let signature = ports(source, sizes, passed, body)?.signature();
        let artifact = Artifact::new(Manifest::new("", signature, programs), blobs);
        Ok(Module::new(artifact)?.run(&inputs.iter().collect_vec())?)
    }
}
