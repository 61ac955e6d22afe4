//! Keeps each cordon in a file of its own, so that two commands at once need no lock. The files outlive a reboot.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use linkmap::host::{PathWatch, atomic_file, atomic_file::hidden_directory, list_directory};
use serde::{Deserialize, Serialize};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep_until},
};

use super::Cordon;
use crate::hash::short_name;

const DIRECTORY: &str = "cordons";
const VERSION: u64 = 1;
const POLL: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Document<T> {
    version: u64,
    cordon: T,
}

/// Holds the node's cordons as they were last read.
#[derive(Clone)]
pub struct CordonStore {
    directory: PathBuf,
    by_file: BTreeMap<String, Cordon>,
    /// Describes each file that cannot be read.
    pub errors: Vec<String>,
    paths: PathWatch,
    /// Is true if the last read found a change. File times are coarse, so a second one can hide behind it.
    is_settling: bool,
    next_poll: Instant,
}

impl CordonStore {
    pub fn load(features_dir: &Path) -> Self {
        let directory = hidden_directory(features_dir).join(DIRECTORY);
        let (by_file, errors, paths) = Default::default();
        Self { directory, by_file, errors, paths, is_settling: false, next_poll: Instant::now() }.read(true)
    }

    pub fn all(&self) -> Vec<Cordon> {
        self.by_file.values().cloned().collect()
    }

    /// Returns the file that has, or would have, a cordon of this target.
    pub fn path(&self, cordon: &Cordon) -> PathBuf {
        let stored =
            self.by_file.iter().find(|(_, own)| own.target == cordon.target).map(|(name, _)| name.clone());
        let name = || format!("{}.json", short_name(&serde_json::json!(cordon.target).to_string()));
        self.directory.join(stored.unwrap_or_else(name))
    }

    /// Waits until the files may have changed, and reads them again. Calls that are cancelled do not put that off.
    pub async fn changed(&mut self) -> Result<()> {
        let has_changed = loop {
            sleep_until(self.next_poll).await;
            let has_changed = self.paths.changed();
            if has_changed || self.is_settling {
                break has_changed;
            }
            self.next_poll = Instant::now() + POLL;
        };
        let before = self.clone();
        *self = spawn_blocking(move || before.read(has_changed)).await?;
        self.next_poll = Instant::now() + POLL;
        Ok(())
    }

    /// Stores a cordon, in place of an earlier one of the same target.
    pub fn add(&self, cordon: &Cordon) -> Result<()> {
        let text = serde_json::to_string(&Document { version: VERSION, cordon })? + "\n";
        atomic_file::replace(&self.path(cordon), &self.directory, text.as_bytes())?;
        self.sync()
    }

    pub fn remove(&self, cordon: &Cordon) -> Result<()> {
        for (name, _) in self.by_file.iter().filter(|(_, own)| own.target == cordon.target) {
            let path = self.directory.join(name);
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        self.sync()
    }

    /// Writes the directories to disk, since a node with a bad card is often switched off next.
    fn sync(&self) -> Result<()> {
        let sync = |path: &Path| File::open(path)?.sync_all();
        let mut directories = self.directory.ancestors().take(2);
        directories.try_for_each(sync).with_context(|| format!("cannot sync {}", self.directory.display()))
    }

    /// Reads the files. One that cannot be read stays as it was last seen.
    fn read(mut self, is_settling: bool) -> Self {
        (self.paths, self.errors, self.is_settling) =
            (PathWatch::of(&self.directory), Vec::new(), is_settling);
        let names = match list_directory(&self.directory) {
            Ok(names) => names,
            Err(error) => {
                self.errors.push(format!("{error}; the cordons in it may not be in force"));
                return self;
            }
        };
        self.by_file.retain(|name, _| names.contains(name));
        for name in names.into_iter().filter(|name| name.ends_with(".json") && !name.starts_with('.')) {
            let path = self.directory.join(&name);
            self.paths.add(&path);
            match read_file(&path) {
                Ok(cordon) => drop(self.by_file.insert(name, cordon)),
                Err(error) => self.errors.push(format!(
                    "{error:#}; its cordon may not be in force, so remove the file and cordon the card again"
                )),
            }
        }
        self
    }
}

fn read_file(path: &Path) -> Result<Cordon> {
    let text = linkmap::host::text::read(path)?;
    let parse = || {
        let Document::<&serde_json::value::RawValue> { version, cordon } = serde_json::from_str(&text)?;
        ensure!(version == VERSION, "it has version {version}, and this program reads {VERSION}");
        Ok(serde_json::from_str(cordon.get())?)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}
