//! Telling a sharing runtime about a memory share. linkmap ships none of them.

mod hami;
pub mod sweep;

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use anyhow::{Context, Result, ensure};
use linkmap_k8s::{annotations, kubeshare::MAX_POD_KEY, pod::Pod};

use crate::{
    config::Limit,
    grant::{Access, Grant},
    host::{Host, names_in},
    resource::{Admitted, Resource},
};

const SPLIT_NODE: &str = "/dev/cambricon-split";
const SPLIT_PROGRAM: &str = "/usr/bin/smlu-containerd";
const VCUDA_DRIVER: &str = "/etc/kube-gpu/vdriver/nvidia";
const VCUDA_PODS: &str = "/etc/kube-gpu/vm";
const GEMINI: &str = "/kubeshare/library";
const GEMINI_HOOK: &str = "/kubeshare/library/libgemhook.so.1";
pub const GEMINI_ADDRESS: &str = "/kubeshare/library/schedulerIP.txt";

/// A container whose runtime is missing would start, and use the whole card.
pub fn check_runtime(limit: Limit, host: &Host) -> Result<()> {
    let (name, paths): (_, &[&str]) = match limit {
        Limit::None => return Ok(()),
        Limit::Hami => ("hami", &[&hami::installed_library(host)]),
        Limit::Split => ("split", &[SPLIT_NODE, SPLIT_PROGRAM]),
        Limit::Vcuda => ("vcuda", &[VCUDA_DRIVER]),
        Limit::Gemini => ("gemini", &[GEMINI_HOOK]),
    };
    for path in paths {
        // Mounting a missing path leaves an empty directory of that name.
        let is_there = host.has(path) && !(host.path(path).is_dir() && names_in(host.path(path)).is_empty());
        ensure!(
            is_there,
            "`limit: {name}` needs {path} on the node; install that runtime, since no container is started without it"
        );
    }
    Ok(())
}

struct Share<'a> {
    resource: &'a Resource,
    admitted: &'a Admitted<'a>,
    card: String,
    mib: u64,
    pod: Option<&'a Pod>,
    host: &'a Host,
}

pub fn apply(
    resource: &Resource,
    admitted: &Admitted,
    pod: Option<&Pod>,
    host: &Host,
    grant: &mut Grant,
) -> Result<()> {
    check_runtime(resource.limit(), host)?;
    let share = Share {
        resource,
        admitted,
        card: admitted.held.card_ids(),
        mib: admitted.held.mib.unwrap_or(0),
        pod,
        host,
    };
    match resource.limit() {
        Limit::None => Ok(()),
        Limit::Hami => hami::apply(&share, grant),
        Limit::Split => {
            split(&share, grant);
            Ok(())
        }
        Limit::Vcuda => vcuda(&share, grant),
        Limit::Gemini => gemini(&share, grant),
    }
}

fn split(share: &Share, grant: &mut Grant) {
    grant.env("CAMBRICON_SPLIT_ENABLE", 1);
    grant.env("CAMBRICON_SPLIT_VISIBLE_DEVICES", share.admitted.held.cards[0].number);
    grant.env("CAMBRICON_SPLIT_MEMS", share.mib / 1024);
    grant.node(SPLIT_NODE, SPLIT_NODE, "rw");
    grant.mount(SPLIT_PROGRAM, SPLIT_PROGRAM, Access::ReadOnly);
}

fn vcuda(share: &Share, grant: &mut Grant) -> Result<()> {
    let pod = share.pod()?;
    ensure!(sweep::is_uid(&pod.uid), "the pod's UID {:?} cannot name a directory", pod.uid);
    let directory = format!("{VCUDA_PODS}/{}", pod.uid);
    share.make_open_directory(&directory)?;
    share.show_to_nvidia_runtime(grant);
    grant.env("DOSLAB_IO_GPU_UUID", &share.card);
    grant.env("POD_NAME", &pod.name);
    grant.env("DOSLAB_IO_GPU_RESOURCE_USED_BY_POD", share.admitted.units);
    grant.env("DOSLAB_IO_GPU_RESOURCE_USED_BY_CONTAINER", share.admitted.units);
    grant.env("DOSLAB_IO_GPU_RESOURCE_TOTAL", share.resource.units.len());
    grant.env("LD_LIBRARY_PATH", "/usr/local/nvidia/lib64");
    for node in ["/dev/nvidiactl", "/dev/nvidia-uvm"].into_iter().filter(|node| share.host.has(node)) {
        grant.node(node, node, "rwm");
    }
    grant.mount(VCUDA_DRIVER, "/usr/local/nvidia", Access::ReadOnly);
    grant.mount(&directory, "/etc/vcuda", Access::ReadOnly);
    Ok(())
}

fn gemini(share: &Share, grant: &mut Grant) -> Result<()> {
    let pod = share.pod()?;
    ensure!(
        pod.key().len() <= MAX_POD_KEY,
        "Gemini takes at most {MAX_POD_KEY} bytes for a pod's namespace/name, and {} has more",
        pod.key()
    );
    let port = pod.annotation(annotations::PORT).and_then(|port| port.parse::<u16>().ok());
    let port = port.with_context(|| {
        format!("{} has no {}; schedule it through linkmap-manager", pod.key(), annotations::PORT)
    })?;
    let address = linkmap::text::read(&share.host.path(GEMINI_ADDRESS))
        .context("Gemini's address is unknown; is --manager set?")?;
    share.show_to_nvidia_runtime(grant);
    grant.env("LD_PRELOAD", GEMINI_HOOK);
    grant.env("POD_MANAGER_IP", address.trim());
    grant.env("POD_MANAGER_PORT", port);
    grant.env("POD_NAME", pod.key());
    grant.mount(GEMINI, GEMINI, Access::ReadOnly);
    Ok(())
}

impl Share<'_> {
    fn pod(&self) -> Result<&Pod> {
        self.pod
            .context("this limit needs to know the pod, and it could not be identified; see the plugin's log")
    }

    fn show_to_nvidia_runtime(&self, grant: &mut Grant) {
        if self.resource.rule.cdi_kind.is_none() {
            grant.env("NVIDIA_VISIBLE_DEVICES", &self.card);
        }
        grant.env("NVIDIA_DRIVER_CAPABILITIES", "compute,utility");
    }

    /// Open to all, since the container may run as any user.
    fn make_open_directory(&self, host_path: &str) -> Result<()> {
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
