//! Chooses the cards of all of a pod's containers together. The kubelet serves them one by one, so a
//! choice for the first alone can leave the next without linked cards.

mod search;

use std::iter::repeat_n;

use itertools::Itertools;

pub use self::search::MAX_STEPS;
use self::search::search;
use super::{Policy, UnitCounts, take, taken_cards, taken_units};
use crate::{
    model::Graph,
    pick::{Rating, rate},
};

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
        most = most.max(now);
        running = if container.is_init { running } else { now };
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
        let require_links = self.links_whole_pod || self.links_each_container && has_one_set;
        take(graph, policy, &mut best, need, require_links);
        if self.links_whole_pod && !graph.is_connected(&taken_cards(&best)) {
            return None;
        }

        let only_best = counts.iter().zip(&best).map(|(before, after)| UnitCounts {
            free: after.taken - before.taken,
            used: 0,
            ..*before
        });
        let plan = [&only_best.collect_vec()[..], counts].into_iter().find_map(|counts| {
            self.serve_in_turn(graph, policy, counts)
                .or_else(|| search(self, graph, counts, &mut { MAX_STEPS }))
        })?;
        // The best set for all containers together need not divide into good ones: four linked cards beat two wide pairs.
        let in_turn =
            (self.containers.len() > 1).then(|| self.serve_in_turn(graph, policy, counts)).flatten();
        let is_better = |other: &PodPlan| self.rate(graph, counts, other) > self.rate(graph, counts, &plan);
        Some(in_turn.filter(is_better).unwrap_or(plan))
    }

    /// Rates the cards of each container that has several, from the worst up. If none has, or if links must connect
    /// the whole pod, it rates all of the pod's cards as one set.
    pub fn rate(&self, graph: &Graph, counts: &[UnitCounts], plan: &PodPlan) -> Vec<Rating> {
        let left_by_init = counts.iter().enumerate().flat_map(|(at, card)| repeat_n(at, card.taken as usize));
        let mut reusable = left_by_init.collect_vec();
        let all = reusable.iter().chain(plan.iter().flatten()).copied().sorted().dedup().collect_vec();
        let mut ratings = Vec::new();
        for (container, new) in self.containers.iter().zip(plan).filter(|_| !self.links_whole_pod) {
            reusable.extend(new);
            reusable.sort_unstable();
            let units = reusable.len().min(container.units as usize);
            let cards = reusable[..units].iter().copied().dedup().collect_vec();
            ratings.extend((cards.len() > 1).then(|| rate(graph, &cards)));
            reusable.drain(..if container.is_init { 0 } else { units });
        }
        ratings.sort_unstable();
        if ratings.is_empty() { vec![rate(graph, &all)] } else { ratings }
    }

    /// Says whether `plan` would find cards, without choosing the best. A search takes from `steps_left`.
    pub fn fits(&self, graph: &Graph, counts: &[UnitCounts], steps_left: &mut usize) -> bool {
        let has_room =
            |cards: &[usize]| cards.iter().map(|&card| counts[card].free).sum::<u32>() >= self.units();
        let free = counts.iter().positions(|card| card.free > 0).collect_vec();
        if !has_room(&free) {
            false
        } else if self.links_each_container && !self.passes_cards_on() {
            search(self, graph, counts, steps_left).is_some()
        } else {
            !self.needs_one_group() || graph.groups(&free).iter().any(|group| has_room(group))
        }
    }

    /// Says whether all of the pod's cards must come from one group of linked cards.
    pub fn needs_one_group(&self) -> bool {
        self.links_whole_pod || self.links_each_container && self.passes_cards_on()
    }

    /// Says whether each container but the last leaves its cards to the next.
    fn passes_cards_on(&self) -> bool {
        self.containers.iter().rev().skip(1).all(|container| container.is_init)
    }

    /// Gives each container the best cards that those before it have left. That can fail where a search would not.
    fn serve_in_turn(&self, graph: &Graph, policy: Policy, counts: &[UnitCounts]) -> Option<PodPlan> {
        let mut counts = counts.to_vec();
        let mut plan = PodPlan::new();
        let mut pod_cards = Vec::new();
        for container in &self.containers {
            let before = counts.clone();
            let need = container.units.saturating_sub(taken_units(&counts));
            take(graph, policy, &mut counts, need, self.links_each_container || self.links_whole_pod);
            let mut new = Vec::new();
            let mut cards = Vec::new();
            let mut left = container.units;
            for (at, card) in counts.iter_mut().enumerate() {
                new.extend(repeat_n(at, (card.taken - before[at].taken) as usize));
                let units = left.min(card.taken);
                let kept = if container.is_init { 0 } else { units };
                cards.extend((units > 0).then_some(at));
                card.taken -= kept;
                card.used += kept;
                left -= units;
            }
            if left > 0 || self.links_each_container && !graph.is_connected(&cards) {
                return None;
            }
            plan.push(new);
            pod_cards.extend(cards);
        }
        (!self.links_whole_pod || graph.is_connected(&pod_cards.into_iter().unique().collect_vec()))
            .then_some(plan)
    }
}
