//! Preemption by the real scheduler, with the manager's victims.

use std::collections::BTreeSet;

use linkmap_tests::{cluster::*, process::Process, wait_for, write};
use serde_json::{Value, json};

use crate::{
    ACCEL, MEMORY,
    manager::{annotated, fake_memory_node, managed_memory, stays_pending},
};

/// Starts the manager and the scheduler, with the priority classes p1, p2 and p9.
fn start_scheduling(sends_names: bool) -> Process {
    sh("for n in 1 2 9; do kubectl create priorityclass p$n --value $n; done");
    let manager = manager(&[]);
    configure_scheduler(json!({"extenders": extenders(sends_names), "podMaxBackoffSeconds": 1}));
    manager
}

fn with_priority(mut pod: Value, priority: u32) -> Value {
    pod["spec"]["priorityClassName"] = format!("p{priority}").into();
    pod
}

/// Makes a pod that holds a card. It is labelled with its name, and takes 3 s to end.
fn holder(name: &str, resource: &str, size: u32, node: &str, card: &str, priority: u32) -> Value {
    let mut pod =
        annotated(with_priority(pod(name, resource, size), priority), json!({"linkmap/gpu-uuid": card}));
    pod["metadata"]["labels"] = json!({"name": name});
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["terminationGracePeriodSeconds"] = 3.into();
    pod["spec"]["containers"][0]["command"] = json!(["sleep", "86400"]);
    pod
}

/// Returns the names of the pods that nobody has deleted.
fn survivors() -> String {
    let pods = Pod::all();
    let live = pods.iter().filter(|pod| pod.text("/metadata/deletionTimestamp").is_empty());
    Vec::from_iter(live.map(Pod::name).collect::<BTreeSet<_>>()).join(" ")
}

cluster_test!(an_urgent_share_clears_one_card_and_one_that_fits_no_card_evicts_nobody);
fn an_urgent_share_clears_one_card_and_one_that_fits_no_card_evicts_nobody() {
    let _plugin = Process::start(&mut plugin(&[&managed_memory(2, 8, "none")]));
    let _manager = start_scheduling(true);
    wait_for_allocatable(MEMORY, 16);
    // By the totals, the two of priority 1 are the cheapest. The other node is dearer by its budget.
    create([fake_memory_node("other", &[("gpu0", 8), ("gpu1", 8)])]);
    let holders = [("a1", "gpu0", 1), ("a2", "gpu0", 2), ("b1", "gpu1", 1), ("b2", "gpu1", 2)];
    create(holders.map(|(name, card, priority)| holder(name, MEMORY, 4, NODE, card, priority)));
    create(holders.map(|(name, card, _)| holder(&format!("other-{name}"), MEMORY, 4, "other", card, 1)));
    sh("kubectl create pdb keep --min-available 9 --selector 'name in (b2,other-a1,other-b1)'");
    wait_for_pods(|pod| pod.node() != NODE || pod.phase() == "Running");
    let before = survivors();

    create([with_priority(pod("huge", MEMORY, 9), 9)]);
    stays_pending("huge", "no candidate node for preemption");
    assert_eq!(survivors().replace(" huge", ""), before);

    create([with_priority(pod("urgent", MEMORY, 8), 9)]);
    wait_for(
        || Pod::get("urgent"),
        |pod| pod.text("/status/nominatedNodeName") == NODE || pod.node() == NODE,
    );
    create([pod("small", MEMORY, 1)]);
    assert_eq!(Pod::wait_for("urgent", "Running").env("main")["LINKMAP_EXAMPLE_COM_MEMORY"], "gpu0");
    assert_eq!(survivors(), "b1 b2 huge other-a1 other-a2 other-b1 other-b2 small urgent");
    stays_pending("small", "Insufficient");
}

cluster_test!(an_urgent_job_of_four_linked_cards_clears_one_of_two_meshes);
fn an_urgent_job_of_four_linked_cards_clears_one_of_two_meshes() {
    let pairs = (0..8)
        .flat_map(|a| (a / 4 * 4..a).map(move |b| json!({"a": format!("gpu{a}"), "b": format!("gpu{b}")})));
    let devices: Value = (0..8).map(|card| json!({"id": format!("gpu{card}")})).collect();
    write(
        scratch("meshes.json"),
        json!({"version": 1, "devices": devices, "links": pairs.collect::<Value>()}).to_string(),
    );
    let rule =
        format!("source: file, file: meshes.json, name: {ACCEL}, links: require, assigned-by: linkmap");
    let _plugin = Process::start(&mut plugin(&[&rule]));
    let _manager = start_scheduling(false);
    wait_for_allocatable(ACCEL, 8);
    let priorities = [1, 2, 2, 2, 1, 1, 1, 2];
    create(
        (0..8)
            .map(|card| holder(&format!("h{card}"), ACCEL, 1, NODE, &format!("gpu{card}"), priorities[card])),
    );
    wait_for_pods(|pod| pod.phase() == "Running");

    create([with_priority(pod("huge", ACCEL, 5), 9)]);
    stays_pending("huge", "no candidate node for preemption");
    create([with_priority(pod("urgent", ACCEL, 4), 9)]);
    assert_eq!(
        Pod::wait_for("urgent", "Running").env("main")["LINKMAP_EXAMPLE_COM_ACCEL"],
        "gpu4,gpu5,gpu6,gpu7"
    );
    assert_eq!(survivors(), "h0 h1 h2 h3 huge urgent");
}

cluster_test!(two_urgent_pods_at_once_get_no_needless_victim_and_a_nomination_does_not_outlast_its_room);
fn two_urgent_pods_at_once_get_no_needless_victim_and_a_nomination_does_not_outlast_its_room() {
    let _plugin = Process::start(&mut plugin(&[&managed_memory(3, 8, "none")]));
    let _manager = start_scheduling(true);
    wait_for_allocatable(MEMORY, 24);
    let holders = [
        ("a1", "gpu0", 1),
        ("a2", "gpu0", 9),
        ("b1", "gpu1", 1),
        ("b2", "gpu1", 1),
        ("c1", "gpu2", 1),
        ("c2", "gpu2", 9),
    ];
    create(holders.map(|(name, card, priority)| holder(name, MEMORY, 4, NODE, card, priority)));
    wait_for_pods(|pod| pod.phase() == "Running");
    create(["u1", "u2"].map(|name| with_priority(pod(name, MEMORY, 8), 2)));
    Pod::wait_for("u1", "Running");
    assert_eq!(survivors(), "a1 a2 c1 c2 u1 u2");

    // Now the node is only fragmented. A nomination there would keep the small pod off it.
    create([holder("low", "cpu", 0, NODE, "", 1)]);
    sh(
        r#"kubectl patch pod u2 --subresource=status -p '{"status": {"nominatedNodeName": "node1"}}'; kubectl delete pod a1 c1"#,
    );
    stays_pending("u2", "expected at least one victim pod");
    wait_for(|| Pod::get("u2"), |pod| pod.text("/status/nominatedNodeName").is_empty());
    create([pod("small", MEMORY, 4)]);
    Pod::wait_for("small", "Running");
}
