//! Implements `linkmap-plugin check`, a dry run.

mod slice;

use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;
use linkmap::{
    model::{AllocationSettings, Device, Graph, Limit, Policy, Resource, Sharing},
    report::printable,
    source::Rule,
};
use linkmap_daemon::process::print;
use linkmap_k8s::annotations::LINKMAP;
use serde_json::{Value, json};

use super::dry_run::DryRun;
use crate::{
    args::Args,
    dra::offer::Offer,
    inventory::{plan::Plan, units::Served},
};

/// Prints what would be offered and skipped, and fails on a mistake, a clash, an overflow or a missing right.
pub async fn run(args: &Args, capture: Option<&Path>, as_json: bool) -> Result<()> {
    let dry_run = match capture {
        Some(directory) => DryRun::replay(directory, args).await?,
        None => DryRun::new(args).await?,
    };
    let (report, errors) = report(dry_run, as_json);
    print(&report)?;
    ensure!(errors.is_empty(), "{}", printable(&errors.join("; ")));
    Ok(())
}

/// Returns what `check` prints, and the errors for which it fails.
pub fn report(DryRun { config, mut plan, snapshot }: DryRun, as_json: bool) -> (String, Vec<String>) {
    let offer = Offer::of(&snapshot);
    plan.warnings.splice(..0, std::mem::take(&mut plan.outages));
    plan.errors.append(&mut plan.faults);
    plan.errors.append(&mut plan.missing_rights);
    plan.warnings.extend(config.rules.iter().positions(fails_pods_for_links).map(|index| {
        format!(
            "resources[{index}]: `links: require` fails a pod when no linked cards are free, and its controller makes a new one at once, \
             about ten a second. To wait instead, use the manager (`assigned-by: linkmap`); to run on lesser links, \
             use `links: prefer` with the chart value ranking.enabled"
        )
    }));

    let listings = Listing::all(&snapshot.served, &offer);
    let dra = config.rules.iter().any(|rule| rule.common.allocation.is_dra()).then_some(&offer);
    let report = if as_json {
        format!("{:#}\n", to_json(&listings, dra, &plan))
    } else {
        to_text(&listings, dra, &plan)
    };
    (report, plan.errors)
}

/// Says whether the rule refuses unlinked cards, with no manager to keep such pods waiting.
fn fails_pods_for_links(rule: &Rule) -> bool {
    rule.common.allocation.requires_links() && rule.common.allocation.assigned_by() != Some(LINKMAP)
}

/// A resource, and each of its devices that is offered, with the ids or DRA names under which it is.
struct Listing<'a> {
    resource: &'a Resource,
    devices: Vec<(&'a Device, Vec<&'a str>)>,
    links: usize,
}

impl<'a> Listing<'a> {
    /// Takes the position of a device for each id.
    fn new(resource: &'a Resource, ids: impl Iterator<Item = (usize, &'a String)>) -> Self {
        let by_device = ids.chunk_by(|(at, _)| *at);
        let devices = by_device
            .into_iter()
            .map(|(at, ids)| (&resource.devices[at], ids.map(|(_, id)| id.as_str()).collect()));
        Self { resource, devices: devices.collect(), links: Graph::new(&resource.topology()).links().count() }
    }

    fn all(served: &'a Served, offer: &'a Offer) -> Vec<Self> {
        let tables = served
            .tables
            .iter()
            .map(|table| Self::new(&table.resource, table.units.iter().map(|unit| (unit.device, &unit.id))));
        let offered = offer.resources.iter().map(|offered| {
            Self::new(&offered.resource, offered.devices.iter().map(|device| (device.card, &device.name)))
        });
        tables.chain(offered).collect()
    }
}

fn nodes(device: &Device) -> Vec<&str> {
    [device].into_iter().chain(&device.functions).flat_map(|device| device.edits.host_nodes()).collect()
}

/// Returns the rule's `api`, unless that is the default.
fn other_api(allocation: &AllocationSettings) -> Option<&'static str> {
    allocation.is_dra().then_some("dra").or(allocation.is_followed().then_some("none"))
}

fn sharing(resource: &Resource) -> String {
    let policy = format!("{:?}", resource.allocation.policy()).to_lowercase();
    match resource.allocation.sharing() {
        Sharing::Whole => "whole".into(),
        Sharing::Replicas { count, .. } if resource.is_exclusive() => {
            let are_alike = resource.devices.iter().all(|device| resource.units_of(device) == count.get());
            format!("{}{count} replicas, {policy}", if are_alike { "" } else { "up to " })
        }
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

fn to_json(listings: &[Listing], dra: Option<&Offer>, plan: &Plan) -> Value {
    let device = |(device, ids): &(&Device, Vec<&str>)| {
        let mut info = json!(device.info);
        info["ids"] = json!(ids);
        info["paths"] = json!(nodes(device));
        if let Some(card) = &device.info.partition_of {
            info["partition_of"] = json!(card);
        }
        if device.is_cordoned {
            info["cordoned"] = true.into();
        }
        info
    };
    let resource = |listing: &Listing| {
        let Resource { name, source, allocation, .. } = listing.resource;
        let mut described = json!({
            "name": name,
            "source": source.name,
            "share": sharing(listing.resource),
            "assigned_by": allocation.assigned_by(),
            "links": listing.links,
            "devices": listing.devices.iter().map(device).collect_vec(),
        });
        if let Some(api) = other_api(allocation) {
            described["api"] = api.into();
        }
        described
    };
    let resources = listings.iter().map(resource).collect_vec();
    let mut all = json!({"resources": resources, "skipped": plan.skipped, "warnings": plan.warnings, "errors": plan.errors});
    if let Some(offer) = dra {
        all["slice"] = slice::to_json(offer);
    }
    all
}

fn to_text(listings: &[Listing], dra: Option<&Offer>, plan: &Plan) -> String {
    let mut lines = Vec::new();
    for Listing { resource, devices, links } in listings {
        let Resource { name, source, allocation, .. } = resource;
        let scheduler =
            allocation.assigned_by().map(|prefix| format!("; assigned by {prefix}")).unwrap_or_default();
        let ids: usize = devices.iter().map(|(_, ids)| ids.len()).sum();
        let api = other_api(allocation).map(|api| format!("; api: {api}")).unwrap_or_default();
        let facts = format!("source {}; {}; ids: {ids}; links: {links}", source.name, sharing(resource));
        lines.push(format!("{name} ({facts}{scheduler}{api})"));
        for (device, ids) in devices {
            let fields = [
                Some([ids[0], ids[ids.len() - 1]].iter().dedup().map(|id| id.escape_debug()).join(" to ")),
                Some(if device.info.healthy { "healthy" } else { "unhealthy" }.into()),
                device.is_cordoned.then(|| "cordoned".into()),
                device.info.pci.map(String::from),
                device.info.numa.map(|node| format!("NUMA {node}")),
                device.info.model.as_ref().map(|model| model.escape_debug().to_string()),
                Some(nodes(device).join(" ")),
            ];
            lines.push(format!("  {}", fields.iter().flatten().join("  ").trim_end()));
        }
    }
    lines.extend(dra.into_iter().flat_map(slice::to_lines));
    if listings.is_empty() {
        lines.push("nothing would be offered".into());
    }
    lines.extend(plan.skipped.iter().map(|text| format!("skipped: {text}")));
    lines.extend(plan.warnings.iter().map(|text| format!("warning: {text}")));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
