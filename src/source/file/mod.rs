//! Offers the devices that a topology file describes.

use std::path::PathBuf;

use crate::{
    settings::ResourceName,
    source::prelude::*,
    topology::{Topology, file::TopologyFile},
};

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
        let TopologyFile { topology, warnings } = Topology::load(&self.file)?;
        // A pipe has no canonical path.
        let file = self.file.canonicalize().unwrap_or_else(|_| self.file.clone());

        let mut scan = Scan { warnings, ..Scan::default() };
        let mut resource = Resource::new(self.name.as_str().into(), rule, &LinkmapVariable);
        resource.links = topology.links;
        for (info, slot) in topology.devices.into_iter().zip(0..) {
            if !scan.matches_model(rule, &info, None) {
                continue;
            }
            let edits = ContainerEdits::of_nodes(&info.paths);
            for node in edits.host_nodes().filter(|node| !host.has(node)) {
                scan.warnings.push(format!("{}: {node} is missing, so its containers cannot start", info.id));
            }
            let card = CardId::InFile { file: file.clone(), id: info.id.clone() };
            resource.devices.push(Device { slot: Some(slot), ..Device::new(info, card, edits) });
        }
        scan.resources.push(resource);
        Ok(scan)
    }
}
