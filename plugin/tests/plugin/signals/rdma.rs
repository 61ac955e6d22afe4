//! Checks which RDMA devices go with a card, what their ports do to its health, and what a container gets.

use std::fs;

use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    intel::Gpu,
    pci::{Function, Rdma, nvidia_cards, rdma_beside},
    vendor::Driver,
    wait_for,
};

use super::GPU;
use crate::Rig;

const ON: &str = "rdma: true";
const DOWN: &str = "GPU-0 degraded: port 1 of its RDMA device mlx5_0 is down";
const FLAPPING: &str =
    "GPU-0 degraded: port 1 of its RDMA device mlx5_0 is flapping, and went down 3 times in 12 hours";

/// Makes two cards, each with a device on its switch.
fn node() -> (Rig, Driver, [Rdma; 2]) {
    let rig = Rig::new();
    let cards: [_; 2] = nvidia_cards(&rig.root());
    (rig, Driver::with("nvml", "", "ok\nok"), [0, 1].map(|at| rdma_beside(&cards[at], at as u32)))
}

/// Waits until the cards have these devices, with a `|` between two cards.
#[track_caller]
fn expect_nearest(rig: &Rig, expected: &str) {
    let names = |card: &serde_json::Value| {
        card["rdma"].as_array().into_iter().flatten().flat_map(|name| name.as_str()).join(",")
    };
    wait_for(|| rig.cards().as_array().unwrap().iter().map(names).join("|"), |nearest| nearest == expected);
}

#[test]
fn a_port_that_was_up_and_is_down_degrades_its_card_only_with_the_key() {
    let (rig, driver, [first, _]) = node();
    let plugin = rig.start_nvidia(&driver, ON);
    rig.expect_pick(GPU, "", "GPU-0");
    first.set_up(false);
    let dated = rig.expect_faults(&[DOWN]);
    rig.expect_pick(GPU, "", "GPU-1");

    drop(plugin);
    rig.expect_after_restart(&driver, "", &[]);
    first.set("state", "");
    let _plugin = rig.start_nvidia(&driver, ON);
    assert_eq!(rig.expect_faults(&[DOWN]), dated);
    first.set_up(true);
    rig.expect_faults(&[]);
    rig.expect_pick(GPU, "", "GPU-0");

    first.unplug();
    rig.expect_faults(&[DOWN]);
    rig.run("forget GPU-0");
    rig.expect_faults(&[]);
    expect_nearest(&rig, "|mlx5_1");
}

#[test]
fn a_port_that_flaps_degrades_its_card_until_it_has_been_steady_for_twelve_hours() {
    let (rig, driver, [first, _]) = node();
    for count in [40, 42] {
        first.set("counters/link_downed", count);
        rig.expect_after_restart(&driver, ON, &[]);
    }
    let plugin = rig.start_nvidia(&driver, ON);
    first.set("counters/link_downed", 43);
    let dated = rig.expect_faults(&[FLAPPING]);
    rig.expect_pick(GPU, "", "GPU-1");

    drop(plugin);
    rig.pass_minutes(11 * 60);
    let _plugin = rig.start_nvidia(&driver, ON);
    assert_eq!(rig.expect_faults(&[FLAPPING]), dated);
    rig.pass_minutes(60);
    rig.expect_faults(&[]);
}

#[test]
fn flaps_are_seen_also_where_the_counter_is_full() {
    let (rig, driver, [first, _]) = node();
    first.set("counters/link_downed", 255);
    let _plugin = rig.start_nvidia(&driver, ON);
    for state in ["1: DOWN", "2: INIT"] {
        first.set("state", state);
        rig.expect_faults(&[DOWN]);
        first.set_up(true);
        rig.expect_faults(&[]);
    }
    first.set_up(false);
    rig.expect_faults(&[&FLAPPING.replace("GPU-0 degraded:", &format!("{DOWN};"))]);
    first.set_up(true);
    rig.expect_faults(&[FLAPPING]);
    first.hide();
    rig.pass_minutes(12 * 60);
    rig.expect_faults(&[]);
}

#[test]
fn the_kind_of_device_for_jobs_is_told_from_storage_and_management_also_just_after_a_boot() {
    let (up, waiting, down) = ("4: ACTIVE", "2: INIT", "1: DOWN");
    // Each device has its card, its link layer and its state.
    for (devices, nearest) in [
        (
            &[
                (0, "InfiniBand", up),
                (0, "Ethernet", up),
                (1, "Ethernet", up),
                (1, "Ethernet", up),
                (1, "InfiniBand", up),
            ][..],
            "mlx5_1|mlx5_2,mlx5_3",
        ),
        (&[(0, "Ethernet", up), (0, "InfiniBand", waiting), (1, "InfiniBand", waiting)], "mlx5_1|mlx5_2"),
        (&[(0, "Ethernet", down), (1, "Ethernet", down), (1, "InfiniBand", up)], "|mlx5_2"),
    ] {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
        let cards: [_; 2] = nvidia_cards(&rig.root());
        for (&(card, layer, state), number) in devices.iter().zip(0..) {
            rdma_beside(&cards[card], number).set("link_layer", layer).set("state", state);
        }
        let _plugin = rig.start_nvidia(&driver, ON);
        expect_nearest(&rig, nearest);
        rig.expect_faults(&[]);
    }
}

#[test]
fn a_bond_takes_the_place_of_a_network_cards_two_devices() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    let [card] = nvidia_cards(&rig.root());
    let switch = card.parent().parent();
    switch.port(1).add("0000:2a:00.0", "0x10de");
    let functions = [0, 1].map(|function| switch.port(2).add(&format!("0001:00:00.{function}"), "0x15b3"));
    let devices = [0, 1].map(|at| functions[at].with_rdma(&format!("mlx5_{at}"), at as u32));
    let _plugin = rig.start_nvidia(&driver, ON);
    devices[1].set_up(false);
    rig.expect_faults(&["GPU-1 degraded: port 1 of its RDMA device mlx5_1 is down"]);
    devices.iter().for_each(Rdma::hide);
    functions[0].with_rdma("mlx5_bond_0", 2);
    rig.expect_faults(&[]);
    expect_nearest(&rig, "mlx5_bond_0|mlx5_bond_0");
}

#[test]
fn unused_ports_missing_counters_and_a_device_in_a_pods_namespace_are_no_faults() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", &"ok\n".repeat(5)));
    let cards: [_; 5] = nvidia_cards(&rig.root());
    let [unused, without_counters, refusing, moved, last] =
        [0, 1, 2, 3, 4].map(|at| rdma_beside(&cards[at], at as u32));
    let management = Function::switch(&rig.root(), 7).port(0).add_rdma(9);
    unused.set_up(false);
    fs::remove_dir_all(without_counters.path("counters")).unwrap();
    fs::remove_file(refusing.path("counters/link_downed")).unwrap();
    fs::create_dir(refusing.path("counters/link_downed")).unwrap();
    let _plugin = rig.start_nvidia(&driver, ON);

    management.set_up(false);
    moved.hide();
    fs::remove_dir(refusing.path("counters/link_downed")).unwrap();
    // The last card's fault shows when a scan has seen each step.
    for count in [10, 20] {
        [&unused, &refusing].iter().for_each(|device| _ = device.set("counters/link_downed", count));
        last.set_up(false);
        rig.expect_faults(&["GPU-4 degraded: port 1 of its RDMA device mlx5_4 is down"]);
        last.set_up(true);
        rig.expect_faults(&[]);
    }
    expect_nearest(&rig, "mlx5_0|mlx5_1|mlx5_2|mlx5_3|mlx5_4");
}

#[test]
fn cards_on_one_switch_divide_the_devices_that_are_for_jobs_and_keep_them_when_one_is_lost() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    let [card] = nvidia_cards(&rig.root());
    card.parent().parent().port(1).add("0000:2a:00.0", "0x10de");
    let [unused, first, storage, function, _] = [0, 1, 2, 3, 10].map(|number| rdma_beside(&card, number));
    unused.set_up(false);
    storage.set("link_layer", "Ethernet");
    std::os::unix::fs::symlink("..", function.function.path("physfn")).unwrap();
    let _plugin = rig.start_nvidia(&driver, ON);
    expect_nearest(&rig, "mlx5_1|mlx5_10");
    assert_contains(rig.run("status"), "GPU-1  0000:2a:00.0  healthy  0 used, 1 free  near mlx5_10\n");

    first.unplug();
    rig.expect_faults(&[&DOWN.replace("mlx5_0", "mlx5_1")]);
    driver.set("lost\nok");
    rig.expect_faults(&["GPU-0 unhealthy: it does not answer"]);
    assert_eq!(rig.cards()[1]["rdma"], serde_json::json!(["mlx5_10"]));
}

#[test]
fn a_shared_host_bridge_or_a_single_bridge_pairs_nothing() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", "ok\nok"));
    let bus = Function::host_bridge(&rig.root(), 0);
    // The first card is as in a virtual machine, and the second has a root port.
    let bridge = bus.add("0000:00:03.0", "0x1b36");
    bridge.add("0000:1a:00.0", "0x10de");
    bridge.add_rdma(0);
    bus.add("0000:00:01.0", "0x8086").add("0000:2a:00.0", "0x10de");
    bus.add("0000:00:02.0", "0x8086").add_rdma(1);
    let plugin = rig.start_nvidia(&driver, ON);
    expect_nearest(&rig, "|");
    rig.kubelet.expect_grant(GPU, "GPU-1", "NVIDIA_VISIBLE_DEVICES=GPU-1");
    plugin.wait_for_log("GPU-1 has no RDMA device for jobs on its PCIe switch");
}

#[test]
fn a_container_gets_its_cards_devices_only_with_the_key() {
    let (rig, driver, _) = node();
    let plugin = rig.start_nvidia(&driver, "");
    expect_nearest(&rig, "mlx5_0|mlx5_1");
    rig.kubelet.expect_grant(GPU, "GPU-1", "NVIDIA_VISIBLE_DEVICES=GPU-1");
    drop(plugin);

    let plugin = rig.start_nvidia(&driver, ON);
    let of_second = "rw:/dev/infiniband/rdma_cm rw:/dev/infiniband/uverbs21";
    rig.kubelet.expect_grant(
        GPU,
        "GPU-1",
        &format!("NVIDIA_VISIBLE_DEVICES=GPU-1 NCCL_IB_HCA==mlx5_1:1 {of_second}"),
    );
    let both = format!("NVIDIA_VISIBLE_DEVICES=GPU-0,GPU-1 {of_second}");
    rig.kubelet.expect_grant(
        GPU,
        "GPU-0 GPU-1",
        &format!("{both} NCCL_IB_HCA==mlx5_0:1,mlx5_1:1 rw:/dev/infiniband/uverbs20"),
    );

    rig.unplug("infiniband/uverbs20");
    plugin.wait_for_log("GPU-0: containers do not get mlx5_0");
    wait_for(
        || rig.kubelet.grant(GPU, "GPU-0 GPU-1"),
        |grant| grant.contains(&"NCCL_IB_HCA==mlx5_1:1".into()),
    );
}

#[test]
fn intels_card_has_the_device_on_the_switch_above_its_own_bridges() {
    let rig = Rig::new();
    let device = rdma_beside(&Gpu::new(0, 0).plug_into_switch(&rig.root()), 3);
    let _plugin = rig.start("source: intel, rdma: true");
    assert_contains(rig.kubelet.grant("gpu.intel.com/i915", "card0-0").join(" "), "NCCL_IB_HCA==mlx5_3:1");
    device.set_up(false);
    rig.expect_faults(&["card0 degraded: port 1 of its RDMA device mlx5_3 is down"]);
}

#[test]
fn a_device_in_switchdev_mode_is_neither_watched_nor_named_to_nccl() {
    let (rig, driver, [first, second]) = node();
    // Port 1 stands for the host, port 2 for a virtual function, and the last is the uplink.
    let to_switchdev = |device: &Rdma| {
        for port in [2, 3] {
            device.set(&format!("../{port}/state"), "4: ACTIVE");
        }
    };
    to_switchdev(&first);
    first.set_up(false);
    let plugin = rig.start_nvidia(&driver, ON);
    expect_nearest(&rig, "|mlx5_1");
    rig.kubelet.expect_grant(GPU, "GPU-0", "NVIDIA_VISIBLE_DEVICES=GPU-0 rw:/dev/infiniband/rdma_cm");
    drop(plugin);

    // An operator may change the mode after linkmap has seen the device.
    to_switchdev(&second);
    second.set_up(false);
    let plugin = rig.start_nvidia(&driver, ON);
    plugin.wait_for_log("GPU-1: containers do not get mlx5_1, which is in switchdev mode");
    rig.kubelet.expect_grant(GPU, "GPU-1", "NVIDIA_VISIBLE_DEVICES=GPU-1");
    rig.expect_faults(&[]);
}

#[test]
fn a_subnet_management_device_does_not_take_the_place_of_its_parent() {
    let (rig, driver, [first, second]) = node();
    // The second parent is in a pod's namespace, so the order of reading cannot hide a mistake.
    second.hide();
    for (device, name, number) in [(&first, "smi0", 5), (&second, "smi1", 6)] {
        device.function.with_rdma(name, number).set_up(false);
    }
    let _plugin = rig.start_nvidia(&driver, ON);
    expect_nearest(&rig, "mlx5_0|");
    second.show();
    expect_nearest(&rig, "mlx5_0|mlx5_1");
    assert_contains(rig.kubelet.grant(GPU, "GPU-0 GPU-1").join(" "), "NCCL_IB_HCA==mlx5_0:1,mlx5_1:1");
    rig.expect_faults(&[]);
}
