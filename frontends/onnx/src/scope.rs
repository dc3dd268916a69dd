//! What a graph's names stand for, and the translation of its nodes in order.

use std::collections::HashMap;

use itertools::Itertools;
use opweld_ir::Value;

use crate::builder::Builder;
use crate::error::{Fault, Result, refuse};
use crate::importer::unusable;
use crate::known::is_unwieldy;
use crate::node::Node;
use crate::ops::sequence::Sequence;
use crate::ops::{self, legacy};
use crate::{Error, order, proto};

/// A loop's body is translated until its types settle, so nested loops could take very long.
const MOST_TRANSLATIONS: usize = 1 << 21;

/// An optional value that is there is just that value.
#[derive(Clone)]
pub(crate) enum Item {
    Tensor(Value),
    Sequence(Sequence),
    Absent,
}

impl Item {
    pub fn tensor(&self) -> Result<Value, String> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) => {
                Err("expected a tensor, but found a sequence; join it with ConcatFromSequence"
                    .into())
            }
            Self::Absent => Err("expected a tensor, but found an empty optional".into()),
        }
    }

    /// The tensors that it is made of.
    pub fn values_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Tensor(value) => vec![value],
            Self::Sequence(sequence) => sequence.values_mut(),
            Self::Absent => Vec::new(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Scope<'m> {
    /// An error is the node that declares an output which is not computed.
    names: HashMap<&'m str, Result<Item, &'m proto::Node>>,
}

impl<'m> Scope<'m> {
    pub fn define(&mut self, name: &'m str, item: Item) -> Result<(), Error> {
        self.declare(name, Ok(item))
    }

    fn declare(
        &mut self,
        name: &'m str,
        meaning: Result<Item, &'m proto::Node>,
    ) -> Result<(), Error> {
        match self.names.insert(name, meaning) {
            Some(_) if !name.is_empty() => {
                Err(Error::Malformed(format!("`{name}` is defined twice")))
            }
            _ => Ok(()),
        }
    }

    pub fn get(&self, name: &str) -> Result<Item, String> {
        match self.names.get(name) {
            Some(Ok(item)) => Ok(item.clone()),
            Some(Err(node)) => Err(format!(
                "`{name}` is an output of {} node `{}` that opweld does not compute",
                node.op_type,
                label(node)
            )),
            None => Err(format!("no input, initializer or node defines `{name}`")),
        }
    }

    /// Adds a graph whose inputs have been defined, and gives its outputs.
    pub fn translate(
        mut self,
        g: &mut Builder,
        graph: &'m proto::Graph,
    ) -> Result<Vec<Item>, Error> {
        self.translate_nodes(g, graph)?;
        graph.output.iter().map(|port| self.output(&port.name)).collect()
    }

    pub fn output(&self, name: &str) -> Result<Item, Error> {
        self.get(name).map_err(|why| unusable(name, why))
    }

    pub fn translate_nodes(
        &mut self,
        g: &mut Builder,
        graph: &'m proto::Graph,
    ) -> Result<(), Error> {
        if let Some(sparse) = graph.sparse_initializer.first() {
            return Err(unusable(&sparse.values.name, "it is sparse; store it densely"));
        }
        // Of several with one name the last counts, as in ONNX Runtime.
        let distinct = graph.initializer.iter().rev().unique_by(|stored| &stored.name);
        let used = distinct.filter(|stored| !self.names.contains_key(&*stored.name)).collect_vec();
        for stored in used.into_iter().rev() {
            g.graph.label(&stored.name);
            let value = g.stored(stored).map_err(|message| unusable(&stored.name, message))?;
            self.define(&stored.name, Item::Tensor(value))?;
        }
        for node in order::sorted(graph)? {
            let label = label(node);
            g.graph.label(&label);
            let results =
                self.translate_node(g, node).map_err(|fault| fault.at(&node.op_type, &label))?;
            for (position, name) in node.output.iter().enumerate() {
                self.declare(name, results.get(position).cloned().ok_or(node))?;
            }
        }
        Ok(())
    }

    fn translate_node(&self, g: &mut Builder, proto: &'m proto::Node) -> Result<Vec<Item>> {
        g.setting.translated.update(|count| count + 1);
        if g.setting.translated.get() > MOST_TRANSLATIONS {
            refuse!("the model's loops nest too deeply to translate; flatten some of them");
        }
        let operand =
            |name: &String| if name.is_empty() { Ok(None) } else { self.get(name).map(Some) };
        let inputs: Vec<_> = proto.input.iter().map(operand).try_collect()?;
        let mut tensors = inputs.iter().flatten().flat_map(Item::tensor);
        let uses_a_shape = tensors.any(|input| g.is_from_a_shape(input));
        let mut node = Node::new(proto, self, g.setting.opset, inputs);
        legacy::upgrade(g, &proto.op_type, &mut node)?;
        let translation = ops::find(proto).expect("a model with other ops is refused");
        let mut results = translation.apply(g, &node)?;
        node.check_all_read()?;
        for result in results.iter_mut().flat_map(Item::values_mut) {
            if let Some(size) = g.ty(*result).shape.iter().find(|size| is_unwieldy(size)) {
                return Err(Fault::needs_sizes([size]));
            }
            g.graph.check_limits(*result)?;
            if uses_a_shape {
                *result = g.simplified(*result)?;
            }
        }
        Ok(results)
    }
}

pub(crate) fn label(node: &proto::Node) -> String {
    match node.output.first() {
        _ if !node.name.is_empty() => node.name.clone(),
        Some(output) => format!("{}_{output}", node.op_type),
        None => node.op_type.clone(),
    }
}
