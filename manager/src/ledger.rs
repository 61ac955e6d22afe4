//! Records who holds what across the cluster, as a function of the watched objects and of this process's
//! unconfirmed reservations. No I/O.
//!
//! A pod holds cards on the node that it is bound to. Before that it may *reserve* cards on a node, in its
//! annotations, which every manager sees. One of our own reservations is *unconfirmed* until the watch shows it.
//!
//! If another scheduler binds a pod, the ledger predicts which cards the plugin will pick, and counts those as taken
//! until the plugin writes back the real ones.

mod allowances;
mod budgets;
mod node;
mod published;
mod usage;

use std::{collections::HashSet, sync::Arc};

use foldhash::HashMap;
use linkmap_k8s::{annotations, pod::Pod, watch::WatchEvent};
use tokio::time::Instant;

use self::allowances::Allowances;
pub use self::{
    allowances::RESERVATION_LIFE,
    budgets::{Budget, Budgets},
    node::{Node, rank},
    published::WatchedNode,
    usage::{CardUse, Charge, NodeResource, Tally, Usage},
};

/// Every node's devices, and the pods that hold or have reserved them.
#[derive(Default)]
pub struct Ledger {
    pub budgets: Budgets,
    nodes: HashMap<String, Node>,
    /// The live pods that are on a node, are nominated to one or ask for an extended resource, by UID.
    pods: HashMap<String, Arc<Pod>>,
    allowances: Allowances,
    /// The pods whose reservations are unconfirmed, as they will be once those are written, by UID.
    unconfirmed: HashMap<String, Arc<Pod>>,
    /// Counts how many nodes publish each resource.
    publishers: HashMap<String, usize>,
    /// Lists the resources that deleted nodes published. Each new node awaits them.
    of_deleted_nodes: HashSet<String>,
    changed_nodes: Vec<String>,
    nodes_synced: bool,
    pods_synced: bool,
    /// Is true once both have been listed.
    has_started: bool,
    /// Says when the node watch last caught up.
    connected: Option<Instant>,
}

/// Returns the node that the pod is bound to, or else the one on which it has reserved cards.
fn node_of(pod: &Pod) -> Option<&str> {
    pod.node.as_deref().or_else(|| pod.annotation(annotations::NODE))
}

/// Says whether the API server would still let a scheduler bind the pod.
fn can_be_bound(pod: &Pod) -> bool {
    pod.node.is_none() && !pod.is_gated && !pod.is_terminating
}

fn nominated_node(pod: &Pod) -> Option<&str> {
    pod.nominated_node.as_deref().filter(|_| can_be_bound(pod))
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

    pub fn is_unconfirmed(&self, uid: &str) -> bool {
        self.unconfirmed.contains_key(uid)
    }

    /// Counts the nodes that publish a resource, and those whose annotation is malformed in whole or in part.
    pub fn node_counts(&self) -> (usize, usize) {
        let count = |holds: fn(&Node) -> bool| self.nodes.values().filter(|node| holds(node)).count();
        (count(|node| !node.resources.is_empty()), count(|node| !node.malformed.is_empty()))
    }

    /// Returns the nodes whose cards may have changed hands since this was last called.
    pub fn take_changed_nodes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.changed_nodes)
    }

    /// Lets reservations and annotations run out, and returns a message for each annotation that has.
    pub fn expire(&mut self, now: Instant) -> Vec<String> {
        for uid in self.allowances.expire(now) {
            if let Some(pod) = self.pods.get(&uid).cloned() {
                self.take_off_node(&pod);
            }
        }
        self.expire_annotations(now)
    }

    pub fn apply_pods(&mut self, change: WatchEvent<Pod>, now: Instant) {
        match change {
            WatchEvent::Listed(all) => {
                let listed: HashSet<_> = all.iter().map(|pod| &pod.uid).collect();
                let gone: Vec<_> = self.pods.keys().filter(|uid| !listed.contains(uid)).cloned().collect();
                gone.iter().for_each(|uid| self.remove(uid));
                all.into_iter().for_each(|pod| self.apply_pods(WatchEvent::Applied(pod), now));
                self.pods_synced = true;
            }
            WatchEvent::Applied(pod) if !pod.ended && pod.may_hold_devices() => self.put(Arc::new(pod), now),
            WatchEvent::Applied(mut pod)
                if !pod.ended && (pod.node.is_some() || pod.nominated_node.is_some()) =>
            {
                // Only preemption looks at such a pod.
                (pod.annotations, pod.kubelet_uid, pod.version, pod.scheduling.anti_affinity) =
                    Default::default();
                self.put(Arc::new(pod), now)
            }
            WatchEvent::Applied(pod) | WatchEvent::Deleted(pod) => self.remove(&pod.uid),
            WatchEvent::Disconnected => self.pods_synced = false,
            WatchEvent::Resumed => self.pods_synced = true,
        }
    }

    fn put(&mut self, pod: Arc<Pod>, now: Instant) {
        let uid = &pod.uid;
        let is_same =
            |other: &Arc<Pod>| node_of(other) == node_of(&pod) && other.assume_time() == pod.assume_time();
        let is_confirmation = self.unconfirmed.get(uid).is_some_and(is_same);
        if is_confirmation {
            self.release(uid);
        }
        if is_confirmation || pod.node.is_some() {
            self.allowances.forget(uid);
        }
        if let Some(old) = self.pods.insert(uid.clone(), pod.clone()) {
            self.take_off_nodes(&old);
        }

        let is_reserving = can_be_bound(&pod) && pod.may_hold_devices() && node_of(&pod).is_some();
        if self.allowances.counts(uid, is_reserving, now) || pod.node.is_some() {
            self.edit_for(&pod, node_of(&pod), |node| node.add(pod.clone()));
        }
        self.edit_for(&pod, nominated_node(&pod), |node| node.nominate(pod.clone()));
    }

    fn remove(&mut self, uid: &str) {
        self.allowances.forget(uid);
        if let Some(pod) = self.pods.remove(uid) {
            self.take_off_nodes(&pod);
        }
    }

    /// Reserves the cards of `pod`, which is given as it will be once its reservation is written. That stays
    /// unconfirmed until the watch shows it.
    pub fn reserve(&mut self, pod: Arc<Pod>) {
        self.release(&pod.uid);
        self.edit_for(&pod, node_of(&pod), |node| node.add(pod.clone()));
        self.unconfirmed.insert(pod.uid.clone(), pod);
    }

    pub fn release(&mut self, uid: &str) {
        if let Some(pod) = self.unconfirmed.remove(uid) {
            self.take_off_node(&pod);
        }
    }

    /// Takes a pod off the node that it is bound to or has reserved, and off the one that it is nominated to.
    fn take_off_nodes(&mut self, pod: &Pod) {
        self.take_off_node(pod);
        self.edit_for(pod, nominated_node(pod), |node| node.nominated.retain(|other| other.uid != pod.uid));
    }

    fn take_off_node(&mut self, pod: &Pod) {
        self.edit_for(pod, node_of(pod), |node| node.remove(pod));
    }

    /// Changes how a pod stands to the node with that `name`, if there is one.
    fn edit_for(&mut self, pod: &Pod, name: Option<&str>, change: impl FnOnce(&mut Node)) {
        let Some(name) = name else { return };
        self.edit(name, change);
        self.changed_nodes.extend(pod.may_hold_devices().then(|| name.to_owned()));
    }

    fn edit<T>(&mut self, name: &str, change: impl FnOnce(&mut Node) -> T) -> T {
        let node = self.nodes.entry(name.to_owned()).or_default();
        let result = change(node);
        if node.is_unused() {
            self.nodes.remove(name);
        }
        result
    }
}

#[cfg(test)]
pub(crate) mod tests;
