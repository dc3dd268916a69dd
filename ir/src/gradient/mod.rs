//! Reverse-mode differentiation. `docs/gradients.md` says what it gives; `rules.rs` leads to each
//! op's rule.

mod attention;
mod elementwise;
mod fused;
mod marks;
mod movement;
mod norm;
mod product;
mod reduction;
mod rules;
mod term;
mod window;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::suggestion;
use crate::{Graph, GraphError, Node, Op, Size, Value, unique_names};
pub(crate) use attention::attention_gradients;
use rules::Step;
use term::Tape;
pub use term::Term;

type Result<T> = std::result::Result<T, GraphError>;

/// `source`, with an input `grad_Y` for each float output and an output `grad_X` for each of `wrt`.
pub fn differentiate(source: &Graph, wrt: &[&str]) -> Result<Graph> {
    source.verify()?;
    let source = &source.without_fused_gradients()?;
    let variables = variables(source, wrt)?;
    let mut graph = source.clone();
    let seeds = add_seeds(&mut graph)?;
    let tape = Tape { graph: graph.into(), error: Default::default() };

    let mut sweep = Sweep::new(source, &tape, &variables);
    for (output, seed) in seeds {
        sweep.add(output, tape.term(seed));
    }
    source.values().rev().try_for_each(|value| sweep.step_back(value))?;

    let names = gradient_names(wrt, source.outputs().iter().map(|(name, _)| name.as_str()));
    for (name, &variable) in names.iter().zip(&variables) {
        tape.graph.borrow_mut().label(name);
        let gradient = sweep.total(variable).unwrap_or_else(|| zeros(tape.term(variable)));
        tape.graph.borrow_mut().output(name, gradient.value);
    }
    Ok(tidied(&tape.graph.borrow(), source.values().len()))
}

fn variables(graph: &Graph, wrt: &[&str]) -> Result<Vec<Value>> {
    let fail = GraphError::Signature;
    let name_of = |input: &Value| &*graph.node(*input).name;
    let floats = graph.inputs().iter().filter(|&&input| graph.ty(input).dtype.is_float());
    let choices = format!("the float inputs are [{}]", floats.clone().map(name_of).join(", "));
    if wrt.is_empty() {
        return Err(fail(format!("name an input to differentiate by; {choices}")));
    }
    if let Some(name) = wrt.iter().duplicates().next() {
        return Err(fail(format!("the gradient of `{name}` is asked for twice; name it once")));
    }
    let inputs: FxHashMap<_, _> = graph.inputs().iter().map(|own| (name_of(own), *own)).collect();
    let find = |&name: &&str| match inputs.get(name) {
        Some(&input) if graph.ty(input).dtype.is_float() => Ok(input),
        Some(&input) => Err(fail(format!(
            "input `{name}` is {}, and only floats have gradients; {choices}",
            graph.ty(input)
        ))),
        None => {
            let hint = suggestion(name, floats.clone().map(name_of));
            Err(fail(format!("there is no input `{name}`; {choices}{hint}")))
        }
    };
    wrt.iter().map(find).collect()
}

/// Adds an input for the gradient of each float output, and gives each such output with it.
fn add_seeds(graph: &mut Graph) -> Result<Vec<(Value, Value)>> {
    let outputs = graph.outputs().iter().filter(|(_, value)| graph.ty(*value).dtype.is_float());
    let (names, outputs): (Vec<_>, Vec<_>) = outputs.cloned().unzip();
    let inputs = graph.inputs().iter().map(|&input| &*graph.node(input).name);
    let seed_names = gradient_names(&names.iter().map(String::as_str).collect_vec(), inputs);
    let seed = |(name, seed_name, output): (String, String, Value)| {
        let ty = graph.ty(output).clone();
        if ty.shape.iter().skip(1).any(|size| size.symbols().contains(&Size::ELLIPSIS)) {
            return Err(GraphError::Signature(format!(
                "output `{name}` is {ty}, so its gradient cannot be an input, where `...` can only come first; give those axes names"
            )));
        }
        // An input cannot have a size that depends on data, so it gets one of its own, which is checked.
        graph.label(&seed_name);
        let mut given = ty.clone();
        for axis in 0..ty.rank() {
            let is_late = |symbol: &&str| graph.late_sizes().any(|(late, _)| late == *symbol);
            if ty.shape[axis].symbols().iter().any(is_late) {
                given.shape[axis] = graph.fresh_symbol(&given.shape);
            }
        }
        let mut seed = graph.input(&seed_name, given.clone());
        for (axis, size) in ty.shape.into_iter().enumerate() {
            if std::mem::replace(&mut given.shape[axis], size) != given.shape[axis] {
                seed = graph.add(Op::Reshape { shape: given.shape.clone() }, &[seed])?;
            }
        }
        Ok((output, seed))
    };
    itertools::izip!(names, seed_names, outputs).map(seed).collect()
}

/// `grad_NAME` for each name, or the first of `grad_NAME_2`, `grad_NAME_3`, ... if that is taken.
fn gradient_names<'a>(names: &[&str], taken: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut taken: FxHashSet<_> = taken.map(str::to_owned).collect();
    let plain = names.iter().map(|name| format!("grad_{name}"));
    let plain = plain.map(|name| (taken.insert(name.clone()), name)).collect_vec();
    let free = |(is_free, name): (bool, String)| {
        if is_free {
            Some(name)
        } else {
            (2..).map(|n| format!("{name}_{n}")).find(|name| taken.insert(name.clone()))
        }
    };
    plain.into_iter().filter_map(free).collect()
}

fn zeros(like: Term<'_>) -> Term<'_> {
    like.number(0.0).broadcast(like.shape())
}

/// The way back through a graph, whose values are also the first of the tape's.
struct Sweep<'t> {
    names: Vec<String>,
    source: &'t Graph,
    tape: &'t Tape,
    /// Whether each value is a float that depends on a variable. No other gets a gradient.
    is_active: Vec<bool>,
    /// For each value, what its users have sent back so far.
    parts: Vec<Vec<Term<'t>>>,
    first_results: FxHashMap<&'t [Value], Value>,
    /// For each call with a gradient of its own, what has arrived for each of its upstreams.
    arrived: FxHashMap<&'t [Value], FxHashMap<Value, Value>>,
}

impl<'t> Sweep<'t> {
    fn new(source: &'t Graph, tape: &'t Tape, variables: &[Value]) -> Self {
        let mut is_active = vec![false; source.values().len()];
        for variable in variables.iter() {
            is_active[variable.index()] = true;
        }
        for value in source.values() {
            let Node { op, args, ty, .. } = source.node(value);
            let depends = |arg: &Value| is_active[arg.index()];
            is_active[value.index()] |= match op {
                Op::StopGradient | Op::Upstream => false,
                Op::WithGradient => args[2..].iter().step_by(2).any(depends),
                // Integer codes too, or what is dequantised from them would silently have no gradient.
                Op::Quantize { .. } => args.iter().any(depends),
                // Whatever its first result is, another may be a float.
                _ if !op.regions().is_empty() => args.iter().any(depends),
                _ => ty.dtype.is_float() && args.iter().any(depends),
            };
        }
        let parts = vec![Vec::new(); is_active.len()];
        let first_results = marks::first_results(source);
        Self {
            names: unique_names(source),
            source,
            tape,
            is_active,
            parts,
            first_results,
            arrived: FxHashMap::default(),
        }
    }

    fn add(&mut self, value: Value, gradient: Term<'t>) {
        if self.is_active[value.index()] {
            self.parts[value.index()].push(gradient.sum_to(&self.source.ty(value).shape));
        }
    }

    /// The gradient of a value, rounded once to its dtype.
    fn total(&self, value: Value) -> Option<Term<'t>> {
        let dtype = self.source.ty(value).dtype;
        let sum = |a: Term<'t>, b: Term<'t>| a.cast(dtype.widened()) + b.cast(dtype.widened());
        Some(self.parts[value.index()].iter().copied().reduce(sum)?.cast(dtype))
    }

    fn apply_rule(&mut self, value: Value, dy: Term<'t>) {
        let Node { op, args, .. } = self.source.node(value);
        let terms = args.iter().map(|&arg| self.tape.term(arg)).collect();
        let mut step = Step { args: terms, operand: 0, y: self.tape.term(value), dy };
        for (position, &arg) in args.iter().enumerate() {
            step.operand = position;
            if self.is_active[arg.index()]
                && let Some(gradient) = step.gradient(op)
            {
                self.add(arg, gradient);
            }
        }
    }

    fn step_back(&mut self, value: Value) -> Result<()> {
        let tape = self.tape;
        let Node { op, name, precision, .. } = self.source.node(value);
        if op.is_given() {
            return Ok(());
        }
        // A policy finds a contraction's gradients by its name, so that is to be its alone.
        let own = if op.is_contraction() { &*self.names[value.index()] } else { name };
        tape.graph.borrow_mut().label(&format!("{own}.grad"));
        tape.graph.borrow_mut().precision(*precision);
        match (op, self.total(value)) {
            (Op::WithGradient, dy) => self.own_gradient(value, dy),
            (_, Some(_))
                if op.is_control() || matches!(op, Op::Quantize { .. } | Op::Dequantize { .. }) =>
            {
                let message = format!(
                    "`{name}` has no gradient; put it under `stop_gradient`, or in a function that gives its own"
                );
                return Err(GraphError::Op { op: op.name().into(), message });
            }
            (_, Some(dy)) => self.apply_rule(value, dy),
            (_, None) => {}
        }
        tape.error.get().map_or(Ok(()), |error| {
            let message = format!("cannot build the gradient of `{name}`: {error}");
            Err(GraphError::Op { op: op.name().into(), message })
        })
    }
}

/// Rules build what they might need, each for itself. This drops what is unused or repeated, from the
/// first `forward` values on.
fn tidied(source: &Graph, forward: usize) -> Graph {
    let mut graph = Graph::new(source.name());
    let live = source.liveness();
    let mut new = FxHashMap::default();
    let mut known = FxHashMap::default();
    for value in source.values() {
        let node = source.node(value);
        let must_stay = value.index() < forward || matches!(node.op, Op::Input(_));
        if must_stay || live[value.index()] {
            let key = (
                node.op.clone(),
                node.args.iter().map(|arg| new[arg]).collect_vec(),
                node.precision,
            );
            let found = known.get(&key).copied().filter(|_| !must_stay);
            new.insert(value, found.unwrap_or_else(|| graph.copy(node, &key.1)));
            known.entry(key).or_insert(new[&value]);
        }
    }
    for (name, value) in source.outputs().iter() {
        graph.output(name, new[value]);
    }
    graph
}
