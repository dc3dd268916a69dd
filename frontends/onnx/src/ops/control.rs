//! Branches and loops.

use itertools::{Itertools, chain, izip};
use opweld_ir::Binary::Sub;
use opweld_ir::{DType, Loop, Size, Value};

use super::Table;
use super::Translation::{Items, Many};
use super::sequence::{Sequence, Stack};
use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::late::ENDLESS;
use crate::node::{self, Node};
use crate::regions::{Nested, Subgraph, Trip};
use crate::scope::Item;

pub(super) const OPS: Table =
    &[("If", Items(branch)), ("Loop", Items(repeat)), ("Scan", Many(scan))];

fn truth(g: &mut Builder, x: Value) -> Result<Value> {
    let scalar = g.reshape(x, [])?;
    g.cast(scalar, DType::Bool)
}

fn known_truth(g: &mut Builder, x: Value) -> Option<bool> {
    Some(g.constant(x)?.to_i128()[0] != 0)
}

fn values(items: &[Item]) -> Vec<Value> {
    items.to_vec().iter_mut().flat_map(Item::values_mut).map(|value| *value).collect()
}

/// Items of the same forms, made of other tensors.
fn refilled(items: &[Item], values: &mut impl Iterator<Item = Value>) -> Vec<Item> {
    let mut items = items.to_vec();
    for (own, value) in items.iter_mut().flat_map(Item::values_mut).zip(values) {
        *own = value;
    }
    items
}

fn branch(g: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    let condition = truth(g, n.input(0)?)?;
    let graphs = [n.required_subgraph("then_branch")?, n.required_subgraph("else_branch")?];
    if let Some(holds) = known_truth(g, condition) {
        let taken = &graphs[usize::from(!holds)];
        return taken.translate(g, Vec::new(), &taken.captured());
    }
    let (mut then, mut first) = nested_branch(g, &graphs[0], "then")?;
    let (mut otherwise, mut second) = nested_branch(g, &graphs[1], "else")?;
    if first.len() != second.len() {
        refuse!(
            "expected branches with equally many outputs, but found {} and {}",
            first.len(),
            second.len()
        );
    }
    for (a, b) in first.iter_mut().zip(&mut second) {
        match (&*a, &*b) {
            (Item::Tensor(x), Item::Tensor(y)) if then.g.rank(*x) != otherwise.g.rank(*y) => {
                return lower_rank(g, condition, &graphs, then.g.rank(*x) < otherwise.g.rank(*y));
            }
            (Item::Tensor(_), Item::Tensor(_)) | (Item::Absent, Item::Absent) => {}
            (Item::Sequence(x), Item::Sequence(y)) => {
                let [x, y] = Sequence::alike([(&mut then.g, x), (&mut otherwise.g, y)])?;
                (*a, *b) = (Item::Sequence(x), Item::Sequence(y));
            }
            _ => refuse!("expected both branches to give a tensor, or both a sequence"),
        }
    }
    if values(&first).is_empty() {
        return Ok(first);
    }
    let branches = [then.finish(&values(&first)), otherwise.finish(&values(&second))];
    Ok(refilled(&first, &mut g.graph.add_if(condition, branches)?.into_iter()))
}

fn nested_branch(g: &mut Builder, graph: &Subgraph, name: &str) -> Result<(Nested, Vec<Item>)> {
    let mut nested = Nested::new(g, name);
    let captured = nested.capture(g, &graph.captured())?;
    let results = graph.translate(&mut nested.g, Vec::new(), &captured)?;
    Ok((nested, results))
}

/// A value has one rank. Branches differ in that where PyTorch squeezes an axis only if its size is 1,
/// which it is in any real call. So the lower rank is taken, and a call that goes the other way fails.
fn lower_rank(
    g: &mut Builder,
    condition: Value,
    graphs: &[Subgraph; 2],
    holds: bool,
) -> Result<Vec<Item>> {
    let label = g.graph.current_label();
    let results = graphs[usize::from(!holds)].translate(
        g,
        Vec::new(),
        &graphs[usize::from(!holds)].captured(),
    )?;
    g.graph.label(&format!("{label}, whose branches differ in rank,"));
    let is_taken =
        g.formula([condition], |[condition]| condition.equals(f64::from(holds)).cast(DType::I64))?;
    let one = g.late_size(is_taken)?;
    // Each result passes through a reshape that fits only if its branch is the one to take.
    let mut checked = Vec::new();
    for value in values(&results) {
        let shape = g.shape(value);
        let conditional = g.reshape(value, [vec![one.clone()], shape.clone()].concat())?;
        checked.push(g.reshape(conditional, shape)?);
    }
    Ok(refilled(&results, &mut checked.into_iter()))
}

fn repeat(g: &mut Builder, n: &Node) -> Result<Vec<Item>> {
    let body = n.required_subgraph("body")?;
    let trips = n.optional(0).map(|most| g.late_size(most)).transpose()?;
    let trips = trips.filter(|most| most.as_constant().is_none_or(|most| most < ENDLESS));
    let always = g.graph.scalar(DType::Bool, 1.0);
    let starts = truth(g, n.optional(1).unwrap_or(always))?;
    let (initial, may_stop) = first_trip(g, &body, n.items_from(2)?)?;
    let conditional = may_stop || trips.is_none() || known_truth(g, starts) != Some(true);

    let carried = chain(conditional.then_some(starts), values(&initial)).collect_vec();
    let how = Loop { trips, carried: carried.len(), conditional };
    let results = g.add_loop(how, &carried, &body.captured(), |g, trip| {
        let state = refilled(&initial, &mut trip.carried.into_iter().skip(conditional.into()));
        let (goes_on, mut results) = one_trip(g, &body, trip.number, state, &trip.fixed)?;
        for (result, before) in results.iter_mut().zip(&initial) {
            match (&*result, before) {
                (Item::Sequence(after), Item::Sequence(Sequence::Stack(before))) => {
                    let mut stack = after.stack(g)?;
                    stack.is_even = before.is_even;
                    *result = Item::Sequence(Sequence::Stack(stack));
                }
                (Item::Tensor(_), Item::Tensor(_)) | (Item::Absent, Item::Absent) => {}
                _ if values(std::slice::from_ref(result)).is_empty() => {}
                _ => {
                    refuse!("expected a carried tensor to stay a tensor, and a sequence a sequence")
                }
            }
        }
        results[initial.len()..].iter().try_for_each(|stacked| stacked.tensor().map(drop))?;
        Ok(chain(conditional.then_some(goes_on), values(&results)).collect())
    })?;
    let mut results = results.into_iter().skip(conditional.into());
    let last = refilled(&initial, &mut results);
    Ok(last.into_iter().chain(results.map(Item::Tensor)).collect())
}

/// Whether the loop goes on, and the body's other results.
fn one_trip(
    g: &mut Builder,
    body: &Subgraph,
    number: Value,
    state: Vec<Item>,
    captured: &[Value],
) -> Result<(Value, Vec<Item>)> {
    let carried = state.len();
    let is_running = g.graph.scalar(DType::Bool, 1.0);
    let inputs = chain([number, is_running].map(Item::Tensor), state).collect();
    let mut results = body.translate(g, inputs, captured)?;
    if results.len() <= carried {
        refuse!("expected a body that gives a condition and {carried} carried value(s)");
    }
    Ok((truth(g, results.remove(0).tensor()?)?, results))
}

/// Tries the body once, to learn whether it may end the loop, and what an empty sequence will hold.
/// It gives `initial` with each sequence as a stack.
fn first_trip(
    g: &mut Builder,
    body: &Subgraph,
    mut initial: Vec<Item>,
) -> Result<(Vec<Item>, bool)> {
    let types = values(&initial).into_iter().map(|value| g.ty(value).clone()).collect_vec();
    let (mut nested, trip) = g.start_trip(&types, &body.captured())?;
    let state = refilled(&initial, &mut trip.carried.into_iter());
    let (goes_on, results) = one_trip(&mut nested.g, body, trip.number, state, &trip.fixed)?;
    for (item, result) in initial.iter_mut().zip(results) {
        let (Item::Sequence(before), Item::Sequence(after)) = (&*item, result) else { continue };
        let Some(element) = after.element_type(&mut nested.g)? else { continue };
        let stack = before.stack_like(g, &element)?;
        *item = Item::Sequence(Sequence::Stack(Stack { is_even: false, ..stack }));
    }
    // The condition may be constant only at the sizes of the first trip.
    let may_stop = body.reads_shapes() || known_truth(&mut nested.g, goes_on) != Some(true);
    Ok((initial, may_stop))
}

/// A list with an entry for each of `count` tensors, which is all zeros if it is left out.
fn each(n: &Node, name: &str, count: usize) -> Result<Vec<i64>> {
    let list = n.nonempty_ints(name)?.map_or(vec![0; count], <[_]>::to_vec);
    if list.len() != count {
        refuse!("expected {count} entries in `{name}`, but found {list:?}");
    }
    Ok(list)
}

fn scan(g: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let body = n.required_subgraph("body")?;
    let is_batched = n.opset < 9;
    if is_batched && n.optional(0).is_some() {
        refuse!("`sequence_lens` is not supported; convert the model to opset 9 or later");
    }
    let inputs = values(&n.items_from(is_batched.into())?);
    let count = n.positive("num_scan_inputs")? as usize;
    let Some(carried) = inputs.len().checked_sub(count) else {
        refuse!("expected at least {count} input(s), but found {}", inputs.len());
    };
    if !is_batched {
        return scan_one(g, n, &body, &inputs, carried, &body.captured());
    }
    let batch = g.shape_of_rank(inputs[0], 1)?.remove(0);
    g.repeat(&batch, &[], &[inputs.clone(), body.captured()].concat(), |g, trip| {
        let (whole, captured) = trip.fixed.split_at(inputs.len());
        let own: Vec<_> = whole.iter().map(|&x| g.gather(x, 0, trip.number)).try_collect()?;
        scan_one(g, n, &body, &own, carried, captured)
    })
}

fn scan_one(
    g: &mut Builder,
    n: &Node,
    body: &Subgraph,
    inputs: &[Value],
    carried: usize,
    captured: &[Value],
) -> Result<Vec<Value>> {
    let (initial, scanned) = inputs.split_at(carried);
    let backwards =
        each(n, if n.opset < 9 { "directions" } else { "scan_input_directions" }, scanned.len())?;
    let axes = izip!(each(n, "scan_input_axes", scanned.len())?, scanned);
    let axes: Vec<_> = axes.map(|(axis, &x)| node::axis(axis, g.rank(x))).try_collect()?;
    let len: Size = g.ty(scanned[0]).shape[axes[0]].clone();
    let scanned: Vec<_> =
        izip!(scanned, &axes).map(|(&x, &axis)| g.resize(x, axis, &len)).try_collect()?;

    let mut results = g.repeat(&len, initial, &[&scanned, captured].concat(), |g, trip| {
        let Trip { number, carried: mut inputs, fixed } = trip;
        let last = g.size(&(&len - 1))?;
        let from_the_end = g.binary(Sub, last, number)?;
        for (&x, &axis, &backwards) in izip!(&fixed, &axes, &backwards) {
            inputs.push(g.gather(x, axis, if backwards == 0 { number } else { from_the_end })?);
        }
        let results = body.translate(
            g,
            inputs.into_iter().map(Item::Tensor).collect(),
            &fixed[axes.len()..],
        )?;
        Ok(results.iter().map(Item::tensor).try_collect()?)
    })?;

    let stacked = &mut results[carried..];
    let backwards = each(n, "scan_output_directions", stacked.len())?;
    for (axis, backwards, y) in
        izip!(each(n, "scan_output_axes", stacked.len())?, backwards, stacked)
    {
        if backwards != 0 {
            *y = g.reverse(*y, 0)?;
        }
        *y = g.move_axis(*y, 0, node::axis(axis, g.rank(*y))?)?;
    }
    Ok(results)
}
