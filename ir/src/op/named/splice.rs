//! A splice, as a scatter of whole lines.

use super::Result;
use crate::Binary::Lt;
use crate::gradient::Term;
use crate::{DType, Graph, Op, Size, Update, Value};

pub(super) fn splice(graph: &mut Graph, args: &[Value], axis: usize) -> Result {
    Term::build(graph, args, |args| {
        let [x, places] = spliced_lines(args, axis);
        let shape = [places.shape(), x.shape()[1..].to_vec()].concat();
        let scatter = Op::Scatter { axis: 0, update: Update::Set };
        x.with(scatter, &[places, args[1].reshape(shape)]).reshape(args[0].shape())
    })
}

/// A splice's first operand with all its axes up to `axis` joined, and which of those lines each update is for.
pub(crate) fn spliced_lines<'t>(args: &[Term<'t>], axis: usize) -> [Term<'t>; 2] {
    let shape = args[0].shape();
    let len = &shape[axis];
    let starts = args[2].cast(DType::I64).reshape(vec![shape[0].clone(), 1.into(), 1.into()]);
    let positions = starts + starts.offsets(&args[1].shape()[axis..=axis]);
    // Looking them up fails the call for one that is out of range, which would land in the next sequence.
    let positions =
        positions.binary(Lt, 0.0).select(positions - starts.size(len.clone()), positions);
    let positions =
        starts.offsets(std::slice::from_ref(len)).with(Op::Gather { axis: 0 }, &[positions]);
    let sequences = starts.offsets(&[shape[0].clone(), Size::product(&shape[1..axis]), 1.into()]);
    let lines = vec![Size::product(&shape[..=axis]), Size::product(&shape[axis + 1..])];
    [args[0].reshape(lines), sequences * starts.size(len.clone()) + positions]
}
