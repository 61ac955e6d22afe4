//! Keeps records in memory and in files that several programs share.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use anyhow::{Result, anyhow};
use tokio::sync::watch;

use super::{
    files::{Contents, Files},
    lock,
    record::{self, Record},
};
use crate::model::Access;

/// Keeps the records of one kind. Clones share them. The default store has no files.
///
/// Only [`contents`](Self::contents), [`subscribe`](Self::subscribe) and [`path`](Self::path) never block.
#[derive(Clone)]
pub struct Store<T>(Arc<Shared<T>>);

struct Shared<T> {
    directory: PathBuf,
    files: Mutex<Option<Files>>,
    contents: watch::Sender<Arc<Contents<T>>>,
}

/// Allows changes to a store, and keeps other threads and programs from making any.
///
/// A change is published at once. If it cannot be saved it stays in force, and is saved as soon as that is possible.
pub struct Locked<'a, T> {
    store: &'a Shared<T>,
    files: MutexGuard<'a, Option<Files>>,
    /// Is absent for a store that writes no files.
    lock: Option<Result<File>>,
}

/// Lets one task look after stores of any type.
pub trait Refresh: Send + Sync {
    fn is_due(&self, with_single_files: bool) -> bool;
    fn refresh(&self);
    /// Lists the path and the text of each record's file.
    fn texts(&self) -> Vec<(PathBuf, String)>;
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self(Arc::new(Shared {
            directory: PathBuf::new(),
            files: Mutex::default(),
            contents: Default::default(),
        }))
    }
}

impl<T: Record> Store<T> {
    pub(super) fn open(mut files: Files) -> Self {
        let shared = Shared {
            directory: files.directory.clone(),
            files: Mutex::default(),
            contents: Default::default(),
        };
        if files.only.is_none() {
            shared.read(&mut files);
        }
        *lock(&shared.files) = Some(files);
        Self(Arc::new(shared))
    }

    pub(super) fn downgrade(&self) -> Weak<dyn Refresh> {
        Arc::downgrade(&self.0) as _
    }

    pub fn contents(&self) -> Arc<Contents<T>> {
        self.0.contents.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Contents<T>>> {
        self.0.contents.subscribe()
    }

    pub fn directory(&self) -> &Path {
        &self.0.directory
    }

    /// Returns the file that has, or would have, the record with this name.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path(name)
    }

    /// Reads what has changed in the files, and writes again each known record that is missing or damaged.
    pub fn refresh(&self) {
        self.0.refresh();
    }

    /// Waits for the lock, and takes in what others have written.
    pub fn lock(&self) -> Locked<'_, T> {
        self.0.lock(lock(&self.0.files))
    }

    /// Changes the record of a store that has only one, and saves it. A failure shows in the warnings.
    pub fn update<R>(&self, change: impl FnOnce(&mut Option<T>) -> R) -> R {
        let mut locked = self.lock();
        let name = locked.files.as_ref().and_then(|files| files.only.clone()).unwrap_or_default();
        let mut record = self.contents().records.get(&name).cloned();
        let result = change(&mut record);
        record.into_iter().for_each(|record| locked.set(&name, record));
        drop(locked.save());
        result
    }
}

impl<T: Record> Shared<T> {
    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}.json"))
    }

    fn lock<'a>(&'a self, mut files: MutexGuard<'a, Option<Files>>) -> Locked<'a, T> {
        let lock = files.as_mut().filter(|files| files.access == Access::ReadWrite).map(Files::lock);
        files.iter_mut().for_each(|files| self.read(files));
        Locked { store: self, files, lock }
    }

    fn read(&self, files: &mut Files) {
        let names = files.list_changed(&self.contents.borrow().clone());
        if !names.as_ref().is_ok_and(|names| names.is_empty()) {
            self.edit(|contents| files.read(names, contents));
        }
    }

    /// Changes a copy of the contents, so that no reader waits for a disk, and publishes it if it differs.
    fn edit<R>(&self, edit: impl FnOnce(&mut Contents<T>) -> R) -> R {
        let before = self.contents.borrow().clone();
        let mut contents = Contents::clone(&before);
        let result = edit(&mut contents);
        if contents != *before {
            self.contents.send_replace(Arc::new(contents));
        }
        result
    }
}

impl<T: Record> Refresh for Shared<T> {
    fn is_due(&self, with_single_files: bool) -> bool {
        let has_record = !self.contents.borrow().records.is_empty();
        let is_due =
            |files: &Files| (files.only.is_none() || with_single_files && has_record) && files.is_due();
        self.files.try_lock().is_ok_and(|files| files.as_ref().is_some_and(is_due))
    }

    fn refresh(&self) {
        let mut files = lock(&self.files);
        files.iter_mut().for_each(|files| self.read(files));
        if files.as_ref().is_some_and(Files::has_unsaved) {
            drop(self.lock(files).save());
        }
    }

    fn texts(&self) -> Vec<(PathBuf, String)> {
        let text = |(name, record): (&String, &T)| Some((self.path(name), record::to_text(record).ok()?));
        self.contents.borrow().records.iter().filter_map(text).collect()
    }
}

impl<T: Record> Locked<'_, T> {
    pub fn contents(&self) -> Arc<Contents<T>> {
        self.store.contents.borrow().clone()
    }

    /// Adds or replaces a record. `name` must be safe in a file's name.
    pub fn set(&mut self, name: &str, record: T) {
        if self.contents().records.get(name) != Some(&record) {
            self.store
                .contents
                .send_modify(|contents| drop(Arc::make_mut(contents).records.insert(name.into(), record)));
            self.files.iter_mut().for_each(|files| _ = files.changed.insert(name.into()));
        }
    }

    /// Removes a record for every program, or else whatever file has its name.
    pub fn remove(&mut self, name: &str) {
        self.store.edit(|contents| contents.records.remove(name));
        self.files.iter_mut().for_each(|files| _ = files.changed.insert(name.into()));
    }

    /// Writes the changes, and the records whose files are missing or damaged.
    pub fn save(&mut self) -> Result<()> {
        let has_failed = self.contents().write_error.is_some();
        let Some(files) = self.files.as_mut().filter(|files| files.has_unsaved() || has_failed) else {
            return Ok(());
        };
        self.store.edit(|contents| {
            let saved = match &self.lock {
                Some(Err(error)) => Err(anyhow!("{error:#}")),
                _ => files.save(contents),
            };
            contents.write_error = saved.as_ref().err().map(|error| format!("{error:#}"));
            saved
        })
    }
}
