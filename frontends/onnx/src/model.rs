//! A model in memory, with all its weights.

use std::fmt;
use std::path::Path;

use bytes::Bytes;
use opweld_ir::{Graph, Tensor};
use prost::{DecodeError, Message};

use crate::external::ExternalData;
use crate::file::{self, FileBuf};
use crate::importer::{self, unusable};
use crate::scope::label;
use crate::{Error, Options, functions, inputs, proto, tensors};

/// A model that has been read, and can be imported any number of times. It depends on no file, and
/// its graphs share its weights.
pub struct Model(proto::Model);

impl Model {
    /// Reads the model at `path`, and the external data that it names.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let unreadable = |cause| Error::Read { path: path.into(), cause };
        let mut file = file::open(path).and_then(FileBuf::new).map_err(unreadable)?;
        let decoded = proto::Model::decode(&mut file);
        file.finish().map_err(unreadable)?;
        Self::with_weights(decoded.map_err(undecodable)?, Some(path))
    }

    /// Decodes a serialised model, whose memory it shares. It can have no external data.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self, Error> {
        let decoded = proto::Model::decode(Bytes::from_owner(bytes));
        Self::with_weights(decoded.map_err(undecodable)?, None)
    }

    /// Moves every tensor's elements to its `raw_data`, from wherever the model keeps them.
    fn with_weights(mut model: proto::Model, path: Option<&Path>) -> Result<Self, Error> {
        functions::inline_all(&mut model)?;
        let Some(graph) = &mut model.graph else { return Err(importer::no_graph()) };
        // A model with an unsupported op is refused before gigabytes are read for it.
        importer::check_ops(graph)?;
        read_weights(graph, &mut ExternalData::of(path))?;
        Ok(Self(model))
    }

    /// Translates it to a graph.
    pub fn import(&self, options: &Options) -> Result<Graph, Error> {
        importer::import(&self.0, options)
    }

    /// The inputs that need a value, in order.
    pub fn inputs(&self) -> Vec<&str> {
        inputs::required(self.graph()).map(|input| input.name.as_str()).collect()
    }

    /// The inputs that have an initializer. Each is a constant unless [`Options::input`] names it.
    pub fn optional_inputs(&self) -> Vec<&str> {
        inputs::optional(self.graph()).map(|(input, _)| input.name.as_str()).collect()
    }

    /// How many nodes it has, constants and shape arithmetic included.
    pub fn node_count(&self) -> usize {
        self.graph().all_nodes().len()
    }

    /// All that opweld reads of the model, external data included, for [`Model::from_bytes`].
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.encode_to_vec()
    }

    fn graph(&self) -> &proto::Graph {
        self.0.graph.as_ref().expect("a model without a graph is refused")
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.inputs()).finish_non_exhaustive()
    }
}

/// Decodes a serialised `TensorProto`, as the `.pb` files of ONNX's test data hold, and gives its name too.
pub fn tensor_from_bytes(
    bytes: impl AsRef<[u8]> + Send + 'static,
) -> Result<(String, Tensor), Error> {
    let mut stored = proto::Tensor::decode(Bytes::from_owner(bytes)).map_err(undecodable)?;
    let tensor = tensors::make_raw(&mut stored, &mut ExternalData::of(None))
        .and_then(|()| tensors::read(&stored));
    let tensor = tensor.map_err(|message| unusable(&stored.name, message))?;
    Ok((stored.name, tensor))
}

fn read_weights(graph: &mut proto::Graph, external: &mut ExternalData) -> Result<(), Error> {
    for tensor in &mut graph.initializer {
        tensors::make_raw(tensor, external).map_err(|message| unusable(&tensor.name, message))?;
    }
    for node in &mut graph.node {
        let mut stored = node.attribute.iter_mut().filter_map(|attribute| attribute.t.as_mut());
        let made = stored.try_for_each(|tensor| tensors::make_raw(tensor, external));
        made.map_err(|message| Error::Node {
            op: node.op_type.clone(),
            node: label(node),
            message,
        })?;
        for subgraph in node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()) {
            read_weights(subgraph, external)?;
        }
    }
    Ok(())
}

fn undecodable(error: DecodeError) -> Error {
    Error::Malformed(format!("{error}; is the file complete?"))
}
