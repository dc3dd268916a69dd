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

    pub fn arena_bytes(&self) -> usize {
        match *self {}
    }

    pub fn free_arena(&self) {
        match *self {}
    }

    pub fn ordinal(&self) -> usize {
        match *self {}
    }

    pub unsafe fn enter(&self, _: usize) -> Result<Stream<'_>, GpuError> {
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
        _: &mut Workspace,
        _: Option<u64>,
        _: usize,
        _: usize,
        _: Option<&mut Vec<LaunchProfile>>,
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

pub(crate) struct Memory {
    pub address: u64,
    pub len: usize,
}

pub(crate) struct Stream<'c>(&'c Gpu);

impl Stream<'_> {
    pub fn is_capturing(&self) -> Result<bool, GpuError> {
        match *self.0 {}
    }

    pub fn allocate(&self, _: usize) -> Result<Memory, GpuError> {
        match *self.0 {}
    }

    pub fn synchronize(&self) -> Result<(), GpuError> {
        match *self.0 {}
    }

    pub unsafe fn upload(&self, _: u64, _: *const u8, _: usize) -> Result<(), GpuError> {
        match *self.0 {}
    }

    pub unsafe fn download(&self, _: *mut u8, _: u64, _: usize) -> Result<(), GpuError> {
        match *self.0 {}
    }

    pub unsafe fn copy(&self, _: u64, _: u64, _: usize) -> Result<(), GpuError> {
        match *self.0 {}
    }
}
