//! Checks what `status` and the metrics say of who holds what.

use itertools::Itertools;
use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    http::{free_address, get},
    intel::Gpu,
    process::{Process, Signal, succeeds},
    undated,
    vendor::Driver,
    wait_for, write,
};
use serde_json::json;

use crate::{ACCEL, Rig, add_pod, check, file_rule};

const SHARED: &str = "share: {replicas: 3}";
const LIVE: &str = "0123456789abcdef0123456789abcdef";

/// Makes a node where two containers of one pod have the same share, and the pod `ended` is still in the checkpoint.
fn node_with_holders() -> (Rig, ApiServer) {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.edit_topology(|topology| topology["devices"][1]["healthy"] = false.into());
    rig.checkpoint(&[
        [LIVE, "init", ACCEL, "gpu2::0"],
        [LIVE, "main", ACCEL, "gpu2::0 gpu2::1 gpu3::2"],
        ["ended", "main", ACCEL, "gpu3::0"],
    ]);
    add_pod(&api, LIVE);
    (rig, api)
}

#[test]
fn without_api_access_it_gives_uids_and_the_same_with_and_without_a_running_plugin() {
    let (rig, _) = node_with_holders();
    let cards = format!(
        "{ACCEL}\n\
         \x20 gpu0  healthy  0 used, 3 free  4 lanes to gpu1\n\
         \x20 gpu1  unhealthy  0 used, 0 free  4 lanes to gpu0\n\
         \x20   reason: the topology file says so\n\
         \x20 gpu2  healthy  2 used, 1 free  24 lanes to gpu3\n\
         \x20   held by pod {LIVE}, container init, 1 of 3 shares\n\
         \x20   held by pod {LIVE}, container main, 2 of 3 shares\n\
         \x20 gpu3  healthy  2 used, 1 free  24 lanes to gpu2\n\
         \x20   held by pod {LIVE}, container main, 1 of 3 shares\n\
         \x20   held by pod ended, container main, 1 of 3 shares\n"
    );
    let note = "note: without API access, pods are given by UID, and the kubelet's checkpoint may list pods that have ended\n";
    let alone = "note: no running plugin answered, so this command has scanned the node itself\n";
    assert_eq!(succeeds(rig.command(&file_rule(SHARED)).arg("status")), format!("{cards}{alone}{note}"));
    assert!(!rig.path("features").exists());

    let mut plugin = rig.start(&file_rule(SHARED));
    rig.kubelet.wait_for_list(ACCEL);
    wait_for(|| rig.run("status"), |status| *status == format!("{cards}{note}"));

    write(rig.path(&format!("root/sys/fs/cgroup/kubepods/pod{LIVE}/cgroup.procs")), "");
    assert_eq!(rig.cards()[3]["shares"], json!({"total": 3, "used": 1, "free": 2, "unit_mib": null}));
    plugin.stop(Signal::TERM);
    assert!(
        linkmap::host::list_directory(rig.path("features/.linkmap"))
            .unwrap()
            .iter()
            .all(|name| !name.ends_with("sock"))
    );
}

#[test]
fn api_access_of_the_plugin_or_of_the_command_names_the_live_pods() {
    let (rig, api) = node_with_holders();
    let with_access = || {
        let mut command = rig.command(&file_rule(SHARED));
        command.env("NODE_NAME", "n").envs(api.env());
        command
    };
    let is_named = |status: &String| {
        status.ends_with(&format!("1 used, 2 free  24 lanes to gpu2\n    held by pod default/{LIVE}, container main, 1 of 3 shares\n"))
    };
    let without_watch = rig.start(&file_rule(SHARED));
    wait_for(|| succeeds(with_access().arg("status")), is_named);
    drop(without_watch);

    let address = free_address();
    let _plugin = Process::start(with_access().args(["--watch-pods", "--listen", &address]));
    wait_for(|| rig.run("status"), is_named);
    let holder = json!({"pod_uid": LIVE, "namespace": "default", "pod": LIVE, "container": "main", "claim": null, "shares": 1, "functions": []});
    assert_eq!(rig.cards()[3]["holders"], json!([holder]));

    let series = || {
        get(&address, "/metrics")
            .1
            .lines()
            .filter(|line| line.starts_with("linkmap_card_holder"))
            .sorted()
            .join("\n")
    };
    let of = |card| {
        format!(
            r#"linkmap_card_holder{{resource="{ACCEL}",card="{card}",namespace="default",pod="{LIVE}"}} 1"#
        )
    };
    assert_eq!(series(), ["gpu2", "gpu3"].map(of).join("\n"));
    api.apply(&format!("pods/{LIVE}"), json!({"status": {"phase": "Succeeded"}}));
    wait_for(series, String::is_empty);
}

#[test]
fn it_gives_the_drivers_reason_and_the_cards_of_every_plugin_on_the_node() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok\ngone"));
    let _nvidia = Process::start(rig.bare().envs(driver.env()));
    rig.kubelet.wait_for_list("nvidia.com/gpu");
    let _files = [(); 2].map(|()| rig.start(&file_rule("only: [0]")));
    driver.xid(1, 79);
    let ids = |cards: &serde_json::Value| {
        cards.as_array().unwrap().iter().flat_map(|card| card["id"].as_str()).sorted().join(" ")
    };
    wait_for(
        || rig.cards(),
        |cards| ids(cards) == "GPU-0 GPU-1 gpu0" && cards.to_string().contains("it reported XID 79"),
    );
    let status = rig.run("status");
    assert_contains(&status, "note: nvidia: GPU 2 does not answer");
    assert!(!status.contains("cndev") && status.matches("XID 79").count() == 1, "{status}");
}

#[test]
fn a_holder_is_shown_under_the_card_of_its_function_and_also_once_that_is_gone_or_left_out() {
    let (rig, gpu) = (Rig::new(), Gpu::new(0, 0));
    [&gpu, &Gpu::new(1, 1)].iter().for_each(|gpu| gpu.plug(&rig.root()));
    ["sriov_totalvfs", "sriov_numvfs"]
        .iter()
        .for_each(|name| write(gpu.directory(&rig.root()).join(name), "2"));
    [0, 1].into_iter().for_each(|index| gpu.plug_function(&rig.root(), index, 5 + index));
    rig.checkpoint(&[["p", "main", "a.b/vf", "card6-0"], ["q", "main", "a.b/card", "card1-0"]]);
    let functions = "source: intel, name: a.b/vf, only: [0], share: {sriov: 2}";
    let plugin = rig.start(&format!("{functions}}}, {{source: intel, name: a.b/card, only: [1]"));
    let expect = |text: &str| wait_for(|| undated(rig.run("status")), |status| status.contains(text));
    expect(
        "card0  0000:19:00.0  healthy  1 used, 1 free\n    held by pod p, container main, as card6, 1 of 2 shares\n",
    );
    assert_contains(rig.run("cordon 0000:19:00.2"), "card0 of a.b/vf is cordoned");
    assert_contains(rig.run("uncordon card5"), "card0 of a.b/vf is uncordoned");
    expect("held by pod q");

    Gpu::new(1, 1).unplug(&rig.root());
    expect("unhealthy  1 used, 0 free\n    reason: it is gone\n    held by pod q, container main\n");
    rig.reload(&plugin, &format!("{{{functions}}}"));
    expect("note: the pod q holds card1 of a.b/card, which is not offered");
}

#[test]
fn the_warning_of_double_booking_names_only_pods_that_may_be_alive() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let warnings = |has_access: bool| {
        let mut command = rig.command(&file_rule(""));
        check(command.envs(api.env()).envs(has_access.then_some(("NODE_NAME", "n"))))["warnings"].to_string()
    };
    for resource in ["old.example/name", ACCEL] {
        rig.checkpoint(&[[LIVE, "main", resource, "gpu0::1"]]);
        assert_contains(warnings(false), &format!("the pod {LIVE} "));
        assert_eq!(warnings(true), "[]");
        add_pod(&api, LIVE);
        assert_contains(warnings(true), &format!("the pod default/{LIVE} "));
        api.apply(&format!("pods/{LIVE}"), serde_json::Value::Null);

        write(rig.path("root/sys/fs/cgroup/kubepods/cgroup.procs"), "");
        assert_eq!(warnings(false), "[]");
        let plugin = rig.start(&file_rule(""));
        plugin.wait_for_log("registered");
        assert!(!plugin.log().contains("can be double-booked"));
        std::fs::remove_dir_all(rig.path("root/sys")).unwrap();
    }
}

#[test]
fn a_device_that_another_node_group_offers_is_not_called_not_offered() {
    let rig = Rig::new();
    rig.touch("/dev/cam0");
    rig.checkpoint(&[["p", "main", ACCEL, "gpu0"], ["q", "main", "a.b/cam", "cam0"]]);
    let _cards = Process::start(rig.command(&file_rule("")).args(["--node-group", "cards"]));
    wait_for(|| rig.run("status"), |status| status.contains("held by pod p"));
    let rule = "source: dev, name: a.b/cam, match: ^cam";
    let _cameras = Process::start(rig.command(rule).args(["--node-group", "cameras"]));
    let status = wait_for(|| rig.run("status"), |status| status.contains("held by pod q"));
    assert!(status.contains("held by pod p") && !status.contains("not offered"), "{status}");
}

#[test]
fn a_card_on_a_switch_is_given_its_own_lanes_and_the_port_that_is_down() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok s s s s\nok s s - s"));
    let status = undated(succeeds(rig.command("source: nvidia").arg("status").envs(driver.env())));
    let expected = "  GPU-0  0000:1a:00.0  healthy  0 used, 1 free  4 lanes to the switch
  GPU-1  0000:2a:00.0  degraded  0 used, 1 free  3 lanes to the switch
    reason: it has 3 lanes to the switch, down from 4, as port 2 is down\n";
    assert_contains(status, expected);
}
