//! Lets the real API server and scheduler place jobs on fake nodes, with and without the chart's policy.

use std::collections::BTreeSet;

use fastrand::Rng;
use itertools::Itertools;
use kubectl_linkmap::simulation::choosers::facts;
use linkmap::pick::rate;
use linkmap_tests::{
    cluster::{Needs, call, configure_scheduler, create, in_testbed},
    ranking::{GATE, PODS, apply_policy, job, labelled_node, node_of},
    scheduler_rate::delete_pods,
};
use serde_json::{Value, json};

use crate::{
    CARDS, NODES, SIZES,
    fleets::{MIXED, Recipe, SWITCHED, SWITCHED_AND_PAIRS},
};

const WITH_WHOLE_NODES: [usize; 9] = [1, 1, 1, 2, 2, 2, 4, 4, 8];
const JOBS: usize = 600;
const WARM_UP: usize = 200;

/// Describes one row of the results.
#[derive(Clone, Copy)]
struct Case {
    fleet: Recipe,
    sizes: &'static [usize],
    load: usize,
    /// The labels follow only after this many pods, and those that have ended among them.
    burst: usize,
    seeds: u64,
}

/// Sums the figures of the jobs that count.
#[derive(Default)]
struct Tally {
    shares: Vec<f64>,
    whole_nodes: usize,
    whole_nodes_waited: usize,
}

pub fn main() {
    let case = |fleet, sizes, load, burst, seeds| Case { fleet, sizes, load, burst, seeds };
    let unranked = [case(MIXED, &SIZES, 70, 1, 1), case(SWITCHED, &WITH_WHOLE_NODES, 70, 1, 1)];
    let ranked = [
        case(MIXED, &SIZES, 70, 1, 3),
        case(MIXED, &SIZES, 90, 1, 3),
        case(SWITCHED, &WITH_WHOLE_NODES, 70, 1, 3),
        case(SWITCHED_AND_PAIRS, &WITH_WHOLE_NODES, 70, 1, 1),
        case(MIXED, &SIZES, 70, 20, 1),
        case(MIXED, &SIZES, 90, 20, 1),
    ];
    in_testbed(Needs::ControlPlaneWith(GATE), || {
        configure_scheduler(json!({"clientConnection": {"qps": 5000, "burst": 5000}}));
        create((0..NODES).map(|node| labelled_node(&format!("n{node}"), &[])));
        unranked.iter().chain([&Case { seeds: 1, ..ranked[3] }]).for_each(|case| report("no policy", *case));
        apply_policy();
        ranked.into_iter().for_each(|case| report("ranking", case));
    });
}

fn report(policy: &str, case: Case) {
    let runs = (0..case.seeds).map(|seed| run(case, seed)).collect_vec();
    let percent = |shares: &[f64]| 100.0 * shares.iter().sum::<f64>() / shares.len() as f64;
    println!(
        "{policy}, {}, {}% load, bursts of {}: {:.1}% of the best width ({:.1?}); {} of {} whole-node jobs waited",
        case.fleet.0,
        case.load,
        case.burst,
        percent(&runs.iter().flat_map(|run| run.shares.clone()).collect_vec()),
        runs.iter().map(|run| percent(&run.shares)).collect_vec(),
        runs.iter().map(|run| run.whole_nodes_waited).sum::<usize>(),
        runs.iter().map(|run| run.whole_nodes).sum::<usize>(),
    );
}

fn run(Case { fleet, sizes, load, burst, .. }: Case, seed: u64) -> Tally {
    delete_pods();
    let fleet = fleet.fleet();
    let all = (0..CARDS).collect_vec();
    let best = (0..=CARDS).map(|size| fleet.best_width(size)).collect_vec();
    let (mut arrivals, mut chance) = (Rng::with_seed(seed), Rng::with_seed(!seed));
    let mut free = vec![all.clone(); NODES];
    let mut running = Vec::<(usize, usize, Vec<usize>)>::new();
    let mut changed: BTreeSet<_> = (0..NODES).collect();
    let mut tally = Tally::default();
    for number in 0..JOBS {
        let size = *arrivals.choice(sizes).unwrap();
        let is_over = |free: &[Vec<usize>]| {
            (NODES * CARDS + size - free.iter().map(Vec::len).sum::<usize>()) * 100 > NODES * CARDS * load
        };
        let mut has_waited = false;
        while is_over(&free) || free.iter().all(|cards| cards.len() < size) {
            has_waited |= !is_over(&free);
            let (ended, node, cards) = running.swap_remove(chance.usize(..running.len()));
            call("DELETE", &format!("{PODS}/job{ended}"), &json!({"gracePeriodSeconds": 0}));
            free[node].extend(cards);
            changed.insert(node);
        }
        for node in changed.extract_if(.., |_| number % burst == 0) {
            let name = format!("n{node}");
            let labelled: Value = labelled_node(&name, &facts(fleet.machine(node), &free[node]));
            call("PUT", &format!("/api/v1/nodes/{name}"), &labelled);
        }

        let name = format!("job{number}");
        call("POST", PODS, &job(&name, size as u32));
        let node: usize = node_of(&name)[1..].parse().unwrap();
        let cards = fleet.machine(node).pick(&free[node], size);
        assert_eq!(cards.len(), size);
        if number >= WARM_UP && size > 1 {
            tally.shares.push(rate(&fleet.machine(node).graph, &cards).width as f64 / best[size] as f64);
            tally.whole_nodes += usize::from(size == CARDS);
            tally.whole_nodes_waited += usize::from(size == CARDS && has_waited);
        }
        free[node].retain(|card| !cards.contains(card));
        changed.insert(node);
        running.push((number, node, cards));
    }
    tally
}
