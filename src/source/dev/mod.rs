//! Offers any node under /dev, alone or in groups.

mod filter;
pub mod generic_config;
mod groups;
mod smarter;
pub mod smarter_config;
mod walk;

use std::collections::HashMap;

use itertools::Itertools;

use self::{groups::Groups, smarter::SmarterScanner, smarter_config::SmarterConfig, walk::Match};
use crate::{
    config::{Pattern, ResourceName},
    model::Sharing,
    source::prelude::*,
};

/// Says what follows where another plugin's config has one device in two resources.
pub const ONE_AT_A_TIME: &str =
    "unless both have a count above 1, a pod that holds one keeps other pods from the other";

/// Says which nodes a `dev` rule offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settings {
    /// Every node that the key `match` matches joins one resource.
    Match { name: ResourceName, pattern: Pattern },
    /// The key `groups` makes each device of one or more paths.
    Groups(Groups),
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
        order: None,
    };

    fn read(keys: &mut Keys, rule: &CommonSettings) -> Option<Self> {
        keys.check(keys.has("match") || keys.has("groups"), "match", "this source needs `match` or `groups`");
        keys.check(!keys.has("match") || !keys.has("groups"), "groups", "choose one of `match` and `groups`");
        match (keys.pattern("match"), read_groups(keys, rule)) {
            (Some(pattern), _) => Some(Self::Match { pattern, name: rule.name.clone()? }),
            (None, groups) => groups.map(Self::Groups),
        }
    }

    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        match self.clone() {
            Self::Match { name, pattern } => {
                let history = histories.of(Self::INFO.name);
                Box::new(MatchScanner { name, pattern, ids: HashMap::new(), history })
            }
            Self::Groups(groups) => Box::new(groups),
            Self::Smarter(config) => Box::new(SmarterScanner { config, owners: HashMap::new() }),
        }
    }

    fn finds_same_devices(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Match { pattern: a, .. }, Self::Match { pattern: b, .. }) if a == b)
    }
}

fn read_groups(keys: &mut Keys, rule: &CommonSettings) -> Option<Groups> {
    let values: Vec<serde_json::Value> = keys.optional("groups")?;
    let mut errors = Vec::new();
    let groups =
        groups::config::read(&values, &mut errors).map_err(|error| errors.push(format!("{error:#}")));
    errors.iter().for_each(|error| keys.check(false, "groups", error));
    let groups = Groups { groups: groups.ok()?, name: rule.name.clone()?, warnings: Vec::new() };
    if groups.most_replicas().is_some() {
        let with_share = "a `count` above 1 does not go with `share`";
        keys.check(rule.allocation.sharing() == Sharing::Whole, "groups", with_share);
        let with_dra =
            "a `count` above 1 does not go with `api: dra`; let several pods name one ResourceClaim";
        keys.check(!rule.allocation.is_dra(), "groups", with_dra);
    }
    Some(groups)
}

/// Offers each matching node once, with its path below /dev as its id.
struct MatchScanner {
    name: ResourceName,
    pattern: Pattern,
    /// Maps each node's own path to the id under which it was last offered.
    ids: HashMap<String, String>,
    history: History,
}

impl Scanner for MatchScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let mut scan = Scan::default();
        let mut matches = walk::find(host, |name| self.pattern.is_match(name), watch, &mut scan)?;
        if !rule.cards.keeps_all() {
            matches = filter::keep_chosen(&self.history, rule, &self.pattern, matches, &mut scan);
        }
        // A node keeps the id that it has. A new one gets its own name rather than that of a link.
        let rank = |found: &Match| (self.ids.get(&found.node.target) != Some(&found.name), found.is_link);
        let ranked = matches.into_iter().sorted_by_key(rank);

        let mut resource = rule.resource(self.name.as_str().into(), &LinkmapVariable);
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
