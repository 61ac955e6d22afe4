//! Checks that what each source knows of switches, tiles and faults reaches the pick, `pick` and the manager.

use linkmap_tests::{
    amd::{Machine, address},
    api_server::ApiServer,
    assert_contains,
    intel::{Gpu, four_max_1100},
    process::{Process, succeeds},
    testdata,
    vendor::Driver,
    wait_for, wait_until, write,
    xpum::pci_address,
};
use serde_json::{Value, json};

use crate::Rig;

const GPU: &str = "nvidia.com/gpu";

/// Returns the devices and the width that `pick` gives on the running plugin's node.
fn pick(rig: &Rig, size: usize) -> String {
    let picked: Value = serde_json::from_str(&rig.run(&format!("pick --json --size {size}"))).unwrap();
    format!("{} {}", picked["devices"], picked["width"]).replace(['"', '[', ']'], "")
}

/// Waits until the node annotation has these values of a key, card by card.
#[track_caller]
fn expect_annotated(api: &ApiServer, key: &str, expected: Value) {
    let values = || {
        let text = api.get("nodes/n")["metadata"]["annotations"]["linkmap/topology"].take();
        let annotation: Value = serde_json::from_str(text.as_str()?).unwrap();
        Some(
            annotation["resources"][0]["cards"]
                .as_array()?
                .iter()
                .map(|card| card[key].clone())
                .collect::<Value>(),
        )
    };
    wait_for(values, |values| values.as_ref() == Some(&expected));
}

fn start_for_manager(rig: &Rig, rule: &str, driver: Option<&Driver>) -> (ApiServer, Process) {
    let api = ApiServer::start();
    api.apply("nodes/n", json!({}));
    let mut command = rig.command(&format!("{rule}, assigned-by: linkmap"));
    command.env("NODE_NAME", "n").envs(api.env()).envs(driver.iter().flat_map(|driver| driver.env()));
    let plugin = Process::start(&mut command);
    (api, plugin)
}

#[test]
fn on_nvidias_switch_lanes_count_once_and_each_kind_of_fault_steers_a_pick() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", &"ok s s s\n".repeat(4)));
    let (api, _plugin) = start_for_manager(&rig, "source: nvidia", Some(&driver));
    expect_annotated(&api, "switched", json!([true, true, true, true]));
    assert_eq!(pick(&rig, 3), "GPU-0,GPU-1,GPU-2 3");

    driver.set("ecc s s s\nok s s s\nok s s s\nok s s s");
    expect_annotated(&api, "degraded", json!([true, null, null, null]));
    assert_eq!([3, 1].map(|size| rig.kubelet.prefer(GPU, "", "", size)), ["GPU-1 GPU-2 GPU-3", "GPU-1"]);
    assert_eq!(pick(&rig, 3), "GPU-1,GPU-2,GPU-3 3");

    // Width comes before a sound card, and a pod of one card needs no links.
    driver.set("ecc s s s\nok s s s\nok s s -\nok s s s");
    expect_annotated(&api, "link_fault_only", json!([null, null, true, null]));
    assert_eq!([3, 1].map(|size| rig.kubelet.prefer(GPU, "", "", size)), ["GPU-0 GPU-1 GPU-3", "GPU-2"]);
    assert_eq!([pick(&rig, 1), pick(&rig, 4)], ["GPU-2 0", "GPU-0,GPU-1,GPU-2,GPU-3 2"]);
}

#[test]
fn direct_nvlinks_count_for_each_peer() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok 1 2 3\nok 0 2 3\nok 0 1 3\nok 0 1 2"));
    let _plugin = Process::start(rig.command("source: nvidia").envs(driver.env()));
    rig.kubelet.wait_for_list(GPU);
    assert_eq!([pick(&rig, 2), pick(&rig, 4)], ["GPU-0,GPU-1 1", "GPU-0,GPU-1,GPU-2,GPU-3 3"]);
}

#[test]
fn amds_card_with_errors_is_passed_over_whole_or_partitioned() {
    for (mode, size) in [("SPX", 3), ("DPX", 2)] {
        let rig = Rig::new();
        let machine = Machine::mi300x(&rig.root(), &[mode; 4]);
        write(machine.file(0, "ras/umc_err_count"), "ue: 1\nce: 0\n");
        let _plugin = rig.start("source: amd");
        let picked = rig.kubelet.prefer("amd.com/gpu", "", "", size);
        assert!(picked.contains(&address(1)) && !picked.contains(&address(0)), "{picked}");
    }
}

#[test]
fn intels_tiles_come_as_whole_cards_unless_their_number_is_odd() {
    let rig = Rig::new();
    (0..4).for_each(|at| Gpu { tiles: 2, ..Gpu::new(at, at) }.plug(&rig.root()));
    let devices = (0..4).map(|card| json!({"id": card.to_string(), "pci": pci_address(card)}));
    let planes = [0, 1].map(|tile| json!({"a": tile, "b": tile, "lanes": 4}));
    let link = |a: u32, b: u32| json!({"a": a.to_string(), "b": b.to_string(), "lanes": 8, "tiles": planes});
    let links: Value = (0..4).flat_map(|b| (0..b).map(move |a| (a, b))).map(|(a, b)| link(a, b)).collect();
    let snapshot = json!({"version": 1, "devices": devices.collect::<Value>(), "links": links});
    write(rig.path("features/.linkmap/intel.json"), snapshot.to_string());

    let (api, _plugin) = start_for_manager(&rig, "source: intel, unit: tile, name: a.b/tile", None);
    expect_annotated(&api, "tile_of", (0..8).map(|tile| format!("card{}", tile / 2)).collect());
    let [four, three] =
        ["card0-tile0 card0-tile1 card1-tile0 card1-tile1", "card0-tile0 card1-tile0 card2-tile0"];
    assert_eq!([4, 3].map(|size| rig.kubelet.prefer("a.b/tile", "", "", size)), [four, three]);
    assert_eq!([pick(&rig, 4), pick(&rig, 3)], [four, three].map(|tiles| tiles.replace(' ', ",") + " 8"));
}

#[test]
fn intels_card_with_a_bad_port_stays_first_for_one_card_also_after_a_restart_without_a_reading() {
    let mut from_exporter = Rig::new().bare();
    from_exporter.args(["pick", "--size=1", "--from"]).arg(testdata("xpum/max1100-x4-failed-port.prom"));
    assert_contains(succeeds(&mut from_exporter), "pick:       gpu0\n");

    for (link_fault_only, single) in [(true, "card4-0"), (false, "card3-0")] {
        let rig = Rig::new();
        four_max_1100().iter().for_each(|gpu| gpu.plug(&rig.root()));
        let card = |card| json!({"id": format!("gpu{card}"), "pci": pci_address(card), "degraded": card == 1, "link_fault_only": link_fault_only});
        let snapshot = rig.path("features/.linkmap/intel.json");
        write(&snapshot, json!({"version": 1, "devices": (0..4).map(card).collect::<Value>()}).to_string());
        for start in 1..=2 {
            let _plugin = rig.start("source: intel");
            wait_until(|| rig.kubelet.lists("gpu.intel.com/i915").len() >= start);
            assert_eq!(rig.kubelet.prefer("gpu.intel.com/i915", "card3-0 card4-0", "", 1), single);
            drop(std::fs::remove_file(&snapshot));
        }
    }
}
