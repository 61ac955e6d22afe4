//! Answers /readyz and /metrics.

use std::{sync::Mutex, time::Instant};

use anyhow::Result;
use linkmap::{
    input::failure::{Cause, Failure},
    model::{Graph, Link, Topology},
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
    widest_links: Vec<Link>,
    write_failures: u64,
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

    pub fn read(&self, topology: Topology, widest_links: Vec<Link>, written: &Result<()>, until: Instant) {
        let mut state = lock(&self.state);
        state.good = Some((topology, Instant::now()));
        state.widest_links = widest_links;
        state.current_until = written.is_ok().then_some(until);
        state.problem = written.as_ref().err().map(|error| format!("{error:#}"));
        state.write_failures += u64::from(written.is_err());
    }
}

impl State {
    /// Returns each link's lanes. One that has died has 0, so that an alert can compare it with its past.
    fn lanes(&self) -> Family<[(&'static str, String); 2], Gauge> {
        let lanes = Family::<_, Gauge>::default();
        let Some((topology, _)) = &self.good else { return lanes };
        let graph = Graph::new(topology);
        for Link { a, b, .. } in &self.widest_links {
            let now = topology.position(a).zip(topology.position(b)).map_or(0, |(a, b)| graph.lanes(a, b));
            lanes.get_or_create(&[("a", a.clone()), ("b", b.clone())]).set(now.into());
        }
        lanes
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
        if let Some((topology, _)) = &state.good {
            let degraded = ConstGauge::new(i64::from(topology.is_degraded()));
            registry.register("degraded", "1 while a port or card has failed or is degraded", degraded);
        }
    }
}
