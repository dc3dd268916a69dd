//! The accuracy of the elementary functions, swept over the whole range of each type.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use opweld::{DType, Tensor};

use crate::harness::{module, parse, variants};

/// A name, its value by libm, and its bound in ULPs, as `docs/numerics.md` gives them.
type Function = (&'static str, fn(f64) -> f64, f64);

fn sigmoid(x: f64) -> f64 {
    if x < 0.0 { libm::exp(x) / (1.0 + libm::exp(x)) } else { 1.0 / (1.0 + libm::exp(-x)) }
}

const PRIMITIVES: [Function; 8] = [
    ("exp", libm::exp, 1.5),
    ("log", libm::log, 1.5),
    ("log1p", libm::log1p, 2.0),
    ("tanh", libm::tanh, 3.0),
    ("sin", libm::sin, 2.0),
    ("cos", libm::cos, 2.0),
    ("erf", libm::erf, 3.0),
    ("erfc", libm::erfc, 9.0),
];

const NAMED: [Function; 2] = [
    ("sigmoid", sigmoid, 3.0),
    ("softplus", |x| x.max(0.0) + libm::log1p(libm::exp(-x.abs())), 3.0),
];

/// These are x times a gate whose argument is rounded, which the gate's far tail magnifies. Each
/// has a second bound for x below -2, and is held to that until the gate becomes subnormal.
const GATED: [(Function, f64, f64); 3] = [
    (("silu", |x| x * sigmoid(x), 4.0), 4.0, -87.0),
    (("gelu", |x| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2), 12.0), 200.0, -13.0),
    (
        ("gelu_tanh", |x| x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)), 8.0),
        250.0,
        -10.0,
    ),
];

/// Every `OPWELD_STRIDE`th f32, in chunks. A stride of 1 is the exhaustive sweep.
fn singles() -> impl Iterator<Item = Vec<f64>> {
    let stride: usize =
        std::env::var("OPWELD_STRIDE").map_or(4099, |stride| stride.parse().unwrap());
    let chunk = move |high: u32| {
        (high << 24..=high << 24 | 0xff_ffff)
            .step_by(stride)
            .map(|bits| f32::from_bits(bits).into())
            .collect()
    };
    (0..256).map(chunk).chain([vec![
        f64::INFINITY,
        f64::NEG_INFINITY,
        -1.0,
        1.0,
        f32::MAX.into(),
        f32::MIN.into(),
    ]])
}

fn doubles() -> Vec<f64> {
    let mut rng = fastrand::Rng::with_seed(1);
    let draw = |number| match number % 3 {
        0 => f64::from_bits(rng.u64(..)),
        1 => (rng.f64() - 0.5) * 12.0,
        _ => (rng.f64() - 0.5) * 1500.0,
    };
    (0..60_000)
        .map(draw)
        .chain([0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, f64::MAX, 5e-324])
        .collect()
}

fn ulps(found: f64, exact: f64, dtype: DType) -> f64 {
    let (nearest, mantissa, least) =
        if dtype == DType::F32 { (f64::from(exact as f32), 23, -149) } else { (exact, 52, -1074) };
    if !nearest.is_finite() || !found.is_finite() {
        return if found == nearest || found.is_nan() && nearest.is_nan() {
            0.0
        } else {
            f64::INFINITY
        };
    }
    (found - exact).abs()
        / libm::scalbn(1.0, libm::ilogb(exact).saturating_sub(mantissa).max(least))
}

/// Checks each result against `bound(x)`, and prints the worst for each bound.
fn sweep(
    name: &str,
    dtype: DType,
    exact: fn(f64) -> f64,
    bound: impl Fn(f64) -> f64,
    chunks: impl Iterator<Item = Vec<f64>>,
) {
    let graph = parse(&format!("graph g(x: {dtype}[n]) -> (y) {{ y = {name}(x) }}"));
    let modules: Vec<_> =
        variants().into_iter().map(|(_, options)| module(&graph, options)).collect();
    let mut worst = std::collections::BTreeMap::new();
    for xs in chunks {
        let input = Tensor::from_f64(dtype, &[xs.len()], &xs).unwrap();
        let results: Vec<_> =
            modules.iter().map(|module| module.run(&[&input]).unwrap()[0].to_f64()).collect();
        for (position, &x) in xs.iter().enumerate() {
            let exact = exact(x);
            let error =
                results.iter().map(|found| ulps(found[position], exact, dtype)).fold(0.0, f64::max);
            let record = worst.entry(bound(x).to_bits()).or_insert((0.0, x));
            *record = if error > record.0 { (error, x) } else { *record };
        }
    }
    for (bound, (error, x)) in worst {
        println!("{name} of {dtype}: {error:.2} ULP at {x:e}");
        assert!(error <= f64::from_bits(bound), "{name} of {dtype} is {error} ULP off at {x:e}");
    }
}

#[test]
fn single_precision() {
    for (name, exact, bound) in PRIMITIVES.into_iter().chain(NAMED) {
        sweep(name, DType::F32, exact, |_| bound, singles());
    }
    for ((name, exact, near), far, last) in GATED {
        // Past that, the result is within 1e-38 of zero, which is so many of the least subnormal.
        sweep(
            name,
            DType::F32,
            exact,
            |x| {
                if x < last {
                    1000.0
                } else if x < -2.0 {
                    far
                } else {
                    near
                }
            },
            singles(),
        );
    }
}

#[test]
fn double_precision() {
    for (name, exact, _) in PRIMITIVES {
        sweep(name, DType::F64, exact, |_| 16.0, [doubles()].into_iter());
    }
}

#[test]
fn powers() {
    let edges =
        [f64::NAN, f64::INFINITY, 0.0, 1e-40, 0.5, 1.0, 1.0000001, 2.0, 3.0, 7.3, 120.0, 1e9, 3e38];
    let values: Vec<_> = edges.iter().flat_map(|&x| [x, -x]).map(|x| f64::from(x as f32)).collect();
    let graph = parse("graph g(x: f32[n, 1], e: f32[n]) -> (y) { y = pow(x, e) }");
    let [x, e] =
        [&[26, 1][..], &[26]].map(|shape| Tensor::from_f64(DType::F32, shape, &values).unwrap());
    for (variant, options) in variants() {
        let found = module(&graph, options).run(&[&x, &e]).unwrap()[0].to_f64();
        for (position, found) in found.into_iter().enumerate() {
            let x = values[position / 26];
            let e = values[position % 26];
            assert!(
                ulps(found, libm::pow(x, e), DType::F32) <= 0.51,
                "pow({x}, {e}) is not {found}, as {variant} has it"
            );
        }
    }
}

#[test]
fn powers_in_double_precision() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut pairs = Vec::new();
    for _ in 0..20_000 {
        let x = if rng.bool() { f64::from_bits(rng.u64(..) >> 1) } else { rng.f64() * 2.0 };
        pairs.push((x, (rng.f64() - 0.5) * 1500.0 / x.ln()));
    }
    let edges = [0.0, 5e-324, 0.5, 1.0, 2.0, 3.0, 1e300, f64::INFINITY, f64::NAN];
    let edges = edges.iter().flat_map(|&x| [x, -x]);
    pairs.extend(itertools::iproduct!(edges.clone(), edges));
    // Whole powers and whole roots, which a cast to an integer would show the least error in.
    let mut exact = Vec::new();
    for (base, power) in itertools::iproduct!(2..200u64, 1..54u32) {
        if let Some(result) = base.checked_pow(power).filter(|&result| result < 1 << 53) {
            exact.push(((base as f64, f64::from(power)), result as f64));
            if power == 2 {
                exact.push(((result as f64, 0.5), base as f64));
            }
        }
    }
    pairs.extend(exact.iter().map(|(pair, _)| pair));

    let (xs, ys): (Vec<f64>, Vec<f64>) = pairs.iter().copied().unzip();
    let [x, y] = [xs, ys].map(|values| Tensor::new(&[values.len()], &values).unwrap());
    let graph = parse("graph g(x: f64[n], e: f64[n]) -> (y) { y = pow(x, e) }");
    for (variant, options) in variants() {
        let found = module(&graph, options).run(&[&x, &y]).unwrap()[0].to_f64();
        for (&(x, y), &found) in pairs.iter().zip(&found) {
            let error = ulps(found, libm::pow(x, y), DType::F64);
            assert!(error <= 1.0, "pow({x:e}, {y:e}) is not {found:e}, as {variant} has it");
        }
        for ((pair, result), found) in exact.iter().zip(&found[pairs.len() - exact.len()..]) {
            assert_eq!(found, result, "pow{pair:?} on {variant}");
        }
    }
}
