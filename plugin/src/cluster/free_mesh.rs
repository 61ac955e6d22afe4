//! The label `free-mesh-size`.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    graph::Graph,
    label_file::LabelFile,
    labels::{self, Label},
    mesh,
    topology::{DeviceInfo, Link, Topology},
};
use linkmap_daemon::log::RetryLog;

use super::Pods;
use crate::{config::Kind, kubelet::checkpoint::Checkpoint, resource::Resource, shared::Shared};

const FILE: &str = "linkmap-plugin.txt";

pub async fn publish(shared: &Shared, expiry: Duration) -> Infallible {
    let file = LabelFile::new(shared.host.features_dir.join(FILE), None, expiry);
    let mut changes = shared.changes();
    let (mut reads, mut writes) = (RetryLog::default(), RetryLog::default());
    loop {
        let mut look = || match &*shared.checkpoint.borrow() {
            _ if !*shared.wants_pods.borrow() || !shared.pods.borrow().synced => None,
            Ok(checkpoint) => {
                reads.recover("recovered: the kubelet's checkpoint is readable again");
                labels(&shared.resources.borrow(), checkpoint, &shared.pods.borrow()).ok()
            }
            Err(error) => {
                reads.fail(format!("{error}. Devices are still served, but free-mesh-size expires and no cards are written back"));
                None
            }
        };
        let written = match look() {
            Some(labels) if labels.is_empty() => file.remove().await,
            Some(labels) if file.is_due(&labels, SystemTime::now()) => {
                file.wait_for_turn().await;
                // Pods have come and gone during that wait.
                match look() {
                    Some(labels) => file.write(&labels, SystemTime::now()).await,
                    None => Ok(()),
                }
            }
            Some(_) => Ok(()),
            None => file.remove_if_expired(SystemTime::now()).map(drop),
        };
        match written {
            Ok(()) => writes.recover("recovered: free-mesh-size is written again"),
            Err(error) => writes.fail(format!("{error:#}; will retry")),
        }
        changes.next((expiry / 8).min(Duration::from_secs(5))).await;
    }
}

/// A pod asks for one resource, so a source with several has the largest of their meshes.
fn labels(resources: &[Arc<Resource>], checkpoint: &Checkpoint, pods: &Pods) -> Result<Vec<Label>> {
    let mut sizes = BTreeMap::new();
    for resource in resources
        .iter()
        .filter(|resource| resource.rule.source != Kind::Dev && resource.pool.fixed_replicas.is_none())
    {
        let held =
            checkpoint.of(resource).filter(|entry| pods.is_alive(&entry.pod)).flat_map(|entry| &entry.ids);
        let size = sizes.entry(resource.rule.source.name()).or_insert(0);
        *size = free_mesh(resource, held).max(*size);
    }
    sizes.into_iter().map(|(source, size)| labels::facts::label(source, "free-mesh-size", size)).collect()
}

/// In whole cards: one held tile or share takes its card out.
fn free_mesh<'a>(resource: &Resource, held: impl Iterator<Item = &'a String>) -> usize {
    let cards = &resource.pool.cards;
    let unhealthy = cards.iter().filter(|card| !card.device.healthy);
    let taken: HashSet<_> =
        held.filter_map(|id| resource.card_of(id)).chain(unhealthy).map(|card| &card.claim).collect();
    let offered = resource.units.iter().map(|unit| unit.card).dedup();
    let free = offered.filter(|&at| !taken.contains(&cards[at].claim)).collect_vec();

    let linked = free.iter().tuple_combinations().filter(|&(&a, &b)| resource.graph.lanes(a, b) > 0);
    let whole = Topology {
        devices: free.iter().map(|&at| &cards[at].claim).unique().map(DeviceInfo::new).collect(),
        links: linked.map(|(&a, &b)| Link::new(&cards[a].claim, &cards[b].claim, 1)).collect(),
        degraded: false,
    };
    mesh::largest(&Graph::new(&whole), &(0..whole.devices.len()).collect_vec()).size
}
