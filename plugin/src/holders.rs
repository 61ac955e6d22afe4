//! Knows who holds which device, under either API, and publishes that as one [`Snapshot`].
//!
//! It takes in the plugin's own allocations, the kubelet's `checkpoint`, the prepared `claims`, and what other plugins
//! on the node have stored. `liveness` says which of their pods are still there, and [`holdings`] which devices they
//! have now. All other code reads only the snapshot.
//!
//! The watch and the pods' cgroups can lag, so they decide only which devices are listed as healthy. Before `Allocate`
//! hands out a device that a recorded holder can open, the plugin sends its device list again. That makes the kubelet,
//! which has just dropped its ended pods, write the checkpoint, and the new one shows whether the holder is still
//! there.
//!
//! A holder is a device's rightful user only under the API that granted it, so the same comparison withholds the device
//! from the other API.

pub mod checkpoint;
mod claims;
mod containers;
mod device_nodes;
mod followed;
mod holder;
pub mod holdings;
mod liveness;
mod snapshot;
mod tasks;
mod usage;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::{
    host::{Host, PathWatch},
    state::{Place, StateDir, Store, lock},
};
use linkmap_k8s::resource_claim::ResourceClaim;
use tokio::sync::watch;

use self::{
    checkpoint::Unreadable,
    containers::{
        Containers, other_plugins,
        stored::{ContainerRecord, Saved},
    },
};
pub use self::{
    claims::{KubeletDevice, PreparedClaim},
    holder::*,
    holdings::Holding,
    liveness::{CgroupReader, Liveness, PodState},
    snapshot::Snapshot,
    usage::{Usage, claimed_units},
};
use crate::{
    inventory::{Inventory, units::UnitTable},
    kubelet::directory::CHECKPOINT,
    pods::Pods,
};

/// Tracks the node's holders.
pub struct Holders {
    pub host: Host,
    pub claims: Store<PreparedClaim>,
    records: Store<ContainerRecord>,
    saved: Mutex<Saved>,
    checkpoint_path: PathBuf,
    inventory: watch::Receiver<Arc<Inventory>>,
    pods: watch::Receiver<Arc<Pods>>,
    /// Lets one task at a time read the checkpoint and the cgroups. It watches the checkpoint that was last read.
    readers: tokio::sync::Mutex<(Option<PathWatch>, CgroupReader)>,
    containers: Mutex<Containers>,
    snapshot: watch::Sender<Arc<Snapshot>>,
}

impl Holders {
    /// Starts from what any plugin has stored since the boot. [`refresh`](Self::refresh) then reads the rest.
    pub fn load(
        host: Host,
        state: &StateDir,
        plugin_dir: &Path,
        inventory: watch::Receiver<Arc<Inventory>>,
        pods: watch::Receiver<Arc<Pods>>,
    ) -> Self {
        let records = state.open::<ContainerRecord>(Place::Holders);
        let saved = records.contents().records.clone();
        let snapshot = Snapshot {
            served: Arc::default(),
            holders: Arc::default(),
            holdings: Arc::default(),
            claims: Arc::default(),
            allocated: None,
            checkpoint: Err(Unreadable {
                cause: "the kubelet's checkpoint has yet to be read".into(),
                is_missing: false,
            }),
            liveness: Liveness::default(),
            warnings: Vec::new(),
        };
        let holders = Self {
            host,
            claims: state.open(Place::Claims),
            containers: Mutex::new(Containers::new(
                saved.values().flat_map(|record| record.0.clone()),
                Instant::now(),
            )),
            records,
            saved: Mutex::new(saved),
            checkpoint_path: plugin_dir.join(CHECKPOINT),
            inventory,
            pods,
            readers: Default::default(),
            snapshot: watch::Sender::new(Arc::new(snapshot)),
        };
        holders.update(Instant::now(), |_, _| ());
        holders
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshot.subscribe()
    }

    /// Returns a snapshot with the latest devices and claims, for a decision on who gets a device.
    pub fn now(&self) -> Arc<Snapshot> {
        let last = self.snapshot.borrow().clone();
        let is_current =
            last.served.inventory == *self.inventory.borrow() && last.claims == self.claims.contents();
        if is_current { last } else { self.update(Instant::now(), |_, _| ()) }
    }

    /// Notes that a container has just been given these ids.
    pub fn admit(&self, table: &UnitTable, ids: &[String], now: Instant) {
        self.update(now, |containers, next| containers.admit(&next.served, table, ids, now));
    }

    /// Fails while a pod of this claim that has left the API server still runs. It blocks.
    ///
    /// Once a minute, the kubelet has the claims of such pods unprepared without waiting for their containers. It asks
    /// again when it has stopped them, and removes the cgroup only after that.
    pub fn check_stopped(&self, claim: &str) -> Result<()> {
        let now = self.now();
        for pod in now.claims.records.get(claim).into_iter().flat_map(PreparedClaim::reserved_for).unique() {
            let is_deleted = self.pods.borrow().active().all(|active| active.uid != pod);
            ensure!(
                !is_deleted || !CgroupReader::default().has_processes(&self.host, pod),
                "its pod {pod} was deleted, and still has processes"
            );
        }
        Ok(())
    }

    pub fn set_allocated(&self, claims: Vec<ResourceClaim>) {
        self.update(Instant::now(), |_, next| next.allocated = Some(Arc::new(claims)));
    }

    /// Makes a change, works out all that follows from the inputs, and publishes the result if it differs.
    fn update(&self, now: Instant, change: impl FnOnce(&mut Containers, &mut Snapshot)) -> Arc<Snapshot> {
        let mut containers = lock(&self.containers);
        let last = self.snapshot.borrow().clone();
        let mut next = Snapshot { claims: self.claims.contents(), ..Snapshot::clone(&last) };
        change(&mut containers, &mut next);
        next.warnings = [self.records.contents().warnings(), next.claims.warnings()].concat();

        // An unreadable checkpoint ends no holder, and shows no other plugin.
        let checkpoint = next.checkpoint.clone().ok();
        let known = checkpoint.clone().unwrap_or_default();
        let inventory = self.inventory.borrow().clone();
        let unrecorded = other_plugins::unrecorded(&known, &containers.recorded, &next.liveness);
        let served = last.served.next(inventory.clone(), |table| {
            let may_skip = inventory.is_default_config && last.served.table(table.name()).is_none();
            let warning = may_skip.then(|| other_plugins::skip_warning(table, &known, &unrecorded)).flatten();
            warning.map(|warning| next.warnings.push(warning)).is_none()
        });
        checkpoint.iter().for_each(|checkpoint| containers.follow(checkpoint, &served, now));
        if served != *last.served {
            containers.compare(&served);
            next.served = Arc::new(served);
        }
        containers.refresh(&next.liveness, &self.host);
        let unrecorded = other_plugins::unrecorded(&known, &containers.recorded, &next.liveness);
        next.warnings.extend(other_plugins::warnings(&next.served, &unrecorded, &next.liveness.pods));
        next.warnings.extend(next.followed_warnings());

        let holders = containers
            .all()
            .chain(next.claims().flat_map(|claim| claim.held.values()))
            .cloned()
            .collect_vec();
        if holders != *last.holders || next.served != last.served {
            next.holdings = Arc::new(
                holdings::find(&next.served.resources, &holders).iter().map(|held| held.key).collect(),
            );
            next.holders = Arc::new(holders);
        }
        if next != *last {
            self.snapshot.send_replace(Arc::new(next));
        }
        self.snapshot.borrow().clone()
    }
}

#[cfg(test)]
mod tests;
