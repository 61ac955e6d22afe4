//! Turns what a vendor's driver answers, through a library or sysfs, into cards and links that outlast a failed query.

mod answers;
mod fabric;
mod health;
mod links;
mod order;
mod port_errors;
mod record;
pub mod resources;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;

use self::{answers::Answers, order::LibraryOrder, record::record};
pub use self::{
    health::HealthPolicy,
    port_errors::{PORT_ERROR_PERIOD, PortErrors},
};
use crate::{
    config::CommonSettings,
    history::{
        BootTime, Finding, History, KnownCard, KnownCards, KnownPartition, LANES, LOST, Port, Registration,
        boot_time, dated, rewiring_hint,
    },
    host::{Host, pcie, sysfs},
    labels::facts,
    model::{Address, DeviceInfo, Link, PartitionStrategy},
    source::{
        pci::{self, DriverWidth, PciReader},
        scan::{DriverOutage, Scan},
    },
};

/// A driver that is known to be there is given this long to answer. It is less than half of the
/// default expiry, so that a restarted sidecar can renew the labels before they lapse.
pub const LONGEST_OUTAGE: Duration = Duration::from_secs(120);

/// What the library answered just now.
#[derive(Default)]
pub struct RawScan {
    pub cards: Vec<RawDevice>,
    pub silent: Vec<SilentCard>,
    pub warnings: Vec<String>,
}

/// Describes a card that the library counts, and that does not answer.
#[derive(Clone, Copy)]
pub struct SilentCard {
    /// Its place in the library's list.
    pub index: usize,
    pub pci: Option<Address>,
}

/// Describes one card as the library does. What a failed query would have said is left out.
pub struct RawDevice {
    pub info: DeviceInfo,
    /// The number in the names of its nodes under /dev.
    pub node_number: Option<u32>,
    pub ports: Option<Vec<Port>>,
    /// Is true if it may have more links than its ports show, as while it registers with a fabric.
    pub may_have_links: bool,
    /// Has the error counters of its ports, if they were read this time.
    pub port_errors: Vec<PortErrors>,
    pub pcie: Option<DriverWidth>,
    /// Says how it stands with a fabric manager, or that it needs none.
    pub fabric: Option<Option<Registration>>,
    pub checks: Checks,
    /// Lists the queries of the source's own that were answered, each by its name and with its value, if any.
    pub facts: Vec<(&'static str, Option<String>)>,
    pub partitions: Option<Vec<KnownPartition>>,
    /// Names the right without which this program cannot list the card's partitions, and how to grant it.
    pub missing_right: Option<String>,
}

impl RawDevice {
    /// Describes a card of which no other query has been answered.
    pub fn new(info: DeviceInfo) -> Self {
        let (node_number, ports, may_have_links, fabric) = Default::default();
        let (checks, facts, partitions, missing_right) = Default::default();
        let (port_errors, pcie) = Default::default();
        Self {
            info,
            node_number,
            ports,
            port_errors,
            pcie,
            may_have_links,
            fabric,
            checks,
            facts,
            partitions,
            missing_right,
        }
    }

    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.iter().find(|(fact, _)| *fact == name)?.1.as_deref()
    }
}

/// Lists the checks that were answered, each by its name and with what it found, if anything.
pub type Checks = Vec<(String, Option<Finding>)>;

/// Every card that has been seen since the boot. One that does not answer now is unhealthy.
pub struct DriverScan {
    pub cards: Vec<DriverCard>,
    pub links: Vec<Link>,
    pub widest_links: Vec<Link>,
    /// Is true if the driver counts a card that has never answered.
    pub has_unknown_card: bool,
    /// The warnings and the outage, and no resources yet.
    pub scan: Scan,
}

/// Describes one card by all that is known of it.
pub struct DriverCard {
    pub info: DeviceInfo,
    /// The number in the names of its nodes, if that is known.
    pub node_number: Option<u32>,
    pub facts: BTreeMap<String, String>,
    /// Names the facts and checks that the last scan had an answer for, which may have been that it has none.
    pub answered: Vec<String>,
    /// Is true if it is set up for partitions, and they could not be listed.
    pub has_unknown_partitions: bool,
    pub is_lost: bool,
    /// Lists its partitions, each with its health, unless it is whole.
    pub partitions: Option<Vec<(KnownPartition, DeviceInfo)>>,
    pub missing_right: Option<String>,
}

/// Combines the library's answers with the source's history.
#[derive(Default)]
pub struct CardTracker {
    pub history: History,
    pub policy: HealthPolicy,
    failing_since: Option<Instant>,
    /// Gives the same time in the form that a reason needs.
    outage_began: Option<BootTime>,
    order: LibraryOrder,
    answers: Answers,
    pci: PciReader,
    /// Says when the next card will have been free of faults for long enough.
    next_recovery: Option<BootTime>,
}

impl CardTracker {
    pub fn new(history: History, policy: HealthPolicy) -> Self {
        Self { history, policy, ..Self::default() }
    }

    /// Says whether a card has been free of faults for long enough since the last update.
    pub fn is_recovery_due(&self) -> bool {
        self.next_recovery.is_some_and(|time| time <= boot_time())
    }

    /// Takes in the library's answer, or its failure, and returns all that is known of the cards that the rule keeps.
    pub fn update(
        &mut self,
        host: &Host,
        rule: &CommonSettings,
        raw: Result<RawScan>,
        now: Instant,
    ) -> DriverScan {
        let history = &self.history;
        let has_worked = history.has_driver_worked(raw.as_ref().is_ok_and(|raw| !raw.cards.is_empty()));
        let raw = raw.and_then(|raw| {
            let is_silent = raw.cards.is_empty() && history.update(|known| known.cards.is_empty());
            anyhow::ensure!(!is_silent, "no card answers: {}", raw.warnings.join("; "));
            Ok(raw)
        });
        self.failing_since = raw.is_err().then(|| self.failing_since.unwrap_or(now));
        self.outage_began = raw.is_err().then(|| self.outage_began.unwrap_or_else(boot_time));
        let needs_restart =
            has_worked && self.failing_since.is_some_and(|since| now - since >= LONGEST_OUTAGE);

        let mut scan = Scan { lists_gone_devices: true, ..Scan::default() };
        let mut known = match raw {
            Ok(raw) => {
                self.order.update(&raw);
                self.answers.update(&raw.cards, now);
                scan.warnings = raw.warnings;
                let around =
                    self.pci.read(host, raw.cards.iter().map(|card| (&card.info, card.pcie)), rule.rdma);
                history.update(|known| {
                    record(known, raw.cards, boot_time());
                    around.record(known);
                    known.clone()
                })
            }
            // A driver that fails for a moment says nothing against any one card.
            Err(error) => {
                scan.outage = Some(DriverOutage { cause: format!("{error:#}"), needs_restart, has_worked });
                history.update(|known| known.clone())
            }
        };
        scan.warnings.extend(history.warnings());
        // The history is shared with rules that may have another policy, so only this copy follows the policy.
        known.cards.values_mut().filter(|_| self.policy.ignores_fabric).for_each(|card| card.fabric = None);

        let (mut listed, has_unknown_card) = self.choose(rule, &known, &mut scan);
        listed.retain(|card| is_listed(card, rule, &mut scan));
        let answering =
            listed.iter().copied().filter(|card| !card.is_lost && scan.outage.is_none()).collect_vec();
        let time = boot_time();
        self.next_recovery = answering.iter().filter_map(|card| self.policy.next(card, time)).min();
        let describe = |card: &KnownCard| {
            let mut info = card.info.clone();
            health::degradations(card, &answering).apply(&mut info);
            if !card.is_lost {
                pci::describe(&known, &mut info, rule.rdma);
            }
            add_numa_node(host, &mut info);
            self.describe(card, info, &answering, time, &mut scan)
        };
        let cards = listed.into_iter().map(describe).collect_vec();
        let links = links::between(&answering);
        let unknown_ports = |card: &KnownCard| match fabric::fault(card) {
            Some(_) => 0,
            None => self.answers.of(card).unknown_ports(card, now),
        };
        let possible = links::with_more_ports(&answering, unknown_ports);
        scan.possible_links = (possible != links).then_some(possible);
        let unknown = self.unknown_facts(&cards, &known, scan.degraded, now);
        scan.unknown_labels.extend(unknown.map(|name| facts::key(rule.source.name, name)));
        DriverScan { cards, links, widest_links: links::widest(&known), has_unknown_card, scan }
    }

    /// Names the facts that the last answer leaves open, beside those that follow from the links.
    fn unknown_facts(
        &self,
        cards: &[DriverCard],
        known: &KnownCards,
        has_other_fault: bool,
        now: Instant,
    ) -> impl Iterator<Item = &'static str> {
        let awaits_ports = |card: &KnownCard| {
            card.findings.keys().all(|check| check == LANES) && self.answers.of(card).is_registering(now)
        };
        let faulty = cards.iter().map(|card| &card.info).filter(|info| info.degraded || !info.healthy);
        let mut is_passing =
            faulty.map(|info| info.healthy && known.cards.get(&info.id).is_some_and(awaits_ports));
        let degraded = (is_passing.all_equal_value() == Ok(true) && !has_other_fault).then_some("degraded");
        degraded
            .into_iter()
            .chain(cards.iter().any(|card| card.has_unknown_partitions).then_some("partitions"))
    }

    /// Returns the cards that the rule keeps, in PCI order, and whether one that has never answered is among them.
    fn choose<'a>(
        &self,
        rule: &CommonSettings,
        known: &'a KnownCards,
        scan: &mut Scan,
    ) -> (Vec<&'a KnownCard>, bool) {
        let addresses = known.cards.values().filter_map(|card| card.info.pci);
        let silent = self.order.silent.iter().filter_map(|card| card.pci);
        let places = self.order.places(known, &self.history.remember_addresses(addresses.chain(silent)));
        if known.cards.is_empty() {
            return (Vec::new(), false);
        }
        let names = order::names(&places);
        let kept = scan.keep_chosen(&rule.cards, places, &names);
        let is_unused =
            |card: &KnownCard| card.findings.values().any(|found| matches!(found, Finding::Skipped(_)));
        scan.degraded = scan.outage.is_none()
            && kept.iter().any(|place| place.is_silent && !place.card.is_some_and(is_unused));
        let has_unknown_card = kept.iter().any(|place| place.is_silent && place.card.is_none());
        (kept.into_iter().filter_map(|place| place.card).collect(), has_unknown_card)
    }

    /// Judges the health of a card, whose `info` has its degradations, and of its partitions. `answering` lists the rule's cards that answer.
    fn describe(
        &self,
        card: &KnownCard,
        mut info: DeviceInfo,
        answering: &[&KnownCard],
        now: BootTime,
        scan: &mut Scan,
    ) -> DriverCard {
        let fault = match card.is_lost || scan.outage.is_some() {
            true => Some(dated("it does not answer", card.since.get(LOST).copied().or(self.outage_began))),
            false => self.policy.fault(card, now),
        };
        info.switched = links::is_switched(card, answering);
        info.switch_lanes = info.switched.then(|| links::switch_ports(card) as u32);
        let id = &card.info.id;
        scan.warnings.extend(info.degradation_warning());
        if let Some(fault) = fault {
            scan.warnings.push(format!("{id} is unhealthy: {fault}"));
            info.fail(fault);
        }
        if card.findings.contains_key(LANES) && !info.switched {
            scan.warnings.push(rewiring_hint(id));
        }

        let partition = |known: &KnownPartition| {
            let id = known.id.clone();
            let partition_of = Some(info.id.clone());
            let mut device = DeviceInfo { id, partition_of, memory_mib: known.memory_mib, ..info.clone() };
            if let Some(fault) = self.policy.partition_fault(card, known.part.index, now) {
                scan.warnings.push(format!("{} is unhealthy: {fault}", device.id));
                device.fail(fault);
            }
            (known.clone(), device)
        };
        let answer = self.answers.of(card);
        DriverCard {
            partitions: card.partition_mode().map(|_| card.partitions.iter().map(partition).collect()),
            has_unknown_partitions: answer.has_unknown_partitions(card),
            missing_right: answer.missing_right,
            answered: answer.queries,
            node_number: card.node_number,
            facts: card.facts.clone(),
            is_lost: card.is_lost,
            info,
        }
    }
}

/// Says whether the rule lists the card. If not, it notes why.
fn is_listed(card: &KnownCard, rule: &CommonSettings, scan: &mut Scan) -> bool {
    let id = &card.info.id;
    match card.findings.values().find(|finding| leaves_out(finding, rule)) {
        Some(Finding::Skipped(reason)) => scan.skipped.push(format!("{id}: {reason}")),
        Some(Finding::Partitioned(mode)) => scan
            .warnings
            .push(format!("{id} is skipped: {mode}; `partitions: single` or `mixed` offers its partitions")),
        _ => return true,
    }
    false
}

/// Says whether the rule does not list a card with this finding at all.
pub fn leaves_out(finding: &Finding, rule: &CommonSettings) -> bool {
    match finding {
        Finding::Skipped(_) => true,
        Finding::Partitioned(_) => rule.partitions == PartitionStrategy::Skip,
        Finding::Degraded(_) | Finding::Unhealthy(_) => false,
    }
}

fn add_numa_node(host: &Host, info: &mut DeviceInfo) {
    if let Some(address) = info.pci {
        // The kernel's -1 says that the card is close to no CPUs in particular.
        let stated = sysfs::attribute::<i32>(pcie::directory(host, address).join("numa_node"));
        info.numa = stated.map_or(info.numa, |node| node.try_into().ok());
    }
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

    fn rule() -> CommonSettings {
        CommonSettings::new(crate::source::SOURCES[0])
    }

    fn answer(cards: &[(&str, Option<u32>)]) -> Result<RawScan> {
        let card = |&(id, node_number)| RawDevice { node_number, ..RawDevice::new(DeviceInfo::new(id)) };
        Ok(RawScan { cards: cards.iter().map(card).collect(), ..RawScan::default() })
    }

    #[test]
    fn only_an_unbroken_long_silence_after_cards_were_seen_calls_for_a_restart() {
        let mut tracker = CardTracker::default();
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(root.path()).unwrap();
        let start = Instant::now();
        // A card that only an earlier process has seen does not count.
        tracker.history.update(|known| known.card("GPU-0").most_ports = 0);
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
            let raw = if answers { answer(&[("GPU-0", None)]) } else { Err(anyhow::anyhow!("down")) };
            let result = tracker.update(&host, &rule(), raw, start + Duration::from_secs(seconds));
            assert_eq!(
                result.scan.outage.map(|outage| outage.needs_restart),
                needs_restart,
                "at {seconds} s"
            );
        }
    }

    #[test]
    fn a_known_node_number_is_kept_until_another_card_has_it() {
        let mut tracker = CardTracker::default();
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(root.path()).unwrap();
        for (answered, known) in [
            ([Some(1), Some(0)], [Some(1), Some(0)]),
            ([None, Some(0)], [Some(1), Some(0)]),
            ([None, Some(1)], [None, Some(1)]),
        ] {
            let raw = answer(&[("GPU-a", answered[0]), ("GPU-b", answered[1])]);
            let cards = tracker.update(&host, &rule(), raw, Instant::now()).cards;
            assert_eq!(
                cards
                    .into_iter()
                    .sorted_by_key(|card| card.info.id.clone())
                    .map(|card| card.node_number)
                    .collect_vec(),
                known
            );
        }
    }
}
