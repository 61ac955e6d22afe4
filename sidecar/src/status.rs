//! Answers /readyz and /metrics.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::AtomicU64},
    time::{Instant, SystemTime},
};

use linkmap::model::{Graph, Link};
use linkmap_daemon::status::Monitored;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use crate::{
    failure::{Cause, Failure},
    reading::Reading,
};

/// Holds what readiness and metrics are worked out from.
pub struct Status {
    started: Instant,
    failures: Family<[(&'static str, &'static str); 1], Counter>,
    write_failures: Counter,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    good: Option<(Arc<Reading>, Instant)>,
    current_until: Option<SystemTime>,
    problem: Option<String>,
    widest_links: Vec<Link>,
}

impl Status {
    pub fn new() -> Self {
        let failures = Family::<_, Counter>::default();
        for (_, name) in Cause::ALL {
            failures.get_or_create_owned(&[("cause", name)]);
        }
        Self {
            started: Instant::now(),
            failures,
            write_failures: Counter::default(),
            state: Mutex::default(),
        }
    }

    pub fn failed(&self, failure: &Failure) {
        self.failures.get_or_create(&[("cause", failure.cause.name())]).inc();
        self.state().problem = Some(failure.to_string());
    }

    pub fn read(
        &self,
        reading: &Arc<Reading>,
        widest_links: Vec<Link>,
        written: &anyhow::Result<()>,
        until: SystemTime,
    ) {
        let mut state = self.state();
        state.good = Some((reading.clone(), Instant::now()));
        state.widest_links = widest_links;
        state.current_until = written.is_ok().then_some(until);
        state.problem = written.as_ref().err().map(|error| format!("{error:#}"));
        self.write_failures.inc_by(written.is_err().into());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Returns each link's lanes. One that has died has 0, so that an alert can compare it with its past.
    fn lanes(&self) -> Family<[(&'static str, String); 2], Gauge> {
        let lanes = Family::<_, Gauge>::default();
        let Some((reading, _)) = &self.good else { return lanes };
        let (topology, graph) = (&reading.topology, Graph::new(&reading.topology));
        for Link { a, b, .. } in &self.widest_links {
            let now = topology.position(a).zip(topology.position(b)).map_or(0, |(a, b)| graph.lanes(a, b));
            lanes.get_or_create(&[("a", a.clone()), ("b", b.clone())]).set(now.into());
        }
        lanes
    }
}

impl Monitored for Status {
    fn ready(&self) -> Result<(), String> {
        let state = self.state();
        if state.current_until.is_some_and(|time| SystemTime::now() < time) {
            return Ok(());
        }
        Err(format!("the labels are not current: {}", state.problem.as_deref().unwrap_or("no reading yet")))
    }

    fn metrics(&self, registry: &mut Registry) {
        let state = self.state();
        let age = Gauge::<f64, AtomicU64>::default();
        age.set(state.good.as_ref().map_or(self.started, |(_, time)| *time).elapsed().as_secs_f64());
        registry.register("reading_failures", "Readings that were not used, by cause", self.failures.clone());
        registry.register("reading_age_seconds", "Time since the last good reading, or else the start", age);
        registry.register(
            "label_write_failures",
            "Failed writes of the label file",
            self.write_failures.clone(),
        );
        registry.register("link_lanes", "Lanes between two cards", state.lanes());
        if let Some((reading, _)) = &state.good {
            let degraded = ConstGauge::new(i64::from(reading.topology.is_degraded()));
            registry.register("degraded", "1 while a port or card has failed or is degraded", degraded);
        }
    }
}
