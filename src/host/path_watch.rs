//! Notices changes to files by `stat`. Unlike inotify that has no limit to run into, follows a ConfigMap's
//! swapped links, and works on paths that do not exist yet.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// A poll looks at up to this many of the first paths, and at as many of the others in turn.
const PATHS_PER_POLL: usize = 320;

/// A file's inode, size and change time, or nothing if it cannot be seen.
type Stamp = Option<(u64, u64, i64, i64)>;

/// Remembers how some paths looked, in order to tell when one has changed.
#[derive(Clone, Debug, Default)]
pub struct PathWatch {
    paths: Vec<(PathBuf, Stamp)>,
    /// Counts the first paths that every poll looks at, if they have been chosen.
    urgent: Option<usize>,
    polls: usize,
    /// Counts the entries of the watched directories, where there can be many. Reading those again is then rare.
    pub entries: usize,
}

impl PathWatch {
    /// Starts watching a path. Call this before reading the path, so that no change falls in between.
    pub fn add(&mut self, path: impl Into<PathBuf>) {
        let path = path.into();
        let stamp = stamp(&path);
        self.paths.push((path, stamp));
    }

    /// Does the same for a path that may be watched already.
    pub fn add_once(&mut self, path: &Path) {
        if self.paths.iter().rev().take(PATHS_PER_POLL).all(|(other, _)| other != path) {
            self.add(path);
        }
    }

    pub fn of(path: &Path) -> Self {
        Self { paths: vec![(path.to_owned(), stamp(path))], ..Self::default() }
    }

    /// Moves these paths to the front, where every poll looks.
    pub fn prioritize(&mut self, is_urgent: impl Fn(&Path) -> bool) {
        let others: Vec<_> = self.paths.extract_if(.., |(path, _)| !is_urgent(path)).collect();
        self.urgent = Some(self.paths.len());
        self.paths.extend(others);
    }

    pub fn changed(&self) -> bool {
        has_changed(&self.paths)
    }

    /// Counts the watched paths.
    pub fn count(&self) -> usize {
        self.paths.len()
    }

    /// Looks for a change at a bounded cost. Among many paths, it can take several polls to find one.
    ///
    /// It spends its share of that cost, which `watches` large watches have in common.
    pub fn poll(&mut self, watches: usize) -> bool {
        let size = (PATHS_PER_POLL / watches.max(1)).max(1);
        let (first, others) = self.paths.split_at(self.urgent.unwrap_or(self.paths.len()).min(size));
        let mut batches = others.chunks(size);
        self.polls += 1;
        let next = batches.nth(self.polls % batches.len().max(1));
        has_changed(first) || next.is_some_and(has_changed)
    }
}

fn has_changed(paths: &[(PathBuf, Stamp)]) -> bool {
    paths.iter().any(|(path, old)| stamp(path) != *old)
}

fn stamp(path: &Path) -> Stamp {
    path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_come_round_to_every_path_and_find_an_urgent_one_at_once() {
        let directory = tempfile::tempdir().unwrap();
        let path = |number: usize| directory.path().join(number.to_string());
        for (changed, watches, polls) in [(1500, 1, 1), (1500, 8, 1), (0, 1, 5), (999, 1, 5), (1599, 8, 40)] {
            let mut watch = PathWatch::default();
            (0..5 * PATHS_PER_POLL).for_each(|number| watch.add(path(number)));
            watch.prioritize(|other| other == path(1500));
            assert!(!watch.poll(watches));
            std::fs::write(path(changed), "").unwrap();
            assert!((0..polls).any(|_| watch.poll(watches)), "{changed}");
        }
    }
}
