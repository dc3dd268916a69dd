//! A model's inputs: which of them a graph has, and their types.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use opweld_ir::{Size, Type};

use crate::importer::unusable;
use crate::{Error, Options, proto, tensors};

/// Names that exporters give to every axis whose size they do not know.
const PLACEHOLDERS: &[&str] =
    &["-1", "any", "dyn", "dynamic", "nan", "none", "null", "undefined", "unk", "unknown"];

/// The inputs that have no initializer.
pub(crate) fn required(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let initialized: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    graph.input.iter().filter(move |input| !initialized.contains(&input.name))
}

/// The others, each with its initializer.
pub(crate) fn optional(
    graph: &proto::Graph,
) -> impl Iterator<Item = (&proto::ValueInfo, &proto::Tensor)> {
    let initializers: HashMap<_, _> =
        graph.initializer.iter().map(|tensor| (&tensor.name, tensor)).collect();
    graph.input.iter().filter_map(move |input| Some((input, *initializers.get(&input.name)?)))
}

pub(crate) struct Inputs<'m> {
    /// The required inputs, and then the optional ones that the options name.
    pub types: Vec<(&'m str, Type)>,
    /// The symbols that the options fix.
    pub sizes: BTreeMap<String, usize>,
}

impl<'m> Inputs<'m> {
    pub fn of(graph: &'m proto::Graph, options: &Options) -> Result<Self, Error> {
        if let Some(name) =
            options.inputs.iter().find(|name| !graph.input.iter().any(|input| input.name == **name))
        {
            return Err(unusable(name, "the model has no such input"));
        }
        let mut symbols = Symbols::of(graph);
        let mut types = Vec::new();
        for input in required(graph) {
            let ty = symbols.declare(input).map_err(|why| unusable(&input.name, why))?;
            types.push((input.name.as_str(), ty));
        }
        for (input, initializer) in optional(graph) {
            if !options.inputs.contains(&input.name) && !options.values.contains_key(&input.name) {
                continue;
            }
            let ty = match shape(input) {
                Some(_) => symbols.declare(input),
                None => tensors::read(initializer).map(|tensor| Type::of(&tensor)),
            };
            types.push((input.name.as_str(), ty.map_err(|why| unusable(&input.name, why))?));
        }
        let sizes = symbols.fixed(&options.sizes, &types)?;
        Ok(Self { types, sizes })
    }
}

/// Gives each symbolic axis its symbol.
struct Symbols<'m> {
    /// Every name that the model or this has given to an axis.
    taken: HashSet<String>,
    /// The symbols that stand for each placeholder.
    by_placeholder: HashMap<&'m str, Vec<String>>,
}

impl<'m> Symbols<'m> {
    fn of(graph: &proto::Graph) -> Self {
        let axes = graph.input.iter().filter_map(shape).flat_map(|shape| &shape.dim);
        let taken = axes.map(|axis| axis.dim_param.clone()).collect();
        Self { taken, by_placeholder: HashMap::new() }
    }

    fn declare(&mut self, input: &'m proto::ValueInfo) -> Result<Type, String> {
        let ty = input.ty.tensor_type.as_ref().ok_or("expected a tensor as an input")?;
        let shape = ty.shape.as_ref().ok_or("its rank is unknown; give the input a shape")?;
        let mut sizes = Vec::new();
        for (axis, dim) in shape.dim.iter().enumerate() {
            sizes.push(match (dim.dim_value, dim.dim_param.as_str()) {
                (Some(n @ 0..), "") => n.into(),
                (_, name) if is_placeholder(name) => self.fresh(&input.name, axis, name),
                (_, name) => Size::symbol(name),
            });
        }
        Ok(Type::new(tensors::dtype(ty.elem_type.into())?, sizes))
    }

    fn fresh(&mut self, input: &str, axis: usize, placeholder: &'m str) -> Size {
        let mut name = format!("{input}_{axis}");
        while !self.taken.insert(name.clone()) {
            name.push('_');
        }
        let symbol = Size::symbol(&name);
        self.by_placeholder.entry(placeholder).or_default().push(name);
        symbol
    }

    /// The size of each symbol that `given` fixes. A placeholder fixes all the axes that have it.
    fn fixed(
        &self,
        given: &BTreeMap<String, usize>,
        inputs: &[(&str, Type)],
    ) -> Result<BTreeMap<String, usize>, Error> {
        let axes = inputs.iter().flat_map(|(_, ty)| &ty.shape);
        let known = axes.filter_map(Size::as_symbol).unique().map(String::from).collect_vec();
        let mut fixed = BTreeMap::new();
        for (name, &size) in given {
            if known.contains(name) {
                fixed.insert(name.clone(), size);
            } else if let Some(symbols) = self.by_placeholder.get(name.as_str()) {
                for symbol in symbols {
                    fixed.entry(symbol.clone()).or_insert(size);
                }
            } else {
                return Err(Error::UnknownSize { name: name.clone(), known });
            }
        }
        Ok(fixed)
    }
}

fn shape(input: &proto::ValueInfo) -> Option<&proto::Shape> {
    input.ty.tensor_type.as_ref()?.shape.as_ref()
}

/// Whether a name says only that a size is unknown, and not that it equals another of that name.
fn is_placeholder(name: &str) -> bool {
    !name.contains(char::is_alphanumeric) || PLACEHOLDERS.contains(&&*name.trim().to_lowercase())
}
