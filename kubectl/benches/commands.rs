//! Times `evaluate` on 100 nodes, and `nodes` on a real API server with 5,000. Each figure is the median of five runs.
//! Needs root.

use std::{process::Command, time::Instant};

use linkmap_tests::{
    cluster::{FACTS, Needs, call, in_testbed, scratch, sh},
    process::succeeds,
    ranking::labelled_node,
    testdata, write,
};
use serde_json::{Value, json};

const NODES: usize = 5000;

fn time(what: &str, args: &[&str]) {
    let run = |_| {
        let start = Instant::now();
        succeeds(
            Command::new(env!("CARGO_BIN_EXE_kubectl-linkmap")).args(args).current_dir(testdata("fleet")),
        );
        start.elapsed()
    };
    let mut times = [(); 5].map(run);
    times.sort();
    println!("{what}: {:.2?}, at worst {:.2?}", times[2], times[4]);
}

fn main() {
    in_testbed(Needs::ControlPlane, || {
        time(
            "evaluate, mixed nodes",
            &["evaluate", "pairs.json:40", "meshes.json:40", "meshes-dead-links.json:10", "unlinked.json:10"],
        );
        let devices: Value = (0..16).map(|card| json!({"id": card.to_string(), "numa": card / 8})).collect();
        let link = |(a, b): (u32, u32)| json!({"a": a.to_string(), "b": b.to_string()});
        let links: Value =
            (0..16).flat_map(|a| [(a, a / 4 * 4 + (a + 1) % 4), (a, (a + 4) % 16)]).map(link).collect();
        write(scratch("torus.json"), json!({"version": 1, "devices": devices, "links": links}).to_string());
        time(
            "evaluate, 16 cards on a torus",
            &["evaluate", &format!("{}:100", scratch("torus.json").display())],
        );

        // With no kubelets, the controllers would keep the API server busy with marking the nodes as lost.
        sh("kill $(<$TESTBED_STATE/kube-controller-manager.pid) $(<$TESTBED_STATE/kube-scheduler.pid)");
        for (what, other_labels, images) in
            [("only linkmap's labels", 0, 0), ("100 more labels and 30 images", 100, 30)]
        {
            for number in 0..NODES {
                let node = node(number, other_labels, images);
                if other_labels == 0 {
                    call("POST", "/api/v1/nodes", &node);
                } else {
                    call("PUT", &format!("/api/v1/nodes/node{number}/status"), &node);
                }
            }
            let size = sh("kubectl get --raw /api/v1/nodes | wc -c").trim().parse::<usize>().unwrap() / NODES;
            time(&format!("nodes, with {what} ({size} bytes each)"), &["nodes"]);
            let start = Instant::now();
            sh("kubectl get nodes");
            println!("`kubectl get nodes` beside it: {:.2?}", start.elapsed());
        }
    });
}

fn node(number: usize, other_labels: usize, images: usize) -> Value {
    let facts =
        ["count", "mesh-size", "group-size", "free-count", "free-mesh-size", "free-lanes-lost", "cordoned"];
    let facts = facts.map(String::from).into_iter().chain((2..=8).map(|size| format!("free-width-{size}")));
    let mut node = labelled_node(&format!("node{number}"), &facts.map(|fact| (fact, 8)).collect::<Vec<_>>());
    node["metadata"]["labels"][format!("{FACTS}/nvidia.model")] = "NVIDIA-H100-80GB-HBM3".into();
    for label in 0..other_labels {
        node["metadata"]["labels"][format!("feature.node.kubernetes.io/cpu-cpuid.FLAG{label}")] =
            "true".into();
    }
    let image = |image| json!({"names": [format!("example.com/team/image{image}@sha256:{image:064}")], "sizeBytes": 1 << 30});
    node["status"]["images"] = (0..images).map(image).collect();
    node
}
