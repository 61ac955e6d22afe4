//! Applies `only` and `except` to Intel's cards, for both programs.
//!
//! Numbers follow sysfs, since xpumanager may list other cards, as it does without the integrated one.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::sysfs;
use crate::{config::CardFilter, model::Address, source::prelude::*};

/// Returns the addresses of the cards and virtual functions that the filter leaves out, and its warnings.
///
/// `others` lists the cards that xpumanager knows. If sysfs has none of those, the reading is from another node,
/// and they are numbered among themselves.
pub fn left_out(
    host: &Host,
    history: &History,
    filter: &CardFilter,
    others: &[Address],
) -> Result<(HashSet<Address>, Vec<String>)> {
    let mut card_of: BTreeMap<_, _> = sysfs::addresses(host)?.into_iter().collect();
    // This is done without a filter too, since one is often added after a card has failed.
    let seen = history.remember_addresses(card_of.values().copied());
    card_of.extend(seen.into_iter().map(|card| (card, card)));
    if !others.is_empty() && !others.iter().any(|address| card_of.contains_key(address)) {
        card_of.clear();
    }
    others.iter().for_each(|&address| _ = card_of.entry(address).or_insert(address));

    let cards = card_of.values().sorted().dedup().collect_vec();
    let names = |(&address, card): (&Address, &Address)| CardNames {
        addresses: vec![address, *card],
        number: cards.partition_point(|other| *other < card),
        ..CardNames::default()
    };
    let chosen = filter.choose(&card_of.iter().map(names).collect_vec());
    let left_out = card_of.keys().zip(chosen.is_kept).filter(|(_, is_kept)| !is_kept);
    Ok((left_out.map(|(address, _)| *address).collect(), chosen.warnings))
}
