//! Files of named tensors.

mod numpy;
pub mod safetensors;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use opweld::{Artifact, DType, Port, Tensor};
use opweld_ir::refuse_lfs_pointer;

/// Tensors by name.
pub type Named = Vec<(String, Tensor)>;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Safetensors,
    Npz,
    /// One tensor, which takes the name of the file.
    Npy,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        match extension(path).as_str() {
            "safetensors" => Ok(Self::Safetensors),
            "npz" => Ok(Self::Npz),
            "npy" => Ok(Self::Npy),
            _ => bail!("expected a .safetensors, .npz or .npy file, but found {}", path.display()),
        }
    }

    /// Checks that a file can hold these outputs, before any time is spent on computing them.
    pub fn admits(self, outputs: &[Port]) -> Result<()> {
        ensure!(
            self != Self::Npy || outputs.len() == 1,
            "expected one output for an .npy file, but found [{}]; use .npz or .safetensors",
            outputs.iter().map(|port| &port.name).join(", ")
        );
        let is_foreign =
            |port: &&Port| matches!(port.ty.dtype, DType::BF16 | DType::F8E4M3 | DType::F8E5M2);
        match outputs.iter().find(is_foreign) {
            Some(Port { name, ty, .. }) if self != Self::Safetensors => {
                bail!(
                    "output `{name}`: expected a NumPy dtype, but found {}; use .safetensors",
                    ty.dtype
                )
            }
            _ => Ok(()),
        }
    }
}

pub fn read(path: &Path) -> Result<Named> {
    let format = Format::of(path)?;
    read_with(path, |file| match format {
        Format::Safetensors => Ok(safetensors::read(&file)?.0),
        Format::Npz => numpy::read_archive(file),
        Format::Npy => {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Ok(vec![(name.into(), numpy::read_array(&file, file.metadata()?.len())?)])
        }
    })
}

/// Writes tensors that the format [admits](Format::admits).
pub fn write(path: &Path, tensors: &Named) -> Result<()> {
    let format = Format::of(path)?;
    write_with(path, |file| match format {
        Format::Safetensors => safetensors::write(file, tensors, None),
        Format::Npz => numpy::write_archive(file, tensors),
        Format::Npy => numpy::write_array(file, &tensors[0].1),
    })
}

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
    Artifact::replace_file(path, fill).with_context(|| format!("cannot write {}", path.display()))
}

/// In lower case, and empty if there is none.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn borrowed(tensors: &Named) -> Vec<(&str, &Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
}

pub fn named(ports: &[Port], tensors: impl IntoIterator<Item = Tensor>) -> Named {
    ports.iter().map(|port| port.name.clone()).zip(tensors).collect()
}
