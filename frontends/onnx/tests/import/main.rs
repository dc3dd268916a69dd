//! Imports models that are built here, and runs them on the reference interpreter.

mod arithmetic;
mod errors;
mod exporters;
mod notation;
mod ops;
mod opsets;
#[path = "../../src/proto.rs"]
mod proto;
mod shapes;
mod storage;
