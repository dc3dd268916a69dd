//! From a graph to an artifact: the pipeline, with the tuner if that is asked for.

use opweld_ir::Graph;
use opweld_runtime::Artifact;

use crate::error::Error;
use crate::options::Options;
use crate::pipeline;
use crate::tune::tune;

/// Compiles a graph, for every size of its symbols. Untuned, the same graph and options give the
/// same bytes.
pub fn compile(graph: &Graph, options: &Options) -> Result<Artifact, Error> {
    compile_owned(graph.clone(), options)
}

/// Like [`compile`], in less memory: a weight that nothing else holds is freed once it is packed.
pub fn compile_owned(graph: Graph, options: &Options) -> Result<Artifact, Error> {
    pipeline::artifact(graph, options, tune)
}
