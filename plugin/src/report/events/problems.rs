//! Finds the problems that are worth an Event, as they stand now. No I/O.

use itertools::Itertools;
use linkmap::{
    model::{Degradation, DeviceInfo, Graph, Resource, Topology, count_lanes},
    pick::{rate, rate_idle},
};
use linkmap_k8s::pod::Pod;

use crate::holders::{Holding, Snapshot, Usage};

/// Describes a problem of a pod, or else of the node.
pub struct Problem {
    /// Is the same for as long as the problem is.
    pub key: String,
    pub pod: Option<Pod>,
    pub reason: &'static str,
    pub message: String,
}

impl Problem {
    pub fn namespace(&self) -> &str {
        self.pod.as_ref().map_or("default", |pod| &pod.namespace)
    }

    fn of_pod(pod: &Pod, reason: &'static str, message: String) -> Self {
        Self { key: format!("{} {message}", pod.uid), pod: Some(pod.clone()), reason, message }
    }
}

/// Lists the narrowed links, the failed cards that pods hold, and then the containers whose cards are not linked.
pub fn find(now: &Snapshot) -> Vec<Problem> {
    let narrowed = now.served.resources.iter().filter_map(|resource| narrowed(resource));
    let usage = now.usage_of_known_pods();
    // A driver that does not answer says nothing against any one card.
    let outages = &now.inventory().outages;
    let answers = |resource: &Resource| outages.get(resource.source.name).is_none_or(Option::is_none);
    let failed = usage.iter().filter(|(usage, _)| answers(usage.held.resource)).filter_map(failed);
    let by_container = usage
        .iter()
        .into_group_map_by(|(usage, _)| (usage.pod_uid, usage.container, &usage.held.resource.name));
    let unlinked =
        by_container.into_iter().sorted_by_key(|(key, _)| *key).filter_map(|(_, usage)| unlinked(&usage));
    narrowed.chain(failed).chain(unlinked).unique_by(|problem| problem.key.clone()).collect()
}

/// Returns the problem of a pod whose device, or the card of that, has failed.
fn failed((Usage { held, .. }, pod): &(Usage, &Pod)) -> Option<Problem> {
    let DeviceInfo { id, reason, .. } =
        &[held.card(), held.device].into_iter().find(|device| device.has_failed())?.info;
    let reason = reason.as_deref().unwrap_or("it is unhealthy");
    let message = format!("{id} of {}, which this pod holds, has failed: {reason}", held.resource.name);
    Some(Problem::of_pod(pod, "CardFailed", message))
}

/// Returns the problem of one container's cards of one resource, if links do not connect them and the node has,
/// or had, better to give.
fn unlinked(usage: &[&(Usage, &Pod)]) -> Option<Problem> {
    let (Usage { held: Holding { resource, .. }, container, .. }, pod) = usage.first()?;
    let cards =
        usage.iter().map(|(usage, _)| usage.held.key.device.card).sorted_unstable().dedup().collect_vec();
    // A failed card has an Event of its own.
    if cards.len() < 2 || cards.iter().any(|&at| resource.devices[at].has_failed()) {
        return None;
    }
    let graph = Graph::new(&resource.topology());
    if graph.is_connected(&cards) || !could_be_better_linked(resource, &graph, &cards) {
        return None;
    }
    let ids = cards.iter().map(|&at| &resource.devices[at].info.id).join(",");
    let who = container.map_or("this pod".into(), |name| format!("the container {name}"));
    let message = format!(
        "{who} has {ids} of {}, which links do not connect, so they exchange data over PCIe",
        resource.name
    );
    Some(Problem::of_pod(pod, "UnlinkedCards", message))
}

/// Says whether the node could give this many cards with more links, were it idle and had it lost none.
fn could_be_better_linked(resource: &Resource, graph: &Graph, cards: &[usize]) -> bool {
    // A port that was dead from the start has left no link to miss.
    if cards.iter().any(|&at| graph.degradation(at) == Degradation::Links) {
        return true;
    }
    let links = resource.widest_links.as_ref().unwrap_or(&resource.links);
    if !resource.has_linked_cards(links) {
        return false;
    }
    let mut at_best = Topology { links: links.clone(), ..resource.topology() };
    at_best.devices.iter_mut().for_each(|device| device.set_degradation(Degradation::None));
    let best = rate_idle(&Graph::new(&at_best), &(0..graph.size()).collect_vec(), cards.len(), false);
    best.width > 0 || best.lanes > rate(graph, cards).lanes
}

/// Returns a problem if any of the resource's links is narrower than its source's history has it.
fn narrowed(resource: &Resource) -> Option<Problem> {
    let widest = Graph::new(&Topology { links: resource.widest_links.clone()?, ..resource.topology() });
    let now = Graph::new(&resource.topology());
    // A card that has failed reports no links, which says nothing about them.
    let working = resource.devices.iter().enumerate().filter(|(_, device)| !device.has_failed());
    // The lanes between two parts of one card are only a weight for the picker.
    let pairs = working.tuple_combinations().filter(|((_, a), (_, b))| a.physical.card != b.physical.card);
    let links = pairs.filter_map(|((at_a, a), (at_b, b))| {
        let [lanes, most] = [&now, &widest].map(|graph| graph.lanes(at_a, at_b));
        (lanes < most).then(|| {
            format!("{} to {} has {}, down from {most}", a.info.id, b.info.id, count_lanes(lanes.into()))
        })
    });
    let links = Some(links.collect_vec()).filter(|links| !links.is_empty())?;
    let message = format!("a link of {} has narrowed: {}", resource.name, links.join("; "));
    Some(Problem { key: message.clone(), pod: None, reason: "LinkNarrowed", message })
}
