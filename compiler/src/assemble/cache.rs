//! A folder of generated code and tuning results, which any number of processes can share.
//!
//! An entry's name is a hash of all that decides it, and it starts with a hash of that name and its
//! contents. Whatever cannot be read, checked or written is a miss, so the cache can cost time but
//! never change a result.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use blake3::{Hash, OUT_LEN};
use opweld_codegen::Store;

/// Entries are spread over so many folders, each with its share of the limit, so that a write has
/// few files to look at.
const SHARDS: u64 = 16;

const DEFAULT_LIMIT: u64 = 256_000_000;

/// Starts the name of every file that the cache makes, so that it never removes any other.
const PREFIX: &str = "opweld-";

/// Where compilations keep what later ones can reuse. It holds native code, so a folder that
/// anyone but this user owns or can write to is neither read nor written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cache {
    folder: PathBuf,
    limit: u64,
}

/// What a [`Cache`] holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheUsage {
    pub entries: usize,
    pub bytes: u64,
}

impl Cache {
    /// The folder is made when there is something to keep.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), limit: DEFAULT_LIMIT }
    }

    /// In `$OPWELD_CACHE_DIR`, `$XDG_CACHE_HOME/opweld` or `~/.cache/opweld`, with a limit of
    /// `$OPWELD_CACHE_MB` if that is a whole number. `None` if the user has no such folder.
    pub fn of_user() -> Option<Self> {
        let path = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let shared = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let cache = Self::at(path("OPWELD_CACHE_DIR").or_else(|| Some(shared()?.join("opweld")))?);
        let megabytes =
            std::env::var("OPWELD_CACHE_MB").ok().and_then(|text| text.parse::<u64>().ok());
        let limit = megabytes.map_or(DEFAULT_LIMIT, |count| count.saturating_mul(1_000_000));
        Some(cache.with_limit(limit))
    }

    /// Beyond so many bytes, the entries that were used longest ago are removed.
    pub fn with_limit(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The bytes that it may hold.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Why compilations will not use the folder, if others could put code in it.
    pub fn distrust(&self) -> Option<&'static str> {
        exposure(&self.folder.metadata().ok()?)
    }

    /// Counts what it holds now.
    pub fn usage(&self) -> CacheUsage {
        let sizes = self.files().map(|(_, metadata)| metadata.len());
        sizes.fold(CacheUsage::default(), |usage, len| CacheUsage {
            entries: usage.entries + 1,
            bytes: usage.bytes + len,
        })
    }

    /// Removes the entries, and nothing else that is in the folder.
    pub fn clear(&self) -> io::Result<()> {
        self.files().try_for_each(|(path, _)| match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        })
    }

    fn files(&self) -> impl Iterator<Item = (PathBuf, Metadata)> {
        (0..SHARDS).flat_map(|number| files_in(&self.shard(number)))
    }

    fn shard(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{:x}", number % SHARDS))
    }

    /// The entry's key, its folder and its file.
    fn place(&self, recipe: &str) -> (Hash, PathBuf, PathBuf) {
        let key = blake3::hash(format!("{}\n{recipe}", env!("CARGO_PKG_VERSION")).as_bytes());
        let shard = self.shard(key.as_bytes()[0].into());
        let path = shard.join(format!("{PREFIX}{key}"));
        (key, shard, path)
    }

    fn is_private(&self, shard: &Path) -> bool {
        let is_private =
            |path: &Path| path.metadata().is_ok_and(|found| exposure(&found).is_none());
        is_private(&self.folder) && is_private(shard)
    }

    fn write(&self, recipe: &str, contents: &[u8]) -> io::Result<()> {
        let (key, shard, path) = self.place(recipe);
        if self.distrust().is_none() {
            DirBuilder::new().recursive(true).mode(0o700).create(&shard)?;
        }
        if !self.is_private(&shard) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let mut file = tempfile::Builder::new().prefix(PREFIX).tempfile_in(&shard)?;
        file.write_all(
            &[blake3::keyed_hash(key.as_bytes(), contents).as_bytes(), contents].concat(),
        )?;
        file.persist(path)?;

        // What a killed process left half written goes the same way, once it is old enough.
        let mut files: Vec<_> = files_in(&shard).collect();
        files.sort_by_key(|(_, metadata)| std::cmp::Reverse(metadata.modified().ok()));
        let mut kept = 0;
        for (path, metadata) in files {
            kept += metadata.len();
            if kept > self.limit / SHARDS {
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// How someone other than this user could change a file or a folder.
fn exposure(metadata: &Metadata) -> Option<&'static str> {
    // SAFETY: it takes no arguments, and cannot fail.
    let user = unsafe { libc::geteuid() };
    if metadata.uid() != user {
        Some("another user owns it")
    } else if metadata.mode() & 0o022 != 0 {
        Some("other users can write to it")
    } else {
        None
    }
}

fn files_in(shard: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> + use<> {
    let entries = fs::read_dir(shard).into_iter().flatten().flatten();
    let own = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
    own.filter_map(|entry| Some((entry.path(), entry.metadata().ok().filter(Metadata::is_file)?)))
}

/// A cache as the compiler reads and writes it.
pub(crate) struct Entries<'a>(pub &'a Cache);

impl Store for Entries<'_> {
    fn get(&self, recipe: &str) -> Option<Vec<u8>> {
        let (key, shard, path) = self.0.place(recipe);
        if !self.0.is_private(&shard) {
            return None;
        }
        let mut file = File::open(path).ok()?;
        // It may date from a time when the folder was open to others.
        if exposure(&file.metadata().ok()?).is_some() {
            return None;
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (hash, contents) = bytes.split_first_chunk::<OUT_LEN>()?;
        _ = file.set_modified(SystemTime::now());
        if blake3::keyed_hash(key.as_bytes(), contents) == *hash {
            Some(contents.to_vec())
        } else {
            None
        }
    }

    fn put(&self, recipe: &str, contents: &[u8]) {
        _ = self.0.write(recipe, contents);
    }
}
