//! Checks what the slice says, and when it is written.

use linkmap_tests::{
    http::{free_address, get},
    process::{fails, succeeds},
};

use super::*;

#[test]
fn the_slice_follows_claims_and_faults_and_is_written_only_for_a_change() {
    let node = Node::new();
    let mut driver = node.start(&dra_rule(""));
    let slice = node.expect("group2", "gpu2 gpu3 gpu0 gpu1");
    assert_eq!(slice["spec"], check(&mut node.command(&dra_rule("")))["slice"]["spec"]);
    assert_eq!(
        slice["metadata"]["ownerReferences"],
        json!([{"apiVersion": "v1", "kind": "Node", "name": "n", "uid": "n", "controller": true}])
    );

    node.allocate("first", "gpu2");
    node.expect("id", "gpu0 gpu1 gpu3 gpu2");
    node.expect("group1", "gpu3");
    driver.kubelet.prepare("first").unwrap();
    node.api.apply("pods/other", json!({"spec": {"nodeName": "n"}}));
    node.api.expire_watches();
    driver.process.stop(Signal::KILL);
    let driver = node.start(&dra_rule(""));
    driver.process.wait_for_log("example.com/accel is offered through DRA");
    assert_eq!(node.writes(), 2);

    // The container may run on after a forced deletion, until the kubelet has the claim unprepared.
    node.delete("first");
    node.expect("id", "gpu0 gpu1 gpu3");
    assert_eq!(driver.kubelet.unprepare("first"), "");
    let slice = node.expect("group2", "gpu2 gpu3 gpu0 gpu1");
    assert_eq!((node.writes(), &slice["spec"]["pool"]["generation"]), (4, &json!(4)));
    assert_eq!(node.api.requests("POST resourceslices").len(), 1, "nothing called for a dry run");
}

#[test]
fn a_slice_that_is_deleted_edited_or_outranked_is_written_again() {
    let node = Node::new();
    node.api.refuse("POST resourceslices", Some(403));
    let driver = node.start(&dra_rule(""));
    driver
        .process
        .wait_for_log("cannot offer example.com/accel: cannot write the node's ResourceSlice: refused");
    node.api.refuse("POST resourceslices", None);
    let all = "gpu2 gpu3 gpu0 gpu1";
    let spec = node.expect("id", all)["spec"].take();
    for change in [Value::Null, json!({"spec": {"devices": []}}), json!({"spec": {"devices": 7}})] {
        node.api.apply(SLICE, change);
        node.expect("id", all);
    }
    wait_until(|| {
        node.api.apply(SLICE, Value::Null);
        driver.process.log().contains("something else keeps changing n-linkmap")
    });
    node.expect("id", all);
    node.api.apply("resourceslices/stray", json!({"spec": spec}));
    node.api.apply("resourceslices/stray", json!({"spec": {"pool": {"generation": 40}}}));
    wait_until(|| node.api.get(SLICE)["spec"]["pool"]["generation"] == 41);
}

#[test]
fn an_unhealthy_card_is_tainted_or_left_out_and_the_kubelet_hears_of_it() {
    for (has_gates, version, ids) in
        [(true, "v1", "gpu0 gpu1 gpu3 !gpu2"), (false, "v1alpha1", "gpu0 gpu1 gpu3")]
    {
        let node = Node::new();
        node.api.set_cluster(34, has_gates);
        let driver = node.start(&dra_rule(""));
        assert!(
            driver.kubelet.register("").supported_versions.contains(&format!("{version}.DRAResourceHealth"))
        );
        let mut health = driver.kubelet.watch_health(version);
        wait_for(&mut health, |report| report == "gpu0=Healthy gpu1=Healthy gpu2=Healthy gpu3=Healthy");
        node.expect("id", "gpu2 gpu3 gpu0 gpu1");

        node.rig.edit_topology(|topology| topology["devices"][2]["healthy"] = false.into());
        node.expect("id", ids);
        node.expect("group2", "gpu0 gpu1");
        wait_for(&mut health, |report| report.contains("gpu2=Unhealthy gpu3=Healthy"));
        assert_eq!(node.writes(), 2);
    }
}

#[test]
fn neither_a_refused_dry_run_nor_a_silent_watch_keeps_an_unhealthy_card_on_offer() {
    let node = Node::new();
    node.api.set_cluster(36, true);
    let driver = node.start(&dra_rule(""));
    node.expect("id", "gpu2 gpu3 gpu0 gpu1");
    node.api.refuse("POST resourceslices", Some(400));
    node.rig.edit_topology(|topology| topology["devices"][2]["healthy"] = false.into());
    node.expect("id", "gpu0 gpu1 gpu3");
    driver.process.wait_for_log("cannot find out the cluster's DRA features");
    node.api.refuse("POST resourceslices", None);
    node.expect("id", "gpu0 gpu1 gpu3 !gpu2");

    node.api.hold_watches(true);
    node.api.apply(SLICE, Value::Null);
    node.rig.edit_topology(|topology| topology["devices"][3]["healthy"] = false.into());
    node.expect("id", "gpu0 gpu1 gpu2 !gpu3");
}

#[test]
fn a_restart_changes_no_slice_though_the_dry_run_and_the_claims_are_refused() {
    let (node, rule) = (Node::new(), dra_rule("share: {memory: 1Gi}"));
    node.api.set_cluster(34, true);
    let mut first = node.start(&rule);
    node.allocate("whole", "gpu0");
    first.kubelet.prepare("whole").unwrap();
    node.expect("id", "gpu1 gpu2 gpu3 gpu0");
    first.process.stop(Signal::TERM);

    let writes = node.writes();
    ["POST resourceslices", "GET resourceclaims/whole"]
        .iter()
        .for_each(|request| node.api.refuse(request, Some(500)));
    node.start(&rule).process.wait_for_log("is offered through DRA");
    assert_eq!(node.writes(), writes);
}

#[test]
fn a_rule_that_grows_past_the_room_in_the_slice_is_reported() {
    let node = Node::new();
    (0..124).for_each(|at| node.rig.touch(&format!("/dev/node{at}")));
    let driver = node
        .start(&format!("source: dev, api: dra, name: example.com/pool, match: ^node}}, {{{}", dra_rule("")));
    wait_until(|| devices(&node.api.get(SLICE)).len() == 128);
    node.rig.touch("/dev/node124");
    driver.process.wait_for_log("would have 129 devices");
    assert_eq!(devices(&node.api.get(SLICE)).len(), 128);
}

#[test]
fn shares_are_listed_by_the_policy_and_withdrawn_if_the_cluster_starts_to_drop_their_fields() {
    for (minor, policy, order) in [
        (34, "pack", "gpu0 gpu2 gpu3 gpu1"),
        (36, "pack", "gpu1 gpu0 gpu2 gpu3"),
        (36, "spread", "gpu0 gpu2 gpu3 gpu1"),
    ] {
        let node = Node::new();
        node.api.set_cluster(minor, true);
        let driver = node.start(&dra_rule(&format!("share: {{memory: 3Gi, policy: {policy}}}")));
        let mut result = node.result("cards", "gpu1");
        result["consumedCapacity"] = json!({"memory": "3Gi"});
        node.allocate_results("share", json!([result]));
        let slice = node.expect("id", order);
        let policy = json!({"default": "6144Mi", "validRange": {"min": "3072Mi", "step": "3072Mi"}});
        assert_eq!(
            devices(&slice)[0]["capacity"],
            json!({"memory": {"value": "6144Mi", "requestPolicy": policy}})
        );
        assert!(!slice.to_string().contains("group"));

        node.api.set_cluster(minor, false);
        node.delete("share");
        node.expect("id", "");
        driver.process.wait_for_log("need the feature gate DRAConsumableCapacity");
    }
}

#[test]
fn a_rule_that_the_cluster_cannot_serve_says_why_and_costs_only_itself() {
    let rules = dra_rule("}, {source: dev, name: example.com/serial, match: ^tty");
    let expect_problem = |node: &Node, command: &mut Command, refusal: &str, cause: &str| {
        node.rig.touch("/dev/tty0");
        let address = free_address();
        let driver = node.start_with(command.args(["--listen", &address]));
        driver.kubelet.register(refusal);
        let problem = wait_for(|| get(&address, "/readyz").1, |problem| problem.contains(cause));
        assert!(problem.starts_with("cannot offer example.com/accel: "), "{problem}");
        assert_eq!(driver.process.log().matches(problem.trim()).count(), 1);
        node.rig.kubelet.expect_grant(
            "example.com/serial",
            "tty0",
            "LINKMAP_EXAMPLE_COM_SERIAL=tty0 rw:/dev/tty0",
        );
        assert_contains(get(&address, "/metrics").1, "linkmap_registered{resource=\"example.com/accel\"} 0");
        assert_eq!((devices(&node.api.get(SLICE)).len(), node.rig.kubelet.names().len()), (0, 1));
    };
    let node = Node::new();
    expect_problem(&node, node.command(&rules).env_remove("NODE_NAME"), "", "needs access to the API server");
    let node = Node::new();
    node.api.set_cluster(33, false);
    expect_problem(&node, &mut node.command(&rules), "", "needs Kubernetes 1.34, and this is 1.33");
    for request in ["GET resourceslices", "GET pods"] {
        let node = Node::new();
        node.api.refuse(request, Some(403));
        expect_problem(&node, &mut node.command(&rules), "", "the rights to list and watch");
    }
    let node = Node::new();
    expect_problem(
        &node,
        &mut node.command(&rules),
        "no such version",
        "refuses the driver: no such version",
    );
}

#[test]
fn the_plugin_is_ready_once_the_slice_stands_and_makes_a_new_socket_if_its_own_is_removed() {
    let (node, address) = (Node::new(), free_address());
    let driver = node.start_with(node.command(&dra_rule("")).args(["--listen", &address]));
    wait_until(|| get(&address, "/readyz").0 == 200);
    node.allocate("apart", "gpu1 gpu2");
    driver.kubelet.prepare("apart").unwrap();
    let metrics = get(&address, "/metrics").1;
    for metric in ["registered", "allocations_total", "unconnected_picks_total"] {
        assert_contains(&metrics, &format!("linkmap_{metric}{{resource=\"{ACCEL}\"}} 1"));
    }
    assert_contains(&metrics, "health=\"healthy\"} 4");

    std::fs::remove_file(&driver.kubelet.socket).unwrap();
    let again = DraKubelet::find(&node.rig.path("plugins_registry"), &node.rig.kubelet.runtime);
    let info = again.register("");
    assert_eq!(
        [&*info.r#type, &info.name, &info.supported_versions[0]],
        ["DRAPlugin", "linkmap", "v1.DRAPlugin"]
    );
    node.expect("id", "gpu0 gpu3 gpu1 gpu2");
}

#[test]
fn without_the_key_there_is_no_socket_no_file_and_no_request() {
    let node = Node::new();
    let _plugin = Process::start(&mut node.command(&file_rule("api: device-plugin")));
    node.rig.kubelet.grant(ACCEL, "gpu0");
    assert_eq!(std::fs::read_dir(node.rig.path("plugins_registry")).unwrap().count(), 0);
    assert!(!node.rig.path("cdi").exists() && !node.rig.path("features/.linkmap/plugin-claims").exists());
    assert_eq!(node.api.requests("GET /version").len() + node.api.lists(), 0);
    assert_eq!(check(&mut node.command(&file_rule(""))).get("slice"), None);
}

#[test]
fn check_shows_the_slice_and_refuses_what_the_api_server_would() {
    let node = Node::new();
    let text = succeeds(node.command(&dra_rule("")).arg("check"));
    let first =
        text.lines().skip_while(|line| *line != "ResourceSlice n-linkmap (devices: 4)").nth(1).unwrap();
    assert_contains(first, r#"group2=3 id="gpu2" kind="card" lanes2=24 resource="example.com/accel""#);

    let refusal = |rule: &str| fails(node.command(rule).arg("check"));
    let pool = "source: dev, api: dra, name: example.com/pool, match: ^node";
    (0..128).for_each(|at| node.rig.touch(&format!("/dev/node{at}")));
    check(&mut node.command(pool));
    assert_contains(
        refusal(&dra_rule(&format!("}}, {{{pool}"))),
        "would have 132 devices, over the limit of 128",
    );
    assert_contains(refusal(&pool.replace("pool", &"p".repeat(53))), "a resource's name may have 64 bytes");
    node.rig.edit_topology(|topology| topology["devices"][0]["memory_mib"] = u64::MAX.into());
    assert_contains(refusal(&dra_rule("")), "\"gpu0\" has more memory than");
    node.rig.edit_topology(|topology| {
        topology["devices"].as_array_mut().unwrap().push(json!({"id": "é".repeat(33)}))
    });
    assert_contains(refusal(&dra_rule("")), "an id may have 64 bytes");

    // The kubelet's limit on ids does not apply.
    node.rig.edit_topology(|topology| topology["devices"][0]["memory_mib"] = (2 << 20).into());
    assert_eq!(check(&mut node.command(&dra_rule("share: {memory: 1Mi}")))["warnings"], json!([]));
}

#[test]
fn a_rule_that_outgrows_the_slice_loses_its_last_devices_and_health_still_gets_through() {
    let node = Node::new();
    let driver = node.start(&dra_rule("}, {source: dev, api: dra, name: a.b/tty, match: ^tty"));
    node.expect("id", "gpu2 gpu3 gpu0 gpu1");
    (100..230).for_each(|number| node.rig.touch(&format!("/dev/tty{number}")));
    driver.process.wait_for_log("124 of its 130 devices are offered");
    node.rig.edit_topology(|topology| topology["devices"][3]["healthy"] = false.into());
    let ids = wait_for(
        || ids_with(&node.api.get(SLICE), "id"),
        |ids| !ids.contains("gpu3") && ids.contains("tty223"),
    );
    assert!(
        ["gpu0", "gpu1", "gpu2", "tty100"].iter().all(|id| ids.contains(id)) && !ids.contains("tty224"),
        "{ids}"
    );
}
