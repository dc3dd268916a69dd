//! The operands and attributes that only the oldest opsets have. Where an op's meaning or defaults
//! have changed, its own translation looks at the opset.

use opweld_ir::{DType, Value};

use crate::builder::Builder;
use crate::error::{Result, refuse};
use crate::node::{self, Node};

/// Before opset 7 these broadcast only their second operand, and only when an attribute asks.
const BROADCASTING_ON_REQUEST: &[&str] =
    &["Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"];

/// Makes a node of an old opset read as one of today's.
pub(crate) fn upgrade(g: &mut Builder, op: &str, n: &mut Node) -> Result<()> {
    if n.opset < 6 {
        // It only said which buffers could be overwritten.
        n.ignore(&["consumed_inputs"]);
    }
    if n.opset < 2
        && op == "Split"
        && let Some(lengths) = n.optional(1)
    {
        // They have the type of the data.
        let lengths = g.cast(lengths, DType::I64)?;
        n.replace_input(1, lengths);
    }
    if n.opset < 7 && op == "Gemm" {
        n.ignore(&["broadcast"]);
    }
    if n.opset < 7 && BROADCASTING_ON_REQUEST.contains(&op) {
        let aligned = aligned_operand(g, n)?;
        n.replace_input(1, aligned);
    }
    Ok(())
}

/// The second operand, shaped so that NumPy's rule puts its first axis at the first one's `axis`.
fn aligned_operand(g: &mut Builder, n: &Node) -> Result<Value> {
    let [a, b] = n.inputs()?;
    let broadcasts = n.flag("broadcast", false)?;
    // Caffe2, which wrote these models, takes -1 for the default, which aligns the last axes.
    let axis = n.int("axis")?.unwrap_or(-1);
    if !broadcasts || axis == -1 || g.ty(b).count() == 1 {
        return Ok(b);
    }
    let end = node::axis(axis, g.rank(a))? + g.rank(b);
    if end > g.rank(a) {
        refuse!("{} does not fit {} from axis {axis} on", g.ty(b), g.ty(a));
    }
    g.append_axes(b, g.rank(a) - end)
}
