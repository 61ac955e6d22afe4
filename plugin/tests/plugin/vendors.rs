use linkmap_tests::{
    assert_contains,
    process::Process,
    read,
    vendor::{BRIDGED_PAIRS, Driver, MLU290},
    wait_until, write,
};

use crate::{Rig, check};

const GPU: &str = "nvidia.com/gpu";
const MLU: &str = "cambricon.com/mlu";

fn start(rig: &Rig, driver: &Driver, rule: &str) -> Process {
    Process::start(rig.command(rule).envs(driver.env()))
}

#[test]
fn with_no_config_it_waits_for_nvidias_library_and_driver_and_then_serves_them() {
    let (rig, driver) = (Rig::new(), Driver::new("down"));
    rig.touch("/dev/nvidiactl /dev/nvidia-uvm /dev/nvidia7 /dev/nvidia6");
    let plugin = Process::start(rig.bare().envs(driver.env()));
    plugin.wait_for_log("nvidia: ");
    driver.install("nvml", "");
    plugin.wait_for_log("driver is not ready");
    driver.set(&format!("{BRIDGED_PAIRS}\nmig"));
    rig.kubelet.expect(GPU, "GPU-0 GPU-1 GPU-2 GPU-3");
    assert_eq!(plugin.log().matches("cannot load cndev").count(), 1);
    assert_contains(plugin.log(), "GPU-4 is skipped: it is in MIG mode");

    assert_eq!(rig.kubelet.prefer(GPU, "", "", 2), "GPU-0 GPU-1");
    let nodes = "rw:/dev/nvidiactl rw:/dev/nvidia-uvm rw:/dev/nvidia7 rw:/dev/nvidia6";
    rig.kubelet.expect_grant(GPU, "GPU-1 GPU-0", &format!("NVIDIA_VISIBLE_DEVICES=GPU-0,GPU-1 {nodes}"));
}

#[test]
fn a_fault_marks_the_whole_card_until_it_has_been_quiet() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "no-events\nok"));
    let _plugin =
        start(&rig, &driver, "source: nvidia, recover-after-seconds: 2, cdi: true, share: {replicas: 2}");
    let well = "GPU-0::0 GPU-0::1 GPU-1::0 GPU-1::1";
    rig.kubelet.expect(GPU, well);
    rig.kubelet.expect_grant(
        GPU,
        "GPU-0::0 GPU-0::1",
        "NVIDIA_VISIBLE_DEVICES=GPU-0 cdi:nvidia.com/gpu=GPU-0",
    );

    for xid in [13, 31, 79] {
        assert_eq!(rig.kubelet.lists(GPU).len(), 1);
        driver.xid(1, xid);
    }
    wait_until(|| rig.kubelet.lists(GPU).len() == 3);
    let healths: Vec<_> =
        rig.kubelet.lists(GPU).remove(1).devices.into_iter().map(|device| device.health).collect();
    assert_eq!(healths, ["Healthy", "Healthy", "Unhealthy", "Unhealthy"]);
    assert_eq!(rig.kubelet.devices(GPU), well);
}

#[test]
fn a_nodes_only_card_is_held_back_after_any_failure_of_its_own() {
    for failure in ["lost", "denied"] {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok"));
        let plugin = start(&rig, &driver, "source: nvidia");
        rig.kubelet.expect(GPU, "GPU-0");
        driver.set(failure);
        rig.kubelet.expect(GPU, "!GPU-0");
        driver.set("ok");
        plugin.wait_for_log("GPU-0 is unhealthy: it was lost a moment ago");
        assert_eq!(rig.kubelet.devices(GPU), "!GPU-0");
    }
}

#[test]
fn cdi_kind_names_each_card_once_and_leaves_out_the_bare_uuid() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    rig.touch("/dev/nvidiactl /dev/nvidia7");
    let _plugin = start(&rig, &driver, "source: nvidia, cdi-kind: example.com/gpu, share: {replicas: 2}");
    rig.kubelet.expect_grant(
        GPU,
        "GPU-0::0 GPU-0::1 GPU-1::0",
        "cdi:example.com/gpu=GPU-0 cdi:example.com/gpu=GPU-1 rw:/dev/nvidiactl rw:/dev/nvidia7",
    );
}

#[test]
fn a_display_card_is_not_offered_even_when_its_name_cannot_be_read() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "display\nok\nold-display"));
    let checked = check(rig.command("source: nvidia").envs(driver.env()));
    assert_contains(checked["skipped"].to_string(), "GPU-0: it is a display card");
    assert_eq!(checked["warnings"].to_string(), "[]");

    let _plugin = start(&rig, &driver, "source: nvidia");
    rig.kubelet.expect(GPU, "GPU-1");
    driver.set("nameless\nok\nold-display\nok");
    rig.kubelet.expect(GPU, "GPU-1 GPU-3");
}

#[test]
fn the_ignore_list_can_be_changed_and_a_lost_gpu_fails_no_other() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok\nok\nok"));
    let _plugin = start(&rig, &driver, "source: nvidia, ignore-xids: [79]");
    rig.kubelet.expect(GPU, "GPU-0 GPU-1 GPU-2 GPU-3");
    driver.xid(0, 79);
    driver.xid(1, 13);
    driver.set("ok\nok\nlost\ngone");
    rig.kubelet.expect(GPU, "GPU-0 !GPU-1 !GPU-2 !GPU-3");
    // The second is taken only after whatever the first caused has been sent.
    driver.xid(3, 48);
    driver.xid(3, 48);
    assert_eq!(rig.kubelet.devices(GPU), "GPU-0 !GPU-1 !GPU-2 !GPU-3");
    assert_eq!(rig.kubelet.prefer(GPU, "", "", 1), "GPU-0");
    rig.kubelet.allocate(GPU, "GPU-0").unwrap();
}

#[test]
fn mlus_get_the_nodes_that_exist_for_them() {
    let (rig, driver) = (Rig::new(), Driver::with("cndev", "", MLU290));
    (0..8).for_each(|slot| rig.touch(&format!("/dev/cambricon_dev{slot}")));
    rig.touch("/dev/cambricon_ctl /dev/cambricon_ipcm5 /dev/cambr-rpc:4 /dev/ttyMS5");
    let _plugin = Process::start(rig.bare().envs(driver.env()));
    assert_eq!(rig.kubelet.prefer(MLU, "", "MLU-u5", 2), "MLU-u5 MLU-u7");
    let nodes = "rw:/dev/cambricon_ctl rw:/dev/cambricon_dev5 rw:/dev/cambricon_ipcm5 rw:/dev/cambricon_dev7";
    rig.kubelet.expect_grant(MLU, "MLU-u5 MLU-u7", nodes);
}

#[test]
fn a_broken_mlu_stays_unhealthy_until_it_really_recovers() {
    let (rig, driver) = (Rig::new(), Driver::with("cndev", "", "ok\nok"));
    rig.touch("/dev/cambricon_dev0 /dev/cambricon_dev1");
    let plugin = start(&rig, &driver, "source: cambricon, share: {replicas: 2}");
    let well = "MLU-u0-_-1 MLU-u0-_-2 MLU-u1-_-1 MLU-u1-_-2";
    rig.kubelet.expect(MLU, well);
    for (state, reason) in [
        ("sick", "as faulty"),
        ("booting", "state 2"),
        ("prohibited", "is prohibited"),
        ("lost", "does not answer"),
    ] {
        driver.set(&format!("ok\n{state}"));
        plugin.wait_for_log(reason);
        rig.kubelet.expect(MLU, "MLU-u0-_-1 MLU-u0-_-2 !MLU-u1-_-1 !MLU-u1-_-2");
    }
    driver.set("ok\nok");
    rig.kubelet.expect(MLU, well);
    assert_eq!(rig.kubelet.lists(MLU).len(), 3);
}

#[test]
fn cambricons_sriov_and_mlu_share_modes_keep_their_ids_and_grants() {
    let (rig, driver) = (Rig::new(), Driver::with("cndev", "old", "ok\nok"));
    rig.touch("/dev/cambricon_ctl /dev/cambricon_dev0 /dev/cambricon_dev1 /dev/cambricon_dev0vf1 /dev/cambricon_dev0vf2");
    rig.touch("/dev/cambricon_dev1vf2 /dev/commu1vf2 /dev/cambricon-split /usr/bin/smlu-containerd");
    let counts =
        ["1a", "2a"].map(|bus| rig.path(&format!("root/sys/bus/pci/devices/0000:{bus}:00.0/sriov_numvfs")));
    for count in &counts {
        write(count, "0\n");
        write(count.with_file_name("sriov_totalvfs"), "4\n");
    }
    let plugin = start(&rig, &driver, "source: cambricon, share: {sriov: 2}");
    rig.kubelet.expect(MLU, "MLU-u0--fake--1 MLU-u0--fake--2 !MLU-u1--fake--1 MLU-u1--fake--2");
    assert_eq!(counts.map(read), ["2", "2"]);
    let second = "rw:/dev/cambricon_dev1vf2>/dev/cambricon_dev1 rw:/dev/commu1vf2>/dev/commu1";
    let nodes = format!("rw:/dev/cambricon_ctl rw:/dev/cambricon_dev0vf2>/dev/cambricon_dev0 {second}");
    rig.kubelet.expect_grant(MLU, "MLU-u1--fake--2 MLU-u0--fake--2", &nodes);
    drop(plugin);
    // Without a checkpoint, the next plugin could not tell that no pod has those functions.
    rig.checkpoint(&[]);

    let (_plugin, memory) = (
        start(&rig, &driver, "source: cambricon, share: {memory: 1Gi, limit: split}"),
        "cambricon.com/mlu-mem",
    );
    assert_eq!(rig.kubelet.wait_for_list(memory).devices.len(), 32);
    rig.kubelet.expect_grant(
        memory,
        "MLU-u1-_-1 MLU-u1-_-16",
        "CAMBRICON_SPLIT_ENABLE=1 CAMBRICON_SPLIT_VISIBLE_DEVICES=1 CAMBRICON_SPLIT_MEMS=2 LINKMAP_CAMBRICON_COM_MLU_MEM_MIB=2048 \
         rw:/dev/cambricon_ctl rw:/dev/cambricon_dev1 rw:/dev/cambricon-split mount-ro:/usr/bin/smlu-containerd",
    );
}

#[test]
fn a_reload_that_changes_only_the_variables_takes_effect() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok"));
    let plugin = start(&rig, &driver, "source: nvidia, cdi: true");
    rig.kubelet.expect_grant(GPU, "GPU-0", "NVIDIA_VISIBLE_DEVICES=GPU-0 cdi:nvidia.com/gpu=GPU-0");
    write(rig.path("config.yaml"), "resources: [{source: nvidia, cdi-kind: nvidia.com/gpu}]");
    plugin.signal(linkmap_tests::process::Signal::HUP);
    wait_until(|| rig.kubelet.grant(GPU, "GPU-0") == ["cdi:nvidia.com/gpu=GPU-0"]);
}

#[test]
fn imex_passes_channel_0_if_the_node_has_it() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok"));
    let checked = check(rig.command("source: nvidia, imex: true").envs(driver.env()));
    assert_contains(checked["warnings"].to_string(), "channel0 is missing");

    rig.touch("/dev/nvidia-caps-imex-channels/channel0 /dev/nvidia-caps-imex-channels/channel1");
    let plugin = start(&rig, &driver, "source: nvidia, imex: true");
    let grant =
        "NVIDIA_VISIBLE_DEVICES=GPU-0 NVIDIA_IMEX_CHANNELS=0 rw:/dev/nvidia-caps-imex-channels/channel0";
    rig.kubelet.expect_grant(GPU, "GPU-0", grant);
    rig.reload(&plugin, "{source: nvidia}");
    wait_until(|| rig.kubelet.grant(GPU, "GPU-0") == ["NVIDIA_VISIBLE_DEVICES=GPU-0"]);
}

#[test]
fn a_card_is_unhealthy_until_the_fabric_has_registered_it_unless_its_rule_turns_the_check_off() {
    let cards = |states: [&str; 4]| states.map(|state| format!("ok s s fabric=0,0,{state}")).join("\n");
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", &cards(["2,0", "1,0", "3,9", "2,0"])));
    let plugin = start(&rig, &driver, "source: nvidia");
    rig.kubelet.expect(GPU, "!GPU-0 !GPU-1 !GPU-2 !GPU-3");
    for reason in ["is still in progress", "has not started", "has failed (status 9)"] {
        assert_contains(rig.run("status"), &format!("its registration with the fabric {reason}"));
    }
    assert_contains(rig.kubelet.allocate(GPU, "GPU-0").unwrap_err(), "`fabric-check`");

    let unchecked = "{source: nvidia, name: a.b/unchecked, only: [2, 3], fabric-check: false}";
    rig.reload(&plugin, &format!("{{source: nvidia, only: [0, 1]}}, {unchecked}"));
    rig.kubelet.expect("a.b/unchecked", "GPU-2 GPU-3");
    rig.kubelet.expect(GPU, "!GPU-0 !GPU-1");

    rig.reload(&plugin, "{source: nvidia}");
    rig.kubelet.expect(GPU, "!GPU-0 !GPU-1 !GPU-2 !GPU-3");
    driver.set(&cards(["3,0"; 4]));
    rig.kubelet.expect(GPU, "GPU-0 GPU-1 GPU-2 GPU-3");
    assert_contains(rig.run("pick --size 4"), "lanes:      12 ");
}

#[test]
fn a_pair_comes_from_one_clique() {
    let cards = [1, 2, 1, 2].map(|clique| format!("ok s s fabric=16,{clique},3,0")).join("\n");
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", &cards));
    let _plugin = start(&rig, &driver, "source: nvidia");
    assert_eq!(rig.kubelet.prefer(GPU, "", "GPU-1", 2), "GPU-1 GPU-3");
}

#[test]
fn a_numa_hint_comes_from_sysfs_and_never_names_the_cards_own_memory() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok\nok"));
    for (bus, node) in [("1a", "-1\n"), ("2a", "1\n")] {
        write(rig.path(&format!("root/sys/bus/pci/devices/0000:{bus}:00.0/numa_node")), node);
    }
    let _plugin = start(&rig, &driver, "source: nvidia");
    let devices = rig.kubelet.wait_for_list(GPU).devices;
    let hints: Vec<_> = devices.iter().map(|device| Some(device.topology.as_ref()?.nodes[0].id)).collect();
    assert_eq!(hints, [None, Some(1), None]);
}
