//! Describes each card of the node: its health, its links, its shares and its holders. No I/O.
//!
//! The running plugin answers with this on its [`socket`], and `status --json` prints it. So keys may only be added.

pub mod socket;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Not,
};

use itertools::{Itertools, chain};
use linkmap::model::{
    Address, Degradation, Device, DeviceInfo, Link, Policy, Resource, ResourceKind, Topology,
};
use serde::{Deserialize, Serialize};

use super::outages;
use crate::{
    holders::{Holder, Liveness, Snapshot, Usage},
    inventory::cordons::DeviceIdentity,
};

/// The status of the cards of one plugin, or of all on the node.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NodeStatus {
    pub cards: Vec<CardStatus>,
    /// Is true if the API server has said which pods are alive, and what they are called.
    pub knows_pods: bool,
    pub warnings: Vec<String>,
    /// Maps each holder whose device is not offered to a warning.
    #[serde(default)]
    pub not_offered: BTreeMap<String, String>,
}

/// Describes one device of a resource.
#[derive(Debug, Serialize, Deserialize)]
pub struct CardStatus {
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
    /// This and `policy` are for the other commands, and are not printed.
    pub identity: DeviceIdentity,
    pub policy: Policy,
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

impl NodeStatus {
    pub fn new(now: &Snapshot) -> Self {
        let card_of = |Usage { held, .. }: &Usage| (held.key.device.resource, held.key.device.card);
        let mut by_card = now.usage().into_iter().into_group_map_by(card_of);
        let mut cards = Vec::new();
        let resources = now.served.resources.iter().enumerate();
        for (position, resource) in
            resources.filter(|(_, resource)| resource.kind != ResourceKind::Monitoring)
        {
            let mut links = links_by_card(resource);
            let has_unknown_holder = now.unknown_id(resource).is_some();
            cards.extend(resource.devices.iter().enumerate().map(|(at, card)| {
                let usage = by_card.remove(&(position, at)).unwrap_or_default();
                let mut status =
                    CardStatus::new(resource, card, links.remove(&card.info.id).unwrap_or_default(), &usage);
                if has_unknown_holder || now.is_left_out_by_other_plugin(resource, card) {
                    status.shares.free = 0;
                }
                status
            }));
        }

        let inventory = now.inventory();
        let checkpoint =
            now.checkpoint.as_ref().err().filter(|_| inventory.device_plugin_resources().next().is_some());
        let checkpoint = checkpoint.map(|error| format!("{error}; some holders may be missing"));
        let warnings =
            chain!(outages(inventory), inventory.warnings.clone(), now.warnings.clone(), checkpoint);
        let not_offered = now.without_device().map(|Holder { owner, device, resource, .. }| {
            let pod = owner.pod().unwrap_or_default();
            let name = now.pods().describe(pod);
            let warning = format!("the pod {name} holds {device} of {resource}, which is not offered");
            (format!("{pod} {resource} {device}"), warning)
        });
        Self {
            cards,
            knows_pods: now.pods().is_synced(),
            warnings: warnings.collect(),
            not_offered: not_offered.collect(),
        }
    }

    /// Adds another plugin's cards. During an upgrade both have the same, and those that are here stay.
    pub fn merge(mut self, other: Self) -> Self {
        let known = self.cards.iter().map(|card| card.resource.clone()).dedup().collect_vec();
        self.cards.extend(other.cards.into_iter().filter(|card| !known.contains(&card.resource)));
        self.warnings = self.warnings.into_iter().chain(other.warnings).unique().collect();
        // Each plugin knows all holders, and only its own devices.
        self.not_offered.retain(|holder, _| other.not_offered.contains_key(holder));
        Self { knows_pods: self.knows_pods && other.knows_pods, ..self }
    }

    /// Names the pods and drops those that have ended, for a plugin that has no API access of its own.
    pub fn add_pods(&mut self, liveness: &Liveness) {
        self.knows_pods = true;
        for CardStatus { holders, shares, health, cordoned, .. } in &mut self.cards {
            holders.retain(|holder| holder.claim.is_some() || liveness.of(&holder.pod_uid).may_be_alive());
            for holder in holders.iter_mut() {
                let pod = liveness.pods.by_kubelet_uid(&holder.pod_uid);
                holder.namespace = pod.map(|pod| pod.namespace.clone());
                holder.pod = pod.map(|pod| pod.name.clone());
            }
            let released = shares.used.saturating_sub(holders.iter().map(|holder| holder.shares).sum());
            shares.used -= released;
            shares.free += if *health == Health::Unhealthy || *cordoned { 0 } else { released };
        }
    }

    /// Returns the topology from which the plugin picks for a resource. It lists a cordoned card as unhealthy.
    pub fn topology(&self, resource: &str) -> Topology {
        let cards = || self.cards.iter().filter(|card| card.resource == resource);
        let device = |card: &CardStatus| DeviceInfo {
            pci: card.pci,
            numa: card.numa,
            pcie: card.pcie.clone(),
            partition_of: card.partition_of.clone(),
            tile_of: card.tile_of.clone(),
            switched: card.switched,
            healthy: card.health != Health::Unhealthy && !card.cordoned,
            degraded: card.health == Health::Degraded,
            link_fault_only: card.link_fault_only,
            ..DeviceInfo::new(&card.id)
        };
        let links = cards()
            .flat_map(|card| card.links.iter().map(|link| Link::new(&card.id, &link.card, link.lanes)));
        Topology {
            devices: cards().map(device).collect(),
            links: links.filter(|link| link.a < link.b).collect(),
            degraded: false,
        }
    }
}

impl CardStatus {
    fn new<'a>(resource: &Resource, card: &Device, links: Vec<LinkStatus>, holders: &[Usage<'a>]) -> Self {
        let DeviceInfo {
            id,
            model,
            partition_of,
            tile_of,
            numa,
            pcie,
            switched,
            healthy,
            degraded,
            reason,
            ..
        } = card.info.clone();
        let count = |holders: &mut dyn Iterator<Item = &Usage>| -> u32 {
            holders.flat_map(|holder| &holder.shares).unique().map(|(_, units)| units).sum()
        };
        let parts = resource.handed_out(card).iter().enumerate();
        let free = parts.filter(|(_, part)| card.is_available() && part.info.healthy).map(|(at, part)| {
            let used = count(&mut holders.iter().filter(|usage| usage.held.key.device.part == at));
            resource.shares_of(part).saturating_sub(used)
        });
        let shares = Shares {
            total: resource.units_of(card),
            used: count(&mut holders.iter()),
            free: free.sum(),
            unit_mib: resource.unit_mib(),
        };

        let key = |usage: &Usage<'a>| (usage.pod_uid, usage.container, usage.claim);
        let describe = |first: &Usage<'a>| {
            let of_holder = || holders.iter().filter(|usage| key(usage) == key(first));
            let functions = of_holder().filter(|_| resource.allocation.functions().is_some());
            HolderStatus {
                pod_uid: first.pod_uid.into(),
                namespace: first.pod.map(|pod| pod.namespace.clone()),
                pod: first.pod.map(|pod| pod.name.clone()),
                container: first.container.map(String::from),
                claim: first.claim.map(String::from),
                shares: count(&mut of_holder()),
                functions: functions.map(|usage| usage.held.device.info.id.clone()).collect(),
            }
        };
        let functions = || card.functions.iter().map(|function| &function.info);
        let fault = |info: &DeviceInfo| Some(format!("{}: {}", info.id, info.reason.as_ref()?));
        let identity = DeviceIdentity::from(card);
        let health = match (healthy, degraded) {
            (false, _) => Health::Unhealthy,
            (true, true) => Health::Degraded,
            (true, false) => Health::Healthy,
        };
        Self {
            id,
            resource: resource.name.clone(),
            source: resource.source.name.into(),
            model,
            partition_of,
            tile_of,
            pci: identity.pci,
            numa,
            pcie,
            rdma: card.info.rdma.clone(),
            health,
            // A virtual function can be at fault on a card that is not.
            reason: reason.or_else(|| functions().filter(|info| !info.healthy).find_map(fault)),
            link_fault_only: card.info.degradation() == Degradation::Links,
            cordoned: card.is_cordoned,
            followed: resource.allocation.is_followed(),
            switch_lanes: card.info.lanes_to_switch(links.iter().map(|link| link.lanes)),
            links,
            switched,
            shares,
            holders: holders.iter().unique_by(|holder| key(holder)).map(describe).collect(),
            functions: functions()
                .map(|info| FunctionStatus { id: info.id.clone(), pci: info.pci })
                .collect(),
            identity,
            policy: resource.allocation.policy(),
        }
    }
}

fn links_by_card(resource: &Resource) -> HashMap<&String, Vec<LinkStatus>> {
    let is_listed = |id: &String| resource.devices.iter().any(|device| device.info.id == *id);
    let links =
        resource.links.iter().filter(|link| link.lanes > 0 && is_listed(&link.a) && is_listed(&link.b));
    let ends = links.flat_map(|link| [(&link.a, &link.b, link.lanes), (&link.b, &link.a, link.lanes)]);
    ends.map(|(card, other, lanes)| (card, LinkStatus { card: other.clone(), lanes })).into_group_map()
}
