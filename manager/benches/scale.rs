//! Measures the manager's binary on a large cluster: its memory, and the time of a preempt call.

use std::{collections::HashMap, future::pending, process::Command, time::Instant};

use axum::{
    Router,
    http::Uri,
    response::{IntoResponse, Response},
};
use fastrand::Rng;
use itertools::Itertools;
use linkmap_tests::{
    http::{free_address, get, request},
    process::{Process, program},
    wait_until,
};
use serde_json::{Value, json};

const RESOURCE: &str = "example.com/accel";
const CARDS: usize = 8;
const CANDIDATES: usize = 100;
const PAGE: usize = 500;
const TEAMS: usize = 20;

/// Describes a cluster whose nodes are all alike, except for their pods' priorities.
#[derive(Clone, Copy)]
struct Cluster {
    nodes: usize,
    /// Counts the pods on each node, and those of them that hold a card or a part of one.
    pods: usize,
    holders: usize,
    /// Counts the units of a card. With 1 the cards are linked in meshes of four, or as a ring.
    units: usize,
    is_ring: bool,
}

fn main() {
    let meshes = Cluster { nodes: CANDIDATES, pods: 30, holders: CARDS, units: 1, is_ring: false };
    let shares = |holders| Cluster { holders, pods: holders + 22, units: 80, ..meshes };
    println!("{:<44} {:>11} {:>11}", "5,000 nodes and 50,000 pods", "RSS MiB", "peak MiB");
    for (name, holders) in [("no pod holds a device", 0), ("two in ten do", 2), ("all do", 10)] {
        let (manager, _) = Cluster { nodes: 5000, pods: 10, ..shares(holders) }.start_manager();
        println!("{name:<44} {:>11.1} {:>11.1}", manager.mib("VmRSS"), manager.mib("VmHWM"));
    }

    println!("\n{:<44} {:>11} {:>11}", "preempt, with 100 candidate nodes", "first call", "median");
    for (name, cluster, size) in [
        ("4 linked cards of two meshes", meshes, 4),
        ("4 linked cards of a ring", Cluster { is_ring: true, ..meshes }, 4),
        ("a whole card, among 16 shares", shares(16), 80),
        ("half a card, among 80 shares", shares(80), 40),
    ] {
        let (_manager, address) = cluster.start_manager();
        let question = cluster.question(size);
        let ask = |_| {
            let start = Instant::now();
            let (reply, time) =
                (request(&address, "POST", "/preempt", &question).unwrap().1, start.elapsed());
            assert_eq!(reply.matches("NumPDBViolations").count(), CANDIDATES, "{reply}");
            time
        };
        println!("{name:<44} {:>11.2?} {:>11.2?}", ask(0), (0..51).map(ask).sorted().nth(25).unwrap());
    }
}

fn uid(number: usize) -> String {
    format!("{number:08x}-0000-4000-8000-000000000000")
}

fn card_id(node: usize, card: usize) -> String {
    format!("GPU-{}", uid(node * CARDS + card))
}

fn priority(pod: usize) -> u8 {
    Rng::with_seed(pod as u64).u8(..3)
}

impl Cluster {
    fn node(self, node: usize) -> Value {
        let is_linked = |&(a, b): &(usize, usize)| {
            if self.is_ring { [1, CARDS - 1].contains(&(b - a)) } else { a / 4 == b / 4 }
        };
        let links = (0..CARDS).tuple_combinations().filter(is_linked).map(|(a, b)| (a, b, 4)).collect_vec();
        let cards =
            (0..CARDS).map(|card| json!({"id": card_id(node, card), "numa": card / 4, "units": self.units}));
        let policy = if self.units == 1 { "spread" } else { "one-card" };
        let spec = json!({"name": RESOURCE, "policy": policy, "cards": cards.collect_vec(), "links": links});
        let annotations = json!({"linkmap/topology": json!({"version": 1, "expires": "2999-01-01T00:00:00Z", "resources": [spec]}).to_string()});
        let allocatable = json!({"cpu": "128", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": "110", RESOURCE: (CARDS * self.units).to_string()});
        json!({"metadata": {"name": format!("node{node}"), "uid": uid(node), "annotations": annotations}, "status": {"allocatable": allocatable}})
    }

    /// Returns the units of each holder.
    fn share(self) -> usize {
        self.units / self.holders.div_ceil(CARDS).max(1)
    }

    fn pod(self, number: usize) -> Value {
        let (node, place) = (number / self.pods, number % self.pods);
        let (app, hash) = (format!("workload-{}", number % 200), format!("{:010x}", number % 200));
        let mut pod = json!({
            "metadata": {
                "name": format!("{app}-{hash}-{number}"), "namespace": format!("team-{}", number % TEAMS), "uid": uid(number),
                "resourceVersion": "123456789", "labels": {"app": app, "pod-template-hash": hash, "tier": "batch"},
            },
            "spec": {
                "nodeName": format!("node{node}"), "priority": priority(number),
                "containers": [{"name": "main", "resources": {"requests": {"cpu": "1", "memory": "4Gi"}}}],
            },
            "status": {"phase": "Running"},
        });
        if place < self.holders {
            pod["spec"]["containers"][0]["resources"]["requests"][RESOURCE] = self.share().to_string().into();
            pod["metadata"]["annotations"] = json!({
                "linkmap/gpu-uuid": card_id(node, place % CARDS), "linkmap/gpu-node": format!("node{node}"),
                "linkmap/gpu-assigned": "true", "linkmap/gpu-assume-time": "1800000000000000000",
            });
        }
        pod
    }

    /// Returns a budget for one of every two workloads, which allows one eviction or none.
    fn budget(self, number: usize) -> Value {
        let metadata =
            json!({"name": number.to_string(), "namespace": format!("team-{}", 2 * number % TEAMS)});
        let selector = json!({"matchLabels": {"app": format!("workload-{}", 2 * number)}});
        json!({"metadata": metadata, "spec": {"selector": selector}, "status": {"disruptionsAllowed": number % 2}})
    }

    /// Returns a request with the victims that the scheduler would choose by totals.
    fn question(self, size: usize) -> String {
        let victims = |node: usize| {
            let holders =
                (0..self.holders).map(|place| node * self.pods + place).sorted_by_key(|&pod| priority(pod));
            let pods = holders.take(size / self.share()).map(|pod| json!({"UID": uid(pod)})).collect_vec();
            (format!("node{node}"), json!({"Pods": pods, "NumPDBViolations": 0}))
        };
        let containers =
            json!([{"resources": {"requests": {"cpu": "8", "memory": "32Gi", RESOURCE: size.to_string()}}}]);
        let pod = json!({"metadata": {"annotations": {"linkmap/links": "require"}}, "spec": {"priority": 9, "containers": containers}});
        json!({"Pod": pod, "NodeNameToMetaVictims": (0..CANDIDATES).map(victims).collect::<HashMap<_, _>>()})
            .to_string()
    }

    /// Answers a list with one page, and leaves a watch silent.
    async fn answer(self, uri: Uri) -> Response {
        let query = uri.query().unwrap_or_default();
        if query.contains("watch=") {
            return pending().await;
        }
        let (count, make): (_, fn(Self, usize) -> Value) = match uri.path().rsplit('/').next() {
            Some("nodes") => (self.nodes, Self::node),
            Some("pods") => (self.nodes * self.pods, Self::pod),
            _ => (100, Self::budget),
        };
        let start =
            query.split('&').find_map(|part| part.strip_prefix("continue=")?.parse().ok()).unwrap_or(0);
        let items = (start..count.min(start + PAGE)).map(|number| make(self, number)).collect_vec();
        let next = (start + PAGE < count).then(|| (start + PAGE).to_string());
        axum::Json(json!({"metadata": {"resourceVersion": "1", "continue": next}, "items": items}))
            .into_response()
    }

    /// Returns a manager that has caught up, and the address of its extender.
    fn start_manager(self) -> (Process, String) {
        let [server, extender, health] = [(); 3].map(|()| free_address());
        let kubeconfig = linkmap_tests::api_server::kubeconfig(&server);
        std::thread::spawn(move || {
            linkmap_daemon::process::run(async {
                let router = Router::new().fallback(move |uri| self.answer(uri));
                Ok(axum::serve(tokio::net::TcpListener::bind(server).await?, router).await?)
            })
        });
        let mut command = Command::new(program("linkmap-manager"));
        command
            .args(["--extender-listen", &extender, "--listen", &health])
            .env("KUBECONFIG", kubeconfig.path());
        let manager = Process::start(&mut command);
        wait_until(|| get(&health, "/readyz").0 == 200);
        (manager, extender)
    }
}
