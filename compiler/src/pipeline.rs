//! The whole compiler, stage by stage.

use opweld_ir::{Graph, GraphError};
use opweld_runtime::Target;

use crate::fuse::fuse;
use crate::passes::canonical::separate_outputs;
use crate::passes::concat::split_long_concats;
use crate::passes::fold::fold;
use crate::passes::gemv::sum_along_rows;
use crate::passes::layout::choose_layouts;
use crate::passes::precision::{Policies, narrow_operands, narrow_weights, resolve};
use crate::passes::rewrite::rewrite;
use crate::passes::split::split_sums;
use crate::schedule::{Leeway, Scheduled, expand_unserved_attention};
use crate::target::Machine;
use crate::{Backend, Error, Options};

/// From a graph to kernels in the kernel IR, for the first target.
pub(crate) fn lower(graph: &Graph, options: &Options) -> Result<(Scheduled, Policies), Error> {
    let (rounded, policies) = resolve(graph, &options.precision)?;
    Ok((lower_for(options.targets()[0], rounded, &policies, options)?, policies))
}

type Pass<'a> = &'a dyn Fn(&Graph) -> Result<Graph, GraphError>;

/// The stages that depend on the target. `graph` has its `policies` spelled as ops.
pub(crate) fn lower_for(
    target: Target,
    graph: Graph,
    policies: &Policies,
    options: &Options,
) -> Result<Scheduled, Error> {
    // Only now, so that no hint changes what a policy rounds.
    let mut graph = options.hinted(graph);
    let machine = Machine::of(target).like(options.schedules_of).through(options.backend);
    let (fuses, is_gpu) = (options.fuse, machine.is_gpu());
    if is_gpu && options.backend != Backend::Llvm {
        return Err(Error::NeedsLlvm(target));
    }
    let passes: &[(bool, Pass)] = &[
        (fuses, &|graph| fold(&choose_layouts(graph, &machine)?)),
        (fuses, &|graph| rewrite(graph, &machine.rates)),
        (true, &fold),
        (is_gpu, &|graph| fold(&expand_unserved_attention(graph)?)),
        (fuses && !is_gpu, &sum_along_rows),
        (fuses, &|graph| split_sums(graph, &machine)),
        (fuses && policies.round(), &narrow_operands),
        (fuses && !is_gpu, &narrow_weights),
        (true, &split_long_concats),
        (true, &separate_outputs),
    ];
    for (_, pass) in passes.iter().filter(|(applies, _)| *applies) {
        graph = pass(&graph)?;
    }
    debug_assert_eq!(graph.verify(), Ok(()));
    let fused = fuse(graph, &machine.rates, fuses);
    let leeway = Leeway { weight_digits: policies.weight_digits(), shifts_rows: fuses };
    Ok(Scheduled::new(fused, target, machine, leeway, &[])?)
}
