//! `kubectl linkmap`, on a real node with two node groups, beside fake nodes.

use std::process::Command;

use linkmap_tests::{
    assert_contains,
    cluster::*,
    http::{Exporter, Reply},
    nfd::StandInNfd,
    process::program,
    ranking::{GPU, labelled_node},
    read, read_json, wait_for, write,
    xpum::Node,
};
use serde_json::{Value, json};

use super::{load_images, refusal};
use crate::{ACCEL, I915, root_with_intel_cards};

/// Neither the release nor its namespace has the usual name.
const INSTALL: &str = "helm upgrade --install cards deploy/helm/linkmap -n infra --create-namespace --wait --timeout 2m \
    -f $TESTBED_STATE/values.json";
const SECRET: &str = "s3cr3t";

fn install_plugin() {
    sh(&format!("ln -s {} /usr/local/bin", program("kubectl-linkmap").display()));
}

#[track_caller]
fn linkmap(words: &str) -> String {
    let output = sh(&format!("cd $TESTBED_STATE; kubectl linkmap {words}"));
    println!("$ kubectl linkmap {words}\n{output}");
    output
}

#[track_caller]
fn assert_refused(words: &str, parts: &[&str]) {
    let message = refusal(&format!("cd $TESTBED_STATE; kubectl linkmap {words}"));
    println!("$ kubectl linkmap {words}\n{message}");
    parts.iter().for_each(|part| assert_contains(&message, part));
}

/// Returns the lines of a table, each with single spaces.
fn lines(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Adds nodes with two meshes of four, with a switch, with only the sidecar, with no linkmap, and with no cards.
fn add_fake_nodes() {
    let facts = |text: &str| {
        let fact =
            |fact: &str| fact.split_once('=').map(|(name, value)| (name.into(), value.parse().unwrap()));
        text.split(' ').filter_map(fact).collect::<Vec<_>>()
    };
    let idle = |mesh: u64, lanes: u64| {
        let widths = (2..=8).map(|size| (format!("free-width-{size}"), if size <= mesh { lanes } else { 0 }));
        let counts = format!(
            "count=8 free-count=8 cordoned=0 free-mesh-size={mesh} free-lanes-lost={}",
            lanes * (mesh - 1)
        );
        facts(&counts).into_iter().chain(widths).collect::<Vec<_>>()
    };
    let mut nodes = [
        labelled_node("meshes", &idle(4, 6)),
        labelled_node("drained", &idle(8, 18)),
        labelled_node("unwatched", &facts("count=8")),
        fake_node("bare", GPU, 8),
        fake_node("cpus", "example.com/other", 1),
    ];
    nodes[0]["metadata"]["labels"][format!("{FACTS}/nvidia.degraded")] = "false".into();
    nodes[1]["spec"] = json!({"unschedulable": true});
    create(nodes);
}

cluster_test!(each_command_reaches_its_pod_and_says_which_right_is_missing);
fn each_command_reaches_its_pod_and_says_which_right_is_missing() {
    load_images();
    install_plugin();
    assert_contains(
        linkmap("nodes"),
        "No node has cards, or the labels are missing, as are those of Node Feature",
    );
    assert_refused("status node1", &["linkmap has no pod on node1", "that the chart is installed"]);

    let (nfd, root) = (StandInNfd::start(), root_with_intel_cards());
    let exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::ok(Node::bridged_pairs().body()));
    let groups = json!([
        {"name": "intel", "sources": [{"source": "intel"}]},
        {"name": "demo", "sources": [{"source": "file", "file": "demo.json", "name": ACCEL}]},
    ]);
    let values = json!({
        "nodeGroups": groups, "nodeSelector": {"kubernetes.io/hostname": NODE}, "host": {"root": root},
        "plugin": {"watchPods": true, "extraEnv": [{"name": "TOKEN", "value": SECRET}]}, "sidecar": {"interval": 1},
    });
    write(scratch("values.json"), values.to_string());
    add_fake_nodes();
    sh(INSTALL);
    nfd.wait_for_fact("intel.free-width-2", Some("24"));
    wait_for_allocatable(I915, 4);
    let mut train = pod("train", I915, 2);
    train["spec"]["containers"][0]["env"] = json!([{"name": "TOKEN", "value": SECRET}]);
    // A tenant's pod has the labels and the command of a plugin, and comes first in each list.
    let mut impostor = pod("impostor", "cpu", 0);
    impostor["metadata"]["labels"] =
        json!({"app.kubernetes.io/name": "linkmap", "app.kubernetes.io/component": "plugin"});
    impostor["spec"]["nodeName"] = NODE.into();
    impostor["spec"]["containers"][0]["image"] = super::image::IMAGE.into();
    impostor["spec"]["containers"][0]["command"] =
        json!(["/usr/local/bin/linkmap-plugin", "--plugin-dir=/tmp"]);
    create([train, impostor]);
    let train = Pod::wait_for("train", "Running");
    Pod::wait_for("impostor", "Running");

    cordon_and_look(&nfd);
    let narrowed = Node::new(4, 1, &[((0, 0), (1, 0), 4), ((2, 0), (3, 0), 20)]);
    exporter.reply([Reply::ok(narrowed.body())]);
    nfd.wait_for_fact("intel.degraded", Some("true"));
    wait_for(|| linkmap("status node1"), |status| status.contains("has 20 lanes, down from 24"));
    capture_and_replay();
    linkmap("forget node1 card10");
    nfd.wait_for_fact("intel.degraded", Some("false"));
    with_few_rights();
    with_pods_missing();
    train.assert_undisturbed();
}

fn cordon_and_look(nfd: &StandInNfd) {
    let cordoned = linkmap("cordon node/node1 accel4 --reason $'-fan \\e[2J\\xc2\\x9b<rattles>'");
    assert_eq!(cordoned, format!("accel4 of {ACCEL} is cordoned\n"));
    for (fact, value) in
        [("file.cordoned", "1"), ("file.count", "8"), ("intel.free-count", "2"), ("intel.count", "4")]
    {
        nfd.wait_for_fact(fact, Some(value));
    }
    assert_eq!(
        lines(&linkmap("nodes"))[..8],
        [
            "NODE STATUS SOURCE MODEL FREE WIDTH-2 WIDTH-4 WIDTH-8 FAULTS CORDONED",
            "bare Ready nvidia - -/- - - - - -",
            "drained Ready,SchedulingDisabled nvidia - 8/8 18 18 18 - 0",
            "meshes Ready nvidia - 8/8 6 6 0 none 0",
            "node1 Ready file Demo 7/8 24 0 0 none 1",
            "node1 Ready intel Intel-Data-Center-GPU-Max-1100 2/4 4 0 - none 0",
            "unwatched Ready nvidia - -/8 - - - - -",
            "",
        ]
    );
    let wide = linkmap("nodes -o wide");
    assert_contains(
        &wide,
        "On unwatched: the free cards are unknown. Set the chart value ranking.enabled=true",
    );
    assert_contains(&wide, "On bare: the labels are missing");
    assert_contains(&wide, "16384Mi");
    assert!(wide.ends_with("Could start now on nvidia: 4 jobs of 2 linked cards, 2 of 4, 0 of 8\n"));
    let selected: Value = linkmap("nodes -l 'kubernetes.io/hostname in (meshes)' -o json").parse().unwrap();
    assert_eq!(selected["nodes"].as_array().unwrap().len(), 1);
    assert_eq!(selected["could_start"][0]["jobs"]["4"], json!({"at_least": 2, "at_most": 2}));
    assert_eq!(linkmap("nodes -l a=b"), "No node matches a=b.\n");
    assert_refused("nodes -l 'a in'", &["unable to parse requirement"]);

    let status = linkmap("status node1 --svg node.svg --context testbed --request-timeout=20s");
    assert_contains(&status, "held by pod default/train");
    assert_contains(&status, ": -fan  [2J <rattles>\n");
    let picture = read(scratch("node.svg"));
    assert!(
        picture.contains("default/train holds card10, card1<") && picture.contains(">cordoned<"),
        "{picture}"
    );
    let json = linkmap("status node1 -o json");
    assert_contains(&json, r#""reason": "-fan \u001b[2J\u009b<rattles>""#);
    assert_eq!(json.parse::<Value>().unwrap()["cards"].as_array().unwrap().len(), 12);
    assert_eq!(linkmap("uncordon node1 accel4 -n infra"), format!("accel4 of {ACCEL} is uncordoned\n"));

    assert_refused("cordon node1 card99", &["error: this node has no card \"card99\"; it has "]);
    assert_refused("status nodel", &["the cluster has no node nodel", "kubectl get nodes"]);
    assert_refused("status meshes", &["linkmap has no pod on meshes", "nodeSelector"]);
    assert_refused("status node1 -n default", &["no pod on node1 in the namespace default"]);
    assert_refused("status node1 --context other", &["other", "kubectl get nodes"]);
    assert_contains(
        linkmap(&format!("evaluate {}/testdata/fleet/pairs.json:4", sh("pwd").trim())),
        "ranking",
    );
}

fn capture_and_replay() {
    let summary = linkmap("capture node1");
    assert!(summary.contains("other-plugins") && !summary.contains("Not captured"));
    sh("cd $TESTBED_STATE; tar -xf linkmap-capture-node1.tar.gz");
    let directory = scratch("linkmap-capture-node1");
    let token = sh("cat /var/lib/kubelet/pods/*/volumes/*projected/*/token | cut -d. -f3 | cut -c-40");
    for secret in [SECRET, token.trim()] {
        assert_eq!(
            Command::new("grep").args(["-rF", "--", secret]).arg(&directory).status().unwrap().code(),
            Some(1)
        );
    }
    let shown = sh(&format!(
        "{} show --json --source intel --from {}",
        program("linkmap-sidecar").display(),
        directory.display()
    ));
    let shown = shown.parse::<Value>().unwrap()["labels"].take();
    assert_eq!(shown[format!("{FACTS}/intel.degraded")], "true");
    for labels in [&real_node()["metadata"]["labels"], &read_json(directory.join("cluster.json"))["labels"]] {
        shown.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(labels[key], *value, "{key}"));
    }
    let check = format!(
        "for plugin in . other-plugins/*; do {} check --from $plugin; done",
        program("linkmap-plugin").display()
    );
    assert_contains(
        sh(&format!("cd {}; {check}", directory.display())),
        "gpu.intel.com/i915 (source intel; whole; ids: 4; links: 2)",
    );
}

fn with_few_rights() {
    let of_a_node =
        ["status node1", "cordon node1 card3", "uncordon node1 card3", "forget node1 card3", "capture node1"];
    assert_refused(
        "nodes --as reader",
        &["\"reader\" cannot list resource \"nodes\"", "the right to list nodes"],
    );
    for command in of_a_node {
        assert_refused(
            &format!("{command} --as reader"),
            &["the right to list pods in linkmap's namespace", "-n"],
        );
    }
    sh("kubectl create clusterrole nodes --verb=list --resource=nodes
        kubectl create clusterrolebinding nodes --clusterrole=nodes --user=reader
        kubectl -n infra create role pods --verb=get,list --resource=pods
        kubectl -n infra create rolebinding pods --role=pods --user=reader --group=operators");
    wait_for(|| sh("kubectl auth can-i list pods -n infra --as reader || true"), |answer| answer == "yes\n");
    assert_eq!(
        linkmap("nodes --as reader -l kubernetes.io/hostname=meshes"),
        linkmap("nodes -l kubernetes.io/hostname=meshes")
    );
    for command in of_a_node {
        assert_refused(
            &format!("{command} --as reader -n infra"),
            &["create pods/exec in the namespace infra"],
        );
    }

    sh("kubectl -n infra create role exec --verb=create --resource=pods/exec
        kubectl -n infra create rolebinding exec --role=exec --group=operators");
    let operator = "--as someone --as-group operators --as-group others -n infra";
    wait_for(
        || sh(&format!("kubectl auth can-i create pods --subresource=exec {operator} || true")),
        |answer| answer == "yes\n",
    );
    assert_contains(linkmap(&format!("status node1 {operator}")), "held by pod default/train");
    assert_contains(
        linkmap(&format!("capture node1 --file few.tar.gz {operator}")),
        "Not captured: the Node: ",
    );
}

/// Takes away the plugins' API access, then breaks one plugin and the other, and last leaves only the sidecars.
fn with_pods_missing() {
    sh(&format!("{INSTALL} --set plugin.watchPods=false"));
    let by_uid = || sh("kubectl linkmap status node1 --as someone --as-group operators -n infra || true");
    wait_for(by_uid, |status| {
        status.contains("pods are given by UID") && status.contains("accel0") && status.contains("held by")
    });
    let named = linkmap("status node1");
    assert!(named.contains("held by pod default/train") && !named.contains("UID"));

    let break_plugin = |group: &str| {
        let patch = json!([{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--config=/missing"}]);
        sh(&format!("kubectl -n infra patch ds cards-linkmap-{group}-plugin --type=json -p '{patch}'"));
    };
    let status = || sh("kubectl linkmap status node1 2>&1 || true");
    break_plugin("demo");
    wait_for(status, |said| {
        said.contains(
            "warning: the cards of one plugin are missing: the pod infra/cards-linkmap-demo-plugin-",
        ) && said.contains("card10")
    });
    break_plugin("intel");
    let down = wait_for(status, |said| {
        said.starts_with("error: the pod infra/") && said.contains("cannot read /missing")
    });
    assert_contains(down, "kubectl -n infra describe pod");
    let summary = linkmap("capture node1 --file down.tar.gz");
    assert_contains(summary, "Not captured: the results that depend on the host's /dev");
    sh(
        "cd $TESTBED_STATE; tar -xf down.tar.gz; test -s down/config/config.yaml -a ! -e down/plugin/check.json",
    );
    let check = format!("{} check --from $TESTBED_STATE/down", program("linkmap-plugin").display());
    assert_contains(refusal(&check), "without the host's /dev");

    sh(&format!("{INSTALL} --set plugin.enabled=false"));
    wait_for(status, |said| said.contains("node1 has only linkmap's sidecar"));
    assert_contains(linkmap("forget node1 gpu0"), "forg");
    assert_contains(linkmap("capture node1 --file sidecars.tar.gz"), "Wrote sidecars.tar.gz");
    assert_contains(sh("tar -tf $TESTBED_STATE/sidecars.tar.gz"), "sidecars/sidecar/intel/metrics.prom");
}
