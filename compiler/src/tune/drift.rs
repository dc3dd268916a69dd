//! How far one program's outputs are from another's.

/// The error of a result that has a NaN or an infinity of its own. JSON has no infinity.
const BROKEN: f64 = 1e30;

pub(crate) type Outputs = Vec<Vec<f64>>;

/// The greatest relative L2 error of an output.
pub(crate) fn worst_error(found: &Outputs, expected: &Outputs) -> f64 {
    let error = |(found, expected): (&Vec<f64>, &Vec<f64>)| {
        let gap: f64 = found
            .iter()
            .zip(expected)
            .filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()))
            .map(|(a, b)| (a - b).powi(2))
            .sum();
        let norm: f64 = expected.iter().filter(|x| x.is_finite()).map(|x| x * x).sum();
        if gap == 0.0 { 0.0 } else { (gap / norm).sqrt().min(BROKEN) }
    };
    found.iter().zip(expected).map(error).fold(0.0, f64::max)
}
