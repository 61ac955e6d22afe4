//! Simulates fleets from seeds, and reports how well linked the cards of jobs are and how many jobs wait, by who does
//! the choosing. `LINKMAP_PLOT` names a file for the chart. With `LINKMAP_SCHEDULER=real`, the real scheduler takes
//! the place of the model, which needs root.

mod dra;
mod fleets;
mod plot;
mod real;
mod terms;

use std::{collections::HashMap, time::SystemTime};

use fastrand::Rng;
use itertools::Itertools;
use linkmap::{
    labels::free::FreePicks,
    model::Graph,
    pick::{Request, mesh, pick, rate, rate_idle},
};
use linkmap_k8s::{
    pod::{Container, Pod},
    watch::WatchEvent,
};
use linkmap_manager::{
    ledger::{Ledger, WatchedNode},
    place::{self, Demands, Placer},
    pod_request::PodRequest,
};
use tokio::time::Instant;

use self::{
    dra::DraNode,
    fleets::{FLEETS, Fleet},
    terms::Terms,
};

const GPU: &str = "example.com/gpu";
const CARDS: usize = 8;
const NODES: usize = 40;
const SIZES: [usize; 5] = [1, 1, 2, 2, 4];
const JOBS: usize = 5000;
const WARM_UP: usize = 500;
const SEEDS: u64 = 5;
const LOADS: [usize; 3] = [50, 70, 90];
const PLOTTED_LOAD: usize = 70;

#[derive(Clone, Copy, PartialEq)]
enum Chooser {
    Counts,
    Plugin,
    Labels,
    Ranking,
    DraCount,
    DraPrefer,
    DraRequire,
    Manager,
}

const CHOOSERS: [(Chooser, &str); 8] = [
    (Chooser::Counts, "counts alone"),
    (Chooser::Plugin, "the plugin"),
    (Chooser::Labels, "the plugin with labels"),
    (Chooser::Ranking, "the plugin with ranking"),
    (Chooser::DraCount, "DRA, a bare count"),
    (Chooser::DraPrefer, "DRA, links preferred"),
    (Chooser::DraRequire, "DRA, links required"),
    (Chooser::Manager, "the manager"),
];

/// Three percentages over the jobs of several cards.
#[derive(Clone, Copy)]
struct Outcome {
    /// The mean share of the greatest width that an idle node of the fleet has for the job.
    width: f64,
    /// Counts the jobs whose cards links do not connect.
    unconnected: f64,
    /// Counts the jobs that no node could take when they came, though the fleet was below its load.
    waited: f64,
}

fn main() {
    if std::env::var_os("LINKMAP_SCHEDULER").is_some_and(|which| which == "real") {
        return real::main();
    }
    println!("Each cell has the percentages of width, of unconnected jobs and of jobs that waited.");
    let mut panels = Vec::new();
    for fleet in &FLEETS {
        println!("\n{:<24}{}", fleet.name, LOADS.map(|load| format!("{load:>26}% in use")).concat());
        let mut rows = Vec::new();
        for (chooser, name) in CHOOSERS {
            print!("{name:<24}");
            for load in LOADS {
                let runs = (0..SEEDS).map(|seed| simulate(fleet, chooser, load, seed)).collect_vec();
                let mean = |figure: fn(&Outcome) -> f64| {
                    let mean = runs.iter().map(figure).sum::<f64>() / runs.len() as f64;
                    let spread = runs.iter().map(|run| (figure(run) - mean).abs()).fold(0.0, f64::max);
                    print!(" {mean:>5.1} ±{spread:.1}");
                    mean
                };
                print!(" ");
                let (width, unconnected) = (mean(|run| run.width), mean(|run| run.unconnected));
                let outcome = Outcome { width, unconnected, waited: mean(|run| run.waited) };
                rows.extend((load == PLOTTED_LOAD).then_some((name, outcome)));
            }
            println!();
        }
        panels.push((fleet.name, rows));
    }
    if let Some(path) = std::env::var_os("LINKMAP_PLOT") {
        std::fs::write(path, plot::plot(&panels)).unwrap();
    }
}

/// Returns the facts that the plugin would write for a node.
fn facts(graph: &Graph, free: &[usize]) -> Vec<(String, u64)> {
    FreePicks::new(graph, free, false).facts(free.len(), CARDS)
}

fn simulate(fleet: &Fleet, chooser: Chooser, load: usize, seed: u64) -> Outcome {
    let graphs = fleet.graphs();
    let (terms, mut ranks) = (Terms::of_chart(), HashMap::new());
    let all = (0..CARDS).collect_vec();
    let best_of =
        |graph: &Graph, free: &[usize], size| pick(graph, Request { free, size, ..Request::default() });
    let best = SIZES.map(|size| {
        (size, graphs.iter().map(|graph| rate_idle(graph, &all, size, false).width).max().unwrap())
    });
    let best = HashMap::from(best);

    let (mut ledger, mut placer) = (Ledger::default(), Placer::default());
    let nodes = (0..NODES).map(|node| WatchedNode {
        name: node.to_string(),
        annotation: Some(fleet.annotation(node)),
        ..WatchedNode::default()
    });
    ledger.apply_nodes(WatchEvent::Listed(nodes.collect()), Instant::now(), SystemTime::now());
    // Apart, so that every chooser meets the same jobs.
    let (mut arrivals, mut chance) = (Rng::with_seed(seed), Rng::with_seed(!seed));
    let (mut free, mut running, mut shares) =
        (vec![all.clone(); NODES], Vec::<(usize, Vec<usize>, Pod)>::new(), Vec::new());
    let (mut slices, mut waited) = (graphs.iter().map(DraNode::new).collect_vec(), 0);
    let uses_dra = matches!(chooser, Chooser::DraCount | Chooser::DraPrefer | Chooser::DraRequire);

    for job in 0..JOBS {
        let size = *arrivals.choice(&SIZES).unwrap();
        let is_over = |free: &[Vec<usize>]| {
            (NODES * CARDS + size - free.iter().map(Vec::len).sum::<usize>()) * 100 > NODES * CARDS * load
        };
        let fits = |free: &[usize], slice: &DraNode| {
            if chooser == Chooser::DraRequire { slice.linked(size).is_some() } else { free.len() >= size }
        };
        // A job that waits keeps its place, while others end.
        let mut has_waited = false;
        while is_over(&free) || !(0..NODES).any(|node| fits(&free[node], &slices[node])) {
            has_waited |= !is_over(&free);
            let (node, cards, pod) = running.swap_remove(chance.usize(..running.len()));
            free[node].extend(cards);
            if uses_dra {
                slices[node].publish(&free[node]);
            }
            ledger.apply_pods(WatchEvent::Deleted(pod), Instant::now());
        }

        let containers = vec![Container {
            name: "c".into(),
            is_init: false,
            requests: [(GPU.into(), size as u32)].into_iter().collect(),
        }];
        let mut pod = Pod { uid: job.to_string(), containers, ..Pod::default() };
        let open = (0..NODES).filter(|&node| fits(&free[node], &slices[node])).collect_vec();
        let scores = match chooser {
            // The scheduler of Kubernetes 1.34 does not rank nodes by their devices.
            Chooser::Counts
            | Chooser::Plugin
            | Chooser::DraCount
            | Chooser::DraPrefer
            | Chooser::DraRequire => vec![0; open.len()],
            // The terms of deploy/examples/linked-pod.yaml, for this size.
            Chooser::Labels => {
                let has_mesh = |node: usize, among: &[usize]| {
                    u64::from(mesh::largest(&graphs[node], among).size >= size)
                };
                open.iter()
                    .map(|&node| 100 * has_mesh(node, &free[node]) + 50 * has_mesh(node, &all))
                    .collect()
            }
            Chooser::Ranking => {
                let rank = |&node: &usize| {
                    let key = (node, size, free[node].iter().map(|card| 1 << card).sum::<u32>());
                    *ranks.entry(key).or_insert_with(|| terms.score(size, &facts(&graphs[node], &free[node])))
                };
                open.iter().map(rank).collect()
            }
            Chooser::Manager => {
                let request = PodRequest::of(&pod).unwrap();
                place::normalize_scores(
                    &open
                        .iter()
                        .map(|node| {
                            placer
                                .place(&Demands::new(&ledger, &node.to_string(), &request).unwrap())
                                .unwrap()
                                .score()
                        })
                        .collect_vec(),
                    true,
                )
            }
        };
        // The stock scheduler's own scores do not look at extended resources, so they are noise here.
        let node = chance.choice(open.into_iter().zip(scores).max_set_by_key(|(_, score)| *score)).unwrap().0;
        chance.shuffle(&mut free[node]);
        let cards = match chooser {
            Chooser::Counts => free[node][..size].to_vec(),
            Chooser::Plugin | Chooser::Labels | Chooser::Ranking | Chooser::Manager => {
                best_of(&graphs[node], &free[node], size)
            }
            Chooser::DraCount => slices[node].any(size).unwrap(),
            Chooser::DraPrefer | Chooser::DraRequire => {
                slices[node].linked(size).or(slices[node].any(size)).unwrap()
            }
        };

        if size > 1 && job >= WARM_UP {
            shares.push(rate(&graphs[node], &cards).width as f64 / best[&size] as f64);
            waited += usize::from(has_waited);
        }
        free[node].retain(|card| !cards.contains(card));
        if uses_dra {
            slices[node].publish(&free[node]);
        }
        pod.node = Some(node.to_string());
        pod.annotations.insert("linkmap/gpu-uuid".into(), cards.iter().join(","));
        ledger.apply_pods(WatchEvent::Applied(pod.clone()), Instant::now());
        running.push((node, cards, pod));
    }
    let percent = |sum: f64| 100.0 * sum / shares.len() as f64;
    let unconnected = shares.iter().filter(|&&share| share == 0.0).count();
    Outcome {
        width: percent(shares.iter().sum()),
        unconnected: percent(unconnected as f64),
        waited: percent(waited as f64),
    }
}
