//! The text form, `.ow`. `docs/ir.md` gives its grammar.

mod attribute;
mod build;
mod cursor;
mod function;
mod parse;
mod print;
mod region;
mod scope;
mod syntax;
mod tokens;

use std::borrow::Cow;
use std::str::FromStr;

use build::Builder;
use cursor::{Cursor, whole};
pub use print::unique_names;
use scope::Scope;

use crate::{Graph, GraphError, Size};

/// Words that would be read as values.
const RESERVED: [&str; 4] = ["true", "false", "inf", "nan"];

/// `name` as the text form spells it: quoted unless it is a word of ASCII, which every release reads.
pub(crate) fn identifier(name: &str) -> Cow<'_, str> {
    let is_word = name.starts_with(tokens::starts_word) && name.chars().all(tokens::continues_word);
    if is_word && name.is_ascii() && !RESERVED.contains(&name) {
        name.into()
    } else {
        serde_json::Value::from(name).to_string().into()
    }
}

impl FromStr for Graph {
    type Err = GraphError;
    fn from_str(text: &str) -> Result<Self, GraphError> {
        let file = whole(text, Cursor::file)?;
        Builder::new(text, &file.graph.name.text).file(&file)
    }
}

impl FromStr for Size {
    type Err = GraphError;
    fn from_str(text: &str) -> Result<Self, GraphError> {
        Builder::new(text, "").size(&Scope::new(text, 0), &whole(text, Cursor::size)?)
    }
}
