//! Counts registrations and allocations.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::grant::{Grant, LINK_QUALITIES};

type ByResource<T> = Family<[(&'static str, String); 1], T>;

/// The metrics of the device plugin API and of DRA, by resource.
#[derive(Default)]
pub struct Metrics {
    registered: ByResource<Gauge>,
    registrations: ByResource<Counter>,
    allocations: ByResource<Counter>,
    unconnected: ByResource<Counter>,
    refusals: ByResource<Counter>,
    multi_card: Family<[(&'static str, String); 2], Counter>,
}

/// Keeps a resource counted as registered until it is dropped.
pub struct RegisteredGuard(Gauge);

impl Drop for RegisteredGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn of<T: Default + Clone>(family: &ByResource<T>, resource: &str) -> T {
    family.get_or_create_owned(&[("resource", resource.to_owned())])
}

/// Returns the labels of a series of allocations of several cards.
fn with_quality(resource: &str, quality: &str) -> [(&'static str, String); 2] {
    [("resource", resource.to_owned()), ("links", quality.to_owned())]
}

impl Metrics {
    pub fn count_registration(&self, resource: &str) -> RegisteredGuard {
        of(&self.registrations, resource).inc();
        // The series start at 0, so that the first event shows as an increase.
        for family in [&self.allocations, &self.unconnected, &self.refusals] {
            of(family, resource);
        }
        for quality in LINK_QUALITIES {
            self.multi_card.get_or_create_owned(&with_quality(resource, quality));
        }
        let gauge = of(&self.registered, resource);
        gauge.inc();
        RegisteredGuard(gauge)
    }

    pub fn count_grant(&self, grant: &Grant) {
        of(&self.allocations, &grant.resource.name).inc();
        of(&self.unconnected, &grant.resource.name).inc_by((!grant.is_connected).into());
        for quality in LINK_QUALITIES {
            let labels = with_quality(&grant.resource.name, quality);
            self.multi_card.get_or_create(&labels).inc_by((grant.quality() == Some(quality)).into());
        }
    }

    pub fn count_refusal(&self, resource: &str) {
        of(&self.refusals, resource).inc();
    }

    /// Drops the series of a resource that is no longer offered.
    pub fn remove(&self, resource: &str) {
        let labels = [("resource", resource.to_owned())];
        self.registered.remove(&labels);
        for family in [&self.registrations, &self.allocations, &self.unconnected, &self.refusals] {
            family.remove(&labels);
        }
        for quality in LINK_QUALITIES {
            self.multi_card.remove(&with_quality(resource, quality));
        }
    }

    pub fn is_registered(&self, resource: &str) -> bool {
        of(&self.registered, resource).get() > 0
    }

    /// Adds the metrics to `registry`. `registered` covers only the resources that are `served` now.
    pub fn register<'a>(&self, registry: &mut Registry, served: impl Iterator<Item = &'a str>) {
        let registered = ByResource::<Gauge>::default();
        for name in served {
            of(&registered, name).set(self.is_registered(name).into());
        }
        registry.register("registered", "1 while the kubelet has the resource", registered);
        registry.register("registrations", "Registrations with the kubelet", self.registrations.clone());
        registry.register("allocations", "Sets of devices that were given out", self.allocations.clone());
        registry.register(
            "unconnected_picks",
            "Those of them that links did not connect",
            self.unconnected.clone(),
        );
        registry.register(
            "multi_card_allocations",
            "Sets of several cards that were given out, by how well they are linked",
            self.multi_card.clone(),
        );
        registry.register("refusals", "Containers and claims that were refused", self.refusals.clone());
    }
}
