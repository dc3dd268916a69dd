//! The state spaces of a launch. Every access is checked here, and counted.

mod bulk;
mod clock;
mod cluster;
mod mbarrier;
mod order;
mod region;
mod views;

use std::ops::Range;

use bulk::Stores;
pub use clock::{Actor, Clock, Party, Stamp};
use cluster::Block;
pub use cluster::{RANK_SHIFT, in_block};
use mbarrier::Mbarrier;
pub use order::Access;
use order::{History, Record};
pub use region::{Region, Regions};
use rustc_hash::FxHashMap;
pub use views::View;

use crate::device::Launch;
use crate::fault::{Result, ensure, fault};
use crate::kernel::Kernel;
use crate::names::Placed;
use crate::traffic::{BufferTraffic, Counts, Tally, Touch};
use crate::warp::LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    /// Constants are here too.
    Global,
    Shared,
    /// The shared memory of any block of the cluster.
    Cluster,
    Local,
    Parameter,
}

impl Space {
    pub fn parse(name: &str) -> Option<Self> {
        match name {
            "global" | "const" => Some(Self::Global),
            "shared" | "shared::cta" => Some(Self::Shared),
            "shared::cluster" => Some(Self::Cluster),
            "local" => Some(Self::Local),
            "param" | "param::entry" => Some(Self::Parameter),
            _ => None,
        }
    }

    /// The generic address of its first byte.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared | Self::Cluster => 1 << 32,
            Self::Local => 2 << 32,
            Self::Parameter => 3 << 32,
        }
    }

    /// The space that an address is in, and its address there.
    #[inline]
    pub fn resolve(self, address: u64) -> (Self, u64) {
        if self != Self::Generic {
            return (self, address);
        }
        let mut windowed = [Self::Cluster, Self::Local, Self::Parameter].into_iter();
        let space =
            windowed.find(|space| space.window() >> 32 == address >> 32).unwrap_or(Self::Global);
        (space, address - space.window())
    }
}

/// What one thread asks for. The address must be a multiple of the size, rounded up to a power of two.
#[derive(Clone, Copy)]
pub struct Request {
    pub thread: usize,
    pub space: Space,
    pub address: u64,
    pub size: usize,
}

/// A thread's asynchronous copies that have not landed, in the groups that it has committed.
#[derive(Clone, Default)]
struct Copies {
    committed: usize,
    pending: Vec<(usize, Request)>,
}

pub struct Memory<'a> {
    global: &'a mut Regions,
    blocks: Vec<Block>,
    /// The rank of the one that is running.
    pub block: usize,
    pub warps_per_block: usize,
    local: Regions,
    parameters: Regions,
    pub clock: Clock,
    copies: Vec<Copies>,
    /// By thread.
    stores: FxHashMap<usize, Stores>,
    mbarriers: Vec<Mbarrier>,
    /// By the instruction that is running.
    global_touches: Vec<Touch>,
    shared_touches: Vec<Touch>,
}

impl<'a> Memory<'a> {
    pub fn new(global: &'a mut Regions, kernel: &Kernel, launch: &Launch) -> Self {
        let regions = |space, copies| {
            let region = |Placed { name, address, size, .. }: &Placed| {
                Region::new(
                    format!("`{name}`"),
                    *address,
                    size.unwrap_or(launch.dynamic_shared),
                    copies,
                )
            };
            let mut regions: Vec<_> = kernel.variables(space).map(region).collect();
            regions.sort_by_key(|region| region.start);
            Regions(regions)
        };
        let mut parameters = regions(Space::Parameter, 1);
        for (region, bytes) in parameters.0.iter_mut().zip(launch.arguments) {
            region.write(0, bytes);
        }
        let warps = kernel.cluster_size() * launch.warps();
        Self {
            global,
            blocks: (0..kernel.cluster_size())
                .map(|_| Block::new(regions(Space::Shared, 1)))
                .collect(),
            block: 0,
            warps_per_block: launch.warps(),
            local: regions(Space::Local, warps * LANES),
            parameters,
            clock: Clock::new(warps, kernel.layout.needs_views),
            copies: vec![Copies::default(); warps * LANES],
            stores: FxHashMap::default(),
            mbarriers: Vec::new(),
            global_touches: Vec::new(),
            shared_touches: Vec::new(),
        }
    }

    pub fn start_cluster(&mut self) {
        self.clock.start_cluster();
        self.copies.fill(Copies::default());
        self.stores.clear();
        self.forget_mbarriers();
        self.local.forget();
        for rank in 0..self.blocks.len() {
            self.start_block(rank);
        }
    }

    /// Ends the launch, which orders all that it did before all that follows.
    pub fn finish(self) -> Vec<BufferTraffic> {
        let buffers = self.global.0.iter_mut().map(|region| {
            region.history = History::default();
            let counts = std::mem::take(&mut region.counts);
            BufferTraffic { address: region.start, size: region.size, counts }
        });
        buffers.filter(|buffer| buffer.counts.sectors > 0).collect()
    }

    /// Adds what the last instruction touched to its tally, and to each allocation's.
    #[inline]
    pub fn count(&mut self, tally: &mut Tally) {
        if !self.global_touches.is_empty() {
            self.global_touches.sort_unstable_by_key(|touch| touch.address);
            for touches in self.global_touches.chunk_by(|a, b| a.region == b.region) {
                let request = tally.add_global(touches);
                self.global.0[touches[0].region].counts += Counts { executions: 1, ..request };
            }
            self.global_touches.clear();
        }
        if !self.shared_touches.is_empty() {
            tally.counts += Counts::shared(&self.shared_touches);
            self.shared_touches.clear();
        }
    }

    /// Finds a request's bytes, and checks and records the access that `access` says it is.
    #[inline]
    fn touch(
        &mut self,
        Request { thread, space, address, size }: Request,
        actor: Actor,
        access: impl FnOnce(&Region, Range<usize>) -> Access,
    ) -> Result<(&mut Region, Range<usize>)> {
        let by = |fault: crate::Fault| fault.at(actor);
        let (space, mut address) = space.resolve(address);
        let mut block = self.block;
        if self.blocks.len() > 1 && matches!(space, Space::Shared | Space::Cluster) {
            (block, address) = self.locate(space, address).map_err(by)?;
            self.visit(block, actor).map_err(by)?;
        }
        let (regions, touches) = match space {
            Space::Generic | Space::Global => (&mut *self.global, Some(&mut self.global_touches)),
            Space::Shared | Space::Cluster => {
                (&mut self.blocks[block].shared, Some(&mut self.shared_touches))
            }
            Space::Local => (&mut self.local, None),
            Space::Parameter => (&mut self.parameters, None),
        };
        let (index, mut span) = regions.find(address, size).map_err(by)?;
        if address & (size.next_power_of_two() as u64 - 1) != 0 {
            return Err(by(fault!(Misaligned, "{size} bytes at {}", regions.describe(address))));
        }
        if space == Space::Local {
            let copy = thread * regions.0[index].size;
            span = span.start + copy..span.end + copy;
        }
        let access = access(&regions.0[index], span.clone());
        let stores = access.stores();
        ensure!(!stores || space != Space::Parameter, Undefined, "a parameter is written");
        if let Some(touches) = touches {
            let update = |old: Record| old.after(&mut self.clock, actor, access);
            let recorded = regions.0[index].history.record(span.start, size, update);
            recorded.map_err(|fault| by(fault.at(regions.describe(address))))?;
            if access != Access::Land {
                touches.push(Touch {
                    address,
                    size: size as u64,
                    lane: thread % LANES,
                    region: index,
                    stores,
                });
            }
        }
        Ok((&mut regions.0[index], span))
    }

    pub fn load_as(&mut self, request: Request, actor: Actor, access: Access) -> Result<&[u8]> {
        let (region, span) = self.touch(request, actor, |_, _| access)?;
        region.read(span).map_err(|fault| fault.at(actor))
    }

    pub fn load(&mut self, request: Request, access: Access) -> Result<&[u8]> {
        self.load_as(request, request.actor(), access)
    }

    /// Bytes that are not `defined` count as never written.
    pub fn store(&mut self, request: Request, bytes: &[u8], defined: &[bool]) -> Result<()> {
        let access = |region: &Region, span: Range<usize>| {
            let same = region.is_written(span.clone()) && region.bytes[span] == *bytes;
            if same { Access::Rewrite } else { Access::Write }
        };
        let (region, span) = self.touch(request, request.actor(), access)?;
        region.bytes[span.clone()].copy_from_slice(bytes);
        region.written[span].copy_from_slice(bytemuck::cast_slice(defined));
        Ok(())
    }

    /// Replaces a value atomically, and returns the old one.
    pub fn update(&mut self, request: Request, update: impl FnOnce(u64) -> u64) -> Result<u64> {
        let (region, span) = self.touch(request, request.actor(), |_, _| Access::Atomic)?;
        let old = little_endian(region.read(span.clone())?);
        region.write(span.start, &update(old).to_le_bytes()[..request.size]);
        Ok(old)
    }

    pub fn start_copy(&mut self, request: Request, bytes: &[u8]) -> Result<()> {
        let (region, span) = self.touch(request, request.actor(), |_, _| Access::Issue)?;
        region.write(span.start, bytes);
        let copies = &mut self.copies[request.thread];
        copies.pending.push((copies.committed, request));
        Ok(())
    }

    pub fn commit_copies(&mut self, thread: usize) {
        self.copies[thread].committed += 1;
    }

    /// Lands a thread's committed copies, but for those of its `latest` groups.
    pub fn await_copies(&mut self, thread: usize, latest: usize) -> Result<()> {
        let Copies { committed, pending } = &mut self.copies[thread];
        let due = pending.partition_point(|&(group, _)| group + latest < *committed);
        for (_, request) in pending.drain(..due).collect::<Vec<_>>() {
            self.touch(request, request.actor(), |_, _| Access::Land)?;
        }
        Ok(())
    }

    /// Leaves all of a thread's copies for an mbarrier to wait for.
    pub fn hand_over_copies(&mut self, thread: usize, mbarrier: usize) -> Result<()> {
        for (_, request) in std::mem::take(&mut self.copies[thread].pending) {
            self.touch(request, Actor::Copies(mbarrier as u16), |_, _| Access::Land)?;
        }
        Ok(())
    }
}

impl Request {
    fn actor(self) -> Actor {
        Actor::Thread(self.thread as u16)
    }
}

#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
}
