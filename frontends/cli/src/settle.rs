//! From the flags to the options that a graph is compiled with: its precision plan, and its tuning.

use std::num::NonZero;

use anyhow::Result;
use opweld::{Graph, Options, PrecisionPlan, Size, Tuning};

use crate::args::Build;
use crate::inputs::Inputs;
use crate::progress::Progress;

impl Build {
    /// A search for the plan and the tuner measure on `inputs`, or without any, on random ones.
    pub fn settled(
        &self,
        graph: &Graph,
        inputs: Option<&Inputs>,
        threads: Option<NonZero<usize>>,
    ) -> Result<(PrecisionPlan, Options)> {
        let mut options = self.options();
        if let Some(samples) = inputs.filter(|inputs| inputs.notice.is_none()) {
            let sizes = graph.signature().bind(&samples.refs())?;
            for symbol in graph.symbols() {
                options = options.hint(symbol, sizes.len(&Size::symbol(symbol))?);
            }
        }
        let plan = self.policies.plan(graph, &options, inputs)?;
        Ok((plan.clone(), self.tuned(options.precision(plan), inputs, threads)))
    }

    /// `options`, tuned for these inputs and threads if that is asked for.
    pub fn tuned(
        &self,
        options: Options,
        inputs: Option<&Inputs>,
        threads: Option<NonZero<usize>>,
    ) -> Options {
        if !self.tune {
            return options;
        }
        let bar = Progress::new("tuning: kernel");
        let mut tuning = Tuning::default().progress(move |done, all| bar.show(done, all));
        tuning = self.tune_seconds.into_iter().fold(tuning, Tuning::within);
        tuning = threads.into_iter().map(NonZero::get).fold(tuning, Tuning::threads);
        options
            .tune(inputs.into_iter().map(|inputs| inputs.tensors.clone()).fold(tuning, Tuning::on))
    }
}
