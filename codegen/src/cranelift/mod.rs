//! The Cranelift back end. Its code needs no linking: a function's constants follow it.

mod arithmetic;
mod convert;
mod half;
mod memory;
mod parts;
mod translate;

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{CompiledCode, Context};
use opweld_ir::kernel::Kernel;

use crate::{Backend, Error, Processor};

const SETTINGS: [(&str, &str); 4] = [
    // The builder has already shared and hoisted, so the optimiser would only take time.
    ("opt_level", "none"),
    ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
    ("is_pic", "true"),
    ("unwind_info", "false"),
];

/// The function as the code generator gets it.
pub fn clif(kernel: &Kernel, processor: Processor) -> Result<String, Error> {
    Ok(translate::function(kernel, &*instruction_set(kernel, processor)?).to_string())
}

pub(crate) fn assembly(kernel: &Kernel, processor: Processor) -> Result<String, Error> {
    let listing = generate(kernel, processor, true)?.vcode.unwrap_or_default();
    Ok(format!("{}:\n{listing}", kernel.name))
}

pub(crate) fn code(kernel: &Kernel, processor: Processor) -> Result<Vec<u8>, Error> {
    let compiled = generate(kernel, processor, false)?;
    match compiled.buffer.relocs() {
        [] => Ok(compiled.code_buffer().into()),
        [first, ..] => {
            Err(Error::Link(format!("`{}` needs {:?} from a library", kernel.name, first.target)))
        }
    }
}

fn generate(kernel: &Kernel, processor: Processor, listed: bool) -> Result<CompiledCode, Error> {
    let isa = instruction_set(kernel, processor)?;
    let mut context = Context::for_function(translate::function(kernel, &*isa));
    context.set_disasm(listed);
    context.compile(&*isa, &mut ControlPlane::default()).map_err(|error| {
        Error::refused(Backend::Cranelift, kernel, format!("{:?}", error.inner))
    })?;
    Ok(context.take_compiled_code().expect("it has just been compiled"))
}

fn instruction_set(kernel: &Kernel, processor: Processor) -> Result<OwnedTargetIsa, Error> {
    let build = || -> Result<_, Box<dyn std::error::Error>> {
        let mut flags = settings::builder();
        SETTINGS.iter().try_for_each(|(name, value)| flags.set(name, value))?;
        let mut isa = isa::lookup_by_name(processor.triple())?;
        if let Some(level) = processor.level() {
            isa.enable(level)?;
            // Its presets have AVX2 and FMA, but not the AVX that they are encoded with.
            isa.enable("has_avx")?;
        }
        Ok(isa.finish(settings::Flags::new(flags))?)
    };
    build().map_err(|error| Error::refused(Backend::Cranelift, kernel, error))
}
