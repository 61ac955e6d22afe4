//! The `groups` of a `dev` rule, and generic-device-plugin's config file.

use std::fs;

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    process::{Process, fails},
    wait_for, write,
};
use serde_json::Value;

use crate::{ACCEL, Rig, check, holders::hold};

fn rule(groups: &str) -> String {
    format!("source: dev, name: {ACCEL}, groups: [{groups}]")
}

/// Lists each resource's devices with the number of their ids, without /dev/.
fn offered(checked: &Value) -> String {
    let list = |value: &Value| value.as_array().unwrap().clone();
    let device =
        |device: &Value| format!("{}:{}", device["id"].as_str().unwrap(), list(&device["ids"]).len());
    let resource = |resource: &Value| {
        format!(
            "{} {}",
            resource["name"].as_str().unwrap(),
            list(&resource["devices"]).iter().map(device).join(" ")
        )
    };
    list(&checked["resources"]).iter().map(resource).join("; ").replace("/dev/", "")
}

/// Plugs a device into a port of bus 1.
fn plug(rig: &Rig, port: u32, number: u32, ids: &str, serial: &str) {
    let (vendor, product) = ids.split_once(':').unwrap();
    for (file, text) in [
        ("idVendor", vendor),
        ("idProduct", product),
        ("serial", serial),
        ("busnum", "1"),
        ("devnum", &number.to_string()),
    ] {
        write(rig.path(&format!("root/sys/bus/usb/devices/1-{port}/{file}")), format!("{text}\n"));
    }
    rig.touch(&format!("/dev/bus/usb/001/{number:03}"));
}

#[test]
fn generic_device_plugins_file_gives_its_resources_ids_and_grants() {
    let rig = Rig::new();
    rig.touch("/dev/net/tun /dev/snd/controlC0 /dev/snd/pcmC0D0c /dev/snd/pcmC0D0p /dev/snd/controlC1 /dev/snd/pcmC1D0c");
    let devices = "devices:
- {name: tun, groups: [{count: 1, paths: [{path: /dev/net/tun}]}]}
- name: capture
  groups:
  - {count: 2, paths: [{path: /dev/snd/controlC0}, {path: /dev/snd/pcmC0D0c}]}
  - paths:
    - {path: /dev/snd/controlC1, mountPath: /dev/snd/controlC0}
    - {path: /dev/snd/pcmC1D0c, MountPath: /sound/, permissions: r}
- {name: play, groups: [{paths: [{path: /dev/snd/controlC0}, {path: /dev/snd/pcmC0D0p}]}]}
- {name: vpn, groups: [{paths: [{path: /dev/net/tun}]}]}
- {name: absent, groups: [{paths: [{path: /dev/kvm}]}]}
";
    let checked =
        check(&mut rig.configured(&format!("\u{feff}log-level: info\n{devices}---\n").replace('\n', "\r\n")));
    assert_eq!(
        offered(&checked),
        "devic.es/tun net/tun:1; devic.es/capture snd/controlC0+snd/pcmC0D0c:2 snd/controlC1+snd/pcmC1D0c:1; \
         devic.es/play snd/controlC0+snd/pcmC0D0p:1; devic.es/vpn net/tun:1"
    );
    for warning in [
        "log-level",
        "give containers /dev/snd/controlC0",
        "offer /dev/net/tun",
        "devices[4] matches nothing",
    ] {
        assert_contains(checked["warnings"].to_string(), warning);
    }

    let _plugin = Process::start(&mut rig.configured(&format!("domain: squat.ai\n{devices}")));
    rig.kubelet.expect("squat.ai/tun", "15f3f78ead2d7cd29cb3055ab91536afc012b5d6");
    let (shared, moved) =
        ("dabb3d70d435dcddb88bdbb94726946bac8e3e97", "acc9ac2ba3208b26629bdd3bfb41f45e91ea4732");
    rig.kubelet.expect_grant("squat.ai/capture", shared, "mrw:/dev/snd/controlC0 mrw:/dev/snd/pcmC0D0c");
    rig.kubelet.expect_grant(
        "squat.ai/capture",
        moved,
        "mrw:/dev/snd/controlC1>/dev/snd/controlC0 r:/dev/snd/pcmC1D0c>/sound/pcmC1D0c",
    );

    // A holder keeps nothing from the devices that share its control node on purpose, but a device has one holder.
    let tun = "15f3f78ead2d7cd29cb3055ab91536afc012b5d6";
    hold(&rig, "squat.ai/capture", shared);
    rig.kubelet.allocate("squat.ai/play", "53560f76ad7c11e0f8a5ea69e907834f145fc98d").unwrap();
    hold(&rig, "squat.ai/tun", tun);
    assert_contains(rig.kubelet.allocate("squat.ai/vpn", tun).unwrap_err(), "no other pod gets it");
}

#[test]
fn globs_pair_up_by_limit_and_optional_and_one_device_is_offered_once() {
    let rig = Rig::new();
    rig.touch("/dev/a0 /dev/a1 /dev/a10 /dev/b0 /dev/b1 /dev/ctl");
    rig.link("alias", "ctl");
    for (groups, expected) in [
        ("{paths: [{path: '/dev/a[0-9]*'}, {path: '/dev/b?'}]}", "a0+b0:1 a1+b1:1"),
        ("{paths: [{path: '/dev/a[^l]*'}, {path: '/dev/b?', limit: 2}]}", "a0+b0:1 a1+b1:1 a10+b0:1"),
        (
            "{count: 0, paths: [{path: /dev/b*}, {path: /dev/c*, limit: 9}, {path: /dev/x, optional: true}]}",
            "b0+ctl:1 b1+ctl:1",
        ),
        ("{paths: [{path: /dev/b0}, {path: /dev/x}]}, {count: 3, paths: [{path: /d*/b1}]}", "b1:3"),
        (
            "{count: '3', paths: [{path: /dev/b0, type: Mount, permissions: ro}]}, {count: 2.0, paths: [{path: /dve/b1}]}",
            "b0:3",
        ),
        (
            "{paths: [{path: /dev/b0}, {path: /opt/x, type: Mount}, {path: /opt/y, optional: true}]}",
            "b0+/opt/x:1",
        ),
        (
            "{paths: [{path: /dev/ctl}]}, {count: 2, paths: [{path: /dev/ctl}]}, {paths: [{path: /dev/alias}]}",
            "ctl:2",
        ),
    ] {
        assert_eq!(offered(&check(&mut rig.command(&rule(groups)))), format!("{ACCEL} {expected}"));
    }
    let chosen = rule("{paths: [{path: '/dev/a[0-9]*'}]}") + ", except: [a1, 0], share: {replicas: 2}";
    assert_eq!(offered(&check(&mut rig.command(&chosen))), format!("{ACCEL} a10:2"));

    let twice =
        format!("{}}}, {{source: dev, name: a.b/c, match: ^alias$", rule("{paths: [{path: /dev/ctl}]}"));
    assert_contains(fails(rig.command(&twice).arg("check")), "/dev/ctl would be offered twice");
}

#[test]
fn usb_devices_are_found_by_their_ids_and_followed_when_they_are_plugged_in() {
    let rig = Rig::new();
    plug(&rig, 1, 12, "1a86:7523", "A");
    plug(&rig, 2, 9, "1a86:7523", "B");
    rig.touch("/sys/bus/usb/devices/1-1:1.0/bInterfaceClass");
    for (groups, expected) in [
        ("{usb: [{vendor: '1A86', product: '7523'}]}", "bus/usb/001/009+bus/usb/001/012:1"),
        (
            "{count: 2, usb: [{vendor: 0x1a86, product: '0x7523', serial: A}, {vendor: '1', product: '2'}]}",
            "bus/usb/001/012:2",
        ),
        (
            "{usb: [{vendor: 1a86, product: '7523', serial: A}]}, {usb: [{vendor: 1a86, product: '7523'}, {vendor: 0403}]}",
            "bus/usb/001/012:1",
        ),
    ] {
        assert_eq!(offered(&check(&mut rig.command(&rule(groups)))), format!("{ACCEL} {expected}"));
    }
    let unquoted = check(&mut rig.command(&rule("{usb: [{vendor: 1a86, product: 7523}]}")));
    assert_contains(
        unquoted["warnings"].to_string(),
        "1a86:1d63 is not plugged in. An id without quotes is read as decimal",
    );

    let _plugin = rig.start(&rule("{usb: [{vendor: '1a86', product: '7523', serial: B}]}"));
    rig.kubelet.expect(ACCEL, "b68ecda812e6355061bfa118d98593c48100d913");
    fs::remove_dir_all(rig.path("root/sys/bus/usb/devices/1-2")).unwrap();
    rig.unplug("bus/usb/001/009");
    rig.kubelet.expect(ACCEL, "!b68ecda812e6355061bfa118d98593c48100d913");
    plug(&rig, 3, 13, "1a86:7523", "B");
    let id = "945f69c508de1efef67be572fb6242ffca2ebb90";
    wait_for(|| rig.kubelet.devices(ACCEL), |ids| ids.contains(id));
    rig.kubelet.expect_grant(ACCEL, id, "rw:/dev/bus/usb/001/013");
}

#[test]
fn each_mistake_is_refused_with_its_place() {
    let rig = Rig::new();
    for (rule, cause) in [
        (
            rule("{paths: [{path: /dev/a}], usb: [{vendor: '1', product: '1'}]}"),
            "groups[0]: a group may have `paths` or `usb`",
        ),
        (rule("{paths: [{path: /dev/a, mountPth: /b}]}"), "groups[0]: paths[0]: unknown key \"mountpth\""),
        (rule("{paths: [/dev/a]}"), "paths[0]: expected keys with values"),
        (rule("{paths: [{path: 'dev/a'}]}"), "must be an absolute path"),
        (rule("{paths: [{path: '/dev/a['}]}"), "invalid glob"),
        (rule("{paths: [{path: /dev/a, permissions: rx}]}"), "the letters r, w and m"),
        (rule("{usb: [{vendor: 1e10, product: '1'}]}"), "`vendor` must be four hex digits in quotes"),
        (rule("{usb: [{vendor: '1', product: '1', serial: 1}]}"), "`serial` must be in quotes"),
        (rule("{count: 2, paths: [{path: /dev/a}]}") + ", api: dra", "does not go with `api: dra`"),
        (rule("{count: 2, paths: [{path: /dev/a}]}") + ", share: {replicas: 2}", "does not go with `share`"),
        (rule("") + ", match: a", "choose one of `match` and `groups`"),
    ] {
        assert_contains(fails(rig.command(&rule).arg("check")), cause);
    }
    for (config, cause) in [
        ("devices: [{name: a}, {name: a}]", "several devices have the name devic.es/a"),
        ("devices: [{groups: []}]", "devices[0]: missing field `name`"),
        ("devices: []", "`devices` lists none"),
    ] {
        assert_contains(fails(rig.configured(config).arg("check")), cause);
    }
}

#[test]
fn a_path_with_a_limit_does_not_make_a_new_device_pass_for_the_held_one() {
    let rig = Rig::new();
    rig.touch("/dev/a0 /dev/ctl");
    let _plugin = rig.start(&rule("{paths: [{path: /dev/a*}, {path: /dev/ctl, limit: 10}]}"));
    hold(&rig, ACCEL, &rig.kubelet.wait_for_list(ACCEL).devices[0].id);
    rig.touch("/dev/a1");
    rig.unplug("a0");
    let states = || rig.run("status").lines().filter(|line| line.contains("/dev/")).map(str::trim).join("; ");
    wait_for(states, |now| {
        now == "/dev/a1+/dev/ctl  healthy  0 used, 1 free; /dev/a0+/dev/ctl  unhealthy  1 used, 0 free"
    });
}

#[test]
fn two_rules_may_not_have_one_usb_device_in_their_groups_but_two_topology_files_may_list_it() {
    let rig = Rig::new();
    for (port, serial) in [(1, "A"), (2, "B"), (3, "C")] {
        plug(&rig, port, port, "1a86:7523", serial);
    }
    let entry = |serial| format!("{{vendor: 1a86, product: '7523', serial: {serial}}}");
    let pair = |name, other| {
        format!("source: dev, name: a.b/{name}, groups: [{{usb: [{}, {}]}}]", entry("A"), entry(other))
    };
    let both = format!("{}}}, {{{}", pair("x", "B"), pair("y", "C"));
    assert_contains(fails(rig.command(&both).arg("check")), "/dev/bus/usb/001/001 would be offered twice");

    let files = ["x", "y"].map(|name| {
        write(
            rig.path(name),
            r#"{"version": 1, "devices": [{"id": "d", "paths": ["/dev/bus/usb/001/001"]}]}"#,
        );
        format!("source: file, name: a.b/{name}, file: {name}")
    });
    assert_eq!(offered(&check(&mut rig.command(&files.join("}, {")))), "a.b/x d:1; a.b/y d:1");

    let group = pair("g", "B");
    for rules in [[&group, &files[0]], [&files[0], &group]] {
        let rules = rules.map(String::as_str).join("}, {");
        assert_contains(
            fails(rig.command(&rules).arg("check")),
            "/dev/bus/usb/001/001 would be offered twice",
        );
    }
}

#[test]
fn an_absolute_link_in_the_middle_of_a_path_leads_into_the_hosts_root() {
    let rig = Rig::new();
    rig.touch("/dev/real/node0");
    for (link, target) in [("alias", "/dev/real"), ("chain", "../dev/alias"), ("cam", "/dev/chain/node0")] {
        rig.link(link, target);
    }
    for path in ["alias/node0", "chain/node0", "cam"] {
        let checked = check(&mut rig.command(&rule(&format!("{{paths: [{{path: /dev/{path}}}]}}"))));
        assert_eq!(offered(&checked), format!("{ACCEL} {path}:1"));
    }
    let checked = check(&mut rig.command(&rule("{paths: [{path: '/dev/alias/node*'}]}")));
    assert_eq!(offered(&checked), format!("{ACCEL} alias/node0:1"));
    let checked = check(&mut rig.command(&format!("source: dev, name: {ACCEL}, match: ^cam$")));
    assert_eq!(offered(&checked), format!("{ACCEL} cam:1"));
}
