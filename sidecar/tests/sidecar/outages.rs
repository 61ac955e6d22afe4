//! Checks which labels stay while a driver gives no answer, or only part of one.

use std::{fs, process::Command};

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    process::{Process, succeeds},
    read,
    vendor::Driver,
    wait_for, wait_for_text, write,
};

use crate::{Rig, sidecar};

fn nvidia(rig: &Rig, driver: &Driver) -> Command {
    let mut command = sidecar();
    command.args(rig.args()).args(["--source=nvidia", "--vendor-labels"]).envs(driver.env());
    command
}

fn cards(line: &str) -> String {
    [line; 4].join("\n")
}

fn labels(rig: &Rig) -> String {
    rig.labels().lines().filter(|line| !line.starts_with('#')).sorted().join("\n")
}

#[test]
fn what_the_hardware_is_outlasts_an_outage_and_links_and_health_expire() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", &cards("ok s s fabric=16,7,3,0")));
    let _sidecar = Process::start(nvidia(&rig, &driver).arg("--expiry=4"));
    let before = wait_for_text(rig.file(), "mesh-size=4");
    driver.set("down");
    let after = wait_for(|| rig.labels(), |labels| !labels.contains("mesh-size"));
    assert_eq!(after, before.split_once('#').unwrap().0);
    let names = after.lines().filter_map(|line| line.split_once("/nvidia.")?.1.split('=').next());
    assert_eq!(names.collect_vec(), ["model", "memory-mib", "clique"]);
    assert_contains(&after, "nvidia.com/gpu.product=NVIDIA-A40\n");

    fs::remove_file(rig.file()).unwrap();
    wait_for(|| rig.labels(), |labels| *labels == after);
}

#[test]
fn after_a_reboot_an_unanswered_query_changes_no_label_and_gives_none() {
    let whole = cards("ok s s fabric=16,7,3,0");
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", &whole));
    let read_after_reboot = |answer: &str| {
        drop(fs::remove_dir_all(rig.path(".linkmap")));
        driver.set(answer);
        // With the check, a card that is still registering is no open question, but unhealthy.
        succeeds(nvidia(&rig, &driver).args(["--once", "--fabric-check=false"]));
        labels(&rig)
    };
    let before = read_after_reboot(&whole);
    for answer in
        ["nameless ? ? fabric=16,7,2,0", "flaky ? ?", "ok - - fabric=0,0,2,0", "ok - - fabric=0,0,1,0"]
    {
        assert_eq!(read_after_reboot(&cards(answer)), before, "{answer}");
    }
    for late in [cards("ok s - fabric=16,7,2,0"), whole.replacen("s s fabric=16,7,3", "- - fabric=16,7,2", 1)]
    {
        assert_eq!(read_after_reboot(&late), before, "{late}");
    }
    assert_contains(read_after_reboot(&whole.replacen("ok", "lost", 1)), "nvidia.com/gpu.count=4");

    fs::remove_file(rig.file()).unwrap();
    let fresh = read_after_reboot(&cards("nameless ? ? fabric=16,7,2,0"));
    assert!(
        fresh.contains("nvidia.count=4") && !fresh.contains("mesh") && !fresh.contains("group"),
        "{fresh}"
    );

    // An answer that there is nothing does count.
    read_after_reboot(&whole);
    let unlinked = read_after_reboot(&cards("ok - -"));
    assert!(unlinked.contains("mesh-size=1") && !unlinked.contains("clique"), "{unlinked}");
}

#[test]
fn a_clock_that_is_set_back_during_an_outage_prolongs_no_label() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", &cards("ok s s")));
    let sidecar = Process::start(nvidia(&rig, &driver).arg("--expiry=6"));
    wait_for_text(rig.file(), "mesh-size=4");
    driver.set("down");
    sidecar.wait_for_log("reading failed");
    // An expiry that is far ahead of the clock is just what setting that back leaves.
    write(rig.file(), read(rig.file()).replace("time=20", "time=21"));
    assert_contains(wait_for(|| rig.labels(), |labels| !labels.contains("mesh-size")), "nvidia.model=");
}
