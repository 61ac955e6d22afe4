//! Readiness and metrics.

use std::collections::BTreeMap;

use itertools::Itertools;
use linkmap_daemon::status::Monitored;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};
use tokio::sync::watch;

use crate::shared::Shared;

type ByResource<T> = Family<[(&'static str, String); 1], T>;

#[derive(Default)]
pub struct Status {
    /// Rules that have yet to be scanned for the first time.
    pub unscanned: Gauge,
    pub faults: Gauge,
    /// Each source that should work, with the reason if its driver does not answer.
    pub sources: watch::Sender<BTreeMap<&'static str, Option<String>>>,
    registered: ByResource<Gauge>,
    registrations: ByResource<Counter>,
    allocations: ByResource<Counter>,
    unconnected: ByResource<Counter>,
    refusals: ByResource<Counter>,
}

/// Counts as registered until it is dropped.
pub struct Registration(Gauge);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn of<T: Default + Clone>(family: &ByResource<T>, resource: &str) -> T {
    family.get_or_create_owned(&[("resource", resource.to_owned())])
}

impl Status {
    pub fn registered(&self, resource: &str) -> Registration {
        of(&self.registrations, resource).inc();
        // So that the first event shows as an increase.
        for family in [&self.allocations, &self.unconnected, &self.refusals] {
            of(family, resource);
        }
        let gauge = of(&self.registered, resource);
        gauge.inc();
        Registration(gauge)
    }

    pub fn allocated(&self, resource: &str, is_connected: bool) {
        of(&self.allocations, resource).inc();
        of(&self.unconnected, resource).inc_by((!is_connected).into());
    }

    pub fn refused(&self, resource: &str) {
        of(&self.refusals, resource).inc();
    }
}

impl Monitored for Shared {
    fn ready(&self) -> Result<(), String> {
        let resources = self.resources.borrow();
        let names = resources.iter().map(|resource| resource.name());
        let sources = self.status.sources.borrow();
        let down = sources
            .iter()
            .filter_map(|(source, cause)| Some(format!("{source}: {}", cause.as_ref()?)))
            .join("; ");
        match names.filter(|name| of(&self.status.registered, name).get() == 0).join(", ") {
            _ if self.status.unscanned.get() > 0 => Err("still looking for devices".into()),
            _ if !down.is_empty() => Err(format!("a source's driver does not answer: {down}")),
            waiting if waiting.is_empty() => Ok(()),
            waiting => Err(format!("not registered with the kubelet: {waiting}")),
        }
    }

    fn metrics(&self, registry: &mut Registry) {
        let Status { faults, registrations, allocations, unconnected, refusals, .. } = &self.status;
        let (devices, registered) = (Family::<_, Gauge>::default(), ByResource::<Gauge>::default());
        for resource in self.resources.borrow().iter() {
            let name = resource.name();
            of(&registered, name).set(of(&self.status.registered, name).get());
            for (health, healthy) in [("healthy", true), ("unhealthy", false)] {
                let count = resource.pool.cards.iter().filter(|card| card.device.healthy == healthy).count();
                devices
                    .get_or_create(&[("resource", name.to_owned()), ("health", health.to_owned())])
                    .set(count as i64);
            }
        }
        let source_up = Family::<_, Gauge>::default();
        for (&source, cause) in self.status.sources.borrow().iter() {
            source_up.get_or_create(&[("source", source)]).set(cause.is_none().into());
        }
        registry.register("source_up", "1 while the source's driver answers", source_up);
        registry.register("devices", "Cards, tiles or nodes, by health", devices);
        registry.register("registered", "1 while the kubelet has the resource", registered);
        registry.register("registrations", "Registrations with the kubelet", registrations.clone());
        registry.register("allocations", "Sets of devices that the kubelet asked for", allocations.clone());
        registry.register(
            "unconnected_picks",
            "Those of them that links did not connect",
            unconnected.clone(),
        );
        registry.register("refusals", "Containers that were refused", refusals.clone());
        registry.register(
            "config_faults",
            "Bad files and rules that are being worked around",
            faults.clone(),
        );
        if *self.wants_pods.borrow() {
            let synced = ConstGauge::new(i64::from(self.pods.borrow().synced));
            registry.register("pod_watch_up", "1 while the node's pods are being watched", synced);
        }
    }
}
