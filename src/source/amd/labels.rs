//! Derives the labels of AMD's node labeller from what is known of the cards. No I/O.

use itertools::Itertools;

use super::card::DEVICE_ID;
use crate::source::tracker::DriverCard;

/// Returns each label's key and value. Like that labeller, it counts each partition as a GPU, except for the device id.
/// That is in a PCI file, which only a card's first partition has.
pub fn of_node_labeller(cards: &[DriverCard]) -> Vec<(String, String)> {
    let gpus = cards.iter().flat_map(|card| match &card.partitions {
        Some(partitions) => partitions.iter().map(|(_, info)| info).collect(),
        None => vec![&card.info],
    });
    let facts = gpus.flat_map(|info| {
        let product = info.model.as_ref().map(|model| model.replace(' ', "_").replace(['(', ')'], ""));
        let memory = info.memory_mib.map(|mib| format!("{}G", mib.saturating_add(512) / 1024));
        [("product-name", product), ("vram", memory)]
    });
    let facts = facts.chain(cards.iter().map(|card| ("device-id", card.facts.get(DEVICE_ID).cloned())));
    let counts =
        facts.filter_map(|(name, value)| Some((name, value?))).sorted().dedup_with_count().collect_vec();

    let mut labels = Vec::new();
    for (count, (name, value)) in &counts {
        let is_only_value = counts.iter().all(|(_, other)| other.0 != *name || other.1 == *value);
        let plain = |domain| (format!("{domain}/gpu.{name}"), value.clone());
        let counted = |domain| (format!("{domain}/gpu.{name}.{value}"), count.to_string());
        if is_only_value {
            labels.extend([plain("amd.com"), counted("beta.amd.com"), plain("beta.amd.com")]);
        } else {
            labels.extend([counted("amd.com"), counted("beta.amd.com")]);
        }
    }
    labels
}

/// Lists how the keys start of the labels that a failed query leaves open, or a card that has never answered.
pub fn unknown(cards: &[DriverCard], has_unknown_card: bool) -> Vec<String> {
    let lacks = |has: fn(&DriverCard) -> bool| !cards.iter().all(has);
    let facts = [
        ("device-id", lacks(|card| card.facts.contains_key(DEVICE_ID))),
        // Some cards never have a name, and the others take it from their like.
        ("product-name", !cards.is_empty() && cards.iter().all(|card| card.info.model.is_none())),
        ("vram", lacks(|card| card.info.memory_mib.is_some())),
    ];
    // A dot leaves only the counts open.
    let starts = facts.into_iter().filter(|(_, is_lacking)| *is_lacking || has_unknown_card);
    let starts = starts.map(|(name, is_lacking)| format!("gpu.{name}{}", if is_lacking { "" } else { "." }));
    starts.flat_map(|start| ["amd.com", "beta.amd.com"].map(|domain| format!("{domain}/{start}"))).collect()
}
