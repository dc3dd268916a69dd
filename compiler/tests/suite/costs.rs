//! What the cost model decides, and what it reports. Plans are held to the same on every CPU.

use itertools::Itertools;
use opweld::{Graph, Module, Options, Stage, Target, compile, emit, explain};

use crate::harness::{artifact_bytes, compare, frozen, inputs, kinds, module, on_every_cpu, parse};

/// What each launch computes.
#[track_caller]
fn plan(graph: &Graph) -> Vec<String> {
    on_every_cpu(|options| {
        let launches = explain(graph, &options).unwrap().launches;
        launches
            .iter()
            .map(|launch| format!("{}: {}", launch.kind, launch.computes.join(" ")))
            .collect()
    })
}

#[test]
fn a_padded_convolution_and_its_norm_store_no_windows() {
    let text = "graph g(x: f32[2, 32, 56, 56], w: f32[32, 32, 5, 5], wb: f32[32]) -> (y) {
        padded = pad(x, pads=[[0, 0], [0, 0], [2, 2], [2, 2]], mode=reflect)
        y = silu(group_norm(conv(padded, w, strides=[2, 2]), wb, wb, groups=4))
    }";
    let plan = plan(&frozen(text, &[]).0);
    assert!(plan[0].starts_with("contraction: pad conv") && plan.len() <= 3, "{plan:#?}");
}

#[test]
fn a_flip_is_stored_where_a_product_would_gather_it_again_and_again() {
    let text = "graph g(a: f32[512, 32, 8], b: f32[256, 8192]) -> (y) {
        flipped = slice(slice(a, axis=2, start=7, len=8, step=-1), axis=1, start=31, len=32, step=-1)
        y = matmul(reshape(transpose(flipped, perm=[0, 2, 1]), shape=[512, 256]), b)
    }";
    assert_eq!(kinds(&parse(text)), ["map", "pack", "contraction"]);
}

#[test]
fn a_transposed_operand_is_read_where_it_lies() {
    let text = "graph g(a: f32[300, 100], b: f32[300, 200]) -> (y) { y = matmul(transpose(a, perm=[1, 0]), b) }";
    assert!(!kinds(&parse(text)).contains(&"map".into()));
    crate::harness::check_static(text, []);
}

#[test]
fn a_norm_of_an_image_with_its_channels_last_needs_no_transposes() {
    let text = "graph g(x: f32[8, 28, 28, 32], w: f32[32]) -> (y) {
        y = transpose(relu(group_norm(transpose(x, perm=[0, 3, 1, 2]), w, groups=8)), perm=[0, 2, 3, 1])
    }";
    assert_eq!(kinds(&parse(text)), ["column"]);
}

#[test]
fn a_hint_changes_the_plan_and_not_what_it_serves() {
    let text =
        "graph g(x: f32[1, 256, n, n], w: f32[256, 1, 3, 3]) -> (y) { y = conv(x, w, groups=256) }";
    let graph = parse(text);
    let is_last = |size| {
        on_every_cpu(|options| {
            emit(&graph, &options.hint("n", size), Stage::Fused).unwrap().contains("channels_last")
        })
    };
    assert!(is_last(6) && !is_last(200));
    for hint in [6, 200] {
        let modules =
            [(format!("hinted at {hint}"), module(&graph, Options::default().hint("n", hint)))];
        for size in [3, 40] {
            compare(&graph, &modules, &inputs(&graph, &[size]));
        }
    }
    let unknown = compile(&graph, &Options::default().hint("m", 1)).unwrap_err().to_string();
    assert!(unknown.contains("there is no size `m`; the graph's sizes are [n]"), "{unknown}");
}

#[test]
fn long_filters_on_a_single_channel_are_packed_when_compiling() {
    let text = "graph g(x: f32[1, 1, 16512], basis: f32[192, 1, 256]) -> (y) {
        y = transpose(conv(x, basis, strides=[128]), perm=[0, 2, 1])
    }";
    let (graph, _) = frozen(text, &[]);
    assert!(on_every_cpu(|options| {
        emit(&graph, &options, Stage::Fused).unwrap().contains("channels_last")
    }));
}

#[test]
fn an_estimate_follows_the_work_and_the_tiles() {
    let softmax = parse("graph g(x: f32[m, n]) -> (y) { y = softmax(x) }");
    let launch = |m, n| {
        let options = Options::default().target(Target::X86_64V3).hint("m", m).hint("n", n);
        explain(&softmax, &options).unwrap().launches.remove(0)
    };
    let [wide, tall, taller] =
        [launch(1, 1 << 20), launch(1 << 10, 1 << 10), launch(1 << 11, 1 << 10)];
    assert_eq!([wide.tiles, tall.tiles], [1, 1 << 10]);
    assert!((1.8..2.1).contains(&(taller.estimated_ms / tall.estimated_ms)));
    assert!(wide.estimated_ms > 4.0 * tall.estimated_ms);
}

#[test]
fn work_that_is_cut_for_more_threads_gives_the_same_bits() {
    let text = "graph g(x: f32[1, 16, 40, 40], w: f32[24, 16, 3, 3]) -> (y) {
        y = max_pool(conv(x, w, strides=[1, 2]), window=[2, 2])
    }";
    let (graph, inputs) = frozen(text, &[]);
    let inputs = inputs.iter().collect_vec();
    let artifact = compile(&graph, &Options::default()).unwrap();
    let [(few, expected), (many, found)] = [1, 64].map(|threads| {
        let module = Module::new(artifact.clone()).unwrap().with_threads(1).split_for(threads);
        let mut outputs = Vec::new();
        let launches = module.profile(&inputs, &mut outputs).unwrap();
        (launches.iter().map(|launch| launch.tiles).sum::<usize>(), outputs)
    });
    assert!(many > few, "{many} tiles against {few}");
    assert_eq!(found, expected);
}

#[test]
fn a_plan_names_the_parts_of_its_sizes() {
    let text =
        "graph g(x: f32[n, c, h, v], w: f32[o, c, 3, 3]) -> (y) { y = conv(x, w, strides=[2, 2]) }";
    let bytes = artifact_bytes(&parse(text), &Options::default());
    let artifact = opweld::Artifact::from_bytes(bytes).unwrap();
    let program = &artifact.programs()[0];
    let definitions = program.definitions.iter().map(|(_, size)| size);
    let longest = definitions
        .chain(program.launches.iter().map(|launch| &launch.tiles))
        .map(|size| size.to_string().len());
    assert!(longest.max().unwrap() < 400, "{program:#?}");
}

#[test]
fn a_merged_product_is_credited_with_each_of_its_sources() {
    let text = "graph g(x: f32[s, 64], w1: f32[64, 64], w2: f32[64, 64], w3: f32[64, 64]) -> (y) {
        q = matmul(x, w1)
        k = matmul(x, w2)
        v = matmul(x, w3)
        y = attention(q, k, v)
    }";
    let graph = frozen(text, &[32]).0;
    let ops = on_every_cpu(|options| {
        explain(&graph, &options)
            .unwrap()
            .launches
            .into_iter()
            .map(|launch| launch.ops)
            .collect_vec()
    });
    assert_eq!(ops, [vec!["q", "k", "v"], vec!["y"]]);
}
