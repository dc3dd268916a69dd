//! Seeded random graphs, which find the fusions that nobody thought to write down.
//! `OPWELD_SEEDS=100..5000` searches further.

mod allowed;
mod shrink;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use fastrand::Rng;
use itertools::Itertools;
use opweld::{
    Cache, DType, Device, Graph, Module, Node, Op, Options, Reference, Target, Tensor, Value,
};

use opweld_random_graphs as generate;

use crate::fences::call_fenced;
use crate::harness::{compare, inputs, module, modules, parse, variants};
use shrink::Call;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(seeds) = std::env::var("OPWELD_SEEDS") else { return usual };
    let (first, end) = seeds.split_once("..").expect("OPWELD_SEEDS is a range such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

fn check_well_conditioned(graph: &Graph) {
    let reread = parse(&graph.to_string());
    assert_eq!(Graph::from_json(&reread.to_json()).unwrap().to_string(), reread.to_string());
    let compiled = modules(graph);
    for sizes in [[1, 1], [3, 19], [17, 2]] {
        compare(&reread, &compiled, &inputs(graph, &sizes));
    }
}

#[test]
fn tame_graphs_agree_with_the_interpreter() {
    seeds(0..60).for_each(|seed| check_well_conditioned(&generate::tame(seed)));
}

#[test]
fn flowing_graphs_agree_with_the_interpreter() {
    seeds(0..20).for_each(|seed| check_well_conditioned(&generate::flowing(seed)));
}

#[test]
fn wild_graphs_agree_with_the_interpreter() {
    let mut failures = Vec::new();
    let mut calls = 0;
    for seed in seeds(0..50) {
        // A kernel that leaves its buffers takes the process down, so the seed comes first.
        eprintln!("seed {seed}");
        let (graph, mut references) = calls_of(seed);
        calls += references.len();
        if references.is_empty() {
            continue;
        }
        let failure = everywhere(seed).into_iter().find_map(|(variant, options)| {
            Some((variant, first_failure(&graph, &options, &mut references)?, options))
        });
        let Some((variant, (position, _), options)) = failure else { continue };
        let failure = |call: &Call| {
            first_failure(&call.graph, &options, &mut [(call.clone(), reference(call)?)])
        };
        let call = references.swap_remove(position).0;
        let call = call.shrunk(|call| failure(call).is_some());
        let path = call.save(Path::new(env!("CARGO_TARGET_TMPDIR")));
        let message = failure(&call).unwrap_or_default().1;
        let graph = &call.graph;
        failures.push(format!("{}, on {variant}: {message}\n{graph:#}", path.display()));
        eprintln!("{}", failures[failures.len() - 1]);
    }
    eprintln!("{calls} calls");
    assert!(failures.is_empty() && calls > 0, "{}", failures.join("\n"));
}

/// Cranelift both fused and unfused. LLVM takes most of the time, so it has a graph one way for the
/// CPU and the other way for an emulated GPU. Seeds take turns at that, at the GPU's generation, and
/// at having the schedules of AVX-512 on any CPU.
fn everywhere(seed: u64) -> Vec<(String, Options)> {
    // Unfused kernels are much alike from one graph to the next.
    let cache = Cache::at(Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels"));
    let way = |name: &str, options: Options, fuse: bool| {
        let cache = if !fuse { Some(cache.clone().with_limit(24 << 20)) } else { None };
        (format!("{name}, fuse={fuse}"), options.fuse(fuse).cache(cache))
    };
    let is_even = seed.is_multiple_of(2);
    let mut ways = Vec::new();
    for (name, options) in variants() {
        if name.starts_with("cranelift") {
            ways.extend([true, false].map(|fuse| way(&name, options.clone(), fuse)));
        } else if is_even && seed % 5 < 2 && !Target::X86_64V4.runs_here() {
            ways.push(way(
                "the schedules of x86-64-v4",
                options.schedules_of(Target::X86_64V4),
                true,
            ));
        } else {
            ways.push(way(&name, options, is_even));
        }
    }
    if cfg!(all(feature = "llvm", feature = "cuda")) {
        let gpu = [Target::Sm80, Target::Sm89, Target::Sm120, Target::Sm90a][seed as usize / 2 % 4];
        ways.push(way(&gpu.to_string(), Options::default().target(gpu), !is_even));
    }
    ways
}

/// The calls that the interpreter can make of some with awkward sizes and values. The last is large
/// enough for threads. Every third graph has its sizes fixed.
fn calls_of(seed: u64) -> (Graph, Vec<(Call, Reference)>) {
    const SIZES: [usize; 12] = [0, 1, 1, 2, 3, 5, 7, 8, 13, 17, 31, 33];
    let mut graph = generate::wild(seed);
    let mut rng = Rng::with_seed(!seed);
    let mut draw = || [(); 2].map(|()| rng.choice(SIZES).unwrap());
    let is_affordable = |sizes: &[usize; 2]| elements(&graph, *sizes) < 1_500_000;
    let mut sizes = [draw(), draw(), draw()].into_iter().filter(is_affordable).collect_vec();
    sizes.push([5, 9]);
    sizes.extend([[257, 331], [131, 67], [37, 67]].into_iter().find(is_affordable));
    if seed.is_multiple_of(3) {
        sizes = vec![rng.choice(sizes).unwrap(); 3];
        graph = graph.with_sizes(&[("a", sizes[0][0]), ("b", sizes[0][1])]).unwrap_or(graph);
    }
    let call = |sizes: [usize; 2]| {
        let fixed = graph.with_sizes(&graph.symbols().zip(sizes).collect_vec()).ok()?;
        let types = fixed.inputs().iter().map(|&input| fixed.ty(input));
        let inputs = types.map(|ty| awkward(&mut rng, ty.dtype, &ty.static_shape()?));
        let call = Call { inputs: inputs.collect::<Option<_>>()?, graph: graph.clone() };
        reference(&call).map(|reference| (call, reference))
    };
    let calls = sizes.into_iter().filter_map(call).collect();
    (graph, calls)
}

fn has(graph: &Graph, is_wanted: impl Fn(&Node) -> bool) -> bool {
    let live = graph.liveness();
    graph.values().any(|value| live[value.index()] && is_wanted(graph.node(value)))
}

/// Whether it has attention, or what may be recognised as that.
fn attends(graph: &Graph) -> bool {
    let has = |is_wanted: fn(&Op) -> bool| has(graph, |node| is_wanted(&node.op));
    has(|op| matches!(op, Op::Attention { .. }))
        || has(|op| matches!(op, Op::Softmax { .. })) && has(|op| *op == Op::Matmul)
}

/// How many the interpreter computes, with each term of a product as a tenth of one.
fn elements(graph: &Graph, [a, b]: [usize; 2]) -> i64 {
    let at = |size: opweld::Size| size.evaluate(&|own| Some(if own == "a" { a } else { b } as i64));
    let live = graph.liveness();
    let is_made = |value: &Value| live[value.index()] || graph.inputs().contains(value);
    let work = graph.values().filter(is_made).map(|value| {
        let node = graph.node(value);
        let depth = match node.op {
            Op::Matmul => graph.ty(node.args[0]).shape.last().cloned(),
            Op::Attention { .. } => node.ty.shape.iter().nth_back(1).map(|keys| keys * 5),
            _ => None,
        };
        Some(at(node.ty.count())? * (1 + depth.map_or(Some(0), at)? / 10))
    });
    work.sum::<Option<i64>>().unwrap_or(i64::MAX)
}

fn awkward(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Option<Tensor> {
    const PLAIN: [f64; 7] = [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 7.0];
    const SPECIAL: [f64; 4] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0];
    let style = rng.u8(..8);
    let count = shape.iter().product::<usize>();
    let value = |_| match style {
        0 => rng.choice(PLAIN).unwrap(),
        1 => 1000.0 + rng.f64(),
        2 => (rng.f64() - 0.5) * 40.0,
        3 | 4 if rng.usize(..count) < 2 => rng.choice(SPECIAL).unwrap(),
        _ => rng.f64() * 4.0 - 2.0,
    };
    Tensor::from_f64(dtype, shape, &(0..count).map(value).collect_vec()).ok()
}

fn reference(call: &Call) -> Option<Reference> {
    call.graph.signature().bind(&call.refs()).ok()?;
    Reference::new(&opweld::rounded(&call.graph, &Default::default()).ok()?, &call.refs()).ok()
}

/// The position of the first call that goes wrong, and how. A panic counts.
fn first_failure(
    graph: &Graph,
    options: &Options,
    calls: &mut [(Call, Reference)],
) -> Option<(usize, String)> {
    let mut position = 0;
    let run = || {
        calls.iter_mut().try_fold(module(graph, options.clone()), |module, (call, reference)| {
            judge(module, call, reference).inspect(|_| position += 1)
        })
    };
    let outcome = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err("a panic".into()));
    outcome.err().map(|message| (position, message))
}

/// Gives the module back if the call is right, on one thread and on three.
fn judge(module: Module, call: &Call, reference: &mut Reference) -> Result<Module, String> {
    let is_gpu = module.device() != Device::Cpu;
    // The emulator is slow.
    if is_gpu && call.inputs.iter().any(|input| input.count() > 2400) {
        return Ok(module);
    }
    let module = module.with_threads(1);
    let alone = call_fenced(&module, &call.inputs, true).map_err(|error| error.to_string())?;
    let is_narrow = |node: &Node| node.precision.is_some() || node.ty.dtype.bytes() == 2;
    let attends = attends(&call.graph);
    let mut on_tensor_cores;
    let mut reference = reference;
    if is_gpu && attends && has(&call.graph, is_narrow) {
        on_tensor_cores = reference.with_rounded_weights();
        reference = &mut on_tensor_cores;
    }
    if reference.difference(&alone).unwrap().is_some() {
        let rounded = opweld::rounded(&call.graph, &Default::default()).unwrap();
        let excused = allowed::excused(&rounded, &call.refs(), attends, &alone);
        reference.difference(&excused).unwrap().map_or(Ok(()), Err)?;
    }
    let module = module.with_threads(3);
    // Which of two NaNs an op passes on is not defined.
    let bits = |outputs: &[Tensor]| {
        let values = outputs.iter().flat_map(Tensor::to_f64);
        values.map(|x| (!x.is_nan()).then_some(x.to_bits())).collect_vec()
    };
    if is_gpu || bits(&call_fenced(&module, &call.inputs, false).unwrap()) == bits(&alone) {
        Ok(module)
    } else {
        Err("three threads give other bits than one".into())
    }
}
