//! The grammar of a module, by recursive descent.

use super::tokens::Tokens;
use super::{Bounds, Entry, Instruction, Operand, Reach, Source, Statement, Target, Variable};
use crate::fault::{Result, fault};
use crate::memory::Space;
use crate::types::Type;

pub fn parse(text: &str) -> Result<Source<'_>> {
    let tokens = &mut Tokens::new(text);
    tokens.expect(".version")?;
    let version = tokens.read("a version", |token| token.replace('.', "").parse().ok())?;
    tokens.expect(".target")?;
    let target = tokens.read("an architecture", target)?;
    tokens.expect(".address_size")?;
    tokens.expect("64")?;

    let mut source = Source { version, target, variables: Vec::new(), entries: Vec::new() };
    loop {
        match tokens.peek() {
            "" => return Ok(source),
            ".visible" | ".extern" | ".weak" => _ = tokens.take(),
            ".file" => tokens.skip_line(),
            ".section" => while !["}", ""].contains(&tokens.take()) {},
            ".entry" => source.entries.push(entry(tokens)?),
            ".func" => {
                let line = tokens.line();
                return Err(fault!(UnknownInstruction, "line {line} declares a function to call"));
            }
            _ => {
                source.variables.push(variable(tokens)?);
                tokens.expect(";")?;
            }
        }
    }
}

fn target(token: &str) -> Option<Target> {
    let name = token.strip_prefix("sm_")?;
    let number = name.trim_end_matches(['a', 'f']);
    let reach = match &name[number.len()..] {
        "" => Reach::Later,
        "f" => Reach::Family,
        _ => Reach::Exact,
    };
    Some(Target { capability: number.parse().ok()?, reach })
}

fn entry<'a>(tokens: &mut Tokens<'a>) -> Result<Entry<'a>> {
    tokens.expect(".entry")?;
    let name = tokens.word()?;
    let parameters = if tokens.eat("(") { tokens.list_to(")", variable)? } else { Vec::new() };
    Ok(Entry { name, parameters, bounds: bounds(tokens)?, body: body(tokens)? })
}

/// Up to the brace that opens the body.
fn bounds(tokens: &mut Tokens) -> Result<Bounds> {
    let mut bounds = Bounds::default();
    while !tokens.eat("{") {
        if tokens.eat(".explicitcluster") {
            bounds.needs_cluster = true;
            continue;
        }
        let known = [".reqntid", ".maxntid", ".minnctapersm", ".maxnreg", ".reqnctapercluster"];
        let directive = tokens.read("`{`", |token| known.contains(&token).then_some(token))?;
        let numbers = tokens.list(integer)?;
        let extent = [0, 1, 2].map(|axis| numbers.get(axis).map_or(1, |&size| size as u32));
        match directive {
            ".reqntid" => bounds.required_threads = Some(extent),
            ".maxntid" => bounds.most_threads = Some(extent),
            ".minnctapersm" => bounds.least_blocks = Some(extent[0]),
            ".maxnreg" => bounds.most_registers = Some(extent[0]),
            _ => bounds.cluster = Some(extent),
        }
    }
    Ok(bounds)
}

fn body<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<Statement<'a>>> {
    let mut body = Vec::new();
    let mut depth = 0;
    loop {
        match tokens.peek() {
            "{" => {
                tokens.take();
                depth += 1;
                body.push(Statement::Open);
            }
            "}" => {
                tokens.take();
                if depth == 0 {
                    return Ok(body);
                }
                depth -= 1;
                body.push(Statement::Close);
            }
            ".loc" => tokens.skip_line(),
            ".pragma" => while ![";", ""].contains(&tokens.take()) {},
            directive if directive.starts_with(".reg") => body.extend(registers(tokens)?),
            directive if directive.starts_with('.') => {
                body.push(Statement::Variable(variable(tokens)?));
                tokens.expect(";")?;
            }
            _ => body.push(label_or_instruction(tokens)?),
        }
    }
}

fn type_name(token: &str) -> Option<Type> {
    Type::parse(token.strip_prefix('.')?)
}

fn registers<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<Statement<'a>>> {
    // Inline assembly often leaves out the space in `.reg .b16`.
    let joined = type_name(&tokens.take()[".reg".len()..]);
    let bits = joined.map_or_else(|| tokens.read("a type", type_name), Ok)?.width();
    tokens.list_to(";", |tokens| {
        let name = tokens.word()?;
        let mut count = None;
        if tokens.eat("<") {
            count = Some(integer(tokens)? as u32);
            tokens.expect(">")?;
        }
        Ok(Statement::Registers { name, bits, count })
    })
}

fn variable<'a>(tokens: &mut Tokens<'a>) -> Result<Variable<'a>> {
    let space = tokens.read("a declaration", |token| Space::parse(token.strip_prefix('.')?))?;
    let alignment = if tokens.eat(".align") { Some(integer(tokens)?) } else { None };
    let element = tokens.read("a type", type_name)?.width() as usize / 8;
    // What follows `.ptr` describes the memory pointed to.
    if tokens.eat(".ptr") {
        tokens.eat(".global");
        if tokens.eat(".align") {
            integer(tokens)?;
        }
    }
    let name = tokens.word()?;
    let mut size = Some(element);
    while tokens.eat("[") {
        let length = tokens.list_to("]", integer)?.pop();
        size = size.zip(length).map(|(size, length)| size * length as usize);
    }
    let mut initial = Vec::new();
    if tokens.eat("=") {
        let values =
            if tokens.eat("{") { tokens.list_to("}", operand)? } else { vec![operand(tokens)?] };
        for value in values {
            let code = match value {
                Operand::Integer(code) => code,
                Operand::Single(code) => code.into(),
                Operand::Double(value) if element == 8 => value.to_bits(),
                _ => return Err(tokens.expected("only numbers before this")),
            };
            initial.extend(&code.to_le_bytes()[..element]);
        }
    }
    Ok(Variable { name, space, alignment: alignment.unwrap_or(element as u64), size, initial })
}

fn label_or_instruction<'a>(tokens: &mut Tokens<'a>) -> Result<Statement<'a>> {
    let line = tokens.line();
    let text = tokens.statement();
    let guard = if tokens.eat("@") { Some(operand(tokens)?) } else { None };
    let opcode = tokens.word()?;
    if guard.is_none() && tokens.eat(":") {
        return Ok(Statement::Label(opcode));
    }
    let operands = tokens.list_to(";", operand)?;
    Ok(Statement::Instruction(Instruction { line, text, guard, opcode, operands }))
}

fn operand<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>> {
    if tokens.eat("{") {
        return tokens.list_to("}", operand).map(Operand::Vector);
    }
    if tokens.eat("[") {
        let base = Box::new(operand(tokens)?);
        let offset = if tokens.eat("+") || tokens.peek() == "-" { integer(tokens)? } else { 0 };
        let mut address = Operand::Address(base, offset);
        if tokens.eat(",") {
            tokens.expect("{")?;
            address = Operand::Tensor(Box::new(address), tokens.list_to("}", operand)?);
        }
        tokens.expect("]")?;
        return Ok(address);
    }
    if tokens.eat("!") {
        return tokens.word().map(Operand::Not);
    }
    if tokens.eat("-") {
        return tokens.read("a number", |token| match number(token)? {
            Operand::Integer(value) => Some(Operand::Integer(value.wrapping_neg())),
            Operand::Double(value) => Some(Operand::Double(-value)),
            _ => None,
        });
    }
    if tokens.peek().starts_with(|first: char| first.is_ascii_digit()) {
        return tokens.read("a number", number);
    }
    let name = Operand::Name(tokens.word()?);
    Ok(if tokens.eat("|") { Operand::Pair(Box::new([name, operand(tokens)?])) } else { name })
}

fn integer(tokens: &mut Tokens) -> Result<u64> {
    match operand(tokens)? {
        Operand::Integer(value) => Ok(value),
        _ => Err(tokens.expected("an integer before this")),
    }
}

fn number(token: &str) -> Option<Operand<'static>> {
    let digits =
        |digits: &str, radix| u64::from_str_radix(digits.trim_end_matches('U'), radix).ok();
    Some(match token.split_at_checked(2) {
        Some(("0f" | "0F", bits)) => Operand::Single(digits(bits, 16)?.try_into().ok()?),
        Some(("0d" | "0D", bits)) => Operand::Double(f64::from_bits(digits(bits, 16)?)),
        Some(("0x" | "0X", value)) => Operand::Integer(digits(value, 16)?),
        Some(("0b" | "0B", value)) => Operand::Integer(digits(value, 2)?),
        _ if token.contains('.') => Operand::Double(token.parse().ok()?),
        _ => Operand::Integer(digits(token, if token.starts_with('0') { 8 } else { 10 })?),
    })
}
