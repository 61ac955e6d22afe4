//! The config file of NVIDIA's own plugin.

use std::process::Command;

use linkmap_tests::{
    assert_contains,
    process::{Process, fails},
    read, testdata,
    vendor::Driver,
};

use crate::{Rig, check};

const GPU: &str = "nvidia.com/gpu";
const CARDS: &str = "ok\nok\nmig instances=1:3g.24gb,2:3g.24gb\nmig instances=9:1g.6gb";

fn command(rig: &Rig, driver: &Driver, config: &str) -> Command {
    let mut command = rig.configured(config);
    command.envs(driver.env());
    command
}

#[test]
fn each_resource_has_its_own_replicas_and_only_shared_ones_are_renamed_and_limited() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", CARDS));
    let config = read(testdata("vendors/nvidia/time-slicing.yaml"));
    let checked = check(&mut command(&rig, &driver, &config));
    assert_eq!(checked["warnings"].to_string(), "[]");
    let retyped = config.replace("migStrategy", "MigStrategy").replace("timeSlicing", "timeslicing");
    let retyped =
        retyped.replace("replicas: 3", "replicas: '3'").replace("true", "yes").replace('\n', "\r\n\r\n");
    assert_eq!(check(&mut command(&rig, &driver, &format!("\u{feff}---\n{retyped}"))), checked);

    let _plugin = Process::start(&mut command(&rig, &driver, &config));
    let (shared, large) = ("nvidia.com/gpu.shared", "nvidia.com/mig-3g.24gb");
    rig.kubelet.expect(shared, "GPU-0::0 GPU-0::1 GPU-0::2 GPU-1::0 GPU-1::1 GPU-1::2");
    rig.kubelet.expect("nvidia.com/mig-1g.6gb.shared", "MIG-3-9-1g::0 MIG-3-9-1g::1");
    rig.kubelet.expect(large, "MIG-2-1-3g MIG-2-2-3g");
    rig.kubelet.expect_grant(shared, "GPU-1::2", "NVIDIA_MOFED=enabled NVIDIA_VISIBLE_DEVICES=GPU-1");
    assert_contains(
        rig.kubelet.allocate(shared, "GPU-0::0 GPU-1::0").unwrap_err(),
        "failRequestsGreaterThanOne",
    );
    rig.kubelet.allocate(large, "MIG-2-1-3g MIG-2-2-3g").unwrap();
}

#[test]
fn a_file_means_what_the_rule_of_the_manual_does() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", CARDS));
    let sliced = |entries: &str| format!("sharing: {{timeSlicing: {{resources: [{entries}]}}}}");
    let four = sliced("{name: nvidia.com/gpu, replicas: 4}");
    for (file, keys, warning) in [
        ("version: v1".into(), "", ""),
        (
            r#"{"version": "v1", "flags": {"migStrategy": "single"}, "sharing": {"mps": null}}"#.into(),
            "partitions: single",
            "",
        ),
        (four.clone(), "share: {replicas: 4}", ""),
        (
            format!("{four}\nflags: {{plugin: {{sharedDevicesAllocationPolicy: packed}}}}"),
            "share: {replicas: 4, policy: pack}",
            "",
        ),
        (sliced("{name: gpu, replicas: 4}, {name: gpu, replicas: 2}"), "share: {replicas: 4}", ""),
        (sliced("{name: gpu, replicas: 4, devices: [0]}"), "share: {replicas: 4}", "devices` is ignored"),
        (sliced("{name: gpu, replicas: 4, rename: slice}"), "share: {replicas: 4}", "rename` is ignored"),
        (sliced("{name: mig-1g.6gb, replicas: 4}"), "", "there is no nvidia.com/mig-1g.6gb"),
        ("resources: {gpus: [{pattern: '*', name: a40}]}".into(), "", "resources.gpus"),
        ("version: v1\nsharing: {time-slicing: {}}".into(), "", "sharing.time-slicing"),
        ("flags: {nvidiaDriverRoot: /run/nvidia/driver}".into(), "", ""),
    ] {
        let checked = check(&mut command(&rig, &driver, &file));
        let of_rule = check(&mut command(&rig, &driver, &format!("resources: [{{source: nvidia, {keys}}}]")));
        assert_eq!(checked["resources"], of_rule["resources"], "{file}");
        let count = |checked: &serde_json::Value| checked["warnings"].as_array().unwrap().len();
        assert_eq!(count(&checked), count(&of_rule) + usize::from(!warning.is_empty()), "{file}");
        assert_contains(checked["warnings"].to_string(), warning);
    }
}

#[test]
fn the_fabric_check_can_be_turned_off_in_the_file() {
    let driver = Driver::with("nvml", "", "ok s s fabric=0,0,2,0");
    for (file, ids) in [("version: v1", "!GPU-0"), ("version: v1\nfabric-check: false", "GPU-0")] {
        let rig = Rig::new();
        let _plugin = Process::start(&mut command(&rig, &driver, file));
        rig.kubelet.expect(GPU, ids);
    }
}

#[test]
fn the_list_strategy_and_imex_decide_what_a_container_gets() {
    let imex = "NVIDIA_IMEX_CHANNELS=0 rw:/dev/nvidia-caps-imex-channels/channel0";
    for (strategy, grant) in [
        ("cdi-cri", "cdi:nvidia.com/gpu=GPU-0"),
        ("[envvar, cdi-cri]", "NVIDIA_VISIBLE_DEVICES=GPU-0 cdi:nvidia.com/gpu=GPU-0"),
    ] {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok"));
        let file = format!(
            "flags: {{plugin: {{deviceListStrategy: {strategy}}}}}\nimex: {{channelIDs: [0], required: true}}"
        );
        let plugin = Process::start(&mut command(&rig, &driver, &file));
        plugin.wait_for_log("linkmap writes no CDI spec");
        rig.kubelet.expect(GPU, "!GPU-0");
        rig.touch("/dev/nvidia-caps-imex-channels/channel0");
        rig.kubelet.expect(GPU, "GPU-0");
        rig.kubelet.expect_grant(GPU, "GPU-0", &format!("{grant} {imex}"));
    }
}

#[test]
fn a_setting_that_is_wrong_or_cannot_be_honoured_is_refused_by_name() {
    let rig = Rig::new();
    let sliced = |keys: &str| format!("sharing: {{timeSlicing: {{{keys}}}}}");
    let of_plugin = |keys: &str| format!("flags: {{plugin: {{{keys}}}}}");
    for (file, cause) in [
        ("version: v2".into(), "`version` must be v1"),
        (
            "sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}".into(),
            "`sharing.mps`: linkmap cannot do MPS",
        ),
        ("flags: {migStrategy: all}".into(), "`flags.migStrategy` must be none or single or mixed"),
        ("flags: {migStrategy: none, migstrategy: mixed}".into(), "`flags.migStrategy` is given twice"),
        ("flags: {deviceDiscoveryStrategy: tegra}".into(), "cannot do tegra"),
        ("flags: [migStrategy]".into(), "`flags` must have keys"),
        ("flags: {gdsEnabled: true, plugin: {deviceListStrategy: cdi-cri}}".into(), "`flags.gdsEnabled`"),
        (
            "flags: {nvidiaDriverRoot: /run/d, plugin: {passDeviceSpecs: true}}".into(),
            "`flags.nvidiaDriverRoot`",
        ),
        (of_plugin("deviceIDStrategy: index"), "`flags.plugin.deviceIDStrategy`"),
        (of_plugin("deviceListStrategy: volume-mounts"), "cannot do \"volume-mounts\""),
        (of_plugin("deviceListStrategy: [envvar, cdi-annotations]"), "cannot do \"cdi-annotations\""),
        (of_plugin("deviceListStrategy: []"), "lists no strategy"),
        ("imex: {channelIDs: [1]}".into(), "`imex.channelIDs`"),
        ("sharing:\n  timeSlicing:\n  resources: []".into(), "`sharing.timeSlicing.resources` must list"),
        (sliced("renamebydefault: true"), "write `renameByDefault`"),
        (
            sliced("resources: [{name: gpu, replicas: 1}]"),
            "resources[0].replicas` must be a whole number from 2",
        ),
        (sliced("resources: [{name: gpu, replicas: 010}]"), "replicas` must be a whole number"),
        (sliced("resources: [{replicas: 2}]"), "resources[0].name` is missing"),
        (sliced("resources: [{name: amd.com/gpu, replicas: 2}]"), "invalid resource name"),
        ("version: v1\nresources: [{source: nvidia}]".into(), "unknown field `version`"),
        ("version: v1\nresources: {source: amd}".into(), "unknown field `version`"),
        ("version: v1\nsources: [{source: amd}]".into(), "unknown field `version`"),
        ("apiVersion: v1\nkind: ConfigMap\ndata: {any: 'version: v1'}".into(), "one entry of its `data`"),
    ] {
        assert_contains(fails(rig.configured(&file).arg("check")), cause);
    }
}
