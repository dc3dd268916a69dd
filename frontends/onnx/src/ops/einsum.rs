//! Einsum, as diagonals, sums and batched matrix products from left to right.

use itertools::Itertools;
use opweld_ir::{Binary, Op, Reduction, Size, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{Node, missing};

/// The order is that of an implicit output: the axes of `...` first, then letters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Label {
    /// Counted back from the end of the `...`, because those axes broadcast.
    Dots(isize),
    Letter(char),
}

struct Labelled {
    value: Value,
    labels: Vec<Label>,
}

pub(super) fn einsum(g: &mut Builder, n: &Node) -> Result<Value> {
    let equation = n.text("equation")?.ok_or_else(|| missing("equation"))?.replace(' ', "");
    let (operands, output) = parse(g, &equation, &n.variadic()?)?;
    let needed = |later: &[Labelled]| {
        later.iter().flat_map(|operand| &operand.labels).chain(&output).copied().collect_vec()
    };
    let mut result = operands[0].diagonal(g)?;
    for (position, operand) in operands.iter().enumerate().skip(1) {
        let operand = operand.diagonal(g)?;
        result = contract(g, result, operand, &needed(&operands[position + 1..]))?;
    }
    let result = result.summed(g, &output)?;
    g.transpose(result.value, result.axes(&output))
}

fn parse(g: &Builder, equation: &str, inputs: &[Value]) -> Result<(Vec<Labelled>, Vec<Label>)> {
    let (terms, explicit) = equation.split_once("->").unzip();
    let terms = terms.unwrap_or(equation).split(',').collect_vec();
    let operand = |(term, &value): (&&str, &Value)| {
        let dots = g.rank(value).saturating_sub(term.replace("...", "").len());
        let labels = labels(term, dots).filter(|labels| labels.len() == g.rank(value))?;
        Some(Labelled { value, labels })
    };
    let operands: Option<Vec<_>> = terms.iter().zip(inputs).map(operand).collect();
    let Some(operands) = operands.filter(|_| terms.len() == inputs.len()) else {
        refuse!("`{equation}` does not fit {}", inputs.iter().map(|&x| g.ty(x)).join(" and "));
    };
    let uses = operands.iter().flat_map(|operand| operand.labels.clone()).counts();
    let is_dots = |label: &Label| matches!(label, Label::Dots(_));
    let output = match explicit {
        Some(term) => labels(term, uses.keys().filter(|label| is_dots(label)).count()),
        None => {
            Some(uses.keys().copied().filter(|l| is_dots(l) || uses[l] == 1).sorted().collect())
        }
    };
    match output.filter(|output| output.iter().all(|label| uses.contains_key(label))) {
        Some(output) if output.iter().all_unique() => Ok((operands, output)),
        _ => refuse!("expected the output of `{equation}` to have distinct labels of its inputs"),
    }
}

/// The labels of a term whose `...`, if it has one, stands for `dots` axes.
fn labels(term: &str, dots: usize) -> Option<Vec<Label>> {
    let letters = |text: &str| -> Option<Vec<Label>> {
        text.chars().map(|c| c.is_ascii_alphabetic().then_some(Label::Letter(c))).collect()
    };
    let Some((before, after)) = term.split_once("...") else { return letters(term) };
    let dots = (-(dots as isize)..0).map(Label::Dots).collect();
    Some([letters(before)?, dots, letters(after)?].concat())
}

/// The product of two operands, summed over the labels that are not `needed` afterwards.
fn contract(g: &mut Builder, a: Labelled, b: Labelled, needed: &[Label]) -> Result<Labelled> {
    let mut a = a.summed(g, &[needed, &b.labels].concat())?;
    let mut b = b.summed(g, &[needed, &a.labels].concat())?;
    let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|l| b.labels.contains(l));
    let (batch, inner): (Vec<_>, Vec<_>) = shared.iter().partition(|l| needed.contains(l));
    let columns = b.labels.iter().copied().filter(|label| !shared.contains(label)).collect_vec();
    for (left, right) in a.axes(&inner).into_iter().zip(b.axes(&inner)) {
        let size = g.shape(a.value)[left].broadcast(&g.shape(b.value)[right]);
        a.stretch(g, left, &size)?;
        b.stretch(g, right, &size)?;
    }
    let left = a.matrices(g, &batch, &rows, &inner)?;
    let right = b.matrices(g, &batch, &inner, &columns)?;
    let product = g.matmul(left, right)?;
    let shape = [&g.shape(product)[..batch.len()], &a.sizes(g, &rows), &b.sizes(g, &columns)];
    let shape = shape.concat();
    Ok(Labelled { value: g.reshape(product, shape)?, labels: [batch, rows, columns].concat() })
}

impl Labelled {
    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().flat_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, g: &Builder, labels: &[Label]) -> Vec<Size> {
        self.axes(labels).into_iter().map(|axis| g.ty(self.value).shape[axis].clone()).collect()
    }

    /// Broadcasts an axis to `size`.
    fn stretch(&mut self, g: &mut Builder, axis: usize, size: &Size) -> Result<()> {
        let mut shape = g.shape(self.value);
        shape[axis] = size.clone();
        self.value = g.broadcast(self.value, shape)?;
        Ok(())
    }

    /// The entries at which repeated labels agree.
    fn diagonal(&self, g: &mut Builder) -> Result<Self> {
        let mut pairs = (0..self.labels.len()).tuple_combinations();
        let Some((i, j)) = pairs.find(|&(i, j)| self.labels[i] == self.labels[j]) else {
            return Ok(Self { value: self.value, labels: self.labels.clone() });
        };
        let size = g.ty(self.value).shape[i].clone();
        let square = g.resize(self.value, j, &size)?;
        let others = (0..self.labels.len()).filter(|&axis| axis != i && axis != j).collect_vec();
        let moved = g.transpose(square, [&others[..], &[i, j]].concat())?;
        let flat =
            g.reshape(moved, [&g.shape(moved)[..others.len()], &[&size * &size]].concat())?;
        let positions = g.iota(&size)?;
        let stride = g.size(&(size + 1))?;
        let offsets = g.binary(Binary::Mul, positions, stride)?;
        let value = g.add(Op::Gather { axis: others.len() }, &[flat, offsets])?;
        let labels = others.iter().chain([&i]).map(|&axis| self.labels[axis]).collect();
        Self { value, labels }.diagonal(g)
    }

    fn summed(mut self, g: &mut Builder, kept: &[Label]) -> Result<Self> {
        let axes = self.labels.iter().positions(|label| !kept.contains(label)).collect_vec();
        self.labels.retain(|label| kept.contains(label));
        Ok(Self { value: g.reduce(Reduction::Sum, self.value, &axes, false)?, ..self })
    }

    fn matrices(
        &self,
        g: &mut Builder,
        batch: &[Label],
        rows: &[Label],
        columns: &[Label],
    ) -> Result<Value> {
        let moved = g.transpose(self.value, self.axes(&[batch, rows, columns].concat()))?;
        let matrix = [rows, columns].map(|labels| Size::product(&self.sizes(g, labels)));
        g.reshape(moved, [&self.sizes(g, batch), &matrix[..]].concat())
    }
}
