//! Graphs at the limits, beyond them, and long enough to show a pass that is not linear.

use itertools::Itertools;
use opweld::{DType, Graph, Options, Precision, Size, Stage, Target, Type, Unary, emit};

use crate::harness::{artifact_bytes, check, compare, every_cpu, inputs, module, parse};

/// `x0` is the input, and `step` makes each next value of the one before, which it calls `@`.
fn chain(input: &str, step: &str, len: usize) -> String {
    let steps = (0..len).map(|i| format!("x{} = {}", i + 1, step.replace('@', &format!("x{i}"))));
    format!("graph g(x0: {input}) -> (x{len}) {{\n{}\n}}", steps.format("\n"))
}

#[test]
fn what_is_beyond_a_limit_is_refused_by_name() {
    let symbols = (0..60).map(|i| format!("a{i}")).collect_vec();
    let sums = |separator| symbols.iter().map(|symbol| format!("({symbol} + 1)")).join(separator);
    let inputs = format!("u8[{}]", symbols.join(", "));
    for (text, message) in [
        (
            chain(&format!("f32[{}]", "1, ".repeat(65)), "neg(@)", 1),
            "65 axes, but a value may have 64",
        ),
        (chain("f32[1]", "window(@, axis=0, len=1)", 1000), "`x64` has 65 axes"),
        (
            chain("f32[1]", &format!("{}@{}", "neg(".repeat(65), ")".repeat(65)), 1),
            "more than 64 deep",
        ),
        (chain(&inputs, &format!("iota(len={})", sums(" * ")), 1), "terms and factors"),
        (chain(&inputs, &format!("reshape(@, shape=[0, {}])", sums(", ")), 1), "terms and factors"),
        (
            chain(&inputs, &format!("pad(@, pads=[{}])", "[0, 1], ".repeat(60)), 1),
            "terms and factors",
        ),
        (
            chain("f32[n]", &format!("iota(len=n{})", " / n".repeat(50_000)), 1),
            "more than 128 deep",
        ),
        (chain("f32[n]", "iota(len=size(@, 0) / size(@, 0))", 100), "terms and factors"),
    ] {
        let error = text.parse::<Graph>().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_graph_of_too_many_nodes_is_refused() {
    let mut graph = Graph::new("long");
    graph.label("step");
    let x = graph.input("x", Type::new(DType::F32, [] as [Size; 0]));
    let y = (0..1 << 20).fold(x, |x, _| graph.add(Unary::Neg, &[x]).unwrap());
    graph.output("y", y);
    let error = opweld::compile(&graph, &Options::default()).unwrap_err().to_string();
    assert!(error.contains("may have 1048576 nodes"), "{error}");
}

#[test]
fn the_greatest_rank_compiles() {
    let shape = format!("f32[n, {}3]", "1, ".repeat(62));
    let turn = (0..64).rev().collect_vec();
    check(&chain(&shape, &format!("softmax(transpose(@, perm={turn:?}))"), 2), &[[5]]);
}

#[test]
fn constants_that_keep_doubling_are_left_to_the_call() {
    let doubled = chain("u8[]", "concat(@, @, axis=0)", 40);
    let text = doubled.replace("x1 = concat(x0, x0, axis=0)", "x1 = constant(u8[2], [1, 2])");
    for (target, options) in every_cpu() {
        let file = artifact_bytes(&parse(&text), &options);
        assert!(file.len() < 1 << 23, "{} bytes for {target}", file.len());
    }
}

/// A test's thread has a small stack, which a pass that recursed along the chain would overflow.
#[test]
fn long_chains_compile() {
    let graph = parse(&chain("f32[n]", "sub(1, @)", 10_001));
    let compiled = [("a chain".into(), module(&graph, Options::default()))];
    compare(&graph, &compiled, &inputs(&graph, &[19]));

    let views = chain(
        "f32[3, 3]",
        "transpose(slice(@, axis=0, start=2, len=3, step=-1), perm=[1, 0])",
        5000,
    );
    let graph =
        parse(&views.replace("-> (x5000)", "-> (y)").replace("\n}", " y = matmul(x5000, x0) }"));
    let options = Options::default().target(Target::X86_64V4Bf16).precision(Precision::Bf32);
    emit(&graph, &options, Stage::Fused).unwrap();
}

/// Each roll reads the one before it twice, so a search that forgot where it had been would not end.
#[test]
fn an_operand_that_is_moved_along_many_paths_is_traced_once() {
    let roll = "concat(slice(@, axis=1, start=3, len=5), slice(@, axis=1, len=3), axis=1)";
    let rolled = chain("f32[8, 8]", roll, 40)
        .replace("(x0: f32[8, 8]) -> (x40) {", "(x: bf16[8, 8]) -> (y) { x0 = cast(x, to=f32)")
        .replace("\n}", " y = matmul(x40, x0, precision=bf32) }");
    let graph = parse(&rolled);
    let compiled = [("rolls".into(), module(&graph, Options::default()))];
    compare(&graph, &compiled, &inputs(&graph, &[]));
}

/// Each statistic of the backward pass joins its norm, which all later layers depend on.
#[test]
fn a_deep_gradient_has_the_launches_of_its_layers() {
    let deep = |layers| {
        let text = chain("f32[n, 16], w: f32[16, 16]", "add(@, matmul(rms_norm(@), w))", layers);
        opweld::differentiate(&parse(&text), &["x0", "w"]).unwrap()
    };
    let graphs = [3, 4, 5, 40].map(deep);
    for (target, options) in every_cpu() {
        let launches = |graph| opweld::explain(graph, &options).unwrap().launches.len();
        let counts @ [three, four, five, many] = graphs.each_ref().map(launches);
        let each = (four - three).max(five - four);
        assert!(many <= 40 * each, "{counts:?} for {target}");
    }

    let graph = deep(24);
    let inputs = inputs(&graph, &[5]);
    let audit = opweld::audit(&graph, &Options::default(), &Vec::from_iter(&inputs)).unwrap();
    assert!(matches!(audit, opweld::Audit::Agrees(_)));
}
