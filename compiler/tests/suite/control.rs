//! Branches, loops, and sizes that depend on data.

use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use opweld::{Artifact, Graph, Module, Options, RunError, Tensor, differentiate, interpret};
use opweld_runtime::Destination;

use crate::fences::call_fenced;
use crate::harness::{artifact_bytes, kinds, module, modules, parse};

fn floats(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

fn count(value: i64) -> Tensor {
    Tensor::new(&[], &[value]).unwrap()
}

fn flag(value: bool) -> Tensor {
    Tensor::from_f64(opweld::DType::Bool, &[], &[f64::from(value)]).unwrap()
}

/// The graph as it is read back from both stored forms, on every back end and on an emulated GPU.
struct Everywhere {
    graph: Graph,
    modules: Vec<(String, Module)>,
}

impl Everywhere {
    fn of(text: &str) -> Self {
        let graph = Graph::from_json(&parse(&parse(text).to_string()).to_json()).unwrap();
        let mut modules = modules(&graph);
        if cfg!(all(feature = "llvm", feature = "cuda")) {
            let gpu = module(&graph, Options::default().target(opweld::Target::Sm90));
            modules.push(("a GPU".into(), gpu));
        }
        let saved = Artifact::from_bytes(artifact_bytes(&graph, &Options::default())).unwrap();
        modules.push(("a saved artifact".into(), Module::new(saved).unwrap()));
        Self { graph, modules }
    }

    fn results(&self, inputs: &[Tensor]) -> Vec<(&str, Result<Vec<Tensor>, String>)> {
        let interpreted = interpret(&self.graph, &inputs.iter().collect_vec());
        let mut all = vec![("the interpreter", interpreted.map_err(|error| error.to_string()))];
        for (name, module) in &self.modules {
            all.push((name, call_fenced(module, inputs, true).map_err(|error| error.to_string())));
        }
        all
    }

    #[track_caller]
    fn gives(&self, inputs: &[Tensor], expected: &[&[f64]]) {
        for (name, outputs) in self.results(inputs) {
            let found = outputs.unwrap().iter().map(Tensor::to_f64).collect_vec();
            assert_eq!(found, expected, "on {name}");
        }
    }

    #[track_caller]
    fn refuses(&self, inputs: &[Tensor], words: &str) {
        for (name, outputs) in self.results(inputs) {
            let message = outputs.unwrap_err();
            assert!(message.contains(words), "on {name}: {message}");
        }
    }
}

const POSITIVE_PREFIX: &str = "graph g(x: f32[n]) -> (y) {
    bound = bind_size(reduce_sum(cast(gt(x, 0), to=i64)), to=k)
    y = mul(slice(x, axis=0, len=k), 2)
}";

#[test]
fn branches_read_outer_values_and_may_differ_in_shape() {
    let graph = Everywhere::of(
        "graph g(c: bool[], x: f32[n]) -> (y, total) {
            twice = add(x, x)
            y = if(c,
                then=graph() -> (a) { a = concat(x, twice, axis=0) },
                else=graph() -> (b) { b = slice(twice, axis=0, start=1, len=n - 1) })
            total = reduce_sum(y)
        }",
    );
    graph.gives(&[flag(true), floats(&[1.0, 2.0])], &[&[1.0, 2.0, 2.0, 4.0], &[9.0]]);
    graph.gives(&[flag(false), floats(&[1.0, 2.0])], &[&[4.0], &[4.0]]);
    // Only the branch that is taken has to fit the sizes.
    graph.gives(&[flag(true), floats(&[])], &[&[], &[0.0]]);
}

#[test]
fn a_known_condition_folds_away() {
    let graph = parse(
        "graph g(x: f32[n]) -> (y) {
            y = exp(if(lt(1, 2), then=graph() -> (a) { a = neg(x) }, else=graph() -> (b) { b = abs(x) }))
        }",
    );
    assert_eq!(kinds(&graph), ["map"]);
}

#[test]
fn a_loop_carries_swaps_and_stacks() {
    let fibonacci = Everywhere::of(
        "graph g(a: f32[2], b: f32[2], steps: i64[]) -> (last, all) {
            bound = bind_size(steps, to=k)
            last, next, all = loop(a, b, trips=k, body=graph(i: i64[], p: f32[2], q: f32[2]) -> (first = q, sum, seen = p) {
                sum = add(p, q)
            })
        }",
    );
    let starts = |steps| [floats(&[0.0, 2.0]), floats(&[1.0, 1.0]), count(steps)];
    fibonacci.gives(&starts(4), &[&[3.0, 7.0], &[0.0, 2.0, 1.0, 1.0, 1.0, 3.0, 2.0, 4.0]]);
    fibonacci.gives(&starts(0), &[&[0.0, 2.0], &[]]);
    fibonacci.refuses(&starts(-1), "-1");
}

#[test]
fn a_loop_runs_while_its_condition_holds_with_a_branch_inside_and_a_value_that_grows() {
    let collatz = Everywhere::of(
        "graph g(start: i64[]) -> (path) {
            goes_on, end, path = loop(gt(start, 1), start, reshape(start, shape=[1]), conditional=true,
                body=graph(i: i64[], on: bool[], x: i64[], seen: i64[m]) -> (more, next, longer) {
                    next = if(eq(rem(x, 2), 0),
                        then=graph() -> (half) { half = div(x, 2) },
                        else=graph() -> (up) { up = add(mul(x, 3), 1) })
                    more = gt(next, 1)
                    longer = concat(seen, reshape(next, shape=[1]), axis=0)
                })
        }",
    );
    collatz.gives(&[count(6)], &[&[6.0, 3.0, 10.0, 5.0, 16.0, 8.0, 4.0, 2.0, 1.0]]);
    collatz.gives(&[count(1)], &[&[1.0]]);
}

#[test]
fn a_size_follows_the_data_at_each_call() {
    let graph = Everywhere::of(POSITIVE_PREFIX);
    graph.gives(&[floats(&[1.0, -2.0, 3.0])], &[&[2.0, -4.0]]);
    graph.gives(&[floats(&[-1.0, -2.0, -3.0])], &[&[]]);
    graph.gives(&[floats(&[1.0, 2.0, 3.0])], &[&[2.0, 4.0, 6.0]]);
}

#[test]
fn a_size_that_runs_away_is_an_error() {
    let graph = parse(
        "graph g(len: i64[]) -> (y) { bound = bind_size(len, to=k) y = cumsum(iota(len=k)) }",
    );
    let module = module(&graph, Options::default());
    for len in [1 << 40, i64::MAX] {
        assert!(module.run(&[&count(len)]).is_err());
    }
    assert_eq!(module.run(&[&count(3)]).unwrap()[0].to_f64(), [0.0, 1.0, 3.0]);
}

#[test]
fn a_loop_that_runs_away_can_be_stopped_and_meets_a_limit() {
    let graph = parse(
        "graph g(on: bool[]) -> (y) {
            y = loop(on, conditional=true, body=graph(i: i64[], c: bool[]) -> (same = c) {})
        }",
    );
    let module = module(&graph, Options::default());
    let on = flag(true);
    let questions = AtomicUsize::new(0);
    let is_interrupted = || questions.fetch_add(1, Ordering::Relaxed) > 2;
    let mut y = 0u8;
    let to = Destination { start: &raw mut y, is_fresh: true };
    let mut call = module.prepare([(on.dtype(), on.shape())].into_iter()).unwrap();
    // SAFETY: both are bool[].
    let result = unsafe { call.run_until(Some(&is_interrupted), &[on.bytes().as_ptr()], &[to]) };
    assert_eq!(result, Err(RunError::Interrupted));
    assert!(matches!(module.run(&[&on]), Err(RunError::Trips { .. })));
}

#[test]
fn calls_are_numbered() {
    let graph = parse("graph g(x: i64[]) -> (y) { y = add(x, call_number()) }");
    let module = module(&graph, Options::default());
    let results = [0; 3].map(|_| module.run(&[&count(10)]).unwrap()[0].to_i128()[0]);
    assert_eq!(results, [10, 11, 12]);
}

#[test]
fn a_gradient_through_a_region_is_refused() {
    let graph = parse(
        "graph g(c: bool[], x: f32[n]) -> (y) {
            y = if(c, then=graph() -> (a) { a = neg(x) }, else=graph() -> (b) { b = abs(x) })
        }",
    );
    assert!(differentiate(&graph, &["x"]).unwrap_err().to_string().contains("`y`"));
}
