//! Sorting along an axis.

use std::cmp::Ordering;

use itertools::iproduct;

use crate::{RunError, Tensor};

pub(super) fn argsort(
    x: &Tensor,
    axis: usize,
    descending: bool,
    shape: &[usize],
) -> Result<Tensor, RunError> {
    if x.dtype().is_float() {
        let nan_last = |a: &f64, b: &f64| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
        positions(&x.to_f64(), nan_last, (x.shape()[axis], axis), descending, shape)
    } else {
        positions(&x.to_i128(), i128::cmp, (x.shape()[axis], axis), descending, shape)
    }
}

fn positions<T>(
    values: &[T],
    compare: impl Fn(&T, &T) -> Ordering,
    (len, axis): (usize, usize),
    descending: bool,
    shape: &[usize],
) -> Result<Tensor, RunError> {
    let mut result = vec![0i64; shape.iter().product()];
    if result.is_empty() {
        return Tensor::new(shape, &result);
    }
    let kept = shape[axis];
    let width: usize = shape[axis + 1..].iter().product();
    for (matrix, column) in iproduct!(0..shape[..axis].iter().product(), 0..width) {
        let entry = |position: usize| &values[(matrix * len + position) * width + column];
        let mut order = Vec::from_iter(0..len);
        order.sort_by(|&a, &b| {
            let ordering = compare(entry(a), entry(b));
            if descending { ordering.reverse() } else { ordering }
        });
        for (place, &position) in order[..kept].iter().enumerate() {
            result[(matrix * kept + place) * width + column] = position as i64;
        }
    }
    Tensor::new(shape, &result)
}
