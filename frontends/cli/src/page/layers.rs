//! Finds the stretches of launches that repeat, as a model's layers do.

use std::ops::Range;

/// No layer has more launches than this, and the bound keeps the search linear.
const LONGEST_PERIOD: usize = 512;

/// `period` launches from `start`, so many `times` over.
#[derive(Debug, PartialEq)]
pub(super) struct Stretch {
    pub start: usize,
    pub period: usize,
    pub times: usize,
}

impl Stretch {
    pub fn first(&self) -> Range<usize> {
        self.start..self.start + self.period
    }

    pub fn end(&self) -> usize {
        self.start + self.period * self.times
    }

    /// How many launches folding it hides.
    fn gain(&self) -> usize {
        self.period * (self.times - 1)
    }
}

/// Stretches that cover `items` in order. What does not repeat is a stretch of one.
pub(super) fn fold<T: PartialEq>(items: &[T]) -> Vec<Stretch> {
    let mut stretches = Vec::new();
    let mut start = 0;
    while start < items.len() {
        let rest = &items[start..];
        let of_period = |period: usize| {
            let times = rest.chunks(period).take_while(|chunk| *chunk == &rest[..period]).count();
            Stretch { start, period, times }
        };
        // Of equal gains the last is taken, which is the shortest period.
        let periods = (1..=rest.len().min(LONGEST_PERIOD)).rev();
        let best = periods.map(of_period).max_by_key(Stretch::gain).expect("there is an item");
        start = best.end();
        stretches.push(best);
    }
    stretches
}
