//! A fault ends only on evidence: a restart, a reload and a failed query are none.

use linkmap_tests::{
    assert_contains,
    process::{Process, Signal, succeeds},
    read,
    vendor::Driver,
    wait_until, write,
};

use crate::{Rig, check};

const GPU: &str = "nvidia.com/gpu";

/// Starts the plugin, and returns the first list that it sends.
fn start(rig: &Rig, driver: &Driver, keys: &str) -> (Process, String) {
    let before = rig.kubelet.lists(GPU).len();
    let plugin = Process::start(rig.command(&format!("source: nvidia, {keys}")).envs(driver.env()));
    wait_until(|| rig.kubelet.lists(GPU).len() > before);
    (plugin, rig.kubelet.devices(GPU))
}

#[test]
fn an_xid_and_a_lost_card_outlive_a_restart_until_the_quiet_time_is_over() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok\nok"));
    let (mut plugin, _) = start(&rig, &driver, "");
    driver.set("ok\nok\nlost");
    driver.xid(1, 79);
    rig.kubelet.expect(GPU, "GPU-0 !GPU-1 !GPU-2");
    plugin.stop(Signal::KILL);

    driver.set("ok\nok\nok");
    let file = rig.path("features/.linkmap/plugin-nvidia-history.json");
    let stored = read(&file);
    assert_contains(
        check(rig.command("source: nvidia").envs(driver.env()))["warnings"].to_string(),
        "XID 79",
    );
    assert_eq!(read(&file), stored);
    assert_eq!(start(&rig, &driver, "").1, "GPU-0 !GPU-1 !GPU-2");

    let _plugin = start(&rig, &driver, "recover-after-seconds: 3");
    rig.kubelet.expect(GPU, "GPU-0 GPU-1 GPU-2");
}

#[test]
fn an_edited_rule_keeps_its_cards_faults_even_without_a_file() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    write(rig.path("features"), "not a directory");
    let (plugin, _) = start(&rig, &driver, "");
    plugin.wait_for_log("a restart will forget");
    driver.xid(1, 79);
    rig.kubelet.expect(GPU, "GPU-0 !GPU-1");

    rig.reload(&plugin, "{source: nvidia, share: {replicas: 1}}");
    rig.kubelet.expect(GPU, "GPU-0::0 !GPU-1::0");
    driver.set("down");
    rig.reload(&plugin, "{source: nvidia}");
    rig.kubelet.expect(GPU, "!GPU-0 !GPU-1");
    driver.set("ok\nok");
    rig.kubelet.expect(GPU, "GPU-0 !GPU-1");
    assert_eq!(rig.kubelet.endpoints(GPU).len(), 1);
}

#[test]
fn a_pending_repair_counts_from_the_start_and_only_the_drivers_word_ends_it() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "remap-pending\necc"));
    let (_plugin, first) = start(&rig, &driver, "recover-after-seconds: 0");
    assert_eq!(first, "!GPU-0 GPU-1");
    driver.set("flaky\necc\nok");
    rig.kubelet.expect(GPU, "!GPU-0 GPU-1 GPU-2");
    driver.set("remapped\necc\nok");
    rig.kubelet.expect(GPU, "GPU-0 GPU-1 GPU-2");
}

#[test]
fn a_minor_number_is_never_guessed_and_a_failed_query_does_not_take_it_away() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "flaky"));
    rig.touch("/dev/nvidia0 /dev/nvidia7");
    let (plugin, _) = start(&rig, &driver, "");
    rig.kubelet.expect_grant(GPU, "GPU-0", "NVIDIA_VISIBLE_DEVICES=GPU-0");
    assert_contains(plugin.log(), "GPU-0: its minor number is unknown");

    for (cards, listed) in [("ok\nok", "GPU-0 GPU-1"), ("flaky\nok\nok", "GPU-0 GPU-1 GPU-2")] {
        driver.set(cards);
        rig.kubelet.expect(GPU, listed);
        rig.kubelet.expect_grant(GPU, "GPU-0", "NVIDIA_VISIBLE_DEVICES=GPU-0 rw:/dev/nvidia7");
    }
}

#[test]
fn forget_drops_a_card_that_was_removed_on_purpose() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    drop(start(&rig, &driver, ""));
    driver.set("ok");
    let (_plugin, first) = start(&rig, &driver, "");
    assert_eq!(first, "GPU-0 !GPU-1");
    assert_contains(succeeds(rig.bare().args(["forget", "GPU-1"])), "plugin-nvidia-history.json");
    rig.kubelet.expect(GPU, "GPU-0");
}
