//! A convolution with fewer filters than a vector has lanes, such as the last layer of a network that
//! makes an image.
//!
//! Each line of each filter becomes a filter of its own, which fills the idle lanes. Their results are
//! then shifted and added. This is kn2row, along one axis:
//!
//! ```text
//! lines[i, o] = conv(x, w[o, :, i])
//! y[o, h]     = sum over i of lines[i, o, h * stride + i * dilation]
//! ```

use opweld_ir::{Binary, DType, Graph, GraphError, Node, Op, Value};

use crate::analysis::access::Access;
use crate::analysis::windows::{Kind, Slide, Windows};
use crate::cost::Work;
use crate::cost::windows::{Operands, Plan};
use crate::target::Machine;

type Result<T = Value> = std::result::Result<T, GraphError>;

/// The sum has a term in its code for each line.
const MOST_LINES: i64 = 16;

pub(crate) fn split_filters(source: &Graph, machine: &Machine) -> Result<Graph> {
    source.rebuild(|graph, value, args| {
        let node = source.node(value);
        match Windows::of(source, node) {
            Some(windows) if pays(source, node, &windows, machine) => {
                line_by_line(graph, node, args, &windows)
            }
            _ => Ok(graph.copy(node, args)),
        }
    })
}

fn pays(graph: &Graph, node: &Node, windows: &Windows, machine: &Machine) -> bool {
    let rates = &machine.rates;
    let is_plain = windows.kind == Kind::Convolution
        && !windows.is_channels_last
        && windows.groups == 1
        && windows.dtype == DType::F32;
    let is_few = windows.outputs.as_constant().is_some_and(|count| (count as f64) < rates.lanes);
    if !is_plain || !is_few {
        return false;
    }
    // Filters that are rounded or dequantised have kernels that look for that.
    let filters = &graph.node(node.args[1]).op;
    let lines = windows.slides.first().and_then(|down| down.taps.as_constant());
    let (Op::Constant(_) | Op::Input(_), Some(lines @ 2..=MOST_LINES)) = (filters, lines) else {
        return false;
    };

    let operands = Operands::of(graph, node, machine, matches!(filters, Op::Constant(_)), &[]);
    let flops = |windows: &Windows| {
        let [first, last] = [false, true].map(|is_channels_last| {
            let plan =
                Plan::best(&Windows { is_channels_last, ..windows.clone() }, operands, machine);
            plan.arithmetic.total(operands.speedup)
        });
        first.min(last)
    };
    // The terms are written and read back, at worst by gathers.
    let terms = (node.ty.count() * lines).expected();
    let bytes = 2.0 * terms * size_of::<f32>() as f64;
    let adding = terms * rates.access(Access::Scattered).total();
    let split = Work::new(bytes, flops(&of_lines(windows)) + adding);
    rates.time_ns(split) + rates.launch_ns < rates.time_ns(Work::new(0.0, flops(windows)))
}

/// The convolution that has a filter for each line of these.
fn of_lines(windows: &Windows) -> Windows {
    let mut lines = windows.clone();
    let down = &windows.slides[0];
    lines.outputs = &windows.outputs * &down.taps;
    lines.slides[0] = Slide {
        taps: 1.into(),
        stride: 1,
        dilation: 1,
        output: down.input.clone(),
        ..down.clone()
    };
    lines
}

fn line_by_line(graph: &mut Graph, node: &Node, args: &[Value], windows: &Windows) -> Result {
    let lines = of_lines(windows);
    let mut shape = graph.ty(args[1]).shape.clone();
    let perm = [2, 0, 1].into_iter().chain(3..shape.len()).collect();
    shape[0] = lines.outputs.clone();
    shape[2] = 1.into();
    let filters = graph.add(Op::Transpose { perm }, &[args[1]])?;
    let filters = graph.add(Op::Reshape { shape }, &[filters])?;
    let strides = lines.slides.iter().map(|slide| slide.stride).collect();
    let dilations = lines.slides.iter().map(|slide| slide.dilation).collect();
    let results = graph.add(Op::Conv { strides, dilations, groups: 1 }, &[args[0], filters])?;

    let down = &windows.slides[0];
    let term = |graph: &mut Graph, line: i64| {
        let len = windows.outputs.clone();
        let own = graph.add(Op::Slice { axis: 1, start: &len * line, len, step: 1 }, &[results])?;
        let start = (line * down.dilation).into();
        let len = node.ty.shape[2].clone();
        graph.add(Op::Slice { axis: 2, start, len, step: down.stride }, &[own])
    };
    let mut sum = term(graph, 0)?;
    for line in 1..down.taps.as_constant().expect("it would not pay") {
        let term = term(graph, line)?;
        sum = graph.add(Binary::Add, &[sum, term])?;
    }
    let Some(&bias) = args.get(2) else { return Ok(sum) };
    let mut shape = vec![1.into(); node.ty.rank() - 1];
    shape[0] = windows.outputs.clone();
    let bias = graph.add(Op::Reshape { shape }, &[bias])?;
    graph.add(Binary::Add, &[sum, bias])
}
