//! Offers nodes as smarter-device-manager does: one resource for each matched path.

use std::{collections::HashMap, sync::Arc};

use anyhow::ensure;
use itertools::Itertools;

use super::{ONE_AT_A_TIME, smarter_config::SmarterConfig, walk};
use crate::{
    config::ResourceName,
    model::SharePolicy,
    source::{nvidia, prelude::*},
};

const JETSON: &str = "nvidia-gpu";
/// Each resource takes a socket and two connections.
const MAX_RESOURCES: usize = 256;

pub struct SmarterScanner {
    pub config: SmarterConfig,
    /// Maps each resource name to the first path that had it, which keeps it for as long as it exists.
    pub owners: HashMap<String, String>,
}

impl Scanner for SmarterScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let mut scan = Scan { warnings: self.config.warnings.clone(), ..Scan::default() };
        let is_match = |name: &str| self.config.entries.iter().any(|entry| entry.pattern.is_match(name));
        let matches = walk::find(host, is_match, watch, &mut scan)?;
        self.owners.retain(|_, owner| matches.binary_search_by(|found| found.name.cmp(owner)).is_ok());

        let mut first_names = HashMap::new();
        for entry in &self.config.entries {
            let pattern = &entry.pattern;
            let devices = if pattern.as_str() == JETSON {
                jetson_gpus(host, watch)?
            } else {
                let matching = matches.iter().filter(|found| pattern.is_match(&found.name)).collect_vec();
                for walk::Match { name, node, .. } in matching.iter().copied() {
                    let first = *first_names.entry(&node.number).or_insert(name);
                    if first != name {
                        scan.warnings.push(format!("{first} and {name} are one node; {ONE_AT_A_TIME}"));
                    }
                }
                matching.into_iter().cloned().map(walk::Match::into_device).collect()
            };
            if devices.is_empty() {
                scan.warnings.push(format!("{:?} matches nothing", pattern.as_str()));
            }
            for device in devices {
                if scan.resources.len() == MAX_RESOURCES {
                    scan.warnings.push(format!(
                        "{} and later paths are skipped: over the limit of {MAX_RESOURCES} resources",
                        device.info.id
                    ));
                    return Ok(scan);
                }
                let path = &device.info.id;
                match resource_name(path, &mut self.owners, &scan.resources) {
                    Ok(name) => {
                        let mut resource = Resource {
                            devices: vec![device],
                            kind: ResourceKind::OneNode,
                            ..rule.resource(name, &CodePointIds)
                        };
                        resource.allocation.share_by_replicas(entry.count, SharePolicy::Spread);
                        scan.resources.push(resource.into());
                    }
                    Err(error) => {
                        scan.warnings.push(format!("{path} is skipped for {:?}: {error}", pattern.as_str()))
                    }
                }
            }
        }
        Ok(scan)
    }
}

fn jetson_gpus(host: &Host, watch: &mut PathWatch) -> Result<Vec<Device>> {
    let directory = host.path("sys/devices");
    watch.add(&directory);
    let gpu = |number| {
        let mut edits = host.existing_nodes(nvidia::CONTROL_NODES.iter().filter(|_| host.pass_device_specs));
        edits.set_env("NVIDIA_VISIBLE_DEVICES", number);
        let card = CardId::Path(format!("/sys/devices/gpu.{number}"));
        Device::new(DeviceInfo::new(format!("{JETSON}{number}")), card, edits)
    };
    Ok(list_numbered(directory, "gpu.")?.into_iter().map(gpu).collect())
}

fn resource_name(
    path: &str,
    owners: &mut HashMap<String, String>,
    earlier: &[Arc<Resource>],
) -> Result<String> {
    let name =
        format!("smarter-devices/{}", path.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_"));
    ResourceName::try_from(name.clone())?;
    let owner = owners.entry(name.clone()).or_insert_with(|| path.to_owned());
    ensure!(owner == path, "its name, {name}, collides with that of {owner}");
    ensure!(earlier.iter().all(|resource| resource.name != name), "an earlier entry offers it as {name}");
    Ok(name)
}

/// Names share N by the character with code point N, as smarter-device-manager's released images do.
/// With other ids, a kubelet restart would kill the pods that those images admitted.
#[derive(Debug)]
struct CodePointIds;

impl Conventions for CodePointIds {
    fn unit_id(&self, _: &str, share: Option<u32>) -> String {
        share.and_then(char::from_u32).unwrap_or_default().into()
    }
}
