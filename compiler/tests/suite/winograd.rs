//! Convolutions in Winograd's forms: their values, where they are used, and where they must not be.

use itertools::{Itertools, iproduct};
use opweld::{DType, Graph, Module, Options, Precision, Target, Tensor, Tuning, interpret};

use crate::harness::{
    artifact_bytes, check_static, compare, every_cpu, frozen, inputs, is_emulated, module, modules,
    on_every_cpu, parse, variants,
};

/// A convolution, with its channels last, between a pad and an epilogue.
fn layer(image: &str, [channels, outputs]: [usize; 2], mode: &str, attributes: &str) -> Graph {
    let text = format!(
        "graph g(x: f32[{image}, {channels}], w: f32[{outputs}, {channels}, 3, 3], wb: f32[{outputs}]) -> (y) {{
            padded = pad(transpose(x, perm=[0, 3, 1, 2]), pads=[[0, 0], [0, 0], [1, 1], [2, 0]], mode={mode})
            y = transpose(tanh(mul(conv(padded, w, wb{attributes}), 0.03)), perm=[0, 2, 3, 1])
        }}"
    );
    let graph = parse(&text);
    let weights = inputs(&graph, &[1, 1, 1]);
    graph.with_constants(&[("w", &weights[1]), ("wb", &weights[2])]).unwrap()
}

/// The entries that the artifact has for each filter and channel: 9, or a form's points and 5 taps.
fn entries(graph: &Graph, [channels, outputs]: [usize; 2], options: Options) -> usize {
    artifact_bytes(graph, &options).len() / (4 * channels * outputs)
}

#[test]
fn the_form_follows_the_size_of_the_image() {
    let sizes = [256, 192];
    for (image, expected) in [("1, 2, 2", 9), ("1, 28, 28", 41), ("n, h, v", 41)] {
        let graph = layer(image, sizes, "constant", "");
        assert_eq!(on_every_cpu(|options| entries(&graph, sizes, options)), expected, "{image}");
    }
    // NEON multiplies so slowly that the large form's filters are worth fetching even here.
    let graph = layer("1, 8, 8", sizes, "constant", "");
    for (target, options) in every_cpu() {
        let expected = if target == Target::Aarch64 { 41 } else { 21 };
        assert_eq!(entries(&graph, sizes, options), expected, "{target}");
    }
}

#[test]
fn strides_dilations_and_policies_keep_the_direct_product() {
    let sizes = [256, 192];
    for attributes in [", strides=[1, 2]", ", dilations=[2, 1]"] {
        let graph = layer("1, 28, 28", sizes, "constant", attributes);
        assert_eq!(on_every_cpu(|options| entries(&graph, sizes, options)), 9, "{attributes}");
    }
    let graph = layer("1, 28, 28", sizes, "constant", "");
    let policies = [Precision::Tf32, Precision::Bf32, Precision::Fp8, Precision::Mxfp8];
    for ((target, options), precision) in every_cpu().cartesian_product(policies) {
        let found = entries(&graph, sizes, options.precision(precision));
        assert!(found <= 9, "{precision} for {target}: {found}");
    }
}

#[test]
fn any_image_with_ragged_channels() {
    for (sizes, mode) in [([33, 47], "constant"), ([131, 17], "replicate"), ([17, 601], "circular")]
    {
        let graph = layer("n, h, v", sizes, mode, "");
        let compiled = modules(&graph);
        for image in [[0, 3, 3], [1, 1, 1], [1, 4, 4], [3, 5, 2], [2, 9, 23]] {
            compare(&graph, &compiled, &inputs(&graph, &image));
        }
    }
}

#[test]
fn the_steps_give_the_same_bits_together_and_apart() {
    // More outputs than one block has, and patches for several blocks of the products.
    for (sizes, image) in [([17, 601], [1, 9, 23]), ([33, 47], [3, 37, 41])] {
        let graph = layer("n, h, v", sizes, "constant", "");
        let inputs = inputs(&graph, &image);
        let mut module = module(&graph, Options::default());
        let mut results = Vec::new();
        for threads in [1, 64] {
            module = module.with_threads(threads);
            let mut outputs = Vec::new();
            let launches = module.profile(&inputs.iter().collect_vec(), &mut outputs).unwrap();
            let apart = launches.iter().filter(|own| own.kind == "transform" && own.tiles > 0);
            assert_eq!(apart.count(), if threads == 1 { 0 } else { 2 }, "{image:?}");
            results.push(outputs);
        }
        assert!(results[0] == results[1], "{image:?}");
        compare(&graph, &[("64 threads".into(), module)], &inputs);
    }
}

#[test]
fn small_images_take_the_small_form() {
    for image in ["1, 7, 7", "1, 1, 41", "2, 6, 5"] {
        let graph = layer(image, [130, 100], "constant", "");
        compare(&graph, &modules(&graph), &inputs(&graph, &[]));
    }
}

#[test]
fn filters_may_have_no_outputs() {
    let text = "graph g(x: f32[1, 30, 30, 32], v: f32[32, 32, 1, 1], w: f32[0, 32, 3, 3]) -> (y) {
        y = conv(conv(transpose(x, perm=[0, 3, 1, 2]), v, strides=[2, 2]), w)
    }";
    check_static(text, []);
}

#[test]
fn every_schedule_that_the_tuner_can_choose() {
    let graph = layer("1, 29, 26", [40, 52], "constant", "");
    let turned = |steps| Options::default().tune(Tuning::default().blindly(steps));
    let compiled =
        (0..3).map(|steps| (format!("turned by {steps}"), module(&graph, turned(steps))));
    compare(&graph, &compiled.collect_vec(), &inputs(&graph, &[]));
}

/// A padded convolution of a square image with its channels last, compiled in each variant.
struct Guarded {
    graph: Graph,
    /// The same with each weight as large as the largest of its nine taps.
    magnitudes: Graph,
    modules: Vec<(String, Module)>,
    shape: [usize; 4],
}

impl Guarded {
    /// `edit` is given each weight's output, channel and tap.
    fn new([side, channels, outputs]: [usize; 3], edit: impl Fn([usize; 3], f64) -> f64) -> Self {
        let text = format!(
            "graph g(x: f32[1, {side}, {side}, {channels}], w: f32[{outputs}, {channels}, 3, 3]) -> (y) {{
                padded = pad(transpose(x, perm=[0, 3, 1, 2]), pads=[[0, 0], [0, 0], [1, 1], [1, 1]])
                y = transpose(conv(padded, w), perm=[0, 2, 3, 1])
            }}"
        );
        let open = parse(&text);
        let random = inputs(&open, &[]).remove(1);
        let places = iproduct!(0..outputs, 0..channels, 0..9);
        let weights = places.zip(random.to_f64()).map(|(place, w)| edit(place.into(), w / 64.0));
        let weights = weights.collect_vec();
        let with_filters = |weights: &[f64]| {
            let filters = Tensor::from_f64(DType::F32, random.shape(), weights).unwrap();
            open.with_constants(&[("w", &filters)]).unwrap()
        };
        let graph = with_filters(&weights);
        let largest = |taps: &[f64]| [taps.iter().fold(0.0, |most, w| w.abs().max(most)); 9];
        let magnitudes = with_filters(&weights.chunks(9).flat_map(largest).collect_vec());
        let compile = |(name, options)| (name, module(&graph, options));
        let modules = variants().into_iter().map(compile).collect();
        Self { graph, magnitudes, modules, shape: [1, side, side, channels] }
    }

    /// `edit` is given each input's row, column and channel.
    fn image(&self, edit: impl Fn([usize; 3], f64) -> f64) -> Tensor {
        let [_, height, width, channels] = self.shape;
        let places = iproduct!(0..height, 0..width, 0..channels);
        let random = inputs(&self.graph, &[])[0].to_f64();
        let values = places.zip(random).map(|(place, x)| edit(place.into(), x));
        Tensor::from_f64(DType::F32, &self.shape, &values.collect_vec()).unwrap()
    }

    /// Holds each output to the size of its own window, and to the same bits on any number of threads.
    fn check(&mut self, case: &str, edit: impl Fn([usize; 3], f64) -> f64) {
        let image = self.image(&edit);
        let expected = interpret(&self.graph, &[&image]).unwrap()[0].to_f64();
        let unsigned = self.image(|place, x| edit(place, x).abs());
        let sizes = interpret(&self.magnitudes, &[&unsigned]).unwrap()[0].to_f64();
        for (variant, module) in std::mem::take(&mut self.modules) {
            let module = module.with_threads(1);
            let alone = module.run(&[&image]).unwrap()[0].to_f64();
            let module = module.with_threads(5);
            let shared = module.run(&[&image]).unwrap()[0].to_f64();
            for (at, &found) in alone.iter().enumerate() {
                let is_same = |other: f64| found == other || found.is_nan() && other.is_nan();
                let gap = (found - expected[at]).abs();
                let is_close = gap.is_finite() && gap <= 1e-5 * sizes[at];
                assert!(
                    is_same(expected[at]) || is_close,
                    "{case} on {variant}: output {at} is {found}, not {}",
                    expected[at]
                );
                assert!(is_same(shared[at]), "{case} on {variant}: threads change output {at}");
            }
            self.modules.push((variant, module));
        }
    }
}

/// Sizes that take F(4x4) and F(2x2), with ragged patches, channels and panels.
const BOTH_FORMS: [[usize; 3]; 2] = [[22, 35, 50], [7, 131, 100]];

#[test]
fn an_output_depends_on_its_own_window() {
    for sizes in BOTH_FORMS {
        // An infinity times one of these zeros is NaN, and a fill value times one is nothing.
        let mut layer =
            Guarded::new(sizes, |[output, _, tap], w| if output == tap { 0.0 } else { w });
        for bad in [f64::NAN, f64::INFINITY, -3.4e38, -9999.0] {
            layer.check(&format!("{bad} in one channel"), |place, x| {
                if place == [5, 2, 34] { bad } else { x }
            });
            layer.check(&format!("{bad} in a region"), |[row, column, channel], x| {
                if row + column < 8 && channel < 4 { bad } else { x }
            });
        }
        for faint in [0.0, 1e-6] {
            layer.check(&format!("a region scaled by {faint}"), |[row, column, _], x| {
                if row > 2 && column > 2 { x * faint } else { x }
            });
        }
        layer.check("a transform that overflows", |_, x| x * 1e38);
        layer.check("a spike among tiny values", |place, x| {
            if place == [3, 3, 0] { 1e-20 } else { x * 1e-27 }
        });
        layer.check(
            "a filled pixel",
            |[row, column, _], x| {
                if [row, column] == [4, 6] { -9999.0 } else { x }
            },
        );
    }
}

#[test]
fn a_channel_counts_for_as_much_as_its_weights() {
    // Channel 0 is in other units than the rest. Output 0 is tiny, and alone in reading channel 1.
    let mut layer = Guarded::new(BOTH_FORMS[0], |place, w| match place {
        [0, 1, _] => w * 1e-6,
        [0, _, _] | [_, 1, _] => 0.0,
        [_, 0, _] => w * 1e-6,
        _ => w,
    });
    for filled in [1, 2] {
        layer.check(&format!("a fill in channel {filled}"), |place, x| match place {
            [_, _, 0] => x * 1e6,
            [9, 9, channel] if channel == filled => -9999.0,
            _ => x,
        });
    }
}

#[test]
fn filters_may_be_infinite_or_huge() {
    for bad in [f64::INFINITY, f64::NAN, 3e38] {
        let mut layer =
            Guarded::new(
                BOTH_FORMS[0],
                |[output, channel, tap], w| {
                    if output == tap && channel == 3 { bad } else { w }
                },
            );
        layer.check(&format!("a weight of {bad}"), |_, x| x / 4.0);
    }
}

/// Direct sums of small integers are exact. Those of F(4x4) are not, which shows where each is used.
#[test]
fn only_the_patches_that_need_direct_sums_get_them() {
    if is_emulated() {
        return; // A GPU has only direct sums.
    }
    let [side, _, outputs] = BOTH_FORMS[0];
    let layer = Guarded::new(BOTH_FORMS[0], |_, w| (w * 256.0).round());
    // As after a ReLU: half are zero, and the image fades from top to bottom.
    let image = layer.image(|place @ [row, ..], x| match place {
        [9, 9, 0] => -99_999.0,
        _ => (x.max(0.0) * (2 * side - row) as f64).round(),
    });
    let expected = interpret(&layer.graph, &[&image]).unwrap()[0].to_f64();
    for (variant, module) in layer.modules.iter() {
        let found = module.run(&[&image]).unwrap()[0].to_f64();
        let patch_of = |at: usize| (at / outputs / side / 4, at / outputs % side / 4);
        let inexact = (0..found.len()).filter(|&at| found[at] != expected[at]).map(patch_of);
        let inexact = inexact.unique().collect_vec();
        let exact = iproduct!(0..6, 0..6).filter(|patch| !inexact.contains(patch));
        assert_eq!(exact.collect_vec(), [(2, 2)], "{variant}");
    }
}

#[test]
fn a_bad_pixel_spreads_no_further_than_the_layers_see() {
    let text = "function layer(x, w) -> (y) {
        y = conv(pad(x, pads=[[0, 0], [0, 0], [1, 1], [1, 1]]), mul(w, 0.05))
    }
    graph g(x: f32[1, 32, 24, 24], w: f32[32, 32, 3, 3]) -> (y) { y = layer(layer(layer(x, w), w), w) }";
    let (graph, clean) = frozen(text, &[]);
    let expected = interpret(&graph, &[&clean[0]]).unwrap()[0].to_f64();
    let places = || iproduct!(0..32, 0..24_usize, 0..24_usize);
    for (variant, options) in variants() {
        let module = module(&graph, options);
        for bad in [f64::NAN, -3.4e38, -9999.0] {
            let spoil = |((_, row, column), x)| if [row, column] == [9, 10] { bad } else { x };
            let values = places().zip(clean[0].to_f64()).map(spoil).collect_vec();
            let image = Tensor::from_f64(DType::F32, clean[0].shape(), &values).unwrap();
            let found = module.run(&[&image]).unwrap()[0].to_f64();
            for (at, (_, row, column)) in places().enumerate() {
                let sees_it = row.abs_diff(9) <= 3 && column.abs_diff(10) <= 3;
                let is_right = (found[at] - expected[at]).abs() < 1e-4;
                assert!(sees_it || is_right, "{bad} on {variant} reaches {row}, {column}");
            }
        }
    }
}
