//! Checks that a clash or an overflow costs only the devices in it, and that no container gets a mix of two.

use linkmap_tests::{
    assert_contains,
    http::{free_address, get},
    intel::Gpu,
    process::{Process, Signal},
    wait_for, wait_until, write,
};
use serde_json::json;

use crate::{
    ACCEL, Rig, check, faults,
    holders::{POD, hold},
};

const I915: &str = "gpu.intel.com/i915";
const RULES: &str = "{source: intel}, {source: dev, name: a.b/zigbee, match: ^zigbee$}, \
                     {source: dev, name: a.b/serial, match: '^ttyUSB[0-9]+$'}";

#[test]
fn an_adapter_that_two_rules_match_costs_the_same_while_running_on_a_reload_and_at_the_start() {
    let (rig, address) = (Rig::new(), free_address());
    Gpu::new(0, 0).plug(&rig.root());
    rig.touch("/dev/ttyUSB0");
    let command = || rig.configured(&format!("resources: [{RULES}]"));
    let start = || Process::start(command().args(["--listen", &address]));
    let mut plugin = start();
    rig.kubelet.expect("a.b/serial", "ttyUSB0");
    let expect_one_fault = |plugin: &Process| {
        plugin.wait_for_log("/dev/ttyUSB1 would be offered twice, as a.b/zigbee and as a.b/serial");
        wait_for(|| get(&address, "/metrics").1, |metrics| metrics.contains("linkmap_config_faults 1\n"));
        wait_until(|| get(&address, "/readyz").0 == 200);
        for (resource, ids) in [(I915, "card0-0"), ("a.b/zigbee", "zigbee"), ("a.b/serial", "ttyUSB0")] {
            rig.kubelet.expect(resource, ids);
        }
    };

    rig.link("zigbee", "ttyUSB1");
    rig.touch("/dev/ttyUSB1");
    expect_one_fault(&plugin);
    rig.reload(&plugin, RULES);
    expect_one_fault(&plugin);
    plugin.stop(Signal::KILL);
    expect_one_fault(&start());
    assert_contains(faults(&mut command()), "would be offered twice");
}

#[test]
fn a_held_adapter_stays_with_its_rule_when_an_earlier_one_comes_to_match_it() {
    let rig = Rig::new();
    rig.touch("/dev/ttyUSB0");
    let start = || Process::start(&mut rig.configured(&format!("resources: [{RULES}]")));
    let mut plugin = start();
    hold(&rig, "a.b/serial", "ttyUSB0");
    rig.link("zigbee", "ttyUSB0");
    plugin.wait_for_log("would be offered twice");
    plugin.stop(Signal::KILL);
    let lists = rig.kubelet.lists("a.b/serial").len();
    let _plugin = start();
    wait_until(|| rig.kubelet.lists("a.b/serial").len() > lists);
    assert_eq!([rig.kubelet.devices("a.b/serial"), rig.kubelet.devices("a.b/zigbee")], ["ttyUSB0", ""]);

    rig.checkpoint(&[]);
    rig.kubelet.expect("a.b/zigbee", "zigbee");
    rig.kubelet.expect("a.b/serial", "");
}

#[test]
fn without_a_config_a_card_that_a_reboot_has_renumbered_is_offered() {
    let rig = Rig::new();
    Gpu::new(0, 0).plug(&rig.root());
    let entry = json!({"PodUID": "p", "ContainerName": "main", "ResourceName": I915, "DeviceIDs": {"0": ["card1-0"]}});
    let data = json!({"PodDeviceEntries": [entry], "RegisteredDevices": {I915: ["card1-0"]}});
    write(rig.path("plugins/kubelet_internal_checkpoint"), json!({"Data": data}).to_string());
    rig.kubelet.stop();
    let plugin = Process::start(&mut rig.bare());
    plugin.wait_for_log("waiting for the kubelet");
    rig.kubelet.restart();
    rig.kubelet.expect(I915, "card0-0");
}

#[test]
fn a_directory_with_another_rules_cards_is_offered_with_a_warning() {
    let rig = Rig::new();
    Gpu::new(0, 0).plug(&rig.root());
    let checked = check(&mut rig.command("source: intel}, {source: dev, name: a.b/dri, match: ^dri$"));
    assert_eq!(checked["resources"].as_array().unwrap().len(), 2);
    assert_contains(
        checked["warnings"].to_string(),
        "a.b/dri offers the directory /dev/dri, and gpu.intel.com/i915 offers",
    );
}

#[test]
fn a_container_cannot_have_two_groups_with_one_mount_path() {
    let rig = Rig::new();
    rig.touch("/dev/a /dev/b");
    let groups = "{paths: [{path: /dev/a, mountPath: /dev/x}]}, {paths: [{path: /dev/b, mountPath: /dev/x}]}";
    let _plugin = rig.start(&format!("source: dev, name: {ACCEL}, groups: [{groups}]"));
    let ids = rig.kubelet.prefer(ACCEL, "", "", 2);
    assert_contains(rig.kubelet.allocate(ACCEL, &ids).unwrap_err(), "give each its own `mountPath`");
    ids.split(' ').for_each(|id| assert_eq!(rig.kubelet.allocate(ACCEL, id).unwrap().devices.len(), 1));
}

#[test]
fn a_device_that_two_plugins_offer_has_one_holder() {
    let rig = Rig::new();
    rig.touch("/dev/cam0");
    let start = |name: &str| {
        let plugin = rig.start(&format!("source: dev, name: {name}, match: cam"));
        rig.kubelet.expect(name, "cam0");
        plugin
    };
    let (_first, second) = (start(ACCEL), start("a.b/c"));
    std::fs::create_dir_all(rig.path(&format!("root/sys/fs/cgroup/kubepods/pod{POD}"))).unwrap();
    hold(&rig, ACCEL, "cam0");
    rig.kubelet.expect("a.b/c", "!cam0");
    second.wait_for_log("no other pod gets it");
}
