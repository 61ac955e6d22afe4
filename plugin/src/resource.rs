//! One resource as the kubelet sees it: a pool, cut into units by the rule's way of sharing. No I/O.

mod prefer;
mod units;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{graph::Graph, share::Policy};

pub use self::{prefer::Hint, units::Unit};
use crate::{
    config::{self, Links, Rule},
    grant::Grant,
    kubelet::proto::DeviceList,
    source::{Card, Held, Pool},
};

#[derive(Debug)]
pub struct Resource {
    pub rule: Arc<Rule>,
    pub pool: Pool,
    pub graph: Graph,
    /// Card by card.
    pub units: Vec<Unit>,
    pub warnings: Vec<String>,
    by_id: HashMap<String, usize>,
}

/// A set of ids that can be served.
pub struct Admitted<'a> {
    pub held: Held<'a>,
    pub units: usize,
    pub is_connected: bool,
}

impl Resource {
    pub fn new(rule: Arc<Rule>, pool: Pool) -> Result<Self> {
        // The rule is about the source's cards, not about a pool with a shape of its own.
        let plain = Rule::default();
        let (units, warnings) =
            units::cut(&pool, if pool.fixed_replicas.is_some() { &plain.share } else { &rule.share })?;
        let by_id = units.iter().map(|unit| unit.id.clone()).zip(0..).collect();
        Ok(Self { graph: Graph::new(&pool.topology()), rule, pool, units, warnings, by_id })
    }

    pub fn name(&self) -> &str {
        &self.pool.name
    }

    /// The rule, unless the pool has a shape of its own, as Intel's monitoring resource has.
    fn settings(&self) -> Option<&Rule> {
        self.pool.fixed_replicas.is_none().then_some(&self.rule)
    }

    pub fn assigned_by(&self) -> Option<&str> {
        self.settings()?.assigned_by.as_deref()
    }

    pub fn unit_mib(&self) -> Option<u64> {
        Some(self.settings()?.share.memory?.0)
    }

    pub fn limit(&self) -> config::Limit {
        self.settings().map(|rule| rule.share.limit).unwrap_or_default()
    }

    pub fn requires_links(&self) -> bool {
        self.rule.links == Links::Require
    }

    pub fn policy(&self) -> Policy {
        match self.rule.share.policy {
            _ if self.unit_mib().is_some() => Policy::OneCard,
            Some(config::Policy::Pack) => Policy::Pack,
            Some(config::Policy::Spread) | None => Policy::Spread,
        }
    }

    pub fn unit(&self, id: &str) -> Option<&Unit> {
        self.by_id.get(id).map(|&at| &self.units[at])
    }

    pub fn card_of(&self, id: &str) -> Option<&Card> {
        self.unit(id).map(|unit| &self.pool.cards[unit.card])
    }

    pub fn device_list(&self) -> DeviceList {
        let entry = |unit: &Unit| units::entry(unit.id.clone(), unit.healthy, &self.pool.cards[unit.card]);
        DeviceList { devices: self.units.iter().map(entry).collect() }
    }

    pub fn admit(&self, ids: &[String]) -> Result<Admitted<'_>> {
        let name = self.name();
        ensure!(!ids.is_empty(), "no device of {name} was named");
        let position =
            |id: &String| self.by_id.get(id).copied().with_context(|| format!("{name} has no device {id:?}"));
        let positions: Vec<_> = ids.iter().map(position).try_collect()?;
        let units = positions.into_iter().sorted_unstable().dedup().map(|at| &self.units[at]).collect_vec();
        if let Some(unit) = units.iter().find(|unit| !unit.healthy) {
            anyhow::bail!("the device {:?} of {name} is unhealthy", unit.id);
        }

        let cards = units.iter().map(|unit| unit.card).dedup().collect_vec();
        let held = Held {
            pool: &self.pool,
            cards: cards.iter().map(|&card| &self.pool.cards[card]).collect(),
            functions: units
                .iter()
                .filter_map(|unit| self.pool.cards[unit.card].functions.get(unit.function?))
                .collect(),
            mib: self.unit_mib().map(|mib| mib.saturating_mul(units.len() as u64)),
        };
        ensure!(
            held.mib.is_none() || cards.len() == 1,
            "a memory share must sit on one card, but these {} units of {name} span the cards {}: no one card had room. \
             The scheduler sees only the node's total; linkmap-manager checks each card",
            units.len(),
            held.card_ids()
        );
        Ok(Admitted { is_connected: self.graph.is_connected(&cards), units: units.len(), held })
    }

    /// Everything but what the limit adds.
    pub(crate) fn grant(&self, Admitted { held, is_connected, .. }: &Admitted) -> Result<Grant> {
        ensure!(
            *is_connected || !self.requires_links(),
            "{} has `links: require`, and links do not connect {}",
            self.name(),
            held.card_ids()
        );
        let mut grant = self.pool.common.clone();
        held.cards.iter().for_each(|card| grant.add(&card.grant));
        held.functions.iter().for_each(|function| grant.add(&function.grant));
        self.pool.dialect.complete(held, &mut grant);
        if let Some(mib) = held.mib {
            grant.env(&format!("{}_MIB", held.variable()), mib);
        }
        Ok(grant)
    }
}

#[cfg(test)]
mod tests;
