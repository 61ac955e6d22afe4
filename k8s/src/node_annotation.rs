//! Reads and writes version 1 of the node annotation, in which the plugin tells the manager what it offers.

use std::{
    collections::HashSet,
    ops::Not,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use linkmap::model::{DeviceInfo, Graph, Link, Policy, Topology};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::objects::field;

pub const ANNOTATION: &str = "linkmap/topology";
/// An annotation expires this long after it was written.
pub const LIFE: Duration = Duration::from_secs(300);
const VERSION: u64 = 1;
/// This is more than fit in a device list.
const MAX_UNITS: u32 = 1 << 20;

/// Describes one resource of a node to the manager.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AnnotatedResource {
    pub name: String,
    #[serde(flatten, with = "policy_keys")]
    pub policy: Policy,
    /// The size of a unit, for memory shares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit_mib: Option<u64>,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub require_links: bool,
    /// Is true if every pod needs a place in its card's table of time shares.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub time_shared: bool,
    #[serde(rename = "cards")]
    pub devices: Vec<AnnotatedDevice>,
    /// Lists each link as two positions in `devices`, and its lanes. That is terse because a node's annotations
    /// share 256 KiB.
    #[serde(default)]
    pub links: Vec<(usize, usize, u32)>,
}

/// Describes one device of that resource.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AnnotatedDevice {
    #[serde(flatten)]
    pub info: DeviceInfo,
    /// The id of its card, if it is a partition.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition_of: Option<String>,
    /// Counts its healthy units.
    pub units: u32,
}

/// Writes a policy so that a manager that knows no `spread` for memory shares still reads the resource.
mod policy_keys {
    use serde::{Deserializer, Serializer};

    use super::*;

    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "kebab-case")]
    enum Name {
        Spread,
        Pack,
        OneCard,
    }

    #[derive(Serialize, Deserialize)]
    struct Keys {
        policy: Name,
        #[serde(default, skip_serializing_if = "Not::not")]
        emptiest: bool,
    }

    pub fn serialize<S: Serializer>(policy: &Policy, output: S) -> Result<S::Ok, S::Error> {
        let name = match policy {
            Policy::Spread => Name::Spread,
            Policy::Pack => Name::Pack,
            Policy::FullestCard | Policy::EmptiestCard => Name::OneCard,
        };
        Keys { policy: name, emptiest: *policy == Policy::EmptiestCard }.serialize(output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Policy, D::Error> {
        Ok(match Keys::deserialize(input)? {
            Keys { policy: Name::Spread, .. } => Policy::Spread,
            Keys { policy: Name::Pack, .. } => Policy::Pack,
            Keys { policy: Name::OneCard, emptiest: false } => Policy::FullestCard,
            Keys { policy: Name::OneCard, emptiest: true } => Policy::EmptiestCard,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Document<T> {
    version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires: Option<String>,
    resources: T,
}

/// What an annotation says.
#[derive(Debug, Default, PartialEq)]
pub struct Decoded {
    /// Says from when on nobody stands behind it. One that 0.1.0 left on a node states no time, and has expired.
    pub expires: Option<SystemTime>,
    /// Lists each resource with the graph of its links.
    pub resources: Vec<(AnnotatedResource, Graph)>,
    /// Lists the name of each resource that cannot be used, with the cause.
    pub malformed: Vec<(String, String)>,
}

pub fn encode(resources: &[AnnotatedResource], expires: Option<SystemTime>) -> String {
    let expires = expires.map(|time| humantime::format_rfc3339_seconds(time).to_string());
    serde_json::json!(Document { version: VERSION, expires, resources }).to_string()
}

/// Parses and checks the annotation. A fault within one resource costs only that resource.
pub fn decode(text: &str) -> Result<Decoded> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let Header { version } = serde_json::from_str(text)?;
    ensure!(version == VERSION, "it has version {version}, not {VERSION}; upgrade the manager");
    let Document::<Vec<&RawValue>> { expires, resources, .. } = serde_json::from_str(text)?;
    let expires = expires.as_deref().map(humantime::parse_rfc3339).transpose().context("expires")?;
    let mut decoded = Decoded { expires, ..Decoded::default() };
    let mut names = HashSet::new();
    decoded.resources.reserve_exact(resources.len());
    for json in resources.into_iter().map(RawValue::get) {
        let name: String = field(json, &["name"]).context("a resource has no name")?;
        ensure!(names.insert(name.clone()), "{name:?} is listed twice");
        let resource = serde_json::from_str::<AnnotatedResource>(json).map_err(anyhow::Error::from);
        match resource.and_then(|resource| resource.graph().map(|graph| (resource, graph))) {
            Ok(resource) => decoded.resources.push(resource),
            Err(error) => decoded.malformed.push((name, format!("{error:#}"))),
        }
    }
    Ok(decoded)
}

impl AnnotatedResource {
    /// Builds the graph of its links. It fails for a resource that the manager does not take.
    pub fn graph(&self) -> Result<Graph> {
        let mut units = self.devices.iter().map(|device| device.units);
        ensure!(units.all(|units| units <= MAX_UNITS), "a card has over {MAX_UNITS} units");
        let id =
            |at: usize| self.devices.get(at).map(|device| &device.info.id).context("a link leads to no card");
        let links = self.links.iter().map(|&(a, b, lanes)| Ok(Link::new(id(a)?, id(b)?, lanes)));
        let info = |device: &AnnotatedDevice| DeviceInfo {
            partition_of: device.partition_of.clone(),
            ..device.info.clone()
        };
        let devices = self.devices.iter().map(info).collect();
        let topology = Topology { devices, links: links.collect::<Result<_>>()?, degraded: false };
        topology.validate()?;
        Ok(Graph::new(&topology))
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use linkmap::model::Degradation;

    use super::*;

    const STORED: &str = include_str!("../../testdata/formats/node-annotation-v1.json");
    const WITH_EXPIRY: &str = include_str!("../../testdata/formats/node-annotation-v1-expires.json");
    const WITH_PARTITIONS: &str = include_str!("../../testdata/formats/node-annotation-v1-partitions.json");
    const WITH_SWITCH: &str = include_str!("../../testdata/formats/node-annotation-v1-switch-tiles.json");

    #[test]
    fn a_stored_version_1_annotation_opens_whole() {
        for stored in [STORED, WITH_EXPIRY, WITH_PARTITIONS, WITH_SWITCH] {
            let Decoded { expires, resources, .. } = decode(stored).unwrap();
            let resources = resources.into_iter().map(|(resource, _)| resource).collect_vec();
            let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
            assert_eq!(parse(&encode(&resources, expires)), parse(stored));
        }
        assert_eq!(decode(STORED).unwrap().resources[0].1.lanes(1, 0), 24);
        assert_eq!(decode(WITH_EXPIRY).unwrap().resources[0].0.policy, Policy::EmptiestCard);
        let graph = &decode(WITH_PARTITIONS).unwrap().resources[0].1;
        assert_eq!([0, 1, 2].map(|device| graph.card(device)), [0, 1, 1]);
        let [(_, switch), (_, tiles)] = &decode(WITH_SWITCH).unwrap().resources[..] else { panic!() };
        assert_eq!([0, 1].map(|device| switch.degradation(device)), [Degradation::Links, Degradation::Card]);
        assert!(switch.is_switched(1) && tiles.has_tiles());
    }

    #[test]
    fn a_malformed_one_is_refused_with_its_cause() {
        let newer = decode(&STORED.replace("\"version\": 1", "\"version\": 2"));
        assert!(newer.unwrap_err().to_string().contains("upgrade the manager"));
        for (from, to, cause) in [
            ("[0, 1, 24]", "[0, 2, 24]", "leads to no card"),
            ("\"gpu1\"", "\"gpu0\"", "duplicate id"),
            ("\"units\": 8", "\"units\": 4000000000", "units"),
            ("one-card", "tight", "unknown variant"),
        ] {
            let (name, message) = decode(&STORED.replace(from, to)).unwrap().malformed.remove(0);
            assert!(name == "example.com/memory" && message.contains(cause), "{message}");
        }
    }
}
