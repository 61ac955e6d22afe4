//! Offers any node under /dev.

mod filter;
mod smarter;
pub mod smarter_config;
mod walk;

use std::collections::HashMap;

use itertools::Itertools;

use self::{smarter::SmarterScanner, smarter_config::SmarterConfig, walk::Match};
use crate::{
    settings::{Pattern, ResourceName},
    source::prelude::*,
};

/// Says which nodes a `dev` rule offers.
#[derive(Clone, Debug, PartialEq)]
pub enum Settings {
    /// Every node that the key `match` matches joins one resource.
    Match { name: ResourceName, pattern: Pattern },
    /// Each node that smarter-device-manager's config matches is a resource of its own.
    Smarter(SmarterConfig),
}

impl Source for Settings {
    const INFO: SourceInfo = SourceInfo {
        name: "dev",
        works_without_keys: false,
        is_default: false,
        has_cards: false,
        has_tiles: false,
        has_sriov: false,
        partitions: None,
        limits: &[LimitName::Hami, LimitName::Split, LimitName::Vcuda, LimitName::Gemini],
    };

    fn read(keys: &mut Keys, rule: &CommonSettings) -> Option<Self> {
        keys.require("match");
        Some(Self::Match { pattern: keys.pattern("match")?, name: rule.name.clone()? })
    }

    fn scanner(&self, _: History) -> Box<dyn Scanner> {
        match self.clone() {
            Self::Match { name, pattern } => Box::new(MatchScanner { name, pattern, ids: HashMap::new() }),
            Self::Smarter(config) => Box::new(SmarterScanner::new(config)),
        }
    }

    fn finds_same_devices(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Match { pattern: a, .. }, Self::Match { pattern: b, .. }) if a == b)
    }
}

/// Offers each matching node once, with its path below /dev as its id.
struct MatchScanner {
    name: ResourceName,
    pattern: Pattern,
    /// Maps each node's own path to the id under which it was last offered.
    ids: HashMap<String, String>,
}

impl Scanner for MatchScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let mut scan = Scan::default();
        let mut matches = walk::find(host, |name| self.pattern.is_match(name), watch, &mut scan)?;
        if !rule.cards.keeps_all() {
            matches = filter::keep_chosen(host, rule, &self.pattern, matches, &mut scan);
        }
        // A node keeps the id that it has. A new one gets its own name rather than that of a link.
        let rank = |found: &Match| (self.ids.get(&found.node.target) != Some(&found.name), found.is_link);
        let ranked = matches.into_iter().sorted_by_key(rank);

        let mut resource = Resource::new(self.name.as_str().into(), rule, &LinkmapVariable);
        self.ids.clear();
        // A second id would let two pods hold a node.
        let mut by_number = HashMap::new();
        for found in ranked {
            match by_number.get(&found.node.number) {
                Some(first) => scan.skipped.push(format!("{}: it is the same node as {first}", found.name)),
                None if found.name.contains(',') => {
                    scan.warnings.push(format!("{} is skipped: an id cannot hold a comma", found.name))
                }
                None => {
                    by_number.insert(found.node.number.clone(), found.name.clone());
                    self.ids.insert(found.node.target.clone(), found.name.clone());
                    resource.devices.push(found.into_device());
                }
            }
        }
        resource.devices.shrink_to_fit();
        resource.devices.sort_unstable_by(|a, b| a.info.id.cmp(&b.info.id));
        scan.resources.push(resource.into());
        Ok(scan)
    }
}
