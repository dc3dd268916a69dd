//! Products of bytes and of blocks of codes, and the options that make them. The interpreter, which has no
//! dot product, gives the expected values.

use itertools::{Itertools, iproduct};
use opweld::{
    DType, Graph, Module, Options, Precision, PrecisionPlan, Target, Tensor, WeightFormat,
    interpret, rounded,
};

use crate::harness::{artifact_bytes, compare, frozen, inputs, kinds, module, parse, with_gpu};

/// Every dot product: those of this machine, and the schedules of the others.
fn everywhere(graph: &Graph, change: impl Fn(Options) -> Options) -> Vec<(String, Module)> {
    let mut all = with_gpu();
    let others = [
        Target::X86_64V4Vnni,
        Target::X86_64V4,
        Target::Aarch64I8mm,
        Target::Aarch64Dotprod,
        Target::Aarch64,
    ];
    for target in others.into_iter().filter(|target| !target.runs_here()) {
        all.push((format!("the schedules of {target}"), Options::default().schedules_of(target)));
    }
    all.into_iter().map(|(name, options)| (name, module(graph, change(options)))).collect()
}

/// Bytes get their whole range, and half of them an end of it, where a sum of two would saturate.
fn harsh(tensor: &Tensor) -> Tensor {
    let ends = match tensor.dtype() {
        DType::U8 => [0xff, 0xff],
        DType::I8 => [0x80, 0x7f],
        _ => return tensor.clone(),
    };
    let mut rng = fastrand::Rng::with_seed(tensor.count() as u64);
    let byte = |_| if rng.bool() { rng.u8(..) } else { ends[rng.usize(..2)] };
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), (0..tensor.count()).map(byte).collect_vec())
        .unwrap()
}

/// The inputs whose names start with `w` become constants, at these sizes. The other symbols stay.
fn with_weights(text: &str, sizes: &[usize]) -> Graph {
    let graph = parse(text);
    let tensors = inputs(&graph, sizes).iter().map(harsh).collect_vec();
    let names = graph.inputs().iter().map(|&input| &*graph.node(input).name);
    let weights = names.zip(&tensors).filter(|(name, _)| name.starts_with('w')).collect_vec();
    graph.with_constants(&weights).unwrap()
}

fn check(graph: &Graph, sizes: &[&[usize]]) {
    let modules = everywhere(graph, |options| options);
    for sizes in sizes {
        compare(graph, &modules, &inputs(graph, sizes).iter().map(harsh).collect_vec());
    }
}

#[test]
fn products_of_bytes_are_exact() {
    for (left, right) in iproduct!(["u8", "i8"], ["i8", "u8"]) {
        let text = format!(
            "graph g(x: {left}[m, k], z: {left}[], w: {right}[k, n], wz: {right}[n]) -> (y) {{
               y = matmul(sub(cast(x, to=i32), cast(z, to=i32)), sub(cast(w, to=i32), cast(wz, to=i32)))
             }}"
        );
        check(&with_weights(&text, &[1, 203, 37]), &[&[0], &[1], &[3], &[29]]);
        if left == "u8" {
            check(&parse(&text), &[&[2, 0, 3], &[1, 1, 1], &[1, 67, 33], &[17, 130, 50]]);
        }
    }
}

#[test]
fn a_long_sum_of_the_greatest_bytes_is_exact() {
    let graph = parse(
        "graph g(x: u8[m, 4099], w: i8[4099, 20]) -> (y) { y = matmul(cast(x, to=i32), cast(w, to=i32)) }",
    );
    let w = Tensor::new(&[4099, 20], &vec![-128_i8; 4099 * 20]).unwrap();
    let graph = graph.with_constants(&[("w", &w)]).unwrap();
    let x = Tensor::new(&[2, 4099], &vec![255_u8; 2 * 4099]).unwrap();
    for (variant, module) in everywhere(&graph, |options| options) {
        let y = module.run(&[&x]).unwrap()[0].to_vec::<i32>().unwrap();
        assert_eq!(y, [-128 * 255 * 4099; 40], "{variant}");
    }
}

#[test]
fn convolutions_of_bytes_pad_with_the_zero_point() {
    for (filters, attributes) in [
        ("21, 10, 3, 3", "groups=1"),
        ("8, 10, 2, 3", "strides=[2, 1]"),
        ("10, 1, 3, 3", "groups=10"),
    ] {
        let text = format!(
            "graph g(x: u8[b, 10, n, 9], z: u8[], w: i8[{filters}]) -> (y) {{
               levels = pad(sub(cast(x, to=i32), cast(z, to=i32)), pads=[[0, 0], [0, 0], [1, 1], [1, 1]])
               y = conv(levels, cast(w, to=i32), {attributes})
             }}"
        );
        check(&with_weights(&text, &[1, 5]), &[&[1, 1], &[2, 7]]);
    }
}

/// A layer as a static quantiser writes it. Its scales are powers of two, so that no rounding can flip.
const QDQ: &str = "graph g(x: u8[m, 256], w: i8[256, 96], wb: i8[96]) -> (y) {
    a = mul(sub(cast(x, to=f32), 131), 0.03125)
    b = mul(cast(w, to=f32), 0.001953125)
    h = relu(add(matmul(a, b), cast(wb, to=f32)))
    y = cast(min(max(add(round(div(h, 0.5)), 3), 0), 255), to=u8)
}";

#[test]
fn a_quantised_layer_is_one_launch_on_small_weights() {
    let graph = with_weights(QDQ, &[1]);
    check(&graph, &[&[1], &[19]]);
    assert_eq!(kinds(&graph), ["contraction"]);
    let empty = parse("graph g(x: u8[m, 256]) -> (y = x) {}");
    let len = |graph| artifact_bytes(graph, &Options::default()).len();
    assert!(len(&graph) - len(&empty) < 3 * 256 * 96, "{} bytes", len(&graph));
}

#[test]
#[cfg(feature = "llvm")]
fn each_target_takes_its_own_instruction() {
    use opweld::{Stage, emit};

    let graph = with_weights(QDQ, &[1]);
    for (target, instruction) in [
        (Target::X86_64V4Vnni, "vpdpbusd"),
        (Target::X86_64V4, "vpmaddwd"),
        (Target::X86_64V3, "vpmaddwd"),
        (Target::Aarch64Dotprod, "sdot"),
        (Target::Aarch64I8mm, "smmla"),
    ] {
        let text = emit(&graph, &Options::default().target(target), Stage::Assembly).unwrap();
        assert!(text.contains(instruction), "{target}");
        assert!(!text.contains("vpmaddubsw"), "{target} would saturate");
    }
}

#[test]
fn weights_that_meet_floats_stay_codes() {
    for (dtype, zero) in [("i8", 0), ("u8", 120)] {
        let text = format!(
            "graph g(x: f32[m, 300], i: i64[2], w: {dtype}[300, 200], ws: f32[200]) -> (y, rows) {{
               table = mul(sub(cast(w, to=f32), {zero}), ws)
               y = matmul(x, table)
               rows = gather(table, min(abs(i), 299))
             }}"
        );
        let graph = with_weights(&text, &[1]);
        check(&graph, &[&[1], &[11]]);
        assert!(artifact_bytes(&graph, &Options::default()).len() < 300 * 200 * 4);
    }
}

#[test]
fn blocks_of_bytes_times_blocks_of_codes() {
    for (format, parts, depth) in [
        ("format=int4", "c, d", 96),
        ("format=int8, group=128", "c, d", 200),
        ("format=affine4, group=64", "c, d, e", 75),
        ("format=affine8, group=32", "c, d, e", 160),
    ] {
        let text = format!(
            "graph g(x: f32[m, {depth}], w: f32[{depth}, 70]) -> (y) {{
               q, s = quantize(x, format=int8)
               {parts} = quantize(w, {format}, axis=0)
               y = matmul(dequantize(q, s, format=int8), dequantize({parts}, {format}, axis=0, len={depth}))
             }}"
        );
        check(&with_weights(&text, &[1]), &[&[0], &[1], &[2], &[23]]);
    }
}

/// Against the interpreter under the same plan. The activations come straight from the inputs, so no
/// rounding can flip.
fn check_plan(text: &str, sizes: &[usize], plan: &PrecisionPlan) -> Graph {
    let (graph, inputs) = frozen(text, sizes);
    let expected = rounded(&graph, plan).unwrap();
    compare(&expected, &everywhere(&graph, |options| options.precision(plan.clone())), &inputs);
    expected
}

#[test]
fn the_int8_policy_serves_products_and_convolutions() {
    let plan = PrecisionPlan::from(Precision::Int8);
    let matmul = "graph g(x: f32[m, k], w: f32[k, n]) -> (y) { y = matmul(x, w) }";
    check_plan(matmul, &[1, 150, 33], &plan);
    check_plan(matmul, &[14, 64, 80], &plan.clone().quantize(WeightFormat::Int4));
    let conv = "graph g(x: f32[b, 12, n, n], w: f32[20, 12, 3, 3], wc: f32[20]) -> (y) {
        y = conv(pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), w, wc)
    }";
    check_plan(conv, &[2, 7], &plan);
}

#[test]
fn quantised_weights_are_small_and_near() {
    let text = "graph g(x: f32[m, 512], w: f32[512, 512]) -> (y) { y = matmul(x, w) }";
    let (graph, inputs) = frozen(text, &[2]);
    let exact = interpret(&graph, &[&inputs[0]]).unwrap()[0].to_f64();
    let whole = artifact_bytes(&graph, &Options::default()).len();
    // The error is below half a step, as a share of a block's greatest weight.
    for (format, bits, error) in [
        (WeightFormat::Bf16, 16, 1.0 / 256.0),
        (WeightFormat::Int8, 9, 1.0 / 100.0),
        (WeightFormat::Int4, 5, 1.0 / 7.0),
        (WeightFormat::Mxfp4, 5, 1.0 / 4.0),
    ] {
        let near = check_plan(text, &[2], &PrecisionPlan::default().quantize(format));
        let found = interpret(&near, &[&inputs[0]]).unwrap()[0].to_f64();
        let distance: f64 = found.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        let relative = (distance / exact.iter().map(|x| x * x).sum::<f64>()).sqrt();
        assert!(relative > 0.0 && relative < error, "{format}: {relative}");
        let len = artifact_bytes(&graph, &Options::default().quantize(format)).len();
        assert!(whole - len > 512 * 512 * (31 - bits) / 8, "{format}: {len} of {whole}");
    }
}

#[test]
fn a_table_of_factors_is_not_quantised() {
    let text =
        "graph g(x: f32[2, 64], i: i64[2], w: f32[9, 64], wt: f32[9, 64]) -> (turned, rows) {
        at = min(abs(i), 8)
        turned = mul(x, gather(w, at))
        rows = gather(wt, at)
    }";
    let (graph, inputs) = frozen(text, &[]);
    let inputs = inputs.iter().collect_vec();
    let exact = interpret(&graph, &inputs).unwrap();
    let found =
        module(&graph, Options::default().quantize(WeightFormat::Int4)).run(&inputs).unwrap();
    assert_eq!(found[0], exact[0]);
    assert_ne!(found[1], exact[1]);
}
