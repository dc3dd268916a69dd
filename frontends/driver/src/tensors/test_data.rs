//! The folders of ONNX's tests and of its model zoo, which hold `input_0.pb`, `output_0.pb` and so on.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Named;
use crate::files::read_with;

fn path_of(folder: &Path, kind: &str, position: usize) -> PathBuf {
    folder.join(format!("{kind}_{position}.pb"))
}

pub fn is_in(folder: &Path) -> bool {
    ["input", "output"].iter().any(|kind| path_of(folder, kind, 0).exists())
}

/// `kind` is `input` or `output`. A tensor that has no name takes its file's.
pub fn read(folder: &Path, kind: &str) -> Result<Named> {
    let paths = (0..).map(|position| path_of(folder, kind, position));
    let tensor = |(position, path): (usize, PathBuf)| {
        let (name, tensor) = read_with(&path, |mut file| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            Ok(opweld_onnx::tensor_from_bytes(bytes)?)
        })?;
        Ok((if name.is_empty() { format!("{kind}_{position}") } else { name }, tensor))
    };
    paths.take_while(|path| path.exists()).enumerate().map(tensor).collect()
}
