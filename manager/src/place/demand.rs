//! Matches what a pod asks for with one node's resources, whoever holds those now.

use itertools::Itertools;
use linkmap::pick::share::pod::ResourceRequest;
use linkmap_k8s::{
    annotations::TIME_MEMORY,
    kubeshare::{self, MAX_POD_KEY},
    node_annotation::ANNOTATION,
    pod::Pod,
};

use super::Rejection;
use crate::{
    ledger::{CardUse, Ledger, Node, NodeResource},
    pod_request::{ALL_TIME, PodRequest, Requested, TimeShare},
};

/// What a pod needs of the resources that one node publishes.
pub struct Demands<'a> {
    pub ledger: &'a Ledger,
    pub pod: &'a Pod,
    pub(super) is_nominated_here: bool,
    /// Is missing if the pod needs none of them.
    pub node: Option<&'a Node>,
    pub all: Vec<Demand<'a>>,
}

/// What a pod needs of one resource.
pub struct Demand<'a> {
    /// The resource's position among the node's.
    pub at: usize,
    pub offered: &'a NodeResource,
    pub units: u32,
    pub request: &'a ResourceRequest,
    pub time: Option<TimeDemand>,
}

/// What a time share needs of its card, beside memory.
pub struct TimeDemand {
    pub request: u32,
    /// Says for each card whether it takes time shares.
    pub is_open: Vec<bool>,
}

impl<'a> Demands<'a> {
    /// Fails if the pod would not fit on the node even if that were empty of pods.
    pub fn new(ledger: &'a Ledger, node_name: &str, request: &'a PodRequest) -> Result<Self, Rejection> {
        let refuse = |reason: String| Err(Rejection::Unresolvable(reason));
        let pod = request.pod;
        let node = ledger.node(node_name);
        let mut all = Vec::<Demand>::with_capacity(request.resources.len());
        for &Requested { name: resource, units, ref by_rule } in &request.resources {
            if node.is_some_and(|node| node.is_malformed(resource)) {
                return refuse(format!("the node's {ANNOTATION} annotation is malformed"));
            }
            let mut resources = node.into_iter().flat_map(|node| &node.resources);
            let Some((at, offered)) = resources.find_position(|offered| offered.spec.name == resource) else {
                if ledger.awaits(node_name, resource) {
                    return refuse(format!(
                        "linkmap-plugin has yet to publish {resource} in the node's {ANNOTATION}"
                    ));
                } else if ledger.is_published(resource) {
                    return refuse(format!("the node does not offer {resource} with `assigned-by: linkmap`"));
                }
                continue;
            };
            if let Some(key) = node.and_then(|node| Some(node.unreadable.first()?.key())) {
                return refuse(format!("the pod {key} cannot be read, and may hold any of the node's cards"));
            }
            let time = request.time.or(offered.spec.time_shared.then_some(TimeShare::BEST_EFFORT));
            let time = time.filter(|_| {
                offered.spec.policy.is_one_card() && all.iter().all(|other| other.time.is_none())
            });
            let request = &by_rule[usize::from(offered.spec.require_links)];
            let demand = Demand { at, offered, units, request, time: None };
            let time = time.map(|time| TimeDemand::new(&demand, time, pod)).transpose();
            all.push(Demand { time: time.map_err(Rejection::Unresolvable)?, ..demand });
        }

        if request.time.is_some() && all.iter().all(|demand| demand.time.is_none()) {
            refuse(
                "a time share needs a memory share that the node offers with `assigned-by: linkmap`".into(),
            )
        } else if request.requires_links && all.is_empty() && !request.resources.is_empty() {
            refuse("the node does not publish its links".into())
        } else {
            let is_nominated_here = pod.nominated_node.as_deref() == Some(node_name);
            Ok(Self { ledger, pod, is_nominated_here, node: node.filter(|_| !all.is_empty()), all })
        }
    }
}

impl Demand<'_> {
    /// Says whether there is room beside these uses of the cards, without choosing the best.
    pub fn fits(&self, uses: impl Iterator<Item = CardUse> + Clone, steps_left: &mut usize) -> bool {
        let counts = self.offered.counts(uses.clone());
        if !self.offered.spec.policy.is_one_card() {
            return self.request.fits(&self.offered.graph, &counts.collect_vec(), steps_left);
        }
        let mut with_room = counts.zip(uses).enumerate().filter(|(_, (counts, _))| counts.free >= self.units);
        with_room.any(|(card, (_, used))| {
            self.time.as_ref().is_none_or(|time| time.is_open[card] && time.left_over(used).is_some())
        })
    }

    /// Lists sets of cards, such that all of the pod's units must come from one of them.
    pub fn card_sets(&self) -> Vec<Vec<usize>> {
        let spec = &self.offered.spec;
        let healthy = spec.devices.iter().positions(|card| card.units > 0);
        if spec.policy.is_one_card() {
            let is_open = |&card: &usize| self.time.as_ref().is_none_or(|time| time.is_open[card]);
            healthy.filter(is_open).map(|card| vec![card]).collect()
        } else if self.request.needs_one_group() {
            self.offered.graph.groups(&healthy.collect_vec())
        } else {
            vec![healthy.collect()]
        }
    }

    pub(super) fn no_card_has_room(&self) -> Rejection {
        let (units, name) = (self.units, &self.offered.spec.name);
        Rejection::Unschedulable(format!("no single card has {units} of {name} ({} MiB) free", self.mib()))
    }

    fn mib(&self) -> u64 {
        self.offered.spec.unit_mib.unwrap_or(0).saturating_mul(self.units.into())
    }
}

impl TimeDemand {
    fn new(demand: &Demand, time: TimeShare, pod: &Pod) -> Result<Self, String> {
        let mib = demand.mib();
        if time.bytes.is_some_and(|bytes| bytes.div_ceil(1 << 20) > mib) {
            return Err(format!("{TIME_MEMORY} is more than the pod's share of {mib} MiB"));
        }
        if pod.key().len() > MAX_POD_KEY {
            return Err(format!("a time-shared pod's namespace/name may have at most {MAX_POD_KEY} bytes"));
        }
        let is_open = demand.offered.spec.devices.iter().map(|card| kubeshare::is_card_id(&card.info.id));
        Ok(Self { request: time.request, is_open: is_open.collect() })
    }

    /// Returns the time that a card would have left with this share, if it has enough.
    pub(super) fn left_over(&self, used: CardUse) -> Option<u32> {
        ALL_TIME.checked_sub(used.time.try_into().ok()?)?.checked_sub(self.request)
    }
}
