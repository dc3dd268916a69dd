//! Several kernels for one launch, each for some of the sizes.
//!
//! A condition on sizes is a size that is one or zero. It multiplies a variant's number of tiles.

use itertools::Itertools;
use opweld_ir::{Graph, Size, Symbol};

use crate::analysis::rows::Rows;
use crate::fuse::Frame;
use crate::schedule::{Schedule, Stage, Task};

pub(super) struct Variants {
    stages: Vec<Stage>,
    /// The condition that none of them serves the call.
    unserved: Size,
}

impl Variants {
    pub fn new() -> Self {
        Self { stages: Vec::new(), unserved: 1.into() }
    }

    /// Serves the calls that meet `condition` and no earlier one, if there can be any. It gives the
    /// condition for those.
    pub fn add(&mut self, condition: Size, build: impl FnOnce() -> Stage) -> Size {
        if condition == 0 || self.unserved == 0 {
            return 0.into();
        }
        let stage = build();
        let served = self.unserved.minimum(&condition);
        self.unserved =
            if condition == 1 { 0.into() } else { self.unserved.minimum(-&condition + 1) };
        let is_variant = !self.stages.is_empty();
        self.stages.push(Stage { tiles: &stage.tiles * &served, is_variant, ..stage });
        served
    }
}

impl From<Variants> for Schedule {
    fn from(variants: Variants) -> Self {
        Self { stages: variants.stages, panels: None }
    }
}

/// A body for the calls in which some symbols are multiples of a vector.
pub(super) struct Aligned {
    multiples: Vec<(Symbol, i64)>,
    body: Graph,
    pub condition: Size,
}

impl Aligned {
    /// Makes each size a multiple of the number beside it, if it is a product with a symbol in it.
    pub fn of(source: &Graph, wanted: &[(&Size, i64)]) -> Self {
        let mut aligned =
            Self { multiples: Vec::new(), body: Graph::new(source.name()), condition: 1.into() };
        let last_axes = source.inputs().iter().filter_map(|&input| source.ty(input).shape.last());
        let last_axes = last_axes.flat_map(Size::symbols).collect_vec();
        for &(size, unit) in wanted.iter().sorted_by_key(|(_, unit)| -unit) {
            let symbols = size.hinted_symbols().into_iter();
            let factors = symbols.filter(|&own| size.exact_div(Size::from(own.clone())).is_some());
            if aligned.size(size).exact_div(unit).is_none()
                && let Some(symbol) = factors.max_by_key(|&own| last_axes.contains(&&**own))
            {
                aligned.multiples.push((symbol.clone(), unit));
                let symbol = Size::from(symbol.clone());
                aligned.condition =
                    aligned.condition.minimum(symbol.at_most(aligned.size(&symbol)));
            }
        }
        aligned.body = source.respelled(|size| aligned.size(size));
        aligned
    }

    /// The same size in those calls, spelled so that its factor shows.
    pub fn size(&self, size: &Size) -> Size {
        size.substitute(&|name| {
            let (symbol, unit) = self.multiples.iter().find(|(symbol, _)| **symbol == *name)?;
            Some(Size::from(symbol.clone()).floor_div(*unit) * *unit)
        })
    }

    pub fn frame(&self, frame: &Frame) -> Frame {
        let Rows { outer, runs, inner, run } = &frame.rows;
        let [outer, runs, inner, run] = [outer, runs, inner, run].map(|size| self.size(size));
        Frame { rows: Rows { outer, runs, inner, run }, ..frame.clone() }
    }

    /// The body's values keep their numbers.
    pub fn task<'a>(&'a self, task: Task<'a>) -> Task<'a> {
        Task { body: &self.body, ..task }
    }
}
