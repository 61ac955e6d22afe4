//! Turns container edits into a CDI spec, which is the only way in which a DRA driver can give a container anything.

use std::{os::unix::fs::FileTypeExt, path::Path};

use linkmap::{
    host::Host,
    model::{Access, ContainerEdits, DeviceNode, NodeEdit},
};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

const KIND: &str = "linkmap/claim";
/// This is the first version in which a node has a `hostPath`, and a name may start with a digit.
const VERSION: &str = "0.5.0";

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
    pub fn add(&mut self, name: String, edits: &ContainerEdits, host: &Host) -> Option<String> {
        let mount = |(container_path, (host_path, access)): (&String, &(String, Access))| Mount {
            host_path: host_path.clone(),
            container_path: container_path.clone(),
            options: ["rbind", "rprivate", if *access == Access::ReadOnly { "ro" } else { "rw" }]
                .map(String::from)
                .into(),
        };
        let container_edits = Edits {
            env: edits.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            device_nodes: edits.nodes.iter().flat_map(|node| nodes(node, host)).collect(),
            mounts: edits.mounts.iter().map(mount).collect(),
        };
        let full_name = (container_edits != Edits::default()).then(|| format!("{KIND}={name}"))?;
        if self.devices.iter().all(|device| device.name != name) {
            self.devices.push(Device { name, container_edits });
        }
        Some(full_name)
    }

    pub fn is_empty(&self) -> bool {
        self.devices.is_empty()
    }

    /// Says whether it gives a container another node under this path than the one that the path leads to now.
    pub fn is_outdated_by(&self, now: &DeviceNode) -> bool {
        let mut nodes = self.devices.iter().flat_map(|device| &device.container_edits.device_nodes);
        nodes.any(|node| node.path == now.path && node.host_path != now.target)
    }

    /// Gives containers the node that this path leads to now.
    pub fn follow(&mut self, now: &DeviceNode) {
        let nodes = self.devices.iter_mut().flat_map(|device| &mut device.container_edits.device_nodes);
        nodes.filter(|node| node.path == now.path).for_each(|node| node.host_path.clone_from(&now.target));
    }

    /// Lists the host paths of the mounts.
    pub fn mounts(&self) -> impl Iterator<Item = &str> {
        let mounts = self.devices.iter().flat_map(|device| &device.container_edits.mounts);
        mounts.map(|mount| mount.host_path.as_str())
    }
}

/// Lists the nodes that a path stands for. For a device plugin the runtime follows a link, and takes a directory
/// to mean all the nodes in it. In a CDI spec it does neither.
fn nodes(NodeEdit { container_path, host_path, permissions }: &NodeEdit, host: &Host) -> Vec<Node> {
    let target = host.device_node(host_path).map_or(host_path.clone(), |node| node.target);
    let node = |path, host_path| Node { path, host_path, permissions: permissions.to_string() };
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
