//! The one way from what a user has to a compiled graph. The command and the Python package call
//! it, and a Rust program gets all their options by doing the same.
//!
//! ```
//! use opweld::{Precision, Tensor};
//! use opweld_driver::{Built, Origin, Policy, Request, Settings};
//!
//! let text = "graph f(x: f32[rows, 2], w: f32[2, 2]) -> (y) { y = matmul(x, w) }";
//! let mut request = Request::new(Origin::Text(text), Settings::default());
//! request.settings.hints.push(("rows".into(), 1000));
//! request.settings.precision.push(Policy::All(Precision::Bf32));
//! request.weights.push(("w".into(), Tensor::new(&[2, 2], &[1f32, 2.0, 3.0, 4.0])?));
//!
//! let prepared = request.prepare()?;
//! assert_eq!(prepared.explain()?.launches[0].precision, "bf32");
//! assert!(matches!(prepared.build()?, Built::Compiled(_)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The items at this crate's root stay compatible. Its modules serve opweld's own front ends, and may change.

mod error;
pub mod files;
pub mod inputs;
mod observer;
pub mod policies;
mod progress;
mod request;
mod settings;
mod sizes;
pub mod source;
pub mod tensors;

pub use error::Error;
pub use observer::{Observer, Stderr};
pub use policies::Policy;
pub use request::{Built, Prepared, Request};
pub use settings::{Backend, Settings, unused_cache_notice};
pub use source::Origin;
