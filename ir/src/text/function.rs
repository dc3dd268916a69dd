//! Users' functions. A call adds the function's ops to the graph, typed by that call's operands, so a
//! graph holds no calls. Only a function's own gradient leaves a mark, as `with_gradient`.

use itertools::{Itertools, chain};

use super::build::Builder;
use super::scope::{Meaning, Operand, Scope};
use super::syntax::{Call, Expression, Function, Name, Statement};
use super::tokens::Span;
use crate::error::suggestion;
use crate::{DType, GraphError, Op, Tensor};

type Result<T> = std::result::Result<T, GraphError>;

/// A few lines can double a graph or an attribute at every level of calls. These stop that early.
const MOST_STEPS: usize = 1 << 20;
const LONGEST_ATTRIBUTE: usize = 1024;
/// Keeps the recursion within the stack.
const DEEPEST: usize = 128;

/// The calls in progress, and the work that inlining has taken so far.
#[derive(Default)]
pub(super) struct Calls {
    depth: usize,
    open_functions: usize,
    steps: usize,
}

impl Calls {
    pub fn count_step(&mut self) {
        self.steps += self.open_functions.min(1);
    }

    /// A step stands for about as much memory as a node takes.
    pub fn count_data(&mut self, tensor: &Tensor) {
        self.steps += self.open_functions.min(1) * tensor.bytes().len() / 256;
    }

    pub fn enter(&mut self) -> std::result::Result<(), String> {
        self.depth += 1;
        if self.depth > DEEPEST {
            Err(format!("calls nest more than {DEEPEST} deep; use fewer levels of functions"))
        } else if self.steps > MOST_STEPS {
            Err(format!(
                "the functions expand to more than {MOST_STEPS} ops and operands; call them less often"
            ))
        } else {
            Ok(())
        }
    }

    pub fn leave(&mut self) {
        self.depth -= 1;
    }
}

/// The name that a gradient block knows the gradient of `name` by.
fn gradient_of(name: &Name) -> Name {
    Name { text: format!("grad_{}", name.text), span: name.span.clone() }
}

impl<'f> Builder<'f> {
    /// Checks the names in a function. Its types wait for a call.
    pub fn declare(&mut self, function: &'f Function) -> Result<()> {
        let Function { name, operands, attributes, body, gradient } = function;
        if self.functions.contains_key(&*name.text) {
            return Err(self.error(&name.span, format!("two functions are named `{}`", name.text)));
        }
        if body.results.is_empty() {
            return Err(self.error(&name.span, format!("function `{}` has no results", name.text)));
        }
        let mut scope = Scope::new(self.text, self.functions.len());
        chain(operands, attributes.iter().map(|(key, _)| key))
            .try_for_each(|name| scope.define(name, ()))?;
        self.check_block(&mut scope, &body.statements)?;
        body.results.iter().try_for_each(|result| scope.lookup(result.source()).map(drop))?;
        if let Some(gradient) = gradient {
            body.results
                .iter()
                .try_for_each(|result| scope.define(&gradient_of(&result.name), ()))?;
            self.check_block(&mut scope, gradient)?;
        }
        self.functions.insert(&name.text, (self.functions.len(), function));
        Ok(())
    }

    fn check_block(&self, scope: &mut Scope<()>, block: &[Statement]) -> Result<()> {
        block.iter().try_for_each(|Statement { names, value }| {
            self.check_expression(scope, value)?;
            names.iter().try_for_each(|name| scope.define(name, ()))
        })
    }

    fn check_expression(&self, scope: &Scope<()>, expression: &Expression) -> Result<()> {
        match expression {
            Expression::Name(name) => scope.lookup(name).map(drop),
            Expression::Call(Call { callee, operands, span, .. }) => {
                if !self.functions.contains_key(&*callee.text) {
                    let rule = "; a function can only be called after its definition ends";
                    self.check_callee(callee, span, rule)?;
                }
                operands.iter().try_for_each(|operand| self.check_expression(scope, operand))
            }
            Expression::Literal(_) | Expression::Constant(..) => Ok(()),
        }
    }

    /// For a callee that is not one of the functions in sight. `advice` is for want of a likely name.
    pub fn check_callee(&self, Name { text, .. }: &Name, span: &Span, advice: &str) -> Result<()> {
        if Op::names().contains(&&**text) {
            return Ok(());
        }
        let hint = suggestion(text, chain(Op::names(), self.functions.keys().copied()));
        let hint = if hint.is_empty() { advice } else { &hint };
        Err(self.error(span, format!("unknown op `{text}`{hint}")))
    }

    pub fn inline(
        &mut self,
        caller: &Scope,
        call: &Call,
        (position, function): (usize, &Function),
        operands: Vec<Operand>,
    ) -> Result<Vec<Operand>> {
        let mut scope = Scope::new(self.text, position);
        self.bind(&mut scope, caller, call, function, operands)?;
        self.calls.open_functions += 1;
        let results = self.function_body(&mut scope, function);
        self.calls.open_functions -= 1;
        // The fault shows in the function, but its cause may be what the graph passed.
        results.map_err(|error| match (error, self.error(&call.span, "")) {
            (GraphError::Text { message, span, .. }, GraphError::Text { line, .. })
                if self.calls.open_functions == 0 =>
            {
                let name = &function.name.text;
                self.error(&span, format!("{message} (in the call of `{name}` on line {line})"))
            }
            (error, _) => error,
        })
    }

    /// Defines the function's operands and attributes.
    fn bind(
        &self,
        scope: &mut Scope,
        caller: &Scope,
        call: &Call,
        function: &Function,
        operands: Vec<Operand>,
    ) -> Result<()> {
        let name = &function.name.text;
        if operands.len() != function.operands.len() {
            let expected = function.operands.iter().map(|operand| &operand.text).join(", ");
            let message =
                format!("{name}: expected the operands ({expected}), but found {}", operands.len());
            return Err(self.error(&call.span, message));
        }
        let keys = function.attributes.iter().map(|(key, _)| &*key.text);
        if let Some((key, _)) =
            call.attributes.iter().find(|(key, _)| !keys.clone().contains(&*key.text))
        {
            let all = keys.clone().join(", ");
            let hint = suggestion(&key.text, keys);
            let message =
                format!("{name}: unknown attribute `{}`, expected one of [{all}]{hint}", key.text);
            return Err(self.error(&key.span, message));
        }
        for (name, operand) in function.operands.iter().zip(operands) {
            scope.define(name, Meaning::Operand(operand))?;
        }
        for (key, default) in &function.attributes {
            let value = match call.attributes.iter().find(|(given, _)| given.text == key.text) {
                Some((_, given)) => self.attribute(caller, given)?,
                None => self.attribute(scope, default)?,
            };
            if value.to_string().len() > LONGEST_ATTRIBUTE {
                let message = format!(
                    "{name}: `{}` takes more than {LONGEST_ATTRIBUTE} characters to write; simplify it",
                    key.text
                );
                return Err(self.error(&call.span, message));
            }
            scope.define(key, Meaning::Attribute(value))?;
        }
        Ok(())
    }

    fn function_body(&mut self, scope: &mut Scope, function: &Function) -> Result<Vec<Operand>> {
        let body = &function.body;
        body.statements.iter().try_for_each(|statement| self.statement(scope, statement))?;
        let results =
            body.results.iter().map(|result| scope.operand(result.source())).try_collect()?;
        match &function.gradient {
            Some(gradient) => self.with_gradient(scope, function, gradient, results),
            None => Ok(results),
        }
    }

    /// Builds the gradient on stand-ins for the results' gradients, and ties it to each float result.
    fn with_gradient(
        &mut self,
        scope: &mut Scope,
        function: &Function,
        gradient: &[Statement],
        mut results: Vec<Operand>,
    ) -> Result<Vec<Operand>> {
        let mut marked = Vec::new();
        for (returned, result) in function.body.results.iter().zip(&mut results) {
            if let Some(value) =
                result.value().filter(|&value| self.graph.ty(value).dtype.is_float())
            {
                let upstream = self.graph.add(Op::Upstream, &[value])?;
                scope.define(
                    &gradient_of(&returned.name),
                    Meaning::Operand(Operand::Value(upstream)),
                )?;
                marked.push((result, [value, upstream]));
            }
        }
        gradient.iter().try_for_each(|statement| self.statement(scope, statement))?;

        let mut pairs = Vec::new();
        for name in &function.operands {
            let value = scope.operand(name)?.value();
            let Some(value) = value.filter(|&value| self.graph.ty(value).dtype.is_float()) else {
                continue;
            };
            let wanted = gradient_of(name);
            if scope.get(&wanted.text).is_none() {
                let message = format!(
                    "the gradient does not define `{0}`; for none, write `{0} = 0`",
                    wanted.text
                );
                return Err(self.error(&name.span, message));
            }
            let pair = [value, self.value(scope.operand(&wanted)?, DType::F32)?];
            // Checked one by one, so that the error can point at the statement.
            if let Err(error) = self.graph.infer(&Op::WithGradient, &[value, value, value, pair[1]])
            {
                let mut defined = gradient.iter().flat_map(|statement| &statement.names);
                let culprit = defined.find(|name| name.text == wanted.text).unwrap_or(name);
                return Err(self.error(&culprit.span, error));
            }
            pairs.extend(pair);
        }
        for (result, first) in marked {
            *result =
                Operand::Value(self.graph.add(Op::WithGradient, &[&first[..], &pairs].concat())?);
        }
        Ok(results)
    }
}
