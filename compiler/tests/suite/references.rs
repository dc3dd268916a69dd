//! What the check of a kernel lets pass, and what it does not.

use opweld::{Graph, Reference, Tensor, interpret};

use crate::harness::{inputs, parse};

/// Whether `other` passes for `right`, with `x` moved by `mean`.
fn passes(right: &str, other: &str, mean: f64) -> bool {
    let graph = |body| -> Graph {
        parse(&format!("graph g(x: f32[40, 64], w: f32[64, 48]) -> (y) {{ {body} }}"))
    };
    let right = graph(right);
    let other = graph(other);
    let [x, w] = &inputs(&right, &[])[..] else { unreachable!() };
    let moved: Vec<_> = x.to_f64().iter().map(|x| x + mean).collect();
    let given = [&Tensor::from_f64(x.dtype(), x.shape(), &moved).unwrap(), w];
    let found = interpret(&other, &given).unwrap();
    Reference::new(&right, &given).unwrap().difference(&found).unwrap().is_none()
}

#[test]
fn a_sum_may_flip_a_rounding_but_not_drop_it() {
    let halves = "add(matmul(slice(x, axis=1, len=32), slice(w, axis=0, len=32)),
        matmul(slice(x, axis=1, start=32, len=32), slice(w, axis=0, start=32, len=32)))";
    for to in ["bf16", "f16"] {
        let rounded = |sum| format!("y = cast(cast({sum}, to={to}), to=f32)");
        assert!(passes(&rounded("matmul(x, w)"), &rounded(halves), 0.0), "{to}");
        assert!(!passes(&rounded("matmul(x, w)"), "y = matmul(x, w)", 0.0), "{to}");
    }
    assert!(!passes("y = matmul(x, w)", "y = mul(matmul(x, w), 1.00003)", 0.0));
}

#[test]
fn cancellation_excuses_only_what_it_must() {
    let centred = "c = sub(x, reduce_mean(x, axes=[1], keep=true))";
    let variance = format!("{centred}  y = reduce_mean(mul(c, c), axes=[1])");
    let naive =
        "m = reduce_mean(x, axes=[1])  y = sub(reduce_mean(mul(x, x), axes=[1]), mul(m, m))";
    assert!(!passes(&variance, naive, 1000.0));
    assert!(passes(
        &format!("{centred}  y = reduce_sum(c, axes=[1])"),
        "y = mul(reduce_sum(x, axes=[1]), 0)",
        0.0
    ));
}
