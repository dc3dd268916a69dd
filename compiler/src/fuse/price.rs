//! The cost of a fusion: the sum, over the kernels that the outputs need, of each kernel's time.
//!
//! The sum is kept up to date as the selection changes, so a move costs only what it touches.

use std::collections::BTreeSet;

use egg::Id;
use opweld_ir::{Op, Value};

use super::estimate::{Estimator, Kernel};
use super::space::{EGraph, How};
use crate::analysis::values::base;
use crate::cost::Arithmetic;
use crate::search::Selection;
use crate::target::Machine;

pub(super) struct Pricing<'e> {
    pub egraph: &'e EGraph,
    estimator: Estimator<'e>,
    accounts: Vec<Account>,
    /// For each class, the kernels that it is a part of.
    kernels_with: Vec<Values>,
    /// The values whose accounts are out of date.
    stale: BTreeSet<Value>,
    /// In whole picoseconds, so that undoing a move restores it exactly.
    total_ps: u128,
    /// The values that are wanted in memory and cannot be put there.
    impossible: Values,
}

/// How one value gets into memory. Kernels are known by their roots, and run in their order.
#[derive(Default)]
struct Account {
    is_output: bool,
    readers: Values,
    /// The kernels that could store the value beside their own, and the one that does.
    candidates: Values,
    host: Option<Value>,
    /// The value's own kernel if that runs, what else it stores, and its time.
    kernel: Option<Kernel>,
    guests: Values,
    time_ps: u64,
}

impl Account {
    fn is_wanted(&self) -> bool {
        self.is_output || !self.readers.is_empty()
    }
}

/// A kernel that runs.
pub(super) struct Launch {
    pub root: Value,
    pub beside: Vec<Value>,
    pub arithmetic: Arithmetic,
}

/// A small set, in order.
type Values = Vec<Value>;

fn set_member(set: &mut Values, value: Value, is_member: bool) {
    match (set.binary_search(&value), is_member) {
        (Err(place), true) => set.insert(place, value),
        (Ok(place), false) => _ = set.remove(place),
        _ => {}
    }
}

impl<'e> Pricing<'e> {
    pub fn new(egraph: &'e EGraph, machine: &'e Machine) -> Self {
        let graph = &egraph.analysis.graph;
        let stale: BTreeSet<_> =
            graph.outputs().iter().map(|(_, value)| base(graph, *value)).collect();
        Self {
            egraph,
            estimator: Estimator::new(egraph, machine),
            accounts: graph
                .values()
                .map(|value| Account { is_output: stale.contains(&value), ..Account::default() })
                .collect(),
            kernels_with: vec![Values::new(); egraph.nodes().len()],
            stale,
            total_ps: 0,
            impossible: Values::new(),
        }
    }

    /// Infinite if the selection cannot be carried out. Every call must pass the same one.
    pub fn total_ns(&mut self, selection: &mut Selection) -> f64 {
        for class in selection.take_changes() {
            self.stale.extend(&self.kernels_with[usize::from(class)]);
            self.stale.insert(self.egraph[class].nodes[0].value);
        }
        // Settling a value affects only earlier ones. An impossible one reads nothing, so going on
        // past it would take down every kernel before it, only for the next move to put them back.
        while self.stale.last() >= self.first_to_settle().as_ref()
            && let Some(value) = self.stale.pop_last()
        {
            self.settle(value, selection);
        }
        if self.impossible.is_empty() { self.total_ps as f64 / 1000.0 } else { f64::INFINITY }
    }

    /// The earliest value that may yet make the last impossible one possible.
    fn first_to_settle(&self) -> Option<Value> {
        let last = *self.impossible.last()?;
        // A further result is stored by a kernel that comes before it.
        let is_further = matches!(self.egraph.analysis.graph.node(last).op, Op::Result { .. });
        if is_further { None } else { Some(last) }
    }

    /// The kernels of the selection that was priced last, in order.
    pub fn launches(&self) -> Vec<Launch> {
        let launch = |(root, account): (Value, &Account)| {
            let arithmetic = account.kernel.as_ref()?.arithmetic;
            Some(Launch { root, beside: account.guests.clone(), arithmetic })
        };
        self.egraph.analysis.graph.values().zip(&self.accounts).filter_map(launch).collect()
    }

    fn settle(&mut self, value: Value, selection: &Selection) {
        let account = &self.accounts[value.index()];
        let how = &selection.node(self.egraph, self.egraph.analysis.stored[value.index()]).how;
        let has_own_kernel = account.is_wanted() && matches!(how, How::Kernel(_));
        let is_guest = account.is_wanted() && *how == How::Beside;

        // A guest is stored by the first kernel that computes it, which has to run before any reader.
        let is_in_time = |host: &Value| account.readers.first().is_none_or(|reader| host < reader);
        let host = account.candidates.first().copied().filter(|host| is_guest && is_in_time(host));

        let is_chosen = |&(class, choice): &(Id, usize)| selection.position(class) == choice;
        match &account.kernel {
            Some(kernel) if has_own_kernel && kernel.choices.iter().all(is_chosen) => {}
            _ if has_own_kernel => {
                self.replace_kernel(value, Some(self.estimator.walk(value, selection)))
            }
            Some(_) => self.replace_kernel(value, None),
            None => {}
        }
        self.replace_host(value, host);

        let kernel = &self.accounts[value.index()].kernel;
        let is_too_large = kernel.as_ref().is_some_and(|kernel| kernel.is_too_large);
        set_member(&mut self.impossible, value, is_too_large || is_guest && host.is_none());
    }

    fn replace_kernel(&mut self, root: Value, new: Option<Kernel>) {
        let old = self.accounts[root.index()].kernel.take();
        for (kernel, runs) in [(&old, false), (&new, true)] {
            let Some(Kernel { choices, reads, storable, .. }) = kernel else { continue };
            for &(class, _) in choices {
                set_member(&mut self.kernels_with[usize::from(class)], root, runs);
            }
            for &(read, _) in reads {
                set_member(&mut self.accounts[read.index()].readers, root, runs);
                self.stale.insert(read);
            }
            for &computed in storable {
                let account = &mut self.accounts[computed.index()];
                set_member(&mut account.candidates, root, runs);
                if account.is_wanted() {
                    self.stale.insert(computed);
                }
            }
        }
        self.accounts[root.index()].kernel = new;
        self.reprice(root);
    }

    fn replace_host(&mut self, guest: Value, new: Option<Value>) {
        let old = std::mem::replace(&mut self.accounts[guest.index()].host, new);
        if old == new {
            return;
        }
        for host in old.into_iter().chain(new) {
            set_member(&mut self.accounts[host.index()].guests, guest, Some(host) == new);
            self.reprice(host);
        }
    }

    fn reprice(&mut self, root: Value) {
        let account = &mut self.accounts[root.index()];
        let results = account.guests.iter().copied().chain([root]);
        let time_ns =
            account.kernel.as_ref().map_or(0.0, |kernel| self.estimator.time_ns(kernel, results));
        self.total_ps -= u128::from(account.time_ps);
        account.time_ps = (time_ns * 1000.0) as u64;
        self.total_ps += u128::from(account.time_ps);
    }
}
