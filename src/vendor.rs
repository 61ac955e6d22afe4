//! Reading cards and links from a vendor's library, which is loaded at run time.
//!
//! Any of these calls can hang with the driver, so a probe belongs on a thread of its own.

pub mod cambricon;
pub mod nvidia;

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;

use crate::{
    pci::{self, Address},
    topology::{DeviceInfo, Link, Topology},
};

/// A driver that is known to be there is given this long to answer. It is less than half of the
/// default expiry, so that a restarted sidecar can renew the labels before they lapse.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

pub trait Probe {
    /// Lists every card that has been seen so far. One that does not answer now is unhealthy.
    fn read(&mut self) -> Inventory;

    /// A cheap look at whether any card's health has changed since `read`.
    fn has_news(&mut self) -> bool;
}

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub topology: Topology,
    /// For each device, the number in the names of its nodes under /dev.
    pub numbers: Vec<u32>,
    pub warnings: Vec<String>,
    /// Cards that are left out as a matter of course, each with its reason.
    pub skipped: Vec<String>,
    /// Set if the driver as a whole gave no answer, which leaves every known card unhealthy.
    pub outage: Option<DriverOutage>,
}

/// Says why a vendor's driver gives no answer.
#[derive(Clone, Debug, PartialEq)]
pub struct DriverOutage {
    pub cause: String,
    /// Whether only a new process can be expected to work. A container keeps the library version
    /// that it was created with, and `systemctl daemon-reload` can revoke its access to devices.
    pub needs_restart: bool,
}

/// Gives the error with which a program exits in order to be restarted.
pub fn restart_error(cause: &str) -> anyhow::Error {
    anyhow::anyhow!("{cause}; exiting, so that a restart brings a fresh library and access to the cards")
}

#[derive(Default)]
struct Look {
    seen: Vec<Sighting>,
    /// How many cards should have answered.
    expected: usize,
    warnings: Vec<String>,
    skipped: Vec<String>,
}

/// One card, as it answered just now.
#[derive(Clone)]
struct Sighting {
    device: DeviceInfo,
    number: u32,
    ports: Vec<Port>,
    /// Why it is not healthy.
    fault: Option<String>,
}

/// Where a port leads.
#[derive(Clone, PartialEq)]
enum Port {
    Id(String),
    Address(Address),
    Switch,
    Nowhere,
    /// The query failed, which says nothing about the link.
    Unknown,
}

/// Every card seen so far, so that a lost one is reported and not forgotten.
#[derive(Default)]
struct Roster {
    known: HashMap<String, Known>,
    silent_since: Option<Instant>,
}

struct Known {
    last: Sighting,
    /// The most working ports that it has had.
    most_ports: usize,
}

impl Roster {
    fn update(&mut self, root: &Path, look: Result<Look>, now: Instant) -> Inventory {
        let cause = match look {
            Ok(look) if self.known.is_empty() && look.seen.is_empty() && look.expected > 0 => {
                format!("no card answers: {}", look.warnings.join("; "))
            }
            Ok(look) => {
                self.silent_since = None;
                return self.inventory(root, look);
            }
            Err(error) => format!("{error:#}"),
        };
        let silence = now - *self.silent_since.get_or_insert(now);
        let needs_restart = !self.known.is_empty() && silence >= LONGEST_SILENCE;
        Inventory {
            outage: Some(DriverOutage { cause, needs_restart }),
            ..self.inventory(root, Look::default())
        }
    }

    fn inventory(
        &mut self,
        root: &Path,
        Look { mut seen, expected, mut warnings, skipped }: Look,
    ) -> Inventory {
        let degraded = seen.len() < expected;
        self.known.values_mut().for_each(|known| known.last.device.healthy = false);
        for card in &mut seen {
            let known = self.known.get(&card.device.id);
            if let Some(known) = known {
                card.fill_gaps(&known.last);
            }
            let working =
                card.ports.iter().filter(|port| !matches!(port, Port::Nowhere | Port::Unknown)).count();
            let most_ports = known.map_or(0, |known| known.most_ports).max(working);
            (card.device.healthy, card.device.degraded) = (card.fault.is_none(), working < most_ports);
            place(root, &mut card.device);
            self.known.insert(card.device.id.clone(), Known { last: card.clone(), most_ports });
        }

        let cards = self
            .known
            .values()
            .map(|known| &known.last)
            .sorted_by_key(|card| (card.device.pci, card.number, &card.device.id));
        let (devices, numbers): (Vec<_>, Vec<_>) =
            cards.map(|card| (card.device.clone(), card.number)).unzip();
        for device in devices.iter().filter(|device| !device.healthy) {
            let fault =
                seen.iter().find(|card| card.device.id == device.id).and_then(|card| card.fault.as_deref());
            warnings.push(format!("{} is unhealthy: {}", device.id, fault.unwrap_or("it does not answer")));
        }
        Inventory {
            topology: Topology { devices, links: links(&seen), degraded },
            numbers,
            warnings,
            skipped,
            outage: None,
        }
    }
}

impl Sighting {
    /// A failed query must not change a label.
    fn fill_gaps(&mut self, earlier: &Self) {
        let device = &mut self.device;
        device.model = device.model.take().or_else(|| earlier.device.model.clone());
        device.memory_mib = device.memory_mib.or(earlier.device.memory_mib);
        device.pci = device.pci.or(earlier.device.pci);
        for (port, earlier) in
            self.ports.iter_mut().zip(&earlier.ports).filter(|(port, _)| **port == Port::Unknown)
        {
            port.clone_from(earlier);
        }
    }
}

fn place(root: &Path, device: &mut DeviceInfo) {
    if let Some(address) = device.pci {
        let directory = root.join(format!("sys/bus/pci/devices/{address}"));
        device.pcie = pci::ancestors(&directory);
        device.numa = pci::attribute(directory.join("numa_node")).or(device.numa);
    }
}

/// A link is as wide as the narrower of its ends says. A switch links every two of its cards.
fn links(cards: &[Sighting]) -> Vec<Link> {
    let direct = |from: &Sighting, to: &DeviceInfo| {
        let leads_there = |port: &&Port| match port {
            Port::Id(id) => *id == to.id,
            Port::Address(address) => Some(*address) == to.pci,
            _ => false,
        };
        from.ports.iter().filter(leads_there).count()
    };
    let switched = |card: &Sighting| card.ports.iter().filter(|port| **port == Port::Switch).count();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_long_silence_after_cards_were_seen_calls_for_a_restart() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        let card = Sighting { device: DeviceInfo::new("GPU-0"), number: 0, ports: Vec::new(), fault: None };
        for (seconds, answers, needs_restart) in [
            (0, false, Some(false)),
            (1000, false, Some(false)),
            (1001, true, None),
            (1002, false, Some(false)),
            (1121, false, Some(false)),
            (1122, true, None),
            (1123, false, Some(false)),
            (1242, false, Some(false)),
            (1243, false, Some(true)),
        ] {
            let look = answers.then(|| Look { seen: vec![card.clone()], expected: 1, ..Look::default() });
            let look = look.ok_or(anyhow::anyhow!("down"));
            let inventory = roster.update(Path::new("/"), look, start + Duration::from_secs(seconds));
            assert_eq!(inventory.outage.map(|outage| outage.needs_restart), needs_restart, "at {seconds} s");
        }
    }
}
