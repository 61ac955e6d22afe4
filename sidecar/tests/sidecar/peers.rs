//! Checks two sidecars that have one label file, as those of two releases do.

use linkmap_tests::{
    assert_contains,
    process::{Process, Signal},
    vendor::{BRIDGED_PAIRS, Driver},
    wait_for_text,
};

use crate::{Rig, sidecar};

fn start(rig: &Rig, driver: &Driver, flags: &str) -> Process {
    let mut command = sidecar();
    Process::start(command.args(rig.args()).arg("--source=nvidia").args(flags.split(' ')).envs(driver.env()))
}

#[test]
fn each_labels_what_both_would_also_while_one_restarts() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", BRIDGED_PAIRS));
    let pair = start(&rig, &driver, "--only=0,1");
    let mut single = start(&rig, &driver, "--only=2 --vendor-labels");
    [&pair, &single].iter().for_each(|sidecar| sidecar.wait_for_log("nvidia.com/gpu.count=3"));
    single.stop(Signal::TERM);
    driver.set(&BRIDGED_PAIRS.replacen("ok", "lost", 1));
    assert_contains(wait_for_text(rig.file(), "nvidia.count=2"), "nvidia.com/gpu.count=3");
}

#[test]
fn where_their_flags_differ_one_writes_and_the_other_says_so_and_one_that_has_gone_stops_counting() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nmig\nok"));
    let other = start(&rig, &driver, "--partitions=mixed --except=2 --expiry=6");
    wait_for_text(rig.file(), "nvidia.count=2");
    let mut first = start(&rig, &driver, "--expiry=6");
    other.wait_for_log("another sidecar writes other labels");
    first.stop(Signal::KILL);
    wait_for_text(rig.file(), "nvidia.count=3");
    wait_for_text(rig.file(), "nvidia.count=2");
}
