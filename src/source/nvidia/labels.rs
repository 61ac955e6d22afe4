//! Derives the clique, and the labels of NVIDIA's GPU Feature Discovery, from what is known of the cards. No I/O.

use itertools::Itertools;

use super::checks;
use crate::{labels::facts, model::PartitionStrategy, source::tracker::DriverCard};

/// These name a card's facts: its NVLink domain, its compute capability as in `9.0`, and the driver's version.
pub const CLIQUE: &str = "clique";
pub const COMPUTE: &str = "compute";
pub const DRIVER_VERSION: &str = "driver-version";

/// Returns the value that the cards have for a fact, and fails if they differ. Lost cards count only if no other has one.
fn agreed<'a>(cards: &'a [DriverCard], fact: &str) -> Result<Option<&'a str>, ()> {
    let with_fact = cards.iter().filter_map(|card| Some((card.is_lost, card.facts.get(fact)?.as_str())));
    let values = with_fact.min_set_by_key(|(is_lost, _)| *is_lost).into_iter().map(|(_, value)| value);
    values.dedup().at_most_one().map_err(drop)
}

/// Returns the node's multi-node NVLink domain, if it is in one.
pub fn clique(cards: &[DriverCard], warnings: &mut Vec<String>) -> Option<String> {
    let warning = "the cards are in different NVLink cliques, so the node gets no label for one";
    agreed(cards, CLIQUE).map_err(|()| warnings.push(warning.into())).ok()?.map(String::from)
}

/// Returns each label's key and value. One on which the cards differ is left out, where NVIDIA's takes any card's.
pub fn of_feature_discovery(cards: &[DriverCard], strategy: PartitionStrategy) -> Vec<(String, String)> {
    let fact = |name| agreed(cards, name).ok().flatten();
    let mut labels = Vec::new();
    labels.extend(fact(CLIQUE).map(|clique| ("gpu.clique".into(), clique.into())));
    if let Some(version) = fact(DRIVER_VERSION) {
        let parts = version.split('.').chain([""; 2]).take(3).chain([version]);
        let keys = ["major", "minor", "revision", "full"].map(|name| format!("cuda.driver-version.{name}"));
        labels.extend(keys.into_iter().zip(parts.map(String::from)));
    }
    if let Some((major, minor)) = fact(COMPUTE).and_then(|version| version.split_once('.')) {
        let values = [("compute.major", major), ("compute.minor", minor), ("family", family(major, minor))];
        labels.extend(values.map(|(name, value)| (format!("gpu.{name}"), value.into())));
    }

    let offered = cards.iter().flat_map(|card| products(card, strategy)).collect_vec();
    if let Ok(Some(product)) = offered.iter().map(|(product, _)| product).all_equal_value() {
        labels.push(("gpu.product".into(), product.clone()));
        labels.push(("gpu.count".into(), offered.len().to_string()));
        let memory = offered.iter().filter_map(|(_, mib)| *mib).min();
        labels.extend(memory.map(|mib| ("gpu.memory".into(), mib.to_string())));
    }
    labels.into_iter().map(|(name, value): (String, _)| (format!("nvidia.com/{name}"), value)).collect()
}

/// Lists how the keys start of the labels that a failed query leaves open, or a card that has never answered.
pub fn unknown(cards: &[DriverCard], has_unknown_card: bool, strategy: PartitionStrategy) -> Vec<String> {
    let is_open = |fact: &str| {
        agreed(cards, fact) == Ok(None)
            && (cards.is_empty() && has_unknown_card
                || cards.iter().any(|card| !card.is_lost && !card.answered.iter().any(|name| name == fact)))
    };
    let offered = cards.iter().flat_map(|card| products(card, strategy)).collect_vec();
    let has_unknown_layout = |card: &DriverCard| {
        let is_whole = card.partitions.is_none() && !card.is_lost;
        card.has_unknown_partitions || is_whole && card.answered.iter().all(|name| name != checks::MIG)
    };
    let lacks_product = offered.iter().any(|(product, _)| product.is_none())
        || cards.is_empty() && has_unknown_card
        || strategy == PartitionStrategy::Single && cards.iter().any(has_unknown_layout);
    let starts = [
        ("gpu.clique", is_open(CLIQUE)),
        ("cuda.driver-version.", is_open(DRIVER_VERSION)),
        ("gpu.compute.", is_open(COMPUTE)),
        ("gpu.family", is_open(COMPUTE)),
        ("gpu.product", lacks_product),
        ("gpu.count", lacks_product || has_unknown_card),
        ("gpu.memory", lacks_product || !offered.is_empty() && offered.iter().all(|(_, mib)| mib.is_none())),
    ];
    let starts =
        starts.into_iter().filter(|(_, is_open)| *is_open).map(|(start, _)| format!("nvidia.com/{start}"));
    starts.chain(is_open(CLIQUE).then(|| facts::key("nvidia", CLIQUE))).collect()
}

/// Returns the product and the memory of a card, or under `single` those of each of its instances.
fn products(card: &DriverCard, strategy: PartitionStrategy) -> Vec<(Option<String>, Option<u64>)> {
    let model = card.info.model.as_deref();
    let Some(instances) = card.partitions.as_ref().filter(|_| strategy == PartitionStrategy::Single) else {
        return vec![(model.map(product), card.info.memory_mib)];
    };
    let name =
        |profile: Option<&String>| Some(product(&format!("{} MIG {}", model?, profile?.replace('+', "."))));
    instances.iter().map(|(instance, _)| (name(instance.profile.as_ref()), instance.memory_mib)).collect()
}

fn product(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_. ".contains(c), "").split_whitespace().join("-")
}

fn family(major: &str, minor: &str) -> &'static str {
    match (major, minor.parse::<u32>().unwrap_or(0)) {
        ("1", _) => "tesla",
        ("2", _) => "fermi",
        ("3", _) => "kepler",
        ("5", _) => "maxwell",
        ("6", _) => "pascal",
        ("7", ..5) => "volta",
        ("7", _) => "turing",
        ("8", ..9) => "ampere",
        ("8", _) => "ada-lovelace",
        ("9", _) => "hopper",
        ("10" | "12", _) => "blackwell",
        ("13", _) => "rubin",
        _ => "undefined",
    }
}
