//! The sizes that a call is expected to have.

use std::iter::successors;

use itertools::Itertools;
use opweld_ir::{Bindings, Graph, Size, Tensor};
use rustc_hash::FxHashMap;

use super::windows::Windows;
use crate::error::Error;

/// The places in the last feature map of a usual convolutional network: about 7 by 7.
const FEWEST_PLACES: i64 = 49;
/// A guess is a power of two from this on, and gives an image at most so many places.
const LEAST_SIDE: i64 = 64;
const MOST_PLACES: i64 = 1 << 20;

/// The sizes of a call on `inputs`, or without any, those that costs assume.
pub(crate) fn sizes_or_hints(graph: &Graph, inputs: Option<&[Tensor]>) -> Result<Bindings, Error> {
    if let Some(inputs) = inputs {
        return graph.signature().bind(&Vec::from_iter(inputs)).map_err(Error::Calibration);
    }
    let mut sizes = Bindings::default();
    for (symbol, size) in graph.hints() {
        sizes.insert(symbol, size);
    }
    Ok(sizes)
}

/// Hints for the sizes of images that have none: one image, and large enough for the graph's strides.
/// The 64 that is expected of other symbols would leave ResNet with 2 by 2 places, and wav2vec2 with none.
pub(crate) fn guess_image_sizes(graph: &Graph) -> Vec<(String, usize)> {
    let windows =
        graph.values().filter_map(|value| Windows::of(graph, graph.node(value))).collect_vec();
    let expected: FxHashMap<&str, i64> = graph.hints().collect();
    let unhinted = |size: &Size| {
        let symbols = size.hinted_symbols().into_iter().filter(|symbol| !symbol.is_hinted());
        symbols.map(|symbol| symbol.to_string()).collect_vec()
    };
    let slides = windows.iter().flat_map(|windows| &windows.slides);
    let sides = slides.flat_map(|slide| unhinted(&slide.input)).unique().collect_vec();
    let batches = windows.iter().map(|windows| &windows.images);
    let batches = batches.filter(|images| images.as_symbol().is_some()).flat_map(unhinted);

    let has_enough_places = |windows: &Windows, side: i64| {
        let value = |name: &str| {
            if sides.iter().any(|own| own == name) {
                Some(side)
            } else {
                expected.get(name).copied()
            }
        };
        let outputs = || windows.slides.iter().map(|slide| &slide.output);
        let lens = outputs().map(|len| len.evaluate(&value).unwrap_or(i64::MAX).max(0));
        outputs().all(|len| unhinted(len).is_empty())
            || lens.fold(1, i64::saturating_mul) >= FEWEST_PLACES
    };
    let side = successors(Some(LEAST_SIDE), |side| Some(2 * side))
        .take_while(|side| side.saturating_pow(sides.len() as u32) <= MOST_PLACES)
        .find(|&side| windows.iter().all(|windows| has_enough_places(windows, side)))
        .unwrap_or(LEAST_SIDE);
    let sides = sides.iter().map(|name| (name.clone(), side as usize));
    sides.chain(batches.unique().map(|name| (name, 1))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesses(shapes: &str, strides: &str, hints: &[(&str, usize)]) -> String {
        let text = format!("graph g({shapes}) -> (y) {{ y = conv(x, f, strides={strides}) }}");
        let graph = text.parse::<Graph>().unwrap().with_hints(hints);
        guess_image_sizes(&graph).iter().map(|(name, size)| format!("{name}={size}")).join(" ")
    }

    #[test]
    fn images_are_guessed_large_enough_for_the_strides() {
        let image = "x: f32[n, 3, h, w], f: f32[8, 3, 1, 1]";
        assert_eq!(guesses(image, "[1, 1]", &[]), "h=64 w=64 n=1");
        assert_eq!(guesses(image, "[32, 32]", &[]), "h=256 w=256 n=1");
        assert_eq!(guesses(image, "[32, 32]", &[("n", 8), ("h", 32)]), "w=2048");
        assert_eq!(guesses(image, "[999, 999]", &[]), "h=64 w=64 n=1");
        assert_eq!(guesses("x: f32[2, 1, t], f: f32[8, 1, 400]", "[320]", &[]), "t=16384");
    }
}
