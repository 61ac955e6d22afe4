//! Tracks which nodes are connected for time shares, and when each was last heard.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Weak},
};

use linkmap_k8s::kubeshare::{CardList, STALE_AFTER};
use tokio::{sync::watch, time::Instant};

use crate::{
    ledger::{Ledger, Node},
    place::{Demands, Rejection},
    pod_request::PodRequest,
};

/// This keeps one address from taking every connection.
const MAX_PER_ADDRESS: usize = 32;

/// The connections for time shares, by node.
pub struct KubeshareClients {
    is_listening: bool,
    /// Lists each node's clients. It can have several, as while one pod replaces another.
    nodes: HashMap<String, Vec<Client>>,
    slots: HashMap<IpAddr, Weak<()>>,
    reported: HashMap<IpAddr, Instant>,
}

/// What is known of one connection.
struct Client {
    devices: CardList,
    heard: watch::Receiver<Instant>,
    changes: watch::Sender<()>,
}

impl Client {
    fn is_open(&self) -> bool {
        !self.changes.is_closed()
    }

    fn is_fresh(&self) -> bool {
        self.heard.borrow().elapsed() <= STALE_AFTER
    }
}

impl KubeshareClients {
    pub fn new(is_listening: bool) -> Self {
        Self { is_listening, nodes: HashMap::new(), slots: HashMap::new(), reported: HashMap::new() }
    }

    /// Takes one of the connections that an address may have, until the result is dropped.
    pub fn slot(&mut self, address: IpAddr) -> Option<Arc<()>> {
        self.slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = self.slots.get(&address).and_then(Weak::upgrade).unwrap_or_default();
        self.slots.insert(address, Arc::downgrade(&slot));
        Some(slot).filter(|slot| Arc::strong_count(slot) <= MAX_PER_ADDRESS)
    }

    /// Logs why a connection ended, at most once a minute for each address, since a refused client keeps
    /// coming back.
    pub fn report(&mut self, address: IpAddr, cause: String) {
        self.reported.retain(|_, time| time.elapsed() < STALE_AFTER);
        self.reported.entry(address).or_insert_with(|| {
            tracing::warn!("the time share connection from {address} ended: {cause}");
            Instant::now()
        });
    }

    /// Adds a client. It returns a sender for the time of each heartbeat, and a receiver that ticks when the
    /// node's pods change.
    pub fn connect(
        &mut self,
        node: &str,
        devices: CardList,
    ) -> (watch::Sender<Instant>, watch::Receiver<()>) {
        let (heard, last_heard) = watch::channel(Instant::now());
        let (notify, changes) = watch::channel(());
        let clients = self.nodes.entry(node.to_owned()).or_default();
        clients.retain(Client::is_open);
        clients.push(Client { devices, heard: last_heard, changes: notify });
        (heard, changes)
    }

    pub fn wake(&self, nodes: &[String]) {
        for client in nodes.iter().filter_map(|node| self.nodes.get(node)).flatten() {
            client.changes.send_replace(());
        }
    }

    pub fn connected(&self) -> usize {
        let is_live = |client: &Client| client.is_open() && client.is_fresh();
        self.nodes.values().filter(|clients| clients.iter().any(is_live)).count()
    }

    /// Returns what a pod needs of a node. A time share may go only to a card that one of its clients has listed.
    pub fn demands<'a>(
        &self,
        ledger: &'a Ledger,
        node: &str,
        request: &'a PodRequest,
    ) -> Result<Demands<'a>, Rejection> {
        let mut demands = Demands::new(ledger, node, request)?;
        // A node that has never connected is expected to only if its pods cannot run without that.
        let must_connect = |node: &Node| node.resources.iter().any(|offered| offered.spec.time_shared);
        let is_expected = || self.nodes.contains_key(node) || demands.node.is_some_and(must_connect);
        let timed = demands.all.iter_mut().find_map(|demand| Some((demand.offered, demand.time.as_mut()?)));
        let Some((offered, time)) = timed.filter(|_| is_expected()) else { return Ok(demands) };
        if !self.is_listening {
            return Err(Rejection::Unresolvable(
                "`limit: gemini` needs linkmap-manager to run with --kubeshare-listen".into(),
            ));
        }
        let clients = self.current_clients(node);
        if clients.is_empty() {
            return Err(Rejection::Unschedulable("neither linkmap-plugin nor KubeShare's client on the node has sent the manager a heartbeat in the last 60 s".into()));
        }
        for (is_open, card) in time.is_open.iter_mut().zip(&offered.spec.devices) {
            *is_open &= clients.iter().any(|client| client.devices.0.contains_key(&card.info.id));
        }
        Ok(demands)
    }

    /// Returns the clients that were heard lately. One that has left counts only while there is no
    /// other, since it is probably about to connect again.
    fn current_clients(&self, node: &str) -> Vec<&Client> {
        let fresh = self.nodes.get(node).into_iter().flatten().filter(|client| client.is_fresh());
        let (open, closed): (Vec<_>, Vec<_>) = fresh.partition(|client| client.is_open());
        if open.is_empty() { closed } else { open }
    }
}
