//! Checks two sidecars that have one label file, as those of two releases do.

use linkmap_tests::{
    assert_contains,
    process::{Process, Signal},
    vendor::{BRIDGED_PAIRS, Driver},
    wait_for_text,
};

use crate::{Rig, sidecar};

fn start(rig: &Rig, driver: &Driver, flag: &str) -> Process {
    Process::start(sidecar().args(rig.args()).args(["--source=nvidia", flag]).envs(driver.env()))
}

#[test]
fn each_counts_the_cards_of_both_and_the_first_to_exit_leaves_the_file() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", BRIDGED_PAIRS));
    let pair = start(&rig, &driver, "--only=0,1");
    let mut single = start(&rig, &driver, "--only=2");
    [&pair, &single].iter().for_each(|sidecar| sidecar.wait_for_log("nvidia.count=3"));
    wait_for_text(rig.file(), "nvidia.count=3");
    single.stop(Signal::TERM);
    assert_contains(rig.labels(), "nvidia.model=");
    wait_for_text(rig.file(), "nvidia.count=2");
}

#[test]
fn where_their_flags_differ_one_writes_and_the_other_says_so() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nmig"));
    let other = start(&rig, &driver, "--partitions=mixed");
    wait_for_text(rig.file(), "nvidia.count=2");
    let mut with_vendors = start(&rig, &driver, "--vendor-labels");
    other.wait_for_log("another sidecar writes other labels");
    wait_for_text(rig.file(), "nvidia.com/gpu.count=1");
    with_vendors.stop(Signal::KILL);
    wait_for_text(rig.file(), "nvidia.count=2");
}
