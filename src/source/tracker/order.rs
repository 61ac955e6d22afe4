//! Numbers a driver's cards for `only` and `except`, so that one that does not answer moves no other. No I/O.

use std::collections::HashMap;

use itertools::Itertools;

use super::{RawScan, SilentCard};
use crate::{
    config::CardNames,
    history::{KnownCard, KnownCards},
    model::Address,
};

/// Remembers how the library has listed the cards.
#[derive(Default)]
pub struct LibraryOrder {
    /// Lists the cards that were silent when it last answered.
    pub silent: Vec<SilentCard>,
    /// Maps each card's id to its place in the library's list, as of its last answer.
    indexes: HashMap<String, usize>,
}

/// Represents a card, which may never have answered this program.
pub struct Place<'a> {
    pub card: Option<&'a KnownCard>,
    pci: Option<Address>,
    /// Is true if the library counts it, and it does not answer.
    pub is_silent: bool,
}

impl LibraryOrder {
    pub fn update(&mut self, RawScan { cards, silent, .. }: &RawScan) {
        let answering = (0..).filter(|index| silent.iter().all(|card| card.index != *index));
        self.indexes.extend(cards.iter().map(|card| card.info.id.clone()).zip(answering));
        self.silent.clone_from(silent);
    }

    /// Lists the cards in PCI order. `seen` has the addresses at which there has been one since the boot.
    pub fn places<'a>(&self, known: &'a KnownCards, seen: &[Address]) -> Vec<Place<'a>> {
        let cards =
            known.cards.values().map(|card| Place { card: Some(card), pci: card.info.pci, is_silent: false });
        let others = seen.iter().filter(|&&pci| known.cards.values().all(|card| card.info.pci != Some(pci)));
        let all = cards.chain(others.map(|&pci| Place { card: None, pci: Some(pci), is_silent: false }));
        let mut places = all
            .sorted_by_key(|place| (place.pci, place.card.and_then(|card| card.node_number)))
            .collect_vec();

        let counted = known.cards.values().filter(|card| !card.is_lost).count() + self.silent.len();
        for &SilentCard { index, pci } in &self.silent {
            // Libraries list their cards in PCI order, so the index stands in for an address that they do not give.
            let by_address = places.iter().position(|place| pci.is_some() && place.pci == pci);
            let at = by_address.unwrap_or(index.min(places.len()));
            let was_here = |card: &KnownCard| {
                pci.is_some() || self.indexes.get(&card.info.id).is_none_or(|earlier| *earlier == index)
            };
            let may_be_it = |place: &Place| place.card.is_none_or(|card| card.is_lost && was_here(card));
            if places.get(at).is_some_and(may_be_it) {
                places[at].is_silent = true;
            } else {
                // Where there are more places than cards, indexes say little, and it must not move the others.
                let at = if places.len() < counted { at } else { places.len() };
                places.insert(at, Place { card: None, pci, is_silent: true });
            }
        }
        places
    }
}

/// Names the places. A card that has replaced another has its number.
pub fn names(places: &[Place]) -> Vec<CardNames> {
    let by_address = places.chunk_by(|a, b| a.pci.is_some() && a.pci == b.pci).enumerate();
    let name = |number, place: &Place| CardNames {
        ids: place.card.iter().map(|card| card.info.id.clone()).collect(),
        addresses: place.pci.into_iter().collect(),
        number,
        is_id_unknown: place.card.is_none(),
    };
    by_address.flat_map(|(number, places)| places.iter().map(move |place| name(number, place))).collect()
}
