//! Keeps each prepared claim's CDI spec in the directory that the container runtime reads.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use anyhow::{Result, ensure};
use linkmap::{
    host::{atomic_file, check_writable},
    state::{Locked, Store},
};

use crate::holders::PreparedClaim;

const MAX_UID_BYTES: usize = 64;

/// Names the directory. Two drivers run side by side during an upgrade, so it is changed under the claims' lock.
#[derive(Clone)]
pub struct SpecDir {
    pub directory: PathBuf,
    /// Is true from a failed write until a trial shows that files can be written.
    has_failed: Arc<AtomicBool>,
}

impl SpecDir {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, has_failed: Arc::default() }
    }

    /// Stores the claim, and only then its spec, so that no spec is ever without a record.
    pub fn save(&self, claims: &mut Locked<PreparedClaim>, prepared: &PreparedClaim) -> Result<()> {
        let PreparedClaim { claim, spec, .. } = prepared;
        let path = self.path(&claim.uid)?;
        claims.set(&claim.uid, prepared.clone());
        let saved = claims.save().and_then(|()| match spec.to_file()? {
            Some(text) => atomic_file::update(&path, &self.directory, &text).map(drop),
            None => atomic_file::remove(&path),
        });
        saved.inspect_err(|_| self.has_failed.store(true, SeqCst))
    }

    pub fn has_spec(&self, uid: &str) -> bool {
        self.path(uid).is_ok_and(|path| path.exists())
    }

    /// Fails if a new claim's record or spec could not be written now.
    pub fn check_writable(&self, claims: &Store<PreparedClaim>) -> Result<()> {
        let has_failed = self.has_failed.swap(false, SeqCst);
        let checked = [claims.directory(), &self.directory]
            .into_iter()
            .try_for_each(|path| check_writable(path, has_failed));
        checked.inspect_err(|_| self.has_failed.store(true, SeqCst))
    }

    /// Removes the spec and the record of the claim with this UID, whether or not it has either.
    pub fn remove(&self, claims: &mut Locked<PreparedClaim>, uid: &str) -> Result<()> {
        atomic_file::remove(&self.path(uid)?)?;
        claims.remove(uid);
        claims.save()
    }

    fn path(&self, uid: &str) -> Result<PathBuf> {
        check_uid(uid).map(|()| self.directory.join(spec_name(uid)))
    }
}

/// Fails unless a UID can be part of a file's name and of a CDI device's.
pub fn check_uid(uid: &str) -> Result<()> {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    ensure!(uid.len() <= MAX_UID_BYTES && uid.split('-').all(is_word), "{uid:.80?} is no claim's UID");
    Ok(())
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
