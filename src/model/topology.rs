//! Describes a node's devices and the links between them, as the labels, the picker and the topology file see
//! them.

pub mod file;
pub mod matrix;

use std::ops::Not;

use serde::{Deserialize, Deserializer, Serialize};

use super::pci::Address;

pub const MAX_DEVICES: usize = 256;
pub const MAX_LANES: u32 = 1_000_000;
/// A first PCIe ancestor whose name starts with this stands for a NUMA node whose number is unknown.
pub const NUMA_GROUP: &str = "numa-group";

/// A node's devices and the links between them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    pub devices: Vec<DeviceInfo>,
    /// Lists at most one link for each pair of devices.
    pub links: Vec<Link>,
    /// Is true for a fault that the source cannot pin on a listed device.
    pub degraded: bool,
}

/// The facts about one device. These are also its keys in a topology file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci: Option<Address>,
    #[serde(default, deserialize_with = "numa_node", skip_serializing_if = "Option::is_none")]
    pub numa: Option<u32>,
    /// Lists its PCIe ancestors, from the root down.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pcie: Vec<String>,
    /// Names its nearest RDMA devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rdma: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tiles: Option<u32>,
    /// Counts its healthy partitions, if it is a card that is set up for them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partitions: Option<u32>,
    /// The id of its card, if it is a partition. A topology file lists whole cards, and so lacks this.
    #[serde(skip)]
    pub partition_of: Option<String>,
    /// Names its card, if it is one of that card's several tiles.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tile_of: Option<String>,
    /// Is true if its links go through a switch, so that they all share the same lanes.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub switched: bool,
    /// Is true if it may have links that are not listed, so that a missing one is no fault.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub unknown_links: bool,
    /// Counts its lanes to a switch, if its driver shows them. A topology file has only those between cards.
    #[serde(skip)]
    pub switch_lanes: Option<u32>,
    #[serde(default = "yes")]
    pub healthy: bool,
    /// Is true if it is still usable, but has a fault that may slow a job or harm its results.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub degraded: bool,
    /// Is true if it is degraded for its links alone, which a job of one card does not use.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub link_fault_only: bool,
    /// Says why it is unhealthy or degraded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
}

/// Says what is wrong with a device that is still usable, from the least to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Degradation {
    None,
    /// Only its links are at fault.
    Links,
    /// The card itself is at fault, as with uncorrectable errors.
    Card,
}

/// Joins two devices, by their ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub a: String,
    pub b: String,
    #[serde(default = "one")]
    pub lanes: u32,
    /// Lists the links between tiles that make up `lanes`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tiles: Vec<TileLink>,
}

/// Joins a tile of one card to a tile of another, by their indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TileLink {
    pub a: u32,
    pub b: u32,
    #[serde(default = "one")]
    pub lanes: u32,
}

impl Topology {
    pub fn is_degraded(&self) -> bool {
        self.degraded || self.devices.iter().any(|device| device.degraded || !device.healthy)
    }

    pub fn position(&self, id: &str) -> Option<usize> {
        self.devices.iter().position(|device| device.id == id)
    }
}

impl DeviceInfo {
    /// Describes a healthy device of which nothing else is known. By `default` it is not healthy.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), healthy: true, ..Self::default() }
    }

    /// Names what is wrong with it, if anything.
    pub fn fault(&self) -> Option<&'static str> {
        if self.healthy { self.degraded.then_some("degraded") } else { Some("unhealthy") }
    }

    pub fn degradation(&self) -> Degradation {
        match (self.degraded, self.link_fault_only) {
            (false, _) => Degradation::None,
            (true, true) => Degradation::Links,
            (true, false) => Degradation::Card,
        }
    }

    pub fn set_degradation(&mut self, degradation: Degradation) {
        self.degraded = degradation != Degradation::None;
        self.link_fault_only = degradation == Degradation::Links;
    }

    /// Words a warning if it is degraded and still usable, and the reason is known.
    pub fn degradation_warning(&self) -> Option<String> {
        let reason = self.reason.as_ref().filter(|_| self.healthy && self.degraded)?;
        Some(format!("{} is degraded: {reason}", self.id))
    }

    /// Counts its lanes to a switch, if it is on one. Without its driver's word, those are the most of its `links`.
    pub fn lanes_to_switch(&self, links: impl Iterator<Item = u32>) -> Option<u32> {
        self.switch_lanes.or_else(|| links.max().filter(|_| self.switched))
    }

    /// Marks it as unhealthy. If it is already, the earlier reason stays.
    pub fn fail(&mut self, reason: impl Into<String>) {
        if std::mem::take(&mut self.healthy) {
            self.reason = Some(reason.into());
        }
    }

    /// Keeps the earlier answer to each query that failed now, since a failed query must change nothing.
    pub fn fill_gaps(&mut self, earlier: &Self) {
        self.model = self.model.take().or_else(|| earlier.model.clone());
        self.memory_mib = self.memory_mib.or(earlier.memory_mib);
        self.pci = self.pci.or(earlier.pci);
        self.numa = self.numa.or(earlier.numa);
    }
}

impl Link {
    pub fn new(a: impl Into<String>, b: impl Into<String>, lanes: u32) -> Self {
        Self { a: a.into(), b: b.into(), lanes, tiles: Vec::new() }
    }

    /// Returns the id of the device that it joins to this one, if it has an end there.
    pub fn other_end(&self, id: &str) -> Option<&String> {
        if self.a == id { Some(&self.b) } else { (self.b == id).then_some(&self.a) }
    }
}

/// Words a number of lanes.
pub fn count_lanes(lanes: u64) -> String {
    format!("{lanes} lane{}", if lanes == 1 { "" } else { "s" })
}

/// Reads a NUMA node. People copy it from sysfs, where -1 means unknown.
fn numa_node<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    Ok(Option::<i32>::deserialize(input)?.and_then(|node| node.try_into().ok()))
}

fn yes() -> bool {
    true
}

fn one() -> u32 {
    1
}
