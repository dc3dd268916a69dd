//! Which policy each contraction gets, what that does to it, and the search for a plan.

use itertools::Itertools;
use opweld::Precision::{self, Bf32, Fp8, Fp32, Int8, Mxfp8, Tf32};
use opweld::{
    Backend, Graph, OpKind, Options, PrecisionPlan, Stage, Target, Tensor, choose_precision,
    compile, differentiate, emit, explain, interpret, rounded,
};

use crate::harness::{artifact_bytes, compare, every_cpu, inputs, module, on_every_cpu, parse};
use crate::quantization::with_widest;

/// The operands come straight from the inputs, so no rounding can flip, and the bound is f32's.
fn check<const N: usize>(text: &str, policies: &[Precision], sizes: &[[usize; N]]) {
    let graph = parse(text);
    let last = sizes[sizes.len() - 1];
    let fixed = graph.with_sizes(&graph.symbols().zip(last).collect_vec()).unwrap();
    let fixed = fixed.with_constants(&[("w", &inputs(&graph, &last)[1])]).unwrap();
    for &precision in policies {
        for (graph, sizes) in [(&graph, sizes), (&fixed, &[last][..])] {
            let compiled = with_widest(graph, |options| options.precision(precision));
            let expected = rounded(graph, &precision.into()).unwrap();
            assert_ne!(&expected, graph);
            for sizes in sizes.iter() {
                compare(&expected, &compiled, &inputs(graph, sizes));
            }
        }
    }
}

#[test]
fn matmul_at_edge_sizes() {
    let sizes = [
        [0, 3, 3],
        [3, 0, 3],
        [3, 3, 0],
        [1, 1, 1],
        [1, 33, 49],
        [200, 31, 100],
        [2, 1700, 20],
        [9, 1027, 50],
    ];
    check(
        "graph g(x: f32[m, k], w: f32[k, n]) -> (y) { y = matmul(x, w) }",
        &[Tf32, Bf32, Fp8, Mxfp8],
        &sizes,
    );
    check(
        "graph g(x: f16[2, m, k], w: f16[2, n, k]) -> (y) { y = matmul(x, transpose(w, perm=[0, 2, 1])) }",
        &[Bf32, Mxfp8],
        &sizes,
    );
    check(
        "graph g(x: f32[m, k], w: f32[k]) -> (y) { y = matmul(x, w) }",
        &[Bf32, Mxfp8],
        &[[0, 1], [5, 77]],
    );
}

#[test]
fn convolution_and_attention() {
    let conv = "graph g(x: f32[b, 40, n, n], w: f32[34, 20, 3, 3], c: f32[34]) -> (y) {
        y = conv(pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), w, c, groups=2)
    }";
    check(conv, &[Tf32, Bf32, Fp8, Mxfp8], &[[0, 3], [2, 9]]);
    check(
        &conv.replace("34, 20", "34, 40").replace("groups=2", "strides=[2, 2]"),
        &[Bf32, Mxfp8],
        &[[1, 11]],
    );
    // A GPU may round the weights too, so the goldens judge it by each format's error.
    if crate::harness::is_emulated() {
        return;
    }
    let attention = "graph g(q: f32[2, m, 40], w: f32[2, n, 40], v: f32[2, n, 24]) -> (y) { y = attention(q, w, v, causal=true) }";
    check(attention, &[Tf32, Bf32, Fp8, Mxfp8], &[[0, 3], [1, 1], [37, 400]]);
}

const MIXED: &str = "graph g(x: f32[1, 8, 8], w: f32[8, 8], f: f32[8, 8, 1], d: f64[2, 2]) -> (c, own, att, wide, two) {
    a = matmul(x, w)
    c = conv(a, f)
    own = matmul(x, w, precision=tf32)
    att = matmul(softmax(matmul(a, transpose(x, perm=[0, 2, 1]))), x)
    wide = matmul(d, d)
    two = matmul(matmul(w, w), w)
}";

fn policies(graph: &Graph, plan: PrecisionPlan) -> Vec<String> {
    on_every_cpu(|options| {
        let report = explain(graph, &options.precision(plan.clone())).unwrap();
        report
            .contractions
            .iter()
            .map(|own| format!("{} {}", own.name, own.precision))
            .sorted()
            .collect()
    })
}

#[test]
fn the_most_specific_policy_wins() {
    let graph = parse(MIXED);
    let plan = PrecisionPlan::from(Bf32)
        .for_kind(OpKind::Attention, Mxfp8)
        .for_kind(OpKind::Convolution, Fp8);
    assert_eq!(
        policies(&graph, plan.clone()),
        ["a bf32", "att mxfp8", "c fp8", "own tf32", "two bf32", "two.1 bf32"]
    );
    let named = plan.for_op("own", Fp32).for_op("two.1", Fp8).for_kind(OpKind::Matmul, Mxfp8);
    assert_eq!(
        policies(&graph, named.clone()),
        ["a mxfp8", "att mxfp8", "c fp8", "own fp32", "two mxfp8", "two.1 fp8"]
    );
    for (target, options) in every_cpu() {
        let launches = explain(&graph, &options.precision(named.clone())).unwrap().launches;
        let attention = launches.iter().find(|launch| launch.kind == "attention").unwrap();
        assert_eq!(attention.precision, "mxfp8", "{target}");
    }

    let error = compile(
        &graph,
        &Options::default().precision(PrecisionPlan::default().for_op("atts", Fp8)),
    )
    .unwrap_err();
    assert!(error.to_string().contains("did you mean `att`?"), "{error}");
}

#[test]
fn a_gradient_has_its_ops_policy_and_kind_even_once_it_is_stored() {
    let graph = parse(
        "graph g(x: f32[1, 8, 8], f: f32[8, 8, 1]) -> (c, att, own) {
           c = relu(conv(x, f))
           att = attention(x, x, x)
           own = matmul(x, x, precision=tf32)
         }",
    );
    let graph = differentiate(&graph, &["x", "f"]).unwrap();
    let plan = PrecisionPlan::default()
        .for_kind(OpKind::Attention, Mxfp8)
        .for_kind(OpKind::Convolution, Fp8);
    for graph in [parse(&graph.to_string()), Graph::from_json(&graph.to_json()).unwrap(), graph] {
        let found = policies(&graph, plan.clone());
        for (op, policy, count) in [("c", "fp8", 3), ("att", "mxfp8", 2), ("own", "tf32", 3)] {
            let own = found.iter().filter(|line| line.starts_with(op)).collect_vec();
            assert!(
                own.len() == count && own.iter().all(|line| line.ends_with(&format!(" {policy}"))),
                "{found:?}"
            );
        }
    }
}

#[test]
fn contractions_of_one_statement_keep_their_names_and_their_gradients() {
    let graph = parse(
        "graph g(x: f32[1, 8, 8], f: f32[8, 8, 1], w: f32[8, 8]) -> (y, z, twin) {
           y = matmul(relu(conv(x, f)), w)
           z = relu(matmul(x, w))
           twin = matmul(x, w)
         }",
    );
    let rounded = |graph: &Graph, plan| {
        policies(graph, plan).into_iter().filter(|line| line.ends_with(" fp8")).collect_vec()
    };
    let plan = PrecisionPlan::default;
    assert_eq!(rounded(&graph, plan().for_op("z", Fp8)), ["z.1 fp8"]);
    let graph = differentiate(&graph, &["x", "f", "w"]).unwrap();
    for graph in [parse(&graph.to_string()), graph] {
        for (plan, name) in [
            (plan().for_kind(OpKind::Convolution, Fp8), "y.2"),
            (plan().for_op("y.2", Fp8), "y.2"),
            (plan().for_op("y", Fp8), "y"),
        ] {
            let found = rounded(&graph, plan);
            assert!(found.len() == 3 && found[0] == format!("{name} fp8"), "{found:?}");
            assert!(
                found[1..].iter().all(|line| line.starts_with(&format!("{name}.grad"))),
                "{found:?}"
            );
        }
    }
}

#[test]
fn weights_stay_narrow_wherever_they_are_in_a_product() {
    let cases = [
        ("x: f32[k], w: f32[256, k]", "matmul(w, x)", Bf32),
        (
            "x: f32[2, 1, k], w: f32[4, 64, k], i: i64[2]",
            "matmul(x, transpose(gather(w, i), perm=[0, 2, 1]))",
            Bf32,
        ),
        ("x: f32[2, 1, k], w: f32[4, k, 64], i: i64[2]", "matmul(x, gather(w, i))", Mxfp8),
        ("x: f32[1, k, 4, 4], w: f32[32, k, 3, 3]", "conv(x, w)", Bf32),
    ];
    for (ports, product, precision) in cases {
        let text = format!("graph g({ports}) -> (y) {{ y = {product} }}");
        check(&text, &[precision], &[[250]]);
        let graph = parse(&text);
        let weights = inputs(&graph, &[1000]).remove(1);
        let graph = graph.with_constants(&[("w", &weights)]).unwrap();
        for (target, options) in every_cpu() {
            let stored = artifact_bytes(&graph, &options.precision(precision));
            assert!(stored.len() < weights.bytes().len() * 6 / 10, "{product} for {target}");
        }
    }
}

#[test]
fn quantised_weights_are_rounded_as_they_are_decoded() {
    let text = "graph g(x: f32[m, 200], w: f32[200, 40]) -> (y) {
        q, s, b = quantize(w, format=affine4, axis=0)
        y = matmul(x, dequantize(q, s, b, format=affine4, axis=0))
    }";
    check(text, &[Tf32, Bf32], &[[9]]);
}

#[test]
fn constants_are_folded_before_they_are_rounded() {
    // 257 * 3 = 771 rounds to 772, where 257 alone would round to 256, and give 768.
    let graph = parse(
        "graph g(x: f32[1, 1]) -> (y) { y = matmul(x, mul(constant(f32[1, 2], [257, 1]), 3), precision=bf32) }",
    );
    let x = Tensor::new(&[1, 1], &[1f32]).unwrap();
    for outputs in [interpret(&graph, &[&x]), module(&graph, Options::default()).run(&[&x])] {
        assert_eq!(outputs.unwrap()[0].to_vec(), Some(vec![772f32, 3.0]));
    }
}

#[test]
#[cfg_attr(not(feature = "llvm"), ignore = "only LLVM emits them")]
fn bf16_dot_products_are_used_where_they_are_exact_and_required_only_then() {
    let conv = parse(
        "graph g(x: f32[1, 64, 14, 14], w: f32[64, 64, 3, 3]) -> (y) { y = conv(pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), w) }",
    );
    let conv = conv.with_constants(&[("w", &inputs(&conv, &[])[1])]).unwrap();
    let options = Options::default().target(Target::X86_64V4Bf16).precision(Bf32);
    assert!(emit(&conv, &options, Stage::Kernel).unwrap().contains("dot_pairs"));

    let graph = parse("graph g(x: f32[m, 512], w: f32[512, 96]) -> (y) { y = gelu(matmul(x, w)) }");
    let fixed = graph.with_constants(&[("w", &inputs(&graph, &[1])[1])]).unwrap();
    for (graph, precision) in
        [&graph, &fixed].into_iter().cartesian_product([Fp32, Tf32, Bf32, Fp8, Mxfp8])
    {
        let options = Options::default().target(Target::X86_64V4Bf16).precision(precision);
        let is_exact = [Bf32, Mxfp8].contains(&precision);
        assert_eq!(
            emit(graph, &options, Stage::Assembly).unwrap().contains("vdpbf16ps"),
            is_exact,
            "{precision}"
        );
        let needed = if is_exact { Target::X86_64V4Bf16 } else { Target::X86_64V4 };
        assert!(compile(graph, &options).unwrap().targets().eq([needed]));
    }
}

/// Two layers. The second one's output is a small difference of large products, which no rounding survives.
fn delicate(rows: usize) -> (Graph, Vec<Tensor>) {
    // One row gains only from weights that no cache holds.
    let width = if rows == 1 { 1792 } else { 512 };
    let graph = parse(
        "graph g(x: f32[m, n], u: f32[n, n], v: f32[n, n]) -> (y) {
           sturdy = matmul(x, u)
           frail = matmul(add(x, 1000), sub(v, reduce_mean(v, axes=[0], keep=true)))
           y = add(sturdy, frail)
         }",
    );
    let mut all = inputs(&graph, &[rows, width]);
    let graph = graph.with_constants(&[("u", &all[1]), ("v", &all[2])]).unwrap();
    all.truncate(1);
    (graph, all)
}

fn search(rows: usize, options: &Options, tolerance: f64) -> Result<PrecisionPlan, opweld::Error> {
    let (graph, inputs) = delicate(rows);
    choose_precision(&graph, options, &[&inputs[0]], tolerance, &mut |done, needed| {
        assert!(done <= needed)
    })
}

#[test]
fn the_search_keeps_the_tolerance_and_takes_only_what_is_faster() {
    let cases = [
        (Target::X86_64V4Bf16, 256, 1e-2, [Fp32, Bf32]),
        (Target::X86_64V4Bf16, 256, 1e-9, [Fp32, Fp32]),
        (Target::X86_64V3, 256, 1e3, [Fp32, Fp32]),
        (Target::X86_64V3, 2, 1e3, [Fp32, Fp32]),
        (Target::X86_64V3, 1, 1e-2, [Fp32, Bf32]),
        (Target::X86_64V3, 1, 1e3, [Int8, Int8]),
    ];
    for (target, rows, tolerance, expected) in
        cases.into_iter().filter(|_| Backend::default() == Backend::Llvm)
    {
        let plan = search(rows, &Options::default().target(target), tolerance).unwrap();
        assert!(
            plan.ops().eq(["frail", "sturdy"].into_iter().zip(expected)),
            "{target}, {rows} rows: {}",
            plan.to_json()
        );

        let (graph, inputs) = delicate(rows);
        let [found, exact] = [&rounded(&graph, &plan).unwrap(), &graph]
            .map(|graph| interpret(graph, &[&inputs[0]]).unwrap()[0].to_f64());
        let gap: f64 = found.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (gap / exact.iter().map(|x| x * x).sum::<f64>()).sqrt();
        assert!(
            error <= tolerance && (error - plan.measured_error().unwrap()).abs() <= 0.1 * error,
            "{error}"
        );
    }
}

#[test]
fn the_search_leaves_what_is_set_and_names_what_it_cannot_do() {
    let pinned = |precision| {
        Options::default().precision(PrecisionPlan::default().for_op("frail", precision))
    };
    assert!(search(2, &pinned(Tf32), 1e3).unwrap().ops().contains(&("frail", Tf32)));
    assert!(search(2, &pinned(Fp8), 1e-2).unwrap_err().to_string().contains("by themselves"));
    for tolerance in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert!(
            search(2, &Options::default(), tolerance)
                .unwrap_err()
                .to_string()
                .contains("a positive number")
        );
    }
    let none = Tensor::new::<f32>(&[0, 512], &[]).unwrap();
    let error =
        choose_precision(&delicate(2).0, &Options::default(), &[&none], 1e-2, &mut |_, _| ())
            .unwrap_err();
    assert!(error.to_string().contains("empty or zero"), "{error}");
    let nans = Tensor::new(&[1, 512], &[f32::NAN; 512]).unwrap();
    let error =
        choose_precision(&delicate(2).0, &Options::default(), &[&nans], 1e-2, &mut |_, _| ())
            .unwrap_err();
    assert!(error.to_string().contains("output `y` has a NaN"), "{error}");
}

#[test]
fn a_plan_is_stored_read_and_edited() {
    let plan = search(2, &Options::default(), 1e-2).unwrap();
    assert_eq!(PrecisionPlan::from_json(&plan.to_json()), Ok(plan.clone()));
    let edited = PrecisionPlan::from_json(
        &plan.to_json().replace(r#""frail": "fp32""#, r#""frail": "TF32""#),
    )
    .unwrap();
    assert!(edited.ops().contains(&("frail", Tf32)) && edited.measured_error().is_none());

    let stored = PrecisionPlan::from_json(include_str!("../fixtures/version_1.plan.json")).unwrap();
    assert_eq!(
        policies(&parse(MIXED), stored),
        ["a bf32", "att mxfp8", "c fp8", "own tf32", "two bf32", "two.1 fp32"]
    );
    let faults = [
        (r#"{"version": 2}"#, "a newer opweld"),
        ("{}", "version"),
        (r#"{"version": 1, "op": {}}"#, "`ops`"),
        (r#"{"version": 1, "default": "fp7"}"#, "one of fp32"),
    ];
    for (text, message) in faults {
        assert!(
            PrecisionPlan::from_json(text).unwrap_err().to_string().contains(message),
            "{text}"
        );
    }
}
