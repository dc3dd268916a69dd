//! The values of attributes, sizes and types, which may ask about the values in scope.

use serde_json::{Value as Json, json};

use super::build::Builder;
use super::scope::{Meaning, Scope};
use super::syntax::{Attribute, Form, Name, TypeSyntax};
use super::tokens::Span;
use crate::error::suggestion;
use crate::limits::{check_size, checked_product};
use crate::{DType, GraphError, Size, Type};

type Result<T> = std::result::Result<T, GraphError>;

const QUERIES: [&str; 8] =
    ["min", "max", "broadcast", "dtype", "wide_dtype", "rank", "shape", "size"];

/// The queries that are arithmetic on sizes.
fn combination(name: &str) -> Option<fn(&Size, Size) -> Size> {
    match name {
        "min" => Some(Size::minimum),
        "max" => Some(Size::maximum),
        "broadcast" => Some(Size::broadcast),
        _ => None,
    }
}

impl Builder<'_> {
    pub fn ty(&self, scope: &Scope, ty: &TypeSyntax) -> Result<Type> {
        Ok(Type::new(ty.dtype, self.sizes(scope, &ty.shape)?))
    }

    pub fn attribute(&self, scope: &Scope, attribute: &Attribute) -> Result<Json> {
        match &attribute.form {
            Form::Plain(value) => Ok(value.clone()),
            Form::Region(_) => {
                Err(self.error(&attribute.span, "only `if`, `loop` and `call` take a graph"))
            }
            Form::List(items) => items.iter().map(|item| self.attribute(scope, item)).collect(),
            Form::Word(word) => match scope.get(word) {
                Some(Meaning::Attribute(value)) => Ok(value.clone()),
                _ => Ok(json!(Size::symbol(word))),
            },
            Form::Query(name, args) if combination(name).is_none() => {
                self.query(scope, name, args, &attribute.span)
            }
            _ => self.size(scope, attribute).map(|size| json!(size)),
        }
    }

    fn sizes(&self, scope: &Scope, sizes: &[Attribute]) -> Result<Vec<Size>> {
        sizes.iter().map(|size| self.size(scope, size)).collect()
    }

    pub fn size(&self, scope: &Scope, attribute: &Attribute) -> Result<Size> {
        let Attribute { form, span } = attribute;
        match form {
            Form::Word(word) if !matches!(scope.get(word), Some(Meaning::Attribute(_))) => {
                Ok(Size::symbol(word))
            }
            Form::Negated(size) => Ok(-&self.size(scope, size)?),
            Form::Chain(first, rest) => {
                rest.iter().try_fold(self.size(scope, first)?, |left, (operator, operand)| {
                    let result = match (*operator, self.size(scope, operand)?) {
                        ("+", right) => Ok(left + right),
                        ("-", right) => Ok(left - right),
                        ("*", right) => checked_product(&left, &right),
                        (_, right) if right.as_constant().is_some_and(|divisor| divisor < 1) => {
                            Err(format!("expected a positive divisor, but found {right}"))
                        }
                        (_, right) => Ok(left.floor_div(right)),
                    };
                    self.within_limits(result, &operand.span)
                })
            }
            Form::Query(name, args) if let Some(combine) = combination(name) => {
                let mut sizes = self.sizes(scope, args)?.into_iter();
                let missing = || self.error(span, format!("`{name}` needs operands"));
                let first = sizes.next().ok_or_else(missing)?;
                sizes.try_fold(first, |a, b| self.within_limits(Ok(combine(&a, b)), span))
            }
            _ => serde_json::from_value(self.attribute(scope, attribute)?)
                .map_err(|error| self.error(span, error)),
        }
    }

    fn within_limits(&self, size: std::result::Result<Size, String>, span: &Span) -> Result<Size> {
        size.and_then(|size| check_size(&size).map(|()| size))
            .map_err(|message| self.error(span, message))
    }

    fn query(&self, scope: &Scope, name: &str, args: &[Attribute], span: &Span) -> Result<Json> {
        if !QUERIES.contains(&name) {
            let all = QUERIES.join(", ");
            let hint = suggestion(name, QUERIES.into_iter());
            return Err(
                self.error(span, format!("expected one of {all}, but found `{name}`{hint}"))
            );
        }
        let usage =
            if name == "size" { "size(VALUE, AXIS)".into() } else { format!("{name}(VALUE)") };
        let misuse = || self.error(span, format!("expected `{usage}`, with the name of a value"));
        let Some((Attribute { form: Form::Word(word), span: at }, rest)) = args.split_first()
        else {
            return Err(misuse());
        };
        let value = scope.operand(&Name { text: word.clone(), span: at.clone() })?.value();
        let ty = value.map_or(Type::new(DType::F32, []), |value| self.graph.ty(value).clone());
        match (name, rest) {
            ("dtype", []) => Ok(json!(ty.dtype)),
            ("wide_dtype", []) => Ok(json!(ty.dtype.widened())),
            ("rank", []) => Ok(json!(ty.rank())),
            ("shape", []) => Ok(json!(ty.shape)),
            ("size", [axis]) => {
                let rank = ty.rank() as i64;
                let axis = self.size(scope, axis)?;
                match axis.as_constant().filter(|axis| (-rank..rank).contains(axis)) {
                    Some(axis) => Ok(json!(ty.shape[axis.rem_euclid(rank) as usize])),
                    None => Err(self.error(span, format!("axis {axis} is out of range for {ty}"))),
                }
            }
            _ => Err(misuse()),
        }
    }
}
