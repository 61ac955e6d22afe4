//! Where devices come from. A source says what exists, what it is called and what a container
//! needs in order to use it. Sharing, picking and the kubelet are no concern of its.

mod cambricon;
mod dev;
mod file;
mod intel;
mod nvidia;
mod sriov;
mod stamps;

use std::{fmt::Debug, sync::Arc};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    topology::{DeviceInfo, Link, Topology},
    vendor::DriverOutage,
};

pub use self::stamps::Stamps;
use crate::{
    config::{Kind, Rule},
    grant::Grant,
    host::Host,
};

/// Runs on a thread of its own, so it may block.
pub trait Source {
    /// Names in `watch` the paths whose change calls for another scan. An error means bad input,
    /// and leaves the last good scan in force. Hardware that is absent or broken is no error.
    fn scan(&mut self, watch: &mut Stamps) -> Result<Scan>;

    /// For what no path shows.
    fn has_news(&mut self) -> bool {
        false
    }
}

pub fn open(rule: Arc<Rule>, host: Host) -> Box<dyn Source> {
    match rule.source {
        Kind::Intel => Box::new(intel::Intel::new(rule, host)),
        Kind::Nvidia => Box::new(nvidia::Nvidia::new(rule, host)),
        Kind::Cambricon => Box::new(cambricon::Cambricon::new(rule, host)),
        Kind::Dev => dev::open(rule, host),
        Kind::File => Box::new(file::File { rule, host }),
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scan {
    pub pools: Vec<Pool>,
    pub warnings: Vec<String>,
    /// Devices that are left out as a matter of course, each with its reason.
    pub skipped: Vec<String>,
    /// Set while the vendor's driver does not answer. It may yet start, so that is no error.
    pub outage: Option<DriverOutage>,
}

/// The cards of one resource.
#[derive(Clone, Debug)]
pub struct Pool {
    pub name: String,
    pub cards: Vec<Card>,
    pub links: Vec<Link>,
    /// What every container gets, whichever cards it has.
    pub common: Grant,
    /// Ids for each card, where the source dictates that and the rule has no say.
    pub fixed_replicas: Option<u32>,
    pub dialect: &'static dyn Dialect,
}

/// A card, a tile or a node under /dev.
#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    pub device: DeviceInfo,
    /// Names the physical thing, which no two resources may offer. Tiles of one card share it.
    pub claim: String,
    /// The vendor's own number for it.
    pub number: u32,
    /// A second name that `model` may match.
    pub alias: Option<String>,
    pub grant: Grant,
    /// Under SR-IOV.
    pub functions: Vec<Function>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub id: String,
    pub healthy: bool,
    pub grant: Grant,
}

/// What one container has of a pool. Each card appears once.
pub struct Held<'a> {
    pub pool: &'a Pool,
    pub cards: Vec<&'a Card>,
    pub functions: Vec<&'a Function>,
    /// The size of a memory share.
    pub mib: Option<u64>,
}

/// A vendor's conventions.
pub trait Dialect: Debug + Sync {
    /// The kubelet's id for a whole card, or for one of its shares, counted from 0.
    fn id(&self, card: &Card, share: Option<u32>) -> String {
        share.map_or_else(|| card.device.id.clone(), |share| format!("{}::{share}", card.device.id))
    }

    /// Adds what depends on the set as a whole.
    fn complete(&self, _: &Held, _: &mut Grant) {}
}

/// The convention where no vendor has one: the cards are named in a variable.
#[derive(Debug)]
pub struct Plain;

impl Dialect for Plain {
    fn complete(&self, held: &Held, grant: &mut Grant) {
        grant.env(&held.variable(), held.card_ids());
    }
}

impl Held<'_> {
    pub fn card_ids(&self) -> String {
        self.cards.iter().map(|card| &card.device.id).join(",")
    }

    /// LINKMAP_EXAMPLE_COM_ACCEL for example.com/accel.
    pub fn variable(&self) -> String {
        format!(
            "LINKMAP_{}",
            self.pool.name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
        )
    }
}

impl Pool {
    pub fn new(name: String, dialect: &'static dyn Dialect) -> Self {
        Self {
            name,
            cards: Vec::new(),
            links: Vec::new(),
            common: Grant::default(),
            fixed_replicas: None,
            dialect,
        }
    }

    pub fn topology(&self) -> Topology {
        let devices = self.cards.iter().map(|card| card.device.clone()).collect();
        Topology { devices, links: self.links.clone(), degraded: false }
    }
}

/// A pool of one name never changes its dialect.
impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        let Self { name, cards, links, common, fixed_replicas, dialect: _ } = self;
        (name, cards, links, common, fixed_replicas)
            == (&other.name, &other.cards, &other.links, &other.common, &other.fixed_replicas)
    }
}

impl Card {
    pub fn new(device: DeviceInfo, claim: String, grant: Grant) -> Self {
        Self { device, claim, number: 0, alias: None, grant, functions: Vec::new() }
    }
}

impl Scan {
    /// Whether the rule's `model` takes this card. If not, that is noted.
    fn selects(&mut self, rule: &Rule, card: &Card) -> bool {
        let Some(pattern) = &rule.model else { return true };
        let is_selected = card.device.model.iter().chain(&card.alias).any(|name| pattern.0.is_match(name));
        if !is_selected {
            let model = card.device.model.as_ref().or(card.alias.as_ref()).map_or("unknown", String::as_str);
            self.skipped.push(format!(
                "{}: its model, {model:?}, does not match {:?}",
                card.device.id,
                pattern.0.as_str()
            ));
        }
        is_selected
    }
}
