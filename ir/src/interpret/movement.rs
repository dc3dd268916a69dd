//! The ops that only move elements, whatever their dtype.

use crate::{DType, PadMode, RunError, Tensor};

type Result = std::result::Result<Tensor, RunError>;

/// For each position along an axis of the result, what it adds to the offset in the source, or
/// `None` where the result is filled.
type Axis = Vec<Option<usize>>;

fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

fn whole(len: usize, stride: usize) -> Axis {
    (0..len).map(|position| Some(position * stride)).collect()
}

fn axes_of(x: &Tensor) -> Vec<Axis> {
    x.shape().iter().zip(strides(x.shape())).map(|(&len, stride)| whole(len, stride)).collect()
}

/// `axes` is asked for only if there is something to copy: an empty tensor's axes may be huge.
fn rearranged(
    x: &Tensor,
    shape: &[usize],
    fill: Option<&Tensor>,
    axes: impl FnOnce() -> Vec<Axis>,
) -> Result {
    fn copy<const N: usize>(
        from: &[u8],
        to: &mut [u8],
        axes: &[Axis],
        base: Option<usize>,
        fill: &[u8],
    ) {
        let element =
            |offset: Option<usize>| offset.map_or(fill, |offset| &from[offset * N..][..N]);
        let Some((axis, inner)) = axes.split_first() else {
            return to.copy_from_slice(element(base));
        };
        let offsets = axis.iter().map(|&offset| Some(base? + offset?));
        if inner.is_empty() {
            for (to, offset) in to.chunks_exact_mut(N).zip(offsets) {
                to.copy_from_slice(element(offset));
            }
        } else {
            let parts = to.chunks_exact_mut(to.len() / axis.len());
            for (to, offset) in parts.zip(offsets) {
                copy::<N>(from, to, inner, offset, fill);
            }
        }
    }
    let width = x.dtype().bytes();
    let copy = match width {
        1 => copy::<1>,
        2 => copy::<2>,
        4 => copy::<4>,
        _ => copy::<8>,
    };
    Tensor::filled(x.dtype(), shape, |to| {
        if !to.is_empty() {
            copy(x.bytes(), to, &axes(), Some(0), fill.map_or(&[0; 8][..width], Tensor::bytes));
        }
    })
}

/// The i64 tensor that holds each element's own offset.
pub(super) fn offsets(shape: &[usize]) -> Result {
    Tensor::filled(DType::I64, shape, |to| {
        for (to, offset) in to.chunks_exact_mut(8).zip(0i64..) {
            to.copy_from_slice(&offset.to_le_bytes());
        }
    })
}

pub(super) fn transpose(x: &Tensor, perm: &[usize]) -> Result {
    let shape: Vec<_> = perm.iter().map(|&axis| x.shape()[axis]).collect();
    let strides = strides(x.shape());
    rearranged(x, &shape, None, || {
        perm.iter().map(|&axis| whole(x.shape()[axis], strides[axis])).collect()
    })
}

pub(super) fn broadcast(x: &Tensor, shape: &[usize]) -> Result {
    if x.shape() == shape {
        return Ok(x.clone());
    }
    let own = [&vec![1; shape.len() - x.shape().len()], x.shape()].concat();
    let stretched =
        own.iter().zip(strides(&own)).map(|(&len, stride)| if len == 1 { 0 } else { stride });
    rearranged(x, shape, None, || {
        shape.iter().zip(stretched).map(|(&len, stride)| whole(len, stride)).collect()
    })
}

/// The entries at `positions` along `axis`.
pub(super) fn take(
    x: &Tensor,
    axis: usize,
    positions: impl ExactSizeIterator<Item = usize>,
) -> Result {
    let mut shape = x.shape().to_vec();
    shape[axis] = positions.len();
    rearranged(x, &shape, None, || {
        let mut axes = axes_of(x);
        axes[axis] = positions.map(|position| axes[axis][position]).collect();
        axes
    })
}

pub(super) fn pad(
    x: &Tensor,
    fill: Option<&Tensor>,
    pads: &[(i64, i64)],
    mode: PadMode,
    shape: &[usize],
) -> Result {
    let padded = |(axis, &(before, after)): (Axis, &(i64, i64))| {
        let n = axis.len() as i64;
        let source = |i: i64| match mode {
            _ if mode != PadMode::Circular && (0..n).contains(&i) => Some(i),
            PadMode::Constant => None,
            PadMode::Replicate => Some(i.clamp(0, n - 1)),
            PadMode::Reflect => {
                let j = i.rem_euclid((2 * n - 2).max(1));
                Some(j.min(2 * n - 2 - j))
            }
            PadMode::Symmetric => {
                let j = i.rem_euclid(2 * n);
                Some(j.min(2 * n - 1 - j))
            }
            PadMode::Circular => {
                let first = (-before).max(0);
                let end = n + after.min(0);
                Some(first + (i - first).rem_euclid(end - first))
            }
        };
        (-before..n + after).map(|i| axis[source(i)? as usize]).collect()
    };
    rearranged(x, shape, fill, || axes_of(x).into_iter().zip(pads).map(padded).collect())
}

pub(super) fn window(
    x: &Tensor,
    axis: usize,
    (stride, dilation): (usize, usize),
    shape: &[usize],
) -> Result {
    rearranged(x, shape, None, || {
        let mut axes = axes_of(x);
        let every = |step, count| axes[axis].iter().copied().step_by(step).take(count).collect();
        let starts = every(stride, shape[axis]);
        let entries = every(dilation, shape[shape.len() - 1]);
        axes[axis] = starts;
        axes.push(entries);
        axes
    })
}

pub(super) fn concat(parts: &[&Tensor], axis: usize, shape: &[usize]) -> Result {
    Tensor::filled(parts[0].dtype(), shape, |mut to| {
        let rows = if to.is_empty() { 0 } else { shape[..axis].iter().product() };
        for row in 0..rows {
            for part in parts {
                let len = part.bytes().len() / rows;
                let (head, tail) = to.split_at_mut(len);
                head.copy_from_slice(&part.bytes()[row * len..][..len]);
                to = tail;
            }
        }
    })
}

pub(super) fn select(condition: &Tensor, yes: &Tensor, no: &Tensor, shape: &[usize]) -> Result {
    let condition = broadcast(condition, shape)?;
    let yes = broadcast(yes, shape)?;
    let no = broadcast(no, shape)?;
    let width = yes.dtype().bytes();
    Tensor::filled(yes.dtype(), shape, |to| {
        for (index, (to, &holds)) in to.chunks_exact_mut(width).zip(condition.bytes()).enumerate() {
            let from = if holds != 0 { &yes } else { &no };
            to.copy_from_slice(&from.bytes()[index * width..][..width]);
        }
    })
}
