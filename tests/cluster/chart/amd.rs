//! AMD's cards and partitions, from the chart to a workload.

use std::path::Path;

use linkmap_tests::{
    amd::{KFD_NODES, Machine, address, hide_kfd},
    cluster::*,
    nfd::StandInNfd,
    wait_for,
};

use super::{INSTALL, load_images, rolled_out};

/// Installs the chart for a root of faked files, and gives the host a real node for each file in the root's /dev.
fn install(root: &Path, flags: &str) {
    let root = root.display();
    sh(&format!(
        "cd {root}; mkdir -p /dev/dri
         if ! test -L dev; then find dev -type f -exec mknod -m 666 /{{}} c 1 5 ';'; rm -r dev; ln -s /dev dev; fi"
    ));
    sh(&format!("{INSTALL} -f deploy/values/amd.yaml --set host.root={root},sidecar.interval=1 {flags}"));
}

fn privileged_pods() -> String {
    sh("kubectl -n linkmap get daemonsets -o jsonpath={..privileged}")
}

cluster_test!(a_pod_on_an_mi250x_gets_the_four_link_pair_and_kfd_without_any_privilege);
fn a_pod_on_an_mi250x_gets_the_four_link_pair_and_kfd_without_any_privilege() {
    load_images();
    let (nfd, root) = (StandInNfd::start(), scratch("root"));
    Machine::mi250x(&root);
    hide_kfd(&root);
    // Of these, only the cards 2 and 3 have four links between them.
    install(&root, "--set-json 'sources=[{\"source\": \"amd\", \"except\": [1, 5, 7]}]'");
    rolled_out();
    assert_eq!(privileged_pods(), "");
    nfd.wait_for_fact("amd.mesh-lanes", Some("4"));
    wait_for_allocatable("amd.com/gpu", 5);

    create([pod("pair", "amd.com/gpu", 2)]);
    let pair = Pod::wait_for("pair", "Running");
    assert_eq!(holdings()[pair.uid()], [address(2), address(3)]);
    let nodes = sh("kubectl exec pair -- sh -c 'head -c1 /dev/kfd >/dev/null && cd /dev/dri && echo *'");
    assert_eq!(nodes, "card16 card24 renderD144 renderD152\n");
}

cluster_test!(partitions_need_their_right_and_are_withheld_while_a_pod_holds_their_card);
fn partitions_need_their_right_and_are_withheld_while_a_pod_holds_their_card() {
    load_images();
    let (nfd, root) = (StandInNfd::start(), scratch("root"));
    let machine = Machine::mi300x(&root, &["SPX", "QPX"]);
    let kfd = root.join(KFD_NODES).display().to_string();
    // Root without capabilities may not read another user's files.
    sh(&format!("chown nobody {kfd}/[1-9]*/properties; chmod 600 {kfd}/[1-9]*/properties"));
    install(&root, "");
    wait_for_allocatable("amd.com/gpu", 1);
    wait_for(
        || sh("kubectl -n linkmap logs ds/linkmap-plugin || true"),
        |log| log.contains("needs to be privileged"),
    );
    create([pod("whole", "amd.com/gpu", 1)]);
    let whole = Pod::wait_for("whole", "Running");

    install(&root, "--set 'sources[0].source=amd,sources[0].partitions=mixed,plugin.watchPods=true'");
    wait_for(privileged_pods, |now| now == "true true");
    nfd.wait_for_fact("amd.partitions", Some("4"));
    wait_for_allocatable("amd.com/qpx_nps1", 4);
    machine.set_mode(0, "QPX");
    nfd.wait_for_fact("amd.partitions", Some("8"));
    wait_for(|| real_node()["status"]["capacity"]["amd.com/qpx_nps1"].clone(), |count| count == "8");
    wait_for_allocatable("amd.com/qpx_nps1", 4);
    whole.assert_undisturbed();
    sh("kubectl delete pod whole");
    wait_for_allocatable("amd.com/qpx_nps1", 8);
}
