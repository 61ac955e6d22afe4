//! Lists /dev without opening a device, which can reset or block it.

use std::{collections::HashSet, path::Path};

use walkdir::WalkDir;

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
    /// Holds the path below /dev.
    pub name: String,
    pub node: DeviceNode,
    pub is_link: bool,
}

impl Match {
    pub fn into_device(self) -> Device {
        let Self { name, node, .. } = self;
        // The driver's own name for the node, such as cambricon_dev3, ends in the card's slot.
        let own_name = node.target.rsplit('/').next().unwrap_or_default();
        let slot = own_name.trim_start_matches(|c: char| !c.is_ascii_digit()).parse().ok();
        let device = Device::new(
            DeviceInfo::new(name),
            CardId::Path(node.target.clone()),
            ContainerEdits::of_nodes([&node.path]),
        );
        Device { slot, nodes: vec![node], ..device }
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
    let (given, dev) = (dev.clone(), dev.canonicalize().unwrap_or(dev));
    let excluded = EXCLUDED.map(|name| dev.join(name));
    let is_inside =
        |path: &Path| path.starts_with(&dev) && !excluded.iter().any(|excluded| path.starts_with(excluded));

    // This is where resolved host paths have /dev, which may itself be a link.
    let host_dev = Path::new("/").join(dev.strip_prefix(&host.root).unwrap_or(&dev));
    let (mut found, mut with_matches) = (Vec::new(), HashSet::from([given]));
    let mut walk = WalkDir::new(&dev).follow_links(true).min_depth(1).max_depth(MAX_DEPTH).into_iter();
    while let Some(entry) = walk.next() {
        if watch.entries == MAX_ENTRIES || found.len() == MAX_MATCHES {
            scan.warnings.push(format!(
                "/dev has over {MAX_ENTRIES} entries or {MAX_MATCHES} matches, and the rest are not looked at"
            ));
            break;
        }
        watch.entries += 1;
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
        let node = host.device_node(&format!("/dev/{name}"));
        let target = node
            .as_ref()
            .and_then(|node| Some(dev.join(Path::new(&node.target).strip_prefix(&host_dev).ok()?)));
        match node.zip(target.filter(|target| is_inside(target))) {
            Some((node, target)) => {
                with_matches.extend([path, &target].into_iter().filter_map(Path::parent).map(Path::to_owned));
                found.push(Match {
                    name: name.to_owned(),
                    node: host.with_hardware(node),
                    is_link: target != path,
                });
            }
            None => scan.skipped.push(format!("{name}: it leads to no device under /dev")),
        }
    }
    watch.prioritize(|directory| with_matches.contains(directory));
    found.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(found)
}
