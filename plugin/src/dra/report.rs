//! Tells the log, the readiness probe and the metrics which resources DRA offers, and why it does not offer the others.

use std::collections::HashMap;

use itertools::Itertools;
use linkmap_daemon::log::WarningLog;
use tokio::sync::watch;

use super::{
    offer::Offer,
    slice::{self, Features},
};
use crate::report::metrics::{Metrics, RegisteredGuard};

const NO_SHARES: &str = "memory shares under `api: dra` need the feature gate DRAConsumableCapacity; switch it on, or use `api: device-plugin`";

/// Remembers what has been said of each resource.
pub struct Reporter<'a> {
    metrics: &'a Metrics,
    problem: &'a watch::Sender<Option<String>>,
    log: WarningLog,
    registered: HashMap<String, RegisteredGuard>,
}

impl<'a> Reporter<'a> {
    pub fn new(metrics: &'a Metrics, problem: &'a watch::Sender<Option<String>>) -> Self {
        Self { metrics, problem, log: WarningLog::default(), registered: HashMap::new() }
    }

    /// Takes in that the slice stands, on a cluster with these features, or else the reason why it does not.
    pub fn report(&mut self, offer: &Offer, outcome: Result<Features, String>, probe_failure: Option<&str>) {
        let resources = offer.resources.iter().map(|offered| &offered.resource);
        let (offered, missing): (Vec<_>, Vec<_>) = resources.partition(|resource| {
            outcome.as_ref().is_ok_and(|features| slice::is_supported(resource, *features))
        });
        let names = missing.iter().map(|resource| &resource.name).join(" and ");
        let cause = outcome.as_ref().err().map(String::as_str).or(probe_failure).unwrap_or(NO_SHARES);
        let problem = (!missing.is_empty()).then(|| format!("cannot offer {names}: {cause}"));
        self.log.set(problem.clone());
        self.problem.send_replace(problem);

        self.registered.retain(|name, _| offered.iter().any(|resource| resource.name == *name));
        for name in offered.iter().map(|resource| &resource.name) {
            self.registered.entry(name.clone()).or_insert_with(|| {
                tracing::info!("{name} is offered through DRA");
                self.metrics.count_registration(name)
            });
        }
    }
}
