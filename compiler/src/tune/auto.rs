//! Chooses for each contraction the fastest policy that keeps the outputs within a tolerance.
//!
//! Roundings are independent, so their effects on an output add in squares. That makes the choice a
//! knapsack, which is filled greedily. The whole program is then measured, and if it is too far off
//! the knapsack shrinks.

use std::collections::BTreeMap;

use itertools::Itertools;
use opweld_ir::{Graph, Precision, Tensor};
use opweld_runtime::Module;

use super::drift::{Outputs, worst_error};
use crate::cost::policies::{CANDIDATES, Speeds};
use crate::error::Error;
use crate::error::PrecisionError;
use crate::options::Options;
use crate::passes::precision::plan::Measured;
use crate::passes::precision::prepared;
use crate::passes::precision::{
    Contraction, Contractions, OpKind, PrecisionPlan, is_faster, round,
};
use crate::passes::usual::as_called;
use crate::pipeline;
use crate::target::Machine;

/// The least that a failed attempt takes from the squared error of the next.
const SHRINKAGE: f64 = 0.9;

/// The fastest plan for the options' first target under which no output is further than `tolerance`
/// from fp32's on `inputs`, in relative L2 error. The policies that the options or the graph set for
/// an op or a kind stay. The errors are measured on this machine, whatever the target.
///
/// `progress` is called with the runs that are done and those that are known to be needed.
pub fn choose_precision(
    graph: &Graph,
    options: &Options,
    inputs: &[&Tensor],
    tolerance: f64,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<PrecisionPlan, Error> {
    if !(tolerance > 0.0 && tolerance.is_finite()) {
        return Err(PrecisionError::Tolerance(tolerance).into());
    }
    graph.verify()?;
    let sizes = graph.signature().bind(inputs).map_err(Error::Calibration)?;
    if graph.has_control() {
        return one_policy_for_all(graph, options, inputs, tolerance);
    }
    let graph = &*as_called(graph, Some(&sizes));
    let target = options.targets()[0];
    let machine = Machine::of(target).through(options.backend);
    let pins = options.precision.clone().for_all(Precision::Fp32);
    let contractions = Contractions::of(&prepared(graph, &pins)?, &pins)?;
    let values = contractions.all.iter().map(|own| own.value).collect_vec();
    let speeds = Speeds::new(&contractions.graph, &values, &machine, &sizes);
    let candidates = |contraction: &Contraction| {
        let saving = |precision| speeds.saving_ns(contraction.value, precision);
        let free = CANDIDATES.into_iter().filter(|_| contraction.pinned.is_none());
        free.filter_map(|precision| Some((precision, saving(precision)?))).collect()
    };
    let mut search = Search {
        contractions: &contractions,
        host: Options::default().backend(options.backend).cache(options.cache.clone()),
        inputs,
        savings: contractions.all.iter().map(candidates).collect(),
        effects: vec![BTreeMap::new(); contractions.all.len()],
        switchable: BTreeMap::new(),
        progress: Progress { report: progress, done: 0, needed: 2 },
    };
    let reference = search.reference(graph)?;
    let mut budget = tolerance * tolerance;
    loop {
        let (choices, spent) = search.measured_choices(budget)?;
        let chosen = contractions.all.iter().zip(&choices);
        let mut plan = chosen.fold(PrecisionPlan::default(), |plan, (own, choice)| {
            plan.for_op(&own.name, own.pinned.or(*choice).unwrap_or_default())
        });
        let error = worst_error(&search.run_whole(graph, &plan)?, &reference);
        if error <= tolerance {
            let names = contractions.all.iter().map(|own| own.name.clone());
            let effects =
                names.zip(search.effects).filter(|(_, effects)| !effects.is_empty()).collect();
            let target = target.to_string();
            let choices = plan.digest();
            plan.measured = Some(Measured { target, tolerance, error, choices, effects });
            return Ok(plan);
        } else if choices.iter().all(Option::is_none) {
            return Err(PrecisionError::Unreachable { error, tolerance }.into());
        }
        search.progress.needed += 1;
        // With nothing spent, only a negative budget chooses less.
        budget = if spent > 0.0 {
            spent * SHRINKAGE * (tolerance / error).powi(2).max(0.25)
        } else {
            -1.0
        };
    }
}

/// A rounding may change which way a graph with control flow goes, so that its errors do not add up.
/// It gets the coarsest faster policy that keeps the whole of it within the tolerance.
fn one_policy_for_all(
    graph: &Graph,
    options: &Options,
    inputs: &[&Tensor],
    tolerance: f64,
) -> Result<PrecisionPlan, Error> {
    let target = options.targets()[0];
    let host = Options::default().backend(options.backend).cache(options.cache.clone());
    let run = |plan: &PrecisionPlan| {
        let module = module(graph.clone(), &host.clone().precision(plan.clone()))?;
        module.run(inputs).map_err(Error::Calibration)
    };
    let numbers = |outputs: &[Tensor]| outputs.iter().map(Tensor::to_f64).collect();
    let reference = run(&PrecisionPlan::default())?;
    let faster = CANDIDATES.into_iter().filter(|&own| is_faster(target, OpKind::Matmul, own));
    let mut least = f64::INFINITY;
    for precision in faster.sorted().rev().chain([Precision::Fp32]) {
        let mut plan = options.precision.clone().for_all(precision);
        let outputs = run(&plan)?;
        if !outputs.iter().map(Tensor::shape).eq(reference.iter().map(Tensor::shape)) {
            continue;
        }
        let error = worst_error(&numbers(&outputs), &numbers(&reference));
        if error <= tolerance {
            let choices = plan.digest();
            let effects = Default::default();
            plan.measured =
                Some(Measured { target: target.to_string(), tolerance, error, choices, effects });
            return Ok(plan);
        }
        least = least.min(error);
    }
    Err(PrecisionError::Unreachable { error: least, tolerance }.into())
}

struct Search<'a> {
    contractions: &'a Contractions,
    host: Options,
    inputs: &'a [&'a Tensor],
    /// For each contraction, what each faster policy saves, and the errors that have been measured.
    savings: Vec<BTreeMap<Precision, f64>>,
    effects: Vec<BTreeMap<Precision, f64>>,
    /// For each policy, a module that can put one contraction under it, and its outputs with none.
    switchable: BTreeMap<Precision, (Module, Outputs)>,
    progress: Progress<'a>,
}

struct Progress<'a> {
    report: &'a mut dyn FnMut(usize, usize),
    done: usize,
    needed: usize,
}

impl Progress<'_> {
    fn run(
        &mut self,
        module: &Module,
        inputs: &[&Tensor],
        switch: Option<i64>,
    ) -> Result<Outputs, Error> {
        let switch = switch.map(|number| Tensor::new(&[], &[number])).transpose()?;
        let inputs = inputs.iter().copied().chain(&switch).collect_vec();
        let outputs = module.run(&inputs).map_err(Error::Calibration)?;
        self.done += 1;
        (self.report)(self.done, self.needed);
        Ok(outputs.iter().map(Tensor::to_f64).collect())
    }
}

impl Search<'_> {
    fn run_whole(&mut self, graph: &Graph, plan: &PrecisionPlan) -> Result<Outputs, Error> {
        let module = module(graph.clone(), &self.host.clone().precision(plan.clone()))?;
        self.progress.run(&module, self.inputs, None)
    }

    /// The outputs in fp32, if errors can be measured against them.
    fn reference(&mut self, graph: &Graph) -> Result<Outputs, Error> {
        let all = self.contractions.all.iter();
        let plain =
            all.fold(PrecisionPlan::default(), |plan, own| plan.for_op(&own.name, Precision::Fp32));
        let outputs = self.run_whole(graph, &plain)?;
        if let Some(position) = outputs.iter().position(|output| output.iter().any(|x| x.is_nan()))
        {
            return Err(PrecisionError::NotANumber(graph.outputs()[position].0.clone()).into());
        }
        if outputs.iter().flatten().all(|&x| x == 0.0) {
            return Err(PrecisionError::NothingToMeasure.into());
        }
        Ok(outputs)
    }

    /// Choices whose errors have all been measured, and the sum of their squares.
    fn measured_choices(&mut self, budget: f64) -> Result<(Vec<Option<Precision>>, f64), Error> {
        // One measurement of a contraction predicts the others well enough to say which are needed.
        let mut wanted =
            self.savings.iter().map(|savings| savings.keys().next().copied()).collect_vec();
        self.measure(&wanted)?;
        loop {
            let spent;
            (wanted, spent) = self.choose(budget);
            if !self.measure(&wanted)? {
                return Ok((wanted, spent));
            }
        }
    }

    /// Gives whether any of these had not been measured before.
    fn measure(&mut self, wanted: &[Option<Precision>]) -> Result<bool, Error> {
        let wanted = wanted
            .iter()
            .enumerate()
            .filter_map(|(number, precision)| Some((number, (*precision)?)));
        let missing = wanted
            .filter(|(number, precision)| !self.effects[*number].contains_key(precision))
            .collect_vec();
        self.progress.needed += missing.len();
        for &(number, precision) in &missing {
            if !self.switchable.contains_key(&precision) {
                let numbers = self
                    .savings
                    .iter()
                    .positions(|savings| savings.contains_key(&precision))
                    .collect_vec();
                let graph = round::switchable(self.contractions, &numbers, precision)?;
                let module = module(graph, &self.host)?;
                self.progress.needed += 1;
                let plain = self.progress.run(&module, self.inputs, Some(-1))?;
                self.switchable.insert(precision, (module, plain));
            }
            let (module, plain) = &self.switchable[&precision];
            let outputs = self.progress.run(module, self.inputs, Some(number as i64))?;
            self.effects[number].insert(precision, worst_error(&outputs, plain));
        }
        Ok(!missing.is_empty())
    }

    /// The measured error, or else another policy's in proportion to their roundings.
    fn effect(&self, number: usize, precision: Precision) -> f64 {
        let spacing = |precision| match precision {
            Precision::Tf32 => 1.0,
            Precision::Bf32 => 8.0,
            _ => 128.0,
        };
        let effects = &self.effects[number];
        let (&known, error) = effects
            .get_key_value(&precision)
            .or(effects.last_key_value())
            .unwrap_or((&precision, &0.0));
        error * spacing(precision) / spacing(known)
    }

    /// Takes the step that saves the most for its error, while one fits.
    fn choose(&self, budget: f64) -> (Vec<Option<Precision>>, f64) {
        let mut choices = vec![None; self.savings.len()];
        let mut spent = 0.0;
        let worth = |number: usize, choice: Option<Precision>| {
            choice.map_or((0.0, 0.0), |precision| {
                (self.savings[number][&precision], self.effect(number, precision).powi(2))
            })
        };
        loop {
            let all = self
                .savings
                .iter()
                .enumerate()
                .flat_map(|(number, savings)| savings.keys().map(move |&to| (number, to)));
            let steps = all.filter_map(|(number, to)| {
                let old = worth(number, choices[number]);
                let new = worth(number, Some(to));
                let gain = new.0 - old.0;
                let cost = new.1 - old.1;
                let fits = gain > 0.0 && spent + cost <= budget;
                fits.then_some((gain / cost.max(0.0), number, to, cost))
            });
            let Some((_, number, to, cost)) = steps.max_by(|a, b| a.0.total_cmp(&b.0)) else {
                return (choices, spent);
            };
            (choices[number], spent) = (Some(to), spent + cost);
        }
    }
}

/// Untuned, since only its values matter.
fn module(graph: Graph, options: &Options) -> Result<Module, Error> {
    Ok(Module::new(pipeline::artifact(graph, options, |scheduled, _| Ok(scheduled))?)?)
}
