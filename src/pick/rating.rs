//! Rates a set of devices, for every part of linkmap that compares two. docs/scheduling.md gives the reasons.

use std::cmp::Reverse;

use itertools::Itertools;

use super::width;
use crate::model::{Degradation, Graph};

/// A link makes two devices closer than any place in the PCIe tree does.
const LINKED: u32 = u32::MAX;

/// Says how good a set is for the job that gets it. The fields are compared in their order, and more is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rating {
    /// Counts the partitions that are on the card of an earlier one, if partitions are linked. The fewest cards then win.
    on_same_card: u32,
    /// Stands for the set's bandwidth. It repeats the width, but the lanes for an even number of tiles, which Intel's
    /// library reduces card by card.
    pub(super) bandwidth: u64,
    /// Counts the fewest lanes whose loss would split the set. It is 0 for one device, or if links do not connect it.
    pub width: u64,
    degraded: Reverse<u32>,
    /// Is true if the set is connected and each device is linked to at least two others, as a ring needs.
    has_no_loose_end: bool,
    /// Rates the longest PCIe path that the set needs between its unlinked parts, by the closeness of its ends.
    weakest_hop: u32,
    /// Sums the lanes between the devices.
    pub lanes: u64,
}

/// Rates a set of distinct devices.
pub fn rate(graph: &Graph, set: &[usize]) -> Rating {
    // The partitions of a card share its links to other cards.
    let cards = graph.has_partitions().then(|| one_for_each_card(graph, set).collect_vec());
    let linked = cards.as_deref().filter(|cards| cards.len() > 1).unwrap_or(set);
    let weakest_hop = weakest_hop(graph, linked);
    let is_connected = weakest_hop == LINKED;
    let has_two_links = |&a: &usize| linked.iter().filter(|&&b| graph.lanes(a, b) > 0).nth(1).is_some();
    let width = if is_connected { width::of_connected(graph, linked) } else { 0 };
    Rating {
        has_no_loose_end: is_connected && linked.iter().all(has_two_links),
        weakest_hop,
        ..Rating::at_best(graph, set, graph.lanes_within(set), width)
    }
}

/// Counts the lanes that the other `free` devices lose when this one is taken. Those to a switch count once.
pub fn lanes_lost(graph: &Graph, device: usize, free: &[usize]) -> u64 {
    let lanes = free.iter().map(|&other| u64::from(graph.lanes(device, other)));
    if graph.is_switched(device) { lanes.max().unwrap_or(0) } else { lanes.sum() }
}

impl Rating {
    /// Returns a rating that the set cannot beat, given its `lanes` and a `width` that it cannot exceed. It is
    /// much quicker than [`rate`].
    pub(super) fn at_best(graph: &Graph, set: &[usize], lanes: u64, width: u64) -> Self {
        let cards = if graph.has_partitions() && lanes > 0 {
            one_for_each_card(graph, set).count()
        } else {
            set.len()
        };
        Self {
            on_same_card: (set.len() - cards) as u32,
            bandwidth: if ranks_by_lanes(graph, set.len()) { lanes } else { width },
            width,
            degraded: Reverse(if graph.has_degraded() { count_degraded(graph, set) } else { 0 }),
            has_no_loose_end: width > 0 && set.len() > 2,
            weakest_hop: LINKED,
            lanes,
        }
    }

    /// Says how much of the `best` set's bandwidth this one has, in percent. It is 100 if the best has no links to use.
    pub fn percent_of(&self, best: &Self) -> u64 {
        // Scattering partitions over a mesh adds width, but moves their traffic off the card, which the lanes show.
        let is_on_as_many_cards = self.on_same_card == best.on_same_card;
        let figure = |rating: &Self| if is_on_as_many_cards { rating.bandwidth } else { rating.lanes };
        (100 * figure(self)).checked_div(figure(best)).unwrap_or(100)
    }

    /// Counts the cards whose faults matter to the job.
    pub fn degraded_cards(&self) -> u32 {
        self.degraded.0
    }
}

/// Says whether lanes count before width for sets of this size.
pub(super) fn ranks_by_lanes(graph: &Graph, size: usize) -> bool {
    graph.has_tiles() && size.is_multiple_of(2)
}

/// Says whether a device has a fault that matters to a job, which `uses_links` if it has several cards.
pub(super) fn is_degraded(graph: &Graph, device: usize, uses_links: bool) -> bool {
    graph.degradation(device) >= if uses_links { Degradation::Links } else { Degradation::Card }
}

fn count_degraded(graph: &Graph, set: &[usize]) -> u32 {
    let uses_links = !set.iter().map(|&device| graph.card(device)).all_equal();
    let degraded = set.iter().copied().filter(|&device| is_degraded(graph, device, uses_links)).collect_vec();
    one_for_each_card(graph, &degraded).count() as u32
}

fn one_for_each_card(graph: &Graph, set: &[usize]) -> impl Iterator<Item = usize> {
    let is_first = |at: &usize| set[..*at].iter().all(|&earlier| graph.card(earlier) != graph.card(set[*at]));
    (0..set.len()).filter(is_first).map(|at| set[at])
}

/// Returns the weakest step in a maximum spanning tree, by Prim's method.
fn weakest_hop(graph: &Graph, set: &[usize]) -> u32 {
    if graph.is_flat() {
        return if set.len() > 1 { 0 } else { LINKED };
    }
    // This lists each device outside the tree, with its best step into the tree.
    let mut outside = set.iter().map(|&device| (device, 0)).collect_vec();
    let (mut weakest, mut next) = (LINKED, 0);
    while outside.len() > 1 && weakest > 0 {
        let (added, _) = outside.swap_remove(next);
        let mut strongest = 0;
        for (at, (device, step)) in outside.iter_mut().enumerate() {
            let is_linked = graph.lanes(added, *device) > 0;
            *step = if is_linked { LINKED } else { graph.closeness(added, *device).max(*step) };
            if *step >= strongest {
                (strongest, next) = (*step, at);
            }
        }
        weakest = weakest.min(strongest);
    }
    weakest
}
