//! Checks the labels by which nodes are ranked.

use std::{os::unix::fs::MetadataExt, thread::sleep, time::Duration};

use itertools::Itertools;
use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    intel::{Gpu, four_max_1100},
    process::Process,
    read,
    vendor::Driver,
    wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::{ACCEL, Rig, add_pod, file_rule};

pub const FILE: &str = "features/linkmap-plugin.txt";

impl Rig {
    /// Starts a plugin that watches the pods of the node n.
    fn start_watching(&self, api: &ApiServer, rule: &str, flags: &[&str]) -> Process {
        let mut command = self.command(rule);
        let plugin =
            Process::start(command.arg("--watch-pods").args(flags).env("NODE_NAME", "n").envs(api.env()));
        plugin.wait_for_log("registered");
        plugin
    }

    /// Waits until these are the labels in a file whose names start with `prefix` and `.free-`, without that start.
    #[track_caller]
    pub fn expect_free(&self, file: &str, prefix: &str, expected: &str) {
        let start = format!("linkmap.feature.node.kubernetes.io/{prefix}.free-");
        let labels = || read(self.path(file)).lines().filter_map(|line| line.strip_prefix(&start)).join(" ");
        wait_for(labels, |now| now == expected);
    }
}

#[test]
fn they_follow_holders_faults_and_cordons_across_a_restart() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.checkpoint(&[]);
    let plugin = rig.start_watching(&api, &file_rule(""), &[]);
    let expect = |labels| rig.expect_free(FILE, "file", labels);
    expect("mesh-size=2 count=4 percent=100 lanes-lost=4 width-2=24 width-3=0 width-4=0");
    rig.expect_free(FILE, "example.com_accel", "");

    add_pod(&api, "p");
    rig.checkpoint(&[["p", "main", ACCEL, "gpu2"]]);
    expect("mesh-size=2 count=3 percent=75 lanes-lost=0 width-2=4 width-3=0 width-4=0");
    rig.run("cordon gpu3");
    expect("mesh-size=2 count=2 percent=50 lanes-lost=4 width-2=4 width-3=0 width-4=0");
    assert_contains(read(rig.path(FILE)), "/file.cordoned=1\n");
    drop(plugin);
    rig.edit_topology(|topology| topology["devices"][0]["healthy"] = json!(false));
    let _plugin = rig.start_watching(&api, &file_rule(""), &[]);
    expect("mesh-size=1 count=1 percent=25 lanes-lost=0 width-2=0 width-3=0 width-4=0");
    api.apply("pods/p", Value::Null);
    rig.run("uncordon gpu3");
    expect("mesh-size=2 count=3 percent=75 lanes-lost=0 width-2=24 width-3=0 width-4=0");
    assert_contains(read(rig.path(FILE)), "/file.cordoned=0\n");
}

#[test]
fn a_card_with_cordoned_tiles_counts_as_one_cordoned_card() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    four_max_1100().into_iter().for_each(|gpu| Gpu { tiles: 2, ..gpu }.plug(&rig.root()));
    rig.checkpoint(&[]);
    let _plugin = rig.start_watching(
        &api,
        "source: intel, only: [0]}, {source: intel, except: [0], unit: tile, name: a.b/tile",
        &[],
    );
    ["card3", "card4", "card1-tile0"].iter().for_each(|name| drop(rig.run(&format!("cordon {name}"))));
    wait_for(
        || read(rig.path(FILE)),
        |labels| labels.contains("/intel.cordoned=3\n") && labels.contains("_i915.cordoned=1\n"),
    );
}

#[test]
fn the_file_changes_at_most_once_a_second_and_not_for_pods_without_cards() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.checkpoint(&[]);
    add_pod(&api, "p");
    let _plugin = rig.start_watching(&api, &file_rule(""), &["--expiry=600"]);
    wait_until(|| rig.path(FILE).exists());
    // A rename sets this time.
    let changed = || {
        rig.path(FILE).metadata().map(|file| file.ctime() as f64 + file.ctime_nsec() as f64 / 1e9).unwrap()
    };
    let mut times = vec![changed()];
    let entries = ["gpu0", "gpu1", "gpu2", "gpu3"].map(|id| ["p", id, ACCEL, id]);
    let mut held = (1..4).cycle();
    wait_until(|| {
        rig.checkpoint(&entries[..held.next().unwrap()]);
        sleep(Duration::from_millis(50));
        times.push(changed());
        times.dedup();
        times.len() == 4
    });
    assert!(times.iter().tuple_windows().all(|(a, b)| b - a >= 1.0), "{times:?}");

    rig.checkpoint(&entries);
    rig.expect_free(FILE, "file", "mesh-size=0 count=0 percent=0 width-2=0 width-3=0 width-4=0");
    let at_rest = changed();
    for pod in 0..15 {
        add_pod(&api, &format!("idle{pod}"));
        sleep(Duration::from_millis(100));
    }
    assert_eq!(changed(), at_rest);
}

#[test]
fn no_set_spans_two_resources_and_each_has_labels_of_its_own() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.checkpoint(&[]);
    let rules = |first, second| {
        format!("{}}}, {{source: file, file: topology.json, name: a.b/c, {second}", file_rule(first))
    };
    let plugin = rig.start_watching(&api, &rules("only: [0, 1, 2]", "only: [3]"), &[]);
    rig.expect_free(FILE, "file", "mesh-size=2 count=4 percent=100 lanes-lost=0 width-2=4 width-3=0");
    rig.expect_free(FILE, "example.com_accel", "count=3 percent=100 lanes-lost=0 width-2=4 width-3=0");
    rig.expect_free(FILE, "a.b_c", "count=1 percent=100 lanes-lost=0");

    // No pod that asks for whole cards can have the wide pair now.
    rig.reload(&plugin, &format!("{{{}}}", rules("only: [0, 1]", "only: [2, 3], share: {replicas: 2}")));
    rig.expect_free(FILE, "file", "mesh-size=2 count=2 percent=100 lanes-lost=4 width-2=4");
    rig.expect_free(FILE, "a.b_c", "");
}

#[test]
fn two_node_groups_with_one_source_agree_on_its_labels() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    rig.checkpoint(&[]);
    let _wide = rig.start_watching(&api, &file_rule("only: [2, 3]"), &["--node-group=a"]);
    let rule = "source: file, file: topology.json, name: a.b/c, only: [0, 1]";
    let _narrow = rig.start_watching(&api, rule, &["--node-group=b"]);
    let files = ["a", "b"].map(|group| format!("features/linkmap-plugin_{group}.txt"));
    let expect = |labels| files.iter().for_each(|file| rig.expect_free(file, "file", labels));
    expect("mesh-size=2 count=4 percent=100 lanes-lost=4 width-2=24");
    rig.expect_free(&files[1], "a.b_c", "count=2 percent=100 lanes-lost=4 width-2=4");
    rig.expect_free(&files[1], "example.com_accel", "");
    add_pod(&api, "p");
    rig.checkpoint(&[["p", "main", ACCEL, "gpu2"]]);
    expect("mesh-size=2 count=3 percent=75 lanes-lost=0 width-2=4");
}

#[test]
fn mig_instances_count_only_on_a_node_without_whole_cards() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let mig = "mig instances=7:1g.6gb,8:1g.6gb";
    let driver = Driver::with("nvml", "", &format!("ok 1 1\nok 0 0\n{mig}\n{mig}"));
    add_pod(&api, "p");
    rig.checkpoint(&[["p", "main", "nvidia.com/mig-1g.6gb", "MIG-2-7-1g"]]);
    for (keys, labels) in [
        ("", "mesh-size=2 count=2 percent=100 lanes-lost=2 width-2=2"),
        ("only: [2, 3]", "mesh-size=1 count=1 percent=50 lanes-lost=0 width-2=0 width-3=0 width-4=0"),
    ] {
        let mut command = rig.command(&format!("source: nvidia, partitions: mixed, {keys}"));
        command.arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()).envs(driver.env());
        let _plugin = Process::start(&mut command);
        rig.expect_free(FILE, "nvidia", labels);
    }
}

#[test]
fn a_resource_of_partitions_alone_has_its_labels_unless_it_is_named_after_their_size() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let mig = "mig instances=7:1g.6gb,8:1g.6gb";
    let driver = Driver::with("nvml", "", &format!("ok 1 1\nok 0 0\n{mig}\n{mig}"));
    rig.checkpoint(&[]);
    let start = |rules: &str| {
        let mut command = rig.command(rules);
        Process::start(command.arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()).envs(driver.env()))
    };
    let rules = |first: &str, second: &str| {
        format!(
            "source: nvidia, only: [2, 3], {first}}}, {{source: nvidia, only: [0, 1], name: a.b/c, {second}"
        )
    };
    let of_partitions = "count=2 percent=100 lanes-lost=0 width-2=0 width-3=0 width-4=0";
    let of_pair = "count=2 percent=100 lanes-lost=2 width-2=2";

    let plugin = start(&rules("partitions: single", ""));
    rig.expect_free(FILE, "nvidia.com_gpu", of_partitions);
    rig.expect_free(FILE, "nvidia", &format!("mesh-size=2 {of_pair}"));
    drop(plugin);

    // Pods that ask for the partitions are ranked by the source's labels, and cannot have the pair.
    let plugin = start(&rules("partitions: single", "share: {replicas: 2}"));
    rig.expect_free(FILE, "nvidia", &format!("mesh-size=2 {of_partitions}"));
    drop(plugin);

    let _plugin = start(&rules("partitions: mixed", ""));
    rig.expect_free(FILE, "a.b_c", of_pair);
    rig.expect_free(FILE, "nvidia.com_mig-1g.6gb", "");
}

#[test]
fn each_of_intels_drivers_has_labels_of_its_own_and_tiles_have_none() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let cards = four_max_1100().into_iter().chain([Gpu { driver: "xe", ..Gpu::new(12, 2) }]);
    cards.for_each(|gpu| gpu.plug(&rig.root()));
    crate::intel::snapshot(&rig, json!([{"a": "gpu0", "b": "gpu1", "lanes": 24}]));
    rig.checkpoint(&[]);
    let plugin = rig.start_watching(&api, "source: intel", &[]);
    rig.expect_free(
        FILE,
        "gpu.intel.com_i915",
        "count=4 percent=100 lanes-lost=0 width-2=24 width-3=0 width-4=0",
    );
    rig.expect_free(FILE, "gpu.intel.com_xe", "count=1 percent=100 lanes-lost=0");
    drop(plugin);

    let _plugin = rig.start_watching(&api, "source: intel, unit: tile, name: a.b/tile", &["--node-group=a"]);
    let file = "features/linkmap-plugin_a.txt";
    wait_until(|| read(rig.path(file)).contains("/intel.free-count=5"));
    rig.expect_free(file, "a.b_tile", "");
}
