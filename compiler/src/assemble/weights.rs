//! Packs a program's weights. That comes last, when the graph can be let go, so that each weight is
//! freed as soon as its packed copy is made.

use std::sync::{Mutex, PoisonError};

use itertools::Itertools;
use opweld_codegen::in_parallel;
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
        let sources = sources.into_iter().map(|source| Mutex::new(Some(source))).collect_vec();
        let tensors = in_parallel(&sources, |source| {
            let source = source.lock().unwrap_or_else(PoisonError::into_inner).take();
            source.expect("each is taken once").into_tensor()
        });
        let mut numbers = Vec::new();
        for tensor in tensors {
            numbers.push(blobs.insert_full(tensor?).0);
        }
        program.code = numbers[program.code];
        for place in program.launches.iter_mut().flat_map(|launch| &mut launch.buffers) {
            if let Place::Blob(number) = place {
                *number = numbers[*number];
            }
        }
        Ok(program)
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
