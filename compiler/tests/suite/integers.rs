//! Integer arithmetic is exact. Rust's own operators give the expected values.

use itertools::{Itertools, iproduct};
use opweld::{DType, Tensor, interpret};

use crate::harness::{modules, parse};

/// Every pair of `lefts` and `rights`, through the interpreter and every back end.
fn check<T: opweld::Element + std::fmt::Debug + PartialEq>(
    op: &str,
    lefts: &[T],
    rights: &[T],
    expected: impl Fn(T, T) -> T,
) {
    let dtype = T::DTYPE;
    let graph =
        parse(&format!("graph g(a: {dtype}[m, 1], b: {dtype}[n]) -> (y) {{ y = {op}(a, b) }}"));
    let a = Tensor::new(&[lefts.len(), 1], lefts).unwrap();
    let b = Tensor::new(&[rights.len()], rights).unwrap();
    let wanted = iproduct!(lefts, rights).map(|(&a, &b)| expected(a, b)).collect_vec();
    assert_eq!(interpret(&graph, &[&a, &b]).unwrap()[0].to_vec::<T>().unwrap(), wanted);
    for (variant, module) in modules(&graph) {
        let found = module.run(&[&a, &b]).unwrap()[0].to_vec::<T>().unwrap();
        assert_eq!(found, wanted, "{op} of {dtype} on {variant}");
    }
}

const WIDE: [i64; 11] = [i64::MIN, -(1 << 53) - 1, -7, -2, -1, 0, 1, 2, 3, 10, i64::MAX];

#[test]
fn powers_are_exact() {
    let exponents = [0, 1, 2, 4, 15, 39, 48, 62, 63, 64, 257, (1 << 31) + 1];
    check("pow", &WIDE, &exponents, |a, b| a.wrapping_pow(b as u32));
    check("pow", &[0u8, 1, 2, 3, 255], &[0, 1, 5, 128, 255], |a, b| a.wrapping_pow(b.into()));
    check("pow", &[-3i16, 0, 2, 181], &[0, 2, 9, 15], |a, b| a.wrapping_pow(b as u32));
}

#[test]
fn a_negative_power_is_truncated() {
    check("pow", &WIDE, &[-1, -2, -3, i64::MIN], |a, b| match a {
        1 => 1,
        -1 if b % 2 == 0 => 1,
        -1 => -1,
        _ => 0,
    });
}

#[test]
fn a_constant_power_is_exact() {
    let graph =
        parse("graph g(x: i64[n]) -> (a, b, c) { a = pow(x, 0) b = pow(x, 39) c = pow(x, -1) }");
    let x = Tensor::new(&[3], &[3i64, -1, 0]).unwrap();
    for (variant, module) in modules(&graph) {
        let found = module.run(&[&x]).unwrap().iter().map(Tensor::to_i128).collect_vec();
        assert_eq!(found, [[1, 1, 1], [3i128.pow(39), -1, 0], [0, -1, 0]], "{variant}");
    }
}

#[test]
fn quotients_and_remainders_are_truncated() {
    let divisors = WIDE.into_iter().filter(|&divisor| divisor != 0).collect_vec();
    check("div", &WIDE, &divisors, i64::wrapping_div);
    check("rem", &WIDE, &divisors, i64::wrapping_rem);
    check("rem", &[i8::MIN, -7, 0, 127], &[-1, 3, i8::MIN], i8::wrapping_rem);
    check("rem", &[0, 7, u64::MAX], &[1, 10, u64::MAX - 1], u64::wrapping_rem);
}

#[test]
fn remainders_of_floats_are_exact() {
    let mut rng = fastrand::Rng::with_seed(3);
    let edges = [0.0, 5e-324, 1e-40, 0.1, 1.0, 3.0, 6.0, 1e17, f64::MAX, f64::INFINITY, f64::NAN];
    for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
        let mut values = edges.iter().flat_map(|&x| [x, -x]).collect_vec();
        values.extend((0..30).map(|_| f64::from_bits(rng.u64(..))));
        values.extend((0..30).map(|_| f64::from(f32::from_bits(rng.u32(..)))));
        values.extend((0..30).map(|_| rng.f64() * 100.0));
        let graph =
            parse(&format!("graph g(a: {dtype}[n, 1], b: {dtype}[n]) -> (y) {{ y = rem(a, b) }}"));
        let a = Tensor::from_f64(dtype, &[values.len(), 1], &values).unwrap();
        let b = Tensor::from_f64(dtype, &[values.len()], &values).unwrap();
        for (variant, module) in modules(&graph) {
            let found = module.run(&[&a, &b]).unwrap()[0].to_f64();
            for ((a, b), found) in iproduct!(a.to_f64(), b.to_f64()).zip(found) {
                let is_right =
                    found.to_bits() == (a % b).to_bits() || found.is_nan() && (a % b).is_nan();
                assert!(is_right, "{a:e} % {b:e} in {dtype} is not {found:e}, as on {variant}");
            }
        }
    }
}
