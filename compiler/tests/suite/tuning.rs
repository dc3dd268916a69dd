//! Every schedule that the tuner can choose, at sizes that it did not time.

use opweld::{Cache, Options, Precision, Target, Tuning, compile, rounded};

use crate::harness::{compare, inputs, module, parse};

/// The most values that a knob has.
const STEPS: usize = 6;

fn check<const N: usize>(text: &str, precision: Precision, sizes: &[[usize; N]]) {
    let graph = parse(text);
    let mut variants = vec![Options::default()];
    if Target::host() == Target::X86_64V3 {
        variants.push(Options::default().schedules_of(Target::X86_64V4Bf16));
    }
    let turned = |(number, options): (usize, &Options), steps| {
        let options = options.clone().precision(precision).tune(Tuning::default().blindly(steps));
        (format!("variant {number}, turned by {steps}"), module(&graph, options))
    };
    let compiled: Vec<_> = (0..STEPS)
        .flat_map(|steps| variants.iter().enumerate().map(move |own| turned(own, steps)))
        .collect();
    let expected = rounded(&graph, &precision.into()).unwrap();
    for sizes in sizes.iter() {
        compare(&expected, &compiled, &inputs(&graph, sizes));
    }
}

#[test]
fn products() {
    let text = "graph g(x: f32[m, k], w: f32[k, n]) -> (y) { y = matmul(x, w) }";
    check(
        text,
        Precision::Bf32,
        &[[0, 3, 3], [1, 1, 1], [401, 130, 50], [7, 2100, 200], [3, 5, 2400]],
    );
}

#[test]
fn attention_and_rows() {
    let text = "graph g(q: f32[m, 20], k: f32[n, 20], v: f32[n, 9]) -> (y) { y = rms_norm(attention(q, k, v, causal=true)) }";
    check(text, Precision::Fp32, &[[1, 1], [140, 3], [800, 790]]);
}

#[test]
fn a_second_compilation_in_one_process_takes_the_first_ones_choices_and_code() {
    let graph = parse("graph g(x: f32[m, n]) -> (y) { y = layer_norm(x) }");
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path().join("cache"));
    let inputs = inputs(&graph, &[300, 70]);
    let tuning = Tuning::default().on(inputs.clone()).within(std::time::Duration::MAX);
    let options = Options::default().cache(Some(cache.clone()));
    let first = module(&graph, options.clone().tune(tuning.clone()));
    let usage = cache.usage();
    let second = module(&graph, options.tune(tuning.progress(|_, _| panic!("it is timed again"))));
    assert!(usage.entries > 0 && cache.usage() == usage);
    assert_eq!(first.run(&[&inputs[0]]), second.run(&[&inputs[0]]));
    compare(&graph, &[("tuned".into(), second)], &inputs);
    assert!(compile(&graph, &Options::default().tune(Tuning::default().on(Vec::new()))).is_err());
}
