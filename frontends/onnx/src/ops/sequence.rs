//! Sequences and optionals, which exporters use for Python's lists and for `None`. They exist only
//! during the import: the graph has their tensors.

use itertools::Itertools;
use opweld_ir::Binary::{Add, Lt, Min};
use opweld_ir::{DType, Op, Reduction, Size, Type, Value};

use super::Table;
use super::Translation::Items;
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};
use crate::scope::Item;

pub(super) const OPS: Table = &[
    ("ConcatFromSequence", Items(|g, n| tensor(concat(g, n)?))),
    ("Identity", Items(|_, n| n.items_from(0))),
    ("Optional", Items(optional)),
    ("OptionalGetElement", Items(|_, n| n.items_from(0))),
    ("OptionalHasElement", Items(has_element)),
    ("SequenceAt", Items(|g, n| tensor(at(g, n)?))),
    ("SequenceConstruct", Items(|_, n| n.check_tensors().and(list(n.variadic()?)))),
    ("SequenceEmpty", Items(|_, n| n.dtype("dtype").and(list(Vec::new())))),
    ("SequenceErase", Items(erase)),
    ("SequenceInsert", Items(insert)),
    ("SequenceLength", Items(|g, n| tensor(length(g, n)?))),
    ("SequenceMap", Items(map)),
    ("SplitToSequence", Items(split)),
];

/// A longer split becomes a stack, and not so many nodes.
const LONGEST_LIST: i64 = 1024;

#[derive(Clone)]
pub(crate) enum Sequence {
    List(Vec<Value>),
    /// One whose length only a call can tell.
    Stack(Stack),
}

#[derive(Clone, Copy)]
pub(crate) struct Stack {
    /// The elements along a new first axis, each padded to the largest.
    pub data: Value,
    /// A row of sizes for each.
    pub shapes: Value,
    /// Whether none is padded.
    pub is_even: bool,
}

impl Sequence {
    pub fn values_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::List(values) => values.iter_mut().collect(),
            Self::Stack(stack) => vec![&mut stack.data, &mut stack.shapes],
        }
    }

    /// The type that holds any of its elements, if it has had any.
    pub fn element_type(&self, g: &mut Builder) -> Result<Option<Type>> {
        if matches!(self, Self::List(values) if values.is_empty()) {
            return Ok(None);
        }
        let data = self.stack(g)?.data;
        Ok(Some(Type::new(g.dtype(data), g.shape(data).into_iter().skip(1))))
    }

    pub fn stack(&self, g: &mut Builder) -> Result<Stack> {
        let values = match self {
            Self::Stack(stack) => return Ok(*stack),
            Self::List(values) => values,
        };
        let stacks: Vec<_> = values.iter().map(|&value| Stack::of_one(g, value)).try_collect()?;
        Stack::joined(g, &stacks)
    }

    /// The same. An empty one gets as much of the type `element`, from another graph, as means anything here.
    pub fn stack_like(&self, g: &mut Builder, element: &Type) -> Result<Stack> {
        if self.element_type(g)?.is_some() {
            return self.stack(g);
        }
        let here = |size: &Size| if g.graph.has_in_scope(size) { size.clone() } else { 0.into() };
        let shape = [0.into()].into_iter().chain(element.shape.iter().map(here)).collect_vec();
        let data = g.full(element.dtype, 0.0, shape)?;
        let shapes = g.full(DType::I64, 0.0, [0.into(), Size::from(element.rank() as i64)])?;
        Ok(Stack { data, shapes, is_even: true })
    }

    /// The results of two branches, in one form.
    pub fn alike([(g, a), (h, b)]: [(&mut Builder, &Self); 2]) -> Result<[Self; 2]> {
        if matches!((a, b), (Self::List(a), Self::List(b)) if a.len() == b.len()) {
            return Ok([a.clone(), b.clone()]);
        }
        let element =
            a.element_type(g)?.or(b.element_type(h)?).expect("empty lists are equally long");
        let stacks = [a.stack_like(g, &element)?, b.stack_like(h, &element)?];
        let is_even = stacks.iter().all(|stack| stack.is_even);
        Ok(stacks.map(|stack| Self::Stack(Stack { is_even, ..stack })))
    }
}

impl Stack {
    fn of_one(g: &mut Builder, x: Value) -> Result<Self> {
        let data = g.insert_axis(x, 0)?;
        Self::even(g, data)
    }

    fn even(g: &mut Builder, data: Value) -> Result<Self> {
        let mut shape = g.shape(data);
        let len = shape.remove(0);
        let rank = Size::from(shape.len() as i64);
        let row = g.materialise(Type::new(DType::I64, [rank.clone()]), shape)?;
        Ok(Self { data, shapes: g.broadcast(row, [len, rank])?, is_even: true })
    }

    fn len(self, g: &Builder) -> Size {
        g.ty(self.data).shape[0].clone()
    }

    fn part(self, g: &mut Builder, start: Size, len: Size) -> Result<Self> {
        let data = g.slice(self.data, 0, start.clone(), len.clone(), 1)?;
        Ok(Self { data, shapes: g.slice(self.shapes, 0, start, len, 1)?, ..self })
    }

    fn joined(g: &mut Builder, stacks: &[Self]) -> Result<Self> {
        let mut data = stacks.iter().map(|stack| stack.data).collect_vec();
        let Ok(rank) = data.iter().map(|&x| g.rank(x)).all_equal_value() else {
            refuse!("expected a sequence that has elements, all of one rank");
        };
        let mut is_even = stacks.iter().all(|stack| stack.is_even);
        for axis in 1..rank {
            let sizes = data.iter().map(|&x| g.ty(x).shape[axis].clone()).collect_vec();
            let most = sizes.iter().fold(sizes[0].clone(), |most, size| most.maximum(size));
            is_even &= sizes.iter().all_equal();
            for (x, size) in data.iter_mut().zip(sizes) {
                *x = g.pad(*x, axis, 0.into(), &most - size)?;
            }
        }
        let shapes = g.concat(stacks.iter().map(|stack| stack.shapes).collect(), 0)?;
        Ok(Self { data: g.concat(data, 0)?, shapes, is_even })
    }
}

fn tensor(value: Value) -> Result<Vec<Item>> {
    Ok(vec![Item::Tensor(value)])
}

fn list(values: Vec<Value>) -> Result<Vec<Item>> {
    Ok(vec![Item::Sequence(Sequence::List(values))])
}

fn stack(stack: Stack) -> Result<Vec<Item>> {
    Ok(vec![Item::Sequence(Sequence::Stack(stack))])
}

fn operand(n: &Node) -> Result<Sequence> {
    match n.item(0) {
        Some(Item::Sequence(sequence)) => Ok(sequence),
        _ => refuse!("expected a sequence as its first input"),
    }
}

fn len(g: &Builder, sequence: &Sequence) -> Size {
    match sequence {
        Sequence::List(values) => (values.len() as i64).into(),
        Sequence::Stack(stack) => stack.len(g),
    }
}

/// A position that may count from the end, counted from the front.
fn position(g: &mut Builder, x: Value, len: &Size) -> Result<Size> {
    let x = g.cast(x, DType::I64)?;
    let from_front = g.formula([x], |[x]| x.binary(Lt, 0.0).select(x + x.size(len.clone()), x))?;
    let position = g.only_size(from_front)?;
    g.abbreviated(position)
}

/// Its place in a list, if that is known.
fn place(position: &Size, places: usize) -> Result<Option<usize>> {
    match position.as_constant() {
        Some(known) if !(0..places as i64).contains(&known) => {
            refuse!("the position {known} is out of range")
        }
        known => Ok(known.map(|known| known as usize)),
    }
}

fn optional(_: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    n.ignore(&["type"]);
    Ok(vec![n.item(0).unwrap_or(Item::Absent)])
}

fn has_element(g: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    let is_there = !matches!(n.item(0), None | Some(Item::Absent));
    tensor(g.graph.scalar(DType::Bool, f64::from(is_there)))
}

fn length(g: &mut Builder, n: &Node) -> Result<Value> {
    let len = len(g, &operand(n)?);
    g.materialise(Type::new(DType::I64, []), vec![len])
}

fn at(g: &mut Builder, n: &Node) -> Result<Value> {
    let sequence = operand(n)?;
    let index = g.reshape(n.input(1)?, [])?;
    if let (Sequence::List(values), Some(known)) = (&sequence, g.constant(index)) {
        return Ok(values[node::axis(known.to_i128()[0] as i64, values.len())?]);
    }
    let stack = sequence.stack(g)?;
    let mut element = g.gather(stack.data, 0, index)?;
    if !stack.is_even {
        let shape = g.gather(stack.shapes, 0, index)?;
        for axis in 0..g.rank(element) {
            let size = g.entry(shape, 0, axis as i64)?;
            let size = g.late_size(size)?;
            let size = g.abbreviated(size)?;
            element = g.slice(element, axis, 0.into(), size, 1)?;
        }
    }
    Ok(element)
}

fn insert(g: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    let sequence = operand(n)?;
    let x = n.input(1)?;
    let len = len(g, &sequence);
    let position = n.optional(2).map_or(Ok(len.clone()), |own| position(g, own, &len))?;
    if let Sequence::List(values) = &sequence
        && let Some(place) = place(&position, values.len() + 1)?
    {
        return list([&values[..place], &[x], &values[place..]].concat());
    }
    let old = sequence.stack_like(g, &g.ty(x).clone())?;
    let parts = [
        old.part(g, 0.into(), position.clone())?,
        Stack::of_one(g, x)?,
        old.part(g, position.clone(), len - position)?,
    ];
    stack(Stack::joined(g, &parts)?)
}

fn erase(g: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    let sequence = operand(n)?;
    let len = len(g, &sequence);
    let position = n.optional(1).map_or(Ok(&len - 1), |own| position(g, own, &len))?;
    if let Sequence::List(values) = &sequence
        && let Some(place) = place(&position, values.len())?
    {
        return list([&values[..place], &values[place + 1..]].concat());
    }
    let old = sequence.stack(g)?;
    let parts =
        [old.part(g, 0.into(), position.clone())?, old.part(g, &position + 1, len - position - 1)?];
    stack(Stack::joined(g, &parts)?)
}

fn concat(g: &mut Builder, n: &Node) -> Result<Value> {
    let sequence = operand(n)?;
    let is_new = n.flag("new_axis", false)?;
    let Some(element) = sequence.element_type(g)? else { refuse!("the sequence is empty") };
    let axis = node::axis(n.required_int("axis")?, element.rank() + usize::from(is_new))?;
    let stack = match sequence {
        Sequence::List(values) if is_new => return g.stack(&values, axis),
        Sequence::List(values) => return g.concat(values, axis),
        Sequence::Stack(stack) => stack,
    };
    let beside = g.move_axis(stack.data, 0, axis)?;
    if is_new {
        return Ok(beside);
    }
    let mut shape = element.shape.clone();
    shape[axis] = &shape[axis] * stack.len(g);
    let joined = g.reshape(beside, shape)?;
    if stack.is_even {
        return Ok(joined);
    }
    let lens = g.slice(stack.shapes, 1, (axis as i64).into(), 1.into(), 1)?;
    let positions = g.iota(&element.shape[axis])?;
    let is_real = g.binary(Lt, positions, lens)?;
    let real = g.nonzero(is_real)?;
    g.gather(joined, axis, real)
}

fn split(g: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    let x = n.input(0)?;
    let axis = n.axis(0, g.rank(x))?;
    let size = g.ty(x).shape[axis].clone();
    let keeps_axis = n.flag("keepdims", true)? || n.optional(1).is_some();
    let lens = match n.optional(1) {
        Some(lens) if g.rank(lens) > 0 && g.ty(lens).static_shape().is_none() => {
            return split_by_data(g, x, axis, lens);
        }
        Some(lens) if g.rank(lens) > 0 => g.sizes(lens)?,
        each => {
            let each = each.map_or(Ok(1.into()), |each| g.only_size(each))?;
            match size.ceil_div(&each).as_constant() {
                Some(count @ ..=LONGEST_LIST) => {
                    (0..count).map(|part| each.minimum(&size - &each * part)).collect()
                }
                _ => return split_evenly(g, x, axis, &each, keeps_axis),
            }
        }
    };
    let x = g.resize(x, axis, &lens.iter().fold(Size::default(), |total, len| total + len))?;
    let mut start = Size::default();
    let mut parts = Vec::new();
    for len in lens {
        let part = g.slice(x, axis, start.clone(), len.clone(), 1)?;
        parts.push(if keeps_axis { part } else { g.entry(part, axis, 0)? });
        start = start + len;
    }
    list(parts)
}

fn split_evenly(
    g: &mut Builder,
    x: Value,
    axis: usize,
    each: &Size,
    keeps_axis: bool,
) -> Result<Vec<Item>> {
    if *each == 1 {
        let rows = g.move_axis(x, axis, 0)?;
        let data = if keeps_axis { g.insert_axis(rows, axis + 1)? } else { rows };
        return stack(Stack::even(g, data)?);
    }
    let size = g.ty(x).shape[axis].clone();
    let parts = g.iota(&size.ceil_div(each))?;
    let lens = g.formula([parts], |[part]| {
        let each = part.size(each.clone());
        (part.size(size) - part * each).binary(Min, each)
    })?;
    split_by_data(g, x, axis, lens)
}

fn split_by_data(g: &mut Builder, x: Value, axis: usize, lens: Value) -> Result<Vec<Item>> {
    let lens = g.cast(lens, DType::I64)?;
    let lens = g.reshape(lens, [g.ty(lens).count(), 1.into()])?;
    let longest = g.reduce(Reduction::Max, lens, &[0, 1], false)?;
    let longest = g.late_size(longest)?;
    let longest = g.abbreviated(longest)?;
    let within = g.iota(&longest)?;
    let starts =
        g.formula([lens], |[lens]| lens.map(Op::Cumsum { axis: 0, reverse: false }) - lens)?;
    let places = g.binary(Add, starts, within)?;
    let is_real = g.binary(Lt, within, lens)?;
    let places = g.select(is_real, places, 0.0)?;
    let data = g.gather(x, axis, places)?;
    let data = g.move_axis(data, axis, 0)?;

    let even = Stack::even(g, data)?;
    let axes = g.iota(&(g.rank(x) as i64).into())?;
    let shapes = g.formula([axes, lens, even.shapes], |[axes, lens, shapes]| {
        axes.equals(axis as f64).select(lens, shapes)
    })?;
    stack(Stack { data, shapes, is_even: false })
}

fn map(g: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    let body = n.required_subgraph("body")?;
    let Sequence::List(first) = operand(n)? else {
        refuse!("expected a sequence whose length is known at import; use a Loop");
    };
    let mut outputs = vec![Vec::new(); n.output_count()];
    for position in 0..first.len() {
        let element = |item: Item| match item {
            Item::Sequence(Sequence::List(values)) if values.len() == first.len() => {
                Ok(Item::Tensor(values[position]))
            }
            other => other.tensor().map(Item::Tensor),
        };
        let inputs = n.items_from(0)?.into_iter().map(element).try_collect()?;
        for (output, result) in
            outputs.iter_mut().zip(body.translate(g, inputs, &body.captured())?)
        {
            output.push(result.tensor()?);
        }
    }
    Ok(outputs.into_iter().map(|values| Item::Sequence(Sequence::List(values))).collect())
}
