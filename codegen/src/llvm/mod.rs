//! The LLVM back end.

mod dot;
mod link;
mod nvptx;
mod spelling;
mod translate;

use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::context::Context;
use inkwell::memory_buffer::MemoryBuffer;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::support::LLVMString;
use inkwell::targets::{
    CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple,
};
use opweld_ir::kernel::Kernel;

pub(crate) use link::link;

use crate::{Backend, Error, Processor};

/// Schedules have already vectorised, unrolled and hoisted. The standard pipeline would triple the
/// compile time and leave the code as it is.
const PASSES: &str = "sroa,early-cse,simplifycfg";

/// The module as the code generator gets it.
pub fn llvm_ir(kernel: &Kernel, processor: Processor) -> Result<String, Error> {
    with_module(kernel, processor, |module, _| Ok(module.to_string()))
}

pub(crate) fn assembly(kernel: &Kernel, processor: Processor) -> Result<String, Error> {
    let text = generate(kernel, processor, FileType::Assembly)?;
    Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').into())
}

pub(crate) fn object(kernel: &Kernel, processor: Processor) -> Result<Vec<u8>, Error> {
    generate(kernel, processor, FileType::Object)
}

/// All that the code depends on: LLVM's version, its input, and how this file drives it.
pub(crate) fn recipe(kernel: &Kernel, processor: Processor) -> Result<String, Error> {
    let version = inkwell::support::get_llvm_version();
    let target = (processor, processor.triple(), processor.level(), nvptx::PASSES);
    Ok(format!(
        "{version:?} {target:?}\n{}\n{}",
        include_str!("mod.rs"),
        translate::module(kernel, processor)
    ))
}

fn generate(kernel: &Kernel, processor: Processor, kind: FileType) -> Result<Vec<u8>, Error> {
    with_module(kernel, processor, |module, machine| {
        Ok(machine.write_to_memory_buffer(module, kind)?.as_slice().to_vec())
    })
}

fn with_module<T>(
    kernel: &Kernel,
    processor: Processor,
    finish: impl FnOnce(&Module, &TargetMachine) -> Result<T, LLVMString>,
) -> Result<T, Error> {
    static INITIALISE: Once = Once::new();
    INITIALISE.call_once(|| {
        Target::initialize_x86(&InitializationConfig::default());
        Target::initialize_aarch64(&InitializationConfig::default());
        Target::initialize_nvptx(&InitializationConfig::default());
    });
    let refused =
        |message: &dyn ToString| Error::refused(Backend::Llvm, kernel, message.to_string());

    // PTX 8.4 is the first with FP8 products, and Blackwell needs a later one.
    let (model, features, passes) = match processor {
        Processor::Cuda { capability, is_specific } => {
            let suffix = if is_specific { "a" } else { "" };
            let version = if capability < 100 { "+ptx84" } else { "+ptx87" };
            (format!("sm_{capability}{suffix}"), version, nvptx::PASSES)
        }
        _ => (processor.level().unwrap_or("generic").into(), "", PASSES),
    };
    let triple = TargetTriple::create(processor.triple());
    let machine = Target::from_triple(&triple)
        .map_err(|message| refused(&message))?
        .create_target_machine(
            &triple,
            &model,
            features,
            OptimizationLevel::Default,
            RelocMode::PIC,
            CodeModel::Small,
        )
        .ok_or_else(|| refused(&format!("it has no target {processor:?}")))?;

    let context = Context::create();
    let text = translate::module(kernel, processor);
    let buffer = MemoryBuffer::create_from_memory_range_copy(text.as_bytes(), &kernel.name);
    let result = context.create_module_from_ir(buffer).and_then(|module| {
        module.set_triple(&triple);
        module.set_data_layout(&machine.get_target_data().get_data_layout());
        module.verify()?;
        module.run_passes(passes, &machine, PassBuilderOptions::create())?;
        finish(&module, &machine)
    });
    result.map_err(|message| refused(&message))
}
