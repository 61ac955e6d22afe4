//! Keeps each prepared claim's CDI spec in the directory that the container runtime reads.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use linkmap::{host::atomic_file, state::Locked};

use crate::holders::PreparedClaim;

const MAX_UID_BYTES: usize = 64;

/// Names the directory. Two drivers run side by side during an upgrade, so it is changed under the claims' lock.
#[derive(Clone)]
pub struct SpecDir(pub PathBuf);

impl SpecDir {
    /// Stores the claim, and only then its spec, so that no spec is ever without a record.
    pub fn save(&self, claims: &mut Locked<PreparedClaim>, prepared: &PreparedClaim) -> Result<()> {
        let PreparedClaim { claim, spec, .. } = prepared;
        let path = self.path(&claim.uid)?;
        claims.set(&claim.uid, prepared.clone());
        claims.save()?;
        if !spec.is_empty() {
            atomic_file::update(&path, &self.0, &serde_json::to_vec(spec)?)?;
        }
        Ok(())
    }

    /// Removes the spec and the record of the claim with this UID, whether or not it has either.
    pub fn remove(&self, claims: &mut Locked<PreparedClaim>, uid: &str) -> Result<()> {
        atomic_file::remove(&self.path(uid)?)?;
        claims.remove(uid);
        claims.save()
    }

    fn path(&self, uid: &str) -> Result<PathBuf> {
        check_uid(uid).map(|()| self.0.join(spec_name(uid)))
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
