//! Judges what a card's registration with the fabric manager means for its health and its links. No I/O.

use itertools::Itertools;

use crate::history::{FABRIC, KnownCard, Port, Registration, dated};

/// Says why the card cannot be used, if the fabric manager has not registered it.
///
/// The driver does not ask this of a card in MIG mode, and stops the card's registration when that mode is turned on.
pub fn fault(card: &KnownCard) -> Option<String> {
    let cause: String = match card.fabric.as_ref().filter(|_| card.partition_mode().is_none())? {
        Registration::Complete { .. } => return None,
        Registration::NotStarted => "its registration with the fabric has not started".into(),
        Registration::InProgress => "its registration with the fabric is still in progress".into(),
        Registration::Failed { status } => {
            format!("its registration with the fabric has failed (status {status})")
        }
    };
    let cause = dated(&cause, card.since.get(FABRIC).copied());
    Some(format!("{cause}; check Fabric Manager, or in shared-switch mode turn `fabric-check` off"))
}

/// Says whether two cards can reach each other through their switches.
pub fn joins(a: &KnownCard, b: &KnownCard) -> bool {
    fault(a).is_none() && fault(b).is_none() && clique(a).zip(clique(b)).is_none_or(|(a, b)| a == b)
}

/// Says that the card is cut off from other `cards`, unless its clique has more of them than any other has.
pub fn degradation(card: &KnownCard, cards: &[&KnownCard]) -> Option<String> {
    let own = clique(card)?;
    let sizes = cards.iter().filter_map(|card| clique(card)).counts();
    let own_size = sizes.get(own)?;
    let is_outside = sizes.iter().any(|(other, size)| *other != own && size >= own_size);
    let cause = || format!("it is in the NVLink clique {own}, and cannot reach the cards of another");
    is_outside.then(|| dated(&cause(), cards.iter().filter_map(|card| card.since.get(FABRIC).copied()).max()))
}

/// Returns the clique of a card that is registered and has links to a switch.
fn clique(card: &KnownCard) -> Option<&str> {
    match &card.fabric {
        Some(Registration::Complete { clique }) if card.ports.contains(&Port::Switch) => Some(clique),
        _ => None,
    }
}
