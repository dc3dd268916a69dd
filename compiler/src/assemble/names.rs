//! Names the parts of a plan's sizes, so that each is stored and evaluated once.
//!
//! A tile count is made from block sizes that are made from each other, and spelled out it would
//! repeat them hundreds of times.

use opweld_ir::{Atom, Size};
use opweld_runtime::plan::Program;
use rustc_hash::FxHashMap;

pub(super) fn name_sizes(program: &mut Program) {
    let mut names = Names::default();
    for bytes in &mut program.temporaries {
        *bytes = names.size(bytes);
    }
    for launch in &mut program.launches {
        let sizes =
            [&mut launch.tiles, &mut launch.scratch, &mut launch.flops, &mut launch.traffic];
        let maps = launch.tensor_maps.iter_mut();
        let of_maps = maps.flat_map(|map| map.extents.iter_mut().chain(&mut map.strides));
        for size in sizes.into_iter().chain(&mut launch.cost).chain(of_maps) {
            *size = names.size(size);
        }
    }
    program.definitions = names.definitions;
}

#[derive(Default)]
struct Names {
    known: FxHashMap<Atom, Size>,
    definitions: Vec<(String, Size)>,
}

impl Names {
    /// `size`, with a name for each quotient, minimum and maximum in it.
    fn size(&mut self, size: &Size) -> Size {
        size.map_atoms(|atom| self.atom(atom))
    }

    fn atom(&mut self, atom: &Atom) -> Size {
        if let Some(name) = self.known.get(atom) {
            return name.clone();
        }
        let definition = match atom {
            Atom::Symbol(_) => return atom.clone().into(),
            Atom::Div(a, b) => self.size(a).floor_div(self.size(b)),
            Atom::Min(a, b) => self.size(a).minimum(self.size(b)),
            Atom::Max(a, b) => self.size(a).maximum(self.size(b)),
            Atom::Broadcast(a, b) => self.size(a).broadcast(self.size(b)),
        };
        let name = format!("{}{}", Size::DEFINED, self.definitions.len());
        self.known.insert(atom.clone(), Size::symbol(&name));
        self.definitions.push((name.clone(), definition));
        Size::symbol(&name)
    }
}
