//! What the cost model expects of a launch, at the sizes of one call.

use opweld_ir::{Bindings, Size};
use opweld_runtime::plan::PRIVATE_CACHE;

use crate::assemble::{stage_cost, stage_work};
use crate::cost::Work;
use crate::fuse::Group;
use crate::schedule::Stage;
use crate::target::Machine;

pub(super) struct Estimate {
    pub flops: f64,
    pub bytes: f64,
    pub tiles: usize,
    pub nanoseconds: f64,
}

impl Estimate {
    /// Of the one of a launch's `variants` that these sizes choose.
    pub fn of(group: &Group, variants: &[Stage], sizes: &Bindings, machine: &Machine) -> Self {
        let rates = &machine.rates;
        let value = |symbol: &str| match symbol {
            PRIVATE_CACHE => Some(machine.cpu().usual_cache_bytes),
            // The only other symbol without a size is the number of threads.
            _ => sizes.get(symbol).or(Some(rates.cores as i64)),
        };
        let amount = |work: &Size| work.evaluate(&value).unwrap_or(i64::MAX).max(0) as f64;
        let stage =
            variants.iter().find(|stage| amount(&stage.tiles) > 0.0).unwrap_or(&variants[0]);
        let (flops, bytes) = stage_work(&group.body, stage);
        let bytes = amount(&bytes);
        let tiles = amount(&stage.tiles);
        let work = Work::new(bytes, amount(&stage_cost(group, stage)));
        let nanoseconds = rates.time_ns(work.in_tiles(tiles));
        Self { flops: amount(&flops), bytes, tiles: tiles as usize, nanoseconds }
    }
}
