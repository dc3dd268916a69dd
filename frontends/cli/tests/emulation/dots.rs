//! Arm's products of bytes, with `smmla`, with `sdot` and with neither, against the interpreter.

use anyhow::{Result, ensure};
use itertools::iproduct;
use libtest_mimic::{Completion, Trial};
use opweld::{DType, Graph, Options, Target, Tensor, interpret};

use super::{aarch64_obstacle, run_on_aarch64};

/// Each block has a greatest magnitude that makes its scale 1, so that every sum is exact.
const GRAPH: &str =
    "graph g(x: i8[m, 96], w: i8[96, 40], narrow: f32[96, 40]) -> (bytes, blocks4, blocks8) {
    bytes = matmul(sub(cast(x, to=i32), 3), cast(w, to=i32))
    rows = dequantize(x, broadcast(constant(f32[], 1), shape=[m, 3]), format=int8)
    q, s = quantize(narrow, format=int4, axis=0)
    blocks4 = matmul(rows, dequantize(q, s, format=int4, axis=0))
    r, t = quantize(max(cast(w, to=f32), -127), format=int8, axis=0)
    blocks8 = matmul(rows, dequantize(r, t, format=int8, axis=0))
}";

pub fn trials() -> impl Iterator<Item = Trial> {
    let targets = [Target::Aarch64I8mm, Target::Aarch64Dotprod, Target::Aarch64];
    iproduct!(targets, [1, 13, 16]).map(|(target, rows)| {
        Trial::ignorable_test(format!("dots::{target}::{rows}"), move || {
            if let Some(reason) = aarch64_obstacle() {
                return Ok(Completion::ignored_with(reason));
            }
            check(target, rows).map_err(|error| format!("{error:#}"))?;
            Ok(Completion::Completed)
        })
    })
}

/// Every seventh element is `extreme`, and the others lie between it and its negative.
fn filled(dtype: DType, shape: [usize; 2], extreme: i32) -> Result<Tensor> {
    let element = |at: i32| {
        if at % 7 == 0 { extreme } else { at * 37 % (2 * extreme.abs() - 1) - extreme.abs() + 1 }
    };
    let values: Vec<f64> = (0..).map(element).map(f64::from).take(shape[0] * shape[1]).collect();
    Ok(Tensor::from_f64(dtype, &shape, &values)?)
}

fn check(target: Target, rows: usize) -> Result<()> {
    let wide = filled(DType::I8, [96, 40], -128)?;
    let narrow = filled(DType::F32, [96, 40], -8)?;
    let graph = GRAPH.parse::<Graph>()?.with_constants(&[("w", &wide), ("narrow", &narrow)])?;
    let x = filled(DType::I8, [rows, 96], -128)?;
    let artifact = opweld::compile(&graph, &Options::default().target(target))?;
    for (found, expected) in run_on_aarch64(&artifact, &[&x])?.iter().zip(interpret(&graph, &[&x])?)
    {
        ensure!(found.to_f64() == expected.to_f64(), "{found:?} is not {expected:?}");
    }
    Ok(())
}
