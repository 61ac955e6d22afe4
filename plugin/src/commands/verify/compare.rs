//! Finds where linkmap's cards differ from a tool's. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use linkmap::model::{Address, Device, Link, Resource};
use serde::Serialize;

/// A driver reserves some of a card's physical memory, but less than this.
const MAX_RESERVED_PERCENT: u64 = 5;

/// Maps the numbers of two linked cards, the lower first, to the lanes between them if the tool gives those.
#[derive(Default)]
pub struct Lanes(pub BTreeMap<(u32, u32), Option<u32>>);

impl From<BTreeMap<(u32, u32), u32>> for Lanes {
    fn from(lanes: BTreeMap<(u32, u32), u32>) -> Self {
        Self(lanes.into_iter().map(|(pair, lanes)| (pair, Some(lanes))).collect())
    }
}

/// What a vendor's tool says of the node.
pub struct Expected {
    pub tool: &'static str,
    pub cards: Vec<ExpectedCard>,
    /// The error says why links cannot be compared.
    pub links: Result<Lanes, String>,
    /// Lists where linkmap may see a card that the tool does not list, such as a virtual function.
    pub other_addresses: Vec<Address>,
}

/// Describes one card as the tool does. What the tool does not say is `None`.
pub struct ExpectedCard {
    pub number: u32,
    pub id: Option<String>,
    pub pci: Address,
    pub memory: Option<Memory>,
    pub tiles: Option<u64>,
    pub node: Option<String>,
    /// Says why linkmap should not offer it.
    pub left_out: Option<&'static str>,
}

/// A card's memory in MiB.
#[derive(Clone, Copy)]
pub enum Memory {
    /// This is the very figure that linkmap reads, give or take its rounding.
    Exact(u64),
    /// This is all that is fitted. linkmap reads what the driver can use, and not every driver says.
    Physical(u64),
    /// The card is an APU, of whose memory the tool may give only the part that the firmware has set aside.
    CarveOut,
}

/// Lists what differs, and what could not be compared.
#[derive(Default, Serialize)]
pub struct Comparison {
    #[serde(skip)]
    tool: &'static str,
    pub differences: Vec<String>,
    pub not_compared: Vec<String>,
}

/// Pairs linkmap's cards with the tool's, and compares each pair and the links.
pub fn compare(resources: &[Arc<Resource>], expected: &Expected) -> Comparison {
    let tool = expected.tool;
    let mut comparison = Comparison { tool, ..Comparison::default() };
    let mut unmatched = resources.iter().flat_map(|resource| &resource.devices).collect_vec();
    let (mut pairs, mut missing) = (Vec::new(), Vec::new());
    for theirs in &expected.cards {
        // By address, or else by id, so that a wrong one of either shows as just that.
        let is_unlisted = |ours: &Device| expected.cards.iter().all(|card| Some(card.pci) != ours.info.pci);
        let same_address = unmatched.iter().position(|ours| ours.info.pci == Some(theirs.pci));
        let same_id = || {
            unmatched.iter().position(|ours| Some(&ours.info.id) == theirs.id.as_ref() && is_unlisted(ours))
        };
        match (same_address.or_else(same_id).map(|at| unmatched.remove(at)), theirs.left_out) {
            (Some(ours), None) => pairs.push((ours, theirs)),
            (None, None) => missing.push(theirs),
            (None, Some(reason)) => comparison.not_compared.push(format!("{}: {reason}", name(theirs))),
            (Some(_), Some(reason)) => {
                comparison.differences.push(format!("{}: linkmap offers it, though {reason}", name(theirs)));
            }
        }
    }
    let is_excused = |ours: &&Device| expected.other_addresses.iter().any(|&pci| ours.info.pci == Some(pci));
    let (excused, extra): (Vec<_>, Vec<_>) = unmatched.into_iter().partition(is_excused);
    for ours in excused {
        comparison.not_compared.push(format!("{}: {tool} does not list it", ours.info.id));
    }

    comparison.check("count", pairs.len() + extra.len(), pairs.len() + missing.len());
    for theirs in missing {
        comparison.differences.push(format!("{}: only {tool} has it", name(theirs)));
    }
    comparison.differences.extend(extra.iter().map(|ours| format!("{}: only linkmap has it", ours.info.id)));
    for (ours, theirs) in &pairs {
        comparison.check_card(ours, theirs);
    }
    let our_links = resources.iter().flat_map(|resource| &resource.links).collect_vec();
    match &expected.links {
        Ok(their_lanes) => comparison.check_links(&pairs, &our_links, their_lanes),
        Err(reason) => comparison.not_compared.push(format!("links: {reason}")),
    }
    comparison
}

fn name(card: &ExpectedCard) -> String {
    format!("{} at {}", card.id.as_deref().unwrap_or("the card"), card.pci)
}

fn or_none(value: Option<impl ToString>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

impl Comparison {
    fn check(&mut self, what: &str, ours: impl ToString, theirs: impl ToString) {
        let (ours, theirs) = (ours.to_string(), theirs.to_string());
        if ours != theirs {
            self.differences.push(format!("{what}: linkmap has {ours}, and {} has {theirs}", self.tool));
        }
    }

    fn check_card(&mut self, Device { info: device, edits, .. }: &Device, theirs: &ExpectedCard) {
        let tool = self.tool;
        let about = |what| format!("{}: {what}", name(theirs));
        self.check(&about("PCI address"), or_none(device.pci), theirs.pci);
        match &theirs.id {
            Some(id) => self.check(&about("id"), &device.id, id),
            None => self.not_compared.push(format!("{}: {tool} gives none", about("id"))),
        }
        if let Some(tiles) = theirs.tiles {
            self.check(&about("tiles"), or_none(device.tiles), tiles);
        }
        match &theirs.node {
            Some(node) if edits.host_nodes().contains(node.as_str()) => {}
            Some(node) => {
                let ours = edits.host_nodes().join(" ");
                self.check(&about("device nodes"), if ours.is_empty() { "none" } else { &ours }, node);
            }
            None => {
                self.not_compared.push(format!("{}: {tool} names none on this host", about("device nodes")))
            }
        }
        match (device.memory_mib, theirs.memory) {
            (_, None) => self.not_compared.push(format!("{}: {tool} gives none", about("memory"))),
            (_, Some(Memory::CarveOut)) => {
                self.not_compared.push(format!("{}: an APU also uses the system's memory", about("memory")));
            }
            (None, Some(Memory::Physical(_))) => {
                self.not_compared.push(format!("{}: the driver does not state it in sysfs", about("memory")));
            }
            (Some(ours), Some(Memory::Exact(mib))) if ours.abs_diff(mib) <= 1 => {}
            (Some(ours), Some(Memory::Physical(mib)))
                if ours <= mib && mib - ours <= mib * MAX_RESERVED_PERCENT / 100 => {}
            (ours, Some(Memory::Exact(mib) | Memory::Physical(mib))) => {
                self.check(&about("memory in MiB"), or_none(ours), mib);
            }
        }
    }

    fn check_links(&mut self, pairs: &[(&Device, &ExpectedCard)], our_links: &[&Link], their_lanes: &Lanes) {
        for ((ours_a, a), (ours_b, b)) in pairs.iter().tuple_combinations() {
            let ends = [&ours_a.info.id, &ours_b.info.id];
            let link = our_links.iter().find(|link| ends.contains(&&link.a) && ends.contains(&&link.b));
            let ours = link.map_or(0, |link| link.lanes);
            let what = format!("lanes between {} and {}", ends[0], ends[1]);
            match their_lanes.0.get(&(a.number.min(b.number), a.number.max(b.number))).unwrap_or(&Some(0)) {
                Some(theirs) => self.check(&what, ours, theirs),
                None if ours == 0 => self.check(&what, ours, "a direct link"),
                None => self
                    .not_compared
                    .push(format!("the lanes of some links: {} gives no bandwidth", self.tool)),
            }
        }
        self.not_compared.dedup();
    }
}
