//! What the manager's tasks share, and its readiness and metrics.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kube::Client;
use linkmap_daemon::status::Monitored;
use prometheus_client::{
    metrics::{counter::Counter, gauge::ConstGauge},
    registry::Registry,
};
use tokio::sync::watch;

use crate::{kubeshare::Peers, ledger::Ledger, place::Placer, retry::Waiting};

pub struct State {
    pub(crate) client: Client,
    pub(crate) ledger: watch::Sender<Ledger>,
    pub(crate) binds: Counter,
    pub(crate) bind_failures: Counter,
    placer: Mutex<Placer>,
    peers: Mutex<Peers>,
    waiting: Mutex<Waiting>,
}

impl State {
    pub fn new(client: Client, serves_time_shares: bool) -> Self {
        let (ledger, binds, bind_failures, placer, waiting) = Default::default();
        Self {
            client,
            ledger,
            binds,
            bind_failures,
            placer,
            waiting,
            peers: Mutex::new(Peers::new(serves_time_shares)),
        }
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let (mut result, mut touched) = (None, Vec::new());
        self.ledger.send_modify(|ledger| {
            result = Some(change(ledger));
            touched = ledger.take_touched();
        });
        self.peers().wake(&touched);
        self.waiting().touch(touched);
        result.expect("send_modify calls its closure")
    }

    pub(crate) fn placer(&self) -> MutexGuard<'_, Placer> {
        self.placer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn peers(&self) -> MutexGuard<'_, Peers> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Monitored for State {
    fn ready(&self) -> Result<(), String> {
        self.ledger
            .borrow()
            .is_synced()
            .then_some(())
            .ok_or("linkmap-manager has not caught up with the API server".into())
    }

    fn metrics(&self, registry: &mut Registry) {
        let gauge = |value: usize| ConstGauge::new(value as i64);
        let (published, malformed) = self.ledger.borrow().node_counts();
        registry.register("binds", "Pods that were bound", self.binds.clone());
        registry.register("bind_failures", "Binds that were refused or failed", self.bind_failures.clone());
        registry.register("nodes", "Nodes that publish their devices", gauge(published));
        registry.register("malformed_nodes", "Nodes whose annotation cannot be read", gauge(malformed));
        registry.register(
            "kubeshare_nodes",
            "Nodes connected for time shares",
            gauge(self.peers().connected()),
        );
    }
}
