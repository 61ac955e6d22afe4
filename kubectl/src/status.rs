//! Implements `kubectl linkmap status`.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    model::MAX_DEVICES,
    report::{
        printable_json,
        status::{self, Card, Status, WITHOUT_PODS},
        svg::{self, Usage},
    },
    source,
};
use serde_json::Value;

use crate::{
    args::Format,
    kubectl::{Kubectl, List},
    node_pods::{NodePods, Program},
};

pub fn run(
    kubectl: &Kubectl,
    pods: &NodePods,
    format: Option<Format>,
    picture: Option<&Path>,
) -> Result<String> {
    let json = pods.plugin()?.run(kubectl, Program::Plugin, &["status", "--json"])?;
    let mut status: Status = serde_json::from_str(&json).context("cannot read the plugin's answer")?;
    if !status.knows_pods {
        let running = format!("spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed", pods.node);
        // Without the right to list them, the pods keep their UIDs, and the plugin's warning stays.
        if let Ok(List { items }) = kubectl.get("/api/v1/pods", &[("fieldSelector", &running)]) {
            name_pods(&mut status, &items);
        }
    }
    for warning in &mut status.warnings {
        *warning = warning.replace("run `forget ", &format!("run `kubectl linkmap forget {} ", pods.node));
    }
    if let Some(path) = picture {
        std::fs::write(path, draw(&status.cards)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(if format == Some(Format::Json) { printable_json(&status)? } else { status.to_text() })
}

/// Names the holders for a plugin that has no API access. One that is not among the `running` pods stays, since a pod
/// that was deleted by force may still use its cards.
fn name_pods(status: &mut Status, running: &[Value]) {
    let by_uid: HashMap<_, _> =
        running.iter().map(|pod| (pod["metadata"]["uid"].as_str(), &pod["metadata"])).collect();
    let mut are_all_named = true;
    for holder in status.cards.iter_mut().flat_map(|card| &mut card.holders) {
        match by_uid.get(&Some(&holder.pod_uid)) {
            Some(pod) => {
                [holder.namespace, holder.pod] =
                    ["namespace", "name"].map(|key| pod[key].as_str().map(String::from))
            }
            None => are_all_named = false,
        }
    }
    status.knows_pods = are_all_named;
    status.warnings.retain(|warning| !are_all_named || warning != WITHOUT_PODS);
}

/// Draws the cards of all resources in one picture.
fn draw(all: &[Card]) -> Result<String> {
    let is_card = |card: &&Card| source::find(&card.source).is_none_or(|source| source.has_cards);
    let cards = all.iter().filter(is_card).collect_vec();
    ensure!(cards.len() <= MAX_DEVICES, "cannot draw over {MAX_DEVICES} cards; leave out --svg");
    let have_same_ids = !cards.iter().map(|card| &card.id).all_unique();
    let mut topology = linkmap::model::Topology::default();
    for (number, of_resource) in cards.chunk_by(|a, b| a.resource == b.resource).enumerate() {
        let mut part = status::topology(of_resource);
        // Two topology files can have the same ids.
        let ids = part.devices.iter_mut().map(|device| &mut device.id);
        let ends = part.links.iter_mut().flat_map(|link| [&mut link.a, &mut link.b]);
        ids.chain(ends).filter(|_| have_same_ids).for_each(|id| *id = format!("{}/{id}", number + 1));
        topology.devices.extend(part.devices);
        topology.links.extend(part.links);
    }
    let usage = |card: &&Card| Usage {
        holders: card.holders.iter().map(status::HolderStatus::pod_name).unique().collect(),
        is_cordoned: card.cordoned,
    };
    Ok(svg::draw(&topology, &cards.iter().map(usage).collect_vec()))
}
