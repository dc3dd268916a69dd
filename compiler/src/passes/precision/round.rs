//! Spells each policy as the ops that round a contraction's operands.

use itertools::{Itertools, chain};
use opweld_ir::{
    Binary, DType, Format, Graph, GraphError, Node, Op, Part, Precision, ScaleRule, Size, Type,
    Unary, Value,
};
use rustc_hash::FxHashMap;

use super::{Contraction, Contractions, int8};
use crate::analysis::exact::{fits_bf16, is_decoded};
use crate::analysis::values::{behind, constant, further_results};

type Result<T = Value> = std::result::Result<T, GraphError>;

/// Where the sum runs through an operand.
#[derive(Clone, Copy)]
pub(super) struct Along {
    pub axis: usize,
    /// How many sums that axis is shared out among.
    groups: i64,
    /// For a convolution, the axis of its images or of its filters' outputs.
    apart: Option<usize>,
}

pub(crate) fn by_policy(contractions: &Contractions) -> Result<Graph> {
    let rounding = contractions.all.iter().positions(Contraction::rounds);
    rebuild(contractions, rounding, None, |graph, number, x, along| {
        round(graph, x, along, contractions.all[number].precision())
    })
}

/// A graph with one more input, the last: the number of the one contraction of `numbers` to put
/// under `precision`. It serves every measurement for the price of one compilation.
pub(crate) fn switchable(
    contractions: &Contractions,
    numbers: &[usize],
    precision: Precision,
) -> Result<Graph> {
    rebuild(
        contractions,
        numbers.iter().copied(),
        Some("opweld.switch"),
        |graph, number, x, along| {
            let switch = graph.inputs()[graph.inputs().len() - 1];
            let own = graph.scalar(DType::I64, number as f64);
            let is_chosen = graph.add(Binary::Eq, &[switch, own])?;
            let rounded = round(graph, x, along, precision)?;
            let plain = cast(graph, x, DType::F32)?;
            graph.add(Op::Select, &[is_chosen, rounded, plain])
        },
    )
}

/// The graph with `change` applied to the operands of some contractions, which it gives as f32.
fn rebuild(
    Contractions { graph: source, all }: &Contractions,
    numbers: impl Iterator<Item = usize>,
    new_input: Option<&str>,
    change: impl Fn(&mut Graph, usize, Value, Along) -> Result,
) -> Result<Graph> {
    let further = further_results(source);
    let results = |number: usize| {
        let first = all[number].value;
        chain([first], further[first.index()].clone()).map(move |value| (value, number))
    };
    let numbers: FxHashMap<_, _> = numbers.flat_map(results).collect();
    let mut graph = Graph::new(source.name());
    let live = source.liveness();
    let mut new: FxHashMap<_, _> =
        source.inputs().iter().map(|&input| (input, graph.copy(source.node(input), &[]))).collect();
    if let Some(name) = new_input {
        graph.input(name, Type::new(DType::I64, []));
    }
    let is_input = |value| matches!(source.node(value).op, Op::Input(_));
    for value in source.values().filter(|&value| live[value.index()] && !is_input(value)) {
        let node = source.node(value);
        let mut args: Vec<_> = node.args.iter().map(|arg| new[arg]).collect();
        graph.label(&node.name);
        if let Some(&number) = numbers.get(&value) {
            for (position, arg) in args.iter_mut().enumerate() {
                *arg = match along(&node.op, position, graph.ty(*arg)) {
                    Some(along) => change(&mut graph, number, *arg, along)?,
                    None if graph.ty(*arg).dtype.is_float() => cast(&mut graph, *arg, DType::F32)?,
                    None => *arg,
                };
            }

            let product = graph.add(node.op.clone(), &args)?;
            new.insert(value, cast(&mut graph, product, node.ty.dtype)?);
        } else {
            let mut node = node.clone();
            node.precision = None;
            new.insert(value, graph.copy(&node, &args));
        }
    }
    for (name, value) in source.outputs().iter() {
        graph.output(name, new[value]);
    }
    Ok(graph)
}

/// `None` for a bias or a mask. A convolution's blocks run along the channels of each group.
pub(super) fn along(op: &Op, position: usize, operand: &Type) -> Option<Along> {
    let rank = operand.rank();
    let from_end =
        |back: usize| Some(Along { axis: rank.saturating_sub(back), groups: 1, apart: None });
    let is_channels_last = matches!(op, Op::ChannelsLast(_));
    let axis = |first: usize, back: usize| if is_channels_last { rank - back } else { first };
    match (op.plain(), position) {
        (Op::Matmul, 0) | (Op::Attention { .. }, 0 | 1) => from_end(1),
        (Op::Matmul, 1) | (Op::Attention { .. }, 2) => from_end(2),
        // As the forward pass rounded them, after `dy`.
        (Op::AttentionGradient { .. }, 0..=2) => from_end(1),
        (Op::AttentionGradient { .. }, 3) => from_end(2),
        (&(Op::Conv { groups, .. } | Op::ConvTranspose { groups, .. }), 0) => {
            Some(Along { axis: axis(1, 1), groups, apart: Some(0) })
        }
        (Op::Conv { .. }, 1) => {
            Some(Along { axis: axis(1, 2), groups: 1, apart: Some(axis(0, 1)) })
        }
        (&Op::ConvTranspose { groups, .. }, 1) => {
            Some(Along { axis: axis(0, 2), groups, apart: Some(axis(1, 1)) })
        }
        _ => None,
    }
}

pub(super) fn cast(graph: &mut Graph, x: Value, to: DType) -> Result {
    if graph.ty(x).dtype == to { Ok(x) } else { graph.add(Op::Cast { to }, &[x]) }
}

fn round(graph: &mut Graph, x: Value, along: Along, precision: Precision) -> Result {
    if let Some(rounded) = round_before_views(graph, x, along, precision)? {
        return Ok(rounded);
    }
    let (format, rule) = match precision {
        Precision::Int8 if is_decoded(graph, x) => return cast(graph, x, DType::F32),
        Precision::Int8 if let Some(kept) = along.apart => return int8::whole(graph, x, kept),
        Precision::Int8 if constant(graph, x).is_some() => {
            return int8::by_channel(graph, x, along.axis);
        }
        Precision::Int8 => (Format::Int8, ScaleRule::Ceil),
        Precision::Tf32 if graph.ty(x).dtype == DType::F32 && !fits_bf16(graph, x) => {
            return graph.add(Unary::RoundTf32, &[x]);
        }
        Precision::Bf32 if !fits_bf16(graph, x) => {
            let narrow = cast(graph, x, DType::BF16)?;
            return cast(graph, narrow, DType::F32);
        }
        Precision::Fp8 => (Format::Fp8, ScaleRule::Ceil),
        Precision::Mxfp8 => (Format::Mxfp8, ScaleRule::Ceil),
        Precision::Mxfp8Floor => (Format::Mxfp8, ScaleRule::Floor),
        Precision::Mxfp8E5m2 => (Format::Mxfp8E5m2, ScaleRule::Ceil),
        Precision::Mxfp8E5m2Floor => (Format::Mxfp8E5m2, ScaleRule::Floor),
        _ => return cast(graph, x, DType::F32),
    };
    // Such values are all there is to their blocks, so quantising them again would change nothing.
    if rule == ScaleRule::Ceil
        && format.is_mx()
        && along.groups == 1
        && is_held_as(graph, x, format, along.axis)
    {
        return cast(graph, x, DType::F32);
    }
    let shape = graph.ty(x).shape.clone();
    if along.groups == 1 || !format.is_mx() {
        return through(graph, x, format, rule, along.axis);
    }
    let mut grouped = shape.clone();
    grouped.splice(
        along.axis..=along.axis,
        [Size::from(along.groups), shape[along.axis].floor_div(along.groups)],
    );
    let grouped = graph.add(Op::Reshape { shape: grouped }, &[x])?;
    let rounded = through(graph, grouped, format, rule, along.axis + 1)?;
    graph.add(Op::Reshape { shape }, &[rounded])
}

/// Rounds the weights that `x` is gathered from, if that comes to the same, so that they stay narrow.
fn round_before_views(
    graph: &mut Graph,
    x: Value,
    along: Along,
    precision: Precision,
) -> Result<Option<Value>> {
    let Node { op, mut args, .. } = graph.node(x).clone();
    let source = behind(graph, x, |op| matches!(op, Op::Gather { .. } | Op::Transpose { .. }));
    let is_weight = matches!(graph.node(source).op, Op::Constant(_));
    // A tensor's scale depends on what is picked.
    let commutes = precision != Precision::Fp8
        && along.groups == 1
        && is_weight
        && !(precision == Precision::Int8 && along.apart.is_some());
    let Some(axis) = axis_before(graph, x, along.axis).filter(|_| commutes) else {
        return Ok(None);
    };
    args[0] = round(graph, args[0], Along { axis, ..along }, precision)?;
    graph.add(op, &args).map(Some)
}

/// What `axis` of a transpose or a gather is to its operand, if whole lines along it are moved.
fn axis_before(graph: &Graph, x: Value, axis: usize) -> Option<usize> {
    let Node { op, args, ty, .. } = graph.node(x);
    match op {
        Op::Transpose { perm } => Some(perm[axis]),
        Op::Gather { axis: picked } => {
            (axis + graph.ty(args[0]).rank()).checked_sub(ty.rank()).filter(|axis| axis > picked)
        }
        _ => None,
    }
}

/// `x`, quantised and back.
fn through(graph: &mut Graph, x: Value, format: Format, rule: ScaleRule, axis: usize) -> Result {
    let x = if graph.ty(x).dtype.bytes() == 1 { cast(graph, x, DType::F32)? } else { x };
    let parts = graph.add_parts(
        &Op::Quantize { format, axis, group: None, rule, part: Part::Codes },
        &[x],
        false,
    )?;
    graph.add(
        Op::Dequantize { format, axis, group: None, len: None, swizzled: false, to: DType::F32 },
        &parts,
    )
}

/// Whether `x` is dequantised from `format`, with its blocks along `axis`.
fn is_held_as(graph: &Graph, x: Value, format: Format, axis: usize) -> bool {
    let Node { op, args, .. } = graph.node(x);
    match op {
        Op::Dequantize { format: own, axis: along, to, .. } => {
            (*own, *along) == (format, axis) && *to != DType::F16
        }
        _ => {
            axis_before(graph, x, axis).is_some_and(|axis| is_held_as(graph, args[0], format, axis))
        }
    }
}
