//! Links objects at compile time, so that loading code is a copy and needs no linker.

use std::collections::HashMap;

use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionKind,
};

use crate::Error;

/// Code and its constants, which run at any page-aligned address.
#[derive(Debug, Default)]
pub struct Image {
    pub bytes: Vec<u8>,
    /// Where each kernel starts.
    pub entries: Vec<usize>,
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::Link(error.to_string())
    }
}

impl Image {
    pub(crate) fn link(&mut self, object: &[u8], entry: &str) -> Result<(), Error> {
        let file = File::parse(object)?;
        let is_loaded = |kind| matches!(kind, SectionKind::Text | SectionKind::ReadOnlyData);
        let sections = || file.sections().filter(|section| is_loaded(section.kind()));

        let mut starts = HashMap::new();
        for section in sections() {
            let start = self.bytes.len().next_multiple_of(section.align().max(64) as usize);
            self.bytes.resize(start, 0);
            self.bytes.extend(section.data()?);
            starts.insert(section.index(), start);
        }
        let address = |symbol: object::Symbol| match symbol
            .section_index()
            .and_then(|index| starts.get(&index))
        {
            Some(start) => Ok(start + symbol.address() as usize),
            None => {
                Err(Error::Link(format!("`{entry}` needs `{}` from a library", symbol.name()?)))
            }
        };

        for section in sections() {
            for (offset, relocation) in section.relocations() {
                let (
                    RelocationTarget::Symbol(symbol),
                    RelocationKind::Relative | RelocationKind::PltRelative,
                    32,
                ) = (relocation.target(), relocation.kind(), relocation.size())
                else {
                    return Err(Error::Link(format!(
                        "`{entry}` has the relocation {:?}",
                        relocation.flags()
                    )));
                };
                let place = starts[&section.index()] + offset as usize;
                let distance = address(file.symbol_by_index(symbol)?)? as i64 + relocation.addend()
                    - place as i64;
                self.bytes[place..][..4].copy_from_slice(&(distance as i32).to_le_bytes());
            }
        }
        let symbol = file
            .symbols()
            .find(|symbol| symbol.is_global() && symbol.name() == Ok(entry))
            .ok_or_else(|| Error::Link(format!("`{entry}` is missing")))?;
        self.entries.push(address(symbol)?);
        Ok(())
    }
}
