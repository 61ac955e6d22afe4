//! A link dies under a running job, and an operator follows it with Prometheus and kubectl.
//!
//! Each step uses only the names that an earlier one printed.

use std::process::Command;

use linkmap_tests::{
    assert_contains,
    cluster::*,
    http::{Exporter, Reply, free_address, get},
    intel::four_max_1100,
    nfd::StandInNfd,
    process::Process,
    read, repository, undated, wait_for, wait_until, write,
    xpum::Node,
};
use serde_json::{Value, json};

use super::{
    INSTALL, load_images, rolled_out,
    week::{plugin, run, wait_for_event},
};
use crate::{I915, root_with_intel_cards};

/// Runs a real Prometheus with the chart's alerts, which scrapes the node's two pods as the PodMonitor would.
struct Prometheus {
    address: String,
    _process: Process,
}

impl Prometheus {
    fn start() -> Self {
        let addresses = sh("kubectl -n linkmap get pods -o jsonpath='{.items[*].status.podIP}'");
        let targets: Value = addresses.split(' ').map(|address| format!("{address}:8080")).collect();
        let job = json!({"job_name": "linkmap", "honor_labels": true, "static_configs": [{"targets": targets, "labels": {"node": NODE}}]});
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [repository().join("deploy/helm/linkmap/files/alerts.yaml")],
            "scrape_configs": [job],
        });
        write(scratch("prometheus.json"), config.to_string());
        let address = free_address();
        let mut command = Command::new("prometheus");
        command
            .arg("--config.file")
            .arg(scratch("prometheus.json"))
            .arg("--storage.tsdb.path")
            .arg(scratch("tsdb"));
        let process = Process::start(command.args(["--web.listen-address", &address]));
        wait_until(|| get(&address, "/-/ready").0 == 200);
        Self { address, _process: process }
    }

    /// Waits until a query has this many series, and returns their labels.
    #[track_caller]
    fn wait_for(&self, query: &str, count: usize) -> Vec<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let series = || self.list(&format!("query?query={encoded}"), "result");
        wait_for(series, |series| series.len() == count)
            .iter()
            .map(|series| series["metric"].clone())
            .collect()
    }

    /// Returns the alert with this name, which waits out its five minutes.
    fn alert(&self, name: &str) -> Option<Value> {
        self.list("alerts", "alerts").into_iter().find(|alert| alert["labels"]["alertname"] == name)
    }

    fn list(&self, path: &str, key: &str) -> Vec<Value> {
        let (status, body) = get(&self.address, &format!("/api/v1/{path}"));
        assert_eq!(status, 200, "{body}");
        let json = &body[body.find('{').unwrap()..=body.rfind('}').unwrap()];
        serde_json::from_str::<Value>(json).unwrap()["data"][key].as_array().cloned().unwrap_or_default()
    }
}

/// Gives the cards in a body the names that the kernel has for them, as the real exporter does.
fn reply(node: Node) -> Reply {
    let body = node.body().replace("Ports Tile0-1, Tile0-2", "Ports Tile0-3 connection instabilities");
    let rename = |line: &str| {
        let gpu = four_max_1100().into_iter().enumerate().find(|(_, gpu)| line.contains(&gpu.address));
        gpu.map_or(line.into(), |(at, gpu)| {
            line.replace(&format!("\"card{at}\""), &format!("\"card{}\"", gpu.number))
        })
    };
    Reply::ok(body.lines().map(rename).collect::<Vec<String>>().join("\n"))
}

/// Returns the manual's queries: from a narrowed link to its pods, and from a faulty card to its pods.
fn documented_queries() -> Vec<String> {
    let page = read(repository().join("docs/monitoring.md"));
    page.split("```promql").skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned()).collect()
}

cluster_test!(from_the_alert_to_the_port_the_pod_the_cordon_and_the_recovery);
fn from_the_alert_to_the_port_the_pod_the_cordon_and_the_recovery() {
    load_images();
    let (nfd, root) = (StandInNfd::start(), root_with_intel_cards());
    let exporter = Exporter::on(&format!("{NODE_IP}:29999"), reply(Node::bridged_pairs()));
    sh(&format!("{INSTALL} --set host.root={},plugin.watchPods=true,sidecar.interval=1", root.display()));
    rolled_out();
    let prometheus = Prometheus::start();
    wait_for(|| plugin("check"), |checked| checked.contains("ids: 4; links: 2"));
    wait_for_allocatable(I915, 4);
    run("train", 2);
    run("bystander", 1);
    let train = Pod::get("train");
    prometheus.wait_for("linkmap_link_lanes", 2);
    prometheus.wait_for("linkmap_card_holder", 3);

    let narrowed = [((0, 0), (1, 0), 4), ((2, 0), (3, 0), 20)];
    exporter.reply([reply(Node { port_status: vec![(2, 2)], ..Node::new(4, 1, &narrowed) })]);
    let alert = wait_for(|| prometheus.alert("LinkmapLinkNarrowed"), Option::is_some).unwrap();
    let summary = alert["annotations"]["summary"].as_str().unwrap();
    println!("the alert says: {summary}");
    let card = summary.split_once("between ").unwrap().1.split(' ').next().unwrap();
    let label = |name: &str| alert["labels"][name].as_str().unwrap();

    let of_card = |status: &String| {
        status.split_once(&format!("  {card}  ")).unwrap().1.lines().take(3).collect::<Vec<_>>().join("\n")
    };
    let status = wait_for(|| of_card(&plugin("status")), |lines| lines.contains("degraded"));
    let reason = format!(
        "reason: xpumanager reports port Tile0-3 as failed; its link to {} has 20 lanes, down from 24\n",
        label("pci_b")
    );
    assert_contains(undated(&status), &reason);
    assert_eq!(status.matches(" (since ").count(), 2);

    for query in documented_queries() {
        let holders = prometheus.wait_for(&query, 2);
        assert!(holders.iter().all(|holder| holder["pod"] == train.name()), "{holders:?}");
        assert!(holders.iter().any(|holder| holder["card"] == card), "{holders:?}");
    }
    let objects = [format!("pod {}", train.name()), format!("node {}", label("node"))];
    for object in &objects {
        wait_for_event(object, &format!("{card} is degraded: xpumanager reports port Tile0-3 as failed"));
    }
    assert!(!sh("kubectl describe pod bystander").contains("linkmap-plugin"));

    for name in [card, label("a"), label("pci_a")] {
        let cordoned = plugin(&format!("cordon {name} --reason 'port Tile0-3'"));
        assert_contains(cordoned, &format!("{card} of {I915} is cordoned"));
        assert_contains(plugin(&format!("pick --size 1 --free {name}")), &format!("pick:       {card}\n"));
    }
    nfd.wait_for_fact("intel.cordoned", Some("1"));
    assert_eq!(
        sh(&format!("kubectl get nodes -l '{FACTS}/intel.cordoned>0' -o name")).trim(),
        format!("node/{}", label("node"))
    );
    prometheus.wait_for(r#"linkmap_devices{health="cordoned"} == 1"#, 1);
    wait_for_event(&objects[1], ": port Tile0-3");

    exporter.reply([reply(Node::bridged_pairs())]);
    objects.iter().for_each(|object| wait_for_event(object, "LinkRecovered"));
    wait_until(|| {
        prometheus.alert("LinkmapLinkNarrowed").or(prometheus.alert("LinkmapNodeDegraded")).is_none()
    });
    plugin(&format!("uncordon {}", label("a")));
    nfd.wait_for_fact("intel.cordoned", Some("0"));
    nfd.wait_for_fact("intel.degraded", Some("false"));
    wait_for_event(&objects[1], "CardUncordoned");
    train.assert_undisturbed();
    println!("{}", sh("kubectl get events -A --field-selector source=linkmap-plugin"));
}
