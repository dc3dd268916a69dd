//! What the names in a kernel stand for. Registers, constants, special registers and the addresses of
//! variables all get slots in the register file, so an instruction has only one kind of operand.

use rustc_hash::FxHashMap;

use crate::fault::{Result, ensure, fault};
use crate::memory::Space;
use crate::swizzle::DESCRIPTOR_REACH;
use crate::syntax::Variable;
use crate::types::low_bits;
use crate::warp::Slot;

/// A value that a slot has before the first instruction runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    /// The address of a variable in the block's own shared memory.
    Shared(u64),
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    BlocksInCluster(usize),
    Rank,
    Ranks,
    Lane,
    Warp,
    DynamicShared,
}

/// A variable, and its address in its own state space.
#[derive(Clone)]
pub struct Placed {
    pub name: String,
    pub space: Space,
    pub address: u64,
    pub size: Option<usize>,
}

/// Everything that a kernel's instructions turned out to need.
#[derive(Default)]
pub struct Layout {
    pub slots: u32,
    pub presets: FxHashMap<Preset, u32>,
    pub variables: Vec<Placed>,
    /// It synchronises more finely than by whole blocks and whole warps.
    pub needs_views: bool,
    pub has_products: bool,
}

/// The position in the code of each label that a scope declares.
pub type Labels<'a> = FxHashMap<&'a str, usize>;

#[derive(Default)]
struct Scope<'a> {
    registers: FxHashMap<&'a str, (u32, Option<u32>)>,
    slots: FxHashMap<&'a str, Slot>,
    labels: Labels<'a>,
}

pub struct Names<'a> {
    scopes: Vec<Scope<'a>>,
    /// Those that no instruction has named yet, and which so take no memory.
    unplaced: FxHashMap<&'a str, Variable<'a>>,
    /// Where the last static variable in shared memory starts, as a matrix descriptor would say.
    shared_top: u64,
    pub layout: Layout,
}

/// An index that is a little out of range lands between two variables.
const GAP: u64 = 1 << 18;

impl<'a> Names<'a> {
    pub fn new(globals: &[Placed]) -> Self {
        Self {
            scopes: Vec::new(),
            unplaced: FxHashMap::default(),
            shared_top: DESCRIPTOR_REACH,
            layout: Layout { variables: globals.to_vec(), ..Layout::default() },
        }
    }

    pub fn open(&mut self, labels: Labels<'a>) {
        self.scopes.push(Scope { labels, ..Scope::default() });
    }

    pub fn label(&self, name: &str) -> Option<usize> {
        self.scopes.iter().rev().find_map(|scope| scope.labels.get(name).copied())
    }

    pub fn close(&mut self) {
        self.scopes.pop();
    }

    pub fn declare_registers(&mut self, name: &'a str, bits: u32, count: Option<u32>) {
        let innermost = self.scopes.len() - 1;
        self.scopes[innermost].registers.insert(name, (bits, count));
    }

    pub fn declare(&mut self, variable: &Variable<'a>) {
        self.unplaced.insert(variable.name, variable.clone());
    }

    /// A slot that nothing else uses.
    pub fn fresh(&mut self, bits: u32) -> Slot {
        self.layout.slots += 1;
        Slot { index: self.layout.slots - 1, bits }
    }

    pub fn constant(&mut self, value: u64, bits: u32) -> Slot {
        self.preset(Preset::Constant(value & low_bits(bits)), bits)
    }

    fn preset(&mut self, preset: Preset, bits: u32) -> Slot {
        let Layout { slots, presets, .. } = &mut self.layout;
        let index = *presets.entry(preset).or_insert(*slots);
        *slots = (index + 1).max(*slots);
        Slot { index, bits }
    }

    pub fn register(&mut self, name: &'a str) -> Option<Slot> {
        let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
        let number = name[stem.len()..].parse::<u32>().ok();
        for depth in (0..self.scopes.len()).rev() {
            let Scope { registers, slots, .. } = &self.scopes[depth];
            if let Some(&slot) = slots.get(name) {
                return Some(slot);
            }
            let bits = match (registers.get(name), registers.get(stem), number) {
                (Some(&(bits, None)), ..) => bits,
                (_, Some(&(bits, Some(count))), Some(number)) if number < count => bits,
                _ => continue,
            };
            let slot = self.fresh(bits);
            self.scopes[depth].slots.insert(name, slot);
            return Some(slot);
        }
        None
    }

    /// A register, a special register, or a variable's address as a constant of `bits` bits.
    pub fn value(&mut self, name: &'a str, bits: u32) -> Result<Slot> {
        if let Some(slot) = self.register(name) {
            return Ok(slot);
        }
        if let Some(special) = special(name) {
            return Ok(self.preset(special, 32));
        }
        let &Placed { space, address, .. } = self.place(name)?;
        ensure!(address <= low_bits(bits), Malformed, "`{name}`'s address needs 64 bits");
        let preset = if space == Space::Shared { Preset::Shared } else { Preset::Constant };
        Ok(self.preset(preset(address), bits))
    }

    pub fn place(&mut self, name: &str) -> Result<&Placed> {
        let placed = &mut self.layout.variables;
        if let Some(Variable { space, alignment, size, .. }) = self.unplaced.remove(name) {
            let mut others = placed.iter().filter(|other| other.space == space);
            let dynamic = others.clone().find(|other| size.is_none() && other.size.is_none());
            // An odd multiple of the alignment: a kernel may count on no more than it declares.
            let mut offset = alignment;
            if let (Space::Shared, Some(size)) = (space, size) {
                // A matrix descriptor drops the high bits, so the low bits must tell variables apart.
                // Dynamic memory has those from the bottom, and the rest take theirs from the top.
                let grain = (2 * alignment).max(256);
                let highest = self.shared_top.saturating_sub(size as u64 + alignment);
                self.shared_top = highest - highest % grain;
                offset += self.shared_top;
            }
            // Bit 19 is always set, which spoils a descriptor that has not dropped it.
            let next = || (4 * others.by_ref().count() as u64 + 2) * GAP + offset;
            let address = dynamic.map(|first| first.address).unwrap_or_else(next);
            ensure!(size.unwrap_or(0) as u64 <= GAP, BadLaunch, "`{name}` is too large");
            placed.push(Placed { name: name.into(), space, address, size });
        }
        let found = placed.iter().rfind(|variable| variable.name == name);
        found.ok_or_else(|| fault!(Malformed, "`{name}` is not declared"))
    }
}

fn special(name: &str) -> Option<Preset> {
    let (stem, axis) = name.split_once('.').unwrap_or((name, ""));
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis);
    Some(match stem {
        "%tid" => Preset::Thread(axis?),
        "%ntid" => Preset::Threads(axis?),
        "%ctaid" => Preset::Block(axis?),
        "%nctaid" => Preset::Blocks(axis?),
        "%clusterid" => Preset::Cluster(axis?),
        "%nclusterid" => Preset::Clusters(axis?),
        "%cluster_ctaid" => Preset::BlockInCluster(axis?),
        "%cluster_nctaid" => Preset::BlocksInCluster(axis?),
        "%cluster_ctarank" => Preset::Rank,
        "%cluster_nctarank" => Preset::Ranks,
        "%laneid" => Preset::Lane,
        "%warpid" => Preset::Warp,
        "%dynamic_smem_size" => Preset::DynamicShared,
        "WARP_SZ" => Preset::Constant(32),
        _ => return None,
    })
}
