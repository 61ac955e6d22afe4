//! Decides whether a pod fits on a node, on which cards, and how good that is. No I/O.

mod choice;
mod demand;
mod nominated;
mod score;

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use foldhash::HashMap;
use itertools::Itertools;
use linkmap_k8s::{
    annotations::{self, ASSIGNED, ASSUME_TIME, CARDS, LINKMAP},
    node_annotation::AnnotatedResource,
    pod::Pod,
};

use self::choice::{Choice, ChoiceInputs, choose_by_time};
pub use self::{
    demand::{Demand, Demands},
    score::{Score, normalize_scores},
};
use crate::ledger::{CardUse, Charge, Node, Usage};

const PORTS: RangeInclusive<u16> = 50051..=50561;
/// A reason names this many of the pods that are in the way.
const MAX_NAMED: usize = 4;
const MAX_REMEMBERED: usize = 20_000;

/// Says why a pod does not fit on a node. The scheduler groups nodes by these texts, so they say nothing that
/// is particular to one node, except for a pod that is in the way.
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

/// The cards that a pod would get on one node. It is empty for a pod that asks for no resource of ours.
#[derive(Default)]
pub struct Placement<'a> {
    choices: Vec<(&'a Demand<'a>, Arc<Choice>)>,
    pub port: Option<u16>,
}

/// Places pods. It caches its choices, since a fleet has few kinds of node and the same requests keep coming.
#[derive(Default)]
pub struct Placer {
    choices: HashMap<ChoiceInputs, Option<Arc<Choice>>>,
    /// Is filled anew for each look-up, which then allocates nothing.
    inputs: ChoiceInputs,
}

impl Placer {
    /// Places a pod beside the node's holders, and leaves room for the pods that are nominated to it.
    pub fn place<'a>(&mut self, demands: &'a Demands) -> Result<Placement<'a>, Rejection> {
        let Demands { pod, node: Some(node), .. } = *demands else { return Ok(Placement::default()) };
        let tally = node.tally_without(pod);
        match self.choose(demands, &tally.usage) {
            Err(rejection) => Err(self.name_reserving(node, demands, rejection)),
            Ok(placement) if node.nominated_beside(pod).next().is_none() => Ok(placement),
            Ok(_) => self.place_beside_nominated(node, demands, &tally),
        }
    }

    /// Adds the pods that have reserved the node's cards to the reason, if the pod would fit without them.
    fn name_reserving(&mut self, node: &Node, demands: &Demands, rejection: Rejection) -> Rejection {
        let others = node.reserving.iter().filter(|other| other.uid != demands.pod.uid).collect_vec();
        if others.is_empty() || self.choose(demands, &node.tally_with(|_| false).usage).is_err() {
            return rejection;
        }
        let competes =
            |other: &Pod| demands.all.iter().any(|demand| other.units_of(&demand.offered.spec.name) > 0);
        let keys = others.iter().filter(|other| competes(other)).map(|other| other.key());
        let names = keys.sorted().dedup().take(MAX_NAMED).join(", ");
        let reason = rejection.into_reason();
        Rejection::Unschedulable(format!("{reason}, beside the reservation of the unbound pod {names}"))
    }

    /// Chooses the pod's cards beside this usage.
    pub fn choose<'a>(&mut self, demands: &'a Demands, usage: &Usage) -> Result<Placement<'a>, Rejection> {
        let mut placement = Placement::default();
        for demand in &demands.all {
            let uses = &usage.cards[demand.at];
            let choice = match &demand.time {
                Some(time) => {
                    placement.port = Some(free_port(usage)?);
                    Arc::new(choose_by_time(demand, time, uses)?)
                }
                None => self.choose_by_units(demand, uses)?,
            };
            placement.choices.push((demand, choice));
        }
        Ok(placement)
    }

    fn choose_by_units(&mut self, demand: &Demand, uses: &[CardUse]) -> Result<Arc<Choice>, Rejection> {
        let Demand { offered, units, .. } = *demand;
        let AnnotatedResource { ref name, policy, .. } = offered.spec;
        let counts = || offered.counts(uses.iter().copied());
        if policy.is_one_card() && counts().all(|card| card.free < units) {
            return Err(demand.no_card_has_room());
        }
        if counts().map(|card| card.free).sum::<u32>() < units {
            return Err(Rejection::Unschedulable(format!("fewer than {units} of {name} are free")));
        }
        let Self { choices, inputs } = self;
        inputs.graph_hash = offered.graph_hash;
        inputs.policy = policy;
        inputs.request.containers.clone_from(&demand.request.containers);
        inputs.request.links_each_container = demand.request.links_each_container;
        inputs.request.links_whole_pod = demand.request.links_whole_pod;
        inputs.counts.splice(.., counts());
        let choice = choices.get(inputs).cloned().unwrap_or_else(|| {
            if choices.len() >= MAX_REMEMBERED {
                choices.clear();
            }
            choices.entry(inputs.clone()).or_insert(inputs.choose(&offered.graph).map(Arc::new)).clone()
        });
        choice.ok_or_else(|| Rejection::Unschedulable(format!("links connect no {units} of the free {name}")))
    }
}

/// Returns the next port after the highest in use, so that one that was just given up rests for a while.
fn free_port(usage: &Usage) -> Result<u16, Rejection> {
    let next = usage.ports.range(PORTS).next_back().map_or(*PORTS.start(), |highest| highest + 1);
    let free = (next..=*PORTS.end()).chain(PORTS).find(|port| !usage.ports.contains(port));
    free.ok_or(Rejection::Unschedulable("the node has no port left for a time share".into()))
}

impl Placement<'_> {
    /// Rates the placement. Where a pod asks for several resources, links count before packing.
    pub fn score(&self) -> Option<Score> {
        self.choices.iter().map(|(_, choice)| choice.score).max()
    }

    pub fn cards(&self) -> Vec<&str> {
        let ids = self.choices.iter().flat_map(|(demand, choice)| {
            choice.cards.iter().map(|&at| demand.offered.spec.devices[at].info.id.as_str())
        });
        ids.collect()
    }

    /// Lists what the pod would have of each card.
    fn charges(&self) -> Vec<Charge> {
        let of = |(demand, choice): &(&Demand, Arc<Choice>)| {
            let units = if demand.offered.spec.policy.is_one_card() { demand.units } else { 1 };
            let time = demand.time.as_ref().map_or(0, |time| time.request);
            choice.cards.iter().map(|&card| Charge { resource: demand.at, card, units, time }).collect_vec()
        };
        self.choices.iter().flat_map(of).collect()
    }

    /// Returns the annotations that reserve this placement. Those without a value must be removed.
    pub fn reservation(&self, node: &str, nanoseconds: u128) -> BTreeMap<String, Option<String>> {
        BTreeMap::from([
            (annotations::key(LINKMAP, CARDS), Some(self.cards().join(","))),
            (annotations::key(LINKMAP, ASSUME_TIME), Some(nanoseconds.to_string())),
            (annotations::key(LINKMAP, ASSIGNED), Some("false".into())),
            (annotations::NODE.into(), Some(node.into())),
            (annotations::PORT.into(), self.port.map(|port| port.to_string())),
        ])
    }
}
