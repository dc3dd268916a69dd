//! `cp.async.bulk`: copies of a box of a tensor, between global and shared memory.

use crate::decoder::{Decoder, Fit, only_if, unknown};
use crate::fault::{Result, ensure};
use crate::kernel::Op;
use crate::memory::Space;
use crate::syntax::Operand;
use crate::tensor_map::TensorMap;
use crate::types::Type;
use crate::warp::{Address, Mask, Slot, Step, lanes};

/// `[map, {x, y, ..}]`.
struct Corner {
    map: Address,
    coordinates: Vec<Slot>,
}

impl Corner {
    fn decode(d: &mut Decoder, rank: usize) -> Result<Self> {
        let Operand::Tensor(map, coordinates) = d.operand()? else { return Err(unknown()) };
        ensure!(coordinates.len() == rank, Malformed, "it should have {rank} coordinates");
        let map = d.address_of(map, Space::Generic)?;
        let coordinates = coordinates.iter().map(|one| d.read(one, Type::WORD, Fit::Exact));
        Ok(Self { map, coordinates: coordinates.collect::<Result<_>>()? })
    }

    fn read(&self, step: &Step, lane: usize) -> Result<(TensorMap, Vec<i64>)> {
        let address = step.addresses(self.map, step.active)?[lane];
        let map = step.memory.read_tensor_map(address)?;
        let signed = |&slot| Ok(i64::from(step.known(slot, "a coordinate")?[lane] as i32));
        let corner = self.coordinates.iter().map(signed).collect::<Result<Vec<_>>>()?;
        map.check(&corner)?;
        Ok((map, corner))
    }
}

pub fn decode(d: &mut Decoder) -> Result<Op> {
    d.needs(90)?;
    d.needs_views();
    match d.one_of(&["commit_group", "wait_group", "tensor"]).ok_or_else(unknown)? {
        "commit_group" => Ok(for_each_thread(|step, thread| step.memory.commit_stores(thread))),
        "wait_group" => {
            let only_reads = d.flag("read");
            let latest = d.immediate()? as usize;
            Ok(for_each_thread(move |step, thread| {
                step.memory.await_stores(thread, latest, only_reads)
            }))
        }
        _ => copy(d),
    }
}

fn for_each_thread(action: impl Fn(&mut Step, usize) + Send + Sync + 'static) -> Op {
    Op::plain(move |step| {
        for lane in lanes(step.active) {
            action(step, step.thread(lane));
        }
        Ok(())
    })
}

fn copy(d: &mut Decoder) -> Result<Op> {
    let ranks = [("1d", 1), ("2d", 2), ("3d", 3), ("4d", 4), ("5d", 5)];
    let rank = d.choose(&ranks).ok_or_else(unknown)?;
    d.flag("tile");
    let op = match (d.space(), d.space()) {
        (space @ (Space::Shared | Space::Cluster), Space::Global) => load(d, rank, space),
        (Space::Global, Space::Shared) => store(d, rank),
        _ => Err(unknown()),
    }?;
    if d.flag("L2::cache_hint") {
        d.source(Type::untyped(64))?;
    }
    Ok(op)
}

fn load(d: &mut Decoder, rank: usize, space: Space) -> Result<Op> {
    d.require(&["mbarrier::complete_tx::bytes"])?;
    let to = d.address(space)?;
    let corner = Corner::decode(d, rank)?;
    let mbarrier = d.address(space)?;
    let mut receivers = None;
    if d.flag("multicast::cluster") {
        only_if(space == Space::Cluster)?;
        receivers = Some(d.source(Type::untyped(16))?);
    }
    Ok(Op::plain(move |step| {
        let targets = step.addresses(to, step.active)?;
        let mbarriers = step.addresses(mbarrier, step.active)?;
        for lane in lanes(step.active) {
            let (map, corner) = corner.read(step, lane)?;
            let (block, target) = step.memory.locate(space, targets[lane])?;
            let (signalled, mbarrier) = step.memory.locate(space, mbarriers[lane])?;
            ensure!(
                block == signalled,
                Undefined,
                "the box and its mbarrier are in different blocks"
            );
            let ranks = match receivers {
                Some(mask) => step.known(mask, "a mask of blocks")?[lane] as Mask,
                None => 1 << block,
            };
            let exist = ranks != 0 && ranks >> step.memory.block_count() == 0;
            ensure!(exist, OutOfBounds, "{ranks:#b} is not a set of the cluster's blocks");
            let blocks: Vec<_> = lanes(ranks).collect();
            step.memory.load_tensor(
                step.thread(lane),
                &map,
                &corner,
                &blocks,
                [target, mbarrier],
            )?;
        }
        Ok(())
    }))
}

fn store(d: &mut Decoder, rank: usize) -> Result<Op> {
    d.require(&["bulk_group"])?;
    let corner = Corner::decode(d, rank)?;
    let from = d.address(Space::Shared)?;
    Ok(Op::plain(move |step| {
        let sources = step.addresses(from, step.active)?;
        for lane in lanes(step.active) {
            let (map, corner) = corner.read(step, lane)?;
            let (_, source) = step.memory.locate(Space::Shared, sources[lane])?;
            step.memory.store_tensor(step.thread(lane), &map, &corner, source)?;
        }
        Ok(())
    }))
}

/// `prefetch.tensormap`.
pub fn prefetch(d: &mut Decoder) -> Result<Op> {
    d.needs(90)?;
    let space = d.space();
    let address = d.address(space)?;
    Ok(Op::plain(move |step| {
        let addresses = step.addresses(address, step.active)?;
        for lane in lanes(step.active) {
            step.memory.read_tensor_map(space.window() + addresses[lane])?;
        }
        Ok(())
    }))
}
