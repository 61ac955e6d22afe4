//! Reading cards and links from a vendor's library, which is loaded at run time.
//!
//! Any of these calls can hang with the driver, so a probe belongs on a thread of its own.

pub mod cambricon;
pub mod nvidia;

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    pci::{self, Address},
    topology::{Device, Link, Topology},
};

pub trait Probe {
    /// Fails only while no card has ever been seen. After that, a silent card is unhealthy.
    fn read(&mut self) -> Result<Inventory>;

    /// A cheap look at whether any card's health has changed since `read`.
    fn has_news(&mut self) -> bool;
}

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub topology: Topology,
    /// For each device, the number in the names of its nodes under /dev.
    pub numbers: Vec<u32>,
    pub warnings: Vec<String>,
    /// Why the driver as a whole gave no answer, which leaves every known card unhealthy.
    pub silence: Option<String>,
}

#[derive(Default)]
struct Look {
    seen: Vec<Sighting>,
    /// How many cards should have answered.
    expected: usize,
    warnings: Vec<String>,
}

/// One card, as it answered just now.
struct Sighting {
    device: Device,
    number: u32,
    /// Where each working port leads.
    ports: Vec<Peer>,
    /// Why it is not healthy.
    fault: Option<String>,
}

#[derive(PartialEq)]
enum Peer {
    Id(String),
    Address(Address),
    Switch,
}

/// Every card seen so far, so that a lost one is reported and not forgotten.
#[derive(Default)]
struct Roster {
    /// With its number, and the most working ports that it has had.
    known: HashMap<String, (Device, u32, usize)>,
}

impl Roster {
    fn update(&mut self, root: &Path, look: Result<Look>) -> Result<Inventory> {
        match look {
            Ok(look) => Ok(self.inventory(root, look)),
            Err(error) if self.known.is_empty() => Err(error),
            Err(error) => {
                let look = Look { warnings: vec![format!("{error:#}")], ..Look::default() };
                Ok(Inventory { silence: Some(format!("{error:#}")), ..self.inventory(root, look) })
            }
        }
    }

    fn inventory(&mut self, root: &Path, Look { seen, expected, mut warnings }: Look) -> Inventory {
        let degraded = seen.len() < expected;
        self.known.values_mut().for_each(|(device, ..)| device.healthy = false);
        for card in &seen {
            let most = self.known.get(&card.device.id).map_or(0, |known| known.2).max(card.ports.len());
            let mut device = Device {
                healthy: card.fault.is_none(),
                degraded: card.ports.len() < most,
                ..card.device.clone()
            };
            if let Some((earlier, ..)) = self.known.get(&device.id) {
                // Pods may require the labels made from these, so a failed query must not change them.
                device.model = device.model.or_else(|| earlier.model.clone());
                device.memory_mib = device.memory_mib.or(earlier.memory_mib);
                device.pci = device.pci.or(earlier.pci);
            }
            place(root, &mut device);
            self.known.insert(device.id.clone(), (device, card.number, most));
        }

        let cards =
            self.known.values().sorted_by_key(|(device, number, _)| (device.pci, *number, &device.id));
        let (devices, numbers): (Vec<_>, Vec<_>) =
            cards.map(|(device, number, _)| (device.clone(), *number)).unzip();
        for device in devices.iter().filter(|device| !device.healthy) {
            let fault =
                seen.iter().find(|card| card.device.id == device.id).and_then(|card| card.fault.as_deref());
            warnings.push(format!("{} is unhealthy: {}", device.id, fault.unwrap_or("it does not answer")));
        }
        Inventory {
            topology: Topology { devices, links: links(&seen), degraded },
            numbers,
            warnings,
            silence: None,
        }
    }
}

fn place(root: &Path, device: &mut Device) {
    if let Some(address) = device.pci {
        let directory = root.join(format!("sys/bus/pci/devices/{address}"));
        device.pcie = pci::ancestors(&directory);
        device.numa = pci::attribute(directory.join("numa_node")).or(device.numa);
    }
}

/// A link is as wide as the narrower of its ends says. A switch links every two of its cards.
fn links(cards: &[Sighting]) -> Vec<Link> {
    let direct = |from: &Sighting, to: &Device| {
        let leads_there = |peer: &&Peer| match peer {
            Peer::Id(id) => *id == to.id,
            Peer::Address(address) => Some(*address) == to.pci,
            Peer::Switch => false,
        };
        from.ports.iter().filter(leads_there).count()
    };
    let switched = |card: &Sighting| card.ports.iter().filter(|peer| **peer == Peer::Switch).count();
    let by_id: BTreeMap<_, _> = cards.iter().map(|card| (&card.device.id, card)).collect();
    let link = |(a, b): (&&Sighting, &&Sighting)| {
        let lanes = direct(a, &b.device).min(direct(b, &a.device)) + switched(a).min(switched(b));
        (lanes > 0).then(|| Link::new(&a.device.id, &b.device.id, lanes as u32))
    };
    by_id.values().tuple_combinations().filter_map(link).collect()
}

/// An id goes into environment variables, file names and comma-joined lists.
fn check_id(id: String) -> Result<String> {
    let is_plain = id.len() > "GPU-".len() && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    anyhow::ensure!(is_plain, "its UUID {id:?} is not usable");
    Ok(id)
}
