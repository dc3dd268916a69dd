//! `argsort`, whole and for the first few.

use opweld::{Options, Target, Tensor};

use crate::fences::call_fenced;
use crate::harness::{check, compare, inputs, module, modules, parse};

#[test]
fn equal_entries_keep_their_order_and_nan_is_greatest() {
    let graph = parse(
        "graph g(x: f32[n]) -> (up, down) {
            up = argsort(x, axis=0)
            down = argsort(x, axis=0, descending=true, len=5)
        }",
    );
    let x = [0.0, -f32::NAN, 2.0, -0.0, f32::NEG_INFINITY, 2.0, f32::INFINITY];
    for (name, module) in modules(&graph) {
        let found = call_fenced(&module, &[Tensor::new(&[7], &x).unwrap()], true).unwrap();
        assert_eq!(found[0].to_i128(), [4, 0, 3, 2, 5, 6, 1], "on {name}");
        assert_eq!(found[1].to_i128(), [1, 6, 2, 5, 0], "on {name}");
    }
}

#[test]
fn any_axis_and_dtype_is_sorted() {
    for dtype in ["f32", "f64", "bf16", "i64", "i8", "u16", "bool"] {
        let text = format!(
            "graph g(x: {dtype}[a, n, b]) -> (y, z) {{
                y = argsort(x, axis=1)
                z = argsort(x, axis=2, descending=true, len=min(b, 3))
            }}"
        );
        check(&text, &[[0, 3, 2], [2, 0, 1], [1, 1, 700], [3, 131, 5]]);
    }
}

#[test]
#[cfg_attr(not(all(feature = "llvm", feature = "cuda")), ignore = "needs the CUDA target")]
fn a_gpu_sorts_columns_longer_than_its_block() {
    let graph = parse(
        "graph g(x: f32[n, b]) -> (y) { y = argsort(round(mul(x, 9)), axis=0, descending=true, len=n / 2) }",
    );
    let gpu = [("a GPU".to_owned(), module(&graph, Options::default().target(Target::Sm90)))];
    for sizes in [[0, 2], [2, 1], [777, 2]] {
        compare(&graph, &gpu, &inputs(&graph, &sizes));
    }
}
