//! Serves the inventory through the kubelet's device plugin API.
//!
//! Each resource gets an `endpoint` that keeps its `service` registered. The `allocator` decides whether a container
//! may have its ids, `readmission` has it outlive a restart of the kubelet, and the [`sweep`] removes its files once it
//! has ended.

mod admission_history;
mod admissions;
mod allocator;
pub mod device_list;
mod endpoint;
pub mod prefer;
mod readmission;
mod service;
pub mod sweep;
mod write_back;

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use anyhow::{Result, bail};
use linkmap::model::Resource;
use tokio::{
    sync::{SetOnce, watch},
    task::{AbortHandle, JoinSet},
};

pub use self::{admissions::Admissions, allocator::Allocator, endpoint::Kubelet, readmission::Readmission};
use crate::{api_server::ApiAccess, inventory::units::UnitTable, kubelet::socket};

/// Runs all of the front end's tasks.
pub async fn run(kubelet: Kubelet, allocator: Allocator, api: &SetOnce<ApiAccess>) -> Result<Infallible> {
    socket::remove_dead(&kubelet.plugin_dir).await;
    let (kubelet, allocator) = (Arc::new(kubelet), Arc::new(allocator));
    tokio::select! {
        never = write_back::run(allocator.holders.subscribe(), api) => match never {},
        failed = kubelet.readmission.run(&allocator, kubelet.directory.clone()) => failed,
        failed = keep_endpoints(kubelet.clone(), allocator.clone()) => failed,
    }
}

/// Keeps one endpoint running for each resource that has `api: device-plugin`, or whose ids are spared.
async fn keep_endpoints(kubelet: Arc<Kubelet>, allocator: Arc<Allocator>) -> Result<Infallible> {
    let mut endpoints = HashMap::<String, (watch::Sender<Arc<UnitTable>>, AbortHandle)>::new();
    let mut snapshots = allocator.holders.subscribe();
    let mut spared = kubelet.readmission.spared.subscribe();
    let mut tasks = JoinSet::new();
    loop {
        let now = snapshots.borrow_and_update().clone();
        kubelet.readmission.update(&now);
        let mut tables: Vec<_> = now.served.own_tables().cloned().collect();
        for name in spared.borrow_and_update().keys() {
            let resource = now.inventory().unoffered.iter().find(|resource| resource.name == *name);
            tables.extend(resource.map(|resource| Arc::new(UnitTable::new(resource.clone()))));
        }
        for (name, (_, task)) in
            endpoints.extract_if(|name, _| tables.iter().all(|table| table.name() != name))
        {
            tracing::info!("{name} is no longer offered");
            task.abort();
            if now.inventory().dra_resources().all(|resource| resource.name != name) {
                allocator.metrics.remove(&name);
            }
        }
        drop(now);
        for table in &tables {
            match endpoints.get(table.name()) {
                Some((sender, _)) if *sender.borrow() == *table => {}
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

        tokio::select! {
            Ok(()) = snapshots.changed() => {}
            Ok(()) = spared.changed() => {}
            Some(Err(ended)) = tasks.join_next() => if !ended.is_cancelled() {
                bail!("a resource's task failed: {ended}");
            },
        }
    }
}

fn log_health(before: &Resource, now: &Resource) {
    let was_healthy: HashMap<_, _> =
        before.devices.iter().map(|old| (&old.info.id, old.info.healthy)).collect();
    for info in now.devices.iter().map(|device| &device.info) {
        if was_healthy.get(&info.id) != Some(&info.healthy) {
            let health = if info.healthy { "healthy" } else { "unhealthy" };
            tracing::info!("{} of {} is {health}", info.id, now.name);
        }
    }
}

#[cfg(test)]
mod tests;
