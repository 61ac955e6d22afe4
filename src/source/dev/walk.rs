//! Lists /dev without opening a device, which can reset or block it.

use std::path::Path;

use walkdir::WalkDir;

use crate::{host::ListError, source::prelude::*};

const MAX_DEPTH: usize = 11;
const MAX_ENTRIES: usize = 100_000;
/// These hold processes' files, not devices.
const EXCLUDED: [&str; 3] = ["fd", "shm", "pts"];

/// Describes a path under /dev that a pattern matched.
pub struct Match {
    /// Holds the path below /dev.
    pub name: String,
    /// Holds the host path with every link resolved.
    pub target: String,
    pub is_link: bool,
}

impl Match {
    pub fn device(&self) -> Device {
        let edits = ContainerEdits::of_nodes([format!("/dev/{}", self.name)]);
        // The driver's own name for the node, such as cambricon_dev3, ends in the card's slot.
        let node = self.target.rsplit('/').next().unwrap_or_default();
        let slot = node.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().ok();
        Device { slot, ..Device::new(DeviceInfo::new(&self.name), CardId::Path(self.target.clone()), edits) }
    }
}

/// Finds the nodes, links, files and directories whose path below /dev passes `is_match`, sorted.
pub fn find(
    host: &Host,
    is_match: impl Fn(&str) -> bool,
    watch: &mut PathWatch,
    scan: &mut Scan,
) -> Result<Vec<Match>, ListError> {
    let dev = host.path("dev");
    watch.add(&dev);
    list_directory(&dev)?;
    let dev = dev.canonicalize().unwrap_or(dev);
    let excluded = EXCLUDED.map(|name| dev.join(name));
    let is_inside =
        |path: &Path| path.starts_with(&dev) && !excluded.iter().any(|excluded| path.starts_with(excluded));

    let mut found = Vec::new();
    let mut walk = WalkDir::new(&dev).follow_links(true).min_depth(1).max_depth(MAX_DEPTH).into_iter();
    for seen in 0.. {
        let Some(entry) = walk.next() else { break };
        if seen == MAX_ENTRIES {
            scan.warnings
                .push(format!("/dev has over {MAX_ENTRIES} entries, and the rest are not looked at"));
            break;
        }
        let (path, is_directory) = match &entry {
            Ok(entry) => (entry.path(), entry.file_type().is_dir()),
            Err(error) if error.loop_ancestor().is_some() => continue,
            Err(error) => {
                let path = error.path().unwrap_or(&dev);
                if path.is_dir() && is_inside(path) {
                    scan.warnings.push(format!("cannot list part of /dev: {error}"));
                    continue;
                }
                // A link that is broken here may lead somewhere on the host.
                (path, false)
            }
        };
        let name = path.strip_prefix(&dev).ok().and_then(|name| name.to_str());
        let name = name.filter(|name| !name.is_empty() && is_match(name) && !name.contains(char::is_control));
        if !is_directory && name.is_none() {
            continue;
        }
        if is_directory && is_inside(path) && path.canonicalize().is_ok_and(|target| is_inside(&target)) {
            watch.add(path);
        } else if is_directory {
            walk.skip_current_dir();
        }
        let Some(name) = name.filter(|_| is_inside(path)) else { continue };
        let absolute = path.read_link().ok().filter(|target| target.is_absolute());
        let target =
            absolute.map_or(path.to_owned(), |target| host.path(&target.to_string_lossy())).canonicalize();
        match target.ok().filter(|target| is_inside(target)) {
            Some(target) => {
                let host_path = format!("/{}", target.strip_prefix(&host.root).unwrap_or(&target).display());
                found.push(Match { name: name.to_owned(), is_link: target != path, target: host_path });
            }
            None => scan.skipped.push(format!("{name}: it leads to no device under /dev")),
        }
    }
    found.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(found)
}
