//! Serves the inventory through the kubelet's device plugin API.
//!
//! Each resource is cut into [`units`], and gets an `endpoint` that keeps its `service` registered.
//! The kubelet's [`checkpoint`] says which pod has which ids, and [`holders`] which devices those stand for.

mod admission_history;
mod admissions;
mod allocator;
pub mod checkpoint;
pub mod device_list;
mod directory;
mod endpoint;
pub mod holders;
pub mod holdings;
pub mod prefer;
pub mod proto;
mod service;
pub mod stale_ids;
pub mod units;
mod write_back;

use std::{collections::HashMap, convert::Infallible, path::PathBuf, sync::Arc};

use anyhow::{Result, bail};
use itertools::Itertools;
use linkmap::model::Resource;
use linkmap_daemon::log::WarningLog;
use tokio::{
    sync::{Mutex, Notify, SetOnce, watch},
    task::{AbortHandle, JoinSet},
};

use self::{
    admissions::Admissions,
    allocator::Allocator,
    checkpoint::CheckpointResult,
    endpoint::Kubelet,
    holders::{Holders, liveness},
    holdings::HoldingsWatch,
    units::{Served, UnitTable},
};
use super::{metrics::Metrics, socket};
use crate::{
    api_server::ApiAccess,
    inventory::{Inventory, holders::Holder},
    pods::Pods,
    prepare::Preparer,
};

/// Holds the front end's flags and channels.
pub struct DevicePluginFrontend {
    pub plugin_dir: PathBuf,
    pub pod_resources_socket: PathBuf,
    pub inventory: watch::Receiver<Arc<Inventory>>,
    pub pods: watch::Receiver<Arc<Pods>>,
    pub preparer: Preparer,
    pub holders: Arc<Holders>,
    /// Lists the claims that have devices through DRA.
    pub claims: watch::Receiver<Arc<Vec<Holder>>>,
    /// Publishes what the kubelet is being offered.
    pub served: watch::Sender<Arc<Served>>,
    /// Publishes the kubelet's checkpoint.
    pub checkpoint: watch::Sender<CheckpointResult>,
    pub metrics: Arc<Metrics>,
    /// Is notified whenever the kubelet has accepted a resource.
    pub registered: Arc<Notify>,
}

impl DevicePluginFrontend {
    /// Follows which pod has which ids.
    pub fn holdings(&self) -> HoldingsWatch {
        HoldingsWatch {
            served: self.served.subscribe(),
            checkpoint: self.checkpoint.subscribe(),
            pods: self.pods.clone(),
        }
    }

    /// Runs all of the front end's tasks.
    pub async fn run(self, api: &SetOnce<ApiAccess>) -> Result<Infallible> {
        socket::remove_dead(&self.plugin_dir).await;
        let (directory_sender, directory) = watch::channel(());
        let holdings = self.holdings();
        let kubelet = Kubelet {
            plugin_dir: self.plugin_dir.clone(),
            directory: directory.clone(),
            registering: Mutex::default(),
            registered: self.registered.clone(),
        };
        let admissions =
            Admissions::new(self.pod_resources_socket.clone(), self.served.subscribe(), self.pods.clone());
        let allocator = Allocator {
            admissions,
            holders: self.holders.clone(),
            claims: self.claims.clone(),
            holdings: holdings.clone(),
            preparer: self.preparer.clone(),
            metrics: self.metrics.clone(),
        };
        tokio::select! {
            ended = self.keep_endpoints(holdings.clone(), Arc::new(kubelet), Arc::new(allocator)) => ended,
            never = directory::watch(&self.plugin_dir, directory_sender) => match never {},
            never = checkpoint::follow(&self.plugin_dir, directory, &self.checkpoint) => match never {},
            never = self.holders.run(holdings.clone()) => match never {},
            never = write_back::run(holdings, api) => match never {},
        }
    }

    /// Keeps one endpoint running for each resource that has `api: device-plugin`.
    async fn keep_endpoints(
        &self,
        mut holdings: HoldingsWatch,
        kubelet: Arc<Kubelet>,
        allocator: Arc<Allocator>,
    ) -> Result<Infallible> {
        let mut endpoints = HashMap::<String, (watch::Sender<Arc<UnitTable>>, AbortHandle)>::new();
        let (mut inventories, mut tasks, mut log) =
            (self.inventory.clone(), JoinSet::new(), WarningLog::default());
        loop {
            let (inventory, now) = (inventories.borrow_and_update().clone(), holdings.now());
            let mut resources = inventory
                .device_plugin_resources()
                .map(|resource| now.served.table_for(resource))
                .collect_vec();
            if let Ok(checkpoint) = &now.checkpoint {
                let may_skip = |name: &str| inventory.is_default_config && !endpoints.contains_key(name);
                let check = |resources: &mut _, cgroups| {
                    let live_pod = |uid: &str| liveness::describe_if_alive(uid, &now.pods, &cgroups);
                    stale_ids::check(resources, checkpoint, &self.holders.all(), may_skip, live_pod)
                };
                // Reading the cgroups takes a while, and matters only if some pod would be named.
                let names_a_pod = !check(&mut resources.clone(), None).is_empty();
                log.set(check(
                    &mut resources,
                    if names_a_pod { self.holders.read_cgroups().await } else { None },
                ));
            }
            let served = Served { inventory, resources };

            for (name, (_, task)) in endpoints.extract_if(|name, _| !served.names().contains(name.as_str())) {
                tracing::info!("{name} is no longer offered");
                task.abort();
                self.metrics.remove(&name);
            }
            for table in &served.resources {
                match endpoints.get(table.name()) {
                    Some((sender, _)) if Arc::ptr_eq(&sender.borrow(), table) => {}
                    Some((sender, _)) => {
                        log_health(&sender.send_replace(table.clone()).resource, &table.resource)
                    }
                    None => {
                        let (sender, receiver) = watch::channel(table.clone());
                        let task = tasks.spawn(endpoint::run(receiver, kubelet.clone(), allocator.clone()));
                        endpoints.insert(table.name().to_owned(), (sender, task));
                    }
                }
            }
            if !served.is_same_as(&now.served) {
                self.served.send_replace(Arc::new(served));
            }

            tokio::select! {
                Ok(()) = inventories.changed() => {}
                () = holdings.changed() => {}
                Some(Err(ended)) = tasks.join_next() => if !ended.is_cancelled() {
                    bail!("a resource's task failed: {ended}");
                },
            }
        }
    }
}

fn log_health(before: &Resource, now: &Resource) {
    let was_healthy: HashMap<_, _> =
        before.devices.iter().map(|old| (&old.info.id, old.info.healthy)).collect();
    for info in now.devices.iter().map(|device| &device.info) {
        if was_healthy.get(&info.id) != Some(&info.healthy) {
            tracing::info!(
                "{} of {} is {}",
                info.id,
                now.name,
                if info.healthy { "healthy" } else { "unhealthy" }
            );
        }
    }
}

#[cfg(test)]
mod tests;
