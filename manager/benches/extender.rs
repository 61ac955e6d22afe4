//! Times one filter and one prioritize call over HTTP, by the number of nodes.

use std::{sync::Arc, time::Instant};

use itertools::Itertools;
use linkmap_k8s::{
    pod::{Container, Pod},
    watch::WatchEvent,
};
use linkmap_manager::{extender, ledger::WatchedNode, state::State};
use linkmap_tests::http::request;
use serde_json::json;

const GPU: &str = "example.com/gpu";
const MEMORY: &str = "example.com/memory";

fn main() {
    println!("{:<22} {:>6} {:>11} {:>11}", "request", "nodes", "first call", "median");
    for nodes in [1000, 5000] {
        for (name, resource, size) in [("4 linked cards", GPU, 4), ("20 GiB of one card", MEMORY, 20)] {
            let address = serve(nodes, resource);
            let containers = json!([{"name": "c", "resources": {"limits": {resource: size.to_string()}}}]);
            let pod = json!({"metadata": {"annotations": {"linkmap/links": "require"}}, "spec": {"containers": containers}});
            let question =
                json!({"Pod": pod, "NodeNames": (0..nodes).map(|node| format!("node{node}")).collect_vec()})
                    .to_string();
            let both = |_| {
                let start = Instant::now();
                for path in ["/filter", "/prioritize"] {
                    assert_eq!(request(&address, "POST", path, &question).unwrap().0, 200);
                }
                start.elapsed()
            };
            let first = both(0);
            println!(
                "{name:<22} {nodes:>6} {first:>11.2?} {:>11.2?}",
                (0..51).map(both).sorted().nth(25).unwrap()
            );
        }
    }
}

/// Serves nodes of eight cards in four wirings, with a pod on a random 40% of the cards.
fn serve(nodes: usize, resource: &'static str) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    let (units, policy, unit_mib) =
        if resource == GPU { (1, "spread", None) } else { (80, "one-card", Some(1024)) };
    let node = |node: usize| {
        let group = 1 << (node % 4);
        let links = (0..8)
            .tuple_combinations()
            .filter(|(a, b)| a / group == b / group)
            .map(|(a, b)| (a, b, 4))
            .collect_vec();
        let cards = (0..8)
            .map(|card| json!({"id": format!("gpu{card}"), "numa": card / 4, "units": units}))
            .collect_vec();
        let spec =
            json!({"name": resource, "policy": policy, "unit_mib": unit_mib, "cards": cards, "links": links});
        WatchedNode {
            name: format!("node{node}"),
            annotation: Some(json!({"version": 1, "resources": [spec]}).to_string()),
            ..WatchedNode::default()
        }
    };
    let pod = |(node, card)| {
        let containers = vec![Container {
            name: "c".into(),
            is_init: false,
            requests: [(resource.into(), rng.u32(1..=units))].into_iter().collect(),
        }];
        let annotations = [("linkmap/gpu-uuid".into(), format!("gpu{card}"))].into_iter().collect();
        (rng.u8(..10) < 4).then(|| Pod {
            uid: format!("{node}-{card}"),
            node: Some(format!("node{node}")),
            containers,
            annotations,
            ..Pod::default()
        })
    };
    let (pods, nodes) =
        ((0..nodes).cartesian_product(0..8).filter_map(pod).collect(), (0..nodes).map(node).collect());

    let (bound, address) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        linkmap_daemon::process::run(async {
            let state =
                Arc::new(State::new(kube::Config::new("http://127.0.0.1:1".parse()?).try_into()?, false));
            state.update(|ledger| {
                ledger.apply_nodes(
                    WatchEvent::Listed(nodes),
                    tokio::time::Instant::now(),
                    std::time::SystemTime::now(),
                )
            });
            state.update(|ledger| ledger.apply_pods(WatchEvent::Listed(pods), tokio::time::Instant::now()));
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
            bound.send(listener.local_addr()?.to_string())?;
            Ok(axum::serve(listener, extender::router(state)).await?)
        })
    });
    address.recv().unwrap()
}
