//! `opweld cache`

use anyhow::{Context, Result};
use opweld::Cache;

use crate::args::CacheAction;
use crate::report::{bytes, counted, say};
use opweld_driver::unused_cache_notice;

pub fn cache(action: CacheAction) -> Result<()> {
    let cache =
        Cache::of_user().context("there is no cache folder; set OPWELD_CACHE_DIR or HOME")?;
    let folder = cache.folder().display();
    let usage = cache.usage();
    let held = format!("{}, {}", counted(usage.entries, "entry", "entries"), bytes(usage.bytes));
    match action {
        CacheAction::Info => {
            say(format!("{folder}: {held} of at most {}", bytes(cache.limit())))?;
            unused_cache_notice(&cache).map_or(Ok(()), say)
        }
        CacheAction::Clear => {
            cache.clear().with_context(|| format!("cannot clear {folder}"))?;
            say(format!("{folder}: removed {held}"))
        }
    }
}
