//! Tensors past 2^31 and 2^32 elements, against closed forms. `make test-large` runs them.

use opweld::{DType, Graph, Options, RunError, Tensor, differentiate};

use crate::harness::{assert_close, module, parse};

fn run(graph: &Graph, inputs: &[&Tensor]) -> Vec<Tensor> {
    module(graph, Options::default()).run(inputs).unwrap()
}

fn vector(dtype: DType, shape: &[usize], entry: impl Fn(usize) -> usize) -> Tensor {
    let entries: Vec<_> = (0..shape.iter().product()).map(|i| entry(i) as f64).collect();
    Tensor::from_f64(dtype, shape, &entries).unwrap()
}

/// Rows repeat with a period that divides no power of two, so an offset that wraps reads another.
const PERIOD: usize = 7;

fn periodic(
    dtype: DType,
    rows: usize,
    len: usize,
    entry: impl Fn(usize, usize) -> usize,
) -> Tensor {
    let period = vector(dtype, &[PERIOD, len], |i| entry(i / len, i % len));
    let fill = |bytes: &mut [u8]| {
        for part in bytes.chunks_mut(period.bytes().len()) {
            part.copy_from_slice(&period.bytes()[..part.len()]);
        }
    };
    Tensor::filled(dtype, &[rows, len], fill).unwrap()
}

fn assert_periodic(found: &Tensor, len: usize, entry: impl Fn(usize, usize) -> usize) {
    let period = periodic(found.dtype(), PERIOD, len, entry);
    let wrong = found
        .bytes()
        .chunks(period.bytes().len())
        .position(|part| part != &period.bytes()[..part.len()]);
    assert_eq!(wrong, None, "that period of the rows of {found:?}");
}

#[test]
#[ignore = "takes 4 GB; run `make test-large`"]
fn a_gemv_with_over_2_to_the_31_weights() {
    let m = 65_537;
    let n = 32_768;
    let w = periodic(DType::F16, m, n, |row, column| row + column % 3);
    let ends = |len: usize| {
        vector(DType::F16, &[len], |i| usize::from(i == 0) + 10 * usize::from(i == len - 1))
    };
    let graph = parse(
        "graph g(w: f16[m, n], u: f16[n], v: f16[m]) -> (y, z) { y = matmul(w, u)  z = matmul(v, w) }",
    );
    let found = run(&graph, &[&w, &ends(n), &ends(m)]);
    assert_eq!(found[0], vector(DType::F16, &[m], |row| 11 * (row % PERIOD) + 10 * ((n - 1) % 3)));
    assert_eq!(
        found[1],
        vector(DType::F16, &[n], |column| 11 * (column % 3) + 10 * ((m - 1) % PERIOD))
    );
}

#[test]
#[ignore = "takes 4 GB; run `make test-large`"]
fn a_batched_gemv_with_over_2_to_the_31_results() {
    let batch = 65_537;
    let len = 32_769;
    let vectors = periodic(DType::F16, batch, 2, |row, column| if column == 0 { row } else { 1 });
    let matrix = vector(DType::F16, &[len, 2], |i| if i % 2 == 0 { 16 } else { i / 2 % 11 });
    for product in [
        "matmul(w, reshape(v, shape=[b, 2, 1]))",
        "matmul(reshape(v, shape=[b, 1, 2]), transpose(w, perm=[1, 0]))",
    ] {
        let graph =
            parse(&format!("graph g(v: f16[b, 2], w: f16[n, 2]) -> (y) {{ y = {product} }}"));
        let found = run(&graph, &[&vectors, &matrix]).remove(0);
        assert_eq!(found.count(), batch * len);
        assert_periodic(&found, len, |row, column| 16 * row + column % 11);
    }
}

#[test]
#[ignore = "takes 9 GB; run `make test-large`"]
fn a_pad_and_sums_of_over_2_to_the_32_elements() {
    let m = 65_541;
    let n = 65_536;
    let x = periodic(DType::U8, m, n, |row, column| row + column % 5);
    let graph = parse(
        "graph g(x: u8[m, n]) -> (y, along, across) {
            y = pad(x, pads=[[0, 0], [2, 1]], mode=circular)
            along = reduce_max(x, axes=[1])  across = reduce_sum(cast(x, to=i64), axes=[0]) }",
    );
    let found = run(&graph, &[&x]);
    assert_periodic(&found[0], n + 3, |row, column| row + (column + n - 2) % n % 5);
    assert_periodic(&found[1], 1, |row, _| row + 4);
    assert_eq!(found[2], vector(DType::I64, &[n], |column| m / PERIOD * 21 + m * (column % 5)));
}

#[test]
#[ignore = "takes a minute; run `make test-large`"]
fn a_norm_gradient_over_2_to_the_31_rows_and_two() {
    // Every row normalises to (-1, 1). The last counts 2^31 times, so neither it nor the rest can be lost.
    let graph = parse(
        "graph g(x: f32[2], w: f32[2], b: f32[2]) -> (y) {
            last = reshape(eq(iota(len=2147483650), 2147483649), shape=[2147483650, 1])
            rows = layer_norm(broadcast(x, shape=[2147483650, 2]), w, b, eps=0)
            y = reduce_sum(mul(rows, select(last, 2147483648, 1))) }",
    );
    let pair = |a: f64, b: f64| Tensor::from_f64(DType::F32, &[2], &[a, b]).unwrap();
    let inputs =
        [&pair(3.0, 5.0), &pair(1.0, 2.0), &pair(0.0, 0.5), &Tensor::new(&[], &[1f32]).unwrap()];
    let found = run(&differentiate(&graph, &["w", "b"]).unwrap(), &inputs);
    let rows = 2f64.powi(32) + 1.0;
    let expected = [Tensor::scalar(DType::F32, 1.5 * rows), pair(-rows, rows), pair(rows, rows)];
    for (found, expected) in found.iter().zip(&expected) {
        assert_close(found, expected, &String::new);
    }
}

#[test]
fn an_allocation_that_cannot_succeed_is_an_error() {
    let results = [
        "broadcast(x, shape=[n, n, n])",
        "softmax(matmul(broadcast(x, shape=[n, n, n]), broadcast(x, shape=[n, n])))",
    ];
    let x = Tensor::zeros(DType::F32, &[1 << 16]).unwrap();
    for (result, wrapper) in results.into_iter().zip(["neg", "reduce_max"]) {
        let graph = parse(&format!("graph g(x: f32[n]) -> (y) {{ y = {wrapper}({result}) }}"));
        for outcome in
            [module(&graph, Options::default()).run(&[&x]), opweld::interpret(&graph, &[&x])]
        {
            assert!(matches!(outcome, Err(RunError::Memory(_))), "{outcome:?}");
        }
    }
}
