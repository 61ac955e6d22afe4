//! Corrects the scheduler's choice of victims, which it makes from each node's totals. No I/O.

mod node;
mod search;

use std::collections::{BTreeMap, HashMap};

use linkmap_k8s::pod::Pod;

use crate::{
    kubeshare_clients::KubeshareClients,
    ledger::{Ledger, rank},
    place::Placer,
    pod_request::PodRequest,
};

/// These limit the search for cheaper victims, on one node and in one request.
const STEPS_PER_NODE: usize = 20_000;
const STEPS_PER_REQUEST: usize = 500_000;

/// Holds the pods to evict from one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Victims {
    /// Lists their UIDs. The scheduler takes the first for the one with the highest priority.
    pub uids: Vec<String>,
    /// Counts those whose eviction is more than a disruption budget allows.
    pub violations: i64,
}

/// Holds what the choice of victims depends on.
pub struct Preemption<'a> {
    pub ledger: &'a Ledger,
    pub placer: &'a mut Placer,
    pub clients: &'a KubeshareClients,
    pub request: &'a PodRequest<'a>,
}

impl Preemption<'_> {
    /// Returns the victims for each of the `proposed` nodes on which any help. `is_filtered` says whether the
    /// filter has just refused a node, which has then passed all of the scheduler's own checks.
    pub fn run(
        &mut self,
        proposed: BTreeMap<String, Victims>,
        is_filtered: impl Fn(&str) -> bool,
    ) -> BTreeMap<String, Victims> {
        let steps = STEPS_PER_NODE.min(STEPS_PER_REQUEST / proposed.len().max(1));
        let nominated = self.request.pod.nominated_node.as_deref();
        if nominated
            .is_some_and(|node| !proposed.contains_key(node) && is_filtered(node) && self.fits_soon(node))
        {
            return BTreeMap::new();
        }
        let mut chosen: BTreeMap<_, _> = proposed
            .into_iter()
            .filter_map(|(node, proposed)| {
                self.correct(&node, proposed, steps).map(|victims| (node, victims))
            })
            .collect();
        // While the pod's earlier victims end, the scheduler must not start on another node.
        let is_ending = |uid: &String| self.ledger.pod(uid).is_none_or(|pod| pod.is_terminating);
        let is_cleared = nominated
            .and_then(|node| chosen.get(node))
            .is_some_and(|victims| victims.uids.iter().all(is_ending));
        // Kubernetes 1.34 takes a node without victims for an error.
        chosen.retain(|node, victims| {
            !victims.uids.is_empty() && (!is_cleared || Some(node.as_str()) == nominated)
        });
        chosen
    }

    /// Says whether the pod fits on the node once the terminating pods there have gone.
    fn fits_soon(&mut self, node: &str) -> bool {
        let (ledger, pod) = (self.ledger, self.request.pod);
        let Ok(demands) = self.clients.demands(ledger, node, self.request) else { return false };
        demands.node.is_some_and(|node| {
            let ahead: Vec<_> = node.nominated_beside(pod).filter(|other| rank(other) < rank(pod)).collect();
            let later = self.placer.usage_after_preemptions(ledger, &node.tally_without(pod), &ahead);
            self.placer.choose(&demands, &later).is_ok()
        })
    }

    /// Returns the victims for one node, or nothing if none help.
    fn correct(&mut self, node: &str, proposed: Victims, steps: usize) -> Option<Victims> {
        let demands = self.clients.demands(self.ledger, node, self.request).ok()?;
        let Some(node) = demands.node else { return Some(proposed) };
        let mut uids = node::choose_victims(self.ledger, self.placer, node, &demands, &proposed.uids, steps)?;
        // The pod has its cards and its requests as things are, so the scheduler's reason is one that we cannot see.
        if uids.is_empty() && demands.pod.scheduling.has_claims {
            return Some(proposed);
        }
        uids.sort_by_key(|uid| self.ledger.pod(uid).map(|pod| rank(pod)).ok_or(()));
        let pods = uids.iter().filter_map(|uid| self.ledger.pod(uid)).map(|pod| &**pod);
        let violations =
            if self.ledger.budgets.are_known() { self.count_violations(pods) } else { proposed.violations };
        Some(Victims { uids, violations })
    }

    /// Counts the victims that exceed a budget, as the scheduler does.
    fn count_violations<'a>(&self, victims: impl Iterator<Item = &'a Pod>) -> i64 {
        let (mut evicted, mut violations) = (HashMap::<_, u32>::new(), 0);
        for pod in victims {
            let mut exceeds = false;
            for budget in self.ledger.budgets.covering(pod) {
                let count = evicted.entry((&budget.namespace, &budget.name)).or_default();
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
