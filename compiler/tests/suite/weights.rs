//! Constant weights: products of few rows with them, and how narrowly they are stored.

use opweld::{DType, Graph, Tensor};

use crate::harness::{
    artifact_bytes, check, compare, every_cpu, frozen, inputs, modules, on_every_cpu, parse,
};

/// A lookup and a product, whose weights are f32 that has been through `dtype`.
fn model(rows: &str, [depth, width]: [usize; 2], dtype: DType) -> Graph {
    let graph = parse(&format!(
        "graph g(tokens: i64[{rows}], table: f32[150, {depth}], w: f32[{depth}, {width}]) -> (y) {{
            y = relu(matmul(gather(table, tokens), w))
        }}"
    ));
    let through = |x: &Tensor, dtype| Tensor::from_f64(dtype, x.shape(), &x.to_f64()).unwrap();
    let given = inputs(&graph, &[1]);
    let [table, w] = [1, 2].map(|input| through(&through(&given[input], dtype), DType::F32));
    graph.with_constants(&[("table", &table), ("w", &w)]).unwrap()
}

#[test]
fn any_number_of_rows_and_panels() {
    for (sizes, dtype) in [([801, 233], DType::F32), ([130, 601], DType::BF16)] {
        let graph = model("m", sizes, dtype);
        let compiled = modules(&graph);
        for rows in 0..14 {
            compare(&graph, &compiled, &inputs(&graph, &[rows]));
        }
        for graph in ["1", "2", "5"].map(|rows| model(rows, sizes, dtype)) {
            compare(&graph, &modules(&graph), &inputs(&graph, &[]));
        }
    }
}

#[test]
fn only_weights_that_lose_nothing_are_narrowed() {
    let bytes_each = |rows, dtype| {
        let graph = model(rows, [1024, 384], dtype);
        on_every_cpu(|options| artifact_bytes(&graph, &options).len() / (1024 * (150 + 384)))
    };
    assert_eq!(bytes_each("m", DType::BF16), 2);
    assert_eq!(bytes_each("m", DType::F16), 4);
    // The table is narrow still.
    assert_eq!(bytes_each("64", DType::BF16), 3);
}

/// Some register tile of each target fits these widths, whatever it would waste on the rows.
#[test]
fn a_product_of_few_rows_stores_no_padding() {
    let text = "graph g(x: f32[m, k], w: f32[k, n]) -> (y) { y = matmul(x, w) }";
    for [rows, width] in [[4, 32], [8, 32], [4, 64], [6, 48]] {
        let (graph, _) = frozen(text, &[rows, 4096, width]);
        for (target, options) in every_cpu() {
            let stored = artifact_bytes(&graph, &options).len();
            assert!(stored < 4096 * width * 4 * 11 / 10, "{rows} by {width} for {target}");
        }
    }
}

#[test]
fn rows_of_bf16_are_summed_in_pairs_from_any_start() {
    let text = "graph g(x: bf16[k, 1], w: bf16[n, k + 1]) -> (y) { y = matmul(slice(w, axis=1, start=1, len=k), x) }";
    check(text, &[[0, 2], [1, 1], [127, 3], [128, 2], [4230, 5]]);
}
