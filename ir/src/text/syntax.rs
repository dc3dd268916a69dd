//! The text form as it is written, before any name is looked up.

use super::tokens::Span;

pub(super) struct Name {
    pub text: String,
    pub span: Span,
}

pub(super) struct File {
    pub functions: Vec<Function>,
    pub graph: GraphSyntax,
}

/// The file's graph, or a region.
pub(super) struct GraphSyntax {
    pub name: Name,
    pub inputs: Vec<(Name, TypeSyntax)>,
    pub body: Body,
}

pub(super) struct Function {
    pub name: Name,
    pub operands: Vec<Name>,
    /// Each with its default.
    pub attributes: Vec<(Name, Attribute)>,
    pub body: Body,
    pub gradient: Option<Vec<Statement>>,
}

pub(super) struct Body {
    pub results: Vec<Returned>,
    pub statements: Vec<Statement>,
}

/// `name`, or `name = source` to return a value under another name.
pub(super) struct Returned {
    pub name: Name,
    pub source: Option<Name>,
}

impl Returned {
    pub fn source(&self) -> &Name {
        self.source.as_ref().unwrap_or(&self.name)
    }
}

pub(super) struct Statement {
    pub names: Vec<Name>,
    pub value: Expression,
}

pub(super) enum Expression {
    Name(Name),
    Literal(Literal),
    Constant(TypeSyntax, Data, Span),
    Call(Call),
}

/// A number or truth value, which takes its dtype from where it is used.
#[derive(Clone)]
pub(super) struct Literal {
    pub text: String,
    pub span: Span,
}

pub(super) enum Data {
    Base64(String),
    Literals(Vec<Literal>),
}

pub(super) struct Call {
    pub callee: Name,
    pub operands: Vec<Expression>,
    pub attributes: Vec<(Name, Attribute)>,
    pub span: Span,
}

pub(super) struct TypeSyntax {
    pub dtype: crate::DType,
    pub shape: Vec<Attribute>,
    pub span: Span,
}

pub(super) struct Attribute {
    pub form: Form,
    pub span: Span,
}

pub(super) enum Form {
    /// A number or truth value.
    Plain(serde_json::Value),
    /// A function's attribute, a size's symbol, or a word such as a mode.
    Word(String),
    List(Vec<Attribute>),
    /// Operators of one precedence, applied from the left.
    Chain(Box<Attribute>, Vec<(&'static str, Attribute)>),
    Negated(Box<Attribute>),
    /// `min` or `max` of sizes, or a question about a value's type.
    Query(String, Vec<Attribute>),
    Region(Box<GraphSyntax>),
}
