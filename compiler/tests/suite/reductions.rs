//! Reductions over any axes, split and shared with their siblings, against the interpreter.

use opweld::{DType, Options, Tensor};

use crate::harness::{
    assert_close, check, compare, every_cpu, inputs, kinds, module, modules, parse,
};

/// A norm over `axes` and its gradients, spelled out, with parameters that are summed over `across`.
fn norm_backward(shape: &str, parameters: &str, axes: &str, across: &str) -> String {
    format!(
        "graph g(x: f32[{shape}], dy: f32[{shape}], w: f32[{parameters}]) -> (y, dx, dw, db) {{
            c = sub(x, reduce_mean(x, axes=[{axes}], keep=true))
            r = div(1, sqrt(add(reduce_mean(mul(c, c), axes=[{axes}], keep=true), 0.1)))
            h = mul(c, r)  y = mul(h, w)  g = mul(dy, w)
            slope = mul(mul(r, r), reduce_mean(mul(g, c), axes=[{axes}], keep=true))
            dx = mul(r, sub(sub(g, reduce_mean(g, axes=[{axes}], keep=true)), mul(c, slope)))
            dw = reduce_sum(mul(dy, h), axes=[{across}])  db = reduce_sum(dy, axes=[{across}]) }}"
    )
}

#[test]
fn one_kernel_goes_along_the_rows_and_sums_across_them() {
    let text = norm_backward("m, n", "n", "1", "0");
    check(&text, &[[0, 5], [5, 0], [1, 1], [3, 7], [9, 4100], [70, 1], [33_000, 3], [333, 128]]);
    assert_eq!(kinds(&parse(&text)), ["row", "column"]);
}

#[test]
fn a_map_joins_the_sums_down_its_columns() {
    let text = "graph g(x: f32[m, 40], w: f32[40]) -> (y, z) { y = mul(x, w)  z = reduce_sum(abs(x), axes=[0]) }";
    check(text, &[[0], [1], [409], [410], [5000]]);
    assert_eq!(kinds(&parse(text)), ["row", "column"]);
}

#[test]
fn rows_of_several_runs() {
    let text = norm_backward("b, c, n", "c, 1", "0, 2", "0, 2");
    check(
        &text,
        &[[0, 2, 5], [2, 0, 5], [2, 3, 0], [1, 1, 1], [3, 2, 17], [2, 2, 4100], [5, 7, 49]],
    );
    assert_eq!(kinds(&parse(&text)), ["row"]);
}

#[test]
fn parts_of_rows() {
    let text = norm_backward("b, 3, c, n", "3, c, 1", "2, 3", "0, 3");
    check(
        &text,
        &[[0, 2, 5], [2, 0, 5], [2, 3, 0], [1, 1, 1], [3, 2, 17], [2, 2, 4100], [4, 8, 400]],
    );
    assert_eq!(kinds(&parse(&text)), ["row", "column"]);
}

#[test]
fn groups_of_columns() {
    for group in [1, 3, 8] {
        let text =
            norm_backward(&format!("b, n, k, {group}"), &format!("k, {group}"), "1, 3", "0, 1");
        check(
            &text,
            &[[0, 2, 5], [2, 0, 5], [2, 3, 0], [1, 1, 1], [3, 9, 17], [1, 70, 600], [2, 600, 32]],
        );
        assert_eq!(kinds(&parse(&text)), ["column", "column"]);
    }
    assert_eq!(
        kinds(&parse(&norm_backward("1, 4096, 32, 8", "32, 8", "1, 3", "0, 1"))),
        ["column"]
    );
    let any_width =
        "graph g(x: f32[b, n, k], w: f32[k]) -> (y) { y = group_norm(x, w, groups=4, axis=2) }";
    check(any_width, &[[2, 3, 0], [2, 9, 12], [3, 5, 700]]);
}

#[test]
fn columns_are_split_among_threads() {
    let text = norm_backward("m, n", "n", "0", "0");
    check(&text, &[[0, 5], [5, 0], [1, 1], [3, 7], [9, 1100], [20_000, 1], [129, 130], [1000, 48]]);
    for (target, options) in every_cpu() {
        let launches = opweld::explain(&parse(&text), &options).unwrap().launches;
        let with =
            |name: &str| launches.iter().rposition(|launch| launch.results.contains(&name.into()));
        assert_eq!(with("y").unwrap(), with("dx").unwrap(), "{target}");
    }
}

#[test]
fn the_mean_and_the_variance_of_columns_take_one_pass() {
    let text = "graph g(x: f32[m, n]) -> (y) { y = batch_norm(x) }";
    check(text, &[[0, 5], [5, 0], [1, 1], [9, 1100], [20_000, 1], [129, 130], [1000, 48]]);
    for (target, options) in every_cpu() {
        let fused = opweld::emit(&parse(text), &options, opweld::Stage::Fused).unwrap();
        assert_eq!(fused.matches("x: f32[m, n]").count(), 2, "{target}: {fused}");
    }
}

#[test]
fn a_split_variance_survives_a_huge_mean() {
    let graph = parse(
        "graph g(x: f32[m, 2]) -> (y) { y = running_variance(x, 0, momentum=1, biased=true) }",
    );
    // Both columns have a variance of 5/4. The second also steps by 8 half-way, adding 16.
    let value = |row: usize| 1e4 + (row % 4) as f64;
    let values: Vec<_> =
        (0..40_000).flat_map(|row| [value(row), value(row) + (row / 20_000 * 8) as f64]).collect();
    let x = Tensor::from_f64(DType::F32, &[40_000, 2], &values).unwrap();
    let found = module(&graph, Options::default()).run(&[&x]).unwrap();
    assert_close(&found[0], &Tensor::new(&[2], &[1.25f32, 17.25]).unwrap(), &String::new);
}

#[test]
fn an_infinite_factor_keeps_its_sign_in_a_split_sum() {
    let graph = parse(
        "graph g(x: f32[m, 2], f: f32[m, 2]) -> (y) {
        y = reduce_sum(mul(f, sub(x, reduce_mean(x, axes=[0], keep=true))), axes=[0]) }",
    );
    // The last rows lie above the mean of all, and this one below that of its neighbours.
    let matrix = |entry: fn(usize) -> f64| {
        Tensor::from_f64(
            DType::F32,
            &[40_000, 2],
            &(0..80_000).map(|i| entry(i / 2)).collect::<Vec<_>>(),
        )
        .unwrap()
    };
    let x = matrix(|row| row as f64);
    let f = matrix(|row| if row == 33_000 { f64::INFINITY } else { 1.0 });
    assert_eq!(
        module(&graph, Options::default()).run(&[&x, &f]).unwrap()[0].to_f64(),
        [f64::INFINITY; 2]
    );
}

#[test]
fn empty_tensors_take_no_time_however_long_their_other_axes() {
    const LONG: usize = 4_000_000_000_000;
    let cases = [
        ("layer_norm(x)", [LONG, 1, 0]),
        ("batch_norm(x)", [0, LONG, 1]),
        ("cumsum(x)", [LONG, 1, 0]),
        ("reduce_sum(x, axes=[0, 2])", [LONG, 5, 0]),
        ("reduce_sum(x, axes=[0, 1])", [0, LONG, 5]),
        ("reduce_sum(layer_norm(x))", [LONG, 1, 0]),
        ("reduce_sum(slice(x, axis=2, len=c / 8), axes=[0, 2])", [LONG, 5, 0]),
    ];
    for (op, shape) in cases {
        let graph = parse(&format!("graph g(x: f32[a, b, c]) -> (y) {{ y = {op} }}"));
        let found = module(&graph, Options::default())
            .run(&[&Tensor::zeros(DType::F32, &shape).unwrap()])
            .unwrap();
        assert!(found[0].to_f64().iter().all(|&sum| sum == 0.0), "{op}");
    }
}

#[test]
fn results_do_not_depend_on_the_threads() {
    for (axes, across) in [("1", "0"), ("0", "0")] {
        let graph = parse(&norm_backward("m, n", "n", axes, across));
        let inputs = inputs(&graph, &[3000, 70]);
        let [one, many] = [1, 7].map(|threads| {
            module(&graph, Options::default())
                .with_threads(threads)
                .run(&inputs.iter().collect::<Vec<_>>())
                .unwrap()
        });
        assert_eq!(one, many);
    }
}

#[test]
fn a_pad_joins_the_norm_before_it() {
    for mode in ["constant", "reflect"] {
        let text = format!(
            "graph g(x: f32[b, 4, m, n], w: f32[4]) -> (y) {{
                y = pad(silu(group_norm(x, w, groups=2)), pads=[[0, 0], [0, 0], [1, 2], [3, -1]], mode={mode}) }}"
        );
        check(&text, &[[0, 2, 2], [1, 1, 1], [2, 3, 40], [3, 17, 16]]);
        assert_eq!(kinds(&parse(&text)), ["row"]);
    }
}

#[test]
fn large_results_are_streamed_however_their_rows_are_aligned() {
    // In f64, fewer elements are enough.
    let text = "graph g(a: f32[m, 1], b: f32[n], big: f64[]) -> (y, padded, z) {
        x = add(a, b)  y = rms_norm(x)  z = mul(cast(x, to=f64), big)
        padded = cast(pad(x, pads=[[0, 0], [1, 1]], mode=reflect), to=f64) }";
    let graph = parse(text);
    let module = &modules(&graph)[..1];
    for sizes in [[450_000, 5], [3100, 1023]] {
        compare(&graph, module, &inputs(&graph, &sizes));
    }
}

#[test]
fn scans() {
    for (dtype, reverse) in [("f32", false), ("f32", true), ("i8", true), ("bf16", false)] {
        let text = format!(
            "graph g(x: {dtype}[m, n]) -> (y, z) {{
                y = neg(cumsum(abs(x), reverse={reverse}))  z = cumsum(x, axis=0, reverse={reverse}) }}"
        );
        check(&text, &[[0, 5], [5, 0], [1, 1], [70, 1], [3, 600], [33, 17]]);
    }
}

#[test]
fn a_window_of_symbolic_size() {
    check(
        "graph g(x: f32[2, n], like: f32[k]) -> (y) { y = max_pool(x, window=[k], dilations=[2]) }",
        &[[1, 1], [40, 3]],
    );
}

#[test]
fn positions_of_extremes() {
    let text = "graph g(x: i8[m, n]) -> (a, b, c) { a = argmax(x)  b = argmin(x, axis=0)  c = argmax(x, last=true, keep=true) }";
    check(text, &[[1, 1], [70, 1], [3, 600], [33, 17]]);
}

#[test]
fn a_large_launch_has_work_for_a_server() {
    let norm = parse("graph g(x: f32[m, 1024], g: f32[1024]) -> (y) { y = layer_norm(x, g) }");
    let cases = [
        (parse("graph g(x: f32[n]) -> (y) { y = reduce_sum(x) }"), &[2_000_001][..]),
        (parse("graph g(x: f32[m, n]) -> (y) { y = reduce_max(x) }"), &[1500, 1001]),
        (parse("graph g(x: bf16[2000000]) -> (y) { y = reduce_min(abs(x)) }"), &[]),
        (opweld::differentiate(&norm, &["x", "g"]).unwrap(), &[512]),
    ];
    for (graph, sizes) in cases {
        let inputs = inputs(&graph, sizes);
        let report = opweld::explain_call(&graph, &Default::default(), Some(&inputs)).unwrap();
        assert!(report.launches[0].tiles >= 64, "{graph}");
        compare(&graph, &modules(&graph), &inputs);
    }
    check(
        "graph g(x: f32[m, n]) -> (a, b) { a = reduce_max(sub(x, 9)) b = reduce_min(add(x, 9), axes=[0]) }",
        &[[0, 3], [1, 1], [20001, 3]],
    );
}
