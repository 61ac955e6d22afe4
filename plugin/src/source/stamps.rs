//! Noticing changes by `stat`. Unlike inotify it has no limit to run into, follows a ConfigMap's
//! swapped links, and works on paths that do not exist yet.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Debug, Default)]
pub struct Stamps(Vec<(PathBuf, Stamp)>);

impl Stamps {
    /// Call this before reading the path, so that no change falls in between.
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
