//! Answers /readyz and /metrics.

use std::sync::Arc;

use itertools::Itertools;
use linkmap_daemon::status::Monitored;
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use tokio::sync::watch;

use crate::{
    frontend::{device_plugin::units::Served, metrics::Metrics},
    pods::Pods,
};

/// Holds what readiness and metrics are worked out from.
pub struct Status {
    pub served: watch::Receiver<Arc<Served>>,
    /// Says why some resources are not offered through DRA, if so.
    pub dra_problem: watch::Receiver<Option<String>>,
    pub pods: watch::Receiver<Arc<Pods>>,
    pub metrics: Arc<Metrics>,
}

impl Monitored for Status {
    fn ready(&self) -> Result<(), String> {
        let served = self.served.borrow().clone();
        let outages = served.inventory.outages.iter();
        let down =
            outages.filter_map(|(source, cause)| Some(format!("{source}: {}", cause.as_ref()?))).join("; ");
        let resources = served.plain_resources();
        let names = resources.iter().map(|resource| &resource.name);
        match names.filter(|name| !self.metrics.is_registered(name)).join(", ") {
            _ if !down.is_empty() => Err(format!("a source's driver does not answer: {down}")),
            _ if !served.inventory.is_complete => Err("still looking for devices".into()),
            waiting if waiting.is_empty() => Ok(()),
            waiting => Err(self
                .dra_problem
                .borrow()
                .clone()
                .unwrap_or(format!("not registered with the kubelet: {waiting}"))),
        }
    }

    fn metrics(&self, registry: &mut Registry) {
        let served = self.served.borrow().clone();
        let (source_up, devices) = (Family::<_, Gauge>::default(), Family::<_, Gauge>::default());
        for (&source, cause) in &served.inventory.outages {
            source_up.get_or_create(&[("source", source)]).set(cause.is_none().into());
        }
        let resources = served.plain_resources();
        for resource in &resources {
            for (health, healthy) in [("healthy", true), ("unhealthy", false)] {
                let count = resource.devices.iter().filter(|device| device.info.healthy == healthy).count();
                devices
                    .get_or_create(&[("resource", resource.name.clone()), ("health", health.into())])
                    .set(count as i64);
            }
        }
        registry.register("source_up", "1 while the source's driver answers", source_up);
        registry.register("devices", "Cards, tiles or nodes, by health", devices);
        self.metrics.register(registry, resources.iter().map(|resource| resource.name.as_str()));
        let errors = ConstGauge::new(served.inventory.errors as i64);
        registry.register("config_faults", "Bad files and rules that are being worked around", errors);
        if served.inventory.needs_pods {
            let synced = ConstGauge::new(i64::from(self.pods.borrow().is_synced()));
            registry.register("pod_watch_up", "1 while the node's pods are being watched", synced);
        }
    }
}
