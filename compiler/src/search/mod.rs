//! What rewriting and fusion share: growing an e-graph by rules, and choosing a program from it.

mod extract;
mod saturate;

pub(crate) use extract::{Move, Objective, Selection, extract};
pub(crate) use saturate::{Proposal, Rule, saturate};
