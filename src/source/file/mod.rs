//! Offers the devices that a topology file describes.

use std::path::PathBuf;

use crate::{config::ResourceName, model::topology::file::TopologyFile, source::prelude::*};

/// Holds the keys of `source: file`. It needs no other state, so it is its own scanner.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    name: ResourceName,
    file: PathBuf,
}

impl Source for Settings {
    const INFO: SourceInfo = SourceInfo {
        name: "file",
        works_without_keys: false,
        is_default: false,
        has_cards: true,
        has_tiles: false,
        has_sriov: false,
        partitions: None,
        limits: &[LimitName::Hami, LimitName::Split, LimitName::Vcuda, LimitName::Gemini],
    };

    fn read(keys: &mut Keys, rule: &CommonSettings) -> Option<Self> {
        let file: PathBuf = keys.required("file")?;
        Some(Self { name: rule.name.clone()?, file: keys.directory.join(file) })
    }

    fn scanner(&self, _: History) -> Box<dyn Scanner> {
        Box::new(self.clone())
    }

    fn finds_same_devices(&self, other: &Self) -> bool {
        self.file == other.file
    }
}

impl Scanner for Settings {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        watch.add(&self.file);
        let TopologyFile { topology, warnings } = read_topology(&self.file)?;
        // A pipe has no canonical path. A ConfigMap's has a directory such as ..2026_01_02, which is new in each version.
        let file = self.file.canonicalize().unwrap_or_else(|_| self.file.clone());
        let file: PathBuf = file.iter().filter(|name| !name.as_encoded_bytes().starts_with(b"..")).collect();

        let mut scan = Scan { warnings, ..Scan::default() };
        let mut resource = rule.resource(self.name.as_str().into(), &LinkmapVariable);
        resource.links = topology.links;
        let names = CardNames::of_devices(&topology.devices);
        for (mut info, slot) in
            scan.keep_chosen(&rule.cards, topology.devices.into_iter().zip(0..).collect(), &names)
        {
            if !scan.matches_model(rule, &info, None) {
                continue;
            }
            info.reason = (!info.healthy || info.degraded).then(|| "the topology file says so".into());
            let edits = ContainerEdits::of_nodes(&info.paths);
            // The chart shows the plugin only /dev and /sys, so another path may exist though it seems missing.
            let (required_nodes, others): (Vec<_>, Vec<_>) =
                info.paths.iter().cloned().partition(|path| path.starts_with("/dev/"));
            for path in others.iter().filter(|path| !host.has(path)) {
                scan.warnings.push(format!(
                    "{}: {path} seems to be missing, and then its containers cannot start",
                    info.id
                ));
            }
            let card = CardId::InFile { file: file.clone(), id: info.id.clone() };
            resource.devices.push(Device {
                slot: Some(slot),
                required_nodes,
                ..Device::new(info, card, edits)
            });
        }
        scan.resources.push(resource.into());
        Ok(scan)
    }
}
