//! Checks `order: links` under the device plugin API.

use std::fs;

use itertools::Itertools;
use linkmap_tests::{
    amd::{Machine, address},
    assert_contains,
    process::{Process, fails},
    vendor::Driver,
    write,
};

use crate::{Rig, file_rule};

const GPU: &str = "nvidia.com/gpu";
/// Bridges join each of the first four cards to the next but one.
pub const CROSSED_BRIDGES: &str = "ok 2 2\nok 3 3\nok 0 0\nok 1 1\nok 5 5\nok 4 4";
pub const UNCROSSED: &str = "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=0,2,1,3";

/// Returns those of a container's variables that order its cards.
pub fn order_in(grant: Vec<String>) -> String {
    grant.iter().filter(|item| item.starts_with("CUDA_") || item.starts_with("ROCR_")).join(" ")
}

#[test]
fn nvidias_cards_are_numbered_in_pairs_only_on_request_and_only_where_that_gains() {
    let four = "GPU-3 GPU-0 GPU-1 GPU-2";
    for (keys, ids, expected) in [
        ("", four, ""),
        ("order: pci", four, ""),
        ("order: links", four, UNCROSSED),
        ("order: links, cdi-kind: a.b/c", four, UNCROSSED),
        ("order: links", "GPU-1 GPU-3 GPU-4 GPU-5", ""),
        ("order: links", "GPU-0 GPU-4 GPU-5", "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,2,0"),
        ("order: links, share: {replicas: 2}", "GPU-0::0 GPU-0::1 GPU-1::0 GPU-2::1 GPU-3::0", UNCROSSED),
    ] {
        let (rig, driver) = (Rig::new(), Driver::with("nvml", "", CROSSED_BRIDGES));
        let _plugin = Process::start(rig.command(&format!("source: nvidia, {keys}")).envs(driver.env()));
        assert_eq!(order_in(rig.kubelet.grant(GPU, ids)), expected, "{keys} {ids}");
    }
}

#[test]
fn amds_cards_are_counted_as_the_driver_found_them_and_not_by_address() {
    let rig = Rig::new();
    Machine::mi250x(&rig.root());
    let modules = [0, 1, 2, 3].map(address).join(" ");
    let plugin = rig.start("source: amd, order: links");
    assert_eq!(order_in(rig.kubelet.grant("amd.com/gpu", &modules)), "");
    assert_eq!(
        order_in(rig.kubelet.grant("amd.com/gpu", &[0, 2, 4, 6].map(address).join(" "))),
        "ROCR_VISIBLE_DEVICES=0,3,1,2"
    );
    drop(plugin);

    let rig = Rig::new();
    let machine = Machine::mi250x(&rig.root());
    fs::rename(machine.file(1, "drm/renderD136"), machine.file(1, "drm/renderD150")).unwrap();
    write(rig.root().join("dev/dri/renderD150"), "");
    let _plugin = rig.start("source: amd, order: links");
    assert_eq!(order_in(rig.kubelet.grant("amd.com/gpu", &modules)), "ROCR_VISIBLE_DEVICES=0,2,1,3");
}

#[test]
fn a_container_is_refused_before_the_order_could_hide_its_cards_of_another_resource() {
    let (rig, driver) = (Rig::new(), Driver::with("nvml", "", CROSSED_BRIDGES));
    let rules = "source: nvidia, cdi-kind: a.b/c, order: links, except: [5]}, {source: nvidia, cdi-kind: a.b/c, only: [5], name: a.b/other";
    let _plugin = Process::start(rig.command(rules).envs(driver.env()));
    let four = "GPU-0 GPU-1 GPU-2 GPU-3";
    rig.kubelet.wait_for_list("a.b/other");
    rig.checkpoint(&[]);
    rig.kubelet.allocate(GPU, four).unwrap();
    let lists = rig.kubelet.lists("a.b/other").len();
    std::thread::scope(|scope| {
        let refusal = scope.spawn(|| rig.kubelet.allocate("a.b/other", "GPU-5").unwrap_err());
        linkmap_tests::wait_until(|| rig.kubelet.lists("a.b/other").len() > lists);
        rig.checkpoint(&[["p", "main", GPU, four]]);
        assert_contains(refusal.join().unwrap(), "that covers both");
    });
}

#[test]
fn the_key_is_refused_where_it_could_not_work() {
    for (rule, cause) in [
        ("source: nvidia, order: links, share: {memory: 1Gi}", "does not go with `share.memory`"),
        ("source: amd, order: fastest", "`pci` or `links`"),
        (&file_rule("order: links"), "`order`"),
    ] {
        assert_contains(fails(Rig::new().command(rule).arg("check")), cause);
    }
}
