//! Follows the spans of the compiler's stages: their times for `-v`, and a bar while a long compile runs.

use std::fmt::Debug;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::report::Column::{Left, Right};
use crate::report::{table, time};

/// A compile that is over by then shows nothing.
const PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Stages(Arc<Mutex<State>>);

struct State {
    started: Instant,
    wants_bar: bool,
    /// It is there while a stage runs. It draws only on a terminal.
    bar: Option<ProgressBar>,
    /// The steps of all the stages that have begun, and those that are done.
    steps: u64,
    done: u64,
    running: Vec<(Id, String, Instant)>,
    /// In the order in which they first ended, each with its runs and their time.
    totals: Vec<(String, usize, Duration)>,
}

#[derive(Default)]
struct Fields {
    name: String,
    steps: u64,
}

impl Visit for Fields {
    fn record_str(&mut self, _: &Field, name: &str) {
        self.name = name.into();
    }

    fn record_u64(&mut self, _: &Field, steps: u64) {
        self.steps = steps;
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}

impl Stages {
    pub fn watch(wants_bar: bool) -> Self {
        let state = State {
            started: Instant::now(),
            wants_bar,
            bar: None,
            steps: 0,
            done: 0,
            running: Vec::new(),
            totals: Vec::new(),
        };
        let stages = Self(Arc::new(Mutex::new(state)));
        // A process that runs the command as a library may have a subscriber of its own.
        _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(stages.clone()),
        );
        stages
    }

    pub fn table(&self) -> String {
        let state = self.state();
        let rows = state
            .totals
            .iter()
            .map(|(name, runs, total)| [name.clone(), runs.to_string(), time(*total)]);
        table([Left("pass"), Right("runs"), Right("time")], rows)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn show(&mut self) {
        let elapsed = self.started.elapsed();
        match self.running.last() {
            Some((_, name, _)) if self.wants_bar && elapsed > PATIENCE => {
                let bar = self.bar.get_or_insert_with(|| new_bar(elapsed));
                bar.set_length(self.steps);
                bar.set_position(self.done);
                bar.set_message(name.clone());
            }
            _ => self.bar.take().iter().for_each(ProgressBar::finish_and_clear),
        }
    }
}

fn new_bar(elapsed: Duration) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {elapsed:>3} [{bar:24}] {msg}");
    let bar =
        ProgressBar::new(0).with_style(style.expect("the template is valid")).with_elapsed(elapsed);
    bar.enable_steady_tick(TICK);
    bar
}

impl<S: Subscriber> Layer<S> for Stages {
    fn on_new_span(&self, span: &Attributes, id: &Id, _: Context<S>) {
        let mut fields = Fields::default();
        span.record(&mut fields);
        let state = &mut *self.state();
        state.steps += fields.steps + 1;
        state.running.push((id.clone(), fields.name, Instant::now()));
        state.show();
    }

    fn on_event(&self, _: &Event, _: Context<S>) {
        let state = &mut *self.state();
        state.done += 1;
        state.show();
    }

    fn on_close(&self, id: Id, _: Context<S>) {
        let state = &mut *self.state();
        let Some(position) = state.running.iter().position(|(own, ..)| *own == id) else { return };
        let (_, name, started) = state.running.swap_remove(position);
        match state.totals.iter_mut().find(|(own, ..)| *own == name) {
            Some((_, runs, total)) => {
                *runs += 1;
                *total += started.elapsed();
            }
            None => state.totals.push((name, 1, started.elapsed())),
        }
        state.done += 1;
        state.show();
    }
}
