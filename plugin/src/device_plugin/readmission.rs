//! Keeps a restarted kubelet from killing the pods that hold devices.
//!
//! A kubelet that starts admits its pods again, as soon as the API server has listed them. It kills one whose ids are
//! not healthy if a container with those ids is not running, as a finished init container is not. So until then, every
//! id that a pod holds is listed as healthy. The kubelet gives those ids to no other pod.
//!
//! The signs that the kubelet has its pods are a probe of the plugin, an allocation, and a holder in the PodResources
//! API. A plugin with neither probes nor that API counts from the kubelet's start.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    future::pending,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use linkmap::state::{Lifetime, Record, Store};
use linkmap_daemon::retry::Retry;
use serde::{Deserialize, Serialize};
use tokio::{net::UnixStream, sync::watch, task::spawn_blocking, time::sleep};

use super::allocator::Allocator;
use crate::{
    clock::Clock,
    holders::{Snapshot, UnitIndex},
};

/// The kubelet admits all of its pods in one go, which is over this long after the first.
const ADMISSION_TIME: Duration = Duration::from_secs(20);

/// Maps a resource to the ids that are listed as healthy, whatever has become of their devices.
pub type Spared = BTreeMap<String, BTreeSet<String>>;

/// Names the last kubelet that has admitted its pods. It is stored, since the plugin may restart with the kubelet.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct KnownKubelet {
    socket: SocketId,
    /// Is true if it has probed a plugin, so that the next kubelet will too.
    has_probed: bool,
}

impl Record for KnownKubelet {
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str = "a kubelet that is starting now may kill the holder of an unhealthy device";
    const IF_UNWRITTEN: &str =
        "if the kubelet and the plugin restart together, the holder of an unhealthy device may be killed";
}

/// Tells one kubelet's socket from the next, which may have the same inode.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct SocketId {
    inode: u64,
    modified: (i64, i64),
}

impl SocketId {
    fn of(path: &Path) -> Option<Self> {
        path.metadata()
            .ok()
            .map(|file| Self { inode: file.ino(), modified: (file.mtime(), file.mtime_nsec()) })
    }
}

/// Follows whether the kubelet has admitted its pods.
pub struct Readmission {
    socket: PathBuf,
    known: Store<KnownKubelet>,
    /// Ticks at each probe and each allocation, which the kubelet makes only once it has its pods. It is true from
    /// the first probe.
    pub calls: watch::Sender<bool>,
    pub spared: watch::Sender<Spared>,
    clock: Clock,
}

impl Readmission {
    pub fn new(
        socket: PathBuf,
        known: Store<KnownKubelet>,
        calls: watch::Sender<bool>,
        clock: Clock,
    ) -> Self {
        known.refresh();
        Self { socket, known, calls, spared: Default::default(), clock }
    }

    /// Works out what is spared now.
    pub fn update(&self, now: &Snapshot) {
        let is_pending = self.known().is_some_and(|known| SocketId::of(&self.socket) != Some(known.socket));
        let spared = if is_pending { held_ids(now) } else { Spared::new() };
        if *self.spared.borrow() != spared {
            self.spared.send_replace(spared);
        }
    }

    /// Keeps `spared` up to date. `directory` ticks when the kubelet's socket may have changed.
    pub async fn run(&self, allocator: &Allocator, mut directory: watch::Receiver<()>) -> Result<Infallible> {
        let mut snapshots = allocator.holders.subscribe();
        let mut records = self.known.subscribe();
        loop {
            let socket = SocketId::of(&self.socket);
            let until_replaced = async {
                while SocketId::of(&self.socket) == socket {
                    self.update(&snapshots.borrow_and_update().clone());
                    tokio::select! {
                        Ok(()) = directory.changed() => {}
                        Ok(()) = snapshots.changed() => {}
                        Ok(()) = records.changed() => {}
                    }
                }
            };
            tokio::select! {
                biased;
                () = until_replaced => {}
                failed = self.note_admission(socket, allocator) => return failed,
            }
        }
    }

    fn known(&self) -> Option<KnownKubelet> {
        self.known.contents().records.values().next().copied()
    }

    /// Stores the kubelet with this socket once it has admitted its pods.
    async fn note_admission(&self, socket: Option<SocketId>, allocator: &Allocator) -> Result<Infallible> {
        let Some(socket) = socket else { return pending().await };
        let mut calls = self.calls.subscribe();
        let known = self.known();
        let was_probed = known.is_some_and(|known| known.has_probed);
        match known {
            Some(known) if known.socket == socket => {}
            Some(_) => {
                let expects_probe = was_probed || *calls.borrow();
                tokio::select! {
                    _ = calls.changed() => {}
                    () = self.wait_until_listed(allocator, expects_probe) => {}
                }
                sleep(self.clock.real(ADMISSION_TIME)).await;
            }
            // The first kubelet of a boot has no running pod to kill. A socket that refuses is from before the boot.
            None => {
                drop(allocator.holders.subscribe().wait_for(|now| now.has_containers()).await);
                let mut retry = Retry::default();
                while UnixStream::connect(&self.socket).await.is_err() {
                    retry.wait().await;
                }
            }
        }
        loop {
            let has_probed = was_probed || *calls.borrow();
            let store = self.known.clone();
            spawn_blocking(move || store.update(|known| *known = Some(KnownKubelet { socket, has_probed })))
                .await?;
            drop(calls.wait_for(|&is_probed| is_probed && !has_probed).await);
        }
    }

    /// Waits until PodResources shows a holder, or no holder is left. If there is no such socket and no probe is to
    /// come either, nothing can tell, and it returns at once.
    async fn wait_until_listed(&self, allocator: &Allocator, expects_probe: bool) {
        let mut retry = Retry::default();
        while allocator.admissions.socket.exists() {
            let now = allocator.holders.refresh().await;
            let held = held_ids(&now);
            let is_readable = now.checkpoint.as_ref().err().is_none_or(|error| error.is_missing);
            if held.is_empty() && now.inventory().is_complete && is_readable {
                return;
            }
            if let Some(resource) = held.keys().next()
                && let Ok(pods) = allocator.admissions.list().await
            {
                let mut devices =
                    pods.iter().flat_map(|pod| &pod.containers).flat_map(|container| &container.devices);
                if devices.any(|device| held.contains_key(&device.resource_name)) {
                    return;
                }
                // A kubelet that has its pods has just dropped those that have ended, and this makes it write that down.
                allocator.relist.send_replace(resource.clone());
            }
            retry.wait().await;
        }
        if expects_probe {
            pending().await
        }
    }
}

/// Lists the ids that live pods hold of the resources that are served, and of those that a rule names and has served.
fn held_ids(now: &Snapshot) -> Spared {
    let was_served = |name: &String| {
        now.inventory().unoffered.iter().any(|resource| resource.name == *name)
            && now.holders.iter().any(|holder| {
                holder.resource == *name
                    && !holder.owner.is_claim()
                    && holder.unit.index != UnitIndex::Foreign
            })
    };
    let mut held = Spared::new();
    for entry in now.checkpoint.iter().flat_map(|checkpoint| &checkpoint.entries) {
        let is_ours = now.served.own_tables().any(|table| table.name() == entry.resource)
            || was_served(&entry.resource);
        if is_ours && now.liveness.of(&entry.pod).may_be_alive() {
            held.entry(entry.resource.clone()).or_default().extend(entry.ids.iter().cloned());
        }
    }
    held
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_version_1_record_opens_whole() {
        let file: serde_json::Value =
            serde_json::from_str(include_str!("../../../testdata/formats/kubelet-v1.json")).unwrap();
        let known = KnownKubelet::deserialize(&file["state"]).unwrap();
        assert_eq!(serde_json::to_value(known).unwrap(), file["state"]);
    }
}
