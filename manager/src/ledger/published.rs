//! Follows the nodes' annotations, and decides which resources the manager assigns.
//!
//! A resource is the manager's from when a node publishes it. An annotation can then go missing or expire
//! while its plugin is only on its way back, as after a Node was deleted. A pod that passed unchecked in that
//! gap could fail. So the resource stays the manager's until a node has offered it for a while with no
//! annotation anywhere, or until the last plugin withdraws it.

use std::{
    collections::HashSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use itertools::Itertools;
use linkmap_k8s::{
    annotations,
    node_annotation::{self, ANNOTATION, Decoded, LIFE},
    objects::{Metadata, NodeObject, Watched},
    scheduling::Amounts,
    watch::WatchEvent,
};
use tokio::time::Instant;

use super::{Ledger, Node};

/// A plugin is given this long to publish a resource that its kubelet offers. An older one can take 60 s.
pub(super) const GRACE: Duration = Duration::from_secs(120);

/// Holds what is read of a Node object.
#[derive(Default)]
pub struct WatchedNode {
    pub name: String,
    pub uid: String,
    /// Holds the time of creation, in Unix seconds.
    pub created: u64,
    pub annotation: Option<String>,
    pub allocatable: Amounts,
    /// Is true if its kubelet is not ready, or not heard from.
    pub is_down: bool,
}

impl Watched for WatchedNode {
    type Object = NodeObject;

    fn salvage(json: &str) -> Self {
        NodeObject { metadata: Metadata::salvage(json), status: None }.into()
    }
}

impl From<NodeObject> for WatchedNode {
    fn from(NodeObject { metadata, status }: NodeObject) -> Self {
        let status = status.unwrap_or_default();
        let mut ready = status
            .conditions
            .iter()
            .flatten()
            .filter(|condition| condition.r#type.as_deref() == Some("Ready"));
        Self {
            created: metadata.created(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            annotation: metadata.annotations.and_then(|mut annotations| annotations.remove(ANNOTATION)),
            is_down: ready.any(|condition| condition.status.as_deref() != Some("True")),
            allocatable: status.allocatable.unwrap_or_default().into(),
        }
    }
}

/// Holds what is kept of a Node object, beside its resources.
pub(super) struct NodeState {
    uid: String,
    pub allocatable: Amounts,
    is_down: bool,
    /// Says when it last began to offer an extended resource, unless that was long before the manager started.
    offered_since: Option<Instant>,
    annotation_hash: Option<u64>,
    /// Says until when its annotation is believed, if that expires and has not yet.
    believed_until: Option<Instant>,
}

impl NodeState {
    fn offers(&self, resource: &str) -> bool {
        !self.is_down && self.allocatable.get(resource).is_some_and(|amount| amount > 0)
    }
}

impl Ledger {
    /// Says whether pods that ask for this resource may go only to nodes that publish it.
    pub fn is_assigned(&self, resource: &str) -> bool {
        self.publishers.contains_key(resource)
    }

    /// Applies an event of the node watch, and returns a message for each annotation that is malformed.
    /// `clock` is the time of day at `now`.
    pub fn apply_nodes(
        &mut self,
        change: WatchEvent<WatchedNode>,
        now: Instant,
        clock: SystemTime,
    ) -> Vec<String> {
        if matches!(change, WatchEvent::Listed(_) | WatchEvent::Resumed) && self.has_started {
            self.resumed = Some(now);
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
        self.publish(name, Ok(Decoded::default()));
        self.edit(name, |node| node.state = None);
    }

    fn put_node(&mut self, node: WatchedNode, now: Instant, clock: SystemTime) -> Vec<String> {
        let WatchedNode { name, uid, created, annotation, allocatable, is_down } = node;
        let old = self.nodes.get_mut(&name).and_then(|node| node.state.take()).filter(|old| old.uid == uid);
        let annotation_hash =
            annotation.as_ref().map(|text| BuildHasherDefault::<DefaultHasher>::default().hash_one(text));
        let mut state = NodeState {
            uid,
            allocatable,
            is_down,
            annotation_hash,
            offered_since: Some(now),
            believed_until: None,
        };
        let offers_more = |old: &NodeState| {
            state
                .allocatable
                .resources()
                .any(|name| name.contains('/') && state.offers(name) && !old.offers(name))
        };
        match &old {
            Some(old) if !offers_more(old) => state.offered_since = old.offered_since,
            None if !self.has_started && UNIX_EPOCH + Duration::from_secs(created) + GRACE < clock => {
                state.offered_since = None
            }
            _ => {}
        }
        if let Some(old) = old.as_ref().filter(|old| old.annotation_hash == annotation_hash) {
            state.believed_until = old.believed_until;
            self.edit(&name, |node| node.state = Some(state));
            return Vec::new();
        }

        let decoded = annotation.as_deref().map_or(Ok(Decoded::default()), node_annotation::decode);
        // An annotation that was seen to change is new, whatever the clock of its node says.
        let is_known = old.is_some();
        let life = |expires: SystemTime| {
            if is_known { LIFE } else { expires.duration_since(clock).unwrap_or_default().min(LIFE) }
        };
        state.believed_until =
            decoded.as_ref().ok().and_then(|decoded| decoded.expires).map(|expires| now + life(expires));
        // A plugin whose annotation expires empties it before removing it. An older one's is simply removed.
        let is_deliberate = old.is_some_and(|old| annotation.is_some() || old.believed_until.is_none())
            && decoded.as_ref().is_ok_and(|decoded| decoded.malformed.is_empty());
        if annotation.is_none() && !is_deliberate && is_known {
            state.offered_since = Some(now);
        }
        for resource in self.publish(&name, decoded) {
            // A plugin that is starting leaves out what it has yet to find, and its kubelet then offers none.
            if is_deliberate && self.publishers[&resource] == 0 && state.allocatable.get(&resource) != Some(0)
            {
                self.stop_assigning(&resource);
            }
        }
        self.edit(&name, |node| {
            node.state = Some(state);
            let describe = |(resource, cause): &(Option<String>, String)| {
                let resource = resource.as_ref().map(|name| format!(" that ask for {}", name.escape_debug()));
                format!(
                    "{name} gets no pods{}: its {ANNOTATION} is malformed: {cause}",
                    resource.unwrap_or_default()
                )
            };
            node.malformed.iter().map(describe).collect()
        })
    }

    /// Replaces what a node publishes, and returns the names of the resources that it published before.
    fn publish(&mut self, name: &str, decoded: anyhow::Result<Decoded>) -> Vec<String> {
        let names =
            |node: &Node| node.resources.iter().map(|offered| offered.spec.name.clone()).collect_vec();
        let (before, after) = self.edit(name, |node| {
            let before = names(node);
            node.set_resources(decoded);
            (before, names(node))
        });
        for resource in &before {
            self.publishers.entry(resource.clone()).and_modify(|count| *count -= 1);
        }
        after.into_iter().for_each(|resource| *self.publishers.entry(resource).or_default() += 1);
        self.changed_nodes.push(name.to_owned());
        before
    }

    fn stop_assigning(&mut self, resource: &str) {
        self.publishers.remove(resource);
        self.changed_nodes.extend(self.nodes.keys().cloned());
    }

    pub(super) fn expire_annotations(&mut self, now: Instant) -> Vec<String> {
        if !self.is_synced() {
            return Vec::new();
        }
        if !std::mem::replace(&mut self.has_started, true) {
            self.recall_resources();
        }
        let has_expired =
            |node: &mut Node| node.state.as_mut()?.believed_until.take_if(|until| *until <= now);
        let expired = self
            .nodes
            .iter_mut()
            .filter_map(|(name, node)| has_expired(node).map(|_| name.clone()))
            .collect_vec();
        for name in &expired {
            self.publish(name, Ok(Decoded::default()));
        }

        let is_long_ago = |time: Option<Instant>| time.is_none_or(|time| now - time >= GRACE);
        let is_abandoned = |resource: &&String| {
            let mut states = self.nodes.values().flat_map(|node| &node.state);
            is_long_ago(self.resumed)
                && states.any(|state| is_long_ago(state.offered_since) && state.offers(resource))
        };
        let unpublished =
            self.publishers.iter().filter(|(_, count)| **count == 0).map(|(resource, _)| resource);
        for resource in unpublished.filter(is_abandoned).cloned().collect_vec() {
            self.stop_assigning(&resource);
        }
        expired
            .iter()
            .map(|name| format!("no plugin has renewed {ANNOTATION} on {name}, so it is no longer used"))
            .collect()
    }

    /// Takes over the resources of the pods that a manager has bound to a node that is new and publishes nothing.
    /// This process has then started in the gap after that Node was created again.
    fn recall_resources(&mut self) {
        let is_new = |state: &NodeState| state.offered_since.is_some() && state.annotation_hash.is_none();
        let nodes = self.nodes.values().filter(|node| node.state.as_ref().is_some_and(is_new));
        let pods =
            nodes.flat_map(|node| &node.bound).filter(|pod| pod.annotation(annotations::NODE).is_some());
        for resource in pods.flat_map(|pod| pod.resources()) {
            self.publishers.entry(resource.to_owned()).or_default();
        }
    }
}

#[cfg(test)]
mod tests;
