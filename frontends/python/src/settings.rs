//! `opweld._settings.Settings`, as the driver's.

use std::fmt::Display;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use opweld::{Cache, PrecisionPlan, WeightFormat};
use opweld_driver::{Settings, Stderr};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::prelude::*;

use crate::error;

pub(crate) fn settings(object: &Bound<'_, PyAny>) -> PyResult<Settings> {
    let mut settings = Settings::default();
    settings.sizes = field(object, "dim", "a whole number for each name")?;
    settings.hints = field(object, "hint", "a whole number for each name")?;
    settings.targets = parsed(object, "target")?;
    settings.backend = parsed(object, "backend")?.pop();
    settings.precision = parsed(object, "precision")?;
    if let Some(plan) = field::<Option<String>>(object, "plan", "a plan")? {
        settings.plan = PrecisionPlan::from_json(&plan).map_err(error)?;
    }
    settings.tolerance = field(object, "tolerance", "a number")?;
    settings.save_plan = field::<Option<PathBuf>>(object, "save_plan", "a path")?;
    let formats: Vec<String> = field(object, "quantize", "a format")?;
    let format = |name: &String| {
        name.parse().map_err(|_| {
            invalid(name, "quantize", format!("expected one of {}", WeightFormat::NAMES.join(", ")))
        })
    };
    settings.quantize = formats.first().map(format).transpose()?;
    settings.state = parsed(object, "state")?;
    settings.state_dtype = parsed(object, "state_dtype")?.pop();
    settings.last_position = parsed(object, "last_position")?;
    settings.fuse = field(object, "fuse", "a bool")?;
    settings.tune = field(object, "tune", "a bool")?;
    if let Some(seconds) = field(object, "tune_seconds", "a number of seconds")? {
        let budget = Duration::try_from_secs_f64(seconds);
        settings.tune_budget = Some(
            budget.map_err(|_| invalid(seconds, "tune_seconds", "expected a number of seconds"))?,
        );
    }
    settings.threads =
        field::<Option<NonZero<usize>>>(object, "threads", "a positive whole number")?;
    if field(object, "cache", "a bool")? {
        settings.cache = Cache::of_user();
    }
    settings.observer = Arc::new(Stderr);
    Ok(settings)
}

fn invalid(value: impl Display, name: &str, why: impl Display) -> PyErr {
    error(format!("invalid value '{value}' for `{name}`: {why}"))
}

fn field<'py, T: FromPyObjectOwned<'py>>(
    object: &Bound<'py, PyAny>,
    name: &str,
    expected: &str,
) -> PyResult<T> {
    let value = object.getattr(name)?;
    value.extract().map_err(|_| invalid(&value, name, format!("expected {expected}")))
}

/// A field that lists names.
fn parsed<T: FromStr<Err: Display>>(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<T>> {
    let texts: Vec<String> = field(object, name, "a string, or a list of them")?;
    texts.iter().map(|text| text.parse().map_err(|why| invalid(text, name, why))).try_collect()
}

/// The plan in a file, as JSON.
#[pyfunction]
pub(crate) fn read_plan(path: PathBuf) -> PyResult<String> {
    Ok(opweld_driver::policies::read_plan(&path).map_err(error)?.to_json())
}
