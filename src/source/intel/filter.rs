//! Applies `only` and `except` to Intel's cards, for both programs.
//!
//! Numbers follow sysfs, since xpumanager may list other cards, as it does without the integrated one.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::{history::known_functions, sysfs};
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
    // A lost function is still listed, and so must be left out with its card.
    card_of.extend(history.update(|known| known_functions(known)));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_function_is_left_out_with_its_card() {
        let root = tempfile::tempdir().unwrap();
        let function: Address = "0000:3a:00.1".parse().unwrap();
        let history = History::default();
        history.update(|known| {
            let lost = known.card("0000:3a:00.1");
            lost.info.pci = Some(function);
            lost.facts.insert("function-of".into(), "0000:3a:00.0".into());
        });
        let filter = CardFilter::any_of([serde_json::from_str(r#"{"except": ["0000:3a:00.0"]}"#).unwrap()]);
        let (addresses, _) = left_out(&Host::new(root.path()).unwrap(), &history, &filter, &[]).unwrap();
        assert_eq!(addresses, HashSet::from([function]));
    }
}
