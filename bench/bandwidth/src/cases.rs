//! The norms and pads, each on some 256 MB, which is as much as the copy that they are held to.

pub struct Case {
    pub name: String,
    /// A graph from `x` and parameters to `y`.
    pub text: String,
    /// Whether one statistic spans all of `x`, so that the large inputs have to be read twice.
    pub reads_twice: bool,
}

fn case(name: &str, dtype: &str, shape: &[usize], parameters: &[(&str, usize)], op: &str) -> Case {
    let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
    let parameters: String =
        parameters.iter().map(|(name, len)| format!(", {name}: f32[{len}]")).collect();
    Case {
        name: format!("{name} {} {dtype}", sizes.join("x")),
        text: format!("graph g(x: {dtype}{shape:?}{parameters}) -> (y) {{ y = {op} }}"),
        reads_twice: false,
    }
}

/// A norm with a weight and a bias along `axis`.
fn norm(name: &str, dtype: &str, shape: &[usize], axis: usize, attributes: &str) -> Case {
    let op = name.split(',').next().unwrap_or(name);
    let parameters = [("w", shape[axis]), ("b", shape[axis])];
    case(name, dtype, shape, &parameters, &format!("{op}(x, w, b, axis={axis}{attributes})"))
}

fn pad(mode: &str, dtype: &str, shape: &[usize], axes: usize, amount: usize) -> Case {
    let pads: Vec<_> =
        (0..shape.len()).rev().map(|back| [if back < axes { amount } else { 0 }; 2]).collect();
    case(
        &format!("pad {mode} {amount}"),
        dtype,
        shape,
        &[],
        &format!("pad(x, pads={pads:?}, mode={mode})"),
    )
}

pub fn all() -> Vec<Case> {
    let spanning = |case| Case { reads_twice: true, ..case };
    let frozen = |name, shape: &[usize], axis: usize| {
        let parameters = ["m", "v", "w", "b"].map(|name| (name, shape[axis]));
        case(
            name,
            "f32",
            shape,
            &parameters,
            &format!("frozen_batch_norm(x, m, mul(v, v), w, b, axis={axis})"),
        )
    };
    let mut cases = vec![
        norm("layer_norm", "f32", &[1_048_576, 64], 1, ""),
        norm("layer_norm", "f32", &[65_536, 1024], 1, ""),
        norm("layer_norm", "f16", &[131_073, 1023], 1, ""),
        norm("layer_norm", "f32", &[1024, 65_536], 1, ""),
        case("rms_norm", "f32", &[16_384, 4096], &[("w", 4096)], "rms_norm(x, w)"),
        case("rms_norm", "bf16", &[32_768, 4096], &[("w", 4096)], "rms_norm(x, w)"),
        norm("group_norm", "f32", &[128, 128, 64, 64], 1, ", groups=32"),
        norm("group_norm, channels last", "f32", &[256, 32, 32, 256], 3, ", groups=32"),
        norm("instance_norm", "f32", &[128, 128, 64, 64], 1, ""),
        norm("instance_norm, channels last", "f32", &[512, 32, 32, 128], 3, ""),
        spanning(norm("batch_norm", "f32", &[262_144, 256], 1, "")),
        norm("batch_norm", "f32", &[64, 320, 56, 56], 1, ""),
        norm("batch_norm", "bf16", &[16, 512, 16, 32, 32], 1, ""),
        spanning(norm("batch_norm, channels last", "f32", &[320, 56, 56, 64], 3, "")),
        spanning(norm("batch_norm, channels last", "f16", &[320, 56, 56, 128], 3, "")),
        frozen("frozen_batch_norm", &[64, 320, 56, 56], 1),
        frozen("frozen_batch_norm, channels last", &[320, 56, 56, 64], 3),
    ];
    let modes = ["constant", "reflect", "replicate", "circular", "symmetric"];
    cases.extend(modes.map(|mode| pad(mode, "f32", &[16, 64, 256, 256], 2, 3)));
    cases.extend([
        pad("constant", "f32", &[128, 128, 64, 64], 2, 1),
        pad("reflect", "f32", &[128, 128, 64, 64], 2, 1),
        pad("reflect", "f32", &[512, 131_072], 1, 512),
        pad("replicate", "f16", &[64, 128, 128, 128], 3, 2),
    ]);
    cases
}
