//! Offers AMD's GPUs and their compute partitions, under the names and ids of AMD's own plugin.
//!
//! All of it comes from sysfs. The PCI side needs no rights, and has whole cards and their links. KFD, the driver's
//! compute interface, has the partitions, but shows a GPU only to a process that may open it.

mod card;
mod devices;
mod kfd;
mod labels;
mod partitions;
mod xgmi;

use std::time::Instant;

use anyhow::ensure;
use itertools::Itertools;

pub use self::card::has_carve_out;
use self::kfd::Kfd;
use crate::{
    history::Port,
    model::{Address, MAX_DEVICES, OrderVariables},
    source::{
        prelude::*,
        tracker::{CardTracker, HealthPolicy, RawScan, SilentCard, resources},
    },
};

const DRIVER: &str = "/sys/bus/pci/drivers/amdgpu";

/// The keys of `source: amd`. It has none of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings;

impl Source for Settings {
    const INFO: SourceInfo = SourceInfo {
        name: "amd",
        works_without_keys: true,
        // Releases without this source leave the cards to AMD's plugin, and an upgrade must not take them.
        is_default: false,
        has_cards: true,
        has_tiles: false,
        has_sriov: false,
        partitions: Some(PartitionStrategy::Single),
        limits: &[],
        order: Some(OrderVariables { list: "ROCR_VISIBLE_DEVICES", fixed: &[] }),
    };

    fn read(_: &mut Keys, _: &CommonSettings) -> Option<Self> {
        Some(Self)
    }

    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        Box::new(AmdScanner {
            tracker: CardTracker::new(histories.of(Self::INFO.name), HealthPolicy::default()),
        })
    }
}

struct AmdScanner {
    tracker: CardTracker,
}

impl Scanner for AmdScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        [DRIVER, "/dev/dri"].into_iter().for_each(|path| watch.add(host.resolve(path)));
        let raw = self.query(host, rule);
        let mut found = self.tracker.update(host, rule, raw, Instant::now());
        // A new process would see the same files.
        found.scan.outage.iter_mut().for_each(|outage| outage.needs_restart = false);
        found.cards.retain(|gpu| {
            let device_id = gpu.facts.get(card::DEVICE_ID).map(|id| format!("0x{id}"));
            found.scan.matches_model(rule, &gpu.info, device_id.as_deref())
        });
        found.scan.vendor_labels = labels::of_node_labeller(&found.cards);
        found.scan.unknown_labels.extend(labels::unknown(&found.cards, found.has_unknown_card));
        let name = rule.resource_name("amd.com/gpu", "amd.com/gpu-memory");
        let common_edits = ContainerEdits::of_nodes([devices::KFD]);
        let usual = Resource { common_edits, ..rule.resource(name, &NoVariable) };
        Ok(resources::offer(&Settings, host, rule, usual, found))
    }
}

impl AmdScanner {
    fn query(&self, host: &Host, rule: &CommonSettings) -> Result<RawScan> {
        let driver = host.path(DRIVER);
        let names = list_directory(&driver)?;
        let addresses = names.iter().filter_map(|name| name.parse::<Address>().ok()).sorted().dedup();
        let addresses = addresses.take(MAX_DEVICES).collect_vec();
        ensure!(!addresses.is_empty(), "{DRIVER} lists no card; the amdgpu driver may not be loaded yet");

        let kfd = Kfd::new(host);
        let mut raw = RawScan::default();
        let known = self.tracker.history.update(|known| known.cards.clone());
        for (index, &address) in addresses.iter().enumerate() {
            let directory = driver.join(address.to_string());
            let mut problems = Vec::new();
            let described = card::describe(&directory, address, &kfd, &mut problems).and_then(|mut card| {
                let known = known.get(&card.info.id);
                match partitions::add_to(&mut card, known, &directory, &kfd, rule.partitions, &mut problems) {
                    // The last layout stays in force. A card without one is skipped, since it may not be whole.
                    Err(error) if known.is_some() => problems.push(error),
                    result => result?,
                }
                card.info.model = card.info.model.or_else(|| known?.info.model.clone());
                let ports = xgmi::ports(&driver, &addresses, &card, &kfd);
                card.may_have_links = ports.is_err();
                card.ports = ports.map_err(|error| problems.push(error)).ok().flatten();
                // Ports have no numbers here, so the last answer can stand in for all of them, but not for one.
                let has_last_answer = known.is_some_and(|known| !known.ports.is_empty());
                card.ports.take_if(|ports| has_last_answer && ports.contains(&Port::Unknown));
                Ok(card)
            });
            raw.warnings.extend(problems.iter().map(|error| format!("{address}: {error:#}")));
            match described {
                Ok(card) => raw.cards.push(card),
                Err(error) => {
                    raw.warnings.push(format!("{address} is skipped: {error:#}"));
                    raw.silent.push(SilentCard { index, pci: Some(address) });
                }
            }
        }
        card::name_the_nameless(&mut raw.cards);
        Ok(raw)
    }
}
