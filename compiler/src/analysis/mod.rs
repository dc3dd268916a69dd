//! Questions about a graph that passes, costs and schedules all ask. Nothing here changes one.

pub(crate) mod access;
pub(crate) mod copies;
pub(crate) mod exact;
pub(crate) mod rows;
pub(crate) mod sites;
pub(crate) mod sizes;
pub(crate) mod values;
pub(crate) mod windows;
pub(crate) mod winograd;
