//! Measures the real scheduler's rate and CPU time on fake nodes, with and without the ranking policy. The two take turns,
//! and each figure is the mean of `LINKMAP_PAIRS` runs, by default 6. Needs root.

use linkmap::{
    labels::free::FreePicks,
    model::{DeviceInfo, Graph, Link, Topology},
};
use linkmap_tests::{
    cluster::*,
    process::cpu_of,
    ranking::{GATE, apply_policy, job, labelled_node},
    read,
    scheduler_rate::{delete_pods, measure, request_limits},
};
use serde_json::{Value, json};

const NODES: usize = 500;
const PODS: usize = 400;

fn main() {
    let pairs = std::env::var("LINKMAP_PAIRS").map_or(6, |count| count.parse().unwrap());
    in_testbed(Needs::ControlPlaneWith(GATE), || {
        create((0..NODES).map(node));
        apply_policy();
        let mut runs = 0..;
        for (limit, connection) in request_limits() {
            let mut run = |ranking: &str| {
                let name = format!("run{}-", runs.next().unwrap());
                let pod = |number| {
                    let mut pod = job(&format!("{name}{number}"), 2);
                    pod["metadata"]["labels"] = json!({"linkmap/ranking": ranking});
                    pod
                };
                delete_pods();
                let rate =
                    measure(&name, (0..PODS).map(pod).collect(), json!({"clientConnection": connection}));
                // Each run starts a new scheduler.
                let cpu = cpu_of(read(scratch("kube-scheduler.pid")).trim().parse().unwrap());
                [rate, 1000.0 * cpu.as_secs_f64() / PODS as f64]
            };
            let all: Vec<_> = (0..pairs).map(|_| ["off", "on"].map(&mut run)).collect();
            let mean = |side: usize| {
                [0, 1].map(|at| all.iter().map(|pair| pair[side][at]).sum::<f64>() / pairs as f64)
            };
            let [[alone, alone_ms], [ranked, ranked_ms]] = [0, 1].map(mean);
            println!(
                "scheduler with {limit}: {alone:.0} pods/s alone, {ranked:.0} with the policy ({:.0}%); \
                 its CPU for a pod: {alone_ms:.1} and {ranked_ms:.1} ms; all runs: {all:.1?}",
                100.0 * ranked / alone
            );
        }
    });
}

/// Makes an idle node whose cards are linked in groups of two, four or eight.
fn node(number: usize) -> Value {
    let group = 2 << (number % 3);
    let pairs = (0..8).flat_map(|a| (a + 1..8).map(move |b| (a, b))).filter(|(a, b)| a / group == b / group);
    let graph = Graph::new(&Topology {
        devices: (0..8).map(|card: usize| DeviceInfo::new(card.to_string())).collect(),
        links: pairs.map(|(a, b): (usize, usize)| Link::new(a.to_string(), b.to_string(), 4)).collect(),
        degraded: false,
    });
    labelled_node(&format!("fake{number}"), &FreePicks::new(&graph, &Vec::from_iter(0..8), false).facts(8, 8))
}
