//! Restarts a container that has lost one of the host's directories, and carries its records over to the next.

use std::{collections::BTreeMap, convert::Infallible, future::pending, path::PathBuf};

use anyhow::{Result, bail};

use super::{StateDir, lock};
use crate::host::{atomic_file, mounts, remove_if_present, text};

/// A pod keeps this directory when its containers restart.
const POD_MEMORY: &str = "/dev/shm";

/// Maps the path of each record to its text.
type Carried = BTreeMap<PathBuf, String>;

/// Returns the file for the records of the container with this name, if this process is a container's first.
fn carrier(name: &str) -> Option<PathBuf> {
    (std::process::id() == 1).then(|| format!("{POD_MEMORY}/linkmap-{name}.json").into())
}

impl StateDir {
    /// Writes those of the last container's records that are missing. `name` sets it apart from the pod's others.
    pub fn take_over(name: &str) {
        let Some(carrier) = carrier(name).filter(|path| path.exists()) else { return };
        let restore = || {
            let carried: Carried = serde_json::from_str(&text::read(&carrier)?)?;
            for (path, text) in carried.iter().filter(|(path, _)| !path.exists()) {
                atomic_file::update(path, atomic_file::directory_of(path), text.as_bytes())?;
            }
            anyhow::Ok(())
        };
        // At a later start the records would be out of date.
        if let Err(error) = restore().and(remove_if_present(&carrier)) {
            tracing::warn!("cannot take over the last container's records: {error:#}");
        }
    }

    /// Fails once the container has lost a directory, having left the records for [`take_over`](Self::take_over).
    pub async fn fail_on_lost_mount(&self, name: &str) -> Result<Infallible> {
        let Some(carrier) = carrier(name) else { return pending().await };
        let path = mounts::wait_for_loss().await?;
        let stores: Vec<_> = lock(&self.stores).iter().filter_map(|store| store.upgrade()).collect();
        let carried: Carried = stores.iter().flat_map(|store| store.texts()).collect();
        if let Err(error) = atomic_file::update(&carrier, POD_MEMORY.as_ref(), &serde_json::to_vec(&carried)?)
        {
            tracing::warn!("cannot leave the records for the next container: {error:#}");
        }
        bail!(
            "the host's directory at {path} was removed or renamed; exiting, so that a restart mounts the new one"
        )
    }
}
