//! Implements `linkmap-plugin check`, a dry run.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::{
    device::Device,
    host::Host,
    resource::Resource,
    settings::{Limit, Sharing},
    share::Policy,
    source::Rule,
};
use linkmap_k8s::annotations::LINKMAP;
use serde_json::{Value, json};

use crate::{
    args::Args,
    config::{Config, ConfigKind},
    frontend,
    frontend::device_plugin::{
        checkpoint,
        holders::Holders,
        holdings::Holdings,
        stale_ids,
        units::{Served, UnitTable},
    },
    inventory::{
        offers::Offers,
        plan::Plan,
        worker::{self, Worker},
    },
};

const PATIENCE: Duration = Duration::from_secs(20);

/// Prints what would be offered and skipped, and fails if the plugin would refuse the config.
pub async fn run(args: &Args, as_json: bool) -> Result<()> {
    let (config, options) = (Config::load(args.config.as_deref())?, args.scan_options()?);
    let workers: Vec<_> = config.rules.iter().map(|rule| Worker::start(rule, &options)).try_collect()?;
    let states = worker::first_scans(&workers, PATIENCE.min(options.driver_timeout)).await;

    let mut plan = Plan::new(&states, config.kind, &Plan::default(), frontend::validate);
    let hung = states.iter().filter(|state| !state.is_scanned());
    plan.errors
        .extend(hung.map(|state| format!("{}: a call to the driver hangs", state.rule.common.source.name)));
    plan.warnings.append(&mut plan.pending);
    plan.warnings.extend(config.rules.iter().positions(fails_pods_for_links).map(|index| {
        format!(
            "resources[{index}]: `links: require` fails a pod when no linked cards are free, and its controller makes a new one at once, \
             about ten a second. To wait instead, use the manager (`assigned-by: linkmap`); to run on lesser links, \
             use `links: prefer` with a preferred affinity for free-mesh-size"
        )
    }));
    let tables = as_offered(args, &options.host, config.kind, &mut plan).await;
    linkmap_daemon::process::print(&if as_json {
        format!("{:#}\n", to_json(&tables, &plan))
    } else {
        to_text(&tables, &plan)
    })?;
    ensure!(plan.errors.is_empty(), "{}", plan.errors.join("; "));
    Ok(())
}

/// Returns the resources as the plugin would offer them beside the pods that are on the node, and adds its warnings.
async fn as_offered(args: &Args, host: &Host, kind: ConfigKind, plan: &mut Plan) -> Vec<Arc<UnitTable>> {
    let (holders, checkpoint) =
        (Holders::load(host.clone(), Instant::now()), checkpoint::read(&args.plugin_dir).await);
    let offer = |plan: &Plan| {
        let offers = Offers::default().next(plan, &holders.all(), frontend::validate, Instant::now());
        let mut tables =
            offers.resources().map(|resource| Arc::new(UnitTable::new(resource.clone()))).collect();
        let check = |checkpoint: &Arc<_>| {
            stale_ids::check(
                &mut tables,
                checkpoint,
                &holders.all(),
                |_| kind == ConfigKind::Default,
                |_| true,
            )
        };
        let warnings = checkpoint.as_ref().map(check).unwrap_or_default();
        (tables, [offers.warnings, warnings].concat())
    };
    let served = Arc::new(Served { resources: offer(plan).0, ..Served::default() });
    let holdings = Holdings { served, checkpoint: checkpoint.clone(), pods: Arc::default() };
    holders.update(&holdings, &holders.read_cgroups().await, Instant::now());
    let (tables, warnings) = offer(plan);
    plan.warnings.extend(warnings);
    tables
}

/// Says whether the rule refuses unlinked cards, with no manager to keep such pods waiting.
fn fails_pods_for_links(rule: &Rule) -> bool {
    rule.common.allocation.requires_links() && rule.common.allocation.assigned_by() != Some(LINKMAP)
}

/// Lists each device that is offered, with its ids.
fn devices(table: &UnitTable) -> impl Iterator<Item = (&Device, Vec<&str>)> {
    let by_device = table.units.chunk_by(|a, b| a.device == b.device);
    by_device.map(|units| {
        (&table.resource.devices[units[0].device], units.iter().map(|unit| unit.id.as_str()).collect())
    })
}

fn nodes(device: &Device) -> Vec<&str> {
    [device].into_iter().chain(&device.functions).flat_map(|device| device.edits.host_nodes()).collect()
}

fn sharing(resource: &Resource) -> String {
    let policy = format!("{:?}", resource.allocation.policy()).to_lowercase();
    match resource.allocation.sharing() {
        Sharing::Whole => "whole".into(),
        Sharing::Replicas { count, .. } if resource.is_exclusive() => format!("{count} replicas, {policy}"),
        // The resources of smarter-device-manager's config have one device each, and so no policy.
        Sharing::Replicas { count, .. } if count.get() == 1 => "whole".into(),
        Sharing::Replicas { count, .. } => format!("{count} replicas"),
        Sharing::Sriov { count, .. } => format!("{count} VFs, {policy}"),
        Sharing::Memory(memory) => format!(
            "memory in units of {} MiB, limit {}{}",
            memory.unit.get(),
            memory.limit.map_or("none", Limit::name),
            if resource.allocation.policy() == Policy::EmptiestCard { ", spread" } else { "" }
        ),
    }
}

fn to_json(tables: &[Arc<UnitTable>], plan: &Plan) -> Value {
    let device = |(device, ids): (&Device, Vec<&str>)| {
        let mut info = json!(device.info);
        (info["ids"], info["paths"]) = (json!(ids), json!(nodes(device)));
        info
    };
    let resource = |table: &Arc<UnitTable>| {
        json!({
            "name": table.name(),
            "source": table.resource.source.name,
            "share": sharing(&table.resource),
            "assigned_by": table.resource.allocation.assigned_by(),
            "links": table.graph.links().count(),
            "devices": devices(table).map(device).collect_vec(),
        })
    };
    let resources = tables.iter().map(resource).collect_vec();
    json!({"resources": resources, "skipped": plan.skipped, "warnings": plan.warnings, "errors": plan.errors})
}

fn to_text(tables: &[Arc<UnitTable>], plan: &Plan) -> String {
    let mut lines = Vec::new();
    for table in tables {
        let Resource { name, source, allocation, .. } = &*table.resource;
        let scheduler =
            allocation.assigned_by().map(|prefix| format!("; assigned by {prefix}")).unwrap_or_default();
        let (sharing, ids, links) =
            (sharing(&table.resource), table.units.len(), table.graph.links().count());
        lines.push(format!(
            "{name} (source {}; {sharing}; ids: {ids}; links: {links}{scheduler})",
            source.name
        ));
        for (device, ids) in devices(table) {
            let fields = [
                Some([ids[0], ids[ids.len() - 1]].iter().dedup().map(|id| id.escape_debug()).join(" to ")),
                Some(if device.info.healthy { "healthy" } else { "unhealthy" }.into()),
                device.info.pci.map(String::from),
                device.info.numa.map(|node| format!("NUMA {node}")),
                device.info.model.as_ref().map(|model| model.escape_debug().to_string()),
                Some(nodes(device).join(" ")),
            ];
            lines.push(format!("  {}", fields.iter().flatten().join("  ").trim_end()));
        }
    }
    if tables.is_empty() {
        lines.push("nothing would be offered".into());
    }
    lines.extend(plan.skipped.iter().map(|text| format!("skipped: {text}")));
    lines.extend(plan.warnings.iter().map(|text| format!("warning: {text}")));
    lines.join("\n") + "\n"
}
