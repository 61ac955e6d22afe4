//! Describes how the nodes of each simulated fleet are wired.

use itertools::Itertools;
use linkmap::model::Graph;
use linkmap_k8s::node_annotation;
use serde_json::json;

use crate::{CARDS, GPU, NODES};

/// A fleet of nodes with eight cards each.
pub struct Fleet {
    pub name: &'static str,
    /// Gives the lanes between two cards of a node, the lower card first.
    lanes: fn(usize, usize, usize) -> u32,
    is_switched: fn(usize) -> bool,
}

pub const FLEETS: [Fleet; 2] = [
    Fleet { name: "Mixed nodes", lanes: mixed, is_switched: |_| false },
    Fleet { name: "Partial meshes", lanes: cube_meshes, is_switched: |_| false },
];

/// Each card has 18 lanes to a switch, as on an HGX H100.
pub const SWITCHED: Fleet = Fleet { name: "Switched nodes", lanes: |_, _, _| 18, is_switched: |_| true };

/// Every other node has bridged pairs of 12 lanes in place of the switch.
pub const SWITCHED_AND_PAIRS: Fleet = Fleet {
    name: "Switches and pairs",
    lanes: |node, a, b| if node % 2 == 0 { 18 } else { 12 * u32::from(a / 2 == b / 2) },
    is_switched: |node| node % 2 == 0,
};

/// Wires Max 1100 cards. Four in ten nodes have bridged pairs, four have two meshes of four, one has those meshes with
/// a dead link each, and one has no bridges.
fn mixed(node: usize, a: usize, b: usize) -> u32 {
    match node % 10 {
        0..4 => 24 * u32::from(a / 2 == b / 2),
        4..8 => 8 * u32::from(a / 4 == b / 4),
        8 => 8 * u32::from(a / 4 == b / 4 && (a % 4, b % 4) != (0, 1)),
        _ => 0,
    }
}

/// Wires each node as a DGX-1 with V100 cards. One in ten has lost the link between two cards.
fn cube_meshes(node: usize, a: usize, b: usize) -> u32 {
    match (a % 4, b % 4) {
        _ if node % 10 == 9 && (a, b) == (2, 3) => 0,
        (0, 3) | (1, 2) | (2, 3) if a / 4 == b / 4 => 2,
        (0, 0) | (1, 1) => 2,
        (a_in_four, b_in_four) => u32::from(a / 4 == b / 4 || a_in_four == b_in_four),
    }
}

impl Fleet {
    pub fn graphs(&self) -> Vec<Graph> {
        (0..NODES)
            .map(|node| node_annotation::decode(&self.annotation(node)).unwrap().resources.remove(0).1)
            .collect()
    }

    /// Returns a node's annotation.
    pub fn annotation(&self, node: usize) -> String {
        let links = (0..CARDS).tuple_combinations().map(|(a, b)| (a, b, (self.lanes)(node, a, b)));
        let links = links.filter(|link| link.2 > 0).collect_vec();
        let cards = (0..CARDS)
            .map(|card| json!({"id": card.to_string(), "numa": card / 4, "units": 1, "switched": (self.is_switched)(node)}))
            .collect_vec();
        json!({"version": 1, "resources": [{"name": GPU, "policy": "spread", "cards": cards, "links": links}]})
            .to_string()
    }
}
