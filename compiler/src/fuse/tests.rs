//! What is fused, and how good the extractor's choice is.

use egg::{Id, Language};
use itertools::Itertools;
use opweld_ir::{Graph, Op};
use opweld_runtime::Target;

use super::price::Pricing;
use super::{fuse, moves, space};
use crate::passes::fold::fold;
use crate::search::{Selection, extract};
use crate::target::{Machine, Rates};

fn graph(outputs: &str, body: &str) -> Graph {
    let inputs = "x: f32[512, 512], r: f32[512, 512], w: f32[512, 512], v: f32[512]";
    fold(format!("graph g({inputs}) -> ({outputs}) {{ {body} }}").parse().unwrap()).unwrap()
}

fn usual() -> Rates {
    Machine::of(Target::X86_64V4).rates
}

/// The ops of each kernel.
fn kernels(graph: Graph, rates: Rates) -> Vec<String> {
    let ops = |body: &Graph| {
        let ops = body.values().map(|value| &body.node(value).op);
        ops.filter(|op| !op.is_given()).map(Op::name).join(" ")
    };
    fuse(graph, &Machine { rates, ..Machine::of(Target::X86_64V4) }, true)
        .groups
        .iter()
        .map(|group| ops(&group.body))
        .collect()
}

const CASES: [(&str, &str, &[&str]); 9] = [
    ("y", "y = relu(add(mul(x, r), v))", &["mul add relu"]),
    ("y, h", "h = add(x, r)  y = rms_norm(h, v)", &["add rms_norm"]),
    ("y", "y = gelu(add(matmul(x, w), v))", &["matmul add gelu"]),
    ("y", "y = layer_norm(add(add(matmul(x, w), v), r))", &["matmul add add", "layer_norm"]),
    ("y", "y = matmul(transpose(x, perm=[1, 0]), w)", &["transpose matmul"]),
    ("y", "y = add(matmul(x, w), matmul(r, w))", &["matmul", "matmul add"]),
    ("y", "y = sub(x, reduce_max(x, axes=[1], keep=true))", &["reduce_max sub"]),
    // Without its kept axis the maximum runs along the columns, not the rows that it came from.
    ("y", "y = sub(x, reduce_max(x, axes=[1]))", &["reduce_max", "sub"]),
    ("y", "y = mul(x, sin(v))", &["sin", "mul"]),
];

#[test]
fn fusions() {
    for (outputs, body, expected) in CASES {
        assert_eq!(kernels(graph(outputs, body), usual()), expected, "{body}");
    }
}

#[test]
fn the_cost_model_alone_changes_the_fusion() {
    let graph = graph("y", "y = mul(x, tanh(v))");
    let slow_arithmetic = Rates { flops_per_ns: 10.0, ..usual() };
    assert_eq!(kernels(graph.clone(), slow_arithmetic), ["tanh", "mul"]);
    assert_eq!(kernels(graph, Rates { launch_ns: 1e7, ..slow_arithmetic }), ["tanh mul"]);
}

/// The least cost over every choice for every class that the program can reach.
fn brute_force(
    pricing: &mut Pricing,
    selection: &mut Selection,
    decided: &mut Vec<Id>,
    pending: &[Id],
) -> f64 {
    let Some((&class, rest)) = pending.split_first() else { return pricing.total_ns(selection) };
    if decided.contains(&class) {
        return brute_force(pricing, selection, decided, rest);
    }
    decided.push(class);
    let egraph = pricing.egraph;
    let cost = |(choice, way): (usize, &space::Way)| {
        selection.apply(&[(class, choice)]);
        brute_force(pricing, selection, decided, &[way.children(), rest].concat())
    };
    let least = egraph[class].nodes.iter().enumerate().map(cost).fold(f64::INFINITY, f64::min);
    decided.pop();
    least
}

#[test]
fn the_extractor_finds_what_brute_force_does() {
    let shared = [
        ("y, z", "e = exp(x)  y = add(e, r)  z = matmul(e, w)"),
        ("y, z", "h = add(matmul(x, w), r)  y = softmax(h)  z = neg(h)"),
        ("y", "h = add(x, r)  a = add(h, matmul(rms_norm(h), w))  y = mul(a, tanh(a))"),
        ("y", "t = neg(x)  y = add(transpose(t, perm=[1, 0]), t)"),
        (
            "y, m",
            "m = reduce_mean(x, axes=[1], keep=true)  c = sub(x, m)  y = mul(c, reduce_sum(abs(c), axes=[1], keep=true))",
        ),
    ];
    let models = [
        usual(),
        Rates { flops_per_ns: 5.0, ..usual() },
        Rates { launch_ns: 1e6, ..usual() },
        Rates { shared_cache: None, memory_bytes_per_ns: 1.0, ..usual() },
    ];
    for ((outputs, body), rates) in CASES
        .map(|(outputs, body, _)| (outputs, body))
        .into_iter()
        .chain(shared)
        .cartesian_product(models)
    {
        let graph = graph(outputs, body);
        let machine = Machine { rates, ..Machine::of(Target::X86_64V4) };
        let egraph = space::space(&graph, &machine, true);
        let mut pricing = Pricing::new(&egraph, &machine);
        let mut selection = extract(&mut pricing, moves::Classes::of(&egraph).start());
        let found = pricing.total_ns(&mut selection);
        let roots = graph
            .outputs()
            .iter()
            .map(|(_, value)| egraph.analysis.stored[value.index()])
            .collect_vec();
        let least = brute_force(&mut pricing, &mut selection, &mut Vec::new(), &roots);
        let kept_up = pricing.total_ns(&mut selection);
        assert_eq!(kept_up, Pricing::new(&egraph, &machine).total_ns(&mut selection), "{body}");
        assert!(
            found <= least * (1.0 + 1e-9),
            "{found} against {least} for {body} under {rates:?}"
        );
    }
}

fn residual_layers(layers: usize) -> Graph {
    let layer = |n| format!("h{} = add(h{n}, matmul(rms_norm(h{n}, v), w)) ", n + 1);
    graph(&format!("h{layers}"), &format!("h0 = add(x, r) {}", (0..layers).map(layer).join("")))
}

#[test]
fn residuals_are_shared_and_the_space_grows_linearly() {
    assert_eq!(kernels(residual_layers(70), usual()).len(), 140);
    let machine = Machine::of(Target::X86_64V4);
    let [small, large] =
        [20, 80].map(|layers| space::space(&residual_layers(layers), &machine, true).total_size());
    assert!(large <= 4 * small, "{small} nodes became {large}");
}

#[test]
fn a_very_long_chain_is_cut_into_kernels() {
    let chain = (0..1200).map(|n| format!("h{} = neg(h{n}) ", n + 1)).join("");
    assert!(
        (3..24).contains(&kernels(graph("h1200", &format!("h0 = neg(x) {chain}")), usual()).len())
    );
}
