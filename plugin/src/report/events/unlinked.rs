//! Finds the containers whose cards are not linked, on a node that could do better. No I/O.

use itertools::Itertools;
use linkmap::{
    model::{Degradation, Graph, Resource, Topology},
    pick::{rate, rate_idle},
};
use linkmap_k8s::pod::Pod;

use super::notice::{Notice, Reason, Topic};
use crate::holders::{Holding, Usage};

/// Returns the problem of one container's cards of one resource, if links do not connect them and the node has,
/// or had, better to give.
pub fn find(usage: &[&(Usage, &Pod)]) -> Option<Notice> {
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
    let topic = Topic::Unlinked { resource: resource.name.clone(), container: container.map(String::from) };
    Some(Notice::new(Some(pod), topic, Reason::UnlinkedCards, message))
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
