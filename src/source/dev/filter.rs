//! Applies `only` and `except` to nodes under /dev.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::walk::Match;
use crate::{config::Pattern, source::prelude::*};

/// Returns the matches whose nodes the rule keeps. An entry may name a node by any of its paths that match.
pub fn keep_chosen(
    history: &History,
    rule: &CommonSettings,
    pattern: &Pattern,
    matches: Vec<Match>,
    scan: &mut Scan,
) -> Vec<Match> {
    let by_node = matches.into_iter().into_group_map_by(|found| found.node.number.clone()).into_values();
    let describe = |paths: Vec<Match>| {
        let node = &paths[0].node;
        let names = paths.iter().map(|found| found.name.clone()).collect();
        let info = DeviceInfo { pci: node.pci(), paths: names, ..DeviceInfo::new(&node.target) };
        (sort_key(&info.id), (info, paths))
    };
    let mut nodes: BTreeMap<_, _> = by_node.map(describe).collect();
    if rule.cards.has_numbers() {
        let seen = history.remember_order(nodes.values().map(|(info, _)| info.clone()));
        for info in seen.into_iter().filter(|info| info.paths.iter().any(|name| pattern.is_match(name))) {
            // A node that has gone keeps its number. Its names may be another's by now.
            nodes.entry(sort_key(&info.id)).or_insert((DeviceInfo { paths: Vec::new(), ..info }, Vec::new()));
        }
    }
    let names = |(info, _): &(DeviceInfo, _)| CardNames { ids: info.paths.clone(), ..CardNames::from(info) };
    let names = CardNames::numbered(nodes.values().map(names).collect());
    scan.keep_chosen(&rule.cards, nodes.into_values().map(|(_, paths)| paths).collect(), &names).concat()
}

/// Orders paths so that accel2 comes before accel10.
fn sort_key(path: &str) -> (String, usize, String) {
    (path.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(), path.len(), path.to_owned())
}
