//! Adds Intel's cards to the source's history, by their PCI addresses, and recalls those that have gone. No I/O.

use std::collections::HashSet;

use super::sysfs::{DrmCard, function_id};
use crate::{
    history::{Finding, KnownCard, KnownCards},
    model::{Address, Degradation, Topology},
    source::prelude::*,
};

/// Lists the name under which each of the snapshot's faults is remembered, with its reason.
const CHECKS: [(&str, Degradation, &str); 2] = [
    ("ports", Degradation::Links, "xpumanager reports a bad port"),
    ("xpumanager", Degradation::Card, "xpumanager reports a bad port or uncorrectable errors"),
];
// These are the keys of a card's facts.
const DRIVER: &str = "driver";
const DEVICE_ID: &str = "device-id";
/// A card's fact is how many virtual functions it has, and a function's is how many its card had.
const FUNCTIONS: &str = "functions";
const FUNCTION_OF: &str = "function-of";

/// Takes in the cards that are present and what the snapshot says of them. It returns those, and then the lost ones.
pub fn record(known: &mut KnownCards, mut cards: Vec<DrmCard>, snapshot: &Topology) -> Vec<DrmCard> {
    known.cards.values_mut().for_each(|card| card.is_lost = true);
    for card in &mut cards {
        let Some(address) = card.device.info.pci else { continue };
        let in_snapshot = snapshot.devices.iter().find(|info| info.pci == Some(address));
        update(known.card(&address.to_string()), card, in_snapshot);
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

    let mut ids: HashSet<_> = cards.iter().map(|card| card.device.info.id.clone()).collect();
    for (address, card) in known.cards.iter().filter(|(_, card)| card.is_lost) {
        // The kernel gives a lost card's name to the next card.
        let id = if ids.insert(card.info.id.clone()) { &card.info.id } else { address };
        cards.extend(recall(id, card));
    }
    cards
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
    known.info = info.clone();
    known.is_lost = false;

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

    for (check, degradation, reason) in CHECKS {
        if let Some(reading) = in_snapshot {
            known.note(
                check,
                (reading.degradation() == degradation).then(|| Finding::Degraded(reason.into())),
            );
        }
        if known.findings.contains_key(check) {
            info.set_degradation(degradation);
            info.reason = Some(reason.into());
        }
    }
}

/// Describes a lost card, which has no device nodes.
fn recall(id: &str, KnownCard { info, facts, .. }: &KnownCard) -> Option<DrmCard> {
    let address = info.pci?;
    let count = facts.get(FUNCTIONS)?.parse().ok()?;
    let mut device =
        Device::new(DeviceInfo { id: id.into(), ..info.clone() }, CardId::Pci(address), Default::default());
    if let Some(parent) = facts.get(FUNCTION_OF) {
        device.physical = function_id(parent.parse().ok()?, address, count);
    }
    Some(DrmCard {
        functions: if device.physical.parts().is_empty() { count } else { 0 },
        device: device.as_gone(),
        pci_device_id: facts.get(DEVICE_ID).cloned(),
        driver: facts.get(DRIVER)?.clone(),
        firmware_nodes: Default::default(),
        directory: Default::default(),
    })
}
