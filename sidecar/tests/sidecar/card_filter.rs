//! Checks `--only` and `--except`.

use std::process::Command;

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    http::Reply,
    intel::{Gpu, four_max_1100},
    process::succeeds,
    read_json, testdata,
    vendor::Driver,
    wait_for_text,
    xpum::Node,
};
use serde_json::Value;

use crate::{Rig, sidecar};

/// Lists the cards that are counted, and then whether the node is degraded.
fn counted(command: &mut Command, flags: &str) -> String {
    let shown: Value =
        serde_json::from_str(&succeeds(command.args(["show", "--json"]).args(flags.split(' ')))).unwrap();
    let degraded = shown["labels"].as_object().unwrap().iter().find(|(key, _)| key.ends_with("degraded"));
    let ids = shown["topology"]["devices"].as_array().unwrap().iter().map(|device| &device["id"]);
    ids.chain(degraded.map(|(_, value)| value)).flat_map(Value::as_str).join(" ")
}

#[test]
fn intels_cards_are_numbered_as_in_sysfs_even_if_xpumanager_lists_fewer() {
    let rig = Rig::new();
    rig.exporter.reply([Reply::ok(Node { port_status: vec![(0, 2)], ..Node::bridged_pairs() }.body())]);
    let intel = |flags| counted(sidecar().args(rig.args()).arg("--root").arg(rig.path("")), flags);
    assert_eq!(intel("--except=0"), "gpu1 gpu2 gpu3 false");

    let integrated = Gpu { address: "0000:00:02.0".into(), ..Gpu::new(0, 0) };
    four_max_1100().iter().chain([&integrated]).for_each(|gpu| gpu.write_sysfs(&rig.path("")));
    assert_eq!(intel("--except=0"), "gpu0 gpu1 gpu2 gpu3 true");
    assert_eq!(intel("--only=2,49:00.0"), "gpu1 gpu3 false");
    assert_eq!(intel(r#"--only=0000:29:00.0 --also={"except":[1,2,3]}"#), "gpu1 gpu3 false");
}

#[test]
fn the_labels_leave_a_card_out_and_the_plugins_snapshot_does_not() {
    let rig = Rig::new();
    rig.exporter.reply([Reply::ok(Node::planes(3, 4).body())]);
    let sidecar = rig.start(&["--except=1,7", "--root", rig.path("").to_str().unwrap()]);
    assert_contains(wait_for_text(rig.file(), "intel.count=2\n"), "xe-links=0.0-2.0_0.1-2.1\n");
    assert_eq!(read_json(rig.path(".linkmap/intel.json"))["links"].as_array().unwrap().len(), 3);
    sidecar.wait_for_log("the entry \"7\" of `except` matches no card");
}

#[test]
fn a_broken_card_that_is_left_out_does_not_degrade_the_node() {
    let driver = Driver::with("nvml", "", "ok\nlost\nok");
    let nvidia = |flags| counted(sidecar().arg("--source=nvidia").envs(driver.env()), flags);
    for flags in
        ["--except=1", "--except=2a:00.0", "--except=1,GPU-9", "--only=0,2", r#"--also={"only":[0,2]}"#]
    {
        assert_eq!(nvidia(flags), "GPU-0 GPU-2 false");
    }
    assert_eq!(nvidia("--except=2"), "GPU-0 true");
    assert_eq!(nvidia("--only=GPU-0,GPU-1"), "GPU-0 true");
    assert_eq!(nvidia("--only=GPU-0,GPU-2"), "GPU-0 GPU-2 false");
}

#[test]
fn a_files_devices_go_by_id_or_by_number() {
    let file = testdata("topologies/bridged-pairs.json");
    assert_eq!(counted(sidecar().arg("--from").arg(file), "--except=0,gpu2"), "gpu1 gpu3 false");
}
