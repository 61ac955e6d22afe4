//! Listing /dev without opening a device, which can reset or block it.

use std::path::PathBuf;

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
    let is_excluded = |path: &std::path::Path| excluded.iter().any(|excluded| path.starts_with(excluded));

    let mut found = Vec::new();
    let mut walk = WalkDir::new(&dev).follow_links(true).min_depth(1).max_depth(MAX_DEPTH).into_iter();
    for seen in 0.. {
        let Some(entry) = walk.next() else { break };
        if seen == MAX_ENTRIES {
            scan.warnings
                .push(format!("/dev has over {MAX_ENTRIES} entries, and the rest are not looked at"));
            break;
        }
        // An error is a cycle, a broken link, or something that has just gone.
        let Ok(entry) = entry else { continue };
        let (path, is_directory) = (entry.path(), entry.file_type().is_dir());
        let name = path.strip_prefix(&dev).ok().and_then(|name| name.to_str());
        let name = name.filter(|name| is_match(name) && !name.contains(char::is_control));
        if !is_directory && name.is_none() {
            continue;
        }
        let target = path.canonicalize().ok().filter(|target| !is_excluded(path) && !is_excluded(target));
        if is_directory && target.as_ref().is_some_and(|target| target.starts_with(&dev)) {
            watch.add(path);
        } else if is_directory {
            walk.skip_current_dir();
        }
        found.extend(name.zip(target).map(|(name, target)| Entry {
            name: name.to_owned(),
            is_link: target != path,
            target,
        }));
    }
    found.sort_by(|a, b| a.name.cmp(&b.name));
    found
}
