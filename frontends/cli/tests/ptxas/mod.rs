//! Has NVIDIA's assembler take the PTX in an artifact, as a driver would.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use itertools::iproduct;
use libtest_mimic::{Completion, Trial};
use opweld::{Graph, Options, Target};
use opweld_stand_in::Model;

/// In a multiprocessor, which gives them to each thread in eights.
const REGISTERS: u32 = 65536;

/// Goldens are small, so these have the sizes that take the most registers.
const CROWDED: [(&str, &str, &str); 13] = [
    ("heads_64", "q: bf16[h, s, 64], k: bf16[h, t, 64], v: bf16[h, t, 64]", "attention(q, k, v)"),
    ("heads_256", "q: bf16[s, 256], k: bf16[t, 256], v: bf16[t, 256]", "attention(q, k, v)"),
    ("any_heads", "q: f16[s, d], k: f16[t, d], v: f16[t, d]", "attention(q, k, v, causal=true)"),
    ("vocabulary", "x: f32[m, 50257]", "softmax(x)"),
    ("long_rows", "x: f16[m, 65536], w: f16[65536]", "layer_norm(x, w)"),
    ("grad_rows", "x: bf16[m, 4096], g: bf16[4096]", "rms_norm(x, g)"),
    ("grad_long_rows", "x: bf16[m, 16384], g: f32[16384], b: f32[16384]", "layer_norm(x, g, b)"),
    ("grad_wide_rows", "x: f32[m, 8192], g: f32[8192]", "rms_norm(x, g)"),
    ("grad_odd_rows", "x: bf16[m, 5001], g: bf16[5001], b: bf16[5001]", "layer_norm(x, g, b)"),
    ("grad_any_rows", "x: f32[m, n], g: f32[n], b: f32[n]", "layer_norm(x, g, b)"),
    ("grad_any_halves", "x: bf16[m, n], g: bf16[n]", "rms_norm(x, g)"),
    ("halves", "x: bf16[m, k], w: bf16[k, n]", "matmul(x, w)"),
    ("bytes", "x: i8[m, k], w: i8[k, n]", "matmul(cast(x, to=i32), cast(w, to=i32))"),
];

/// Those for each kernel of sm_90a.
const ON_WARPGROUPS: [(&str, &str, &str); 13] = [
    ("tf32", FLOATS, "matmul(x, w, precision=tf32)"),
    ("fp8", FLOATS, "gelu(matmul(x, w, precision=fp8))"),
    ("mxfp8", FLOATS, "matmul(x, w, precision=mxfp8)"),
    ("epilogue", "x: bf16[m, k], w: bf16[k, n], r: bf16[m, n]", "mul(gelu(matmul(x, w)), r)"),
    ("prologue", "x: bf16[m, 256], w: bf16[256, 128]", "matmul(relu(x), w)"),
    ("windows", "x: f16[b, 64, 58, 58], w: f16[128, 64, 3, 3]", "conv(x, w)"),
    ("heads_128", HEADS_128, "attention(q, k, v, causal=true)"),
    ("rounded_heads_128", HEADS_128, "attention(q, k, v, causal=true, precision=bf32)"),
    ("masked_heads", "q: f16[s, 128], k: f16[t, 128], mask: f16[s, t]", "attention(q, k, k, mask)"),
    (
        "grad_heads_64",
        "q: bf16[h, s, 64], k: bf16[h, t, 64], v: bf16[h, t, 64]",
        "attention(q, k, v)",
    ),
    (
        "masked_gradient",
        "q: bf16[999, 64], k: bf16[999, 64], mask: bf16[999, 999], keep: bool[999, 999]",
        "attention_gradient(q, q, k, k, mask, keep)",
    ),
    ("grad_heads_128", FIXED_HEADS_128, "attention(q, k, v, causal=true)"),
    ("grad_rounded_heads_128", FIXED_HEADS_128, "attention(q, k, v, causal=true, precision=bf32)"),
];
const FLOATS: &str = "x: f32[m, k], w: f32[k, n]";
const FIXED_HEADS_128: &str = "q: bf16[8, 2000, 128], k: bf16[8, 2000, 128], v: bf16[8, 2000, 128]";
const HEADS_128: &str = "q: bf16[h, s, 128], k: bf16[h, t, 128], v: bf16[h, t, 128]";

pub fn trials() -> impl Iterator<Item = Trial> {
    let targets = Target::CUDA.iter().filter(|_| cfg!(feature = "llvm"));
    let hopper = targets.clone().filter(|&&target| target == Target::Sm90a);
    iproduct!(CROWDED, targets).chain(iproduct!(ON_WARPGROUPS, hopper)).map(
        |((name, inputs, result), &target)| {
            let run = move || {
                let has_several = result.starts_with("attention_gradient");
                let outputs = if has_several { "dq, dk, dv, ds" } else { "y" };
                let mut graph: Graph =
                    format!("graph {name}({inputs}) -> ({outputs}) {{ {outputs} = {result} }}")
                        .parse()?;
                if name.starts_with("grad_") {
                    let signature = graph.signature();
                    let names = Vec::from_iter(signature.inputs().iter().map(|port| &*port.name));
                    graph = opweld::differentiate(&graph, &names)?;
                }
                check(&graph, target)
            };
            Trial::ignorable_test(format!("crowded_{name}::ptxas::{target}"), move || {
                Ok(run().map_err(|error| format!("{error:#}"))?)
            })
        },
    )
}

/// No kernel may spill or use local memory, and a block of each must fit on every GPU that would run it.
pub fn check(graph: &Graph, target: Target) -> Result<Completion> {
    let Some(ptxas) = env::var_os("OPWELD_PTXAS") else {
        return Ok(Completion::ignored_with("OPWELD_PTXAS is not set; run `make test-ptxas`"));
    };
    let artifact = opweld::compile(graph, &Options::default().target(target))?;
    let program = &artifact.programs()[0];
    let ptx = str::from_utf8(artifact.blob(program.code))?;
    if program.launches.is_empty() {
        return Ok(Completion::Completed);
    }

    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("kernels.ptx"), ptx)?;
    let architecture = ptx
        .lines()
        .find_map(|line| line.strip_prefix(".target "))
        .context("the PTX has no target")?;
    let output = Command::new(ptxas)
        .args(["kernels.ptx", "--verbose", "--gpu-name", architecture])
        .args(["--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"])
        .current_dir(&folder)
        .output()
        .context("cannot run $OPWELD_PTXAS")?;
    let report = String::from_utf8(output.stderr)?;
    let complaints =
        report.lines().filter(|line| line.starts_with("ptxas") && !line.starts_with("ptxas info"));
    ensure!(output.status.success(), "{}", complaints.collect::<Vec<_>>().join("\n"));

    // It says so, and goes on, where it makes warpgroups wait or ignores their shares of registers.
    let loss = report.lines().find(|line| line.contains("Potential Performance Loss"));
    ensure!(loss.is_none(), "{}", loss.unwrap_or_default());

    let gpus = Target::CUDA.iter().filter_map(|gpu| gpu.capability());
    let room = gpus
        .filter(|&gpu| target.runs_on(gpu))
        .map(|gpu| Model::new(gpu).shared_limit())
        .min()
        .unwrap_or(0);
    for launch in &program.launches {
        let (name, rest) =
            ptx[launch.entry..].split_once('(').context("a kernel has no parameters")?;
        let threads = launch.threads.context("a launch has no block size")?;
        let header = rest.split('{').next().unwrap_or_default();
        ensure!(header.contains(&format!(".reqntid {threads}\n")), "`{name}` has no launch bounds");

        let (_, section) = report
            .split_once(&format!("entry function '{name}'"))
            .context("a kernel was not assembled")?;
        let before = |unit| section.split_once(unit)?.0.rsplit(' ').next()?.parse::<u32>().ok();
        let registers = before(" registers").context("the report has no count of registers")?;
        ensure!(
            registers.next_multiple_of(8) * threads <= REGISTERS,
            "`{name}` has {threads} threads of {registers} registers"
        );
        // A warpgroup would wait for ever for registers that its block was never given.
        let shares_registers =
            rest.split(".entry").next().is_some_and(|own| own.contains("setmaxnreg"));
        ensure!(
            !shares_registers || (registers + 8) * threads > REGISTERS,
            "`{name}` shares out more than its {registers} registers"
        );
        // A gradient has its sums too, and must still leave a multiprocessor 16 warps.
        let is_row_of_gradient = launch.kind == "row"
            && threads >= 256
            && target == Target::Sm90
            && CROWDED.iter().any(|(name, ..)| *name == graph.name() && name.starts_with("grad_"));
        ensure!(!is_row_of_gradient || registers <= 128, "`{name}` has {registers} registers");
        ensure!(
            !section.contains("bytes smem"),
            "`{name}` has shared memory that its launch does not count"
        );
        let shared = launch.scratch.as_constant().context("shared memory varies")? as usize;
        ensure!(
            shared <= room,
            "`{name}` has {shared} bytes of shared memory, but a GPU may have {room}"
        );
    }
    Ok(Completion::Completed)
}
