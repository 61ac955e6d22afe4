//! Intel's GPUs: cards from sysfs, and links from the sidecar's snapshot.

mod links;
mod sysfs;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    label_file,
    topology::{DeviceInfo, Topology},
};

use self::sysfs::{BY_PATH, Gpu};
use super::{Card, Dialect, Function, Held, Pool, Scan, Source, Stamps, sriov::Sriov};
use crate::{
    config::{ByPath, Monitoring, Rule, Unit},
    grant::{Access, Grant},
    host::Host,
};

pub struct Intel {
    rule: Arc<Rule>,
    host: Host,
    snapshot: Topology,
    sriov: Sriov,
}

impl Intel {
    pub fn new(rule: Arc<Rule>, host: Host) -> Self {
        Self { rule, host, snapshot: Topology::default(), sriov: Sriov::default() }
    }

    fn read_snapshot(&mut self, watch: &mut Stamps, scan: &mut Scan) {
        let path = label_file::snapshot_path(&self.host.features_dir, "intel");
        watch.add(&path);
        match path.exists().then(|| Topology::load(&path)) {
            None => self.snapshot = Topology::default(),
            Some(Ok(parsed)) => {
                self.snapshot = parsed.topology;
                scan.warnings.extend(parsed.warnings);
            }
            Some(Err(error)) => scan.warnings.push(format!("{error:#}; the links stay as they were")),
        }
    }

    /// The card as the rule offers it, if it does.
    fn card(&mut self, gpu: &Gpu, scan: &mut Scan) -> Option<Card> {
        let (mut card, id) = (gpu.card.clone(), &gpu.card.device.id);
        let seen = self.snapshot.devices.iter().find(|seen| seen.pci == card.device.pci);
        card.device.model = card.device.model.or_else(|| seen?.model.clone());
        let wants_functions = self.rule.share.sriov.is_some();
        if wants_functions && gpu.is_function || !scan.selects(&self.rule, &card) {
            return None;
        }
        if wants_functions {
            let count = self.sriov.enable(&self.host, &self.rule.share, &card, scan);
            let functions = sysfs::functions(&self.host, gpu).into_iter();
            card.functions = functions
                .map(|vf| Function {
                    id: Cards.id(&vf, None),
                    healthy: true,
                    grant: self.workload_grant(&vf),
                })
                .collect();
            card.grant = Grant::default();
            if card.functions.len() < count as usize {
                let ready = card.functions.len();
                scan.warnings.push(format!("{id}: only {ready} of its {count} VFs have device nodes"));
            }
        } else if gpu.has_functions {
            scan.skipped.push(format!("{id}: it has VFs, which are offered in its place"));
            return None;
        } else {
            card.grant = self.workload_grant(&card);
        }
        Some(card)
    }

    /// Gives the card's device nodes, and the mounts that the rule's `by-path` calls for.
    fn workload_grant(&self, card: &Card) -> Grant {
        let paths = match (self.rule.by_path.unwrap_or_default(), card.device.pci) {
            // Exact names, since a framebuffer's entry starts the same way.
            (ByPath::Single, Some(address)) => {
                ["card", "render"].map(|kind| format!("{BY_PATH}/pci-{address}-{kind}")).into()
            }
            (ByPath::All, _) => vec![BY_PATH.to_owned()],
            (ByPath::None, _) | (ByPath::Single, None) => Vec::new(),
        };
        let mut grant = card.grant.clone();
        for path in paths.iter().filter(|path| self.host.has(path)) {
            grant.mount(path, path, Access::ReadOnly);
        }
        grant
    }
}

impl Source for Intel {
    fn scan(&mut self, watch: &mut Stamps) -> Result<Scan> {
        let mut scan = Scan::default();
        self.read_snapshot(watch, &mut scan);
        let gpus = sysfs::gpus(&self.host, watch, &mut scan);
        let by_tile = self.rule.unit == Some(Unit::Tile);

        let mut pools = BTreeMap::new();
        for gpu in &gpus {
            let Some(card) = self.card(gpu, &mut scan) else { continue };
            let default = format!("gpu.intel.com/{}", gpu.driver);
            let name = self.rule.name_or(&default, &format!("{default}-memory"));
            let pool = pools
                .entry(name.clone())
                .or_insert_with(|| Pool::new(name, if by_tile { &Tiles } else { &Cards }));
            if by_tile { pool.cards.extend(tiles(&card)) } else { pool.cards.push(card) }
        }
        for pool in pools.values_mut() {
            pool.links = links::between(&pool.cards, &self.snapshot, by_tile);
        }
        scan.pools.extend(pools.into_values().chain(monitoring(self.rule.monitoring, &gpus)));
        Ok(scan)
    }
}

fn tiles(card: &Card) -> impl Iterator<Item = Card> {
    let count = card.device.tiles.unwrap_or(1);
    (0..count).map(move |number| {
        let id = format!("{}-tile{number}", card.device.id);
        let memory_mib = card.device.memory_mib.map(|mib| mib / u64::from(count));
        Card { device: DeviceInfo { id, memory_mib, ..card.device.clone() }, number, ..card.clone() }
    })
}

/// Makes one device that opens every card. It claims none, since it is for watching only.
///
/// It never has by-path mounts. Level Zero's Sysman looks a card up in sysfs by the name of the file
/// that it opened, so with those mounts xpumanager would find no card.
fn monitoring(mode: Option<Monitoring>, gpus: &[Gpu]) -> impl Iterator<Item = Pool> {
    let mut grants = BTreeMap::<_, Grant>::new();
    for gpu in gpus {
        let name = match mode {
            Some(Monitoring::Split) => format!("gpu.intel.com/{}_monitoring", gpu.driver),
            Some(Monitoring::Single) => "gpu.intel.com/monitoring".into(),
            Some(Monitoring::Off) | None => break,
        };
        let grant = grants.entry(name).or_default();
        grant.add(&gpu.card.grant);
        grant.add(&gpu.firmware);
    }
    grants.into_iter().map(|(name, grant)| Pool {
        cards: vec![Card::new(DeviceInfo::new("all"), name.clone(), grant)],
        fixed_replicas: Some(1),
        ..Pool::new(name, &Everything)
    })
}

#[derive(Debug)]
struct Cards;

impl Dialect for Cards {
    fn id(&self, card: &Card, share: Option<u32>) -> String {
        format!("{}-{}", card.device.id, share.unwrap_or(0))
    }
}

#[derive(Debug)]
struct Tiles;

impl Dialect for Tiles {
    fn id(&self, tile: &Card, share: Option<u32>) -> String {
        share.map_or_else(|| tile.device.id.clone(), |share| format!("{}-{share}", tile.device.id))
    }

    /// Level Zero numbers the tiles of the cards that the container can open, in PCI order.
    fn complete(&self, held: &Held, grant: &mut Grant) {
        let by_card = held
            .cards
            .iter()
            .sorted_by_key(|tile| (tile.device.pci, tile.number))
            .chunk_by(|tile| tile.device.pci);
        let (mut mask, mut first) = (Vec::new(), 0);
        for (_, tiles) in &by_card {
            let tiles = tiles.collect_vec();
            mask.extend(tiles.iter().map(|tile| first + tile.number));
            first += tiles[0].device.tiles.unwrap_or(1);
        }
        grant.env("ZE_FLAT_DEVICE_HIERARCHY", "FLAT");
        grant.env("ZE_AFFINITY_MASK", mask.iter().join(","));
    }
}

#[derive(Debug)]
struct Everything;

impl Dialect for Everything {
    fn id(&self, card: &Card, _: Option<u32>) -> String {
        card.device.id.clone()
    }
}
