//! Sets a container up for Gemini, KubeShare's runtime for time shares.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use linkmap::{
    host::Host,
    model::{Access, ContainerEdits, Device},
    state::StateDir,
};
use linkmap_k8s::{
    annotations::PORT,
    kubeshare::{MAX_POD_KEY, is_card_id},
};

use super::share::MemoryShare;

const LIBRARY: &str = "/kubeshare/library";
pub const HOOK: &str = "/kubeshare/library/libgemhook.so.1";
/// This file holds the address at which containers reach Gemini.
pub const ADDRESS: &str = "/kubeshare/library/schedulerIP.txt";

/// Returns where Gemini's files are staged. KubeShare's launcher takes every name beside them for a card's.
pub fn staging_directory(host: &Host) -> PathBuf {
    StateDir::path_in(&host.path("/kubeshare"))
}

/// Removes the devices whose ids KubeShare's protocol cannot carry.
pub(super) fn remove_unusable(devices: &mut Vec<Device>) -> Vec<String> {
    let reason = |device: Device| {
        format!(
            "`limit: gemini` cannot use the id {:?}, which must be a file name of up to 128 \
             letters, digits, '-', '_' and '.', with no '.' at the start",
            device.info.id
        )
    };
    devices.extract_if(.., |device| !is_card_id(&device.info.id)).map(reason).collect()
}

pub(super) fn apply(share: &MemoryShare, edits: &mut ContainerEdits) -> Result<()> {
    let pod = share.pod()?;
    let key = pod.key();
    ensure!(
        key.len() <= MAX_POD_KEY,
        "Gemini takes at most {MAX_POD_KEY} bytes for a pod's namespace/name, and {key} has more"
    );
    let port = pod.annotation(PORT).and_then(|port| port.parse::<u16>().ok());
    let port = port.with_context(|| format!("{key} has no {PORT}; schedule it through linkmap-manager"))?;
    let address = linkmap::host::text::read(&share.host.path(ADDRESS))
        .context("Gemini's address is unknown; is --manager set?")?;
    share.add_nvidia_driver(edits);
    edits.set_env("LD_PRELOAD", HOOK);
    edits.set_env("POD_MANAGER_IP", address.trim());
    edits.set_env("POD_MANAGER_PORT", port);
    edits.set_env("POD_NAME", key);
    edits.add_mount(LIBRARY, LIBRARY, Access::ReadOnly);
    Ok(())
}
