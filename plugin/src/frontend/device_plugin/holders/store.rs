//! Keeps the holders in files. Each container has its own, so two plugins on a node do not overwrite each other's.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use itertools::Itertools;
use linkmap::{
    host::{Host, atomic_file::hidden_directory, list_directory},
    state_file,
};

use crate::{
    hash::short_name,
    inventory::holders::{Holder, HolderState},
};

const DIRECTORY: &str = "plugin-holders";

/// Holds the holders as this process has last read or written them.
#[derive(Clone)]
pub struct Store {
    directory: PathBuf,
    /// A file of an earlier boot has none, and so is removed by the next save.
    by_file: HashMap<String, Vec<Holder>>,
}

impl Store {
    /// Reads the holders that any plugin has stored since the boot.
    pub fn load(host: &Host) -> Self {
        let directory = hidden_directory(&host.features_dir).join(DIRECTORY);
        let read = |name: String| {
            let stored = state_file::load(&directory.join(&name));
            let stored =
                stored.inspect_err(|error| tracing::warn!("{error:#}; the holders in it are unknown"));
            Some((name, stored.ok()?.unwrap_or_default()))
        };
        let names = list_directory(&directory).unwrap_or_default().into_iter();
        Self { by_file: names.filter(|name| name.ends_with(".json")).filter_map(read).collect(), directory }
    }

    pub fn holders(&self) -> Vec<Holder> {
        self.by_file
            .iter()
            .sorted_by_key(|(name, _)| *name)
            .flat_map(|(_, holders)| holders.clone())
            .collect()
    }

    /// Writes the files that have changed, and then removes those of containers that hold nothing any more.
    pub fn save(&mut self, holders: &[Holder]) -> Result<()> {
        let stored = holders.iter().map(|holder| Holder {
            state: HolderState::default(),
            pod_name: None,
            ..holder.clone()
        });
        let by_file = stored.into_group_map_by(|Holder { pod, container, resource, .. }| {
            format!("{}.json", short_name(&format!("{pod} {container} {resource}")))
        });
        for (name, holders) in by_file.iter().filter(|(name, new)| self.by_file.get(*name) != Some(new)) {
            state_file::save(&self.directory.join(name), holders)?;
        }
        for name in self.by_file.keys().filter(|name| !by_file.contains_key(*name)) {
            remove(&self.directory.join(name))?;
        }
        self.by_file = by_file;
        Ok(())
    }
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}
