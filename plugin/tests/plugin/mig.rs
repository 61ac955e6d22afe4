//! NVIDIA's MIG instances, and layouts that change under their holders.

use std::process::Command;

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    http::{free_address, get},
    process::{Process, fails},
    vendor::Driver,
    wait_for, write,
};

use crate::{Rig, check, holders::hold};

const GPU: &str = "nvidia.com/gpu";
const SMALL: &str = "nvidia.com/mig-1g.6gb";
const LARGE: &str = "nvidia.com/mig-3g.24gb";

fn command(rig: &Rig, driver: &Driver, keys: &str) -> Command {
    let mut command = rig.command(&format!("source: nvidia, {keys}"));
    command.envs(driver.env());
    command
}

#[test]
fn mixed_offers_each_profile_under_nvidias_name_with_its_own_nodes() {
    for variant in ["", "old"] {
        let cards = "mig instances=1:3g.24gb,9:1g.6gb,10:1g.6gb+me,3:1c.2g.12gb\nok\nmig";
        let (rig, driver) = (Rig::new(), Driver::with("nvml", variant, cards));
        rig.touch("/dev/nvidiactl /dev/nvidia7 /dev/nvidia6 /dev/nvidia-caps/nvidia-cap12 /dev/nvidia-caps/nvidia-cap13");
        let table = "config 1\ngpu0/gi1/access 3\ngpu7/gi1/access 12\ngpu7/gi1/ci0/access 13\n";
        write(rig.path("root/proc/driver/nvidia-caps/mig-minors"), table);
        let checked = check(&mut command(&rig, &driver, "partitions: mixed"));
        let warnings = checked["warnings"].as_array().unwrap();
        assert_eq!(warnings.len(), 2, "{warnings:?}");
        assert_contains(warnings[0].to_string(), "MIG-0-3-2g is skipped");
        assert_contains(warnings[1].to_string(), "GPU-2 is set up for partitions, and none is known");

        let _plugin = Process::start(&mut command(&rig, &driver, "partitions: mixed, cdi: true"));
        for (resource, id) in [
            (GPU, "GPU-1"),
            (LARGE, "MIG-0-1-3g"),
            (SMALL, "MIG-0-9-1g"),
            ("nvidia.com/mig-1g.6gb.me", "MIG-0-10-1g"),
        ] {
            rig.kubelet.expect(resource, id);
        }
        rig.kubelet.expect_grant(
            LARGE,
            "MIG-0-1-3g",
            "NVIDIA_VISIBLE_DEVICES=MIG-0-1-3g cdi:nvidia.com/gpu=MIG-0-1-3g rw:/dev/nvidiactl rw:/dev/nvidia7 \
             rw:/dev/nvidia-caps/nvidia-cap12 rw:/dev/nvidia-caps/nvidia-cap13",
        );
    }
}

#[test]
fn single_keeps_a_request_on_few_cards_and_replicas_work_on_instances() {
    let cards = "mig s instances=7:1g.6gb,8:1g.6gb,9:1g.6gb\nmig s instances=7:1g.6gb,8:1g.6gb,9:1g.6gb";
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", cards));
    let checked = check(&mut command(&rig, &driver, "partitions: single"));
    assert_eq!(
        (checked["warnings"].to_string(), &checked["resources"][0]["links"]),
        ("[]".into(), &0.into())
    );
    let plugin = Process::start(&mut command(&rig, &driver, "partitions: single"));
    let free = "MIG-0-7-1g MIG-0-8-1g MIG-0-9-1g MIG-1-8-1g MIG-1-9-1g";
    assert_eq!(rig.kubelet.prefer(GPU, free, "", 1), "MIG-1-8-1g");
    assert_eq!(rig.kubelet.prefer(GPU, free, "", 3), "MIG-0-7-1g MIG-0-8-1g MIG-0-9-1g");
    let replay = rig.run(&format!("pick --size 2 --free {}", free.replace(' ', ",")));
    assert_contains(replay, "MIG-1-8-1g,MIG-1-9-1g\n");

    rig.reload(&plugin, "{source: nvidia, partitions: single, only: [1], share: {replicas: 2}}");
    rig.kubelet.expect(GPU, &(7..10).map(|id| format!("MIG-1-{id}-1g::0 MIG-1-{id}-1g::1")).join(" "));
    rig.kubelet.expect_grant(GPU, "MIG-1-8-1g::1", "NVIDIA_VISIBLE_DEVICES=MIG-1-8-1g");

    driver.set(&cards.replacen(",9:1g.6gb", "", 1));
    rig.reload(&plugin, "{source: nvidia, partitions: single, share: {replicas: 2, policy: pack}}");
    wait_for(|| rig.kubelet.wait_for_list(GPU).devices.len(), |count| *count == 10);
    assert!(!rig.kubelet.prefer(GPU, "", "", 5).contains("MIG-0"));
}

#[test]
fn a_card_and_its_instances_never_have_two_holders_when_the_layout_changes() {
    for (strategy, large, small) in [("single", GPU, GPU), ("mixed", LARGE, SMALL)] {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok"));
        let start = || Process::start(&mut command(&rig, &driver, &format!("partitions: {strategy}")));
        let plugin = start();
        hold(&rig, GPU, "GPU-0");
        driver.set("mig instances=1:3g.24gb,2:3g.24gb");
        plugin.wait_for_log("whose card has since been partitioned in another way");
        assert!(rig.kubelet.allocate(large, "MIG-0-2-3g").is_err());
        rig.checkpoint(&[]);
        rig.kubelet.expect(large, "MIG-0-1-3g MIG-0-2-3g");

        // The instance that is held stays, and the other is cut up.
        hold(&rig, large, "MIG-0-1-3g");
        driver.set("mig instances=1:3g.24gb,9:1g.6gb");
        rig.kubelet.expect(small, if small == large { "MIG-0-1-3g MIG-0-9-1g" } else { "MIG-0-9-1g" });
        assert!(rig.cards().as_array().unwrap().iter().all(|card| card["health"] == "healthy"));

        // A restart forgets no holder.
        drop(plugin);
        driver.set("ok");
        let _plugin = start();
        wait_for(
            || rig.kubelet.allocate(GPU, "GPU-0").unwrap_err(),
            |cause| cause.contains("holds the id \"MIG-0-1-3g\""),
        );
        rig.checkpoint(&[]);
        wait_for(|| rig.kubelet.allocate(GPU, "GPU-0"), Result::is_ok).unwrap();
    }
}

#[test]
fn an_instances_fault_is_its_own_and_a_cards_reaches_all_its_instances() {
    let cards = "mig instances=1:3g.24gb,2:3g.24gb\nmig instances=1:3g.24gb,2:3g.24gb";
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", cards));
    let start = || Process::start(&mut command(&rig, &driver, "partitions: mixed"));
    let plugin = start();
    rig.kubelet.expect(LARGE, "MIG-0-1-3g MIG-0-2-3g MIG-1-1-3g MIG-1-2-3g");
    driver.xid(0, "48 2");
    rig.kubelet.expect(LARGE, "MIG-0-1-3g !MIG-0-2-3g MIG-1-1-3g MIG-1-2-3g");
    driver.xid(1, 48);
    let faulty = "MIG-0-1-3g !MIG-0-2-3g !MIG-1-1-3g !MIG-1-2-3g";
    rig.kubelet.expect(LARGE, faulty);

    // Neither a restart nor a failed query changes that.
    drop(plugin);
    driver.set(&cards.replacen("mig", "mig-flaky", 1));
    let (lists, plugin) = (rig.kubelet.lists(LARGE).len(), start());
    plugin.wait_for_log("GPU-0: cannot list its MIG instances");
    wait_for(|| rig.kubelet.lists(LARGE).len(), |now| *now > lists);
    assert_eq!(rig.kubelet.devices(LARGE), faulty);

    driver.set(cards);
    rig.reload(&plugin, "{source: nvidia, partitions: mixed, recover-after-seconds: 0}");
    rig.kubelet.expect(LARGE, &faulty.replace('!', ""));
}

#[test]
fn a_missing_right_is_an_error_that_names_it_and_costs_only_that_card() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "mig-denied instances=1:3g.24gb\nok"));
    assert_contains(fails(command(&rig, &driver, "partitions: mixed").arg("check")), "SYS_ADMIN");
    for needs_none in ["partitions: skip", "partitions: mixed, except: [0]"] {
        assert_eq!(check(&mut command(&rig, &driver, needs_none))["errors"].to_string(), "[]");
    }
    let address = free_address();
    let _plugin = Process::start(command(&rig, &driver, "partitions: mixed").args(["--listen", &address]));
    rig.kubelet.expect(GPU, "GPU-1");
    wait_for(
        || get(&address, "/readyz"),
        |page| page.0 == 503 && page.1.contains("NVIDIA_MIG_MONITOR_DEVICES"),
    );
}

#[test]
fn a_cards_cordon_outlasts_its_layout_and_an_instances_covers_only_that() {
    let cards = "mig instances=1:3g.24gb,2:3g.24gb\nmig instances=1:3g.24gb\nmig instances=1:3g.24gb";
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", cards));
    let _plugin = Process::start(&mut command(&rig, &driver, "partitions: single"));
    rig.kubelet.wait_for_list(GPU);
    for name in ["MIG-0-2-3g", "gpu-1", "0000:3a:00.0"] {
        rig.run(&format!("cordon {name}"));
    }
    driver.set("mig instances=1:3g.24gb,2:3g.24gb\nok\nmig instances=9:1g.6gb");
    rig.kubelet.expect(GPU, "!GPU-1 MIG-0-1-3g !MIG-0-2-3g !MIG-2-9-1g");
    assert_contains(rig.run("status"), "MIG-2-9-1g  partition of GPU-2  0000:3a:00.0  healthy, cordoned");
    rig.run("uncordon GPU-2");
    rig.kubelet.expect(GPU, "!GPU-1 MIG-0-1-3g !MIG-0-2-3g MIG-2-9-1g");
}

#[test]
fn a_lost_cards_instances_stay_listed_when_another_card_appears() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "mig instances=1:3g.24gb\nok\nlost"));
    let _plugin = Process::start(&mut command(&rig, &driver, "partitions: single"));
    rig.kubelet.expect(GPU, "GPU-1 MIG-0-1-3g");
    driver.set("lost\nok\nlost");
    rig.kubelet.expect(GPU, "GPU-1 !MIG-0-1-3g");
    driver.set("lost\nok\nok");
    rig.kubelet.expect(GPU, "GPU-1 GPU-2 !MIG-0-1-3g");
}

#[test]
fn a_stated_card_memory_counts_and_each_instance_has_its_fraction_of_it() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nmig instances=1:3g.24gb,9:1g.6gb"));
    for (stated, units, is_overbooked) in [
        ("", [48, 23, 5], false),
        ("card-memory: 96Gi", [96, 47, 11], true),
        ("card-memory: 24Gi", [24, 11, 2], false),
    ] {
        let checked = check(&mut command(
            &rig,
            &driver,
            &format!("partitions: single, share: {{memory: 1Gi, {stated}}}"),
        ));
        let devices = checked["resources"][0]["devices"].as_array().unwrap();
        assert_eq!(devices.iter().map(|device| device["ids"].as_array().unwrap().len()).collect_vec(), units);
        assert_eq!(
            checked["warnings"].to_string().contains("gives GPU-0 98304 MiB, and it has 49152"),
            is_overbooked
        );
    }
}

#[test]
fn a_new_instance_is_withheld_until_a_cdi_spec_of_its_kind_names_it() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "mig instances=1:3g.24gb"));
    let spec =
        |kind: &str, name: &str| format!("---\nkind: {kind}\ndevices:\n  - name: 0\n  - name: {name}\n");
    write(rig.path("cdi/other.yaml"), spec("example.com/nic", "MIG-0-2-3g"));
    write(rig.path("cdi/broken.json"), "{");
    let plugin = Process::start(&mut command(&rig, &driver, "partitions: single, cdi-kind: nvidia.com/gpu"));
    rig.kubelet.expect(GPU, "MIG-0-1-3g");

    write(rig.path("cdi/nvidia.yaml"), spec(GPU, "MIG-0-1-3g"));
    driver.set("mig instances=1:3g.24gb,2:3g.24gb");
    rig.kubelet.expect(GPU, "MIG-0-1-3g !MIG-0-2-3g");
    plugin.wait_for_log("no CDI spec has nvidia.com/gpu=MIG-0-2-3g");
    write(
        rig.path("root/etc/cdi/nvidia.json"),
        r#"{"kind": "nvidia.com/gpu", "devices": [{"name": "MIG-0-2-3g"}]}"#,
    );
    rig.kubelet.expect(GPU, "MIG-0-1-3g MIG-0-2-3g");
}
