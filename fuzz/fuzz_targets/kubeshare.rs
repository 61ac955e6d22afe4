//! Fuzzes the reader of KubeShare's lines.
#![no_main]

use linkmap_k8s::kubeshare::{CardList, QuotaTable};

libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Ok(table) = QuotaTable::parse(input) {
        let written = table.to_string();
        assert_eq!(QuotaTable::parse(&written).unwrap().to_string(), written);
    }
    if let Ok(cards) = CardList::parse(input) {
        assert_eq!(CardList::parse(&cards.to_string()).unwrap(), cards);
    }
});
