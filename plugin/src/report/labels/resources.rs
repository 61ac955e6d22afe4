//! Works out what each resource has free.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    labels::free::FreePicks,
    model::{Device, DeviceInfo, Graph, Link, NamedBy, PhysicalId, Resource, Sharing, Topology},
    pick::mesh,
};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::holders::Snapshot;

/// Says what one resource has free. The plugins on a node tell each other in this form.
#[derive(Clone, Serialize, Deserialize)]
pub struct FreeResource {
    pub name: String,
    pub source: String,
    pub node_group: Option<String>,
    pub offer: Offer,
    /// Is true if the source may have other resources, on this node or another.
    pub may_have_siblings: bool,
    /// Lists its cards, each with whether no part of it is held, cordoned or unhealthy.
    pub cards: Vec<(PhysicalId, bool)>,
    /// Lists the cards of which it has a cordoned part.
    #[serde(default)]
    pub cordoned: Vec<PhysicalId>,
    /// Is true if a pod holds an id that may be of any of them.
    pub has_unknown_holder: bool,
    pub mesh_size: usize,
    pub picks: FreePicks,
}

/// Says what a pod gets of a resource. A source's labels describe those of its resources that come last in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Offer {
    /// It gets shares, tiles or one size of partition, and the policy does not rank it.
    Unranked,
    /// It gets partitions under a name that stands for whole cards on other nodes, so the policy ranks it.
    Partitions,
    WholeCards,
}

impl Offer {
    fn of(resource: &Resource) -> Self {
        let hardware = || resource.devices.iter().map(|device| &device.physical);
        if resource.allocation.sharing() != Sharing::Whole || hardware().any(|id| id.tile().is_some()) {
            Self::Unranked
        } else if hardware().any(|id| *id == id.whole()) {
            Self::WholeCards
        } else if resource.named_by == NamedBy::Partitioning {
            Self::Unranked
        } else {
            Self::Partitions
        }
    }
}

/// Keeps each resource's picks for as long as it has the same devices free. On a large node they take a while.
#[derive(Default)]
pub struct PickCache(HashMap<String, (Arc<Resource>, Vec<usize>, FreePicks)>);

impl PickCache {
    async fn get(&mut self, resource: &Arc<Resource>, free: Vec<usize>) -> Result<FreePicks> {
        let known = self.0.get(&resource.name).filter(|known| (&known.0, &known.1) == (resource, &free));
        if let Some((.., picks)) = known {
            return Ok(picks.clone());
        }
        let resource = resource.clone();
        let (resource, free, picks) = spawn_blocking(move || {
            let graph = Graph::new(&resource.topology());
            let picks = FreePicks::new(&graph, &free, resource.allocation.requires_links());
            (resource, free, picks)
        })
        .await?;
        self.0.insert(resource.name.clone(), (resource, free, picks.clone()));
        Ok(picks)
    }
}

/// Describes each resource of cards. It fails if the kubelet's checkpoint is needed, and cannot be read.
pub async fn describe(
    now: &Snapshot,
    node_group: Option<&str>,
    cache: &mut PickCache,
) -> Result<Vec<FreeResource>> {
    let resources =
        now.served.resources.iter().filter(|resource| resource.source.has_cards && resource.is_exclusive());
    let resources = resources.collect_vec();
    if resources.iter().any(|resource| !resource.allocation.is_dra()) {
        now.checkpoint.clone()?;
    }
    let taken = now.taken();
    let is_free = |resource: &Resource, device: &Device| {
        let has_units = |part: &Device| part.info.healthy && resource.shares_of(part) > 0;
        device.is_available()
            && resource.handed_out(device).iter().any(has_units)
            && !taken.contains(&device.physical)
            && !now.is_left_out_by_other_plugin(resource, device)
    };
    // The partitions of one card can be in several resources.
    let devices = resources.iter().flat_map(|resource| &resource.devices);
    let unavailable = devices.filter(|device| !device.is_available() && !device.is_gone);
    let busy_cards: HashSet<_> =
        unavailable.map(|device| &device.physical).chain(taken.clone()).map(PhysicalId::whole).collect();

    let mut all = Vec::new();
    for resource in resources {
        let Resource { name, named_by, source, devices, .. } = &**resource;
        let free = devices.iter().positions(|device| is_free(resource, device)).collect_vec();
        let on_free_cards = free.iter().map(|&at| &devices[at]);
        let on_free_cards =
            on_free_cards.filter(|device| !busy_cards.contains(&device.physical.whole())).collect_vec();
        let free_cards: HashSet<_> = on_free_cards.iter().map(|device| device.physical.whole()).collect();
        let offer = Offer::of(resource);
        // The DeviceClass `linkmap` selects whole cards, so the partitions beside them are of no use to its claims.
        let skips_parts = resource.allocation.is_dra() && offer == Offer::WholeCards;
        let counts = |device: &&Device| !skips_parts || device.physical == device.physical.whole();
        let cards = devices.iter().filter(counts).map(|device| device.physical.whole()).unique();
        let free = free.into_iter().filter(|&at| counts(&&devices[at])).collect();
        let rules = now.inventory().sources.iter().filter(|&&other| other == source.name);
        all.push(FreeResource {
            name: name.clone(),
            source: source.name.into(),
            node_group: node_group.map(Into::into),
            offer,
            may_have_siblings: node_group.is_some() || rules.count() > 1 || *named_by != NamedBy::Rule,
            cards: cards.map(|card| (card.clone(), free_cards.contains(&card))).collect(),
            cordoned: devices
                .iter()
                .filter(|device| device.is_cordoned)
                .map(|device| device.physical.whole())
                .collect(),
            has_unknown_holder: now.unknown_id(resource).is_some(),
            mesh_size: mesh_size(resource, &on_free_cards),
            picks: cache.get(resource, free).await?,
        });
    }
    Ok(all)
}

/// Returns the size of the largest mesh among the cards of these devices.
fn mesh_size(resource: &Resource, devices: &[&Device]) -> usize {
    let card_of: BTreeMap<_, _> =
        devices.iter().map(|device| (&device.info.id, format!("{:?}", device.physical.whole()))).collect();
    let links = resource.links.iter().filter(|link| link.lanes > 0);
    let cards = Topology {
        devices: card_of.values().unique().map(DeviceInfo::new).collect(),
        links: links
            .filter_map(|link| Some(Link::new(card_of.get(&link.a)?, card_of.get(&link.b)?, 1)))
            .collect(),
        degraded: false,
    };
    mesh::largest(&Graph::new(&cards), &(0..cards.devices.len()).collect_vec()).size
}
