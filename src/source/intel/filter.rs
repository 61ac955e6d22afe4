//! Applies `only` and `except` to Intel's cards, for both programs.
//!
//! Numbers follow sysfs, since xpumanager may list other cards, as it does without the integrated one.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::sysfs;
use crate::{
    card_filter::{CardFilter, CardNames},
    pci::Address,
    source::prelude::*,
};

/// Names the history that has each card that sysfs has listed since the boot, so that a lost one keeps its number.
const HISTORY: &str = "intel-sysfs";

/// Returns the addresses of the cards and virtual functions that the filter leaves out, and its warnings.
///
/// `others` lists the cards that xpumanager knows. If sysfs has none of them, they are another node's, and only they count.
pub fn left_out(
    host: &Host,
    filter: &CardFilter,
    others: &[Address],
) -> Result<(HashSet<Address>, Vec<String>)> {
    if filter.keeps_all() {
        return Ok(Default::default());
    }
    let mut card_of: BTreeMap<_, _> = sysfs::addresses(host)?.into_iter().collect();
    let seen = host.histories.of(HISTORY).update(|known| {
        card_of.values().for_each(|&card| known.card(&card.to_string()).info.pci = Some(card));
        known.cards.values().filter_map(|card| card.info.pci).collect_vec()
    });
    card_of.extend(seen.into_iter().map(|card| (card, card)));
    if !others.is_empty() && !others.iter().any(|address| card_of.contains_key(address)) {
        card_of.clear();
    }
    others.iter().for_each(|&address| _ = card_of.entry(address).or_insert(address));

    let cards = card_of.values().sorted().dedup().collect_vec();
    let names = |(&own, card): (&Address, &Address)| CardNames {
        ids: Vec::new(),
        addresses: vec![own, *card],
        number: cards.partition_point(|other| *other < card),
    };
    let chosen = filter.choose(&card_of.iter().map(names).collect_vec());
    let left_out = card_of.keys().zip(chosen.is_kept).filter(|(_, is_kept)| !is_kept);
    Ok((left_out.map(|(address, _)| *address).collect(), chosen.warnings))
}
