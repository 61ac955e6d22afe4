//! Finds and removes linkmap's files on a node.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    host::{Host, list_directory, remove_if_present},
    labels::file,
    state::StateDir,
};

use crate::{
    dra::specs::is_spec,
    prepare::{gemini, hami, share_directories, vcuda},
};

/// Lists the host paths of the directories that the plugin has made for memory shares.
pub fn shares(host: &Host, has_replaced_kube_gpu: bool) -> Result<Vec<String>> {
    let parents = [hami::CONTAINERS].into_iter().chain(has_replaced_kube_gpu.then_some(vcuda::PODS));
    parents.map(|parent| share_directories(host, parent)).flatten_ok().collect()
}

/// Removes the files, and last of all `.linkmap/`, so that a run that fails can be repeated.
pub fn clean_up(host: &Host, features: &Path, cdi: &Path, shares: &[String]) -> Result<()> {
    let specs = list_directory(cdi)?.into_iter().filter(|name| is_spec(name));
    let labels = list_directory(features)?.into_iter().filter(|name| file::is_own(features, name));
    let paths = (shares.iter().map(|path| host.path(path)))
        .chain([host.path(hami::CONTAINERS), gemini::staging_directory(host)])
        .chain(specs.map(|name| cdi.join(name)))
        .chain(labels.map(|name| features.join(name)))
        .chain([StateDir::path_in(features)]);
    for path in paths {
        if remove_if_present(&path)? {
            tracing::info!("removed {}", path.display());
        }
    }
    Ok(())
}
