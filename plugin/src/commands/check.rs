//! `linkmap-plugin check`: a dry run.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    args::Args,
    config::Config,
    host::Host,
    kubelet::checkpoint::Checkpoint,
    plan::Plan,
    resource::Resource,
    source::Card,
    worker::{self, Worker},
};

const PATIENCE: Duration = Duration::from_secs(20);

pub async fn run(args: &Args, as_json: bool) -> Result<()> {
    let (config, host) = (Config::load(args.config.as_deref())?, Host::new(args)?);
    let workers: Vec<_> = config
        .rules
        .iter()
        .map(|rule| Worker::start(rule, &host, &Arc::default()).map(Arc::new))
        .try_collect()?;
    worker::first_reports(&workers, PATIENCE).await;

    let mut plan = Plan::new(&workers, config.is_implicit, &[]);
    let silent = workers.iter().filter(|worker| !worker.has_reported());
    plan.faults
        .extend(silent.map(|worker| format!("{}: a call to the driver hangs", worker.rule.source.name())));
    if let Ok(checkpoint) = Checkpoint::load(&args.plugin_dir) {
        plan.heed(&checkpoint, |_| config.is_implicit, |_| true);
    }
    linkmap_daemon::process::print(&if as_json {
        format!("{:#}\n", to_json(&plan))
    } else {
        to_text(&plan)
    })?;
    ensure!(plan.faults.is_empty(), "{}", plan.faults.join("; "));
    Ok(())
}

/// Each card that is offered, with its ids.
fn cards(resource: &Resource) -> impl Iterator<Item = (&Card, Vec<&str>)> {
    let by_card = resource.units.chunk_by(|a, b| a.card == b.card);
    by_card.map(|units| {
        (&resource.pool.cards[units[0].card], units.iter().map(|unit| unit.id.as_str()).collect())
    })
}

fn nodes(card: &Card) -> Vec<&str> {
    card.grant.nodes().chain(card.functions.iter().flat_map(|function| function.grant.nodes())).collect()
}

fn sharing(resource: &Resource) -> String {
    let share = &resource.rule.share;
    let policy = format!("{:?}", resource.policy()).to_lowercase();
    match (resource.pool.fixed_replicas, resource.unit_mib(), share.replicas, share.sriov) {
        (Some(1), ..) | (None, None, None, None) => "whole".into(),
        (Some(count), ..) => format!("{count} replicas"),
        (_, Some(mib), ..) => {
            format!("memory in units of {mib} MiB, limit {}", format!("{:?}", share.limit).to_lowercase())
        }
        (_, _, Some(count), _) => format!("{count} replicas, {policy}"),
        (_, _, _, Some(count)) => format!("{count} VFs, {policy}"),
    }
}

/// Links between cards that are both offered.
fn links(resource: &Resource) -> usize {
    (0..resource.graph.size()).tuple_combinations().filter(|&(a, b)| resource.graph.lanes(a, b) > 0).count()
}

fn to_json(plan: &Plan) -> Value {
    let device = |(card, ids): (&Card, Vec<&str>)| {
        let mut device = json!(card.device);
        (device["ids"], device["paths"]) = (json!(ids), json!(nodes(card)));
        device
    };
    let resource = |resource: &Arc<Resource>| {
        json!({
            "name": resource.name(),
            "source": resource.rule.source.name(),
            "share": sharing(resource),
            "assigned_by": resource.assigned_by(),
            "links": links(resource),
            "devices": cards(resource).map(device).collect_vec(),
        })
    };
    let resources = plan.resources.iter().map(resource).collect_vec();
    json!({"resources": resources, "skipped": plan.skipped, "warnings": plan.warnings, "errors": plan.faults})
}

fn to_text(plan: &Plan) -> String {
    let mut lines = Vec::new();
    for resource in &plan.resources {
        let scheduler =
            resource.assigned_by().map(|prefix| format!("; assigned by {prefix}")).unwrap_or_default();
        let (name, source, ids) = (resource.name(), resource.rule.source.name(), resource.units.len());
        lines.push(format!(
            "{name} (source {source}; {}; ids: {ids}; links: {}{scheduler})",
            sharing(resource),
            links(resource)
        ));
        for (card, ids) in cards(resource) {
            let ids = [ids[0], ids[ids.len() - 1]].iter().dedup().map(|id| id.escape_debug()).join(" to ");
            let health = if card.device.healthy { "healthy" } else { "unhealthy" };
            let model = card.device.model.as_ref().map(|model| model.escape_debug().to_string());
            let facts = [
                card.device.pci.map(String::from),
                card.device.numa.map(|node| format!("NUMA {node}")),
                model,
            ];
            let nodes = nodes(card).join(" ");
            lines.push(format!(
                "  {}",
                [ids, health.into()]
                    .into_iter()
                    .chain(facts.into_iter().flatten())
                    .chain([nodes])
                    .join("  ")
                    .trim_end()
            ));
        }
    }
    if plan.resources.is_empty() {
        lines.push("nothing would be offered".into());
    }
    lines.extend(plan.skipped.iter().map(|text| format!("skipped: {text}")));
    lines.extend(plan.warnings.iter().map(|text| format!("warning: {text}")));
    lines.join("\n") + "\n"
}
