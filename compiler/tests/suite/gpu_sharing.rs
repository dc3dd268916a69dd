//! Work that one block would take far too long over, and that is shared out among many.

use itertools::Itertools;
use opweld::{DType, Options, Stage, Target, Tensor, emit, interpret};
use opweld_stand_in::Traffic;

use crate::gpu_tiles::Subject;
use crate::harness::{assert_close, inputs, parse};

fn subject(text: &str) -> Subject {
    Subject::new(parse(text), Target::Sm90)
}

/// Compares a call with the interpreter's, and gives its launches.
fn checked(subject: &Subject, inputs: &[Tensor]) -> Vec<Traffic> {
    let Subject { graph, module, gpu } = subject;
    let inputs = inputs.iter().collect_vec();
    let context = || format!("for {inputs:?} of {graph:#}");
    let found = opweld_stand_in::call(module, &inputs);
    let found = found.unwrap_or_else(|error| panic!("{error}\n{}", context()));
    for (found, expected) in found.iter().zip(interpret(graph, &inputs).unwrap()) {
        assert_close(found, &expected, &context);
    }
    gpu.take_log().launches
}

fn most_blocks(launches: &[Traffic]) -> u32 {
    launches.iter().map(|launch| launch.grid[0]).max().unwrap()
}

/// `tensor`, with `value` at each of these offsets.
fn with(tensor: &Tensor, offsets: impl IntoIterator<Item = usize>, value: f64) -> Tensor {
    let mut values = tensor.to_f64();
    for offset in offsets {
        values[offset] = value;
    }
    Tensor::from_f64(tensor.dtype(), tensor.shape(), &values).unwrap()
}

/// Low indices are common, as the words of a text are, and some count from the end.
fn skewed_indices(count: usize, len: usize) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    let index =
        |_| (rng.f64().powi(6) * len as f64) as i64 - if rng.bool() { len as i64 } else { 0 };
    Tensor::new(&[count], &(0..count).map(index).collect_vec()).unwrap()
}

#[test]
fn a_scatter_applies_each_entrys_updates_in_order() {
    for (dtype, width, update) in
        [("bf16", "8", "add"), ("f32", "w", "set"), ("f16", "3", "mul"), ("i32", "1", "max")]
    {
        let subject = subject(&format!(
            "graph g(i: i64[m], x: {dtype}[2, n, {width}], new: {dtype}[2, m, {width}]) -> (y) {{
                y = scatter(x, i, new, axis=1, update={update})
            }}"
        ));
        for (count, len) in [(1, 3), (32, 5), (33, 1), (700, 255), (515, 256), (300, 70_000)] {
            let mut inputs = inputs(&subject.graph, &[count, len, 2]);
            inputs[0] = skewed_indices(count, len);
            let inputs = inputs.iter().collect_vec();
            let found = opweld_stand_in::call(&subject.module, &inputs).unwrap();
            let expected = interpret(&subject.graph, &inputs).unwrap();
            assert!(found[0].to_f64() == expected[0].to_f64(), "{update} of {count} into {len}");
        }
    }
}

const EMBEDDING_GRADIENT: &str = "graph g(i: i64[m], dy: f32[m, 4], table: f32[n, 4]) -> (y) {
    y = scatter(table, i, dy, axis=0, update=add)
}";

#[test]
fn a_scatters_work_is_in_proportion_to_its_data() {
    let subject = subject(EMBEDDING_GRADIENT);
    let [small, large] = [1024, 8192].map(|count| {
        let mut inputs = inputs(&subject.graph, &[count, count]);
        inputs[0] = skewed_indices(count, count);
        let launches = checked(&subject, &inputs);
        launches.iter().flat_map(|launch| launch.opcodes.values()).sum::<u64>()
    });
    assert!(large < 9 * small, "{small} and then {large} instructions");
}

#[test]
fn a_sorting_block_may_have_several_rounds() {
    let subject = subject(EMBEDDING_GRADIENT);
    let mut inputs = inputs(&subject.graph, &[70_000, 200]);
    inputs[0] = skewed_indices(70_000, 200);
    checked(&subject, &inputs);
}

#[test]
fn a_scatter_reports_a_bad_index_among_many() {
    let subject = subject(EMBEDDING_GRADIENT);
    let mut inputs = inputs(&subject.graph, &[600, 256]);
    inputs[0] = with(&skewed_indices(600, 256), [77, 599], 256.0);
    let error = subject.module.run(&inputs.iter().collect_vec()).unwrap_err().to_string();
    assert!(error.contains("the index 256") && error.contains("256 entries"), "{error}");
}

#[test]
fn one_query_shares_its_keys_among_blocks() {
    for (dtype, width) in [("bf16", "64"), ("f16", "d"), ("f32", "20")] {
        let subject = subject(&format!(
            "graph g(q: {dtype}[2, s, {width}], k: {dtype}[2, t, {width}], v: {dtype}[2, t, {width}]) -> (y) {{
                y = neg(attention(q, k, v))
            }}"
        ));
        let sizes =
            |queries, keys| if width == "d" { [queries, 24, keys] } else { [queries, keys, 0] };
        for (queries, keys, blocks) in [(1, 2400, 18), (3, 513, 4), (2, 500, 2)] {
            let launches = checked(&subject, &inputs(&subject.graph, &sizes(queries, keys)));
            assert_eq!(launches[0].grid[0], blocks, "{dtype}, {keys} keys");
        }
    }
}

#[test]
fn parts_of_the_keys_may_be_hidden_or_not_numbers() {
    for nan_rows in ["zero_masked", "keep", "zero_all"] {
        let subject = subject(&format!(
            "graph g(q: f32[4, 16], k: f32[t, 16], v: f32[t, 16], bias: f32[4, t]) -> (y) {{
                y = attention(q, k, v, bias, nan_rows={nan_rows})
            }}"
        ));
        // One query sees the last keys alone, one none, one a NaN, and one has the least finite bias.
        let mut inputs = inputs(&subject.graph, &[800]);
        inputs[3] = with(&inputs[3], (0..790).chain(800..1600), f64::NEG_INFINITY);
        inputs[3] = with(&inputs[3], [2000], f64::NAN);
        inputs[3] = with(&inputs[3], 2400..3200, f32::MIN.into());
        assert_eq!(checked(&subject, &inputs).len(), 2);
    }
}

#[test]
fn a_few_long_rows_are_shared_among_blocks() {
    for (dtype, result) in [
        ("f32", "softmax(x)"),
        ("bf16", "layer_norm(x)"),
        ("f32", "reduce_max(x, axes=[1])"),
        ("f16", "reduce_mean(abs(x), axes=[1])"),
        ("i32", "reduce_min(x, axes=[1])"),
        ("i64", "reduce_prod(or(x, 1), axes=[1])"),
        ("f32", "reduce_max(gt(x, 1.99999), axes=[1])"),
        ("f32", "cumsum(x, axis=1)"),
        ("i32", "cumsum(x, axis=1, reverse=true)"),
    ] {
        for (width, len) in [("n", 70_001), ("73728", 73_728)] {
            let subject =
                subject(&format!("graph g(x: {dtype}[m, {width}]) -> (y) {{ y = {result} }}"));
            let launches = checked(&subject, &inputs(&subject.graph, &[2, len]));
            assert!(most_blocks(&launches) >= 8, "{result} of {width}");
        }
    }
}

#[test]
fn so_are_a_few_tall_columns_and_rows_with_a_nan() {
    for (shape, result) in [
        ("m, 8", "reduce_max(x, axes=[0])"),
        ("m, 3", "softmax(x, axis=0)"),
        ("m, 3", "cumsum(x, axis=0)"),
        ("m, 3, 8", "reduce_min(x, axes=[0, 2])"),
    ] {
        let subject = subject(&format!("graph g(x: f32[{shape}]) -> (y) {{ y = {result} }}"));
        let x = with(&inputs(&subject.graph, &[20_001])[0], [50_000], f64::NAN);
        assert!(most_blocks(&checked(&subject, &[x])) >= 3, "{result}");
    }
}

#[test]
fn sines_of_f32_need_no_f64() {
    let text = "graph g(x: f32[n]) -> (s, c) { s = sin(x)  c = cos(x) }";
    let ptx = emit(&parse(text), &Options::default().target(Target::Sm90), Stage::Ptx).unwrap();
    assert!(!ptx.contains("f64"));
    let arguments = (-20..128).flat_map(|power| [1.0, -1.37].map(|x| x * 2f64.powi(power)));
    let arguments = arguments.chain([f64::INFINITY, f64::NAN]).collect_vec();
    checked(
        &subject(text),
        &[Tensor::from_f64(DType::F32, &[arguments.len()], &arguments).unwrap()],
    );
}
