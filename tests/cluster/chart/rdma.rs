//! Pods get the RDMA devices that are nearest to their cards.

use linkmap_tests::{
    cluster::*,
    dra,
    http::{Exporter, Reply},
    intel::Gpu,
    nfd::StandInNfd,
    pci::rdma_beside,
    xpum::Node,
};

use super::{INSTALL, load_images, rolled_out, week::wait_for_event};
use crate::I915;

/// Checks that the pod has the second card's device, and can open its nodes and no others.
#[track_caller]
fn assert_has_second_device(name: &str) {
    assert_eq!(Pod::wait_for(name, "Running").env("main")["NCCL_IB_HCA"], "=mlx5_1:1");
    let nodes =
        sh(&format!("kubectl exec {name} -- sh -c 'cd /dev/infiniband; head -qc1 * >/dev/null && echo *'"));
    assert_eq!(nodes.trim(), "rdma_cm uverbs21");
}

cluster_test!(under_both_apis_a_pod_avoids_the_card_whose_port_is_down_and_gets_its_own_cards_device);
fn under_both_apis_a_pod_avoids_the_card_whose_port_is_down_and_gets_its_own_cards_device() {
    load_images();
    let (nfd, root) = (StandInNfd::start(), scratch("root"));
    sh("mkdir $TESTBED_STATE/root; ln -s /dev $TESTBED_STATE/root/dev");
    let devices = [0, 1].map(|at| rdma_beside(&Gpu::new(at, at).plug_into_switch(&root), at));
    sh("for node in $(find /dev/dri /dev/infiniband -type f); do rm $node; mknod $node c 1 5; done");
    let _exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::ok(Node::new(2, 1, &[]).body()));
    let install = format!(
        "{INSTALL} --set host.root={},plugin.watchPods=true,sidecar.interval=1,sources[0].source=intel,sources[0].rdma=true",
        root.display()
    );
    sh(&install);
    rolled_out();
    nfd.wait_for_fact("intel.degraded", Some("false"));
    wait_for_allocatable(I915, 2);

    devices[0].set_up(false);
    nfd.wait_for_fact("intel.degraded", Some("true"));
    wait_for_event(
        "node node1",
        "card0 of gpu.intel.com/i915 is degraded: port 1 of its RDMA device mlx5_0 is down",
    );
    create([pod("counted", I915, 1)]);
    assert_has_second_device("counted");

    sh(&format!("kubectl delete pod counted; {install},sources[0].api=dra"));
    rolled_out();
    sh("kubectl apply -f deploy/examples/dra-prefer.yaml");
    linkmap_tests::wait_for(|| dra::devices(&dra::slice()).len(), |&count| count == 2);
    create([dra::pod_from_template("claimed", "best-1")]);
    assert_has_second_device("claimed");
}
