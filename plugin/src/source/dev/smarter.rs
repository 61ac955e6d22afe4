//! smarter-device-manager's meaning of a config: one resource for each matched path.

use std::collections::HashMap;

use anyhow::Result;
use linkmap::topology::DeviceInfo;

use super::walk;
use crate::{
    config::{Name, smarter::List},
    grant::Grant,
    host::{Host, names_in, numbered},
    source::{Card, Dialect, Pool, Scan, Source, Stamps, nvidia},
};

const JETSON: &str = "nvidia-gpu";
/// Each takes a socket and two connections.
const MAX_RESOURCES: usize = 256;

pub struct Smarter {
    list: List,
    host: Host,
    /// A name stays with the first path that had it, even while that is unplugged.
    owners: HashMap<String, String>,
}

impl Smarter {
    pub fn new(list: List, host: Host) -> Self {
        Self { list, host, owners: HashMap::new() }
    }

    fn jetson_gpus(&self, watch: &mut Stamps) -> Vec<Card> {
        let directory = self.host.path("sys/devices");
        watch.add(&directory);
        let gpu = |number| {
            let mut grant = if self.host.pass_device_specs {
                nvidia::control_nodes(&self.host)
            } else {
                Grant::default()
            };
            grant.env("NVIDIA_VISIBLE_DEVICES", number);
            Card::new(DeviceInfo::new(format!("{JETSON}{number}")), format!("gpu.{number}"), grant)
        };
        names_in(directory).iter().filter_map(|name| numbered(name, "gpu.")).map(gpu).collect()
    }
}

impl Source for Smarter {
    fn scan(&mut self, watch: &mut Stamps) -> Result<Scan> {
        let mut scan = Scan { warnings: self.list.warnings.clone(), ..Scan::default() };
        let is_match = |name: &str| self.list.entries.iter().any(|entry| entry.pattern.0.is_match(name));
        let paths = walk::matches(&self.host, is_match, watch, &mut scan);

        let mut targets = HashMap::new();
        for entry in &self.list.entries {
            let pattern = &entry.pattern.0;
            let cards = if pattern.as_str() == JETSON {
                self.jetson_gpus(watch)
            } else {
                let matched = paths.iter().filter(|path| pattern.is_match(&path.name)).inspect(|path| {
                    let first = *targets.entry(&path.target).or_insert(&path.name);
                    if *first != path.name {
                        scan.warnings.push(format!(
                            "{first} and {} are one node, so two pods can hold it at once",
                            path.name
                        ));
                    }
                });
                matched.map(|path| super::card(&path.name, path.name.clone())).collect()
            };
            if cards.is_empty() {
                scan.warnings.push(format!("{:?} matches nothing", pattern.as_str()));
            }
            for card in cards {
                let path = card.device.id.clone();
                match resource_name(&path, &mut self.owners, &scan.pools) {
                    Ok(name) => scan.pools.push(Pool {
                        cards: vec![card],
                        fixed_replicas: Some(entry.count),
                        ..Pool::new(name, &CodePoints)
                    }),
                    Err(error) => {
                        scan.warnings.push(format!("{path} is skipped for {:?}: {error}", pattern.as_str()))
                    }
                }
            }
        }
        Ok(scan)
    }
}

fn resource_name(path: &str, owners: &mut HashMap<String, String>, pools: &[Pool]) -> Result<String> {
    let name =
        format!("smarter-devices/{}", path.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_"));
    Name::try_from(name.clone())?;
    anyhow::ensure!(pools.len() < MAX_RESOURCES, "over the limit of {MAX_RESOURCES} resources");
    let owner = owners.entry(name.clone()).or_insert_with(|| path.to_owned());
    anyhow::ensure!(owner == path, "its name, {name}, collides with that of {owner}");
    anyhow::ensure!(pools.iter().all(|pool| pool.name != name), "an earlier entry offers it as {name}");
    Ok(name)
}

/// The ids of its released images. With others, a kubelet restart kills the pods that they admitted.
#[derive(Debug)]
struct CodePoints;

impl Dialect for CodePoints {
    fn id(&self, _: &Card, share: Option<u32>) -> String {
        char::from_u32(share.unwrap_or(0)).unwrap_or(char::REPLACEMENT_CHARACTER).into()
    }
}
