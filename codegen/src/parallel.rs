//! Work on all cores, with threads that end with it and so are safe to `fork` after.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use opweld_ir::{Cancellation, checkpoint};

/// The results are in the order of the items.
pub fn in_parallel<I: Sync, T: Send>(items: &[I], map: impl Fn(&I) -> T + Sync) -> Vec<T> {
    let next = AtomicUsize::new(0);
    let claim = || {
        checkpoint();
        Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < items.len())
    };
    let work =
        || std::iter::from_fn(claim).map(|index| (index, map(&items[index]))).collect::<Vec<_>>();
    let cancellation = Cancellation::current();
    let help = || cancellation.watch(work).unwrap_or_default();
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get).min(items.len());
    let mut results = std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads)
            .flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, help))
            .collect();
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    // A helper that was cancelled has dropped its results.
    checkpoint();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The same for items that are used up, so that each is freed as soon as it is done.
pub fn each_in_parallel<I: Send, T: Send>(items: Vec<I>, map: impl Fn(I) -> T + Sync) -> Vec<T> {
    let items: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
    in_parallel(&items, |item| {
        let item = item.lock().unwrap_or_else(PoisonError::into_inner).take();
        map(item.expect("each is taken once"))
    })
}
