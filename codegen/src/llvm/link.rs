//! Links objects at compile time, so that loading code is a copy and needs no linker.

use std::collections::HashMap;

use object::{
    Architecture, File, Object, ObjectSection, ObjectSymbol, RelocationFlags, RelocationTarget,
    SectionKind, elf,
};

use crate::{Error, Image};

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::Link(error.to_string())
    }
}

/// Adds an object to the image, and gives the place of its function `entry`.
pub(crate) fn link(image: &mut Image, object: &[u8], entry: &str) -> Result<usize, Error> {
    let file = File::parse(object)?;
    let is_loaded = |kind| matches!(kind, SectionKind::Text | SectionKind::ReadOnlyData);
    let sections = || file.sections().filter(|section| is_loaded(section.kind()));

    let mut starts = HashMap::new();
    for section in sections() {
        starts.insert(section.index(), image.append(section.data()?, section.align() as usize));
    }
    let address = |symbol: object::Symbol| match symbol
        .section_index()
        .and_then(|index| starts.get(&index))
    {
        Some(start) => Ok(start + symbol.address() as usize),
        None => Err(Error::Link(format!("`{entry}` needs `{}` from a library", symbol.name()?))),
    };

    for section in sections() {
        for (offset, relocation) in section.relocations() {
            let flags = relocation.flags();
            let unknown = || Error::Link(format!("`{entry}` has the relocation {flags:?}"));
            let (RelocationTarget::Symbol(symbol), RelocationFlags::Elf { r_type }) =
                (relocation.target(), flags)
            else {
                return Err(unknown());
            };
            let place = starts[&section.index()] + offset as usize;
            let target = address(file.symbol_by_index(symbol)?)? as i64 + relocation.addend();
            let (field, bits) =
                patch(file.architecture(), r_type, place as i64, target).ok_or_else(unknown)?;
            let word = image.bytes[place..].first_chunk_mut().ok_or_else(unknown)?;
            *word = (u32::from_le_bytes(*word) & !field | bits as u32 & field).to_le_bytes();
        }
    }
    let symbol = file.symbols().find(|symbol| symbol.is_global() && symbol.name() == Ok(entry));
    address(symbol.ok_or_else(|| Error::Link(format!("`{entry}` is missing")))?)
}

/// Which bits of the word at `place` to replace, and with what. Offsets in the image serve as
/// addresses because it is loaded at the start of a page.
fn patch(architecture: Architecture, kind: u32, place: i64, target: i64) -> Option<(u32, i64)> {
    let in_page = |scale: u32| (0xfff << 10, (target & 0xfff) >> scale << 10);
    Some(match (architecture, kind) {
        (Architecture::X86_64, elf::R_X86_64_PC32 | elf::R_X86_64_PLT32) => (!0, target - place),
        (Architecture::Aarch64, _) => match kind {
            elf::R_AARCH64_PREL32 => (!0, target - place),
            elf::R_AARCH64_ADR_PREL_PG_HI21 => {
                let pages = (target >> 12) - (place >> 12);
                (3 << 29 | 0x7ffff << 5, (pages & 3) << 29 | (pages >> 2 & 0x7ffff) << 5)
            }
            elf::R_AARCH64_ADD_ABS_LO12_NC | elf::R_AARCH64_LDST8_ABS_LO12_NC => in_page(0),
            elf::R_AARCH64_LDST16_ABS_LO12_NC => in_page(1),
            elf::R_AARCH64_LDST32_ABS_LO12_NC => in_page(2),
            elf::R_AARCH64_LDST64_ABS_LO12_NC => in_page(3),
            elf::R_AARCH64_LDST128_ABS_LO12_NC => in_page(4),
            _ => return None,
        },
        _ => return None,
    })
}
