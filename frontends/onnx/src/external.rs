//! External data: weights in files beside the model.
//!
//! What is read here ends up in an artifact, which may be passed on. So a model, which may be a
//! stranger's, can name only files that came with it.

use std::collections::HashMap;
use std::io::{self, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use opweld_ir::read_bytes;

use crate::{file, proto};

type Result<T> = std::result::Result<T, String>;

pub(crate) struct ExternalData<'a> {
    /// The model's path, unless it came from memory.
    model: Option<&'a Path>,
    /// By location, offset and length, so that tied weights are read once.
    ranges: HashMap<(String, usize, usize), Bytes>,
}

impl<'a> ExternalData<'a> {
    pub fn of(model: Option<&'a Path>) -> Self {
        Self { model, ranges: HashMap::new() }
    }

    pub fn read(&mut self, entries: &[proto::Entry], default_length: usize) -> Result<Bytes> {
        let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key, default| match entry(key) {
            None => Ok(default),
            Some(text) => text.parse::<usize>().map_err(|_| {
                format!("expected a number of bytes as the external {key}, but found `{text}`")
            }),
        };
        let location = entry("location").ok_or("its external data has no location")?;
        let offset = number("offset", 0)?;
        let length = number("length", default_length)?;
        let key = (location.to_owned(), offset, length);
        if let Some(bytes) = self.ranges.get(&key) {
            return Ok(bytes.clone());
        }
        let bytes = self.read_range(location, offset, length)?;
        self.ranges.insert(key, bytes.clone());
        Ok(bytes)
    }

    fn read_range(&self, location: &str, offset: usize, length: usize) -> Result<Bytes> {
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(descends) {
            return Err(format!(
                "expected external data inside the model's folder, but found the path `{location}`"
            ));
        }
        let Some(model) = self.model else {
            return Err(format!("its data is in `{location}`; load the model from its path"));
        };
        let path = folder_of(model).join(location);
        let unreadable = |error| format!("cannot read its data from {}: {error}", path.display());
        let real = path.canonicalize().map_err(unreadable)?;
        let folders = own_folders(model).map_err(unreadable)?;
        if !folders.iter().any(|folder| real.starts_with(folder)) {
            return Err(format!(
                "expected external data inside the model's folder, but a symbolic link leads \
                 `{location}` to {}; if that is the model's data, copy it into the folder",
                real.display()
            ));
        }

        let mut file = file::open(&real).map_err(unreadable)?;
        let file_len = file.get_ref().metadata().map_err(unreadable)?.len();
        if offset.checked_add(length).is_none_or(|end| end as u64 > file_len) {
            return Err(format!(
                "expected {length} bytes at offset {offset} of `{location}`, but the file has \
                 {file_len}; is it complete?"
            ));
        }
        file.seek(SeekFrom::Start(offset as u64)).map_err(unreadable)?;
        read_bytes(file, length).map_err(unreadable)
    }
}

fn folder_of(file: &Path) -> &Path {
    match file.parent() {
        Some(folder) if folder != "" => folder,
        _ => Path::new("."),
    }
}

/// Where a model's data may really lie. As in ONNX Runtime, that is the model's folder and, if the
/// model is itself a link, the folder of the file that it leads to.
fn own_folders(model: &Path) -> io::Result<Vec<PathBuf>> {
    let mut folders = vec![folder_of(model).canonicalize()?];
    folders.push(folder_of(&model.canonicalize()?).into());
    folders.extend(hub_stores(model).into_iter().flatten());
    Ok(folders)
}

/// The stores of the Hugging Face cache that `model` links into, if it does. A snapshot's files are
/// links into `CACHE/models--NAME/blobs`, where each may be a further link into `CACHE/blobs/XX`,
/// which all repositories share.
fn hub_stores(model: &Path) -> Option<[PathBuf; 2]> {
    let blob = folder_of(model).join(model.read_link().ok()?);
    let store = folder_of(&blob).canonicalize().ok()?;
    let repository = store.parent()?;
    if !store.ends_with("blobs") || !repository.file_name()?.to_str()?.contains("--") {
        return None;
    }
    let shared = repository.parent()?.join("blobs");
    Some([store, shared])
}
