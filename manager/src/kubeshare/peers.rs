//! Which nodes are connected for time shares, and when each was last heard.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Weak},
};

use linkmap_api::kubeshare::STALE_AFTER;
use tokio::{sync::watch, time::Instant};

use crate::{
    ledger::Ledger,
    place::{Misfit, Placement},
};

/// So that one stranger cannot take every connection.
const MAX_PER_ADDRESS: usize = 32;

pub struct Peers {
    /// Since when nodes could connect, if they can at all.
    listening: Option<Instant>,
    /// Only time makes a node stale. The end of a connection says nothing, as there may be a newer one.
    nodes: HashMap<String, (Instant, watch::Sender<()>)>,
    slots: HashMap<IpAddr, Weak<()>>,
    reported: HashMap<IpAddr, Instant>,
}

impl Peers {
    pub fn new(is_listening: bool) -> Self {
        Self {
            listening: is_listening.then(Instant::now),
            nodes: HashMap::new(),
            slots: HashMap::new(),
            reported: HashMap::new(),
        }
    }

    /// Counts against the address until it is dropped.
    pub fn slot(&mut self, address: IpAddr) -> Option<Arc<()>> {
        self.slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = self.slots.get(&address).and_then(Weak::upgrade).unwrap_or_default();
        self.slots.insert(address, Arc::downgrade(&slot));
        Some(slot).filter(|slot| Arc::strong_count(slot) <= MAX_PER_ADDRESS)
    }

    /// At most once a minute for each address, since a refused client keeps coming back.
    pub fn report(&mut self, address: IpAddr, cause: String) {
        self.reported.retain(|_, time| time.elapsed() < STALE_AFTER);
        self.reported.entry(address).or_insert_with(|| {
            tracing::warn!("the time share connection from {address} ended: {cause}");
            Instant::now()
        });
    }

    /// Ticks when the node's pods change, and closes when a newer connection takes over.
    pub fn connect(&mut self, node: &str) -> watch::Receiver<()> {
        let (sender, receiver) = watch::channel(());
        self.nodes.insert(node.to_owned(), (Instant::now(), sender));
        receiver
    }

    pub fn heard(&mut self, node: &str) {
        self.nodes.entry(node.to_owned()).and_modify(|(time, _)| *time = Instant::now());
    }

    pub fn wake(&self, nodes: &[String]) {
        nodes
            .iter()
            .filter_map(|node| self.nodes.get(node))
            .for_each(|(_, changes)| changes.send_replace(()));
    }

    pub fn connected(&self) -> usize {
        self.nodes.values().filter(|(_, changes)| !changes.is_closed()).count()
    }

    /// A time share is not placed where its quota would not arrive. A node that has never
    /// connected is expected to only if its pods cannot run without that.
    pub fn admits(&self, ledger: &Ledger, node: &str, placement: &Placement) -> Result<(), Misfit> {
        let must_connect =
            || ledger.node(node).is_some_and(|node| node.shelves.iter().any(|shelf| shelf.offer.time_shared));
        if placement.port.is_none() || !self.nodes.contains_key(node) && !must_connect() {
            return Ok(());
        }
        match self.nodes.get(node).map(|(time, _)| *time).or(self.listening) {
            Some(heard) if heard.elapsed() <= STALE_AFTER => Ok(()),
            Some(_) => Err(Misfit::Unfit("the node has not asked for its time shares for 60 s".into())),
            None => Err(Misfit::Unfit(
                "`limit: gemini` needs linkmap-manager to run with --kubeshare-listen".into(),
            )),
        }
    }
}
