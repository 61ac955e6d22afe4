//! Checks that a cordon keeps new pods from one physical thing, and changes nothing else.

use std::fs;

use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    http::{free_address, get},
    intel::{Gpu, four_max_1100},
    process::{Process, Signal, fails, succeeds},
    read, read_json, testdata, undated,
    vendor::{BRIDGED_PAIRS, Driver},
    wait_for, wait_for_text, wait_until, write,
};

use crate::{ACCEL, Rig, check, file_rule};

const I915: &str = "gpu.intel.com/i915";

fn stored(rig: &Rig) -> Vec<std::path::PathBuf> {
    fs::read_dir(rig.path("features/.linkmap/cordons")).unwrap().map(|file| file.unwrap().path()).collect()
}

#[test]
fn a_cordoned_card_goes_to_no_new_pod_and_is_no_fault() {
    let (rig, address) = (Rig::new(), free_address());
    let mut command = rig.command(&file_rule("share: {replicas: 2}"));
    let plugin = Process::start(command.args(["--listen", &address]));
    let all = "gpu0::0 gpu0::1 gpu1::0 gpu1::1 gpu2::0 gpu2::1 gpu3::0 gpu3::1";
    rig.kubelet.expect(ACCEL, all);

    assert_eq!(rig.run("cordon GPU2 --reason fan"), format!("gpu2 of {ACCEL} is cordoned\n"));
    rig.kubelet.expect(ACCEL, &all.replace("gpu2", "!gpu2"));
    assert_eq!(rig.kubelet.prefer(ACCEL, "", "", 2), "gpu0::0 gpu1::0");
    assert_contains(rig.kubelet.allocate(ACCEL, "gpu2::1").unwrap_err(), "is cordoned");
    for series in ["healthy\"} 3", "unhealthy\"} 0", "cordoned\"} 1"] {
        assert_contains(get(&address, "/metrics").1, &format!("health=\"{series}\n"));
    }
    assert_eq!(get(&address, "/readyz").0, 200);
    assert!(!plugin.log().contains("unhealthy"));
    assert_eq!(check(&mut command)["resources"][0]["devices"][2]["cordoned"], true);

    rig.run("cordon gpu2");
    let card = rig.cards()[2].take();
    assert_eq!([&card["health"], &card["cordon"]["reason"]], ["healthy", "fan"]);
    assert_eq!(card["shares"]["free"], 0);

    assert_contains(rig.run("uncordon gpu2"), "is uncordoned");
    rig.kubelet.expect(ACCEL, all);
    assert_contains(rig.run("uncordon gpu2"), "was not cordoned");
    for verb in ["cordon", "uncordon"] {
        assert_contains(
            fails(rig.bare().args([verb, "gpu9"])),
            "no card \"gpu9\"; it has gpu0, gpu1, gpu2, gpu3",
        );
    }
}

#[test]
fn it_leaves_free_mesh_size_and_the_managers_view() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    api.apply("nodes/n", serde_json::json!({}));
    rig.checkpoint(&[]);
    let rule = file_rule("assigned-by: linkmap, except: [0]");
    let _plugin = Process::start(rig.command(&rule).env("NODE_NAME", "n").envs(api.env()));
    wait_for_text(rig.path("features/linkmap-plugin.txt"), "free-mesh-size=2");
    rig.run("cordon gpu3");
    wait_for_text(rig.path("features/linkmap-plugin.txt"), "free-mesh-size=1");
    wait_for(
        || api.get("nodes/n")["metadata"]["annotations"]["linkmap/topology"].as_str().map(String::from),
        |text| {
            text.as_ref()
                .is_some_and(|text| text.contains(r#"{"healthy":false,"id":"gpu3","numa":1,"units":0}"#))
        },
    );
}

#[test]
fn it_follows_the_card_through_a_reboot_a_new_number_and_another_rule() {
    let (rig, gpus) = (Rig::new(), four_max_1100());
    gpus.iter().for_each(|gpu| gpu.plug(&rig.root()));
    let said = succeeds(rig.bare().args(["cordon", "card10", "--reason", "bad fan"]));
    assert_contains(said, "No running plugin answered");
    let (mut written, pinned) = (read_json(&stored(&rig)[0]), read_json(testdata("formats/cordon-v1.json")));
    written["cordon"]["since"] = pinned["cordon"]["since"].clone();
    assert_eq!(written, pinned);

    // The pinned file has no boot id, so it is what any earlier boot would have left.
    fs::remove_dir_all(rig.path("features")).unwrap();
    write(rig.path("features/.linkmap/cordons/any.json"), read(testdata("formats/cordon-v1.json")));
    [&gpus[2], &gpus[3]].iter().for_each(|gpu| gpu.unplug(&rig.root()));
    [Gpu { tiles: 2, ..Gpu::new(2, 1) }, Gpu::new(3, 10)].iter().for_each(|gpu| gpu.plug(&rig.root()));
    let plugin = rig.start("source: intel, monitoring: single");
    assert_eq!(rig.kubelet.wait_for_list(I915).devices[2].health, "Unhealthy");
    rig.kubelet.expect(I915, "!card1-0 card10-0 card3-0 card4-0");
    rig.kubelet.expect("gpu.intel.com/monitoring", "all");
    assert_contains(rig.run("uncordon card10"), "was not cordoned");

    rig.reload(&plugin, "{source: intel, name: a.b/tile, unit: tile, only: [2]}");
    rig.kubelet.expect("a.b/tile", "!card1-tile0 !card1-tile1");
    rig.run("uncordon card1-tile1");
    rig.kubelet.expect("a.b/tile", "!card1-tile0 card1-tile1");
    rig.run("uncordon 39:00.0");
    rig.run("cordon card1-tile1");
    rig.kubelet.expect("a.b/tile", "card1-tile0 !card1-tile1");
}

#[test]
fn a_card_that_has_vanished_can_be_cordoned_and_its_cordon_removed() {
    let (rig, gpus) = (Rig::new(), [Gpu::new(0, 0), Gpu::new(1, 1)]);
    gpus.iter().for_each(|gpu| gpu.plug(&rig.root()));
    let mut plugin = rig.start("source: intel");
    rig.kubelet.expect(I915, "card0-0 card1-0");
    gpus[1].unplug(&rig.root());
    rig.kubelet.expect(I915, "card0-0 !card1-0");
    rig.run("cordon card1");
    assert_eq!(undated(rig.cards()[1]["reason"].as_str().unwrap()), "it is gone");

    plugin.stop(Signal::KILL);
    rig.run("forget card1");
    assert_contains(
        rig.run("status"),
        "note: the card that was card1 at 0000:29:00.0 is not offered, and stays cordoned",
    );
    Gpu::new(2, 1).plug(&rig.root());
    assert_contains(rig.run("status"), "card1 is offered, since the cordon in");
    assert_contains(rig.run("uncordon card1"), "was not cordoned");
    assert_contains(rig.run("uncordon 29:00.0"), "removed the cordon of 29:00.0");
    assert_eq!(stored(&rig).len(), 0);
}

#[test]
fn a_drivers_card_is_cordoned_by_its_address_also_while_the_driver_hangs() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", BRIDGED_PAIRS));
    let _plugin = Process::start(rig.command("source: nvidia").envs(driver.env()));
    rig.kubelet.expect("nvidia.com/gpu", "GPU-0 GPU-1 GPU-2 GPU-3");
    driver.set("hang");
    rig.run("cordon 00000000:2A:00.0");
    rig.kubelet.expect("nvidia.com/gpu", "GPU-0 !GPU-1 GPU-2 GPU-3");
    assert_eq!(read_json(&stored(&rig)[0])["cordon"]["target"]["physical"]["card"]["uuid"], "GPU-1");
}

#[test]
fn every_share_of_an_mlu_is_cordoned() {
    let (rig, driver) = (Rig::new(), Driver::with("cndev", "", "ok\nok"));
    rig.touch("/dev/cambricon_dev0 /dev/cambricon_dev1");
    let _plugin = Process::start(rig.command("source: cambricon, share: {replicas: 2}").envs(driver.env()));
    rig.kubelet.wait_for_list("cambricon.com/mlu");
    rig.run("cordon MLU-u1");
    rig.kubelet.expect("cambricon.com/mlu", "MLU-u0-_-1 MLU-u0-_-2 !MLU-u1-_-1 !MLU-u1-_-2");
}

#[test]
fn a_device_of_smarters_config_is_cordoned_too() {
    let rig = Rig::new();
    rig.touch("/dev/video0");
    let _plugin = Process::start(&mut rig.configured("- {devicematch: ^video0$, nummaxdevices: 2}"));
    rig.kubelet.expect("smarter-devices/video0", "\0 \u{1}");
    rig.run("cordon video0");
    rig.kubelet.expect("smarter-devices/video0", "!\0 !\u{1}");
}

#[test]
fn an_id_that_two_resources_have_needs_its_resource() {
    let rig = Rig::new();
    fs::copy(rig.path("topology.json"), rig.path("other.json")).unwrap();
    let _plugin = rig.start(&format!("{}}}, {{source: file, file: other.json, name: a.b/c", file_rule("")));
    rig.kubelet.expect("a.b/c", "gpu0 gpu1 gpu2 gpu3");
    assert_contains(fails(rig.bare().args(["cordon", "gpu0"])), "example.com/accel/gpu0, a.b/c/gpu0");
    rig.run("cordon a.b/c/gpu0");
    rig.kubelet.expect("a.b/c", "!gpu0 gpu1 gpu2 gpu3");
    rig.kubelet.expect(ACCEL, "gpu0 gpu1 gpu2 gpu3");
}

#[test]
fn a_device_on_a_cordoned_card_is_not_uncordoned_alone() {
    let rig = Rig::new();
    Gpu::new(0, 0).plug(&rig.root());
    rig.edit_topology(|topology| topology["devices"][0]["pci"] = "0000:19:00.0".into());
    let _plugin = rig.start(&format!("{}}}, {{source: intel", file_rule("")));
    rig.kubelet.expect(I915, "card0-0");
    rig.run("cordon card0");
    assert_contains(fails(rig.bare().args(["uncordon", "gpu0"])), "part of gpu.intel.com/i915/card0");
    assert_eq!(read_json(&stored(&rig)[0])["cordon"]["id"], "card0");
}

#[test]
fn a_cordon_without_an_address_is_removed_by_its_id_even_if_that_is_anothers_now() {
    let rig = Rig::new();
    write(rig.path("features/.linkmap/cordons/any.json"), read(testdata("formats/cordon-v1-hardware.json")));
    rig.touch("/dev/ttyUSB0");
    let _plugin = rig.start(&format!("source: dev, match: ttyUSB, name: {ACCEL}"));
    rig.kubelet.expect(ACCEL, "ttyUSB0");
    assert_contains(rig.run("uncordon ttyUSB0"), "removed the cordon of ttyUSB0");
    assert_eq!(stored(&rig).len(), 0);
}

#[test]
fn a_damaged_file_ends_no_cordon_and_costs_no_other() {
    let rig = Rig::new();
    rig.touch("/dev/cam0 /dev/cam1 /dev/cam2");
    let rule = format!("source: dev, match: cam, name: {ACCEL}");
    let mut plugin = rig.start(&rule);
    rig.kubelet.expect(ACCEL, "cam0 cam1 cam2");
    rig.run("cordon cam0");
    let file = &stored(&rig)[0];
    let whole = read(file);
    write(file, &whole[..20]);
    wait_until(|| read(file) == whole);
    fs::remove_dir_all(rig.path("features/.linkmap")).unwrap();
    wait_until(|| read(file) == whole);
    plugin.stop(Signal::KILL);
    let lists = rig.kubelet.lists(ACCEL).len();
    let mut plugin = rig.start(&rule);
    wait_until(|| rig.kubelet.lists(ACCEL).len() > lists);
    assert_eq!(rig.kubelet.devices(ACCEL), "!cam0 cam1 cam2");

    // No program knows what a file held that was cut while none ran.
    plugin.stop(Signal::KILL);
    write(file, "{");
    let plugin = rig.start(&rule);
    plugin.wait_for_log("its cordon may not be in force");
    rig.kubelet.expect(ACCEL, "cam0 cam1 cam2");
    rig.run("cordon cam1");
    rig.kubelet.expect(ACCEL, "cam0 !cam1 cam2");
    assert_contains(rig.run("status"), "remove the file and cordon the card again");
    rig.run("cordon cam0");
    wait_until(|| !rig.run("status").contains("remove the file"));
    rig.kubelet.expect(ACCEL, "!cam0 !cam1 cam2");
}

#[test]
fn commands_for_one_card_can_run_at_once() {
    let rig = Rig::new();
    let _plugin = rig.start(&file_rule(""));
    rig.kubelet.wait_for_list(ACCEL);
    for (verb, listed, files) in [("cordon", "!gpu0", 1), ("uncordon", "gpu0", 0)].repeat(2) {
        let commands = [(); 6].map(|()| Process::start(rig.bare().args([verb, "gpu0"])));
        commands.into_iter().for_each(|mut command| assert!(command.wait().success(), "{}", command.log()));
        rig.kubelet.expect(ACCEL, &format!("{listed} gpu1 gpu2 gpu3"));
        assert_eq!(stored(&rig).len(), files);
    }
}

#[test]
fn a_device_that_keeps_coming_and_going_does_not_put_a_cordon_off() {
    let rig = Rig::new();
    rig.touch("/dev/cam0");
    let _plugin = rig.start(&format!("source: dev, match: cam, name: {ACCEL}"));
    rig.kubelet.expect(ACCEL, "cam0");
    std::thread::scope(|scope| {
        let command = scope.spawn(|| {
            wait_until(|| rig.kubelet.lists(ACCEL).len() > 3);
            rig.run("cordon cam0")
        });
        for number in (1..).take_while(|_| !command.is_finished()) {
            rig.touch(&format!("/dev/cam{number}"));
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
    assert_contains(rig.run("status"), "cam0  healthy, cordoned");
}
