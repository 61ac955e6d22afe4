//! Tells whether files can be written to a directory, before anything needs to be.

use std::{
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, Result};
use rustix::fs::{Access, access, statvfs};

/// With less room than this, the filesystem's figures may not tell whether a write succeeds.
const ENOUGH_BYTES: u64 = 1 << 20;
const ENOUGH_FILES: u64 = 64;
const TRIAL: [u8; 8192] = [0; 8192];

/// Fails if the disk is full or read-only, or if the directory has been removed under a mount or cannot be made.
///
/// It writes a file, which has no name, only if the filesystem leaves doubt, or if the caller `has_doubt`.
pub fn check_writable(directory: &Path, has_doubt: bool) -> Result<()> {
    let existing = directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let has_room = statvfs(existing).is_ok_and(|disk| {
        disk.f_bavail.saturating_mul(disk.f_frsize) >= ENOUGH_BYTES
            && (disk.f_files == 0 || disk.f_favail >= ENOUGH_FILES)
    });
    let is_directory = existing.metadata().is_ok_and(|file| file.is_dir() && file.nlink() > 0);
    if !has_doubt && has_room && is_directory && access(existing, Access::WRITE_OK).is_ok() {
        return Ok(());
    }
    let written = tempfile::tempfile_in(existing).and_then(|mut file| file.write_all(&TRIAL));
    // Only the kind is kept, since the message may have a random name.
    written
        .map_err(|error| io::Error::from(error.kind()))
        .with_context(|| format!("cannot write to {}", directory.display()))
}
