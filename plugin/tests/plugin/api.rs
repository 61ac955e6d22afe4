//! Checks what the plugin reads from and writes to a stand-in API server.

use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    cluster::pod,
    process::{Process, fails},
    read, wait_for, wait_for_text, wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, Rig, check, file_rule};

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
        Some(
            annotation(&api)["resources"][0]["cards"]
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
fn the_plugins_of_two_node_groups_keep_each_others_labels() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.checkpoint(&[]);
    let start = |group: &str, rule: &str| {
        let mut command = rig.command(rule);
        let plugin = Process::start(
            command.args(["--watch-pods", "--node-group", group]).env("NODE_NAME", "n").envs(api.env()),
        );
        plugin.wait_for_log("registered");
        plugin
    };
    let (_cards, labels) = (start("cards", &file_rule("")), rig.path("features/linkmap-plugin_cards.txt"));
    wait_for_text(&labels, "file.free-mesh-size=2");

    // A plugin without cards removes its label file.
    rig.touch("/dev/fuse");
    let stale = rig.path("features/linkmap-plugin_fuse.txt");
    write(&stale, "a=1\n");
    let _fuse = start("fuse", "source: dev, name: example.com/fuse, match: fuse");
    wait_until(|| !stale.exists());
    assert_contains(read(&labels), "file.free-mesh-size=2");
    assert_contains(fails(rig.bare().args(["--node-group", "../x"])), "letters, digits and dashes");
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

fn annotation(api: &ApiServer) -> Value {
    let node = api.get("nodes/n");
    node["metadata"]["annotations"]["linkmap/topology"]
        .as_str()
        .map_or(Value::Null, |text| text.parse().unwrap())
}

#[test]
fn the_annotation_returns_with_the_kubelet_and_is_written_only_when_it_is_due() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let plugin = start(&rig, &api);
    let mut first = wait_for(|| annotation(&api), Value::is_object);
    let restart_kubelet = || {
        let reads = api.requests("GET nodes/n").len();
        rig.kubelet.restart();
        wait_until(|| api.requests("GET nodes/n").len() > reads);
    };
    restart_kubelet();

    api.apply("nodes/n", Value::Null);
    restart_kubelet();
    plugin.wait_for_log("cannot update the node n: not found");
    assert_eq!(api.requests("PATCH nodes/n").len(), 1);
    api.apply("nodes/n", json!({}));
    assert_eq!(wait_for(|| annotation(&api), Value::is_object)["resources"], first["resources"]);

    for expires in [json!("2020-01-01T00:00:00Z"), json!("2999-01-01T00:00:00Z"), Value::Null] {
        first["expires"] = expires.clone();
        api.apply("nodes/n", json!({"metadata": {"annotations": {"linkmap/topology": first.to_string()}}}));
        restart_kubelet();
        wait_for(|| annotation(&api), |now| now["expires"] != expires);
    }
}

/// Makes the topology file a switch that links this many cards.
fn make_switch(rig: &Rig, cards: usize) {
    let pairs = (0..cards)
        .flat_map(|a| (0..a).map(move |b| json!({"a": a.to_string(), "b": b.to_string(), "lanes": 18})));
    rig.edit_topology(|topology| {
        topology["devices"] = (0..cards).map(|card| json!({"id": card.to_string()})).collect();
        topology["links"] = pairs.collect();
    });
}

#[test]
fn check_refuses_what_the_manager_or_the_api_server_would() {
    let rig = Rig::new();
    let refusal = |rule: &str| fails(rig.command(rule).arg("check"));
    let pool = "source: dev, name: example.com/pool, match: '^node', assigned-by: linkmap";
    (0..256).for_each(|node| rig.touch(&format!("/dev/node{node}")));
    check(&mut rig.command(pool));
    rig.touch("/dev/node256");
    assert_contains(refusal(pool), "example.com/pool has 257 devices, and the manager takes at most 256");
    check(&mut rig.command(&pool.replace("linkmap", "other.example")));

    make_switch(&rig, 256);
    assert_contains(refusal(&file_rule("assigned-by: linkmap")), "over the limit of 256 KiB");
    // These links take 249 KiB, which the API server accepts.
    make_switch(&rig, 204);
    check(&mut rig.command(&file_rule("assigned-by: linkmap")));
    make_switch(&rig, 160);
    check(&mut rig.command(&file_rule("assigned-by: linkmap")));
    write(rig.path("second.json"), read(rig.path("topology.json")));
    let two = file_rule(
        "assigned-by: linkmap}, {source: file, file: second.json, name: a.b/second, assigned-by: linkmap",
    );
    assert_contains(refusal(&two), "with a.b/second and its 12720 links");
}

#[test]
fn a_resource_for_which_other_annotations_leave_no_room_is_published_without_cards() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    make_switch(&rig, 64);
    api.apply("nodes/n", json!({"metadata": {"annotations": {"other": "x".repeat(250 << 10)}}}));
    let plugin = start(&rig, &api);
    plugin.wait_for_log("the manager gives out none of example.com/accel");
    assert_eq!(wait_for(|| annotation(&api), Value::is_object)["resources"][0]["cards"], json!([]));
}

#[test]
fn a_reload_without_assigned_by_empties_the_annotation_and_then_removes_it() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let plugin = start(&rig, &api);
    wait_for(|| annotation(&api), Value::is_object);
    rig.reload(&plugin, &format!("{{{}}}", file_rule("")));
    wait_for(|| annotation(&api), Value::is_null);
    assert_contains(api.requests("PATCH nodes/n")[1].to_string(), r#"resources\":[]"#);
}

#[test]
fn plugins_that_share_a_label_file_each_write_the_labels_of_all() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    api.apply("nodes/n", json!({}));
    rig.checkpoint(&[]);
    linkmap_tests::intel::Gpu::new(0, 0).plug(&rig.root());
    let start = |rule: &str, name: &str| {
        let plugin =
            Process::start(rig.command(rule).arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()));
        rig.kubelet.wait_for_list(name);
        plugin
    };
    let expect = |labels: &str| {
        let sizes = || {
            let text = linkmap_tests::read(rig.path("features/linkmap-plugin.txt"));
            text.lines()
                .filter(|line| line.contains("free-mesh-size"))
                .filter_map(|line| Some(line.split_once('/')?.1.to_owned()))
                .collect::<Vec<_>>()
                .join(" ")
        };
        linkmap_tests::wait_for(sizes, |now| now == labels);
    };
    let pair = start(&file_rule("only: [2, 3]"), ACCEL);
    let _single = start("source: file, file: topology.json, name: a.b/c, only: [0]", "a.b/c");
    let _intel = start("source: intel", "gpu.intel.com/i915");
    expect("file.free-mesh-size=2 intel.free-mesh-size=1");
    drop(pair);
    expect("file.free-mesh-size=1 intel.free-mesh-size=1");
}
