//! Finds a card in the histories of the node's programs by any name that either gives it, and forgets it there.

use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::cards::{ALIAS, KnownCard, KnownCards};
use crate::{
    model::Access,
    state::{Place, StateDir, Store},
};

/// Returns the UUID or PCI address of the card with this name. The name of a tile or a partition finds its card.
pub fn find_card(features_dir: &Path, name: &str) -> Result<Option<String>> {
    key_of(&open_all(features_dir, Access::ReadOnly)?, name.trim())
}

/// Removes a card from the history of every program on the node, and returns a line for each file that had it.
pub fn forget(features_dir: &Path, card: &str) -> Result<String> {
    let stores = open_all(features_dir, Access::ReadWrite)?;
    let name = card.trim();
    let without_resource = name.splitn(3, '/').nth(2).unwrap_or(name);
    let key = key_of(&stores, name)?.or(key_of(&stores, without_resource)?);
    let mut report = String::new();
    let mut others = Vec::new();
    for store in &stores {
        let mut locked = store.lock();
        for (file, mut known) in locked.contents().records.clone() {
            if known.forget(key.as_deref().unwrap_or(name)) {
                locked.set(&file, known.clone());
                locked.save()?;
                report += &format!("forgot {card} in {}\n", store.path(&file).display());
            }
            others.extend(known.cards.into_keys());
        }
    }
    let others = if others.is_empty() { "none".into() } else { others.iter().unique().join(", ") };
    let directory = StateDir::path_in(features_dir).display().to_string();
    ensure!(!report.is_empty(), "no history in {directory} has the card {card:?}; they have {others}");
    Ok(report)
}

fn open_all(features_dir: &Path, access: Access) -> Result<Vec<Store<KnownCards>>> {
    let state = StateDir::new(features_dir, access);
    let stores = state.history_names()?.iter().map(|name| state.open(Place::History { name })).collect_vec();
    stores.iter().for_each(Store::refresh);
    Ok(stores)
}

fn key_of(stores: &[Store<KnownCards>], name: &str) -> Result<Option<String>> {
    let contents = stores.iter().map(Store::contents).collect_vec();
    let cards = contents.iter().flat_map(|contents| contents.records.values()).flat_map(|known| &known.cards);
    let named = cards.filter(|(key, card)| key.eq_ignore_ascii_case(name) || is_called(card, name));
    // The number of a lost card passes to another.
    let best =
        named.max_set_by_key(|(key, card)| (*key == name, key.eq_ignore_ascii_case(name), !card.is_lost));
    let keys = best.into_iter().map(|(key, _)| key).unique().collect_vec();
    ensure!(
        keys.len() < 2,
        "several cards have had the name {name:?}; name one of {}",
        keys.iter().join(", ")
    );
    Ok(keys.first().map(|key| key.to_string()))
}

fn is_called(card: &KnownCard, name: &str) -> bool {
    let tiles = (0..card.info.tiles.unwrap_or(0)).map(|tile| format!("{}-tile{tile}", card.info.id));
    let others =
        card.facts.get(ALIAS).into_iter().chain(card.partitions.iter().map(|partition| &partition.id));
    others.chain([&card.info.id]).cloned().chain(tiles).any(|own| own.eq_ignore_ascii_case(name))
}
