//! Publishes the labels that depend on the holders, which today is `free-mesh-size`.

use std::{
    collections::{BTreeMap, HashSet},
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    labels::{LabelFile, Labels, Writer, facts},
    model::{Device, DeviceInfo, Graph, Link, PhysicalId, Resource, Topology},
    pick::mesh,
};
use linkmap_daemon::retry::Retry;
use tokio::{sync::watch, time::sleep};

use crate::{holders::Snapshot, inventory::Inventory};

const FREE_MESH_SIZE: &str = "free-mesh-size";

/// Maps a source's name to the size of its largest free mesh.
type Sizes = BTreeMap<String, usize>;

/// Returns the name of the label file. Each node group has its own, since two groups' plugins may share a node.
///
/// NFD reads files in the order of their names, and the last one wins. The `_` puts a group's file after one that a
/// plugin without a group has left.
pub fn file_name(node_group: Option<&str>) -> String {
    node_group.map_or("linkmap-plugin.txt".into(), |group| format!("linkmap-plugin_{group}.txt"))
}

/// Keeps the label file current, from the time that the flags or the config call for the pod watch. Plugins that
/// share the file each write the labels of all.
pub async fn publish(
    mut holders: watch::Receiver<Arc<Snapshot>>,
    path: PathBuf,
    expiry: Duration,
) -> Infallible {
    let _ = holders.wait_for(|now| now.inventory().needs_pods).await;
    let mut writer = Writer::new(&path);
    let mut file = LabelFile::new(path, None, expiry);
    let (mut reads, mut writes) = (Retry::default(), Retry::default());
    loop {
        let mut current_labels = || {
            let now = holders.borrow_and_update().clone();
            let Inventory { needs_pods, uses_dra, unknown_links, .. } = now.inventory();
            let is_known = *needs_pods && now.pods().is_synced() && (now.allocated.is_some() || !uses_dra);
            let sizes = is_known.then(|| sizes(&now)).transpose();
            match &sizes {
                Ok(None) => {}
                Ok(Some(_)) => reads.succeeded("recovered: the kubelet's checkpoint is readable again"),
                Err(error) => reads.failed(format!("{error}. Devices are still served, but free-mesh-size expires and no cards are written back")),
            }
            let sizes = sizes.ok().flatten();
            let others = writer.exchange(&sizes.clone().unwrap_or_default());
            let Some(sizes) = sizes else { return Labels::all_unknown() };
            let largest: Sizes = others.into_iter().flatten().chain(sizes).sorted().collect();
            let known =
                largest.iter().filter_map(|(source, size)| facts::label(source, FREE_MESH_SIZE, size).ok());
            Labels::new(
                known.collect(),
                unknown_links.iter().map(|source| facts::key(source, FREE_MESH_SIZE)).collect(),
            )
        };
        file.wait_for_turn(&current_labels()).await;
        // Pods may have come and gone during that wait.
        let written = file.update(&current_labels()).await;
        match written {
            Ok(()) => writes.succeeded("recovered: free-mesh-size is written again"),
            Err(error) => writes.failed(format!("{error:#}; will retry")),
        }
        tokio::select! {
            Ok(()) = holders.changed() => {}
            () = sleep((expiry / 8).min(Duration::from_secs(5))) => {}
        }
    }
}

/// Returns each source's size. A pod asks for one resource, so a source with several has their largest mesh.
fn sizes(now: &Snapshot) -> Result<Sizes> {
    let resources =
        now.served.resources.iter().filter(|resource| resource.source.has_cards && resource.is_exclusive());
    let resources = resources.collect_vec();
    if resources.iter().any(|resource| !resource.allocation.is_dra()) {
        now.checkpoint.clone()?;
    }
    let mut taken = now.taken_cards();
    // The partitions of one card can be in several resources.
    let devices = resources.iter().flat_map(|resource| &resource.devices);
    let unavailable = devices.filter(|device| !device.is_available() && !device.is_gone);
    taken.extend(unavailable.map(|device| device.physical.whole()));
    let size =
        |resource: &&Arc<Resource>| (resource.source.name.to_owned(), free_mesh_size(resource, &taken));
    Ok(resources.iter().map(size).sorted().collect())
}

/// Returns the size of the largest mesh of free cards. A card is `taken` if any part or share of it is.
fn free_mesh_size(resource: &Resource, taken: &HashSet<PhysicalId>) -> usize {
    let has_units = |part: &Device| part.info.healthy && resource.shares_of(part) > 0;
    let offered = resource
        .devices
        .iter()
        .filter(|device| device.info.healthy && resource.handed_out(device).iter().any(has_units));
    let free: BTreeMap<_, _> = offered
        .filter(|device| !taken.contains(&device.physical.whole()))
        .map(|device| (&device.info.id, format!("{:?}", device.physical.whole())))
        .collect();

    let links = resource.links.iter().filter(|link| link.lanes > 0);
    let cards = Topology {
        devices: free.values().unique().map(DeviceInfo::new).collect(),
        links: links.filter_map(|link| Some(Link::new(free.get(&link.a)?, free.get(&link.b)?, 1))).collect(),
        degraded: false,
    };
    mesh::largest(&Graph::new(&cards), &(0..cards.devices.len()).collect_vec()).size
}
