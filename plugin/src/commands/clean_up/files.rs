//! Finds and removes linkmap's files on a node.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use linkmap::{
    host::{Host, atomic_file::hidden_directory, list_directory},
    labels::{facts, file},
};

use crate::{
    args::Args,
    frontend::dra::prepared,
    prepare::{gemini, hami, is_uid, vcuda},
};

/// Holds the host's directories in which linkmap leaves files, as this process finds them under `--root`.
pub struct Directories {
    pub features: PathBuf,
    pub plugins: PathBuf,
    pub registry: PathBuf,
    pub cdi: PathBuf,
}

impl Directories {
    pub fn new(args: &Args, host: &Host) -> Result<Self> {
        let find = |path: &Path| host.follow_links(&std::path::absolute(path)?);
        Ok(Self {
            features: find(&args.features_dir)?,
            plugins: find(&args.plugin_dir)?,
            registry: find(&args.registry_dir())?,
            cdi: find(&args.cdi_dir)?,
        })
    }
}

/// Lists the host paths of the directories that the plugin has made for memory shares.
pub fn shares(host: &Host, has_replaced_kube_gpu: bool) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for parent in [hami::CONTAINERS].into_iter().chain(has_replaced_kube_gpu.then_some(vcuda::PODS)) {
        let names = list_directory(host.path(parent))?.into_iter().filter(|name| is_uid(name));
        paths.extend(names.map(|name| format!("{parent}/{name}")));
    }
    Ok(paths)
}

/// Removes the files, and last of all `.linkmap/`, so that a run that fails can be repeated.
pub fn clean_up(
    host: &Host,
    Directories { features, cdi, .. }: &Directories,
    shares: &[String],
) -> Result<()> {
    let specs = list_directory(cdi)?.into_iter().filter(|name| prepared::is_spec(name));
    let labels = list_directory(features)?.into_iter().filter(|name| is_label_file(features, name));
    (shares.iter().map(|path| host.path(path)))
        .chain([host.path(hami::CONTAINERS), gemini::staging_directory(host)])
        .chain(specs.map(|name| cdi.join(name)))
        .chain(labels.map(|name| features.join(name)))
        .chain([hidden_directory(features)])
        .try_for_each(|path| remove(&path))
}

/// Says whether linkmap has written a file. The name is no proof, since Intel's own sidecar uses the same one.
fn is_label_file(directory: &Path, name: &str) -> bool {
    (name.starts_with("linkmap-") || name == file::INTEL_FILE)
        && linkmap::host::text::read(&directory.join(name)).is_ok_and(|text| text.contains(facts::NAMESPACE))
}

fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result
            .map(|()| tracing::info!("removed {}", path.display()))
            .with_context(|| format!("cannot remove {}", path.display())),
    }
}
