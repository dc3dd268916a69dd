//! Quantising kernels, and products of quantised weights, against the interpreter. The goldens tie
//! that to outside code.

use itertools::{Itertools, iproduct};
use opweld::{DType, Graph, Module, Options, Target, Tensor, explain, interpret};

use crate::harness::{
    artifact_bytes, check, compare, every_cpu, inputs, kinds, module, modules, parse, variants,
};

/// The attributes of each format, and the names of its parts.
const FORMATS: [(&str, &str); 10] = [
    ("format=mxfp8", "q, s"),
    ("format=mxfp8_e5m2", "q, s"),
    ("format=mxfp4", "q, s"),
    ("format=nvfp4", "q, s, t"),
    ("format=fp8", "q, t"),
    ("format=fp8_e5m2", "q, t"),
    ("format=affine4", "q, s, b"),
    ("format=affine8, group=32", "q, s, b"),
    ("format=int4", "q, s"),
    ("format=int8, group=64", "q, s"),
];

/// `modules`, and the schedules of the widest CPU if this one cannot run them as they are.
pub fn with_widest(graph: &Graph, options: impl Fn(Options) -> Options) -> Vec<(String, Module)> {
    let mut all = variants();
    all.push(("unfused".into(), Options::default().fuse(false)));
    if Target::host() == Target::X86_64V3 {
        all.push(("widest".into(), Options::default().schedules_of(Target::X86_64V4Bf16)));
    }
    all.into_iter().map(|(name, own)| (name, module(graph, options(own)))).collect()
}

fn run(module: &Module, inputs: &[Tensor]) -> Vec<Tensor> {
    module.run(&inputs.iter().collect_vec()).unwrap()
}

fn assert_same_bits(graph: &Graph, modules: &[(String, Module)], inputs: &[Tensor]) {
    let expected = interpret(graph, &inputs.iter().collect_vec()).unwrap();
    // A NaN's sign and payload are not defined.
    let bits =
        |x: &Tensor| x.to_f64().iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect_vec();
    for (variant, module) in modules {
        for ((found, expected), (name, _)) in
            run(module, inputs).iter().zip(&expected).zip(graph.outputs())
        {
            let first = bits(found).into_iter().zip(bits(expected)).position(|(a, b)| a != b);
            assert_eq!(first, None, "`{name}` on {variant} for {inputs:?} of\n{graph}");
        }
    }
}

/// Elements of every size, with a few that are zero or not finite if the tensor is to be `wild`.
fn spread_out(tensor: &Tensor, wild: bool) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(3);
    let special = [0.0, -0.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 3e38];
    let change = |(place, x): (usize, f64)| match rng.usize(..400) {
        pick if wild && pick < special.len() => special[pick],
        _ if wild => x * 2f64.powi((place / 50 * 37 % 270) as i32 - 145),
        _ => x * 2f64.powi(rng.i32(-6..6)),
    };
    let values = tensor.to_f64().into_iter().enumerate().map(change).collect_vec();
    Tensor::from_f64(tensor.dtype(), tensor.shape(), &values).unwrap()
}

#[test]
fn every_format_has_the_interpreters_bits_along_every_axis() {
    for (number, ((format, parts), axis)) in iproduct!(FORMATS, [1, 2]).enumerate() {
        let dtype = ["f32", "bf16", "f16"][number % 3];
        let graph = parse(&format!(
            "graph g(x: {dtype}[a, m, n]) -> ({parts}, y) {{
               {parts} = quantize(x, {format}, axis={axis})
               y = dequantize({parts}, {format}, axis={axis}, len=size(x, {axis}), to={dtype})
             }}"
        ));
        let compiled = with_widest(&graph, |options| options);
        for sizes in
            [[0, 3, 3], [2, 0, 3], [2, 3, 0], [1, 1, 1], [2, 33, 31], [1, 64, 128], [3, 131, 69]]
        {
            compare(&graph, &compiled, &inputs(&graph, &sizes));
            for wild in [false, true] {
                assert_same_bits(
                    &graph,
                    &compiled,
                    &[spread_out(&inputs(&graph, &sizes)[0], wild)],
                );
            }
        }
    }
}

#[test]
fn swizzled_scales_read_back() {
    for axis in [0, 1] {
        let graph = parse(&format!(
            "graph g(x: f32[..., n]) -> (y, plain) {{
               q, s = quantize(x, format=mxfp8, axis={axis}, swizzled=true)
               y = dequantize(q, s, format=mxfp8, axis={axis}, swizzled=true)
               plain = dequantize(q, quantize(x, format=mxfp8, axis={axis}, part=scales), format=mxfp8, axis={axis})
             }}"
        ));
        for ((_, module), sizes) in iproduct!(&modules(&graph), [[0, 4], [1, 1], [129, 161]]) {
            let outputs = run(module, &[spread_out(&inputs(&graph, &sizes)[0], false)]);
            assert_eq!(outputs[0], outputs[1]);
        }
    }
}

/// The finite numbers of a format from zero up, by its definition, and the one that would come next.
fn magnitudes(mantissa_bits: i32, bias: i32, count: i32) -> Vec<f64> {
    let value = |code: i32| {
        let exponent = code >> mantissa_bits;
        let fraction = f64::from(code % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
        if exponent == 0 {
            fraction * 2f64.powi(1 - bias)
        } else {
            (1.0 + fraction) * 2f64.powi(exponent - bias)
        }
    };
    (0..=count).map(value).collect()
}

/// Checks the conversions of these f32 bits against a search for the nearest code.
fn check_conversions(batches: impl Iterator<Item = Vec<u32>>, interpreted: bool) {
    let graph = parse(
        "graph g(x: f32[n]) -> (e4m3, e5m2, e2m1) {
           e4m3 = cast(x, to=f8e4m3)
           e5m2 = cast(x, to=f8e5m2)
           # A six in each block holds its scale at one.
           pairs = concat(reshape(max(min(x, 6), -6), shape=[n, 1]), broadcast(6, shape=[n, 1]), axis=1)
           e2m1 = quantize(pairs, format=mxfp4, part=codes)
         }",
    );
    let tables =
        [(magnitudes(3, 7, 0x7f), 0x80), (magnitudes(2, 15, 0x7c), 0x80), (magnitudes(1, 1, 7), 8)];
    let ties = tables.each_ref().map(|(table, _)| {
        table.iter().tuple_windows().map(|(a, b)| ((a + b) / 2.0) as f32).collect_vec()
    });
    let compiled = if interpreted {
        modules(&graph)
    } else {
        vec![(String::new(), module(&graph, Options::default()))]
    };
    for bits in batches {
        let values = bits.into_iter().map(f32::from_bits).collect_vec();
        let x = [Tensor::new(&[values.len()], &values).unwrap()];
        let by_interpreter =
            if interpreted { Some(interpret(&graph, &[&x[0]]).unwrap()) } else { None };
        for outputs in compiled.iter().map(|(_, module)| run(module, &x)).chain(by_interpreter) {
            for ((output, (_, sign)), ties) in outputs.iter().zip(&tables).zip(&ties) {
                for (&x, &found) in values.iter().zip(output.bytes()) {
                    let below = ties.partition_point(|&tie| tie < x.abs());
                    let nearest = (below
                        + usize::from(ties.get(below) == Some(&x.abs())) * (below % 2))
                        as u8;
                    let expected = if x.is_nan() {
                        sign - 1
                    } else {
                        nearest | (u8::from(x.is_sign_negative()) * sign)
                    };
                    assert_eq!(found & (sign | (sign - 1)), expected, "{x:e} as {output:?}");
                }
            }
        }
    }
}

/// No conversion looks at more of the lower half than whether it is zero.
#[test]
fn conversions_are_right_for_every_upper_half_of_an_f32() {
    let bits =
        iproduct!(0..=0xffff_u32, [0, 1, 0xffff]).map(|(upper, lower)| (upper << 16) | lower);
    check_conversions([bits.collect()].into_iter(), true);
}

#[test]
#[ignore = "takes minutes; `make test-large` runs it"]
fn large_conversions_are_right_for_every_f32() {
    check_conversions(
        (0..=0xfff_u32).map(|upper| (0..1 << 20).map(|lower| (upper << 20) | lower).collect()),
        false,
    );
}

#[test]
fn tf32_rounds_ties_away_from_zero() {
    let graph = parse("graph g(x: f32[n]) -> (y) { y = round_tf32(x) }");
    let tie = 1.0 + 2f32.powi(-11);
    let cases = [
        (tie, 1.0 + 2f32.powi(-10)),
        (-tie, -1.0 - 2f32.powi(-10)),
        (tie.next_down(), 1.0),
        (f32::MAX, f32::INFINITY),
    ];
    let x = Tensor::new(&[4], &cases.map(|(x, _)| x)).unwrap();
    assert_eq!(interpret(&graph, &[&x]).unwrap()[0].to_vec(), Some(cases.map(|(_, y)| y).to_vec()));
    let all = iproduct!(0..=0xffff_u32, [0, 0xfff, 0x1000, 0xf000])
        .map(|(upper, lower)| f32::from_bits((upper << 16) | lower));
    assert_same_bits(
        &graph,
        &modules(&graph),
        &[Tensor::new(&[4 << 16], &all.collect_vec()).unwrap()],
    );
}

#[test]
fn a_norm_and_its_quantisation_are_one_kernel_with_the_bits_of_several() {
    let norms = ["rms_norm(gelu(add(x, r)), w)", "layer_norm(x, w, w)", "layer_norm(x, axis=1)"];
    let both = "q, s = quantize(y, format=mxfp8) \n qt, st = quantize(y, format=mxfp8, axis=1)";
    let cases = [
        (norms[0], "bf16", "q, s", "q, s = quantize(y, format=mxfp8)", 1),
        (norms[0], "f32", "q, s, qt, st", both, 1),
        (norms[1], "f16", "q, s, qt, st, y", both, 1),
        (norms[1], "f32", "q, s", "q, s = quantize(y, format=mxfp4, axis=1)", 1),
        (norms[2], "bf16", "q, s, b", "q, s, b = quantize(y, format=affine4)", 1),
        (norms[1], "bf16", "q, s, t", "q, s, t = quantize(y, format=nvfp4)", 3),
        (norms[0], "f32", "q, t", "q, t = quantize(y, format=fp8)", 3),
    ];
    for (norm, dtype, outputs, quantize, launches) in cases {
        let graph = parse(&format!(
            "graph g(x: {dtype}[a, m, n], r: {dtype}[a, m, n], w: {dtype}[n]) -> ({outputs}) {{ y = {norm} \n {quantize} }}"
        ));
        for (_, options) in every_cpu() {
            let report = explain(&graph, &options).unwrap();
            assert!(report.launches.len() <= launches, "{report}");
        }
        for (variant, options) in variants() {
            let [fused, unfused] =
                [true, false].map(|fuse| module(&graph, options.clone().fuse(fuse)));
            for sizes in [[1, 0, 5], [1, 1, 1], [2, 37, 100], [1, 33, 5000]] {
                let inputs = inputs(&graph, &sizes);
                assert!(
                    run(&fused, &inputs) == run(&unfused, &inputs),
                    "{variant} at {sizes:?} of\n{graph}"
                );
            }
        }
    }
}

fn with_weights(text: &str, sizes: &[(&str, usize)], weights: impl Fn(&Tensor) -> Tensor) -> Graph {
    let graph = parse(text).with_sizes(sizes).unwrap();
    let all = inputs(&graph, &vec![1; graph.symbols().count()]);
    graph.with_constants(&[("w", &weights(&all[1]))]).unwrap()
}

#[test]
fn products_decode_constant_weights() {
    for (number, (format, parts)) in FORMATS.into_iter().enumerate() {
        let dtype = ["f32", "bf16", "f32"][number % 3];
        let (k, n) = [(77, 53), (1300, 17), (128, 48)][number / 3 % 3];
        let forms = [("k, n", 0, "d"), ("n, k", 1, "transpose(d, perm=[1, 0])")];
        for (shape, axis, right) in forms {
            let text = format!(
                "graph g(x: {dtype}[m, k], w: {dtype}[{shape}]) -> (y) {{
                   {parts} = quantize(w, {format}, axis={axis})
                   d = dequantize({parts}, {format}, axis={axis}, len=k, to={dtype})
                   y = relu(matmul(x, {right}))
                 }}"
            );
            let graph = with_weights(&text, &[("k", k), ("n", n)], Tensor::clone);
            let compiled = with_widest(&graph, |options| options);
            for &m in [0, 1, 2, 3, 4, 5, 7, 230].iter() {
                compare(&graph, &compiled, &inputs(&graph, &[m]));
            }
        }
    }
}

#[test]
fn one_row_is_summed_along_weights_that_are_inputs() {
    for (format, parts) in FORMATS {
        let text = format!(
            "graph g(x: f32[1, k], v: f32[n, k]) -> (y) {{
               {parts} = quantize(v, {format})
               y = relu(matmul(x, transpose(dequantize({parts}, {format}, len=k), perm=[1, 0])))
             }}"
        );
        assert!(!kinds(&parse(&text)).contains(&"contraction".into()), "{format}");
        check(&text, &[[0, 3], [3, 0], [1, 1], [4133, 3], [131, 9]]);
    }
}

#[test]
fn weights_that_are_not_finite_or_are_huge_keep_their_values() {
    let text = "graph g(x: f32[m, k], w: f32[k, n]) -> (y) { y = matmul(mul(x, 1e-3), w, precision=mxfp8) }";
    for special in [f64::NAN, f64::INFINITY, 1e38] {
        let graph = with_weights(text, &[("k", 40), ("n", 9)], |w| {
            let mut values = w.to_f64();
            values[20] = special;
            Tensor::from_f64(DType::F32, w.shape(), &values).unwrap()
        });
        let compiled = modules(&graph);
        for &m in [1, 9].iter() {
            compare(&graph, &compiled, &inputs(&graph, &[m]));
        }
    }
}

#[test]
fn experts_are_gathered_and_decoded_in_the_product() {
    for (format, parts) in [FORMATS[3], FORMATS[6]] {
        let text = format!(
            "graph g(x: f32[3, m, k], w: f32[3, n, k], lhs: i64[i], rhs: i32[i]) -> (y) {{
               {parts} = quantize(w, {format})
               experts = dequantize({parts}, {format}, len=k)
               y = matmul(gather(x, lhs), transpose(gather(experts, rhs), perm=[0, 2, 1]))
             }}"
        );
        check(
            &text,
            &[
                [0, 64, 5, 2],
                [2, 64, 0, 2],
                [2, 64, 5, 0],
                [2, 0, 5, 2],
                [9, 70, 33, 3],
                [1, 200, 50, 4],
            ],
        );
        let graph = with_weights(&text, &[("k", 64), ("n", 40)], Tensor::clone);
        assert_eq!(kinds(&graph).len(), 1);
        let mut inputs = inputs(&graph, &[1, 2]);
        inputs[2] = Tensor::new(&[2], &[0, 3]).unwrap();
        let error =
            module(&graph, Options::default()).run(&inputs.iter().collect_vec()).unwrap_err();
        assert!(error.to_string().contains("the index 3 is out of range"), "{error}");
    }
}

#[test]
fn an_artifact_holds_weights_as_narrow_as_their_policy() {
    let size = |precision: &str, options: &Options| {
        let text = format!(
            "graph g(x: f32[1, k], w: f32[k, n]) -> (y) {{ y = matmul(x, w, precision={precision}) }}"
        );
        let graph = with_weights(&text, &[("k", 1024), ("n", 960)], Tensor::clone);
        artifact_bytes(&graph, options).len() as f64
    };
    for (target, options) in every_cpu() {
        let full = size("fp32", &options);
        for (precision, share) in [("bf32", 0.52), ("fp8", 0.28), ("mxfp8", 0.29)] {
            let narrow = size(precision, &options);
            assert!(narrow < share * full, "{precision} for {target}: {narrow} of {full}");
        }
    }
}

#[test]
fn misuse_is_refused_by_name() {
    let cases = [
        ("q, s = quantize(x, format=mxfp9)", "expected one of `mxfp8`"),
        ("q, s = quantize(x, format=mxfp8, group=32)", "only the integer formats"),
        ("q, s, b = quantize(x, format=affine4, group=48)", "32, 64 or 128"),
        ("q, s, t = quantize(x, format=nvfp4, rule=floor)", "only the MX formats"),
        ("q = quantize(x, format=mxfp8, part=biases)", "its parts are codes, scales"),
        ("q, s = quantize(x, format=mxfp8, axis=2)", "axis 2 is out of range"),
        ("q, s = quantize(cast(x, to=f64), format=mxfp8)", "f32, f16 or bf16"),
        ("q = dequantize(x, x, format=mxfp8)", "codes of type f8e4m3[4, 64]"),
        (
            "c, s = quantize(x, format=mxfp8) \n q = dequantize(c, s, format=mxfp8, axis=0)",
            "scales of type u8[1, 64]",
        ),
        ("q = relu(x, precision=bf32)", "matmul, conv and attention"),
        ("q = matmul(x, transpose(x, perm=[1, 0]), precision=bf16)", "one of fp32, tf32, bf32"),
    ];
    for (statement, message) in cases {
        let error = format!("graph g(x: f32[4, 64]) -> (q) {{ {statement} }}")
            .parse::<Graph>()
            .unwrap_err();
        assert!(error.to_string().contains(message), "{statement}: {error}");
    }
    let graph = parse(
        "graph g(x: f32[4, 64]) -> (y) { q, s = quantize(x, format=mxfp4) \n y = dequantize(q, s, format=mxfp4) }",
    );
    let error = opweld::differentiate(&graph, &["x"]).unwrap_err();
    assert!(error.to_string().contains("stop_gradient"), "{error}");
}
