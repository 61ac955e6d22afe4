//! Checks what the sidecar's snapshot of Intel's links does to the cards' health.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use linkmap_tests::{assert_contains, intel::Gpu, write, xpum::pci_address};
use serde_json::{Value, json};

use crate::Rig;

const I915: &str = "gpu.intel.com/i915";
const SNAPSHOT: &str = "features/.linkmap/intel.json";
const NARROWED: [&str; 2] = [
    "card0 degraded: its link to 0000:29:00.0 has 4 lanes, down from 8",
    "card1 degraded: its link to 0000:19:00.0 has 4 lanes, down from 8",
];

fn four_cards() -> Rig {
    let rig = Rig::new();
    (0..4).for_each(|card| Gpu::new(card, card).plug(&rig.root()));
    rig
}

/// Writes a snapshot of two pairs, of which the second has 4 lanes.
fn snapshot(rig: &Rig, lanes: u32, edit: impl FnOnce(&mut Value)) {
    let devices = [0, 1, 2, 3].map(|card| json!({"id": format!("gpu{card}"), "pci": pci_address(card)}));
    let links = json!([{"a": "gpu0", "b": "gpu1", "lanes": lanes}, {"a": "gpu2", "b": "gpu3", "lanes": 4}]);
    let mut snapshot = json!({"version": 1, "devices": devices, "links": links});
    edit(&mut snapshot);
    write(rig.path(SNAPSHOT), snapshot.to_string());
}

fn set_time(rig: &Rig, time: SystemTime) {
    File::open(rig.path(SNAPSHOT)).unwrap().set_modified(time).unwrap();
}

#[test]
fn a_narrowed_link_degrades_its_ends_until_it_is_back_or_forgotten() {
    let rig = four_cards();
    snapshot(&rig, 8, |_| {});
    let plugin = rig.start("source: intel");
    rig.expect_pick(I915, "", "card0-0 card1-0");
    snapshot(&rig, 4, |_| {});
    let faults = rig.expect_faults(&NARROWED);
    assert_contains(&faults[0], " (since ");
    rig.expect_pick(I915, "", "card2-0 card3-0");

    drop(plugin);
    let _plugin = rig.start("source: intel");
    assert_eq!(rig.expect_faults(&NARROWED), faults);
    snapshot(&rig, 8, |_| {});
    rig.expect_faults(&[]);

    snapshot(&rig, 4, |_| {});
    rig.expect_faults(&NARROWED);
    rig.run("forget card1");
    rig.expect_faults(&[]);
}

#[test]
fn a_card_that_xpumanager_loses_is_degraded_and_its_peer_is_not() {
    let rig = four_cards();
    snapshot(&rig, 4, |_| {});
    let plugin = rig.start("source: intel");
    rig.expect_pick(I915, "card0-0 card2-0", "card0-0");
    snapshot(&rig, 4, |snapshot| {
        ["devices", "links"].iter().for_each(|key| drop(snapshot[key].as_array_mut().unwrap().remove(0)));
    });
    let faults = rig.expect_faults(&["card0 degraded: xpumanager no longer lists it"]);
    rig.expect_pick(I915, "card0-0 card2-0", "card2-0");

    drop(plugin);
    let _plugin = rig.start("source: intel");
    assert_eq!(rig.expect_faults(&["card0 degraded: xpumanager no longer lists it"]), faults);
    snapshot(&rig, 4, |_| {});
    rig.expect_faults(&[]);
}

#[test]
fn the_sidecars_reason_is_given_once_and_a_link_that_it_cannot_tell_is_no_fault() {
    let rig = four_cards();
    snapshot(&rig, 8, |_| {});
    let _plugin = rig.start("source: intel");
    rig.expect_faults(&[]);
    snapshot(&rig, 0, |snapshot| {
        (0..2).for_each(|card| snapshot["devices"][card]["unknown_links"] = true.into());
        snapshot["devices"][3]["degraded"] = true.into();
    });
    rig.expect_faults(&["card3 degraded: xpumanager reports a bad port or uncorrectable errors"]);

    let reason =
        "xpumanager reports port Tile0-1 as failed; its link to 0000:29:00.0 has 4 lanes, down from 8";
    let fault = json!({"degraded": true, "link_fault_only": true, "reason": reason});
    snapshot(&rig, 4, |snapshot| json_patch::merge(&mut snapshot["devices"][0], &fault));
    rig.expect_faults(&[&format!("card0 degraded: {reason}"), NARROWED[1]]);
}

#[test]
fn links_from_before_the_boot_are_used_but_not_missed_and_status_gives_their_age() {
    let rig = four_cards();
    snapshot(&rig, 8, |_| {});
    set_time(&rig, linkmap::history::booted_at() - Duration::from_secs(600));
    let _plugin = rig.start("source: intel");
    assert_contains(rig.run("status"), "8 lanes to card1");
    rig.expect_faults(&[]);

    snapshot(&rig, 2, |_| {});
    rig.expect_pick(I915, "", "card2-0 card3-0");
    rig.expect_faults(&[]);
    assert!(!rig.run("status").contains("Intel's links"));
    set_time(&rig, SystemTime::now() - Duration::from_secs(3 * 3600 + 12 * 60));
    assert_contains(rig.run("status"), "note: Intel's links and port faults are 3h 12m old");
}
