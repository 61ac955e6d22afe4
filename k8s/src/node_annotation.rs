//! Reads and writes version 1 of the node annotation, in which the plugin tells the manager what it offers.

use std::{collections::HashSet, ops::Not};

use anyhow::{Context, Result, ensure};
use linkmap::{
    graph::Graph,
    share::Policy,
    topology::{DeviceInfo, Link, Topology},
};
use serde::{Deserialize, Serialize};

pub const ANNOTATION: &str = "linkmap/topology";
const VERSION: u64 = 1;
/// This is more than fit in a device list.
const MAX_UNITS: u32 = 1 << 20;

/// Describes one resource of a node to the manager.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AnnotatedResource {
    pub name: String,
    #[serde(flatten, with = "policy_keys")]
    pub policy: Policy,
    /// Holds the size of a unit, for memory shares.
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
struct Annotation<T> {
    version: u64,
    resources: T,
}

pub fn encode(resources: &[AnnotatedResource]) -> String {
    serde_json::json!(Annotation { version: VERSION, resources }).to_string()
}

/// Parses and checks the annotation, and returns each resource with the graph of its links.
pub fn decode(text: &str) -> Result<Vec<(AnnotatedResource, Graph)>> {
    let Annotation::<Option<serde::de::IgnoredAny>> { version, .. } = serde_json::from_str(text)?;
    ensure!(version == VERSION, "it has version {version}, not {VERSION}; upgrade the manager");
    let Annotation::<Vec<AnnotatedResource>> { resources, .. } = serde_json::from_str(text)?;
    let mut names = HashSet::new();
    let check = |resource: AnnotatedResource| {
        ensure!(names.insert(resource.name.clone()), "{:?} is listed twice", resource.name);
        let graph = resource.graph().with_context(|| format!("{:?}", resource.name))?;
        Ok((resource, graph))
    };
    resources.into_iter().map(check).collect()
}

impl AnnotatedResource {
    fn graph(&self) -> Result<Graph> {
        ensure!(
            self.devices.iter().all(|device| device.units <= MAX_UNITS),
            "a card has over {MAX_UNITS} units"
        );
        let id =
            |at: usize| self.devices.get(at).map(|device| &device.info.id).context("a link leads to no card");
        let links = self.links.iter().map(|&(a, b, lanes)| Ok(Link::new(id(a)?, id(b)?, lanes)));
        let devices = self.devices.iter().map(|device| device.info.clone()).collect();
        let topology = Topology { devices, links: links.collect::<Result<_>>()?, degraded: false };
        topology.validate()?;
        Ok(Graph::new(&topology))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = include_str!("../../testdata/formats/node-annotation-v1.json");

    #[test]
    fn a_stored_version_1_annotation_opens_whole() {
        let (resources, graphs): (Vec<_>, Vec<_>) = decode(STORED).unwrap().into_iter().unzip();
        assert_eq!(graphs[0].lanes(1, 0), 24);
        let parse = |text| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(parse(&encode(&resources)), parse(STORED));
    }

    #[test]
    fn a_malformed_one_is_refused_with_its_cause() {
        for (from, to, cause) in [
            ("\"version\": 1", "\"version\": 2", "upgrade the manager"),
            ("[0, 1, 24]", "[0, 2, 24]", "leads to no card"),
            ("\"gpu1\"", "\"gpu0\"", "duplicate id"),
            ("\"units\": 8", "\"units\": 4000000000", "units"),
        ] {
            let message = format!("{:#}", decode(&STORED.replace(from, to)).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
