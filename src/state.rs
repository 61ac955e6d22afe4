//! Stores what linkmap must still know after a restart, in `.linkmap/` under NFD's `features.d`.
//!
//! [`StateDir`] names every place there, and each kind of [`Record`] is kept in a [`Store`].
//!
//! Cordons and the sidecar's snapshot are valid for ever. All other records carry the node's boot id, and end with the
//! boot.
//!
//! - A writer locks the record's directory, reads what other programs have changed, and replaces the file in one step.
//! - A change that cannot be saved stays in force in memory, and is saved as soon as that is possible. A new claim is
//!   refused instead.
//! - A file of another version is reported, and is replaced only when its record changes.

mod files;
mod record;
mod restart;
mod store;

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use anyhow::Result;
use tokio::task::spawn_blocking;

pub use self::{
    files::Contents,
    record::{Lifetime, Record, VERSION, for_capture},
    store::{Locked, Store},
};
use self::{files::Files, store::Refresh};
use crate::{host::next_poll, model::Access};

const POLL: Duration = Duration::from_millis(500);
const POLLS_PER_SINGLE_FILE: u32 = 10;

/// Represents the directory `.linkmap/`, and keeps the stores that were opened in it up to date.
#[derive(Clone)]
pub struct StateDir {
    path: PathBuf,
    access: Access,
    stores: Arc<Mutex<Vec<Weak<dyn Refresh>>>>,
}

/// Names the file or directory of one kind of record.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Cordons,
    Holders,
    Claims,
    Kubelet,
    Events,
    Snapshot {
        source: &'a str,
    },
    Order {
        source: &'a str,
    },
    /// Each program has its own history of a source, so `name` has both, as in `plugin-nvidia`.
    History {
        name: &'a str,
    },
}

impl StateDir {
    /// Describes the state under `features_dir`. With read-only access, changes stay in memory.
    pub fn new(features_dir: &Path, access: Access) -> Self {
        Self { path: Self::path_in(features_dir), access, stores: Arc::default() }
    }

    /// Returns linkmap's subdirectory of `directory`. NFD does not look into it.
    pub fn path_in(directory: &Path) -> PathBuf {
        directory.join(".linkmap")
    }

    /// Opens a store. A directory of records is read at once, and a single file when it is first used.
    pub fn open<T: Record>(&self, place: Place) -> Store<T> {
        let (directory, only) = match place {
            Place::Cordons => (self.path.join("cordons"), None),
            Place::Holders => (self.path.join("plugin-holders"), None),
            Place::Claims => (self.path.join("plugin-claims"), None),
            Place::Kubelet => (self.path.clone(), Some("kubelet".into())),
            Place::Events => (self.path.clone(), Some("plugin-events".into())),
            Place::Snapshot { source } => (self.path.clone(), Some(source.to_owned())),
            Place::Order { source } => (self.path.clone(), Some(format!("{source}-order"))),
            Place::History { name } => (self.path.clone(), Some(format!("{name}-history"))),
        };
        let store = Store::open(Files::new(directory, only, self.path.join("removed"), self.access));
        let mut stores = lock(&self.stores);
        stores.retain(|store| store.strong_count() > 0);
        stores.push(store.downgrade());
        store
    }

    /// Lists the names of the histories that have a file.
    pub fn history_names(&self) -> Result<Vec<String>> {
        let names = crate::host::list_directory(&self.path)?;
        Ok(names.iter().filter_map(|name| name.strip_suffix("-history.json")).map(String::from).collect())
    }

    /// Takes in what other programs have written, and writes again each known record that is missing or damaged.
    pub fn refresh(&self) {
        self.due(true).iter().for_each(|store| store.refresh());
    }

    /// Does the same twice a second, on another thread. Each scan looks at the single files, so this does so less often.
    pub async fn follow(&self) -> Result<Infallible> {
        loop {
            for poll in 1..=POLLS_PER_SINGLE_FILE {
                next_poll(POLL).await;
                for store in self.due(poll == POLLS_PER_SINGLE_FILE) {
                    spawn_blocking(move || store.refresh()).await?;
                }
            }
        }
    }

    fn due(&self, with_single_files: bool) -> Vec<Arc<dyn Refresh>> {
        lock(&self.stores)
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|store| store.is_due(with_single_files))
            .collect()
    }
}

/// Locks a mutex, also after a panic of its last user.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
