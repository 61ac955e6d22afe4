//! What is known of a source's cards. These types are also the stored format. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    counter::Counter,
    rdma::KnownRdma,
    time::{BootTime, boot_time},
};
use crate::{
    model::{Address, DeviceInfo, Link, Part, TileLink},
    state::{Lifetime, Record},
};

/// Names the fact that has a card's other id, where the two programs differ: `gpu0` and `card1` for one of Intel's.
pub const ALIAS: &str = "alias";
/// Names the time at which a card was found to be lost.
pub const LOST: &str = "lost";
/// Names the time at which a card's registration with the fabric last changed.
pub const FABRIC: &str = "fabric";

/// All that a source's history knows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownCards {
    /// Lists every card seen since the boot, by its UUID, or else by its PCI address.
    pub cards: BTreeMap<String, KnownCard>,
    pub widest_links: Vec<Link>,
    /// Lists the RDMA devices that have been near a card, by their PCI addresses.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rdma: BTreeMap<Address, KnownRdma>,
}

impl Record for KnownCards {
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str = "the faults in it may be unknown";
    const IF_UNWRITTEN: &str = "a restart will forget the cards' faults";
}

/// The latest answer to each query about one card, and what has happened to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownCard {
    /// The card's facts. Its health follows from the other fields.
    pub info: DeviceInfo,
    /// The number in the names of its nodes under /dev.
    pub node_number: Option<u32>,
    pub ports: Vec<Port>,
    /// Counts the most working ports that it has had, or on a switch, that any card of its model has had.
    pub most_ports: usize,
    /// Lists the ports that have worked, and are down now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_ports: Vec<usize>,
    /// Maps a kind of error and a port to its counter, unless that is 0. It is missing until they are first read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port_errors: Option<BTreeMap<String, BTreeMap<u32, Counter>>>,
    /// Counts the most lanes that each PCIe link has had, from the card's own upwards. An unknown one has 0.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pcie_lanes: Vec<u32>,
    /// Says how it stands with the fabric manager, unless it needs none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fabric: Option<Registration>,
    /// Maps a check to what it found. Only a later answer to the same check removes that.
    pub findings: BTreeMap<String, Finding>,
    /// Maps the name of a check to when its finding was first seen. It also has the times [`LOST`] and [`FABRIC`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub since: BTreeMap<String, BootTime>,
    /// What only its source understands, such as its clique. Only a later answer changes one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub facts: BTreeMap<String, String>,
    /// Lists its partitions as last seen, while it is [`Finding::Partitioned`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<KnownPartition>,
    pub xids: Xids,
    /// The XIDs that concern only one partition, by its index.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub partition_xids: BTreeMap<u32, Xids>,
    /// Is true if it was missing when the other cards answered.
    pub is_lost: bool,
    /// Says when it last came back from being lost.
    pub returned: Option<BootTime>,
}

/// Maps each XID to when it was last reported.
pub type Xids = BTreeMap<u64, BootTime>;

/// Describes one partition of a card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownPartition {
    pub id: String,
    pub part: Part,
    /// The vendor's name for its size, such as `1g.10gb` or `cpx_nps4`.
    pub profile: Option<String>,
    pub memory_mib: Option<u64>,
    /// Lists the host paths of its own device nodes.
    pub nodes: Vec<String>,
}

/// Says where a port leads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Port {
    Id(String),
    Address(Address),
    Switch,
    /// It is down, or leads to no card.
    Nowhere,
    /// The card has no such port.
    Absent,
    /// The query failed, which says nothing about the link.
    Unknown,
}

/// Says how far a card has got in registering with the manager of its switches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Registration {
    NotStarted,
    InProgress,
    /// The status is the driver's error code.
    Failed {
        status: u32,
    },
    /// It can reach the cards that have the same `clique`.
    Complete {
        clique: String,
    },
}

/// Says what a check found wrong with a card, and gives the reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Finding {
    Degraded(String),
    Unhealthy(String),
    /// It is left out as a matter of course.
    Skipped(String),
    /// It is set up for partitions, and so cannot be used whole. The text names the mode.
    #[serde(rename = "unsupported")]
    Partitioned(String),
}

impl KnownCards {
    /// Returns the card with this key, which is added if it is new.
    pub fn card(&mut self, key: &str) -> &mut KnownCard {
        self.cards.entry(key.to_owned()).or_insert_with(|| KnownCard {
            info: DeviceInfo::new(key),
            node_number: None,
            ports: Vec::new(),
            most_ports: 0,
            failed_ports: Vec::new(),
            port_errors: None,
            pcie_lanes: Vec::new(),
            fabric: None,
            findings: BTreeMap::new(),
            since: BTreeMap::new(),
            facts: BTreeMap::new(),
            partitions: Vec::new(),
            xids: Xids::new(),
            partition_xids: BTreeMap::new(),
            is_lost: false,
            returned: None,
        })
    }

    /// Takes in the links of a reading, and keeps the widest that each pair of cards, and of their tiles, has had.
    /// It drops the links of a card whose id is not `is_listed`.
    pub fn note_links(&mut self, links: &[Link], is_listed: impl Fn(&str) -> bool) {
        let mut widest = BTreeMap::new();
        for link in
            self.widest_links.iter().chain(links).filter(|link| is_listed(&link.a) && is_listed(&link.b))
        {
            let pair = ((&link.a).min(&link.b), (&link.a).max(&link.b));
            let most = widest.entry(pair).or_insert_with(|| link.clone());
            most.lanes = most.lanes.max(link.lanes);
            for &tile in &link.tiles {
                let (a, b) = if most.a == link.a { (tile.a, tile.b) } else { (tile.b, tile.a) };
                match most.tiles.iter_mut().find(|known| (known.a, known.b) == (a, b)) {
                    Some(known) => known.lanes = known.lanes.max(tile.lanes),
                    None => most.tiles.push(TileLink { a, b, ..tile }),
                }
            }
        }
        self.widest_links = widest.into_values().collect();
    }

    /// Lists the cards to which the card with this `key` has had more lanes than it has in `links`, each with its key,
    /// its lanes and the most that it had.
    pub fn narrowed_links<'a>(&'a self, key: &'a str, links: &[Link]) -> Vec<(&'a String, u32, u32)> {
        let narrowed = |widest: &'a Link| {
            let peer = widest.other_end(key)?;
            let lanes =
                links.iter().find(|link| link.other_end(key) == Some(peer)).map_or(0, |link| link.lanes);
            (lanes < widest.lanes).then_some((peer, lanes, widest.lanes))
        };
        self.widest_links.iter().filter_map(narrowed).collect()
    }

    /// Removes the card with this key or PCI address, and says whether there was one.
    ///
    /// The cards that it was linked to no longer miss the ports that they have lost to it. They still miss any others.
    pub(super) fn forget(&mut self, name: &str) -> bool {
        let address = Address::from_typed(name);
        let is_meant =
            |key: &String, card: &mut KnownCard| key == name || address.is_some() && card.info.pci == address;
        let forgotten: Vec<_> = self.cards.extract_if(.., is_meant).map(|(_, card)| card.info).collect();
        self.rdma.retain(|_, device| !forgotten.iter().any(|card| card.rdma.contains(&device.name)));
        // A card whose id can change is linked by its address.
        let has_end = |link: &Link, card: &DeviceInfo| {
            [&link.a, &link.b]
                .iter()
                .any(|end| **end == card.id || card.pci.is_some() && end.parse().ok() == card.pci)
        };
        let dropped: Vec<_> = self
            .widest_links
            .extract_if(.., |link| forgotten.iter().any(|card| has_end(link, card)))
            .collect();
        for peer in self.cards.values_mut().filter(|card| !card.ports.contains(&Port::Switch)) {
            let lanes = |links: &[Link]| -> usize {
                links.iter().filter(|link| has_end(link, &peer.info)).map(|link| link.lanes as usize).sum()
            };
            let working =
                peer.ports.iter().filter(|port| forgotten.iter().any(|card| port.leads_to(card))).count();
            let lost = lanes(&dropped).saturating_sub(working);
            // A port that was rewired has been in two links, and is still expected for the one that remains.
            let still_linked = peer.most_ports.min(lanes(&self.widest_links) + working);
            peer.most_ports = peer.most_ports.saturating_sub(lost).max(still_linked);
        }
        !forgotten.is_empty()
    }
}

impl Port {
    pub fn works(&self) -> bool {
        matches!(self, Self::Id(_) | Self::Address(_) | Self::Switch)
    }

    pub fn leads_to(&self, card: &DeviceInfo) -> bool {
        match self {
            Self::Id(id) => *id == card.id,
            Self::Address(address) => Some(*address) == card.pci,
            _ => false,
        }
    }
}

impl KnownCard {
    /// Says how the card is set up for partitions, if it is.
    pub fn partition_mode(&self) -> Option<&str> {
        self.findings.values().find_map(|finding| match finding {
            Finding::Partitioned(mode) => Some(mode.as_str()),
            _ => None,
        })
    }

    /// Takes in the answer to one check.
    pub fn note(&mut self, check: &str, finding: Option<Finding>) {
        let Some(finding) = finding else {
            self.findings.remove(check);
            self.since.remove(check);
            return;
        };
        if self.findings.get(check) != Some(&finding) {
            self.findings.insert(check.to_owned(), finding);
            self.since.insert(check.to_owned(), boot_time());
        }
    }

    /// Takes in its facts. Its place among the PCI devices stays, since that is read apart from them.
    pub fn set_info(&mut self, info: DeviceInfo) {
        let DeviceInfo { pcie, rdma, .. } = std::mem::take(&mut self.info);
        self.info = DeviceInfo { pcie: if info.pcie.is_empty() { pcie } else { info.pcie }, rdma, ..info };
    }

    /// Takes in whether it is missing while other cards answer.
    pub fn set_lost(&mut self, is_lost: bool) {
        if !is_lost {
            self.since.remove(LOST);
        } else if !self.is_lost {
            self.since.insert(LOST.into(), boot_time());
        }
        self.is_lost = is_lost;
    }
}
