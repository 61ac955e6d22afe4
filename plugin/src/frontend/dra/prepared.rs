//! Keeps a record of each prepared claim, and its CDI spec, in files.
//!
//! The kubelet does not prepare a claim again when the driver restarts, and may have it unprepared when the API server
//! no longer knows it. Two drivers run side by side during an upgrade, so every change is made under a lock on the
//! directory, after reading it again.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    host::{
        Host, PathWatch, atomic_file,
        atomic_file::{hidden_directory, make_directory},
        list_directory,
    },
    model::{Device, Resource},
    state_file,
};
use linkmap_daemon::log::WarningLog;
use linkmap_k8s::resource_claim::ResourceClaim;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, watch},
    task::spawn_blocking,
};

use super::cdi::Spec;
use crate::inventory::holders::{Holder, HolderState};

const DIRECTORY: &str = "plugin-claims";

const MAX_UID_BYTES: usize = 64;

/// Says what a claim was given. This is also the stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PreparedClaim {
    pub claim: ResourceClaim,
    /// Maps the name of each device that it keeps from others to what that device was.
    pub held: BTreeMap<String, Holder>,
    pub kubelet_devices: Vec<KubeletDevice>,
    pub spec: Spec,
}

/// Tells the kubelet which CDI devices the containers that use a request get for one device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeletDevice {
    pub request: String,
    pub name: String,
    pub share_id: Option<String>,
    pub cdi_devices: Vec<String>,
}

impl PreparedClaim {
    /// Says whether it was prepared for this claim, as that is allocated now.
    pub fn is_of(&self, claim: &ResourceClaim) -> bool {
        self.claim.uid == claim.uid && self.claim.devices == claim.devices
    }

    /// Says whether this may be that claim, of which only the name is known if it could not be read.
    pub fn may_be(&self, claim: &ResourceClaim) -> bool {
        self.claim.key == claim.key && (claim.uid.is_empty() || claim.uid == self.claim.uid)
    }

    pub fn holders(&self) -> impl Iterator<Item = Holder> {
        self.held.values().map(|holder| self.complete(holder))
    }

    /// Returns the name under which it has this device, if the device is still offered as it was then.
    pub fn name_of(&self, resource: &Resource, device: &Device) -> Option<&str> {
        let mut named = self.held.iter().filter(|(_, holder)| holder.is_named(resource, device));
        named.find(|(_, holder)| self.complete(holder).fits(resource, device)).map(|(name, _)| name.as_str())
    }

    fn complete(&self, holder: &Holder) -> Holder {
        Holder { claim: Some(self.claim.key.clone()), state: HolderState::Running, ..holder.clone() }
    }
}

/// Holds the node's prepared claims, and publishes each change to them.
pub struct PreparedClaims {
    pub host: Host,
    directory: PathBuf,
    cdi_dir: PathBuf,
    claims: watch::Sender<Arc<Vec<PreparedClaim>>>,
    holders: watch::Sender<Arc<Vec<Holder>>>,
    /// Makes this process's changes happen in the order in which they were asked for. It guards the log of bad files.
    turn: Arc<Mutex<WarningLog>>,
}

/// Allows changes to the claims. It exists only while the lock is held.
pub struct LockedClaims<'a>(&'a PreparedClaims);

impl PreparedClaims {
    /// Starts from what any plugin has stored since the boot. It changes no file.
    pub fn load(host: Host, cdi_dir: PathBuf) -> Self {
        let directory = hidden_directory(&host.features_dir).join(DIRECTORY);
        let (claims, holders, mut log) = Default::default();
        let mut loaded = Self { host, directory, cdi_dir, claims, holders, turn: Arc::default() };
        // Without DRA, nothing needs the directory to be readable.
        drop(loaded.read(&mut log));
        loaded.turn = Arc::new(Mutex::new(log));
        loaded
    }

    pub fn all(&self) -> Arc<Vec<PreparedClaim>> {
        self.claims.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Vec<PreparedClaim>>> {
        self.claims.subscribe()
    }

    pub fn subscribe_to_holders(&self) -> watch::Receiver<Arc<Vec<Holder>>> {
        self.holders.subscribe()
    }

    /// Runs `change` on another thread, under the lock. Once begun, it runs to its end even if the caller gives up.
    pub async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&LockedClaims) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (mut log, claims) = (self.turn.clone().lock_owned().await, self.clone());
        let locked = move || {
            let lock = make_directory(&claims.directory).and_then(|()| File::open(&claims.directory));
            let lock = lock.and_then(|directory| directory.lock().map(|()| directory));
            let _lock = lock.with_context(|| format!("cannot lock {}", claims.directory.display()))?;
            for uid in claims.read(&mut log)? {
                LockedClaims(&claims).remove(&uid)?;
            }
            change(&LockedClaims(&claims)).inspect_err(|_| drop(claims.read(&mut log)))
        };
        spawn_blocking(locked).await?
    }

    /// Reads the records again on another thread, and changes no file.
    pub async fn read_again(self: &Arc<Self>) -> Result<()> {
        let (mut log, claims) = (self.turn.clone().lock_owned().await, self.clone());
        spawn_blocking(move || claims.read(&mut log).map(drop)).await?
    }

    /// Says whether any claim has a record, even from before the boot. The kubelet remembers those claims too.
    pub fn has_files(&self) -> bool {
        list_directory(&self.directory).is_ok_and(|names| !names.is_empty())
    }

    /// Starts watching for a record or a spec that comes or goes.
    pub fn watch_files(&self) -> PathWatch {
        let mut paths = PathWatch::of(&self.directory);
        paths.add(&self.cdi_dir);
        paths
    }

    pub fn record_path(&self, uid: &str) -> PathBuf {
        self.directory.join(record_name(uid))
    }

    /// Reads the records, and returns the UIDs of those from before the boot. One that cannot be read stays as last seen.
    fn read(&self, log: &mut WarningLog) -> Result<Vec<String>> {
        let (before, mut claims, mut outdated, mut warnings) =
            (self.all(), Vec::new(), Vec::new(), Vec::new());
        let names = list_directory(&self.directory)?;
        for uid in
            names.iter().filter_map(|name| name.strip_suffix(".json")).filter(|uid| check_uid(uid).is_ok())
        {
            match state_file::load::<PreparedClaim>(&self.record_path(uid)) {
                Ok(Some(claim)) if claim.claim.uid == uid => claims.push(claim),
                Ok(Some(_)) => warnings
                    .push(format!("{} is the record of another claim, and is skipped", record_name(uid))),
                Ok(None) => outdated.push(uid.to_owned()),
                Err(error) => {
                    warnings.push(format!(
                        "{error:#}; only the scheduler keeps others from that claim's devices"
                    ));
                    claims.extend(before.iter().find(|old| old.claim.uid == uid).cloned());
                }
            }
        }
        log.set(warnings);
        self.publish(claims);
        Ok(outdated)
    }

    fn publish(&self, mut claims: Vec<PreparedClaim>) {
        claims.sort_by(|a, b| a.claim.uid.cmp(&b.claim.uid));
        if *self.all() != claims {
            self.holders.send_replace(Arc::new(claims.iter().flat_map(PreparedClaim::holders).collect()));
            self.claims.send_replace(Arc::new(claims));
        }
    }
}

impl LockedClaims<'_> {
    pub fn all(&self) -> Arc<Vec<PreparedClaim>> {
        self.0.all()
    }

    /// Lists the claims but the one with this UID.
    fn others(&self, uid: &str) -> Vec<PreparedClaim> {
        self.all().iter().filter(|other| other.claim.uid != uid).cloned().collect()
    }

    /// Counts the claim's devices as held, ahead of any slow write. That is undone if the change fails.
    pub fn reserve(&self, prepared: &PreparedClaim) {
        self.0.publish(self.others(&prepared.claim.uid).into_iter().chain([prepared.clone()]).collect());
    }

    /// Stores the claim, and only then its spec, so that no spec is ever without a record.
    pub fn save(&self, prepared: &PreparedClaim) -> Result<()> {
        check_uid(&prepared.claim.uid)?;
        state_file::save(&self.0.record_path(&prepared.claim.uid), prepared)?;
        self.reserve(prepared);
        self.write_spec(prepared)
    }

    /// Makes sure that the claim's spec is in place.
    pub fn write_spec(&self, PreparedClaim { claim, spec, .. }: &PreparedClaim) -> Result<()> {
        let (path, text) = (self.0.cdi_dir.join(spec_name(&claim.uid)), serde_json::to_vec(spec)?);
        if spec.is_empty() || fs::read(&path).is_ok_and(|stored| stored == text) {
            return Ok(());
        }
        atomic_file::replace(&path, &self.0.cdi_dir, &text)
    }

    /// Removes the spec and the record of the claim with this UID, whether or not it has either.
    pub fn remove(&self, uid: &str) -> Result<()> {
        check_uid(uid)?;
        remove_with_staged(&self.0.cdi_dir, &spec_name(uid))?;
        remove_with_staged(&self.0.directory, &record_name(uid))?;
        self.0.publish(self.others(uid));
        Ok(())
    }
}

/// Fails unless a UID can be part of a file's name and of a CDI device's.
pub fn check_uid(uid: &str) -> Result<()> {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    ensure!(uid.len() <= MAX_UID_BYTES && uid.split('-').all(is_word), "{uid:.80?} is no claim's UID");
    Ok(())
}

fn record_name(uid: &str) -> String {
    format!("{uid}.json")
}

fn spec_name(uid: &str) -> String {
    format!("linkmap-{uid}.json")
}

/// Says whether a file in the CDI directory is a claim's spec, or was staged for one.
pub fn is_spec(name: &str) -> bool {
    let rest = name.trim_start_matches('.').strip_prefix("linkmap-");
    let uid = rest.and_then(|rest| rest.split_once(".json")).map_or("", |(uid, _)| uid);
    let spec = spec_name(uid);
    check_uid(uid).is_ok() && (name == spec || atomic_file::is_staged_for(name.as_ref(), spec.as_ref()))
}

/// Removes a file, and what a killed process has staged for it.
fn remove_with_staged(directory: &Path, name: &str) -> Result<()> {
    let names = list_directory(directory)?.into_iter();
    let paths = names
        .filter(|own| own == name || atomic_file::is_staged_for(own.as_ref(), name.as_ref()))
        .collect_vec();
    paths.iter().map(|name| directory.join(name)).try_for_each(|path| {
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    })
}

#[cfg(test)]
mod tests;
