//! The cost of a rewritten program, taken as one kernel for each op that is not a view.
//!
//! The sum is kept up to date as the selection changes, so a move costs only what it touches.

use egg::{Id, Language};
use itertools::Itertools;
use opweld_ir::{Op, Type};

use super::language::{EGraph, Term};
use crate::cost;
use crate::search::{Move, Objective, Selection};
use crate::target::Rates;

pub(super) struct Unfused<'e> {
    egraph: &'e EGraph,
    accounts: Vec<Account>,
    /// In whole picoseconds, so that undoing a move restores it exactly.
    total_ps: i128,
}

/// What one class adds to the sum.
#[derive(Clone, Default)]
struct Account {
    /// For each of its nodes.
    prices_ps: Vec<i64>,
    /// The node that is paid for, as long as the class has users.
    chosen: usize,
    users: isize,
}

impl<'e> Unfused<'e> {
    pub fn new(
        egraph: &'e EGraph,
        outputs: impl Iterator<Item = Id>,
        start: &Selection,
        rates: &Rates,
    ) -> Self {
        let mut accounts = vec![Account::default(); egraph.nodes().len()];
        for class in egraph.classes() {
            let price = |term| (1000.0 * price_ns(egraph, term, &class.data, rates)) as i64;
            let prices_ps = class.nodes.iter().map(price).collect();
            accounts[usize::from(class.id)] =
                Account { prices_ps, chosen: start.position(class.id), users: 0 };
        }
        let mut objective = Self { egraph, accounts, total_ps: 0 };
        objective.count_users(outputs.collect(), 1);
        objective
    }

    /// A class's first user brings in its operands, and its last takes them along.
    fn count_users(&mut self, mut pending: Vec<Id>, change: isize) {
        while let Some(class) = pending.pop() {
            let account = &mut self.accounts[usize::from(class)];
            let was_used = account.users > 0;
            account.users += change;
            if was_used != (account.users > 0) {
                let chosen = account.chosen;
                pending.extend(self.book(class, chosen, change));
            }
        }
    }

    /// Adds a node's price, or takes it away, and gives the node's operands.
    fn book(&mut self, class: Id, node: usize, change: isize) -> &'e [Id] {
        self.total_ps +=
            change as i128 * i128::from(self.accounts[usize::from(class)].prices_ps[node]);
        self.egraph[class].nodes[node].children()
    }
}

fn price_ns(egraph: &EGraph, term: &Term, result: &Type, rates: &Rates) -> f64 {
    let args = term.children().iter().map(|&arg| &egraph[arg].data).collect_vec();
    let is_folded =
        |&arg: &Id| matches!(egraph.analysis.op(&egraph[arg].nodes[0]), Op::Constant(_));
    let flops = cost::flops(egraph.analysis.op(term), &args, result);
    if flops == 0.0 || term.children().iter().all(is_folded) {
        return 0.0;
    }
    let bytes = args.into_iter().chain([result]).map(|ty| cost::bytes(ty).expected()).sum();
    rates.shared_ns(cost::Work::new(bytes, flops))
}

impl Objective for Unfused<'_> {
    /// No rule equates a class with one of its own operands, so every selection is a program.
    fn cost(&mut self, selection: &mut Selection) -> f64 {
        for class in selection.take_changes() {
            let account = &mut self.accounts[usize::from(class)];
            let new = selection.position(class);
            let old = std::mem::replace(&mut account.chosen, new);
            if old != new && account.users > 0 {
                // The new node comes first, so that what both need is never let go.
                for (node, change) in [(new, 1), (old, -1)] {
                    let operands = self.book(class, node, change);
                    self.count_users(operands.to_vec(), change);
                }
            }
        }
        self.total_ps as f64 / 1000.0
    }

    fn neighbourhoods(&self) -> Vec<Vec<Move>> {
        let open = self.egraph.classes().filter(|class| class.len() > 1);
        let latest_first = open.sorted_by_key(|class| class.id).rev();
        latest_first
            .map(|class| (0..class.len()).map(|choice| vec![(class.id, choice)]).collect())
            .collect()
    }
}
