//! The graph of launches: a box for each, in order, with an arc from each that it reads.

use std::collections::HashMap;

use itertools::Itertools;
use maud::{Markup, html};

use super::{Page, summary};

const WIDTH: usize = 440;
const ROW: usize = 40;
const BOX: usize = 28;
/// The arcs lie to the left of the boxes, and the counts of repeats to their right.
const LEFT: usize = 64;
const RIGHT: usize = WIDTH - 56;
const MOST_LETTERS: usize = 30;

impl Page<'_> {
    pub(super) fn flow(&self) -> Markup {
        let rows = self.rows();
        let edges =
            self.anatomy.launches.iter().enumerate().flat_map(|(number, work)| {
                work.follows.iter().map(move |&earlier| (earlier, number))
            });
        // What one repeat passes to the next would run backwards.
        let edges = edges.map(|(from, to)| (rows[&from], rows[&to])).filter(|(from, to)| from < to);
        html! {
            svg width=(WIDTH) height=(top(self.shown().count())) {
                @for stretch in self.stretches.iter().filter(|stretch| stretch.times > 1) {
                    @let (y, height) = (top(rows[&stretch.start]) - 4, stretch.period * ROW - 4);
                    rect.layer x=(LEFT - 6) y=(y) width=(WIDTH - LEFT) height=(height) rx="8" {}
                    text.times x=(RIGHT + 8) y=(y + 23) { "× " (stretch.times) }
                }
                @for (from, to) in edges.unique() { path.edge d=(edge(from, to)) {} }
                @for (row, (number, _)) in self.shown().enumerate() { (self.node(number, top(row))) }
            }
        }
    }

    /// For each launch, the row of the one that stands for it.
    fn rows(&self) -> HashMap<usize, usize> {
        let repeats = self.shown().enumerate().flat_map(|(row, (number, stretch))| {
            (number..stretch.end()).step_by(stretch.period).map(move |repeat| (repeat, row))
        });
        repeats.collect()
    }

    fn node(&self, number: usize, y: usize) -> Markup {
        let (launch, _) = self.launch(number);
        let text = Some(summary(launch)).filter(|ops| !ops.is_empty());
        let text = text.unwrap_or_else(|| launch.kind.clone());
        let is_long = text.chars().count() > MOST_LETTERS;
        html! {
            a href={ "#launch-" (number) } class=(launch.kind) {
                title { (launch.kind) ": " (text) " → " (launch.results.join(", ")) }
                rect x=(LEFT) y=(y) width=(RIGHT - LEFT) height=(BOX) rx="5" {}
                text.number x=(LEFT + 32) y=(y + 18) { (number) }
                text x=(LEFT + 40) y=(y + 18) {
                    (format!("{text:.MOST_LETTERS$}")) @if is_long { "…" }
                }
                text.number x=(RIGHT - 8) y=(y + 18) { (launch.precision) }
            }
        }
    }
}

fn top(row: usize) -> usize {
    12 + row * ROW
}

fn edge(from: usize, to: usize) -> String {
    if to == from + 1 {
        return format!("M{} {}V{}", (LEFT + RIGHT) / 2, top(from) + BOX, top(to));
    }
    let start = top(from) + BOX * 2 / 3;
    let end = top(to) + BOX / 3;
    let x = LEFT as i64 - (12 + 8 * (to - from) as i64).min(80);
    format!("M{LEFT} {start}C{x} {start} {x} {end} {LEFT} {end}")
}
