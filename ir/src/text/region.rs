//! `if`, `loop` and `call`, whose regions are written in place. An outer value that a region
//! mentions becomes a further input of it.

use itertools::{Itertools, chain};
use serde::Deserialize;

use super::build::Builder;
use super::scope::{Meaning, Operand, Scope};
use super::syntax::{Attribute, Call, Expression, Form, GraphSyntax, Name};
use crate::op::Attributes;
use crate::{DType, Graph, GraphError, Loop, Op, Size, Value};

type Result<T> = std::result::Result<T, GraphError>;

pub(super) fn runs_regions(call: &Call) -> bool {
    ["if", "loop", "call"].contains(&&*call.callee.text)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    trips: Option<Size>,
    carried: Option<usize>,
    conditional: Option<bool>,
    /// With it, only the first result is added, as in a printed graph.
    shape: Option<Vec<Size>>,
}

impl Builder<'_> {
    pub fn control(
        &mut self,
        scope: &Scope,
        call: &Call,
        operands: Vec<Operand>,
    ) -> Result<Vec<Value>> {
        let op = &*call.callee.text;
        let keys: &[&str] = if op == "if" { &["then", "else"] } else { &["body"] };
        let options = self.options(scope, call, keys)?;
        let mut operands = operands.into_iter();
        let mut condition = Vec::new();
        if op == "if" {
            let missing = || self.error(&call.span, "if: expected a condition");
            let operand = operands.next().ok_or_else(missing)?;
            condition.push(self.value(operand, DType::Bool)?);
        }

        let written = operands.len();
        let mut regions = Vec::new();
        for key in keys {
            let syntax = region_named(call, key).ok_or_else(|| {
                self.error(
                    &call.span,
                    format!("{op}: expected `{key}=graph(...) -> (...) {{...}}`"),
                )
            })?;
            let mut args = Vec::new();
            let declared = syntax.inputs.iter().skip(usize::from(op == "loop"));
            for ((_, ty), operand) in declared.zip(&mut operands) {
                args.push(self.value(operand, ty.dtype)?);
            }
            let (graph, captured) = self.nested(scope, syntax)?;
            regions.push((graph, [args, captured].concat()));
        }
        if operands.len() > 0 {
            let message =
                format!("{op}: it has {} more operand(s) than its graphs take", operands.len());
            return Err(self.error(&call.span, message));
        }
        let how = Loop {
            trips: options.trips,
            carried: options.carried.unwrap_or(written),
            conditional: options.conditional.unwrap_or(false),
        };
        let results = match options.shape {
            Some(shape) => self.first_result(op, condition, regions, how, shape),
            None => self.all_results(op, condition, regions, how),
        };
        let results = results.map_err(|error| self.error(&call.span, error))?;
        for &result in &results {
            self.graph.verify_sizes(result).map_err(|message| self.error(&call.span, message))?;
        }
        Ok(results)
    }

    fn options(&self, scope: &Scope, call: &Call, regions: &[&str]) -> Result<Options> {
        let op = &call.callee.text;
        let mut attributes = Attributes::new();
        for (key, attribute) in
            call.attributes.iter().filter(|(key, _)| !regions.contains(&&*key.text))
        {
            if op != "loop" && key.text != "shape" {
                return Err(
                    self.error(&key.span, format!("{op}: unknown attribute `{}`", key.text))
                );
            }
            attributes.insert(key.text.clone(), self.attribute(scope, attribute)?);
        }
        serde_json::from_value(attributes.into()).map_err(|error| {
            self.error(
                &call.span,
                format!("{op}: {}", error.to_string().replace("field", "attribute")),
            )
        })
    }

    fn all_results(
        &mut self,
        op: &str,
        condition: Vec<Value>,
        mut regions: Vec<(Graph, Vec<Value>)>,
        how: Loop,
    ) -> Result<Vec<Value>> {
        let (body, args) = regions.remove(0);
        match op {
            "if" => self.graph.add_if(condition[0], [(body, args), regions.remove(0)]),
            "loop" => self.graph.add_loop(body, args, how),
            _ => self.graph.add_call(body, args),
        }
    }

    fn first_result(
        &mut self,
        op: &str,
        mut args: Vec<Value>,
        regions: Vec<(Graph, Vec<Value>)>,
        Loop { trips, carried, conditional }: Loop,
        shape: Vec<Size>,
    ) -> Result<Vec<Value>> {
        let mut closed = Vec::new();
        for (graph, operands) in regions {
            let (region, operands) = self.graph.region(graph, operands)?;
            closed.push(region);
            args.extend(operands);
        }
        let body = closed.remove(0);
        let op = match op {
            "if" => Op::If { then: body, otherwise: closed.remove(0), shape },
            "loop" => Op::Loop { body, trips, carried, conditional, shape },
            _ => Op::Call { body, shape },
        };
        Ok(vec![self.graph.add(op, &args)?])
    }

    /// A region's graph, and the outer values that it reads.
    fn nested(&mut self, outer: &Scope, syntax: &GraphSyntax) -> Result<(Graph, Vec<Value>)> {
        let types: Vec<_> = syntax.inputs.iter().map(|(_, ty)| self.ty(outer, ty)).try_collect()?;
        let mut graph = self.graph.nested(&syntax.name.text);
        let mut scope = Scope::new(self.text, outer.visible_functions);
        for ((name, _), ty) in syntax.inputs.iter().zip(types) {
            scope.define(name, Meaning::Operand(Operand::Value(graph.input(&name.text, ty))))?;
        }
        let mut captured = Vec::new();
        for text in free_names(syntax) {
            let meaning = match outer.get(text) {
                Some(Meaning::Operand(Operand::Value(value))) => {
                    captured.push(*value);
                    Meaning::Operand(Operand::Value(
                        graph.input(text, self.graph.ty(*value).clone()),
                    ))
                }
                Some(other) => other.clone(),
                None => continue,
            };
            scope.define(&Name { text: text.into(), span: syntax.name.span.clone() }, meaning)?;
        }
        std::mem::swap(&mut self.graph, &mut graph);
        let built = self.body(&mut scope, syntax);
        std::mem::swap(&mut self.graph, &mut graph);
        built.map(|()| (graph, captured))
    }
}

fn region_named<'c>(call: &'c Call, key: &str) -> Option<&'c GraphSyntax> {
    match &call.attributes.iter().find(|(own, _)| own.text == key)?.1.form {
        Form::Region(syntax) => Some(syntax),
        _ => None,
    }
}

/// The names that a region mentions and does not define.
fn free_names(region: &GraphSyntax) -> Vec<&str> {
    let body = &region.body;
    let mut names = Vec::new();
    for statement in &body.statements {
        mention(&statement.value, &mut names);
    }
    names.extend(body.results.iter().map(|result| &*result.source().text));
    let inputs = region.inputs.iter().map(|(name, _)| name);
    let results = body.statements.iter().flat_map(|statement| &statement.names);
    let defined: rustc_hash::FxHashSet<_> =
        chain(inputs, results).map(|name| &*name.text).collect();
    names.into_iter().unique().filter(|name| !defined.contains(name)).collect()
}

fn mention<'s>(expression: &'s Expression, names: &mut Vec<&'s str>) {
    match expression {
        Expression::Name(name) => names.push(&name.text),
        Expression::Call(call) => {
            call.operands.iter().for_each(|operand| mention(operand, names));
            call.attributes.iter().for_each(|(_, attribute)| mention_in(attribute, names));
        }
        Expression::Constant(ty, ..) => ty.shape.iter().for_each(|size| mention_in(size, names)),
        Expression::Literal(_) => {}
    }
}

fn mention_in<'s>(attribute: &'s Attribute, names: &mut Vec<&'s str>) {
    match &attribute.form {
        Form::Plain(_) => {}
        Form::Word(word) => names.push(word),
        Form::List(items) | Form::Query(_, items) => {
            items.iter().for_each(|item| mention_in(item, names))
        }
        Form::Chain(first, rest) => {
            mention_in(first, names);
            rest.iter().for_each(|(_, operand)| mention_in(operand, names));
        }
        Form::Negated(size) => mention_in(size, names),
        Form::Region(inner) => {
            inner
                .inputs
                .iter()
                .flat_map(|(_, ty)| &ty.shape)
                .for_each(|size| mention_in(size, names));
            names.extend(free_names(inner));
        }
    }
}
