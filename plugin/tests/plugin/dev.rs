use std::os::unix::fs::symlink;

use itertools::Itertools;
use linkmap_tests::{assert_contains, process::Process, read, sample_sets};
use serde_json::Value;

use crate::{Rig, check, faults};

const SERIAL: &str = "example.com/serial";

fn counts(checked: &Value) -> String {
    let count = |resource: &Value| {
        let name = resource["name"].as_str().unwrap().strip_prefix("smarter-devices/").unwrap();
        format!("{name}:{}", resource["devices"][0]["ids"].as_array().unwrap().len())
    };
    checked["resources"].as_array().unwrap().iter().map(count).sorted().join(" ")
}

#[test]
fn smarters_configs_give_its_resources() {
    let rig = Rig::new();
    rig.touch("/dev/snd/controlC0 /dev/gpiomem /dev/gpiochip0 /dev/i2c-1 /dev/rtc0 /dev/video10 /dev/vcsm-cma /dev/ttyUSB0 /dev/ttyS0");
    rig.touch("/dev/fuse /dev/cpu/0/msr /dev/mem /dev/vsock /dev/nitro_enclaves /dev/net/tun /dev/null /sys/devices/gpu.0/x /sys/devices/vgpu.1/x");
    symlink("ttyUSB0", rig.path("root/dev/ttyUSB-Conbee.2")).unwrap();
    let board = |gpu| {
        format!(
            "gpiochip0:20 gpiomem:40 i2c-1:1 {gpu}rtc0:20 snd:20 ttyS0:1 ttyUSB0:1 vcsm-cma:20 video10:20"
        )
    };
    for file in
        sample_sets("vendors/smarter").into_iter().flat_map(|set| std::fs::read_dir(set).unwrap().flatten())
    {
        let expected = match file.file_name().to_str().unwrap() {
            "board.yaml" => "net_tun:300 nvidia-gpu0:2 snd:20 ttyUSB0:1".into(),
            "stock.yaml" => board("nvidia-gpu0:10 "),
            "stock-xavier.yaml" => board("nvidia-gpu0:20 "),
            "stock-rpi.yaml" => board(""),
            "stock-nitro.yaml" => "nitro_enclaves:1 rtc0:20 ttyS0:1 ttyUSB0:1 vsock:1".into(),
            "user-k8s-at-home.yaml" => "ttyUSB-Conbee_2:1 ttyUSB0:1".into(),
            "user-skypilot.yaml" => "fuse:1000".into(),
            "user-xpumanager.yaml" => "cpu:10 mem:10".into(),
            other => panic!("no expectation for {other}"),
        };
        assert_eq!(counts(&check(&mut rig.configured(&read(file.path())))), expected, "{file:?}");
    }
}

#[test]
fn smarters_ids_flags_and_grants_are_kept_and_new_resources_appear() {
    let rig = Rig::new();
    rig.touch("/dev/snd/timer /dev/nvidiactl /sys/devices/gpu.0/x");
    let config = read(&sample_sets("vendors/smarter/board.yaml")[0]);
    let _plugin =
        Process::start(rig.configured(&config).args(["-logtostderr=true", "-v=0", "-pass-device-specs"]));
    rig.kubelet.expect("smarter-devices/nvidia-gpu0", "\0 \u{1}");
    rig.kubelet.expect_grant(
        "smarter-devices/nvidia-gpu0",
        "\0",
        "NVIDIA_VISIBLE_DEVICES=0 rw:/dev/nvidiactl",
    );
    rig.kubelet.expect_grant("smarter-devices/snd", "\0 \u{13}", "rw:/dev/snd");

    rig.touch("/dev/net/tun");
    assert_eq!(rig.kubelet.wait_for_list("smarter-devices/net_tun").devices[299].id, "\u{12b}");
    rig.touch("/dev/ttyACM0");
    rig.kubelet.expect("smarter-devices/ttyACM0", "\0");
    std::fs::remove_file(rig.path("root/dev/ttyACM0")).unwrap();
    rig.kubelet.expect("smarter-devices/ttyACM0", "!\0");
}

#[test]
fn a_bad_entry_is_named_and_the_others_are_served() {
    let (rig, long) = (Rig::new(), "x".repeat(64));
    rig.touch(&format!("/dev/a/b /dev/a.b /dev/{long} /dev/fuse /dev/kvm /dev/mem"));
    let config = "- {devicematch: ^a.b$, nummaxdevices: 1}\n- {devicematch: xxx, nummaxdevices: 1}\n\
                  - {devicematch: kvm, numMaxDevices: 1}\n- {devicematch: mem}\n- {deviceMatch: null, nummaxdevices: 1}\n\
                  - {devicematch: fuse, nummaxdevices: 2}\n- {devicematch: ^fu, nummaxdevices: 3}\n\
                  - {devicematch: typo, nummaxdevices: 1}\n- {devicematch: (, nummaxdevices: 1}";
    let checked = check(&mut rig.configured(config));
    assert_eq!(counts(&checked), "a_b:1 fuse:2");
    let warnings =
        checked["warnings"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).join("\n");
    for part in [
        "collides with that of a.b",
        &long,
        "numMaxDevices",
        "(\"mem\") is skipped: it has no nummaxdevices",
        "deviceMatch",
        "an earlier entry",
        "\"typo\" matches nothing",
        "invalid regex",
    ] {
        assert_contains(&warnings, part);
    }
}

#[test]
fn a_pool_offers_each_node_once_and_the_walk_stays_in_bounds() {
    let rig = Rig::new();
    rig.touch("/dev/ttyUSB0 /dev/ttyUSB1 /dev/shm/ttyUSB7 /dev/pts/ttyUSB7 /dev/fd/ttyUSB7 /outside/ttyUSB7 /dev/serial/x");
    for (name, target) in [
        ("serial/ttyUSB-alias", "../ttyUSB0"),
        ("serial/loop", ".."),
        ("self", "self"),
        ("out", "../outside"),
        ("mem", "shm"),
        ("ttyUSB-broken", "gone"),
    ] {
        symlink(target, rig.path("root/dev").join(name)).unwrap();
    }
    // Opening this would block for ever.
    linkmap_tests::process::succeeds(std::process::Command::new("mkfifo").arg(rig.path("root/dev/ttyUSB2")));
    let _plugin = rig.start(&format!("source: dev, name: {SERIAL}, match: ttyUSB"));
    rig.kubelet.expect(SERIAL, "ttyUSB0 ttyUSB1 ttyUSB2");
    rig.kubelet.expect_grant(SERIAL, "ttyUSB1", "LINKMAP_EXAMPLE_COM_SERIAL=ttyUSB1 rw:/dev/ttyUSB1");

    std::fs::remove_file(rig.path("root/dev/ttyUSB0")).unwrap();
    rig.touch("/dev/serial/ttyUSB3");
    rig.kubelet.expect(SERIAL, "serial/ttyUSB3 !ttyUSB0 ttyUSB1 ttyUSB2");
}

#[test]
fn one_node_in_two_pools_is_a_fault() {
    let rig = Rig::new();
    rig.touch("/dev/ttyUSB0");
    symlink("/dev/ttyUSB0", rig.path("root/dev/zigbee")).unwrap();
    let config =
        "resources: [{source: dev, name: a.b/c, match: tty}, {source: dev, name: a.b/d, match: zigbee}]";
    assert_contains(faults(&mut rig.configured(config)), "/dev/ttyUSB0 would be offered twice");

    rig.edit_topology(|topology| topology["devices"][0]["paths"] = serde_json::json!(["/dev/ttyUSB0"]));
    let (file, node) = (format!("{{{}}}", crate::file_rule("")), "{source: dev, name: a.b/c, match: tty}");
    for rules in [format!("{file}, {node}"), format!("{node}, {file}")] {
        assert_contains(
            faults(&mut rig.configured(&format!("resources: [{rules}]"))),
            "/dev/ttyUSB0 would be offered twice",
        );
    }
}
