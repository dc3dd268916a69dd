//! Runs rules that are Rust functions, which suits guards on shapes better than patterns do.

use std::time::Duration;

use egg::{
    Analysis, Applier, EGraph, Id, Language, PatternAst, Rewrite, Runner, SearchMatches, Searcher,
    SimpleScheduler, Subst, Symbol, Var,
};
use opweld_ir::checkpoint;

/// Saturation is bounded by work, never by the clock, so that artifacts are reproducible.
const ITERATIONS: usize = 32;
/// How many times its first size an e-graph may grow to.
const GROWTH: usize = 64;

/// Something that a rule says is equal to a class.
pub(crate) trait Proposal<L: Language, N: Analysis<L>> {
    /// Adds it to the e-graph, unless it cannot stand for `class` after all.
    fn add(self, egraph: &mut EGraph<L, N>, class: Id) -> Option<Id>;
}

/// A name, and a function that gives what equals a class.
pub(crate) type Rule<L, N, P> = (&'static str, fn(&EGraph<L, N>, Id) -> Vec<P>);

struct Function<L: Language, N: Analysis<L>, P>(fn(&EGraph<L, N>, Id) -> Vec<P>);

pub(crate) fn saturate<L, N, P>(egraph: EGraph<L, N>, rules: &[Rule<L, N, P>]) -> EGraph<L, N>
where
    L: Language + 'static,
    N: Analysis<L> + Default + 'static,
    P: Proposal<L, N> + 'static,
{
    let rewrite =
        |&(name, rule): &Rule<L, N, P>| Rewrite::new(name, Function(rule), Function(rule));
    let rewrites: Vec<_> =
        rules.iter().map(rewrite).collect::<Result<_, _>>().expect("these rules bind no variables");
    Runner::<L, N>::default()
        .with_scheduler(SimpleScheduler)
        .with_iter_limit(ITERATIONS)
        .with_node_limit(GROWTH * (egraph.total_size() + 1))
        .with_time_limit(Duration::MAX)
        .with_egraph(egraph)
        .run(&rewrites)
        .egraph
}

impl<L: Language, N: Analysis<L>, P> Searcher<L, N> for Function<L, N, P> {
    fn search_eclass_with_limit(
        &self,
        egraph: &EGraph<L, N>,
        eclass: Id,
        _: usize,
    ) -> Option<SearchMatches<'_, L>> {
        checkpoint();
        if !self.0(egraph, eclass).is_empty() {
            Some(SearchMatches { eclass, substs: vec![Subst::default()], ast: None })
        } else {
            None
        }
    }

    fn vars(&self) -> Vec<Var> {
        Vec::new()
    }
}

impl<L: Language, N: Analysis<L>, P: Proposal<L, N>> Applier<L, N> for Function<L, N, P> {
    fn apply_one(
        &self,
        egraph: &mut EGraph<L, N>,
        class: Id,
        _: &Subst,
        _: Option<&PatternAst<L>>,
        _: Symbol,
    ) -> Vec<Id> {
        let proposals = self.0(egraph, class).into_iter();
        proposals
            .filter_map(|proposal| {
                proposal.add(egraph, class).filter(|&equal| egraph.union(class, equal))
            })
            .collect()
    }
}
