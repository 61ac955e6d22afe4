//! Adds Intel's cards to the source's history, by their PCI addresses, and recalls those that have gone. No I/O.

use std::collections::HashSet;

use itertools::Itertools;

use super::{
    links,
    sysfs::{DrmCard, function_id},
};
use crate::{
    history::{ALIAS, Degradations, Finding, KnownCard, KnownCards, LANES, LOST, PORTS, UNLISTED, dated},
    model::{Address, Degradation, Topology},
    source::{pci, prelude::*},
};

/// Lists the name under which each kind of the snapshot's faults is remembered, with the reason if it gives none.
const CHECKS: [(&str, Degradation, &str); 2] = [
    (PORTS, Degradation::Links, "xpumanager reports a bad port"),
    ("xpumanager", Degradation::Card, "xpumanager reports a bad port or uncorrectable errors"),
];
// These are the keys of a card's facts.
const DRIVER: &str = "driver";
const DEVICE_ID: &str = "device-id";
/// A card's fact is how many virtual functions it has, and a function's is how many its card had.
const FUNCTIONS: &str = "functions";
const FUNCTION_OF: &str = "function-of";

/// Takes in the cards that are present and what the snapshot says of them. Only a snapshot that `is_of_this_boot` can
/// show which links and cards there should be.
pub fn record(known: &mut KnownCards, cards: &mut [DrmCard], snapshot: &Topology, is_of_this_boot: bool) {
    for card in known.cards.values_mut() {
        card.set_lost(cards.iter().all(|present| present.device.info.pci != card.info.pci));
    }
    let in_snapshot = |address| snapshot.devices.iter().find(|info| info.pci == Some(address));
    for card in cards.iter_mut() {
        let Some(address) = card.device.info.pci else { continue };
        update(known.card(&address.to_string()), card, in_snapshot(address));
    }
    if is_of_this_boot && !snapshot.devices.is_empty() {
        record_links(known, snapshot);
    }

    // Virtual functions go on purpose when their number is changed.
    let counts = cards.iter().filter(|card| !card.is_function());
    let counts: Vec<_> =
        counts.map(|card| (card.device.info.pci.map(String::from), card.functions.to_string())).collect();
    known.cards.retain(|_, card| {
        let is_its_card = |address: &Option<String>| address.as_ref() == card.facts.get(FUNCTION_OF);
        let has_other_count = |(address, count): &(_, String)| {
            is_its_card(address) && (count == "0" || Some(count) != card.facts.get(FUNCTIONS))
        };
        !card.is_lost || !counts.iter().any(has_other_count)
    });
}

/// Gives the cards that are present their faults, with those of their `rdma` devices if they count. It returns those, and then the lost ones.
pub fn describe(known: &KnownCards, mut cards: Vec<DrmCard>, rdma: bool) -> Vec<DrmCard> {
    for DrmCard { device: Device { info, .. }, .. } in &mut cards {
        let card = info.pci.and_then(|address| known.cards.get(&address.to_string()));
        card.into_iter().for_each(|card| Degradations::of(card).apply(info));
        pci::describe(known, info, rdma);
    }
    let mut ids: HashSet<_> = cards.iter().map(|card| card.device.info.id.clone()).collect();
    for (address, card) in known.cards.iter().filter(|(_, card)| card.is_lost) {
        // The kernel gives a lost card's name to the next card.
        let id = if ids.insert(card.info.id.clone()) { &card.info.id } else { address };
        cards.extend(recall(id, card));
    }
    cards
}

/// Degrades the cards whose links have narrowed, and those that xpumanager has lost.
fn record_links(known: &mut KnownCards, snapshot: &Topology) {
    let in_snapshot = |key: &String| {
        snapshot.devices.iter().find(|info| info.pci.is_some() && info.pci == key.parse().ok())
    };
    for (key, card) in &mut known.cards {
        if let Some(reading) = in_snapshot(key) {
            card.facts.insert(ALIAS.into(), reading.id.clone());
            card.note(UNLISTED, None);
        } else if card.facts.remove(ALIAS).is_some()
            && !card.facts.contains_key(FUNCTION_OF)
            && snapshot.devices.iter().all(|info| info.pci.is_some())
        {
            card.note(UNLISTED, Some(Finding::Degraded("xpumanager no longer lists it".into())));
        }
    }
    let links = links::by_address(snapshot);
    known.note_links(&links, |_| true);
    let certain = known.cards.keys().filter(|key| in_snapshot(key).is_some_and(|info| !info.unknown_links));
    known.note_narrowed_links(&links, &certain.cloned().collect_vec());
    // The sidecar has usually seen the same, and sooner.
    for (key, card) in &mut known.cards {
        let told = in_snapshot(key).and_then(|info| info.reason.as_ref());
        if matches!((card.findings.get(LANES), told), (Some(Finding::Degraded(cause)), Some(told)) if told.contains(cause))
        {
            card.note(LANES, None);
        }
    }
}

/// Lists the address of each virtual function that is known, lost or not, with that of its card.
pub fn known_functions(known: &KnownCards) -> Vec<(Address, Address)> {
    let with_card = |card: &KnownCard| Some((card.info.pci?, card.facts.get(FUNCTION_OF)?.parse().ok()?));
    known.cards.values().filter_map(with_card).collect()
}

fn update(known: &mut KnownCard, card: &mut DrmCard, in_snapshot: Option<&DeviceInfo>) {
    let Device { info, physical, .. } = &mut card.device;
    info.model = info.model.take().or_else(|| in_snapshot?.model.clone());
    info.fill_gaps(&known.info);
    known.set_info(info.clone());
    info.unknown_links = in_snapshot.is_none_or(|reading| reading.unknown_links);

    let parent = match (physical.parts(), &physical.card) {
        ([part, ..], CardId::Pci(address)) => Some((part, *address)),
        _ => None,
    };
    let facts = [
        (DRIVER, Some(card.driver.clone())),
        (DEVICE_ID, card.pci_device_id.clone()),
        (FUNCTIONS, Some(parent.map_or(card.functions, |(part, _)| part.count).to_string())),
        (FUNCTION_OF, parent.map(|(_, address)| address.into())),
    ];
    known.facts.extend(facts.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));

    let Some(reading) = in_snapshot else { return };
    for (check, degradation, usual) in CHECKS {
        let reason = reading.reason.as_deref().unwrap_or(usual);
        known.note(check, (reading.degradation() == degradation).then(|| Finding::Degraded(reason.into())));
        // The sidecar's reason has the time already.
        known.since.retain(|name, _| name != check || reading.reason.is_none());
    }
}

/// Describes a lost card, which has no device nodes.
fn recall(id: &str, KnownCard { info, facts, since, .. }: &KnownCard) -> Option<DrmCard> {
    let address = info.pci?;
    let count = facts.get(FUNCTIONS)?.parse().ok()?;
    let mut device =
        Device::new(DeviceInfo { id: id.into(), ..info.clone() }, CardId::Pci(address), Default::default());
    if let Some(parent) = facts.get(FUNCTION_OF) {
        device.physical = function_id(parent.parse().ok()?, address, count);
    }
    let mut gone = device.as_gone();
    gone.info.reason = gone.info.reason.map(|cause| dated(&cause, since.get(LOST).copied()));
    Some(DrmCard {
        functions: if device.physical.parts().is_empty() { count } else { 0 },
        device: gone,
        pci_device_id: facts.get(DEVICE_ID).cloned(),
        driver: facts.get(DRIVER)?.clone(),
        firmware_nodes: Default::default(),
        directory: Default::default(),
    })
}
