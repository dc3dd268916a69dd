//! A whole model: its opset, inputs, initializers, nodes and outputs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use bytes::Bytes;
use itertools::Itertools;
use opweld_ir::{Graph, Size, Tensor, Type, Value};
use prost::Message;

use crate::builder::Builder;
use crate::error::{Fault, Result};
use crate::known::is_unwieldy;
use crate::node::Node;
use crate::ops::{self, NEWEST_OPSET, Translation};
use crate::tensors::{self, Storage};
use crate::{Error, Options, proto};

pub(crate) fn import(
    bytes: Bytes,
    folder: Option<&Path>,
    options: &Options,
) -> Result<Graph, Error> {
    let decoded = decode(bytes)?;
    let model = Model::read(&decoded, Storage::new(folder))?;
    model.check_sizes(options)?;

    // Which inputs decide a shape shows only when a node asks. Binding one can fix the sizes of
    // others, so the translation starts afresh.
    let mut bound = BTreeMap::new();
    loop {
        let result = model.translate(&options.sizes, &bound);
        let Err(Error::NeedsValue { input, .. }) = &result else { return result };
        let Some((name, tensor)) = options.values.get_key_value(input) else { return result };
        bound.insert(name.as_str(), tensor);
    }
}

pub(crate) fn input_names(bytes: Bytes) -> Result<Vec<String>, Error> {
    let graph = decode(bytes)?.graph.unwrap_or_default();
    Ok(inputs(&graph)?.into_iter().map(|(name, _)| name.into()).collect())
}

fn decode(bytes: Bytes) -> Result<proto::Model, Error> {
    proto::Model::decode(bytes)
        .map_err(|error| Error::Malformed(format!("{error}; is the file complete?")))
}

struct Model<'m> {
    name: &'m str,
    opset: i64,
    inputs: Vec<(&'m str, Type)>,
    initializers: Vec<(&'m str, Tensor)>,
    nodes: Vec<(&'m proto::Node, Translation)>,
    outputs: &'m [proto::ValueInfo],
    storage: Storage<'m>,
}

impl<'m> Model<'m> {
    fn read(model: &'m proto::Model, storage: Storage<'m>) -> Result<Self, Error> {
        let malformed = |message: &str| Error::Malformed(message.into());
        let graph = model.graph.as_ref().ok_or_else(|| malformed("it has no graph"))?;
        let nodes = translations(&graph.node)?;
        let standard = model.opset_import.iter().find(|opset| is_standard(&opset.domain));
        let opset = standard.ok_or_else(|| malformed("it names no opset"))?.version;
        if opset > NEWEST_OPSET {
            return Err(Error::Opset { found: opset });
        }
        if let Some(sparse) = graph.sparse_initializer.first() {
            return Err(unusable(&sparse.values.name, "it is sparse; store it densely"));
        }
        let initializers = graph.initializer.iter().map(|tensor| match storage.read(tensor) {
            Ok(data) => Ok((&*tensor.name, data)),
            Err(message) => Err(unusable(&tensor.name, message)),
        });
        Ok(Self {
            name: if graph.name.is_empty() { "main" } else { &graph.name },
            opset,
            inputs: inputs(graph)?,
            initializers: initializers.try_collect()?,
            nodes,
            outputs: &graph.output,
            storage,
        })
    }

    fn check_sizes(&self, options: &Options) -> Result<(), Error> {
        let sizes = self.inputs.iter().flat_map(|(_, ty)| &ty.shape);
        let known = sizes.filter_map(Size::as_symbol).unique().map(String::from).collect_vec();
        match options.sizes.keys().find(|name| !known.contains(name)) {
            Some(name) => Err(Error::UnknownSize { name: name.clone(), known }),
            None => Ok(()),
        }
    }

    /// The graph with `sizes` fixed and the `bound` inputs turned into constants.
    fn translate(
        &self,
        sizes: &BTreeMap<String, usize>,
        bound: &BTreeMap<&str, &Tensor>,
    ) -> Result<Graph, Error> {
        let mut g = Builder::new(self.name);
        let mut scope = Scope::default();
        for (name, ty) in self.fixed_inputs(sizes, bound) {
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
        for &(node, translation) in &self.nodes {
            let label = label(node);
            g.graph.label(&label);
            let results = self
                .translate_node(&mut g, &scope, node, translation)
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

    fn fixed_inputs(
        &self,
        sizes: &BTreeMap<String, usize>,
        bound: &BTreeMap<&str, &Tensor>,
    ) -> Vec<(&'m str, Type)> {
        let given = self.inputs.iter().filter_map(|(name, ty)| Some((ty, bound.get(name)?)));
        let implied = given.flat_map(|(ty, tensor)| ty.shape.iter().zip(tensor.shape()));
        let fixed: HashMap<_, _> = implied
            .filter_map(|(size, n)| Some((size.as_symbol()?, n)))
            .chain(sizes.iter().map(|(name, n)| (name.as_str(), n)))
            .map(|(name, &n)| (name, Size::from(i64::try_from(n).unwrap_or(i64::MAX))))
            .collect();
        let fix = |size: &Size| size.substitute(&|symbol| fixed.get(symbol).cloned());
        let inputs = self.inputs.iter();
        inputs.map(|(name, ty)| (*name, Type::new(ty.dtype, ty.shape.iter().map(fix)))).collect()
    }

    fn translate_node(
        &self,
        g: &mut Builder,
        scope: &Scope,
        proto: &proto::Node,
        translation: Translation,
    ) -> Result<Vec<Value>, Fault> {
        let operand = |name: &String| (!name.is_empty()).then(|| scope.get(name)).transpose();
        let inputs: Vec<_> = proto.input.iter().map(operand).try_collect()?;
        let uses_a_shape = inputs.iter().flatten().any(|&input| g.is_from_a_shape(input));
        let node = Node::new(proto, self.opset, inputs, &self.storage);
        let results = translation.apply(g, &node)?;
        node.check_all_read()?;
        let mut sizes = results.iter().flat_map(|&result| &g.ty(result).shape);
        if let Some(size) = sizes.find(|size| is_unwieldy(size)) {
            return Err(Fault::needs_sizes([size]));
        }
        results.iter().try_for_each(|&result| g.graph.check_limits(result))?;
        match uses_a_shape {
            true => results.into_iter().map(|result| g.simplified(result)).collect(),
            false => Ok(results),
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
            None => Err(format!("no input, initializer or earlier node defines `{name}`")),
        }
    }
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn label(node: &proto::Node) -> String {
    match node.output.first() {
        _ if !node.name.is_empty() => node.name.clone(),
        Some(output) => format!("{}_{output}", node.op_type),
        None => node.op_type.clone(),
    }
}

fn unusable(name: &str, message: impl Into<String>) -> Error {
    Error::Tensor { name: name.into(), message: message.into() }
}

/// Looks every op up before translating any, so that one error can list all that are missing.
fn translations(nodes: &[proto::Node]) -> Result<Vec<(&proto::Node, Translation)>, Error> {
    let mut missing = BTreeMap::new();
    let found = nodes.iter().filter_map(|node| {
        let op = match is_standard(&node.domain) {
            true => node.op_type.clone(),
            false => format!("{}::{}", node.domain, node.op_type),
        };
        let translation = ops::find(&op);
        if translation.is_none() {
            missing.entry(op).or_insert_with(|| label(node));
        }
        Some((node, translation?))
    });
    let found = found.collect();
    match missing.is_empty() {
        true => Ok(found),
        false => Err(Error::UnsupportedOps { ops: missing.into_iter().collect() }),
    }
}

/// The inputs that a caller gives. Older models list their weights as inputs too.
fn inputs(graph: &proto::Graph) -> Result<Vec<(&str, Type)>, Error> {
    let weights: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    let shapes =
        graph.input.iter().filter_map(|input| input.ty.tensor_type.as_ref()?.shape.as_ref());
    let named = shapes.flat_map(|shape| &shape.dim).map(|dim| dim.dim_param.clone());
    let mut taken: HashSet<String> = named.collect();
    // The IR gives the symbol `...` a meaning of its own.
    let ellipsis = fresh_symbol("dots".into(), &mut taken);

    let declare = |input: &proto::ValueInfo| {
        let ty = input.ty.tensor_type.as_ref().ok_or("expected a tensor as an input")?;
        let shape = ty.shape.as_ref().ok_or("its rank is unknown; give the input a shape")?;
        let sizes = shape.dim.iter().enumerate().map(|(axis, dim)| {
            match (dim.dim_value, dim.dim_param.as_str()) {
                (Some(n @ 0..), "") => n.into(),
                (_, "") => fresh_symbol(format!("{}_{axis}", input.name), &mut taken),
                (_, Size::ELLIPSIS) => ellipsis.clone(),
                (_, name) => Size::symbol(name),
            }
        });
        Ok::<_, String>(Type::new(tensors::dtype(ty.elem_type.into())?, sizes))
    };
    let given = graph.input.iter().filter(|input| !weights.contains(&input.name));
    (given.clone().zip(given.map(declare)))
        .map(|(input, ty)| Ok((&*input.name, ty.map_err(|why| unusable(&input.name, why))?)))
        .collect()
}

fn fresh_symbol(mut name: String, taken: &mut HashSet<String>) -> Size {
    while !taken.insert(name.clone()) {
        name.push('_');
    }
    Size::symbol(&name)
}
