//! Translates opweld's kernel IR to machine code. It knows no tensor op.
//!
//! This crate is shared between opweld's own crates and may change in any release.

mod link;
mod llvm;

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};

use opweld_ir::kernel::Kernel;

pub use link::Image;
pub use llvm::{assembly, llvm_ir};

/// A fault in opweld or its LLVM, never in a user's graph.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("LLVM refused kernel `{kernel}`: {message}")]
    Llvm { kernel: String, message: String },
    #[error("cannot link the generated code: {0}")]
    Link(String),
}

/// A processor, in LLVM's words.
#[derive(Debug, Clone, Copy)]
pub struct Processor {
    pub triple: &'static str,
    pub cpu: &'static str,
}

/// Compiles kernels on all cores. The image does not depend on how many there are.
pub fn compile(kernels: &[&Kernel], processor: Processor) -> Result<Image, Error> {
    let next = AtomicUsize::new(0);
    let work = || {
        let claim =
            || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < kernels.len());
        std::iter::from_fn(claim)
            .map(|index| (index, llvm::object(kernels[index], processor)))
            .collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(kernels.len());
    let mut objects = std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads)
            .flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, work))
            .collect();
        let mut objects = work();
        for helper in helpers {
            objects.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        objects
    });
    objects.sort_by_key(|(index, _)| *index);

    let mut image = Image::default();
    for (kernel, (_, object)) in kernels.iter().zip(objects) {
        image.link(&object?, &kernel.name)?;
    }
    Ok(image)
}
