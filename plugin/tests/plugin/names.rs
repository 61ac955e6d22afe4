//! Checks that every name of a card works in every command.

use linkmap_tests::{
    assert_contains,
    intel::{Gpu, four_max_1100},
    process::{Process, fails},
    vendor::Driver,
    wait_until,
};
use serde_json::json;

use crate::{Rig, intel::snapshot};

/// Checks that `cordon`, `uncordon`, `pick` and `forget` each take `name` for these devices.
#[track_caller]
fn expect_to_name(rig: &Rig, name: &str, devices: &[&str]) {
    let named = |output: String| {
        output.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    // The plugin learns of a forgotten card again with its next scan.
    wait_until(|| linkmap::history::find_card(&rig.path("features"), devices[0]).unwrap().is_some());
    assert_eq!(named(rig.run(&format!("cordon {name}"))), devices);
    assert_eq!(named(rig.run(&format!("uncordon {name}"))), devices);
    let pick = rig.run(&format!("pick --size {} --free {name}", devices.len()));
    assert_contains(pick, &format!("pick:       {}\n", devices.join(",")));
    assert_contains(rig.run(&format!("forget {name}")), "-history.json");
}

#[test]
fn intels_card_goes_by_the_names_of_both_programs() {
    let rig = Rig::new();
    four_max_1100().iter().for_each(|gpu| gpu.plug(&rig.root()));
    snapshot(&rig, json!([]));
    let _plugin = rig.start("source: intel");
    for name in ["gpu1", "GPU1", "card4", "29:00.0", "gpu.intel.com/i915/card4"] {
        expect_to_name(&rig, name, &["card4"]);
    }
    for command in ["cordon gpu4", "forget gpu4", "pick --size 1 --free gpu4", "cordon card4-tile1"] {
        assert_contains(fails(rig.bare().args(command.split(' '))), " has ");
    }
}

#[test]
fn a_cards_name_stands_for_its_tiles_or_its_partitions() {
    let rig = Rig::new();
    four_max_1100().into_iter().for_each(|gpu| Gpu { tiles: 2, ..gpu }.plug(&rig.root()));
    snapshot(&rig, json!([]));
    let _plugin = rig.start("source: intel, unit: tile, name: a.b/tile");
    ["gpu1", "card4"].iter().for_each(|name| expect_to_name(&rig, name, &["card4-tile0", "card4-tile1"]));
    expect_to_name(&rig, "card4-tile1", &["card4-tile1"]);

    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nmig instances=1:3g.24gb,2:3g.24gb"));
    let _plugin = Process::start(rig.command("source: nvidia, partitions: single").envs(driver.env()));
    ["GPU-1", "2a:00.0"].iter().for_each(|name| expect_to_name(&rig, name, &["MIG-1-1-3g", "MIG-1-2-3g"]));
    expect_to_name(&rig, "MIG-1-2-3g", &["MIG-1-2-3g"]);
}
