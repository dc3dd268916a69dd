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
//! over the inputs' sizes, so that one graph serves every size. An element that depends on data
//! becomes a size that the call binds.

mod builder;
mod error;
mod external;
mod file;
mod functions;
mod importer;
mod inputs;
mod known;
mod late;
mod model;
mod narrow;
mod node;
mod ops;
mod order;
mod proto;
mod regions;
mod scope;
mod tensors;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use opweld_ir::{Graph, Tensor};

pub use error::Error;
pub use model::{Model, tensor_from_bytes};

/// What to fix while importing. By default, nothing.
#[derive(Debug, Clone, Default)]
pub struct Options {
    sizes: BTreeMap<String, usize>,
    values: BTreeMap<String, Tensor>,
    inputs: BTreeSet<String>,
    outputs: Vec<String>,
}

impl Options {
    /// Fixes a symbolic size of the model's inputs. A name that the model lacks is an error.
    #[must_use]
    pub fn size(mut self, name: &str, n: usize) -> Self {
        self.sizes.insert(name.into(), n);
        self
    }

    /// Keeps an input that has an initializer as an input, after those that have none. Otherwise it
    /// is a constant. A name that the model lacks is an error.
    #[must_use]
    pub fn input(mut self, name: &str) -> Self {
        self.inputs.insert(name.into());
        self
    }

    /// Makes a tensor of the main graph an output too, after the model's own. A name that no node's
    /// output has is ignored.
    #[must_use]
    pub fn output(mut self, name: &str) -> Self {
        self.outputs.push(name.into());
        self
    }

    /// Offers a value for an input. Only if that value decides a shape or an axis is it used, and
    /// then the graph no longer has the input. It implies [`Options::input`], but a name that the
    /// model lacks is ignored.
    #[must_use]
    pub fn value(mut self, name: &str, tensor: Tensor) -> Self {
        self.values.insert(name.into(), tensor);
        self
    }
}

/// Imports the model at `path`, and the external data that it names. The graph does not depend on
/// the files afterwards.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Graph, Error> {
    Model::load(path)?.import(options)
}

/// Imports a serialised model, whose memory the graph's constants share. It can have no external
/// data.
pub fn from_bytes(
    model: impl AsRef<[u8]> + Send + 'static,
    options: &Options,
) -> Result<Graph, Error> {
    Model::from_bytes(model)?.import(options)
}
