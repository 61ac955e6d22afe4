//! Chooses among a source's cards by the keys `only` and `except`, in the same way for both programs. No I/O.

use anyhow::{Error, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::keys::Keys;
use crate::model::{Address, DeviceInfo};

const MAX_ENTRIES: usize = 1024;

/// Keeps the cards that any of its rules keeps. With no rule, it keeps all.
///
/// A rule of the plugin has at most its own. The sidecar has one for each rule of its source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardFilter(Vec<CardLists>);

/// The two keys of one rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CardLists {
    pub only: Option<Vec<CardEntry>>,
    #[serde(default)]
    pub except: Vec<CardEntry>,
}

/// Names a card by its id, its PCI address or its number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct CardEntry(String);

/// All the names by which an entry may call one card.
#[derive(Debug, Default)]
pub struct CardNames {
    /// Leaves out any id that differs between the programs, such as Intel's `card1`.
    pub ids: Vec<String>,
    /// Lists its PCI address, and for a virtual function that of its card too.
    pub addresses: Vec<Address>,
    /// Its place among all of the source's cards, also those that no rule can offer.
    pub number: usize,
    /// Is true if it has never answered, so that an id in `only` which matches no other card may be its own.
    pub is_id_unknown: bool,
}

/// Says which of some cards a filter keeps.
#[derive(Debug, PartialEq, Eq)]
pub struct Chosen {
    pub is_kept: Vec<bool>,
    /// Names the entries that match no card.
    pub warnings: Vec<String>,
}

impl CardFilter {
    pub fn any_of(rules: impl IntoIterator<Item = CardLists>) -> Self {
        let rules = rules.into_iter().collect_vec();
        Self(if rules.contains(&CardLists::default()) { Vec::new() } else { rules })
    }

    /// Makes the filter that keeps the cards of both.
    pub fn or(self, other: Self) -> Self {
        Self(if self.keeps_all() || other.keeps_all() { Vec::new() } else { [self.0, other.0].concat() })
    }

    /// Reads a rule's keys.
    pub fn read(keys: &mut Keys) -> Self {
        let lists =
            CardLists { only: keys.optional("only"), except: keys.optional("except").unwrap_or_default() };
        for (key, entries) in [("only", lists.only.as_ref()), ("except", Some(&lists.except))] {
            let message = format!("`{key}` is over the limit of {MAX_ENTRIES} entries");
            keys.check(entries.map_or(0, Vec::len) <= MAX_ENTRIES, key, &message);
        }
        let is_blank = keys.entries().iter().any(|entry| entry.key == "only") && !keys.has("only");
        let is_empty = is_blank || lists.only.as_ref().is_some_and(Vec::is_empty);
        keys.check(!is_empty, "only", "`only` lists no card; to offer all, remove it");
        Self::any_of([lists])
    }

    pub fn lists(&self) -> &[CardLists] {
        &self.0
    }

    pub fn keeps_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_numbers(&self) -> bool {
        let mut entries = self.0.iter().flat_map(|lists| lists.only.iter().flatten().chain(&lists.except));
        entries.any(|entry| entry.0.parse::<usize>().is_ok())
    }

    /// Chooses among all of a source's cards.
    pub fn choose(&self, cards: &[CardNames]) -> Chosen {
        let mut is_kept = vec![self.keeps_all(); cards.len()];
        let mut unmatched = Vec::new();
        for CardLists { only, except } in &self.0 {
            let mut rule_keeps = vec![only.is_none(); cards.len()];
            let listed = only.iter().flatten().map(|entry| ("only", entry, true));
            for (key, entry, keeps) in listed.chain(except.iter().map(|entry| ("except", entry, false))) {
                let mut matches = entry.find(cards);
                if matches.is_empty() {
                    unmatched.push((key, &entry.0));
                    matches.extend(cards.iter().positions(|card| keeps && entry.may_be(card)));
                }
                matches.into_iter().for_each(|at| rule_keeps[at] = keeps);
            }
            is_kept.iter_mut().zip(rule_keeps).for_each(|(is_kept, keeps)| *is_kept |= keeps);
        }
        let has_ids = cards.iter().any(|card| !card.ids.is_empty());
        let hint =
            if has_ids || cards.is_empty() { "" } else { "; these cards go by PCI address or number only" };
        let warning = |(key, entry)| format!("the entry {entry:?} of `{key}` matches no card{hint}");
        Chosen { is_kept, warnings: unmatched.into_iter().unique().map(warning).collect() }
    }
}

impl CardEntry {
    /// Says whether it may name a card of which too little is known to tell.
    fn may_be(&self, card: &CardNames) -> bool {
        let is_address = Address::from_typed(&self.0).is_some();
        card.is_id_unknown && self.0.parse::<usize>().is_err() && (!is_address || card.addresses.is_empty())
    }

    /// Returns the positions of the cards that it names. If a card has the id `2`, that entry means it, and not the third card.
    fn find(&self, cards: &[CardNames]) -> Vec<usize> {
        let address = Address::from_typed(&self.0);
        let number = self.0.parse().ok();
        let ways: [&dyn Fn(&CardNames) -> bool; 3] = [
            &|card| card.ids.contains(&self.0),
            &|card| {
                address.is_some_and(|address| card.addresses.contains(&address))
                    || number == Some(card.number)
            },
            &|card| card.ids.iter().any(|id| id.eq_ignore_ascii_case(&self.0)),
        ];
        let mut matches = ways.iter().map(|is_match| cards.iter().positions(is_match).collect_vec());
        matches.find(|matches| !matches.is_empty()).unwrap_or_default()
    }
}

impl TryFrom<Value> for CardEntry {
    type Error = Error;

    fn try_from(value: Value) -> Result<Self, Error> {
        let text = match &value {
            Value::String(text) => text.trim().to_owned(),
            Value::Number(number) if number.is_u64() => number.to_string(),
            _ => bail!("{value} names no card; write a number from 0, or a PCI address or an id in quotes"),
        };
        ensure!(!text.is_empty() && !text.contains(','), "{text:?} is not one card; give each its own entry");
        Ok(Self(text))
    }
}

impl CardNames {
    /// Numbers the cards in PCI order if each has an address, and else as they come.
    pub fn numbered(mut cards: Vec<Self>) -> Vec<Self> {
        let has_addresses = cards.iter().all(|card| !card.addresses.is_empty());
        let order =
            cards.iter_mut().sorted_by_key(|card| card.addresses.first().copied().filter(|_| has_addresses));
        order.enumerate().for_each(|(number, card)| card.number = number);
        cards
    }

    /// Names the devices of a topology file.
    pub fn of_devices(devices: &[DeviceInfo]) -> Vec<Self> {
        Self::numbered(devices.iter().map(Self::from).collect())
    }
}

impl From<&DeviceInfo> for CardNames {
    fn from(info: &DeviceInfo) -> Self {
        Self { ids: vec![info.id.clone()], addresses: info.pci.into_iter().collect(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn choose(rules: Value, cards: &[(&str, &str)]) -> (String, Vec<String>) {
        let card = |&(id, pci): &(&str, &str)| DeviceInfo { pci: pci.parse().ok(), ..DeviceInfo::new(id) };
        let filter = CardFilter::any_of(serde_json::from_value::<Vec<CardLists>>(rules).unwrap());
        let chosen = filter.choose(&CardNames::of_devices(&cards.iter().map(card).collect_vec()));
        (chosen.is_kept.iter().positions(|&is_kept| is_kept).map(|at| cards[at].0).join(" "), chosen.warnings)
    }

    const CARDS: [(&str, &str); 3] =
        [("GPU-c", "0000:3a:00.0"), ("GPU-a", "0000:1a:00.0"), ("GPU-b", "0000:2a:00.0")];

    #[test]
    fn a_card_goes_by_its_number_its_id_and_any_spelling_of_its_address() {
        for entry in [json!(0), json!("0"), json!(" gpu-A"), json!("00000000:1A:00.0"), json!("1a:00.0")] {
            assert_eq!(choose(json!([{"only": [entry]}]), &CARDS), ("GPU-a".into(), vec![]));
            assert_eq!(choose(json!([{"except": [entry]}]), &CARDS), ("GPU-c GPU-b".into(), vec![]));
        }
    }

    #[test]
    fn except_wins_within_a_rule_and_any_rule_keeps_a_card() {
        assert_eq!(choose(json!([{"only": [0, 1], "except": ["GPU-b"]}]), &CARDS).0, "GPU-a");
        assert_eq!(choose(json!([{"only": ["GPU-a"]}, {"except": [0, "3a:00.0"]}]), &CARDS).0, "GPU-a GPU-b");
        assert_eq!(choose(json!([{"only": [0]}, {}]), &CARDS).0, "GPU-c GPU-a GPU-b");
    }

    #[test]
    fn an_entry_that_matches_nothing_keeps_nothing_and_is_a_warning() {
        let warning = "the entry \"3\" of `only` matches no card";
        assert_eq!(choose(json!([{"only": [3]}]), &CARDS), (String::new(), vec![warning.into()]));
    }

    #[test]
    fn an_id_comes_before_a_number_and_cards_without_addresses_keep_their_order() {
        let cards = [("b", "0000:2a:00.0"), ("0", ""), ("a", "0000:1a:00.0")];
        assert_eq!(choose(json!([{"only": [0, 2]}]), &cards).0, "0 a");
    }
}
