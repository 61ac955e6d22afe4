//! Judges a card's health from what is known of it. No I/O.

use std::time::Duration;

use itertools::Itertools;

use super::{fabric, links::switch_ports};
use crate::{
    history::{BootTime, Degradations, Finding, KnownCard, Port, Xids, dated},
    model::{Degradation, count_lanes},
};

/// Says which faults count, and how a card recovers from those whose end no driver reports. By default all count,
/// and it recovers at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthPolicy {
    pub ignored_xids: Vec<u64>,
    pub ignores_fabric: bool,
    /// Says how long a card must be free of such faults to be healthy again.
    pub quiet_time: Duration,
}

impl HealthPolicy {
    /// Says why a card that answers is unhealthy, if it is.
    pub(super) fn fault(&self, card: &KnownCard, now: BootTime) -> Option<String> {
        let reported = card.findings.iter().find_map(|(check, finding)| match finding {
            Finding::Unhealthy(cause) => Some(dated(cause, card.since.get(check).copied())),
            _ => None,
        });
        reported
            .or_else(|| fabric::fault(card))
            .or_else(|| Some(self.wait(&card.xids, card.returned, now)?.1))
    }

    /// Says why the partition with this index is unhealthy through a fault that is not its card's, if it is.
    pub(super) fn partition_fault(&self, card: &KnownCard, index: u32, now: BootTime) -> Option<String> {
        Some(self.wait(card.partition_xids.get(&index)?, None, now)?.1)
    }

    /// Returns when the card, or any of its partitions, will next have waited for long enough.
    pub(super) fn next(&self, card: &KnownCard, now: BootTime) -> Option<BootTime> {
        let partitions = card.partition_xids.values().filter_map(|xids| self.wait(xids, None, now));
        partitions.chain(self.wait(&card.xids, card.returned, now)).map(|(until, _)| until).min()
    }

    /// Returns until when a device with these faults must wait and why, if it still must.
    fn wait(&self, xids: &Xids, returned: Option<BootTime>, now: BootTime) -> Option<(BootTime, String)> {
        let xids = xids.iter().filter(|(xid, _)| !self.ignored_xids.contains(xid));
        let xids = xids.map(|(xid, &time)| (time, format!("it reported XID {xid}")));
        let (time, cause) =
            xids.chain(returned.map(|time| (time, "it was lost a moment ago, and is back".into()))).max()?;
        Some((time.saturating_add(self.quiet_time.as_millis() as u64), dated(&cause, Some(time))))
            .filter(|(until, _)| now < *until)
    }
}

/// Lists what degrades a card. `cards` lists those of its rule that answer.
pub fn degradations(card: &KnownCard, cards: &[&KnownCard]) -> Degradations {
    let mut all = Degradations::of(card);
    fabric::degradation(card, cards).into_iter().for_each(|reason| all.add(Degradation::Links, reason));
    all
}

/// Says which lanes a card has lost, if it has fewer than it should. `peers` names the cards to which it had more.
pub fn lost_lanes(card: &KnownCard, peers: &[&String]) -> Option<Finding> {
    let (working, most) = (working_ports(card), card.most_ports);
    // MIG mode turns all of a card's links off.
    if working >= most || working == 0 && card.partition_mode().is_some() {
        return None;
    }
    let is_switched = switch_ports(card) > 0;
    // On a switch, a port can be known to be missing though it has never worked.
    let down = match is_switched && card.failed_ports.len() < most - working {
        true => card.ports.iter().positions(|port| *port == Port::Nowhere).collect(),
        false => card.failed_ports.clone(),
    };
    // AMD's ports have no numbers.
    let which = match (&down[..], peers) {
        ([port], _) => format!(", as port {port} is down"),
        ([_, ..], _) => format!(", as ports {} are down", down.iter().join(",")),
        ([], [_, ..]) if !is_switched => format!(", with fewer to {}", peers.iter().join(",")),
        ([], _) => String::new(),
    };
    let (lanes, end) = (count_lanes(working as u64), if is_switched { " to the switch" } else { "" });
    Some(Finding::Degraded(format!("it has {lanes}{end}, down from {most}{which}")))
}

/// Counts the ports that should work on a card, by what the node's `cards` have now.
///
/// Cards of one model are wired alike to a switch, so this shows a link that died before it was first seen.
pub fn expected_ports(card: &KnownCard, cards: &[&KnownCard]) -> usize {
    let working = working_ports(card);
    if working > switch_ports(card) || card.ports.is_empty() {
        return working;
    }
    let like = cards.iter().filter(|other| other.info.model == card.info.model);
    let usual = like.map(|other| switch_ports(other)).max().unwrap_or(0);
    let unknown = card.ports.iter().filter(|port| **port == Port::Unknown).count();
    working.max(usual.saturating_sub(unknown))
}

pub fn working_ports(card: &KnownCard) -> usize {
    card.ports.iter().filter(|port| port.works()).count()
}
