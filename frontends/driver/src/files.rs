//! Reading and writing any file, with its name in each error.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use opweld_ir::refuse_lfs_pointer;
use opweld_runtime::{Artifact, ArtifactError, replace_file};

/// Hands the open file to `parse`, and names the file in any error.
pub fn read_with<T>(path: &Path, parse: impl FnOnce(File) -> Result<T>) -> Result<T> {
    let open = || {
        let file = File::open(path)?;
        ensure!(!file.metadata()?.is_dir(), "expected a file, but found a directory");
        // A pipe cannot be looked into, and is no pointer.
        let mut start = [0; 64];
        refuse_lfs_pointer(file.read_at(&mut start, 0).map_or(&[], |len| &start[..len]))?;
        Ok(file)
    };
    open().and_then(parse).with_context(|| format!("cannot read {}", path.display()))
}

/// UTF-8, or whatever a byte order mark says, as PowerShell's UTF-16 has.
pub fn read_text(path: &Path) -> Result<String> {
    read_with(path, |mut file| {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "expected text in {}; save it as UTF-8", encoding.name());
        Ok(text.into())
    })
}

/// Makes the file hold all that `fill` writes, or leaves it alone.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    replace_file(path, fill).with_context(|| format!("cannot write {}", path.display()))
}

/// In lower case, and empty if there is none.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// As `/dev/stdout` is, which may be written to whatever it is called.
pub fn is_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file())
}

/// Whether both lead to one file that exists.
pub fn is_same(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

pub fn load_artifact(path: &Path) -> Result<Artifact> {
    Artifact::load(path).map_err(|error| naming(path, error))
}

/// The error of an artifact, with its file's name.
pub fn naming(path: &Path, error: ArtifactError) -> anyhow::Error {
    match error {
        ArtifactError::File { .. } => anyhow!(error),
        _ => anyhow!(error).context(path.display().to_string()),
    }
}
