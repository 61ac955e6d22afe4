//! Offers devices that are made of several paths or USB devices, with the ids of generic-device-plugin.

pub mod config;
mod glob;
mod usb;

use std::{collections::HashMap, num::NonZeroU32};

use itertools::Itertools;

use self::config::{Group, Members, PathKind, PathSpec};
use crate::{
    config::ResourceName,
    model::{DeviceNode, NodeEdit, SharePolicy},
    source::prelude::*,
};

/// Joins the paths of a device into its id.
const SEPARATOR: &str = "+";
/// Under DRA, an id may have no more bytes than this.
const MAX_DRA_ID: usize = 64;
/// Each device takes about a kilobyte for each of its paths, in each of a few copies.
const MAX_PATHS: usize = 50_000;

/// The `groups` of a rule. It needs no other state, so it is its own scanner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups {
    pub name: ResourceName,
    pub groups: Vec<Group>,
    /// Lists what is wrong with the config, and does not keep it from working.
    pub warnings: Vec<String>,
}

/// One path of a device, and how a container is given it.
type Member<'a> = (DeviceNode, &'a PathSpec);

impl Groups {
    /// Returns the highest `count`, if any group lets several containers use a device.
    pub fn most_replicas(&self) -> Option<NonZeroU32> {
        let most = self.groups.iter().map(|group| group.count).max()?;
        NonZeroU32::new(most).filter(|_| most > 1)
    }
}

impl Scanner for Groups {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let mut scan = Scan { warnings: self.warnings.clone(), ..Scan::default() };
        let mut resource = rule.resource(self.name.as_str().into(), &HashedIds);
        let replicas = self.most_replicas();
        replicas.inspect(|&count| resource.allocation.share_by_replicas(count, SharePolicy::Spread));

        let mut found = DistinctDevices::default();
        let mut paths = 0;
        'groups: for group in &self.groups {
            for members in find(host, group, watch, &mut scan)? {
                paths += members.len();
                if paths > MAX_PATHS {
                    let fault = format!("its groups are over the limit of {MAX_PATHS} paths in all");
                    scan.faults.push(format!("{fault}, so the last devices are left out"));
                    break 'groups;
                }
                match device(host, members, rule) {
                    Ok(device) => {
                        found.add(Device { replicas: replicas.map(|_| group.count), ..device }, &mut scan)
                    }
                    Err(error) => scan.faults.push(error.to_string()),
                }
            }
        }
        let devices = found.devices;
        let names = devices.iter().enumerate().map(|(number, device)| names(number, device)).collect_vec();
        resource.devices = scan.keep_chosen(&rule.cards, devices, &names);
        scan.resources.push(resource.into());
        Ok(scan)
    }
}

/// Collects devices so that no two pods can hold the same hardware under different ids.
#[derive(Default)]
struct DistinctDevices {
    devices: Vec<Device>,
    /// Maps the numbers of all of a device's nodes to its position, and also that of each whole USB device in it.
    by_nodes: HashMap<Vec<String>, usize>,
}

impl DistinctDevices {
    fn add(&mut self, device: Device, scan: &mut Scan) {
        let all = device.nodes.iter().map(|node| node.number.clone()).sorted().dedup().collect_vec();
        let whole =
            device.nodes.iter().filter(|node| node.is_whole_device()).map(|node| vec![node.number.clone()]);
        let keys = whole.chain([all]).collect_vec();
        match keys.iter().find_map(|key| self.by_nodes.get(key)).map(|&at| &mut self.devices[at]) {
            Some(first) if first.info.id == device.info.id => {
                *first = Device { replicas: first.replicas.max(device.replicas), ..device }
            }
            Some(first) => scan
                .warnings
                .push(format!("{} is skipped: {} has the same hardware", device.info.id, first.info.id)),
            None => {
                self.by_nodes.extend(keys.into_iter().map(|key| (key, self.devices.len())));
                self.devices.push(device);
            }
        }
    }
}

/// Returns the members of each of a group's devices.
fn find<'a>(
    host: &Host,
    group: &'a Group,
    watch: &mut PathWatch,
    scan: &mut Scan,
) -> Result<Vec<Vec<Member<'a>>>> {
    let specs = match &group.members {
        Members::Paths(specs) => specs,
        Members::Usb(specs) => {
            let nodes = usb::find(host, specs, watch, scan)?;
            let members = nodes.into_iter().map(|node| (node, &config::USB_NODE)).collect_vec();
            return Ok(if members.is_empty() { Vec::new() } else { vec![members] });
        }
    };
    let mut lists = Vec::new();
    for spec in specs {
        let mut matches = glob::find(host, &spec.path, watch, scan);
        let is_required_mount = matches!(spec.kind, PathKind::Mount(_)) && !spec.is_optional;
        if let Some(path) = spec.path.unseen_path(host).filter(|_| is_required_mount) {
            scan.warnings.push(format!(
                "this container cannot see whether {path} exists; make sure that it does on each node"
            ));
            let node =
                DeviceNode { target: path.clone(), number: path.clone(), path, ..DeviceNode::default() };
            matches.push(node);
        }
        if !matches.is_empty() || !spec.is_optional {
            lists.push((matches, spec));
        }
    }
    // The longest list says how many devices there can be. A shorter one is used again, up to its `limit`.
    let longest = lists.iter().map(|(matches, _)| matches.len()).max();
    let most = lists.iter().map(|(matches, spec)| matches.len().saturating_mul(spec.limit as usize)).min();
    let members = |at: usize| {
        lists.iter().map(|(matches, spec)| (matches[at % matches.len()].clone(), *spec)).collect()
    };
    Ok((0..longest.min(most).unwrap_or(0)).take(MAX_PATHS / lists.len().max(1) + 1).map(members).collect())
}

fn device(host: &Host, members: Vec<Member>, rule: &CommonSettings) -> Result<Device> {
    let mut id = members.iter().map(|(node, _)| &node.path).join(SEPARATOR);
    let mut all = ContainerEdits::default();
    for (DeviceNode { path, .. }, spec) in &members {
        let mut edits = ContainerEdits::default();
        let container_path = match spec.mount_path.as_str() {
            "" => path.clone(),
            directory if directory.ends_with('/') => {
                format!("{directory}{}", path.rsplit('/').next().unwrap_or(path))
            }
            other => other.into(),
        };
        match &spec.kind {
            PathKind::Device(permissions) => edits.put_node(NodeEdit {
                container_path,
                host_path: path.clone(),
                permissions: permissions.clone(),
            }),
            PathKind::Mount(access) => edits.add_mount(path, &container_path, *access),
        }
        if let Some(path) = all.clash_with(&edits) {
            anyhow::bail!(
                "{id} is left out: two of its paths would both be {path} in a container; give each its own `mountPath`"
            );
        }
        all.merge(&edits);
    }
    // A path that may be in several devices does not tell which of them a pod holds.
    let distinctive = members.into_iter().min_set_by_key(|(_, spec)| spec.limit > 1);
    let nodes = distinctive.into_iter().map(|(node, _)| host.with_hardware(node)).collect_vec();
    if rule.allocation.is_dra() && id.len() > MAX_DRA_ID {
        id = HashedIds.unit_id(&id, None);
    }
    let card = CardId::Path(nodes.iter().map(|node| &node.target).sorted().dedup().join(SEPARATOR));
    Ok(Device { nodes, ..Device::new(DeviceInfo::new(id), card, all) })
}

/// Lets `only` and `except` name a device by any of its paths too, with or without /dev/.
fn names(number: usize, Device { info, nodes, .. }: &Device) -> CardNames {
    let paths = nodes.iter().flat_map(|node| [node.path.as_str(), node.path.trim_start_matches("/dev/")]);
    CardNames {
        ids: [info.id.as_str()].into_iter().chain(paths).map(String::from).collect(),
        addresses: nodes.iter().filter_map(DeviceNode::pci).collect(),
        number,
        is_id_unknown: false,
    }
}

/// Names a share by the SHA-1 of its number and the device's paths, as generic-device-plugin does.
#[derive(Debug)]
struct HashedIds;

impl Conventions for HashedIds {
    fn unit_id(&self, device_id: &str, share: Option<u32>) -> String {
        let paths = device_id.replace(&format!("{SEPARATOR}/"), "/");
        sha1_smol::Sha1::from(format!("{}{paths}", share.unwrap_or(0))).digest().to_string()
    }
}
