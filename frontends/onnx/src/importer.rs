//! Translates a whole model: its inputs, initializers, nodes and outputs.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use itertools::Itertools;
use opweld_ir::{Graph, Size, Tensor, Type};

use crate::builder::{Builder, Setting};
use crate::inputs::Inputs;
use crate::ops::{self, NEWEST_OPSET, is_standard};
use crate::scope::{Item, Scope, label};
use crate::{Error, Options, proto};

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
    graph: &'m proto::Graph,
    opset: i64,
    inputs: Inputs<'m>,
    offered: Vec<String>,
    outputs: Vec<String>,
}

impl<'m> Importer<'m> {
    fn new(model: &'m proto::Model, options: &Options) -> Result<Self, Error> {
        let graph = model.graph.as_ref().ok_or_else(no_graph)?;
        let opset = opset(model)?;
        let offered = options.values.keys().cloned().collect();
        let is_made = |name: &&String| graph.node.iter().any(|node| node.output.contains(name));
        let own = graph.output.iter().map(|port| &port.name);
        let further =
            options.outputs.iter().filter(|name| is_made(name) && !own.clone().contains(name));
        let outputs = own.clone().chain(further.unique()).cloned().collect();
        Ok(Self { graph, opset, inputs: Inputs::of(graph, options)?, offered, outputs })
    }

    /// The graph with the `bound` inputs turned into constants.
    fn translate(&self, bound: &BTreeMap<&str, &Tensor>) -> Result<Graph, Error> {
        let name = if self.graph.name.is_empty() { "main" } else { &self.graph.name };
        let is_random = self.graph.all_nodes().into_iter().any(ops::is_random);
        let fixed = self.fixed_sizes(bound);
        let fix = |size: &Size| size.substitute(&|symbol| fixed.get(symbol).cloned());
        let in_branch =
            self.inputs.in_branch.iter().map(|(own, size)| (own.clone(), fix(size))).collect();
        let setting = Setting { opset: self.opset, is_random, translated: 0.into(), in_branch };
        let mut g = Builder::new(Graph::new(name), Rc::new(setting));
        g.offered.clone_from(&self.offered);
        let mut scope = Scope::default();
        for &(name, ref ty) in &self.inputs.types {
            let ty = Type::new(ty.dtype, ty.shape.iter().map(fix));
            g.graph.label(name);
            let value = match bound.get(name) {
                None => g.graph.input(name, ty),
                Some(&tensor) if Type::of(tensor) == ty => g.graph.constant(tensor.clone()),
                Some(tensor) => {
                    return Err(unusable(name, format!("expected {ty}, but was given {tensor:?}")));
                }
            };
            g.graph.check_limits(value).map_err(|message| unusable(name, message))?;
            scope.define(name, Item::Tensor(value))?;
        }
        scope.translate_nodes(&mut g, self.graph)?;
        for name in &self.outputs {
            let value = scope.output(name)?.tensor().map_err(|message| unusable(name, message))?;
            if g.narrow(value).is_some() {
                return Err(unusable(
                    name,
                    "opweld has no dtype for it; add a Cast or a DequantizeLinear",
                ));
            }
            g.graph.output(name, value);
        }
        let graph = g.finish();
        graph.verify().map_err(|error| Error::Malformed(error.to_string()))?;
        Ok(graph)
    }

    fn fixed_sizes(&self, bound: &BTreeMap<&str, &Tensor>) -> HashMap<&str, Size> {
        let Inputs { types, sizes, .. } = &self.inputs;
        let given = types.iter().filter_map(|(name, ty)| Some((ty, bound.get(name)?)));
        let implied = given.flat_map(|(ty, tensor)| ty.shape.iter().zip(tensor.shape()));
        implied
            .filter_map(|(size, n)| Some((size.as_symbol()?, n)))
            .chain(sizes.iter().map(|(name, n)| (name.as_str(), n)))
            .map(|(name, &n)| (name, Size::from(i64::try_from(n).unwrap_or(i64::MAX))))
            .collect()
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
        None if !model.opset_import.is_empty() => Ok(NEWEST_OPSET),
        None => Err(Error::Malformed("it names no opset".into())),
    }
}

/// One error lists all the ops that have no translation.
pub(crate) fn check_ops(graph: &proto::Graph) -> Result<(), Error> {
    let mut missing = BTreeMap::new();
    for node in graph.all_nodes().into_iter().filter(|node| ops::find(node).is_none()) {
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
