//! Compares compiled code with the interpreter.

use std::fmt::Debug;
use std::io::Write;

use opweld::{Backend, DType, Device, Graph, Module, Options, Target, Tensor, compile, interpret};
pub use opweld_random_graphs::random;
use opweld_stand_in::Gpu;

use crate::fences::call_fenced;

pub fn parse(text: &str) -> Graph {
    text.parse().unwrap_or_else(|error| panic!("{error} in\n{text}"))
}

/// The targets that this CPU runs. Others of its architecture are reported past the test runner's
/// capture.
pub fn targets() -> Vec<Target> {
    static NOTICE: std::sync::Once = std::sync::Once::new();
    let is_native =
        |target: &Target| (target.plain() == Target::Aarch64) == cfg!(target_arch = "aarch64");
    let (present, absent): (Vec<_>, Vec<_>) =
        Target::ALL.iter().copied().filter(is_native).partition(|target| target.runs_here());
    for target in absent {
        NOTICE.call_once(|| _ = writeln!(std::io::stderr(), "not run: this CPU lacks {target}"));
    }
    present
}

/// LLVM on every target that this CPU runs, and Cranelift, whose code hardly differs between them,
/// on the best. Each comes with its name. `OPWELD_TEST_TARGET` names one to take their place.
pub fn variants() -> Vec<(String, Options)> {
    if let Ok(name) = std::env::var("OPWELD_TEST_TARGET") {
        let target: Target = name.parse().unwrap();
        let options = Options::default();
        // A CPU that is not here still has its schedules tested.
        let is_absent = target.capability().is_none() && !target.runs_here();
        return vec![(
            name,
            if is_absent { options.schedules_of(target) } else { options.target(target) },
        )];
    }
    let of_backend = |&backend: &Backend| {
        let count = if backend == Backend::Cranelift { 1 } else { usize::MAX };
        // With bf16 the products of bytes are the same.
        let is_distinct =
            |&target: &Target| target != Target::X86_64V4Vnni || target == Target::host();
        targets().into_iter().filter(is_distinct).take(count).map(move |target| {
            (format!("{backend} for {target}"), Options::default().backend(backend).target(target))
        })
    };
    Backend::AVAILABLE.iter().flat_map(of_backend).collect()
}

/// Options for each kind of CPU, whether or not it runs here. A test that only inspects a plan goes
/// through them all, and so gives the same verdict on any machine.
pub fn every_cpu() -> impl Iterator<Item = (Target, Options)> {
    let kinds = [Target::X86_64V4Bf16, Target::X86_64V4, Target::X86_64V3, Target::Aarch64];
    kinds.into_iter().map(|target| (target, Options::default().target(target)))
}

/// What `inspect` finds, which must be the same for every CPU target.
#[track_caller]
pub fn on_every_cpu<T: PartialEq + Debug>(inspect: impl Fn(Options) -> T) -> T {
    let mut findings = every_cpu().map(|(target, options)| (target, inspect(options)));
    let (first, expected) = findings.next().unwrap();
    for (target, found) in findings {
        assert_eq!(found, expected, "{target} differs from {first}");
    }
    expected
}

/// The kind of each launch, which must be the same for every CPU target.
#[track_caller]
pub fn kinds(graph: &Graph) -> Vec<String> {
    on_every_cpu(|options| {
        let launches = opweld::explain(graph, &options).unwrap().launches;
        launches.into_iter().map(|launch| launch.kind).collect()
    })
}

/// Whether the variants run on the emulated GPU.
pub fn is_emulated() -> bool {
    std::env::var("OPWELD_TEST_TARGET").is_ok_and(|name| name.starts_with("cuda"))
}

/// A CUDA target gets an emulated GPU of its own.
pub fn module(graph: &Graph, options: Options) -> Module {
    let artifact = compile(graph, &options).unwrap_or_else(|error| panic!("{error} in\n{graph:#}"));
    let gpu = artifact.targets().find_map(Target::capability).map(Gpu::new);
    Module::on(artifact, gpu.map_or(Device::Cpu, |gpu| Device::Cuda(gpu.ordinal()))).unwrap()
}

/// Non-finite values and integers must be equal. Half floats may differ by rare roundings.
pub fn assert_close(found: &Tensor, expected: &Tensor, context: &dyn Fn() -> String) {
    assert_eq!(
        (found.dtype(), found.shape()),
        (expected.dtype(), expected.shape()),
        "{}",
        context()
    );
    let tolerance = match expected.dtype() {
        DType::F64 => 1e-13,
        DType::F32 => 1e-5,
        DType::F16 => 5e-4,
        DType::BF16 => 4e-3,
        DType::F8E4M3 | DType::F8E5M2 => {
            return assert_eq!(found.bytes(), expected.bytes(), "{}", context());
        }
        _ => return assert_eq!(found.to_i128(), expected.to_i128(), "{}", context()),
    };
    let mut error = 0.0;
    let mut norm = 0.0;
    for (position, (a, b)) in found.to_f64().into_iter().zip(expected.to_f64()).enumerate() {
        if a.is_finite() && b.is_finite() {
            // The floor keeps a sum that happens to cancel from demanding the impossible.
            (error, norm) = (error + (a - b).powi(2), norm + b.powi(2).max(0.01));
        } else {
            assert!(
                a == b || a.is_nan() && b.is_nan(),
                "element {position} is {a}, not {b}: {}",
                context()
            );
        }
    }
    assert!(
        error <= tolerance * tolerance * norm,
        "relative error {:e}: {}",
        (error / norm).sqrt(),
        context()
    );
}

/// Every variant, fused, and the first of them unfused too.
pub fn modules(graph: &Graph) -> Vec<(String, Module)> {
    let mut variants = variants();
    let unfused = variants
        .first()
        .map(|(name, options)| (format!("{name}, unfused"), options.clone().fuse(false)));
    variants.extend(unfused);
    variants.into_iter().map(|(name, options)| (name, module(graph, options))).collect()
}

pub fn compare(graph: &Graph, modules: &[(String, Module)], inputs: &[Tensor]) {
    let expected = interpret(graph, &inputs.iter().collect::<Vec<_>>())
        .unwrap_or_else(|error| panic!("{error} in\n{graph:#}"));
    for ((variant, module), at_end) in modules
        .iter()
        .flat_map(|module| [(module, true), (module, false)])
        .filter(|((_, module), at_end)| *at_end || module.device() == Device::Cpu)
    {
        let found = call_fenced(module, inputs, at_end)
            .unwrap_or_else(|error| panic!("{error}: on {variant} for {inputs:?} of\n{graph:#}"));
        for ((found, expected), (name, _)) in found.iter().zip(&expected).zip(graph.outputs()) {
            assert_close(found, expected, &|| {
                format!("`{name}` on {variant} for {inputs:?} of\n{graph:#}")
            });
        }
    }
}

/// Random inputs, with the graph's symbols, in order of appearance, at `sizes`.
pub fn inputs(graph: &Graph, sizes: &[usize]) -> Vec<Tensor> {
    let fixed =
        graph.with_sizes(&graph.symbols().zip(sizes.iter().copied()).collect::<Vec<_>>()).unwrap();
    let mut rng = fastrand::Rng::with_seed(7);
    let types = fixed.inputs().iter().map(|&input| fixed.ty(input));
    types.map(|ty| random(&mut rng, ty.dtype, &ty.static_shape().unwrap())).collect()
}

/// One compilation serves all the sizes. The last of them is also compiled as a static graph,
/// with the inputs whose names start with `w` as constants.
pub fn check<const N: usize>(text: &str, sizes: &[[usize; N]]) {
    let graph = parse(text);
    let compiled = modules(&graph);
    for sizes in sizes.iter() {
        compare(&graph, &compiled, &inputs(&graph, sizes));
    }
    check_static(text, sizes[sizes.len() - 1]);
}

pub fn check_static<const N: usize>(text: &str, sizes: [usize; N]) {
    let (graph, inputs) = frozen(text, &sizes);
    compare(&graph, &modules(&graph), &inputs);
}

/// The graph at these sizes, with the inputs whose names start with `w` as constants, and its
/// other inputs.
pub fn frozen(text: &str, sizes: &[usize]) -> (Graph, Vec<Tensor>) {
    let graph = parse(text);
    let tensors = inputs(&graph, sizes);
    let named = graph.inputs().iter().map(|&input| &*graph.node(input).name).zip(&tensors);
    let (weights, rest): (Vec<_>, Vec<_>) = named.partition(|(name, _)| name.starts_with('w'));
    let fixed = graph.with_sizes(&Vec::from_iter(graph.symbols().zip(sizes.iter().copied())));
    let rest = rest.into_iter().map(|(_, tensor)| tensor.clone()).collect();
    (fixed.unwrap().with_constants(&weights).unwrap(), rest)
}

/// The artifact, as a file holds it.
pub fn artifact_bytes(graph: &Graph, options: &Options) -> Vec<u8> {
    let mut bytes = Vec::new();
    compile(graph, options).unwrap().write(&mut bytes).unwrap();
    bytes
}

/// The variants and, where this build has one, an emulated GPU.
pub fn with_gpu() -> Vec<(String, Options)> {
    let mut all = variants();
    if cfg!(all(feature = "llvm", feature = "cuda")) && !is_emulated() {
        all.push(("a GPU".into(), Options::default().target(Target::Sm90)));
    }
    all
}
