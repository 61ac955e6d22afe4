//! Lists /dev without opening a device, which can reset or block it.
//!
//! A `match` rule notices a change at once in /dev itself, and in the first directories that have a match. `PathWatch`
//! checks the others in turn. In a large /dev, the rules divide its budget among them.

use std::{
    collections::HashSet,
    fs::ReadDir,
    path::{Path, PathBuf},
};

use crate::{host::ListError, model::DeviceNode, source::prelude::*};

const MAX_DEPTH: usize = 11;
const MAX_ENTRIES: usize = 100_000;
/// Each match takes about a kilobyte, in each of a few copies.
const MAX_MATCHES: usize = 50_000;
/// These hold processes' files, not devices.
const EXCLUDED: [&str; 3] = ["fd", "shm", "pts"];

/// Describes a path under /dev that a pattern matched.
#[derive(Clone)]
pub struct Match {
    /// The path below /dev.
    pub name: String,
    pub node: DeviceNode,
    pub is_link: bool,
}

impl Match {
    pub fn into_device(self) -> Device {
        let Self { name, node, .. } = self;
        // The driver's own name for the node, such as cambricon_dev3, ends in the card's slot.
        let node_name = node.target.rsplit('/').next().unwrap_or_default();
        let slot = node_name.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().ok();
        let edits = ContainerEdits::of_nodes([&node.path]);
        let device = Device::new(DeviceInfo::new(name), CardId::Path(node.target.clone()), edits);
        Device { slot, nodes: vec![node], ..device }
    }
}

/// A directory on the way from /dev to the entry that is being looked at.
struct OpenDirectory {
    /// Its path below /dev, which may lead through links.
    prefix: String,
    /// Where it really is.
    path: PathBuf,
    entries: ReadDir,
}

impl OpenDirectory {
    fn new(prefix: String, path: PathBuf, scan: &mut Scan) -> Option<Self> {
        let warn =
            |error| scan.warnings.push(format!("cannot list part of /dev: {}: {error}", path.display()));
        Some(Self { entries: path.read_dir().map_err(warn).ok()?, prefix, path })
    }
}

/// Finds the nodes, links, files and directories whose path below /dev passes `is_match`, sorted.
pub fn find(
    host: &Host,
    is_match: impl Fn(&str) -> bool,
    watch: &mut PathWatch,
    scan: &mut Scan,
) -> Result<Vec<Match>, ListError> {
    let given = host.path("dev");
    watch.add(&given);
    let dev = host.resolve("dev");
    list_directory(&dev)?;
    let excluded = EXCLUDED.map(|name| dev.join(name));
    let is_inside =
        |path: &Path| path.starts_with(&dev) && !excluded.iter().any(|excluded| path.starts_with(excluded));

    let mut found = Vec::new();
    let mut with_matches = HashSet::from([given]);
    let mut way = Vec::from_iter(OpenDirectory::new(String::new(), dev.clone(), scan));
    while let Some(directory) = way.last_mut() {
        let Some(Ok(entry)) = directory.entries.next() else {
            way.pop();
            continue;
        };
        if watch.entries == MAX_ENTRIES || found.len() == MAX_MATCHES {
            scan.warnings.push(format!(
                "/dev has over {MAX_ENTRIES} entries or {MAX_MATCHES} matches, and the rest are not looked at"
            ));
            break;
        }
        watch.entries += 1;
        let (Ok(kind), Ok(name)) = (entry.file_type(), entry.file_name().into_string()) else { continue };
        let name = directory.prefix.clone() + &name;
        let is_wanted = is_match(&name) && !name.contains(char::is_control);
        if !is_wanted && !kind.is_dir() && !kind.is_symlink() || !is_inside(&entry.path()) {
            continue;
        }
        let target = if kind.is_symlink() { host.resolve(&format!("/dev/{name}")) } else { entry.path() };
        if way.iter().any(|above| above.path == target) {
            continue;
        }
        if (kind.is_dir() || target.is_dir()) && is_inside(&target) {
            watch.add(&target);
            if way.len() < MAX_DEPTH {
                way.extend(OpenDirectory::new(format!("{name}/"), target.clone(), scan));
            }
        }
        if !is_wanted {
            continue;
        }
        match host.device_node(&format!("/dev/{name}")).filter(|_| is_inside(&target)) {
            Some(node) => {
                with_matches.extend(
                    [&entry.path(), &target].iter().filter_map(|path| path.parent()).map(Path::to_owned),
                );
                let is_link = target != dev.join(&name);
                found.push(Match { name, node: host.with_hardware(node), is_link });
            }
            None => scan.skipped.push(format!("{name}: it leads to no device under /dev")),
        }
    }
    watch.prioritize(|directory| with_matches.contains(directory));
    found.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(found)
}
