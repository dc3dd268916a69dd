//! How a graph is called: checking inputs against its types and binding its symbols.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::error::{conversion, suggestion};
use crate::op::Condition;
use crate::tensor::byte_length;
use crate::{DType, Graph, RunError, Size, Tensor, Type};

/// A named input or output.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    pub name: String,
    #[serde(flatten)]
    pub ty: Type,
}

/// The inputs and outputs of a graph, and what its ops need of their sizes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    conditions: Vec<(String, Condition)>,
    /// The positions of the inputs that integer divisors are computed from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    divisors: Vec<usize>,
}

/// The sizes that one call gives to the symbols.
#[derive(Debug, Clone, Default)]
pub struct Bindings {
    symbols: FxHashMap<String, i64>,
    /// The axes that `...` stands for.
    leading: Option<Vec<usize>>,
}

impl Graph {
    /// What a call of a verified graph must give, and what it gets.
    pub fn signature(&self) -> Signature {
        // Equal layers have equal conditions, and only the first of those can be the one that fails.
        let conditions =
            self.conditions(self.values()).into_iter().unique_by(|(_, own)| own.slack.clone());
        let conditions =
            conditions.map(|(value, own)| (self.node(value).name.to_string(), own)).collect();
        let port = |name: &str, value| Port { name: name.into(), ty: self.ty(value).clone() };
        let inputs = self.inputs().iter().map(|&input| port(&self.node(input).name, input));
        let outputs = self.outputs().iter().map(|(name, value)| port(name, *value));
        let divisors = self.inputs_of_divisors();
        Signature { inputs: inputs.collect(), outputs: outputs.collect(), conditions, divisors }
    }

    fn inputs_of_divisors(&self) -> Vec<usize> {
        let divisors = self.values().filter_map(|value| self.node(value).integer_divisor());
        let is_needed = self.needed_for(divisors);
        self.inputs().iter().positions(|input| is_needed[input.index()]).collect()
    }
}

impl Signature {
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Whether an integer divisor is computed from the input at `position`, so that made-up values
    /// for it should not be zeros.
    pub fn is_divisor(&self, position: usize) -> bool {
        self.divisors.contains(&position)
    }

    /// Without the ports at these positions, and without any condition on sizes.
    pub fn without(&self, inputs: &[usize], outputs: &[usize]) -> Self {
        let others = |ports: &[Port], dropped: &[usize]| {
            Vec::from_iter((0..ports.len()).filter(|position| !dropped.contains(position)))
        };
        let kept = others(&self.inputs, inputs);
        Self {
            inputs: kept.iter().map(|&position| self.inputs[position].clone()).collect(),
            outputs: others(&self.outputs, outputs)
                .into_iter()
                .map(|position| self.outputs[position].clone())
                .collect(),
            conditions: Vec::new(),
            divisors: kept.iter().positions(|&position| self.is_divisor(position)).collect(),
        }
    }

    /// Puts tensors that come by name in the order of the inputs.
    pub fn arrange<'t>(&self, named: &[(&str, &'t Tensor)]) -> Result<Vec<&'t Tensor>, RunError> {
        let expected = self.input_names();
        let found = named.iter().map(|(name, _)| *name);
        let mismatch = |detail: String| RunError::Inputs {
            expected: format!("the inputs [{}]", expected.clone().join(", ")),
            found: format!("[{}]: {detail}", found.clone().join(", ")),
        };
        let known: FxHashSet<_> = expected.clone().collect();
        if let Some(name) = found.clone().find(|name| !known.contains(name)) {
            return Err(mismatch(format!(
                "there is no input `{name}`{}",
                suggestion(name, expected.clone())
            )));
        }
        if let Some(name) = found.clone().duplicates().next() {
            return Err(mismatch(format!("`{name}` is given twice")));
        }
        let given: FxHashMap<_, _> = named.iter().copied().collect();
        let find = |name| given.get(name).copied();
        expected
            .clone()
            .map(|name| find(name).ok_or_else(|| mismatch(format!("`{name}` is missing"))))
            .collect()
    }

    fn input_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.inputs.iter().map(|port| port.name.as_str())
    }

    /// Checks the inputs of a call and reads the symbols off them.
    pub fn bind(&self, inputs: &[&Tensor]) -> Result<Bindings, RunError> {
        self.bind_types(inputs.iter().map(|tensor| (tensor.dtype(), tensor.shape())))
    }

    /// Likewise, from each input's dtype and shape.
    pub fn bind_types<'s>(
        &self,
        inputs: impl ExactSizeIterator<Item = (DType, &'s [usize])> + Clone,
    ) -> Result<Bindings, RunError> {
        if inputs.len() != self.inputs.len() {
            let expected = format!("the inputs [{}]", self.input_names().join(", "));
            return Err(RunError::Inputs {
                expected,
                found: format!("{} tensor(s)", inputs.len()),
            });
        }
        let unlike = |port: &Port, expected, found| RunError::Input {
            name: port.name.clone(),
            expected,
            found,
        };
        let mut bindings = Bindings::default();
        for (port, (dtype, shape)) in self.inputs.iter().zip(inputs.clone()) {
            byte_length(dtype, shape)?;
            if !bindings.learn(&port.ty, shape) || port.ty.dtype != dtype {
                let found = format!("{dtype}{shape:?}{}", conversion(dtype, port.ty.dtype));
                return Err(unlike(port, port.ty.to_string(), found));
            }
        }
        for (port, (dtype, shape)) in self.inputs.iter().zip(inputs) {
            if bindings.outer_shape(&port.ty).ok().as_deref() != Some(shape) {
                let expected = match &*bindings.describe(&port.ty.shape) {
                    "" => port.ty.to_string(),
                    known => format!("{} with {known}", port.ty),
                };
                return Err(unlike(port, expected, format!("{dtype}{shape:?}")));
            }
        }
        self.check_sizes(&bindings)?;
        Ok(bindings)
    }

    /// What the ops need: in a call, none of these may be negative.
    pub fn slacks(&self) -> impl Iterator<Item = &Size> + Clone {
        self.conditions.iter().map(|(_, condition)| &condition.slack)
    }

    /// Checks what the ops need of the sizes that are bound so far.
    pub fn check_sizes(&self, bindings: &Bindings) -> Result<(), RunError> {
        for (node, Condition { slack, needs }) in &self.conditions {
            let value = bindings.value(slack);
            if value.is_err() && !bindings.knows(slack) {
                continue;
            }
            if value? < 0 {
                let found = bindings.describe(std::slice::from_ref(slack));
                return Err(RunError::Sizes { node: node.clone(), needs: needs.clone(), found });
            }
        }
        Ok(())
    }

    /// The first output whose shape depends on data, so that it is known only once a call has run.
    pub fn late_output(&self) -> Option<&Port> {
        let axes = self.inputs.iter().flat_map(|port| &port.ty.shape);
        let given: FxHashSet<_> = axes.filter_map(Size::as_symbol).collect();
        let is_late = |size: &Size| size.symbols().iter().any(|symbol| !given.contains(symbol));
        self.outputs.iter().find(|port| port.ty.shape.iter().any(is_late))
    }
}

impl Bindings {
    pub fn get(&self, symbol: &str) -> Option<i64> {
        self.symbols.get(symbol).copied()
    }

    /// The first value that a symbol is given stands.
    pub fn insert(&mut self, symbol: &str, value: i64) {
        if self.get(symbol).is_none() {
            self.symbols.insert(symbol.into(), value);
        }
    }

    /// Binds those of `declared` that are new symbols to what the op `node` has found, and checks the others.
    fn declare(&mut self, node: &str, declared: &[Size], found: &[usize]) -> Result<(), RunError> {
        for (size, &found) in declared.iter().zip(found) {
            if let Some(symbol) = size.as_symbol() {
                self.insert(symbol, found as i64);
            }
        }
        if declared.iter().zip(found).all(|(size, &found)| self.len(size) == Ok(found)) {
            return Ok(());
        }
        let needs = format!("a result of the sizes {declared:?}");
        Err(RunError::sizes(node, needs, format!("{found:?}, with {}", self.describe(declared))))
    }

    /// The same for a region's result. A loop that makes no trip has seen nothing of what it would stack, so
    /// if `found` is all zeros, its later axes take the sizes that are declared.
    pub fn declare_result(
        &mut self,
        node: &str,
        declared: &[Size],
        found: &mut [usize],
    ) -> Result<(), RunError> {
        if found.iter().all(|&size| size == 0) {
            for (size, found) in declared.iter().zip(&mut *found).skip(1) {
                *found = self.len(size).unwrap_or(0);
            }
        }
        self.declare(node, declared, found)
    }

    /// The same for the operand of a `bind_size`.
    pub fn declare_size(
        &mut self,
        node: &str,
        declared: &Size,
        value: i64,
    ) -> Result<(), RunError> {
        let found = usize::try_from(value)
            .map_err(|_| RunError::sizes(node, "a size of at least 0", value))?;
        self.declare(node, std::slice::from_ref(declared), &[found])
    }

    fn knows(&self, size: &Size) -> bool {
        size.symbols().iter().all(|symbol| self.get(symbol).is_some())
    }

    pub fn value(&self, size: &Size) -> Result<i64, RunError> {
        size.evaluate(&|symbol| self.get(symbol))
            .ok_or_else(|| RunError::Memory(format!("{size} elements")))
    }

    pub fn are_zero(&self, sizes: &[Size]) -> bool {
        sizes.iter().all(|size| self.value(size) == Ok(0))
    }

    pub fn len(&self, size: &Size) -> Result<usize, RunError> {
        self.value(size)?.try_into().map_err(|_| RunError::Memory(format!("{size} elements")))
    }

    /// The shape that ops see, in which `...` is one axis.
    pub fn shape(&self, ty: &Type) -> Result<Vec<usize>, RunError> {
        ty.shape.iter().map(|size| self.len(size)).collect()
    }

    /// The shape that callers see.
    pub fn outer_shape(&self, ty: &Type) -> Result<Vec<usize>, RunError> {
        let axes = ty.shape.iter().map(|size| match &self.leading {
            Some(leading) if size.as_symbol() == Some(Size::ELLIPSIS) => Ok(leading.clone()),
            _ => self.len(size).map(|len| vec![len]),
        });
        axes.flatten_ok().collect()
    }

    /// Reads the symbols of `ty` off a shape. False if its rank is wrong.
    pub fn learn(&mut self, ty: &Type, shape: &[usize]) -> bool {
        let flexible = ty.shape.first().and_then(Size::as_symbol) == Some(Size::ELLIPSIS);
        let sizes = &ty.shape[usize::from(flexible)..];
        let Some(extra) =
            shape.len().checked_sub(sizes.len()).filter(|&extra| flexible || extra == 0)
        else {
            return false;
        };
        let (leading, rest) = shape.split_at(extra);
        if flexible {
            self.leading.get_or_insert_with(|| leading.to_vec());
            self.insert(Size::ELLIPSIS, leading.iter().product::<usize>() as i64);
        }
        for (size, &found) in sizes.iter().zip(rest) {
            if let Some(symbol) = size.as_symbol() {
                self.insert(symbol, found as i64);
            }
        }
        true
    }

    fn describe(&self, sizes: &[Size]) -> String {
        let mut symbols = sizes.iter().flat_map(Size::symbols).unique().filter_map(|symbol| {
            match &self.leading {
                Some(leading) if symbol == Size::ELLIPSIS => Some(format!("... = {leading:?}")),
                _ => Some(format!("{symbol} = {}", self.get(symbol)?)),
            }
        });
        symbols.join(", ")
    }
}
