//! Sizes for random inputs, such that the graph's ops accept them.

use std::collections::HashMap;

use itertools::Itertools;
use opweld::{Signature, Size};

/// That of an axis which nothing decides.
const USUAL: i64 = 8;

/// The greatest that is tried.
const MOST: i64 = 4096;

pub(crate) type Sizes<'a> = HashMap<&'a str, i64>;

/// Symbols that are not `given` start at the usual size. While an op refuses them, as a decoder does a mask
/// that is no longer than its cache, the one is changed that leaves the fewest refusals.
pub(crate) fn choose<'a>(
    signature: &Signature,
    symbols: &[&'a str],
    given: &[(String, usize)],
) -> Sizes<'a> {
    let fixed = |symbol: &str| given.iter().find(|(name, _)| name == symbol).map(|&(_, size)| size);
    let start = |&symbol: &&'a str| {
        (symbol, fixed(symbol).map_or(USUAL, |size| size.try_into().unwrap_or(i64::MAX)))
    };
    let mut sizes: Sizes = symbols.iter().map(start).collect();
    let mut free = symbols.iter().copied().filter(|symbol| fixed(symbol).is_none()).collect_vec();
    while let Some(slack) = signature.slacks().find(|slack| is_negative(slack, &sizes)) {
        let involved = free.iter().copied().filter(|symbol| slack.symbols().contains(symbol));
        let mends = involved
            .filter_map(|symbol| mend(signature, slack, &sizes, symbol).map(|best| (symbol, best)));
        // A larger size is the likelier: the smaller ones that fit are mostly those that broadcast.
        let Some((symbol, (_, size))) = mends.min_by_key(|&(_, (left, size))| (left, size < USUAL))
        else {
            break;
        };
        sizes.insert(symbol, size);
        free.retain(|own| *own != symbol);
    }
    sizes
}

fn is_negative(slack: &Size, sizes: &Sizes) -> bool {
    slack.evaluate(&|symbol| sizes.get(symbol).copied()).is_some_and(|value| value < 0)
}

/// The fewest refusals that another size of `symbol` leaves if it satisfies `slack`, and that size.
fn mend<'a>(
    signature: &Signature,
    slack: &Size,
    sizes: &Sizes<'a>,
    symbol: &'a str,
) -> Option<(usize, i64)> {
    let mut sizes = sizes.clone();
    let mut best: Option<(usize, i64)> = None;
    for size in (USUAL + 1..=MOST).chain((1..USUAL).rev()) {
        sizes.insert(symbol, size);
        if is_negative(slack, &sizes) {
            continue;
        }
        let left = signature.slacks().filter(|slack| is_negative(slack, &sizes)).count();
        if left == 0 {
            return Some((0, size));
        } else if best.is_none_or(|(fewest, _)| left < fewest) {
            best = Some((left, size));
        }
    }
    best
}
