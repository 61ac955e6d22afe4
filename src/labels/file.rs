//! Writes label files so that NFD never sees half of one, and never misses one.
//!
//! NFD acts on the first event in its directory each second and discards the rest. So files are
//! staged in a subdirectory, arrive by one rename, and wait for their turn.
//!
//! The line `# +expiry-time=...` gives the time after which NFD drops the labels below it. A file is written again when
//! its labels change, when half of the expiry has passed, and when it has been deleted.

mod lines;
mod turn;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;

use self::{lines::Line, turn::Turn};
use crate::{
    host::{
        atomic_file::{directory_of, move_into_place, stage},
        remove_if_present, text,
    },
    labels::{Label, Labels},
    state::StateDir,
};

pub const FEATURES_DIR: &str = "/etc/kubernetes/node-feature-discovery/features.d";
/// The labels of Intel's cards go into the file that Intel's own sidecar writes, so that each replaces the other's.
pub const INTEL_FILE: &str = "xpum-sidecar-labels.txt";
/// NFD skips a larger file whole.
const MAX_FILE: usize = 65_536;

/// Represents one file in NFD's directory. What it says is read from disk each time, so that a restart and
/// an edit need no handling of their own.
#[derive(Debug)]
pub struct LabelFile {
    path: PathBuf,
    staging: PathBuf,
    expiry: Option<Duration>,
    /// What the file said after the last update, from which it is made again if it is deleted.
    last: Vec<Line>,
    opened: Instant,
    /// Maps each key to when it was last known.
    last_known: HashMap<String, Instant>,
}

impl LabelFile {
    /// Describes the file at `path`. An `expiry` of zero is for ever.
    pub fn new(path: PathBuf, staging_parent: Option<&Path>, expiry: Duration) -> Self {
        let staging = StateDir::path_in(staging_parent.unwrap_or(directory_of(&path)));
        let expiry = Some(expiry).filter(|expiry| !expiry.is_zero());
        Self { path, staging, expiry, last: Vec::new(), opened: Instant::now(), last_known: HashMap::new() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Waits until the update for these labels would most likely go through at once, for a caller whose labels change fast.
    pub async fn wait_for_turn(&self, labels: &Labels) {
        if self.next(labels).is_some_and(|lines| !lines.is_empty()) {
            self.turn().wait().await;
        }
    }

    /// Brings the file up to date with a reading that was just taken, when it is this writer's turn.
    pub async fn update(&mut self, labels: &Labels) -> Result<()> {
        self.last_known.extend(labels.known.iter().map(|label| (label.key().into(), Instant::now())));
        let next = self.next(labels);
        self.last = next.clone().unwrap_or_else(|| self.stored());
        let Some(lines) = next else { return Ok(()) };
        // NFD drops expired labels by itself at its next scan, so their removal takes no turn.
        if lines.is_empty() && self.time_left() == Some(Duration::ZERO) {
            return remove_if_present(&self.path).map(drop);
        } else if lines.is_empty() {
            return self.remove().await;
        }
        let text = lines::render(&lines);
        let size = text.len();
        ensure!(size <= MAX_FILE, "the labels take {size} bytes, and NFD skips a file over {MAX_FILE}");
        let turn = self.turn();
        loop {
            turn.wait().await;
            let (path, staging, text) = (self.path.clone(), self.staging.clone(), text.clone());
            let staged = spawn_blocking(move || stage(&path, &staging, text.as_bytes())).await??;
            if let Some(moved) = turn.try_change(|| move_into_place(staged, &self.path)).await {
                return moved;
            }
        }
    }

    /// Says whether the file on disk has all of these labels.
    pub fn has(&self, labels: &[Label]) -> bool {
        let stored = self.stored();
        labels.iter().all(|label| stored.iter().any(|line| line.text == label.to_string()))
    }

    /// Returns how long it is until the last label that expires does so, if there is one.
    pub fn time_left(&self) -> Option<Duration> {
        let last = self.stored().iter().filter_map(|line| line.expires).max()?;
        Some(last.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Removes the file when it is this writer's turn, since NFD can miss a removal too.
    pub async fn remove(&self) -> Result<()> {
        if self.path.symlink_metadata().is_err() {
            return Ok(());
        }
        let turn = self.turn();
        loop {
            turn.wait().await;
            if let Some(removed) = turn.try_change(|| remove_if_present(&self.path).map(drop)).await {
                return removed;
            }
        }
    }

    fn turn(&self) -> Turn {
        Turn::new(directory_of(&self.path))
    }

    fn next(&self, labels: &Labels) -> Option<Vec<Line>> {
        let age = |key: &str| self.last_known.get(key).unwrap_or(&self.opened).elapsed();
        let next = |stored: &[Line]| lines::next(stored, labels, self.expiry, SystemTime::now(), age);
        match &self.stored()[..] {
            [] if !self.last.is_empty() => next(&self.last).or(Some(self.last.clone())),
            stored => next(stored),
        }
    }

    fn stored(&self) -> Vec<Line> {
        lines::parse(&text::read(&self.path).unwrap_or_default())
    }
}

/// Says whether linkmap has written a label file. The name is no proof, since Intel's own sidecar uses the same one.
pub fn is_own(directory: &Path, name: &str) -> bool {
    (name.starts_with("linkmap-") || name == INTEL_FILE)
        && crate::host::text::read(&directory.join(name))
            .is_ok_and(|text| text.contains(super::facts::NAMESPACE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_file_that_nfd_would_skip_is_not_written() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = LabelFile::new(directory.path().join("labels"), None, Duration::ZERO);
        let many = crate::labels::split("example.com", "x", &"a".repeat(60_000)).unwrap();
        let error = file.update(&Labels::new(many, Vec::new())).await.unwrap_err();
        assert!(error.to_string().contains("NFD skips"));
        assert!(!file.path().exists());
    }
}
