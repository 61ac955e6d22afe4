//! Rates and explains the devices that a container or a claim was given, for both APIs. No I/O.

use itertools::Itertools;
use linkmap::{
    graph::Graph,
    pick::{Request, pick},
    resource::Resource,
    topology::MAX_DEVICES,
};

/// Holds what a set of devices was chosen from. Devices are positions in their resource.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// Lists the devices that had a free unit.
    pub free: Vec<usize>,
    pub must_include: Vec<usize>,
    pub requires_links: bool,
}

/// Describes one set of devices that was given out.
pub struct Grant<'a> {
    pub resource: &'a Resource,
    given: Vec<usize>,
    choice: Choice,
    pub is_connected: bool,
    lanes: u64,
    /// Counts the lanes of the pick of that size on this node, were it idle.
    best_lanes: u64,
}

/// Says how well several cards are linked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkQuality {
    /// An idle node could give no more lanes.
    Full,
    Reduced,
    /// Links do not connect them.
    None,
}

impl LinkQuality {
    /// Lists every value with its name in the metrics.
    pub const ALL: [(Self, &str); 3] =
        [(Self::Full, "full"), (Self::Reduced, "reduced"), (Self::None, "none")];
}

impl<'a> Grant<'a> {
    pub fn new(resource: &'a Resource, graph: &Graph, given: Vec<usize>, mut choice: Choice) -> Self {
        choice.free = choice.free.into_iter().chain(given.clone()).sorted_unstable().dedup().collect();
        let idle = resource.devices.iter().positions(|device| device.is_available()).collect_vec();
        let request = Request {
            free: &idle,
            size: given.len(),
            require_links: choice.requires_links,
            ..Request::default()
        };
        let best_lanes = if given.len() > 1 { graph.lanes_within(&pick(graph, request)) } else { 0 };
        Self {
            resource,
            is_connected: graph.is_connected(&given),
            lanes: graph.lanes_within(&given),
            best_lanes,
            given,
            choice,
        }
    }

    /// Rates the links, if it has several cards.
    pub fn quality(&self) -> Option<LinkQuality> {
        (self.given.len() > 1 && self.resource.source.has_cards).then_some(match self.is_connected {
            false => LinkQuality::None,
            true if self.lanes < self.best_lanes => LinkQuality::Reduced,
            true => LinkQuality::Full,
        })
    }

    /// Words the end of the log line that names the devices, with the flags that make `pick` choose again.
    pub fn explain(&self) -> String {
        let Self { resource, given, choice: Choice { free, must_include, requires_links }, .. } = self;
        let links =
            if self.is_connected || resource.links.is_empty() { "" } else { ", which links do not connect" };
        let start =
            format!("{links}, with {} ({} on an idle node)", count_lanes(self.lanes), self.best_lanes);
        if free.len() > MAX_DEVICES {
            return format!("{start}; {} devices were free", free.len());
        }
        let ids =
            |devices: &[usize]| quoted(devices.iter().map(|&at| &resource.devices[at].info.id).join(","));
        let flags = [
            Some(format!("--resource {} --size {} --free {}", resource.name, given.len(), ids(free))),
            (!must_include.is_empty()).then(|| format!("--must {}", ids(must_include))),
            requires_links.then(|| "--require-links".into()),
        ];
        format!("{start}; to replay it: pick {}", flags.iter().flatten().join(" "))
    }
}

pub fn count_lanes(lanes: u64) -> String {
    format!("{lanes} lane{}", if lanes == 1 { "" } else { "s" })
}

/// Quotes a word for a shell, unless that needs none.
fn quoted(word: String) -> String {
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || ",-./:_".contains(c));
    if is_plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
