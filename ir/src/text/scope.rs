//! What names mean in the graph, or in one call of a function.

use rustc_hash::FxHashMap;
use serde_json::Value as Json;

use super::syntax::{Literal, Name};
use super::tokens::error_at;
use crate::error::suggestion;
use crate::{GraphError, Value};

#[derive(Clone)]
pub(super) enum Operand {
    Value(Value),
    /// It has no dtype until an op uses it.
    Literal(Literal),
}

impl Operand {
    pub fn value(&self) -> Option<Value> {
        if let Self::Value(value) = self { Some(*value) } else { None }
    }
}

#[derive(Clone)]
pub(super) enum Meaning {
    Operand(Operand),
    Attribute(Json),
}

pub(super) struct Scope<'t, T = Meaning> {
    text: &'t str,
    names: FxHashMap<String, T>,
    /// How many of the text's functions come before this place. No other can be called.
    pub visible_functions: usize,
}

impl<'t, T> Scope<'t, T> {
    pub fn new(text: &'t str, visible_functions: usize) -> Self {
        Self { text, names: FxHashMap::default(), visible_functions }
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.names.get(name)
    }

    pub fn define(&mut self, Name { text, span }: &Name, meaning: T) -> Result<(), GraphError> {
        self.names.insert(text.clone(), meaning).map_or(Ok(()), |_| {
            let message = format!("`{text}` is already defined; give this value another name");
            Err(error_at(self.text, span.clone(), message))
        })
    }

    pub fn lookup(&self, Name { text, span }: &Name) -> Result<&T, GraphError> {
        self.get(text).ok_or_else(|| {
            let hint = suggestion(text, self.names.keys().map(String::as_str));
            error_at(self.text, span.clone(), format!("`{text}` is not defined{hint}"))
        })
    }
}

impl Scope<'_> {
    /// An attribute that is a number or a truth value serves as a literal.
    pub fn operand(&self, name: &Name) -> Result<Operand, GraphError> {
        let Name { text, span } = name;
        match self.lookup(name)? {
            Meaning::Operand(operand) => Ok(operand.clone()),
            Meaning::Attribute(plain @ (Json::Number(_) | Json::Bool(_))) => {
                Ok(Operand::Literal(Literal { text: plain.to_string(), span: span.clone() }))
            }
            Meaning::Attribute(other) => Err(error_at(
                self.text,
                span.clone(),
                format!(
                    "expected a number, but `{text}` is {other}; for a size, write `size(of={text})`"
                ),
            )),
        }
    }
}
