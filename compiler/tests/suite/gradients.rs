//! Differentiation: its values against finite differences, and the graph that it writes. PyTorch's
//! values are in `tests/golden`.

use opweld::{DType, Graph, GraphError, Op, Port, Tensor, differentiate, interpret};

use crate::harness::parse;
use crate::op_table::{self, float_inputs, inputs_at, true_to_their_values, with_gradients};

fn run(graph: &Graph, inputs: &[Tensor]) -> Vec<Tensor> {
    interpret(graph, &inputs.iter().collect::<Vec<_>>())
        .unwrap_or_else(|error| panic!("{error} in\n{graph}"))
}

fn ops(graph: &Graph) -> Vec<&'static str> {
    graph.values().map(|value| graph.node(value).op.name()).collect()
}

fn count(graph: &Graph, op: &str) -> usize {
    ops(graph).into_iter().filter(|name| *name == op).count()
}

fn names(ports: &[Port]) -> Vec<&str> {
    ports.iter().map(|port| &*port.name).collect()
}

/// Compares every entry of every gradient with a central difference. `inputs` include the `grad_Y`.
fn assert_finite_differences(forward: &Graph, backward: &Graph, inputs: &[Tensor]) {
    const STEP: f64 = 1e-6;
    let (point, seeds) = inputs.split_at(forward.inputs().len());
    let loss = |point: &[Tensor]| -> f64 {
        let outputs = run(forward, point).into_iter().filter(|y| y.dtype().is_float());
        let weighted = outputs.flat_map(|y| y.to_f64()).zip(seeds.iter().flat_map(Tensor::to_f64));
        weighted.map(|(y, seed)| y * seed).sum()
    };
    let gradients = run(backward, inputs).split_off(forward.outputs().len());
    let variables = (0..point.len()).filter(|&position| point[position].dtype().is_float());
    assert_eq!(gradients.len(), variables.clone().count());
    for (position, gradient) in variables.zip(gradients) {
        let x = &point[position];
        assert_eq!((gradient.dtype(), gradient.shape()), (x.dtype(), x.shape()), "{backward}");
        for (entry, found) in gradient.to_f64().into_iter().enumerate() {
            let moved = |by: f64| {
                let mut point = point.to_vec();
                let mut values = x.to_f64();
                values[entry] += by;
                point[position] = Tensor::new(x.shape(), &values).unwrap();
                loss(&point)
            };
            let expected = (moved(STEP) - moved(-STEP)) / (2.0 * STEP);
            assert!(
                (found - expected).abs() <= 1e-6 * expected.abs().max(1.0),
                "entry {entry} of input {position} has the gradient {found}, not {expected}, in\n{backward}"
            );
        }
    }
}

#[test]
fn every_op_agrees_with_finite_differences() {
    for case in true_to_their_values() {
        let forward = case.graph(DType::F64);
        let backward = with_gradients(&forward);
        assert_finite_differences(&forward, &backward, &inputs_at(&backward, &[]));
    }
}

#[test]
fn so_does_the_gradient_of_every_gradient() {
    for case in true_to_their_values() {
        let once = with_gradients(&case.graph(DType::F64));
        let twice = with_gradients(&once);
        assert_finite_differences(&once, &twice, &inputs_at(&twice, &[]));
    }
}

#[test]
fn products_with_zeros_have_first_and_second_derivatives() {
    let zeros = [[0.0, 2.0, 3.0], [0.0, 5.0, 0.0], [0.0; 3], [7.0, 2.0, 4.0]];
    let mut graph = parse("graph g(x: f64[4, 3]) -> (y) { y = reduce_prod(x, axes=[1]) }");
    for _ in 0..2 {
        let backward = with_gradients(&graph);
        let mut inputs = inputs_at(&backward, &[]);
        inputs[0] = Tensor::new(&[4, 3], zeros.as_flattened()).unwrap();
        assert_finite_differences(&graph, &backward, &inputs);
        graph = backward;
    }
}

#[test]
fn one_input_alone_has_the_gradient_that_it_has_among_all() {
    for case in true_to_their_values() {
        let forward = case.graph(DType::F32);
        let all = with_gradients(&forward);
        let inputs = inputs_at(&all, &[]);
        for (name, expected) in float_inputs(&forward).into_iter().zip(&run(&all, &inputs)[1..]) {
            let alone = differentiate(&forward, &[name]).unwrap();
            assert_eq!(&run(&alone, &inputs)[1], expected, "`{name}` of {}", case.formula);
        }
    }
}

#[test]
fn nothing_is_computed_for_the_other_inputs() {
    let graph = parse(
        "graph g(x: f32[n, 8], w: f32[8, 8], gain: f32[8], bias: f32[8]) -> (y) {
           y = layer_norm(matmul(x, w), gain, bias)
         }",
    );
    let added =
        |wrt: &[&str]| ops(&differentiate(&graph, wrt).unwrap()).split_off(ops(&graph).len());
    assert_eq!(added(&["bias"]), ["input", "reduce_sum"]);
    assert!(!added(&["gain", "bias"]).contains(&"matmul"));
    assert!(!added(&["w"]).contains(&"reduce_sum"));
    assert_eq!(added(&["w"]).into_iter().filter(|op| *op == "matmul").count(), 1);
}

#[test]
fn half_floats_get_the_f32_gradient_rounded_once() {
    let others =
        ["div(x", "relu", "sigmoid", "silu", "soft", "gelu", "gather", "broadcast", "concat"];
    let is_one_op = |formula: &str| others.iter().any(|op| formula.starts_with(op));
    let named =
        [op_table::NORMS, &op_table::PRODUCTS[4..], &op_table::PRODUCTS[..2], op_table::WINDOWS];
    let cases = true_to_their_values().filter(|case| is_one_op(case.formula));
    // A log-sum-exp is in f32 whatever the operands are.
    let named = named.into_iter().flatten().filter(|case| !case.formula.contains("result=1"));
    for case in cases.chain(named) {
        let half = with_gradients(&case.graph(DType::BF16));
        let cast = |x: &Tensor, from: DType, to: DType| {
            if x.dtype() == from {
                Tensor::from_f64(to, x.shape(), &x.to_f64()).unwrap()
            } else {
                x.clone()
            }
        };
        let inputs = inputs_at(&half, &[]);
        let wide: Vec<_> = inputs.iter().map(|x| cast(x, DType::BF16, DType::F32)).collect();
        let expected = run(&with_gradients(&case.graph(DType::F32)), &wide);
        for (found, expected) in run(&half, &inputs).iter().zip(&expected) {
            let expected = cast(expected, DType::F32, DType::BF16);
            assert_eq!(found.to_f64(), expected.to_f64(), "{}", case.formula);
        }
    }
}

#[test]
fn the_signature_gains_gradients_of_floats_only() {
    let graph = parse(
        "graph g(x: f32[..., n], unused: f16[n], i: i64[2]) -> (y, best, again = y) {
           y = gather(x, i, axis=1)
           best = argmax(x)
         }",
    );
    let backward = differentiate(&graph, &["unused", "x"]).unwrap();
    let signature = backward.signature();
    assert_eq!(names(signature.inputs()), ["x", "unused", "i", "grad_y", "grad_again"]);
    assert_eq!(names(signature.outputs()), ["y", "best", "again", "grad_unused", "grad_x"]);

    let f32s = |shape: &[usize], values: &[f32]| Tensor::new(shape, values).unwrap();
    let unused = Tensor::zeros(DType::F16, &[3]).unwrap();
    let i = Tensor::new(&[2], &[-1i64, 2]).unwrap();
    let grad_y = f32s(&[1, 1, 2], &[1.0, 2.0]);
    let grad_again = f32s(&[1, 1, 2], &[10.0, 20.0]);
    let outputs =
        run(&backward, &[f32s(&[1, 1, 3], &[0.0; 3]), unused.clone(), i, grad_y, grad_again]);
    assert_eq!(outputs[3..], [unused, f32s(&[1, 1, 3], &[0.0, 0.0, 33.0])]);
}

#[test]
fn a_name_that_is_taken_gets_a_number() {
    let graph = parse("graph g(x: f32[n]) -> (y, y_2 = y) { y = exp(x) }");
    let twice = differentiate(&differentiate(&graph, &["x"]).unwrap(), &["x"]).unwrap();
    let signature = twice.to_string().parse::<Graph>().unwrap().signature();
    assert_eq!(
        names(signature.inputs()),
        ["x", "grad_y", "grad_y_2", "grad_y_3", "grad_y_2_2", "grad_grad_x"]
    );
    assert_eq!(names(signature.outputs()), ["y", "y_2", "grad_x", "grad_x_2"]);
}

#[test]
fn a_bad_request_says_what_to_ask_instead() {
    let graph = parse("graph g(weight: f32[n], i: i64[n]) -> (y) { y = gather(weight, i) }");
    let flipped = parse("graph g(x: f32[..., 2]) -> (y) { y = transpose(x, perm=[1, 0]) }");
    let cases: [(&Graph, &[&str], &str); 5] = [
        (
            &graph,
            &["wieght"],
            "there is no input `wieght`; the float inputs are [weight]; did you mean `weight`?",
        ),
        (&graph, &["i"], "input `i` is i64[n], and only floats have gradients"),
        (&graph, &["weight", "weight"], "`weight` is asked for twice"),
        (&graph, &[], "name an input to differentiate by"),
        (&flipped, &["x"], "`...` can only come first; give those axes names"),
    ];
    for (graph, wrt, expected) in cases {
        let Err(GraphError::Signature(message)) = differentiate(graph, wrt) else {
            panic!("{wrt:?}")
        };
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_strided_convolution_goes_back_as_its_two_gradients() {
    let graph = parse(
        "graph g(x: f32[n, 4, 9, 9], w: f32[6, 2, 3, 3]) -> (y) { y = conv(x, w, strides=[2, 2], groups=2) }",
    );
    let backward = with_gradients(&graph);
    assert_eq!(
        ["conv", "conv_transpose", "conv_filter_gradient", "unwindow", "reduce_sum"]
            .map(|op| count(&backward, op)),
        [1, 1, 1, 0, 0]
    );
}

#[test]
fn decomposed_ops_are_recognised_first_and_the_others_kept() {
    let graph = parse(
        "graph g(x: f64[a, b, n], w: f64[n], v: f64[n, 3]) -> (y, h) {
           h = max_pool(x, window=[1])
           unit = div(h, sqrt(add(reduce_mean(mul(h, h), axes=[2], keep=true), 0.01)))
           q = batch_norm(mul(unit, w))
           scores = matmul(transpose(q, perm=[0, 2, 1]), h)
           e = exp(sub(scores, reduce_max(scores, axes=[2], keep=true)))
           y = matmul(div(e, reduce_sum(e, axes=[2], keep=true)), v)
         }",
    );
    let backward = with_gradients(&graph);
    let found = ["max_pool", "rms_norm", "batch_norm", "attention"].map(|op| count(&backward, op));
    assert_eq!(found, [1; 4], "{backward}");
    assert_eq!(backward.signature().inputs()[..3], *graph.signature().inputs());
    assert_eq!(backward.signature().outputs()[..2], *graph.signature().outputs());
    assert!(matches!(backward.node(backward.outputs()[0].1).op, Op::Attention { .. }));
    assert_finite_differences(&graph, &backward, &inputs_at(&backward, &[]));
}
