//! Translates a whole model: its inputs, initializers, nodes and outputs.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use opweld_ir::{Graph, Size, Tensor, Type, Value};

use crate::builder::Builder;
use crate::error::{Fault, Result};
use crate::inputs::Inputs;
use crate::known::is_unwieldy;
use crate::node::Node;
use crate::ops::{self, NEWEST_OPSET, Translation, legacy};
use crate::{Error, Options, order, proto, tensors};

pub(crate) fn import(model: &proto::Model, options: &Options) -> Result<Graph, Error> {
    let importer = Importer::new(model, options)?;

    // Which inputs decide a shape shows only when a node asks. Binding one can fix the sizes of
    // others, so the translation starts afresh.
    let mut bound = BTreeMap::new();
    loop {
        let result = importer.translate(&bound);
        let Err(Error::NeedsValue { input, .. }) = &result else { return result };
        let Some((name, tensor)) = options.values.get_key_value(input) else { return result };
        bound.insert(name.as_str(), tensor);
    }
}

struct Importer<'m> {
    name: &'m str,
    opset: i64,
    inputs: Inputs<'m>,
    initializers: Vec<(&'m str, Tensor)>,
    nodes: Vec<&'m proto::Node>,
    outputs: &'m [proto::ValueInfo],
}

impl<'m> Importer<'m> {
    fn new(model: &'m proto::Model, options: &Options) -> Result<Self, Error> {
        let graph = model.graph.as_ref().ok_or_else(no_graph)?;
        let opset = opset(model)?;
        if let Some(sparse) = graph.sparse_initializer.first() {
            return Err(unusable(&sparse.values.name, "it is sparse; store it densely"));
        }
        let inputs = Inputs::of(graph, options)?;
        Ok(Self {
            name: if graph.name.is_empty() { "main" } else { &graph.name },
            opset,
            initializers: initializers(graph, &inputs)?,
            inputs,
            nodes: order::sorted(graph)?,
            outputs: &graph.output,
        })
    }

    /// The graph with the `bound` inputs turned into constants.
    fn translate(&self, bound: &BTreeMap<&str, &Tensor>) -> Result<Graph, Error> {
        let mut g = Builder::new(self.name);
        let mut scope = Scope::default();
        for (name, ty) in self.fixed_inputs(bound) {
            g.graph.label(name);
            let value = match bound.get(name) {
                None => g.graph.input(name, ty),
                Some(&tensor) if Type::of(tensor) == ty => g.graph.constant(tensor.clone()),
                Some(tensor) => {
                    return Err(unusable(name, format!("expected {ty}, but was given {tensor:?}")));
                }
            };
            scope.define(name, Ok(value))?;
        }
        for (name, tensor) in &self.initializers {
            g.graph.label(name);
            scope.define(name, Ok(g.graph.constant(tensor.clone())))?;
        }
        for value in g.graph.values() {
            let name = &g.graph.node(value).name;
            g.graph.check_limits(value).map_err(|message| unusable(name, message))?;
        }
        for &node in &self.nodes {
            let label = label(node);
            g.graph.label(&label);
            let results = self
                .translate_node(&mut g, &scope, node)
                .map_err(|fault| fault.at(&node.op_type, &label))?;
            for (position, name) in node.output.iter().enumerate() {
                scope.define(name, results.get(position).copied().ok_or(node))?;
            }
        }
        for proto::ValueInfo { name, .. } in self.outputs {
            g.graph.output(name, scope.get(name).map_err(|message| unusable(name, message))?);
        }
        let graph = g.finish();
        graph.verify().map_err(|error| Error::Malformed(error.to_string()))?;
        Ok(graph)
    }

    fn fixed_inputs(&self, bound: &BTreeMap<&str, &Tensor>) -> Vec<(&'m str, Type)> {
        let Inputs { types, sizes } = &self.inputs;
        let given = types.iter().filter_map(|(name, ty)| Some((ty, bound.get(name)?)));
        let implied = given.flat_map(|(ty, tensor)| ty.shape.iter().zip(tensor.shape()));
        let fixed: HashMap<_, _> = implied
            .filter_map(|(size, n)| Some((size.as_symbol()?, n)))
            .chain(sizes.iter().map(|(name, n)| (name.as_str(), n)))
            .map(|(name, &n)| (name, Size::from(i64::try_from(n).unwrap_or(i64::MAX))))
            .collect();
        let fix = |size: &Size| size.substitute(&|symbol| fixed.get(symbol).cloned());
        let inputs = types.iter();
        inputs.map(|(name, ty)| (*name, Type::new(ty.dtype, ty.shape.iter().map(fix)))).collect()
    }

    fn translate_node(
        &self,
        g: &mut Builder,
        scope: &Scope,
        proto: &proto::Node,
    ) -> Result<Vec<Value>, Fault> {
        let operand =
            |name: &String| if name.is_empty() { Ok(None) } else { scope.get(name).map(Some) };
        let inputs: Vec<_> = proto.input.iter().map(operand).try_collect()?;
        let uses_a_shape = inputs.iter().flatten().any(|&input| g.is_from_a_shape(input));
        let mut node = Node::new(proto, self.opset, inputs);
        legacy::upgrade(g, &proto.op_type, &mut node)?;
        let translation = translation(proto).expect("a model with other ops is refused");
        let results = translation.apply(g, &node)?;
        node.check_all_read()?;
        let mut sizes = results.iter().flat_map(|&result| &g.ty(result).shape);
        if let Some(size) = sizes.find(|size| is_unwieldy(size)) {
            return Err(Fault::needs_sizes([size]));
        }
        results.iter().try_for_each(|&result| g.graph.check_limits(result))?;
        if uses_a_shape {
            results.into_iter().map(|result| g.simplified(result)).collect()
        } else {
            Ok(results)
        }
    }
}

/// What each name stands for: a value, or the node that declares an output we do not compute.
#[derive(Default)]
struct Scope<'m>(HashMap<&'m str, Result<Value, &'m proto::Node>>);

impl<'m> Scope<'m> {
    fn define(&mut self, name: &'m str, is: Result<Value, &'m proto::Node>) -> Result<(), Error> {
        match self.0.insert(name, is) {
            Some(_) if !name.is_empty() => {
                Err(Error::Malformed(format!("`{name}` is defined twice")))
            }
            _ => Ok(()),
        }
    }

    fn get(&self, name: &str) -> Result<Value, String> {
        match self.0.get(name) {
            Some(Ok(value)) => Ok(*value),
            Some(Err(node)) => Err(format!(
                "`{name}` is an output of {} node `{}` that opweld does not compute",
                node.op_type,
                label(node)
            )),
            None => Err(format!("no input, initializer or node defines `{name}`")),
        }
    }
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

pub(crate) fn label(node: &proto::Node) -> String {
    match node.output.first() {
        _ if !node.name.is_empty() => node.name.clone(),
        Some(output) => format!("{}_{output}", node.op_type),
        None => node.op_type.clone(),
    }
}

pub(crate) fn unusable(name: &str, message: impl Into<String>) -> Error {
    Error::Tensor { name: name.into(), message: message.into() }
}

pub(crate) fn no_graph() -> Error {
    Error::Malformed("it has no graph".into())
}

fn opset(model: &proto::Model) -> Result<i64, Error> {
    match model.opset_import.iter().find(|opset| is_standard(&opset.domain)) {
        Some(opset) if opset.version > NEWEST_OPSET => Err(Error::Opset { found: opset.version }),
        Some(opset) => Ok(opset.version),
        // Opsets came with version 3 of the format.
        None if matches!(model.ir_version, 1 | 2) => Ok(1),
        None => Err(Error::Malformed("it names no opset".into())),
    }
}

/// Those that no input overrides. Of several with one name the last counts, as in ONNX Runtime.
fn initializers<'m>(
    graph: &'m proto::Graph,
    inputs: &Inputs,
) -> Result<Vec<(&'m str, Tensor)>, Error> {
    let mut defined: HashSet<_> = inputs.types.iter().map(|(name, _)| *name).collect();
    let mut initializers = Vec::new();
    for stored in graph.initializer.iter().rev() {
        if defined.insert(&stored.name) {
            let tensor = tensors::read(stored).map_err(|why| unusable(&stored.name, why))?;
            initializers.push((stored.name.as_str(), tensor));
        }
    }
    initializers.reverse();
    Ok(initializers)
}

fn translation(node: &proto::Node) -> Option<Translation> {
    ops::find(&node.op_type).filter(|_| is_standard(&node.domain))
}

/// One error lists all the ops that have no translation.
pub(crate) fn check_ops(nodes: &[proto::Node]) -> Result<(), Error> {
    let mut missing = BTreeMap::new();
    for node in nodes.iter().filter(|node| translation(node).is_none()) {
        let op = if is_standard(&node.domain) {
            node.op_type.clone()
        } else {
            format!("{}::{}", node.domain, node.op_type)
        };
        missing.entry(op).or_insert_with(|| label(node));
    }
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error::UnsupportedOps { ops: missing.into_iter().collect() })
}
