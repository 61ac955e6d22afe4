//! Implements `linkmap-plugin status`, which says who holds what.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::dry_run::node_status;
use crate::{
    api_server,
    args::Args,
    frontend::grant::count_lanes,
    inventory::cordons::{Cordon, store::CordonStore},
    node_status::{CardStatus, Health, HolderStatus, NodeStatus, Shares},
};

const WITHOUT_PODS: &str =
    "without API access, pods are given by UID, and the kubelet's checkpoint may list pods that have ended";

pub async fn run(args: &Args, as_json: bool) -> Result<()> {
    let (mut status, store) = (node_status(args).await?, CordonStore::load(&args.features_dir));
    if !status.knows_pods {
        match api_server::list_pods().await {
            pods if pods.is_synced() => status.add_pods(&pods),
            _ => status.warnings.push(WITHOUT_PODS.into()),
        }
    }
    let cordons = store.all();
    let without_card =
        cordons.iter().filter(|cordon| !status.cards.iter().any(|card| cordon.target.covers(&card.identity)));
    let without_card = without_card.map(|cordon| {
        let address = cordon.pci.map(|address| format!(" at {address}")).unwrap_or_default();
        format!("{}{address} is not offered, and stays cordoned {}", cordon.id, describe(cordon))
    });
    status.warnings =
        status.warnings.iter().cloned().chain(without_card).chain(store.errors).unique().collect();
    linkmap_daemon::process::print(&if as_json {
        format!("{:#}\n", to_json(&status, &cordons))
    } else {
        to_text(&status, &cordons)
    })
}

fn cordon_of<'a>(card: &CardStatus, cordons: &'a [Cordon]) -> Option<&'a Cordon> {
    cordons.iter().find(|cordon| card.cordoned && cordon.target.covers(&card.identity))
}

fn describe(Cordon { since, reason, .. }: &Cordon) -> String {
    format!("since {since}{}", reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default())
}

fn to_json(status: &NodeStatus, cordons: &[Cordon]) -> Value {
    let card = |card: &CardStatus| {
        let mut described = json!(card);
        described.as_object_mut().and_then(|keys| keys.remove("identity"));
        described["cordon"] =
            json!(cordon_of(card, cordons).map(|own| json!({"reason": own.reason, "since": own.since})));
        described
    };
    json!({"cards": status.cards.iter().map(card).collect_vec(), "knows_pods": status.knows_pods, "warnings": status.warnings})
}

fn to_text(status: &NodeStatus, cordons: &[Cordon]) -> String {
    let mut lines = Vec::new();
    for cards in status.cards.chunk_by(|a, b| a.resource == b.resource) {
        let unit =
            cards[0].shares.unit_mib.map(|mib| format!(" (in units of {mib} MiB)")).unwrap_or_default();
        lines.push(format!("{}{unit}", cards[0].resource));
        for card in cards {
            lines.push(format!("  {}", summary(card)));
            let health = if card.health == Health::Healthy { "fault" } else { "reason" };
            let details = [
                card.reason.as_ref().map(|reason| format!("{health}: {reason}")),
                cordon_of(card, cordons).map(|cordon| format!("cordoned {}", describe(cordon))),
            ];
            let holders = card.holders.iter().map(|holder| held_by(holder, &card.shares));
            lines.extend(details.into_iter().flatten().chain(holders).map(|line| format!("    {line}")));
        }
    }
    if status.cards.is_empty() {
        lines.push("nothing is offered".into());
    }
    lines.extend(status.warnings.iter().map(|warning| format!("note: {warning}")));
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}

fn summary(card: &CardStatus) -> String {
    let health = format!("{:?}{}", card.health, if card.cordoned { ", cordoned" } else { "" }).to_lowercase();
    let by_width =
        card.links.iter().sorted_by_key(|link| std::cmp::Reverse(link.lanes)).chunk_by(|link| link.lanes);
    let links = by_width.into_iter().map(|(lanes, mut links)| {
        format!("{} to {}", count_lanes(lanes.into()), links.by_ref().map(|link| &link.card).join(","))
    });
    let fields = [
        Some(card.id.clone()),
        card.pci.map(String::from),
        Some(health),
        Some(format!("{} used, {} free", card.shares.used, card.shares.free)),
        Some(links.collect_vec().join("; ")).filter(|links| !links.is_empty()),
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
        (shares.total > 1).then(|| format!("{} of {} shares", holder.shares, shares.total)),
    ];
    parts.iter().flatten().join(", ")
}
