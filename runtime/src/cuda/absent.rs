//! Takes the place of the CUDA runtime in a build without the `cuda` feature.

use opweld_ir::RunError;

use crate::plan::Program;
use crate::workspace::Workspace;
use crate::{Artifact, GpuError, LaunchProfile};

pub(crate) enum Gpu {}

pub(crate) enum Event {}

impl Event {
    pub fn has_passed(&self) -> bool {
        match *self {}
    }
}

pub(crate) fn capability(_: usize) -> Result<u32, GpuError> {
    Err(GpuError::NotBuilt)
}

impl Gpu {
    pub fn load(_: &Artifact, _: &Program, _: usize) -> Result<Self, GpuError> {
        Err(GpuError::NotBuilt)
    }

    pub fn ordinal(&self) -> usize {
        match *self {}
    }

    pub unsafe fn run(
        &self,
        _: &mut Workspace,
        _: impl Fn(usize) -> *const u8,
        _: impl FnMut(usize) -> *mut u8,
        _: Option<&mut Vec<LaunchProfile>>,
    ) -> Result<(), RunError> {
        match *self {}
    }

    pub unsafe fn enqueue(
        &self,
        _: &Workspace,
        _: Option<u64>,
        _: usize,
        _: usize,
    ) -> Result<(), RunError> {
        match *self {}
    }

    pub fn synchronize(&self) -> Result<(), RunError> {
        match *self {}
    }

    pub unsafe fn mark(&self, _: usize) -> Result<Option<Event>, GpuError> {
        match *self {}
    }
}
