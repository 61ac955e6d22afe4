//! Works out what a container gets for the devices that were chosen for it, and sets up its files on the node.
//!
//! Each runtime that limits a memory share has a file here. linkmap ships none of them.

pub mod cdi;
mod combine;
pub mod gemini;
pub mod hami;
mod order;
mod rdma;
mod share;
mod split;
pub mod vcuda;

use std::sync::Arc;

use anyhow::{Result, ensure};
use linkmap::{
    host::{Host, list_directory, remove_if_present},
    model::{ContainerEdits, Limit, Resource, Selection},
};
use tokio::{sync::watch, task::spawn_blocking};

use self::share::MemoryShare;
pub use self::{
    combine::{check_separable, combine},
    order::{has_order, override_order, remove_order},
    share::{ContainerIdentity, is_uid},
};
use crate::pods::Pods;

/// Prepares the containers of the device plugin API.
#[derive(Clone)]
pub struct Preparer {
    pub host: Host,
    pub pods: watch::Receiver<Arc<Pods>>,
}

impl Preparer {
    /// Returns the container's edits. A second call for the same container gives the same, and changes nothing.
    pub async fn prepare(
        &self,
        selection: Selection,
        container: ContainerIdentity,
    ) -> Result<ContainerEdits> {
        let mut edits = combine(std::slice::from_ref(&selection))?;
        let Some(limit) = selection.resource.allocation.limit() else { return Ok(edits) };
        let pod = container.pod.clone();
        let host = self.host.clone();
        let limited = move || add_limit(selection, container, &host, &mut edits).map(|()| edits);
        let edits = spawn_blocking(limited).await??;
        if let (Limit::Vcuda { wait_for_daemon: true, .. }, Some(pod)) = (limit, pod) {
            vcuda::wait_for_daemon(&pod, self.pods.clone()).await?;
        }
        Ok(edits)
    }
}

/// Lists the host paths of the containers' or pods' directories in `parent`.
pub fn share_directories(host: &Host, parent: &str) -> Result<Vec<String>> {
    let names = list_directory(host.resolve(parent))?.into_iter().filter(|name| is_uid(name));
    Ok(names.map(|name| format!("{parent}/{name}")).collect())
}

/// Adds the edits of the resource's sharing runtime, if it has one, and sets up that runtime's files. It can block.
pub fn add_limit(
    selection: Selection,
    container: ContainerIdentity,
    host: &Host,
    edits: &mut ContainerEdits,
) -> Result<()> {
    let Some((limit, mib)) = selection.resource.allocation.limit().zip(selection.memory_mib()) else {
        return Ok(());
    };
    check_runtime(Some(limit), host)?;
    let share = MemoryShare { selection, mib, container, host: host.clone() };
    match limit {
        Limit::Hami { cores } => hami::apply(&share, cores, edits),
        Limit::Split => split::apply(&share, edits),
        Limit::Vcuda { .. } => vcuda::apply(&share, edits),
        Limit::Gemini => gemini::apply(&share, edits),
    }
}

/// Removes the directories of the containers whose ids are known to have ended.
pub fn release_containers(host: &Host, has_ended: impl Fn(u128) -> bool) -> Result<()> {
    let parent = host.resolve(hami::CONTAINERS);
    let names = list_directory(&parent)?.into_iter();
    let mut ended = names.filter(|name| u128::from_str_radix(name, 16).is_ok_and(&has_ended));
    ended.try_for_each(|name| remove_if_present(&parent.join(name)).map(drop))
}

/// Fails if the runtime for `limit` is not on the node. Without it a container would start, and use the whole card.
pub fn check_runtime(limit: Option<Limit>, host: &Host) -> Result<()> {
    let Some(limit) = limit else { return Ok(()) };
    let paths: &[&str] = match limit {
        Limit::Hami { .. } => &[&hami::installed_library(host)?],
        Limit::Split => &[split::NODE, split::PROGRAM],
        Limit::Vcuda { .. } => &[vcuda::DRIVER],
        Limit::Gemini => &[gemini::HOOK],
    };
    for path in paths {
        // Mounting a missing path leaves an empty directory of that name.
        let is_empty_directory =
            host.resolve(path).is_dir() && list_directory(host.resolve(path))?.is_empty();
        ensure!(
            host.has(path) && !is_empty_directory,
            "`limit: {}` needs {path} on the node; install that runtime, since no container is started without it",
            limit.name()
        );
    }
    Ok(())
}

/// Fails if a container's directory for this runtime could not be made now.
pub fn check_writable(limit: Limit, host: &Host) -> Result<()> {
    let parent = match limit {
        Limit::Hami { .. } => hami::CONTAINERS,
        Limit::Vcuda { .. } => vcuda::PODS,
        Limit::Split | Limit::Gemini => return Ok(()),
    };
    linkmap::host::check_writable(&host.resolve(parent), false)
}

/// Removes the devices that the resource's runtime cannot be told of, and returns the reason for each.
pub fn remove_unusable(resource: &mut Resource) -> Vec<String> {
    match resource.allocation.limit() {
        Some(Limit::Split) => split::remove_unusable(&mut resource.devices),
        Some(Limit::Gemini) => gemini::remove_unusable(&mut resource.devices),
        Some(Limit::Hami { .. } | Limit::Vcuda { .. }) | None => Vec::new(),
    }
}

#[cfg(test)]
mod tests;
