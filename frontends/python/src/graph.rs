//! Building graphs from Python. Values are nodes' positions.

use std::collections::HashMap;

use itertools::Itertools;
use opweld::{DType, GraphError, Op, Signature, Size, Tensor, Type, Value};
use opweld_ir::Loop;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyList, PyString, PyTuple};
use serde_json::{Value as Json, json};

use crate::array::Array;
use crate::error;
use crate::inline::inline;
use crate::size::Dim;

#[pyclass(module = "opweld._native")]
pub(crate) struct Graph(pub opweld::Graph);

/// A value, with its dtype and shape.
type Typed = (usize, String, Vec<Dim>);

/// The name, dtype and shape of each input, and of each output.
pub(crate) type TypedPorts = [Vec<(String, String, Vec<Dim>)>; 2];

/// A [nested](Graph::nested) graph, its results, and the outer values that its inputs take.
type Region<'py> = (PyRef<'py, Graph>, Vec<usize>, Vec<usize>);

pub(crate) fn typed_ports(signature: &Signature) -> TypedPorts {
    [signature.inputs(), signature.outputs()].map(|ports| {
        let typed = ports.iter().map(|port| {
            let shape = port.ty.shape.iter().cloned().map(Dim).collect();
            (port.name.clone(), port.ty.dtype.to_string(), shape)
        });
        typed.collect()
    })
}

impl Graph {
    fn region(&self, (body, results, operands): Region) -> PyResult<(opweld::Graph, Vec<Value>)> {
        let mut graph = body.0.clone();
        for (number, result) in body.values(&results)?.into_iter().enumerate() {
            graph.output(&format!("y{number}"), result);
        }
        Ok((graph, self.values(&operands)?))
    }

    fn all_typed(&self, values: Vec<Value>) -> Vec<Typed> {
        values.into_iter().map(|value| self.typed(value)).collect()
    }

    fn value(&self, position: usize) -> PyResult<Value> {
        self.0.value_at(position).ok_or_else(|| error("no such value"))
    }

    fn values(&self, positions: &[usize]) -> PyResult<Vec<Value>> {
        positions.iter().map(|&position| self.value(position)).collect()
    }

    fn typed(&self, value: Value) -> Typed {
        let ty = self.0.ty(value);
        (value.index(), ty.dtype.to_string(), ty.shape.iter().cloned().map(Dim).collect())
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new(name: &str) -> Self {
        Self(opweld::Graph::new(name))
    }

    fn label(&mut self, name: &str) {
        self.0.label(name);
    }

    /// The policy of the contractions that are added from now on.
    fn precision(&mut self, policy: Option<&str>) -> PyResult<()> {
        self.0.precision(policy.map(str::parse).transpose().map_err(error)?);
        Ok(())
    }

    fn input(&mut self, name: &str, dtype: &str, shape: Vec<Dim>) -> PyResult<Typed> {
        let ty = Type::new(dtype.parse().map_err(error)?, shape.into_iter().map(|size| size.0));
        let value = self.0.input(name, ty);
        Ok(self.typed(value))
    }

    fn constant(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<Typed> {
        let value = self.0.constant(Array::to_read("constant", tensor)?.to_tensor()?);
        Ok(self.typed(value))
    }

    /// `number`, cast to `dtype`.
    fn scalar(&mut self, dtype: &str, number: &Bound<'_, PyAny>) -> PyResult<Typed> {
        let dtype = dtype.parse().map_err(error)?;
        let tensor = if number.is_instance_of::<PyFloat>() {
            Tensor::from_f64(dtype, &[], &[number.extract()?])
        } else {
            Tensor::from_i128(dtype, &[], &[number.extract()?])
        };
        let value = self.0.constant(tensor.map_err(error)?);
        Ok(self.typed(value))
    }

    /// The op and its attributes are spelled as in the text form.
    fn add(
        &mut self,
        op: &str,
        args: Vec<usize>,
        attributes: &Bound<'_, PyDict>,
    ) -> PyResult<Typed> {
        let args = self.values(&args)?;
        let rank = args.first().map_or(0, |&arg| self.0.ty(arg).rank());
        let attribute =
            |(key, value): (Bound<PyAny>, _)| PyResult::Ok((key.extract()?, to_json(&value)?));
        let op = Op::from_attributes(op, attributes.iter().map(attribute).try_collect()?, rank);
        let value = self.0.add(op.map_err(error)?, &args).map_err(error)?;
        Ok(self.typed(value))
    }

    fn bind_size(&mut self, count: usize) -> PyResult<Dim> {
        self.0.bind_size(self.value(count)?).map(Dim).map_err(error)
    }

    /// An empty graph for a branch or a loop's body.
    fn nested(&mut self, name: &str) -> Self {
        bind_symbols(&mut self.0);
        Self(self.0.nested(name))
    }

    fn add_loop(
        &mut self,
        body: Region,
        trips: Option<Dim>,
        carried: usize,
        conditional: bool,
    ) -> PyResult<Vec<Typed>> {
        let (graph, operands) = self.region(body)?;
        let how = Loop { trips: trips.map(|trips| trips.0), carried, conditional };
        let made = self.0.add_loop(graph, operands, how).map_err(error)?;
        Ok(self.all_typed(made))
    }

    fn add_if(
        &mut self,
        condition: usize,
        then: Region,
        otherwise: Region,
    ) -> PyResult<Vec<Typed>> {
        let branches = [self.region(then)?, self.region(otherwise)?];
        let made = self.0.add_if(self.value(condition)?, branches).map_err(error)?;
        Ok(self.all_typed(made))
    }

    /// Adds the ops of `callee`, whose symbols stand for `sizes` here, and gives its outputs.
    fn inline(
        &mut self,
        callee: &Self,
        args: Vec<usize>,
        sizes: HashMap<String, Dim>,
    ) -> PyResult<Vec<Typed>> {
        let args = self.values(&args)?;
        let sizes = sizes.into_iter().map(|(symbol, size)| (symbol, size.0)).collect();
        let made = inline(&mut self.0, &callee.0, &args, sizes).map_err(error)?;
        Ok(self.all_typed(made))
    }

    /// The gradients of `wrt` for the gradient `dy` of `y`, through the nodes that follow all of `wrt`.
    fn gradients(&mut self, y: usize, dy: usize, wrt: Vec<usize>) -> PyResult<Vec<Typed>> {
        let y = self.value(y)?;
        let dy = self.value(dy)?;
        let wrt = self.values(&wrt)?;
        let gradients = add_gradients(&mut self.0, y, dy, &wrt).map_err(error)?;
        Ok(self.all_typed(gradients))
    }

    /// The graph of these outputs, with only the inputs that they need. A symbol that none of those
    /// binds gets an input of its name and the type `u8[symbol, 0]`.
    fn finish(&self, outputs: Vec<(String, usize)>) -> PyResult<Self> {
        let mut whole = self.0.clone();
        for (name, position) in outputs {
            whole.output(&name, self.value(position)?);
        }
        let mut graph = opweld::Graph::new(whole.name());
        let mut new = HashMap::new();
        let live = whole.liveness();
        for value in whole.values().filter(|value| live[value.index()]) {
            let args = whole.node(value).args.iter().map(|arg| new[arg]).collect_vec();
            new.insert(value, graph.copy(whole.node(value), &args));
        }
        for (name, value) in whole.outputs().iter() {
            graph.output(name, new[value]);
        }
        bind_symbols(&mut graph);
        Ok(Self(graph))
    }

    /// The graph of these outputs, with all its inputs. A call also checks the sizes of the ops
    /// behind `checked`, whether or not an output needs them.
    fn with_outputs(&self, outputs: Vec<(String, usize)>, checked: Vec<usize>) -> PyResult<Self> {
        let mut whole = self.0.clone();
        for (name, position) in outputs {
            whole.output(&name, self.value(position)?);
        }
        whole.verify().map_err(error)?;
        Ok(Self(whole.pruned(self.values(&checked)?.into_iter())))
    }

    #[staticmethod]
    fn op_names() -> Vec<&'static str> {
        Op::names().collect()
    }

    /// The text form, with the data of every constant.
    fn text(&self) -> String {
        self.0.to_string()
    }

    fn symbols(&self) -> Vec<&str> {
        self.0.symbols().collect()
    }

    fn input_names(&self) -> Vec<String> {
        self.0.inputs().iter().map(|&input| self.0.node(input).name.to_string()).collect()
    }

    fn __str__(&self) -> String {
        format!("{:#}", self.0)
    }
}

fn to_json(object: &Bound<'_, PyAny>) -> PyResult<Json> {
    Ok(if object.is_instance_of::<PyBool>() {
        json!(object.extract::<bool>()?)
    } else if object.is_instance_of::<PyFloat>() {
        json!(object.extract::<f64>()?)
    } else if object.is_instance_of::<PyString>() {
        json!(object.extract::<String>()?)
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        object.try_iter()?.map(|item| to_json(&item?)).try_collect()?
    } else {
        json!(object.extract::<Dim>()?.0)
    })
}

fn bind_symbols(graph: &mut opweld::Graph) {
    let nodes = graph.values().map(|value| graph.node(value));
    let sizes =
        nodes.flat_map(|node| [node.op.sizes(), node.ty.shape.clone()].concat()).collect_vec();
    for symbol in sizes.iter().flat_map(Size::symbols).unique() {
        if !graph.has_in_scope(&Size::symbol(symbol)) {
            graph.input(symbol, Type::new(DType::U8, [Size::symbol(symbol), 0.into()]));
        }
    }
}

fn add_gradients(
    graph: &mut opweld::Graph,
    y: Value,
    dy: Value,
    wrt: &[Value],
) -> Result<Vec<Value>, GraphError> {
    // The nodes from `wrt` to `y` as a graph of their own, whose inputs are the earlier values.
    let steps =
        graph.values().filter(|value| wrt.iter().all(|x| x < value) && *value <= y).collect_vec();
    let operands = steps.iter().flat_map(|&step| &graph.node(step).args).chain([&y]);
    let given = wrt
        .iter()
        .chain(operands.filter(|arg| !steps.contains(arg)))
        .copied()
        .unique()
        .collect_vec();
    let mut part = opweld::Graph::new("part");
    let mut inner = HashMap::new();
    let name = |value: &Value| value.index().to_string();
    for value in &given {
        inner.insert(*value, part.input(&name(value), graph.ty(*value).clone()));
    }
    for &step in &steps {
        let args = graph.node(step).args.iter().map(|arg| inner[arg]).collect_vec();
        inner.insert(step, part.copy(graph.node(step), &args));
    }
    part.output("y", inner[&y]);
    bind_symbols(&mut part);

    let names = wrt.iter().map(name).collect_vec();
    let part = opweld_ir::differentiate(&part, &names.iter().map(String::as_str).collect_vec())?;
    let gradients = part.outputs()[1..].iter().map(|(_, value)| *value).collect_vec();
    let mut outer: HashMap<_, _> = part.inputs().iter().copied().zip(given).collect();
    outer.extend(part.inputs().last().map(|&seed| (seed, dy)));
    for value in part.values().filter(|&value| !matches!(part.node(value).op, Op::Input(_))) {
        let args = part.node(value).args.iter().map(|arg| outer[arg]).collect_vec();
        outer.insert(value, graph.add(part.node(value).op.clone(), &args)?);
    }
    Ok(gradients.iter().map(|gradient| outer[gradient]).collect())
}
