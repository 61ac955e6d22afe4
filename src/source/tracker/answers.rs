//! Remembers what the driver's last answer has left open, which the history does not keep. No I/O.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{RawDevice, health::working_ports};
use crate::history::{KnownCard, Port};

/// A card's ports come up within this time. On some fabrics its registration never ends.
const REGISTRATION_TIME: Duration = Duration::from_secs(120);

/// Maps a card's id to how it last answered.
#[derive(Default)]
pub struct Answers(HashMap<String, Answer>);

/// Says how one card has answered.
#[derive(Clone, Default)]
pub struct Answer {
    pub missing_right: Option<String>,
    /// Names the facts and checks that were answered.
    pub queries: Vec<String>,
    has_listed_partitions: bool,
    /// Says since when it may have had more links than it shows.
    incomplete_since: Option<Instant>,
}

impl Answers {
    pub fn update(&mut self, cards: &[RawDevice], now: Instant) {
        let answer = |card: &RawDevice| {
            let facts = card.facts.iter().map(|(name, _)| name.to_string());
            let since = self.0.get(&card.info.id).and_then(|last| last.incomplete_since);
            Answer {
                missing_right: card.missing_right.clone(),
                queries: facts.chain(card.checks.iter().map(|(name, _)| name.clone())).collect(),
                has_listed_partitions: card.partitions.is_some(),
                incomplete_since: card.may_have_links.then(|| since.unwrap_or(now)),
            }
        };
        self.0 = cards.iter().map(|card| (card.info.id.clone(), answer(card))).collect();
    }

    pub fn of(&self, card: &KnownCard) -> Answer {
        self.0.get(&card.info.id).cloned().unwrap_or_default()
    }
}

impl Answer {
    /// Counts the ports of which no answer since the boot has said where they lead, or that may yet come up.
    pub fn unknown_ports(&self, card: &KnownCard, now: Instant) -> usize {
        let count = |kind| card.ports.iter().filter(|port| **port == kind).count();
        let coming = if self.is_registering(now) { count(Port::Nowhere) } else { 0 };
        (count(Port::Unknown) + coming)
            .max((self.incomplete_since.is_some() && working_ports(card) == 0).into())
    }

    /// Says whether the card's ports may still be coming up.
    pub fn is_registering(&self, now: Instant) -> bool {
        self.incomplete_since.is_some_and(|since| now - since < REGISTRATION_TIME)
    }

    /// Says whether the card is set up for partitions, and those could not be listed.
    pub fn has_unknown_partitions(&self, card: &KnownCard) -> bool {
        card.partition_mode().is_some()
            && card.partitions.is_empty()
            && !self.has_listed_partitions
            && !card.is_lost
    }
}
