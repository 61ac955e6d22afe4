//! Keeps a store's files and its records in step.
//!
//! A file that is missing or damaged ends no record: it is written again. So a program that does remove a record
//! moves its file to `removed/`, where the node's other programs look before they write it again.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};

use super::record::{self, Found, Lifetime, Record, VERSION};
use crate::{
    host::{PathWatch, atomic_file, list_directory, remove_if_present},
    model::Access,
};

/// A program that keeps the lock for this long is frozen, and is not waited for again.
const LOCK_PATIENCE: Duration = Duration::from_secs(20);
/// Every running program has seen a removal long before this.
const KEEP_REMOVED: Duration = Duration::from_secs(600);

/// Describes a store at one moment. A record's name is that of its file, without `.json`.
#[derive(Clone, PartialEq, Eq)]
pub struct Contents<T> {
    pub records: BTreeMap<String, T>,
    /// Names the files from before the last boot.
    pub outdated: BTreeSet<String>,
    /// Maps the name of each file that cannot be read to the cause. The directory's name is empty.
    unreadable: BTreeMap<String, String>,
    pub(super) write_error: Option<String>,
}

impl<T> Default for Contents<T> {
    fn default() -> Self {
        let (records, outdated, unreadable, write_error) = Default::default();
        Self { records, outdated, unreadable, write_error }
    }
}

impl<T: Record> Contents<T> {
    /// Says whether there is any record, even one that is outdated or cannot be read.
    pub fn has_files(&self) -> bool {
        !self.records.is_empty()
            || !self.outdated.is_empty()
            || self.unreadable.keys().any(|name| !name.is_empty())
    }

    /// Says whether every record is known.
    pub fn is_complete(&self) -> bool {
        self.unreadable.keys().all(|name| self.records.contains_key(name))
    }

    /// Says what is wrong with the files, and what follows from that.
    pub fn warnings(&self) -> Vec<String> {
        let unread = self.unreadable.values().map(|error| format!("{error}; {}", T::IF_UNREADABLE));
        unread.chain(self.write_error.iter().map(|error| format!("{error}; {}", T::IF_UNWRITTEN))).collect()
    }
}

/// Tracks the files of one store.
pub struct Files {
    pub directory: PathBuf,
    /// Names the store's one record, unless it has the whole directory.
    pub only: Option<String>,
    removed: PathBuf,
    pub access: Access,
    listing: PathWatch,
    /// Watches each file since it was last read.
    seen: BTreeMap<String, PathWatch>,
    /// Is true after a change or a failure. File times are coarse, so a second change can hide behind the first.
    must_read: bool,
    /// Names the records that this program has changed or removed, and has yet to save.
    pub changed: BTreeSet<String>,
    /// Names the known records whose files are missing or damaged.
    damaged: BTreeSet<String>,
    is_locked_out: bool,
}

impl Files {
    pub fn new(directory: PathBuf, only: Option<String>, removed: PathBuf, access: Access) -> Self {
        let (listing, seen, must_read, changed, damaged, is_locked_out) = Default::default();
        Self { directory, only, removed, access, listing, seen, must_read, changed, damaged, is_locked_out }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}.json"))
    }

    fn removed_path(&self, name: &str) -> PathBuf {
        self.removed.join(format!("{}-{name}.json", self.directory.file_name().unwrap_or_default().display()))
    }

    pub fn has_unsaved(&self) -> bool {
        self.access == Access::ReadWrite && !(self.changed.is_empty() && self.damaged.is_empty())
    }

    /// Says whether there may be anything to read or to write.
    pub fn is_due(&self) -> bool {
        self.must_read
            || self.has_unsaved()
            || self.listing.changed()
            || self.seen.values().any(PathWatch::changed)
    }

    /// Takes the lock, which is on the directory. The kernel releases it when the file is closed.
    pub fn lock(&mut self) -> Result<File> {
        let started = Instant::now();
        let mut lock = || {
            atomic_file::make_directory(&self.directory)?;
            let directory = File::open(&self.directory)?;
            while let Err(error) = directory.try_lock() {
                ensure!(matches!(error, TryLockError::WouldBlock), error);
                self.is_locked_out |= started.elapsed() > LOCK_PATIENCE;
                ensure!(!self.is_locked_out, "another program keeps the lock, and may be frozen");
                sleep(Duration::from_millis(fastrand::u64(1..10)));
            }
            self.is_locked_out = false;
            Ok(directory)
        };
        lock().with_context(|| format!("cannot lock {}", self.directory.display()))
    }

    /// Lists the names of the files that are new or have changed, and those that a record lacks.
    pub fn list_changed<T>(&mut self, contents: &Contents<T>) -> Result<BTreeSet<String>> {
        self.must_read = true;
        let mut names: BTreeSet<_> = self.only.iter().chain(self.seen.keys()).cloned().collect();
        if self.only.is_none() {
            let has_changed = std::mem::replace(&mut self.listing, PathWatch::of(&self.directory)).changed();
            let files = list_directory(&self.directory)?.into_iter().filter(|file| !file.starts_with('.'));
            names.extend(files.filter_map(|file| file.strip_suffix(".json").map(String::from)));
            // This has the directory's own name if it could not be listed, and so clears that error.
            names.extend(contents.records.keys().chain(contents.unreadable.keys()).cloned());
            self.must_read = has_changed;
        } else {
            self.must_read = false;
        }
        names
            .retain(|name| self.damaged.contains(name) || self.seen.get(name).is_none_or(PathWatch::changed));
        Ok(names)
    }

    /// Takes in those files, or else the reason why they cannot be listed.
    pub fn read<T: Record>(&mut self, names: Result<BTreeSet<String>>, contents: &mut Contents<T>) {
        match names {
            Ok(names) => names.into_iter().for_each(|name| self.read_file(name, contents)),
            Err(error) => drop(contents.unreadable.insert(String::new(), error.to_string())),
        }
    }

    fn read_file<T: Record>(&mut self, name: String, contents: &mut Contents<T>) {
        let path = self.path(&name);
        let was_seen = self.seen.insert(name.clone(), PathWatch::of(&path)).is_some();
        let is_known = contents.records.contains_key(&name);
        contents.unreadable.remove(&name);
        contents.outdated.remove(&name);
        self.damaged.remove(&name);
        let problem = match record::load(&path, self.access) {
            // Another program has been quicker to write it again.
            Ok(Found::Record(record)) if was_seen && contents.records.get(&name) == Some(&record) => return,
            Ok(Found::Record(record)) => {
                self.changed.remove(&name);
                return drop(contents.records.insert(name, record));
            }
            Ok(Found::OtherVersion(version)) => {
                let cause = format!("it has version {version}, and this program reads {VERSION}");
                return drop(
                    contents.unreadable.insert(name, format!("cannot read {}: {cause}", path.display())),
                );
            }
            Ok(Found::EarlierBoot) if !is_known => return contents.outdated.extend([name]),
            Ok(Found::Nothing)
                if !is_known || !self.changed.contains(&name) && self.removed_path(&name).exists() =>
            {
                self.seen.retain(|other, _| *other != name || self.only.is_some());
                return drop(contents.records.remove(&name));
            }
            Ok(Found::Nothing | Found::EarlierBoot) => None,
            Err(error) => Some(error),
        };
        if problem.as_ref().is_some_and(|error| error.is::<io::Error>()) {
            self.seen.remove(&name);
            self.must_read = true;
        }
        contents.unreadable.extend(problem.map(|error| (name.clone(), format!("{error:#}"))));
        self.damaged.extend(is_known.then_some(name));
    }

    /// Makes the files agree with the records, and goes on after a failure. The caller must have the lock.
    pub fn save<T: Record>(&mut self, contents: &mut Contents<T>) -> Result<()> {
        let mut names: Vec<_> = self.changed.union(&self.damaged).cloned().collect();
        // One record may take over from another, so removals come last.
        names.sort_by_key(|name| !contents.records.contains_key(name));
        let mut result = Ok(());
        for name in names {
            let saved = match contents.records.get(&name) {
                Some(record) => self.write(&name, record),
                None if result.is_err() => continue,
                None => self.remove(&name),
            };
            if saved.and_then(|()| self.sync::<T>()).map_err(|error| result = Err(error)).is_err() {
                continue;
            }
            let damage =
                contents.unreadable.remove(&name).map(|error| format!("{error}; {}", T::IF_UNREADABLE));
            if !self.changed.remove(&name) {
                let cause = damage.unwrap_or_else(|| format!("{} was missing", self.path(&name).display()));
                tracing::warn!("{cause}. It has been written again");
            } else if let Some(cause) = damage {
                tracing::warn!("{cause}. It has been replaced");
            }
            contents.outdated.remove(&name);
            self.damaged.remove(&name);
            self.seen.remove(&name);
            self.must_read = true;
        }
        result
    }

    fn write(&self, name: &str, record: &impl Record) -> Result<()> {
        let path = self.path(name);
        remove_if_present(&self.removed_path(name))?;
        let staged = atomic_file::stage(&path, &self.directory, record::to_text(record)?.as_bytes())?;
        // A file that seemed cut may have been in the middle of a write by hand.
        let is_overtaken =
            !self.changed.contains(name) && self.seen.get(name).is_some_and(PathWatch::changed);
        ensure!(!is_overtaken, "{} has changed while it was being written again", path.display());
        atomic_file::move_into_place(staged, &path)
    }

    fn remove(&self, name: &str) -> Result<()> {
        for old in
            list_directory(&self.removed).unwrap_or_default().iter().map(|name| self.removed.join(name))
        {
            let moved =
                old.metadata().map(|file| UNIX_EPOCH + Duration::from_secs(file.ctime().max(0) as u64));
            if moved.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > KEEP_REMOVED)) {
                drop(fs::remove_file(old));
            }
        }
        // A full disk must not keep a record from being removed.
        let path = self.path(name);
        let removed = self.removed_path(name);
        if atomic_file::make_directory(&self.removed).and_then(|()| fs::rename(&path, &removed)).is_err() {
            drop(File::create(removed));
        }
        atomic_file::remove(&path)
    }

    /// Writes the directories to disk if the records outlive a boot, since a faulty node is often switched off next.
    fn sync<T: Record>(&self) -> Result<()> {
        let mut directories = self.directory.ancestors().take(2).filter(|_| T::LIFETIME == Lifetime::Forever);
        let sync = |path: &Path| File::open(Path::new(".").join(path))?.sync_all();
        directories.try_for_each(sync).with_context(|| format!("cannot sync {}", self.directory.display()))
    }
}
