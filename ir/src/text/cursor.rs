//! A place in the tokens, and the small steps that every rule of the grammar takes.

use super::RESERVED;
use super::syntax::{Literal, Name};
use super::tokens::{Span, Token, error_at, tokenize};
use crate::GraphError;

type Result<T> = std::result::Result<T, GraphError>;

/// Keeps the recursion within the stack.
const DEEPEST: usize = 64;

pub(super) struct Cursor<'t> {
    text: &'t str,
    tokens: Vec<(Token<'t>, Span)>,
    pub position: usize,
    depth: usize,
}

/// Applies `rule`, which must use up the text.
pub(super) fn whole<'t, T>(text: &'t str, rule: fn(&mut Cursor<'t>) -> Result<T>) -> Result<T> {
    let mut cursor = Cursor { text, tokens: tokenize(text)?, position: 0, depth: 0 };
    let result = rule(&mut cursor)?;
    match cursor.peek(0) {
        Token::End => Ok(result),
        _ => Err(cursor.expected("the end of the text")),
    }
}

impl<'t> Cursor<'t> {
    pub fn list<T>(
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

    pub fn name(&mut self) -> Result<Name> {
        let text = match self.peek(0) {
            Token::Word(word) if !RESERVED.contains(word) => word.to_string(),
            Token::Quoted(string) => string.clone(),
            _ => return Err(self.expected("a name")),
        };
        let span = self.span();
        self.position += 1;
        Ok(Name { text, span })
    }

    pub fn literal(&mut self) -> Option<Literal> {
        let start = self.span().start;
        let negative = *self.peek(0) == Token::Mark("-");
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

    pub fn peek(&self, ahead: usize) -> &Token<'t> {
        &self.tokens[(self.position + ahead).min(self.tokens.len() - 1)].0
    }

    pub fn span(&self) -> Span {
        self.tokens[self.position].1.clone()
    }

    /// From `start` to the end of the last token read.
    pub fn since(&self, start: usize) -> Span {
        start..self.tokens[self.position - 1].1.end
    }

    pub fn sees(&self, mark: &str) -> bool {
        matches!(self.peek(0), Token::Mark(found) if *found == mark)
    }

    pub fn eat(&mut self, mark: &str) -> bool {
        let found = self.sees(mark);
        self.position += usize::from(found);
        found
    }

    /// Keywords are names too, wherever a name can stand.
    pub fn eat_keyword(&mut self, word: &str) -> bool {
        let found = *self.peek(0) == Token::Word(word);
        self.position += usize::from(found);
        found
    }

    pub fn expect(&mut self, mark: &str) -> Result<()> {
        if self.eat(mark) { Ok(()) } else { Err(self.expected(&format!("`{mark}`"))) }
    }

    pub fn expected(&self, what: &str) -> GraphError {
        let found = match self.peek(0) {
            Token::End => "the end of the text".to_owned(),
            _ => format!("`{:.40}`", &self.text[self.span()]),
        };
        self.error(self.span(), format!("expected {what}, but found {found}"))
    }

    pub fn error(&self, span: Span, message: impl ToString) -> GraphError {
        error_at(self.text, span, message)
    }
}
