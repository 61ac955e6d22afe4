//! Decides whether a pod fits on a node, on which cards, and how good that is. No I/O.

mod choice;

use std::{cmp::Reverse, collections::HashMap, ops::RangeInclusive, sync::Arc};

use itertools::Itertools;
use linkmap::share::{Policy, UnitCounts, pod::ResourceRequest};
use linkmap_k8s::{
    annotations::{self, ASSIGNED, ASSUME_TIME, CARDS, LINKMAP, TIME_MEMORY},
    kubeshare::{self, MAX_POD_KEY},
    node_annotation,
    pod::Pod,
};

pub use self::choice::Score;
use self::choice::{Choice, ChoiceInputs, thousandths};
use crate::{
    ledger::{Ledger, Node, NodeResource, Usage},
    pod_request::{ALL_TIME, PodRequest, TimeShare},
};

const PORTS: RangeInclusive<u16> = 50051..=50561;
const MAX_REMEMBERED: usize = 20_000;
const TOP_SCORE: u64 = 10;

/// Says why a pod does not fit on a node. The scheduler groups nodes by these texts, so they say nothing that
/// is particular to one node.
#[derive(Debug, PartialEq)]
pub enum Rejection {
    /// The pod may fit later, when another ends or when the node connects for time shares.
    Unschedulable(String),
    /// Preempting other pods would not help.
    Unresolvable(String),
}

impl Rejection {
    pub fn into_reason(self) -> String {
        let (Self::Unschedulable(reason) | Self::Unresolvable(reason)) = self;
        reason
    }
}

/// Holds the cards that a pod would get on one node. It is empty for a pod that asks for no resource of ours.
#[derive(Default)]
pub struct Placement<'a> {
    choices: Vec<(&'a NodeResource, Arc<Choice>)>,
    pub port: Option<u16>,
}

/// Places pods. It caches its choices, since a fleet has few kinds of node and the same requests keep coming.
#[derive(Default)]
pub struct Placer(HashMap<ChoiceInputs, Option<Arc<Choice>>>);

impl Placer {
    pub fn place<'a>(
        &mut self,
        ledger: &'a Ledger,
        node: &str,
        request: &PodRequest,
    ) -> Result<Placement<'a>, Rejection> {
        self.place_on_listed_cards(ledger, node, request, |_| true)
    }

    /// Places a pod, and puts a time share only on a card whose id passes `is_listed`.
    pub fn place_on_listed_cards<'a>(
        &mut self,
        ledger: &'a Ledger,
        node: &str,
        request: &PodRequest,
        is_listed: impl Fn(&str) -> bool,
    ) -> Result<Placement<'a>, Rejection> {
        let node = ledger.node(node);
        if node.is_some_and(|node| node.malformed.is_some()) && !request.units.is_empty() {
            return Err(Rejection::Unresolvable(format!(
                "the node's {} annotation is malformed",
                node_annotation::ANNOTATION
            )));
        }
        let usage = node.map(|node| node.usage_without(request.pod)).unwrap_or_default();
        let mut placement = Placement::default();
        for &(resource, size) in &request.units {
            let resources = node.into_iter().flat_map(|node| &node.resources);
            let Some((at, offered)) =
                resources.enumerate().find(|(_, offered)| offered.spec.name == resource)
            else {
                if ledger.is_published(resource) {
                    return Err(Rejection::Unresolvable(format!(
                        "the node does not offer {resource} with `assigned-by: linkmap`"
                    )));
                }
                continue;
            };
            if let Some(pod) = node.and_then(Node::unreadable_pod) {
                return Err(Rejection::Unresolvable(format!(
                    "the pod {} cannot be read, and may hold any of the node's cards",
                    pod.key()
                )));
            }
            let time = request.time.or(offered.spec.time_shared.then_some(TimeShare::BEST_EFFORT));
            let choice = match time.filter(|_| offered.spec.policy.is_one_card() && placement.port.is_none())
            {
                Some(time) => {
                    placement.port = Some(free_port(&usage)?);
                    Arc::new(choose_by_time(
                        offered,
                        &usage.counts[at],
                        &usage.time[at],
                        size,
                        time,
                        request.pod,
                        &is_listed,
                    )?)
                }
                None => self.choose_by_units(offered, &usage.counts[at], size, request)?,
            };
            placement.choices.push((offered, choice));
        }

        if request.time.is_some() && placement.port.is_none() {
            Err(Rejection::Unresolvable(
                "a time share needs a memory share that the node offers with `assigned-by: linkmap`".into(),
            ))
        } else if request.requires_links && placement.choices.is_empty() && !request.units.is_empty() {
            Err(Rejection::Unresolvable("the node does not publish its links".into()))
        } else {
            Ok(placement)
        }
    }

    fn choose_by_units(
        &mut self,
        offered: &NodeResource,
        counts: &[UnitCounts],
        size: u32,
        request: &PodRequest,
    ) -> Result<Arc<Choice>, Rejection> {
        let (name, policy) = (&offered.spec.name, offered.spec.policy);
        if policy.is_one_card() && counts.iter().all(|card| card.free < size) {
            return Err(no_card_has(offered, size));
        }
        if counts.iter().map(|card| card.free).sum::<u32>() < size {
            return Err(Rejection::Unschedulable(format!("fewer than {size} of {name} are free")));
        }
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        let inputs = ChoiceInputs {
            graph_hash: offered.graph_hash,
            policy,
            counts: counts.to_vec(),
            request: ResourceRequest {
                containers: request.pod.container_requests(name).collect(),
                links_each_container: offered.spec.require_links,
                links_whole_pod: request.requires_links,
            },
        };
        let answer =
            self.0.entry(inputs).or_insert_with_key(|inputs| inputs.choose(&offered.graph).map(Arc::new));
        answer
            .clone()
            .ok_or_else(|| Rejection::Unschedulable(format!("links connect no {size} of the free {name}")))
    }
}

/// Chooses the card for a time share: the one with the least time left over, and then with the least memory.
/// Under `policy: spread` it is the one with the most memory, and then with the most time.
fn choose_by_time(
    offered: &NodeResource,
    counts: &[UnitCounts],
    used: &[u32],
    size: u32,
    time: TimeShare,
    pod: &Pod,
    is_listed: impl Fn(&str) -> bool,
) -> Result<Choice, Rejection> {
    let mib = offered.spec.unit_mib.unwrap_or(0).saturating_mul(size.into());
    if time.bytes.is_some_and(|bytes| bytes.div_ceil(1 << 20) > mib) {
        return Err(Rejection::Unresolvable(format!(
            "{TIME_MEMORY} is more than the pod's share of {mib} MiB"
        )));
    }
    if pod.key().len() > MAX_POD_KEY {
        return Err(Rejection::Unresolvable(format!(
            "a time-shared pod's namespace/name may have at most {MAX_POD_KEY} bytes"
        )));
    }
    let with_room = counts.iter().positions(|card| card.free >= size).collect_vec();
    let is_open = |&card: &usize| {
        let id = &offered.spec.devices[card].info.id;
        kubeshare::is_card_id(id) && is_listed(id)
    };
    let open = with_room.iter().copied().filter(is_open).collect_vec();
    let time_left = |card: usize| {
        Some((ALL_TIME.checked_sub(used[card])?.checked_sub(time.request)?, counts[card].free, card))
    };
    let (fitting, spreads) =
        (open.iter().copied().filter_map(time_left), offered.spec.policy == Policy::EmptiestCard);
    match if spreads { fitting.min_by_key(|&(left, free, _)| Reverse((free, left))) } else { fitting.min() } {
        Some((_, free, card)) if spreads => Ok(Choice { cards: vec![card], score: Score::Room(free.into()) }),
        Some((left, _, card)) => {
            Ok(Choice { cards: vec![card], score: Score::Fullness(thousandths(ALL_TIME - left, ALL_TIME)) })
        }
        None if with_room.is_empty() => Err(no_card_has(offered, size)),
        None if open.is_empty() => Err(Rejection::Unschedulable(
            "no card with room is among those that the node listed for time shares".into(),
        )),
        None => {
            let request = f64::from(time.request) / f64::from(ALL_TIME);
            Err(Rejection::Unschedulable(format!(
                "no card with room for the memory has {request} of its time free"
            )))
        }
    }
}

fn no_card_has(NodeResource { spec, .. }: &NodeResource, size: u32) -> Rejection {
    let mib = spec.unit_mib.unwrap_or(0).saturating_mul(size.into());
    Rejection::Unschedulable(format!("no single card has {size} of {} ({mib} MiB) free", spec.name))
}

/// Returns the next port after the highest in use, so that one that was just given up rests for a while.
fn free_port(usage: &Usage) -> Result<u16, Rejection> {
    let next = usage.ports.range(PORTS).next_back().map_or(*PORTS.start(), |highest| highest + 1);
    let free = (next..=*PORTS.end()).chain(PORTS).find(|port| !usage.ports.contains(port));
    free.ok_or(Rejection::Unschedulable("the node has no port left for a time share".into()))
}

impl Placement<'_> {
    pub fn is_empty(&self) -> bool {
        self.choices.is_empty()
    }

    /// Rates the placement. Where a pod asks for several resources, links count before packing.
    pub fn score(&self) -> Option<Score> {
        self.choices.iter().map(|(_, choice)| choice.score).max()
    }

    pub fn cards(&self) -> Vec<&str> {
        self.choices
            .iter()
            .flat_map(|(offered, choice)| {
                choice.cards.iter().map(|&at| offered.spec.devices[at].info.id.as_str())
            })
            .collect()
    }

    /// Returns the annotations that claim this placement. Those without a value must be removed.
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

/// Turns the nodes' scores into the scheduler's 0 to 10, against the best of these nodes.
pub fn normalize_scores(scores: &[Option<Score>]) -> Vec<u64> {
    let most =
        |of: fn(Score) -> Option<u64>| scores.iter().flatten().copied().filter_map(of).fold(1, u64::max);
    let lanes = most(|score| if let Score::Lanes(lanes) = score { Some(lanes) } else { None });
    let cut = most(|score| if let Score::LanesLost(lanes) = score { Some(lanes) } else { None });
    let fill = most(|score| if let Score::Fullness(part) = score { Some(part) } else { None });
    let room = most(|score| if let Score::Room(units) = score { Some(units) } else { None });
    let score = |score: &Option<Score>| match *score {
        Some(Score::Lanes(own)) => TOP_SCORE * own / lanes,
        Some(Score::LanesLost(own)) => TOP_SCORE * (cut - own) / cut,
        Some(Score::Fullness(own)) => TOP_SCORE * own / fill,
        Some(Score::Room(own)) => TOP_SCORE * own / room,
        None => 0,
    };
    scores.iter().map(score).collect()
}
