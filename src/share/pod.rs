//! Chooses the cards of all of a pod's containers together. The kubelet serves them one by one, so a
//! choice for the first alone can leave the next without linked cards.

use std::iter::repeat_n;

use itertools::Itertools;

use super::{Policy, UnitCounts, take, take_among, taken_cards, taken_units};
use crate::graph::Graph;

/// This limits the search. A set of cards that is tried counts once, and more often on a large node.
const MAX_TRIALS: usize = 20_000;

/// Describes what a pod's containers ask for of one resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ResourceRequest {
    /// Lists the containers that are still to be served, in the kubelet's order.
    pub containers: Vec<ContainerRequest>,
    /// Is true if links must connect the cards of each container, as under the rule `links: require`.
    pub links_each_container: bool,
    /// Is true if links must connect all of the pod's cards, as under the annotation `linkmap/links: require`.
    pub links_whole_pod: bool,
}

/// Describes what one container asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContainerRequest {
    pub units: u32,
    /// Is true for an ordinary init container, whose units the kubelet passes on to later containers.
    pub is_init: bool,
}

/// Lists, for each container, the card of each unit that it gets beyond those passed on to it.
pub type PodPlan = Vec<Vec<usize>>;

/// Returns the most units that these containers hold at one time, as Kubernetes counts them.
pub fn most_units(containers: impl IntoIterator<Item = ContainerRequest>) -> u32 {
    let (mut running, mut most) = (0_u32, 0);
    for container in containers {
        let now = running.saturating_add(container.units);
        (running, most) = (if container.is_init { running } else { now }, most.max(now));
    }
    most
}

impl ResourceRequest {
    pub fn units(&self) -> u32 {
        most_units(self.containers.iter().copied())
    }

    /// Chooses each container's cards. It returns nothing if there is no room, or links do not connect what they must.
    /// In `counts`, `taken` is what earlier init containers have left.
    pub fn plan(&self, graph: &Graph, policy: Policy, counts: &[UnitCounts]) -> Option<PodPlan> {
        let need = self.units().saturating_sub(taken_units(counts));
        if counts.iter().map(|card| card.free).sum::<u32>() < need {
            return None;
        }
        let has_one_set = self.containers.iter().filter(|container| !container.is_init).count() == 1;
        let mut best = counts.to_vec();
        take(
            graph,
            policy,
            &mut best,
            need,
            self.links_whole_pod || self.links_each_container && has_one_set,
        );
        if self.links_whole_pod && !graph.is_connected(&taken_cards(&best)) {
            return None;
        }

        let only_best = counts.iter().zip(&best).map(|(before, after)| UnitCounts {
            free: after.taken - before.taken,
            used: 0,
            ..*before
        });
        let mut search = Search { request: self, graph, policy, trials_left: MAX_TRIALS / 2 };
        search.serve(&self.containers, &only_best.collect_vec()).or_else(|| {
            search.trials_left += MAX_TRIALS / 2;
            search.serve(&self.containers, counts).filter(|_| !self.links_whole_pod)
        })
    }
}

/// Serves the containers in turn, and goes back to try other cards when a later one cannot be served.
struct Search<'a> {
    request: &'a ResourceRequest,
    graph: &'a Graph,
    policy: Policy,
    trials_left: usize,
}

impl Search<'_> {
    fn serve(&mut self, containers: &[ContainerRequest], counts: &[UnitCounts]) -> Option<PodPlan> {
        if containers.is_empty() {
            return Some(PodPlan::new());
        }
        let (graph, must_link) = (self.graph, self.request.links_each_container);
        let (need, mut best) = (containers[0].units.saturating_sub(taken_units(counts)), counts.to_vec());
        take(graph, self.policy, &mut best, need, must_link || self.request.links_whole_pod);
        self.trials_left = self.trials_left.saturating_sub(counts.len().saturating_pow(3) / 128);
        // `take` finds connected cards if there are any.
        if taken_units(&best) < containers[0].units
            || must_link && need > 0 && !graph.is_connected(&taken_cards(&best))
        {
            return None;
        }
        if let Some(plan) = self.serve_later(containers, counts, &best) {
            return Some(plan);
        }

        let free = counts.iter().positions(|card| card.free > 0).collect_vec();
        let most_free = free.iter().map(|&card| counts[card].free).max()?;
        let sizes = need.div_ceil(most_free) as usize..=free.len().min(need as usize);
        for among in sizes.flat_map(|size| free.iter().copied().combinations(size)) {
            self.trials_left = self.trials_left.checked_sub(1 + counts.len() / 16)?;
            let after = take_among(graph, self.policy, counts, &among, need, must_link)
                .filter(|after| *after != best);
            if let Some(plan) = after.and_then(|after| self.serve_later(containers, counts, &after)) {
                return Some(plan);
            }
        }
        None
    }

    /// Serves the other containers, given the counts `before` and `after` the first one took its units.
    fn serve_later(
        &mut self,
        containers: &[ContainerRequest],
        before: &[UnitCounts],
        after: &[UnitCounts],
    ) -> Option<PodPlan> {
        let (first, later) = containers.split_first()?;
        let (mut own, mut left, mut counts) =
            (Vec::new(), if first.is_init { 0 } else { first.units }, after.to_vec());
        for (at, card) in counts.iter_mut().enumerate() {
            own.extend(repeat_n(at, (card.taken - before[at].taken) as usize));
            let kept = left.min(card.taken);
            (card.taken, card.used, left) = (card.taken - kept, card.used + kept, left - kept);
        }
        Some([own].into_iter().chain(self.serve(later, &counts)?).collect())
    }
}
