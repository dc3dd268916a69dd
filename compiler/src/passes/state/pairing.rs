//! Which output is which input's next value.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use opweld_ir::{Graph, GraphError, Size, Type};

use super::Result;

/// What an input's name has where its output's name has the second. The first that gives a name is taken.
const USUAL_NAMES: [(&str, &str); 10] = [
    ("past_key_values", "present"),
    ("past_key_values", "present_key_values"),
    ("past", "present"),
    ("_in", "_out"),
    ("in_", "out_"),
    ("old_", "new_"),
    ("", "new_"),
    ("", "next_"),
    ("", "updated_"),
    ("state", "stateN"),
];

/// Which output is the next call's input. It parses from `IN=OUT` or `auto`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Pairs `past_key_values.*` with `present.*`, and the like.
    Auto,
    Pair {
        input: String,
        output: String,
    },
}

impl FromStr for State {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text.split_once('=') {
            Some((input, output)) => Ok(Self::Pair { input: input.into(), output: output.into() }),
            None if text == "auto" => Ok(Self::Auto),
            None => Err("expected auto, or an input and an output such as past=present"),
        }
    }
}

pub(super) fn refused(message: impl fmt::Display) -> GraphError {
    GraphError::Signature(format!("state: {message}"))
}

/// The position of each pair's input, and of its output.
pub(super) fn paired_positions(graph: &Graph, wanted: &[State]) -> Result<Vec<(usize, usize)>> {
    let inputs = graph.inputs().iter().map(|&input| &*graph.node(input).name).collect_vec();
    let outputs = graph.outputs().iter().map(|(name, _)| name.as_str()).collect_vec();
    let mut pairs = Vec::new();
    for state in wanted {
        if let State::Pair { input, output } = state {
            pairs.push((position("input", &inputs, input)?, position("output", &outputs, output)?));
            continue;
        }
        for (input, name) in inputs.iter().enumerate() {
            pairs.extend(usual_output(name, &outputs).map(|output| (input, output)));
        }
    }
    if pairs.is_empty() {
        return Err(refused(
            "no input and output are named like `past_key_values.0.key` and `present.0.key`; name \
             each pair as IN=OUT",
        ));
    }

    let pairs = pairs.into_iter().unique().collect_vec();
    let inputs_twice = pairs.iter().map(|&(input, _)| inputs[input]).duplicates();
    let outputs_twice = pairs.iter().map(|&(_, output)| outputs[output]).duplicates();
    if let Some(name) = inputs_twice.chain(outputs_twice).next() {
        return Err(refused(format!("`{name}` is in two pairs; keep one")));
    }
    for &(input, output) in &pairs {
        let (name, value) = &graph.outputs()[output];
        let from = graph.ty(*value);
        let to = graph.ty(graph.inputs()[input]);
        if !may_fit(from, to) {
            let input = inputs[input];
            return Err(refused(format!(
                "output `{name}` is {from}, which input `{input}` of {to} cannot take"
            )));
        }
    }
    Ok(pairs)
}

fn position(kind: &str, names: &[&str], name: &str) -> Result<usize> {
    names.iter().position(|own| *own == name).ok_or_else(|| {
        let hint = opweld_ir::suggestion(name, names.iter().copied());
        refused(format!("there is no {kind} `{name}`{hint}"))
    })
}

fn usual_output(input: &str, outputs: &[&str]) -> Option<usize> {
    let usual = USUAL_NAMES.iter().filter(|(own, _)| input.contains(own));
    let mut names = usual.map(|(own, other)| input.replacen(own, other, 1));
    names.find_map(|name| outputs.iter().position(|own| *own == name))
}

/// Symbolic sizes are left for each call to check.
fn may_fit(from: &Type, to: &Type) -> bool {
    let differ =
        |(a, b): (&Size, &Size)| a != b && a.as_constant().is_some() && b.as_constant().is_some();
    from.dtype == to.dtype
        && from.rank() == to.rank()
        && !from.shape.iter().zip(&to.shape).any(differ)
}
