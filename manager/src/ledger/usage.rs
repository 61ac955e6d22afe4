//! Counts what one node's pods have of its cards.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use itertools::Itertools;
use linkmap::{
    model::Graph,
    pick::share::{self, UnitCounts},
};
use linkmap_k8s::{
    annotations::{LINKMAP, PORT},
    node_annotation::AnnotatedResource,
    pod::Pod,
};

use crate::pod_request::{ALL_TIME, TimeShare};

/// One resource of one node.
pub struct NodeResource {
    /// Its description, without the links, which are in `graph`.
    pub spec: AnnotatedResource,
    pub graph: Graph,
    /// Is equal for nodes that are wired alike.
    pub graph_hash: u64,
    /// Repeats each card's units. Every request reads those of every node, and in `spec` they lie far apart.
    units: Vec<u32>,
}

/// Sums up what pods have of one card. That can be more than it has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CardUse {
    pub units: u64,
    pub time: u64,
}

/// Says what one pod has of one card. The resource and the card are given by their positions.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    pub resource: usize,
    pub card: usize,
    pub units: u32,
    pub time: u32,
}

/// Sums up the units, the time and the ports that a node's pods use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// The use, by resource and card.
    pub cards: Vec<Vec<CardUse>>,
    pub ports: BTreeSet<u16>,
}

/// A node's usage, with each pod's part in it.
#[derive(Clone, Default)]
pub struct Tally {
    pub usage: Usage,
    /// Lists the pods that ask for one of the node's resources.
    pub holders: Vec<(Arc<Pod>, Vec<Charge>)>,
}

impl CardUse {
    /// Returns the greater use of each kind.
    pub fn max(self, other: Self) -> Self {
        Self { units: self.units.max(other.units), time: self.time.max(other.time) }
    }
}

impl Usage {
    pub fn add(&mut self, charges: &[Charge]) {
        for charge in charges {
            let card = &mut self.cards[charge.resource][charge.card];
            card.units += u64::from(charge.units);
            card.time += u64::from(charge.time);
        }
    }

    /// Takes back charges that were added.
    pub fn remove(&mut self, charges: &[Charge]) {
        for charge in charges {
            let card = &mut self.cards[charge.resource][charge.card];
            card.units -= u64::from(charge.units);
            card.time -= u64::from(charge.time);
        }
    }

    /// Returns a usage in which only what is free in both is free.
    pub fn max(mut self, other: &Self) -> Self {
        for (card, other) in self.cards.iter_mut().flatten().zip(other.cards.iter().flatten()) {
            *card = card.max(*other);
        }
        self
    }

    /// Says whether the cards, time and port that `pod` names are there for it, beside this usage.
    pub(super) fn has_room_for(mut self, resources: &[NodeResource], pod: &Pod) -> bool {
        let requested = (0..resources.len()).filter(|&at| pod.units_of(&resources[at].spec.name) > 0);
        let charges: Option<Vec<_>> = requested.map(|at| annotated_charges(resources, at, pod)).collect();
        let Some(charges) = charges.map(|charges| charges.concat()) else { return false };
        self.add(&charges);
        let fits = |charge: &Charge| {
            let CardUse { units, time } = self.cards[charge.resource][charge.card];
            units <= resources[charge.resource].spec.devices[charge.card].units.into()
                && (charge.time == 0 || time <= ALL_TIME.into())
        };
        charges.iter().all(fits) && port(pod).is_none_or(|port| !self.ports.contains(&port))
    }
}

impl NodeResource {
    pub(super) fn new((spec, graph): (AnnotatedResource, Graph)) -> Self {
        let graph_hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&graph);
        let units = spec.devices.iter().map(|card| card.units).collect();
        Self { spec: AnnotatedResource { links: Vec::new(), ..spec }, graph, graph_hash, units }
    }

    /// Counts the free and the used units of each card.
    pub fn counts(&self, uses: impl IntoIterator<Item = CardUse>) -> impl Iterator<Item = UnitCounts> {
        self.units.iter().zip(uses).map(|(&all, CardUse { units, .. })| {
            let used = units.min(all.into()) as u32;
            UnitCounts { free: all - used, used, taken: 0 }
        })
    }
}

impl Tally {
    pub(super) fn new<'a>(resources: &[NodeResource], pods: impl Iterator<Item = &'a Arc<Pod>>) -> Self {
        let asks = |pod: &&Arc<Pod>| resources.iter().any(|offered| pod.units_of(&offered.spec.name) > 0);
        let pods = pods.sorted_by_key(|pod| &pod.uid).collect_vec();
        let mut holders =
            pods.iter().copied().filter(asks).map(|pod| (pod.clone(), Vec::new())).collect_vec();
        let cards = resources.iter().map(|offered| vec![CardUse::default(); offered.spec.devices.len()]);
        let ports = pods.iter().filter_map(|pod| port(pod));
        let mut usage = Usage { cards: cards.collect(), ports: ports.collect() };
        let book = |usage: &mut Usage, booked: &mut Vec<Charge>, charges: Vec<Charge>| {
            usage.add(&charges);
            booked.reserve_exact(charges.len());
            booked.extend(charges);
        };
        for (at, offered) in resources.iter().enumerate() {
            let AnnotatedResource { name, policy, require_links, .. } = &offered.spec;
            let mut unknown = Vec::new();
            for (pod, booked) in holders.iter_mut().filter(|(pod, _)| pod.units_of(name) > 0) {
                match annotated_charges(resources, at, pod) {
                    Some(charges) => book(&mut usage, booked, charges),
                    None => unknown.push((pod, booked)),
                }
            }
            // For a pod that another scheduler bound, predict the plugin's pick until it writes back the real cards.
            for (pod, booked) in unknown {
                let mut counts = offered.counts(usage.cards[at].iter().copied()).collect_vec();
                share::take(&offered.graph, *policy, &mut counts, pod.units_of(name), *require_links);
                let charge = |card: usize| Charge { resource: at, card, units: counts[card].taken, time: 0 };
                book(&mut usage, booked, share::taken_cards(&counts).into_iter().map(charge).collect());
            }
        }
        Self { usage, holders }
    }

    /// Returns the usage once the terminating pods have gone.
    pub fn without_terminating(&self) -> Usage {
        let mut usage = self.usage.clone();
        for (_, charges) in self.holders.iter().filter(|(pod, _)| pod.is_terminating) {
            usage.remove(charges);
        }
        usage
    }
}

pub(super) fn port(pod: &Pod) -> Option<u16> {
    pod.annotation(PORT)?.parse().ok().filter(|&port| port != 0)
}

/// Returns the positions of the cards that `pod` names for this one of the `resources`.
pub(super) fn annotated_cards(resources: &[NodeResource], spec: &AnnotatedResource, pod: &Pod) -> Vec<usize> {
    let position = |id: &str| spec.devices.iter().position(|card| card.info.id == id);
    let offered =
        resources.iter().map(|offered| (offered.spec.name.as_str(), offered.spec.policy.is_one_card()));
    let ids = pod.annotated_cards_of(LINKMAP, &spec.name, offered, |id| position(id).is_some());
    ids.into_iter().filter_map(position).collect()
}

/// Returns what `pod` has of the resource at position `at`, unless its annotation names too few cards.
fn annotated_charges(resources: &[NodeResource], at: usize, pod: &Pod) -> Option<Vec<Charge>> {
    let spec = &resources[at].spec;
    let cards = annotated_cards(resources, spec, pod);
    let size = pod.units_of(&spec.name);
    let charge = |units, time| move |card| Charge { resource: at, card, units, time };
    if spec.policy.is_one_card() {
        let time = TimeShare::of(pod).ok().flatten().map_or(0, |time| time.request);
        // Containers that the plugin could not attribute may sit on several cards. Each is charged in full.
        (!cards.is_empty()).then(|| cards.into_iter().unique().map(charge(size, time)).collect())
    } else {
        (cards.len() >= size as usize).then(|| cards.into_iter().map(charge(1, 0)).collect())
    }
}
