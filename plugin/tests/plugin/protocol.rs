use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    http::{free_address, get},
    process::{Process, Signal, fails},
    wait_for, wait_until, write,
};
use serde_json::json;

use crate::{ACCEL, Rig, file_rule};

const ALL: &str = "gpu0 gpu1 gpu2 gpu3";

#[test]
fn it_lists_prefers_and_allocates() {
    let rig = Rig::new();
    rig.edit_topology(|topology| {
        topology["devices"][0]["numa"] = json!(-1);
        topology["devices"][1]["healthy"] = json!(false);
        topology["devices"][2]["paths"] = json!(["/dev/ctl", "/dev/accel2"]);
        topology["devices"][3]["paths"] = json!(["/dev/ctl"]);
    });
    rig.touch("/dev/ctl /dev/accel2");
    let _plugin = rig.start(&file_rule(""));
    let kubelet = &rig.kubelet;
    kubelet.expect(ACCEL, "gpu0 !gpu1 gpu2 gpu3");
    let numa = kubelet
        .wait_for_list(ACCEL)
        .devices
        .into_iter()
        .map(|device| device.topology.map(|numa| numa.nodes[0].id));
    assert_eq!(numa.collect_vec(), [None, Some(0), Some(1), Some(1)]);

    assert_eq!(kubelet.prefer(ACCEL, "", "", 2), "gpu2 gpu3");
    assert_eq!(kubelet.prefer(ACCEL, "", "gpu0", 2), "gpu0 gpu2");
    assert_eq!(kubelet.prefer(ACCEL, "gpu3 gpu3 nonsense", "", 9), "gpu3");
    assert_eq!(kubelet.prefer(ACCEL, "", "", -1), "");

    kubelet.expect_grant(
        ACCEL,
        "gpu3 gpu2 gpu3",
        "LINKMAP_EXAMPLE_COM_ACCEL=gpu2,gpu3 rw:/dev/accel2 rw:/dev/ctl",
    );
    kubelet.allocate(ACCEL, "gpu0 gpu3").unwrap();
    assert_contains(kubelet.allocate(ACCEL, "gpu0 gpu9").unwrap_err(), "no device \"gpu9\"");
    assert_contains(
        kubelet.allocate(ACCEL, "gpu0 gpu1").unwrap_err(),
        "\"gpu1\" of example.com/accel is unhealthy",
    );
}

#[test]
fn links_require_refuses_an_unlinked_set_by_name_and_does_not_count_it_as_given() {
    let (rig, address) = (Rig::new(), free_address());
    let _plugin = Process::start(rig.command(&file_rule("links: require")).args(["--listen", &address]));
    for ids in ["gpu0", "gpu0 gpu1"] {
        rig.kubelet.allocate(ACCEL, ids).unwrap();
    }
    assert_contains(rig.kubelet.allocate(ACCEL, "gpu2 gpu1").unwrap_err(), "links do not connect gpu1,gpu2");
    let metrics = get(&address, "/metrics").1;
    for line in [
        r#"linkmap_allocations_total{resource="example.com/accel"} 2"#,
        r#"linkmap_unconnected_picks_total{resource="example.com/accel"} 0"#,
        r#"linkmap_registrations_total{resource="example.com/accel"} 1"#,
        r#"linkmap_devices{resource="example.com/accel",health="healthy"} 4"#,
    ] {
        assert_contains(&metrics, line);
    }
}

#[test]
fn only_changes_are_sent_and_a_bad_file_leaves_the_last_good_state() {
    let rig = Rig::new();
    let plugin = rig.start(&file_rule(""));
    rig.kubelet.expect(ACCEL, ALL);

    rig.edit_topology(|topology| topology["links"][0]["lanes"] = json!(99));
    wait_until(|| rig.kubelet.prefer(ACCEL, "", "", 2) == "gpu0 gpu1");
    rig.edit_topology(|topology| topology["links"][0]["b"] = json!("gpu7"));
    plugin.wait_for_log("topology.json: links[0].b: unknown device \"gpu7\"");
    assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 2), "gpu0 gpu1");

    write(rig.path("topology.json"), r#"{"version": 1, "devices": [{"id": "gpu0"}, {"id": "gpu4"}]}"#);
    rig.kubelet.expect(ACCEL, "gpu0 !gpu1 !gpu2 !gpu3 gpu4");
    rig.edit_topology(|_| {});
    rig.kubelet.expect(ACCEL, "gpu0 gpu1 gpu2 gpu3 !gpu4");
    assert_eq!((rig.kubelet.lists(ACCEL).len(), rig.kubelet.endpoints(ACCEL).len()), (3, 1));
}

#[test]
fn it_waits_for_the_kubelet_and_registers_again_after_any_loss() {
    let (rig, address) = (Rig::new(), free_address());
    let kubelet = &rig.kubelet;
    kubelet.stop();
    // With no directory to watch, inotify cannot be set up.
    std::fs::remove_dir_all(rig.path("plugins")).unwrap();
    let plugin = Process::start(rig.command(&file_rule("")).args(["--listen", &address]));
    plugin.wait_for_log("waiting for the kubelet");
    plugin.wait_for_log("no inotify");
    assert_eq!((get(&address, "/healthz").0, get(&address, "/readyz").0), (200, 503));

    let losses: [&dyn Fn(); 4] =
        [&|| kubelet.restart(), &|| kubelet.drop_stream(ACCEL), &|| kubelet.wipe("kubelet.sock"), &|| {
            kubelet.restart()
        }];
    for lose_registration in losses {
        let before = kubelet.lists(ACCEL).len();
        lose_registration();
        wait_until(|| kubelet.lists(ACCEL).len() > before && get(&address, "/readyz").0 == 200);
        assert_eq!(kubelet.prefer(ACCEL, "", "", 2), "gpu2 gpu3");
        assert_eq!(kubelet.sockets().len(), 2);
    }
    assert!(kubelet.endpoints(ACCEL).iter().all_unique());
    kubelet.stop();
    wait_for(|| get(&address, "/readyz"), |page| page.0 == 503 && page.1.contains(ACCEL));
}

#[test]
fn it_takes_over_again_when_a_newer_plugin_is_killed_and_clears_its_socket() {
    let rig = Rig::new();
    let older = rig.start(&file_rule(""));
    rig.kubelet.expect(ACCEL, ALL);
    let mut newer = rig.start(&file_rule(""));
    newer.wait_for_log("registered");
    // This warning shows that the older plugin has looked at the directory since.
    rig.checkpoint(&[["p", "main", ACCEL, "gpu3::1"]]);
    older.wait_for_log("gpu3::1");
    assert!(!older.log().contains("must register again"));
    assert_eq!(rig.kubelet.endpoints(ACCEL).len(), 2, "two live plugins do not fight");

    let lists = rig.kubelet.lists(ACCEL).len();
    newer.stop(Signal::KILL);
    wait_until(|| rig.kubelet.endpoints(ACCEL).len() == 3 && rig.kubelet.lists(ACCEL).len() > lists);
    assert_eq!(rig.kubelet.sockets().len(), 2);
    rig.kubelet.allocate(ACCEL, "gpu0").unwrap();
}

#[test]
fn each_stop_signal_removes_the_sockets() {
    let rig = Rig::new();
    let longest = format!("{}.com/{}", "d".repeat(240), "n".repeat(63));
    for signal in [Signal::TERM, Signal::INT, Signal::QUIT] {
        let mut plugin = rig.start(&format!("source: file, file: topology.json, name: {longest}"));
        plugin.wait_for_log("registered");
        assert!(plugin.stop(signal).success());
        assert_eq!(rig.kubelet.sockets(), ["kubelet.sock"]);
    }
}

#[test]
fn sighup_takes_a_good_config_and_keeps_the_old_one_for_a_bad() {
    let rig = Rig::new();
    rig.touch("/dev/ttyUSB0");
    let plugin = rig.start(&file_rule(""));
    rig.kubelet.expect(ACCEL, ALL);
    let reload = |rules: &str| {
        write(rig.path("config.yaml"), format!("resources: [{rules}]"));
        plugin.signal(Signal::HUP);
    };
    for (rule, cause) in [
        ("{source: file, nmae: a}", "nmae"),
        ("{source: file, name: a.b/c, file: missing.json}", "missing.json"),
    ] {
        reload(rule);
        plugin.wait_for_log(cause);
        rig.kubelet.allocate(ACCEL, "gpu0").unwrap();
    }

    let serial = "{source: dev, name: example.com/serial, match: ttyUSB}";
    reload(&format!("{serial}, {{{}}}", file_rule("")));
    rig.kubelet.expect("example.com/serial", "ttyUSB0");
    assert_eq!(rig.kubelet.endpoints(ACCEL).len(), 1);
    reload(serial);
    wait_until(|| rig.kubelet.sockets().len() == 2);
}

#[test]
fn bad_input_at_start_is_refused_with_file_place_and_cause() {
    let rig = Rig::new();
    let message = fails(&mut rig.configured("resources:\n  - source: intel\n    colour: red\n"));
    assert!(["config.yaml", "line 3", "colour"].iter().all(|part| message.contains(part)), "{message}");

    let twice = format!(
        "resources: [{{{}}}, {{source: file, file: ./x/../topology.json, name: a.b/c}}]",
        file_rule("")
    );
    std::fs::create_dir(rig.path("x")).unwrap();
    assert_contains(crate::faults(&mut rig.configured(&twice)), "would be offered twice");

    rig.edit_topology(|topology| topology["version"] = json!(2));
    assert_contains(fails(&mut rig.command(&file_rule(""))), "topology.json: version 2 is newer");
    assert_eq!(rig.kubelet.names(), [""; 0]);
}

#[test]
fn without_the_api_or_the_checkpoint_devices_are_still_served() {
    let rig = Rig::new();
    write(rig.path("plugins/kubelet_internal_checkpoint"), "{");
    write(rig.path("features/linkmap-plugin.txt"), "# +expiry-time=2020-01-01T00:00:00Z\na=1\n");
    let plugin = rig.start(&file_rule("assigned-by: linkmap"));
    plugin.wait_for_log("NODE_NAME is not set");
    assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 2), "gpu2 gpu3");
    rig.kubelet.allocate(ACCEL, "gpu2 gpu3").unwrap();
    plugin.wait_for_log("picks by itself");
    assert!(!rig.path("features/linkmap-plugin.txt").exists());
}

#[test]
fn each_picks_inputs_are_logged_at_v_3_and_not_below() {
    let line =
        "picked [gpu0=1,gpu1=1] for 2 of example.com/accel; free [gpu1=1,gpu3=1], must include [gpu0=1]";
    for (level, is_logged) in [("2", false), ("3", true)] {
        let rig = Rig::new();
        let plugin = Process::start(rig.command(&file_rule("")).args(["-v", level]));
        rig.kubelet.prefer(ACCEL, "gpu0 gpu1 gpu3", "gpu0", 2);
        assert_eq!(plugin.log().contains(line), is_logged, "{}", plugin.log());
    }
}
