//! What a container is given.

use std::collections::BTreeMap;

use crate::kubelet::proto::{CdiDevice, ContainerGrant, DeviceSpec, Mount};

/// Devices and mounts are keyed by their path in the container, so nothing appears twice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    env: BTreeMap<String, String>,
    devices: BTreeMap<String, (String, &'static str)>,
    mounts: BTreeMap<String, (String, Access)>,
    cdi: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

impl Grant {
    /// Device nodes, under their host names.
    pub fn of_nodes(paths: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut grant = Self::default();
        paths.into_iter().for_each(|path| grant.node(path.as_ref(), path.as_ref(), "rw"));
        grant
    }

    pub fn env(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.to_owned(), value.to_string());
    }

    pub fn node(&mut self, host: &str, container: &str, permissions: &'static str) {
        self.devices.insert(container.to_owned(), (host.to_owned(), permissions));
    }

    /// Gives a node another name in the container.
    pub fn rename_node(&mut self, from: &str, to: &str) {
        let node = self.devices.remove(from);
        self.devices.extend(node.map(|node| (to.to_owned(), node)));
    }

    pub fn mount(&mut self, host: &str, container: &str, access: Access) {
        self.mounts.insert(container.to_owned(), (host.to_owned(), access));
    }

    pub fn cdi(&mut self, name: String) {
        self.cdi.push(name);
    }

    pub fn add(&mut self, other: &Self) {
        let Self { env, devices, mounts, cdi } = other.clone();
        self.env.extend(env);
        self.devices.extend(devices);
        self.mounts.extend(mounts);
        self.cdi.extend(cdi);
    }

    /// The host paths of its device nodes.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.devices.values().map(|(host, _)| host.as_str())
    }
}

impl From<Grant> for ContainerGrant {
    fn from(Grant { env, devices, mounts, cdi }: Grant) -> Self {
        let device = |(container_path, (host_path, permissions)): (_, (_, &str))| DeviceSpec {
            container_path,
            host_path,
            permissions: permissions.into(),
        };
        let mount = |(container_path, (host_path, access))| Mount {
            container_path,
            host_path,
            read_only: access == Access::ReadOnly,
        };
        Self {
            envs: env.into_iter().collect(),
            mounts: mounts.into_iter().map(mount).collect(),
            devices: devices.into_iter().map(device).collect(),
            cdi_devices: cdi.into_iter().map(|name| CdiDevice { name }).collect(),
            ..Self::default()
        }
    }
}
