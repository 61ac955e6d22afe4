//! Simulates a mixed fleet from seeds, and reports the share of the best possible lanes that jobs of several
//! cards get, by who does the choosing. `LINKMAP_PLOT` names a file for the chart.

use std::{collections::HashMap, time::SystemTime};

use fastrand::Rng;
use itertools::Itertools;
use linkmap::{
    graph::Graph,
    mesh,
    pick::{Request, pick},
};
use linkmap_k8s::{
    node_annotation,
    pod::{Container, Pod},
    watch::WatchEvent,
};
use linkmap_manager::{
    ledger::{Ledger, WatchedNode},
    place::{self, Demands, Placer},
    pod_request::PodRequest,
};
use serde_json::json;
use tokio::time::Instant;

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
    Manager,
}

const CHOOSERS: [(Chooser, &str); 4] = [
    (Chooser::Counts, "counts alone"),
    (Chooser::Plugin, "the plugin"),
    (Chooser::Labels, "the plugin with labels"),
    (Chooser::Manager, "the manager"),
];

fn main() {
    println!("{:<24}{}", "cards in use", LOADS.map(|load| format!("{load:>17}%")).concat());
    let mut bars = Vec::new();
    for (chooser, name) in CHOOSERS {
        print!("{name:<24}");
        for load in LOADS {
            let runs =
                (0..SEEDS).map(|seed| simulate(chooser, load, seed)).sorted_by(f64::total_cmp).collect_vec();
            let mean = runs.iter().sum::<f64>() / runs.len() as f64;
            print!("{:>18}", format!("{mean:.1} ({:.1}-{:.1})", runs[0], runs[runs.len() - 1]));
            bars.extend((load == PLOTTED_LOAD).then_some((name, mean)));
        }
        println!();
    }
    if let Some(path) = std::env::var_os("LINKMAP_PLOT") {
        std::fs::write(path, plot(&bars)).unwrap();
    }
}

/// Returns the annotation of a node of eight Max 1100: four in ten nodes have bridged pairs, four have two
/// meshes of four, one has those meshes with a dead link each, and one has no bridges.
fn annotation(node: usize) -> String {
    let lanes = |a: usize, b: usize| match node % 10 {
        0..4 => 24 * u32::from(a / 2 == b / 2),
        4..8 => 8 * u32::from(a / 4 == b / 4),
        8 => 8 * u32::from(a / 4 == b / 4 && (a % 4, b % 4) != (0, 1)),
        _ => 0,
    };
    let links = (0..CARDS)
        .tuple_combinations()
        .map(|(a, b)| (a, b, lanes(a, b)))
        .filter(|link| link.2 > 0)
        .collect_vec();
    let cards =
        (0..CARDS).map(|card| json!({"id": card.to_string(), "numa": card / 4, "units": 1})).collect_vec();
    json!({"version": 1, "resources": [{"name": GPU, "policy": "spread", "cards": cards, "links": links}]})
        .to_string()
}

fn simulate(chooser: Chooser, load: usize, seed: u64) -> f64 {
    let graphs: Vec<Graph> = (0..NODES)
        .map(|node| node_annotation::decode(&annotation(node)).unwrap().resources.remove(0).1)
        .collect();
    let all = (0..CARDS).collect_vec();
    let best_of =
        |graph: &Graph, free: &[usize], size| pick(graph, Request { free, size, ..Request::default() });
    let best = SIZES.map(|size| {
        (size, graphs.iter().map(|graph| graph.lanes_within(&best_of(graph, &all, size))).max().unwrap())
    });
    let best = HashMap::from(best);

    let (mut ledger, mut placer) = (Ledger::default(), Placer::default());
    let nodes = (0..NODES).map(|node| WatchedNode {
        name: node.to_string(),
        annotation: Some(annotation(node)),
        ..WatchedNode::default()
    });
    ledger.apply_nodes(WatchEvent::Listed(nodes.collect()), Instant::now(), SystemTime::now());
    // Apart, so that every chooser meets the same jobs.
    let (mut arrivals, mut chance) = (Rng::with_seed(seed), Rng::with_seed(!seed));
    let (mut free, mut running, mut shares) =
        (vec![all.clone(); NODES], Vec::<(usize, Vec<usize>, Pod)>::new(), Vec::new());

    for job in 0..JOBS {
        let size = *arrivals.choice(&SIZES).unwrap();
        let is_over = |free: &[Vec<usize>]| {
            (NODES * CARDS + size - free.iter().map(Vec::len).sum::<usize>()) * 100 > NODES * CARDS * load
        };
        while is_over(&free) || free.iter().all(|cards| cards.len() < size) {
            let (node, cards, pod) = running.swap_remove(chance.usize(..running.len()));
            free[node].extend(cards);
            ledger.apply_pods(WatchEvent::Deleted(pod), Instant::now());
        }

        let containers = vec![Container {
            name: "c".into(),
            is_init: false,
            requests: [(GPU.into(), size as u32)].into_iter().collect(),
        }];
        let mut pod = Pod { uid: job.to_string(), containers, ..Pod::default() };
        let open = (0..NODES).filter(|&node| free[node].len() >= size).collect_vec();
        let scores = match chooser {
            Chooser::Counts | Chooser::Plugin => vec![0; open.len()],
            // The terms of deploy/examples/linked-pod.yaml, for this size.
            Chooser::Labels => {
                let has_mesh = |node: usize, among: &[usize]| {
                    u64::from(mesh::largest(&graphs[node], among).size >= size)
                };
                open.iter()
                    .map(|&node| 100 * has_mesh(node, &free[node]) + 50 * has_mesh(node, &all))
                    .collect()
            }
            Chooser::Manager => {
                let request = PodRequest::of(&pod).unwrap();
                place::normalize_scores(
                    &open
                        .iter()
                        .map(|node| {
                            placer
                                .place(&ledger, &Demands::new(&ledger, &node.to_string(), &request).unwrap())
                                .unwrap()
                                .score()
                        })
                        .collect_vec(),
                )
            }
        };
        // The stock scheduler's own scores do not look at extended resources, so they are noise here.
        let node = chance.choice(open.into_iter().zip(scores).max_set_by_key(|(_, score)| *score)).unwrap().0;
        chance.shuffle(&mut free[node]);
        let cards = if chooser == Chooser::Counts {
            free[node][..size].to_vec()
        } else {
            best_of(&graphs[node], &free[node], size)
        };

        if size > 1 && job >= WARM_UP {
            shares.push(graphs[node].lanes_within(&cards) as f64 / best[&size] as f64);
        }
        free[node].retain(|card| !cards.contains(card));
        pod.node = Some(node.to_string());
        pod.annotations.insert("linkmap/gpu-uuid".into(), cards.iter().join(","));
        ledger.apply_pods(WatchEvent::Applied(pod.clone()), Instant::now());
        running.push((node, cards, pod));
    }
    100.0 * shares.iter().sum::<f64>() / shares.len() as f64
}

fn plot(bars: &[(&str, f64)]) -> String {
    let bar = |(row, &(name, share)): (usize, &(&str, f64))| {
        let (y, width, colour) = (56 + 28 * row, share * 3.2, if row == 0 { "#8593a3" } else { "#0b5cad" });
        format!(
            r##"<text x="166" y="{0}" text-anchor="end">{name}</text><rect x="174" y="{y}" width="320" height="20" fill="#eef1f4"/><rect x="174" y="{y}" width="{width:.0}" height="20" fill="{colour}"/><text x="542" y="{0}" text-anchor="end">{share:.1}%</text>"##,
            y + 15
        )
    };
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="552" height="176" font-family="sans-serif" font-size="13" fill="#1f2933">
<rect width="552" height="176" fill="#fff"/>
<text x="14" y="22" font-size="14" font-weight="bold">Share of the best possible lanes for multi-card jobs</text>
<text x="14" y="41" fill="#52606d">Simulated: {NODES} mixed nodes of {CARDS} cards, {PLOTTED_LOAD}% in use</text>
{}
</svg>
"##,
        bars.iter().enumerate().map(bar).join("\n")
    )
}
