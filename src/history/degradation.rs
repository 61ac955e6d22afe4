//! Sums up what degrades a card, and says what happened and when. No I/O.

use itertools::Itertools;

use super::{
    cards::{Finding, KnownCard, KnownCards},
    rdma::KnownRdma,
    time::dated,
};
use crate::model::{Degradation, DeviceInfo, Link, count_lanes};

/// Names a check of a card's links, or starts the name of one. What such a check finds is no fault of the card itself.
pub const PORTS: &str = "ports";
/// Names the check of whether a card has fewer lanes than it should.
pub const LANES: &str = "ports/lanes";
/// Names the check of whether the program that reports a card's links still knows the card.
pub const UNLISTED: &str = "unlisted";
/// Starts the name of the check of each PCIe link.
pub const PCIE: &str = "pcie";
/// A reason names at most this many faults.
const MAX_NAMED: usize = 6;

/// Lists the faults that degrade one card, each with its kind and its reason.
#[derive(Default)]
pub struct Degradations(Vec<(Degradation, String)>);

impl Degradations {
    /// Lists what the card's driver has reported.
    pub fn of(card: &KnownCard) -> Self {
        Self::of_checks(card, |check| !check.starts_with(PCIE))
    }

    fn of_checks(card: &KnownCard, counts: impl Fn(&str) -> bool) -> Self {
        let degradation = |(check, finding): (&String, &Finding)| {
            let Finding::Degraded(cause) = finding else { return None };
            let kind = if check.starts_with(PORTS) { Degradation::Links } else { Degradation::Card };
            Some((kind, dated(cause, card.since.get(check).copied())))
        };
        Self(card.findings.iter().filter(|(check, _)| counts(check)).filter_map(degradation).collect())
    }

    /// Lists the faults of the card's PCIe links, and of the `rdma` devices with these names.
    pub fn of_pci(card: &KnownCard, known: &KnownCards, rdma: &[String]) -> Self {
        let mut all = Self::of_checks(card, |check| check.starts_with(PCIE));
        let devices = known.rdma.values().filter(|device| rdma.contains(&device.name));
        devices.flat_map(KnownRdma::faults).for_each(|reason| all.add(Degradation::Card, reason));
        all
    }

    pub fn add(&mut self, kind: Degradation, reason: String) {
        self.0.push((kind, reason));
    }

    /// Gives the reasons in one text, if there are any.
    pub fn reason(&self) -> Option<String> {
        let more = self.0.len().checked_sub(MAX_NAMED + 1).map(|more| format!("and {} more", more + 1));
        let named = self.0.iter().take(MAX_NAMED).map(|(_, reason)| reason);
        (!self.0.is_empty()).then(|| named.chain(&more).join("; "))
    }

    /// Marks the device as degraded, if there is any fault. A reason that it already has comes first.
    pub fn apply(&self, info: &mut DeviceInfo) {
        info.set_degradation(self.0.iter().map(|(kind, _)| *kind).fold(info.degradation(), Ord::max));
        let reasons = info.reason.take().into_iter().chain(self.reason());
        info.reason = reasons.reduce(|first, second| format!("{first}; {second}"));
    }
}

impl KnownCards {
    /// Degrades each card that has lost lanes to another, for a source that shows links and no ports. `certain` has
    /// the keys of the cards whose `links` are all known, and only their findings change.
    pub fn note_narrowed_links(&mut self, links: &[Link], certain: &[String]) {
        for key in certain {
            // A card that has gone is a fault of its own.
            let narrowed =
                self.narrowed_links(key, links).into_iter().filter(|(peer, ..)| self.is_listed(peer));
            let describe = |(peer, lanes, most): (_, u32, _)| {
                format!("its link to {peer} has {}, down from {most}", count_lanes(lanes.into()))
            };
            let cause = narrowed.map(describe).reduce(|first, next| format!("{first}, and {next}"));
            if let Some(card) = self.cards.get_mut(key) {
                card.note(LANES, cause.map(Finding::Degraded));
            }
        }
    }

    fn is_listed(&self, key: &str) -> bool {
        self.cards.get(key).is_some_and(|card| !card.is_lost && !card.findings.contains_key(UNLISTED))
    }
}

/// Tells an operator what to do about a card that has lost lanes because it was meant to.
pub fn rewiring_hint(id: &str) -> String {
    format!("if {id} was rewired on purpose, run `forget {id}`")
}
