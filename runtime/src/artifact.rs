//! The artifact file, `.owa`. `docs/artifacts.md` gives its layout.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use itertools::Itertools;
use memmap2::Mmap;
use opweld_ir::{Signature, Tensor, read_bytes, refuse_lfs_pointer};
use serde::{Deserialize, Serialize};

use crate::plan::{Flow, Manifest, Place, Program, Slot, State};
use crate::{ArtifactError, Target, replace_file};

const MAGIC: &[u8; 8] = b"OPWELD\r\n";
const VERSION: u32 = 2;
/// The magic, the version, the checksum, and the lengths of the contents and of the file.
const HEADER: usize = 32;
const ALIGNMENT: usize = 64;

/// A compiled graph: its signature, weights, and a launch plan and code for each target.
#[derive(Debug, Clone)]
pub struct Artifact {
    manifest: Manifest,
    blobs: Arc<[Bytes]>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    #[serde(flatten)]
    manifest: Manifest,
    /// The length of each blob.
    blobs: Vec<usize>,
}

impl Artifact {
    pub fn new(manifest: Manifest, blobs: impl IntoIterator<Item = Tensor>) -> Self {
        Self { manifest, blobs: blobs.into_iter().map(Bytes::from_owner).collect() }
    }

    /// Reads the file. The artifact does not depend on it afterwards.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ArtifactError> {
        Self::from_file(path.as_ref(), |file| read_bytes(file, file.metadata()?.len() as usize))
    }

    /// Maps the file, so that all the processes that map it share one copy of the weights.
    ///
    /// # Safety
    ///
    /// Nothing may write to the file or shorten it while the artifact or a module of it lives.
    /// Replacing it with another, as [`Artifact::save`] does, is fine.
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self, ArtifactError> {
        // SAFETY: the caller's.
        Self::from_file(path.as_ref(), |file| unsafe { Mmap::map(file) }.map(Bytes::from_owner))
    }

    fn from_file(
        path: &Path,
        contents: impl FnOnce(&File) -> io::Result<Bytes>,
    ) -> Result<Self, ArtifactError> {
        let read = || {
            let file = File::open(path)?;
            if file.metadata()?.is_dir() {
                return Err(io::ErrorKind::IsADirectory.into());
            }
            let bytes = contents(&file)?;
            refuse_lfs_pointer(&bytes)?;
            Ok(bytes)
        };
        Self::from_bytes(read().map_err(cannot("read", path))?)
    }

    /// Keeps `bytes` and uses the weights in place, fastest if they start at a multiple of 64.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self, ArtifactError> {
        let file = Bytes::from_owner(bytes);
        let contents_len = check_header(&file)?;
        let contents = file[HEADER..]
            .get(..contents_len)
            .ok_or_else(|| damaged("the contents are cut short"))?;
        let Contents { manifest, blobs: lengths } =
            serde_json::from_slice(contents).map_err(damaged)?;

        let mut end = HEADER + contents_len;
        let blobs = lengths.into_iter().map(|len| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start
                .checked_add(len)
                .filter(|&end| end <= file.len())
                .ok_or_else(|| damaged("a blob is cut short"))?;
            Ok(file.slice(start..end))
        });
        let artifact = Self { manifest, blobs: blobs.try_collect()? };
        if artifact.is_whole() {
            Ok(artifact)
        } else {
            Err(damaged("the launch plan names a part that is not there"))
        }
    }

    fn is_whole(&self) -> bool {
        let step = &self.manifest.signature;
        let exists = |slot: &Slot| {
            let rank = step.inputs().get(slot.input).map(|port| port.ty.rank());
            slot.output < step.outputs().len()
                && rank.is_some_and(|rank| {
                    slot.growth()
                        .is_none_or(|own| own.axis < rank && own.length_input < step.inputs().len())
                })
        };
        match self.flow() {
            _ if !self.state().iter().flat_map(|state| &state.slots).all(exists) => false,
            Some(flow) => {
                !flow.parts.is_empty()
                    && self.parts().all(|part| part.flow().is_none() && part.is_whole())
            }
            None => self.programs().iter().all(|program| self.has_all_parts_of(program)),
        }
    }

    fn has_all_parts_of(&self, program: &Program) -> bool {
        let exists = |place: &Place| match *place {
            Place::Input(index) => index < self.manifest.signature.inputs().len(),
            Place::Output(index) => index < self.manifest.signature.outputs().len(),
            Place::Blob(index) => index < self.blobs.len(),
            Place::Temporary(index) => index < program.temporaries.len(),
        };
        program.fallback.iter().all(|fallback| self.has_all_parts_of(&fallback.program))
            && self.blobs.get(program.code).is_some_and(|code| {
                program.launches.iter().all(|launch| {
                    launch.entry < code.len()
                        && launch.buffers.iter().all(exists)
                        && launch.tensor_maps.iter().all(|map| map.buffer < launch.buffers.len())
                })
            })
    }

    /// Writes a new file and renames it to `path`, so that a failure leaves nothing half-written.
    /// A file that it replaces passes on its permissions.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), ArtifactError> {
        let path = path.as_ref();
        replace_file(path, |file| self.write(file)).map_err(cannot("write", path))
    }

    /// Writes the bytes of the file.
    pub fn write(&self, mut to: impl Write) -> io::Result<()> {
        let blobs = self.blobs.iter().map(Bytes::len).collect();
        let contents = serde_json::to_vec(&Contents { manifest: self.manifest.clone(), blobs })?;
        let mut parts = vec![&contents[..]];
        let mut end = HEADER + contents.len();
        for blob in self.blobs.iter() {
            let start = end.next_multiple_of(ALIGNMENT);
            parts.extend([&[0; ALIGNMENT][..start - end], blob]);
            end = start + blob.len();
        }
        let lengths = [contents.len(), end].map(|len| (len as u64).to_le_bytes()).concat();
        parts.insert(0, &lengths);

        let mut checksum = crc32fast::Hasher::new();
        for part in parts.iter() {
            checksum.update(part);
        }
        to.write_all(
            &[&MAGIC[..], &VERSION.to_le_bytes(), &checksum.finalize().to_le_bytes()].concat(),
        )?;
        parts.into_iter().try_for_each(|part| to.write_all(part))
    }

    /// The name of the graph.
    pub fn name(&self) -> &str {
        &self.manifest.name
    }

    /// State is not among its ports.
    pub fn signature(&self) -> &Signature {
        self.state().map_or(&self.manifest.signature, |state| &state.signature)
    }

    /// What a [`Session`](crate::Session) keeps of it.
    pub fn state(&self) -> Option<&State> {
        self.manifest.state.as_deref()
    }

    /// With `None`, it is the plain step that its sessions run.
    pub fn with_state(mut self, state: Option<State>) -> Self {
        self.manifest.state = state.map(Box::new);
        self
    }

    /// Each target that it has code for.
    pub fn targets(&self) -> impl Iterator<Item = Target> {
        let parts = self.flow().into_iter().flat_map(|flow| &flow.parts);
        let programs = parts.chain([&self.manifest]).flat_map(|manifest| &manifest.programs);
        programs.map(|program| program.target).unique()
    }

    /// There are none if it has [parts](Self::parts).
    pub fn programs(&self) -> &[Program] {
        &self.manifest.programs
    }

    /// What control flow, and sizes that depend on data, have cut the graph into.
    pub fn parts(&self) -> impl Iterator<Item = Artifact> {
        let parts = self.flow().into_iter().flat_map(|flow| &flow.parts);
        parts.map(|part| Self { manifest: part.clone(), blobs: self.blobs.clone() })
    }

    pub(crate) fn flow(&self) -> Option<&Flow> {
        self.manifest.flow.as_ref()
    }

    pub fn blob(&self, index: usize) -> &[u8] {
        &self.blobs[index]
    }

    pub(crate) fn blobs(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.blobs.iter().map(|blob| &**blob)
    }
}

fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> ArtifactError {
    move |cause| ArtifactError::File { action, path: path.into(), cause }
}

fn damaged(what: impl ToString) -> ArtifactError {
    ArtifactError::Damaged(what.to_string())
}

/// Gives the length of the contents.
fn check_header(file: &[u8]) -> Result<usize, ArtifactError> {
    let Some(mut rest) = file.strip_prefix(MAGIC) else {
        let text =
            |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAGIC.len())]).into();
        return Err(ArtifactError::Magic { expected: text(MAGIC), found: text(file) });
    };
    if file.len() < HEADER {
        return Err(damaged(format!("expected at least {HEADER} bytes, but found {}", file.len())));
    }
    let version = rest.get_u32_le();
    let expected_checksum = rest.get_u32_le();
    if !(1..=VERSION).contains(&version) {
        return Err(ArtifactError::Version { newest: VERSION, found: version });
    }
    let summed = rest;
    let contents_len = rest.get_u64_le();
    let file_len = rest.get_u64_le();
    if file_len != file.len() as u64 {
        return Err(damaged(format!("expected {file_len} bytes, but found {}", file.len())));
    }
    match crc32fast::hash(summed) {
        checksum if checksum == expected_checksum => Ok(contents_len as usize),
        checksum => Err(damaged(format!(
            "expected the checksum {expected_checksum:08x}, but found {checksum:08x}"
        ))),
    }
}
