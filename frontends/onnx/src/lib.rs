//! Imports ONNX models as opweld graphs.
//!
//! ```no_run
//! let options = opweld_onnx::Options::default().size("batch_size", 1);
//! let graph = opweld_onnx::load("model.onnx", &options)?;
//! # Ok::<(), opweld_onnx::Error>(())
//! ```
//!
//! Each node is translated plainly into the IR: folding and fusing are left to the compiler. Where
//! ONNX passes a shape as a tensor, the importer works out that tensor's elements as expressions
//! over the inputs' sizes, so that one graph serves every size.

mod builder;
mod error;
mod known;
mod model;
mod node;
mod ops;
mod proto;
mod tensors;

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use opweld_ir::{Graph, Tensor};

pub use error::Error;

/// What to fix while importing. By default, nothing.
#[derive(Debug, Clone, Default)]
pub struct Options {
    sizes: BTreeMap<String, usize>,
    values: BTreeMap<String, Tensor>,
}

impl Options {
    /// Fixes a symbolic size of the model's inputs. A name that the model lacks is an error.
    #[must_use]
    pub fn size(mut self, name: &str, n: usize) -> Self {
        self.sizes.insert(name.into(), n);
        self
    }

    /// Offers a value for an input. Only if that value decides a shape or an axis is it used, and
    /// then the graph no longer has the input. A name that the model lacks is ignored.
    #[must_use]
    pub fn value(mut self, name: &str, tensor: Tensor) -> Self {
        self.values.insert(name.into(), tensor);
        self
    }
}

/// Imports the model at `path`, and the external data that it names.
///
/// The files are mapped, not copied, and must not change while the graph's constants live.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Graph, Error> {
    let path = path.as_ref();
    let model = tensors::map(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
    model::import(model, path.parent(), options)
}

/// Imports a serialised model, whose memory the graph's constants share. It can have no external
/// data.
pub fn from_bytes(
    model: impl AsRef<[u8]> + Send + 'static,
    options: &Options,
) -> Result<Graph, Error> {
    model::import(Bytes::from_owner(model), None, options)
}

/// How many nodes the model at `path` has, constants and shape arithmetic included.
#[doc(hidden)]
pub fn node_count(path: &Path) -> Option<usize> {
    let model: proto::Model = prost::Message::decode(tensors::map(path).ok()?).ok()?;
    Some(model.graph?.node.len())
}

/// The names of a serialised model's inputs, those whose values decide shapes included.
#[doc(hidden)]
pub fn input_names(model: Bytes) -> Result<Vec<String>, Error> {
    model::input_names(model)
}
