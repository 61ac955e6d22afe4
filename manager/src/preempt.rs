//! Corrects the scheduler's choice of victims, which it makes from each node's totals. No I/O.
//!
//! The scheduler does not say why it chose a victim. So one of its victims stays if it holds no card that the manager
//! assigns, or if its required anti-affinity selects the new pod. All stay if the new pod has a host port, required
//! anti-affinity, or a spread constraint with `DoNotSchedule`. The others are replaced only if all of the new pod's
//! requests still fit.
//!
//! A pod that is being resized counts at its new size, and budgets are matched against only a pod's first 100 labels. A
//! search that stops at its limit costs no more than the scheduler's own victims, if those would have worked.

mod node;
mod search;

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use linkmap::pick::Rating;

use crate::{
    kubeshare_clients::KubeshareClients,
    ledger::{Ledger, rank},
    place::Placer,
    pod_request::PodRequest,
};

/// After this many steps, a request looks at no more nodes if it has victims on one.
const STEPS_PER_REQUEST: usize = 1_000_000;

/// The pods to evict from one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Victims {
    /// Lists their UIDs. The scheduler takes the first for the one with the highest priority.
    pub uids: Vec<String>,
    /// Counts those whose eviction is more than a disruption budget allows.
    pub violations: i64,
}

pub type VictimsByNode = BTreeMap<String, Victims>;

impl Victims {
    /// Says whether all of them are terminating or gone.
    pub fn are_ending(&self, ledger: &Ledger) -> bool {
        self.uids.iter().all(|uid| ledger.pod(uid).is_none_or(|pod| pod.is_terminating))
    }
}

/// What the choice of victims depends on.
pub struct Preemption<'a> {
    pub ledger: &'a Ledger,
    pub placer: &'a mut Placer,
    pub clients: &'a KubeshareClients,
    pub request: &'a PodRequest<'a>,
}

impl Preemption<'_> {
    /// Returns the victims for each of the `proposed` nodes on which any help. `is_filtered` says whether the
    /// filter has just refused a node. The filter sees only nodes that pass the scheduler's own checks.
    pub fn run(&mut self, proposed: VictimsByNode, is_filtered: impl Fn(&str) -> bool) -> VictimsByNode {
        let nominated = self.request.pod.nominated_node.as_deref();
        let mut fits_soon = |node| {
            let demands = self.clients.demands(self.ledger, node, self.request);
            demands.is_ok_and(|demands| demands.node.is_some() && self.placer.fits_soon(&demands))
        };
        // The scheduler can see the pod's victims go before we do. It then looks for others, though the room is there.
        if nominated.is_some_and(|node| !proposed.contains_key(node) && is_filtered(node) && fits_soon(node))
        {
            return BTreeMap::new();
        }
        let (mut chosen, mut ratings) = (BTreeMap::new(), HashMap::new());
        let mut steps = 0;
        let nominated_first =
            proposed.into_iter().sorted_by_key(|(node, _)| Some(node.as_str()) != nominated);
        for (node, proposed) in nominated_first {
            if (steps < STEPS_PER_REQUEST || chosen.is_empty())
                && let Some((victims, rating)) = self.correct(&node, proposed, &mut steps)
            {
                ratings.insert(node.clone(), rating);
                chosen.insert(node, victims);
            }
        }
        // While the pod's earlier victims end, the scheduler must not start on another node.
        let on_nominated = nominated.and_then(|node| chosen.get(node));
        let is_cleared = on_nominated.is_some_and(|victims| victims.are_ending(self.ledger));
        // Kubernetes 1.34 takes a node without victims for an error.
        chosen.retain(|node, victims| {
            !victims.uids.is_empty() && (!is_cleared || Some(node.as_str()) == nominated)
        });
        self.keep_best_rated(&mut chosen, &ratings);
        chosen
    }

    /// Drops each node where victims of the same cost free worse cards than on another. The scheduler goes by cost alone.
    fn keep_best_rated(&self, chosen: &mut VictimsByNode, ratings: &HashMap<String, Option<Rating>>) {
        let cost = |Victims { uids, violations }: &Victims| {
            let pods = uids.iter().map(|uid| self.ledger.pod(uid).filter(|pod| !pod.is_terminating));
            (*violations, pods.map(|pod| Some(pod?.scheduling.priority)).sorted().collect_vec())
        };
        let rated = chosen.iter().map(|(node, victims)| (cost(victims), ratings[node]));
        let best = rated.into_grouping_map().max();
        chosen.retain(|node, victims| ratings[node] == best[&cost(victims)]);
    }

    /// Returns the victims for one node, or nothing if none help. It also rates the cards that they free, if any.
    fn correct(
        &mut self,
        node: &str,
        proposed: Victims,
        steps: &mut usize,
    ) -> Option<(Victims, Option<Rating>)> {
        let demands = self.clients.demands(self.ledger, node, self.request).ok()?;
        let Some(node) = demands.node else { return Some((proposed, None)) };
        let (mut uids, rating) = node::choose_victims(self.placer, node, &demands, &proposed.uids, steps)?;
        // The pod has its cards and its requests as things are, so the scheduler's reason is one that we cannot see.
        if uids.is_empty() && demands.pod.scheduling.has_claims {
            return Some((proposed, Some(rating)));
        }
        uids.sort_by_key(|uid| self.ledger.pod(uid).map(|pod| rank(pod)).ok_or(()));
        let violations =
            if self.ledger.budgets.are_known() { self.count_violations(&uids) } else { proposed.violations };
        Some((Victims { uids, violations }, Some(rating)))
    }

    /// Counts the victims that exceed a budget.
    fn count_violations(&self, victims: &[String]) -> i64 {
        let mut evicted = HashMap::<_, u32>::new();
        let mut violations = 0;
        for pod in victims.iter().filter_map(|uid| self.ledger.pod(uid)) {
            let mut exceeds = false;
            for budget in self.ledger.budgets.covering(pod) {
                let count = evicted.entry(&budget.key).or_default();
                *count += 1;
                exceeds |= *count > budget.allowed;
            }
            violations += i64::from(exceeds);
        }
        violations
    }
}

#[cfg(test)]
mod tests;
