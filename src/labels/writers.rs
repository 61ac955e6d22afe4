//! Lets the running programs that write one label file know of each other, as those of two Helm releases do.
//!
//! Each keeps a locked file that says what it stands for. The kernel releases the lock of one that is killed.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    host::{atomic_file, list_directory, text},
    state::StateDir,
};

/// Represents this program among the writers of one label file.
pub struct Writer {
    directory: PathBuf,
    /// Starts the names of the files of all of them.
    prefix: String,
    path: PathBuf,
    /// The locked file, and its text.
    own: Option<(File, String)>,
}

impl Writer {
    pub fn new(label_file: &Path) -> Self {
        let directory = StateDir::path_in(atomic_file::directory_of(label_file)).join("writers");
        let prefix = format!("{}@", label_file.file_name().unwrap_or_default().display());
        let path = directory.join(format!("{prefix}{:016x}", fastrand::u64(..)));
        Self { directory, prefix, path, own: None }
    }

    /// Says what this writer stands for, and returns what the others do. It can block.
    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Vec<T> {
        // The label file is on the same disk, and its write reports the cause.
        drop(self.announce(own));
        let names = list_directory(&self.directory).unwrap_or_default();
        let paths =
            names.iter().filter(|name| name.starts_with(&self.prefix)).map(|name| self.directory.join(name));
        paths.filter(|path| *path != self.path).filter_map(|path| read(&path)).collect()
    }

    fn announce(&mut self, own: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(own)?;
        let is_in_place =
            |file: &File| file.metadata().is_ok_and(|file| file.nlink() > 0) && self.path.exists();
        if self.own.as_ref().is_none_or(|(file, old)| *old != text || !is_in_place(file)) {
            let staged = atomic_file::stage(&self.path, &self.directory, text.as_bytes())?;
            // A file that stays open for writing would keep its disk from being made read-only.
            let kept = File::open(staged.path())?;
            staged.as_file().unlock()?;
            kept.lock()?;
            atomic_file::move_into_place(staged, &self.path)?;
            self.own = Some((kept, text));
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path).and_then(|()| fs::remove_dir(&self.directory)));
    }
}

/// Reads another writer's file, or removes it if that writer has ended.
fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let file = File::open(path).ok()?;
    // A running writer also releases a file, when it has replaced it.
    if file.try_lock_shared().is_ok() && file.metadata().ok()?.nlink() > 0 {
        drop(fs::remove_file(path));
        return None;
    }
    serde_json::from_str(&text::read(path).ok()?).ok()
}
