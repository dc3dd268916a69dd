//! Joins the PTX of kernels into one module.

use opweld_ir::kernel::Kernel;

use crate::{Error, Image};

/// A kernel's entry is where its name stands in the text.
pub(crate) fn link(kernels: &[&Kernel], modules: &[String]) -> Result<Image, Error> {
    let mut declarations = Vec::new();
    let mut functions = Vec::new();
    for (kernel, module) in kernels.iter().zip(modules) {
        let (head, function) = module
            .split_once(".visible .entry ")
            .ok_or_else(|| Error::Link(format!("`{}` has no entry", kernel.name)))?;
        for line in head.lines().filter(|line| line.starts_with('.')) {
            if !declarations.contains(&line) {
                declarations.push(line);
            }
        }
        functions.push(function);
    }
    let mut text = declarations.join("\n") + "\n";
    let mut entries = Vec::new();
    // This instruction belongs to one GPU alone, and later ones need not have it.
    if functions.iter().any(|function| function.contains(".block_scale")) {
        text = text.replace(".target sm_120\n", ".target sm_120a\n");
    }
    for function in functions {
        text += "\n.visible .entry ";
        entries.push(text.len());
        let lines = function.lines().map(|line| line.split("//").next().unwrap_or(line).trim_end());
        for line in lines.filter(|line| !line.is_empty()) {
            text.extend([line, "\n"]);
        }
    }
    Ok(Image { bytes: text.into(), entries })
}
