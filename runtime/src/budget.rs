//! How much memory a module's calls take, and how a server bounds that.

use std::sync::atomic::Ordering;

use opweld_ir::{DType, RunError};

use crate::Module;
use crate::module::Code;
use crate::workspace::Workspace;

impl Module {
    /// The bytes that a call on inputs of these shapes takes on the module's device, for its intermediates
    /// and its outputs. The weights and the inputs are not counted. Nothing is allocated.
    pub fn memory_needed(&self, shapes: &[&[usize]]) -> Result<usize, RunError> {
        match &self.code {
            Code::Parts(_) => Err(RunError::UnknownMemory),
            Code::Step(_) => self.session()?.memory_needed(shapes),
            Code::Launches { .. } => {
                let mut workspace = Workspace::default();
                self.measure(&mut workspace, self.types_of(shapes))?;
                Ok(workspace.needed(self.threads()))
            }
        }
    }

    /// The shapes, with the inputs' own dtypes. Any that are too many are left for a check to find.
    pub(crate) fn types_of<'s>(
        &self,
        shapes: &[&'s [usize]],
    ) -> impl ExactSizeIterator<Item = (DType, &'s [usize])> + Clone {
        let dtype = |index: usize| {
            self.signature().inputs().get(index).map_or(DType::U8, |port| port.ty.dtype)
        };
        shapes.iter().enumerate().map(move |(index, &shape)| (dtype(index), shape))
    }

    /// From now on, a call that needs more bytes than `limit` fails with [`RunError::MemoryLimit`]. What
    /// earlier calls have left is released.
    pub fn set_memory_limit(&self, limit: Option<usize>) {
        self.limit.store(limit.unwrap_or(usize::MAX), Ordering::Relaxed);
        self.inner().iter().for_each(|inner| inner.set_memory_limit(limit));
        self.release_memory();
    }

    pub fn memory_limit(&self) -> Option<usize> {
        Some(self.limit.load(Ordering::Relaxed)).filter(|&limit| limit != usize::MAX)
    }

    /// The bytes that finished calls have left for the next ones.
    pub fn memory_held(&self) -> usize {
        let workspaces: usize = self.idle().iter().map(|(workspace, _)| workspace.held()).sum();
        let arenas: usize = self.own_gpus().iter().map(|gpu| gpu.arena_bytes()).sum();
        workspaces + arenas + self.inner().iter().map(Self::memory_held).sum::<usize>()
    }

    /// Gives those back. Calls that are running keep theirs, and so do sessions.
    pub fn release_memory(&self) {
        self.idle().iter_mut().for_each(|(workspace, _)| *workspace = Workspace::default());
        self.own_gpus().iter().for_each(|gpu| gpu.free_arena());
        self.inner().iter().for_each(Self::release_memory);
    }
}
