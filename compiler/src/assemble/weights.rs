//! Packs a program's weights. That comes last, when the graph can be let go, so that each weight is
//! freed as soon as its packed copy is made.

use opweld_codegen::each_in_parallel;
use opweld_ir::Tensor;
use opweld_runtime::plan::{Place, Program};

use super::Blobs;
use crate::error::Error;
use crate::schedule::Panels;

/// What a blob is made from.
pub(super) enum Source {
    Plain(Tensor),
    Packed(Vec<Tensor>, Panels),
}

/// A program whose blobs are still to be made. It numbers them as `sources` does.
pub(crate) struct Unpacked {
    pub(super) program: Program,
    pub(super) sources: Vec<Source>,
}

impl Unpacked {
    /// Adds the code and the weights to `blobs`.
    pub fn pack(self, blobs: &mut Blobs) -> Result<Program, Error> {
        let Self { mut program, sources } = self;
        let tensors = each_in_parallel(sources, Source::into_tensor);
        let mut numbers = Vec::new();
        for tensor in tensors {
            numbers.push(blobs.insert_full(tensor?).0);
        }
        renumber_blobs(&mut program, &numbers);
        Ok(program)
    }
}

/// Blob `n` becomes `numbers[n]`.
pub(crate) fn renumber_blobs(program: &mut Program, numbers: &[usize]) {
    program.code = numbers[program.code];
    for place in program.launches.iter_mut().flat_map(|launch| &mut launch.buffers) {
        if let Place::Blob(number) = place {
            *number = numbers[*number];
        }
    }
    if let Some(fallback) = &mut program.fallback {
        renumber_blobs(&mut fallback.program, numbers);
    }
}

impl Source {
    fn into_tensor(self) -> Result<Tensor, Error> {
        match self {
            Self::Plain(tensor) => Ok(tensor),
            Self::Packed(tensors, layout) => Ok(layout.pack(&tensors)?),
        }
    }
}
