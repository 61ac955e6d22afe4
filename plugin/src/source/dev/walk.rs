//! Listing /dev without opening a device, which can reset or block it.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::{
    host::Host,
    source::{Scan, Stamps},
};

const MAX_DEPTH: usize = 11;
const MAX_ENTRIES: usize = 100_000;
/// These hold processes' files, not devices.
const EXCLUDED: [&str; 3] = ["fd", "shm", "pts"];

pub struct Entry {
    /// Below /dev.
    pub name: String,
    /// With every link resolved.
    pub target: PathBuf,
    pub is_link: bool,
}

/// Nodes, links, files and directories alike, sorted.
pub fn matches(
    host: &Host,
    is_match: impl Fn(&str) -> bool,
    watch: &mut Stamps,
    scan: &mut Scan,
) -> Vec<Entry> {
    let dev = host.path("dev");
    watch.add(&dev);
    let dev = dev.canonicalize().unwrap_or(dev);
    let excluded = EXCLUDED.map(|name| dev.join(name));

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
            // A link that is broken here may lead somewhere on the host.
            Err(error) if error.loop_ancestor().is_none() => (error.path().unwrap_or(&dev), false),
            Err(_) => continue,
        };
        let name = path.strip_prefix(&dev).ok().and_then(|name| name.to_str());
        let name = name.filter(|name| !name.is_empty() && is_match(name) && !name.contains(char::is_control));
        if !is_directory && name.is_none() {
            continue;
        }
        let is_inside = |path: &Path| {
            path.starts_with(&dev) && !excluded.iter().any(|excluded| path.starts_with(excluded))
        };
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
            Some(target) => found.push(Entry { name: name.to_owned(), is_link: target != path, target }),
            None => scan.skipped.push(format!("{name}: it leads to no device under /dev")),
        }
    }
    found.sort_by(|a, b| a.name.cmp(&b.name));
    found
}
