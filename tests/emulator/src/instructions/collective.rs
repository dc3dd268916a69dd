//! Barriers, and the instructions by which the lanes of a warp exchange values.

use std::array;

use crate::decoder::{Decoder, only_if, unknown};
use crate::fault::{Result, ensure};
use crate::kernel::{Members, Op};
use crate::types::Type;
use crate::warp::{LANES, Mask, has, lanes, mask_where};

const WORD: Type = Type::WORD;

pub fn barrier(d: &mut Decoder) -> Result<Op> {
    if !d.flag("warp") {
        return named_barrier(d);
    }
    d.require(&["sync"])?;
    let members = d.source(WORD)?;
    Ok(Op::collective(Members::Mask(members), move |step| {
        let whole =
            lanes(step.active).all(|lane| step.live & !(step.values(members)[lane] as Mask) == 0);
        ensure!(whole, UnknownInstruction, "a barrier for part of a warp is not emulated");
        step.memory.clock.pass_warp_barrier(step.warp);
        Ok(())
    }))
}

fn named_barrier(d: &mut Decoder) -> Result<Op> {
    let waits = d.choose(&[("sync", true), ("arrive", false)]).ok_or_else(unknown)?;
    d.flag("cta");
    d.flag("aligned");
    let name = d.source(WORD)?;
    let mut threads = None;
    if !waits || d.operands_left() > 0 {
        d.needs_views();
        threads = Some(d.source(WORD)?);
    }
    Ok(Op::Barrier { name, threads, waits })
}

pub fn cluster_barrier(d: &mut Decoder) -> Result<Op> {
    d.needs(90)?;
    d.needs_views();
    d.flag("aligned");
    if d.flag("wait") {
        d.flag("acquire");
        return Ok(Op::ClusterWait);
    }
    d.require(&["arrive"])?;
    Ok(Op::ClusterArrive { releases: d.one_of(&["release", "relaxed"]) != Some("relaxed") })
}

/// Chooses the lowest lane. The ISA promises only that the choice is always the same.
pub fn elect(d: &mut Decoder) -> Result<Op> {
    d.require(&["sync"])?;
    d.needs(90)?;
    let (leader, is_leader) = d.destination_pair(WORD)?;
    let is_leader = is_leader.ok_or_else(unknown)?;
    let members = d.source(WORD)?;
    Ok(Op::collective(Members::Mask(members), move |step| {
        let active = step.active;
        let (leaders, _) =
            step.compute([members], |[mask]| (mask as Mask & active).trailing_zeros().into());
        step.write(leader, &leaders, Mask::MAX);
        step.write(
            is_leader,
            &array::from_fn(|lane| (leaders[lane] == lane as u64).into()),
            Mask::MAX,
        );
        Ok(())
    }))
}

#[derive(Clone, Copy)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

impl Shuffle {
    /// The lane that `lane` reads, if it is in range.
    fn source(self, lane: usize, operand: u64, bounds: u64) -> Option<usize> {
        let [operand, clamp, segment] =
            [operand, bounds, bounds >> 8].map(|field| field as usize % LANES);
        let bound = lane & segment | clamp & !segment;
        let source = match self {
            Self::Up => return lane.checked_sub(operand).filter(|&source| source >= bound),
            Self::Down => lane + operand,
            Self::Butterfly => lane ^ operand,
            Self::Index => lane & segment | operand & !segment,
        };
        (source <= bound).then_some(source)
    }
}

pub fn shuffle(d: &mut Decoder) -> Result<Op> {
    use Shuffle::{Butterfly, Down, Index, Up};
    d.require(&["sync", "b32"])?;
    let mode = d
        .choose(&[("up", Up), ("down", Down), ("bfly", Butterfly), ("idx", Index)])
        .ok_or_else(unknown)?;
    let (result, in_range) = d.destination_pair(WORD)?;
    let value = d.source(WORD)?;
    let operand = d.source(WORD)?;
    let bounds = d.source(WORD)?;
    let members = d.source(WORD)?;
    Ok(Op::collective(Members::Mask(members), move |step| {
        let operands = step.known(operand, "a lane")?;
        let bounds = step.known(bounds, "a lane")?;
        let sources: [_; LANES] =
            array::from_fn(|lane| mode.source(lane, operands[lane], bounds[lane]));
        let source = |lane: usize| sources[lane].unwrap_or(lane);
        let values = array::from_fn(|lane| step.values(value)[source(lane)]);
        let offered = step.active & step.defined(value);
        let defined =
            mask_where(|lane| has(offered & step.values(members)[lane] as Mask, source(lane)));
        step.write(result, &values, defined);
        if let Some(in_range) = in_range {
            step.write(in_range, &sources.map(|source| source.is_some().into()), Mask::MAX);
        }
        Ok(())
    }))
}

pub fn vote(d: &mut Decoder) -> Result<Op> {
    d.require(&["sync"])?;
    // Each is given the voters, and those of them that say yes.
    let count = d.choose::<(Type, fn(Mask, Mask) -> Mask)>(&[
        ("all", (Type::PREDICATE, |voters, ayes| (ayes == voters).into())),
        ("any", (Type::PREDICATE, |_, ayes| (ayes != 0).into())),
        ("uni", (Type::PREDICATE, |voters, ayes| (ayes == 0 || ayes == voters).into())),
        ("ballot", (WORD, |_, ayes| ayes)),
    ]);
    let (ty, count) = count.ok_or_else(unknown)?;
    only_if(d.ty()? == ty)?;
    let result = d.destination(ty)?;
    let condition = d.condition()?;
    let members = d.source(WORD)?;
    Ok(Op::collective(Members::Mask(members), move |step| {
        let active = step.active;
        let ayes = step.test(condition)?;
        let (values, defined) = step
            .compute([members], |[mask]| count(mask as Mask & active, mask as Mask & ayes).into());
        step.write(result, &values, defined);
        Ok(())
    }))
}

pub fn reduce(d: &mut Decoder) -> Result<Op> {
    d.require(&["sync"])?;
    d.needs(80)?;
    let combine = d.choose::<fn(i128, i128) -> i128>(&[
        ("add", |a, b| a + b),
        ("min", i128::min),
        ("max", i128::max),
        ("and", |a, b| a & b),
        ("or", |a, b| a | b),
        ("xor", |a, b| a ^ b),
    ]);
    let combine = combine.ok_or_else(unknown)?;
    let ty = d.ty()?;
    only_if(ty.format().is_none() && ty.bits == 32)?;
    let (result, [value, members]) = d.result_and_sources(ty, [ty, WORD])?;
    Ok(Op::collective(Members::Mask(members), move |step| {
        let terms = step.known(value, "a term")?;
        let (values, defined) = step.compute([members], |[mask]| {
            let terms = lanes(mask as Mask & step.active).map(|lane| ty.integer(terms[lane]));
            terms.reduce(combine).unwrap_or(0) as u64
        });
        step.write(result, &values, defined);
        Ok(())
    }))
}

pub fn active_mask(d: &mut Decoder) -> Result<Op> {
    d.require(&["b32"])?;
    let result = d.destination(WORD)?;
    Ok(Op::plain(move |step| {
        step.write(result, &[step.active.into(); LANES], Mask::MAX);
        Ok(())
    }))
}
