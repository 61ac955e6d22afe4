//! Counts what one node's pods have of its cards.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, OnceLock},
};

use itertools::Itertools;
use linkmap::{
    graph::Graph,
    share::{self, Policy, UnitCounts},
};
use linkmap_k8s::{
    annotations::{LINKMAP, PORT},
    kubeshare::{self, Quota},
    node_annotation::{self, AnnotatedResource},
    pod::Pod,
};

use crate::pod_request::{ALL_TIME, TimeShare};

/// Holds one node's resources and pods.
#[derive(Default)]
pub struct Node {
    pub(super) annotation: Option<String>,
    pub resources: Vec<NodeResource>,
    pub malformed: Option<String>,
    /// Lists the pods that are bound to the node, or have claimed or reserved cards on it.
    pub(super) pods: Vec<Arc<Pod>>,
    usage: OnceLock<Usage>,
}

/// Holds one resource of one node.
pub struct NodeResource {
    pub spec: AnnotatedResource,
    pub graph: Graph,
    /// Is equal for nodes that are wired alike.
    pub graph_hash: u64,
}

/// Sums up the units, the time and the ports that a node's pods use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// Holds the units by resource and card.
    pub counts: Vec<Vec<UnitCounts>>,
    pub time: Vec<Vec<u32>>,
    pub ports: BTreeSet<u16>,
}

fn port(pod: &Pod) -> Option<u16> {
    pod.annotation(PORT)?.parse().ok().filter(|&port| port != 0)
}

impl Node {
    pub(super) fn set_annotation(&mut self, annotation: Option<String>) {
        let decoded = annotation.as_deref().map_or(Ok(Default::default()), node_annotation::decode);
        let decoded = decoded.and_then(|decoded| match decoded.malformed.first() {
            Some((name, cause)) => Err(anyhow::anyhow!("{name:?}: {cause}")),
            None => Ok(decoded.resources),
        });
        self.malformed = decoded.as_ref().err().map(|error| format!("{error:#}"));
        let offered = |(spec, graph): (_, Graph)| {
            let mut hasher = DefaultHasher::new();
            graph.hash(&mut hasher);
            NodeResource { spec, graph, graph_hash: hasher.finish() }
        };
        self.resources = decoded.into_iter().flatten().map(offered).collect();
        self.annotation = annotation;
    }

    pub(super) fn forget_usage(&mut self) {
        self.usage.take();
    }

    /// Returns what everyone but `pod` has.
    pub fn usage_without(&self, pod: &Pod) -> Cow<'_, Usage> {
        if self.pods.iter().any(|other| other.uid == pod.uid) {
            return Cow::Owned(self.count(self.pods.iter().filter(|other| other.uid != pod.uid)));
        }
        Cow::Borrowed(self.usage.get_or_init(|| self.count(self.pods.iter())))
    }

    /// Returns a pod that may hold any of the node's cards, since it cannot be read.
    pub fn unreadable_pod(&self) -> Option<&Pod> {
        self.pods.iter().find(|pod| pod.is_unreadable).map(|pod| &**pod)
    }

    /// Says whether the cards, time and port that `pod` names are there for it beside everyone else's.
    pub fn has_room_for_claim(&self, pod: &Pod) -> bool {
        let mut usage = self.usage_without(pod).into_owned();
        let has_cards = |(at, offered): (usize, &NodeResource)| {
            pod.units_of(&offered.spec.name) == 0 || usage.charge(self, at, pod) == Charge::Fits
        };
        self.malformed.is_none()
            && self.unreadable_pod().is_none()
            && self.resources.iter().enumerate().all(has_cards)
            && port(pod).is_none_or(|port| !usage.ports.contains(&port))
    }

    /// Returns the positions of the cards that `pod` names for this resource.
    fn annotated_cards(&self, spec: &AnnotatedResource, pod: &Pod) -> Vec<usize> {
        let position = |id: &str| spec.devices.iter().position(|card| card.info.id == id);
        let offered = self
            .resources
            .iter()
            .map(|offered| (offered.spec.name.as_str(), offered.spec.policy.is_one_card()));
        pod.annotated_cards_of(LINKMAP, &spec.name, offered, |id| position(id).is_some())
            .into_iter()
            .filter_map(position)
            .collect()
    }

    fn count<'a>(&self, pods: impl Iterator<Item = &'a Arc<Pod>>) -> Usage {
        let pods = pods.sorted_by_key(|pod| &pod.uid).collect_vec();
        let mut usage =
            Usage { ports: pods.iter().filter_map(|pod| port(pod)).collect(), ..Usage::default() };
        for (at, offered) in self.resources.iter().enumerate() {
            let AnnotatedResource { name, devices: cards, policy, require_links, .. } = &offered.spec;
            usage.counts.push(
                cards.iter().map(|card| UnitCounts { free: card.units, ..UnitCounts::default() }).collect(),
            );
            usage.time.push(vec![0; cards.len()]);
            let requesting = pods.iter().filter(|pod| pod.units_of(name) > 0);
            // For a pod that another scheduler bound, predict the plugin's pick until it writes back the real cards.
            for pod in
                requesting.filter(|pod| usage.charge(self, at, pod) == Charge::CardsUnknown).collect_vec()
            {
                share::take(
                    &offered.graph,
                    *policy,
                    &mut usage.counts[at],
                    pod.units_of(name),
                    *require_links,
                );
                usage.counts[at].iter_mut().for_each(|card| card.used += std::mem::take(&mut card.taken));
            }
        }
        usage
    }

    /// Lists each bound pod's time share with its card, oldest first. It returns nothing while the node's
    /// annotation is missing.
    pub fn quotas(&self) -> Option<Vec<(String, Quota)>> {
        let bound = self.pods.iter().filter(|pod| pod.node.is_some() && port(pod).is_some()).collect_vec();
        if self.resources.is_empty() && !bound.is_empty() {
            return None;
        }
        let quota = |pod: &Arc<Pod>| {
            let spec = self
                .resources
                .iter()
                .map(|offered| &offered.spec)
                .find(|spec| spec.unit_mib.is_some() && pod.units_of(&spec.name) > 0)?;
            let share = spec.unit_mib?.saturating_mul(u64::from(pod.units_of(&spec.name)) << 20);
            let card = &spec.devices[*self.annotated_cards(spec, pod).first()?].info.id;
            let time = TimeShare::of(pod).ok()?.unwrap_or(TimeShare::BEST_EFFORT);
            let [request, limit] =
                [time.request, time.limit].map(|part| f64::from(part) / f64::from(ALL_TIME));
            let quota = Quota {
                pod: pod.key(),
                request,
                limit,
                bytes: time.bytes.unwrap_or(share).min(share),
                port: port(pod)?,
            };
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

/// Says how it went to count a pod against the cards that its annotation names.
#[derive(PartialEq)]
enum Charge {
    Fits,
    Overbooks,
    /// The annotation names too few cards, so nothing was counted.
    CardsUnknown,
}

impl Usage {
    /// Counts `pod` against the cards that it names, of the node's resource at position `at`.
    fn charge(&mut self, node: &Node, at: usize, pod: &Pod) -> Charge {
        let spec = &node.resources[at].spec;
        let annotated_cards = node.annotated_cards(spec, pod);
        let size = pod.units_of(&spec.name);
        let (cards, units, time) = match spec.policy {
            // Containers that the plugin could not attribute may sit on several cards. Each is charged in full.
            Policy::FullestCard | Policy::EmptiestCard if !annotated_cards.is_empty() => (
                annotated_cards.into_iter().unique().collect(),
                size,
                TimeShare::of(pod).ok().flatten().map_or(0, |time| time.request),
            ),
            Policy::Spread | Policy::Pack if annotated_cards.len() >= size as usize => {
                (annotated_cards, 1, 0)
            }
            _ => return Charge::CardsUnknown,
        };
        let mut had_room = true;
        for card in cards {
            let (counts, used_time) = (&mut self.counts[at][card], &mut self.time[at][card]);
            *used_time = used_time.saturating_add(time);
            had_room &= counts.free >= units && (time == 0 || *used_time <= ALL_TIME);
            let units = units.min(counts.free);
            (counts.free, counts.used) = (counts.free - units, counts.used + units);
        }
        if had_room { Charge::Fits } else { Charge::Overbooks }
    }
}
