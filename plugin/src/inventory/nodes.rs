//! Looks at the device nodes of a scan, in the same way for every source.

use std::{collections::HashSet, path::Path, sync::Arc};

use linkmap::{
    host::{Host, PathWatch},
    model::{Device, Resource},
    source::Scan,
};

/// Fills in each device's nodes, and marks one that lacks a required node as unhealthy, with a warning.
pub fn resolve(host: &Host, scan: &mut Scan, watch: &mut PathWatch) {
    let mut watched = HashSet::new();
    for resource in &mut scan.resources {
        let Resource { devices, common_edits, .. } = Arc::make_mut(resource);
        let is_common = |path: &String| common_edits.host_nodes().any(|node| node == path) && host.has(path);
        for device in devices {
            let id = device.info.id.clone();
            let mut resolve = |device: &mut Device| {
                let directories =
                    device.required_nodes.iter().filter_map(|node| Path::new(node).parent()?.to_str());
                directories
                    .filter(|&path| watched.insert(path.to_owned()))
                    .for_each(|path| watch.add(host.path(path)));
                if device.nodes.is_empty() {
                    let nodes = device.edits.host_nodes().filter_map(|path| host.device_node(path));
                    device.nodes = nodes.map(|node| host.with_hardware(node)).collect();
                }
                let is_missing =
                    |path: &&String| device.nodes.iter().all(|node| node.path != **path) && !is_common(path);
                if let Some(missing) = device.required_nodes.iter().find(is_missing) {
                    scan.warnings.push(format!("{id}: {missing} is missing"));
                    device.info.fail(format!("{missing} is missing"));
                }
            };
            resolve(device);
            device.functions.iter_mut().for_each(resolve);
        }
    }
}
