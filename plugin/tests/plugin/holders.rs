//! A device is the physical thing, whatever it is called: it never has two holders, and never stays away unheld.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use linkmap_plugin::kubelet::proto::v1beta1::{ContainerAllocateResponse, DeviceSpec};
use linkmap_tests::{
    amd::Machine,
    api_server::ApiServer,
    assert_contains,
    cluster::pod,
    http::{free_address, get},
    intel::Gpu,
    process::{Process, Signal, fails},
    vendor::Driver,
    wait_for, wait_for_text, wait_until, write,
};
use prost::Message;
use serde_json::{Value, json};

use crate::{ACCEL, Rig, check, file_rule, kubelet::words};

const CAMERA: &str = "source: dev, name: example.com/accel, match: '^cam[0-9]$'";
const STICKS: &str =
    "{source: dev, name: a.b/zigbee, match: ^zigbee$}, {source: dev, name: a.b/zwave, match: ^zwave$}";
const I915: &str = "gpu.intel.com/i915";
pub const POD: &str = "0123456789abcdef0123456789abcdef";

/// Writes a checkpoint in which each of these is a pod's resource, ids and the response that it got.
pub fn checkpoint(rig: &Rig, entries: &[(&str, &str, &ContainerAllocateResponse)]) {
    let entry = |(resource, ids, response): &(&str, &str, &ContainerAllocateResponse)| {
        let response = BASE64_STANDARD.encode(response.encode_to_vec());
        json!({"PodUID": POD, "ContainerName": "main", "ResourceName": resource, "DeviceIDs": {"-1": words(ids)}, "AllocResp": response})
    };
    let entries: Value = entries.iter().map(entry).collect();
    write(
        rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": entries}}).to_string(),
    );
}

/// Returns the response of a plugin that has passed one node.
fn given(path: &str) -> ContainerAllocateResponse {
    let devices = vec![DeviceSpec { host_path: path.into(), ..DeviceSpec::default() }];
    ContainerAllocateResponse { devices, ..ContainerAllocateResponse::default() }
}

/// Admits the one pod as the kubelet would, and returns once the plugin has stored that.
pub fn hold(rig: &Rig, resource: &str, ids: &str) {
    checkpoint(rig, &[(resource, ids, &rig.kubelet.allocate(resource, ids).unwrap())]);
    wait_until(|| stored(rig).iter().any(|text| text.contains(POD) && text.contains(resource)));
}

/// Returns the text of each file of holders.
fn stored(rig: &Rig) -> Vec<String> {
    let files = fs::read_dir(rig.path("features/.linkmap/plugin-holders")).into_iter().flatten().flatten();
    let records = files.filter(|file| file.path().extension().is_some_and(|end| end == "json"));
    records.filter_map(|file| fs::read_to_string(file.path()).ok()).collect()
}

/// Writes a topology file whose devices are given as `id=node,node`.
fn list_devices(rig: &Rig, devices: &str) {
    let device = |(id, nodes): (&str, &str)| json!({"id": id, "paths": nodes.split(',').map(|node| format!("/dev/{node}")).collect::<Vec<_>>()});
    let devices: Value = devices.split(' ').filter_map(|text| text.split_once('=')).map(device).collect();
    write(rig.path("topology.json"), json!({"version": 1, "devices": devices}).to_string());
}

fn rename(rig: &Rig, from: &str, to: &str) {
    fs::rename(rig.path("root/dev").join(from), rig.path("root/dev").join(to)).unwrap();
}

fn rig_with_camera() -> Rig {
    let rig = Rig::new();
    rig.touch("/dev/video0 /dev/video1");
    rig.link("cam0", "video0");
    rig
}

#[test]
fn a_renamed_device_is_served_under_its_held_id_also_after_a_restart() {
    let rig = rig_with_camera();
    let mut plugin = rig.start(CAMERA);
    hold(&rig, ACCEL, "cam0");
    rename(&rig, "cam0", "cam1");
    rig.link("cam5", "video1");
    rig.kubelet.expect(ACCEL, "cam0 cam5");
    assert_contains(rig.kubelet.allocate(ACCEL, "cam1").unwrap_err(), "no device");

    plugin.stop(Signal::KILL);
    rename(&rig, "cam1", "cam2");
    rig.unplug("cam5");
    let _plugin = rig.start(CAMERA);
    rig.kubelet.expect(ACCEL, "cam0");
    assert!(
        rig.kubelet
            .lists(ACCEL)
            .iter()
            .flat_map(|list| &list.devices)
            .all(|device| ["cam0", "cam5"].contains(&&*device.id))
    );
    assert_eq!(check(&mut rig.command(CAMERA))["resources"][0]["devices"][0]["ids"], json!(["cam0"]));

    // Only the kubelet knows that the holder has ended, and it gives the id to the next pod.
    rig.kubelet.expect_grant(ACCEL, "cam0", "LINKMAP_EXAMPLE_COM_ACCEL=cam2 rw:/dev/cam2");
    checkpoint(&rig, &[]);
    rig.kubelet.expect(ACCEL, "cam2");
}

#[test]
fn a_pod_that_an_older_plugin_admitted_is_known_by_the_paths_that_it_got() {
    let rig = rig_with_camera();
    let devices = vec![DeviceSpec { host_path: "/dev/cam0".into(), ..DeviceSpec::default() }];
    checkpoint(&rig, &[(ACCEL, "cam0::1", &ContainerAllocateResponse { devices, ..Default::default() })]);
    let _plugin = rig.start(&format!("source: dev, name: {ACCEL}, match: cam|video, share: {{replicas: 2}}"));
    rig.kubelet.expect(ACCEL, "cam0::0 cam0::1 video1::0 video1::1");
}

#[test]
fn an_older_plugins_pod_holds_no_device_whose_id_only_starts_like_its_own() {
    let rig = Rig::new();
    rig.touch("/dev/cam");
    let devices = vec![DeviceSpec { host_path: "/dev/cam-2".into(), ..DeviceSpec::default() }];
    checkpoint(&rig, &[(ACCEL, "cam-2", &ContainerAllocateResponse { devices, ..Default::default() })]);
    let _plugin = rig.start(&format!("source: dev, name: {ACCEL}, match: ^cam"));
    wait_until(|| !stored(&rig).is_empty());
    rig.touch("/dev/cam-2");
    rig.kubelet.expect(ACCEL, "cam cam-2");
    rig.kubelet.allocate(ACCEL, "cam").unwrap();
}

#[test]
fn when_two_links_swap_the_holder_has_one_device_now_and_the_other_at_its_restart() {
    let rig = rig_with_camera();
    rig.link("cam1", "video1");
    let plugin = rig.start(CAMERA);
    hold(&rig, ACCEL, "cam0");
    rig.link("cam1", "video0");
    rig.link("cam0", "video1");
    rig.kubelet.expect(ACCEL, "cam0 !cam1");
    plugin.wait_for_log("which now leads to cam1");
    checkpoint(&rig, &[]);
    rig.kubelet.expect(ACCEL, "cam0 cam1");
}

#[test]
fn a_renumbered_card_keeps_its_held_id_and_leaves_no_trace_if_it_is_unheld() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let cards = [Gpu::new(0, 0), Gpu::new(1, 1)];
    cards.iter().for_each(|card| card.plug(&rig.root()));
    api.apply(&format!("pods/{POD}"), pod(POD, I915, 1));
    api.apply(&format!("pods/{POD}"), json!({"spec": {"nodeName": "n"}}));
    let _plugin = Process::start(rig.bare().arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()));
    hold(&rig, I915, "card0-0");

    cards.iter().for_each(|card| card.unplug(&rig.root()));
    rig.kubelet.expect(I915, "!card0-0 !card1-0");
    wait_for_text(rig.path("features/linkmap-plugin.txt"), "free-mesh-size=0");
    [Gpu::new(0, 4), Gpu::new(1, 5)].iter().for_each(|card| card.plug(&rig.root()));
    rig.kubelet.expect(I915, "card0-0 card5-0");
    wait_for_text(rig.path("features/linkmap-plugin.txt"), "free-mesh-size=1");
    assert!(rig.kubelet.grant(I915, "card0-0").contains(&"rw:/dev/dri/card4".into()));
}

#[test]
fn an_unheld_device_that_a_topology_file_renames_is_known_by_its_address() {
    let rig = Rig::new();
    let list = |id| {
        let file = json!({"version": 1, "devices": [{"id": id, "pci": "0000:1a:00.0"}]});
        write(rig.path("topology.json"), file.to_string());
    };
    list("a");
    let _plugin = rig.start(&file_rule(""));
    rig.kubelet.expect(ACCEL, "a");
    list("b");
    rig.kubelet.expect(ACCEL, "b");
}

#[test]
fn a_device_that_a_topology_file_renames_is_known_by_its_own_node() {
    let rig = Rig::new();
    rig.touch("/dev/control /dev/accel0 /dev/accel1");
    list_devices(&rig, "a=control,accel0 b=control,accel1");
    let _plugin = rig.start(&file_rule(""));
    hold(&rig, ACCEL, "a");
    list_devices(&rig, "c=control,accel0 d=control,accel1");
    rig.kubelet.expect(ACCEL, "a d");

    rig.unplug("accel1");
    rig.kubelet.expect(ACCEL, "a !d");
    rig.touch("/dev/accel1");
    rig.kubelet.expect(ACCEL, "a d");
}

#[test]
fn a_node_that_several_devices_have_counts_only_where_nothing_else_tells_them_apart() {
    for (first, held, changes) in [
        ("a=x b=y", "a", &[("c=x d=x b=y", "a b !d")][..]),
        ("a=ctl,x b=ctl,x c=ctl,y d=ctl,y", "a b", &[("e=ctl,x f=ctl,x g=ctl,y h=ctl,y", "a b g h")]),
        ("a=ctl b=ctl", "a", &[("a=ctl b=ctl c=ctl", "a b c"), ("b=ctl", "b")]),
        ("a=ctl,x", "a", &[("a=ctl,x b=ctl,y", "a b"), ("b=ctl,y", "!a b")]),
        ("a=ctl,x b=ctl,y c=ctl,z", "c", &[("d=ctl,x e=ctl,y f=ctl,z", "c d e")]),
    ] {
        let rig = Rig::new();
        rig.touch("/dev/ctl /dev/x /dev/y /dev/z");
        list_devices(&rig, first);
        let _plugin = rig.start(&file_rule(""));
        hold(&rig, ACCEL, held);
        for (devices, offered) in changes {
            list_devices(&rig, devices);
            let sorted = |list: &str| words(list).into_iter().collect::<std::collections::BTreeSet<_>>();
            wait_for(|| rig.kubelet.devices(ACCEL), |list| sorted(list) == sorted(offered));
        }
    }
}

#[test]
fn a_topology_files_device_is_withheld_while_its_link_leads_to_a_held_node() {
    for (devices, moves_first) in [("a=l0 b=l1", false), ("a=l0 b=l1", true), ("a=ctl,x b=ctl,l1", false)] {
        let rig = Rig::new();
        rig.touch("/dev/ctl /dev/x /dev/y");
        rig.link("l0", "x");
        rig.link("l1", if moves_first { "x" } else { "y" });
        list_devices(&rig, devices);
        let plugin = rig.start(&file_rule(""));
        hold(&rig, ACCEL, "a");
        rig.link("l1", "x");
        rig.kubelet.expect(ACCEL, "a !b");
        plugin.wait_for_log("which now leads to b");
        rig.link("l1", "y");
        rig.kubelet.expect(ACCEL, "a b");
    }
}

#[test]
fn a_link_that_has_just_moved_onto_a_held_device_is_refused() {
    let rig = rig_with_camera();
    rig.link("cam1", "video1");
    let _plugin = rig.start(CAMERA);
    hold(&rig, ACCEL, "cam0");
    rename(&rig, "cam0", "cam1");
    rig.kubelet.allocate(ACCEL, "cam1").unwrap_err();
}

#[test]
fn two_plugins_on_a_node_keep_each_others_holders() {
    let rig = rig_with_camera();
    rig.touch("/dev/fuse");
    let mut first = rig.start(CAMERA);
    rig.kubelet.expect(ACCEL, "cam0");
    let _second = Process::start(&mut rig.command("source: dev, name: a.b/fuse, match: ^fuse$"));
    rig.kubelet.expect("a.b/fuse", "fuse");
    hold(&rig, ACCEL, "cam0");
    let fuse = rig.kubelet.allocate("a.b/fuse", "fuse").unwrap();
    checkpoint(&rig, &[(ACCEL, "cam0", &Default::default()), ("a.b/fuse", "fuse", &fuse)]);
    wait_until(|| stored(&rig).iter().filter(|text| text.contains(POD)).count() == 2);

    first.stop(Signal::KILL);
    rename(&rig, "cam0", "cam1");
    rig.link("cam5", "video1");
    let _first = rig.start(CAMERA);
    rig.kubelet.expect(ACCEL, "cam0 cam5");
    checkpoint(&rig, &[]);
    wait_until(|| stored(&rig).is_empty());
}

#[test]
fn a_refusal_names_only_the_first_nodes_that_two_rules_match() {
    let rig = Rig::new();
    (0..20).for_each(|number| rig.touch(&format!("/dev/node{number}")));
    let config =
        "resources: [{source: dev, name: a.b/c, match: node}, {source: dev, name: a.b/d, match: ^node}]";
    assert_contains(fails(rig.configured(config).arg("check")), "and so would 4 more devices of a.b/d");
}

#[test]
fn a_node_that_takes_over_the_resource_of_a_gone_one_is_offered() {
    let rig = Rig::new();
    rig.touch("/dev/x.y");
    let _plugin = Process::start(&mut rig.configured("- {devicematch: ^x, nummaxdevices: 1}"));
    rig.kubelet.expect("smarter-devices/x_y", "\0");
    rig.unplug("x.y");
    rig.kubelet.expect("smarter-devices/x_y", "!\0");
    rig.touch("/dev/x_y");
    rig.kubelet.expect("smarter-devices/x_y", "\0");
}

/// Plugs in two sticks, unplugs both, and brings zwave back on zigbee's node.
fn swap_sticks(is_zigbee_held: bool) -> (Rig, Process) {
    let rig = Rig::new();
    rig.touch("/dev/ttyACM0 /dev/ttyACM1");
    rig.link("zigbee", "ttyACM0");
    rig.link("zwave", "ttyACM1");
    let plugin = Process::start(&mut rig.configured(&format!("resources: [{STICKS}]")));
    rig.kubelet.expect("a.b/zwave", "zwave");
    if is_zigbee_held {
        hold(&rig, "a.b/zigbee", "zigbee");
    }
    rig.unplug("zigbee zwave ttyACM0 ttyACM1");
    rig.kubelet.expect("a.b/zigbee", "!zigbee");
    rig.kubelet.expect("a.b/zwave", "!zwave");
    rig.touch("/dev/ttyACM0");
    rig.link("zwave", "ttyACM0");
    (rig, plugin)
}

#[test]
fn a_stick_that_is_gone_and_unheld_blocks_no_other_and_no_reload() {
    let (rig, plugin) = swap_sticks(false);
    rig.kubelet.expect("a.b/zwave", "zwave");
    rig.reload(&plugin, STICKS);
    assert_eq!(rig.kubelet.devices("a.b/zigbee"), "!zigbee");
    assert!(!plugin.log().contains("twice"));
}

#[test]
fn a_stick_on_a_held_sticks_node_waits_until_that_pods_cgroup_is_gone() {
    let (rig, plugin) = swap_sticks(true);
    plugin.wait_for_log("which now leads to zwave");
    assert_eq!(rig.kubelet.devices("a.b/zwave"), "!zwave");
    fs::create_dir_all(rig.path("root/sys/fs/cgroup/kubepods/podffffffffffffffffffffffffffffffff")).unwrap();
    rig.kubelet.expect("a.b/zwave", "zwave");
    fs::create_dir(rig.path(&format!("root/sys/fs/cgroup/kubepods/pod{POD}"))).unwrap();
    rig.kubelet.expect("a.b/zwave", "!zwave");
}

#[test]
fn a_card_that_is_held_under_an_older_config_is_given_out_only_once_the_kubelet_drops_its_pod() {
    let rig = Rig::new();
    let plugin = rig.start(&file_rule(""));
    hold(&rig, ACCEL, "gpu0");
    rig.reload(&plugin, &format!("{{{}}}", file_rule("share: {replicas: 1}")));
    rig.kubelet.expect(ACCEL, "gpu0::0 gpu1::0 gpu2::0 gpu3::0");
    assert_eq!(rig.kubelet.prefer(ACCEL, "gpu0::0 gpu2::0", "", 1), "gpu2::0");
    rig.kubelet.allocate(ACCEL, "gpu1::0").unwrap();
    assert_contains(rig.kubelet.allocate(ACCEL, "gpu0::0").unwrap_err(), "holds the id \"gpu0\"");

    let lists = rig.kubelet.lists(ACCEL).len();
    std::thread::scope(|scope| {
        let allocation = scope.spawn(|| rig.kubelet.allocate(ACCEL, "gpu0::0"));
        wait_until(|| rig.kubelet.lists(ACCEL).len() > lists);
        checkpoint(&rig, &[]);
        allocation.join().unwrap().unwrap();
    });
}

#[test]
fn a_drained_node_serves_again_when_another_source_takes_its_devices_over() {
    let rig = Rig::new();
    rig.touch("/dev/x");
    list_devices(&rig, "a=x");
    let plugin = rig.start(&file_rule(""));
    hold(&rig, ACCEL, "a");
    rig.reload(&plugin, "{source: dev, name: a.b/x, match: ^x$}");
    rig.kubelet.expect("a.b/x", "x");
    assert_contains(rig.kubelet.allocate("a.b/x", "x").unwrap_err(), "now offered as a.b/x");
}

#[test]
fn the_resource_of_a_node_that_is_gone_leaves_nothing_behind_once_it_is_unheld() {
    let (rig, address) = (Rig::new(), free_address());
    rig.touch("/dev/bus/usb/001/001");
    let plugin = Process::start(
        rig.configured("- {devicematch: ^bus/usb/.*/, nummaxdevices: 1}").args(["--listen", &address]),
    );
    let name = |number| format!("smarter-devices/bus_usb_001_00{number}");
    rig.kubelet.expect(&name(1), "\0");
    let descriptors = plugin.descriptors();

    for number in 2..6 {
        rig.touch(&format!("/dev/bus/usb/001/00{number}"));
        rig.kubelet.expect(&name(number), "\0");
        if number == 2 {
            hold(&rig, &name(2), "\0");
        }
        rig.unplug(&format!("bus/usb/001/00{number}"));
    }
    wait_until(|| rig.kubelet.sockets().len() == 3);
    assert_eq!(rig.kubelet.devices(&name(2)), "!\0");
    checkpoint(&rig, &[]);
    wait_until(|| rig.kubelet.sockets().len() == 2);
    wait_for(|| plugin.descriptors(), |&now| now <= descriptors);
    assert!(!get(&address, "/metrics").1.contains("bus_usb_001_003"));
}

#[test]
fn a_killed_plugins_socket_is_removed_though_its_node_has_gone_meanwhile() {
    let rig = Rig::new();
    rig.touch("/dev/usb0 /dev/usb1");
    let start = || Process::start(&mut rig.configured("- {devicematch: ^usb, nummaxdevices: 1}"));
    let mut plugin = start();
    wait_until(|| rig.kubelet.sockets().len() == 3);
    plugin.stop(Signal::KILL);
    rig.unplug("usb1");
    let plugin = start();
    plugin.wait_for_log("registered smarter-devices/usb0");
    wait_until(|| rig.kubelet.sockets().len() == 2);
}

#[test]
fn a_device_that_another_plugin_gave_out_under_another_name_is_not_given_again() {
    let cards = "mig instances=1:3g.24gb\nmig instances=1:3g.24gb,2:3g.24gb";
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", cards));
    Machine::mi300x(&rig.root(), &["DPX"]);
    rig.touch("/dev/net/tun");
    let tun = "15f3f78ead2d7cd29cb3055ab91536afc012b5d6";
    checkpoint(
        &rig,
        &[
            ("amd.com/dpx_nps1", "amdgpu_xcp_0", &given("/dev/dri/renderD129")),
            ("squat.ai/tun", tun, &given("/dev/net/tun")),
            ("nvidia.com/gpu.shared", "GPU-0::3 MIG-1-1-3g::0", &Default::default()),
            ("other.example/nic", "0000:c1:00.0", &given("/dev/vfio/7")),
        ],
    );
    let rules = "source: amd}, {source: nvidia, partitions: single}, {source: dev, name: devic.es/tun, groups: [{paths: [{path: /dev/net/tun}]}]";
    // The second card answers only later.
    driver.set("mig instances=1:3g.24gb");
    let _plugin = Process::start(rig.command(rules).envs(driver.env()));
    rig.kubelet.wait_for_list("nvidia.com/gpu");
    driver.set(cards);
    wait_until(|| rig.kubelet.devices("nvidia.com/gpu").contains("MIG-1-2-3g"));
    for (resource, id) in [
        ("amd.com/gpu", "amdgpu_xcp_0"),
        ("devic.es/tun", tun),
        ("nvidia.com/gpu", "MIG-0-1-3g"),
        ("nvidia.com/gpu", "MIG-1-1-3g"),
    ] {
        assert!(rig.kubelet.allocate(resource, id).is_err(), "{id}");
    }
    rig.kubelet.allocate("amd.com/gpu", "0000:c1:00.0").unwrap();
    rig.kubelet.allocate("nvidia.com/gpu", "MIG-1-2-3g").unwrap();
}

#[test]
fn a_uuid_shows_which_card_another_plugin_gave_out_unless_the_pod_got_another_cards_node() {
    // GPU-0 has nvidia7. Under the GPU Operator, NVIDIA's plugin passes the nodes of the driver's container.
    for (node, is_held) in [
        ("/dev/nvidia7", true),
        ("/run/nvidia/driver/dev/nvidia7", true),
        ("/dev/nvidiactl", true),
        ("/dev/nvidia6", false),
    ] {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
        rig.touch("/dev/nvidia7 /dev/nvidia6 /dev/nvidiactl");
        checkpoint(&rig, &[("nvidia.com/gpu.shared", "GPU-0::3", &given(node))]);
        let _plugin = Process::start(rig.command("source: nvidia").envs(driver.env()));
        rig.kubelet.wait_for_list("nvidia.com/gpu");
        assert_eq!(rig.kubelet.allocate("nvidia.com/gpu", "GPU-0").is_err(), is_held, "{node}");
    }
}

#[test]
fn an_allocation_counts_for_as_long_as_the_checkpoint_cannot_be_read() {
    let rig = rig_with_camera();
    write(rig.path("plugins/kubelet_internal_checkpoint"), "{");
    let plugin = rig.start(CAMERA);
    rig.kubelet.allocate(ACCEL, "cam0").unwrap();
    rig.reload(&plugin, "{source: dev, name: a.b/video, match: ^video0$}");
    assert_contains(rig.kubelet.allocate("a.b/video", "video0").unwrap_err(), "cam0");
}
