//! Cuts a graph at its control ops. What lies between them becomes the bodies of `call` ops.
//!
//! Each value is made in the first part that can make it, so there are as few parts as there can be.
//! Views, and what depends on constants and sizes alone, are made again by each part that reads them.
//! Inputs are cast or dequantised in the first part that reads the result, whose kernels can then fuse that.

use indexmap::IndexSet;
use itertools::Itertools;
use opweld_ir::{Graph, GraphError, Node, Op, Region, Type, Value};
use rustc_hash::{FxBuildHasher, FxHashMap};

type Result<T = ()> = std::result::Result<T, GraphError>;
type Values = IndexSet<Value, FxBuildHasher>;

/// `source` is settled. In the result, the live ops that are not control ops only spell sizes.
pub(crate) fn outlined(source: &Graph) -> Result<Graph> {
    if !source.has_control() {
        return Ok(source.clone());
    }
    let cuts = Cuts::of(source);
    let mut flow = Flow { source, graph: Graph::new(source.name()), new: FxHashMap::default() };
    for &input in source.inputs() {
        flow.new.insert(input, flow.graph.copy(source.node(input), &[]));
    }
    for (stage, part) in cuts.parts().iter().enumerate() {
        flow.call(part)?;
        flow.control(&cuts.controls(stage))?;
    }
    for (name, output) in source.outputs() {
        flow.graph.output(name, flow.new[output]);
    }
    flow.keep_checks(&cuts.is_live)?;
    Ok(flow.graph)
}

struct Cuts<'g> {
    source: &'g Graph,
    is_live: Vec<bool>,
    /// The part that makes each value. A control op comes after the part that has its number.
    stages: Vec<usize>,
    is_remade: Vec<bool>,
}

#[derive(Default, Clone)]
struct Part {
    operands: Values,
    nodes: Vec<Value>,
    results: Values,
}

impl<'g> Cuts<'g> {
    fn of(source: &'g Graph) -> Self {
        let mut stages: Vec<usize> = Vec::new();
        let mut is_fixed: Vec<bool> = Vec::new();
        let mut is_remade = Vec::new();
        for Node { op, args, .. } in source.values().map(|value| source.node(value)) {
            let ready =
                |own: Value| stages[own.index()] + usize::from(source.node(own).op.is_control());
            let binders =
                source.binders_of(op).into_iter().filter(|own| own.index() < stages.len());
            stages.push(match op {
                Op::ResultOf { .. } => stages[args[0].index()],
                _ => args.iter().copied().chain(binders).map(ready).max().unwrap_or(0),
            });
            let fixed = !is_given(op) && args.iter().all(|arg| is_fixed[arg.index()]);
            is_fixed.push(fixed);
            is_remade.push(fixed || op.is_view());
        }
        let mut cuts = Self { source, is_live: source.liveness(), stages, is_remade };
        cuts.postpone_decoding();
        cuts
    }

    /// Otherwise the first part would store the decoded weights of all the others.
    fn postpone_decoding(&mut self) {
        let source = self.source;
        let mut is_of_inputs: Vec<bool> = Vec::new();
        for Node { op, args, .. } in source.values().map(|value| source.node(value)) {
            let decodes = op.is_elementwise()
                || op.is_view()
                || matches!(op, Op::Dequantize { .. } | Op::Concat { .. });
            let has_such_args = args.iter().all(|arg| is_of_inputs[arg.index()]);
            is_of_inputs.push(op.is_given() || decodes && has_such_args);
        }
        let mut first_read = vec![usize::MAX; self.stages.len()];
        for (_, output) in source.outputs() {
            first_read[output.index()] = self.stages[output.index()];
        }
        for value in source.values().rev().filter(|value| self.is_live[value.index()]) {
            let node = source.node(value);
            let own = value.index();
            if is_of_inputs[own] && !node.op.is_given() && first_read[own] != usize::MAX {
                self.stages[own] = first_read[own];
            }
            for arg in &node.args {
                first_read[arg.index()] = first_read[arg.index()].min(self.stages[own]);
            }
        }
    }

    fn live(&self) -> impl Iterator<Item = Value> {
        self.source.values().filter(|value| self.is_live[value.index()])
    }

    /// The control ops that follow a part, each with its further results right behind it.
    fn controls(&self, stage: usize) -> Vec<Value> {
        let node = |value: Value| self.source.node(value);
        let own = self
            .live()
            .filter(|&value| self.stages[value.index()] == stage && node(value).op.is_control());
        let first = |value: &Value| match node(*value).op {
            Op::ResultOf { .. } => node(*value).args[0],
            _ => *value,
        };
        own.sorted_by_key(first).collect()
    }

    fn parts(&self) -> Vec<Part> {
        let source = self.source;
        let count = self.live().map(|value| self.stages[value.index()]).max().unwrap_or(0) + 1;
        let mut parts = vec![Part::default(); count];
        // An input that is an output is copied, so that the flow owns all its results.
        let outputs = source.outputs().iter().map(|(_, output)| *output);
        let mut wanted =
            outputs.filter(|&output| !source.node(output).op.is_control()).collect_vec();
        for node in self.live().map(|value| source.node(value)).filter(|node| node.op.is_control())
        {
            let is_made =
                |&&arg: &&Value| !is_given(&source.node(arg).op) && !spells_size(source, node, arg);
            wanted.extend(node.args.iter().filter(is_made));
        }
        for value in wanted {
            parts[self.stages[value.index()]].results.insert(value);
        }
        for stage in (0..count).rev() {
            self.fill(&mut parts, stage);
        }
        parts
    }

    /// Finds what a part's results need, and asks earlier parts for theirs.
    fn fill(&self, parts: &mut [Part], stage: usize) {
        let mut seen = parts[stage].results.clone();
        let mut next = 0;
        while let Some(&value) = seen.get_index(next) {
            next += 1;
            let node = self.source.node(value);
            let own = self.stages[value.index()];
            if is_given(&node.op) {
                parts[stage].operands.insert(value);
            } else if own < stage && !self.is_remade[value.index()] {
                parts[own].results.insert(value);
                parts[stage].operands.insert(value);
            } else {
                parts[stage].nodes.push(value);
                seen.extend(&node.args);
            }
        }
        parts[stage].nodes.sort();
    }
}

/// Whether the flow has the value without any part making it.
fn is_given(op: &Op) -> bool {
    matches!(op, Op::Input(_)) || op.is_control()
}

/// Whether `user` takes nothing but sizes from `arg`, which the runtime can work out by itself.
fn spells_size(source: &Graph, user: &Node, arg: Value) -> bool {
    let node = source.node(arg);
    match (&user.op, &node.op) {
        (Op::BindSize { .. }, Op::Size { .. }) => true,
        _ => node.ty.count() == 0,
    }
}

struct Flow<'g> {
    source: &'g Graph,
    graph: Graph,
    new: FxHashMap<Value, Value>,
}

impl Flow<'_> {
    fn call(&mut self, part: &Part) -> Result {
        let source = self.source;
        let Some(&first) = part.results.first() else { return Ok(()) };
        let mut body = self.graph.nested(source.name());
        let mut inner = FxHashMap::default();
        for &operand in &part.operands {
            let Node { name, ty, .. } = source.node(operand);
            inner.insert(operand, body.input(&body.unused_input_name(name), ty.clone()));
        }
        for &value in &part.nodes {
            let node = source.node(value);
            let args = node.args.iter().map(|arg| inner[arg]).collect_vec();
            inner.insert(value, body.copy(node, &args));
        }
        for (number, result) in part.results.iter().enumerate() {
            body.output(&format!("{}.{number}", source.node(*result).name), inner[result]);
        }

        self.graph.label(&source.node(first).name);
        let operands = part.operands.iter().map(|operand| self.new[operand]).collect();
        let (body, args) = self.graph.region(body, operands)?;
        let call =
            self.graph.add(Op::Call { body, shape: source.ty(first).shape.clone() }, &args)?;
        self.new.insert(first, call);
        for (position, &result) in part.results.iter().enumerate().skip(1) {
            let Type { dtype, shape, .. } = source.ty(result).clone();
            self.new
                .insert(result, self.graph.add(Op::ResultOf { position, dtype, shape }, &[call])?);
        }
        Ok(())
    }

    fn control(&mut self, values: &[Value]) -> Result {
        let source = self.source;
        for &value in values {
            let mut node = source.node(value).clone();
            let mut args = Vec::new();
            for &arg in &node.args {
                let own = source.node(arg);
                args.push(match own.op {
                    _ if is_given(&own.op) || !spells_size(source, &node, arg) => self.new[&arg],
                    Op::Size { .. } => self.graph.copy(own, &[]),
                    _ => self.stand_in(&own.ty)?,
                });
            }
            node.op = node.op.map_regions(|region| Region::new(outlined(region)?))?;
            self.new.insert(value, self.graph.copy(&node, &args));
        }
        Ok(())
    }

    fn stand_in(&mut self, ty: &Type) -> Result<Value> {
        let zero = self.graph.scalar(ty.dtype, 0.0);
        self.graph.add(Op::Broadcast { shape: ty.shape.clone() }, &[zero])
    }

    /// The ops that no output needs are still there for what they ask of sizes.
    fn keep_checks(&mut self, is_live: &[bool]) -> Result {
        let source = self.source;
        let is_dead = |value: &Value| {
            !is_live[value.index()] && !matches!(source.node(*value).op, Op::Input(_))
        };
        for value in source.values().filter(is_dead) {
            let node = source.node(value);
            let mut args = Vec::new();
            for &arg in &node.args {
                args.push(match self.new.get(&arg) {
                    Some(&known) => known,
                    None => self.stand_in(source.ty(arg))?,
                });
            }
            self.new.insert(value, self.graph.copy(node, &args));
        }
        Ok(())
    }
}
