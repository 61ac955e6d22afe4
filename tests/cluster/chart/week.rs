//! An operator's first week, through kubectl alone.

use linkmap_tests::{
    assert_contains,
    cluster::*,
    http::{Exporter, Reply},
    nfd::StandInNfd,
    wait_for, write,
    xpum::Node,
};
use serde_json::json;

use super::{INSTALL, load_images, refusal, rolled_out};
use crate::{ACCEL, I915, root_with_intel_cards};

const PLUGIN: &str = "kubectl -n linkmap exec ds/linkmap-plugin -- linkmap-plugin";

pub fn plugin(words: &str) -> String {
    let output = sh(&format!("{PLUGIN} {words}"));
    println!("$ linkmap-plugin {words}\n{output}");
    output
}

/// Starts a pod, and returns its cards.
pub fn run(name: &str, size: u32) -> String {
    create([pod(name, I915, size)]);
    Pod::wait_for(name, "Running");
    sh(&format!("kubectl exec {name} -- sh -c 'cd /dev/dri; echo card*'")).trim().to_owned()
}

/// Waits until a pod's metrics have this line.
#[track_caller]
fn wait_for_metric(component: &str, line: &str) {
    let name = sh(&format!(
        "kubectl -n linkmap get pod -l app.kubernetes.io/component={component} -o jsonpath={{..metadata.name}}"
    ));
    let metrics =
        || sh(&format!("kubectl get --raw /api/v1/namespaces/linkmap/pods/{name}:8080/proxy/metrics"));
    wait_for(metrics, |text| text.lines().any(|series| series == line));
}

#[track_caller]
pub fn wait_for_event(object: &str, text: &str) {
    wait_for(|| sh(&format!("kubectl describe {object}")), |described| described.contains(text));
}

cluster_test!(find_a_holder_cordon_its_card_upgrade_uncordon_and_hear_of_a_failed_link);
fn find_a_holder_cordon_its_card_upgrade_uncordon_and_hear_of_a_failed_link() {
    load_images();
    let (nfd, root) = (StandInNfd::start(), root_with_intel_cards());
    let exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::ok(Node::bridged_pairs().body()));
    let install =
        format!("{INSTALL} --set host.root={},plugin.watchPods=true,sidecar.interval=1", root.display());
    sh(&install);
    rolled_out();
    wait_for(|| plugin("check"), |checked| checked.contains("ids: 4; links: 2"));
    wait_for_allocatable(I915, 4);

    assert_eq!(run("train", 2), "card1 card10");
    let holder = Pod::get("train");
    assert_contains(
        plugin("status"),
        "card10  0000:39:00.0  healthy  1 used, 0 free  24 lanes to card1\n    held by pod default/train, container main\n",
    );
    wait_for_metric(
        "plugin",
        &format!(
            r#"linkmap_card_holder{{resource="{I915}",card="card10",namespace="default",pod="train",pci="0000:39:00.0"}} 1"#
        ),
    );

    let other_labels = || {
        let mut labels = real_node()["metadata"]["labels"].take();
        labels
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !key.contains(".free-") && !key.ends_with(".cordoned"));
        labels
    };
    nfd.wait_for_fact("intel.count", Some("4"));
    let labels = other_labels();
    assert_contains(refusal(&format!("{PLUGIN} cordon card7")), "it has card3 (0000:19:00.0), card4");
    plugin("cordon card10 --reason 'fan rattles'");
    wait_for_allocatable(I915, 3);
    sh(&format!("{install} --set logFormat=json"));
    rolled_out();
    holder.assert_undisturbed();
    assert_contains(plugin("status"), "fan rattles\n    held by pod default/train");

    sh("kubectl delete pod train");
    wait_for_allocatable(I915, 3);
    assert_eq!(run("next", 2), "card3 card4");
    nfd.wait_for_fact("intel.free-mesh-size", Some("1"));
    assert_eq!((other_labels(), nfd.removed()), (labels, vec![]));
    let log = sh("kubectl -n linkmap logs ds/linkmap-plugin");
    let replay = log.rsplit_once("to replay it: ").unwrap().1.split('"').next().unwrap();
    assert_contains(plugin(replay), "pick:       card3,card4\n");

    plugin("uncordon 0000:39:00.0");
    wait_for_allocatable(I915, 4);
    nfd.wait_for_fact("intel.free-mesh-size", Some("2"));

    exporter.reply([Reply::ok(
        Node { port_status: vec![(2, 2)], ..Node::new(4, 1, &[((0, 0), (1, 0), 4)]) }.body(),
    )]);
    wait_for_event("node node1", "card10 to card1 has 0 lanes, down from 24");
    wait_for_metric(
        "sidecar",
        r#"linkmap_link_lanes{a="gpu2",b="gpu3",card_a="card2",pci_a="0000:39:00.0",card_b="card3",pci_b="0000:49:00.0"} 0"#,
    );
    wait_for_metric("sidecar", "linkmap_degraded 1");
    assert_contains(
        sh("kubectl -n linkmap exec ds/linkmap-sidecar -- linkmap-sidecar show"),
        "0000:39:00.0  degraded",
    );

    assert_eq!(run("unlucky", 2), "card1 card10");
    wait_for_event("pod unlucky", "which links do not connect");
    wait_for_metric(
        "plugin",
        &format!(r#"linkmap_multi_card_allocations_total{{resource="{I915}",links="none"}} 1"#),
    );
    sh("rm /dev/dri/renderD157");
    wait_for_event("pod next", "card3 of gpu.intel.com/i915, which this pod holds, has failed");
    plugin("status");
    println!("{}", sh("kubectl get events -A --field-selector source=linkmap-plugin"));
}

cluster_test!(a_holder_of_a_cordoned_card_outlives_the_kubelet_and_a_left_out_card_is_not_counted);
fn a_holder_of_a_cordoned_card_outlives_the_kubelet_and_a_left_out_card_is_not_counted() {
    load_images();
    let nfd = StandInNfd::start();
    let shared = json!({"source": "file", "file": "demo.json", "name": "example.com/shared", "only": [0], "share": {"replicas": 4}});
    let whole = json!({"source": "file", "file": "demo.json", "name": ACCEL, "except": ["accel0", 7]});
    write(scratch("values.json"), json!({"sources": [shared, whole]}).to_string());
    sh(&format!("{INSTALL} -f $TESTBED_STATE/values.json"));
    rolled_out();
    wait_for_allocatable(ACCEL, 6);
    wait_for_allocatable("example.com/shared", 4);
    nfd.wait_for_fact("file.count", Some("7"));
    let show = "kubectl -n linkmap exec ds/linkmap-sidecar -- linkmap-sidecar show";
    assert_contains(sh(show), "file.count=7");
    assert_contains(sh(&format!("{show} --from /etc/linkmap/demo.json")), "file.count=8");

    create([with_init_container(pod("holder", ACCEL, 2))]);
    let holder = Pod::wait_for("holder", "Running");
    assert_contains(plugin("status"), &format!("held by pod {}, container main", holder.uid()));

    // This runs on the node, which has neither the pod's flags nor its config.
    sh(&format!("{} cordon accel2", linkmap_tests::process::program("linkmap-plugin").display()));
    wait_for_allocatable(ACCEL, 5);
    // On a busy machine the kubelet could otherwise admit its pods before any plugin has reached it.
    while_api_is_paused(|| {
        let lists = || log_of("kubelet").matches(&format!("for resource\" resourceName=\"{ACCEL}\"")).count();
        let before = lists();
        sh("$TESTBED restart-kubelet");
        wait_for(lists, |&now| now > before);
    });
    wait_for_allocatable(ACCEL, 6);
    wait_for_allocatable(ACCEL, 5);
    holder.assert_undisturbed();
}
