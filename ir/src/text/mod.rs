//! The text form, `.ow`. `docs/ir.md` gives its grammar.

mod parse;
mod print;
mod tokens;

use std::borrow::Cow;
use std::str::FromStr;

pub(crate) use print::unique_names;

use crate::{Graph, GraphError, Size};

/// Words that would be read as values.
const RESERVED: [&str; 4] = ["true", "false", "inf", "nan"];

/// `name` as the text form spells it: quoted unless it is a plain word.
pub(crate) fn identifier(name: &str) -> Cow<'_, str> {
    let is_word = name.starts_with(tokens::starts_word) && name.chars().all(tokens::continues_word);
    match is_word && !RESERVED.contains(&name) {
        true => name.into(),
        false => serde_json::Value::from(name).to_string().into(),
    }
}

impl FromStr for Graph {
    type Err = GraphError;
    fn from_str(text: &str) -> Result<Self, GraphError> {
        parse::whole(text, parse::Parser::graph)
    }
}

impl FromStr for Size {
    type Err = GraphError;
    fn from_str(text: &str) -> Result<Self, GraphError> {
        parse::whole(text, parse::Parser::size)
    }
}
