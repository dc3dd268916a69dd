//! Splits text into tokens.

use std::ops::Range;

use crate::GraphError;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Token<'t> {
    Word(&'t str),
    Quoted(String),
    Number(&'t str),
    Mark(&'static str),
    End,
}

pub(super) type Span = Range<usize>;

const MARKS: [&str; 15] =
    ["...", "->", "(", ")", "[", "]", "{", "}", ",", ":", "=", "+", "-", "*", "/"];

pub(super) fn starts_word(c: char) -> bool {
    unicode_ident::is_xid_start(c) || c == '_'
}

pub(super) fn continues_word(c: char) -> bool {
    unicode_ident::is_xid_continue(c) || c == '.'
}

pub(super) fn error_at(text: &str, span: Span, message: impl ToString) -> GraphError {
    let before = &text[..span.start];
    let line = before.matches('\n').count() + 1;
    let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
    GraphError::Text { message: message.to_string(), span, line, column }
}

/// The last token is always [`Token::End`].
pub(super) fn tokenize(text: &str) -> Result<Vec<(Token<'_>, Span)>, GraphError> {
    let mut tokens = Vec::new();
    let mut start = 0;
    while let Some(first) = text[start..].chars().next() {
        let rest = &text[start..];
        let until = |end: Option<usize>| &rest[..end.unwrap_or(rest.len())];
        let (token, len) = if first.is_whitespace() || first == '\u{feff}' {
            (None, first.len_utf8())
        } else if first == '#' {
            (None, until(rest.find(['\n', '\r'])).len())
        } else if starts_word(first) {
            let word = until(rest.find(|c| !continues_word(c)));
            (Some(Token::Word(word)), word.len())
        } else if first.is_ascii_digit() {
            let continues = |(at, c): (usize, char)| {
                continues_word(c) || "+-".contains(c) && rest[..at].ends_with(['e', 'E'])
            };
            let number =
                until(rest.char_indices().find(|&next| !continues(next)).map(|(at, _)| at));
            (Some(Token::Number(number)), number.len())
        } else if first == '"' {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter();
            let Some(Ok(string)) = strings.next() else {
                return Err(error_at(
                    text,
                    start..start + 1,
                    "this string does not end, or has a bad escape",
                ));
            };
            (Some(Token::Quoted(string)), strings.byte_offset())
        } else if let Some(mark) = MARKS.into_iter().find(|mark| rest.starts_with(mark)) {
            (Some(Token::Mark(mark)), mark.len())
        } else {
            return Err(error_at(
                text,
                start..start + first.len_utf8(),
                format!("unexpected character {first:?}"),
            ));
        };
        tokens.extend(token.map(|token| (token, start..start + len)));
        start += len;
    }
    tokens.push((Token::End, start..start));
    Ok(tokens)
}
