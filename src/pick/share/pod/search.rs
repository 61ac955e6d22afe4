//! Searches all ways to give each of a pod's containers linked cards of its own.
//!
//! It tries only connected sets, and only one of several cards that nothing tells apart. That makes it quick
//! on meshes and switches of any size.

use std::{
    collections::HashSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    iter::repeat_n,
    mem::take,
};

use itertools::Itertools;

use super::{ContainerRequest, PodPlan, ResourceRequest};
use crate::{model::Graph, pick::share::UnitCounts};

/// This limits a search, since the problem is NP-hard. A step counts more than once on a large node.
pub const MAX_STEPS: usize = 20_000;
const WORK_PER_STEP: usize = 2500;

/// Counts one card's units while a container is being served.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Card {
    free: u32,
    /// Counts the units that init containers have left.
    reusable: u32,
    /// Counts the units that the container has so far.
    taken: u32,
    is_used_by_pod: bool,
}

/// Returns a plan if there is one, unless the steps run out first.
pub fn search(
    request: &ResourceRequest,
    graph: &Graph,
    counts: &[UnitCounts],
    steps_left: &mut usize,
) -> Option<PodPlan> {
    let card = |counts: &UnitCounts| Card {
        free: counts.free,
        reusable: counts.taken,
        taken: 0,
        is_used_by_pod: counts.taken > 0,
    };
    let mut search = Search { request, graph, wiring: wiring(graph), seen: HashSet::new(), steps_left };
    search.serve(&request.containers, &counts.iter().map(card).collect_vec())
}

/// Numbers the cards, so that two have one number if they are linked to the same other cards.
fn wiring(graph: &Graph) -> Vec<usize> {
    let cards = 0..graph.size();
    if graph.is_flat() {
        return vec![0; cards.len()];
    }
    let is_linked = |a, b| graph.lanes(a, b) > 0;
    let are_alike = |a, b| cards.clone().all(|c| c == a || c == b || is_linked(a, c) == is_linked(b, c));
    cards.clone().map(|a| (0..a).find(|&b| are_alike(a, b)).unwrap_or(a)).collect()
}

struct Search<'a> {
    request: &'a ResourceRequest,
    graph: &'a Graph,
    wiring: Vec<usize>,
    /// A hash of each state that was reached.
    seen: HashSet<u64>,
    steps_left: &'a mut usize,
}

impl Search<'_> {
    /// Serves the containers in turn. The first takes its units one by one, each from a card beside its others.
    fn serve(&mut self, containers: &[ContainerRequest], before: &[Card]) -> Option<PodPlan> {
        if !self.may_fit(containers, before) {
            return None;
        }
        let Some((first, later)) = containers.split_first() else { return Some(PodPlan::new()) };
        let only_reuses = first.units <= before.iter().map(|card| card.reusable).sum();
        let mut stack = vec![before.to_vec()];
        if !only_reuses {
            stack[0].iter_mut().for_each(|card| card.taken = take(&mut card.reusable));
        }
        while let Some(mut cards) = stack.pop() {
            let chosen = cards.iter().positions(|card| card.taken > 0).collect_vec();
            self.spend(cards.len() * chosen.len())?;
            if cards.iter().map(|card| card.taken).sum::<u32>() < first.units {
                for next in self.next_cards(&cards, &chosen, only_reuses) {
                    let mut cards = cards.clone();
                    let card = &mut cards[next];
                    *(if only_reuses { &mut card.reusable } else { &mut card.free }) -= 1;
                    card.taken += 1;
                    card.is_used_by_pod = true;
                    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((later.len(), &cards));
                    stack.extend(self.seen.insert(hash).then_some(cards));
                }
            } else if self.graph.is_connected(&chosen) {
                for card in &mut cards {
                    card.reusable += take(&mut card.taken) * u32::from(first.is_init);
                }
                if let Some(mut plan) = self.serve(later, &cards) {
                    let new = |at: usize| repeat_n(at, (before[at].free - cards[at].free) as usize);
                    plan.insert(0, (0..cards.len()).flat_map(new).collect());
                    return Some(plan);
                }
            }
        }
        None
    }

    /// Lists the cards that could give the next unit, the best linked last.
    fn next_cards(&mut self, cards: &[Card], chosen: &[usize], only_reuses: bool) -> Vec<usize> {
        let lanes =
            |at: usize| chosen.iter().map(|&other| u64::from(self.graph.lanes(at, other))).sum::<u64>();
        let next = (0..cards.len())
            .filter(|&at| if only_reuses { cards[at].reusable > 0 } else { cards[at].free > 0 })
            .filter(|&at| chosen.is_empty() || cards[at].taken > 0 || lanes(at) > 0)
            .unique_by(|&at| (self.wiring[at], cards[at]));
        let mut next = next.collect_vec();
        next.reverse();
        next.sort_by_cached_key(|&at| lanes(at));
        *self.steps_left = self.steps_left.saturating_sub(cards.len() * next.len() / WORK_PER_STEP);
        next
    }

    /// Says whether the groups of linked cards are large enough for these containers. For meshes that settles it.
    fn may_fit(&mut self, containers: &[ContainerRequest], cards: &[Card]) -> bool {
        let room =
            |group: &Vec<usize>| group.iter().map(|&at| cards[at].free + cards[at].reusable).sum::<u32>();
        let has_units = |card: &Card| !containers.is_empty() && card.free + card.reusable > 0;
        let mut sizes =
            containers.iter().filter(|container| !container.is_init).map(|c| c.units).collect_vec();
        sizes.sort_unstable();

        let groups =
            |holds: &dyn Fn(&Card) -> bool| self.graph.groups(&cards.iter().positions(holds).collect_vec());
        if self.request.links_whole_pod {
            let used = cards.iter().positions(|card| card.is_used_by_pod).collect_vec();
            let suffices = |group: &Vec<usize>| {
                used.iter().all(|at| group.contains(at)) && room(group) >= sizes.iter().sum()
            };
            if !groups(&|card| card.is_used_by_pod || has_units(card)).iter().any(suffices) {
                return false;
            }
        }
        let mut rooms = groups(&has_units).iter().map(room).collect_vec();
        self.spend(cards.len().pow(2)).is_some() && self.can_pack(&sizes, &mut rooms)
    }

    /// Says whether each of the ascending `sizes` can go into one of the `rooms`.
    fn can_pack(&mut self, sizes: &[u32], rooms: &mut [u32]) -> bool {
        let Some((&largest, rest)) = sizes.split_last() else { return true };
        let usable = rooms.iter().filter(|&&room| room >= sizes[0]).sum::<u32>();
        if self.spend(0).is_none() || usable < sizes.iter().sum() {
            return false;
        }
        let open = (0..rooms.len()).filter(|&at| rooms[at] >= largest).unique_by(|&at| rooms[at]);
        open.sorted_by_key(|&at| rooms[at]).any(|at| {
            rooms[at] -= largest;
            let fits = self.can_pack(rest, rooms);
            rooms[at] += largest;
            fits
        })
    }

    fn spend(&mut self, work: usize) -> Option<()> {
        let left = self.steps_left.checked_sub(1 + work / WORK_PER_STEP);
        *self.steps_left = left.unwrap_or(0);
        left.map(drop)
    }
}
