//! Checks the keys `only` and `except` for each source.

use std::process::Command;

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    intel::{Gpu, four_max_1100},
    process::{Process, fails},
    vendor::Driver,
    write,
};

use crate::{Rig, check, file_rule};

const I915: &str = "gpu.intel.com/i915";

/// Lists the last few characters of each device's id, with a `;` between resources.
fn offered(command: &mut Command) -> String {
    let checked = check(command);
    let ids = |resource: &serde_json::Value| {
        let ids = resource["devices"].as_array().unwrap().iter().map(|device| device["id"].as_str().unwrap());
        ids.map(|id| &id[id.len().saturating_sub(7)..]).join(" ")
    };
    checked["resources"].as_array().unwrap().iter().map(ids).join("; ")
}

#[test]
fn two_rules_split_equal_cards_and_a_card_in_both_is_refused() {
    let rig = Rig::new();
    four_max_1100().iter().for_each(|gpu| gpu.plug(&rig.root()));
    let config = |except| {
        rig.configured(&format!(
            "resources:\n- {{source: intel, name: a.b/shared, only: [3], share: {{replicas: 2}}}}\n\
             - source: intel\n  except:\n  - {except}\n"
        ))
    };
    assert_eq!(offered(&mut config("0000:49:00.0")), "card1; card3 card4 card10");
    assert_contains(fails(config("0").arg("check")), "the card at 0000:49:00.0 would be offered twice");

    let checked = check(&mut rig.command("source: intel, only: [0, 4, card4]"));
    assert_contains(checked["skipped"].to_string(), "card4: `only` or `except` leaves it out");
    for entry in ["4", "card4"] {
        assert_contains(
            checked["warnings"].to_string(),
            &format!("\\\"{entry}\\\" of `only` matches no card"),
        );
    }
}

#[test]
fn an_intel_card_keeps_its_number_when_another_is_unusable_or_lost_or_has_functions() {
    let (rig, gpus) = (Rig::new(), four_max_1100());
    gpus.iter().for_each(|gpu| gpu.plug(&rig.root()));
    gpus[1].plug_function(&rig.root(), 0, 7);
    gpus[1].plug_function(&rig.root(), 1, 8);
    rig.unplug("dri/renderD157");
    assert_eq!(offered(&mut rig.command("source: intel, only: [1, 2], except: ['29:00.2']")), "card7 card10");

    rig.touch("/dev/dri/renderD157");
    let plugin = rig.start("source: intel");
    rig.kubelet.expect(I915, "card1-0 card10-0 card3-0 card7-0 card8-0");
    gpus[0].unplug(&rig.root());
    rig.kubelet.expect(I915, "card1-0 card10-0 !card3-0 card7-0 card8-0");
    drop(plugin);
    assert_eq!(offered(&mut rig.command("source: intel, only: [0, 2]")), "card10 card3");
}

#[test]
fn a_function_that_is_being_removed_takes_no_number() {
    let (rig, gpus) = (Rig::new(), four_max_1100());
    gpus.iter().for_each(|gpu| gpu.plug(&rig.root()));
    gpus[0].plug_function(&rig.root(), 0, 7);
    let directory = gpus[0].directory(&rig.root());
    write(directory.join("sriov_totalvfs"), "4");
    std::fs::remove_file(directory.join("virtfn0/physfn")).unwrap();
    std::fs::remove_file(directory.join("virtfn0")).unwrap();
    assert_eq!(offered(&mut rig.command("source: intel, only: [2]")), "card10");
}

#[test]
fn a_card_that_is_left_out_gets_no_functions() {
    let (rig, gpus) = (Rig::new(), [Gpu::new(0, 0), Gpu::new(1, 1)]);
    for gpu in &gpus {
        gpu.plug(&rig.root());
        write(gpu.directory(&rig.root()).join("sriov_totalvfs"), "4");
        write(gpu.directory(&rig.root()).join("sriov_numvfs"), "0");
    }
    rig.start("source: intel, except: [0], share: {sriov: 2}").wait_for_log("enabled 2 VFs on card1");
    assert_eq!(linkmap_tests::read(gpus[0].directory(&rig.root()).join("sriov_numvfs")), "0");
}

#[test]
fn a_drivers_card_keeps_its_number_beside_cards_that_are_skipped_or_have_never_answered() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "mig\nlost\ndisplay\nok\nok\nok"));
    let nvidia = |keys: &str| offered(rig.command(&format!("source: nvidia, {keys}")).envs(driver.env()));
    assert_eq!(nvidia("only: [3, gpu-5]"), "GPU-3 GPU-5");
    assert_eq!(nvidia("except: ['0000:5a:00.0']"), "GPU-3 GPU-5");

    driver.install("cndev", "");
    driver.set("lost\nok\nok");
    let kept = offered(rig.command("source: cambricon, except: [1]").envs(driver.env()));
    assert!(kept.ends_with('2') && !kept.contains(' '), "{kept}");
}

#[test]
fn a_files_devices_and_nodes_go_by_id_or_by_number() {
    let rig = Rig::new();
    assert_eq!(offered(&mut rig.command(&file_rule("except: [0, gpu2]"))), "gpu1 gpu3");
    assert_eq!(offered(&mut rig.command(&file_rule("only: [1], api: dra"))), "gpu1");

    rig.touch("/dev/accel2 /dev/accel9 /dev/accel10");
    rig.link("accel-a", "accel9");
    let dev =
        |keys: &str| offered(&mut rig.command(&format!("source: dev, name: a.b/c, match: accel, {keys}")));
    assert_eq!(dev("only: [0, accel9]"), "accel2 accel9");
    assert_eq!(dev("except: [accel-a]"), "accel10 accel2");
}

#[test]
fn a_node_that_goes_moves_no_other_to_its_number() {
    let rig = Rig::new();
    rig.touch("/dev/accel0 /dev/accel1 /dev/accel2");
    let rule = "source: dev, name: a.b/c, match: accel, except: [1]";
    let _plugin = rig.start(rule);
    rig.kubelet.expect("a.b/c", "accel0 accel2");
    rig.unplug("accel0");
    rig.kubelet.expect("a.b/c", "!accel0 accel2");
    assert_eq!(offered(&mut rig.command(rule)), "accel2");
}

#[test]
fn a_card_keeps_its_number_when_it_falls_silent_beside_another_and_after_a_forget() {
    let (rig, driver) = (Rig::new(), Driver::with("cndev", "", "ok\nlost\nok\nok"));
    rig.touch("/dev/cambricon_dev2 /dev/cambricon_dev3");
    let _plugin = Process::start(rig.command("source: cambricon, only: [2, 3]").envs(driver.env()));
    let list = || rig.kubelet.devices("cambricon.com/mlu");
    let before = linkmap_tests::wait_for(list, |ids| !ids.is_empty());
    driver.set("ok\nlost\nlost\nok");
    rig.kubelet.expect("cambricon.com/mlu", &format!("!{before}"));

    let driver = Driver::with("nvml", "", "ok\nok\nok");
    let plugin = Process::start(rig.command("source: nvidia").envs(driver.env()));
    rig.kubelet.wait_for_list("nvidia.com/gpu");
    drop(plugin);
    rig.run("forget GPU-0");
    assert_contains(linkmap_tests::read(rig.path("features/.linkmap/nvidia-order.json")), "0000:1a:00.0");
}

#[test]
fn the_first_version_of_the_stored_order_still_opens_and_counts_for_one_boot() {
    let (rig, pinned) = (Rig::new(), linkmap_tests::read(linkmap_tests::testdata("formats/order-v1.json")));
    [Gpu::new(1, 1), Gpu::new(2, 2)].iter().for_each(|gpu| gpu.plug(&rig.root()));
    for (boot, kept) in
        [(linkmap_tests::read("/proc/sys/kernel/random/boot_id").trim(), "card1"), ("earlier", "card2")]
    {
        write(rig.path("features/.linkmap/intel-order.json"), pinned.replace("BOOT", boot));
        assert_eq!(offered(&mut rig.command("source: intel, only: [1]")), kept);
    }
}
