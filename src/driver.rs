//! Turns what a vendor's library answers into cards and links, for the sources that load one.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use itertools::Itertools;

use crate::{
    pci::{self, Address},
    scan::DriverOutage,
    source::prelude::*,
};

/// A driver that is known to be there is given this long to answer. It is less than half of the
/// default expiry, so that a restarted sidecar can renew the labels before they lapse.
pub const LONGEST_OUTAGE: Duration = Duration::from_secs(120);

/// Holds what the library answered just now.
#[derive(Default)]
pub struct RawScan {
    pub cards: Vec<RawDevice>,
    /// Counts the cards that should have answered.
    pub expected: usize,
    pub warnings: Vec<String>,
    pub skipped: Vec<String>,
}

/// Describes one card as the library does.
#[derive(Clone)]
pub struct RawDevice {
    pub info: DeviceInfo,
    /// Holds the number in the names of its nodes under /dev.
    pub node_number: u32,
    pub ports: Vec<Port>,
    /// Says why it is not healthy.
    pub fault: Option<String>,
}

/// Holds every card that has been seen so far. One that does not answer now is unhealthy.
pub struct DriverScan {
    pub cards: Vec<RawDevice>,
    pub links: Vec<Link>,
    /// Holds the warnings and the outage, and no resources yet.
    pub scan: Scan,
}

/// Says where a port leads.
#[derive(Clone, PartialEq)]
pub enum Port {
    Id(String),
    Address(Address),
    Switch,
    Nowhere,
    /// The query failed, which says nothing about the link.
    Unknown,
}

/// Remembers every card seen so far, so that a lost one is reported and not forgotten.
#[derive(Default)]
pub struct KnownDevices {
    known: HashMap<String, Known>,
    failing_since: Option<Instant>,
}

struct Known {
    last: RawDevice,
    /// Counts the most working ports that it has had.
    most_ports: usize,
}

impl KnownDevices {
    pub fn contains(&self, id: &str) -> bool {
        self.known.contains_key(id)
    }

    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.known.values().filter_map(|known| known.last.info.pci)
    }

    /// Forgets a card that is no longer meant to be offered.
    pub fn forget(&mut self, id: &str) {
        self.known.remove(id);
    }

    /// Takes in the library's answer, or its failure, and returns all that is known.
    pub fn update(&mut self, host: &Host, raw: Result<RawScan>, now: Instant) -> DriverScan {
        let cause = match raw {
            Ok(raw) if self.known.is_empty() && raw.cards.is_empty() && raw.expected > 0 => {
                format!("no card answers: {}", raw.warnings.join("; "))
            }
            Ok(raw) => {
                self.failing_since = None;
                return self.merge(host, raw);
            }
            Err(error) => format!("{error:#}"),
        };
        let duration = now - *self.failing_since.get_or_insert(now);
        let needs_restart = !self.known.is_empty() && duration >= LONGEST_OUTAGE;
        let mut result = self.merge(host, RawScan::default());
        result.scan.outage = Some(DriverOutage { cause, needs_restart });
        result
    }

    fn merge(
        &mut self,
        host: &Host,
        RawScan { cards: mut answering, expected, mut warnings, skipped }: RawScan,
    ) -> DriverScan {
        self.known.values_mut().for_each(|known| known.last.info.healthy = false);
        for card in &mut answering {
            let known = self.known.get(&card.info.id);
            if let Some(known) = known {
                card.fill_gaps(&known.last);
            }
            let working =
                card.ports.iter().filter(|port| !matches!(port, Port::Nowhere | Port::Unknown)).count();
            let most_ports = known.map_or(0, |known| known.most_ports).max(working);
            (card.info.healthy, card.info.degraded) = (card.fault.is_none(), working < most_ports);
            add_pci_position(host, &mut card.info);
            self.known.insert(card.info.id.clone(), Known { last: card.clone(), most_ports });
        }

        let cards = self.known.values().map(|known| &known.last);
        let cards = cards
            .sorted_by_key(|card| (card.info.pci, card.node_number, &card.info.id))
            .cloned()
            .collect_vec();
        for DeviceInfo { id, .. } in cards.iter().map(|card| &card.info).filter(|info| !info.healthy) {
            let fault =
                answering.iter().find(|card| card.info.id == *id).and_then(|card| card.fault.as_deref());
            warnings.push(format!("{id} is unhealthy: {}", fault.unwrap_or("it does not answer")));
        }
        let scan = Scan { warnings, skipped, degraded: answering.len() < expected, ..Scan::default() };
        DriverScan { cards, links: links(&answering), scan }
    }
}

impl RawDevice {
    /// Keeps the earlier answer to each query that failed now, since a failed query must not change a label.
    fn fill_gaps(&mut self, earlier: &Self) {
        let info = &mut self.info;
        info.model = info.model.take().or_else(|| earlier.info.model.clone());
        info.memory_mib = info.memory_mib.or(earlier.info.memory_mib);
        info.pci = info.pci.or(earlier.info.pci);
        for (port, earlier) in
            self.ports.iter_mut().zip(&earlier.ports).filter(|(port, _)| **port == Port::Unknown)
        {
            port.clone_from(earlier);
        }
    }
}

fn add_pci_position(host: &Host, info: &mut DeviceInfo) {
    if let Some(address) = info.pci {
        let directory = host.path(&format!("sys/bus/pci/devices/{address}"));
        info.pcie = pci::ancestors(&directory);
        info.numa = pci::attribute(directory.join("numa_node")).or(info.numa);
    }
}

/// Finds the links between cards. A link is as wide as the narrower of its ends says, and a switch
/// links every two of its cards.
fn links(cards: &[RawDevice]) -> Vec<Link> {
    let direct = |from: &RawDevice, to: &DeviceInfo| {
        let leads_there = |port: &&Port| match port {
            Port::Id(id) => *id == to.id,
            Port::Address(address) => Some(*address) == to.pci,
            _ => false,
        };
        from.ports.iter().filter(leads_there).count()
    };
    let switched = |card: &RawDevice| card.ports.iter().filter(|port| **port == Port::Switch).count();
    let by_id: BTreeMap<_, _> = cards.iter().map(|card| (&card.info.id, card)).collect();
    let link = |(a, b): (&&RawDevice, &&RawDevice)| {
        let lanes = direct(a, &b.info).min(direct(b, &a.info)) + switched(a).min(switched(b));
        (lanes > 0).then(|| Link::new(&a.info.id, &b.info.id, lanes as u32))
    };
    by_id.values().tuple_combinations().filter_map(link).collect()
}

/// Accepts only an id that is safe in environment variables, file names and comma-joined lists.
pub fn check_id(id: String) -> Result<String> {
    let is_plain = id.len() > "GPU-".len() && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    anyhow::ensure!(is_plain, "its UUID {id:?} is not usable");
    Ok(id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_long_silence_after_cards_were_seen_calls_for_a_restart() {
        let (mut known, start) = (KnownDevices::default(), Instant::now());
        let card =
            RawDevice { info: DeviceInfo::new("GPU-0"), node_number: 0, ports: Vec::new(), fault: None };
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
            let raw =
                answers.then(|| RawScan { cards: vec![card.clone()], expected: 1, ..RawScan::default() });
            let raw = raw.ok_or(anyhow::anyhow!("down"));
            let result =
                known.update(&Host::new("/".as_ref()).unwrap(), raw, start + Duration::from_secs(seconds));
            assert_eq!(
                result.scan.outage.map(|outage| outage.needs_restart),
                needs_restart,
                "at {seconds} s"
            );
        }
    }
}
