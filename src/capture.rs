//! Gathers the files of a bug report, and finds them again for a replay. docs/commands.md describes the archive.
//!
//! Each program captures what it has read itself. They pass their captures to each other as JSON, to be merged.

mod archive;
mod host_files;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{host::text, model::SourceInfo};

pub const VERSION: u64 = 1;

pub const VERSIONS: &str = "versions.json";
pub const CONFIG: &str = "config";
pub const CONFIG_FILE: &str = "config/config.yaml";
pub const ROOT: &str = "root";
pub const FEATURES: &str = "features.d";
pub const KUBELET: &str = "device-plugins";
pub const PLUGIN: &str = "plugin";
pub const SIDECAR: &str = "sidecar";
pub const TOOLS: &str = "tools";
pub const CLUSTER: &str = "cluster.json";
pub const OTHER_PLUGINS: &str = "other-plugins";

/// The files of a capture, before they are written.
#[derive(Default, Serialize, Deserialize)]
pub struct Capture {
    entries: BTreeMap<PathBuf, Entry>,
    /// Says what could not be captured, and why.
    pub missing: Vec<String>,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Entry {
    Directory,
    /// It is a file or a device node that was found, but not read.
    Unread,
    Link(PathBuf),
    Text(String),
}

impl Capture {
    pub fn add(&mut self, path: impl Into<PathBuf>, text: impl Into<String>) {
        self.entries.insert(path.into(), Entry::Text(text.into()));
    }

    /// Adds a file, or else notes why it is missing.
    pub fn add_or_note(&mut self, path: &str, text: Result<String>) {
        match text {
            Ok(text) => self.add(path, text),
            Err(error) => self.missing.push(format!("{path}: {error:#}")),
        }
    }

    /// Says whether there is any entry at or below `path`.
    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.entries.keys().any(|entry| entry.starts_with(&path))
    }

    /// Adds another capture below `directory`. Where both have read a file, this one's stays.
    pub fn merge(&mut self, directory: &Path, other: Self) {
        for (path, entry) in other.entries {
            let own = self.entries.entry(directory.join(path)).or_insert(Entry::Unread);
            if *own == Entry::Unread {
                *own = entry;
            }
        }
        self.missing.extend(other.missing);
    }
}

/// Says whether a capture has all that a source reads. The others ask a driver, or open device nodes.
///
/// A replay must not run those: they would describe the wrong machine, and load any `library` that the capture names.
pub fn can_replay(source: &SourceInfo) -> bool {
    ["intel", "amd"].contains(&source.name)
}

/// Checks that a directory is an unpacked capture that this release can replay.
pub fn check_unpacked(directory: &Path) -> Result<()> {
    #[derive(Deserialize)]
    struct Versions {
        capture: u64,
    }
    let (name, path) = (directory.display(), directory.join(VERSIONS));
    ensure!(
        !directory.is_file(),
        "{name} is a file; unpack the capture with `tar -xf`, and pass its directory"
    );
    let text = text::read(&path).with_context(|| format!("{name} is not the directory of a capture"))?;
    let Versions { capture } =
        serde_json::from_str(&text).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(capture == VERSION, "{name} is a capture of version {capture}; replay it with a newer linkmap");
    Ok(())
}
