//! Checks the width of PCIe links.

use std::fs;

use linkmap_tests::{
    amd::{Machine, address},
    intel::Gpu,
    pci::{Function, nvidia_cards},
    process::Process,
    vendor::Driver,
};

use super::GPU;
use crate::{ACCEL, Rig, file_rule};

const NARROWED: &str = "its PCIe link has 4 lanes, down from 16";
const AT_IDLE: &str = "2.5 GT/s PCIe";

/// Narrows a link of the card that would be picked first, and widens it again after a restart.
#[track_caller]
fn follow(
    rig: &Rig,
    start: impl Fn() -> Process,
    link: &Function,
    resource: &str,
    ids: [&str; 2],
    fault: &str,
) {
    let (plugin, both) = (start(), ids.join(" "));
    rig.expect_pick(resource, &both, ids[0]);
    link.set_lanes(4);
    let dated = rig.expect_faults(&[fault]);
    rig.expect_pick(resource, &both, ids[1]);

    drop(plugin);
    link.set_lanes(0);
    let registrations = rig.kubelet.endpoints(resource).len();
    let _plugin = start();
    linkmap_tests::wait_until(|| rig.kubelet.endpoints(resource).len() > registrations);
    assert_eq!(rig.expect_faults(&[fault]), dated);
    link.set_lanes(16);
    rig.expect_faults(&[]);
    rig.expect_pick(resource, &both, ids[0]);
}

#[test]
fn a_link_of_nvidias_card_or_above_it_that_narrows_degrades_the_card() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    let [card, _] = nvidia_cards(&rig.root());
    // A card for data centres keeps its lanes at idle, so a fault shows before a job gets it.
    card.set("current_link_speed", AT_IDLE);
    let start = || rig.start_nvidia(&driver, "");
    follow(&rig, start, &card, GPU, ["GPU-0", "GPU-1"], &format!("GPU-0 degraded: {NARROWED}"));
    let above = "GPU-0 degraded: the PCIe link above it, to 0000:e0:00.0, has 4 lanes, down from 16";
    follow(&rig, start, &card.parent().parent(), GPU, ["GPU-0", "GPU-1"], above);
}

#[test]
fn intels_card_is_judged_by_its_upstream_port_and_not_by_the_bridge_inside() {
    let rig = Rig::new();
    let [card, other] = [0, 1].map(|at| Gpu::new(at, at).plug_into_switch(&rig.root()));
    other.set("0002:01:01.0/0000:29:00.0/current_link_width", 16);
    let fault = format!("card0 degraded: {NARROWED}");
    follow(&rig, || rig.start("source: intel"), &card, "gpu.intel.com/i915", ["card0-0", "card1-0"], &fault);
}

#[test]
fn the_cards_of_the_other_sources_are_judged_too() {
    let rig = Rig::new();
    let cards: [_; 2] = nvidia_cards(&rig.root());
    rig.edit_topology(|topology| {
        (0..2).for_each(|at| topology["devices"][at]["pci"] = cards[at].address().into())
    });
    follow(
        &rig,
        || rig.start(&file_rule("")),
        &cards[0],
        ACCEL,
        ["gpu0", "gpu1"],
        &format!("gpu0 degraded: {NARROWED}"),
    );

    let (rig, driver) = (Rig::new(), Driver::with("cndev", "", "ok\nok"));
    let [card, _] = nvidia_cards(&rig.root());
    rig.touch("/dev/cambricon_dev0 /dev/cambricon_dev1");
    let start = || Process::start(rig.command("source: cambricon").envs(driver.env()));
    follow(
        &rig,
        start,
        &card,
        "cambricon.com/mlu",
        ["MLU-u0", "MLU-u1"],
        &format!("MLU-u0 degraded: {NARROWED}"),
    );

    let rig = Rig::new();
    let machine = Machine::mi300x(&rig.root(), &["SPX", "SPX"]);
    let card = Function::switch(&rig.root(), 0).port(0).add("0000:bf:00.0", "0x1022");
    let (ids, port) = ([0, 1].map(address), card.add("0000:c0:00.0", "0x1022"));
    // The fake has no PCI tree, so the card's files move into one.
    fs::rename(machine.file(0, ""), port.path(&ids[0])).unwrap();
    port.add(&ids[0], "0x1002");
    follow(
        &rig,
        || rig.start("source: amd"),
        &card,
        "amd.com/gpu",
        [&ids[0], &ids[1]],
        &format!("{} degraded: {NARROWED}", ids[0]),
    );
}

#[test]
fn a_link_that_was_narrow_from_the_start_is_judged_by_cards_of_its_model_and_by_its_slot() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok\nok\nnameless"));
    let [narrow, in_x8_slot, _, unlike] = nvidia_cards(&rig.root());
    [&narrow, &in_x8_slot, &unlike].iter().for_each(|card| _ = card.set_lanes(8));
    in_x8_slot.parent().set("max_link_width", 8);
    let by_peers = "GPU-0 degraded: its PCIe link has 8 lanes, where other cards of its model have 16";
    // The rule leaves out the only card that has 16.
    let _plugin = rig.start_nvidia(&driver, "except: [2]");
    rig.expect_faults(&[by_peers]);
    in_x8_slot.set_lanes(1);
    rig.expect_faults(&[by_peers, "GPU-1 degraded: its PCIe link has 1 lane, down from 8"]);
}

#[test]
fn what_only_looks_like_a_narrow_link_is_no_fault() {
    let remove = |card: &Function, file| fs::remove_file(card.path(file)).unwrap();
    let traps: [&dyn Fn(&Function); 11] = [
        &|card| _ = card.set("current_link_speed", AT_IDLE),
        &|card| _ = card.set("current_link_speed", "Unknown"),
        &|card| _ = card.set_lanes(0),
        &|card| _ = card.set_lanes(63),
        &|card| remove(card, "current_link_width"),
        &|card| remove(card.set_lanes(4), "max_link_width"),
        &|card| _ = card.set_lanes(8).parent().set("max_link_width", 8),
        &|card| _ = card.set_lanes(1).set("power/runtime_status", "suspended"),
        // A Radeon and a GeForce at idle, and a port of QEMU's.
        &|card| _ = card.set_lanes(1).set("vendor", "0x1002").set("current_link_speed", AT_IDLE),
        &|card| _ = card.set_lanes(8).set("class", "0x030000").set("current_link_speed", "2.5 GT/s"),
        &|card| _ = card.set_lanes(8).parent().set("vendor", "0x1b36"),
    ];
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    let _: [_; 2] = nvidia_cards(&rig.root());
    rig.expect_after_restart(&driver, "", &[]);
    for trap in traps {
        let [card] = nvidia_cards(&rig.root());
        trap(card.set("class", "0x030200"));
        rig.expect_after_restart(&driver, "", &[]);
    }
    let [radeon] = nvidia_cards(&rig.root());
    radeon.set("vendor", "0x1002").set_lanes(4);
    rig.expect_after_restart(&driver, "", &[&format!("GPU-0 degraded: {NARROWED}")]);
}

#[test]
fn in_a_virtual_machine_only_a_width_that_the_driver_has_seen_fall_is_a_fault() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok pcie=16,16,4\nok pcie=8,16,4"));
    let bus = Function::host_bridge(&rig.root(), 0);
    let cards = ["0000:1a:00.0", "0000:2a:00.0"].map(|address| bus.add(address, "0x10de"));
    rig.expect_after_restart(&driver, "", &[]);
    cards[0].set("current_link_width", 1);
    let _plugin = rig.start_nvidia(&driver, "");
    rig.expect_faults(&[]);
    driver.set("ok pcie=4,16,1\nok pcie=8,16,4");
    rig.expect_faults(&[&format!("GPU-0 degraded: {NARROWED}")]);
}
