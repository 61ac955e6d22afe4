//! Pods a second that the real scheduler places on fake nodes, with and without the manager. Each figure is
//! the median of three runs. Needs root.

use std::time::Duration;

use linkmap_tests::{
    cluster::*,
    scheduler_rate::{delete_pods, measure, median, request_limits},
};
use serde_json::{Value, json};

const GPU: &str = "example.com/gpu";
const NODES: usize = 500;
const PODS: usize = 400;

fn main() {
    in_cluster(|| {
        create((0..NODES).map(node));
        let mut cpu = Duration::ZERO;
        let mut runs = 0..;
        for (limit, connection) in request_limits() {
            // A manager believes an annotation for five minutes, and nothing renews those of fake nodes.
            let manager = manager(&[]);
            let mut run = |extenders| {
                let name = format!("run{}-", runs.next().unwrap());
                delete_pods();
                measure(
                    &name,
                    (0..PODS).map(|number| pod(&format!("{name}{number}"), GPU, 2)).collect(),
                    json!({"clientConnection": connection, "extenders": extenders, "percentageOfNodesToScore": 100}),
                )
            };
            let pairs = [(); 3].map(|()| [json!([]), extenders(true)].map(&mut run));
            assert!(!manager.log().contains("no plugin has renewed"), "the runs took too long");
            cpu += manager.cpu();
            let [alone, extended] = [0, 1].map(|side| median(pairs.map(|pair| pair[side])));
            println!(
                "scheduler with {limit}: {alone:.0} pods/s alone, {extended:.0} with the manager ({:.0}%); all runs: {pairs:.0?}",
                100.0 * extended / alone
            );
        }
        println!("the manager took {:.1?} of CPU time for each pod that it placed", cpu / (6 * PODS as u32));
    });
}

fn node(number: usize) -> Value {
    let group = 2 << (number % 3);
    let pairs = (0..8).flat_map(|a| (a + 1..8).map(move |b| (a, b)));
    let links: Value = pairs.filter(|(a, b)| a / group == b / group).map(|(a, b)| json!([a, b, 4])).collect();
    let cards: Value = (0..8).map(|card| json!({"id": format!("gpu{card}"), "units": 1})).collect();
    let offer = json!({"version": 1, "expires": "2999-01-01T00:00:00Z", "resources": [{"name": GPU, "policy": "spread", "cards": cards, "links": links}]});
    let mut node = fake_node(&format!("fake{number}"), GPU, 8);
    node["metadata"]["annotations"] = json!({"linkmap/topology": offer.to_string()});
    node
}
