//! Each skeleton against the interpreter, at sizes on both sides of every vector, tile and block.

mod products;

use opweld::Tensor;

use crate::harness::{check, check_static, compare, inputs, kinds, modules, parse};

const PAIRS: [[usize; 2]; 10] =
    [[0, 5], [5, 0], [1, 1], [3, 7], [2, 16], [5, 17], [70, 1], [33, 129], [2, 9000], [9, 64]];

#[test]
fn maps_with_broadcasts_and_views() {
    check(
        "graph g(x: f32[m, n], row: f32[n], column: f32[m, 1]) -> (y) { y = mul(add(x, row), column) }",
        &PAIRS,
    );
    check(
        "graph g(x: f32[m, n]) -> (y) { y = neg(reshape(transpose(x, perm=[1, 0]), shape=[m * n])) }",
        &PAIRS,
    );
    check(
        "graph g(x: f32[m, n]) -> (y) { y = slice(x, axis=1, start=n - 1, len=(n + 1) / 2, step=-2) }",
        &PAIRS,
    );
    check(
        "graph g(x: f32[m, n]) -> (y) { y = concat(x, abs(x), slice(x, axis=1, len=n / 3), axis=1) }",
        &PAIRS,
    );
    check(
        "graph g(x: f32[m, n]) -> (y) { y = add(x, cast(add(iota(len=n), size(of=m)), to=f32)) }",
        &PAIRS,
    );
    check(
        "graph g(x: f32[m, n]) -> (x, y, z = y, c) { y = exp(x)  c = constant(i8[2], [1, -2]) }",
        &PAIRS,
    );
}

#[test]
fn maps_of_narrow_results() {
    let text = "graph g(x: f16[m, n]) -> (y, z) { y = pad(sin(x), pads=[[1, 0], [2, 35]], mode=symmetric)  z = lt(y, 0) }";
    check(text, &[[1, 1], [3, 31], [2, 32], [5, 97]]);
}

#[test]
fn transposes_turned_in_registers() {
    for dtype in ["f32", "u8", "bf16", "i64"] {
        let text = format!(
            "graph g(x: {dtype}[b, m, n]) -> (y, z) {{ y = neg(transpose(x, perm=[0, 2, 1]))  z = gt(y, 0) }}"
        );
        check(&text, &[[2, 0, 3], [2, 3, 0], [1, 1, 1], [2, 65, 17], [3, 15, 130], [2, 64, 96]]);
    }
}

#[test]
fn results_larger_than_the_cache_are_streamed() {
    let text =
        "graph g(a: f32[m, 1], b: f32[n]) -> (y, z) { y = mul(a, b)  z = rms_norm(add(a, b)) }";
    let graph = parse(text);
    compare(&graph, &modules(&graph)[..1], &inputs(&graph, &[1540, 4096]));
}

#[test]
fn pads() {
    let sizes = [[1, 1], [2, 3], [5, 16], [3, 50]];
    for mode in ["constant", "reflect", "replicate", "circular", "symmetric"] {
        check(
            &format!(
                "graph g(x: f32[m, n]) -> (y) {{ y = pad(exp(x), pads=[[1, 4], [7, 2]], mode={mode}) }}"
            ),
            &sizes,
        );
        let cropping = format!(
            "graph g(x: i32[m, n]) -> (y) {{ y = pad(x, pads=[[2, -1], [-2, 5]], mode={mode}) }}"
        );
        check(&cropping, &sizes[1..]);
    }
    check(
        "graph g(x: f32[m, n], fill: f32[]) -> (y) { y = softmax(pad(x, fill, pads=[[1, 0], [2, 1]])) }",
        &PAIRS,
    );
}

#[test]
fn adjoints_of_pads_and_windows() {
    for mode in ["constant", "reflect", "replicate", "circular", "symmetric"] {
        let text = format!(
            "graph g(like: f32[m, n], a: f32[m + 5, n + 22], b: i32[m + 1, n + 3]) -> (y, z, t) {{
                y = unpad(exp(a), pads=[[1, 4], [20, 2]], mode={mode})
                z = unpad(b, pads=[[2, -1], [-2, 5]], mode={mode})
                t = transpose(unpad(a, pads=[[0, 0], [3, 2]], mode={mode}), perm=[1, 0]) }}"
        );
        check(&text, &[[2, 3], [5, 16], [9, 21], [7, 50]]);
    }
    let text = "graph g(like: f32[m, n], a: f32[m, n - 2, 3], b: f32[(m - 3) / 3 + 1, n, 2]) -> (y, z, t) {
        y = unwindow(a, axis=1, size=n)
        z = unwindow(b, axis=0, size=m, stride=3, dilation=2)
        t = unwindow(transpose(b, perm=[1, 0, 2]), axis=1, size=m, stride=3, dilation=2) }";
    check(text, &[[3, 3], [5, 16], [40, 21]]);
}

/// AVX2 takes two registers for eight of these, and the second lies past the end of `b`.
#[test]
fn a_masked_load_with_an_empty_half() {
    check_static(
        "graph g(x: i64[20, 4], b: i64[4]) -> (y) {
            y = softmax(cast(pad(add(b, x), pads=[[0, 1], [0, 0]]), to=f32)) }",
        [],
    );
}

#[test]
fn scatters() {
    let sizes = [[3, 0, 2], [3, 1, 1], [4, 5, 0], [7, 40, 19], [5, 32, 3]];
    for (update, dtype) in [("set", "bool"), ("add", "f32"), ("mul", "i32"), ("max", "f16")] {
        let text = format!(
            "graph g(x: {dtype}[v, d], ids: i32[n], u: {dtype}[n, d], across: {dtype}[d, v]) -> (y, z) {{
                y = scatter(x, ids, u, update={update})
                z = scatter(across, ids, transpose(u, perm=[1, 0]), axis=1, update={update}) }}"
        );
        check(&text, &sizes);
    }
}

#[test]
fn convolutions_and_pools_over_windows() {
    for (mode, stride) in [("constant", 1), ("reflect", 1), ("constant", 2)] {
        let positions = format!("((h - 1) / {stride} + 1) * ((n - 1) / {stride} + 1)");
        let text = format!(
            "graph g(x: f32[2, c, h, n], w: f32[9, 9 * c]) -> (y, peaks) {{
                padded = pad(x, pads=[[0, 0], [0, 0], [1, 1], [2, 2]], mode={mode})
                rows = window(padded, axis=2, len=3, stride={stride})
                patches = window(rows, axis=3, len=3, stride={stride}, dilation=2)
                columns = reshape(transpose(patches, perm=[0, 1, 4, 5, 2, 3]), shape=[2, 9 * c, {positions}])
                y = relu(matmul(w, columns))
                peaks = reduce_max(patches, axes=[4, 5])
            }}"
        );
        check(&text, &[[0, 2, 2], [1, 1, 1], [60, 3, 4], [2, 9, 37], [3, 14, 28]]);
    }
}

#[test]
fn gathers() {
    let sizes = [[3, 0, 2], [3, 1, 1], [4, 5, 0], [7, 40, 19], [5, 32, 3]];
    check(
        "graph g(w: f32[v, d], ids: i64[n, 2]) -> (y) { y = layer_norm(gather(w, ids)) }",
        &sizes,
    );
    check(
        "graph g(x: bf16[v, d], ids: i32[n]) -> (y) { y = gather(transpose(x, perm=[1, 0]), ids, axis=1) }",
        &sizes,
    );
}

#[test]
fn reductions() {
    for op in ["sum", "mean", "min", "max"] {
        let text = format!(
            "graph g(x: f32[m, n]) -> (a, b, c) {{ a = reduce_{op}(x, axes=[1])  b = reduce_{op}(x, axes=[0], keep=true)  c = reduce_{op}(abs(x)) }}"
        );
        check(&text, &PAIRS);
    }
    check(
        "graph g(x: i8[m, n]) -> (a, b) { a = reduce_prod(or(x, 1), axes=[1])  b = reduce_max(gt(x, 1), axes=[1]) }",
        &PAIRS,
    );
}

#[test]
fn long_sums_keep_their_accuracy() {
    // The emulator is too slow for the longer sums.
    let unit = if crate::harness::is_emulated() { 20_000 } else { 1_000_000 };
    let tenths = |count: usize, rest| format!("broadcast(x, shape=[{}{rest}])", count * unit);
    let cases = [
        (format!("reduce_mean({})", tenths(300, "")), 0.1),
        (
            format!(
                "reduce_mean(mul({}, cast(ge(iota(len=64), 0), to=f32)), axes=[0])",
                tenths(3, ", 64")
            ),
            0.1,
        ),
        (format!("matmul({}, {})", tenths(8, ""), tenths(8, ", 2")), 0.08 * unit as f64),
    ];
    for (sum, exact) in cases {
        let (_, module) =
            modules(&parse(&format!("graph g(x: f32[]) -> (y) {{ y = {sum} }}"))).remove(0);
        let found = module.run(&[&Tensor::new(&[], &[0.1f32]).unwrap()]).unwrap()[0].to_f64()[0];
        assert!((found / exact - 1.0).abs() < 5e-6, "{sum} is {found}");
    }
    check(
        "graph g(x: f32[m, k], w: f32[k, n]) -> (y) { y = matmul(x, w) }",
        &[[9, 12288, 2], [2, 16384, 3], [9, 40_000, 50]],
    );
}

#[test]
fn reductions_down_columns() {
    let variance = "graph g(x: f32[b, m, n], mask: f32[b, m, 1]) -> (y) {
        t = transpose(mul(x, mask), perm=[0, 2, 1])
        y = sqrt(reduce_mean(pow(sub(t, reduce_mean(t, axes=[2], keep=true)), 2), axes=[2])) }";
    check(variance, &[[2, 0, 3], [0, 2, 3], [1, 1, 1], [3, 65, 300], [2, 200, 17], [3, 70, 96]]);
    assert_eq!(kinds(&parse(variance)), ["column"]);
}

#[test]
fn a_value_kept_along_the_row_and_also_read_across_it() {
    let text = "graph g(x: f32[n, n], t: f32[n, n]) -> (y) {
        e = exp(t)
        y = add(rms_norm(rms_norm(x, e), e), transpose(e, perm=[1, 0])) }";
    check(text, &[[5], [32]]);
}

#[test]
fn a_row_statistic_that_is_broadcast_beyond_its_rows() {
    let text = "graph g(x: f32[m, n], many: f32[3, m, n]) -> (y) {
        y = sub(many, reduce_max(x, axes=[1], keep=true)) }";
    check(text, &PAIRS[2..]);
    check(
        "graph g(x: f32[m, 1], v: f32[n]) -> (y) { y = broadcast(reduce_sum(x, axes=[1]), shape=[n, m]) }",
        &PAIRS,
    );
}

#[test]
fn long_chains_of_views() {
    let shuffle =
        |inner, _| format!("reshape(transpose(relu({inner}), perm=[1, 0]), shape=[6, 10])");
    check(
        &format!(
            "graph g(x: f32[6, 10]) -> (y) {{ y = {} }}",
            (0..18).fold("x".to_owned(), shuffle)
        ),
        &[[]],
    );
    let parts = "x, neg(x), slice(x, axis=1, len=0), ".repeat(4);
    check(
        &format!(
            "graph g(x: f32[m, n]) -> (y, z) {{ y = concat({parts} axis=1)  z = concat(x, x, x, axis=0) }}"
        ),
        &PAIRS,
    );
}

#[test]
fn norms() {
    check(
        "graph g(x: f32[m, n], r: f32[m, n], w: f32[n]) -> (y, h) { h = add(x, r)  y = rms_norm(h, w) }",
        &PAIRS,
    );
    check(
        "graph g(x: bf16[..., n], w: f32[n], wb: f32[n]) -> (y) { y = layer_norm(x, w, wb) }",
        &PAIRS,
    );
    check("graph g(x: f64[m, n]) -> (y, z) { y = softmax(x)  z = softmax(x, axis=0) }", &PAIRS);
    let statistics = "graph g(x: f32[m, n]) -> (y, mean) { mean = reduce_mean(x, axes=[1], keep=true)  y = sub(x, mean) }";
    check(statistics, &PAIRS);
    let groups = "graph g(x: f32[b, 6, n], w: f32[6, 1]) -> (y) {
        y = silu(mul(reshape(layer_norm(reshape(x, shape=[b, 2, 3 * n])), shape=[b, 6, n]), w)) }";
    check(groups, &PAIRS);
}

#[test]
fn casts_and_integer_ops_at_their_extremes() {
    let dtypes =
        ["bool", "u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64", "f16", "bf16", "f32", "f64"];
    let edges = [
        f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        -0.0,
        0.5,
        -1.0,
        -1.5,
        3.0,
        7.0,
        255.5,
        65519.0,
        65520.0,
        3e9,
        -3e9,
        1e19,
        1e-7,
        1.00390625,
    ];
    for from in dtypes {
        let mut ops: Vec<_> = dtypes.iter().map(|to| format!("cast(a, to={to})")).collect();
        ops.extend(["min", "max", "lt", "ge", "ne"].map(|op| format!("{op}(a, b)")));
        ops.extend(
            [
                &*format!("div(a, add(b, cast(eq(b, 0), to={from})))"),
                "mul(a, b)",
                "abs(a)",
                "neg(a)",
            ]
            .map(String::from)
            .into_iter()
            .filter(|_| from != "bool"),
        );
        if from.contains('f') {
            ops.push("div(a, b)".into());
        }
        let body: String =
            ops.iter().enumerate().map(|(number, op)| format!("y{number} = {op} ")).collect();
        let outputs: String = (0..ops.len()).map(|number| format!("y{number}, ")).collect();
        let graph =
            parse(&format!("graph g(a: {from}[17], b: {from}[17, 1]) -> ({outputs}) {{ {body} }}"));
        let inputs = [&[17][..], &[17, 1]]
            .map(|shape| Tensor::from_f64(from.parse().unwrap(), shape, &edges).unwrap());
        let expected = opweld::interpret(&graph, &[&inputs[0], &inputs[1]]).unwrap();
        for (variant, module) in &modules(&graph)[..2] {
            for ((found, expected), op) in
                module.run(&[&inputs[0], &inputs[1]]).unwrap().iter().zip(&expected).zip(&ops)
            {
                let exact =
                    |tensor: &Tensor| format!("{:?} {:?}", tensor.to_f64(), tensor.to_i128());
                assert_eq!(exact(found), exact(expected), "{op} of {from} on {variant}");
            }
        }
    }
}

#[test]
fn entries_that_repeat_along_the_lanes() {
    for (times, skipped) in [(2, 0), (2, 1), (4, 3), (8, 0), (3, 0)] {
        let text = format!(
            "graph g(x: f32[m, n], h: bf16[m, n]) -> (y) {{
                both = reshape(add(x, cast(h, to=f32)), shape=[m, n, 1])
                wide = reshape(broadcast(both, shape=[m, n, {times}]), shape=[m, {times} * n])
                y = pad(wide, pads=[[0, 0], [{skipped}, 0]])
            }}"
        );
        check(&text, &[[1, 1], [3, 7], [2, 40]]);
        check_static(&text, [3, 28]);
    }
}

#[test]
fn a_last_vector_of_one_narrow_element_stores_no_more() {
    for body in ["softmax(cast(x, to=bf16))", "cast(x, to=u8)", "cast(argmax(x, axis=0), to=i32)"] {
        let text = format!("graph g(x: f32[m, n]) -> (y) {{ y = {body} }}");
        for sizes in [[1, 1], [3, 17], [1, 33]] {
            check_static(&text, sizes);
        }
    }
}
