//! What every sharing runtime is told about a container.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use anyhow::{Context, Result, ensure};
use linkmap::{
    host::Host,
    model::{ContainerEdits, Selection},
};
use linkmap_k8s::pod::Pod;

/// Identifies the container that is being prepared.
#[derive(Clone)]
pub struct ContainerIdentity {
    /// Names the container's own files, so it must differ from that of every other container.
    pub id: u128,
    pub pod: Option<Pod>,
}

/// Describes one container's share of memory.
pub struct MemoryShare {
    pub selection: Selection,
    /// The size on each card. Only DRA can give a container shares of several.
    pub mib: Vec<u64>,
    pub container: ContainerIdentity,
    pub host: Host,
}

/// Says whether `name` has the shape of a pod's UID or a container's id, and so is safe as a directory's name.
pub fn is_uid(name: &str) -> bool {
    name.len() >= 32 && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

impl MemoryShare {
    pub fn pod(&self) -> Result<&Pod> {
        let pod = self.container.pod.as_ref();
        pod.context("this limit needs to know the pod, and it could not be identified; see the plugin's log")
    }

    /// Makes NVIDIA's runtime add the driver, even if the card's source is not `nvidia`.
    pub fn add_nvidia_driver(&self, edits: &mut ContainerEdits) {
        if edits.cdi_devices.is_empty() {
            edits.set_env("NVIDIA_VISIBLE_DEVICES", self.selection.device_ids());
        }
        edits.set_env("NVIDIA_DRIVER_CAPABILITIES", "compute,utility");
    }

    /// Makes a directory that anyone can write to, since the container may run as any user.
    pub fn make_open_directory(&self, host_path: &str) -> Result<()> {
        let path = self.host.path(host_path);
        let make = || {
            fs::create_dir_all(&path)?;
            // One of these is in /tmp, where anyone could have put a link.
            let existing = path.symlink_metadata()?;
            ensure!(existing.is_dir(), "it is a link");
            if existing.permissions().mode() & 0o777 != 0o777 {
                fs::set_permissions(&path, Permissions::from_mode(0o777))?;
            }
            Ok(())
        };
        make().with_context(|| format!("cannot make {host_path}"))
    }
}
