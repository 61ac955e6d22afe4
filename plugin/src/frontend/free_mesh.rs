//! Publishes the label `free-mesh-size`.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    graph::Graph,
    label_file::LabelFile,
    labels::{Label, facts},
    mesh,
    topology::{DeviceInfo, Link, Topology},
};
use linkmap_daemon::log::RetryLog;
use tokio::time::timeout;

use super::{
    holdings::{Holdings, HoldingsWatch},
    units::UnitTable,
};

const FILE: &str = "linkmap-plugin.txt";

/// Keeps the label file current, from the time that the flags or the config call for the pod watch.
pub async fn publish(mut holdings: HoldingsWatch, features_dir: &Path, expiry: Duration) -> Infallible {
    let _ = holdings.served.wait_for(|served| served.inventory.needs_pods).await;
    let file = LabelFile::new(features_dir.join(FILE), None, expiry);
    let (mut reads, mut writes) = (RetryLog::default(), RetryLog::default());
    loop {
        let mut current_labels = || {
            let now =
                Some(holdings.now()).filter(|now| now.served.inventory.needs_pods && now.pods.is_synced())?;
            let labels = labels(&now);
            match &labels {
                Ok(_) => reads.recover("recovered: the kubelet's checkpoint is readable again"),
                Err(error) => reads.fail(format!("{error}. Devices are still served, but free-mesh-size expires and no cards are written back")),
            }
            labels.ok()
        };
        let written = match current_labels() {
            Some(labels) if labels.is_empty() => file.remove().await,
            Some(labels) if file.is_due(&labels, SystemTime::now()) => {
                file.wait_for_turn().await;
                // Pods have come and gone during that wait.
                match current_labels() {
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
        let _ = timeout((expiry / 8).min(Duration::from_secs(5)), holdings.changed()).await;
    }
}

/// Returns one label for each source. A pod asks for one resource, so a source with several has their largest mesh.
fn labels(Holdings { served, checkpoint, pods }: &Holdings) -> Result<Vec<Label>> {
    let checkpoint = checkpoint.clone().map_err(anyhow::Error::msg)?;
    let mut sizes = BTreeMap::new();
    for table in served
        .resources
        .iter()
        .filter(|table| table.resource.source.has_cards && table.resource.is_exclusive())
    {
        let entries = checkpoint.entries_of(table.name()).filter(|entry| pods.is_alive(&entry.pod));
        let size = sizes.entry(table.resource.source.name).or_insert(0);
        *size = free_mesh_size(table, entries.flat_map(|entry| &entry.ids)).max(*size);
    }
    sizes.into_iter().map(|(source, size)| facts::label(source, "free-mesh-size", size)).collect()
}

/// Returns the size of the largest mesh of free cards. One held tile or share takes its whole card out.
fn free_mesh_size<'a>(table: &UnitTable, held_ids: impl Iterator<Item = &'a String>) -> usize {
    let devices = &table.resource.devices;
    let unhealthy = devices.iter().filter(|device| !device.info.healthy && !device.is_gone);
    let taken: HashSet<_> = held_ids
        .filter_map(|id| table.device_of(id))
        .chain(unhealthy)
        .map(|device| device.physical.without_tile())
        .collect();
    let offered = table.units.iter().filter(|unit| unit.healthy).map(|unit| unit.device).dedup();
    let free = offered.filter(|&at| !taken.contains(&devices[at].physical.without_tile())).collect_vec();

    let card = |at: usize| format!("{:?}", devices[at].physical.without_tile());
    let linked = free.iter().tuple_combinations().filter(|&(&a, &b)| table.graph.lanes(a, b) > 0);
    let cards = Topology {
        devices: free.iter().map(|&at| card(at)).unique().map(DeviceInfo::new).collect(),
        links: linked.map(|(&a, &b)| Link::new(card(a), card(b), 1)).collect(),
        degraded: false,
    };
    mesh::largest(&Graph::new(&cards), &(0..cards.devices.len()).collect_vec()).size
}
