//! Answers /readyz and /metrics.

use std::{collections::HashMap, sync::Mutex, time::Instant};

use anyhow::Result;
use itertools::chain;
use linkmap::{
    input::failure::{Cause, Failure},
    model::{Address, DeviceInfo, Graph, Link, Topology},
    state::lock,
};
use linkmap_daemon::status::Monitored;
use prometheus_client::{
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use crate::pcie_metrics::{self, Labels, PcieFigures};

/// Names the labels of a series about one card, as the plugin's `card_holder` has them too.
const CARD: [&str; 2] = ["card", "pci"];

/// The facts from which readiness and metrics are worked out.
pub struct Status {
    started: Instant,
    failures: Family<[(&'static str, String); 1], Counter>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    good: Option<(Topology, Instant)>,
    current_until: Option<Instant>,
    problem: Option<String>,
    details: Details,
    write_failures: u64,
}

/// What the metrics need beside a reading's topology.
#[derive(Default)]
pub struct Details {
    pub widest_links: Vec<Link>,
    /// Maps the id of a card to the plugin's id for it, where the two differ.
    pub plugin_ids: HashMap<String, String>,
    /// Lists the cards that have left the topology, which only Intel's do.
    pub vanished: Vec<Address>,
    /// Has the PCIe links of each card, by its id.
    pub pcie: HashMap<String, PcieFigures>,
}

impl Status {
    pub fn new() -> Self {
        let failures = Family::<_, Counter>::default();
        for cause in Cause::ALL {
            failures.get_or_create_owned(&[("cause", cause.to_string())]);
        }
        Self { started: Instant::now(), failures, state: Mutex::default() }
    }

    pub fn failed(&self, failure: &Failure) {
        self.failures.get_or_create(&[("cause", failure.cause.to_string())]).inc();
        lock(&self.state).problem = Some(failure.to_string());
    }

    pub fn read(&self, topology: Topology, details: Details, written: &Result<()>, until: Instant) {
        let mut state = lock(&self.state);
        state.good = Some((topology, Instant::now()));
        state.details = details;
        state.current_until = written.is_ok().then_some(until);
        state.problem = written.as_ref().err().map(|error| format!("{error:#}"));
        state.write_failures += u64::from(written.is_err());
    }
}

impl State {
    /// Returns the two labels that name a card: one with the plugin's id, and one with the address, if it has one.
    fn name(&self, card: &DeviceInfo, [id, pci]: [&'static str; 2]) -> Labels {
        let name = self.details.plugin_ids.get(&card.id).unwrap_or(&card.id);
        chain!([(id, name.clone())], card.pci.map(|address| (pci, address.into()))).collect()
    }

    /// Returns each link's lanes. One that has died has 0, so that an alert can compare it with its past.
    fn lanes(&self) -> Family<Labels, Gauge> {
        let lanes = Family::<_, Gauge>::default();
        let Some((topology, _)) = &self.good else { return lanes };
        let graph = Graph::new(topology);
        for Link { a, b, .. } in &self.details.widest_links {
            let Some((at_a, at_b)) = topology.position(a).zip(topology.position(b)) else { continue };
            let labels = [
                vec![("a", a.clone()), ("b", b.clone())],
                self.name(&topology.devices[at_a], ["card_a", "pci_a"]),
                self.name(&topology.devices[at_b], ["card_b", "pci_b"]),
            ];
            lanes.get_or_create(&labels.concat()).set(graph.lanes(at_a, at_b).into());
        }
        lanes
    }

    fn faults(&self) -> Family<Labels, Gauge> {
        let faults = Family::<_, Gauge>::default();
        for card in self.good.iter().flat_map(|(topology, _)| &topology.devices) {
            faults.get_or_create(&self.name(card, CARD)).set((card.degraded || !card.healthy).into());
        }
        // The id that such a card had may be another's now.
        for address in &self.details.vanished {
            faults.get_or_create(&CARD.map(|label| (label, address.to_string())).into()).set(1);
        }
        faults
    }
}

impl Monitored for Status {
    fn ready(&self) -> Result<(), String> {
        let state = lock(&self.state);
        if state.current_until.is_some_and(|time| Instant::now() < time) {
            return Ok(());
        }
        Err(format!("the labels are not current: {}", state.problem.as_deref().unwrap_or("no reading yet")))
    }

    fn metrics(&self, registry: &mut Registry) {
        let state = lock(&self.state);
        let since = state.good.as_ref().map_or(self.started, |(_, time)| *time);
        let age = ConstGauge::new(since.elapsed().as_secs_f64());
        let write_failures = ConstCounter::new(state.write_failures);
        registry.register("reading_failures", "Readings that were not used, by cause", self.failures.clone());
        registry.register("reading_age_seconds", "Time since the last good reading, or else the start", age);
        registry.register("label_write_failures", "Failed writes of the label file", write_failures);
        registry.register("link_lanes", "Lanes between two cards", state.lanes());
        registry.register("card_fault", "1 while a card is degraded or unhealthy", state.faults());
        if let Some((topology, _)) = &state.good {
            let degraded = ConstGauge::new(i64::from(topology.is_degraded()));
            registry.register("degraded", "1 while a port or card has failed or is degraded", degraded);
            let with_links =
                |card: &DeviceInfo| Some((state.name(card, CARD), state.details.pcie.get(&card.id)?));
            pcie_metrics::register(registry, topology.devices.iter().filter_map(with_links));
        }
    }
}
