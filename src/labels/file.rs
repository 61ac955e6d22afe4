//! Writes label files so that NFD never sees half of one, and never misses one.
//!
//! NFD acts on the first event in its directory each second and discards the rest. So files are
//! staged in a subdirectory, arrive by one rename, and wait for their turn.

mod turn;

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;

use self::turn::Turn;
use crate::{
    host::{
        atomic_file::{directory_of, move_into_place, stage},
        remove_if_present,
    },
    labels::{self, Label},
    state::StateDir,
};

pub const FEATURES_DIR: &str = "/etc/kubernetes/node-feature-discovery/features.d";
/// The labels of Intel's cards go into the file that Intel's own sidecar writes, so that each replaces the other's.
pub const INTEL_FILE: &str = "xpum-sidecar-labels.txt";
/// NFD skips a larger file whole.
const MAX_FILE: usize = 65_536;
const EXPIRY: &str = "# +expiry-time=";

/// Represents one file in NFD's directory. What it holds is read from disk each time, so that a restart, a
/// deletion and an edit need no handling of their own.
#[derive(Debug)]
pub struct LabelFile {
    path: PathBuf,
    staging: PathBuf,
    expiry: Option<Duration>,
}

impl LabelFile {
    /// Describes the file at `path`. An `expiry` of zero is for ever.
    pub fn new(path: PathBuf, staging_parent: Option<&Path>, expiry: Duration) -> Self {
        let staging = StateDir::path_in(staging_parent.unwrap_or(directory_of(&path)));
        Self { path, staging, expiry: Some(expiry).filter(|expiry| !expiry.is_zero()) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Says whether the file lacks these labels, or needs its expiry renewed.
    pub fn is_due(&self, labels: &[Label], now: SystemTime) -> bool {
        self.stored().is_none_or(|(expires, body)| {
            let lasts = match (expires, self.expiry) {
                (Some(expires), Some(expiry)) => now + expiry / 2 < expires && expires <= now + expiry,
                (expires, expiry) => expires.is_none() && expiry.is_none(),
            };
            !lasts || body != labels::render(labels)
        })
    }

    /// Waits until a write would most likely go through at once, for a caller whose labels change fast.
    pub async fn wait_for_turn(&self) {
        self.turn().wait().await;
    }

    /// Writes the labels when it is this writer's turn. The expiry counts from `seen`, the time of the reading.
    pub async fn write(&self, labels: &[Label], seen: SystemTime) -> Result<()> {
        let header = self
            .expiry
            .map(|expiry| format!("{EXPIRY}{}\n", humantime::format_rfc3339_seconds(seen + expiry)));
        let text = header.unwrap_or_default() + &labels::render(labels);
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

    /// Returns when the file on disk expires.
    pub fn expires(&self) -> Option<SystemTime> {
        self.stored()?.0
    }

    pub fn renews(&self) -> Option<SystemTime> {
        self.expires()?.checked_sub(self.expiry? / 2)
    }

    /// Removes the file if it has expired, and says whether it did. That takes no turn, since NFD
    /// drops expired labels by itself at its next scan.
    pub fn remove_if_expired(&self, now: SystemTime) -> Result<bool> {
        let expired = self.expires().is_some_and(|expires| expires <= now);
        if expired {
            remove_if_present(&self.path)?;
        }
        Ok(expired)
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

    fn stored(&self) -> Option<(Option<SystemTime>, String)> {
        let text = crate::host::text::read(&self.path).ok()?;
        match text.strip_prefix(EXPIRY).and_then(|rest| rest.split_once('\n')) {
            Some((time, body)) => Some((Some(humantime::parse_rfc3339(time.trim()).ok()?), body.to_owned())),
            None => Some((None, text)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn labels(value: &str) -> Vec<Label> {
        vec![Label::try_new("example.com", "x", value).unwrap()]
    }

    #[tokio::test]
    async fn a_file_is_due_on_change_at_half_its_expiry_and_when_gone() {
        let directory = tempfile::tempdir().unwrap();
        let open =
            |expiry| LabelFile::new(directory.path().join("labels"), None, Duration::from_secs(expiry));
        let file = open(300);
        file.write(&labels("1"), at(0)).await.unwrap();
        assert_eq!(
            fs::read_to_string(file.path()).unwrap(),
            "# +expiry-time=1970-01-01T00:05:00Z\nexample.com/x=1\n"
        );

        assert!(!file.is_due(&labels("1"), at(149)));
        assert!(file.is_due(&labels("1"), at(150)));
        assert!(file.is_due(&labels("2"), at(1)));
        assert!(
            open(0).is_due(&labels("1"), at(1)) && open(60).is_due(&labels("1"), at(1)),
            "the setting changed"
        );

        assert!(!file.remove_if_expired(at(299)).unwrap());
        assert!(file.remove_if_expired(at(300)).unwrap());
        assert!(file.is_due(&labels("1"), at(1)));
    }

    #[tokio::test]
    async fn a_file_that_nfd_would_skip_is_not_written() {
        let directory = tempfile::tempdir().unwrap();
        let file = LabelFile::new(directory.path().join("labels"), None, Duration::ZERO);
        let many = labels::split("example.com", "x", &"a".repeat(60_000)).unwrap();
        assert!(file.write(&many, at(0)).await.unwrap_err().to_string().contains("NFD skips"));
        assert!(!file.path().exists());
    }
}
