//! Whether a pod fits on a node, on which cards, and how good that is. No I/O.

mod choice;

use std::{collections::HashMap, ops::RangeInclusive, sync::Arc};

use itertools::Itertools;
use linkmap::share::{Policy, Stock};
use linkmap_k8s::{
    annotations::{self, ASSIGNED, ASSUME_TIME, CARDS, LINKMAP, TIME_MEMORY},
    kubeshare::{self, MAX_POD_KEY},
    node_annotation,
    pod::Pod,
};

pub use self::choice::Merit;
use self::choice::{Choice, Question, thousandths};
use crate::{
    demand::{ALL_TIME, Demand, TimeShare},
    ledger::{Ledger, Shelf, Usage},
};

const PORTS: RangeInclusive<u16> = 50051..=50561;
const MAX_REMEMBERED: usize = 20_000;
const TOP_SCORE: u64 = 10;

/// The scheduler groups nodes by these texts, so they say nothing that is particular to one node.
#[derive(Debug, PartialEq)]
pub enum Misfit {
    /// The pod may fit later, when another ends or when the node connects for time shares.
    Full(String),
    Unfit(String),
}

impl Misfit {
    pub fn into_reason(self) -> String {
        let (Self::Full(reason) | Self::Unfit(reason)) = self;
        reason
    }
}

/// Empty for a pod that asks for nothing of ours.
#[derive(Default)]
pub struct Placement<'a> {
    choices: Vec<(&'a Shelf, Arc<Choice>)>,
    pub port: Option<u16>,
}

/// Remembers its answers, since a fleet has few wirings and the same questions keep coming.
#[derive(Default)]
pub struct Placer(HashMap<Question, Option<Arc<Choice>>>);

impl Placer {
    pub fn place<'a>(
        &mut self,
        ledger: &'a Ledger,
        node: &str,
        demand: &Demand,
    ) -> Result<Placement<'a>, Misfit> {
        self.place_on_listed_cards(ledger, node, demand, |_| true)
    }

    /// Places a pod, and puts a time share only on a card whose id passes `is_listed`.
    pub fn place_on_listed_cards<'a>(
        &mut self,
        ledger: &'a Ledger,
        node: &str,
        demand: &Demand,
        is_listed: impl Fn(&str) -> bool,
    ) -> Result<Placement<'a>, Misfit> {
        let node = ledger.node(node);
        if node.is_some_and(|node| node.malformed.is_some()) && !demand.sizes.is_empty() {
            return Err(Misfit::Unfit(format!(
                "the node's {} annotation is malformed",
                node_annotation::ANNOTATION
            )));
        }
        let usage = node.map(|node| node.usage_without(demand.pod)).unwrap_or_default();
        let mut placement = Placement::default();
        for &(resource, size) in &demand.sizes {
            let shelves = node.into_iter().flat_map(|node| &node.shelves);
            let Some((at, shelf)) = shelves.enumerate().find(|(_, shelf)| shelf.offer.name == resource)
            else {
                if ledger.is_published(resource) {
                    return Err(Misfit::Unfit(format!(
                        "the node does not offer {resource} with `assigned-by: linkmap`"
                    )));
                }
                continue;
            };
            let time = demand.time.or(shelf.offer.time_shared.then_some(TimeShare::LEFTOVERS));
            let choice =
                match time.filter(|_| shelf.offer.policy == Policy::OneCard && placement.port.is_none()) {
                    Some(time) => {
                        placement.port = Some(free_port(&usage)?);
                        Arc::new(by_time(
                            shelf,
                            &usage.stock[at],
                            &usage.time[at],
                            size,
                            time,
                            demand.pod,
                            &is_listed,
                        )?)
                    }
                    None => self.by_units(shelf, &usage.stock[at], size, demand)?,
                };
            placement.choices.push((shelf, choice));
        }

        if demand.time.is_some() && placement.port.is_none() {
            Err(Misfit::Unfit(
                "a time share needs a memory share that the node offers with `assigned-by: linkmap`".into(),
            ))
        } else if demand.requires_links && placement.choices.is_empty() && !demand.sizes.is_empty() {
            Err(Misfit::Unfit("the node does not publish its links".into()))
        } else {
            Ok(placement)
        }
    }

    fn by_units(
        &mut self,
        shelf: &Shelf,
        stock: &[Stock],
        size: u32,
        demand: &Demand,
    ) -> Result<Arc<Choice>, Misfit> {
        let (name, policy) = (&shelf.offer.name, shelf.offer.policy);
        if policy == Policy::OneCard && stock.iter().all(|card| card.free < size) {
            return Err(no_card_has(shelf, size));
        }
        if stock.iter().map(|card| card.free).sum::<u32>() < size {
            return Err(Misfit::Full(format!("fewer than {size} of {name} are free")));
        }
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        let question = Question {
            wiring: shelf.wiring,
            policy,
            stock: stock.to_vec(),
            size,
            containers: demand
                .pod
                .requests_for(name)
                .map(|(container, units)| (units, container.is_init))
                .collect(),
            links_pod: demand.requires_links,
            links_containers: shelf.offer.require_links,
        };
        let answer =
            self.0.entry(question).or_insert_with_key(|question| question.answer(&shelf.graph).map(Arc::new));
        answer.clone().ok_or_else(|| Misfit::Full(format!("links connect no {size} of the free {name}")))
    }
}

/// Best fit on time, and then on memory.
fn by_time(
    shelf: &Shelf,
    stock: &[Stock],
    used: &[u32],
    size: u32,
    time: TimeShare,
    pod: &Pod,
    is_listed: impl Fn(&str) -> bool,
) -> Result<Choice, Misfit> {
    let mib = shelf.offer.unit_mib.unwrap_or(0).saturating_mul(size.into());
    if time.bytes.is_some_and(|bytes| bytes.div_ceil(1 << 20) > mib) {
        return Err(Misfit::Unfit(format!("{TIME_MEMORY} is more than the pod's share of {mib} MiB")));
    }
    if pod.key().len() > MAX_POD_KEY {
        return Err(Misfit::Unfit(format!(
            "a time-shared pod's namespace/name may have at most {MAX_POD_KEY} bytes"
        )));
    }
    let with_room = stock.iter().positions(|card| card.free >= size).collect_vec();
    let is_open = |&card: &usize| {
        let id = &shelf.offer.cards[card].device.id;
        kubeshare::is_card_id(id) && is_listed(id)
    };
    let open = with_room.iter().copied().filter(is_open).collect_vec();
    let time_left = |card: usize| {
        Some((ALL_TIME.checked_sub(used[card])?.checked_sub(time.request)?, stock[card].free, card))
    };
    match open.iter().copied().filter_map(time_left).min() {
        Some((left, _, card)) => {
            Ok(Choice { cards: vec![card], merit: Merit::Fills(thousandths(ALL_TIME - left, ALL_TIME)) })
        }
        None if with_room.is_empty() => Err(no_card_has(shelf, size)),
        None if open.is_empty() => {
            Err(Misfit::Full("no card with room is among those that the node listed for time shares".into()))
        }
        None => {
            let request = f64::from(time.request) / f64::from(ALL_TIME);
            Err(Misfit::Full(format!("no card with room for the memory has {request} of its time free")))
        }
    }
}

fn no_card_has(Shelf { offer, .. }: &Shelf, size: u32) -> Misfit {
    let mib = offer.unit_mib.unwrap_or(0).saturating_mul(size.into());
    Misfit::Full(format!("no single card has {size} of {} ({mib} MiB) free", offer.name))
}

/// The next after the highest in use, so that a port that was just given up rests for a while.
fn free_port(usage: &Usage) -> Result<u16, Misfit> {
    let next = usage.ports.range(PORTS).next_back().map_or(*PORTS.start(), |highest| highest + 1);
    let free = (next..=*PORTS.end()).chain(PORTS).find(|port| !usage.ports.contains(port));
    free.ok_or(Misfit::Full("the node has no port left for a time share".into()))
}

impl Placement<'_> {
    pub fn is_empty(&self) -> bool {
        self.choices.is_empty()
    }

    /// Where a pod asks for several resources, links count before packing.
    pub fn merit(&self) -> Option<Merit> {
        self.choices.iter().map(|(_, choice)| choice.merit).max()
    }

    pub fn cards(&self) -> Vec<&str> {
        self.choices
            .iter()
            .flat_map(|(shelf, choice)| {
                choice.cards.iter().map(|&at| shelf.offer.cards[at].device.id.as_str())
            })
            .collect()
    }

    /// The annotations that claim it. Those without a value must go.
    pub fn claim(&self, node: &str, nanoseconds: u128) -> [(String, Option<String>); 5] {
        [
            (annotations::key(LINKMAP, CARDS), Some(self.cards().join(","))),
            (annotations::key(LINKMAP, ASSUME_TIME), Some(nanoseconds.to_string())),
            (annotations::key(LINKMAP, ASSIGNED), Some("false".into())),
            (annotations::NODE.into(), Some(node.into())),
            (annotations::PORT.into(), self.port.map(|port| port.to_string())),
        ]
    }
}

/// From 0 to 10, against the best of these nodes.
pub fn scores(merits: &[Option<Merit>]) -> Vec<u64> {
    let most =
        |of: fn(Merit) -> Option<u64>| merits.iter().flatten().copied().filter_map(of).fold(1, u64::max);
    let lanes = most(|merit| if let Merit::Lanes(lanes) = merit { Some(lanes) } else { None });
    let cut = most(|merit| if let Merit::Cuts(lanes) = merit { Some(lanes) } else { None });
    let fill = most(|merit| if let Merit::Fills(part) = merit { Some(part) } else { None });
    let score = |merit: &Option<Merit>| match *merit {
        Some(Merit::Lanes(own)) => TOP_SCORE * own / lanes,
        Some(Merit::Cuts(own)) => TOP_SCORE * (cut - own) / cut,
        Some(Merit::Fills(own)) => TOP_SCORE * own / fill,
        None => 0,
    };
    merits.iter().map(score).collect()
}
