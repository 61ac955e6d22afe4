//! Answers /readyz and /metrics.

use std::sync::Arc;

use itertools::Itertools;
use linkmap::model::{Device, Resource};
use linkmap_daemon::status::Monitored;
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use tokio::sync::watch;

use super::{metrics::Metrics, outages};
use crate::{
    holders::{Snapshot, Usage},
    inventory::units::Served,
};

/// What readiness and metrics are worked out from.
pub struct Status {
    pub holders: watch::Receiver<Arc<Snapshot>>,
    /// Says why some resources are not offered through DRA, if so.
    pub dra_problem: watch::Receiver<Option<String>>,
    /// Is set to true at each of the kubelet's probes.
    pub kubelet_calls: watch::Sender<bool>,
    pub metrics: Arc<Metrics>,
}

impl Monitored for Status {
    fn ready(&self) -> Result<(), String> {
        let served = self.holders.borrow().served.clone();
        let Served { inventory, resources, .. } = &*served;
        let down = outages(inventory).join("; ");
        let waiting = to_register(resources).filter(|name| !self.metrics.is_registered(name)).join(", ");
        if !down.is_empty() {
            Err(format!("a source's driver does not answer: {down}"))
        } else if !inventory.missing_rights.is_empty() {
            Err(inventory.missing_rights.join("; "))
        } else if !inventory.is_complete {
            Err("still looking for devices".into())
        } else if !waiting.is_empty() {
            let dra_problem = self.dra_problem.borrow().clone();
            Err(dra_problem.unwrap_or(format!("not registered with the kubelet: {waiting}")))
        } else {
            Ok(())
        }
    }

    fn note_probe(&self) {
        self.kubelet_calls.send_replace(true);
    }

    fn metrics(&self, registry: &mut Registry) {
        let now = self.holders.borrow().clone();
        let Served { inventory, resources, .. } = &*now.served;
        let source_up = Family::<_, Gauge>::default();
        for (&source, cause) in &inventory.outages {
            source_up.get_or_create(&[("source", source)]).set(cause.is_none().into());
        }
        let devices = Family::<_, Gauge>::default();
        for resource in resources {
            let counts = resource.devices.iter().counts_by(health);
            for health in ["healthy", "unhealthy", "cordoned"] {
                let count = counts.get(health).copied().unwrap_or(0);
                let labels = [("resource", resource.name.clone()), ("health", health.into())];
                devices.get_or_create(&labels).set(count as i64);
            }
        }
        registry.register("source_up", "1 while the source's driver answers", source_up);
        registry.register("devices", "Cards, their parts, or nodes, by health", devices);
        self.metrics.register(registry, to_register(resources));
        let errors = ConstGauge::new(inventory.errors as i64);
        registry.register(
            "config_faults",
            "Bad files, clashes, overflows and missing rights that are being worked around",
            errors,
        );
        if inventory.needs_pods {
            let synced = ConstGauge::new(i64::from(now.pods().is_synced()));
            registry.register("pod_watch_up", "1 while the node's pods are being watched", synced);
            let holders = card_holders(&now);
            registry.register("card_holder", "1 for each pod that holds a card, or some of it", holders);
        }
    }
}

/// Names the resources that the kubelet should have from this plugin.
fn to_register(resources: &[Arc<Resource>]) -> impl Iterator<Item = &str> {
    resources
        .iter()
        .filter(|resource| !resource.allocation.is_followed())
        .map(|resource| resource.name.as_str())
}

/// Names a device's state. A cordon is no fault, and hides none.
fn health(device: &Device) -> &'static str {
    match (device.info.healthy, device.is_cordoned) {
        (false, _) => "unhealthy",
        (true, true) => "cordoned",
        (true, false) => "healthy",
    }
}

fn card_holders(now: &Snapshot) -> Family<Vec<(&'static str, String)>, Gauge> {
    let holders = Family::<_, Gauge>::default();
    for (Usage { held, .. }, pod) in now.usage_of_known_pods() {
        let labels = [
            ("resource", &held.resource.name),
            ("card", &held.card().info.id),
            ("namespace", &pod.namespace),
            ("pod", &pod.name),
        ];
        let pci = held.card().info.pci.map(|address| ("pci", address.into()));
        let labels = labels.into_iter().map(|(name, value)| (name, value.clone())).chain(pci);
        holders.get_or_create(&labels.collect()).set(1);
    }
    holders
}
