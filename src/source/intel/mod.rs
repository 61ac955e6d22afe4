//! Offers Intel's GPUs, under the names and ids of Intel's own plugin.
//!
//! Cards come from sysfs. Links come from the snapshot that the sidecar makes from xpumanager's metrics.

mod conventions;
pub mod filter;
mod links;
mod monitoring;
mod sysfs;

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use self::{
    conventions::{CardConventions, TileConventions},
    monitoring::Monitoring,
    sysfs::{BY_PATH, DrmCard},
};
use crate::{
    labels::file,
    model::{PhysicalId, Topology},
    source::{prelude::*, sriov},
};

/// Holds the keys of `source: intel`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    monitoring: Monitoring,
    by_path: ByPath,
}

/// Says what a container gets of /dev/dri/by-path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ByPath {
    /// It gets its own cards' entries, which arrive as device nodes and not as links.
    #[default]
    Single,
    None,
    /// It gets the whole directory, with its links intact.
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
    };

    fn read(keys: &mut Keys, _: &CommonSettings) -> Option<Self> {
        let monitoring = keys.optional("monitoring").unwrap_or_default();
        Some(Self { monitoring, by_path: keys.optional("by-path").unwrap_or_default() })
    }

    fn scanner(&self, _: History) -> Box<dyn Scanner> {
        Box::new(IntelScanner { settings: *self, snapshot: Topology::default(), known: HashMap::new() })
    }
}

struct IntelScanner {
    settings: Settings,
    snapshot: Topology,
    /// Holds each card's facts as last read.
    known: HashMap<PhysicalId, DeviceInfo>,
}

impl Scanner for IntelScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let mut scan = Scan::default();
        self.read_snapshot(host, watch, &mut scan);
        let mut cards = sysfs::cards(host, watch, &mut scan)?;
        let earlier = std::mem::take(&mut self.known);
        for Device { info, physical, .. } in cards.iter_mut().map(|card| &mut card.device) {
            earlier.get(physical).inspect(|earlier| info.fill_gaps(earlier));
            self.known.insert(physical.clone(), info.clone());
        }
        let conventions: &dyn Conventions = if rule.by_tile { &TileConventions } else { &CardConventions };

        let (left_out, warnings) = filter::left_out(host, &rule.cards, &[])?;
        scan.warnings.extend(warnings);
        let is_left_out =
            |device: &Device| device.info.pci.is_some_and(|address| left_out.contains(&address));

        let mut resources = BTreeMap::new();
        for card in &cards {
            if is_left_out(&card.device) {
                scan.leave_out(&card.device.info.id);
                continue;
            }
            let Some(mut device) = self.device(host, rule, card, &mut scan) else { continue };
            device.functions.retain(|function| !is_left_out(function));
            let default = format!("gpu.intel.com/{}", card.driver);
            let name = rule.resource_name(&default, &format!("{default}-memory"));
            let resource = resources.entry(name.clone()).or_insert_with(|| rule.resource(name, conventions));
            if rule.by_tile { resource.devices.extend(tiles(&device)) } else { resource.devices.push(device) }
        }
        for resource in resources.values_mut() {
            resource.links = links::between(&resource.devices, &self.snapshot, rule.by_tile);
            resource.are_links_unknown = self.snapshot.devices.is_empty();
        }
        scan.resources.extend(
            resources.into_values().chain(self.settings.monitoring.resources(&cards, rule)).map(Into::into),
        );
        Ok(scan)
    }
}

impl IntelScanner {
    fn read_snapshot(&mut self, host: &Host, watch: &mut PathWatch, scan: &mut Scan) {
        let path = file::snapshot_path(&host.features_dir, Settings::INFO.name);
        watch.add(&path);
        let is_absent = matches!(path.try_exists(), Ok(false));
        match (!is_absent).then(|| read_topology(&path)) {
            None => self.snapshot = Topology::default(),
            Some(Ok(file)) => {
                self.snapshot = file.topology;
                scan.warnings.extend(file.warnings);
            }
            Some(Err(error)) => scan.warnings.push(format!("{error:#}; the links stay as they were")),
        }
    }

    /// Returns the card as the rule offers it, if it does.
    fn device(&self, host: &Host, rule: &CommonSettings, card: &DrmCard, scan: &mut Scan) -> Option<Device> {
        let (mut device, id) = (card.device.clone(), &card.device.info.id);
        let in_snapshot = self.snapshot.devices.iter().find(|info| info.pci == device.info.pci);
        device.info.model = device.info.model.or_else(|| in_snapshot?.model.clone());
        device.info.degraded = in_snapshot.is_some_and(|info| info.degraded);
        device.info.reason =
            device.info.degraded.then(|| "xpumanager reports a bad port or uncorrectable errors".into());
        let wanted = rule.allocation.functions();
        if wanted.is_some() && card.is_function
            || !scan.matches_model(rule, &device.info, card.pci_device_id.as_deref())
        {
            return None;
        }
        if let Some(wanted) = wanted {
            let count = sriov::count_functions(host, &device.info, wanted, scan);
            let functions = sysfs::functions(host, card, scan).into_iter();
            device.functions = functions.map(|function| self.with_by_path(host, function)).collect();
            let ready = device.functions.len();
            if ready < count as usize {
                scan.warnings.push(format!("{id}: only {ready} of its {count} VFs have device nodes"));
            }
            Some(Device { edits: ContainerEdits::default(), ..device })
        } else if card.has_functions {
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
        for path in paths.iter().filter(|path| host.has(path)) {
            device.edits.add_mount(path, path, Access::ReadOnly);
        }
        device
    }
}

fn tiles(card: &Device) -> impl Iterator<Item = Device> {
    let count = card.info.tiles.unwrap_or(1);
    (0..count).map(move |index| {
        card.part(format!("{}-tile{index}", card.info.id), Part { kind: PartKind::Tile, index, count })
    })
}
