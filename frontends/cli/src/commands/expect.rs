//! `opweld check --expect`

use std::path::Path;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use opweld::{DType, Port};
use opweld_driver::tensors::{self, Format, Named, name_by_position, test_data};

use crate::args::Call;
use crate::compare::Expected;
use crate::engine::Engine;
use crate::report::say;

/// Another program sums in another order, and rounds elsewhere. This allows a deep model that much.
fn usual_tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-10,
        DType::F32 => 1e-4,
        DType::F16 => 5e-3,
        DType::BF16 => 4e-2,
        _ => 0.0,
    }
}

/// Gives the number of failures. Outputs that `file` lacks are not checked.
pub fn against_outputs(graph: &Path, file: &Path, call: &Call) -> Result<usize> {
    let format = Format::of(file)?;
    let tensors = match format {
        Format::TestData => test_data::read(file, "output")?,
        _ => tensors::read(file)?,
    };
    ensure!(!tensors.is_empty(), "expected outputs in {}, but found none", file.display());
    let tolerance = call.build.policies.tolerance;

    let mut failures = 0;
    for call in by_target(call) {
        let (engine, inputs) = Engine::from_args(graph, &call)?;
        let signature = engine.signature();
        let expected = arranged(signature.outputs(), format, tensors.clone(), file)?;
        let outputs = engine.run(&inputs.refs())?;
        say(format!("{engine}, against {}", file.display()))?;
        for (port, found) in signature.outputs().iter().zip(&outputs) {
            let Some((name, tensor)) =
                expected.iter().find(|(name, _)| *name == port.name).cloned()
            else {
                say(format!("  -     {} is not in the file", port.name))?;
                continue;
            };
            let dtype = tensor.dtype();
            let tolerance =
                tolerance.filter(|_| dtype.is_float()).unwrap_or(usual_tolerance(dtype));
            let verdict = Expected { name, tensor, tolerance, unrounded: None }.judge(found);
            say(format!("  {verdict}"))?;
            failures += usize::from(!verdict.passed);
        }
    }
    Ok(failures)
}

/// One call for each target, since an artifact for several would run only the fastest.
fn by_target(call: &Call) -> Vec<Call> {
    let mut call = call.clone();
    if !call.build.policies.is_auto() {
        call.build.policies.tolerance = None;
    }
    let for_target = |&target| {
        let mut own = call.clone();
        own.build.targets = vec![target];
        own
    };
    let calls = call.build.targets.iter().unique().map(for_target).collect_vec();
    if calls.is_empty() { vec![call] } else { calls }
}

/// With the names of the ports.
fn arranged(ports: &[Port], format: Format, mut tensors: Named, file: &Path) -> Result<Named> {
    if matches!(format, Format::Npy | Format::TestData) {
        name_by_position(ports, &mut tensors);
    }
    let names = || ports.iter().map(|port| port.name.as_str());
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !names().contains(&name.as_str())) {
        bail!("{} has `{name}`, but the outputs are [{}]", file.display(), names().join(", "));
    }
    Ok(tensors)
}
