//! Loads whose lanes are a few elements apart, run backwards or repeat, as whole vectors and shuffles.

use opweld_ir::kernel::{Conversion, Operand, Pointer, Scalar, Val};

use super::emitter::Emitter;
use super::index::Repeating;

/// The elements at `first`, `first + step`, and so on. Nothing outside the wanted ones is read, but
/// what lies between those of a whole vector.
pub(super) fn load<'b>(
    first: Pointer<'b>,
    step: i64,
    lanes: usize,
    mask: Option<Val<'b>>,
) -> Val<'b> {
    // Elements are counted from the lowest address.
    let span = (lanes - 1) * step.unsigned_abs() as usize + 1;
    let element_of = |lane: usize| if step > 0 { lane * step as usize } else { lanes - 1 - lane };
    let lowest = if step > 0 { first } else { first.at(1 - lanes as i64) };

    let mut result: Option<Val<'b>> = None;
    for number in 0..span.div_ceil(lanes) {
        // The last vector overlaps the one before it, so that it ends with the last element.
        let start = (number * lanes).min(span - lanes);
        let lane_at = |place: usize| (0..lanes).find(|&lane| element_of(lane) == start + place);
        let mask = mask.map(|mask| spread_mask(mask, (0..lanes).map(lane_at)));
        let vector = lowest.at(start as i64).load_masked(lanes, mask);
        let pick = |lane: usize| match element_of(lane).checked_sub(start) {
            Some(place) if place < lanes => lanes + place,
            _ => lane,
        };
        result = Some(result.unwrap_or(vector).shuffle(vector, (0..lanes).map(pick)));
    }
    result.expect("there is a vector")
}

/// A short vector, each element of which fills several lanes. It takes a gather if the first lane is not
/// the first of its element's.
pub(super) fn load_repeating<'b>(
    cx: &Emitter<'b>,
    from: Pointer<'b>,
    Repeating { base, first, times }: Repeating<'b>,
    mask: Option<Val<'b>>,
) -> Val<'b> {
    let result = cx.b.variable(cx.b.integer(from.scalar(), 0).splat(cx.lanes));
    let whole = || {
        let step = times as usize;
        let any_wanted = |mask: Val<'b>| {
            let flags = mask.convert(Conversion::Unsigned, Scalar::I32).splat(cx.lanes);
            let of_turn = |turn| flags.shuffle(flags, (turn..cx.lanes).step_by(step));
            (1..step).fold(of_turn(0), |any, turn| any | of_turn(turn)).ne(0)
        };
        let start = from.at(base + first.floor_div(times));
        let short = start.load_masked(cx.lanes / step, mask.map(any_wanted));
        result.set(short.shuffle(short, (0..cx.lanes).map(|lane| lane / step)));
    };
    let gathered = || {
        let counters = first + cx.b.lane_numbers(Scalar::I64, cx.lanes);
        result.set(from.at(base + counters.floor_div(times)).load_masked(cx.lanes, mask));
    };
    cx.b.branch(first.floor_mod(times).eq(0), whole, gathered);
    result.get()
}

/// For each place of a vector, the mask of the lane that it belongs to, if it belongs to one.
fn spread_mask<'b>(mask: Val<'b>, owners: impl Iterator<Item = Option<usize>>) -> Val<'b> {
    let lanes = mask.lanes();
    if lanes == 1 {
        return mask;
    }
    let flags = mask.convert(Conversion::Unsigned, Scalar::I32);
    let none = 0.like(flags).splat(lanes);
    flags.shuffle(none, owners.map(|owner| owner.unwrap_or(lanes))).ne(0)
}
