//! Remembers which cards a source has had, so that `only` and `except` number them in the same way. No I/O.

use serde::{Deserialize, Serialize};

use super::cards::KnownCards;
use crate::{
    model::DeviceInfo,
    state::{Lifetime, Record},
};

/// Nodes under /dev can keep coming under new names, so only this many are remembered.
const MAX_CARDS: usize = 1024;

/// Lists cards by their ids. Its file has the format of a history, of which only each card's `info` is used.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Order(KnownCards);

impl Record for Order {
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str = "a lost card may move others to new numbers";
    const IF_UNWRITTEN: &str = Self::IF_UNREADABLE;
}

impl Order {
    pub fn add(&mut self, card: &DeviceInfo) {
        if self.0.cards.len() < MAX_CARDS {
            self.0.card(&card.id).info.clone_from(card);
        }
    }

    pub fn cards(&self) -> impl Iterator<Item = &DeviceInfo> {
        self.0.cards.values().map(|card| &card.info)
    }
}
