//! RNN, GRU and LSTM. The products with the input are made for all steps at once, and a loop then runs
//! both directions together:
//!
//! ```text
//! inputs = x W + bias, as [time, directions, batch, gates], with the backward direction reversed
//! for each step: state = cell(inputs[step] + hidden R, state)
//! ```

use itertools::Itertools;
use opweld_ir::Binary::{Add, Gt, Lt, Max, Min, Mul};
use opweld_ir::Unary::{Abs, Tanh};
use opweld_ir::{DType, Op, Size, Value};

use super::Table;
use super::Translation::Many;
use super::activation::{elu, leaky, ramp};
use super::indexing::reversed_in_time;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::Node;

pub(super) const OPS: Table = &[
    ("GRU", Many(|g, n| layer(g, n, Cell::Gru, weights(n)?))),
    ("LSTM", Many(|g, n| layer(g, n, Cell::Lstm, weights(n)?))),
    ("RNN", Many(|g, n| layer(g, n, Cell::Plain, weights(n)?))),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cell {
    Plain,
    Gru,
    Lstm,
}

impl Cell {
    fn gates(self) -> i64 {
        match self {
            Self::Plain => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    fn usual_activations(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &["Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        }
    }
}

#[derive(Clone, PartialEq)]
struct Activation {
    name: String,
    alpha: f64,
    beta: f64,
}

impl Activation {
    /// For each direction, those of a cell. Each takes as many of the listed parameters as it has.
    fn all(n: &Node, cell: Cell, directions: usize) -> Result<Vec<Vec<Self>>> {
        let usual = cell.usual_activations();
        let mut names = n.texts("activations")?;
        if names.is_empty() {
            names = usual.repeat(directions).into_iter().map(String::from).collect();
        } else if names.len() < usual.len() * directions {
            refuse!("expected {} activations, but found {names:?}", usual.len() * directions);
        }
        let mut alphas = n.floats("activation_alpha")?.unwrap_or_default().iter();
        let mut betas = n.floats("activation_beta")?.unwrap_or_default().iter();
        let activation = |name: &String| {
            let name = name.to_lowercase();
            let (alpha, beta) = match &*name {
                "affine" => (Some(1.0), Some(0.0)),
                "scaledtanh" => (Some(1.0), Some(1.0)),
                "hardsigmoid" => (Some(0.2), Some(0.5)),
                "leakyrelu" => (Some(0.01), None),
                "thresholdedrelu" | "elu" => (Some(1.0), None),
                _ => (None, None),
            };
            let alpha = alpha.map_or(0.0, |usual| alphas.next().map_or(usual, |&own| own.into()));
            let beta = beta.map_or(0.0, |usual| betas.next().map_or(usual, |&own| own.into()));
            Self { name, alpha, beta }
        };
        let all = names.iter().map(activation).collect_vec();
        Ok(all.chunks(usual.len()).take(directions).map(<[_]>::to_vec).collect())
    }

    fn apply(&self, g: &mut Builder, x: Value) -> Result<Value> {
        let Self { ref name, alpha, beta } = *self;
        match &**name {
            "sigmoid" => g.add(Op::Sigmoid, &[x]),
            "tanh" => g.add(Tanh, &[x]),
            "relu" => g.add(Op::Relu, &[x]),
            "softplus" => g.add(Op::Softplus, &[x]),
            "softsign" => g.formula([x], |[x]| x / (x.map(Abs) + 1.0)),
            "affine" => g.formula([x], |[x]| x * alpha + beta),
            "scaledtanh" => g.formula([x], |[x]| (x * beta).map(Tanh) * alpha),
            "thresholdedrelu" => g.formula([x], |[x]| x.only_if(x.binary(Gt, alpha))),
            "hardsigmoid" => ramp(g, x, alpha, beta),
            "leakyrelu" => leaky(g, x, alpha),
            "elu" => elu(g, x, alpha),
            _ => refuse!("there is no activation `{name}`"),
        }
    }
}

/// What a step does, beyond its tensors.
struct Step {
    activations: Vec<Vec<Activation>>,
    clip: Option<f64>,
    /// GRU's `linear_before_reset`, or LSTM's `input_forget`.
    is_variant: bool,
}

impl Step {
    /// The cell's activation at `position`, of `[directions, batch, hidden]`.
    fn activate(&self, g: &mut Builder, position: usize, x: Value) -> Result<Value> {
        let own = self.activations.iter().map(|all| &all[position]);
        if own.clone().all_equal() {
            return self.activations[0][position].apply(g, x);
        }
        let halves = g.chunks(x, 0, 2)?;
        let halves =
            own.zip(halves).map(|(activation, half)| activation.apply(g, half)).try_collect()?;
        g.concat(halves, 0)
    }

    fn gate(&self, g: &mut Builder, position: usize, x: Value) -> Result<Value> {
        let x = self
            .clip
            .map_or(Ok(x), |most| g.formula([x], |[x]| x.binary(Min, most).binary(Max, -most)))?;
        self.activate(g, position, x)
    }

    fn plain(&self, g: &mut Builder, input: Value, hidden: Value, r: Value) -> Result<Vec<Value>> {
        let sums = g.formula([input, hidden, r], |[input, hidden, r]| {
            hidden.with(Op::Matmul, &[r]) + input
        })?;
        Ok(vec![self.gate(g, 0, sums)?])
    }

    /// `bias` is that of the candidate's recurrent product.
    fn gru(
        &self,
        g: &mut Builder,
        input: Value,
        hidden: Value,
        r: Value,
        bias: Value,
    ) -> Result<Vec<Value>> {
        let inputs = g.chunks(input, 2, 3)?;
        let size = g.ty(hidden).shape[2].clone();
        let together = if self.is_variant { 3 } else { 2 };
        let first = g.slice(r, 2, 0.into(), &size * together, 1)?;
        let products = g.matmul(hidden, first)?;
        let products = g.chunks(products, 2, together)?;
        let [update, reset] = [0, 1].map(|gate| {
            g.binary(Add, inputs[gate], products[gate]).and_then(|sum| self.gate(g, 0, sum))
        });
        let sum = if self.is_variant {
            g.formula([inputs[2], reset?, products[2], bias], |[input, reset, product, bias]| {
                input + reset * (product + bias)
            })?
        } else {
            let last = g.slice(r, 2, &size * 2, size, 1)?;
            g.formula(
                [inputs[2], reset?, hidden, last, bias],
                |[input, reset, hidden, r, bias]| {
                    (reset * hidden).with(Op::Matmul, &[r]) + bias + input
                },
            )?
        };
        let candidate = self.gate(g, 1, sum)?;
        Ok(vec![g.formula([update?, candidate, hidden], |[update, new, old]| {
            (1.0 - update) * new + update * old
        })?])
    }

    fn lstm(
        &self,
        g: &mut Builder,
        input: Value,
        state: &[Value],
        r: Value,
        peepholes: Option<Value>,
    ) -> Result<Vec<Value>> {
        let sums = g.formula([input, state[0], r], |[input, hidden, r]| {
            hidden.with(Op::Matmul, &[r]) + input
        })?;
        // The gates are input, output, forget and cell.
        let sums = g.chunks(sums, 2, 4)?;
        let peepholes = peepholes.map(|all| g.chunks(all, 2, 3)).transpose()?;
        let gate = |g: &mut Builder, number: usize, cell: Value| {
            let Some(peepholes) = &peepholes else { return self.gate(g, 0, sums[number]) };
            let sum = g
                .formula([sums[number], peepholes[number], cell], |[sum, weight, cell]| {
                    sum + weight * cell
                })?;
            self.gate(g, 0, sum)
        };
        let admits = gate(g, 0, state[1])?;
        let keeps = if self.is_variant {
            g.formula([admits], |[admits]| 1.0 - admits)?
        } else {
            gate(g, 2, state[1])?
        };
        let candidate = self.gate(g, 1, sums[3])?;
        let cell = g
            .formula([keeps, state[1], admits, candidate], |[keeps, old, admits, new]| {
                keeps * old + admits * new
            })?;
        let shows = gate(g, 1, cell)?;
        let shown = self.activate(g, 2, cell)?;
        Ok(vec![g.binary(Mul, shows, shown)?, cell])
    }
}

fn weights(n: &Node) -> Result<[Value; 2]> {
    Ok([n.input(1)?, n.input(2)?])
}

/// `w` and `r` are `[directions, gates, summed]`.
pub(super) fn layer(
    g: &mut Builder,
    n: &Node,
    cell: Cell,
    [w, r]: [Value; 2],
) -> Result<Vec<Value>> {
    n.ignore(&["hidden_size", "output_sequence"]);
    let backwards: &[bool] = n.choice(
        "direction",
        &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])],
    )?;
    let step = Step {
        activations: Activation::all(n, cell, backwards.len())?,
        clip: n.float("clip")?,
        is_variant: n
            .flag(if cell == Cell::Gru { "linear_before_reset" } else { "input_forget" }, false)?,
    };
    let batch_first = usize::from(n.flag("layout", false)?);
    let dtype = g.dtype(n.input(0)?);
    let time_first = |g: &mut Builder, x: Value| {
        g.dims::<3>(x)?;
        let x = g.move_axis(x, batch_first, 0)?;
        g.cast(x, dtype.widened())
    };
    let x = time_first(g, n.input(0)?)?;
    let [time, batch, _] = g.dims(x)?;
    let [_, _, size] = g.dims(r)?;
    let directions = Size::from(backwards.len() as i64);
    let shape = [directions.clone(), batch.clone(), size.clone()];
    let operand = |g: &mut Builder, x: Value, shape: [Size; 3]| {
        g.reshape(x, shape).and_then(|x| g.cast(x, dtype.widened()))
    };
    let lens = n.optional(4).map(|lens| g.reshape(lens, [batch.clone()])).transpose()?;

    let width = &size * cell.gates();
    let none = g.full(dtype, 0.0, [directions.clone(), &width * 2])?;
    let biases =
        operand(g, n.optional(3).unwrap_or(none), [directions.clone(), 2.into(), width.clone()])?;
    let (bias, mut extra) = split_biases(g, biases, cell, &size)?;
    if let Some(peepholes) = n.optional(7) {
        extra = Some(operand(g, peepholes, [directions.clone(), 1.into(), &size * 3])?);
    }
    let w = g.cast(w, dtype.widened())?;
    let inputs = inputs_by_step(g, [x, w, bias], backwards, lens)?;
    let r = operand(g, r, [directions, width, size])?;
    let r = g.transpose(r, [0, 2, 1])?;
    let mut initial = Vec::new();
    for position in 5..6 + usize::from(cell == Cell::Lstm) {
        let zeros = g.full(dtype.widened(), 0.0, shape.clone())?;
        let given = n.optional(position).map(|state| time_first(g, state)).transpose()?;
        initial.push(g.reshape(given.unwrap_or(zeros), shape.clone())?);
    }

    let fixed = [inputs, r].into_iter().chain(extra).chain(lens).collect_vec();
    let mut results = g.repeat(&time, &initial, &fixed, |g, trip| {
        let input = g.gather(trip.fixed[0], 0, trip.number)?;
        let extra = extra.map(|_| trip.fixed[2]);
        let next = match (cell, extra) {
            (Cell::Lstm, _) => step.lstm(g, input, &trip.carried, trip.fixed[1], extra)?,
            (_, Some(bias)) => step.gru(g, input, trip.carried[0], trip.fixed[1], bias)?,
            (_, None) => step.plain(g, input, trip.carried[0], trip.fixed[1])?,
        };
        let Some(&lens) = trip.fixed.last().filter(|_| lens.is_some()) else {
            return Ok([&next[..], &next[..1]].concat());
        };
        // A sequence that has ended keeps its state, and gives zeros.
        let lens = g.append_axes(lens, 1)?;
        let is_running =
            g.formula([trip.number, lens], |[step, len]| step.binary(Lt, len.cast(DType::I64)))?;
        let mut results: Vec<_> = next
            .iter()
            .zip(trip.carried)
            .map(|(&new, old)| g.select(is_running, new, old))
            .try_collect()?;
        results.push(g.select(is_running, next[0], 0.0)?);
        Ok(results)
    })?;

    let steps = results.pop().expect("the hidden state is stacked");
    let y = in_time_order(g, steps, backwards, lens)?;
    let mut outputs = vec![g.move_axis(y, 2 * batch_first, 0)?];
    for state in results {
        outputs.push(g.move_axis(state, batch_first, 0)?);
    }
    outputs.into_iter().map(|output| g.cast(output, dtype)).collect()
}

/// The sum of both biases, and for a GRU the one that it has to keep apart.
fn split_biases(
    g: &mut Builder,
    biases: Value,
    cell: Cell,
    size: &Size,
) -> Result<(Value, Option<Value>)> {
    let [of_input, of_hidden] = g.chunks(biases, 1, 2)?[..] else { unreachable!("there are two") };
    if cell != Cell::Gru {
        return Ok((g.binary(Add, of_input, of_hidden)?, None));
    }
    let of_gates = g.slice(of_hidden, 2, 0.into(), size * 2, 1)?;
    let of_gates = g.pad(of_gates, 2, 0.into(), size.clone())?;
    Ok((
        g.binary(Add, of_input, of_gates)?,
        Some(g.slice(of_hidden, 2, size * 2, size.clone(), 1)?),
    ))
}

fn inputs_by_step(
    g: &mut Builder,
    [x, w, bias]: [Value; 3],
    backwards: &[bool],
    lens: Option<Value>,
) -> Result<Value> {
    g.dims::<3>(w)?;
    let mut directions = Vec::new();
    for (direction, &is_backward) in (0..).zip(backwards) {
        let w = g.entry(w, 0, direction)?;
        let w = g.transpose(w, [1, 0])?;
        let bias = g.entry(bias, 0, direction)?;
        let products = g.matmul(x, w)?;
        let sums = g.binary(Add, products, bias)?;
        directions.push(if is_backward { reversed_in_time(g, sums, lens)? } else { sums });
    }
    g.stack(&directions, 1)
}

fn in_time_order(
    g: &mut Builder,
    steps: Value,
    backwards: &[bool],
    lens: Option<Value>,
) -> Result<Value> {
    let mut directions = Vec::new();
    for (direction, &is_backward) in (0..).zip(backwards) {
        let own = g.entry(steps, 1, direction)?;
        directions.push(if is_backward { reversed_in_time(g, own, lens)? } else { own });
    }
    g.stack(&directions, 1)
}
