//! `cvt`.

use super::float::Range;
use crate::decoder::{Decoder, Fit, only_if, unknown};
use crate::fault::Result;
use crate::format::{self, Format, Real, Rounding, exponent_of, power_of_two};
use crate::kernel::Op;
use crate::types::{Kind, Type, low_bits};

/// The conversion of one element.
#[derive(Clone, Copy)]
struct Conversion {
    to: Type,
    from: Type,
    rounding: Option<Rounding>,
    /// Rounds to an integer first.
    integral: Option<Rounding>,
    flushes: bool,
    range: Range,
    finite: bool,
}

pub fn decode(d: &mut Decoder) -> Result<Op> {
    use Rounding::{Down, Nearest, NearestAway, Up, Zero};
    let to = d.ty()?;
    let from = d.ty()?;
    let conversion = Conversion {
        to,
        from,
        rounding: d.rounding().or_else(|| d.choose(&[("rna", NearestAway)])),
        integral: d.choose(&[("rni", Nearest), ("rzi", Zero), ("rmi", Down), ("rpi", Up)]),
        flushes: d.flag("ftz"),
        range: Range::decode(d),
        finite: d.flag("satfinite"),
    };
    conversion.check(d)?;

    let result = d.destinations(1, to, Fit::Loose)?[0];
    let first = d.sources(1, from, Fit::Loose)?[0];
    let pack = move |high, low| {
        (conversion.apply(high) << to.bits | conversion.apply(low)) & low_bits(to.width())
    };
    Ok(match (to.count, from.count) {
        (1, 1) if is_integer(to) && is_integer(from) && conversion.range == Range::Whole => {
            Op::map(result, [first], move |[a]| to.extend(from.extend(a)))
        }
        (1, 1) => Op::map(result, [first], move |[a]| conversion.apply(a)),
        (2, 2) => Op::map(result, [first], move |[a]| pack(from.element(a, 1), from.element(a, 0))),
        (2, 1) if from.format() == Some(Format::F32) => {
            let second = d.source(from)?;
            Op::plain(move |step| {
                let (values, _) = step.compute([first, second], |[high, low]| pack(high, low));
                // As when packing with `mov`, one source may be filler.
                step.write(result, &values, step.defined(first) | step.defined(second));
                Ok(())
            })
        }
        _ => return Err(unknown()),
    })
}

fn is_integer(ty: Type) -> bool {
    matches!(ty.kind, Kind::Signed | Kind::Unsigned)
}

impl Conversion {
    fn check(self, d: &Decoder) -> Result<()> {
        let Self { to, from, rounding, integral, .. } = self;
        for ty in [to, from] {
            only_if(ty.kind != Kind::Bits && (ty.count == 2 || is_integer(ty) || ty.bits >= 16))?;
            match ty.kind {
                Kind::Float(Format::E4M3 | Format::E5M2) => d.needs(89)?,
                Kind::Float(Format::E2M1) | Kind::Scale => d.needs_family(&[12, 11, 10])?,
                Kind::Float(Format::BF16) if to.count == 1 => {
                    let with_single = [to, from].iter().any(|ty| ty.format() == Some(Format::F32));
                    d.needs(if with_single { 80 } else { 90 })?;
                }
                Kind::Float(Format::TF32) => {
                    d.needs(if rounding == Some(Rounding::NearestAway) { 80 } else { 90 })?
                }
                _ => {}
            }
        }
        let widens = from.bits < to.bits && to.count == 1;
        only_if(match (is_integer(to), is_integer(from)) {
            (true, true) => rounding.is_none() && integral.is_none(),
            (true, false) => rounding.is_none() && integral.is_some(),
            _ if integral.is_some() => rounding.is_none() && to == from,
            (false, false) if widens || to == from => rounding.is_none(),
            // Between f16 and bf16, rounding is optional.
            (false, false) if to.bits == 16 && from.bits == 16 => true,
            _ => rounding.is_some(),
        })?;
        only_if(match to.kind {
            Kind::Scale => matches!(rounding, Some(Rounding::Zero | Rounding::Up)),
            Kind::Float(_) if to.bits <= 8 => self.finite && rounding == Some(Rounding::Nearest),
            _ => rounding != Some(Rounding::NearestAway) || to.format() == Some(Format::TF32),
        })
    }

    fn apply(self, code: u64) -> u64 {
        let Self { to, from, .. } = self;
        let rounding = self.rounding.unwrap_or(Rounding::Nearest);
        let flush = |format: Format, code| {
            if self.flushes && format == Format::F32 { format.flush(code) } else { code }
        };
        let mut value = match (from.kind, to.format()) {
            (Kind::Float(format), _) => format.decode(flush(format, code)),
            (Kind::Scale, _) => format::scale(code as u8),
            (_, Some(format)) => Real::integer(from.integer(code)).for_rounding(format, rounding),
            (_, None) => return to.clamp(from.integer(code)) as u64,
        };
        if let Some(integral) = self.integral {
            value = integral.to_integer(value);
        }
        match to.kind {
            Kind::Float(format) => {
                let value =
                    self.range.limit(if self.finite { format.saturate(value) } else { value });
                flush(format, format.encode(value, rounding)) << (to.bits - format.bits())
            }
            Kind::Scale => scale(value.abs(), rounding, self.finite),
            _ if value.is_nan() && (from.bits == 64 || to.bits == 64) => {
                to.extend(1 << (to.bits - 1))
            }
            _ => to.clamp(value as i128) as u64,
        }
    }
}

fn scale(value: f64, rounding: Rounding, finite: bool) -> u64 {
    if value.is_nan() {
        return 255;
    }
    let below = exponent_of(value).clamp(-127, 128);
    let exponent = below + i32::from(rounding == Rounding::Up && value > power_of_two(below));
    (exponent + 127).min(if finite { 254 } else { 255 }) as u64
}
