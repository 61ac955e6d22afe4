//! Turns container edits into a CDI spec, which is the only way in which a DRA driver can give a container anything.

use std::{
    collections::HashMap,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use itertools::Itertools;
use linkmap::{
    host::Host,
    model::{Access, ContainerEdits, NodeEdit},
};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

const KIND: &str = "linkmap/claim";
/// This is the first version in which a node has a `hostPath`, and a name may start with a digit.
const VERSION: &str = "0.5.0";

/// Maps the path under which a source gives a node to the host path that a container is to get for it.
pub type Targets = HashMap<String, String>;

/// The spec of one claim. A runtime ignores a spec with a field that it does not know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    cdi_version: String,
    kind: String,
    devices: Vec<Device>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: String,
    container_edits: Edits,
    /// Lists its nodes by their paths as the source gave them, which may be links or directories. The runtime is not
    /// shown these, and a record of version 0.2.0 lacks them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    given_nodes: Vec<Node>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    env: Vec<String>,
    device_nodes: Vec<Node>,
    mounts: Vec<Mount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    path: String,
    host_path: String,
    permissions: String,
    /// This and the group are the host's, which a runtime copies for a device plugin but not from a CDI spec.
    /// With no `uid`, it makes the container's user the owner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file_mode: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    gid: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: String,
    container_path: String,
    options: Vec<String>,
}

impl Default for Spec {
    fn default() -> Self {
        Self { cdi_version: VERSION.into(), kind: KIND.into(), devices: Vec::new() }
    }
}

impl Spec {
    /// Adds a CDI device with these edits, and returns its full name. There is none if they are all other specs'
    /// devices, since a device without edits would void the spec.
    pub fn add(&mut self, name: &str, edits: &ContainerEdits, host: &Host) -> Option<String> {
        let mount = |(container_path, (host_path, access)): (&String, &(String, Access))| Mount {
            host_path: host_path.clone(),
            container_path: container_path.clone(),
            options: ["rbind", "rprivate", if *access == Access::ReadOnly { "ro" } else { "rw" }]
                .map(String::from)
                .into(),
        };
        let node = |NodeEdit { container_path, host_path, permissions }: &NodeEdit| Node {
            path: container_path.clone(),
            host_path: host_path.clone(),
            permissions: permissions.to_string(),
            file_mode: None,
            gid: None,
        };
        let given_nodes = edits.nodes.iter().map(node).collect_vec();
        let container_edits = Edits {
            env: edits.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            device_nodes: given_nodes.iter().flat_map(|node| resolve(node, host, &Targets::new())).collect(),
            mounts: edits.mounts.iter().map(mount).collect(),
        };
        let full_name = (container_edits != Edits::default()).then(|| format!("{KIND}={name}"))?;
        if self.devices.iter().all(|device| device.name != name) {
            self.devices.push(Device { name: name.into(), container_edits, given_nodes });
        }
        Some(full_name)
    }

    /// Returns the text of the spec's file, unless it has no device.
    pub fn to_file(&self) -> serde_json::Result<Option<Vec<u8>>> {
        let mut file = self.clone();
        file.devices.iter_mut().for_each(|device| device.given_nodes.clear());
        (!file.devices.is_empty()).then(|| serde_json::to_vec(&file)).transpose()
    }

    /// Gives containers the nodes that the paths lead to now, or else the `targets`, which have every held path.
    pub fn resolve_nodes(&mut self, host: &Host, targets: &Targets) {
        for Device { container_edits: edits, given_nodes, .. } in &mut self.devices {
            if given_nodes.is_empty() {
                let given = |node: &Node| {
                    let is_link = targets.contains_key(&node.path);
                    Node {
                        host_path: if is_link { &node.path } else { &node.host_path }.clone(),
                        ..node.clone()
                    }
                };
                *given_nodes = edits.device_nodes.iter().map(given).collect();
            }
            let nodes = given_nodes.iter().flat_map(|node| resolve(node, host, targets)).collect_vec();
            // A directory that has become empty must not void the spec.
            edits.device_nodes = if nodes.is_empty() { given_nodes.clone() } else { nodes };
        }
    }

    /// Lists the host paths of the nodes, both as they were given and as the runtime is told.
    pub fn node_paths(&self) -> impl Iterator<Item = &str> {
        let nodes = self
            .devices
            .iter()
            .flat_map(|device| device.given_nodes.iter().chain(&device.container_edits.device_nodes));
        nodes.map(|node| node.host_path.as_str())
    }

    /// Says whether any of its paths is a link or a directory.
    pub fn has_indirect_nodes(&self) -> bool {
        fn paths(nodes: &[Node]) -> impl Iterator<Item = (&String, &String)> {
            nodes.iter().map(|node| (&node.path, &node.host_path))
        }
        self.devices
            .iter()
            .any(|device| paths(&device.given_nodes).ne(paths(&device.container_edits.device_nodes)))
    }

    /// Lists the host paths of the mounts.
    pub fn mounts(&self) -> impl Iterator<Item = &str> {
        let mounts = self.devices.iter().flat_map(|device| &device.container_edits.mounts);
        mounts.map(|mount| mount.host_path.as_str())
    }
}

/// Returns the name in its spec of a CDI device that is linkmap's.
pub fn short_name(full_name: &str) -> Option<&str> {
    full_name.strip_prefix(KIND)?.strip_prefix('=')
}

/// Lists the nodes that a path stands for. For a device plugin the runtime follows a link, and takes a directory
/// to mean all the nodes in it. In a CDI spec it does neither.
fn resolve(
    Node { path: container_path, host_path, permissions, .. }: &Node,
    host: &Host,
    targets: &Targets,
) -> Vec<Node> {
    let target = targets.get(host_path).cloned().or_else(|| Some(host.device_node(host_path)?.target));
    let target = target.unwrap_or(host_path.clone());
    let node = |path, host_path: String| {
        let (file_mode, gid) =
            host.path(&host_path).metadata().ok().map(|file| (file.mode() & 0o777, file.gid())).unzip();
        Node { path, host_path, permissions: permissions.clone(), file_mode, gid }
    };
    let directory = host.path(&target);
    if !directory.is_dir() {
        return vec![node(container_path.clone(), target)];
    }
    let entries = WalkDir::new(&directory).sort_by_file_name().into_iter().flatten();
    let devices =
        entries.filter(|entry| entry.file_type().is_char_device() || entry.file_type().is_block_device());
    let below = |path: &Path| Some(path.strip_prefix(&directory).ok()?.to_str()?.to_owned());
    let paths = devices.filter_map(|entry| below(entry.path()));
    paths.map(|path| node(format!("{container_path}/{path}"), format!("{target}/{path}"))).collect()
}
