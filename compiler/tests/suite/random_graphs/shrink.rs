//! Makes a failing call as small as it can be and still fail, and writes it to files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use opweld::{Graph, Op, Tensor, Value, interpret};
use safetensors::tensor::TensorView;

#[derive(Clone)]
pub struct Call {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
}

/// What stands for a value in a smaller graph.
enum Stand {
    Operand(Value),
    Input(Tensor),
}

impl Call {
    pub fn refs(&self) -> Vec<&Tensor> {
        self.inputs.iter().collect()
    }

    pub fn shrunk(mut self, fails: impl Fn(&Self) -> bool) -> Self {
        let is_valid = |call: &Self| {
            call.graph.verify().is_ok() && interpret(&call.graph, &call.refs()).is_ok()
        };
        loop {
            let mut smaller = self.neighbours().filter(|call| call.weight() < self.weight());
            let Some(next) = smaller.find(|call| is_valid(call) && fails(call)) else {
                return self.clone();
            };
            drop(smaller);
            self = next;
        }
    }

    /// What shrinking lowers.
    fn weight(&self) -> [usize; 4] {
        let graph = &self.graph;
        let ops = graph.values().filter(|&value| !graph.node(value).op.is_given()).count();
        let elements = self.inputs.iter().map(Tensor::count).sum();
        [ops, graph.outputs().len(), graph.values().len(), elements]
    }

    /// The largest steps come first: a single output, then an op's value as an input, then no op.
    fn neighbours(&self) -> impl Iterator<Item = Self> {
        let graph = &self.graph;
        let outputs = graph.outputs().iter().map(|(_, value)| *value).collect_vec();
        let ops = || graph.values().filter(|&value| !graph.node(value).op.is_given());
        let alone = ops().map(|value| self.with(&[value], None));
        let kept = outputs.clone();
        let also_kept = outputs.clone();
        let fewer = outputs.into_iter().combinations(kept.len() - 1);
        let given = ops().rev().filter_map(move |value| {
            let part = self.with(&[value], None);
            let tensor = interpret(&part.graph, &part.refs()).ok()?.pop()?;
            Some(self.with(&kept, Some((value, Stand::Input(tensor)))))
        });
        let operands = ops().flat_map(|op| graph.node(op).args.iter().map(move |&arg| (op, arg)));
        let skipped = operands
            .filter(|&(op, arg)| graph.ty(op) == graph.ty(arg))
            .map(move |(op, arg)| self.with(&also_kept, Some((op, Stand::Operand(arg)))));
        let fewer = fewer.map(|outputs| self.with(&outputs, None));
        alone.chain(fewer).chain(given).chain(skipped).chain(self.halved())
    }

    /// With only what `outputs` need, and an input for each symbol.
    fn with(&self, outputs: &[Value], change: Option<(Value, Stand)>) -> Self {
        let source = &self.graph;
        let stand = |value| change.as_ref().filter(|(own, _)| *own == value).map(|(_, own)| own);
        let binder = |symbol| {
            let binds = |input: &&Value| {
                source.ty(**input).shape.iter().any(|size| size.as_symbol() == Some(symbol))
            };
            source.inputs().iter().find(binds).copied()
        };
        let mut needed = source.symbols().filter_map(binder).chain(outputs.to_vec()).collect_vec();
        for value in source.values().rev() {
            match stand(value) {
                _ if !needed.contains(&value) => {}
                Some(Stand::Operand(operand)) => needed.push(*operand),
                Some(Stand::Input(_)) => {}
                None => needed.extend(&source.node(value).args),
            }
        }
        let mut graph = Graph::new(source.name());
        let mut inputs = vec![];
        let mut new = HashMap::new();
        for value in source.values().filter(|value| needed.contains(value)) {
            let node = source.node(value);
            let mut input = |tensor: &Tensor| {
                inputs.push(tensor.clone());
                graph.input(&format!("x{}", inputs.len()), node.ty.clone())
            };
            let copy = match (stand(value), &node.op) {
                (Some(Stand::Operand(operand)), _) => new[operand],
                (Some(Stand::Input(tensor)), _) => input(tensor),
                (None, Op::Input(position)) => input(&self.inputs[*position]),
                (None, _) => graph.copy(node, &node.args.iter().map(|arg| new[arg]).collect_vec()),
            };
            new.insert(value, copy);
        }
        for (value, n) in outputs.iter().zip(0..) {
            graph.output(&format!("y{n}"), new[value]);
        }
        Self { graph, inputs }
    }

    /// For each symbol, the call with half its size, and the first elements of each input.
    fn halved(&self) -> impl Iterator<Item = Self> {
        self.graph.symbols().filter_map(|symbol| {
            let signature = self.graph.signature();
            let mut sizes = opweld_ir::Bindings::default();
            let old = signature.bind(&self.refs()).ok()?;
            for own in self.graph.symbols() {
                sizes.insert(own, old.get(own)? / if own == symbol { 2 } else { 1 });
            }
            let inputs = signature.inputs().iter().zip(&self.inputs).map(|(port, tensor)| {
                let shape = sizes.shape(&port.ty).ok()?;
                let len = shape.iter().product::<usize>() * tensor.dtype().bytes();
                Tensor::from_bytes(tensor.dtype(), &shape, tensor.bytes().get(..len)?.to_vec()).ok()
            });
            Some(Self { graph: self.graph.clone(), inputs: inputs.collect::<Option<_>>()? })
        })
    }

    /// Writes the graph, and its inputs beside it as `.safetensors`. Gives the graph's path.
    pub fn save(&self, folder: &Path) -> PathBuf {
        let path = folder.join(format!("{}.ow", self.graph.name()));
        std::fs::write(&path, self.graph.to_string()).unwrap();
        let views = self.graph.inputs().iter().zip(&self.inputs).map(|(&input, tensor)| {
            let dtype = tensor.dtype().to_string().to_uppercase().replace("F8", "F8_");
            let dtype = serde_json::from_value(dtype.into()).unwrap();
            let view = TensorView::new(dtype, tensor.shape().to_vec(), tensor.bytes()).unwrap();
            (self.graph.node(input).name.to_string(), view)
        });
        let bytes = safetensors::serialize(views, None).unwrap();
        std::fs::write(path.with_extension("safetensors"), bytes).unwrap();
        path
    }
}

#[test]
fn a_failure_shrinks_to_the_op_that_causes_it() {
    let graph = crate::harness::parse(
        "graph g(x: f32[a, b], w: f32[b, 3]) -> (y, z) {
            z = tanh(matmul(relu(x), w))
            y = add(neg(cumsum(exp(x))), x)
        }",
    );
    let scans = |Call { graph, inputs }: &Call| {
        inputs[0].count() >= 2 && graph.values().any(|own| graph.node(own).op.name() == "cumsum")
    };
    let call = Call { inputs: crate::harness::inputs(&graph, &[8, 16]), graph }.shrunk(scans);
    let folder = tempfile::tempdir().unwrap();
    let graph = crate::harness::parse(&std::fs::read_to_string(call.save(folder.path())).unwrap());
    let ops = graph.values().map(|value| graph.node(value).op.name()).filter(|op| *op != "input");
    assert_eq!((ops.collect_vec(), call.inputs[0].count()), (vec!["cumsum"], 2));
}
