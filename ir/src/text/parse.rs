//! A recursive-descent parser that builds, and so checks, the graph as it reads.

use rustc_hash::FxHashMap;
use serde_json::{Value as Json, json};
use strum::VariantNames;

use super::RESERVED;
use super::tokens::{Span, Token, error_at, tokenize};
use crate::error::suggestion;
use crate::json::decode_tensor;
use crate::op::Attributes;
use crate::{DType, Graph, GraphError, Op, Size, Tensor, Type, Value};

type Result<T> = std::result::Result<T, GraphError>;

/// Keeps the recursion within the stack.
const DEEPEST: usize = 64;

pub(super) struct Parser<'t> {
    text: &'t str,
    tokens: Vec<(Token<'t>, Span)>,
    position: usize,
    depth: usize,
    graph: Graph,
    scope: FxHashMap<String, Value>,
}

enum Operand {
    Value(Value),
    /// A number or truth value, which takes its dtype from the other operands.
    Literal(Literal),
}

struct Literal {
    text: String,
    span: Span,
}

/// Applies `rule`, which must use up the text.
pub(super) fn whole<'t, T>(text: &'t str, rule: fn(&mut Parser<'t>) -> Result<T>) -> Result<T> {
    let (graph, scope) = (Graph::new(""), FxHashMap::default());
    let mut parser = Parser { text, tokens: tokenize(text)?, position: 0, depth: 0, graph, scope };
    let result = rule(&mut parser)?;
    if *parser.peek(0) == Token::End {
        Ok(result)
    } else {
        Err(parser.expected("the end of the text"))
    }
}

impl<'t> Parser<'t> {
    pub(super) fn graph(&mut self) -> Result<Graph> {
        if *self.peek(0) != Token::Word("graph") {
            return Err(self.expected("`graph`"));
        }
        self.position += 1;
        let (name, title) = self.name()?;
        self.graph = Graph::new(&name);
        let inputs = self.list("(", ")", Self::input)?;
        for (value, span) in inputs {
            self.graph.verify_sizes(value).map_err(|message| self.error(span, message))?;
        }
        self.expect("->")?;
        let outputs = self.list("(", ")", Self::output)?;
        self.expect("{")?;
        while !self.eat("}") {
            self.statement()?;
        }
        for (name, (source, span)) in outputs {
            let value = self.lookup(&source, span)?;
            self.graph.output(&name, value);
        }
        self.graph.verify().map_err(|error| self.error(title, error))?;
        Ok(std::mem::replace(&mut self.graph, Graph::new("")))
    }

    fn input(&mut self) -> Result<(Value, Span)> {
        let (name, span) = self.name()?;
        self.expect(":")?;
        let ty = self.ty()?;
        let value = self.graph.input(&name, ty);
        self.define(name, span.clone(), value)?;
        Ok((value, self.since(span.start)))
    }

    /// `name`, or `name = value` to return a value under another name.
    fn output(&mut self) -> Result<(String, (String, Span))> {
        let first = self.name()?;
        Ok((first.0.clone(), if self.eat("=") { self.name()? } else { first }))
    }

    fn statement(&mut self) -> Result<()> {
        let (name, span) = self.name()?;
        self.expect("=")?;
        self.graph.label(&name);
        let value = self.call()?;
        self.define(name, span, value)
    }

    fn call(&mut self) -> Result<Value> {
        let (Token::Word(name), Token::Mark("(")) = (self.peek(0).clone(), self.peek(1)) else {
            return Err(self.expected("an op such as `add(x, y)`"));
        };
        let start = self.span().start;
        self.position += 1;
        if name == "constant" {
            return self.constant();
        }
        let (mut operands, mut attributes) = (Vec::new(), Attributes::new());
        self.list("(", ")", |parser| {
            if *parser.peek(1) != Token::Mark("=") {
                return parser.operand().map(|operand| operands.push(operand));
            }
            let (key, span) = parser.name()?;
            parser.position += 1;
            match attributes.insert(key.clone(), parser.attribute()?) {
                Some(_) => Err(parser.error(span, format!("`{key}` is given twice"))),
                None => Ok(()),
            }
        })?;
        let span = self.since(start);
        let args = self.typed(name, operands)?;
        let rank = args.first().map_or(0, |&arg| self.graph.ty(arg).rank());
        let op = Op::from_attributes(name, attributes, rank)
            .map_err(|message| self.error(span.clone(), message))?;
        let value = self.graph.add(op, &args).map_err(|error| self.error(span.clone(), error))?;
        self.graph.verify_sizes(value).map_err(|message| self.error(span, message))?;
        Ok(value)
    }

    fn operand(&mut self) -> Result<Operand> {
        if let Some(literal) = self.literal() {
            Ok(Operand::Literal(literal))
        } else if *self.peek(1) == Token::Mark("(") {
            self.call().map(Operand::Value)
        } else {
            let (name, span) = self.name()?;
            self.lookup(&name, span).map(Operand::Value)
        }
    }

    /// Gives each literal the dtype of the first value that it has to match.
    fn typed(&mut self, op: &str, operands: Vec<Operand>) -> Result<Vec<Value>> {
        let like =
            operands.iter().skip(usize::from(op == "select")).find_map(|operand| match operand {
                Operand::Value(value) => Some(self.graph.ty(*value).dtype),
                Operand::Literal(_) => None,
            });
        let typed = operands.into_iter().enumerate().map(|(position, operand)| {
            let literal = match operand {
                Operand::Value(value) => return Ok(value),
                Operand::Literal(literal) => literal,
            };
            let dtype = match (op, position) {
                _ if literal.text.parse::<bool>().is_ok() => DType::Bool,
                ("gather" | "scatter", 1) => DType::I64,
                _ => like.unwrap_or(DType::F32),
            };
            let span = literal.span.clone();
            let tensor = self.tensor(dtype, &[], &[literal], span)?;
            Ok(self.graph.constant(tensor))
        });
        typed.collect()
    }

    /// `(type, value)`, `(type, [values])` or `(type, "base64")`
    fn constant(&mut self) -> Result<Value> {
        self.expect("(")?;
        let start = self.span().start;
        let ty = self.ty()?;
        let shape = ty.static_shape();
        let shape = shape
            .ok_or_else(|| self.error(self.since(start), "a constant's sizes must be numbers"))?;
        self.expect(",")?;
        let element =
            |parser: &mut Self| parser.literal().ok_or_else(|| parser.expected("a number"));
        let tensor = match self.peek(0).clone() {
            Token::Quoted(data) => {
                self.position += 1;
                decode_tensor(&ty, &data)
                    .map_err(|message| self.error(self.since(start), message))?
            }
            first => {
                let values = if first == Token::Mark("[") {
                    self.list("[", "]", element)?
                } else {
                    vec![element(self)?]
                };
                self.tensor(ty.dtype, &shape, &values, self.since(start))?
            }
        };
        self.expect(")")?;
        Ok(self.graph.constant(tensor))
    }

    fn tensor(
        &self,
        dtype: DType,
        shape: &[usize],
        values: &[Literal],
        span: Span,
    ) -> Result<Tensor> {
        let unfit = |Literal { text, span }: &Literal| {
            self.error(span.clone(), format!("`{text}` is not a value of {dtype}"))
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

    fn literal(&mut self) -> Option<Literal> {
        let (start, negative) = (self.span().start, *self.peek(0) == Token::Mark("-"));
        let digits = match *self.peek(usize::from(negative)) {
            Token::Number(number) => number,
            Token::Word(word) if RESERVED.contains(&word) => word,
            _ => return None,
        };
        self.position += 1 + usize::from(negative);
        Some(Literal {
            text: format!("{}{digits}", if negative { "-" } else { "" }),
            span: self.since(start),
        })
    }

    /// A list, a truth value, a float, or a size. A word such as a mode reads as a size's symbol.
    fn attribute(&mut self) -> Result<Json> {
        if *self.peek(0) == Token::Mark("[") {
            return self.list("[", "]", Self::attribute).map(Json::from);
        }
        let before = self.position;
        match self.literal() {
            Some(Literal { text, span }) if text.parse::<i64>().is_err() => {
                let float =
                    text.parse::<f64>().ok().filter(|float| float.is_finite()).map(Json::from);
                let value = float.or(text.parse::<bool>().ok().map(Json::from));
                value.ok_or_else(|| {
                    self.error(span, format!("expected a finite number, but found `{text}`"))
                })
            }
            _ => {
                self.position = before;
                self.size().map(|size| json!(size))
            }
        }
    }

    fn ty(&mut self) -> Result<Type> {
        let dtype = if let Token::Word(word) = self.peek(0) { word.parse().ok() } else { None };
        let dtype = dtype
            .ok_or_else(|| self.expected(&format!("a dtype ({})", DType::VARIANTS.join(", "))))?;
        self.position += 1;
        Ok(Type::new(dtype, self.list("[", "]", Self::size)?))
    }

    pub(super) fn size(&mut self) -> Result<Size> {
        let mut sum = self.size_product()?;
        loop {
            if self.eat("+") {
                sum = sum + self.size_product()?;
            } else if self.eat("-") {
                sum = sum - self.size_product()?;
            } else {
                return Ok(sum);
            }
        }
    }

    fn size_product(&mut self) -> Result<Size> {
        if self.eat("-") { Ok(-&self.unsigned_product()?) } else { self.unsigned_product() }
    }

    fn unsigned_product(&mut self) -> Result<Size> {
        let mut product = self.size_factor()?;
        loop {
            let start = self.span().start;
            if self.eat("*") {
                let sign = if self.eat("-") { -1 } else { 1 };
                product = product * self.size_factor()? * sign;
            } else if self.eat("/") {
                let divisor = self.size_factor()?;
                if divisor.as_constant().is_some_and(|divisor| divisor < 1) {
                    return Err(self.error(
                        self.since(start),
                        format!("expected a positive divisor, but found {divisor}"),
                    ));
                }
                product = product.floor_div(divisor);
            } else {
                return Ok(product);
            }
        }
    }

    fn size_factor(&mut self) -> Result<Size> {
        let start = self.span().start;
        match (self.peek(0).clone(), self.peek(1)) {
            (Token::Number(number), _) => {
                let number: i64 =
                    number.parse().map_err(|_| self.expected("an integer of 64 bits"))?;
                self.position += 1;
                Ok(number.into())
            }
            (Token::Word(function @ ("min" | "max")), Token::Mark("(")) => {
                self.position += 1;
                let pick =
                    |a: Size, b: Size| if function == "min" { a.minimum(b) } else { a.maximum(b) };
                let size = self.list("(", ")", Self::size)?.into_iter().reduce(pick);
                size.ok_or_else(|| {
                    self.error(self.since(start), format!("`{function}` needs operands"))
                })
            }
            (Token::Mark("("), _) => match &self.list("(", ")", Self::size)?[..] {
                [size] => Ok(size.clone()),
                _ => Err(self.error(
                    self.since(start),
                    "expected one size here; lists take square brackets",
                )),
            },
            (Token::Word(_) | Token::Quoted(_), _) => Ok(Size::symbol(&self.name()?.0)),
            _ => match self.eat(Size::ELLIPSIS) {
                true => Ok(Size::symbol(Size::ELLIPSIS)),
                false => Err(self.expected("a size")),
            },
        }
    }

    fn list<T>(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        if self.depth == DEEPEST {
            return Err(self.error(
                self.span(),
                format!("brackets nest more than {DEEPEST} deep; name some of the parts"),
            ));
        }
        self.expect(open)?;
        self.depth += 1;
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") && !self.sees(close) {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        self.depth -= 1;
        Ok(items)
    }

    fn name(&mut self) -> Result<(String, Span)> {
        let name = match self.peek(0) {
            Token::Word(word) if !RESERVED.contains(word) => word.to_string(),
            Token::Quoted(string) => string.clone(),
            _ => return Err(self.expected("a name")),
        };
        let span = self.span();
        self.position += 1;
        Ok((name, span))
    }

    fn define(&mut self, name: String, span: Span, value: Value) -> Result<()> {
        match self.scope.insert(name.clone(), value) {
            Some(_) => Err(self
                .error(span, format!("`{name}` is already defined; give this value another name"))),
            None => Ok(()),
        }
    }

    fn lookup(&self, name: &str, span: Span) -> Result<Value> {
        self.scope.get(name).copied().ok_or_else(|| {
            let hint = suggestion(name, self.scope.keys().map(String::as_str));
            self.error(span, format!("`{name}` is not defined{hint}"))
        })
    }

    fn peek(&self, ahead: usize) -> &Token<'t> {
        &self.tokens[(self.position + ahead).min(self.tokens.len() - 1)].0
    }

    fn span(&self) -> Span {
        self.tokens[self.position].1.clone()
    }

    /// From `start` to the end of the last token read.
    fn since(&self, start: usize) -> Span {
        start..self.tokens[self.position - 1].1.end
    }

    fn sees(&self, mark: &str) -> bool {
        matches!(self.peek(0), Token::Mark(found) if *found == mark)
    }

    fn eat(&mut self, mark: &str) -> bool {
        let found = self.sees(mark);
        self.position += usize::from(found);
        found
    }

    fn expect(&mut self, mark: &str) -> Result<()> {
        if self.eat(mark) { Ok(()) } else { Err(self.expected(&format!("`{mark}`"))) }
    }

    fn expected(&self, what: &str) -> GraphError {
        let found = match self.peek(0) {
            Token::End => "the end of the text".to_owned(),
            _ => format!("`{:.40}`", &self.text[self.span()]),
        };
        self.error(self.span(), format!("expected {what}, but found {found}"))
    }

    fn error(&self, span: Span, message: impl ToString) -> GraphError {
        error_at(self.text, span, message)
    }
}
