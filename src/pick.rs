//! Chooses the best-linked set of free devices. docs/scheduling.md gives the objective.

mod bounded;
mod bridge;
mod candidate;
mod exact;
pub mod groups;
pub mod mesh;
pub mod numbering;
mod objective;
mod partitions;
mod rating;
pub mod share;
mod width;

use itertools::Itertools;

pub use self::{
    bridge::bridge,
    rating::{Rating, lanes_lost, rate},
};
use self::{candidate::Candidate, objective::Best, rating::is_degraded};
use crate::model::{Degradation, Graph};

/// Describes the pick that is wanted. Devices are positions in the graph, and their order and repeats play no
/// part.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    pub free: &'a [usize],
    /// Lists the devices that the pick must have. They count as free, and towards the size.
    pub must_include: &'a [usize],
    pub size: usize,
    /// Ranks a connected set above all others. That matters for partitions and tiles, where width does not come first.
    pub require_links: bool,
}

impl Request<'_> {
    /// Returns the free devices and those to include, both ascending, and how many others the pick is to have.
    fn in_order(&self, graph: &Graph) -> (Vec<usize>, Vec<usize>, usize) {
        let ordered = |devices: &mut dyn Iterator<Item = &usize>| {
            devices.copied().filter(|&device| device < graph.size()).sorted_unstable().dedup().collect_vec()
        };
        let must_include = ordered(&mut self.must_include.iter());
        let free = ordered(&mut self.free.iter().chain(self.must_include));
        let wanted = self.size.min(free.len()).saturating_sub(must_include.len());
        (free, must_include, wanted)
    }
}

/// Returns the chosen devices in ascending order: all of `must_include`, and no more than are free.
pub fn pick(graph: &Graph, request: Request) -> Vec<usize> {
    if !graph.has_partitions() {
        return pick_devices(graph, request);
    }
    let on_fewest_cards = partitions::pick(graph, request);
    let has_large_group =
        || graph.groups(&request.in_order(graph).0).iter().any(|group| group.len() >= request.size);
    if !request.require_links || graph.is_connected(&on_fewest_cards) || !has_large_group() {
        return on_fewest_cards;
    }
    // Links may connect a set on more cards.
    Some(pick_devices(graph, request)).filter(|set| graph.is_connected(set)).unwrap_or(on_fewest_cards)
}

/// Rates the pick of `size` devices that an idle node would give, whose `offered` devices are then all free.
pub fn rate_idle(graph: &Graph, offered: &[usize], size: usize, require_links: bool) -> Rating {
    rate(graph, &pick(graph, Request { free: offered, must_include: &[], size, require_links }))
}

/// Picks device by device, where `partitions::pick` goes card by card.
fn pick_devices(graph: &Graph, request: Request) -> Vec<usize> {
    let (free, must_include, wanted) = request.in_order(graph);
    let (fixed, mut optional): (Vec<_>, Vec<_>) =
        (0..free.len()).partition(|&at| must_include.binary_search(&free[at]).is_ok());
    let degradation = |&at: &usize| graph.degradation(free[at]);
    if graph.is_flat() || wanted == 0 || wanted == optional.len() {
        // This is the order in which the objective takes devices that only their faults tell apart.
        let uses_links = fixed.len() + wanted > 1;
        optional.sort_by_key(|at| {
            (is_degraded(graph, free[*at], uses_links), degradation(at) != Degradation::Links)
        });
        return fixed.iter().chain(&optional[..wanted]).map(|&at| free[at]).sorted_unstable().collect();
    }

    let mut candidate = Candidate::new(graph, &free);
    fixed.iter().for_each(|&device| candidate.toggle(device));
    let mut best = Best::new(request.require_links, None);
    if exact::is_affordable(free.len(), optional.len(), wanted) {
        exact::search(&mut candidate, &optional, wanted, &mut best);
    } else {
        bounded::search(&mut candidate, &optional, wanted, &mut best);
        let sound = optional.iter().copied().filter(|at| degradation(at) == Degradation::None).collect_vec();
        if (wanted..optional.len()).contains(&sound.len()) {
            bounded::search(&mut candidate, &sound, wanted, &mut best);
        }
        if !best.is_connected() {
            for seed in connected_seeds(graph, &free, &must_include, fixed.len() + wanted) {
                let seed = seed.iter().filter_map(|device| free.binary_search(device).ok()).collect_vec();
                bounded::search_from(&mut candidate, &optional, &seed, wanted, &mut best);
            }
        }
        bounded::improve(&mut candidate, &optional, &mut best);
    }
    best.members().map(|at| free[at]).collect()
}

/// Returns, for each group that has a connected set of `size`, the devices from which one can be grown link by link.
fn connected_seeds(graph: &Graph, free: &[usize], must_include: &[usize], size: usize) -> Vec<Vec<usize>> {
    let seed = |group: Vec<usize>| match must_include.first() {
        None => Some(vec![group[0]]),
        Some(first) if group.contains(first) => {
            bridge(graph, must_include, &group).filter(|bridge| must_include.len() + bridge.len() <= size)
        }
        Some(_) => None,
    };
    graph.groups(free).into_iter().filter(|group| group.len() >= size).filter_map(seed).collect()
}

#[cfg(test)]
mod tests;
