//! Follows the nodes' annotations, and decides which resources the manager assigns.
//!
//! A resource is the manager's while some node publishes it. But an annotation can go missing or expire while
//! its plugin is only on its way back, as after a Node was deleted. A pod that passed unchecked in that gap
//! could fail. So the node then *awaits* the resource, and takes no pod for it. That ends when the annotation
//! is back, or when the kubelet has offered the resource for a while without one.
//!
//! An annotation without an expiry counts as expired, unless the manager has seen it change within an annotation's
//! life. A manager that starts while the annotation is missing makes pods wait only if the Node is new, and pods that a
//! manager placed are still bound to it.

use std::{
    collections::HashSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem::replace,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::anyhow;
use itertools::Itertools;
use linkmap_k8s::{
    annotations,
    node_annotation::{self, ANNOTATION, Decoded, LIFE},
    objects::{Metadata, NodeObject, Watched},
    scheduling::Amounts,
    watch::WatchEvent,
};
use tokio::time::Instant;

use super::{
    Ledger,
    node::{Node, NodeState},
};

/// A plugin is given this long to publish a resource that its kubelet offers.
const GRACE: Duration = Duration::from_secs(120);
/// After an outage of the API server, the plugins are given this long to renew their annotations.
const RECONNECT: Duration = Duration::from_secs(20);

/// What is read of a Node object.
#[derive(Default)]
pub struct WatchedNode {
    pub name: String,
    pub uid: String,
    /// The time of creation, in Unix seconds.
    pub created: u64,
    pub annotation: Option<String>,
    pub allocatable: Amounts,
    /// Is true if its kubelet is not ready, or not heard from.
    pub is_down: bool,
    pub is_unreadable: bool,
}

impl Watched for WatchedNode {
    type Object = NodeObject;

    fn salvage(json: &str) -> Self {
        Self { is_unreadable: true, ..NodeObject { metadata: Metadata::salvage(json), status: None }.into() }
    }
}

impl From<NodeObject> for WatchedNode {
    fn from(NodeObject { metadata, status }: NodeObject) -> Self {
        let status = status.unwrap_or_default();
        let conditions = status.conditions.unwrap_or_default();
        let mut ready = conditions.iter().filter(|condition| condition.r#type.as_deref() == Some("Ready"));
        Self {
            created: metadata.created(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            annotation: metadata.annotations.and_then(|mut annotations| annotations.remove(ANNOTATION)),
            is_down: ready.any(|condition| condition.status.as_deref() != Some("True")),
            allocatable: status.allocatable.unwrap_or_default().into(),
            is_unreadable: false,
        }
    }
}

impl Ledger {
    pub fn is_published(&self, resource: &str) -> bool {
        self.publishers.contains_key(resource)
    }

    /// Says whether the node with this name waits for its plugin to publish a resource again.
    ///
    /// The scheduler can name a node that the watch has yet to show, or shows as deleted. It awaits what a new one would.
    pub fn awaits(&self, name: &str, resource: &str) -> bool {
        match self.node(name).filter(|node| node.state.is_some()) {
            Some(node) => node.awaits(resource),
            None => self.of_deleted_nodes.contains(resource),
        }
    }

    /// Applies an event of the node watch, and returns a message for each annotation that is malformed.
    /// `clock` is the time of day at `now`.
    pub fn apply_nodes(
        &mut self,
        change: WatchEvent<WatchedNode>,
        now: Instant,
        clock: SystemTime,
    ) -> Vec<String> {
        if matches!(change, WatchEvent::Listed(_) | WatchEvent::Resumed) {
            self.connected = Some(now);
        }
        match change {
            WatchEvent::Listed(all) => {
                let listed: HashSet<_> = all.iter().map(|node| &node.name).collect();
                let gone = self.nodes.keys().filter(|name| !listed.contains(name)).cloned().collect_vec();
                gone.iter().for_each(|name| self.remove_node(name));
                let messages = all.into_iter().flat_map(|node| self.put_node(node, now, clock)).collect();
                self.nodes_synced = true;
                return messages;
            }
            WatchEvent::Applied(node) => return self.put_node(node, now, clock),
            WatchEvent::Deleted(node) => self.remove_node(&node.name),
            WatchEvent::Disconnected => self.nodes_synced = false,
            WatchEvent::Resumed => self.nodes_synced = true,
        }
        Vec::new()
    }

    fn remove_node(&mut self, name: &str) {
        let published = self.publish(name, Ok(Decoded::default()));
        let state = self.edit(name, |node| node.state.take());
        self.of_deleted_nodes
            .extend(published.into_iter().chain(state.into_iter().flat_map(|state| state.awaited)));
    }

    fn put_node(&mut self, node: WatchedNode, now: Instant, clock: SystemTime) -> Vec<String> {
        let WatchedNode { name, uid, created, annotation, allocatable, is_down, is_unreadable } = node;
        if self.node(&name).and_then(|node| node.state.as_ref()).is_some_and(|old| old.uid != uid) {
            self.remove_node(&name);
        }
        let old = self.nodes.get_mut(&name).and_then(|node| node.state.take());
        let is_known = old.is_some();
        let is_old = UNIX_EPOCH + Duration::from_secs(created) + GRACE < clock;
        let mut state = old.unwrap_or_else(|| NodeState {
            uid,
            offered_since: (self.has_started || !is_old).then_some(now),
            awaited: self.of_deleted_nodes.iter().cloned().collect(),
            ..NodeState::default()
        });
        let is_new_offer = |resource: &str| resource.contains('/') && !state.offers(resource);
        if is_known && !is_down && allocatable.resources().any(is_new_offer) {
            state.offered_since = Some(now);
        }
        state.allocatable = allocatable;
        state.is_down = is_down;

        let hash = (annotation.is_some() || is_unreadable)
            .then(|| BuildHasherDefault::<DefaultHasher>::default().hash_one((&annotation, is_unreadable)));

        if hash == replace(&mut state.annotation_hash, hash) {
            self.edit(&name, |node| node.state = Some(state));
            return Vec::new();
        }
        let decoded = match &annotation {
            _ if is_unreadable => Err(anyhow!("the Node cannot be read")),
            Some(text) => node_annotation::decode(text),
            None => Ok(Decoded::default()),
        };
        let is_empty = |decoded: &Decoded| decoded.resources.is_empty() && decoded.malformed.is_empty();
        // A plugin empties its annotation before removing it. One that has expired can simply be removed.
        let is_withdrawn =
            (annotation.is_some() || state.believed_until.is_none()) && decoded.as_ref().is_ok_and(is_empty);
        // An annotation that was seen to change is new, whatever the clock of its node says.
        let life = |decoded: &Decoded| {
            let stated = decoded.expires.unwrap_or(UNIX_EPOCH).duration_since(clock).unwrap_or_default();
            if is_known { LIFE } else { stated.min(LIFE) }
        };
        state.believed_until = annotation.and(decoded.as_ref().ok()).map(|decoded| now + life(decoded));

        // A plugin that is starting leaves out what it has yet to find.
        let lost = self.publish(&name, decoded);
        self.edit(&name, |node| {
            let is_back =
                |resource: &String| node.resources.iter().any(|offered| offered.spec.name == *resource);
            state.awaited.retain(|resource| !is_withdrawn && !is_back(resource));
            if !is_withdrawn && !lost.is_empty() {
                state.awaited.extend(lost);
                state.offered_since = Some(now);
            }
            node.state = Some(state);
            let describe = |(resource, cause): &(Option<String>, String)| {
                let which =
                    resource.iter().map(|name| format!(" that ask for {}", name.escape_debug())).join("");
                format!("{name} gets no pods{which}: its {ANNOTATION} is malformed: {cause}")
            };
            node.malformed.iter().map(describe).collect()
        })
    }

    /// Replaces what a node publishes, and returns the names of the resources that it no longer does.
    fn publish(&mut self, name: &str, decoded: anyhow::Result<Decoded>) -> Vec<String> {
        let names =
            |node: &Node| node.resources.iter().map(|offered| offered.spec.name.clone()).collect_vec();
        let (mut lost, now) = self.edit(name, |node| {
            let before = names(node);
            node.set_resources(decoded);
            (before, names(node))
        });
        now.iter().for_each(|resource| *self.publishers.entry(resource.clone()).or_default() += 1);
        for resource in &lost {
            self.publishers.entry(resource.clone()).and_modify(|count| *count -= 1);
        }
        // Once no node publishes a resource, the others that offer it take its pods.
        if self.publishers.extract_if(|_, count| *count == 0).count() > 0 {
            self.changed_nodes.extend(self.nodes.keys().cloned());
        }
        self.changed_nodes.push(name.to_owned());
        lost.retain(|resource| !now.contains(resource));
        lost
    }

    pub(super) fn expire_annotations(&mut self, now: Instant) -> Vec<String> {
        if !self.is_synced() {
            return Vec::new();
        }
        if !replace(&mut self.has_started, true) {
            self.nodes.values_mut().for_each(recall_awaited);
        }
        let take_expired = |(name, node): (&String, &mut Node)| {
            node.state.as_mut()?.believed_until.take_if(|until| *until <= now).map(|_| name.clone())
        };
        let mut messages = Vec::new();
        for name in self.nodes.iter_mut().filter_map(take_expired).collect_vec() {
            let lost = self.publish(&name, Ok(Decoded::default()));
            self.edit(&name, |node| node.state.as_mut().map(|state| state.awaited.extend(lost)));
            messages.push(format!("no plugin has renewed {ANNOTATION} on {name}, so it is no longer used"));
        }

        let has_passed = |since: Option<Instant>, time| since.is_none_or(|since| now - since >= time);
        for (name, node) in self.nodes.iter_mut().filter(|_| has_passed(self.connected, RECONNECT)) {
            let Some(state) = node.state.as_mut().filter(|state| has_passed(state.offered_since, GRACE))
            else {
                continue;
            };
            while let Some(at) = state.awaited.iter().position(|resource| state.offers(resource)) {
                self.of_deleted_nodes.remove(&state.awaited.swap_remove(at));
                self.changed_nodes.push(name.clone());
            }
        }
        messages
    }
}

/// Has a new node without an annotation await the resources of the pods that a manager has bound to it. This
/// process has then started in the gap after the Node was created again.
fn recall_awaited(node: &mut Node) {
    let is_in_gap = |state: &&mut NodeState| state.offered_since.is_some() && state.annotation_hash.is_none();
    if let Some(state) = node.state.as_mut().filter(is_in_gap) {
        let pods = node.bound.iter().filter(|pod| pod.annotation(annotations::NODE).is_some());
        state.awaited.extend(pods.flat_map(|pod| pod.resources()).unique().map(String::from));
    }
}

#[cfg(test)]
mod tests;
