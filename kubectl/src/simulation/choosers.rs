//! Models the ways in which a cluster can choose a job's node and cards.

use std::{collections::HashMap, time::SystemTime};

use anyhow::{Result, anyhow};
use itertools::Itertools;
use linkmap::{labels::free::FreePicks, model::Policy};
use linkmap_k8s::{
    annotations::{self, CARDS, LINKMAP},
    node_annotation::{self, AnnotatedDevice, AnnotatedResource},
    pod::{Container, Pod},
    watch::WatchEvent,
};
use linkmap_manager::{
    ledger::{Ledger, WatchedNode},
    place::{Demands, Placer, Rejection, Score, normalize_scores},
    pod_request::PodRequest,
};
use tokio::time::Instant;

use super::{Chooser, Machine, Offer, Points, terms::Terms};

pub const RESOURCE: &str = "example.com/gpu";
const NODE: &str = "node";
/// With the chart's weight, each point of the manager is worth this many of the scheduler's.
const EXTENDER_POINTS: u64 = 100;

/// Takes the emptiest node, and any of its cards.
pub struct Counts;

/// Takes the emptiest node, and its best cards.
pub struct Plugin;

/// Takes the node that the chart's policy prefers, and its best cards.
pub struct Ranking(Terms);

/// Takes the node that the manager prefers, and its best cards.
#[derive(Default)]
pub struct Manager {
    placer: Placer,
    /// Has a ledger of one idle node for each machine, by its graph and its healthy cards.
    ledgers: HashMap<(linkmap::model::Graph, Vec<usize>), Ledger>,
}

impl Chooser for Counts {
    type Score = u64;

    fn offer(&mut self, _: &Machine, _: &[usize], _: usize) -> Result<Option<Offer<u64>>> {
        Ok(Some(Offer { score: 0, cards: None }))
    }
}

impl Chooser for Plugin {
    type Score = u64;

    fn offer(&mut self, machine: &Machine, free: &[usize], size: usize) -> Result<Option<Offer<u64>>> {
        Ok(Some(Offer { score: 0, cards: Some(machine.pick(free, size)) }))
    }
}

impl Ranking {
    pub fn of_chart() -> Result<Self> {
        Terms::of_chart().map(Self)
    }
}

/// Returns the facts of the free cards that the plugin would write for a node.
pub fn facts(machine: &Machine, free: &[usize]) -> Vec<(String, u64)> {
    FreePicks::new(&machine.graph, free, false).facts(free.len(), machine.graph.size())
}

impl Chooser for Ranking {
    type Score = u64;

    fn offer(&mut self, machine: &Machine, free: &[usize], size: usize) -> Result<Option<Offer<u64>>> {
        Ok(Some(Offer {
            score: self.0.score(size, &facts(machine, free)),
            cards: Some(machine.pick(free, size)),
        }))
    }
}

impl Points for Option<Score> {
    fn points(scores: &[Self]) -> Vec<u64> {
        normalize_scores(scores, true).into_iter().map(|score| EXTENDER_POINTS * score).collect()
    }
}

impl Chooser for Manager {
    type Score = Option<Score>;

    fn offer(
        &mut self,
        machine: &Machine,
        free: &[usize],
        size: usize,
    ) -> Result<Option<Offer<Self::Score>>> {
        let key = (machine.graph.clone(), machine.healthy.clone());
        let ledger = self.ledgers.entry(key).or_insert_with(|| idle_ledger(machine));
        let held = machine.healthy.iter().filter(|card| !free.contains(card)).collect_vec();
        let mut holder = Pod { node: Some(NODE.into()), ..pod("holder", held.len()) };
        let ids = held.iter().map(|&&card| &machine.topology.devices[card].id).join(",");
        holder.annotations.insert(annotations::key(LINKMAP, CARDS), ids);
        ledger.apply_pods(
            WatchEvent::Listed(Vec::from_iter((!held.is_empty()).then_some(holder))),
            Instant::now(),
        );

        let job = pod("job", size);
        let refused =
            |rejection: Rejection| anyhow!("the manager refuses a job: {}", rejection.into_reason());
        let request = PodRequest::of(&job).map_err(anyhow::Error::msg)?;
        let demands = Demands::new(ledger, NODE, &request).map_err(refused)?;
        let score = self.placer.place(&demands).map_err(refused)?.score();
        Ok(Some(Offer { score, cards: Some(machine.pick(free, size)) }))
    }
}

fn idle_ledger(Machine { topology, graph, .. }: &Machine) -> Ledger {
    let device = |info: &linkmap::model::DeviceInfo| AnnotatedDevice {
        info: info.clone(),
        partition_of: None,
        units: info.healthy.into(),
    };
    let resource = AnnotatedResource {
        name: RESOURCE.into(),
        policy: Policy::Spread,
        unit_mib: None,
        require_links: false,
        time_shared: false,
        devices: topology.devices.iter().map(device).collect(),
        links: graph.links().collect(),
    };
    let annotation = Some(node_annotation::encode(&[resource], None));
    let node = WatchedNode { name: NODE.into(), annotation, ..WatchedNode::default() };
    let mut ledger = Ledger::default();
    ledger.apply_nodes(WatchEvent::Listed(vec![node]), Instant::now(), SystemTime::now());
    ledger
}

fn pod(uid: &str, cards: usize) -> Pod {
    let requests = [(RESOURCE.into(), cards as u32)].into_iter().collect();
    Pod {
        uid: uid.into(),
        containers: vec![Container { name: "main".into(), is_init: false, requests }],
        ..Pod::default()
    }
}
