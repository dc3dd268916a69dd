//! Coordinate descent over a schedule's knobs.

use std::collections::{BTreeMap, BTreeSet};

use crate::schedule::{Choice, Knob};

pub(super) struct Outcome {
    pub best: Choice,
    /// Whether every value of every knob had its turn before the time ran out.
    pub is_thorough: bool,
}

/// `beats(a, b)` says whether `a` is right, and faster than `b` by more than the noise.
///
/// The first round tries every value of each knob in turn. Later ones try the neighbours of what has
/// been chosen, until nothing gains.
pub(super) fn descend(
    knobs: &BTreeMap<&'static str, Knob>,
    beats: &mut dyn FnMut(&Choice, &Choice) -> bool,
    has_time: &dyn Fn() -> bool,
) -> Outcome {
    let mut best = Choice::new();
    let mut tried = BTreeSet::from([Choice::new()]);
    let mut is_thorough = false;
    'rounds: loop {
        let before = best.clone();
        for (&name, Knob { default, values }) in knobs {
            let place = values.partition_point(|value| value < best.get(name).unwrap_or(default));
            let near = values
                .iter()
                .enumerate()
                .filter(|(other, _)| !is_thorough || other.abs_diff(place) == 1);
            for (_, &value) in near {
                let mut candidate = best.clone();
                candidate.remove(name);
                if value != *default {
                    candidate.insert(name.to_owned(), value);
                }
                if !tried.insert(candidate.clone()) {
                    continue;
                } else if !has_time() {
                    break 'rounds;
                } else if beats(&candidate, &best) {
                    best = candidate;
                }
            }
        }
        is_thorough = true;
        if best == before {
            break;
        }
    }
    // The best of many tries may only have been the luckiest.
    if !best.is_empty() && !beats(&best, &Choice::new()) {
        best.clear();
    }
    Outcome { best, is_thorough }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn knobs() -> BTreeMap<&'static str, Knob> {
        ["a", "b"].map(|name| (name, Knob { default: 2, values: (0..9).collect() })).into()
    }

    #[test]
    fn it_follows_a_valley_that_no_single_knob_crosses() {
        let cost = |choice: &Choice| {
            let [a, b] = ["a", "b"].map(|name| *choice.get(name).unwrap_or(&2));
            (a - b).pow(2) + 2 * (a - 7).pow(2) + 2 * (b - 7).pow(2)
        };
        let outcome = descend(&knobs(), &mut |a, b| cost(a) < cost(b), &|| true);
        assert!(outcome.is_thorough && cost(&outcome.best) == 0, "{:?}", outcome.best);
    }

    #[test]
    fn a_gain_that_does_not_repeat_is_dropped() {
        let mut is_lucky = true;
        assert!(
            descend(&knobs(), &mut |_, _| std::mem::take(&mut is_lucky), &|| true).best.is_empty()
        );
    }

    #[test]
    fn without_time_it_keeps_the_default_and_says_so() {
        let outcome = descend(&knobs(), &mut |_, _| true, &|| false);
        assert!(outcome.best.is_empty() && !outcome.is_thorough);
    }
}
