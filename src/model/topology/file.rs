//! Reads and writes version 1 of the topology file.

use std::{
    collections::{HashMap, HashSet},
    ops::Not,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{DeviceInfo, Link, MAX_DEVICES, MAX_LANES, Topology};

const MAX_NAME_BYTES: usize = 253;
const MAX_ANCESTORS: usize = 32;
const MAX_PATHS: usize = 256;
/// Each value takes far more memory than text. A full mesh of the most devices has under 200,000.
const MAX_VALUES: usize = 300_000;
const MAX_WARNINGS: usize = 20;
const VERSION: u64 = 1;

#[derive(Deserialize)]
#[serde(expecting = "an object with \"version\" and \"devices\"")]
struct Header {
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Document {
    version: u64,
    devices: Vec<DeviceInfo>,
    #[serde(default)]
    links: Vec<Link>,
    #[serde(default, skip_serializing_if = "Not::not")]
    degraded: bool,
}

/// A parsed file, with a warning for each key that was ignored.
#[derive(Debug)]
pub struct TopologyFile {
    pub topology: Topology,
    pub warnings: Vec<String>,
}

/// Says whether a file is meant to be a topology file, valid or not.
pub fn is_topology_file(path: &Path, text: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
        || text.trim_start().starts_with('{')
}

impl Topology {
    /// Parses the text of the file at `path`, which errors and warnings then name.
    pub fn parse_from(path: &Path, text: &str) -> Result<TopologyFile> {
        let mut parsed = Self::parse(text).with_context(|| path.display().to_string())?;
        for warning in &mut parsed.warnings {
            *warning = format!("{}: {warning}", path.display());
        }
        Ok(parsed)
    }

    pub fn parse(text: &str) -> Result<TopologyFile> {
        // The version comes first, since a newer file may differ in any other way.
        let Header { version } = serde_json::from_str(text)?;
        ensure!(version <= VERSION, "version {version} is newer than {VERSION}; upgrade linkmap to read it");
        ensure!(version == VERSION, "version {version} does not exist; write \"version\": {VERSION}");

        ensure!(text.matches(',').count() < MAX_VALUES, "it is over the limit of {MAX_VALUES} values");
        let mut warnings = Vec::new();
        let file: Document =
            serde_ignored::deserialize(&mut serde_json::Deserializer::from_str(text), |key| {
                if warnings.len() < MAX_WARNINGS {
                    warnings.push(format!("unknown key {:?} is ignored", key.to_string()));
                }
            })?;
        let topology = Self { devices: file.devices, links: file.links, degraded: file.degraded };
        topology.validate()?;
        Ok(TopologyFile { topology, warnings })
    }

    pub fn to_json(&self) -> serde_json::Value {
        let Self { devices, links, degraded } = self.clone();
        serde_json::json!(Document { version: VERSION, devices, links, degraded })
    }

    pub fn validate(&self) -> Result<()> {
        let count = self.devices.len();
        ensure!(count <= MAX_DEVICES, "devices: {count} are over the limit of {MAX_DEVICES}");
        let tiles: u64 = self.devices.iter().map(|device| u64::from(device.tiles.unwrap_or(1))).sum();
        ensure!(tiles <= MAX_DEVICES as u64, "devices: {tiles} tiles are over the limit of {MAX_DEVICES}");

        let mut ids = HashSet::new();
        for (index, device) in self.devices.iter().enumerate() {
            check_device(device).with_context(|| format!("devices[{index}]"))?;
            ensure!(ids.insert(&device.id), "devices[{index}]: duplicate id {:?}", device.id);
        }

        let switched: HashSet<_> =
            self.devices.iter().filter(|device| device.switched).map(|device| &device.id).collect();
        let mut pairs = HashMap::new();
        for (index, Link { a, b, lanes, tiles }) in self.links.iter().enumerate() {
            for (end, id) in [("a", a), ("b", b)] {
                ensure!(ids.contains(id), "links[{index}].{end}: unknown device {id:?}");
            }
            ensure!(a != b, "links[{index}]: {a:?} is linked to itself");
            ensure!(
                *lanes == 0 || switched.contains(a) == switched.contains(b),
                "links[{index}]: only one of {a:?} and {b:?} is `switched`; set that on both ends of a link, or on neither"
            );
            let widest = tiles.iter().map(|link| link.lanes).fold(*lanes, u32::max);
            ensure!(widest <= MAX_LANES, "links[{index}]: {widest} lanes are over the limit of {MAX_LANES}");
            // Twice could mean both directions or two cables, so neither is assumed.
            if let Some(first) = pairs.insert((a.min(b), a.max(b)), index) {
                bail!(
                    "links[{index}]: links[{first}] joins {a:?} and {b:?} too; list a pair once, with all its lanes"
                );
            }
        }
        Ok(())
    }
}

fn check_device(DeviceInfo { id, pcie, paths, .. }: &DeviceInfo) -> Result<()> {
    ensure!((1..=MAX_NAME_BYTES).contains(&id.len()), "an id must have 1 to {MAX_NAME_BYTES} bytes");
    ensure!(
        id.trim() == id && !id.contains(|c: char| c == ',' || c.is_control()),
        "id {id:?} has a comma, a control character or space at an end; ids are passed on in comma-joined lists"
    );
    ensure!(pcie.len() <= MAX_ANCESTORS, "pcie: over the limit of {MAX_ANCESTORS} ancestors");
    ensure!(paths.len() <= MAX_PATHS, "paths: over the limit of {MAX_PATHS} for one device");
    for path in paths {
        ensure!(
            path.starts_with('/') && !path.contains(char::is_control),
            "paths: {path:?} is not an absolute path"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        format!("{:#}", Topology::parse(text).unwrap_err())
    }

    #[test]
    fn a_stored_version_1_file_opens_whole() {
        for name in ["topology-v1.json", "topology-v1-switch-tiles.json", "topology-v1-reasons.json"] {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/formats").join(name);
            let text = std::fs::read_to_string(path).unwrap();
            let TopologyFile { topology, warnings } = Topology::parse(&text).unwrap();
            assert_eq!(warnings, [""; 0]);
            let stored: serde_json::Value = serde_json::from_str(&text).unwrap();
            assert_eq!(topology.to_json(), stored);
        }
    }

    #[test]
    fn only_version_devices_and_ids_are_required() {
        let text = r#"{"version": 1, "devices": [{"id": "a", "numa": -1}, {"id": "b"}], "links": [{"a": "a", "b": "b"}]}"#;
        let topology = Topology::parse(text).unwrap().topology;
        assert_eq!(topology.devices, [DeviceInfo::new("a"), DeviceInfo::new("b")]);
        assert_eq!(topology.links, [Link::new("a", "b", 1)]);
    }

    #[test]
    fn an_unknown_key_is_named() {
        let parsed = Topology::parse(r#"{"version": 1, "devices": [{"id": "a", "Numa": 1}]}"#).unwrap();
        assert_eq!(parsed.warnings, [r#"unknown key "devices.0.Numa" is ignored"#]);
    }

    #[test]
    fn a_refusal_gives_the_place_and_the_cause() {
        let two = r#""version": 1, "devices": [{"id": "a"}, {"id": "b"}]"#;
        for (body, cause) in [
            (r#""version": 2, "devices": 7"#.to_owned(), "version 2 is newer"),
            (r#""devices": []"#.into(), "missing field `version`"),
            (
                r#""version": 1, "devices": [{"id": "a"}, {"id": "a"}]"#.into(),
                r#"devices[1]: duplicate id "a""#,
            ),
            (r#""version": 1, "devices": [{"id": "a,b"}]"#.into(), "devices[0]: id \"a,b\" has a comma"),
            (r#""version": 1, "devices": [{"id": "a", "paths": ["dev/a"]}]"#.into(), "not an absolute path"),
            (
                r#""version": 1, "devices": [{"id": "a", "tiles": 257}]"#.into(),
                "257 tiles are over the limit",
            ),
            (format!(r#"{two}, "links": [{{"a": "a", "b": "c"}}]"#), r#"links[0].b: unknown device "c""#),
            (format!(r#"{two}, "links": [{{"a": "a", "b": "a"}}]"#), "linked to itself"),
            (
                format!(r#"{two}, "links": [{{"a": "a", "b": "b"}}]"#)
                    .replace(r#""id": "b""#, r#""id": "b", "switched": true"#),
                "set that on both ends",
            ),
            (
                format!(r#""version": 1, "devices": [{}{{}}]"#, r#"{"id": ""},"#.repeat(300_000)),
                "300000 values",
            ),
            (format!(r#"{two}, "links": [{{"a": "a", "b": "b", "lanes": -4}}]"#), "line 1 column"),
            (
                format!(r#"{two}, "links": [{{"a": "a", "b": "b"}}, {{"a": "b", "b": "a"}}]"#),
                "list a pair once",
            ),
        ] {
            let message = refusal(&format!("{{{body}}}"));
            assert!(message.contains(cause), "{message}");
        }
    }
}
