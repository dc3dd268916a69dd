//! GPU kernels over several blocks, with more tiles than pipeline stages, and with every axis ending
//! inside a tile. Each element is judged alone, since one wrong corner hardly moves a norm of them all.

use opweld::{
    DType, Device, Graph, Module, Options, Target, Tensor, compile, differentiate, interpret,
};
use opweld_stand_in::{Gpu, Traffic};

use crate::harness::{inputs, parse};

/// More than any pipeline has.
const STAGES: u64 = 4;

/// A graph on an emulated GPU of its own.
pub struct Subject {
    pub graph: Graph,
    pub module: Module,
    pub gpu: Gpu,
}

impl Subject {
    pub fn new(graph: Graph, target: Target) -> Self {
        Self::with(graph, &Options::default().target(target))
    }

    pub fn with(graph: Graph, options: &Options) -> Self {
        let artifact = compile(&graph, options).unwrap();
        let gpu = Gpu::new(artifact.targets().find_map(Target::capability).unwrap());
        Self { graph, module: Module::on(artifact, Device::Cuda(gpu.ordinal())).unwrap(), gpu }
    }

    /// `tolerance` is a share of each output's largest element. It gives the main launch.
    pub fn check(&self, inputs: &[Tensor], tolerance: f64) -> Traffic {
        let inputs = &Vec::from_iter(inputs);
        let graph = &self.graph;
        let found = opweld_stand_in::call(&self.module, inputs)
            .unwrap_or_else(|error| panic!("{error}\nfor {inputs:?} of {graph:#}"));
        for (found, expected) in found.iter().zip(interpret(graph, inputs).unwrap()) {
            assert_eq!(found.shape(), expected.shape());
            let expected = expected.to_f64();
            let bound = tolerance * expected.iter().fold(0.0, |most, value| value.abs().max(most));
            for (at, (found, expected)) in found.to_f64().into_iter().zip(expected).enumerate() {
                assert!(
                    (found - expected).abs() <= bound,
                    "element {at} is {found}, not {expected}, for {inputs:?} of {graph:#}"
                );
            }
        }
        let launches = self.gpu.take_log().launches;
        let is_shared = launches.iter().any(|launch| launch.grid[0] > 1);
        assert!(is_shared, "one block does all of {inputs:?} of {graph:#}");
        main_launch(launches)
    }

    fn check_product(&self, sizes: &[usize], tolerance: f64) -> Traffic {
        let launch = self.check(&self.exact_inputs(sizes), tolerance);
        assert_wraps(&launch, sizes);
        launch
    }

    /// Small powers of two, which every format holds and whose sums are exact in any order. A few
    /// stand out, so that neighbouring blocks have different scales.
    pub fn exact_inputs(&self, sizes: &[usize]) -> Vec<Tensor> {
        let mut rng = fastrand::Rng::with_seed(7);
        let whole = |tensor: Tensor| {
            let entry =
                |value: f64| value.round() * [4.0, 16.0].get(rng.usize(..64)).unwrap_or(&1.0);
            let values = Vec::from_iter(tensor.to_f64().into_iter().map(entry));
            Tensor::from_f64(tensor.dtype(), tensor.shape(), &values).unwrap()
        };
        inputs(&self.graph, sizes).into_iter().map(whole).collect()
    }
}

/// The one that makes most use of shared memory, rather than those that prepare or merge.
pub fn main_launch(launches: Vec<Traffic>) -> Traffic {
    launches
        .into_iter()
        .max_by_key(|launch| {
            (launch.executions("wgmma"), launch.executions("mma"), launch.total().shared_phases)
        })
        .unwrap()
}

/// Each turn of a main loop has a barrier.
fn assert_wraps(launch: &Traffic, sizes: &[usize]) {
    let turns = launch.executions("bar") / launch.warps();
    assert!(turns > STAGES, "the pipeline does not wrap at {sizes:?}");
}

pub fn product(dtype: &str, body: &str) -> Graph {
    parse(&format!("graph g{}", body.replace('T', dtype)))
}

pub const PLAIN: &str = "(x: T[m, k], w: T[k, n]) -> (y) { y = matmul(x, w) }";

/// A few rows, more, sizes that break every vector, and a sum that is cut into parts.
const PRODUCTS: [[usize; 3]; 4] = [[5, 456, 264], [136, 456, 72], [67, 453, 131], [24, 2120, 72]];

#[test]
fn products_of_each_type() {
    for (dtype, target) in [
        ("bf16", Target::Sm80),
        ("f16", Target::Sm120),
        ("f32", Target::Sm100),
        ("f64", Target::Sm89),
        ("i32", Target::Sm90),
    ] {
        let subject = Subject::new(product(dtype, PLAIN), target);
        for sizes in PRODUCTS {
            let launch = subject.check_product(&sizes, 0.0);
            assert_eq!(launch.executions("mma") > 0, dtype.ends_with("16"));
        }
    }
}

#[test]
fn products_with_the_largest_tiles() {
    for (dtype, depth) in [("bf16", 264), ("f32", 132)] {
        let launch = Subject::new(product(dtype, PLAIN), Target::Sm90)
            .check_product(&[901, depth, 904], 0.0);
        assert_eq!(launch.grid[0], 8 * 8);
    }
}

#[test]
fn products_in_each_layout_and_with_what_is_fused_to_them() {
    let bodies = [
        "(x: T[m, k], w: T[n, k], b: T[n]) -> (y) { y = relu(add(matmul(x, transpose(w, perm=[1, 0])), b)) }",
        "(like: T[m], x: T[k, m], w: T[k, n]) -> (y) { y = matmul(transpose(x, perm=[1, 0]), w) }",
        "(x: T[2, m, k], w: T[2, k, n], r: T[m, n]) -> (y, p) { p = matmul(abs(x), w)  y = sub(p, r) }",
    ];
    for (dtype, body) in itertools::iproduct!(["bf16", "f32"], bodies) {
        let subject = Subject::new(product(dtype, body), Target::Sm80);
        for sizes in PRODUCTS.iter() {
            drop(subject.check_product(sizes, 0.0));
        }
    }
}

/// Each policy, with a target for each way in which it is multiplied.
pub const POLICIES: [(&str, Target); 5] = [
    ("tf32", Target::Sm80),
    ("fp8", Target::Sm89),
    ("mxfp8", Target::Sm80),
    ("mxfp8", Target::Sm90),
    ("mxfp8", Target::Sm120),
];

#[test]
fn products_under_each_policy() {
    for (policy, target) in POLICIES {
        let body = PLAIN.replace("w) }", &format!("w, precision={policy}) }}"));
        let subject = Subject::new(product("f32", &body), target);
        for sizes in [[5, 816, 144], [136, 816, 80], [67, 813, 35]] {
            // A scale for the whole tensor is no power of two, so undoing it rounds.
            let launch = subject.check_product(&sizes, if policy == "fp8" { 1e-6 } else { 0.0 });
            assert!(launch.executions("mma") > 0, "{policy} on {target}");
        }
    }
}

/// A unit in the last place.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-7),
        DType::F16 => 2f64.powi(-10),
        _ => 1e-5,
    }
}

#[test]
fn attention_over_many_tiles_of_queries_and_keys() {
    for (dtype, depth, width, rest) in [
        (DType::BF16, 64, 64, ", causal=true"),
        (DType::F16, 128, 128, ""),
        (DType::BF16, 40, 24, ", mask"),
        (DType::F32, 33, 20, ", mask, causal=true"),
        (DType::BF16, 264, 136, ", causal=true"),
        (DType::F16, 192, 24, ""),
    ] {
        let graph = parse(&format!(
            "graph g(q: {dtype}[2, s, {depth}], k: {dtype}[2, t, {depth}], v: {dtype}[2, t, {width}], mask: {dtype}[s, t]) -> (y) {{
                y = attention(q, k, v{rest}) }}"
        ));
        let subject = Subject::new(graph, Target::Sm90);
        for sizes in [[331, 339], [139, 264]] {
            assert_wraps(&subject.check(&inputs(&subject.graph, &sizes), tolerance(dtype)), &sizes);
        }
    }
}

#[test]
fn attentions_gradient_over_many_tiles_of_queries_and_keys() {
    for (dtype, depth, width, rest) in [
        (DType::BF16, 64, 64, ", causal=true"),
        (DType::BF16, 128, 24, ", mask, keep"),
        (DType::F16, 40, 128, ""),
        (DType::F32, 33, 20, ", mask, keep, causal=true"),
        (DType::F32, 128, 8, ", keep, nan_rows=keep"),
    ] {
        let graph = parse(&format!(
            "graph g(q: {dtype}[2, s, {depth}], k: {dtype}[1, t, {depth}], v: {dtype}[2, t, {width}],
                     mask: {dtype}[s, t], keep: bool[2, s, t], dy: {dtype}[2, s, {width}]) -> (dq, dk, dv, ds) {{
                dq, dk, dv, ds = attention_gradient(dy, q, k, v{rest}) }}"
        ));
        let subject = Subject::new(graph, Target::Sm90);
        for sizes in [[139, 75], [33, 130]] {
            let inputs = inputs(&subject.graph, &sizes);
            let inputs = Vec::from_iter(&inputs);
            let found = subject.module.run(&inputs).unwrap();
            assert_eq!(subject.gpu.take_log().launches.len(), 2);
            for (found, expected) in found.iter().zip(interpret(&subject.graph, &inputs).unwrap()) {
                // Two half floats hold 16 bits of each weight.
                let norm = |numbers: Vec<f64>| numbers.iter().map(|x| x * x).sum::<f64>().sqrt();
                let gaps = std::iter::zip(found.to_f64(), expected.to_f64()).map(|(a, b)| a - b);
                let error = norm(gaps.collect()) / norm(expected.to_f64());
                assert!(
                    error < 2f64.powi(-16),
                    "{error:e} for {dtype}, {depth}{rest} at {sizes:?}"
                );
            }
        }
    }
}

#[test]
fn attention_stores_no_scores_whatever_its_head_sizes() {
    for dtype in [DType::F16, DType::F32] {
        let graph = parse(&format!(
            "graph g(q: {dtype}[2, s, d], k: {dtype}[2, t, d], v: {dtype}[2, t, e]) -> (y) {{ y = attention(q, k, v) }}"
        ));
        let subject = Subject::new(graph, Target::Sm80);
        for [depth, width] in [[64, 40], [96, 128], [272, 136], [131, 7], [0, 16]] {
            let inputs = inputs(&subject.graph, &[35, depth, 75, width]);
            let launch = subject.check(&inputs, tolerance(dtype));
            let stored = 2 * 35 * width * dtype.bytes();
            assert_eq!(launch.total().stored, stored as u64, "at {depth} and {width}");
        }
    }
}

/// The share of the results that are not the interpreter's.
fn misrounded(subject: &Subject, inputs: &[Tensor]) -> f64 {
    let inputs = &Vec::from_iter(inputs);
    let found = subject.module.run(inputs).unwrap()[0].to_f64();
    let expected = interpret(&subject.graph, inputs).unwrap()[0].to_f64();
    assert!(subject.gpu.take_log().launches.iter().any(|launch| launch.executions("mma") > 0));
    found.iter().zip(&expected).filter(|(a, b)| a != b).count() as f64 / found.len() as f64
}

fn attention(dtype: DType, rest: &str) -> Subject {
    let graph = parse(&format!(
        "graph g(q: {dtype}[s, 32], k: {dtype}[t, 32], v: {dtype}[t, 32]) -> (y) {{ y = attention(q, k, v{rest}) }}"
    ));
    Subject::new(graph, Target::Sm80)
}

#[test]
fn only_a_policy_lets_attention_round_its_weights() {
    for (dtype, rest, shares) in [
        (DType::BF16, "", 0.0..0.01),
        (DType::F16, "", 0.0..0.02),
        (DType::BF16, ", precision=tf32", 0.0..0.01),
        (DType::BF16, ", precision=bf32", 0.1..1.0),
    ] {
        let subject = attention(dtype, rest);
        let share = misrounded(&subject, &inputs(&subject.graph, &[100, 200]));
        println!("{share:.4} of the results differ: {dtype}{rest}");
        assert!(shares.contains(&share), "{share} for {dtype}{rest}");
    }
}

#[test]
fn a_plan_that_names_no_attention_lets_none_round_its_weights() {
    let graph = parse(
        "graph g(q: bf16[70, 32], k: bf16[32, 64], v: bf16[64, 32]) -> (y) {
            scores = matmul(cast(q, to=f32), cast(k, to=f32))
            y = matmul(softmax(scores), cast(v, to=f32), precision=fp32) }",
    );
    Subject::new(graph.clone(), Target::Sm80).check(&inputs(&graph, &[]), tolerance(DType::F32));
}

#[test]
fn attention_keeps_small_weights_and_infinite_values() {
    for dtype in [DType::BF16, DType::F16] {
        let lines = |lines: &[f64]| {
            let entries = Vec::from_iter(lines.iter().flat_map(|&entry| [entry; 32]));
            Tensor::from_f64(dtype, &[lines.len(), 32], &entries).unwrap()
        };
        // The second key has a weight of e^-18, which f16 does not reach.
        let subject = attention(dtype, ", scale=0.03125");
        let q = lines(&[1.0]);
        let k = lines(&[0.0, -18.0]);
        for values in [[0.0, 32768.0], [f64::INFINITY, 1.0], [1.0, f64::NEG_INFINITY]] {
            assert_eq!(
                misrounded(&subject, &[q.clone(), k.clone(), lines(&values)]),
                0.0,
                "{dtype}"
            );
        }
    }
}

#[test]
fn rows_that_are_ragged_or_too_long_for_registers() {
    let text = "graph g(x: T[m, n], r: T[m, n], w: T[n]) -> (y, z, most) {
        y = layer_norm(add(x, r), w)  z = cast(softmax(x), to=f32)  most = reduce_max(r, axes=[1]) }";
    for dtype in [DType::F32, DType::BF16] {
        let graph = parse(&text.replace('T', &dtype.to_string()));
        let subject = Subject::new(graph.clone(), Target::Sm120);
        let cases = [[67, 1], [35, 15], [35, 77], [17, 1023], [3, 9001], [2, 9000], [3, 50257]];
        for sizes in cases {
            subject.check(&inputs(&graph, &sizes), tolerance(dtype));
        }
        for sizes in [[35, 77], [3, 20001], [2, 26000], [3, 50257]] {
            let fixed = graph.with_sizes(&[("n", sizes[1])]).unwrap();
            Subject::new(fixed, Target::Sm120).check(&inputs(&graph, &sizes), tolerance(dtype));
        }
    }
}

#[test]
fn gradients_of_rows_that_are_too_long_for_registers() {
    for (dtype, width) in
        [(DType::F32, 8200), (DType::BF16, 8191), (DType::BF16, 12296), (DType::F32, 16392)]
    {
        let graph = parse(&format!(
            "graph g(x: {dtype}[m, {width}], w: {dtype}[{width}], b: {dtype}[{width}]) -> (y) {{ y = layer_norm(x, w, b) }}"
        ));
        let subject = Subject::new(differentiate(&graph, &["x", "w", "b"]).unwrap(), Target::Sm80);
        subject.check(&inputs(&subject.graph, &[19]), tolerance(dtype));
    }
}

#[test]
fn norms_and_their_gradients_with_ragged_rows() {
    for (dtype, op) in [
        (DType::F32, "layer_norm(x, w)"),
        (DType::BF16, "rms_norm(x, w)"),
        (DType::F32, "batch_norm(x, w)"),
    ] {
        let graph =
            parse(&format!("graph g(x: {dtype}[m, n], w: {dtype}[n]) -> (y) {{ y = {op} }}"));
        let subject = Subject::new(differentiate(&graph, &["x", "w"]).unwrap(), Target::Sm80);
        // Rows for part of a warp, for a warp, for a block, and too long for a block's registers.
        for sizes in
            [[2051, 40], [2051, 5], [523, 131], [35, 1032], [19, 4099], [19, 4104], [19, 8203]]
        {
            subject.check(&inputs(&subject.graph, &sizes), tolerance(dtype));
        }
    }
}
