//! Printing: results to stdout, errors to stderr.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::iter;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use miette::{MietteHandlerOpts, ReportHandler};
use opweld_driver::source::SourceError;

/// Prints `text` and ends its line. A reader that has stopped listening is no error.
pub fn say(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", text.to_string().trim_end_matches('\n')) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

pub fn error(error: &anyhow::Error) {
    let handler = MietteHandlerOpts::new().force_graphical(true).wrap_lines(false).build();
    let in_text = match error.downcast_ref() {
        Some(opweld_driver::Error::Text(error)) => Some(&**error),
        _ => error.downcast_ref::<SourceError>(),
    };
    // If stderr is gone too, the exit status is all that is left to speak.
    let _ = match in_text {
        Some(error) => write!(io::stderr(), "{}", fmt::from_fn(|f| handler.debug(error, f))),
        None => writeln!(io::stderr(), "error: {error:#}"),
    };
}

#[derive(Clone, Copy)]
pub enum Column {
    Left(&'static str),
    Right(&'static str),
}

pub fn table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let titles = columns.map(|(Column::Left(title) | Column::Right(title))| title.to_owned());
    let rows = iter::once(titles).chain(rows).collect_vec();
    let widths: [usize; N] =
        std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).fold(0, usize::max));
    let line = |row: &[String; N]| {
        let mut cells = itertools::izip!(row, columns, widths).map(|cell| match cell {
            (text, Column::Left(_), width) => format!("{text:<width$}"),
            (text, Column::Right(_), width) => format!("{text:>width$}"),
        });
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).join("\n")
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn time(time: Duration) -> String {
    scaled(time.as_secs_f64() * 1e6, &["us", "ms", "s"])
}

pub fn bytes(count: u64) -> String {
    match count {
        ..1000 => format!("{count} B"),
        _ => scaled(count as f64 / 1e3, &["kB", "MB", "GB"]),
    }
}

pub fn flops(count: f64) -> String {
    match count {
        ..1000.0 => format!("{count} FLOP"),
        _ => scaled(count / 1e3, &["kFLOP", "MFLOP", "GFLOP", "TFLOP"]),
    }
}

/// Three digits, in the first of `units` that has room for them. Each is 1000 of the one before.
fn scaled(value: f64, units: &[&str]) -> String {
    match value {
        999.5.. if units.len() > 1 => scaled(value / 1e3, &units[1..]),
        99.95.. => format!("{value:.0} {}", units[0]),
        9.995.. => format!("{value:.1} {}", units[0]),
        _ => format!("{value:.2} {}", units[0]),
    }
}

pub fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
