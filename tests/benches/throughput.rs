//! Pods a second that the real scheduler places on fake nodes, with and without the manager. Each figure is
//! the median of three runs. Needs root.

use std::time::{Duration, Instant};

use linkmap_tests::{cluster::*, wait_until};
use serde_json::{Value, json};

const GPU: &str = "example.com/gpu";
const NODES: usize = 500;
const PODS: usize = 400;

fn main() {
    in_cluster(|| {
        create((0..NODES).map(node));
        let manager = manager(&[]);
        let mut runs = 0..;
        for (limit, connection) in [
            ("its default 50 requests a second", json!({})),
            ("no request limit", json!({"qps": 5000, "burst": 5000})),
        ] {
            let mut run = |extenders| {
                let name = format!("run{}-", runs.next().unwrap());
                let profiles = json!([{"schedulerName": name}]);
                measure(
                    &name,
                    json!({"clientConnection": connection, "extenders": extenders, "percentageOfNodesToScore": 100, "profiles": profiles}),
                )
            };
            let pairs = [(); 3].map(|()| [json!([]), extenders(true)].map(&mut run));
            let [alone, extended] = [0, 1].map(|side| {
                let mut rates = pairs.map(|pair| pair[side]);
                rates.sort_by(f64::total_cmp);
                rates[1]
            });
            println!(
                "scheduler with {limit}: {alone:.0} pods/s alone, {extended:.0} with the manager ({:.0}%); all runs: {pairs:.0?}",
                100.0 * extended / alone
            );
        }
        println!(
            "the manager took {:.1?} of CPU time for each pod that it placed",
            manager.cpu() / (6 * PODS as u32)
        );
    });
}

fn node(number: usize) -> Value {
    let group = 2 << (number % 3);
    let pairs = (0..8).flat_map(|a| (a + 1..8).map(move |b| (a, b)));
    let links: Value = pairs.filter(|(a, b)| a / group == b / group).map(|(a, b)| json!([a, b, 4])).collect();
    let cards: Value = (0..8).map(|card| json!({"id": format!("gpu{card}"), "units": 1})).collect();
    let offer = json!({"version": 1, "resources": [{"name": GPU, "policy": "spread", "cards": cards, "links": links}]});
    let mut node = fake_node(&format!("fake{number}"), GPU, 8);
    node["metadata"]["annotations"] = json!({"linkmap/topology": offer.to_string()});
    node
}

/// The pods wait for a scheduler of their name, so creating them is not part of the time.
fn measure(name: &str, settings: Value) -> f64 {
    sh("kubectl delete --raw '/api/v1/namespaces/default/pods?gracePeriodSeconds=0'");
    create((0..PODS).map(|number| {
        let mut pod = pod(&format!("{name}{number}"), GPU, 2);
        pod["spec"]["schedulerName"] = name.into();
        pod
    }));
    let mut watch = std::process::Command::new("kubectl");
    watch.args(["get", "pods", "--watch-only", "--field-selector=spec.nodeName!=", "-o", "name"]);
    let _watch = linkmap_tests::process::Process::start(
        watch.stdout(std::fs::File::create(scratch("bound")).unwrap()),
    );
    std::thread::sleep(Duration::from_secs(3));
    configure_scheduler(settings);

    let bound = || {
        linkmap_tests::read(scratch("bound"))
            .lines()
            .filter(|line| line.contains(name))
            .collect::<std::collections::HashSet<_>>()
            .len()
    };
    wait_until(|| bound() > 0);
    let (start, already) = (Instant::now(), bound());
    while bound() < PODS {
        assert!(start.elapsed() < 3 * linkmap_tests::PATIENCE);
        std::thread::sleep(Duration::from_millis(20));
    }
    (PODS - already) as f64 / start.elapsed().as_secs_f64()
}
