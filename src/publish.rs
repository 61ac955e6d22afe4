//! Writing label files so that NFD never sees half of one, and never misses one.
//!
//! NFD acts on the first event in its directory each second and discards the rest. So files are
//! staged in a subdirectory, arrive by one rename, and wait for their turn.

mod turn;

use std::{
    ffi::OsString,
    fs::{self, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use self::turn::Turn;
use crate::labels::{self, Label};

pub const FEATURES_DIR: &str = "/etc/kubernetes/node-feature-discovery/features.d";
/// NFD skips a larger file whole.
const MAX_FILE: usize = 65_536;
const EXPIRY: &str = "# +expiry-time=";
const RANDOM_CHARACTERS: usize = 6;

/// The subdirectory of `directory` where NFD does not look.
pub fn hidden(directory: &Path) -> PathBuf {
    directory.join(".linkmap")
}

pub fn snapshot_path(features_dir: &Path, source: &str) -> PathBuf {
    hidden(features_dir).join(format!("{source}.json"))
}

pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

/// Replaces `path` in one step with a file of mode 0644, staged in `staging`.
pub fn replace(path: &Path, staging: &Path, contents: &[u8]) -> Result<()> {
    move_into_place(stage(path, staging, contents)?, path)
}

fn stage(path: &Path, staging: &Path, contents: &[u8]) -> Result<NamedTempFile> {
    let mut prefix = OsString::from(".");
    prefix.extend([path.file_name().unwrap_or_default(), ".staged-".as_ref()]);
    let write = || {
        make_directory(staging)?;
        // What a killed run left of this file. Other writers share the directory.
        for entry in fs::read_dir(staging)?.flatten() {
            let name = entry.file_name();
            if name.as_encoded_bytes().strip_prefix(prefix.as_encoded_bytes()).map(<[u8]>::len)
                == Some(RANDOM_CHARACTERS)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        let mut file =
            tempfile::Builder::new().prefix(&prefix).rand_bytes(RANDOM_CHARACTERS).tempfile_in(staging)?;
        file.as_file_mut().write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_all()?;
        io::Result::Ok(file)
    };
    // Only the kind is kept: the message would hold the random name, and so never repeat.
    let file = write().map_err(|error| io::Error::from(error.kind()));
    file.with_context(|| format!("cannot stage {} in {}", path.display(), staging.display()))
}

fn move_into_place(file: NamedTempFile, path: &Path) -> Result<()> {
    let staging = directory_of(file.path()).to_owned();
    file.persist(path).map_err(|failed| failed.error).with_context(|| {
        format!(
            "cannot move {} into place from {}, which must be on its filesystem",
            path.display(),
            staging.display()
        )
    })?;
    Ok(())
}

fn make_directory(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| *path != "" && !path.exists()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))
}

/// One file in NFD's directory. What it holds is read from disk each time, so that a restart, a
/// deletion and an edit need no handling of their own.
#[derive(Debug)]
pub struct LabelFile {
    path: PathBuf,
    staging: PathBuf,
    expiry: Option<Duration>,
}

impl LabelFile {
    /// An `expiry` of zero is for ever.
    pub fn new(path: PathBuf, staging_parent: Option<&Path>, expiry: Duration) -> Self {
        let staging = hidden(staging_parent.unwrap_or(directory_of(&path)));
        Self { path, staging, expiry: Some(expiry).filter(|expiry| !expiry.is_zero()) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the file lacks these labels, or needs its expiry renewed.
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
        ensure!(
            text.len() <= MAX_FILE,
            "the labels take {} bytes, and NFD skips a file over {MAX_FILE}",
            text.len()
        );
        let turn = self.turn();
        loop {
            turn.wait().await;
            let staged = stage(&self.path, &self.staging, text.as_bytes())?;
            if let Some(moved) = turn.try_change(|| move_into_place(staged, &self.path)).await {
                return moved;
            }
        }
    }

    /// When the file on disk runs out.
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
            self.unlink()?;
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
            if let Some(removed) = turn.try_change(|| self.unlink()).await {
                return removed;
            }
        }
    }

    fn unlink(&self) -> Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot remove {}", self.path.display())),
        }
    }

    fn turn(&self) -> Turn {
        Turn::new(directory_of(&self.path))
    }

    fn stored(&self) -> Option<(Option<SystemTime>, String)> {
        let text = crate::text::read(&self.path).ok()?;
        match text.strip_prefix(EXPIRY).and_then(|rest| rest.split_once('\n')) {
            Some((time, body)) => Some((Some(humantime::parse_rfc3339(time.trim()).ok()?), body.to_owned())),
            None => Some((None, text)),
        }
    }
}

#[cfg(test)]
mod tests {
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

    #[test]
    fn a_writer_cleans_only_its_own_staging_files() {
        let directory = tempfile::tempdir().unwrap();
        let staging = hidden(directory.path());
        fs::create_dir(&staging).unwrap();
        for name in [".a.staged-123456", ".ab.staged-123456", "intel.json"] {
            fs::write(staging.join(name), "").unwrap();
        }
        replace(&directory.path().join("a"), &staging, b"").unwrap();
        let mut left: Vec<_> =
            fs::read_dir(staging).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, [".ab.staged-123456", "intel.json"]);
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
