//! Describes each card of the node: its health, its links, its shares and its holders. No I/O.
//!
//! The running plugin answers with this on its [`socket`], also to the commands of other releases. So keys may only be added.

pub mod socket;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
};

use itertools::{Itertools, chain};
use linkmap::{
    model::{Degradation, Device, DeviceInfo, Policy, Resource, ResourceKind, Topology},
    report::status::{self, Card, FunctionStatus, Health, HolderStatus, LinkStatus, Shares},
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

/// Describes one device of a resource, with what the other commands need beside what `status` prints.
#[derive(Debug, Serialize, Deserialize)]
pub struct CardStatus {
    #[serde(flatten)]
    pub card: Card,
    pub identity: DeviceIdentity,
    pub policy: Policy,
}

impl Deref for CardStatus {
    type Target = Card;

    fn deref(&self) -> &Card {
        &self.card
    }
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
                    status.card.shares.free = 0;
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
        for CardStatus { card: Card { holders, shares, health, cordoned, .. }, .. } in &mut self.cards {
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
        let cards =
            self.cards.iter().map(|card| &card.card).filter(|card| card.resource == resource).collect_vec();
        let mut topology = status::topology(&cards);
        topology.devices.iter_mut().zip(cards).for_each(|(device, card)| device.healthy &= !card.cordoned);
        topology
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
        let card = Card {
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
            cordon: None,
            followed: resource.allocation.is_followed(),
            switch_lanes: card.info.lanes_to_switch(links.iter().map(|link| link.lanes)),
            links,
            switched,
            shares,
            holders: holders.iter().unique_by(|holder| key(holder)).map(describe).collect(),
            functions: functions()
                .map(|info| FunctionStatus { id: info.id.clone(), pci: info.pci })
                .collect(),
        };
        Self { card, identity, policy: resource.allocation.policy() }
    }
}

fn links_by_card(resource: &Resource) -> HashMap<&String, Vec<LinkStatus>> {
    let is_listed = |id: &String| resource.devices.iter().any(|device| device.info.id == *id);
    let links =
        resource.links.iter().filter(|link| link.lanes > 0 && is_listed(&link.a) && is_listed(&link.b));
    let ends = links.flat_map(|link| [(&link.a, &link.b, link.lanes), (&link.b, &link.a, link.lanes)]);
    ends.map(|(card, other, lanes)| (card, LinkStatus { card: other.clone(), lanes })).into_group_map()
}
