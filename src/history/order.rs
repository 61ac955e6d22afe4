//! Remembers which cards a source has had, so that `only` and `except` number them in the same way. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cards::KnownCards;
use crate::{
    model::DeviceInfo,
    state::{Lifetime, Record},
};

/// Nodes under /dev can keep coming under new names, so only this many are remembered.
const MAX_CARDS: usize = 1024;

/// Lists cards by their ids. Its file has the format of a history.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "KnownCards", into = "KnownCards")]
pub struct Order(BTreeMap<String, DeviceInfo>);

impl Record for Order {
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str = "a lost card may move others to new numbers";
    const IF_UNWRITTEN: &str = Self::IF_UNREADABLE;
}

impl Order {
    pub fn add(&mut self, card: DeviceInfo) {
        if self.0.len() < MAX_CARDS {
            self.0.insert(card.id.clone(), card);
        }
    }

    pub fn cards(&self) -> impl Iterator<Item = &DeviceInfo> {
        self.0.values()
    }
}

impl From<KnownCards> for Order {
    fn from(known: KnownCards) -> Self {
        Self(known.cards.into_iter().map(|(id, card)| (id, card.info)).collect())
    }
}

impl From<Order> for KnownCards {
    fn from(order: Order) -> Self {
        let mut known = Self::default();
        order.0.into_iter().for_each(|(id, info)| known.card(&id).info = info);
        known
    }
}
