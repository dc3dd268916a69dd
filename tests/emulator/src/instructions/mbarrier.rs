//! The instructions on barriers in shared memory, and the fences that go with them.

use crate::decoder::{Decoder, only_if, unknown};
use crate::fault::{Result, ensure};
use crate::kernel::Op;
use crate::memory::Space;
use crate::syntax::Operand;
use crate::tensor_map::TensorMap;
use crate::types::Type;
use crate::warp::{Address, LANES, Mask, Step, lanes, mask_where};

const WORD: Type = Type::WORD;
const STATE: Type = Type::untyped(64);

/// Where an instruction's mbarrier is.
#[derive(Clone, Copy)]
struct Place {
    space: Space,
    address: Address,
    may_be_remote: bool,
}

impl Place {
    fn decode(d: &mut Decoder, may_be_remote: bool) -> Result<Self> {
        d.needs(80)?;
        d.needs_views();
        d.require(&["b64"])?;
        let space = d.space();
        let is_remote = space == Space::Cluster && may_be_remote;
        only_if(is_remote || matches!(space, Space::Shared | Space::Generic))?;
        Ok(Self { space, address: d.address(space)?, may_be_remote })
    }

    /// Each place that active lanes name, as a block and an address, and the lanes that name it.
    fn resolve(self, step: &Step) -> Result<Vec<((usize, u64), Mask)>> {
        let addresses = step.addresses(self.address, step.active)?;
        let mut places = Vec::new();
        let mut left = step.active;
        while let Some(first) = lanes(left).next() {
            let same = left & mask_where(|lane| addresses[lane] == addresses[first]);
            let (block, address) = step.memory.locate(self.space, addresses[first])?;
            let is_allowed = self.may_be_remote || block == step.memory.block;
            ensure!(is_allowed, Undefined, "the mbarrier is in another block");
            places.push(((block, address), same));
            left &= !same;
        }
        Ok(places)
    }

    fn mbarriers(self, step: &Step) -> Result<Vec<(usize, Mask)>> {
        let find = |(at, same)| Ok((step.memory.find_mbarrier(step.party(same), at)?, same));
        self.resolve(step)?.into_iter().map(find).collect()
    }
}

pub fn decode(d: &mut Decoder) -> Result<Op> {
    match d.one_of(&["init", "inval", "arrive", "test_wait", "try_wait"]) {
        Some("init") => init(d),
        Some("inval") => invalidate(d),
        Some("arrive") => arrive(d),
        Some("test_wait") => wait(d, false),
        Some(_) => wait(d, true),
        None => expect(d),
    }
}

/// The only ordering that is emulated is the default. Every scope is taken to be wide enough.
fn ordering(d: &mut Decoder, name: &str) -> Result<()> {
    d.flag(name);
    match d.one_of(&["cta", "cluster"]) {
        Some("cluster") => d.needs(90),
        _ => Ok(()),
    }
}

fn init(d: &mut Decoder) -> Result<Op> {
    let place = Place::decode(d, false)?;
    let count = d.source(WORD)?;
    Ok(Op::plain(move |step| {
        let counts = *step.known(count, "a count")?;
        for (at, same) in place.resolve(step)? {
            for lane in lanes(same) {
                step.memory.init_mbarrier(step.thread(lane), at, counts[lane])?;
            }
        }
        Ok(())
    }))
}

fn invalidate(d: &mut Decoder) -> Result<Op> {
    let place = Place::decode(d, false)?;
    Ok(Op::plain(move |step| {
        for (id, same) in place.mbarriers(step)? {
            step.memory.invalidate_mbarrier(step.thread(same.trailing_zeros() as usize), id)?;
        }
        Ok(())
    }))
}

fn arrive(d: &mut Decoder) -> Result<Op> {
    ordering(d, "release")?;
    let expects = d.flag("expect_tx");
    let is_sunk = matches!(d.peek(), Some(Operand::Name("_")));
    let state = d.destination(STATE)?;
    let place = Place::decode(d, is_sunk)?;
    let mut bytes = d.names.constant(0, 32);
    let mut count = d.names.constant(1, 32);
    if expects {
        d.needs(90)?;
        bytes = d.source(WORD)?;
    } else if d.operands_left() > 0 {
        d.needs(90)?;
        count = d.source(WORD)?;
    }
    Ok(Op::plain(move |step| {
        let bytes = *step.known(bytes, "a count of bytes")?;
        let counts = *step.known(count, "a count")?;
        let mut phases = [0; LANES];
        for (id, same) in place.mbarriers(step)? {
            step.memory.release_to(step.party(same), id)?;
            for lane in lanes(same) {
                let thread = step.thread(lane);
                ensure!(counts[lane] > 0, Undefined, "thread {thread} arrives with a count of 0");
                phases[lane] =
                    step.memory.signal(thread, id, bytes[lane] as i64, counts[lane] as i64)?;
            }
        }
        step.write(state, &phases, Mask::MAX);
        Ok(())
    }))
}

fn expect(d: &mut Decoder) -> Result<Op> {
    d.require(&["expect_tx"])?;
    d.needs(90)?;
    ordering(d, "relaxed")?;
    let place = Place::decode(d, true)?;
    let bytes = d.source(WORD)?;
    Ok(Op::plain(move |step| {
        let bytes = *step.known(bytes, "a count of bytes")?;
        for (id, same) in place.mbarriers(step)? {
            for lane in lanes(same) {
                step.memory.signal(step.thread(lane), id, bytes[lane] as i64, 0)?;
            }
        }
        Ok(())
    }))
}

/// The state that `arrive` returns is the number of a phase, so both forms wait on a parity.
fn wait(d: &mut Decoder, may_suspend: bool) -> Result<Op> {
    ordering(d, "acquire")?;
    let by_parity = d.flag("parity");
    let result = d.destination(Type::PREDICATE)?;
    let place = Place::decode(d, false)?;
    let phase = d.source(if by_parity { WORD } else { STATE })?;
    if may_suspend {
        d.needs(90)?;
        if d.operands_left() > 0 {
            // For how long.
            d.source(WORD)?;
        }
    }
    Ok(Op::plain(move |step| {
        // The ISA allows only 0 and 1, but Triton counts on only the lowest bit being read.
        let phases = step.known(phase, "a phase")?;
        let odd = mask_where(|lane| phases[lane] % 2 == 1);
        let mut answers = [0; LANES];
        for (id, same) in place.mbarriers(step)? {
            for (parity, asking) in [(0, same & !odd), (1, same & odd)] {
                if asking == 0 {
                    continue;
                }
                if step.memory.poll(step.party(asking), id, parity)? {
                    lanes(asking).for_each(|lane| answers[lane] = 1);
                } else {
                    step.awaited = Some((id, parity));
                }
            }
        }
        step.write(result, &answers, Mask::MAX);
        Ok(())
    }))
}

/// `cp.async.mbarrier.arrive`. Without `.noinc` it adds the arrival that it then makes.
pub fn arrive_after_copies(d: &mut Decoder) -> Result<Op> {
    d.require(&["arrive"])?;
    let arrivals = i64::from(d.flag("noinc"));
    let place = Place::decode(d, false)?;
    Ok(Op::plain(move |step| {
        for (id, same) in place.mbarriers(step)? {
            for thread in step.party(same).threads() {
                step.memory.hand_over_copies(thread, id)?;
                step.memory.complete_copy(thread, id, 0, arrivals)?;
            }
        }
        Ok(())
    }))
}

pub fn fence(d: &mut Decoder) -> Result<Op> {
    d.needs(90)?;
    d.needs_views();
    match d.one_of(&["mbarrier_init", "proxy"]).ok_or_else(unknown)? {
        "mbarrier_init" => {
            d.require(&["release", "cluster"])?;
            Ok(Op::plain(|step| {
                step.memory.fence_mbarriers(step.party(step.active));
                Ok(())
            }))
        }
        // No map changes during a launch here, so there is nothing to acquire.
        _ if d.flag("tensormap::generic") => {
            d.require(&["acquire"])?;
            d.one_of(&["cta", "cluster", "gpu", "sys"]).ok_or_else(unknown)?;
            d.address(Space::Generic)?;
            only_if(d.immediate()? == TensorMap::SIZE as u64)?;
            Ok(Op::plain(|_| Ok(())))
        }
        _ => {
            d.require(&["async"])?;
            d.one_of(&["shared::cta", "shared::cluster"]);
            Ok(Op::plain(|step| {
                let party = step.party(step.active);
                step.memory.clock.fence_proxy(party);
                Ok(())
            }))
        }
    }
}
