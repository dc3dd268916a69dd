//! A bad index or a divisor of zero fails the call, in the name of its op, and nothing else does.

use itertools::Itertools;
use opweld::{Graph, Module, Tensor, interpret};

use crate::harness::{compare, inputs, modules, parse};

/// The CPU's modules, and the emulated GPU's if the build has it.
fn everywhere(graph: &Graph) -> Vec<(String, Module)> {
    let mut all = modules(graph);
    if cfg!(all(feature = "llvm", feature = "cuda")) {
        let options = opweld::Options::default().target(opweld::Target::Sm90);
        all.push(("a GPU".into(), crate::harness::module(graph, options)));
    }
    all
}

fn assert_fails(graph: &Graph, modules: &[(String, Module)], inputs: &[Tensor], message: &str) {
    let inputs = inputs.iter().collect_vec();
    assert_eq!(interpret(graph, &inputs).unwrap_err().to_string(), message);
    for (variant, module) in modules {
        let error = module.run(&inputs).err().map(|error| error.to_string());
        assert_eq!(error.as_deref(), Some(message), "on {variant} for\n{graph}");
    }
}

fn indices(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

fn out_of_range(node: &str, index: i64, least: i64, len: i64) -> String {
    format!(
        "`{node}`: the index {index} is out of range; the axis has {len} entries, so an index must be at least {least} and below {len}"
    )
}

#[test]
fn an_index_error_names_its_op_its_index_and_its_bound() {
    // The two norms are siblings that each have the first gather, and the last two ops are alike.
    let graph = parse(
        "graph g(a: f32[5, 8], b: f32[7, 8], i: i64[n], j: i64[n], k: i64[n], l: i64[n]) -> (y, z, u, v) {
            first = gather(a, i)
            second = gather(b, j)
            y = rms_norm(first)
            z = layer_norm(add(first, second))
            u = scatter(b, k, 1.5)
            v = scatter(b, l, 1.5)
        }",
    );
    let modules = everywhere(&graph);
    let good = inputs(&graph, &[3]);
    let with = |changes: &[(usize, i64)]| {
        let mut inputs = good.clone();
        for &(input, index) in changes.iter() {
            inputs[input] = indices(&[0, index, 1]);
        }
        inputs
    };
    assert_fails(&graph, &modules, &with(&[(2, 5)]), &out_of_range("first", 5, -5, 5));
    assert_fails(&graph, &modules, &with(&[(3, -8)]), &out_of_range("second", -8, -7, 7));
    assert_fails(&graph, &modules, &with(&[(4, 1 << 40)]), &out_of_range("u", 1 << 40, -7, 7));
    assert_fails(&graph, &modules, &with(&[(5, i64::MIN)]), &out_of_range("v", i64::MIN, -7, 7));
    assert_fails(&graph, &modules, &with(&[(2, 6), (3, 9)]), &out_of_range("first", 6, -5, 5));
    // A fault leaves nothing behind.
    compare(&graph, &modules, &good);
}

#[test]
fn an_unsigned_index_does_not_count_from_the_end() {
    let graph = parse("graph g(a: f32[5], i: i64[n]) -> (y) { y = gather(a, cast(i, to=u64)) }");
    let inputs = [inputs(&graph, &[1]).remove(0), indices(&[-1])];
    assert_fails(&graph, &everywhere(&graph), &inputs, &out_of_range("y", -1, 0, 5));
}

#[test]
fn the_index_that_is_reported_does_not_depend_on_the_threads() {
    let graph = parse("graph g(a: f32[5], i: i64[n]) -> (y) { y = gather(a, i) }");
    let mut values = vec![0; 200_000];
    (values[3], values[70_001], values[199_999]) = (8, 11, 9);
    let inputs = [inputs(&graph, &[1]).remove(0), indices(&values)];
    for threads in [1, 3] {
        let modules = modules(&graph).into_iter();
        let modules = modules.map(|(name, module)| (name, module.with_threads(threads)));
        assert_fails(&graph, &modules.collect_vec(), &inputs, &out_of_range("y", 11, -5, 5));
    }
}

/// Each skeleton loads zeros beyond its edges, which must not be taken for divisors.
#[test]
fn a_divisor_of_zero_is_found_wherever_the_division_is_fused() {
    let uses = [
        "q",
        "transpose(q, perm=[1, 0])",
        "pad(q, pads=[[1, 2], [3, 1]])",
        "pad(q, pads=[[1, 2], [3, 1]], mode=reflect)",
        "concat(q, a, q, axis=1)",
        "reduce_sum(q, axes=[1])",
        "reduce_max(q, axes=[0])",
        "cumsum(q)",
        "cumsum(q, axis=0)",
        "matmul(q, transpose(a, perm=[1, 0]))",
        "matmul(a, transpose(q, perm=[1, 0]))",
        "layer_norm(f)",
        "softmax(f, axis=0)",
        "attention(f, f, f)",
        "add(matmul(transpose(matmul(g, transpose(g, perm=[1, 0])), perm=[1, 0]), g), f)",
        "max_pool(pad(q, pads=[[1, 1], [1, 1]]), window=[3, 3])",
        "conv(pad(reshape(f, shape=[1, 1, m, n]), pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), broadcast(0.5, shape=[4, 1, 3, 3]))",
        "scatter(a, iota(len=m), q, update=add)",
        "quantize(f, format=mxfp8, part=scales)",
    ];
    for (number, formula) in uses.into_iter().enumerate() {
        let op = ["div", "rem"][number % 2];
        let graph = parse(&format!(
            "graph g(a: i32[m, n], b: i32[m, n]) -> (y) {{
                q = {op}(a, b) f = cast(q, to=f32) g = cast(a, to=f32) y = {formula}
            }}"
        ));
        let modules = everywhere(&graph);
        for [m, n] in [[5, 7], [9, 37]] {
            let mut divisors = (0..m * n).map(|index| [1, -2, 3][index % 3]).collect_vec();
            let mut inputs = inputs(&graph, &[m, n]);
            inputs[1] = Tensor::new::<i32>(&[m, n], &divisors).unwrap();
            compare(&graph, &modules, &inputs);
            divisors[m * n - 1] = 0;
            inputs[1] = Tensor::new(&[m, n], &divisors).unwrap();
            let message = "`q`: integer division by zero; give it divisors other than 0";
            assert_fails(&graph, &modules, &inputs, message);
        }
    }
}

/// Nor must what a tile holds beyond the edges of its result.
#[test]
fn a_sum_may_be_a_divisor() {
    let sums = [
        "matmul(ones, transpose(ones, perm=[1, 0]))",
        "reduce_sum(ones, axes=[0])",
        "reduce_sum(ones, axes=[1])",
        "cumsum(ones)",
    ];
    for sum in sums {
        let graph = parse(&format!(
            "graph g(a: i32[m, n]) -> (y) {{ ones = max(abs(a), 1) y = div(1000, {sum}) }}"
        ));
        let modules = everywhere(&graph);
        for sizes in [[1, 1], [5, 7], [35, 37]] {
            compare(&graph, &modules, &inputs(&graph, &sizes));
        }
    }
}

#[test]
fn a_constant_divisor_of_zero_fails_only_a_call_that_divides() {
    let graph = parse("graph g(a: i64[n]) -> (y) { y = div(a, 0) }");
    let modules = everywhere(&graph);
    compare(&graph, &modules, &[indices(&[])]);
    let message = "`y`: integer division by zero; give it divisors other than 0";
    assert_fails(&graph, &modules, &[indices(&[4])], message);
}
