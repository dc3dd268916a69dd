//! Translates opweld's kernel IR to machine code. It knows no tensor op.
//!
//! This crate is shared between opweld's own crates and may change in any release.

mod cranelift;
#[cfg_attr(not(feature = "llvm"), path = "llvm/absent.rs")]
mod llvm;
mod parallel;
mod ptx;

use std::fmt;

use opweld_ir::kernel::Kernel;

pub use cranelift::clif;
pub use llvm::llvm_ir;
pub use parallel::{each_in_parallel, in_parallel};

/// Kernels, and the sections in them, start on cache lines.
const ALIGNMENT: usize = 64;

/// Why there is no code for a kernel.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this build has no LLVM")]
    NoLlvm,
    /// This and the next are faults in opweld or a back end, never in a user's graph.
    #[error("{backend} refused kernel `{kernel}`: {message}")]
    Refused { backend: Backend, kernel: String, message: String },
    #[error("cannot link the generated code: {0}")]
    Link(String),
}

impl Error {
    fn refused(backend: Backend, kernel: &Kernel, message: impl ToString) -> Self {
        Self::Refused { backend, kernel: kernel.name.clone(), message: message.to_string() }
    }
}

/// What generates machine code. The default is LLVM, or Cranelift without the `llvm` feature.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
#[non_exhaustive]
pub enum Backend {
    /// The fastest code. It needs the `llvm` feature.
    #[cfg_attr(feature = "llvm", default)]
    Llvm,
    /// The quickest compilation. Its vectors have 128 bits on every target.
    #[cfg_attr(not(feature = "llvm"), default)]
    Cranelift,
}

impl Backend {
    /// The back ends that this build has, the default first.
    pub const AVAILABLE: &[Backend] =
        if cfg!(feature = "llvm") { &[Self::Llvm, Self::Cranelift] } else { &[Self::Cranelift] };
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Llvm => "llvm",
            Self::Cranelift => "cranelift",
        })
    }
}

/// What code is generated for. A kernel that has dot products asks for their features itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Processor {
    X86_64V3,
    X86_64V4,
    Aarch64,
    /// An NVIDIA GPU. Only LLVM serves it.
    Cuda {
        /// Times ten.
        capability: u32,
        /// Whether it has the instructions that later GPUs lack, as sm_90a does.
        is_specific: bool,
    },
}

impl Processor {
    fn triple(self) -> &'static str {
        match self {
            Self::X86_64V3 | Self::X86_64V4 => "x86_64-unknown-linux-gnu",
            Self::Aarch64 => "aarch64-unknown-linux-gnu",
            Self::Cuda { .. } => "nvptx64-nvidia-cuda",
        }
    }

    /// What it has beyond its architecture's baseline, by the name that both back ends know.
    fn level(self) -> Option<&'static str> {
        match self {
            Self::X86_64V3 => Some("x86-64-v3"),
            Self::X86_64V4 => Some("x86-64-v4"),
            Self::Aarch64 | Self::Cuda { .. } => None,
        }
    }
}

/// Code and its constants, which run at any page-aligned address, or else the text of a PTX module.
#[derive(Debug, Default)]
pub struct Image {
    pub bytes: Vec<u8>,
    /// Where each kernel starts.
    pub entries: Vec<usize>,
}

impl Image {
    /// Gives the place of the bytes.
    fn append(&mut self, bytes: &[u8], alignment: usize) -> usize {
        let start = self.bytes.len().next_multiple_of(alignment.max(ALIGNMENT));
        self.bytes.resize(start, 0);
        self.bytes.extend(bytes);
        start
    }
}

/// One kernel's instructions as text, which for a GPU is PTX.
pub fn assembly(kernel: &Kernel, backend: Backend, processor: Processor) -> Result<String, Error> {
    match backend {
        Backend::Llvm => llvm::assembly(kernel, processor),
        Backend::Cranelift => cranelift::assembly(kernel, processor),
    }
}

/// Where what LLVM generates is kept, under a text of everything that decides it. Cranelift is as
/// quick as a file is.
pub trait Store: Sync {
    fn get(&self, recipe: &str) -> Option<Vec<u8>>;
    fn put(&self, recipe: &str, code: &[u8]);
}

/// Compiles kernels on all cores. The image does not depend on how many there are.
pub fn compile(
    kernels: &[&Kernel],
    backend: Backend,
    processor: Processor,
    store: Option<&dyn Store>,
) -> Result<Image, Error> {
    let _stage =
        tracing::info_span!("stage", name = "generate code", steps = kernels.len()).entered();
    let stored = |kernel: &Kernel, generate: &dyn Fn() -> Result<Vec<u8>, Error>| {
        tracing::info!(kernel = kernel.name, "step");
        let Some(store) = store.filter(|_| backend == Backend::Llvm) else { return generate() };
        let recipe = llvm::recipe(kernel, processor)?;
        store.get(&recipe).map_or_else(|| generate().inspect(|code| store.put(&recipe, code)), Ok)
    };
    if let Processor::Cuda { .. } = processor {
        let modules = in_parallel(kernels, |kernel| {
            let text =
                stored(kernel, &|| llvm::assembly(kernel, processor).map(String::into_bytes))?;
            Ok::<_, Error>(String::from_utf8_lossy(&text).into_owned())
        });
        return ptx::link(kernels, &modules.into_iter().collect::<Result<Vec<_>, _>>()?);
    }
    let mut image = Image::default();
    let generate = match backend {
        Backend::Llvm if !Backend::AVAILABLE.contains(&backend) => return Err(Error::NoLlvm),
        Backend::Llvm => llvm::object,
        Backend::Cranelift => cranelift::code,
    };
    let outputs = in_parallel(kernels, |kernel| stored(kernel, &|| generate(kernel, processor)));
    for (kernel, output) in kernels.iter().zip(outputs) {
        let entry = match backend {
            Backend::Llvm => llvm::link(&mut image, &output?, &kernel.name)?,
            Backend::Cranelift => image.append(&output?, ALIGNMENT),
        };
        image.entries.push(entry);
    }
    Ok(image)
}
