//! Offers the devices that a topology file describes.

use std::{collections::HashSet, path::PathBuf};

use crate::{
    config::ResourceName,
    model::topology::file::TopologyFile,
    source::{pci::PciReader, prelude::*},
};

/// The keys of `source: file`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    name: ResourceName,
    pub file: PathBuf,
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
        order: None,
    };

    fn read(keys: &mut Keys, rule: &CommonSettings) -> Option<Self> {
        let file: PathBuf = keys.required("file")?;
        Some(Self { name: rule.name.clone()?, file: keys.directory.join(file) })
    }

    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        // Two files may use the same ids, so each has a history of its own.
        let digest = sha1_smol::Sha1::from(self.file.as_os_str().as_encoded_bytes()).digest().to_string();
        Box::new(FileScanner {
            settings: self.clone(),
            history: histories.of(&format!("file-{digest:.12}")),
            pci: PciReader::default(),
        })
    }

    fn finds_same_devices(&self, other: &Self) -> bool {
        self.file == other.file
    }
}

struct FileScanner {
    settings: Settings,
    history: History,
    pci: PciReader,
}

impl Scanner for FileScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let Settings { name, file } = &self.settings;
        watch.add(file);
        let TopologyFile { mut topology, warnings } = read_topology(file)?;
        // A pipe has no canonical path. A ConfigMap's has a directory such as ..2026_01_02, which is new in each version.
        let file = file.canonicalize().unwrap_or_else(|_| file.clone());
        let file: PathBuf = file.iter().filter(|name| !name.as_encoded_bytes().starts_with(b"..")).collect();

        let mut scan = Scan { warnings, ..Scan::default() };
        let mut resource = rule.resource(name.as_str().into(), &LinkmapVariable);
        resource.links = topology.links;
        // The file says which devices there are and how they stand, so only their links are remembered.
        let ids: HashSet<_> = topology.devices.iter().map(|device| device.id.as_str()).collect();
        let widest = self.history.update(|known| {
            known.note_links(&resource.links, |id| ids.contains(id));
            known.cards.retain(|id, _| ids.contains(id.as_str()));
            ids.iter().filter(|_| !resource.links.is_empty()).for_each(|id| _ = known.card(id));
            known.widest_links.clone()
        });
        resource.set_widest_links(widest);
        for info in &mut topology.devices {
            let reason = info.reason.take().unwrap_or_else(|| "the topology file says so".into());
            info.reason = (!info.healthy || info.degraded).then_some(reason);
        }
        self.pci.check(host, &self.history, &mut topology.devices, rule.rdma);
        scan.warnings.extend(self.history.warnings());
        let names = CardNames::of_devices(&topology.devices);
        for (info, slot) in
            scan.keep_chosen(&rule.cards, topology.devices.into_iter().zip(0..).collect(), &names)
        {
            if !scan.matches_model(rule, &info, None) {
                continue;
            }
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
            let device = Device::new(info, card, edits);
            resource.devices.push(Device { slot: Some(slot), required_nodes, ..device });
        }
        scan.resources.push(resource.into());
        Ok(scan)
    }
}
