//! Notices changes to files by `stat`. Unlike inotify that has no limit to run into, follows a ConfigMap's
//! swapped links, and works on paths that do not exist yet.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Holds a file's inode, size and change time, or nothing if it cannot be seen.
type Stamp = Option<(u64, u64, i64, i64)>;

/// Remembers how some paths looked, in order to tell when one has changed.
#[derive(Debug, Default)]
pub struct PathWatch(Vec<(PathBuf, Stamp)>);

impl PathWatch {
    /// Starts watching a path. Call this before reading the path, so that no change falls in between.
    pub fn add(&mut self, path: impl Into<PathBuf>) {
        let path = path.into();
        let stamp = stamp(&path);
        self.0.push((path, stamp));
    }

    pub fn of(path: &Path) -> Self {
        Self(vec![(path.to_owned(), stamp(path))])
    }

    pub fn changed(&self) -> bool {
        self.0.iter().any(|(path, old)| stamp(path) != *old)
    }
}

fn stamp(path: &Path) -> Stamp {
    path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}
