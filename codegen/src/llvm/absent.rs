//! Takes the place of the LLVM back end in a build without the `llvm` feature.

use opweld_ir::kernel::Kernel;

use crate::{Error, Image, Processor};

pub fn llvm_ir(_: &Kernel, _: Processor) -> Result<String, Error> {
    Err(Error::NoLlvm)
}

pub(crate) fn assembly(_: &Kernel, _: Processor) -> Result<String, Error> {
    Err(Error::NoLlvm)
}

pub(crate) fn object(_: &Kernel, _: Processor) -> Result<Vec<u8>, Error> {
    Err(Error::NoLlvm)
}

pub(crate) fn recipe(_: &Kernel, _: Processor) -> Result<String, Error> {
    Err(Error::NoLlvm)
}

pub(crate) fn link(_: &mut Image, _: &[u8], _: &str) -> Result<usize, Error> {
    Err(Error::NoLlvm)
}
