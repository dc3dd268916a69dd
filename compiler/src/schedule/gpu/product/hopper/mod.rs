//! The second engine of the products, for sm_90a.
//!
//! A block's warpgroups have [roles]. The producer fills the stages of [rings](ring), by TMA where an
//! operand lies in [boxes], and with its own threads where it does not. The consumers
//! [multiply](warpgroup) what is in a stage, 64 rows each, and hand the stage back.

mod boxes;
mod persistent;
mod ring;
mod roles;
mod warpgroup;

pub(super) use boxes::{Boxes, fit_tensor_maps};
pub(super) use ring::Ring;
pub(super) use roles::{Roles, Turns};
pub(super) use warpgroup::{InFlight, WARPGROUP_ROWS};
