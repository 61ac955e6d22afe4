//! Reads what sysfs says of a device.

use std::{fs, io, path::Path, str::FromStr};

use super::trace::{self, Look};
use crate::model::Address;

/// Reads the value of a one-line sysfs file.
pub fn attribute<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    read(path).ok()?.trim().parse().ok()
}

/// Reads a sysfs file.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    fs::read_to_string(trace::note(Look::Read, path))
}

/// Lists the host bridge and ports above a device's sysfs directory, from the root down.
pub fn pci_ancestors(directory: &Path) -> Vec<String> {
    pci_ancestors_in(&directory.canonicalize().unwrap_or_default())
}

/// Does the same for a path that has no links in it.
pub fn pci_ancestors_in(resolved: &Path) -> Vec<String> {
    let names = resolved.parent().into_iter().flatten().filter_map(|name| name.to_str());
    let is_bridge = |name: &str| name.starts_with("pci") && name.contains(':');
    names.filter(|name| is_bridge(name) || name.parse::<Address>().is_ok()).map(str::to_owned).collect()
}
