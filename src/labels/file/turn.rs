//! Makes writers take turns at changing NFD's directory, so that no two changes fall within a second.
//!
//! The writers share a lock file, whose modification time is that of their last change. A writer
//! does its waiting without the lock, and holds it only to look once more and make its change.
//! The kernel releases the lock of a writer that is killed.

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use tokio::time::sleep;

use crate::{host::atomic_file::make_directory, state::StateDir};

const LOCK_FILE: &str = "writers.lock";
const QUIET: Duration = Duration::from_millis(1050);
/// Other programs may never leave the directory quiet. After this, only linkmap's changes count.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// A writer that holds the lock for this long is frozen, and the others go on without the lock.
const FROZEN_AFTER: Duration = Duration::from_secs(2);

/// Represents one writer's wait for its turn at one change.
pub struct Turn {
    directory: PathBuf,
    lock_path: PathBuf,
    started: Instant,
}

impl Turn {
    pub fn new(directory: &Path) -> Self {
        let lock_path = StateDir::path_in(directory).join(LOCK_FILE);
        // Making these counts as a change too, so it comes before the wait.
        let _ = make_directory(&StateDir::path_in(directory)).and_then(|()| File::create_new(&lock_path));
        Self { directory: directory.to_owned(), lock_path, started: Instant::now() }
    }

    /// Waits until the directory has been quiet for a second.
    pub async fn wait(&self) {
        while let Some(left) = self.time_left() {
            sleep(left + jitter()).await;
        }
    }

    /// Makes the change, unless another has come first. Then it returns nothing, and the caller waits again.
    pub async fn try_change<T>(&self, change: impl FnOnce() -> T) -> Option<T> {
        let lock = self.lock().await;
        if self.time_left().is_some() {
            return None;
        }
        let result = change();
        if let Some(lock) = lock {
            let _ = lock.set_modified(SystemTime::now());
        }
        Some(result)
    }

    /// Opens the lock file, and locks it if that is possible. Labels matter more than their spacing.
    async fn lock(&self) -> Option<File> {
        let file = File::options().append(true).open(&self.lock_path).ok()?;
        let started = Instant::now();
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && started.elapsed() < FROZEN_AFTER {
            sleep(jitter()).await;
        }
        Some(file)
    }

    fn time_left(&self) -> Option<Duration> {
        let by_anyone = (self.started.elapsed() < LONGEST_WAIT).then_some(&self.directory);
        let age = by_anyone.into_iter().chain([&self.lock_path]).filter_map(|path| age(path)).min()?;
        QUIET.checked_sub(age)
    }
}

/// Returns the time since the last change. One far in the future, from a clock that was set back, is old.
fn age(path: &Path) -> Option<Duration> {
    let modified = fs::metadata(path).and_then(|file| file.modified()).ok()?;
    Some(modified.elapsed().unwrap_or_else(|ahead| ahead.duration()))
}

/// Keeps waiting writers out of step, so that each gets its turn.
fn jitter() -> Duration {
    Duration::from_millis(fastrand::u64(1..20))
}
