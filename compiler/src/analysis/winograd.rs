//! Winograd's forms of a 3x3 convolution, which take fewer products.
//!
//! Along an axis, a patch of the input and a filter are each evaluated at a few points. The values
//! are multiplied, and the outputs are interpolated from the products. The points are zero, pairs
//! of opposite numbers, and infinity.
//!
//! Patches for which that would be too inexact get direct sums, which need the filters as they were.
//! A filter's values at zero and at infinity are its first and last taps, so its corners are among
//! the transformed matrices, and only its five other taps are stored besides.

use itertools::chain;
use opweld_ir::{DType, RunError, Tensor};

/// The entries of a filter along each of its two axes.
pub(crate) const TAPS: i64 = 3;

/// The taps that are not at a filter's corners, in row-major order.
const INNER_TAPS: [usize; 5] = [1, 3, 4, 5, 7];

/// Squares have half of f32's range. Scaled by this, they overflow for terms above 2^40, whose patches
/// then get direct sums, and vanish only for terms below 2^-99.
pub(crate) const GAIN_SCALE: f64 = (1 << 24) as f64;

/// Whatever its weights, an input above 2^114 is to overflow its square, since it may its transform.
pub(crate) const LEAST_GAIN: f64 = 1.0 / (1_u64 << 50) as f64;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Form {
    /// The positive point of each pair.
    pub pairs: &'static [f64],
}

/// Outputs of 2x2 and of 4x4. The second has under half the error of the usual 1 and 2.
pub(crate) const FORMS: [Form; 2] = [Form { pairs: &[1.0] }, Form { pairs: &[0.625, 1.5] }];

impl Form {
    /// The outputs that a patch gives along an axis.
    pub fn side(self) -> i64 {
        2 * self.pairs.len() as i64
    }

    /// The points along an axis, which are as many as a patch's inputs.
    pub fn points(self) -> i64 {
        self.side() + TAPS - 1
    }

    fn finite_points(self) -> impl Iterator<Item = f64> {
        chain([0.0], self.pairs.iter().flat_map(|&point| [point, -point]))
    }

    /// The product of the distances from `point` to every other finite point.
    fn spacing(self, point: f64) -> f64 {
        self.finite_points().filter(|&other| other != point).map(|other| point - other).product()
    }

    /// What each input counts for at `point`: the coefficients of the polynomial that is zero at
    /// every other finite point. The division for zero is made here, to leave the first tap as it is.
    pub fn input_weights(self, point: f64) -> Vec<f64> {
        let leading = if point == 0.0 { 1.0 / self.spacing(point) } else { 1.0 };
        self.finite_points().filter(|&root| root != point).fold(vec![leading], |factors, root| {
            let raised = chain([0.0], factors.iter().copied());
            raised.zip(chain(&factors, [&0.0])).map(|(low, high)| low - root * high).collect()
        })
    }

    /// For each point, what each entry of a filter counts for. The other divisions are made here.
    pub fn filter_weights(self) -> Vec<[f64; 3]> {
        let at_point = |point: f64| [1.0, point, point * point].map(|x| x / self.spacing(point));
        let paired = self.finite_points().skip(1).map(at_point);
        chain!([[1.0, 0.0, 0.0]], paired, [[0.0, 0.0, 1.0]]).collect()
    }

    /// How many matrices of channels by outputs the filters are stored as.
    pub fn matrices(self) -> i64 {
        self.points().pow(2) + INNER_TAPS.len() as i64
    }

    /// For each tap, in row-major order, the matrix that holds it as it was.
    pub fn matrices_of_taps(self) -> [i64; 9] {
        let side = self.points();
        let square = side * side;
        let mut matrices = [0, 0, side - 1, 0, 0, 0, square - side, 0, square - 1];
        for (matrix, tap) in (square..).zip(INNER_TAPS) {
            matrices[tap] = matrix;
        }
        matrices
    }

    /// From a matrix of channels by outputs for each tap: one for each point, then the inner taps.
    pub fn transform_filters(self, filters: &Tensor) -> Result<Tensor, RunError> {
        let outputs = filters.shape()[filters.shape().len() - 1];
        let entries = filters.bytes().as_chunks::<4>().0;
        let weights = self.filter_weights();
        let len = entries.len() / TAPS.pow(2) as usize;
        let dot = |a: &[f64; 3], b: &[f64; 3]| a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
        let shape = [self.matrices() as usize, len / outputs, outputs];
        Tensor::filled(DType::F32, &shape, |bytes| {
            let stored = bytes.as_chunks_mut::<4>().0;
            let lines_of_points = stored.chunks_exact_mut(len * weights.len());
            for (down, matrices) in weights.iter().zip(lines_of_points) {
                let entry = |tap: usize, at| f64::from(f32::from_le_bytes(entries[tap * len + at]));
                let row = |at| [0, 1, 2].map(|x| dot(down, &[0, 3, 6].map(|y| entry(y + x, at))));
                let rows: Vec<_> = (0..len).map(row).collect();
                for (across, matrix) in weights.iter().zip(matrices.chunks_exact_mut(len)) {
                    for (to, row) in matrix.iter_mut().zip(&rows) {
                        *to = (dot(across, row) as f32).to_le_bytes();
                    }
                }
            }
            // The corners are copied too: an infinity at another tap has made them NaN.
            for (tap, matrix) in entries.chunks_exact(len).zip(self.matrices_of_taps()) {
                stored[matrix as usize * len..][..len].copy_from_slice(tap);
            }
        })
    }
}

/// For each channel, how much it can count for in an output: the norm of its weights, with each
/// output's filter scaled up to the norm of the largest, so that a small output is guarded as well.
///
/// Weights that are not finite, or so large that their transform may not be, give a gain that is not.
pub(crate) fn gains(filters: &Tensor) -> Vec<f32> {
    let outputs = filters.shape()[filters.shape().len() - 1];
    let rows = filters.bytes().as_chunks::<4>().0.chunks_exact(outputs);
    let channels = rows.len() / TAPS.pow(2) as usize;
    let square = |bytes: &[u8; 4]| f64::from(f32::from_le_bytes(*bytes)).powi(2);

    let mut totals = vec![0.0; outputs];
    for row in rows.clone() {
        for (total, weight) in totals.iter_mut().zip(row) {
            *total += square(weight);
        }
    }
    let largest = totals.iter().copied().fold(0.0, f64::max);
    let scale_up = |&total: &f64| if total == 0.0 { 0.0 } else { largest / total };
    let factors: Vec<_> = totals.iter().map(scale_up).collect();

    let mut squares = vec![0.0; channels];
    for (channel, row) in (0..channels).cycle().zip(rows) {
        let scaled = row.iter().zip(&factors).map(|(weight, factor)| square(weight) * factor);
        squares[channel] += scaled.sum::<f64>();
    }
    squares.iter().map(|sum| (sum.sqrt() * GAIN_SCALE + LEAST_GAIN) as f32).collect()
}
