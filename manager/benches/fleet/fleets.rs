//! Describes how the nodes of each simulated fleet are wired.

use itertools::Itertools;
use serde_json::json;

use crate::{CARDS, GPU};

/// A fleet of nodes with eight cards each.
pub struct Fleet {
    pub name: &'static str,
    /// Gives the lanes between two cards of a node, the lower card first.
    lanes: fn(usize, usize, usize) -> u32,
}

pub const FLEETS: [Fleet; 2] =
    [Fleet { name: "Mixed nodes", lanes: mixed }, Fleet { name: "Partial meshes", lanes: cube_meshes }];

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
    /// Returns a node's annotation.
    pub fn annotation(&self, node: usize) -> String {
        let links = (0..CARDS).tuple_combinations().map(|(a, b)| (a, b, (self.lanes)(node, a, b)));
        let links = links.filter(|link| link.2 > 0).collect_vec();
        let cards = (0..CARDS)
            .map(|card| json!({"id": card.to_string(), "numa": card / 4, "units": 1}))
            .collect_vec();
        json!({"version": 1, "resources": [{"name": GPU, "policy": "spread", "cards": cards, "links": links}]})
            .to_string()
    }
}
