//! Any node under /dev.

mod smarter;
mod walk;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use anyhow::Result;
use itertools::Itertools;
use linkmap::topology::DeviceInfo;

use self::walk::Entry;
use super::{Card, Plain, Pool, Scan, Source, Stamps};
use crate::{config::Rule, grant::Grant, host::Host};

pub fn open(rule: Arc<Rule>, host: Host) -> Box<dyn Source> {
    match &rule.smarter {
        Some(list) => Box::new(smarter::Smarter::new(list.clone(), host)),
        None => Box::new(Pooled { rule, host, ids: HashMap::new() }),
    }
}

/// Every match joins one pool, with its path below /dev as its id.
struct Pooled {
    rule: Arc<Rule>,
    host: Host,
    /// The name under which each node is offered. A second name would let two pods hold it.
    ids: HashMap<PathBuf, String>,
}

impl Source for Pooled {
    fn scan(&mut self, watch: &mut Stamps) -> Result<Scan> {
        let mut scan = Scan::default();
        let is_match =
            |name: &str| self.rule.pattern.as_ref().is_some_and(|pattern| pattern.0.is_match(name));
        let matches = walk::matches(&self.host, is_match, watch, &mut scan);
        let rank = |entry: &Entry| (self.ids.get(&entry.target) != Some(&entry.name), entry.is_link);
        let ranked = matches.into_iter().sorted_by_key(rank);

        let mut pool = Pool::new(self.rule.name_or("", ""), &Plain);
        self.ids.clear();
        for entry in ranked {
            match self.ids.get(&entry.target) {
                Some(first) => scan.skipped.push(format!("{}: it is the same node as {first}", entry.name)),
                None if entry.name.contains(',') => {
                    scan.warnings.push(format!("{} is skipped: an id cannot hold a comma", entry.name))
                }
                None => {
                    let claim = format!(
                        "/{}",
                        entry.target.strip_prefix(&self.host.root).unwrap_or(&entry.target).display()
                    );
                    pool.cards.push(card(&entry.name, claim));
                    self.ids.insert(entry.target, entry.name);
                }
            }
        }
        pool.cards.sort_by(|a, b| a.device.id.cmp(&b.device.id));
        scan.pools.push(pool);
        Ok(scan)
    }
}

fn card(name: &str, claim: String) -> Card {
    Card::new(DeviceInfo::new(name), claim, Grant::of_nodes([format!("/dev/{name}")]))
}
