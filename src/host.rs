//! Finds the host's files, which in a pod lie under `--root`.

pub mod atomic_file;
mod device_node;
pub mod mounts;
mod path_watch;
pub mod pcie;
mod poll;
pub mod rdma;
pub mod sysfs;
pub mod text;
pub mod trace;
mod writable;

use std::{
    fs, io,
    path::{Component, Path, PathBuf},
};

use anyhow::Context;

use self::trace::Look;
pub use self::{path_watch::PathWatch, poll::next_poll, writable::check_writable};
use crate::model::{ContainerEdits, Topology, topology::file::TopologyFile};

/// Linux follows no more links than this in one path.
const MAX_LINKS: usize = 40;

/// The flags that tell a source about the node. A *host path* lacks the root, and is the only
/// kind that the kubelet is ever told.
#[derive(Clone, Debug)]
pub struct Host {
    pub root: PathBuf,
    /// Is true if smarter-device-manager's keyword nvidia-gpu also gives containers NVIDIA's control nodes.
    pub pass_device_specs: bool,
}

/// Says that a directory exists, but that what it holds is unknown.
#[derive(Debug, thiserror::Error)]
#[error("cannot list {}: {cause}", path.display())]
pub struct ListError {
    path: PathBuf,
    cause: io::Error,
}

impl Host {
    pub fn new(root: &Path) -> anyhow::Result<Self> {
        anyhow::ensure!(root.is_dir(), "--root {} is not a directory", root.display());
        Ok(Self { root: root.canonicalize()?, pass_device_specs: false })
    }

    /// Returns where this process finds a host path. If that is itself a link, the result is the link.
    pub fn path(&self, host_path: &str) -> PathBuf {
        match trace::found(host_path.trim_start_matches('/')).rsplit_once('/') {
            // The kernel makes only relative links in sysfs.
            Some((directory, name)) if directory.split('/').next() != Some("sys") => {
                self.resolve(directory).join(name)
            }
            _ => self.root.join(host_path.trim_start_matches('/')),
        }
    }

    /// Returns where this process finds what a host path leads to. A loop of links is left as it is.
    pub fn resolve(&self, host_path: &str) -> PathBuf {
        trace::found(host_path.trim_start_matches('/'));
        self.follow_links(host_path.as_ref())
            .unwrap_or_else(|_| self.root.join(host_path.trim_start_matches('/')))
    }

    /// Follows each link in a host path. An absolute one starts at the host's root, and not at this container's.
    pub fn follow_links(&self, host_path: &Path) -> anyhow::Result<PathBuf> {
        self.visit_links(host_path, |_, _| {})
    }

    /// Does the same, and calls `visit` with each link on the way and its target.
    pub fn visit_links(
        &self,
        host_path: &Path,
        mut visit: impl FnMut(&Path, &Path),
    ) -> anyhow::Result<PathBuf> {
        let mut found = self.root.clone();
        let mut rest = host_path.to_owned();
        let mut links = 0;
        while let Some(next) = rest.components().next() {
            let mut after: PathBuf = rest.components().skip(1).collect();
            match next {
                Component::RootDir => found.clone_from(&self.root),
                Component::ParentDir if found != self.root => drop(found.pop()),
                Component::Normal(name) => match found.join(name).read_link() {
                    // This borrows one of the machine's directories, as `ln -s /dev ROOT/dev` does.
                    Ok(target) if found == self.root && target == Path::new("/").join(name) => found = target,
                    Ok(target) => {
                        // In a root that was put together by hand, a link may have the root in front.
                        let below = target.strip_prefix(&self.root).map(|below| Path::new("/").join(below));
                        let target = below.unwrap_or(target);
                        visit(&found.join(name), &target);
                        after = target.join(after);
                        links += 1;
                    }
                    Err(_) => found.push(name),
                },
                _ => {}
            }
            anyhow::ensure!(links <= MAX_LINKS, "{} leads through a loop of links", host_path.display());
            rest = after;
        }
        Ok(found)
    }

    pub fn has(&self, host_path: &str) -> bool {
        self.resolve(host_path).exists()
    }

    /// Gives a container those of these device nodes that exist.
    pub fn existing_nodes(&self, host_paths: impl IntoIterator<Item = impl AsRef<str>>) -> ContainerEdits {
        ContainerEdits::of_nodes(host_paths.into_iter().filter(|path| self.has(path.as_ref())))
    }
}

/// Removes a file, or a directory with all that is in it, and says whether it was there.
pub fn remove_if_present(path: &Path) -> anyhow::Result<bool> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true).with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Reads a topology file.
pub fn read_topology(path: &Path) -> anyhow::Result<TopologyFile> {
    Topology::parse_from(path, &text::read(path)?)
}

/// Returns the names in a directory, sorted. A directory that does not exist has none.
pub fn list_directory(path: impl AsRef<Path>) -> Result<Vec<String>, ListError> {
    let entries: Vec<_> = match fs::read_dir(trace::note(Look::Listed, &path)).and_then(Iterator::collect) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries.map_err(|cause| ListError { path: path.as_ref().into(), cause })?,
    };
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    Ok(names)
}

/// Returns the numbers of the entries that are named `prefix` and a number, such as `card10`.
pub fn list_numbered(path: impl AsRef<Path>, prefix: &str) -> Result<Vec<u32>, ListError> {
    let is_digits = |text: &&str| text.bytes().all(|byte| byte.is_ascii_digit());
    let number = |name: &String| name.strip_prefix(prefix).filter(is_digits)?.parse().ok();
    Ok(list_directory(path)?.iter().filter_map(number).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::DeviceInfo;

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}\r\n{\"version\": 1,\r\n\"devices\": [{\"id\": \"a\"}]}\r\n\r\n").unwrap();
        assert_eq!(read_topology(file.path()).unwrap().topology.devices, [DeviceInfo::new("a")]);
    }
}
