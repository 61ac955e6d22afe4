//! Replaces files in one step, so that a reader never sees half of one.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

const RANDOM_CHARACTERS: usize = 6;

pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
}

/// Replaces `path` in one step with a file of mode 0644, staged in `staging`, unless it has these contents already.
/// It says whether it has written.
pub fn update(path: &Path, staging: &Path, contents: &[u8]) -> Result<bool> {
    let differs = !fs::read(path).is_ok_and(|stored| stored == contents);
    if differs {
        move_into_place(stage(path, staging, contents)?, path)?;
    }
    Ok(differs)
}

/// Writes `contents` to a temporary file in `staging` and syncs it, which can block for long.
pub fn stage(path: &Path, staging: &Path, contents: &[u8]) -> Result<NamedTempFile> {
    let name = path.file_name().unwrap_or_default();
    let write = || {
        make_directory(staging)?;
        remove_staged(staging, name);
        let mut file = loop {
            let mut builder = tempfile::Builder::new();
            let file =
                builder.prefix(&staged_prefix(name)).rand_bytes(RANDOM_CHARACTERS).tempfile_in(staging)?;
            // The lock tells other writers that it is in use. One of them may have removed it just before.
            file.as_file().lock()?;
            if file.as_file().metadata()?.nlink() > 0 {
                break file;
            }
        };
        file.as_file_mut().write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_all()?;
        io::Result::Ok(file)
    };
    // Only the kind is kept: the message would hold the random name, and so never repeat.
    let file = write().map_err(|error| io::Error::from(error.kind()));
    file.with_context(|| format!("cannot stage {} in {}", path.display(), staging.display()))
}

/// Removes a file if it is there, and what killed writers have staged beside it.
pub fn remove(path: &Path) -> Result<()> {
    remove_staged(directory_of(path), path.file_name().unwrap_or_default());
    super::remove_if_present(path).map(drop)
}

/// Removes what killed writers have staged for the file with this name.
fn remove_staged(staging: &Path, name: &OsStr) {
    let entries = fs::read_dir(staging).into_iter().flatten().flatten();
    for path in entries.filter(|entry| is_staged_for(&entry.file_name(), name)).map(|entry| entry.path()) {
        if let Ok(file) = File::open(&path)
            && file.try_lock().is_ok()
        {
            drop(fs::remove_file(path));
        }
    }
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
    let staging = directory_of(file.path()).display().to_string();
    file.persist(path).map(drop).map_err(|failed| failed.error).with_context(|| {
        format!("cannot move {} into place from {staging}, which must be on its filesystem", path.display())
    })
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
        let staging = directory.path().join("staging");
        fs::create_dir(&staging).unwrap();
        for name in [".a.staged-123456", ".ab.staged-123456", "intel.json"] {
            fs::write(staging.join(name), "").unwrap();
        }
        update(&directory.path().join("a"), &staging, b"").unwrap();
        let mut left: Vec<_> =
            fs::read_dir(staging).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, [".ab.staged-123456", "intel.json"]);
    }

    #[test]
    fn writers_of_one_file_leave_each_others_staged_files_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a");
        let slow = stage(&path, directory.path(), b"slow").unwrap();
        update(&path, directory.path(), b"quick").unwrap();
        move_into_place(slow, &path).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"slow");
    }
}
