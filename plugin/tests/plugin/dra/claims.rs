//! Checks which claims are prepared, and what is kept of them.

use super::*;

#[test]
fn prepare_and_unprepare_repeat_and_outlive_the_process_and_the_claim() {
    let node = Node::new();
    let mut first = node.start(&dra_rule(""));
    let nic = json!({"request": "nic", "driver": "nic.example", "pool": "n", "device": "eth0"});
    node.allocate_results(
        "pair",
        json!([node.result("cards/best", "gpu2"), node.result("cards/best", "gpu3"), nic]),
    );
    let devices = first.kubelet.prepare("pair").unwrap();
    assert!(
        devices.iter().map(|device| (&*device.request_names[0], &*device.pool_name)).eq([("cards", "n"); 2])
    );
    assert_eq!(node.grant("pair", &devices[..1]), ["LINKMAP_EXAMPLE_COM_ACCEL=gpu2,gpu3"]);

    // A claim keeps what it has, whatever has happened to its cards.
    first.process.stop(Signal::TERM);
    node.rig.edit_topology(|topology| topology["devices"][2]["healthy"] = false.into());
    std::fs::remove_dir_all(node.rig.path("cdi")).unwrap();
    let second = node.start(&dra_rule(""));
    wait_for(|| node.specs(), |specs| *specs == ["linkmap-pair.json"]);
    write(node.rig.path("cdi/linkmap-pair.json"), "damaged");
    assert_eq!(second.kubelet.prepare("pair").unwrap(), devices);
    assert_eq!(read_json(node.rig.path("cdi/linkmap-pair.json"))["kind"], "linkmap/claim");

    node.allocate("pair", "gpu0");
    assert_eq!(second.kubelet.prepare("pair").unwrap(), devices, "the kubelet would go on naming these");

    node.delete("pair");
    write(node.rig.path("cdi/nvidia.yaml"), "");
    write(node.rig.path("cdi/.linkmap-pair.json.staged-abcdef"), "");
    assert_eq!(["pair", "pair", "never-prepared"].map(|claim| second.kubelet.unprepare(claim)), [""; 3]);
    assert_eq!(node.specs(), ["nvidia.yaml"]);
    assert_contains(second.kubelet.unprepare("../nvidia"), "is no claim's UID");
}

#[test]
fn a_bad_claim_is_refused_with_its_cause_and_costs_only_itself() {
    let node = Node::new();
    let driver = node.start(&dra_rule(""));
    node.allocate("holder", "gpu0");
    driver.kubelet.prepare("holder").unwrap();

    let with = |id: &str, changes: Value| {
        let mut result = node.result("cards", id);
        changes.as_object().unwrap().iter().for_each(|(key, value)| result[key] = value.clone());
        json!([result])
    };
    node.allocate("twice", "gpu1 gpu0");
    node.allocate("sick", "gpu3");
    node.allocate_results("tolerant", with("gpu3", json!({"tolerations": [{"key": "linkmap/unhealthy"}]})));
    node.allocate_results("admin", with("gpu0", json!({"adminAccess": true})));
    node.allocate_results("elsewhere", with("gpu1", json!({"pool": "other"})));
    node.allocate_results("unknown", with("gpu1", json!({"device": "gone"})));
    node.allocate_results(
        "share",
        with("gpu1", json!({"shareID": "s", "consumedCapacity": {"memory": "1Gi"}})),
    );
    node.allocate("unlinked", "gpu1 gpu2");
    node.api.apply(
        "resourceclaims/unlinked",
        json!({"spec": {"devices": {"constraints": [{"matchAttribute": "linkmap/group2"}]}}}),
    );
    node.allocate("unreadable", "gpu1");
    node.api.apply("resourceclaims/unreadable", json!({"status": {"allocation": 7}}));
    node.rig.edit_topology(|topology| topology["devices"][3]["healthy"] = false.into());
    wait_for(|| ids_with(&node.api.get(SLICE), "id"), |ids| !ids.contains("gpu3"));

    let cases = [
        ("twice", "gpu0 of example.com/accel is held by the claim default/holder"),
        ("sick", "gpu3 of example.com/accel is unhealthy"),
        ("tolerant", ""),
        ("admin", ""),
        ("elsewhere", "none of linkmap's devices on n"),
        ("unknown", "no device named gone"),
        ("share", "is now offered whole"),
        ("unlinked", "links no longer connect gpu1,gpu2"),
        ("unreadable", "cannot read it"),
        ("missing", "not found"),
        ("a/b", "is no claim's UID"),
    ];
    for (result, (claim, cause)) in
        driver.kubelet.prepare_all(&cases.map(|(claim, _)| claim)).into_iter().zip(cases)
    {
        assert_eq!(result.is_ok(), cause.is_empty(), "{claim}: {result:?}");
        assert_contains(result.err().unwrap_or_default(), cause);
    }
    assert_eq!(node.specs(), ["admin", "holder", "tolerant"].map(|claim| format!("linkmap-{claim}.json")));

    // Neither a refusal's Unprepare nor a claim that only monitors changes who holds a card.
    assert_eq!(driver.kubelet.unprepare("twice"), "");
    assert!(driver.kubelet.prepare("twice").is_err());
    assert_eq!(driver.kubelet.unprepare("holder"), "");
    driver.kubelet.prepare("twice").unwrap();
}

#[test]
fn a_claim_waits_for_the_unprepare_of_one_that_was_deleted_by_force() {
    let node = Node::new();
    let driver = node.start(&dra_rule(""));
    node.allocate("first", "gpu0");
    driver.kubelet.prepare("first").unwrap();
    let result = node.result("cards", "gpu0");
    node.delete("first");
    node.allocate_results("second", json!([result]));
    std::thread::scope(|scope| {
        let second = scope.spawn(|| driver.kubelet.prepare("second"));
        // Both the pod watch and Prepare read it.
        wait_until(|| node.api.requests("GET resourceclaims/second").len() == 2);
        assert_eq!(node.specs(), ["linkmap-first.json"]);
        assert_eq!(driver.kubelet.unprepare("first"), "");
        second.join().unwrap().unwrap();
    });
}

#[test]
fn two_drivers_share_their_claims_and_only_the_newer_writes_the_slice() {
    let node = Node::new();
    let older = node.start(&dra_rule(""));
    node.expect("id", "gpu2 gpu3 gpu0 gpu1");
    node.rig.touch("/dev/tty0");
    let mut newer = node.start(&dra_rule("}, {source: dev, api: dra, name: example.com/serial, match: ^tty"));
    node.expect("id", "gpu2 gpu3 gpu0 gpu1 tty0");

    ["a", "b"].iter().for_each(|claim| node.allocate(claim, "gpu2"));
    wait_until(|| node.api.requests("GET resourceclaims/b").len() == 2);
    node.expect("id", "gpu0 gpu1 gpu3 gpu2 tty0");
    let results = std::thread::scope(|scope| {
        let threads = [(&older, "a"), (&newer, "b")]
            .map(|(driver, claim)| scope.spawn(|| driver.kubelet.prepare(claim)));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(results.iter().flatten().count(), 1, "{results:?}");
    assert_eq!(node.writes(), 3);

    newer.process.stop(Signal::KILL);
    node.expect("id", "gpu0 gpu1 gpu3 gpu2");
    assert_eq!(["a", "b"].map(|claim| older.kubelet.unprepare(claim)), ["", ""]);
    assert_eq!(node.specs(), [""; 0]);
}

#[test]
fn shares_never_exceed_a_card_and_their_directories_last_until_unprepare() {
    let node = Node::new();
    node.api.set_cluster(36, true);
    node.rig.touch("/usr/local/vgpu/libvgpu.so");
    let driver = node.start(&dra_rule("share: {memory: 1Gi, limit: hami, cores: 30}"));
    let allocate = |claim: &str, shares: &[(&str, &str)]| {
        let results = shares.iter().enumerate().map(|(at, (id, size))| {
            let mut result = node.result("cards", id);
            (result["shareID"], result["consumedCapacity"]) =
                (format!("{claim}{at}").into(), json!({"memory": size}));
            result
        });
        node.allocate_results(claim, results.collect());
        driver.kubelet.prepare(claim)
    };
    let devices = allocate("several", &[("gpu1", "1Gi"), ("gpu0", "2Gi"), ("gpu0", "3Gi")]).unwrap();
    assert_eq!(devices[2].share_id(), "several2");
    let mut variables = node.grant("several", &devices);
    variables.retain(|item| item.contains("LIMIT") || item.starts_with("LINKMAP"));
    assert_eq!(
        variables.join(" "),
        "CUDA_DEVICE_MEMORY_LIMIT_0=5120m CUDA_DEVICE_MEMORY_LIMIT_1=1024m CUDA_DEVICE_SM_LIMIT=30 \
         LINKMAP_EXAMPLE_COM_ACCEL=gpu0,gpu1 LINKMAP_EXAMPLE_COM_ACCEL_MIB=5120,1024"
    );
    allocate("rest", &[("gpu0", "3Gi")]).unwrap();
    assert_contains(
        allocate("over", &[("gpu0", "1Gi")]).unwrap_err(),
        "is held by the claim default/rest (rest) and default/several",
    );

    let directories =
        || linkmap::host::list_directory(node.rig.path("root/usr/local/vgpu/linkmap")).unwrap().len();
    write(
        node.rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": []}}).to_string(),
    );
    std::fs::create_dir(node.rig.path("root/usr/local/vgpu/linkmap").join("0".repeat(32))).unwrap();
    wait_until(|| directories() == 2);
    assert_eq!(driver.kubelet.unprepare("several"), "");
    assert_eq!(directories(), 1);
}

#[test]
fn a_reload_withholds_what_a_claim_holds_and_empties_the_slice() {
    let node = Node::new();
    let driver = node.start(&dra_rule(""));
    node.allocate("pair", "gpu2 gpu3");
    node.allocate("late", "gpu0");
    driver.kubelet.prepare("pair").unwrap();
    node.rig.reload(&driver.process, &format!("{{{}}}", file_rule("")));
    node.rig.kubelet.expect(ACCEL, "gpu0 gpu1 !gpu2 !gpu3");
    node.expect("id", "");
    assert_contains(driver.kubelet.prepare("late").unwrap_err(), "offers no device");
    assert_contains(
        check(&mut node.command(&file_rule("")))["warnings"].to_string(),
        "drain a node before changing `api`",
    );
    assert_eq!(driver.kubelet.unprepare("pair"), "");
    node.rig.kubelet.expect(ACCEL, "gpu0 gpu1 gpu2 gpu3");
}

#[test]
fn a_card_in_the_kubelets_checkpoint_is_withheld_under_any_resource_name_until_its_pod_ends() {
    let node = Node::new();
    let entry = |pod: &str, resource: &str, id: &str| {
        node.api.apply(&format!("pods/{pod}"), json!({"spec": {"nodeName": "n"}}));
        json!({"PodUID": pod, "ContainerName": "main", "ResourceName": resource, "DeviceIDs": {"0": [id]}})
    };
    let entries = [
        entry("same", ACCEL, "gpu0"),
        entry("share", "other.example/memory", "gpu2::7"),
        entry("ended", ACCEL, "gpu3"),
    ];
    node.api.apply("pods/ended", Value::Null);
    write(
        node.rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": entries}}).to_string(),
    );
    node.api.set_cluster(36, true);
    let driver = node.start(&dra_rule(""));
    node.expect("id", "gpu1 gpu3");
    assert_eq!(node.writes(), 1);
    driver
        .process
        .wait_for_log("the pod default/share (share) holds the id \"gpu2::7\" of other.example/memory");

    let mut result = node.result("cards", "gpu1");
    result["device"] = check(&mut node.command(&dra_rule("")))["resources"][0]["devices"][0]["ids"][0].take();
    result["tolerations"] = json!([{"operator": "Exists"}]);
    node.allocate_results("stale", json!([result]));
    assert_contains(
        driver.kubelet.prepare("stale").unwrap_err(),
        "the pod default/same (same) holds the id \"gpu0\"",
    );
    ["same", "share"].iter().for_each(|pod| node.delete(pod));
    node.expect("id", "gpu2 gpu3 gpu1 gpu0");
    driver.kubelet.prepare("stale").unwrap();
}

#[test]
fn a_held_node_that_is_renamed_keeps_its_name_in_the_slice() {
    let node = Node::new();
    node.rig.touch("/dev/cam0 /dev/cam1");
    let driver = node.start("source: dev, api: dra, name: example.com/camera, match: ^cam");
    let before = node.result("cards", "cam0");
    node.allocate("holder", "cam0");
    driver.kubelet.prepare("holder").unwrap();
    std::fs::rename(node.rig.path("root/dev/cam0"), node.rig.path("root/dev/cam7")).unwrap();
    assert_eq!(node.result("cards", "cam7"), before);
    node.expect("group1", "cam1");
    node.allocate("intruder", "cam7");
    assert_contains(driver.kubelet.prepare("intruder").unwrap_err(), "is held by the claim default/holder");
}

#[test]
fn a_card_in_the_checkpoint_is_withheld_when_it_appears_late_or_leaves_a_resource_that_stays() {
    let node = Node::new();
    let entry = |resource: &str, ids: &[&str]| json!({"PodUID": "p", "ContainerName": "main", "ResourceName": resource, "DeviceIDs": {"-1": ids}});
    let entries = [
        entry("example.com/serial", &["tty0", "gpu0", "gpu0-2", "0000:19:00.0"]),
        entry("rdma.example/hca", &["1"]),
    ];
    write(
        node.rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": entries}}).to_string(),
    );
    node.api.apply("pods/p", json!({"spec": {"nodeName": "n"}}));
    node.rig.touch("/dev/tty0");
    let _driver = node.start(&dra_rule("}, {source: dev, name: example.com/serial, match: ^tty"));
    node.expect("id", "gpu2 gpu3 gpu1");
    node.rig.edit_topology(|topology| {
        topology["devices"]
            .as_array_mut()
            .unwrap()
            .extend(["gpu0-2", "0000:19:00.0", "1"].map(|id| json!({"id": id})))
    });
    node.expect("id", "gpu2 gpu3 gpu1 1");
}

#[test]
fn a_spec_follows_its_link_but_not_to_another_claims_node() {
    let node = Node::new();
    node.rig.touch("/dev/t0 /dev/t1 /dev/t2 /dev/t3");
    [("cam0", "t0"), ("cam1", "t1"), ("cam2", "t2")]
        .iter()
        .for_each(|(link, target)| node.rig.link(link, target));
    let driver = node.start("source: dev, api: dra, name: example.com/camera, match: ^cam");
    let [first, second] = ["cam0", "cam1"].map(|id| {
        node.allocate(id, id);
        driver.kubelet.prepare(id).unwrap()
    });
    node.allocate("third", "cam2");
    node.rig.link("cam2", "t0");
    assert!(driver.kubelet.prepare("third").is_err());

    let wait_for_nodes = |nodes: [&str; 2]| {
        let now = || [node.grant("cam0", &first).remove(1), node.grant("cam1", &second).remove(1)];
        wait_for(now, |now| *now == nodes);
    };
    node.rig.link("cam2", "t2");
    node.rig.link("cam0", "t1");
    wait_for_nodes(["rw:/dev/cam0 (leads to a device of another pod)>/dev/cam0", "rw:/dev/t1>/dev/cam1"]);
    node.rig.link("cam1", "t0");
    wait_for_nodes(["rw:/dev/t1>/dev/cam0", "rw:/dev/t0>/dev/cam1"]);
    node.rig.link("cam1", "t3");
    wait_for_nodes(["rw:/dev/t1>/dev/cam0", "rw:/dev/t3>/dev/cam1"]);
}

#[test]
fn without_the_key_the_claims_of_an_earlier_config_can_still_be_unprepared() {
    let node = Node::new();
    let mut first = node.start(&dra_rule(""));
    node.allocate("pair", "gpu2 gpu3");
    first.kubelet.prepare("pair").unwrap();
    first.process.stop(Signal::TERM);
    std::fs::remove_dir(node.rig.path("plugins_registry")).unwrap();
    Process::start(&mut node.command(&file_rule(""))).wait_for_log("no pod with a claim can end");

    std::fs::create_dir(node.rig.path("plugins_registry")).unwrap();
    let record = node.rig.path("features/.linkmap/plugin-claims/pair.json");
    write(&record, read(&record).replace(read("/proc/sys/kernel/random/boot_id").trim(), "earlier"));
    assert_eq!(node.start(&file_rule("")).kubelet.unprepare("pair"), "");
    assert_eq!(node.specs(), [""; 0]);
}

#[test]
fn a_plugin_without_the_key_leaves_the_claims_to_a_driver_that_has_it() {
    let node = Node::new();
    let mut driver = node.start(&dra_rule(""));
    node.allocate("pair", "gpu2 gpu3");
    driver.kubelet.prepare("pair").unwrap();
    node.rig.touch("/dev/tty0");
    let _other = Process::start(&mut node.command("source: dev, name: example.com/serial, match: ^tty"));
    node.rig.kubelet.expect("example.com/serial", "tty0");
    node.allocate("single", "gpu0");
    node.expect("group1", "gpu1");
    assert_eq!(std::fs::read_dir(node.rig.path("plugins_registry")).unwrap().count(), 1);

    driver.process.stop(Signal::TERM);
    assert_eq!(
        DraKubelet::find(&node.rig.path("plugins_registry"), &node.rig.kubelet.runtime).unprepare("pair"),
        ""
    );
}

#[test]
fn one_request_cannot_have_two_resources_that_set_one_variable() {
    let node = Node::new();
    node.rig.touch("/dev/a /dev/b /dev/c");
    let rule = |name: &str, node: &str| format!("source: dev, api: dra, name: {name}, match: ^{node}$");
    let driver =
        node.start(&[rule("x.y/z-z", "a"), rule("x.y/z_z", "b"), rule("x.y/other", "c")].join("}, {"));
    node.allocate("clash", "a b");
    assert_contains(
        driver.kubelet.prepare("clash").unwrap_err(),
        "another LINKMAP_X_Y_Z_Z; keep to one of them",
    );
    node.allocate("mixed", "a c");
    let devices = driver.kubelet.prepare("mixed").unwrap();
    assert_eq!(
        node.grant("mixed", &devices).join(" "),
        "LINKMAP_X_Y_OTHER=c LINKMAP_X_Y_Z_Z=a rw:/dev/a rw:/dev/c"
    );
}

#[test]
fn a_device_of_the_other_api_that_gets_a_claims_node_is_not_blamed_on_the_config() {
    let node = Node::new();
    node.rig.touch("/dev/t0 /dev/t1");
    node.rig.link("cam", "t0");
    node.rig.link("mic", "t1");
    let driver = node.start(
        "source: dev, api: dra, name: a.b/cam, match: ^cam}, {source: dev, name: a.b/mic, match: ^mic",
    );
    node.allocate("a", "cam");
    driver.kubelet.prepare("a").unwrap();
    node.rig.unplug("cam");
    node.rig.link("mic", "t0");
    node.rig.kubelet.expect("a.b/mic", "!mic");
    driver.process.wait_for_log("which now leads to mic of a.b/mic");
}
