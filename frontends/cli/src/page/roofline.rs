//! Each launch's arithmetic for each byte, under the roofs that the cost model has for the target.

use itertools::Itertools;
use maud::{Markup, html};

use super::{Page, summary};

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 230.0;

/// Logarithmic, from one power of ten to another.
struct Axis {
    powers: [i32; 2],
    pixels: [f64; 2],
}

impl Axis {
    /// What lies beyond the axis is drawn at its end.
    fn at(&self, value: f64) -> f64 {
        let [low, high] = self.powers.map(f64::from);
        let [start, end] = self.pixels;
        let share = (value.log10().max(low).min(high) - low) / (high - low);
        (start + share * (end - start)).round()
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (self.powers[0]..=self.powers[1]).map(|power| 10f64.powi(power))
    }
}

impl Page<'_> {
    pub(super) fn roofline(&self) -> Markup {
        let peak = self.anatomy.flops_per_ns;
        let bandwidth = self.anatomy.bytes_per_ns;
        let top = (1.5 * peak).log10().ceil() as i32;
        let x = Axis { powers: [-2, 3], pixels: [56.0, WIDTH - 20.0] };
        let y = Axis { powers: [top - 4, top], pixels: [HEIGHT - 40.0, 10.0] };
        let corner = |intensity: f64| {
            format!("{},{}", x.at(intensity), y.at(peak.min(bandwidth * intensity)))
        };
        let least = y.ticks().next().unwrap_or_default() / bandwidth;
        let roof = [least.max(0.01), peak / bandwidth, f64::MAX].map(corner).join(" ");
        // The small ones come last, so that the large do not hide them.
        let dots = self.shown().map(|(number, stretch)| (number, self.share(number, stretch)));
        let dots = dots.sorted_by(|a, b| b.1.total_cmp(&a.1));
        let kinds = self.shown().map(|(number, _)| &self.launch(number).0.kind).unique();
        html! {
            figure {
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } {
                    @for tick in x.ticks() {
                        line.grid x1=(x.at(tick)) x2=(x.at(tick)) y1=(y.pixels[0]) y2=(y.pixels[1]) {}
                        text.across x=(x.at(tick)) y=(HEIGHT - 22.0) { (tick) }
                    }
                    @for tick in y.ticks() {
                        line.grid x1=(x.pixels[0]) x2=(x.pixels[1]) y1=(y.at(tick)) y2=(y.at(tick)) {}
                        text.number x=(x.pixels[0] - 10.0) y=(y.at(tick) + 4.0) { (tick) }
                    }
                    text.across x=(WIDTH / 2.0) y=(HEIGHT - 4.0) { "FLOP for each byte" }
                    text.unit x=(x.pixels[0] + 6.0) y="24" { "GFLOP/s" }
                    polyline.roof points=(roof) {}
                    @for (number, share) in dots {
                        @let (launch, work) = self.launch(number);
                        a href={ "#launch-" (number) } class=(launch.kind) {
                            title { (number) " " (launch.kind) ": " (summary(launch)) }
                            circle cx=(x.at(work.flops / work.bytes))
                                cy=(y.at(work.flops / work.nanoseconds))
                                r=((4.0 + 14.0 * share.sqrt()).round()) {}
                        }
                    }
                }
                figcaption {
                    p { @for kind in kinds { span class={ "kind " (kind) } { (kind) } " " } }
                    "The cost model's estimates" (self.sizes()) ", under its roofs of " (peak)
                    " GFLOP/s and " (bandwidth) " GB/s. A larger dot takes more of a call. "
                    code { "opweld bench" } " measures."
                }
            }
        }
    }

    fn sizes(&self) -> String {
        let sizes = self.anatomy.sizes.iter().map(|(symbol, size)| format!("{symbol} = {size}"));
        if sizes.len() == 0 { String::new() } else { format!(" for {}", sizes.format(", ")) }
    }
}
