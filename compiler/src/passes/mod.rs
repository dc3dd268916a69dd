//! From a graph to a graph. [`crate::pipeline`] has their order.

pub(crate) mod canonical;
pub(crate) mod concat;
pub(crate) mod control;
pub(crate) mod crop;
pub(crate) mod depth_last;
pub(crate) mod few_filters;
pub(crate) mod fold;
pub(crate) mod gemv;
pub(crate) mod gradient;
pub(crate) mod heads;
pub(crate) mod integers;
pub(crate) mod last;
pub(crate) mod layout;
pub(crate) mod precision;
pub(crate) mod rewrite;
mod sealed;
pub(crate) mod split;
pub(crate) mod state;
pub(crate) mod unserved;
pub(crate) mod usual;
