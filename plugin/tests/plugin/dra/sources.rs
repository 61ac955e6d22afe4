//! Checks that each source gives a container the same under both APIs, and what the slice says of its devices.

use linkmap_tests::{
    amd::{Machine, address},
    intel::{Gpu, four_max_1100},
    pci::{nvidia_cards, rdma_beside},
    vendor::{self, BRIDGED_PAIRS},
    xpum::pci_address,
};

use super::*;

/// Gives out the same devices through the device plugin API and then through DRA, and returns the slice's devices.
#[track_caller]
fn compare(
    node: &Node,
    driver: Option<&vendor::Driver>,
    rule: &str,
    kubelet_ids: &str,
    ids: &str,
) -> Vec<Value> {
    let command = |api: &str| {
        let mut command = node.command(&format!("name: {ACCEL}, api: {api}, {rule}"));
        command.envs(driver.iter().flat_map(|driver| driver.env()));
        command
    };
    let lists = node.rig.kubelet.lists(ACCEL).len();
    let mut plugin = Process::start(&mut command("device-plugin"));
    wait_until(|| node.rig.kubelet.lists(ACCEL).len() > lists);
    let expected = node.rig.kubelet.grant(ACCEL, kubelet_ids);
    plugin.stop(Signal::TERM);
    // The stand-in kubelet records no pod, so the allocation would count as under way.
    drop(std::fs::remove_dir_all(node.rig.path("features/.linkmap/plugin-holders")));

    node.api.apply(SLICE, Value::Null);
    let mut dra = node.start_with(&mut command("dra"));
    let listed = devices(&wait_for(|| node.api.get(SLICE), Value::is_object));
    node.allocate("claim", ids);
    assert_eq!(node.grant("claim", &dra.kubelet.prepare("claim").unwrap()), expected, "{rule}");
    assert_eq!(node.specs().len(), usize::from(expected.iter().any(|item| !item.starts_with("cdi:"))));
    node.delete("claim");
    assert_eq!(dra.kubelet.unprepare("claim"), "");
    dra.process.stop(Signal::TERM);
    listed
}

fn names(devices: &[Value]) -> String {
    devices.iter().map(|device| device["name"].as_str().unwrap()).join(" ")
}

#[test]
fn intels_cards_and_tiles() {
    let node = Node::new();
    four_max_1100().into_iter().for_each(|gpu| Gpu { tiles: 2, ..gpu }.plug(&node.rig.root()));
    let cards =
        [2, 3].map(|card| json!({"id": card.to_string(), "pci": pci_address(card), "degraded": card == 2}));
    let snapshot = json!({"version": 1, "devices": cards, "links": [{"a": "2", "b": "3", "lanes": 24}]});
    write(node.rig.path("features/.linkmap/intel.json"), snapshot.to_string());

    let cards = compare(&node, None, "source: intel, monitoring: single", "card1-0 card10-0", "card1 card10");
    assert_eq!(cards.len(), 4, "the monitoring resource is the device plugin's");
    let card = cards.iter().find(|card| card["name"] == "pci-0000-39-00-0").unwrap();
    let standard = ["pcieRoot", "pciBusID", "numaNode"].map(|name| format!("resource.kubernetes.io/{name}"));
    let facts = ["id", "source", "kind", "model", "degraded", "lanes2"]
        .into_iter()
        .chain(standard.iter().map(String::as_str));
    assert_eq!(
        facts.map(|name| attribute(card, name).unwrap()).join(", "),
        "card10, intel, card, Intel(R) Data Center GPU Max 1550, true, 24, pci0000:01, 0000:39:00.0, 1"
    );

    let ids = "card1-tile1 card10-tile0 card10-tile1";
    let tiles = compare(&node, None, "source: intel, unit: tile, by-path: all", ids, ids);
    assert_contains(names(&tiles), "pci-0000-39-00-0-tile1");
    assert!(tiles.iter().all(|tile| attribute(tile, "kind").unwrap() == "tile"));
}

#[test]
fn intels_virtual_functions() {
    let node = Node::new();
    for (gpu, first) in [(Gpu::new(0, 0), 4), (Gpu::new(1, 1), 6)] {
        gpu.plug(&node.rig.root());
        ["sriov_numvfs", "sriov_totalvfs"]
            .iter()
            .for_each(|file| write(gpu.directory(&node.rig.root()).join(file), "2"));
        (0..2).for_each(|index| gpu.plug_function(&node.rig.root(), index, first + index));
    }
    for (policy, order) in [("spread", "card4 card6 card5 card7"), ("pack", "card4 card5 card6 card7")] {
        let rule = format!("source: intel, share: {{sriov: 2, policy: {policy}}}");
        let functions = compare(&node, None, &rule, "card5-0 card6-0", "card5 card6");
        assert_eq!(functions.iter().map(|function| attribute(function, "id").unwrap()).join(" "), order);
        assert_eq!(attribute(&functions[0], "resource.kubernetes.io/pciBusID").unwrap(), "0000:19:00.1");
        assert_eq!(attribute(&functions[0], "kind").unwrap(), "function");
        assert!(!json!(functions).to_string().contains("group"));
    }
}

#[test]
fn nvidias_cards_with_and_without_its_own_spec() {
    let (node, driver) = (Node::new(), vendor::Driver::with("nvml", "", BRIDGED_PAIRS));
    let ids = "GPU-1 GPU-0";
    let cards = compare(&node, Some(&driver), "source: nvidia, cdi-kind: nvidia.com/gpu", ids, ids);
    assert_eq!(names(&cards), "gpu-0 gpu-1 gpu-2 gpu-3");
    node.rig.touch("/dev/nvidiactl /dev/nvidia7 /dev/nvidia6");
    for keys in ["", "cdi: true"] {
        compare(&node, Some(&driver), &format!("source: nvidia, {keys}"), ids, ids);
    }
}

#[test]
fn cambricons_cards_and_virtual_functions() {
    let (node, driver) = (Node::new(), vendor::Driver::with("cndev", "", "ok\nok"));
    node.rig.touch("/dev/cambricon_ctl /dev/cambricon_dev0 /dev/cambricon_dev1 /dev/ttyMS1 /usr/bin/cnmon");
    compare(
        &node,
        Some(&driver),
        "source: cambricon, console: true, cnmon: /usr/bin/cnmon",
        "MLU-u1",
        "MLU-u1",
    );

    node.rig.touch("/dev/cambricon_dev0vf1 /dev/cambricon_dev0vf2 /dev/cambricon_dev1vf2 /dev/commu1vf2");
    for (bus, file) in ["1a", "2a"].iter().cartesian_product(["sriov_numvfs", "sriov_totalvfs"]) {
        write(node.rig.path(&format!("root/sys/bus/pci/devices/0000:{bus}:00.0/{file}")), "2");
    }
    let ids = "MLU-u1--fake--2 MLU-u0--fake--2";
    let functions = compare(&node, Some(&driver), "source: cambricon, share: {sriov: 2}", ids, ids);
    assert_eq!(names(&functions), "mlu-u0-vf1 mlu-u1-vf2 mlu-u0-vf2");
    assert_eq!(attribute(&functions[0], "resource.kubernetes.io/pciBusID"), None);
}

#[test]
fn nodes_and_a_files_cards_and_memory() {
    let node = Node::new();
    node.api.set_cluster(36, true);
    node.rig.touch("/dev/tty0 /dev/tty1");
    compare(&node, None, "source: dev, match: ^tty", "tty1 tty0", "tty1 tty0");
    let file = "source: file, file: topology.json";
    compare(&node, None, file, "gpu3", "gpu3");
    // A claim that names no amount has the whole card.
    let shares = compare(&node, None, &format!("{file}, share: {{memory: 4Gi}}"), "gpu0::0 gpu0::1", "gpu0");
    assert_eq!(attribute(&shares[0], "kind").unwrap(), "share");
}

#[test]
fn nvidias_instances() {
    let cards = "mig instances=1:3g.24gb\nmig instances=1:3g.24gb,2:3g.24gb";
    let (node, driver) = (Node::new(), vendor::Driver::with("nvml", "", cards));
    node.rig.touch("/dev/nvidiactl /dev/nvidia7 /dev/nvidia6");
    let ids = "MIG-1-2-3g MIG-0-1-3g";
    let instances = compare(&node, Some(&driver), "source: nvidia, partitions: single", ids, ids);
    // A claim for two gets the first two.
    assert_eq!(names(&instances), "mig-1-1-3g mig-1-2-3g mig-0-1-3g");
    assert_eq!(attribute(&instances[0], "kind").unwrap(), "partition");
}

#[test]
fn amds_cards_and_partitions() {
    let node = Node::new();
    Machine::mi300x(&node.rig.root(), &["SPX", "DPX"]);
    let ids = format!("{} amdgpu_xcp_7", address(0));
    let devices = compare(&node, None, "source: amd", &ids, &ids);
    assert_eq!(
        names(&devices),
        "pci-0000-c2-00-0-partition0of2 pci-0000-c2-00-0-partition1of2 pci-0000-c1-00-0"
    );
    assert_eq!(
        devices.iter().map(|device| attribute(device, "kind").unwrap()).join(" "),
        "partition partition card"
    );
}

#[test]
fn groups_of_nodes_and_mounts() {
    let node = Node::new();
    node.rig.touch("/dev/net/tun /opt/firmware/blob");
    let paths =
        "{path: /dev/net/tun, mountPath: /dev/tun}, {path: /opt/firmware, type: Mount, readOnly: true}";
    let rule = format!("source: dev, groups: [{{paths: [{paths}]}}]");
    compare(&node, None, &rule, "40aea3d96e40cc03886956fda215016826217002", "/dev/net/tun+/opt/firmware");
}

#[test]
fn the_free_labels_count_partitions_only_on_a_node_without_whole_cards() {
    for (modes, labels) in [
        (
            &["SPX", "SPX", "DPX"][..],
            "mesh-size=3 count=2 percent=100 lanes-lost=1 width-2=1 width-3=0 width-4=0",
        ),
        (&["DPX"], "mesh-size=1 count=1 percent=100 lanes-lost=16 width-2=16"),
    ] {
        let node = Node::new();
        Machine::mi300x(&node.rig.root(), modes);
        let _dra = node.start("source: amd, api: dra, partitions: single");
        node.rig.expect_free(crate::free_labels::FILE, "amd", labels);
    }
}

#[test]
fn the_nearest_rdma_devices() {
    let (node, driver) = (Node::new(), vendor::Driver::with("nvml", "", "ok\nok\nok"));
    let cards: [_; 3] = nvidia_cards(&node.rig.root());
    cards.iter().zip(0..).for_each(|(card, number)| drop(rdma_beside(card, number)));
    compare(&node, Some(&driver), "source: nvidia, rdma: true", "GPU-0 GPU-2", "GPU-0 GPU-2");

    let dra = node.start_with(node.command("source: nvidia, rdma: true, api: dra").envs(driver.env()));
    let results = [node.result("first", "GPU-1"), node.result("second", "GPU-2")];
    node.allocate_results("both", results.into());
    let grant = node.grant("both", &dra.kubelet.prepare("both").unwrap()).join(" ");
    let nodes =
        ["rdma_cm", "uverbs21", "uverbs22"].map(|name| format!("rw:/dev/infiniband/{name}")).join(" ");
    assert_eq!(grant, format!("NCCL_IB_HCA==mlx5_1:1,mlx5_2:1 NVIDIA_VISIBLE_DEVICES=GPU-1,GPU-2 {nodes}"));
}
