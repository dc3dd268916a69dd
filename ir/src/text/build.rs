//! Builds, and so checks, the graph that a text spells.

use rustc_hash::FxHashMap;

use super::function::Calls;
use super::region::runs_regions;
use super::scope::{Meaning, Operand, Scope};
use super::syntax::{
    Call, Data, Expression, File, Function, GraphSyntax, Literal, Statement, TypeSyntax,
};
use super::tokens::{Span, error_at};
use crate::json::decode_tensor;
use crate::op::Attributes;
use crate::{DType, Graph, GraphError, Op, Tensor, Value};

type Result<T> = std::result::Result<T, GraphError>;

pub(super) struct Builder<'f> {
    pub text: &'f str,
    pub graph: Graph,
    /// Each with its position in the text.
    pub functions: FxHashMap<&'f str, (usize, &'f Function)>,
    pub calls: Calls,
}

impl<'f> Builder<'f> {
    pub fn new(text: &'f str, name: &str) -> Self {
        Self {
            text,
            graph: Graph::new(name),
            functions: Default::default(),
            calls: Calls::default(),
        }
    }

    pub fn file(mut self, file: &'f File) -> Result<Graph> {
        file.functions.iter().try_for_each(|function| self.declare(function))?;
        let mut scope = Scope::new(self.text, file.functions.len());
        self.inputs(&mut scope, &file.graph)?;
        self.body(&mut scope, &file.graph)?;
        self.graph.verify().map_err(|error| self.error(&file.graph.name.span, error))?;
        Ok(self.graph)
    }

    fn inputs(&mut self, scope: &mut Scope, graph: &GraphSyntax) -> Result<()> {
        let mut inputs = Vec::new();
        for (name, ty) in &graph.inputs {
            let input = self.graph.input(&name.text, self.ty(scope, ty)?);
            scope.define(name, Meaning::Operand(Operand::Value(input)))?;
            inputs.push((input, name.span.start..ty.span.end));
        }
        for (input, span) in inputs {
            self.graph.verify_sizes(input).map_err(|message| self.error(&span, message))?;
        }
        Ok(())
    }

    pub fn body(&mut self, scope: &mut Scope, graph: &GraphSyntax) -> Result<()> {
        for statement in &graph.body.statements {
            self.graph.label(match (&statement.names[..], &statement.value) {
                ([_, _, ..], Expression::Call(call)) if !runs_regions(call) => &call.callee.text,
                (names, _) => &names[0].text,
            });
            self.statement(scope, statement)?;
        }
        for result in &graph.body.results {
            let value = self.value(scope.operand(result.source())?, DType::F32)?;
            self.graph.output(&result.name.text, value);
        }
        Ok(())
    }

    pub fn statement(&mut self, scope: &mut Scope, statement: &Statement) -> Result<()> {
        let Statement { names, value } = statement;
        let mut results = self.results(scope, value)?;
        if let (Expression::Call(call), [Operand::Value(first)]) = (value, &results[..])
            && names.len() > 1
            && !self.functions.contains_key(&*call.callee.text)
        {
            let further =
                self.further_results(*first).map_err(|error| self.error(&call.span, error))?;
            results.extend(further.into_iter().take(names.len() - 1).map(Operand::Value));
        }
        if results.len() != names.len() {
            let span = names[0].span.start..names[names.len() - 1].span.end;
            let expected = results.len();
            let found = names.len();
            let message =
                format!("expected a name for each of {expected} result(s), but found {found}");
            return Err(self.error(&span, message));
        }
        let mut named = names.iter().zip(results);
        named.try_for_each(|(name, result)| scope.define(name, Meaning::Operand(result)))
    }

    /// The results that an op has besides `first`, which a statement need not name.
    fn further_results(&mut self, first: Value) -> std::result::Result<Vec<Value>, GraphError> {
        let node = self.graph.node(first).clone();
        self.graph.precision(node.precision);
        let ops = node.op.results().into_iter().skip(1);
        let values = ops.map(|op| self.graph.add(op, &node.args)).collect();
        self.graph.precision(None);
        values
    }

    fn results(&mut self, scope: &Scope, expression: &Expression) -> Result<Vec<Operand>> {
        self.calls.count_step();
        Ok(vec![match expression {
            Expression::Name(name) => scope.operand(name)?,
            Expression::Literal(literal) => Operand::Literal(literal.clone()),
            Expression::Constant(ty, data, span) => {
                Operand::Value(self.constant(scope, ty, data, span)?)
            }
            Expression::Call(call) => return self.call(scope, call),
        }])
    }

    fn call(&mut self, scope: &Scope, call: &Call) -> Result<Vec<Operand>> {
        self.calls.enter().map_err(|message| self.error(&call.span, message))?;
        let mut operands = Vec::new();
        for operand in &call.operands {
            let results = self.results(scope, operand)?;
            if let (Expression::Call(inner), [_, _, ..]) = (operand, &results[..]) {
                let name = &inner.callee.text;
                let message = format!(
                    "`{name}` has several results; name them first, as in `a, b = {name}(x)`"
                );
                return Err(self.error(&inner.span, message));
            }
            operands.extend(results);
        }
        let results = match self.functions.get(&*call.callee.text) {
            Some(&(position, function)) if position < scope.visible_functions => {
                self.inline(scope, call, (position, function), operands)?
            }
            _ => self.op(scope, call, operands)?.into_iter().map(Operand::Value).collect(),
        };
        self.calls.leave();
        Ok(results)
    }

    fn op(&mut self, scope: &Scope, call: &Call, operands: Vec<Operand>) -> Result<Vec<Value>> {
        self.check_callee(&call.callee, &call.span, "")?;
        if runs_regions(call) {
            return self.control(scope, call, operands);
        }
        let attributes: Attributes = (call.attributes.iter())
            .map(|(key, attribute)| Ok((key.text.clone(), self.attribute(scope, attribute)?)))
            .collect::<Result<_>>()?;
        let name = &*call.callee.text;
        let args = self.typed(&call.callee.text, operands)?;
        let values = if name == "quantize" && !attributes.contains_key("part") {
            self.all_parts(attributes, &args)
        } else {
            self.graph.add_spelled(name, attributes, &args).map(|value| vec![value])
        };
        let verified = |values: Vec<_>| {
            values.iter().try_for_each(|&value| self.graph.verify_sizes(value)).map(|()| values)
        };
        values.and_then(verified).map_err(|message| self.error(&call.span, message))
    }

    /// A `quantize` that names no part.
    fn all_parts(
        &mut self,
        mut attributes: Attributes,
        args: &[Value],
    ) -> std::result::Result<Vec<Value>, String> {
        let swizzled =
            attributes.shift_remove("swizzled").map_or(Ok(false), serde_json::from_value);
        let swizzled = swizzled.map_err(|error| format!("quantize: `swizzled`: {error}"))?;
        let rank = args.first().map_or(0, |&arg| self.graph.ty(arg).rank());
        let op = Op::from_attributes("quantize", attributes, rank)?;
        self.graph.add_parts(&op, args, swizzled).map_err(|error| error.to_string())
    }

    /// Gives each literal the dtype of the first value that it has to match.
    fn typed(&mut self, op: &str, operands: Vec<Operand>) -> Result<Vec<Value>> {
        let is_index = |position| {
            position == 1 && ["gather", "scatter", "resize"].contains(&op) || op == "bind_size"
        };
        let like = operands.iter().skip(usize::from(op == "select")).find_map(Operand::value);
        let like = like
            .filter(|_| !op.ends_with("quantize"))
            .map_or(DType::F32, |value| self.graph.ty(value).dtype);
        let typed = operands.into_iter().enumerate().map(|(position, operand)| {
            self.value(operand, if is_index(position) { DType::I64 } else { like })
        });
        typed.collect()
    }

    /// A literal becomes a scalar of `dtype`, unless it is a truth value.
    pub fn value(&mut self, operand: Operand, dtype: DType) -> Result<Value> {
        let literal = match operand {
            Operand::Value(value) => return Ok(value),
            Operand::Literal(literal) => literal,
        };
        let dtype = if literal.text.parse::<bool>().is_ok() { DType::Bool } else { dtype };
        let tensor = self.tensor(dtype, &[], std::slice::from_ref(&literal), &literal.span)?;
        Ok(self.graph.constant(tensor))
    }

    fn constant(
        &mut self,
        scope: &Scope,
        ty: &TypeSyntax,
        data: &Data,
        span: &Span,
    ) -> Result<Value> {
        let type_span = &ty.span;
        let ty = self.ty(scope, ty)?;
        let shape = ty.static_shape();
        let shape =
            shape.ok_or_else(|| self.error(type_span, "a constant's sizes must be numbers"))?;
        let tensor = match data {
            Data::Base64(data) => decode_tensor(&ty, data).map_err(|error| self.error(span, error)),
            Data::Literals(values) => self.tensor(ty.dtype, &shape, values, span),
        }?;
        self.calls.count_data(&tensor);
        Ok(self.graph.constant(tensor))
    }

    fn tensor(
        &self,
        dtype: DType,
        shape: &[usize],
        values: &[Literal],
        span: &Span,
    ) -> Result<Tensor> {
        let unfit = |Literal { text, span }: &Literal| {
            self.error(span, format!("`{text}` is not a value of {dtype}"))
        };
        let tensor = if dtype.is_float() {
            let values = values.iter().map(|value| value.text.parse().map_err(|_| unfit(value)));
            Tensor::from_f64(dtype, shape, &values.collect::<Result<Vec<_>>>()?)
        } else {
            let (least, most) = dtype.integer_range();
            let values = values.iter().map(|value| {
                let number = value.text.parse::<bool>().map(i128::from).or(value.text.parse()).ok();
                number.filter(|number| (least..=most).contains(number)).ok_or_else(|| unfit(value))
            });
            Tensor::from_i128(dtype, shape, &values.collect::<Result<Vec<_>>>()?)
        };
        tensor.map_err(|_| {
            self.error(span, format!("{} value(s) do not fill {dtype}{shape:?}", values.len()))
        })
    }

    pub fn error(&self, span: &Span, message: impl ToString) -> GraphError {
        error_at(self.text, span.clone(), message)
    }
}
