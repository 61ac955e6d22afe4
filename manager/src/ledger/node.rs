//! The resources of one node, and the pods that are on it or on their way there.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use itertools::Itertools;
use linkmap_k8s::{
    kubeshare::{self, Quota},
    node_annotation::Decoded,
    pod::Pod,
    scheduling::Amounts,
};
use tokio::time::Instant;

use super::usage::{NodeResource, Tally, annotated_cards, port};
use crate::pod_request::{ALL_TIME, TimeShare};

/// The resources and pods of one node.
#[derive(Default)]
pub struct Node {
    /// Is missing while only pods name the node.
    pub(super) state: Option<NodeState>,
    pub resources: Vec<NodeResource>,
    /// Lists the annotation's faults, each with the resource that it spoils, or with none if it spoils all.
    pub malformed: Vec<(Option<String>, String)>,
    /// Lists the bound pods that may hold devices.
    pub(super) bound: Vec<Arc<Pod>>,
    /// Lists the other bound pods.
    without_devices: Vec<Arc<Pod>>,
    /// Lists the unbound pods that have reserved cards, whether or not that is confirmed.
    pub reserving: Vec<Arc<Pod>>,
    /// Lists the unbound pods for which the scheduler has made room, the most urgent first.
    pub(super) nominated: Vec<Arc<Pod>>,
    /// Lists the pods that may hold any of its cards, since they cannot be read.
    pub unreadable: Vec<Arc<Pod>>,
    tally: OnceLock<Tally>,
}

/// What is kept of a Node object, beside its resources.
#[derive(Default)]
pub(super) struct NodeState {
    pub uid: String,
    pub allocatable: Amounts,
    pub is_down: bool,
    /// Says when it last began to offer an extended resource or to await one, unless that was long before the manager started.
    pub offered_since: Option<Instant>,
    pub annotation_hash: Option<u64>,
    /// Says until when its annotation is believed, unless it has none or that has expired.
    pub believed_until: Option<Instant>,
    pub awaited: Vec<String>,
}

impl NodeState {
    pub fn offers(&self, resource: &str) -> bool {
        !self.is_down && self.allocatable.get(resource).is_some_and(|amount| amount > 0)
    }
}

/// Returns a key that sorts pods as the scheduler ranks them: by priority, and then the oldest first.
pub fn rank(pod: &Pod) -> (Reverse<i32>, u64, &str) {
    (Reverse(pod.scheduling.priority), pod.created, &pod.uid)
}

impl Node {
    pub(super) fn set_resources(&mut self, decoded: anyhow::Result<Decoded>) {
        (self.resources, self.malformed) = match decoded {
            Ok(Decoded { resources, malformed, .. }) => (
                resources.into_iter().map(NodeResource::new).collect(),
                malformed.into_iter().map(|(name, cause)| (Some(name), cause)).collect(),
            ),
            Err(error) => (Vec::new(), vec![(None, format!("{error:#}"))]),
        };
        self.tally.take();
    }

    pub(super) fn add(&mut self, pod: Arc<Pod>) {
        self.list_for(&pod).push(pod);
    }

    /// Removes one entry of a pod. It has two while an unconfirmed reservation is about to replace another,
    /// and their times differ.
    pub(super) fn remove(&mut self, pod: &Pod) {
        self.list_for(pod).retain(|other| other.uid != pod.uid || other.assume_time() != pod.assume_time());
    }

    /// Returns the list that such a pod is in, for a change.
    fn list_for(&mut self, pod: &Pod) -> &mut Vec<Arc<Pod>> {
        if pod.is_unreadable {
            return &mut self.unreadable;
        }
        if pod.containers.is_empty() {
            return &mut self.without_devices;
        }
        self.tally.take();
        if pod.node.is_some() { &mut self.bound } else { &mut self.reserving }
    }

    pub(super) fn nominate(&mut self, pod: Arc<Pod>) {
        self.nominated.insert(self.nominated.partition_point(|other| rank(other) < rank(&pod)), pod);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.state.is_none()
            && self.resources.is_empty()
            && self.malformed.is_empty()
            && self.nominated.is_empty()
            && self.pods().next().is_none()
    }

    /// Lists the pods that are bound to it or have reserved its cards.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        let lists = [&self.bound, &self.without_devices, &self.reserving, &self.unreadable];
        lists.into_iter().flatten().map(Arc::as_ref)
    }

    /// Lists the pods beside `pod` that are nominated to it and have no reservation here, the most urgent first.
    pub fn nominated_beside<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Pod> {
        let has_reserved = |uid: &str| self.reserving.iter().any(|other| other.uid == uid);
        let others = self.nominated.iter().map(Arc::as_ref).filter(|other| other.uid != pod.uid);
        others.filter(move |other| !has_reserved(&other.uid))
    }

    /// Returns how much of a resource its kubelet offers, in thousandths.
    pub fn allocatable(&self, resource: &str) -> Option<u64> {
        self.state.as_ref()?.allocatable.get(resource)
    }

    /// Says whether each of the pod's requests fits in the node's total, once the terminating pods have gone.
    pub fn has_totals_for(&self, pod: &Pod) -> bool {
        let staying = || self.pods().filter(|other| !other.is_terminating && other.uid != pod.uid);
        pod.scheduling.resources().all(|resource| {
            let requests = staying().chain([pod]).map(|pod| u128::from(pod.scheduling.request(resource)));
            self.allocatable(resource).is_none_or(|total| requests.sum::<u128>() <= total.into())
        })
    }

    /// Counts what everyone has but `pod`, which is unbound.
    pub fn tally_without(&self, pod: &Pod) -> Cow<'_, Tally> {
        if self.reserving.iter().any(|other| other.uid == pod.uid) {
            return Cow::Owned(self.tally_with(|other| other.uid != pod.uid));
        }
        Cow::Borrowed(self.tally.get_or_init(|| self.tally_with(|_| true)))
    }

    /// Counts what the bound pods have, and those reserving pods that are `included`.
    pub fn tally_with(&self, included: impl Fn(&Pod) -> bool) -> Tally {
        let reserving = self.reserving.iter().filter(|pod| included(pod));
        Tally::new(&self.resources, self.bound.iter().chain(reserving))
    }

    /// Says whether the cards, time and port that `pod` names are there for it beside everyone else's.
    pub fn has_room_for(&self, pod: &Pod) -> bool {
        self.unreadable.is_empty()
            && !pod.resources().into_iter().any(|resource| self.is_malformed(resource))
            && self.tally_without(pod).into_owned().usage.has_room_for(&self.resources, pod)
    }

    /// Says whether it waits for its plugin to publish this resource again.
    pub(super) fn awaits(&self, resource: &str) -> bool {
        self.state.as_ref().is_some_and(|state| state.awaited.iter().any(|name| name == resource))
    }

    /// Says whether a fault in the annotation spoils this resource.
    pub fn is_malformed(&self, resource: &str) -> bool {
        self.malformed.iter().any(|(name, _)| name.as_ref().is_none_or(|name| name == resource))
    }

    /// Lists each bound pod's time share with its card, oldest first. It returns nothing while the node's
    /// annotation does not show the cards of one.
    pub fn quotas(&self) -> Option<Vec<(String, Quota)>> {
        let bound = self.bound.iter().filter(|pod| port(pod).is_some()).collect_vec();
        let is_emptied = |name: &str| {
            self.resources.iter().any(|offered| offered.spec.name == name && offered.spec.devices.is_empty())
        };
        let is_unknown = |name| {
            self.resources.is_empty() || self.awaits(name) || self.is_malformed(name) || is_emptied(name)
        };
        if bound.iter().flat_map(|pod| pod.resources()).any(is_unknown) {
            return None;
        }
        let quota = |pod: &Arc<Pod>| {
            let mut specs = self.resources.iter().map(|offered| &offered.spec);
            let spec = specs.find(|spec| spec.unit_mib.is_some() && pod.units_of(&spec.name) > 0)?;
            let share = spec.unit_mib?.saturating_mul(u64::from(pod.units_of(&spec.name)) << 20);
            let card = &spec.devices[*annotated_cards(&self.resources, spec, pod).first()?].info.id;
            let time = TimeShare::of(pod).ok()?.unwrap_or(TimeShare::BEST_EFFORT);
            let [request, limit] =
                [time.request, time.limit].map(|part| f64::from(part) / f64::from(ALL_TIME));
            let bytes = time.bytes.unwrap_or(share).min(share);
            let quota = Quota { pod: pod.key(), request, limit, bytes, port: port(pod)? };
            (quota.pod.len() <= kubeshare::MAX_POD_KEY).then(|| (card.to_owned(), quota))
        };
        let oldest_first = bound.into_iter().sorted_by_key(|pod| (pod.created, pod.assume_time(), &pod.uid));
        // A bound pod's annotations can be edited or copied, which must not break a table.
        let mut quotas = oldest_first.filter_map(quota).unique_by(|(_, quota)| quota.port).collect_vec();
        let mut time_left = HashMap::new();
        for (card, quota) in &mut quotas {
            let left = time_left.entry(card.clone()).or_insert(1.0);
            quota.request = quota.request.min(*left);
            *left -= quota.request;
        }
        Some(quotas)
    }
}
