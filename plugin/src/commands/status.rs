//! Implements `linkmap-plugin status`, which says who holds what.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    history::Snapshot,
    host::Host,
    model::{Access, count_lanes},
    source::{Source, intel},
    state::{Place, StateDir},
};
use linkmap_daemon::process::print;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::dry_run::node_status;
use crate::{
    api_server,
    args::Args,
    holders::{CgroupReader, Liveness},
    inventory::cordons::{Cordon, CordonRecord},
    report::node_status::{CardStatus, Health, HolderStatus, NodeStatus, Shares},
};

const WITHOUT_PODS: &str =
    "without API access, pods are given by UID, and the kubelet's checkpoint may list pods that have ended";

pub async fn run(args: &Args, as_json: bool) -> Result<()> {
    let mut status = node_status(args).await?;
    if !status.knows_pods {
        let pods = Arc::new(api_server::list_pods().await);
        if pods.is_synced() {
            let cgroups = CgroupReader::default().read(&Host::new(&args.root)?);
            status.add_pods(&Liveness { pods, cgroups });
        } else {
            status.warnings.push(WITHOUT_PODS.into());
        }
    }
    let state = StateDir::new(&args.features_dir, Access::ReadOnly);
    status.warnings.extend(stale_links(&status, &state));
    let store = state.open::<CordonRecord>(Place::Cordons);
    let stored = store.contents();
    let cordons = stored.records.values().map(|record| record.cordon.clone()).collect_vec();
    let reasons: HashSet<_> = status.cards.iter().flat_map(|card| &card.reason).collect();
    status.warnings.retain(|warning| !reasons.iter().any(|reason| warning.ends_with(*reason)));
    status.warnings.extend(status.not_offered.values().cloned());
    for (name, CordonRecord { cordon, .. }) in &stored.records {
        if !status.cards.iter().any(|card| cordon.target.covers(&card.identity)) {
            let address = cordon.pci.map(|address| format!(" at {address}")).unwrap_or_default();
            status.warnings.push(format!(
                "the card that was {}{address} is not offered, and stays cordoned {} ({})",
                cordon.id,
                cordon.describe(),
                store.path(name).display()
            ));
        }
    }
    status.warnings = status.warnings.into_iter().chain(stored.warnings()).unique().collect();
    print(&if as_json { to_json(&status, &cordons)? } else { to_text(&status, &cordons) })
}

/// Gives the age of Intel's links, if the sidecar from which they come has not renewed them.
fn stale_links(status: &NodeStatus, state: &StateDir) -> Option<String> {
    let source = intel::Settings::INFO.name;
    let age = state.open::<Snapshot>(Place::Snapshot { source }).stale_age(source)?;
    let age = humantime::format_duration(Duration::from_mins(age.as_secs() / 60));
    let note = format!("Intel's links and port faults are {age} old; check the sidecar and xpumanager");
    status.cards.iter().any(|card| card.source == source).then_some(note)
}

fn cordon_of<'a>(card: &CardStatus, cordons: &'a [Cordon]) -> Option<&'a Cordon> {
    cordons.iter().find(|cordon| card.cordoned && cordon.target.covers(&card.identity))
}

fn to_json(status: &NodeStatus, cordons: &[Cordon]) -> Result<String> {
    #[derive(Serialize)]
    struct Output<'a> {
        cards: Cards<'a>,
        knows_pods: bool,
        warnings: &'a [String],
    }
    let cards = Cards(&status.cards, cordons);
    let output = Output { cards, knows_pods: status.knows_pods, warnings: &status.warnings };
    Ok(serde_json::to_string_pretty(&output)? + "\n")
}

/// Writes the cards one at a time. As one JSON value, those of a large /dev would not fit in the pod's memory.
struct Cards<'a>(&'a [CardStatus], &'a [Cordon]);

impl Serialize for Cards<'_> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(self.0.iter().map(|card| {
            let mut described = json!(card);
            let cordon = cordon_of(card, self.1);
            described["cordon"] =
                cordon.map(|cordon| json!({"reason": cordon.reason, "since": cordon.since})).into();
            if let Some(keys) = described.as_object_mut() {
                keys.retain(|key, _| !["identity", "policy"].contains(&key.as_str()));
            }
            described
        }))
    }
}

fn to_text(status: &NodeStatus, cordons: &[Cordon]) -> String {
    let mut lines = Vec::new();
    for cards in status.cards.chunk_by(|a, b| a.resource == b.resource) {
        let unit =
            cards[0].shares.unit_mib.map(|mib| format!(" (in units of {mib} MiB)")).unwrap_or_default();
        let followed = if cards[0].followed { " (handed out by another plugin)" } else { "" };
        lines.push(format!("{}{unit}{followed}", cards[0].resource));
        for card in cards {
            lines.push(format!("  {}", summary(card, cards)));
            let health = if card.health == Health::Healthy { "fault" } else { "reason" };
            lines.extend(card.reason.iter().map(|reason| format!("    {health}: {reason}")));
            lines
                .extend(cordon_of(card, cordons).map(|cordon| format!("    cordoned {}", cordon.describe())));
            lines.extend(card.holders.iter().map(|holder| format!("    {}", held_by(holder, &card.shares))));
        }
    }
    if status.cards.is_empty() {
        lines.push("nothing is offered".into());
    }
    lines.extend(status.warnings.iter().map(|warning| format!("note: {warning}")));
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}

/// Words one device's line. A partition has the links of its card, so these are given between cards.
fn summary(card: &CardStatus, all: &[CardStatus]) -> String {
    let health = format!("{:?}{}", card.health, if card.cordoned { ", cordoned" } else { "" }).to_lowercase();
    let peers = card.links.iter().map(|link| {
        let peer =
            all.iter().find(|other| other.id == link.card).and_then(|other| other.partition_of.as_ref());
        (link.lanes, peer.unwrap_or(&link.card))
    });
    let peers = peers.filter(|(_, peer)| Some(*peer) != card.partition_of.as_ref()).unique();
    let by_width = peers.into_group_map().into_iter().sorted().rev();
    let mut links =
        by_width.map(|(lanes, peers)| format!("{} to {}", count_lanes(lanes.into()), peers.iter().join(",")));
    let to_switch = card.switch_lanes.map(|lanes| format!("{} to the switch", count_lanes(lanes.into())));
    let fields = [
        Some(card.id.clone()),
        card.partition_of.as_ref().map(|whole| format!("partition of {whole}")),
        card.pci.map(String::from).filter(|address| Some(address) != card.partition_of.as_ref()),
        Some(health),
        Some(format!("{} used, {} free", card.shares.used, card.shares.free)),
        to_switch.or(Some(links.join("; ")).filter(|links| !links.is_empty())),
        (!card.rdma.is_empty()).then(|| format!("near {}", card.rdma.join(","))),
    ];
    fields.iter().flatten().join("  ")
}

fn held_by(holder: &HolderStatus, shares: &Shares) -> String {
    let pod = match (&holder.namespace, &holder.pod) {
        (Some(namespace), Some(name)) => format!("{namespace}/{name}"),
        _ => holder.pod_uid.clone(),
    };
    let parts = [
        Some(format!("held by pod {pod}")),
        holder.container.as_ref().map(|container| format!("container {container}")),
        holder.claim.as_ref().map(|claim| format!("claim {claim}")),
        (!holder.functions.is_empty()).then(|| format!("as {}", holder.functions.join(","))),
        (shares.total > 1).then(|| format!("{} of {} shares", holder.shares, shares.total)),
    ];
    parts.iter().flatten().join(", ")
}
