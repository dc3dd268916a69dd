//! Which of Winograd's forms a convolution is fastest in, if any.

use itertools::chain;
use opweld_ir::{DType, Node, Op, Size};

use crate::analysis::winograd::{FORMS, Form, TAPS};
use crate::target::Machine;

/// The multiply-adds that transforming one vector, at one point, takes the place of.
const TRANSFORM: f64 = 8.0;

/// Likewise for packing a vector of a window, which a direct product has to.
const PACKING: f64 = 5.0;

/// A form makes the weights larger and the result less exact, so it has to be clearly faster.
const LEAST_SPEEDUP: f64 = 1.2;

/// With more, the sums would have to be blocked again to keep their error.
const MOST_CHANNELS: i64 = 4096;

/// The sizes of a convolution with 3x3 filters, one group, and neither strides nor dilations.
pub(crate) struct Extent {
    pub images: Size,
    /// These two are of the result.
    pub height: Size,
    pub width: Size,
    pub channels: Size,
    pub outputs: Size,
}

impl Extent {
    /// Of an f32 convolution that has such filters.
    pub fn of(conv: &Node, filters: &[Size]) -> Option<Self> {
        let Op::Conv { strides, dilations, groups: 1 } = &conv.op else { return None };
        let [images, outputs, height, width] = conv.ty.shape.clone().try_into().ok()?;
        let is_served = conv.ty.dtype == DType::F32
            && chain(strides, dilations).all(|&step| step == 1)
            && filters[2..].iter().all(|taps| *taps == TAPS);
        is_served.then(|| Self { images, height, width, channels: filters[1].clone(), outputs })
    }

    /// The fastest form, and how many times faster than the direct product it is.
    pub fn best_form(&self, machine: &Machine) -> Option<(Form, f64)> {
        let channels = self.channels.as_constant().filter(|&len| len <= MOST_CHANNELS)? as f64;
        let lanes = (machine.vector_bytes / size_of::<f32>()) as f64;
        let [read, written] = [channels, self.outputs.expected()].map(|len| (len / lanes).ceil());
        // A larger batch only adds to the gain.
        let images = self.images.as_constant().unwrap_or(1) as f64;
        let patches =
            |side| images * (self.height.ceil_div(side) * self.width.ceil_div(side)).expected();
        let fetching = machine.rates.uses_per_fetch();
        let time = |points: i64, uses: f64, moving: f64| {
            let products = (uses.max(fetching) + uses.min(fetching) / 2.0) * channels * written;
            points.pow(2) as f64 * (products + uses * moving)
        };
        let direct = time(TAPS, patches(1), PACKING * read);
        let speedup = |form: Form| {
            (form, direct / time(form.points(), patches(form.side()), TRANSFORM * (read + written)))
        };
        let best = FORMS.map(speedup).into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        best.filter(|(_, speedup)| *speedup >= LEAST_SPEEDUP && written > 0.0 && !machine.is_gpu())
    }
}
