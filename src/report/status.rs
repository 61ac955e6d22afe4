//! Defines what `status` says of a node, and words it. `status --json` prints these types, so keys may only be added.

use std::ops::Not;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::printable;
use crate::model::{Address, DeviceInfo, Link, Topology, count_lanes};

/// This is the warning of a status that cannot name its pods.
pub const WITHOUT_PODS: &str =
    "without API access, pods are given by UID, and the kubelet's checkpoint may list pods that have ended";

/// Says who holds what on a node.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub cards: Vec<Card>,
    /// Is true if the API server has said which pods are alive, and what they are called.
    pub knows_pods: bool,
    pub warnings: Vec<String>,
}

/// Describes one device of a resource.
#[derive(Debug, Serialize, Deserialize)]
pub struct Card {
    pub id: String,
    pub resource: String,
    pub source: String,
    pub model: Option<String>,
    /// The id of its card, if it is a partition.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_of: Option<String>,
    /// The id of its card, if it is one of several tiles.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tile_of: Option<String>,
    pub pci: Option<Address>,
    pub numa: Option<u32>,
    pub pcie: Vec<String>,
    /// Names its nearest RDMA devices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rdma: Vec<String>,
    pub health: Health,
    /// Says why it is not healthy.
    pub reason: Option<String>,
    /// Is true if it is degraded for its links alone.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub link_fault_only: bool,
    pub cordoned: bool,
    #[serde(default)]
    pub cordon: Option<CordonStatus>,
    /// Is true if another plugin hands it out, under `api: none`.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub followed: bool,
    pub links: Vec<LinkStatus>,
    /// Is true if its links go through a switch.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub switched: bool,
    /// Counts its lanes to that switch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch_lanes: Option<u32>,
    pub shares: Shares,
    pub holders: Vec<HolderStatus>,
    /// Lists the virtual functions that are handed out in its place, under `share.sriov`.
    pub functions: Vec<FunctionStatus>,
}

/// Says why a card is cordoned, and since when.
#[derive(Debug, Serialize, Deserialize)]
pub struct CordonStatus {
    pub reason: Option<String>,
    pub since: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FunctionStatus {
    pub id: String,
    pub pci: Option<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Healthy,
    Degraded,
    Unhealthy,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    pub card: String,
    pub lanes: u32,
}

/// Counts a card's units. A card that is not shared has one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Shares {
    pub total: u32,
    pub used: u32,
    /// Counts those that a new pod could get.
    pub free: u32,
    pub unit_mib: Option<u64>,
}

/// Describes a container that holds some of a card.
#[derive(Debug, Serialize, Deserialize)]
pub struct HolderStatus {
    pub pod_uid: String,
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub container: Option<String>,
    pub claim: Option<String>,
    pub shares: u32,
    /// Lists the ids of the virtual functions that it has.
    pub functions: Vec<String>,
}

/// Returns the devices and links of these cards, whose ids must differ.
pub fn topology(cards: &[&Card]) -> Topology {
    let device = |card: &&Card| DeviceInfo {
        model: card.model.clone(),
        pci: card.pci,
        numa: card.numa,
        pcie: card.pcie.clone(),
        partition_of: card.partition_of.clone(),
        tile_of: card.tile_of.clone(),
        switched: card.switched,
        healthy: card.health != Health::Unhealthy,
        degraded: card.health == Health::Degraded,
        link_fault_only: card.link_fault_only,
        ..DeviceInfo::new(&card.id)
    };
    let links = cards
        .iter()
        .flat_map(|card| card.links.iter().map(|link| Link::new(&card.id, &link.card, link.lanes)));
    Topology {
        devices: cards.iter().map(device).collect(),
        links: links.filter(|link| link.a < link.b).collect(),
        degraded: false,
    }
}

impl Status {
    pub fn to_text(&self) -> String {
        let mut lines = Vec::new();
        for cards in self.cards.chunk_by(|a, b| a.resource == b.resource) {
            let unit =
                cards[0].shares.unit_mib.map(|mib| format!(" (in units of {mib} MiB)")).unwrap_or_default();
            let followed = if cards[0].followed { " (handed out by another plugin)" } else { "" };
            lines.push(format!("{}{unit}{followed}", cards[0].resource));
            for card in cards {
                lines.push(format!("  {}", summary(card, cards)));
                let health = if card.health == Health::Healthy { "fault" } else { "reason" };
                lines.extend(card.reason.iter().map(|reason| format!("    {health}: {reason}")));
                lines.extend(card.cordon.iter().map(|cordon| format!("    cordoned {}", cordon.describe())));
                lines.extend(
                    card.holders.iter().map(|holder| format!("    {}", held_by(holder, &card.shares))),
                );
            }
        }
        if self.cards.is_empty() {
            lines.push("nothing is offered".into());
        }
        lines.extend(self.warnings.iter().map(|warning| format!("note: {warning}")));
        lines.iter().map(|line| printable(line) + "\n").collect()
    }
}

impl CordonStatus {
    /// Says since when it has been in force, and why.
    pub fn describe(&self) -> String {
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}"));
        format!("since {}{}", self.since, reason.unwrap_or_default())
    }
}

impl HolderStatus {
    /// Returns its pod's namespace and name, or else the UID.
    pub fn pod_name(&self) -> String {
        match (&self.namespace, &self.pod) {
            (Some(namespace), Some(name)) => format!("{namespace}/{name}"),
            _ => self.pod_uid.clone(),
        }
    }
}

/// Words one device's line. A partition has the links of its card, so these are given between cards.
fn summary(card: &Card, all: &[Card]) -> String {
    let health = format!("{:?}{}", card.health, if card.cordoned { ", cordoned" } else { "" }).to_lowercase();
    let peers = card.links.iter().map(|link| {
        let peer =
            all.iter().find(|other| other.id == link.card).and_then(|other| other.partition_of.as_ref());
        (link.lanes, peer.unwrap_or(&link.card))
    });
    let peers = peers.filter(|(_, peer)| Some(*peer) != card.partition_of.as_ref()).unique();
    let by_width = peers.into_group_map().into_iter().sorted().rev();
    let mut links =
        by_width.map(|(lanes, peers)| format!("{} to {}", count_lanes(lanes.into()), peers.iter().join(",")));
    let to_switch = card.switch_lanes.map(|lanes| format!("{} to the switch", count_lanes(lanes.into())));
    let fields = [
        Some(card.id.clone()),
        card.partition_of.as_ref().map(|whole| format!("partition of {whole}")),
        card.pci.map(String::from).filter(|address| Some(address) != card.partition_of.as_ref()),
        Some(health),
        Some(format!("{} used, {} free", card.shares.used, card.shares.free)),
        to_switch.or(Some(links.join("; ")).filter(|links| !links.is_empty())),
        (!card.rdma.is_empty()).then(|| format!("near {}", card.rdma.join(","))),
    ];
    fields.iter().flatten().join("  ")
}

fn held_by(holder: &HolderStatus, shares: &Shares) -> String {
    let parts = [
        Some(format!("held by pod {}", holder.pod_name())),
        holder.container.as_ref().map(|container| format!("container {container}")),
        holder.claim.as_ref().map(|claim| format!("claim {claim}")),
        (!holder.functions.is_empty()).then(|| format!("as {}", holder.functions.join(","))),
        (shares.total > 1).then(|| format!("{} of {} shares", holder.shares, shares.total)),
    ];
    parts.iter().flatten().join(", ")
}
