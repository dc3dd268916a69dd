//! Each kernel that a launch on a GPU can choose, against the interpreter, on the emulator.

use opweld::{Device, Module, Options, Precision, Target, compile, rounded};
use opweld_stand_in::{Gpu, Traffic};

use crate::harness::{compare, inputs, parse};

/// Gives the launches of the call at each of the sizes.
fn run<const N: usize>(
    text: &str,
    target: Target,
    precision: Precision,
    sizes: &[[usize; N]],
) -> Vec<Vec<Traffic>> {
    let graph = parse(text);
    let gpu = Gpu::new(target.capability().unwrap());
    let artifact =
        compile(&graph, &Options::default().target(target).precision(precision)).unwrap();
    let modules = [(
        format!("{target}, {precision}"),
        Module::on(artifact, Device::Cuda(gpu.ordinal())).unwrap(),
    )];
    let expected = rounded(&graph, &precision.into()).unwrap();
    let call = |sizes: &[usize; N]| {
        compare(&expected, &modules, &inputs(&graph, sizes));
        gpu.take_log().launches
    };
    sizes.iter().map(call).collect()
}

fn check<const N: usize>(text: &str, sizes: &[[usize; N]]) -> Vec<Vec<Traffic>> {
    run(text, Target::Sm90, Precision::Fp32, sizes)
}

fn uses(launches: &[Traffic], opcode: &str) -> bool {
    launches.iter().flat_map(|launch| launch.opcodes.keys()).any(|own| own.contains(opcode))
}

/// Batch, rows, depth and columns: for the flat, medium and large tiles, in parts, and unaligned.
const PRODUCTS: [[usize; 4]; 6] = [
    [2, 5, 80, 144],
    [1, 80, 560, 80],
    [64, 80, 48, 80],
    [1, 16, 1040, 16],
    [2, 17, 35, 9],
    [1, 16, 0, 16],
];

const PLAIN: &str = "graph g(a: f32[b, m, k], c: f32[b, k, n]) -> (y) { y = relu(matmul(a, c)) }";
const TURNED: &str = "graph g(like: f32[b, m, k, 0], a: f32[b, k, m], c: f32[b, n, k]) -> (y) {
    y = matmul(transpose(a, perm=[0, 2, 1]), transpose(c, perm=[0, 2, 1]))
}";

#[test]
fn each_policy_takes_its_own_instruction_however_the_operands_lie() {
    for (target, precision, opcode) in [
        (Target::Sm80, Precision::Tf32, ".tf32.tf32"),
        (Target::Sm80, Precision::Bf32, ".bf16.bf16"),
        (Target::Sm80, Precision::Mxfp8, ".bf16.bf16"),
        (Target::Sm89, Precision::Fp8, ".e4m3.e4m3"),
        (Target::Sm90, Precision::Mxfp8E5m2, ".e5m2.e5m2"),
        (Target::Sm120, Precision::Mxfp8, ".block_scale"),
    ] {
        for text in [PLAIN, TURNED] {
            let calls = run(text, target, precision, &PRODUCTS);
            assert!(
                calls[..5].iter().all(|launches| uses(launches, opcode)),
                "{precision} on {target}"
            );
        }
    }
}

#[test]
fn a_row_times_gathered_codes_uses_no_tile() {
    for (weights, axis, perm) in [("n, k", 2, "0, 2, 1"), ("k, n", 1, "0, 1, 2")] {
        let text = format!(
            "graph g(x: f32[t, m, k], w: f32[3, {weights}], i: i32[t]) -> (y) {{
                q, s, z = quantize(w, format=affine4, group=32, axis={axis})
                v = dequantize(q, s, z, format=affine4, group=32, axis={axis}, len=k)
                y = matmul(x, transpose(gather(v, i), perm=[{perm}]))
            }}"
        );
        let calls =
            check(&text, &[[2, 1, 296, 40], [1, 1, 1056, 8], [2, 3, 64, 16], [2, 1, 37, 5]]);
        let shared = |launches: &[Traffic]| launches.last().unwrap().executions("ld.shared");
        assert!(shared(&calls[0]) < shared(&calls[2]));
    }
}

#[test]
fn a_norm_and_its_codes_take_one_launch() {
    for format in ["mxfp8", "mxfp4"] {
        let text = format!(
            "graph g(x: bf16[m, n], g: bf16[n]) -> (q, s) {{
                q, s = quantize(div(mul(x, g), reduce_max(abs(x), axes=[1], keep=true)), format={format})
            }}"
        );
        let calls = check(&text, &[[9, 8], [5, 200], [2, 4096], [1, 8264], [3, 77]]);
        assert!(calls.iter().all(|launches| launches.len() == 1));
    }
}

#[test]
fn blocks_across_the_rows_get_each_rows_reductions() {
    let text = "graph g(x: f32[b, m, n]) -> (q, s, qt, st, q4, s4) {
        y = sub(x, reduce_max(x, axes=[2], keep=true))
        q, s = quantize(y, format=mxfp8)
        qt, st = quantize(y, format=mxfp8, axis=1)
        q4, s4 = quantize(y, format=mxfp4, axis=1)
    }";
    check(text, &[[2, 70, 72], [1, 33, 7], [3, 1, 4], [1, 0, 4]]);
}

#[test]
fn bytes_of_either_sign_take_the_integer_cores() {
    for (text, dtype) in [(PLAIN, "i8"), (TURNED, "u8")] {
        let text = text
            .replace("f32", dtype)
            .replace("matmul(a, c)", "matmul(cast(a, to=i32), cast(c, to=i32))");
        let text = text
            .replace("(a, perm", "(cast(a, to=i32), perm")
            .replace("(c, perm", "(cast(c, to=i32), perm");
        let text = text.replace("relu(", "abs(");
        let calls = run(&text, Target::Sm80, Precision::Fp32, &PRODUCTS);
        assert!(calls[..5].iter().all(|launches| uses(launches, ".s32.s8.s8.s32")), "{text}");
    }
}
