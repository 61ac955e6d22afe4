//! Records who holds what across the cluster, as a function of the watched nodes and pods and of this
//! process's own reservations. No I/O.
//!
//! A pod holds cards on the node that it is bound to. Before that it may *claim* cards on a node,
//! in its annotations, which every manager sees. A *reservation* is our own claim on its way there.

mod node;

use std::{collections::HashMap, sync::Arc, time::Duration};

use linkmap_k8s::{
    annotations, node_annotation,
    objects::{Metadata, NodeObject, Watched},
    pod::Pod,
    watch::WatchEvent,
};
use tokio::time::Instant;

pub use self::node::{Node, NodeResource, Usage};

/// A manager that dies between claiming and binding leaves its claim behind.
pub const CLAIM_LIFE: Duration = Duration::from_secs(30);

/// Holds what is kept of a Node object.
pub struct WatchedNode {
    pub name: String,
    pub annotation: Option<String>,
}

impl Watched for WatchedNode {
    type Object = NodeObject;

    fn salvage(json: &str) -> Self {
        NodeObject { metadata: Metadata::salvage(json), status: None }.into()
    }
}

impl From<NodeObject> for WatchedNode {
    fn from(NodeObject { metadata, .. }: NodeObject) -> Self {
        let annotation =
            metadata.annotations.and_then(|mut annotations| annotations.remove(node_annotation::ANNOTATION));
        Self { name: metadata.name.unwrap_or_default(), annotation }
    }
}

/// Holds every node's devices, and the pods that have or claim them.
#[derive(Default)]
pub struct Ledger {
    nodes: HashMap<String, Node>,
    /// Holds the live pods that ask for an extended resource, by UID.
    pods: HashMap<String, Arc<Pod>>,
    /// Says when each unbound pod's claim was first seen. Expired ones are removed.
    claims: HashMap<String, Instant>,
    reservations: HashMap<String, Arc<Pod>>,
    /// Counts how many nodes publish each resource.
    publishers: HashMap<String, usize>,
    changed_nodes: Vec<String>,
    nodes_synced: bool,
    pods_synced: bool,
}

fn bound_or_claimed_node(pod: &Pod) -> Option<&str> {
    pod.node.as_deref().or_else(|| pod.annotation(annotations::NODE))
}

impl Ledger {
    pub fn is_synced(&self) -> bool {
        self.nodes_synced && self.pods_synced
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn pod(&self, uid: &str) -> Option<&Arc<Pod>> {
        self.pods.get(uid)
    }

    pub fn is_published(&self, resource: &str) -> bool {
        self.publishers.contains_key(resource)
    }

    pub fn is_reserved(&self, uid: &str) -> bool {
        self.reservations.contains_key(uid)
    }

    /// Counts the nodes with a good annotation, and those with a malformed one.
    pub fn node_counts(&self) -> (usize, usize) {
        let count = |holds: fn(&Node) -> bool| self.nodes.values().filter(|node| holds(node)).count();
        (count(|node| !node.resources.is_empty()), count(|node| node.malformed.is_some()))
    }

    /// Returns the nodes that have changed since this was last called.
    pub fn take_changed_nodes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.changed_nodes)
    }

    /// Applies an event of the node watch, and returns a message for each annotation that has turned malformed.
    pub fn apply_nodes(&mut self, change: WatchEvent<WatchedNode>) -> Vec<String> {
        let updates = match change {
            WatchEvent::Listed(all) => {
                self.nodes_synced = true;
                let mut updates: HashMap<_, _> = self.nodes.keys().map(|name| (name.clone(), None)).collect();
                updates.extend(all.into_iter().map(|node| (node.name, node.annotation)));
                updates
            }
            WatchEvent::Applied(node) => [(node.name, node.annotation)].into(),
            WatchEvent::Deleted(node) => [(node.name, None)].into(),
            WatchEvent::Disconnected | WatchEvent::Resumed => {
                self.nodes_synced = matches!(change, WatchEvent::Resumed);
                HashMap::new()
            }
        };
        updates.into_iter().filter_map(|(name, annotation)| self.set_annotation(&name, annotation)).collect()
    }

    fn set_annotation(&mut self, name: &str, annotation: Option<String>) -> Option<String> {
        if self.node(name).and_then(|node| node.annotation.as_ref()) == annotation.as_ref() {
            return None;
        }
        let offered = |ledger: &Self| -> Vec<_> {
            ledger
                .node(name)
                .into_iter()
                .flat_map(|node| &node.resources)
                .map(|offered| offered.spec.name.clone())
                .collect()
        };
        for resource in offered(self) {
            self.publishers.entry(resource).and_modify(|count| *count -= 1);
        }
        self.edit(name, |node| node.set_annotation(annotation));
        for resource in offered(self) {
            *self.publishers.entry(resource).or_default() += 1;
        }
        self.publishers.retain(|_, count| *count > 0);
        Some(format!(
            "{name} gets no pods: its {} is malformed: {}",
            node_annotation::ANNOTATION,
            self.node(name)?.malformed.as_ref()?
        ))
    }

    pub fn apply_pods(&mut self, change: WatchEvent<Pod>, now: Instant) {
        match change {
            WatchEvent::Listed(all) => {
                let mut gone = self.pods.clone();
                for pod in all {
                    gone.remove(&pod.uid);
                    self.apply_pods(WatchEvent::Applied(pod), now);
                }
                gone.keys().for_each(|uid| self.remove(uid));
                self.pods_synced = true;
            }
            WatchEvent::Applied(pod) if !pod.ended && (pod.is_unreadable || !pod.containers.is_empty()) => {
                self.put(Arc::new(pod), now)
            }
            WatchEvent::Applied(pod) | WatchEvent::Deleted(pod) => self.remove(&pod.uid),
            WatchEvent::Disconnected => self.pods_synced = false,
            WatchEvent::Resumed => self.pods_synced = true,
        }
    }

    fn put(&mut self, pod: Arc<Pod>, now: Instant) {
        let uid = &pod.uid;
        let is_same_claim = |other: &Arc<Pod>| {
            (bound_or_claimed_node(other), other.assume_time())
                == (bound_or_claimed_node(&pod), pod.assume_time())
        };
        let since = if self.pods.get(uid).is_some_and(is_same_claim) {
            self.claims.get(uid).copied()
        } else {
            Some(now)
        };
        if self.reservations.get(uid).is_some_and(is_same_claim) {
            self.release(uid);
        }
        self.remove(uid);
        self.pods.insert(uid.clone(), pod.clone());
        if let Some(node) = bound_or_claimed_node(&pod).filter(|_| pod.node.is_some() || since.is_some()) {
            self.claims.extend(since.filter(|_| pod.node.is_none()).map(|since| (uid.clone(), since)));
            self.edit(node, |node| node.pods.push(pod.clone()));
        }
    }

    fn remove(&mut self, uid: &str) {
        self.claims.remove(uid);
        if let Some(pod) = self.pods.remove(uid) {
            self.take_off_node(&pod);
        }
    }

    pub fn expire_claims(&mut self, now: Instant) {
        let expired: Vec<_> = self.claims.extract_if(|_, since| now - *since > CLAIM_LIFE).collect();
        for (uid, _) in expired {
            if let Some(pod) = self.pods.get(&uid).cloned() {
                self.take_off_node(&pod);
            }
        }
    }

    /// Reserves the cards of `claimed`, which is the pod as it will be once its claim is written. The
    /// reservation ends when the watch shows that claim.
    pub fn reserve(&mut self, claimed: Arc<Pod>) {
        self.release(&claimed.uid);
        if let Some(node) = bound_or_claimed_node(&claimed) {
            self.edit(node, |node| node.pods.push(claimed.clone()));
        }
        self.reservations.insert(claimed.uid.clone(), claimed);
    }

    pub fn release(&mut self, uid: &str) {
        if let Some(claimed) = self.reservations.remove(uid) {
            self.take_off_node(&claimed);
        }
    }

    fn take_off_node(&mut self, pod: &Arc<Pod>) {
        if let Some(node) = bound_or_claimed_node(pod) {
            self.edit(node, |node| node.pods.retain(|other| !Arc::ptr_eq(other, pod)));
        }
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let node = self.nodes.entry(name.to_owned()).or_default();
        change(node);
        node.forget_usage();
        if node.annotation.is_none() && node.pods.is_empty() {
            self.nodes.remove(name);
        }
        self.changed_nodes.push(name.to_owned());
    }
}

#[cfg(test)]
pub(crate) mod tests;
