//! Files of named tensors.

mod numpy;
pub mod safetensors;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use opweld::{DType, Port, Tensor};

use crate::files::{extension, read_with, write_with};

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

pub fn borrowed(tensors: &Named) -> Vec<(&str, &Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
}

pub fn named(ports: &[Port], tensors: impl IntoIterator<Item = Tensor>) -> Named {
    ports.iter().map(|port| port.name.clone()).zip(tensors).collect()
}
