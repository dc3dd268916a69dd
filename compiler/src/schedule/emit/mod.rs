//! What every schedule is written with: indices, and any value of a group at any index.

mod border;
pub(super) mod checks;
pub(super) mod emitter;
pub(super) mod index;
pub(super) mod passes;
pub(super) mod point;
pub(super) mod quantized;
pub(super) mod reduction;
mod resize;
pub(super) mod scalar;
pub(super) mod scatter;
pub(super) mod sort;
mod strided;
pub(super) mod transpose;
