//! A model's inputs: which of them a graph has, and their types.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use opweld_ir::{Size, Type};

use crate::importer::unusable;
use crate::{Error, Options, order, proto, tensors};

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
    /// For the symbols of inputs that one branch reads, the size that they must have if it is taken.
    pub in_branch: HashMap<String, Size>,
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
        let in_branch = symbols.set_branches_apart(graph, &mut types);
        let sizes = symbols.fixed(&options.sizes, &types)?;
        Ok(Self { types, sizes, in_branch })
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

    fn unused(&mut self, input: &str, axis: usize) -> String {
        let mut name = format!("{input}_{axis}");
        while !self.taken.insert(name.clone()) {
            name.push('_');
        }
        name
    }

    fn fresh(&mut self, input: &str, axis: usize, placeholder: &'m str) -> Size {
        let name = self.unused(input, axis);
        let symbol = Size::symbol(&name);
        self.by_placeholder.entry(placeholder).or_default().push(name);
        symbol
    }

    /// While the other branch is taken, an input that only one reads may be a dummy of any size, as a
    /// merged decoder's first cache is. So it shares no symbol with inputs outside its branch.
    fn set_branches_apart(
        &mut self,
        graph: &proto::Graph,
        inputs: &mut [(&str, Type)],
    ) -> HashMap<String, Size> {
        let branches = only_branches(graph);
        let mut owners = HashMap::new();
        // Those that are always read come first, and so keep their names.
        for (name, ty) in inputs.iter().sorted_by_key(|(name, _)| branches.get(name)) {
            for symbol in ty.shape.iter().filter_map(Size::as_symbol) {
                owners.entry(symbol.to_owned()).or_insert(branches.get(name));
            }
        }
        let mut renamed = HashMap::new();
        let mut in_branch = HashMap::new();
        for (name, ty) in inputs {
            let branch = branches.get(name);
            for (axis, size) in ty.shape.iter_mut().enumerate() {
                let Some(symbol) = size.as_symbol().filter(|&symbol| owners[symbol] != branch)
                else {
                    continue;
                };
                let own = renamed
                    .entry((symbol.to_owned(), branch))
                    .or_insert_with(|| self.unused(name, axis));
                if owners[symbol].is_none() {
                    in_branch.insert(own.clone(), size.clone());
                }
                *size = Size::symbol(own);
            }
        }
        in_branch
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

/// The names that just one branch of an If reads, each with a number for that branch.
fn only_branches(graph: &proto::Graph) -> HashMap<&str, usize> {
    let (ifs, others): (Vec<_>, Vec<_>) = graph.node.iter().partition(|node| node.op_type == "If");
    let branches = ifs.iter().flat_map(|node| node.subgraphs()).enumerate();
    let in_branches = branches.flat_map(|(number, branch)| {
        order::free_names(branch).into_iter().map(move |name| (name.as_str(), number))
    });
    let mut readers = in_branches.into_group_map();
    let operands = graph.node.iter().flat_map(|node| &node.input);
    let in_loops = others.iter().flat_map(|node| node.subgraphs()).flat_map(order::free_names);
    for name in operands.chain(in_loops).chain(graph.output.iter().map(|port| &port.name)) {
        readers.remove(name.as_str());
    }
    let only =
        |(name, readers): (_, Vec<_>)| Some((name, readers.into_iter().all_equal_value().ok()?));
    readers.into_iter().filter_map(only).collect()
}

fn shape(input: &proto::ValueInfo) -> Option<&proto::Shape> {
    input.ty.tensor_type.as_ref()?.shape.as_ref()
}

/// Whether a name says only that a size is unknown, and not that it equals another of that name.
fn is_placeholder(name: &str) -> bool {
    !name.contains(char::is_alphanumeric) || PLACEHOLDERS.contains(&&*name.trim().to_lowercase())
}
