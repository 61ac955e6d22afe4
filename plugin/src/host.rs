//! Where the host's files are. The kubelet is only ever told host paths, which lack the root.

use std::path::{Path, PathBuf};

use crate::args::Args;

#[derive(Clone, Debug)]
pub struct Host {
    pub root: PathBuf,
    pub features_dir: PathBuf,
    pub pass_device_specs: bool,
    /// Change nothing on the host.
    pub dry_run: bool,
}

impl Host {
    pub fn new(args: &Args) -> anyhow::Result<Self> {
        anyhow::ensure!(args.root.is_dir(), "--root {} is not a directory", args.root.display());
        Ok(Self {
            root: args.root.canonicalize()?,
            features_dir: args.features_dir.clone(),
            pass_device_specs: args.pass_device_specs,
            dry_run: args.command.is_some(),
        })
    }

    /// Where this process finds a host path.
    pub fn path(&self, host_path: &str) -> PathBuf {
        self.root.join(host_path.trim_start_matches('/'))
    }

    pub fn has(&self, host_path: &str) -> bool {
        self.path(host_path).exists()
    }
}

/// The names in a directory, sorted. An unreadable one has none.
pub fn names_in(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

/// The number in a name such as `card10`.
pub fn numbered(name: &str, prefix: &str) -> Option<u32> {
    name.strip_prefix(prefix).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}
