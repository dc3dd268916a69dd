//! Whether a value that a backward pass needs is better saved by the forward pass, or computed again.

use itertools::Itertools;
use opweld_ir::Graph;
use opweld_runtime::Target;

use super::kernel::products_of_power;
use super::{Work, bytes, flops};
use crate::target::Machine;

/// A saved value is fetched into the cache to be written, written back, and read again much later.
const TRIPS_TO_SAVE: f64 = 3.0;

/// Whether computing the outputs of `graph` again, in a kernel that reads its inputs, takes longer than
/// their trips through memory would.
pub fn is_worth_saving(graph: &Graph, target: Target) -> bool {
    let mut arithmetic = 0.0;
    for node in graph.values().map(|value| graph.node(value)) {
        let args = node.args.iter().map(|&arg| graph.ty(arg)).collect_vec();
        arithmetic += match products_of_power(graph, node) {
            Some(products) => 2.0 * products * node.ty.count().expected(),
            None => flops(&node.op, &args, &node.ty),
        };
    }
    let read: f64 = graph.inputs().iter().map(|&input| bytes(graph.ty(input)).expected()).sum();
    let saved: f64 =
        graph.outputs().iter().map(|(_, value)| bytes(graph.ty(*value)).expected()).sum();
    let rates = Machine::of(target).rates;
    let time = |bytes, flops| rates.shared_ns(Work::streamed(bytes, flops));
    time(read, arithmetic) > time(read + TRIPS_TO_SAVE * saved, 0.0)
}
