//! A schedule's parameters, as the tuner sees them.
//!
//! A schedule asks for each by name, and says which values would be right. The tuner learns what there
//! is to turn from those questions, so it knows no skeleton and no target.

use std::cell::RefCell;
use std::collections::BTreeMap;

/// The knobs that are not at their defaults.
pub(crate) type Choice = BTreeMap<String, i64>;

#[derive(Debug, Clone)]
pub(crate) struct Knob {
    pub default: i64,
    /// In order, the default among them.
    pub values: Vec<i64>,
}

#[derive(Default)]
pub(crate) struct Knobs {
    chosen: Choice,
    asked: RefCell<BTreeMap<&'static str, Knob>>,
}

impl Knobs {
    pub fn new(chosen: Choice) -> Self {
        Self { chosen, ..Self::default() }
    }

    /// A chosen value that is not among `others` is ignored, so no stored choice can do harm.
    pub fn get(
        &self,
        name: &'static str,
        default: i64,
        others: impl IntoIterator<Item = i64>,
    ) -> i64 {
        let mut values: Vec<_> = others.into_iter().chain([default]).collect();
        values.sort_unstable();
        values.dedup();
        let value = self.chosen.get(name).copied().filter(|value| values.contains(value));
        self.asked.borrow_mut().insert(name, Knob { default, values });
        value.unwrap_or(default)
    }

    /// One of `items`, which are known by their positions.
    pub fn pick<T: Copy>(&self, name: &'static str, default: usize, items: &[T]) -> T {
        items[self.get(name, default as i64, 0..items.len() as i64) as usize]
    }

    pub fn into_asked(self) -> BTreeMap<&'static str, Knob> {
        self.asked.into_inner()
    }
}
