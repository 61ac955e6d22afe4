//! What the manager's tasks share, and its readiness and metrics.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kube::Client;
use linkmap_daemon::status::Monitored;
use prometheus_client::{
    metrics::{counter::Counter, gauge::ConstGauge},
    registry::Registry,
};
use tokio::sync::watch;

use crate::{
    expected_binds::ExpectedBinds, kubeshare_clients::KubeshareClients, ledger::Ledger,
    nominations::Nominations, place::Placer, waiting::WaitingPods,
};

/// The ledger, and the caches and connections that placing a pod depends on.
///
/// Only the main thread takes several of these locks at once, and never across an `await`. So their order is free.
pub struct State {
    pub(crate) client: Client,
    pub(crate) ledger: watch::Sender<Ledger>,
    pub(crate) expected_binds: ExpectedBinds,
    pub(crate) binds: Counter,
    pub(crate) bind_failures: Counter,
    /// Is true if small jobs go to the fullest of equal nodes.
    pub(crate) packs: bool,
    placer: Mutex<Placer>,
    clients: Mutex<KubeshareClients>,
    waiting: Mutex<WaitingPods>,
    nominations: Mutex<Nominations>,
}

impl State {
    pub fn new(client: Client, serves_time_shares: bool) -> Self {
        Self {
            client,
            ledger: watch::Sender::default(),
            expected_binds: ExpectedBinds::default(),
            binds: Counter::default(),
            bind_failures: Counter::default(),
            packs: true,
            placer: Mutex::default(),
            waiting: Mutex::default(),
            nominations: Mutex::default(),
            clients: Mutex::new(KubeshareClients::new(serves_time_shares)),
        }
    }

    pub(crate) fn with_packing(self, packs: bool) -> Self {
        Self { packs, ..self }
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut outcome = None;
        self.ledger.send_modify(|ledger| outcome = Some((change(ledger), ledger.take_changed_nodes())));
        let (result, changed_nodes) = outcome.expect("send_modify calls its closure");
        self.clients().wake(&changed_nodes);
        self.waiting().note_changed_nodes(changed_nodes);
        result
    }

    pub(crate) fn placer(&self) -> MutexGuard<'_, Placer> {
        self.placer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn waiting(&self) -> MutexGuard<'_, WaitingPods> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn nominations(&self) -> MutexGuard<'_, Nominations> {
        self.nominations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn clients(&self) -> MutexGuard<'_, KubeshareClients> {
        self.clients.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Monitored for State {
    fn ready(&self) -> Result<(), String> {
        let is_synced = self.ledger.borrow().is_synced();
        is_synced.then_some(()).ok_or("linkmap-manager has not caught up with the API server".into())
    }

    fn metrics(&self, registry: &mut Registry) {
        let gauge = |value: usize| ConstGauge::new(value as i64);
        let (published, malformed) = self.ledger.borrow().node_counts();
        let connected = self.clients().connected();
        registry.register("binds", "Pods that were bound", self.binds.clone());
        registry.register("bind_failures", "Binds that were refused or failed", self.bind_failures.clone());
        registry.register("nodes", "Nodes that publish their devices", gauge(published));
        registry.register("malformed_nodes", "Nodes whose annotation cannot be read", gauge(malformed));
        registry.register("kubeshare_nodes", "Nodes connected for time shares", gauge(connected));
    }
}
