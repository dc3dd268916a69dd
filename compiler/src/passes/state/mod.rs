//! Turns outputs that are the next call's inputs into memory that a session keeps.
//!
//! A cache that a call appends to gets spare capacity along that axis:
//!
//! ```text
//! present = concat(past, new)         buffer = scatter(buffer, len + iota, new)
//!                               =>    present = slice(buffer, len + more)
//! ```
//!
//! The runtime then gives the scatter one buffer as its operand and its result.

mod pairing;

use itertools::Itertools;
use opweld_ir::{
    Binary, DType, Formula, Graph, GraphError, Node, Op, PadMode, Size, Type, Update, Value,
};
use opweld_runtime::plan::{self, Growth, Keeping, Slot};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::values::base;
pub use pairing::State;
use pairing::{paired_positions, refused};

type Result<T = Value> = std::result::Result<T, GraphError>;

/// A cache that grows along `axis`.
struct Appended {
    axis: usize,
    /// The input's size on that axis, which is a symbol, and the output's.
    before: Size,
    after: Size,
    capacity: Size,
}

struct Pair {
    /// Positions in the signature.
    input: usize,
    output: usize,
    past: Value,
    present: Value,
    appended: Option<Appended>,
}

impl Pair {
    fn at(graph: &Graph, (input, output): (usize, usize)) -> Self {
        Self {
            input,
            output,
            past: graph.inputs()[input],
            present: graph.outputs()[output].1,
            appended: None,
        }
    }
}

/// The graph of one step of a session, and what the runtime has to know of it. Caches of f32 that grow are
/// held as `narrow`, if that is given.
pub(crate) fn with_state(
    source: &Graph,
    wanted: &[State],
    narrow: Option<DType>,
) -> Result<(Graph, plan::State)> {
    let mut pairs = paired_positions(source, wanted)?
        .into_iter()
        .map(|own| Pair::at(source, own))
        .collect_vec();
    let source = &with_implied_sizes(source, &pairs);
    let mut capacities = Vec::new();
    // Between the parts of a flow a cache would be copied, capacity and all.
    for pair in pairs.iter_mut().filter(|_| !source.has_control()) {
        pair.appended = appended(source, pair, &mut capacities);
    }
    if narrow.is_some() && pairs.iter().all(|pair| pair.appended.is_none()) {
        return Err(refused(
            "only a cache that grows in place can be held in 16 bits, and this graph has none",
        ));
    }

    let mut graph = Graph::new(source.name());
    let mut new = vec![None; source.values().len()];
    for (position, &input) in source.inputs().iter().enumerate() {
        let Node { name, ty, .. } = source.node(input);
        let mut ty = ty.clone();
        let grown = growing(&pairs).find(|(pair, _)| pair.input == position);
        if let Some((_, Appended { axis, capacity, .. })) = grown {
            ty.shape[*axis] = capacity.clone();
            ty.dtype = narrow.filter(|_| ty.dtype == DType::F32).unwrap_or(ty.dtype);
        }
        new[input.index()] = Some(graph.input(name, ty));
    }
    let mut slots = pairs.iter().map(|pair| slot(source, pair, &mut graph)).collect_vec();

    let mut buffers = vec![None; source.outputs().len()];
    for (pair, Appended { axis, before, .. }) in growing(&pairs) {
        graph.label(&source.node(pair.past).name);
        let buffer = graph.inputs()[pair.input];
        new[pair.past.index()] =
            Some(in_use(&mut graph, buffer, *axis, before, source.ty(pair.past).dtype)?);
    }
    for value in source.values().filter(|&value| !matches!(source.node(value).op, Op::Input(_))) {
        let node = source.node(value);
        let args = node
            .args
            .iter()
            .map(|arg| new[arg.index()].expect("operands come first"))
            .collect_vec();
        new[value.index()] = Some(match growing(&pairs).find(|(pair, _)| pair.present == value) {
            None => graph.copy(node, &args),
            Some((pair, appended)) => {
                graph.label(&node.name);
                let buffer = graph.inputs()[pair.input];
                let updated = append(&mut graph, buffer, appended, &args[1..])?;
                buffers[pair.output] = Some(updated);
                in_use(&mut graph, updated, appended.axis, &appended.after, node.ty.dtype)?
            }
        });
    }
    for ((name, value), buffer) in source.outputs().iter().zip(buffers) {
        graph.output(name, buffer.or(new[value.index()]).expect("every value was copied"));
    }

    slots.sort_by_key(|slot| slot.input);
    let (inputs, outputs): (Vec<_>, Vec<_>) =
        slots.iter().map(|slot| (slot.input, slot.output)).unzip();
    Ok((graph, plan::State { signature: source.signature().without(&inputs, &outputs), slots }))
}

/// State starts empty, so it cannot tell a size such as its batch or its depth. Where a symbol of its own is
/// reshaped to another size, as the importer does with sizes that must be equal, that one takes its place.
fn with_implied_sizes(graph: &Graph, pairs: &[Pair]) -> Graph {
    let others =
        graph.inputs().iter().filter(|&&input| pairs.iter().all(|pair| pair.past != input));
    let given: FxHashSet<_> =
        others.flat_map(|&input| &graph.ty(input).shape).filter_map(Size::as_symbol).collect();
    let is_given = |size: &Size| size.symbols().iter().all(|symbol| given.contains(symbol));
    let of_state: FxHashSet<_> = graph.symbols().filter(|symbol| !given.contains(symbol)).collect();
    let mut implied = FxHashMap::default();
    for node in graph.values().map(|value| graph.node(value)) {
        let Op::Reshape { .. } = node.op else { continue };
        let from = &graph.ty(node.args[0]).shape;
        let changed = from.iter().zip(&node.ty.shape).filter(|(a, b)| a != b).exactly_one();
        let Some((a, b)) = changed.ok().filter(|_| from.len() == node.ty.rank()) else { continue };
        for (own, other) in [(a, b), (b, a)] {
            if let Some(symbol) =
                own.as_symbol().filter(|symbol| of_state.contains(symbol) && is_given(other))
            {
                implied.entry(symbol).or_insert(other);
            }
        }
    }
    graph.respelled(|size| size.substitute(&|symbol| implied.get(symbol).copied().cloned()))
}

fn growing(pairs: &[Pair]) -> impl Iterator<Item = (&Pair, &Appended)> {
    pairs.iter().filter_map(|pair| Some((pair, pair.appended.as_ref()?)))
}

/// The output is the input with entries after it, or spliced into it once it has been lengthened.
/// Equal caches share a symbol for their capacity, so that their layers still share kernels.
fn appended(
    graph: &Graph,
    pair: &Pair,
    capacities: &mut Vec<([Size; 2], Size)>,
) -> Option<Appended> {
    let Node { op, args, ty, .. } = graph.node(pair.present);
    let is_past =
        |value| origin(graph, value) == pair.past && graph.ty(value) == graph.ty(pair.past);
    let axis = match *op {
        Op::Concat { axis } if args.len() == 2 && is_past(args[0]) => axis,
        Op::Splice { axis } => {
            let Node { op: Op::Pad { pads, mode: PadMode::Constant }, args, .. } =
                graph.node(args[0])
            else {
                return None;
            };
            let only_lengthens = pads
                .iter()
                .enumerate()
                .all(|(own, (before, after))| *before == 0 && (own == axis || *after == 0));
            (only_lengthens && args.len() == 1 && is_past(args[0])).then_some(axis)?
        }
        _ => return None,
    };
    let before = graph.ty(pair.past).shape[axis].clone();
    before.as_symbol().filter(|&symbol| symbol != Size::ELLIPSIS)?;
    let sizes = [before.clone(), ty.shape[axis].clone()];
    if capacities.iter().all(|(own, _)| *own != sizes) {
        let is_free = |size: &Size| {
            !graph.has_in_scope(size) && capacities.iter().all(|(_, own)| own != size)
        };
        let mut names = (0..).map(|number| Size::symbol(&format!("capacity_{number}")));
        capacities.push((sizes.clone(), names.find(is_free)?));
    }
    let (_, capacity) = capacities.iter().find(|(own, _)| *own == sizes)?;
    Some(Appended { axis, before, after: ty.shape[axis].clone(), capacity: capacity.clone() })
}

/// The value whose elements `value` has, in order. Exports join a cache to an empty one before they use it.
fn origin(graph: &Graph, mut value: Value) -> Value {
    loop {
        value = base(graph, value);
        let Node { op, args, .. } = graph.node(value);
        match (op, args.iter().filter(|&&part| graph.ty(part).count() != 0).exactly_one()) {
            (Op::Concat { .. }, Ok(&part)) => value = part,
            _ => return value,
        }
    }
}

/// A cache that grows gets a further input, which has no elements and passes its length.
fn slot(source: &Graph, pair: &Pair, graph: &mut Graph) -> Slot {
    let made = source.node(base(source, pair.present));
    let is_updated = matches!(made.op, Op::Splice { .. } | Op::Scatter { .. })
        && base(source, made.args[0]) == pair.past
        && source.ty(pair.present) == source.ty(pair.past);
    let keeping = match &pair.appended {
        Some(Appended { axis, before, after, .. }) => {
            let name = graph.unused_input_name(&format!("{}.length", source.node(pair.past).name));
            graph.input(&name, Type::new(DType::U8, [before.clone(), 0.into()]));
            Keeping::Grown(Growth {
                axis: *axis,
                length_input: graph.inputs().len() - 1,
                after: after.clone(),
            })
        }
        None if is_updated => Keeping::Updated,
        None => Keeping::Replaced,
    };
    Slot { input: pair.input, output: pair.output, keeping }
}

fn in_use(graph: &mut Graph, buffer: Value, axis: usize, len: &Size, dtype: DType) -> Result {
    let slice = Op::Slice { axis, start: 0.into(), len: len.clone(), step: 1 };
    Formula::build(graph, &[buffer], |x| x[0].map(slice).cast(dtype))
}

/// `operands` are the new entries, and for a splice where they start.
fn append(graph: &mut Graph, buffer: Value, appended: &Appended, operands: &[Value]) -> Result {
    let Appended { axis, before, after, capacity } = appended;
    Formula::build(graph, &[&[buffer], operands].concat(), |x| {
        let new = x[1].cast(x[0].dtype());
        let count = new.shape()[*axis].clone();
        let Some(starts) = x.get(2).map(|starts| starts.cast(DType::I64)) else {
            let places = new.offsets(&[count]);
            let scatter = Op::Scatter { axis: *axis, update: Update::Set };
            return x[0].with(scatter, &[places + places.size(before.clone()), new]);
        };
        // A start that leaves the part in use must still fail the call.
        let fits = starts.binary(Binary::Le, starts.size(after - count));
        x[0].with(
            Op::Splice { axis: *axis },
            &[new, fits.select(starts, starts.size(capacity.clone()))],
        )
    })
}
