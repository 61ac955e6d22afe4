//! Replaces files in one step, so that a reader never sees half of one.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

const RANDOM_CHARACTERS: usize = 6;

/// Returns the subdirectory of `directory` where NFD does not look.
pub fn hidden_directory(directory: &Path) -> PathBuf {
    directory.join(".linkmap")
}

pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

/// Replaces `path` in one step with a file of mode 0644, staged in `staging`.
pub fn replace(path: &Path, staging: &Path, contents: &[u8]) -> Result<()> {
    move_into_place(stage(path, staging, contents)?, path)
}

/// Writes `contents` to a temporary file in `staging` and syncs it, which can block for long.
pub fn stage(path: &Path, staging: &Path, contents: &[u8]) -> Result<NamedTempFile> {
    let name = path.file_name().unwrap_or_default();
    let write = || {
        make_directory(staging)?;
        // Remove what a killed run left of this file, and no more, since other writers share the directory.
        for entry in fs::read_dir(staging)?.flatten() {
            if is_staged_for(&entry.file_name(), name) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let mut file = tempfile::Builder::new()
            .prefix(&staged_prefix(name))
            .rand_bytes(RANDOM_CHARACTERS)
            .tempfile_in(staging)?;
        file.as_file_mut().write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_all()?;
        io::Result::Ok(file)
    };
    // Only the kind is kept: the message would hold the random name, and so never repeat.
    let file = write().map_err(|error| io::Error::from(error.kind()));
    file.with_context(|| format!("cannot stage {} in {}", path.display(), staging.display()))
}

/// Says whether `staged` is the name of a file that was staged for one named `name`.
pub fn is_staged_for(staged: &OsStr, name: &OsStr) -> bool {
    let rest = staged.as_encoded_bytes().strip_prefix(staged_prefix(name).as_encoded_bytes());
    rest.map(<[u8]>::len) == Some(RANDOM_CHARACTERS)
}

fn staged_prefix(name: &OsStr) -> OsString {
    [".".as_ref(), name, ".staged-".as_ref()].into_iter().collect()
}

/// Renames a staged file to `path`.
pub fn move_into_place(file: NamedTempFile, path: &Path) -> Result<()> {
    let staging = directory_of(file.path()).to_owned();
    file.persist(path).map_err(|failed| failed.error).with_context(|| {
        format!(
            "cannot move {} into place from {}, which must be on its filesystem",
            path.display(),
            staging.display()
        )
    })?;
    Ok(())
}

/// Makes a directory and its parents, readable by all whatever the umask.
pub fn make_directory(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| *path != "" && !path.exists()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_cleans_only_its_own_staging_files() {
        let directory = tempfile::tempdir().unwrap();
        let staging = hidden_directory(directory.path());
        fs::create_dir(&staging).unwrap();
        for name in [".a.staged-123456", ".ab.staged-123456", "intel.json"] {
            fs::write(staging.join(name), "").unwrap();
        }
        replace(&directory.path().join("a"), &staging, b"").unwrap();
        let mut left: Vec<_> =
            fs::read_dir(staging).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, [".ab.staged-123456", "intel.json"]);
    }
}
