//! Files of named tensors.

mod numpy;
pub mod safetensors;
pub mod test_data;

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
    /// The inputs in a folder such as `test_data_set_0`. It cannot be written.
    TestData,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        match extension(path).as_str() {
            _ if test_data::is_in(path) => Ok(Self::TestData),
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
    match Format::of(path)? {
        Format::Safetensors => read_with(path, |file| Ok(safetensors::read(&file)?.0)),
        Format::Npz => read_with(path, numpy::read_archive),
        Format::Npy => read_with(path, |file| {
            let name = path.file_stem().unwrap_or_default().to_string_lossy();
            Ok(vec![(name.into(), numpy::read_array(&file, file.metadata()?.len())?)])
        }),
        Format::TestData => test_data::read(path, "input"),
    }
}

/// Writes tensors that the format [admits](Format::admits).
pub fn write(path: &Path, tensors: &Named) -> Result<()> {
    let format = Format::of(path)?;
    write_with(path, |file| match format {
        Format::Safetensors => safetensors::write(file, tensors, None),
        Format::Npz => numpy::write_archive(file, tensors),
        Format::Npy => numpy::write_array(file, &tensors[0].1),
        Format::TestData => Err(std::io::ErrorKind::IsADirectory.into()),
    })
}

pub fn borrowed(tensors: &Named) -> Vec<(&str, &Tensor)> {
    tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
}

pub fn named(ports: &[Port], tensors: impl IntoIterator<Item = Tensor>) -> Named {
    ports.iter().map(|port| port.name.clone()).zip(tensors).collect()
}

/// ONNX's test data goes by position, and its names are often missing or of another version of the model.
pub fn name_by_position(ports: &[Port], tensors: &mut Named) {
    let are_known = tensors.iter().all(|(name, _)| ports.iter().any(|port| port.name == *name));
    if !are_known && tensors.len() == ports.len() {
        for ((name, _), port) in tensors.iter_mut().zip(ports) {
            name.clone_from(&port.name);
        }
    }
}
