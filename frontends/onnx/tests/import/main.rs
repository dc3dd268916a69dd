//! Imports models that are built here, and runs them on the reference interpreter.

mod arithmetic;
mod errors;
mod notation;
mod ops;
#[path = "../../src/proto.rs"]
mod proto;
mod shapes;
mod storage;
