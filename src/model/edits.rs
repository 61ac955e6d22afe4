//! Collects what a container is given.

use std::{borrow::Cow, collections::BTreeMap};

/// The variables, device nodes, mounts and CDI devices that are added to a container.
///
/// The name is CDI's. Nodes and mounts are keyed by their path in the container, so none appears twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerEdits {
    pub env: BTreeMap<String, String>,
    /// Is sorted. A map would take ten times the memory for the one node that most devices have.
    pub nodes: Vec<NodeEdit>,
    /// Each mount's host path and access.
    pub mounts: BTreeMap<String, (String, Access)>,
    pub cdi_devices: Vec<String>,
}

/// Gives a container one device node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeEdit {
    pub container_path: String,
    pub host_path: String,
    /// Some of the letters `rwm`.
    pub permissions: Cow<'static, str>,
}

/// Says whether a mount or a file may be written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

impl ContainerEdits {
    /// Gives a container these device nodes, under their host paths.
    pub fn of_nodes(paths: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut edits = Self::default();
        paths.into_iter().for_each(|path| edits.add_node(path.as_ref(), "rw"));
        edits.nodes.shrink_to_fit();
        edits
    }

    pub fn set_env(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.to_owned(), value.to_string());
    }

    pub fn add_node(&mut self, path: &str, permissions: &'static str) {
        self.put_node(NodeEdit {
            container_path: path.into(),
            host_path: path.into(),
            permissions: permissions.into(),
        });
    }

    /// Adds a node, in place of any that has its path in the container.
    pub fn put_node(&mut self, node: NodeEdit) {
        match self.nodes.binary_search_by(|other| other.container_path.cmp(&node.container_path)) {
            Ok(at) => self.nodes[at] = node,
            Err(at) => self.nodes.insert(at, node),
        }
    }

    /// Gives a node another path in the container.
    pub fn rename_node(&mut self, from: &str, to: &str) {
        if let Some(at) = self.nodes.iter().position(|node| node.container_path == from) {
            let node = self.nodes.remove(at);
            self.put_node(NodeEdit { container_path: to.into(), ..node });
        }
    }

    pub fn add_mount(&mut self, host: &str, container: &str, access: Access) {
        self.mounts.insert(container.to_owned(), (host.to_owned(), access));
    }

    pub fn merge(&mut self, other: &Self) {
        let Self { env, nodes, mounts, cdi_devices } = other.clone();
        self.env.extend(env);
        nodes.into_iter().for_each(|node| self.put_node(node));
        self.mounts.extend(mounts);
        self.cdi_devices.extend(cdi_devices);
    }

    /// Returns the name of a variable, or a path in the container, that `merge` would give another meaning.
    pub fn clash_with<'a>(&self, other: &'a Self) -> Option<&'a str> {
        other
            .meanings()
            .find(|(key, new)| self.meaning(key).is_some_and(|old| old != *new))
            .map(|(key, _)| key)
    }

    /// Returns the name of a variable, or a path in the container, that these edits do not give its meaning in `other`.
    pub fn lacks<'a>(&self, other: &'a Self) -> Option<&'a str> {
        other.meanings().find(|(key, wanted)| self.meaning(key) != Some(wanted)).map(|(key, _)| key)
    }

    /// Lists each variable with its value, and each path in the container with its host path.
    fn meanings(&self) -> impl Iterator<Item = (&str, &str)> {
        let nodes = self.nodes.iter().map(|node| (&node.container_path, &node.host_path));
        let mounts = self.mounts.iter().map(|(path, (host_path, _))| (path, host_path));
        self.env.iter().chain(nodes).chain(mounts).map(|(key, meaning)| (key.as_str(), meaning.as_str()))
    }

    fn meaning(&self, key: &str) -> Option<&str> {
        let at = self.nodes.binary_search_by(|node| node.container_path.as_str().cmp(key));
        let node = at.ok().map(|at| &self.nodes[at].host_path);
        let mount = self.mounts.get(key).map(|(host_path, _)| host_path);
        self.env.get(key).or(mount).or(node).map(String::as_str)
    }

    /// Returns the host paths of the device nodes.
    pub fn host_nodes(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| node.host_path.as_str())
    }
}
