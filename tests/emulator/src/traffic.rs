//! What a launch asked of the memory system.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::ops::AddAssign;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::warp::LANES;

/// Global memory moves in aligned sectors of this many bytes.
const SECTOR: u64 = 32;
/// Shared memory has this many banks, each a word wide.
const BANKS: usize = 32;
const WORD: u64 = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub kernel: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// The instructions that touched global or shared memory.
    pub lines: Vec<LineTraffic>,
    /// The allocations that were touched.
    pub buffers: Vec<BufferTraffic>,
    /// How many times a warp ran each opcode.
    pub opcodes: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LineTraffic {
    pub line: u32,
    pub text: String,
    pub counts: Counts,
    /// The bytes of the distinct sectors that it touched.
    pub footprint: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BufferTraffic {
    pub address: u64,
    pub size: usize,
    pub counts: Counts,
}

/// Sums over requests. A request is one instruction of one warp, and no cache is assumed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub executions: u64,
    /// Global bytes. Those that several lanes of a request share count once.
    pub loaded: u64,
    pub stored: u64,
    pub sectors: u64,
    /// The fewest sectors that could have held each request's bytes.
    pub least_sectors: u64,
    /// The turns that shared memory would take with no conflicts.
    pub shared_phases: u64,
    /// The extra turns that it takes.
    pub bank_conflicts: u64,
}

impl Traffic {
    pub fn total(&self) -> Counts {
        self.lines.iter().map(|line| line.counts).sum()
    }

    pub fn warps(&self) -> u64 {
        let product = |extent: [u32; 3]| extent.into_iter().map(u64::from).product::<u64>();
        product(self.grid) * product(self.block).div_ceil(LANES as u64)
    }

    /// How many times a warp ran an opcode that starts with `prefix`.
    pub fn executions(&self, prefix: &str) -> u64 {
        self.opcodes.iter().filter(|entry| entry.0.starts_with(prefix)).map(|entry| entry.1).sum()
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.executions += other.executions;
        self.loaded += other.loaded;
        self.stored += other.stored;
        self.sectors += other.sectors;
        self.least_sectors += other.least_sectors;
        self.shared_phases += other.shared_phases;
        self.bank_conflicts += other.bank_conflicts;
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        for part in parts {
            total += part;
        }
        total
    }
}

/// What one instruction has done so far.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    pub counts: Counts,
    sectors: FxHashSet<u64>,
}

impl Tally {
    /// Adds touches of global memory in the order of their addresses, and gives their own counts.
    pub fn add_global(&mut self, touches: &[Touch]) -> Counts {
        let sectors = touches.chunk_by(|a, b| a.address / SECTOR == b.address / SECTOR);
        self.sectors.extend(sectors.clone().map(|same| same[0].address / SECTOR));
        let distinct = touches.chunk_by(|a, b| a.address == b.address);
        let bytes: u64 = distinct.map(|same| same[0].size).sum();
        let (loaded, stored) = if touches[0].stores { (0, bytes) } else { (bytes, 0) };
        let sectors = sectors.count() as u64;
        let least_sectors = bytes.div_ceil(SECTOR);
        let request = Counts { loaded, stored, sectors, least_sectors, ..Counts::default() };
        self.counts += request;
        request
    }

    pub fn footprint(&self) -> u64 {
        self.sectors.len() as u64 * SECTOR
    }
}

/// One lane's part of a request. It is aligned, so it lies within a sector.
#[derive(Clone, Copy)]
pub(crate) struct Touch {
    pub address: u64,
    pub size: u64,
    pub lane: usize,
    /// Which allocation it is in.
    pub region: usize,
    pub stores: bool,
}

impl Touch {
    /// A span of global memory that a tensor copy moves.
    pub fn by_sector(
        address: u64,
        size: usize,
        region: usize,
        stores: bool,
    ) -> impl Iterator<Item = Self> {
        let end = address + size as u64;
        (address / SECTOR..end.div_ceil(SECTOR)).map(move |sector| {
            let address = address.max(sector * SECTOR);
            let size = end.min((sector + 1) * SECTOR) - address;
            Self { address, size, lane: 0, region, stores }
        })
    }
}

impl Counts {
    /// The bytes of the sectors that were moved.
    pub fn moved(&self) -> u64 {
        self.sectors * SECTOR
    }

    /// Of touches in the order of their lanes. A phase serves as many consecutive lanes as would fill
    /// the banks once, and takes a turn for each distinct word in its busiest bank.
    pub(crate) fn shared(touches: &[Touch]) -> Self {
        let words = touches[0].size.div_ceil(WORD) as usize;
        let phase = BANKS / words;
        let mut counts = Self::default();
        for touches in touches.chunk_by(|a, b| a.lane / phase == b.lane / phase) {
            // Wide touches are aligned, so two collide in all of their banks or in none.
            let mut turns = [0; BANKS];
            for (index, touch) in touches.iter().enumerate() {
                let word = touch.address / WORD;
                let bank = &mut turns[word as usize % BANKS];
                let is_new =
                    *bank == 0 || touches[..index].iter().all(|other| other.address / WORD != word);
                *bank += u64::from(is_new);
            }
            counts.shared_phases += 1;
            counts.bank_conflicts += turns.into_iter().max().unwrap_or(1) - 1;
        }
        counts
    }
}
