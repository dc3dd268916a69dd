//! What a graph's ops need of the sizes of a call. An op that no output depends on still has its
//! say, since its result's shape may have been used.

use std::convert::Infallible;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::op::Condition;
use crate::{Graph, Op, Value};

impl Graph {
    /// Each condition of these values, under the first of them that has it.
    pub(crate) fn conditions(
        &self,
        values: impl Iterator<Item = Value>,
    ) -> Vec<(Value, Condition)> {
        let mut known = FxHashSet::default();
        let of_value = |value| self.own_conditions(value).into_iter().map(move |own| (value, own));
        values.flat_map(of_value).filter(|(_, own)| known.insert(own.slack.clone())).collect()
    }

    fn own_conditions(&self, value: Value) -> Vec<Condition> {
        let node = self.node(value);
        if let Some(divisor) = node.integer_divisor()
            && let Op::Size { of } = &self.node(divisor).op
            && node.ty.count() == 1
        {
            let needs = format!("a divisor other than 0, which is {of} here");
            return vec![Condition { slack: of.maximum(-of) - 1, needs }];
        }
        // An input has no type rule.
        self.infer(&node.op, &node.args).map_or(Vec::new(), |(_, conditions)| conditions)
    }

    /// The graph without the ops that no output depends on, but for those behind `checked` whose
    /// conditions would be lost.
    pub fn pruned(&self, checked: impl Iterator<Item = Value>) -> Graph {
        let kept = self.live_or_checked(checked);
        let Ok::<_, Infallible>(graph) =
            self.rebuild_those(&kept, |graph, value, args| Ok(graph.copy(self.node(value), args)));
        graph
    }

    pub(crate) fn live_or_checked(&self, checked: impl Iterator<Item = Value>) -> Vec<bool> {
        let is_live = self.liveness();
        let is_checked = self.needed_for(checked);
        let live = || self.values().filter(|value| is_live[value.index()]);
        let dead =
            self.values().filter(|value| is_checked[value.index()] && !is_live[value.index()]);
        let dead = dead.collect_vec();
        if dead.is_empty() {
            return is_live;
        }
        let conditions = self.conditions(live().chain(dead));
        self.needed_for(live().chain(conditions.into_iter().map(|(value, _)| value)))
    }
}
