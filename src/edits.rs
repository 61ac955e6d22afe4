//! Collects what a container is given.

use std::collections::BTreeMap;

/// Holds the variables, device nodes, mounts and CDI devices that are added to a container.
///
/// The name is CDI's. Nodes and mounts are keyed by their path in the container, so none appears twice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerEdits {
    pub env: BTreeMap<String, String>,
    /// Holds each node's host path, and its permissions as letters from `rwm`.
    pub nodes: BTreeMap<String, (String, &'static str)>,
    /// Holds each mount's host path and access.
    pub mounts: BTreeMap<String, (String, Access)>,
    pub cdi_devices: Vec<String>,
}

/// Says whether a container may write to a mount.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

impl ContainerEdits {
    /// Gives a container these device nodes, under their host paths.
    pub fn of_nodes(paths: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut edits = Self::default();
        paths.into_iter().for_each(|path| edits.add_node(path.as_ref(), "rw"));
        edits
    }

    pub fn set_env(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.to_owned(), value.to_string());
    }

    pub fn add_node(&mut self, path: &str, permissions: &'static str) {
        self.nodes.insert(path.to_owned(), (path.to_owned(), permissions));
    }

    /// Gives a node another path in the container.
    pub fn rename_node(&mut self, from: &str, to: &str) {
        let node = self.nodes.remove(from);
        self.nodes.extend(node.map(|node| (to.to_owned(), node)));
    }

    pub fn add_mount(&mut self, host: &str, container: &str, access: Access) {
        self.mounts.insert(container.to_owned(), (host.to_owned(), access));
    }

    pub fn merge(&mut self, other: &Self) {
        let Self { env, nodes, mounts, cdi_devices } = other.clone();
        self.env.extend(env);
        self.nodes.extend(nodes);
        self.mounts.extend(mounts);
        self.cdi_devices.extend(cdi_devices);
    }

    /// Returns the host paths of the device nodes.
    pub fn host_nodes(&self) -> impl Iterator<Item = &str> {
        self.nodes.values().map(|(host, _)| host.as_str())
    }
}
