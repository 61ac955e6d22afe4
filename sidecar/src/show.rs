//! Implements `linkmap-sidecar show`, which prints one reading for a person.

use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use itertools::{Itertools, chain};
use linkmap::{
    host::{list_directory, text},
    labels::{self, Label},
    model::{Access, DeviceInfo, Graph, NUMA_GROUP, Topology},
    report::{printable, svg},
    state::StateDir,
};

use crate::{args::Args, reader::Reader};

const MAX_COLUMN: usize = 12;
const LEGEND: &str = "\
X     the card itself
L<n>  a direct link of n lanes
PCI   no link; a common PCIe port or switch
NODE  no link; the same NUMA node
SYS   no link; different NUMA nodes
-     no link; distance unknown
";

pub async fn run(args: &Args, svg_path: Option<&Path>, as_json: bool) -> Result<()> {
    let mut reader = Reader::new(args, &StateDir::new(args.features_dir(), Access::ReadOnly))?;
    let reading = reader.read_settled().await?;
    let labels = reading.labels(reader.name, &args.xe_links)?.known;
    let differences = args.input.is_replay.then(|| differences(args.features_dir(), &labels));
    for warning in chain(reading.warnings(&args.xe_links), differences.unwrap_or_default()) {
        tracing::warn!("{}", printable(&warning));
    }
    if let Some(path) = svg_path {
        std::fs::write(path, svg::draw(&reading.topology, &[]))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    linkmap_daemon::process::print(&if as_json {
        to_json(reader.name, &reading.topology, &labels)
    } else {
        format!("{}\n\n{LEGEND}\n{}", matrix(&reading.topology), labels::render(&labels))
    })
}

/// Names each label of a replay that the captured node's label files have with another value.
fn differences(features: &Path, labels: &[Label]) -> Vec<String> {
    let files = list_directory(features).unwrap_or_default().into_iter();
    let written = files.filter_map(|name| text::read(&features.join(name)).ok()).join("\n");
    let differs = |line: &&str| {
        line.split_once('=')
            .is_some_and(|(key, value)| labels.iter().any(|own| own.key() == key && own.value() != value))
    };
    let warning = |line| {
        format!("the node's label file has {line}; its sidecar may have other flags, or an older reading")
    };
    written.lines().filter(differs).map(warning).collect()
}

pub fn to_json(source: &str, topology: &Topology, labels: &[Label]) -> String {
    let labels: serde_json::Map<_, _> =
        labels.iter().map(|label| (label.key().into(), label.value().into())).collect();
    format!("{:#}\n", serde_json::json!({"source": source, "topology": topology.to_json(), "labels": labels}))
}

fn matrix(topology: &Topology) -> String {
    let graph = Graph::new(topology);
    let devices = &topology.devices;
    let known = |value: Option<String>| value.map_or("-".into(), |text| printable(&text));
    let mut table = Table::new();
    // UUIDs are too wide for columns. Every command takes an address in their place.
    let addresses: Option<Vec<_>> = devices.iter().map(|device| device.pci.map(String::from)).collect();
    let addresses = addresses
        .filter(|all| all.iter().all_unique() && devices.iter().any(|device| device.id.len() > MAX_COLUMN));
    let heading = |at: usize| match &addresses {
        Some(all) => all[at].trim_start_matches("0000:").to_owned(),
        None => devices[at].id.clone(),
    };
    let has_rdma = devices.iter().any(|device| !device.rdma.is_empty());
    let facts = chain!(
        ["NUMA", "PCI", "STATE", "MODEL"],
        has_rdma.then_some("RDMA"),
        addresses.as_ref().map(|_| "ID")
    )
    .map(String::from);
    let header = chain!([String::new()], (0..devices.len()).map(heading), facts);
    table.load_style(presets::NOTHING).set_header(header);
    for (a, device) in devices.iter().enumerate() {
        let cells = devices.iter().enumerate().map(|(b, other)| match graph.lanes(a, b) {
            _ if a == b => "X".into(),
            0 => distance(device, other).into(),
            lanes => format!("L{lanes}"),
        });
        let facts = [
            known(device.numa.map(|node| node.to_string())),
            known(device.pci.map(String::from)),
            device.fault().unwrap_or("ok").into(),
            known(device.model.clone()),
        ];
        let id = addresses.as_ref().map(|_| device.id.clone());
        let rdma = has_rdma.then(|| known(Some(device.rdma.join(",")).filter(|names| !names.is_empty())));
        table.add_row(chain!([heading(a)], cells, facts, rdma, id));
    }
    let reason =
        |device: &DeviceInfo| Some(format!("\n{}: {}", device.id, printable(device.reason.as_ref()?)));
    table.trim_fmt() + &devices.iter().filter_map(reason).join("")
}

fn distance(a: &DeviceInfo, b: &DeviceInfo) -> &'static str {
    let [group_a, group_b] =
        [a, b].map(|device| device.pcie.first().filter(|name| name.starts_with(NUMA_GROUP)));
    let below_bridge = 2 + usize::from(group_a.is_some());
    let shares_node = a.numa.zip(b.numa).map(|(a, b)| a == b);
    let shares_port = a.pcie.get(..below_bridge).is_some_and(|path| b.pcie.starts_with(path));
    match shares_node {
        Some(false) => "SYS",
        _ if shares_port => "PCI",
        Some(true) => "NODE",
        None if group_a.is_some() && group_a == group_b => "NODE",
        None if group_a.is_some() => "SYS",
        None => "-",
    }
}
