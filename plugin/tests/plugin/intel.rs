use linkmap_tests::{
    assert_contains,
    intel::{Gpu, four_max_1100},
    process::Process,
    read, wait_until, write,
    xpum::pci_address,
};
use serde_json::{Value, json};

use crate::{Rig, check};

const I915: &str = "gpu.intel.com/i915";

pub fn snapshot(rig: &Rig, links: Value) {
    let devices: Vec<_> = (0..4)
        .map(|card| json!({"id": format!("gpu{card}"), "pci": pci_address(card).to_uppercase()}))
        .collect();
    write(
        rig.path("features/.linkmap/intel.json"),
        json!({"version": 1, "devices": devices, "links": links}).to_string(),
    );
}

fn rig_with(gpus: impl IntoIterator<Item = Gpu>) -> Rig {
    let rig = Rig::new();
    gpus.into_iter().for_each(|gpu| gpu.plug(&rig.root()));
    rig
}

#[test]
fn with_no_config_it_serves_intels_names_and_joins_links_by_pci_address() {
    let others =
        [Gpu { vendor: "0x1a03", ..Gpu::new(4, 0) }, Gpu { driver: "xe", numa: -1, ..Gpu::new(12, 2) }];
    let rig = rig_with(four_max_1100().into_iter().chain(others));
    rig.touch("/sys/class/drm/version /sys/class/drm/card0-VGA-1/status");
    let plugin = Process::start(&mut rig.bare());
    rig.kubelet.expect(I915, "card1-0 card10-0 card3-0 card4-0");
    rig.kubelet.expect("gpu.intel.com/xe", "card2-0");
    assert_eq!(rig.kubelet.names(), [I915, "gpu.intel.com/xe"]);
    rig.kubelet.expect_grant(
        I915,
        "card3-0",
        "rw:/dev/dri/card3 rw:/dev/dri/renderD157 mount-ro:/dev/dri/by-path",
    );
    assert_eq!(
        rig.kubelet.prefer(I915, "card3-0 card10-0 card1-0", "", 2),
        "card1-0 card10-0",
        "by closeness"
    );

    snapshot(&rig, json!([{"a": "gpu0", "b": "gpu1", "lanes": 4}, {"a": "gpu1", "b": "gpu2", "lanes": 24}]));
    wait_until(|| rig.kubelet.prefer(I915, "", "", 2) == "card10-0 card4-0");
    write(rig.path("features/.linkmap/intel.json"), "{");
    plugin.wait_for_log("the links stay as they were");
    assert_eq!(rig.kubelet.prefer(I915, "", "", 2), "card10-0 card4-0");
}

#[test]
fn cards_come_go_and_come_back() {
    let rig = rig_with([Gpu::new(0, 0)]);
    let _plugin = rig.start("source: intel");
    rig.kubelet.expect(I915, "card0-0");
    Gpu::new(1, 1).plug(&rig.root());
    std::fs::remove_file(rig.path("root/dev/dri/renderD160")).unwrap();
    rig.kubelet.expect(I915, "!card0-0 card1-0");
    rig.touch("/dev/dri/renderD160");
    rig.kubelet.expect(I915, "card0-0 card1-0");
}

#[test]
fn monitoring_opens_every_card_whatever_the_rule_does_with_them() {
    for (mode, name) in [("split", "gpu.intel.com/i915_monitoring"), ("single", "gpu.intel.com/monitoring")] {
        let rig = rig_with([Gpu::new(0, 0), Gpu { tiles: 2, ..Gpu::new(1, 1) }]);
        write(Gpu::new(0, 0).directory(&rig.root()).join("i915.mei-gscfi.1024/mei/mei1/dev"), "");
        rig.touch("/dev/mei1");
        let _plugin =
            rig.start(&format!("source: intel, monitoring: {mode}, model: Max 1550, share: {{replicas: 2}}"));
        rig.kubelet.expect(I915, "card1-0 card1-1");
        rig.kubelet.expect(name, "all");
        let nodes = "rw:/dev/dri/card0 rw:/dev/dri/card1 rw:/dev/dri/renderD159 rw:/dev/dri/renderD160";
        rig.kubelet.expect_grant(name, "all", &format!("{nodes} rw:/dev/mei1"));
    }
}

#[test]
fn by_path_decides_the_mounts_of_cards_and_tiles_and_never_those_of_monitoring() {
    let by_path = "mount-ro:/dev/dri/by-path/pci-0000:19:00.0";
    let nodes = "rw:/dev/dri/card0 rw:/dev/dri/renderD160";
    for (mode, mounts) in [
        ("single", &*format!("{by_path}-card {by_path}-render")),
        ("none", ""),
        ("all", "mount-ro:/dev/dri/by-path"),
    ] {
        let rig = rig_with([Gpu::new(0, 0)]);
        rig.checkpoint(&[]);
        rig.touch("/dev/dri/by-path/pci-0000:19:00.0-platform-x.0-card");
        let plugin = rig.start(&format!("source: intel, monitoring: split, by-path: {mode}"));
        rig.kubelet.expect_grant(I915, "card0-0", &format!("{nodes} {mounts}"));
        rig.kubelet.expect_grant("gpu.intel.com/i915_monitoring", "all", nodes);
        drop(plugin);

        let _plugin = rig.start(&format!("source: intel, unit: tile, name: a.b/tile, by-path: {mode}"));
        let mask = "ZE_AFFINITY_MASK=0 ZE_FLAT_DEVICE_HIERARCHY=FLAT";
        rig.kubelet.expect_grant("a.b/tile", "card0-tile0", &format!("{nodes} {mounts} {mask}"));
    }
}

#[test]
fn a_card_with_only_a_render_node_is_offered_and_no_missing_path_is_granted() {
    for mode in ["single", "all"] {
        let rig = Rig::new();
        [Gpu::new(0, 0), Gpu::new(1, 1)].iter().for_each(|gpu| gpu.write_sysfs(&rig.root()));
        rig.touch("/dev/dri/renderD160 /dev/dri/card1");
        let plugin = rig.start(&format!("source: intel, by-path: {mode}"));
        rig.kubelet.expect(I915, "card0-0");
        rig.kubelet.expect_grant(I915, "card0-0", "rw:/dev/dri/renderD160");
        assert_contains(plugin.log(), "card1 is skipped: /dev/dri/renderD159 is missing");
    }
}

#[test]
fn siblings_beat_any_link_and_the_mask_counts_the_containers_cards_in_pci_order() {
    for driver in ["i915", "xe"] {
        let rig = rig_with([(0, 2), (1, 4), (2, 0)].map(|(position, number)| Gpu {
            tiles: 2,
            driver,
            ..Gpu::new(position, number)
        }));
        snapshot(
            &rig,
            json!([{"a": "gpu1", "b": "gpu2", "lanes": 64, "tiles": [{"a": 1, "b": 0, "lanes": 64}]}]),
        );
        let (_plugin, tile) =
            (rig.start("source: intel, unit: tile, name: gpu.intel.com/tile"), "gpu.intel.com/tile");
        assert_eq!(rig.kubelet.prefer(tile, "", "card4-tile1", 2), "card4-tile0 card4-tile1");
        assert_eq!(
            rig.kubelet.prefer(tile, "card2-tile0 card4-tile1 card0-tile1 card0-tile0", "card4-tile1", 2),
            "card0-tile0 card4-tile1"
        );

        let grant = rig.kubelet.allocate(tile, "card0-tile0 card4-tile1").unwrap();
        assert_eq!(
            [&grant.envs["ZE_FLAT_DEVICE_HIERARCHY"], &grant.envs["ZE_AFFINITY_MASK"]],
            ["FLAT", "1,2"]
        );
        assert_eq!(rig.kubelet.allocate(tile, "card2-tile0 card2-tile1").unwrap().devices.len(), 2);
    }
}

#[test]
fn sriov_enables_functions_but_changes_no_count_in_use_unless_told_to() {
    let gpus = [Gpu::new(0, 0), Gpu::new(1, 1), Gpu::new(2, 2)];
    let rig = rig_with(gpus.clone());
    let count = |gpu: usize| gpus[gpu].directory(&rig.root()).join("sriov_numvfs");
    for (gpu, now) in [(0, "0"), (1, "1")] {
        write(count(gpu), now);
        write(count(gpu).with_file_name("sriov_totalvfs"), "63\n");
    }
    gpus[1].plug_function(&rig.root(), 0, 7);

    let plain = check(&mut rig.command("source: intel"));
    assert_contains(plain["skipped"].to_string(), "card1: it has VFs");
    assert_contains(plain["resources"].to_string(), "card7-0");
    assert_contains(
        check(&mut rig.command("source: intel, share: {sriov: 2}"))["warnings"].to_string(),
        "would make it 2",
    );
    assert_eq!(read(count(0)), "0");

    let plugin = rig.start("source: intel, share: {sriov: 2}");
    rig.kubelet.expect(I915, "card7-0");
    for warning in
        ["card1 keeps its 1 VFs", "card2 is skipped: it has no SR-IOV", "card0: only 0 of its 2 VFs"]
    {
        plugin.wait_for_log(warning);
    }
    assert_eq!([read(count(0)), read(count(1))], ["2", "1"]);
    gpus[0].plug_function(&rig.root(), 0, 5);
    gpus[0].plug_function(&rig.root(), 1, 6);
    rig.kubelet.expect(I915, "card5-0 card6-0 card7-0");
    assert_eq!(rig.kubelet.prefer(I915, "", "", 2), "card5-0 card7-0");
    rig.kubelet.expect_grant(
        I915,
        "card6-0",
        "rw:/dev/dri/card6 rw:/dev/dri/renderD154 mount-ro:/dev/dri/by-path",
    );

    drop(plugin);
    let _plugin = rig.start("source: intel, share: {sriov: 2, recreate-vfs: true}");
    wait_until(|| read(count(1)) == "2");
}

#[test]
fn with_no_config_it_leaves_a_resource_that_is_served_under_other_ids() {
    let rig = rig_with([Gpu::new(0, 1), Gpu { driver: "xe", ..Gpu::new(1, 2) }]);
    let checkpoint = |held: Value, registered: Value| {
        let entry = json!({"PodUID": "u", "ContainerName": "c", "ResourceName": I915, "DeviceIDs": {"0": held}, "AllocResp": ""});
        let data = json!({"PodDeviceEntries": [entry], "RegisteredDevices": {I915: registered}});
        write(
            rig.path("plugins/kubelet_internal_checkpoint"),
            json!({"Data": data, "Checksum": 1}).to_string(),
        );
    };
    checkpoint(json!([]), json!(["card1-0", "card1-1"]));
    assert_contains(check(&mut rig.bare())["warnings"].to_string(), "i915 is skipped");

    checkpoint(json!(["card1-7"]), json!([]));
    let plugin = Process::start(&mut rig.bare());
    rig.kubelet.expect("gpu.intel.com/xe", "card2-0");
    assert_contains(plugin.log(), "holds the id \"card1-7\"");
    assert_eq!(rig.kubelet.names(), ["gpu.intel.com/xe"]);
    assert_contains(check(&mut rig.command("source: intel"))["warnings"].to_string(), "double-booked");

    // A card that failed while the plugin was down is no other plugin's.
    checkpoint(json!(["card1-0"]), json!(["card1-0", "card10-0"]));
    rig.kubelet.expect(I915, "card1-0");
}

#[test]
fn a_tile_or_a_function_has_its_part_of_card_memory() {
    let gpu = Gpu { tiles: 2, driver: "xe", ..Gpu::new(0, 0) };
    let rig = rig_with([gpu.clone()]);
    let gib_of_each = |unit: &str| {
        let rule =
            format!("source: intel, name: a.b/c, unit: {unit}, share: {{memory: 1Gi, card-memory: 128Gi}}");
        let checked = check(&mut rig.command(&rule));
        let devices = checked["resources"][0]["devices"].as_array().unwrap().iter();
        devices.map(|device| device["ids"].as_array().unwrap().len()).collect::<Vec<_>>()
    };
    assert_eq!([gib_of_each("card"), gib_of_each("tile")], [vec![128], vec![64, 64]]);

    (0..2).for_each(|index| gpu.plug_function(&rig.root(), index, 5 + index));
    write(gpu.directory(&rig.root()).join("sriov_numvfs"), "2");
    assert_eq!([gib_of_each("card"), gib_of_each("tile")], [vec![64, 64], vec![32; 4]]);
}

#[test]
fn a_lost_card_outlives_a_restart_until_it_is_forgotten() {
    let rig = rig_with([Gpu::new(0, 0), Gpu::new(1, 1), Gpu::new(2, 2)]);
    let plugin = rig.start("source: intel");
    rig.kubelet.expect(I915, "card0-0 card1-0 card2-0");
    Gpu::new(1, 1).unplug(&rig.root());
    rig.kubelet.expect(I915, "card0-0 !card1-0 card2-0");
    drop(plugin);

    Gpu::new(2, 2).unplug(&rig.root());
    let _plugin = rig.start("source: intel");
    rig.kubelet.expect(I915, "card0-0 !card1-0 !card2-0");
    std::thread::scope(|scope| {
        for card in ["card1", "39:00.0"] {
            let rig = &rig;
            scope.spawn(move || rig.run(&format!("forget {card}")));
        }
    });
    rig.kubelet.expect(I915, "card0-0");
}

#[test]
fn the_last_reading_stays_when_its_file_is_deleted() {
    let rig = rig_with(four_max_1100());
    snapshot(&rig, json!([{"a": "gpu1", "b": "gpu2", "lanes": 24}]));
    let file = rig.path("features/.linkmap/intel.json");
    let mut reading = linkmap_tests::read_json(&file);
    reading["devices"][0]["degraded"] = true.into();
    write(&file, reading.to_string());
    let _plugin = rig.start("source: intel, links: require");
    rig.kubelet.wait_for_list(I915);

    std::fs::remove_file(&file).unwrap();
    // The new card shows that there has been a scan since.
    Gpu::new(5, 7).plug(&rig.root());
    wait_until(|| rig.kubelet.devices(I915).contains("card7"));
    rig.kubelet.allocate(I915, "card10-0 card4-0").unwrap();
    assert_contains(rig.run("status"), "xpumanager reports a bad port");
}
