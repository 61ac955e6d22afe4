//! Sets a container up for vCUDA, as kube-gpu's plugin did.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use linkmap::model::{Access, ContainerEdits, Selection};
use linkmap_k8s::{annotations::VCUDA_READY, pod::Pod};
use tokio::{sync::watch, time::timeout};

use super::share::{MemoryShare, is_uid};
use crate::pods::Pods;

pub const DRIVER: &str = "/etc/kube-gpu/vdriver/nvidia";
pub const PODS: &str = "/etc/kube-gpu/vm";
const DAEMON_DEADLINE: Duration = Duration::from_secs(20);

pub(super) fn apply(share: &MemoryShare, edits: &mut ContainerEdits) -> Result<()> {
    let pod = share.pod()?;
    let selection @ Selection { resource, .. } = &share.selection;
    ensure!(is_uid(&pod.uid), "the pod's UID {:?} cannot name a directory", pod.uid);
    let directory = format!("{PODS}/{}", pod.uid);
    share.make_open_directory(&directory)?;
    share.add_nvidia_driver(edits);
    edits.set_env("DOSLAB_IO_GPU_UUID", selection.device_ids());
    edits.set_env("POD_NAME", &pod.name);
    edits.set_env("DOSLAB_IO_GPU_RESOURCE_USED_BY_POD", selection.total_units());
    edits.set_env("DOSLAB_IO_GPU_RESOURCE_USED_BY_CONTAINER", selection.total_units());
    let total: u32 = resource.devices.iter().map(|card| resource.units_of(card)).sum();
    edits.set_env("DOSLAB_IO_GPU_RESOURCE_TOTAL", total);
    edits.set_env("LD_LIBRARY_PATH", "/usr/local/nvidia/lib64");
    for node in ["/dev/nvidiactl", "/dev/nvidia-uvm"].into_iter().filter(|node| share.host.has(node)) {
        edits.add_node(node, "rwm");
    }
    edits.add_mount(DRIVER, "/usr/local/nvidia", Access::ReadOnly);
    edits.add_mount(&directory, "/etc/vcuda", Access::ReadOnly);
    Ok(())
}

/// Waits until vCUDA's node daemon has set up the pod.
pub async fn wait_for_daemon(pod: &Pod, mut pods: watch::Receiver<Arc<Pods>>) -> Result<()> {
    let is_ready = |pods: &Arc<Pods>| {
        pods.get(&pod.uid).and_then(|pod| pod.annotation(VCUDA_READY)).is_some_and(|value| !value.is_empty())
    };
    let is_set = matches!(timeout(DAEMON_DEADLINE, pods.wait_for(is_ready)).await, Ok(Ok(_)));
    ensure!(is_set, "vCUDA's node daemon did not set {VCUDA_READY} on {} within 20 s", pod.key());
    Ok(())
}
