//! Checks what the plugin reads from and writes to a stand-in API server.

use linkmap_tests::{
    api_server::ApiServer, assert_contains, cluster::pod, process::Process, read, wait_for, wait_for_text,
    wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, Rig, file_rule};

/// Starts a plugin on the node n, where the pod p holds gpu2 and gpu3 though its annotation says otherwise.
fn start(rig: &Rig, api: &ApiServer) -> Process {
    api.apply("nodes/n", json!({}));
    api.apply("pods/p", pod("p", ACCEL, 2));
    api.apply(
        "pods/p",
        json!({"metadata": {"annotations": {"linkmap/gpu-uuid": "gpu0,gpu1"}}, "spec": {"nodeName": "n"}}),
    );
    let entry = json!({"PodUID": "p", "ContainerName": "main", "ResourceName": ACCEL, "DeviceIDs": {"1": ["gpu3", "gpu2"]}});
    write(
        rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": [entry]}}).to_string(),
    );
    Process::start(rig.command(&file_rule("assigned-by: linkmap")).env("NODE_NAME", "n").envs(api.env()))
}

#[test]
fn the_real_cards_are_written_back_after_a_refusal_and_again_after_an_edit() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    api.refuse("PATCH pods/p", Some(403));
    let plugin = start(&rig, &api);
    plugin.wait_for_log("cannot annotate default/p: refused by the test");
    api.refuse("PATCH pods/p", None);

    let expected = json!({"linkmap/gpu-uuid": "gpu2,gpu3", "linkmap/gpu-assigned": "true"});
    let wait_for_the_truth =
        || wait_for(|| api.get("pods/p")["metadata"]["annotations"].take(), |now| *now == expected);
    wait_for_the_truth();
    api.apply("pods/p", json!({"metadata": {"annotations": {"linkmap/gpu-uuid": "gpu1"}}}));
    wait_for_the_truth();
    assert!(api.requests("PATCH pods/p").iter().all(|patch| patch["metadata"]["uid"] == "p"));
}

#[test]
fn the_nodes_annotation_follows_the_cards_health() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    api.refuse("PATCH nodes/n", Some(500));
    let plugin = start(&rig, &api);
    plugin.wait_for_log("cannot update the node n");
    api.refuse("PATCH nodes/n", None);

    let units = || {
        let node = api.get("nodes/n");
        let annotation: Value =
            serde_json::from_str(node["metadata"]["annotations"]["linkmap/topology"].as_str()?).unwrap();
        Some(
            annotation["resources"][0]["cards"]
                .as_array()?
                .iter()
                .map(|card| card["units"].clone())
                .collect(),
        )
    };
    wait_for(units, |now| *now == Some(json!([1, 1, 1, 1])));
    rig.edit_topology(|topology| topology["devices"][1]["healthy"] = json!(false));
    wait_for(units, |now| *now == Some(json!([1, 0, 1, 1])));
}

#[test]
fn free_mesh_size_follows_the_watch_and_a_deletion_that_it_missed() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.edit_topology(|topology| topology["devices"][0]["healthy"] = json!(false));
    let (plugin, labels) = (start(&rig, &api), rig.path("features/linkmap-plugin.txt"));
    wait_for_text(&labels, "file.free-mesh-size=1");

    api.refuse("GET pods", Some(500));
    api.expire_watches();
    plugin.wait_for_log("cannot watch pods: refused by the test");
    api.apply("pods/p", Value::Null);
    let lists = api.requests("GET pods").len();
    wait_until(|| api.requests("GET pods").len() > lists);
    assert_contains(read(&labels), "file.free-mesh-size=1");

    api.refuse("GET pods", None);
    wait_for_text(&labels, "file.free-mesh-size=2");
}

#[test]
fn a_broken_watch_is_resumed_and_only_an_expired_one_lists_again() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.edit_topology(|topology| topology["devices"][0]["healthy"] = json!(false));
    let (plugin, labels) = (start(&rig, &api), rig.path("features/linkmap-plugin.txt"));
    wait_for_text(&labels, "file.free-mesh-size=1");

    api.refuse("GET pods", Some(500));
    api.break_watches();
    plugin.wait_for_log("cannot watch pods: refused by the test");
    api.apply("pods/p", Value::Null);
    api.refuse("GET pods", None);
    wait_for_text(&labels, "file.free-mesh-size=2");
    assert_eq!(api.lists(), 1);

    api.expire_watches();
    wait_until(|| api.lists() == 2);
}

#[test]
fn odd_and_unreadable_pods_stop_no_watch_and_keep_their_cards() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.edit_topology(|topology| topology["devices"][0]["healthy"] = json!(false));
    let deep = (0..130).fold(json!({}), |inner, _| json!({"f:a": inner}));
    let odd = json!({"managedFields": [{"time": "9999-12-31T23:59:59Z", "fieldsV1": deep}]});
    api.apply("pods/odd", json!({"metadata": odd, "spec": {"nodeName": "n"}}));
    api.apply("nodes/n", json!({"metadata": odd}));
    let (plugin, labels) = (start(&rig, &api), rig.path("features/linkmap-plugin.txt"));
    wait_for_text(&labels, "file.free-mesh-size=1");
    wait_until(|| api.get("nodes/n")["metadata"]["annotations"]["linkmap/topology"].is_string());

    api.apply("pods/p", json!({"spec": {"containers": 7}}));
    plugin.wait_for_log("the pod default/p cannot be read");
    // With gpu2 and gpu3 free, the label would be 2.
    rig.edit_topology(|topology| (0..2).for_each(|card| topology["devices"][card]["healthy"] = json!(false)));
    wait_for_text(&labels, "file.free-mesh-size=0");
    api.apply("pods/p", Value::Null);
    wait_for_text(&labels, "file.free-mesh-size=2");
    assert_eq!(api.lists(), 1);
}
