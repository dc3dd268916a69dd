//! One ONNX node as its translation sees it.

use std::cell::{Cell, RefCell};

use itertools::Itertools;
use opweld_ir::{DType, Size, Value};

use crate::builder::Builder;
use crate::error::{Fault, Result, refuse};
use crate::narrow::Narrow;
use crate::proto::{self, Attribute, Kind};
use crate::regions::Subgraph;
use crate::scope::{Item, Scope, label};
use crate::tensors;

/// It notes what is read from it. An attribute or input that a translation never asks for might
/// change the op's meaning, so the node is then refused.
pub(crate) struct Node<'m> {
    pub opset: i64,
    proto: &'m proto::Node,
    scope: &'m Scope<'m>,
    inputs: Vec<Option<Item>>,
    inputs_read: Cell<usize>,
    unread: RefCell<Vec<&'m str>>,
}

impl<'m> Node<'m> {
    pub fn new(
        proto: &'m proto::Node,
        scope: &'m Scope<'m>,
        opset: i64,
        inputs: Vec<Option<Item>>,
    ) -> Self {
        let unread = RefCell::new(proto.attribute.iter().map(|a| a.name.as_str()).collect());
        Self { opset, proto, scope, inputs, inputs_read: Cell::new(0), unread }
    }

    pub fn check_all_read(&self) -> Result<()> {
        if let Some(name) = self.unread.borrow().first() {
            refuse!("the attribute `{name}` is not supported");
        }
        let read = self.inputs_read.get();
        if self.inputs.iter().skip(read).any(Option::is_some) {
            refuse!("expected at most {read} input(s), but found {}", self.inputs.len());
        }
        Ok(())
    }

    pub fn output_count(&self) -> usize {
        self.proto.output.len()
    }

    pub fn has_output(&self, position: usize) -> bool {
        self.proto.output.get(position).is_some_and(|name| !name.is_empty())
    }

    pub fn label(&self) -> String {
        label(self.proto)
    }

    /// Refuses the inputs that only ops on sequences and optionals take.
    pub fn check_tensors(&self) -> Result<()> {
        Ok(self.inputs.iter().flatten().try_for_each(|input| input.tensor().map(drop))?)
    }

    pub fn item(&self, position: usize) -> Option<Item> {
        self.inputs_read.update(|read| read.max(position + 1));
        self.inputs.get(position)?.clone()
    }

    /// The inputs from `first` on, none of which may be left out.
    pub fn items_from(&self, first: usize) -> Result<Vec<Item>> {
        let item = |position| {
            self.item(position).ok_or_else(|| format!("input {position} is missing").into())
        };
        (first..self.inputs.len()).map(item).collect()
    }

    pub fn optional(&self, position: usize) -> Option<Value> {
        self.item(position)?.tensor().ok()
    }

    pub fn input(&self, position: usize) -> Result<Value> {
        self.optional(position).ok_or_else(|| format!("input {position} is missing").into())
    }

    pub fn replace_input(&mut self, position: usize, value: Value) {
        self.inputs[position] = Some(Item::Tensor(value));
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> Result<[Value; N]> {
        let inputs: Vec<_> = (0..N).map(|position| self.input(position)).try_collect()?;
        Ok(std::array::from_fn(|position| inputs[position]))
    }

    /// All inputs, of which there is at least one.
    pub fn variadic(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// Accepts attributes that cannot change the result.
    pub fn ignore(&self, names: &[&str]) {
        self.unread.borrow_mut().retain(|name| !names.contains(name));
    }

    fn attribute(&self, name: &str, kind: Kind) -> Result<Option<&'m Attribute>> {
        self.ignore(&[name]);
        match self.proto.attribute.iter().find(|attribute| attribute.name == name) {
            // The first version of the format did not record an attribute's type.
            Some(found) if found.kind == 0 => Ok(Some(found)),
            Some(found) if found.kind() != kind => {
                refuse!("expected `{name}` to be of type {kind:?}, but found {:?}", found.kind())
            }
            found => Ok(found),
        }
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, Kind::Int)?.map(|attribute| attribute.i))
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        self.int(name)?.ok_or_else(|| missing(name))
    }

    /// A count of blocks, groups or heads.
    pub fn positive(&self, name: &str) -> Result<i64> {
        match self.required_int(name)? {
            count @ 1.. => Ok(count),
            other => refuse!("expected a positive `{name}`, but found {other}"),
        }
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'m [i64]>> {
        Ok(self.attribute(name, Kind::Ints)?.map(|attribute| &*attribute.ints))
    }

    /// A list that means nothing when it is empty, so that an empty one counts as left out.
    pub fn nonempty_ints(&self, name: &str) -> Result<Option<&'m [i64]>> {
        Ok(self.ints(name)?.filter(|list| !list.is_empty()))
    }

    pub fn float(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.attribute(name, Kind::Float)?.map(|attribute| attribute.f.into()))
    }

    /// Defaults are f32, as stored values are.
    pub fn float_or(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.float(name)?.unwrap_or(default.into()))
    }

    pub fn floats(&self, name: &str) -> Result<Option<&'m [f32]>> {
        Ok(self.attribute(name, Kind::Floats)?.map(|attribute| &*attribute.floats))
    }

    /// The type `UNDEFINED`, which is 0, counts as left out.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        Ok(self.int(name)?.filter(|&code| code != 0).map(tensors::dtype).transpose()?)
    }

    /// The same, if it is one of those that the IR lacks.
    pub fn narrow(&self, name: &str) -> Option<Narrow> {
        Narrow::of(self.int(name).ok()??)
    }

    pub fn tensor(&self, g: &mut Builder, name: &str) -> Result<Option<Value>> {
        let stored = self.attribute(name, Kind::Tensor)?.and_then(|attribute| attribute.t.as_ref());
        Ok(stored.map(|stored| g.stored(stored)).transpose()?)
    }

    pub fn subgraph(&self, name: &str) -> Result<Option<Subgraph<'m>>> {
        let graph = self.attribute(name, Kind::Graph)?.and_then(|attribute| attribute.g.as_ref());
        graph.map(|graph| Subgraph::new(graph, self.scope)).transpose()
    }

    pub fn required_subgraph(&self, name: &str) -> Result<Subgraph<'m>> {
        self.subgraph(name)?.ok_or_else(|| missing(name))
    }

    pub fn texts(&self, name: &str) -> Result<Vec<String>> {
        let strings = self.attribute(name, Kind::Strings)?.into_iter().flat_map(|own| &own.strings);
        Ok(strings.map(|text| String::from_utf8_lossy(text).into()).collect())
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let attribute = self.attribute(name, Kind::String)?;
        Ok(attribute.map(|attribute| String::from_utf8_lossy(&attribute.s).into()))
    }

    /// What a string attribute selects among `choices`, of which the first is the default. A blank
    /// string counts as left out.
    pub fn choice<T: Clone>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let Some(found) = self.text(name)?.filter(|text| !text.is_empty()) else {
            return Ok(choices[0].1.clone());
        };
        match choices.iter().find(|(spelling, _)| *spelling == found) {
            Some((_, choice)) => Ok(choice.clone()),
            None => {
                let spellings = choices.iter().map(|(spelling, _)| spelling).join(", ");
                refuse!("expected `{name}` to be one of {spellings}, but found `{found}`")
            }
        }
    }

    /// The attribute `axis`, counted from the front.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis")?.unwrap_or(default), rank)
    }

    /// A list that older opsets give as the attribute `name`, and newer ones as an input.
    pub fn sizes(&self, g: &mut Builder, name: &str, position: usize) -> Result<Option<Vec<Size>>> {
        match (self.optional(position), self.ints(name)?) {
            (Some(input), _) => g.sizes(input).map(Some),
            (None, list) => Ok(list.map(|list| list.iter().map(|&n| n.into()).collect())),
        }
    }

    pub fn required_sizes(
        &self,
        g: &mut Builder,
        name: &str,
        position: usize,
    ) -> Result<Vec<Size>> {
        self.sizes(g, name, position)?.ok_or_else(|| missing(name))
    }

    /// Like [`Self::sizes`], for a list that cannot be symbolic.
    pub fn integers(
        &self,
        g: &mut Builder,
        name: &str,
        position: usize,
    ) -> Result<Option<Vec<i64>>> {
        match (self.optional(position), self.ints(name)?) {
            (Some(input), _) => g.integers(input).map(Some),
            (None, list) => Ok(list.map(<[_]>::to_vec)),
        }
    }
}

pub(crate) fn missing(name: &str) -> Fault {
    format!("`{name}` is missing").into()
}

/// An axis that may count from the back, counted from the front.
pub(crate) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    if !(-rank..rank).contains(&axis) {
        refuse!("axis {axis} is out of range for rank {rank}");
    }
    Ok(axis.rem_euclid(rank) as usize)
}

pub(crate) fn axes(listed: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes: Vec<_> = listed.iter().map(|&listed| axis(listed, rank)).try_collect()?;
    if !axes.iter().all_unique() {
        refuse!("expected distinct axes, but found {listed:?}");
    }
    Ok(axes)
}
