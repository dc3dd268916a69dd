//! Loads, stores, atomics and asynchronous copies.

use crate::decoder::{Decoder, Fit, only_if, unknown};
use crate::fault::{Result, ensure};
use crate::format::{Format, Real, Rounding};
use crate::kernel::Op;
use crate::memory::{Access, Space, little_endian};
use crate::types::Type;
use crate::warp::{LANES, Mask, has, lanes};

/// The most bytes, and the most elements, that a thread moves at once.
const WIDEST: usize = 32;
const LONGEST: usize = 8;

/// Drops the hints to caches, which change no result.
fn skip_hints(d: &mut Decoder) {
    let is_level = |name: &str| {
        name.starts_with("L1::") || name.starts_with("L2::") && name != "L2::cache_hint"
    };
    while d.modifier(|name| is_level(name).then_some(())).is_some() {}
}

/// The space, the type, the number of elements and the bytes of each.
fn shape(d: &mut Decoder) -> Result<(Space, Type, usize, usize)> {
    skip_hints(d);
    d.one_of(&["weak", "volatile"]);
    let space = d.space();
    let ty = d.ty()?;
    let count = d.choose(&[("v2", 2), ("v4", 4), ("v8", LONGEST)]).unwrap_or(1);
    let element = ty.width() as usize / 8;
    only_if(element > 0 && count * element <= WIDEST && (count < LONGEST || element == 4))?;
    if count * element == WIDEST {
        only_if(matches!(space, Space::Global | Space::Generic))?;
        d.needs(100)?;
    }
    Ok((space, Type { bits: ty.width(), count: 1, ..ty }, count, element))
}

pub fn load(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["ca", "cg", "cs", "lu", "cv"]);
    let access = if d.flag("nc") { Access::CachedRead } else { Access::Read };
    let (space, ty, count, element) = shape(d)?;
    let results = d.destinations(count, ty, Fit::Loose)?;
    let address = d.address(space)?;
    Ok(Op::plain(move |step| {
        let addresses = step.addresses(address, step.active)?;
        let mut values = [[0; LANES]; LONGEST];
        for lane in lanes(step.active) {
            let request = step.request(lane, space, addresses[lane], count * element);
            for (values, bytes) in
                values.iter_mut().zip(step.memory.load(request, access)?.chunks(element))
            {
                values[lane] = ty.extend(little_endian(bytes));
            }
        }
        for (&result, values) in results.iter().zip(&values) {
            step.write(result, values, Mask::MAX);
        }
        Ok(())
    }))
}

pub fn store(d: &mut Decoder) -> Result<Op> {
    d.one_of(&["wb", "cg", "cs", "wt"]);
    let (space, ty, count, element) = shape(d)?;
    let address = d.address(space)?;
    let sources = d.sources(count, ty, Fit::Loose)?;
    let size = count * element;
    Ok(Op::plain(move |step| {
        let addresses = step.addresses(address, step.active)?;
        for lane in lanes(step.active) {
            let (space, address) = space.resolve(addresses[lane]);
            // Each element is written as 8 bytes, of which the next overwrites those too many.
            let mut bytes = [0; WIDEST + 8];
            let mut defined = [false; WIDEST + 8];
            for (index, &source) in sources.iter().enumerate() {
                let wanted = Mask::from(space == Space::Global) << lane;
                let value = step.known_in(source, wanted, "a result")?[lane];
                bytes[index * element..][..8].copy_from_slice(&value.to_le_bytes());
                defined[index * element..][..8].fill(has(step.defined(source), lane));
            }
            let request = step.request(lane, space, address, size);
            step.memory.store(request, &bytes[..size], &defined[..size])?;
        }
        Ok(())
    }))
}

/// Only relaxed ones: no atomic orders other accesses here.
pub fn atomic(name: &str, d: &mut Decoder) -> Result<Op> {
    d.flag("relaxed");
    d.one_of(&["cta", "gpu", "sys"]);
    let space = d.space();
    let ty = d.ty()?;
    only_if(ty.bits >= 32 && ty.count == 1)?;
    let operation =
        d.one_of(&["add", "min", "max", "and", "or", "xor", "exch", "cas"]).ok_or_else(unknown)?;
    let combine: fn(Type, u64, u64, u64) -> u64 = match (operation, ty.format()) {
        ("add", Some(_)) => {
            |ty, old, value, _| add_floats(ty.format().unwrap_or(Format::F32), old, value)
        }
        (_, Some(_)) => return Err(unknown()),
        ("add", _) => |_, old, value, _| old.wrapping_add(value),
        ("min", _) => |ty, old, value, _| ty.integer(old).min(ty.integer(value)) as u64,
        ("max", _) => |ty, old, value, _| ty.integer(old).max(ty.integer(value)) as u64,
        ("and", _) => |_, old, value, _| old & value,
        ("or", _) => |_, old, value, _| old | value,
        ("xor", _) => |_, old, value, _| old ^ value,
        ("exch", _) => |_, _, value, _| value,
        _ => |_, old, expected, new| if old == expected { new } else { old },
    };
    let result = if name == "atom" { d.destination(ty)? } else { d.names.fresh(ty.bits) };
    let address = d.address(space)?;
    let first = d.source(ty)?;
    let second = if operation == "cas" { d.source(ty)? } else { first };
    Ok(Op::plain(move |step| {
        let addresses = step.addresses(address, step.active)?;
        let first = *step.known(first, "an operand")?;
        let second = *step.known(second, "an operand")?;
        let mut olds = [0; LANES];
        for lane in lanes(step.active) {
            let request = step.request(lane, space, addresses[lane], ty.bits as usize / 8);
            olds[lane] =
                step.memory.update(request, |old| combine(ty, old, first[lane], second[lane]))?;
        }
        step.write(result, &olds, Mask::MAX);
        Ok(())
    }))
}

/// An atomic sum of f32s flushes subnormals.
fn add_floats(format: Format, a: u64, b: u64) -> u64 {
    let flush = |code| if format == Format::F32 { format.flush(code) } else { code };
    let sum = Real::sum(format.decode(flush(a)), format.decode(flush(b)), Rounding::Nearest);
    flush(format.encode(sum.for_rounding(format, Rounding::Nearest), Rounding::Nearest))
}

pub fn copy(d: &mut Decoder) -> Result<Op> {
    d.needs(80)?;
    let (commits, latest) = match d.one_of(&["commit_group", "wait_group", "wait_all"]) {
        Some("commit_group") => (true, None),
        Some("wait_group") => (false, Some(d.immediate()? as usize)),
        Some(_) => (true, Some(0)),
        None => return start_copy(d),
    };
    Ok(Op::plain(move |step| {
        for lane in lanes(step.active) {
            if commits {
                step.memory.commit_copies(step.thread(lane));
            }
            if let Some(latest) = latest {
                step.memory.await_copies(step.thread(lane), latest)?;
            }
        }
        Ok(())
    }))
}

fn start_copy(d: &mut Decoder) -> Result<Op> {
    skip_hints(d);
    let level = d.one_of(&["ca", "cg"]).ok_or_else(unknown)?;
    only_if((d.space(), d.space()) == (Space::Shared, Space::Global))?;
    let to = d.address(Space::Shared)?;
    let from = d.address(Space::Global)?;
    let size = d.immediate()?;
    only_if(size == 16 || level == "ca" && [4, 8].contains(&size))?;
    // How many bytes are read, the rest being zeros; or a predicate, for none.
    let extent = match d.peek() {
        None => d.names.constant(size, 32),
        Some(operand) => d
            .read(operand, Type::WORD, Fit::Exact)
            .or_else(|_| d.read(operand, Type::PREDICATE, Fit::Exact))?,
    };
    d.operand().ok();
    Ok(Op::plain(move |step| {
        let extents = step
            .known(extent, "a size")?
            .map(|value| if extent.bits == 1 { size * (1 - value) } else { value });
        let targets = step.addresses(to, step.active)?;
        let sources = step.addresses(from, step.active)?;
        for lane in lanes(step.active) {
            let thread = step.thread(lane);
            let extent = extents[lane];
            let source = sources[lane];
            ensure!(extent <= size, Undefined, "thread {thread} reads {extent} of {size} bytes");
            // The ISA makes no exception for a copy that reads nothing.
            ensure!(
                source % size == 0,
                Misaligned,
                "thread {thread} copies {size} bytes from {source:#x}"
            );
            let mut bytes = [0; 16];
            if extent > 0 {
                let request = step.request(lane, Space::Global, source, extent as usize);
                bytes[..request.size].copy_from_slice(step.memory.load(request, Access::Read)?);
            }
            let request = step.request(lane, Space::Shared, targets[lane], size as usize);
            step.memory.start_copy(request, &bytes[..request.size])?;
        }
        Ok(())
    }))
}

pub fn prefetch(d: &mut Decoder) -> Result<Op> {
    skip_hints(d);
    d.one_of(&["L1", "L2"]);
    let space = d.space();
    d.address(space)?;
    Ok(Op::plain(|_| Ok(())))
}
