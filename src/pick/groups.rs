//! Works out the picker's answers ahead of any request, for a scheduler that cannot ask for them.
//!
//! Kubernetes' scheduler gives a claim the first devices of a list that have one value of an attribute. So the free
//! devices are divided into linked groups of each size, and listed so that the best group of each size comes first.
//!
//! Two other designs fall short. Fixed ids for pairs or meshes cannot describe a cube mesh, or a switch with a dead
//! link. One DRA device for each possible set, over shared counters, needs a feature gate, and removing it while it is
//! allocated also frees its cards.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{Rating, Request, pick, rate, rating::is_degraded};
use crate::model::{Degradation, Graph};

/// Lists the sizes of group above one. A device may have only 32 attributes, and each size takes three.
pub const SIZES: [usize; 8] = [2, 3, 4, 5, 6, 7, 8, 16];
/// The order looks at the rating of at most this many first devices. Claims for more are rare, and need a group.
const MAX_RATED: usize = 8;

/// Devices that links connect.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub devices: Vec<usize>,
    pub rating: Rating,
}

impl Group {
    fn new(graph: &Graph, devices: Vec<usize>) -> Self {
        Self { rating: rate(graph, &devices), devices }
    }
}

/// The groups among some free devices, and the order in which to list those devices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grouping {
    /// Lists the groups by size, and those of one size from the best down. Two of one size have no device in common.
    pub groups: Vec<Group>,
    pub order: Vec<usize>,
}

impl Grouping {
    /// Divides these devices, which must be distinct and in ascending order.
    pub fn new(graph: &Graph, free: &[usize]) -> Self {
        let by_size = SIZES.map(|size| groups_of_size(graph, free, size));
        let order = order(graph, free, &by_size);
        let singles = singles(graph, free, &order).map(|device| Group::new(graph, vec![device]));
        let larger = by_size.into_iter().flat_map(|groups| without_worse_first(groups, &order));
        Self { groups: singles.chain(larger).collect(), order }
    }
}

/// Picks linked devices, sets them aside, and picks again.
fn groups_of_size(graph: &Graph, free: &[usize], size: usize) -> Vec<Group> {
    let mut left = free.to_vec();
    let mut groups = Vec::new();
    while !graph.is_flat() && graph.groups(&left).iter().any(|connected| connected.len() >= size) {
        let devices = pick(graph, Request { free: &left, size, require_links: true, ..Request::default() });
        if !graph.is_connected(&devices) {
            break;
        }
        left.retain(|device| !devices.contains(device));
        groups.push(Group::new(graph, devices));
    }
    groups
}

/// Drops the groups that a claim would get in place of a better one. No one order suits every size: the best pair
/// may be in a mesh with a dead link, while the best four are not. A dropped group returns once the better is taken.
fn without_worse_first(mut groups: Vec<Group>, order: &[usize]) -> Vec<Group> {
    let place = |group: &Group| order.iter().position(|device| group.devices.contains(device));
    if let Some((best, best_place)) = groups.first().map(|best| (best.rating, place(best))) {
        groups.retain(|group| group.rating >= best || place(group) > best_place);
    }
    groups
}

/// Lists the sound devices, if there are any, whose loss costs the fewest lanes, from the picker's own choice on.
fn singles(graph: &Graph, free: &[usize], order: &[usize]) -> impl Iterator<Item = usize> {
    let best = pick(graph, Request { free, size: 1, ..Request::default() });
    let from_best = order.iter().copied().skip_while(|device| !best.contains(device));
    let lanes_lost = |device: usize| sum_to(free, |other| graph.lanes(device, other));
    from_best.min_set_by_key(|&device| (is_degraded(graph, device, false), lanes_lost(device))).into_iter()
}

/// Orders the devices for claims with a group, which get that of the first device to have one, and for claims
/// without, which get the first few devices.
fn order(graph: &Graph, free: &[usize], by_size: &[Vec<Group>]) -> Vec<usize> {
    if graph.is_flat() {
        return free.iter().copied().sorted_by_key(|&device| graph.degradation(device)).collect();
    }
    let closest_pair = pick(graph, Request { free, size: 2, ..Request::default() });
    let mut left = free.to_vec();
    let mut order = Vec::new();
    // This holds the groups of each size that no device so far has a group of.
    let mut open = by_size.iter().filter(|groups| !groups.is_empty()).collect_vec();
    let pairs = &by_size[0];
    while !left.is_empty() {
        let lanes_added = |device: usize| sum_to(&order, |other| graph.lanes(device, other));
        let is_linked = |device: &usize| lanes_added(*device) > 0;
        let is_sound = |device: &usize| graph.degradation(*device) == Degradation::None;
        // Once a claim's devices cannot be connected, a degraded one adds no width.
        let can_stay_connected = order.is_empty() || left.iter().any(is_linked) && graph.is_connected(&order);
        let takes_only_sound = !can_stay_connected && left.iter().any(is_sound);
        let pool = left.iter().copied().filter(|device| !takes_only_sound || is_sound(device)).collect_vec();

        let mut candidates = pool.iter().copied().filter(is_linked).collect_vec();
        if candidates.is_empty() {
            let next_pair = pairs.iter().find(|pair| pair.devices.iter().all(|device| pool.contains(device)));
            let next_pair = next_pair.map(|pair| &pair.devices);
            candidates = next_pair.or(order.is_empty().then_some(&closest_pair)).unwrap_or(&pool).clone();
        }
        let gain = |&device: &usize| {
            let rating = (order.len() < MAX_RATED).then(|| rate(graph, &[&order[..], &[device]].concat()));
            (rating, Reverse(graph.degradation(device)), lanes_added(device))
        };
        let candidates = candidates.into_iter().max_set_by_key(gain);
        let rank = |&device: &usize| {
            let misses = open.iter().map(|groups| miss(groups, device)).collect_vec();
            (misses, Reverse(sum_to(&order, |other| graph.closeness(device, other))))
        };
        let Some(next) = candidates.into_iter().min_by_key(rank) else { break };
        open.retain(|groups| groups.iter().all(|group| !group.devices.contains(&next)));
        left.retain(|&device| device != next);
        order.push(next);
    }
    order
}

/// Says how far a claim would miss the best of these groups if `device` came first: by its rating, and by places.
fn miss(groups: &[Group], device: usize) -> (Reverse<Rating>, usize) {
    let found = groups.iter().find_position(|group| group.devices.contains(&device));
    found.map_or((Reverse(groups[0].rating), 0), |(place, group)| (Reverse(group.rating), place))
}

fn sum_to(devices: &[usize], measure: impl Fn(usize) -> u32) -> u64 {
    devices.iter().map(|&device| u64::from(measure(device))).sum()
}

#[cfg(test)]
mod tests;
