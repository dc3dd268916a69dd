//! A notation for small models and tensors.
//!
//! A model is statements joined by `;`, and its outputs are those of the last:
//! `x: f32[n,3]; s = Shape x; y = Gather s [1] axis=0`. An operand is a name, `_` for none, or a
//! literal, which becomes an initializer. Literals with a `.` are f32, and the others i64.

use itertools::Itertools;
use opweld_ir::{DType, Graph, Tensor, interpret};
use opweld_onnx::{Error, Options};
use prost::Message;

use crate::proto::{self, Kind};

/// ONNX's element types, each at the position of its code.
const CODES: &str = "- f32 u8 i8 u16 i16 i32 i64 string bool f16 f64 u32 u64 - - bf16";

pub fn model(opset: i64, text: &str) -> proto::Model {
    let mut graph = proto::Graph::default();
    for statement in text.split(';').map(str::trim) {
        match statement.split_once(": ") {
            Some((name, ty)) => graph.input.push(input(name, ty)),
            None => graph.node.push(node(statement, &mut graph.initializer)),
        }
    }
    let named = |name: &String| proto::ValueInfo { name: name.clone(), ..Default::default() };
    graph.output = graph.node.last().unwrap().output.iter().map(named).collect();
    let opset = proto::Opset { domain: String::new(), version: opset };
    proto::Model {
        functions: Vec::new(),
        ir_version: 10,
        graph: Some(graph),
        opset_import: vec![opset],
    }
}

pub fn import(opset: i64, text: &str, options: &Options) -> Result<Graph, Error> {
    opweld_onnx::from_bytes(model(opset, text).encode_to_vec(), options)
}

pub fn graph(opset: i64, text: &str) -> Graph {
    import(opset, text, &Options::default()).unwrap_or_else(|error| panic!("{text}: {error}"))
}

/// From the form `f32[2] 0.5 1`.
pub fn tensor(text: &str) -> Tensor {
    let (ty, values) = text.trim().split_once(']').unwrap();
    let (dtype, shape) = ty.split_once('[').unwrap();
    let values = values.split_whitespace().map(|value| value.parse().unwrap()).collect_vec();
    Tensor::from_f64(dtype.parse().unwrap(), &list(shape), &values).unwrap()
}

/// The f32 tensor 0, 1, 2, ...
pub fn counting(shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|i: usize| i as f64).collect_vec();
    Tensor::from_f64(DType::F32, shape, &values).unwrap()
}

/// `expected` is tensors joined by `|`, to five digits.
#[track_caller]
pub fn assert_gives(graph: &Graph, inputs: &[&Tensor], expected: &str, case: &str) {
    let outputs = interpret(graph, inputs).unwrap_or_else(|error| panic!("{case}: {error}"));
    for (found, expected) in outputs.iter().zip_eq(expected.split('|').map(tensor)) {
        let close =
            |(a, b): (f64, f64)| a == b || (a.is_nan() && b.is_nan()) || (a / b - 1.0).abs() < 1e-4;
        assert!(
            (found.dtype(), found.shape()) == (expected.dtype(), expected.shape())
                && found.to_f64().into_iter().zip(expected.to_f64()).all(close),
            "{case}: expected {expected:?} {:?}, but found {found:?} {:?}",
            expected.to_f64(),
            found.to_f64(),
        );
    }
}

fn list<T: std::str::FromStr>(text: &str) -> Vec<T> {
    let items = text.split(['[', ',', ']']).filter(|item| !item.is_empty());
    items.map(|item| item.parse().unwrap_or_else(|_| panic!("cannot read {item}"))).collect()
}

fn input(name: &str, ty: &str) -> proto::ValueInfo {
    let (dtype, sizes) = ty.split_once('[').unwrap();
    let dim = list::<String>(sizes).into_iter().map(|size| match size.parse() {
        Ok(n) => proto::Dimension { dim_value: Some(n), ..Default::default() },
        Err(_) => proto::Dimension { dim_param: size.replace('?', ""), dim_value: None },
    });
    let ty = proto::TensorType {
        elem_type: CODES.split(' ').position(|code| code == dtype).unwrap() as i32,
        shape: Some(proto::Shape { dim: dim.collect() }),
    };
    proto::ValueInfo { name: name.into(), ty: proto::Type { tensor_type: Some(ty) } }
}

fn node(statement: &str, initializers: &mut Vec<proto::Tensor>) -> proto::Node {
    let (outputs, call) = statement.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let op = words.next().unwrap();
    let (domain, op) = op.split_once("::").unwrap_or(("", op));
    let mut node = proto::Node {
        output: outputs.split(' ').map(String::from).collect(),
        op_type: op.into(),
        domain: domain.into(),
        ..Default::default()
    };
    for word in words {
        if let Some((name, value)) = word.split_once('=') {
            node.attribute.push(attribute(name, value));
        } else if word.starts_with(|first: char| first.is_alphabetic() || first == '_') {
            node.input.push(word.trim_start_matches('_').into());
        } else {
            let name = format!("literal{}", initializers.len());
            initializers.push(proto::Tensor { name: name.clone(), ..literal(word) });
            node.input.push(name);
        }
    }
    node
}

fn literal(text: &str) -> proto::Tensor {
    let dims = text.starts_with('[').then(|| list::<f32>(text).len() as i64).into_iter().collect();
    if text.contains('.') {
        proto::Tensor { dims, data_type: 1, float_data: list(text), ..Default::default() }
    } else {
        proto::Tensor { dims, data_type: 7, int64_data: list(text), ..Default::default() }
    }
}

/// A value in quotes is a string, and one in angle brackets is a tensor.
fn attribute(name: &str, value: &str) -> proto::Attribute {
    let of = |kind: Kind| proto::Attribute {
        name: name.into(),
        kind: kind as i32,
        ..Default::default()
    };
    let inner = || value[1..value.len() - 1].to_owned();
    match (&value[..1], value.contains('.')) {
        ("'", _) => proto::Attribute { s: inner().into(), ..of(Kind::String) },
        ("<", _) => proto::Attribute { t: Some(literal(&inner())), ..of(Kind::Tensor) },
        ("[", true) => proto::Attribute { floats: list(value), ..of(Kind::Floats) },
        ("[", false) => proto::Attribute { ints: list(value), ..of(Kind::Ints) },
        (_, true) => proto::Attribute { f: value.parse().unwrap(), ..of(Kind::Float) },
        (_, false) => proto::Attribute { i: value.parse().unwrap(), ..of(Kind::Int) },
    }
}
