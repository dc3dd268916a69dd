//! The page of `opweld explain --html`. It has no script and fetches nothing, and `maud` escapes
//! every name in it.

mod flow;
mod layers;
mod roofline;

use std::time::Duration;

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use opweld::{Anatomy, Explanation, KernelText, LaunchReport, LaunchWork};

use crate::report::{self, counted};
use layers::Stretch;

pub fn render(anatomy: &Anatomy) -> String {
    let page = Page { anatomy, stretches: layers::fold(&likenesses(anatomy)) };
    let Explanation { graph, target, ops, kernels, launches, .. } = &anatomy.explanation;
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (graph) " · opweld explain" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                header {
                    h1 { (graph) }
                    p {
                        (counted(*ops, "op", "ops")) " in "
                        (counted(launches.len(), "launch", "launches")) " of "
                        (counted(*kernels, "kernel", "kernels")) ", for " (target)
                    }
                }
                nav aria-label="The launches, and the data that flows between them" {
                    (page.flow())
                }
                main {
                    h2 { "Roofline" }
                    (page.roofline())
                    h2 { "Launches" }
                    @for (number, stretch) in page.shown() { (page.card(number, stretch)) }
                    h2 { "Generated code" }
                    @for kernel in &anatomy.kernels { (code(kernel)) }
                }
            }
        }
    };
    markup.into_string()
}

/// Launches fold together if the page would say the same of them, names aside.
fn likenesses(anatomy: &Anatomy) -> Vec<(&[usize], &str, Vec<&str>)> {
    let launches = anatomy.explanation.launches.iter().zip(&anatomy.launches);
    let likeness = launches.map(|(report, work)| {
        let reasons = report.unfused.iter().map(|boundary| &*boundary.reason).collect();
        (&work.kernels[..], &*report.precision, reasons)
    });
    likeness.collect()
}

struct Page<'a> {
    anatomy: &'a Anatomy,
    stretches: Vec<Stretch>,
}

impl Page<'_> {
    /// The launches that stand for themselves and for their repeats.
    fn shown(&self) -> impl Iterator<Item = (usize, &Stretch)> {
        self.stretches.iter().flat_map(|stretch| stretch.first().map(move |own| (own, stretch)))
    }

    fn launch(&self, number: usize) -> (&LaunchReport, &LaunchWork) {
        (&self.anatomy.explanation.launches[number], &self.anatomy.launches[number])
    }

    /// Of the estimated time of a call, for a launch and its repeats.
    fn share(&self, number: usize, stretch: &Stretch) -> f64 {
        let total: f64 = self.anatomy.launches.iter().map(|work| work.nanoseconds).sum();
        stretch.times as f64 * self.anatomy.launches[number].nanoseconds / total
    }

    fn card(&self, number: usize, stretch: &Stretch) -> Markup {
        let (launch, work) = self.launch(number);
        html! {
            article id={ "launch-" (number) } class=(launch.kind) {
                h3 {
                    span.number { (number) } span.kind { (launch.kind) } (summary(launch))
                    span.tag { (launch.precision) }
                    @if stretch.times > 1 { span.tag { "× " (stretch.times) } }
                }
                dl {
                    dt { "Stores" } dd { (names(&launch.results)) }
                    @if !launch.ops.is_empty() { dt { "Source ops" } dd { (names(&launch.ops)) } }
                    @for boundary in &launch.unfused {
                        dt { "Not fused" } dd { code { (boundary.value) } ": " (boundary.reason) }
                    }
                    dt { "Work" } dd { (self.work(number, stretch)) }
                    dt { "Code" }
                    dd {
                        @for &kernel in &work.kernels {
                            @let name = &self.anatomy.kernels[kernel].name;
                            a href={ "#" (name) } { (name) } " "
                        }
                    }
                    @for kernel in &launch.gpu_kernels {
                        dt { "GPU" }
                        dd {
                            (kernel.name) ": " (kernel.threads) " threads, "
                            (kernel.shared_bytes) " bytes shared"
                            @if let Some(resources) = kernel.resources {
                                ", " (resources.registers) " registers, "
                                (resources.spilled_bytes) " bytes spilled"
                            }
                        }
                    }
                }
                details { summary { "Its graph" } pre { (work.body) } }
                @if stretch.times > 1 { (self.repeats(number, stretch)) }
            }
        }
    }

    fn work(&self, number: usize, stretch: &Stretch) -> String {
        let work = self.launch(number).1;
        let anatomy = self.anatomy;
        if work.bytes == 0.0 {
            return "None at these sizes.".into();
        }
        let is_arithmetic = work.flops / anatomy.flops_per_ns > work.bytes / anatomy.bytes_per_ns;
        format!(
            "{} on {}, bound by {}. Estimated at {}, and {:.1}% of a call{}.",
            report::flops(work.flops),
            report::bytes(work.bytes as u64),
            if is_arithmetic { "arithmetic" } else { "memory" },
            report::time(Duration::from_nanos(work.nanoseconds as u64)),
            100.0 * self.share(number, stretch),
            if stretch.times > 1 { " with its repeats" } else { "" },
        )
    }

    fn repeats(&self, number: usize, stretch: &Stretch) -> Markup {
        html! {
            details {
                summary { (counted(stretch.times - 1, "repeat", "repeats")) }
                dl {
                    @for repeat in (1..stretch.times).map(|time| number + time * stretch.period) {
                        @let (launch, _) = self.launch(repeat);
                        @let ops = if launch.ops.is_empty() { &launch.results } else { &launch.ops };
                        dt { (repeat) } dd { (ops.join(", ")) }
                    }
                }
            }
        }
    }
}

/// What a launch computes, its product first, with a count in place of an op's repeats.
fn summary(launch: &LaunchReport) -> String {
    let counts = launch.computes.iter().counts();
    let counted = |op: &String| match counts[op] {
        1 => op.clone(),
        count => format!("{count} {op}"),
    };
    let is_minor = |op: &&String| !["matmul", "attention"].contains(&op.as_str());
    launch.computes.iter().unique().sorted_by_key(is_minor).map(counted).join(", ")
}

/// Long lists start closed.
fn names(names: &[String]) -> Markup {
    const SHOWN: usize = 8;
    let list = |names: &[String]| html! { @for name in names { code { (name) } " " } };
    match names.split_at_checked(SHOWN).filter(|(_, rest)| rest.len() > 1) {
        Some((first, rest)) => html! {
            (list(first)) details { summary { (rest.len()) " more" } (list(rest)) }
        },
        None => list(names),
    }
}

fn code(KernelText { name, kernel_ir, assembly }: &KernelText) -> Markup {
    html! {
        article id=(name) {
            h3 { (name) }
            @for (title, text) in [("Kernel IR", kernel_ir), ("Assembly", assembly)] {
                details {
                    summary { (title) ", " (counted(text.lines().count(), "line", "lines")) }
                    pre { (text) }
                }
            }
        }
    }
}
