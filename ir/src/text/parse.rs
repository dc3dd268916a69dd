//! The grammar, by recursive descent.

use serde_json::Value as Json;
use strum::VariantNames;

use super::cursor::Cursor;
use super::syntax::{
    Attribute, Body, Call, Data, Expression, File, Form, Function, GraphSyntax, Literal, Name,
    Returned, Statement, TypeSyntax,
};
use super::tokens::Token;
use crate::{DType, GraphError, Size};

type Result<T> = std::result::Result<T, GraphError>;

/// The operands and the attributes between a pair of brackets.
type Arguments<T> = (Vec<T>, Vec<(Name, Attribute)>);

impl Cursor<'_> {
    pub fn file(&mut self) -> Result<File> {
        let mut functions = Vec::new();
        while self.eat_keyword("function") {
            functions.push(self.function()?);
        }
        if !self.eat_keyword("graph") {
            return Err(self.expected("`graph` or `function`"));
        }
        let name = self.name()?;
        Ok(File { functions, graph: self.graph(name)? })
    }

    fn graph(&mut self, name: Name) -> Result<GraphSyntax> {
        let inputs = self.list("(", ")", Self::input)?;
        Ok(GraphSyntax { name, inputs, body: self.body()? })
    }

    /// A region, which need have no name, or else an attribute.
    fn region_or_attribute(&mut self, key: &Name) -> Result<Attribute> {
        let start = self.span().start;
        let is_size = matches!(self.peek(1), Token::Mark(mark) if *mark != "(");
        if is_size || !self.eat_keyword("graph") {
            return self.attribute();
        }
        let unnamed = Name { text: key.text.clone(), span: self.since(start) };
        let name = if self.sees("(") { unnamed } else { self.name()? };
        Ok(Attribute { form: Form::Region(self.graph(name)?.into()), span: self.since(start) })
    }

    fn function(&mut self) -> Result<Function> {
        if !matches!(self.peek(0), Token::Word(word) if *word != "constant") {
            return Err(self.expected("a plain word other than `constant`, to name the function"));
        }
        let name = self.name()?;
        let (operands, attributes) = self.arguments(Self::name)?;
        let body = self.body()?;
        let gradient = if self.eat_keyword("gradient") { Some(self.block()?) } else { None };
        Ok(Function { name, operands, attributes, body, gradient })
    }

    fn input(&mut self) -> Result<(Name, TypeSyntax)> {
        let name = self.name()?;
        self.expect(":")?;
        Ok((name, self.ty()?))
    }

    fn body(&mut self) -> Result<Body> {
        self.expect("->")?;
        Ok(Body { results: self.list("(", ")", Self::returned)?, statements: self.block()? })
    }

    fn returned(&mut self) -> Result<Returned> {
        let name = self.name()?;
        let source = if self.eat("=") { Some(self.name()?) } else { None };
        Ok(Returned { name, source })
    }

    fn block(&mut self) -> Result<Vec<Statement>> {
        self.expect("{")?;
        let mut statements = Vec::new();
        while !self.eat("}") {
            let mut names = vec![self.name()?];
            while self.eat(",") {
                names.push(self.name()?);
            }
            self.expect("=")?;
            statements.push(Statement { names, value: self.expression()? });
        }
        Ok(statements)
    }

    fn expression(&mut self) -> Result<Expression> {
        if let Some(literal) = self.literal() {
            return Ok(Expression::Literal(literal));
        }
        match (self.peek(0), self.peek(1)) {
            (Token::Word("constant"), Token::Mark("(")) => self.constant(),
            (Token::Word(_), Token::Mark("(")) => {
                let callee = self.name()?;
                let (operands, attributes) = self.arguments(Self::expression)?;
                let span = self.since(callee.span.start);
                Ok(Expression::Call(Call { callee, operands, attributes, span }))
            }
            (Token::Word(_) | Token::Quoted(_), _) => self.name().map(Expression::Name),
            _ => Err(self.expected("a name, a number or an op such as `add(x, y)`")),
        }
    }

    fn arguments<T>(&mut self, operand: fn(&mut Self) -> Result<T>) -> Result<Arguments<T>> {
        let (mut operands, mut attributes): Arguments<T> = Default::default();
        self.list("(", ")", |cursor| {
            if *cursor.peek(1) != Token::Mark("=") {
                return operand(cursor).map(|operand| operands.push(operand));
            }
            let key = cursor.name()?;
            if attributes.iter().any(|(earlier, _)| earlier.text == key.text) {
                return Err(cursor.error(key.span, format!("`{}` is given twice", key.text)));
            }
            cursor.position += 1;
            cursor.region_or_attribute(&key).map(|attribute| attributes.push((key, attribute)))
        })?;
        Ok((operands, attributes))
    }

    /// `constant(type, value)`, `constant(type, [values])` or `constant(type, "base64")`
    fn constant(&mut self) -> Result<Expression> {
        self.position += 2;
        let ty = self.ty()?;
        self.expect(",")?;
        let element =
            |cursor: &mut Self| cursor.literal().ok_or_else(|| cursor.expected("a number"));
        let data = match self.peek(0) {
            Token::Quoted(_) => Data::Base64(self.name()?.text),
            Token::Mark("[") => Data::Literals(self.list("[", "]", element)?),
            _ => Data::Literals(vec![element(self)?]),
        };
        let span = self.since(ty.span.start);
        self.expect(")")?;
        Ok(Expression::Constant(ty, data, span))
    }

    fn ty(&mut self) -> Result<TypeSyntax> {
        let start = self.span().start;
        let dtype = if let Token::Word(word) = self.peek(0) { word.parse().ok() } else { None };
        let dtype = dtype
            .ok_or_else(|| self.expected(&format!("a dtype ({})", DType::VARIANTS.join(", "))))?;
        self.position += 1;
        Ok(TypeSyntax { dtype, shape: self.list("[", "]", Self::size)?, span: self.since(start) })
    }

    /// A list, a truth value, a float, or a size. A word such as a mode reads as a size's symbol.
    fn attribute(&mut self) -> Result<Attribute> {
        let start = self.span().start;
        let before = self.position;
        let form = match self.literal() {
            None if self.sees("[") => Form::List(self.list("[", "]", Self::attribute)?),
            Some(Literal { text, span }) if text.parse::<i64>().is_err() => {
                let float = text.parse::<f64>().ok().filter(|float| float.is_finite());
                let value = float.map(Json::from).or(text.parse::<bool>().ok().map(Json::from));
                Form::Plain(value.ok_or_else(|| {
                    self.error(span, format!("expected a finite number, but found `{text}`"))
                })?)
            }
            _ => {
                self.position = before;
                return self.size();
            }
        };
        Ok(Attribute { form, span: self.since(start) })
    }

    pub fn size(&mut self) -> Result<Attribute> {
        self.chain(["+", "-"], |cursor, _| cursor.signed(Self::size_product))
    }

    fn size_product(&mut self) -> Result<Attribute> {
        self.chain(["*", "/"], |cursor, operator| match operator {
            "*" => cursor.signed(Self::size_factor),
            _ => cursor.size_factor(),
        })
    }

    /// `operand` is told the operator before it, which for the first is empty.
    fn chain(
        &mut self,
        operators: [&'static str; 2],
        operand: fn(&mut Self, &str) -> Result<Attribute>,
    ) -> Result<Attribute> {
        let start = self.span().start;
        let first = operand(self, "")?;
        let mut rest = Vec::new();
        while let Some(operator) = operators.into_iter().find(|operator| self.eat(operator)) {
            rest.push((operator, operand(self, operator)?));
        }
        if rest.is_empty() {
            return Ok(first);
        }
        Ok(Attribute { form: Form::Chain(first.into(), rest), span: self.since(start) })
    }

    fn signed(&mut self, unsigned: fn(&mut Self) -> Result<Attribute>) -> Result<Attribute> {
        let start = self.span().start;
        if !self.eat("-") {
            return unsigned(self);
        }
        Ok(Attribute { form: Form::Negated(unsigned(self)?.into()), span: self.since(start) })
    }

    fn size_factor(&mut self) -> Result<Attribute> {
        let start = self.span().start;
        let form = match (self.peek(0), self.peek(1)) {
            (Token::Number(number), _) => {
                let number: i64 =
                    number.parse().map_err(|_| self.expected("an integer of 64 bits"))?;
                self.position += 1;
                Form::Plain(number.into())
            }
            (Token::Word(_), Token::Mark("(")) => {
                Form::Query(self.name()?.text, self.list("(", ")", Self::size)?)
            }
            (Token::Mark("("), _) => match <[_; 1]>::try_from(self.list("(", ")", Self::size)?) {
                Ok([size]) => size.form,
                Err(_) => {
                    let message = "expected one size here; lists take square brackets";
                    return Err(self.error(self.since(start), message));
                }
            },
            (Token::Word(_) | Token::Quoted(_), _) => Form::Word(self.name()?.text),
            _ => {
                if self.eat(Size::ELLIPSIS) {
                    Form::Word(Size::ELLIPSIS.into())
                } else {
                    return Err(self.expected("a size"));
                }
            }
        };
        Ok(Attribute { form, span: self.since(start) })
    }
}
