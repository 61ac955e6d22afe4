//! Compares a scrape with the cards' history, and adds it to that. A missing row ends no fault. No I/O.

use itertools::Itertools;

use super::rows::{Rows, device_id};
use crate::{
    history::{Finding, KnownCards},
    input::failure::{Cause, Failure},
    model::DeviceInfo,
};

/// Faults that name no card are kept under this key.
const NO_CARD: &str = "unknown";
/// Names the check of a card's ports. Every other is an error counter.
pub const PORTS: &str = "ports";
/// Counters whose names keep changing must not fill the history. With this many faults a node is degraded anyway.
const MAX_FAULTS: usize = 1024;

/// Fails if a card has fewer tiles or another name than in the last reading, or is missing altogether.
pub fn check_known_cards(rows: &Rows, known: &KnownCards) -> Result<(), Failure> {
    let is_whole = |key: &str, was: &DeviceInfo| {
        rows.devices().any(|(number, info)| {
            let is_renamed = info.model.as_ref().zip(was.model.as_ref()).is_some_and(|(now, was)| now != was);
            rows.key(number) == key && info.tiles >= was.tiles && !is_renamed
        })
    };
    match known.cards.iter().find(|(key, card)| !card.is_lost && !is_whole(key, &card.info)) {
        Some((key, _)) => Err(Cause::Incomplete.because(format!(
            "the body lacks rows of the card {key}, which earlier ones had, or gives it another name"
        ))),
        None => Ok(()),
    }
}

/// Adds a scrape that is believed to what is known.
pub fn record(rows: &Rows, known: &mut KnownCards) {
    known.cards.values_mut().for_each(|card| card.is_lost = true);
    for (number, mut info) in rows.devices() {
        // Its number may have stood in for an address that was missing.
        known.cards.retain(|key, _| info.pci.is_none() || *key != device_id(number));
        let card = known.card(&rows.key(number));
        info.fill_gaps(&card.info);
        (card.info, card.is_lost) = (info, false);
    }

    let ports = rows.ports.iter().filter_map(|(device, is_faulty)| {
        let key = device.map(|number| rows.key(number));
        is_faulty.map(|is_faulty| (key, PORTS, is_faulty, "a port is degraded or has failed"))
    });
    let errors = rows.errors.iter().map(|((pci, counter), &is_above_0)| {
        (pci.map(String::from), counter.as_str(), is_above_0, "it has had uncorrectable errors")
    });
    let answers = ports.chain(errors).collect_vec();
    // A fault that named no card ends once every card has answered for itself.
    let named = answers.iter().filter(|(key, ..)| key.is_some()).counts_by(|(_, check, ..)| *check);
    if let Some(nameless) = known.cards.get_mut(NO_CARD) {
        nameless.findings.retain(|check, _| named.get(check.as_str()) < Some(&rows.devices().count()));
    }
    let has_room = known.cards.values().map(|card| card.findings.len()).sum::<usize>() < MAX_FAULTS;
    for (key, check, is_faulty, cause) in answers {
        let key = key.as_deref().unwrap_or(NO_CARD);
        if is_faulty && has_room || !is_faulty && known.cards.contains_key(key) {
            let card = known.card(key);
            card.is_lost |= card.info.tiles.is_none();
            card.note(check, is_faulty.then(|| Finding::Degraded(cause.into())));
        }
    }
    known.cards.retain(|_, card| !card.is_lost || !card.findings.is_empty());
}
