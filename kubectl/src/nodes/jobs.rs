//! Works out from a node's labels how many jobs of linked cards could start on it. No I/O.
//!
//! The labels describe only the best free set of each size, so the answer is often a range.

use std::{fmt, iter::Sum};

use serde::Serialize;

use super::row::Row;

/// There is a label for the width of each size up to this one.
const LABELLED: usize = 8;

/// Bounds the number of jobs of one size that could start together, each on cards that links connect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Jobs {
    pub at_least: usize,
    pub at_most: usize,
}

impl Jobs {
    pub fn on(row: &Row, size: usize) -> Self {
        let free = row.free.unwrap_or(0);
        let Some(&width) = row.free_widths.get(&size) else {
            // A label is missing if the node has too few cards, or if its links are unknown.
            return Self { at_least: 0, at_most: free / size };
        };
        // On a node that offers only tiles, the widths are those of tiles.
        if width == 0 || free < size || row.group_size.is_some_and(|cards| cards < size) {
            return Self::default();
        }
        let connected =
            (size..=LABELLED).take_while(|size| row.free_widths.get(size) > Some(&0)).last().unwrap_or(size);
        let largest_group = if connected < LABELLED { connected } else { free };
        // Each free card has links to this many others. The label is for the card with the fewest lanes, unless that
        // one has a fault.
        let lanes = row.free_lanes_lost.filter(|_| row.degraded == Some(false)).unwrap_or(0);
        let neighbours = lanes.div_ceil(row.free_widths.get(&2).copied().unwrap_or(0).max(1));

        // A path through a group can be cut into jobs. Any group has one through a card and as many more as it has
        // neighbours. The largest has one through twice as many more, if it is that large.
        let in_largest = (connected.min(2 * neighbours + 1).max(size)) / size;
        let in_others = (free.div_ceil(largest_group) - 1) * ((neighbours + 1) / size);
        let at_most = free / size;
        let in_mesh = row.free_mesh_size.unwrap_or(0) / size;
        Self { at_least: (in_largest.max(in_mesh) + in_others).min(at_most), at_most }
    }
}

impl Sum for Jobs {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            at_least: a.at_least + b.at_least,
            at_most: a.at_most + b.at_most,
        })
    }
}

impl fmt::Display for Jobs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self { at_least, at_most } if at_least == at_most => write!(f, "{at_least}"),
            Self { at_least, at_most } => write!(f, "{at_least} to {at_most}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use linkmap::{
        labels::{facts, free::FreePicks},
        model::{DeviceInfo, Graph, Link, Topology},
        pick::mesh,
    };
    use serde_json::json;

    use super::{super::row::Node, *};

    fn wired(cards: usize, mut lanes: impl FnMut(usize, usize) -> u32) -> Topology {
        let links = (0..cards)
            .tuple_combinations()
            .map(|(a, b)| Link::new(a.to_string(), b.to_string(), lanes(a, b)));
        let devices = (0..cards).map(|card| DeviceInfo::new(card.to_string())).collect();
        Topology { devices, links: links.collect(), degraded: false }
    }

    /// Returns the bounds that follow from the labels that the real code makes.
    fn by_labels(topology: &Topology, free: &[usize], size: usize) -> Jobs {
        let graph = Graph::new(topology);
        let mut of_plugin = FreePicks::new(&graph, free, false).facts(free.len(), graph.size());
        of_plugin.push(("free-mesh-size".into(), mesh::largest(&graph, free).size as u64));
        let of_plugin = of_plugin.iter().map(|(name, value)| facts::label("file", name, value).unwrap());
        let labels = facts::labels("file", topology).unwrap().into_iter().chain(of_plugin);
        let labels: serde_json::Map<_, _> =
            labels.map(|label| (label.key().into(), label.value().into())).collect();
        let node: Node = serde_json::from_value(json!({"metadata": {"labels": labels}})).unwrap();
        Jobs::on(&node.rows()[0], size)
    }

    fn by_brute_force(graph: &Graph, free: &[usize], size: usize) -> usize {
        let Some((&first, rest)) = free.split_first() else { return 0 };
        let sets = rest.iter().copied().combinations(size - 1).map(|others| [vec![first], others].concat());
        let with = |set: Vec<usize>| {
            1 + by_brute_force(
                graph,
                &rest.iter().copied().filter(|card| !set.contains(card)).collect_vec(),
                size,
            )
        };
        sets.filter(|set| graph.is_connected(set))
            .map(with)
            .fold(by_brute_force(graph, rest, size), usize::max)
    }

    #[test]
    fn idle_meshes_and_pairs_give_exact_numbers() {
        let all = (0..8).collect_vec();
        for (mesh, jobs) in
            [(1, ["0", "0", "0"]), (2, ["4", "0", "0"]), (4, ["4", "2", "0"]), (8, ["4", "2", "1"])]
        {
            let topology = wired(8, |a, b| 12 * u32::from(a / mesh == b / mesh));
            assert_eq!([2, 4, 8].map(|size| by_labels(&topology, &all, size).to_string()), jobs);
        }
        assert_eq!(
            by_labels(&wired(8, |a, b| u32::from(a / 2 == b / 2)), &all[1..], 2).to_string(),
            "1 to 3"
        );
    }

    #[test]
    fn the_true_number_is_always_within_the_bounds() {
        let mut rng = fastrand::Rng::with_seed(33);
        for _ in 0..3000 {
            let (cards, group, density, widest) =
                (rng.usize(1..=10), rng.usize(2..=10), rng.u8(2..=10), rng.u32(1..4));
            let mut topology = wired(cards, |a, b| {
                u32::from(a / group == b / group && rng.u8(..10) < density) * rng.u32(1..=widest)
            });
            let is_switched = rng.u8(..5) == 0;
            for device in &mut topology.devices {
                (device.switched, device.degraded) = (is_switched, rng.u8(..30) == 0);
            }
            let free = (0..cards).filter(|_| rng.u8(..6) > 0).collect_vec();
            for size in [2, 4, 8] {
                let Jobs { at_least, at_most } = by_labels(&topology, &free, size);
                let truth = by_brute_force(&Graph::new(&topology), &free, size);
                assert!(
                    (at_least..=at_most).contains(&truth),
                    "{at_least} to {at_most} of {size}: {free:?} {topology:?}"
                );
            }
        }
    }
}
