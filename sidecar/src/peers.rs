//! Agrees with the node's other sidecars of the same label file, as those of two Helm releases.
//!
//! Each counts the cards of all. If their other flags differ, only those with the first set of flags write.

use std::path::Path;

use linkmap::{config::CardFilter, labels::Writer};
use serde::{Deserialize, Serialize};

use crate::args::{Args, Input};

/// Says what one sidecar stands for.
#[derive(Clone, Serialize, Deserialize)]
struct Peer {
    cards: CardFilter,
    /// Has the flags that change its labels, while its readings are good. Those with vendors' labels sort first.
    flags: Option<String>,
}

/// Represents this sidecar among the others.
pub struct Peers {
    writer: Writer,
    cards: CardFilter,
    flags: String,
    others: Vec<Peer>,
}

impl Peers {
    pub fn new(label_file: &Path, args: &Args) -> Self {
        let Input { vendor_labels, partitions, from, ignore_xids, recover_after_seconds, .. } = &args.input;
        let flags = (
            !vendor_labels,
            partitions,
            from,
            ignore_xids,
            recover_after_seconds,
            args.expiry,
            &args.xe_links,
        );
        Self {
            writer: Writer::new(label_file),
            cards: args.input.card_filter(),
            flags: format!("{flags:?}"),
            others: Vec::new(),
        }
    }

    /// Tells the others whether this sidecar's readings are good, and returns the cards of all.
    pub fn exchange(&mut self, is_reading: bool) -> CardFilter {
        self.others = self
            .writer
            .exchange(&Peer { cards: self.cards.clone(), flags: is_reading.then(|| self.flags.clone()) });
        self.others.iter().fold(self.cards.clone(), |cards, other| cards.or(other.cards.clone()))
    }

    /// Says whether another sidecar keeps the file. After a failed reading, any with a good one does.
    pub fn is_left_to_another(&self, is_reading: bool) -> bool {
        self.others.iter().flat_map(|other| &other.flags).any(|flags| !is_reading || *flags < self.flags)
    }
}
