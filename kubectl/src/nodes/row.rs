//! Reads what a Node's labels say of each source's cards. No I/O.

use std::collections::BTreeMap;

use itertools::Itertools;
use linkmap::labels::facts::NAMESPACE;
use serde::{Deserialize, Serialize};

const NFD: &str = "feature.node.kubernetes.io/";
const READY: &str = "Ready";
/// Maps how the name of a vendor's resource starts to its source.
const VENDORS: [(&str, &str); 6] = [
    ("nvidia.com/gpu", "nvidia"),
    ("nvidia.com/mig", "nvidia"),
    ("amd.com/gpu", "amd"),
    ("gpu.intel.com/i915", "intel"),
    ("gpu.intel.com/xe", "intel"),
    ("cambricon.com/mlu", "cambricon"),
];

/// The parts of a Node that the rows are made of.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: BTreeMap<String, String>,
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

/// Describes one source's cards on one node. What no label says is `None`. `-o json` prints it, so keys may only be added.
#[derive(Default, Serialize)]
pub struct Row<'a> {
    pub node: &'a str,
    /// Reads as in `kubectl get nodes`.
    pub status: String,
    pub source: &'a str,
    pub model: Option<&'a str>,
    pub count: Option<usize>,
    pub free: Option<usize>,
    /// Maps a number of cards to the width of the widest free set of that many.
    pub free_widths: BTreeMap<usize, usize>,
    pub free_mesh_size: Option<usize>,
    pub mesh_size: Option<usize>,
    pub degraded: Option<bool>,
    pub cordoned: Option<usize>,
    pub memory_mib: Option<usize>,
    pub clique: Option<&'a str>,
    #[serde(skip)]
    pub group_size: Option<usize>,
    #[serde(skip)]
    pub free_lanes_lost: Option<usize>,
    #[serde(skip)]
    pub missing: Option<Missing>,
}

/// Says whose labels a row lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Nfd,
    Linkmap,
    /// Only the labels that never expire are left.
    Both,
    Sidecar,
    Plugin,
    Links,
}

impl Missing {
    pub const ALL: [Self; 6] =
        [Self::Nfd, Self::Linkmap, Self::Both, Self::Sidecar, Self::Plugin, Self::Links];

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Nfd => {
                "the labels are missing, as are those of Node Feature Discovery. Install that, and linkmap's chart."
            }
            Self::Linkmap => {
                "linkmap's labels are missing. Install its chart, and check that its pods run there."
            }
            Self::Both => "linkmap's labels have expired. Check that its pods there are ready.",
            Self::Sidecar => {
                "the cards' number and faults are unknown. Set the chart value sidecar.enabled=true, and check that the sidecar is ready."
            }
            Self::Plugin => {
                "the free cards are unknown. Set the chart value ranking.enabled=true or plugin.watchPods=true. If one is set, check that the plugin runs there, and read its log."
            }
            Self::Links => "the links are unknown. Read the logs of linkmap's pods there.",
        }
    }
}

impl Node {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn has_nfd(&self) -> bool {
        self.metadata.labels.keys().any(|key| key.contains(NFD))
    }

    /// Makes a row for each source that has labels, and for each vendor whose cards a device plugin offers.
    pub fn rows(&self) -> Vec<Row<'_>> {
        let mut sources = BTreeMap::<&str, BTreeMap<&str, &str>>::new();
        for (resource, _) in self.status.capacity.iter().filter(|(_, count)| *count != "0") {
            let vendor = VENDORS.iter().find(|(start, _)| resource.starts_with(start));
            sources.extend(vendor.map(|&(_, source)| (source, BTreeMap::new())));
        }
        for (key, value) in &self.metadata.labels {
            let name = key.strip_prefix(NAMESPACE).and_then(|rest| rest.strip_prefix('/'));
            // A resource's own labels have an underscore where its name has the slash.
            if let Some((source, fact)) =
                name.filter(|name| !name.contains('_')).and_then(|name| name.split_once('.'))
            {
                sources.entry(source).or_default().insert(fact, value);
            }
        }
        sources.iter().map(|(source, facts)| self.row(source, facts)).collect()
    }

    fn row<'a>(&'a self, source: &'a str, facts: &BTreeMap<&str, &'a str>) -> Row<'a> {
        // Whoever may edit a Node can set any value, so a number must be small enough to add up.
        let parse = |value: &&str| value.parse::<u32>().ok().map(|number| number as usize);
        let number = |fact| facts.get(fact).and_then(parse);
        let width =
            |(fact, value): (&&str, _)| fact.strip_prefix("free-width-")?.parse().ok().zip(parse(value));
        let is_ready = self.status.conditions.iter().any(|one| one.r#type == READY && one.status == "True");
        let status = [
            Some(if is_ready { READY } else { "NotReady" }),
            self.spec.unschedulable.then_some("SchedulingDisabled"),
        ];
        let missing = match (number("count"), number("free-count")) {
            _ if facts.is_empty() => Some(if self.has_nfd() { Missing::Linkmap } else { Missing::Nfd }),
            (None, None) => Some(Missing::Both),
            (None, Some(_)) => Some(Missing::Sidecar),
            (Some(count), None) => (count > 0).then_some(Missing::Plugin),
            (Some(_), Some(_)) => number("free-mesh-size").is_none().then_some(Missing::Links),
        };
        Row {
            node: self.name(),
            status: status.iter().flatten().join(","),
            source,
            model: facts.get("model").copied(),
            count: number("count"),
            free: number("free-count"),
            free_widths: facts.iter().filter_map(width).collect(),
            free_mesh_size: number("free-mesh-size"),
            mesh_size: number("mesh-size"),
            degraded: facts.get("degraded").and_then(|value| value.parse().ok()),
            cordoned: number("cordoned"),
            memory_mib: number("memory-mib"),
            clique: facts.get("clique").copied(),
            group_size: number("group-size"),
            free_lanes_lost: number("free-lanes-lost"),
            missing,
        }
    }
}

impl Row<'_> {
    /// Says whether the scheduler would send a pod to the node, if the pod tolerates its taints.
    pub fn takes_pods(&self) -> bool {
        self.status == READY
    }
}
