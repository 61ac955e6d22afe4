//! Claims for cards together with network cards that are devices of their own.

use super::*;

cluster_test!(the_example_gives_each_linked_card_the_network_card_under_its_root);
fn the_example_gives_each_linked_card_the_network_card_under_its_root() {
    let root = |at: usize| json!([format!("pci0000:{at:02x}")]);
    install_topology("bridged-pairs", "accel", |topology| {
        (0..4).for_each(|at| topology["devices"][at]["pcie"] = root(at))
    });
    let nics: Value = (0..4).map(|at| json!({"id": format!("nic{at}"), "pcie": root(at)})).collect();
    write(scratch("nic"), json!({"version": 1, "devices": nics}).to_string());
    create([class_of("linkmap", ACCEL), class_of("dranet", "example.com/nic")]);
    sh("kubectl apply -f deploy/examples/dra-network.yaml");
    let _plugin = start(&[&rule("accel", "api: dra"), &rule("nic", "api: dra")]);
    wait_for_slice("group2", "gpu2 gpu3 gpu0 gpu1");

    let mut unscoped =
        object("resourceclaimtemplate linked-2-with-network")["spec"]["spec"]["devices"].take();
    unscoped["constraints"] = json!([{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]);
    create([template("unscoped", unscoped), pod_from_template("waiting", "unscoped")]);
    wait_until_unschedulable("waiting");

    create([pod_from_template("train", "linked-2-with-network")]);
    assert_eq!(cards_of("train"), "gpu2,gpu3");
    assert_eq!(Pod::get("train").env("main")["LINKMAP_EXAMPLE_COM_NIC"], "nic2,nic3");

    // The scheduler matches the devices of another driver in the same way, though none is here to prepare them.
    let device = |at: usize| json!({"name": format!("eth{at}"), "attributes": {"resource.kubernetes.io/pcieRoot": {"string": root(at)[0]}}});
    let pool = json!({"name": NODE, "generation": 1, "resourceSliceCount": 1});
    let spec =
        json!({"driver": "dra.net", "nodeName": NODE, "pool": pool, "devices": ([3, 2, 1, 0].map(device))});
    sh("kubectl delete deviceclass dranet");
    create([
        json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "other"}, "spec": spec}),
        class("dranet", "device.driver == 'dra.net'"),
        pod_from_template("other", "linked-2-with-network"),
    ]);
    let allocated =
        || sh("kubectl get resourceclaims -o jsonpath='{..results[?(@.driver==\"dra.net\")].device}'");
    wait_for(allocated, |devices| devices == "eth0 eth1");
}
