//! Offers Intel's GPUs, under the names and ids of Intel's own plugin.
//!
//! Cards come from sysfs. Links come from the snapshot that the sidecar makes from xpumanager's metrics.

mod conventions;
pub mod filter;
mod history;
mod links;
mod monitoring;
mod sysfs;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use self::monitoring::is_monitoring_resource;
use self::{
    conventions::{CardConventions, TileConventions},
    monitoring::Monitoring,
    sysfs::{BY_PATH, DrmCard},
};
use crate::{
    history::Snapshot,
    model::Topology,
    source::{pci::PciReader, prelude::*, sriov},
};

/// The keys of `source: intel`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    monitoring: Monitoring,
    by_path: ByPath,
}

/// Says what a container gets of /dev/dri/by-path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ByPath {
    /// It gets its own cards' entries, which arrive as device nodes and not as links.
    Single,
    None,
    /// It gets the whole directory, with its links intact. Only then do both oneCCL and Level Zero's Sysman work.
    #[default]
    All,
}

impl Source for Settings {
    const INFO: SourceInfo = SourceInfo {
        name: "intel",
        works_without_keys: true,
        is_default: true,
        has_cards: true,
        has_tiles: true,
        has_sriov: true,
        partitions: None,
        limits: &[],
        order: None,
    };

    fn read(keys: &mut Keys, rule: &CommonSettings) -> Option<Self> {
        let monitoring = keys.optional("monitoring").unwrap_or_default();
        let message = "`monitoring` does not go with `api: none`; let Intel's plugin offer that resource";
        keys.check(monitoring == Monitoring::Off || !rule.allocation.is_followed(), "monitoring", message);
        Some(Self { monitoring, by_path: keys.optional("by-path").unwrap_or_default() })
    }

    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        Box::new(IntelScanner {
            settings: *self,
            history: histories.of(Self::INFO.name),
            pci: PciReader::default(),
        })
    }
}

struct IntelScanner {
    settings: Settings,
    history: History,
    pci: PciReader,
}

impl Scanner for IntelScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let mut scan = Scan { lists_gone_devices: true, ..Scan::default() };
        // This comes first, so that a snapshot of the last boot cannot pass for one that has just replaced it.
        let is_of_this_boot = self.history.snapshot.is_of_this_boot(Settings::INFO.name);
        let snapshot = self.read_snapshot(watch, &mut scan)?;
        let mut present = sysfs::cards(host, watch, &mut scan)?;
        let links = links::by_address(&snapshot);
        let around = self.pci.read(host, present.iter().map(|card| (&card.device.info, None)), rule.rdma);
        let (cards, widest) = self.history.update(|known| {
            history::record(known, &mut present, &snapshot, is_of_this_boot);
            around.record(known);
            (history::describe(known, present, rule.rdma), known.widest_links.clone())
        });
        let conventions: &dyn Conventions = if rule.by_tile { &TileConventions } else { &CardConventions };

        let (left_out, warnings) = filter::left_out(host, &self.history, &rule.cards, &[])?;
        scan.warnings.extend(warnings.into_iter().chain(self.history.warnings()));
        let is_left_out =
            |device: &Device| device.info.pci.is_some_and(|address| left_out.contains(&address));

        let mut resources = BTreeMap::new();
        for card in &cards {
            if is_left_out(&card.device) {
                scan.leave_out(&card.device.info.id);
                continue;
            }
            let Some(mut device) = self.device(host, rule, card, &cards, &mut scan) else { continue };
            scan.warnings.extend(device.info.degradation_warning());
            device.functions.retain(|function| !is_left_out(function));
            let default = format!("gpu.intel.com/{}", card.driver);
            let name = rule.resource_name(&default, &format!("{default}-memory"));
            let named_by = if rule.name.is_some() { NamedBy::Rule } else { NamedBy::Driver };
            let resource = resources
                .entry(name.clone())
                .or_insert_with(|| Resource { named_by, ..rule.resource(name, conventions) });
            if rule.by_tile { resource.devices.extend(tiles(&device)) } else { resource.devices.push(device) }
        }
        for resource in resources.values_mut() {
            resource.links = links::between(&resource.devices, &links, rule.by_tile);
            // Without a reading, the absence of links says nothing.
            if is_of_this_boot && !snapshot.devices.is_empty() {
                resource.set_widest_links(links::between(&resource.devices, &widest, rule.by_tile));
            }
        }
        let monitoring = self.settings.monitoring.resources(&cards, rule);
        scan.resources.extend(resources.into_values().chain(monitoring).map(Into::into));
        Ok(scan)
    }
}

impl IntelScanner {
    /// Returns the sidecar's last reading that this process has seen, or else an empty one.
    fn read_snapshot(&self, watch: &mut PathWatch, scan: &mut Scan) -> Result<Topology> {
        let store = &self.history.snapshot;
        let path = store.path(Settings::INFO.name);
        watch.add(&path);
        store.refresh();
        let Some(file) = store.contents().records.values().next().map(Snapshot::parse).transpose()? else {
            return Ok(Topology::default());
        };
        scan.warnings.extend(file.warnings.iter().map(|warning| format!("{}: {warning}", path.display())));
        Ok(file.topology)
    }

    /// Returns the card as the rule offers it, if it does.
    fn device(
        &self,
        host: &Host,
        rule: &CommonSettings,
        card: &DrmCard,
        all: &[DrmCard],
        scan: &mut Scan,
    ) -> Option<Device> {
        let mut device = card.device.clone();
        let id = &card.device.info.id;
        let wanted = rule.allocation.functions();
        if wanted.is_some() && card.is_function()
            || !scan.matches_model(rule, &device.info, card.pci_device_id.as_deref())
        {
            return None;
        }
        if let Some(wanted) = wanted {
            if !device.is_gone {
                let count = sriov::count_functions(host, &device.info, wanted, scan);
                let functions = sysfs::functions(host, card, scan).into_iter();
                device.functions = functions.map(|function| self.with_by_path(host, function)).collect();
                let ready = device.functions.len();
                if ready < count as usize {
                    scan.warnings.push(format!("{id}: only {ready} of its {count} VFs have device nodes"));
                }
            }
            let lost = all.iter().filter(|other| other.device.is_gone && other.is_function());
            let lost = lost.filter(|function| function.device.physical.card == card.device.physical.card);
            device.functions.extend(lost.map(|function| function.device.clone()));
            Some(Device { edits: ContainerEdits::default(), ..device })
        } else if card.functions > 0 {
            scan.skipped.push(format!("{id}: it has VFs, which are offered in its place"));
            None
        } else {
            Some(self.with_by_path(host, device))
        }
    }

    /// Adds the mounts that the key `by-path` calls for.
    fn with_by_path(&self, host: &Host, mut device: Device) -> Device {
        let paths = match (self.settings.by_path, device.info.pci) {
            // Exact names, since a framebuffer's entry starts the same way.
            (ByPath::Single, Some(address)) => {
                ["card", "render"].map(|kind| format!("{BY_PATH}/pci-{address}-{kind}")).into()
            }
            (ByPath::All, _) => vec![BY_PATH.to_owned()],
            (ByPath::None, _) | (ByPath::Single, None) => Vec::new(),
        };
        for path in paths.iter().filter(|path| !device.is_gone && host.has(path)) {
            device.edits.add_mount(path, path, Access::ReadOnly);
        }
        device
    }
}

fn tiles(card: &Device) -> impl Iterator<Item = Device> {
    let count = card.info.tiles.unwrap_or(1);
    (0..count).map(move |index| {
        let mut tile =
            card.part(format!("{}-tile{index}", card.info.id), Part { kind: PartKind::Tile, index, count });
        tile.info.tile_of = (count > 1).then(|| card.info.id.clone());
        tile
    })
}
