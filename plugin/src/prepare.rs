//! Works out what a container gets for the devices that were chosen for it, and sets up its files on the node.
//!
//! Each runtime that limits a memory share has a file here. linkmap ships none of them.

pub mod gemini;
pub mod hami;
mod share;
mod split;
pub mod vcuda;

use std::{fs, io::ErrorKind, sync::Arc};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    host::{Host, list_directory},
    model::{ContainerEdits, Limit, Resource, Selection},
};
use tokio::{sync::watch, task::spawn_blocking};

use self::share::MemoryShare;
pub use self::share::{ContainerIdentity, is_uid};
use crate::pods::Pods;

/// Prepares and releases containers, for any front end.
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
        let Some(limit) = selection.resource.allocation.limit() else {
            return container_edits(selection, container, &self.host);
        };
        let (pod, host) = (container.pod.clone(), self.host.clone());
        let edits = spawn_blocking(move || container_edits(selection, container, &host)).await??;
        if let (Limit::Vcuda { wait_for_daemon: true, .. }, Some(pod)) = (limit, pod) {
            vcuda::wait_for_daemon(&pod, self.pods.clone()).await?;
        }
        Ok(edits)
    }

    /// Lists the host paths of the directories that were made under `limit`, except those named after a live pod.
    /// Some may be in use, so the caller must leave out those that any front end's containers mount.
    pub fn cleanup_candidates(&self, limit: Limit) -> Result<Vec<String>> {
        let pods = self.pods.borrow().clone();
        let parent = match limit {
            Limit::Hami { .. } => hami::CONTAINERS,
            // vCUDA's daemon makes a pod's directory before the pod is admitted.
            Limit::Vcuda { .. } if pods.is_synced() => vcuda::PODS,
            Limit::Vcuda { .. } | Limit::Split | Limit::Gemini => return Ok(Vec::new()),
        };
        let names = list_directory(self.host.path(parent))?.into_iter();
        let unowned = names.filter(|name| is_uid(name) && pods.alive().all(|pod| pod.uid != *name));
        Ok(unowned.map(|name| format!("{parent}/{name}")).collect())
    }

    /// Removes one of those directories, with whatever its container left there. A second call does nothing.
    pub async fn release(&self, directory: &str) -> Result<()> {
        let (host, directory) = (self.host.clone(), directory.to_owned());
        spawn_blocking(move || remove_directory(&host, &directory)).await?
    }
}

/// Returns the container's edits. Under a `limit` it also sets up that runtime's files, which can block.
pub fn container_edits(
    selection: Selection,
    container: ContainerIdentity,
    host: &Host,
) -> Result<ContainerEdits> {
    let mut edits = selection.resource.common_edits.clone();
    selection.devices.iter().chain(&selection.functions).for_each(|device| edits.merge(&device.edits));
    selection.resource.conventions.edit_container(&selection, &mut edits);
    let Some(mib) = selection.memory_mib() else { return Ok(edits) };
    edits.set_env(&format!("{}_MIB", selection.resource.variable()), mib.iter().join(","));
    let Some(limit) = selection.resource.allocation.limit() else { return Ok(edits) };

    check_runtime(Some(limit), host)?;
    let share = MemoryShare { selection, mib, container, host: host.clone() };
    match limit {
        Limit::Hami { cores } => hami::apply(&share, cores, &mut edits),
        Limit::Split => split::apply(&share, &mut edits),
        Limit::Vcuda { .. } => vcuda::apply(&share, &mut edits),
        Limit::Gemini => gemini::apply(&share, &mut edits),
    }
    .map(|()| edits)
}

/// Removes the directories of the containers whose ids are known to have ended.
pub fn release_containers(host: &Host, has_ended: impl Fn(u128) -> bool) -> Result<()> {
    let names = list_directory(host.path(hami::CONTAINERS))?.into_iter();
    let mut ended = names.filter(|name| u128::from_str_radix(name, 16).is_ok_and(&has_ended));
    ended.try_for_each(|name| remove_directory(host, &format!("{}/{name}", hami::CONTAINERS)))
}

fn remove_directory(host: &Host, directory: &str) -> Result<()> {
    match fs::remove_dir_all(host.path(directory)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {directory}")),
    }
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
        let is_empty_directory = host.path(path).is_dir() && list_directory(host.path(path))?.is_empty();
        ensure!(
            host.has(path) && !is_empty_directory,
            "`limit: {}` needs {path} on the node; install that runtime, since no container is started without it",
            limit.name()
        );
    }
    Ok(())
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
