//! The kernels of sm_90a, on the emulator: over more tiles than blocks and more steps than stages, with
//! every axis ending inside a tile.

use opweld::{
    DType, Device, Graph, Module, Options, Stage, Target, Tuning, compile, emit, explain, interpret,
};
use opweld_stand_in::{Gpu, Traffic};

use crate::gpu_tiles::{PLAIN, Subject, product, tolerance};
use crate::harness::{compare, frozen, inputs, parse};

fn options() -> Options {
    Options::default().target(Target::Sm90a)
}

fn subject(graph: Graph) -> Subject {
    Subject::with(graph, &options())
}

/// How the operands of a launch's warpgroup products get into shared memory.
#[derive(Debug, PartialEq)]
enum Fed {
    ByTma,
    ByThreads,
    Both,
}

#[track_caller]
fn fed(launch: &Traffic) -> Fed {
    assert!(launch.executions("wgmma.mma_async") > 0 && launch.executions("mma") == 0);
    match (
        launch.executions("cp.async.bulk") > 0,
        launch.executions("fence.proxy") > launch.warps(),
    ) {
        (true, false) => Fed::ByTma,
        (true, true) => Fed::Both,
        (false, _) => Fed::ByThreads,
    }
}

fn check_product(subject: &Subject, sizes: &[usize]) -> Traffic {
    subject.check(&subject.exact_inputs(sizes), 0.0)
}

/// The second has its sum cut into parts.
const PRODUCTS: [[usize; 3]; 2] = [[136, 584, 264], [24, 1096, 72]];

#[test]
fn half_floats_go_by_tma_however_they_lie() {
    let bodies = [
        PLAIN,
        "(x: T[m, k], w: T[n, k], b: T[n]) -> (y) { y = relu(add(matmul(x, transpose(w, perm=[1, 0])), b)) }",
        "(like: T[m], x: T[k, m], w: T[k, n]) -> (y) { y = matmul(transpose(x, perm=[1, 0]), w) }",
        "(x: T[m, 2, k], w: T[2, k, n], r: T[m, n]) -> (y, p) {
            p = matmul(transpose(x, perm=[1, 0, 2]), w)  y = sub(p, r) }",
    ];
    for (dtype, body) in ["bf16", "f16"].into_iter().cycle().zip(bodies) {
        let subject = subject(product(dtype, body));
        for sizes in PRODUCTS {
            assert_eq!(fed(&check_product(&subject, &sizes)), Fed::ByTma, "{body}");
        }
    }
}

#[test]
fn each_tile_and_cluster_that_the_tuner_tries_is_right() {
    let any = product("bf16", PLAIN);
    // At fixed sizes only one kernel's knobs are turned, so the largest tile meets a cluster.
    let fixed = any.with_sizes(&[("m", 328), ("k", 328), ("n", 520)]).unwrap();
    let turns = [0, 1, 2, 3, 6, 7, 9].map(|steps| (&any, steps));
    for (graph, steps) in turns.into_iter().chain([(&fixed, 3)]) {
        let tuning = Tuning::default().blindly(steps);
        let subject = Subject::with(graph.clone(), &options().tune(tuning));
        let launch = check_product(&subject, &[328, 328, 520]);
        let multicasts = launch.opcodes.keys().any(|opcode| opcode.contains("multicast"));
        assert_eq!((fed(&launch), multicasts), (Fed::ByTma, steps % 2 == 1), "{steps}");
    }
}

#[test]
fn each_policy_is_rounded_beforehand_and_takes_its_own_instruction() {
    for (policy, opcode, expected) in [
        ("bf32", "k16.f32.bf16.bf16", Fed::ByTma),
        ("tf32", "k8.f32.tf32.tf32", Fed::ByTma),
        ("fp8", "k32.f32.e4m3.e4m3", Fed::ByTma),
        ("mxfp8", "k32.f32.e4m3.e4m3", Fed::Both),
        ("mxfp8_e5m2", "k32.f32.e5m2.e5m2", Fed::Both),
    ] {
        let body = PLAIN.replace("w) }", &format!("w, precision={policy}) }}"));
        let subject = subject(product("f32", &body));
        // A scale for the whole tensor is no power of two, so undoing it rounds.
        let allowed = if policy == "fp8" { 1e-6 } else { 0.0 };
        let launch = subject.check(&subject.exact_inputs(&[136, 816, 80]), allowed);
        assert!(launch.opcodes.keys().any(|own| own.ends_with(opcode)), "{policy}");
        assert_eq!(fed(&launch), expected, "{policy}");
    }
}

#[test]
fn bytes_are_exact_and_weights_are_turned_when_compiling() {
    let text =
        "graph g(x: i8[m, k], w: i8[k, n]) -> (y) { y = matmul(cast(x, to=i32), cast(w, to=i32)) }";
    let sizes = [136, 400, 144];
    let any = subject(parse(text));
    assert_eq!(fed(&any.check(&inputs(&any.graph, &sizes), 0.0)), Fed::ByTma);

    let (graph, given) = frozen(text, &sizes);
    assert_eq!(explain(&graph, &options()).unwrap().launches.len(), 1);
    assert_eq!(fed(&subject(graph).check(&given, 0.0)), Fed::ByTma);
}

#[test]
fn a_norm_rounds_what_it_gives_to_a_product() {
    let text = "graph g(x: f32[m, k], g: f32[k], w: f32[k, n]) -> (y) {
        y = gelu(matmul(rms_norm(x, g), w, precision=POLICY)) }";
    for policy in ["bf32", "tf32"] {
        let (graph, _) = frozen(&text.replace("POLICY", policy), &[512, 256, 512]);
        let launches = explain(&graph, &options()).unwrap().launches;
        let kinds = Vec::from_iter(launches.iter().map(|launch| &*launch.kind));
        assert_eq!(kinds, ["row", "contraction"], "{policy}");
    }
}

#[test]
fn large_operands_are_stored_once_and_then_copied() {
    let turned = "matmul(x, transpose(w, perm=[1, 0]), precision=tf32)";
    for (dtype, result, launches) in [
        ("f32", "matmul(x, w, precision=tf32)", 3),
        ("f32", turned, 3),
        ("f32", "matmul(x, w, precision=mxfp8)", 4),
        ("bf16", "matmul(x, transpose(w, perm=[1, 0]))", 1),
        ("i8", "matmul(cast(x, to=i32), cast(w, to=i32))", 2),
    ] {
        let graph = product(
            dtype,
            &format!("(x: T[8192, 4096], w: T[4096, 4096]) -> (y) {{ y = {result} }}"),
        );
        let ptx = emit(&graph, &options(), Stage::Ptx).unwrap();
        let has = |text| ptx.contains(text);
        assert!(has("wgmma") && has("cp.async.bulk") && !has("mma.sync"), "{result}");
        // The two roundings of like operands may share one.
        assert!(explain(&graph, &options()).unwrap().launches.len() <= launches, "{result}");
    }
}

#[test]
fn the_producers_threads_bring_what_tma_cannot() {
    let prologue = subject(product("bf16", &PLAIN.replace("(x, w)", "(abs(x), w)")));
    assert_eq!(fed(&check_product(&prologue, &[136, 584, 264])), Fed::Both);

    let windows = subject(product(
        "bf16",
        "(x: T[1, 23, 11, 64], w: T[72, 64, 3, 3]) -> (y) {
            padded = pad(transpose(x, perm=[0, 3, 1, 2]), pads=[[0, 0], [0, 0], [1, 1], [1, 1]])
            y = transpose(conv(padded, w), perm=[0, 2, 3, 1]) }",
    ));
    assert_eq!(fed(&check_product(&windows, &[])), Fed::Both);
}

#[test]
fn other_sizes_are_left_to_single_warps() {
    let subject = subject(product("bf16", PLAIN));
    for sizes in [[5, 456, 264], [67, 453, 131], [136, 0, 72]] {
        assert_eq!(check_product(&subject, &sizes).executions("wgmma"), 0, "{sizes:?}");
    }
}

#[test]
fn attention_overlaps_its_tiles() {
    for (dtype, depth, width, rest) in [
        (DType::BF16, 64, 64, ", causal=true"),
        (DType::F16, 128, 128, ""),
        (DType::BF16, 128, 128, ", causal=true, precision=bf32"),
        (DType::BF16, 40, 24, ", mask"),
    ] {
        let subject = subject(parse(&format!(
            "graph g(q: {dtype}[2, s, {depth}], k: {dtype}[2, t, {depth}], v: {dtype}[2, t, {width}], mask: {dtype}[s, t]) -> (y) {{
                y = attention(q, k, v{rest}) }}"
        )));
        // The second has its keys in parts, and none left for the last.
        for sizes in [[331, 339], [3, 1540]] {
            let launch = subject.check(&inputs(&subject.graph, &sizes), tolerance(dtype));
            assert_eq!(fed(&launch), Fed::ByTma);
        }
    }
}

#[test]
fn attention_reads_heads_where_they_lie_and_runs_prologues() {
    for (query, expected) in [("q", Fed::ByTma), ("neg(q)", Fed::Both)] {
        let subject = subject(parse(&format!(
            "graph g(q: bf16[2, s, 2, 2, 64], k: bf16[2, t, 2, 1, 64], v: bf16[2, t, 2, 1, 64]) -> (y) {{
                y = attention(transpose({query}, perm=[0, 2, 3, 1, 4]), transpose(k, perm=[0, 2, 3, 1, 4]),
                              transpose(v, perm=[0, 2, 3, 1, 4])) }}"
        )));
        let launch = subject.check(&inputs(&subject.graph, &[131, 150]), tolerance(DType::BF16));
        let is_by_tma = launch.executions("st.shared.v4") == 0;
        assert!(launch.executions("wgmma") > 0 && is_by_tma == (expected == Fed::ByTma), "{query}");
    }
}

#[test]
fn attentions_gradient_takes_the_same_engine() {
    for (depth, width, rest) in
        [(64, 64, ", causal=true"), (128, 128, ""), (40, 24, ", mask, keep, nan_rows=keep")]
    {
        let subject = subject(parse(&format!(
            "graph g(q: bf16[2, s, {depth}], k: bf16[1, t, {depth}], v: bf16[2, t, {width}],
                     mask: bf16[s, t], keep: bool[2, s, t], dy: bf16[2, s, {width}]) -> (dq, dk, dv, ds) {{
                dq, dk, dv, ds = attention_gradient(dy, q, k, v{rest}) }}"
        )));
        let inputs = inputs(&subject.graph, &[267, 203]);
        let inputs = Vec::from_iter(&inputs);
        let found = subject.module.run(&inputs).unwrap();
        let launches = subject.gpu.take_log().launches;
        assert_eq!(Vec::from_iter(launches.iter().map(fed)), [Fed::ByTma, Fed::ByTma]);
        for (found, expected) in found.iter().zip(interpret(&subject.graph, &inputs).unwrap()) {
            // Two half floats hold 16 bits of each weight.
            let norm = |numbers: Vec<f64>| numbers.iter().map(|x| x * x).sum::<f64>().sqrt();
            let gaps = std::iter::zip(found.to_f64(), expected.to_f64()).map(|(a, b)| a - b);
            let error = norm(gaps.collect()) / norm(expected.to_f64());
            assert!(error < 2f64.powi(-16), "{error:e} for {depth}{rest}");
        }
    }
}

#[test]
fn attention_with_no_keys_needs_no_tensor_map() {
    let graph = parse("graph g(q: bf16[s, 64], k: bf16[t, 64]) -> (y) { y = attention(q, k, k) }");
    let modules = [("sm_90a".to_owned(), crate::harness::module(&graph, options()))];
    for sizes in [[70, 0], [0, 70]] {
        compare(&graph, &modules, &inputs(&graph, &sizes));
    }
}

#[test]
fn only_hopper_takes_its_code() {
    let graph = product("bf16", PLAIN);
    let load = |options: &Options, capability| {
        let device = Device::Cuda(Gpu::new(capability).ordinal());
        Module::on(compile(&graph, options).unwrap(), device).map(|module| module.target())
    };
    let both = Options::default().target(Target::Sm90).target(Target::Sm90a);
    assert_eq!(load(&both, 90).unwrap(), Target::Sm90a);
    assert_eq!(load(&both, 100).unwrap(), Target::Sm90);
    let refusal = load(&options(), 100).unwrap_err().to_string();
    assert!(refusal.contains("only sm_90 runs code for sm_90a"), "{refusal}");
}
