//! Finds the problems that are worth an Event, as they stand now. No I/O.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;
use linkmap::model::{Graph, PhysicalId, Resource};
use linkmap_k8s::pod::Pod;

use crate::frontend::{
    grant::count_lanes,
    usage::{CardHolder, Usage},
};

/// Describes a problem of a pod, or else of the node.
#[derive(Clone)]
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

/// Lists the failed cards that pods hold, and then the containers whose cards are not linked.
pub fn of_pods(usage: &Usage) -> Vec<Problem> {
    let holders = usage.of_live_pods();
    // A driver that does not answer says nothing against any one card.
    let outages = &usage.holdings.served.inventory.outages;
    let answers = |resource: &Resource| outages.get(resource.source.name).is_none_or(Option::is_none);
    let failed = holders.iter().filter(|(holder, _)| answers(holder.resource)).filter_map(|(holder, pod)| {
        let device = [holder.card(), holder.device].into_iter().find(|device| device.has_failed())?;
        let (id, reason) = (&device.info.id, device.info.reason.as_deref().unwrap_or("it is unhealthy"));
        let message = format!("{id} of {}, which this pod holds, has failed: {reason}", holder.resource.name);
        Some(Problem::of_pod(pod, "CardFailed", message))
    });
    let by_container = holders
        .iter()
        .into_group_map_by(|(holder, _)| (holder.pod_uid, holder.container, &holder.resource.name));
    let unlinked =
        by_container.into_iter().sorted_by_key(|(key, _)| *key).filter_map(|(_, own)| unlinked(&own));
    failed.chain(unlinked).unique_by(|problem| problem.key.clone()).collect()
}

/// Returns the problem of one container's cards of one resource, if links do not connect them.
fn unlinked(holders: &[&(CardHolder, &Pod)]) -> Option<Problem> {
    let (CardHolder { resource, container, .. }, pod) = holders.first()?;
    let cards = holders.iter().map(|(holder, _)| holder.card).sorted_unstable().dedup().collect_vec();
    // A node without links has nothing better to give, and a failed card has an Event of its own.
    if cards.len() < 2
        || !resource.has_linked_cards()
        || holders.iter().any(|(holder, _)| holder.card().has_failed())
        || Graph::new(&resource.topology()).is_connected(&cards)
    {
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

/// Remembers the most lanes that this process has seen between each two cards.
#[derive(Default)]
pub struct WidestLinks(HashMap<[PhysicalId; 2], u32>);

impl WidestLinks {
    /// Takes in the links, and returns a problem for each resource that has any narrower than before.
    pub fn narrowed(&mut self, resources: &[Arc<Resource>]) -> Vec<Problem> {
        let with_links = resources.iter().filter(|own| own.source.has_cards && !own.are_links_unknown);
        with_links.filter_map(|own| self.narrowed_of(own)).collect()
    }

    fn narrowed_of(&mut self, resource: &Resource) -> Option<Problem> {
        let (graph, mut narrowed) = (Graph::new(&resource.topology()), Vec::new());
        // A card that has failed reports no links, which says nothing about them.
        let working = resource.devices.iter().enumerate().filter(|(_, device)| !device.has_failed());
        for ((at_a, a), (at_b, b)) in working.tuple_combinations() {
            // The lanes between two parts of one card are only a weight for the picker.
            if a.physical.card == b.physical.card {
                continue;
            }
            let (pair, lanes) = ([a.physical.clone(), b.physical.clone()], graph.lanes(at_a, at_b));
            match self.0.get(&pair).copied().unwrap_or(0) {
                widest if widest > lanes => narrowed.push(format!(
                    "{} to {} has {}, down from {widest}",
                    a.info.id,
                    b.info.id,
                    count_lanes(lanes.into())
                )),
                widest if widest < lanes => drop(self.0.insert(pair, lanes)),
                _ => {}
            }
        }
        let message = format!("a link of {} has narrowed: {}", resource.name, narrowed.join("; "));
        (!narrowed.is_empty()).then(|| Problem {
            key: message.clone(),
            pod: None,
            reason: "LinkNarrowed",
            message,
        })
    }
}
