//! What ONNX Runtime's optimiser, its quantiser and the GenAI builder write. Each op is taken apart into
//! the IR's own, which then fuse as they would in the model that it came from.

mod attention;
mod blocks;
mod fused;
mod grouped;
mod norm;
mod quantized;

use super::Table;
use super::Translation::One;
use super::norm::rms_norm;

pub(super) const FAMILIES: &[Table] =
    &[attention::OPS, blocks::OPS, fused::OPS, grouped::OPS, norm::OPS, quantized::OPS];

pub(super) const IN_THE_DEFAULT_DOMAIN: Table = &[("SimplifiedLayerNormalization", One(rms_norm))];
