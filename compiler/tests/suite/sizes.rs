//! Every op, forward and backward, compiled once and called at the sizes where kernels break.

use opweld::{DType, Graph, GraphError, Module, Options, RunError, Tensor, interpret};

use crate::harness::{compare, module, parse};
use crate::op_table::{self, Case, inputs_at, with_gradients};

/// Sizes past 2^10 + 1 are tried while the interpreter has fewer elements than this to compute.
const CHEAP: i64 = 100_000;

/// 0, 1, and each power of two with its neighbours.
fn edge_sizes() -> Vec<usize> {
    let mut sizes: Vec<usize> =
        (0..=16).flat_map(|k| [(1 << k) - 1, 1 << k, (1 << k) + 1]).collect();
    sizes.sort();
    sizes.dedup();
    sizes
}

fn element_count(graph: &Graph, inputs: &[Tensor]) -> Option<i64> {
    let bindings = graph.signature().bind(&inputs.iter().collect::<Vec<_>>()).ok()?;
    graph.values().map(|value| bindings.value(&graph.ty(value).count()).ok()).sum()
}

fn sweep(cases: &[Case]) {
    for case in cases {
        let graph = with_gradients(&case.graph(DType::F32));
        let compiled = [(case.formula.to_owned(), module(&graph, Options::default()))];
        for symbol in graph.symbols() {
            for size in edge_sizes() {
                let inputs = inputs_at(&graph, &[(symbol, size)]);
                if size > 1025 && element_count(&graph, &inputs).is_none_or(|count| count > CHEAP) {
                    break;
                }
                let context = format!("{} with {symbol} = {size}", case.formula);
                if !(case.takes)(symbol, size) {
                    assert_refused(&graph, &compiled[0].1, &inputs, &context);
                    continue;
                }
                compare(&graph, &compiled, &inputs);
                if size == 0 {
                    assert_nothing_gives_zeros(&compiled[0].1, &inputs, &context);
                }
            }
        }
    }
}

fn assert_refused(graph: &Graph, module: &Module, inputs: &[Tensor], context: &str) {
    let inputs: Vec<_> = inputs.iter().collect();
    for result in [interpret(graph, &inputs), module.run(&inputs)] {
        // The gradient of an output whose size would be negative cannot even be passed in.
        let is_typed = match &result {
            Err(RunError::Sizes { .. } | RunError::Index { .. }) => true,
            Err(RunError::Input { name, .. }) => name == "grad_y",
            _ => false,
        };
        assert!(is_typed, "{context} gave {result:?}");
    }
}

/// Needs no reference: nothing can have moved an output that is empty.
fn assert_nothing_gives_zeros(module: &Module, inputs: &[Tensor], context: &str) {
    let outputs = module.run(&inputs.iter().collect::<Vec<_>>()).unwrap();
    if outputs[0].count() == 0 {
        let mut values = outputs.iter().flat_map(Tensor::to_f64);
        assert!(values.all(|value| value == 0.0), "{context} has a gradient that is not zero");
    }
}

#[test]
fn elementwise_ops() {
    sweep(op_table::ELEMENTWISE);
    sweep(op_table::MARKS);
}

#[test]
fn reductions() {
    sweep(op_table::REDUCTIONS);
}

#[test]
fn movements() {
    sweep(op_table::MOVEMENTS);
}

#[test]
fn norms() {
    sweep(op_table::NORMS);
}

#[test]
fn products() {
    sweep(op_table::PRODUCTS);
}

#[test]
fn windows() {
    sweep(op_table::WINDOWS);
}

#[test]
fn an_impossible_pad_says_what_would_be_valid() {
    let too_much = "to lose no more entries than it has: the amounts must add up to";
    let empty = "to have an entry to copy; only constant mode pads an empty axis";
    let cropped = "to have an entry to copy; circular mode crops first, so leave an entry or use constant mode";
    let cases = [
        ("constant", 3, "[-3, -1]", too_much),
        ("reflect", 2, "[1, -4]", too_much),
        ("reflect", 0, "[1, 2]", empty),
        ("replicate", 0, "[0, 1]", empty),
        ("symmetric", 0, "[2, 0]", empty),
        ("circular", 2, "[-2, 5]", cropped),
    ];
    for (mode, size, amounts, fix) in cases {
        let text = |size: &str| {
            format!(
                "graph g(x: f32[2, {size}]) -> (y) {{ y = pad(x, pads=[[0, 0], {amounts}], mode={mode}) }}"
            )
        };
        let expected =
            |size: &str| format!("axis 1 of size {size} with {mode} pads {amounts} {fix}");

        let built = text(&size.to_string()).parse::<Graph>();
        let Err(GraphError::Text { message, .. }) = built else { panic!("{mode}: {built:?}") };
        assert!(message.contains(&expected(&size.to_string())), "{message}");

        let graph = parse(&text("n"));
        let x = Tensor::zeros(DType::F32, &[2, size]).unwrap();
        for result in [interpret(&graph, &[&x]), module(&graph, Options::default()).run(&[&x])] {
            let Err(error @ RunError::Sizes { .. }) = result else { panic!("{mode}: {result:?}") };
            let message = error.to_string();
            assert!(message.starts_with(&format!("`y` needs {}", expected("n"))), "{message}");
            assert!(message.ends_with(&format!("the inputs give n = {size}")), "{message}");
        }
    }
}
