//! Derives the labels that say what a pod would get of the free cards, by which the stock scheduler ranks nodes.

use std::collections::BTreeMap;

use itertools::chain;
use serde::{Deserialize, Serialize};

use crate::{
    model::Graph,
    pick::{Request, lanes_lost, pick, rate},
};

/// There is a `free-width-N` for each of these sizes. The chart's policy has the same list.
const SIZES: [usize; 8] = [2, 3, 4, 5, 6, 7, 8, 16];

const WIDTH: &str = "free-width-";
const LANES_LOST: &str = "free-lanes-lost";

/// Lists how the names of the facts start that depend on the links.
pub const OF_LINKS: [&str; 2] = [WIDTH, LANES_LOST];

/// Describes the picks that can be made of the free devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FreePicks {
    /// Maps a size to the width of that pick, which is 0 if too few devices are free.
    widths: BTreeMap<usize, u64>,
    /// Counts the lanes that a pick of one takes from the other free devices. It is missing if none is free.
    lanes_lost: Option<u64>,
}

impl FreePicks {
    pub fn new(graph: &Graph, free: &[usize], require_links: bool) -> Self {
        let pick = |size| {
            (size <= free.len())
                .then(|| pick(graph, Request { free, must_include: &[], size, require_links }))
        };
        let sizes = SIZES.into_iter().filter(|&size| size <= graph.size());
        Self {
            widths: sizes.map(|size| (size, pick(size).map_or(0, |set| rate(graph, &set).width))).collect(),
            lanes_lost: pick(1).map(|single| lanes_lost(graph, single[0], free)),
        }
    }

    /// Keeps the better of each figure, for two resources. A pod's cards come from only one.
    pub fn best(mut self, other: Self) -> Self {
        for (size, width) in other.widths {
            self.widths.entry(size).and_modify(|own| *own = width.max(*own)).or_insert(width);
        }
        Self { lanes_lost: chain(self.lanes_lost, other.lanes_lost).min(), ..self }
    }

    /// Lists the name and value of each fact, given how many cards are `free` of the `total`.
    pub fn facts(&self, free: usize, total: usize) -> Vec<(String, u64)> {
        let counts = [("free-count", free), ("free-percent", 100 * free / total.max(1))];
        let widths = self.widths.iter().map(|(size, &width)| (format!("{WIDTH}{size}"), width));
        let lanes_lost = self.lanes_lost.map(|lanes| (LANES_LOST.into(), lanes));
        chain!(counts.map(|(name, count)| (name.into(), count as u64)), lanes_lost, widths).collect()
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::testing::{fixture, graph_of, random_topology, topology_of};

    fn summary(graph: &Graph, free: &[usize]) -> String {
        let facts = FreePicks::new(graph, free, false).facts(free.len(), graph.size());
        facts.iter().map(|(name, value)| format!("{}={value}", name.trim_start_matches("free-"))).join(" ")
    }

    #[test]
    fn the_facts_follow_the_free_cards_up_to_the_nodes_size() {
        let pairs = fixture("bridged-pairs");
        assert_eq!(
            summary(&pairs, &[0, 1, 2, 3]),
            "count=4 percent=100 lanes-lost=4 width-2=24 width-3=0 width-4=0"
        );
        assert_eq!(
            summary(&pairs, &[0, 1, 3]),
            "count=3 percent=75 lanes-lost=0 width-2=4 width-3=0 width-4=0"
        );
        assert_eq!(summary(&pairs, &[]), "count=0 percent=0 width-2=0 width-3=0 width-4=0");
        assert_eq!(summary(&graph_of(1, |_, _| 0), &[0]), "count=1 percent=100 lanes-lost=0");
        let large = summary(&graph_of(17, |_, _| 1), &(1..17).collect_vec());
        assert!(large.ends_with("width-7=6 width-8=7 width-16=15"), "{large}");
    }

    #[test]
    fn the_lanes_to_a_switch_count_once() {
        let mut switched = topology_of(4, |_, _| 18);
        switched.devices.iter_mut().for_each(|device| device.switched = true);
        let graph = Graph::new(&switched);
        assert_eq!(
            summary(&graph, &[0, 1, 2]),
            "count=3 percent=75 lanes-lost=18 width-2=18 width-3=18 width-4=0"
        );
        assert_eq!(summary(&graph, &[2]), "count=1 percent=25 lanes-lost=0 width-2=0 width-3=0 width-4=0");
    }

    #[test]
    fn each_width_is_that_of_the_widest_free_set() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..200 {
            let graph = Graph::new(&random_topology(&mut rng, 8));
            let free = (0..8).filter(|_| rng.u8(..4) > 0).collect_vec();
            for (size, width) in FreePicks::new(&graph, &free, rng.bool()).widths {
                let sets = free.iter().copied().combinations(size);
                assert_eq!(width, sets.map(|set| rate(&graph, &set).width).max().unwrap_or(0));
            }
        }
    }
}
