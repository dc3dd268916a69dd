//! The async proxy's accesses: tensor copies, and the operands of `wgmma`. Each is checked once for
//! all the threads that start it, and once for each run of bytes that have the same past.

use std::ops::Range;

use super::clock::{Actor, Party, Stamp};
use super::order::Record;
use super::{Access, Memory, Region, Space};
use crate::fault::{Fault, Result, ensure, fault};
use crate::swizzle::{CHUNK, DESCRIPTOR_REACH};
use crate::tensor_map::{Row, TensorMap};
use crate::traffic::Touch;

/// What a box in shared memory is aligned to.
const BOX_ALIGNMENT: u64 = 128;

/// The tensor stores of a thread.
#[derive(Default)]
pub struct Stores {
    /// The time at which each group was committed.
    groups: Vec<u32>,
}

#[derive(Clone, Copy)]
enum Home {
    Global,
    Block(usize),
}

impl Memory<'_> {
    /// Checks and records an access to each span, and gives that to `visit` with its position.
    fn sweep(
        &mut self,
        home: Home,
        spans: impl IntoIterator<Item = (u64, usize)>,
        issuer: Actor,
        access: Access,
        mut visit: impl FnMut(usize, &mut Region, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let regions = match home {
            Home::Global => &mut *self.global,
            Home::Block(rank) => &mut self.blocks[rank].shared,
        };
        let by = |fault: Fault| fault.at(issuer);
        let mut last: Option<(Record, Record)> = None;
        for (position, (address, size)) in spans.into_iter().enumerate() {
            let (index, span) = regions.find(address, size).map_err(by)?;
            let update = |old: Record| match last {
                Some((seen, new)) if seen == old => Ok(new),
                _ => Ok(last.insert((old, old.after(&mut self.clock, issuer, access)?)).1),
            };
            let recorded = regions.0[index].history.record(span.start, size, update);
            recorded.map_err(|fault| by(fault.at(regions.describe(address))))?;
            visit(position, &mut regions.0[index], span).map_err(by)?;
            if let Home::Global = home {
                self.global_touches.extend(Touch::by_sector(address, size, index, access.stores()));
            }
        }
        Ok(())
    }

    /// The chunks at these addresses, which have only the bits that a matrix descriptor keeps. All are
    /// in the variable that holds `start`.
    pub fn read_operand(
        &mut self,
        warpgroup: u16,
        start: u64,
        addresses: impl Iterator<Item = u64>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let block = &mut self.blocks[self.block];
        let holds = |region: &&Region| {
            start.wrapping_sub(region.start % DESCRIPTOR_REACH) < region.size as u64
        };
        let Some(region) = block.shared.0.iter().find(holds) else {
            return Err(fault!(OutOfBounds, "a descriptor starts at {start:#x}, where nothing is"));
        };
        let dropped = region.start - region.start % DESCRIPTOR_REACH;
        let reader = Actor::Products(warpgroup);
        block.owe(self.clock.stamp(reader));
        self.sweep(
            Home::Block(self.block),
            addresses.map(|address| (dropped + address, CHUNK)),
            Actor::Warpgroup(warpgroup),
            Access::AsyncRead(reader),
            |position, region, span| region.read(span).map(|bytes| take(position, bytes)),
        )
    }

    pub fn read_tensor_map(&self, generic: u64) -> Result<TensorMap> {
        let (space, address) = Space::Generic.resolve(generic);
        let regions = match space {
            Space::Global => &*self.global,
            Space::Parameter => &self.parameters,
            _ => return Err(fault!(Undefined, "a tensor map is in {space:?} memory")),
        };
        let (index, span) = regions.find(address, TensorMap::SIZE)?;
        let place = || regions.describe(address);
        ensure!(address % TensorMap::ALIGNMENT == 0, Misaligned, "a tensor map at {}", place());
        TensorMap::decode(regions.0[index].read(span)?)
            .ok_or_else(|| fault!(Undefined, "no tensor map is at {}", place()))
    }

    fn check_box(&self, block: usize, address: u64) -> Result<()> {
        let place = || self.blocks[block].shared.describe(address);
        ensure!(address.is_multiple_of(BOX_ALIGNMENT), Misaligned, "a box at {}", place());
        Ok(())
    }

    /// Copies a box to the same address in each of some blocks, and signals an mbarrier in each.
    pub fn load_tensor(
        &mut self,
        thread: usize,
        map: &TensorMap,
        corner: &[i64],
        blocks: &[usize],
        [address, mbarrier]: [u64; 2],
    ) -> Result<()> {
        let issuer = Actor::Thread(thread as u16);
        let mut mbarriers = Vec::new();
        for &block in blocks {
            self.require_running(block, issuer)?;
            self.check_box(block, address)?;
            mbarriers.push(self.find_mbarrier(Party::thread(thread), (block, mbarrier))?);
        }

        // Any one mbarrier shows that the source has been read. The issuer's own is the likeliest.
        let witness = blocks.iter().position(|&block| block == self.block).unwrap_or(0);
        let access = Access::AsyncRead(Actor::Mbarrier(mbarriers[witness] as u16));
        let rows = map.rows(corner);
        let mut bytes = vec![0; map.box_bytes()];
        self.sweep(
            Home::Global,
            rows.iter().map(Row::span),
            issuer,
            access,
            |row, region, span| {
                bytes[rows[row].in_box.clone()].copy_from_slice(region.read(span)?);
                Ok(())
            },
        )?;
        map.round(&mut bytes);
        map.swizzle.permute(address, &mut bytes);

        for (&block, id) in blocks.iter().zip(mbarriers) {
            let access = Access::AsyncWrite(Actor::Mbarrier(id as u16));
            let whole = [(address, bytes.len())];
            self.sweep(Home::Block(block), whole, issuer, access, |_, region, span| {
                region.write(span.start, &bytes);
                Ok(())
            })?;
            self.complete_copy(thread, id, bytes.len() as i64, 0)?;
        }
        Ok(())
    }

    pub fn store_tensor(
        &mut self,
        thread: usize,
        map: &TensorMap,
        corner: &[i64],
        address: u64,
    ) -> Result<()> {
        let is_inside = corner.iter().all(|&coordinate| coordinate >= 0);
        ensure!(is_inside, OutOfBounds, "a tensor store cannot start at {corner:?}");
        self.check_box(self.block, address)?;
        let issuer = Actor::Thread(thread as u16);
        let reader = Actor::StoreReads(thread as u16);
        self.stores.entry(thread).or_default();
        self.blocks[self.block].owe(self.clock.stamp(reader));

        let mut bytes = Vec::new();
        let mut written = Vec::new();
        let home = Home::Block(self.block);
        let whole = [(address, map.box_bytes())];
        self.sweep(home, whole, issuer, Access::AsyncRead(reader), |_, region, span| {
            bytes.extend_from_slice(&region.bytes[span.clone()]);
            written.extend_from_slice(&region.written[span]);
            Ok(())
        })?;
        map.swizzle.permute(address, &mut bytes);
        map.swizzle.permute(address, &mut written);

        let rows = map.rows(corner);
        let access = Access::AsyncWrite(Actor::StoreWrites(thread as u16));
        self.sweep(Home::Global, rows.iter().map(Row::span), issuer, access, |row, region, span| {
            let in_box = rows[row].in_box.clone();
            let is_written = !written[in_box.clone()].contains(&0);
            ensure!(
                is_written,
                Uninitialised,
                "some of bytes {in_box:?} of a box were never written"
            );
            region.write(span.start, &bytes[in_box]);
            Ok(())
        })
    }

    /// Until a thread has stored, its groups are empty and no wait can tell how many there were.
    pub fn commit_stores(&mut self, thread: usize) {
        if let Some(stores) = self.stores.get_mut(&thread) {
            stores.groups.push(self.clock.close(Actor::StoreReads(thread as u16)).time);
        }
    }

    /// Waits for all but the `latest` groups: to have read their boxes, or to have finished.
    pub fn await_stores(&mut self, thread: usize, latest: usize, only_reads: bool) {
        let Some(stores) = self.stores.get(&thread) else { return };
        let Some(&time) = stores.groups.iter().nth_back(latest) else { return };
        let party = Party::thread(thread);
        self.clock.learn(party, Stamp { time, actor: Actor::StoreReads(thread as u16) });
        if !only_reads {
            self.clock.learn(party, Stamp { time, actor: Actor::StoreWrites(thread as u16) });
        }
    }
}
