//! `opweld inspect`

use anyhow::Result;
use itertools::Itertools;
use opweld::Artifact;
use opweld_runtime::plan::{Place, Program};

use crate::args::Inspect;
use crate::report::Column::{Left, Right};
use crate::report::{self, counted, say, table};
use opweld_driver::files::load_artifact;

pub fn inspect(args: &Inspect) -> Result<()> {
    let artifact = load_artifact(&args.artifact)?;
    say(format!("graph {}", artifact.name()))?;
    let signature = artifact.signature();
    for (role, ports) in [("input ", signature.inputs()), ("output", signature.outputs())] {
        ports.iter().try_for_each(|port| say(format!("  {role} {}: {}", port.name, port.ty)))?;
    }
    for (number, part) in artifact.parts().enumerate() {
        say(format!("\npart {number}"))?;
        list_programs(&part)?;
    }
    list_programs(&artifact)
}

fn list_programs(artifact: &Artifact) -> Result<()> {
    for program in artifact.programs() {
        say(describe(artifact, program))?;
        if let Some(fallback) = &program.fallback {
            say("\nand for calls in which a size of 1 is broadcast:")?;
            say(describe(artifact, &fallback.program))?;
        }
    }
    Ok(())
}

fn describe(artifact: &Artifact, program: &Program) -> String {
    let places = program.launches.iter().flat_map(|launch| &launch.buffers);
    let weights = places.filter_map(|place| match *place {
        Place::Blob(index) => Some(index),
        _ => None,
    });
    let size = |blob| artifact.blob(blob).len() as u64;
    let mut kernels = Vec::new();
    let mut count = 0;
    let rows = program.launches.iter().map(|launch| {
        count += usize::from(!launch.is_variant);
        let kernel = kernels.iter().position(|&entry| entry == launch.entry).unwrap_or_else(|| {
            kernels.push(launch.entry);
            kernels.len() - 1
        });
        [
            count.saturating_sub(1).to_string(),
            kernel.to_string(),
            launch.kind.clone(),
            launch.name.clone(),
        ]
    });
    format!(
        "\n{}: {} of code, {} of weights; {} on this machine\n{}",
        launch_count(program),
        report::bytes(size(program.code)),
        report::bytes(weights.unique().map(size).sum()),
        if program.target.runs_here() { "runs" } else { "does not run" },
        table([Right("launch"), Right("kernel"), Left("kind"), Left("name")], rows),
    )
}

/// The launches and kernels for each target, or else the parts.
pub(super) fn summary(artifact: &Artifact) -> String {
    match artifact.parts().count() {
        0 => artifact.programs().iter().map(launch_count).join(" and "),
        parts => {
            format!("{} for {}", counted(parts, "part", "parts"), artifact.targets().join(" and "))
        }
    }
}

fn launch_count(Program { launches, target, .. }: &Program) -> String {
    let kernels = launches.iter().unique_by(|launch| launch.entry).count();
    let launches =
        counted(launches.iter().filter(|launch| !launch.is_variant).count(), "launch", "launches");
    format!("{launches} of {} for {target}", counted(kernels, "kernel", "kernels"))
}
