//! Compares a scrape with the cards' history, and adds it to that. A missing row ends no fault. No I/O.

use itertools::Itertools;

use super::rows::{PortStatus, Rows, device_id};
use crate::{
    history::{ALIAS, Finding, KnownCard, KnownCards, PORTS},
    input::failure::{Cause, Failure},
    model::{Address, DeviceInfo},
};

/// Faults that name no card are kept under this key.
const NO_CARD: &str = "unknown";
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
    let listed = rows.devices().map(|(number, _)| rows.key(number)).collect_vec();
    let already_lost =
        known.cards.iter().filter(|(_, card)| card.is_lost).map(|(key, _)| key.clone()).collect_vec();
    key_links(known);
    for (key, card) in &mut known.cards {
        card.set_lost(!listed.contains(key));
    }
    for (number, mut info) in rows.devices() {
        // Its number may have stood in for an address that was missing.
        known.cards.retain(|key, _| info.pci.is_none() || *key != device_id(number));
        let card = known.card(&rows.key(number));
        info.fill_gaps(&card.info);
        card.set_info(info);
        card.facts.extend(rows.kernel_names.get(&number).map(|name| (ALIAS.into(), name.clone())));
    }

    let ports = rows.ports.iter().filter_map(|(device, status)| {
        Some((device.map(|number| rows.key(number)), PORTS, port_fault(status.as_ref()?)))
    });
    let errors = rows.errors.iter().map(|((pci, counter), &is_above_0)| {
        let cause = is_above_0.then(|| format!("{counter} counts uncorrectable errors"));
        (pci.map(String::from), counter.as_str(), cause)
    });
    let answers = ports.chain(errors).collect_vec();
    // A fault that named no card ends once every card has answered for itself.
    let named = answers.iter().filter(|(key, ..)| key.is_some()).counts_by(|(_, check, ..)| *check);
    if let Some(nameless) = known.cards.get_mut(NO_CARD) {
        nameless.findings.retain(|check, _| named.get(check.as_str()) < Some(&rows.devices().count()));
    }
    let has_room = known.cards.values().map(|card| card.findings.len()).sum::<usize>() < MAX_FAULTS;
    for (key, check, cause) in answers {
        let key = key.as_deref().unwrap_or(NO_CARD);
        if cause.is_some() && has_room || cause.is_none() && known.cards.contains_key(key) {
            let card = known.card(key);
            card.set_lost(card.is_lost || card.info.tiles.is_none());
            card.note(check, cause.map(Finding::Degraded));
        }
    }

    // A card that is listed without an address may be the one that seems to have gone.
    let addresses: Option<Vec<_>> = rows.devices().map(|(_, info)| info.pci).collect();
    let has_room = known.cards.len() < MAX_FAULTS;
    let has_vanished = |key: &String, card: &KnownCard| match (&addresses, card.info.pci) {
        _ if card.info.tiles.is_none() || !has_room => false,
        (Some(listed), Some(address)) => !listed.iter().any(|&other| is_function_of(address, other)),
        (None, Some(_)) => already_lost.contains(key),
        (addresses, None) => addresses.is_none(),
    };
    known.cards.retain(|key, card| !card.is_lost || !card.findings.is_empty() || has_vanished(key, card));
}

/// Makes the widest links go by their cards' keys, where they still go by xpumanager's numbers. Version 0.2.0 stored those.
fn key_links(known: &mut KnownCards) {
    for end in known.widest_links.iter_mut().flat_map(|link| [&mut link.a, &mut link.b]) {
        if let Some((key, _)) = known.cards.iter().find(|(_, card)| !card.is_lost && card.info.id == *end) {
            end.clone_from(key);
        }
    }
}

/// Says whether an address is that of one of a card's virtual functions, which come and go on purpose.
fn is_function_of(address: Address, card: Address) -> bool {
    // A virtual machine can have whole cards side by side on bus 0.
    (address.domain, address.bus) == (card.domain, card.bus)
        && card < address
        && (card.bus != 0 || card.device == address.device)
}

fn port_fault(status: &PortStatus) -> Option<String> {
    let (state, ports) = match status {
        PortStatus::Working => return None,
        PortStatus::Degraded(ports) => ("degraded", ports),
        PortStatus::Failed(ports) => ("failed", ports),
    };
    Some(match &ports[..] {
        [] => format!("xpumanager reports a port as {state}"),
        [port] => format!("xpumanager reports port {port} as {state}"),
        ports => format!("xpumanager reports ports {} as {state}", ports.join(",")),
    })
}
