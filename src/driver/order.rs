//! Numbers a driver's cards for `only` and `except`, so that one that does not answer moves no other. No I/O.

use itertools::Itertools;

use super::SilentCard;
use crate::{
    card_filter::CardNames,
    history::{KnownCard, KnownCards},
};

/// Lists the cards in PCI order. Those that have never answered have only their names.
pub fn all_cards<'a>(
    known: &'a KnownCards,
    silent: &[SilentCard],
) -> (Vec<Option<&'a KnownCard>>, Vec<CardNames>) {
    let sorted = known.cards.values().sorted_by_key(|card| (card.info.pci, card.node_number));
    let mut cards = sorted.map(|card| (Some(card), CardNames::from(&card.info))).collect_vec();
    let counted = known.cards.values().filter(|card| !card.is_lost).count() + silent.len();
    for SilentCard { index, pci } in silent {
        // Libraries list their cards in PCI order, so the index stands in for an address that they do not give.
        let at = pci.map_or(cards.len().min(*index), |pci| {
            cards.iter().position(|(_, names)| names.addresses.first() >= Some(&pci)).unwrap_or(cards.len())
        });
        let there = cards.get(at).and_then(|(card, _)| *card);
        let is_known =
            there.is_some_and(|card| card.is_lost && pci.is_none_or(|pci| card.info.pci == Some(pci)));
        if !is_known && cards.len() < counted {
            cards.insert(
                at,
                (None, CardNames { addresses: pci.iter().copied().collect(), ..CardNames::default() }),
            );
        }
    }
    cards.into_iter().enumerate().map(|(number, (card, names))| (card, CardNames { number, ..names })).unzip()
}
