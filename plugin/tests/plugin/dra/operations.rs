//! Checks cordons, `status`, the log of grants and Events under DRA.

use super::*;
use crate::events::wait_for_events;

#[test]
fn a_cordoned_card_leaves_the_slice_and_only_its_holder_keeps_it() {
    let node = Node::new();
    node.api.set_cluster(36, true);
    let driver = node.start(&dra_rule(""));
    node.expect("id", "gpu2 gpu3 gpu0 gpu1");
    node.allocate("holder", "gpu2");
    let given = driver.kubelet.prepare("holder").unwrap();
    node.allocate("late", "gpu0");

    assert_contains(node.rig.run("cordon gpu2"), "the pods that hold it keep running");
    node.rig.run("cordon gpu0");
    node.expect("id", "gpu1 gpu3");
    assert_eq!(driver.kubelet.prepare("holder").unwrap(), given);
    assert_contains(driver.kubelet.prepare("late").unwrap_err(), "gpu0 of example.com/accel is cordoned");
    assert_eq!(
        driver.kubelet.watch_health("v1alpha1")(),
        "gpu0=Healthy gpu1=Healthy gpu2=Healthy gpu3=Healthy"
    );

    node.rig.run("uncordon gpu0");
    driver.kubelet.prepare("late").unwrap();
}

#[test]
fn status_names_each_claim_with_its_pod_its_container_and_its_shares() {
    let node = Node::new();
    node.api.set_cluster(36, true);
    let driver = node.start(&dra_rule("share: {memory: 1Gi}"));
    let share = |request, id, size| {
        let mut result = node.result(request, id);
        (result["shareID"], result["consumedCapacity"]) = (json!(request), json!({"memory": size}));
        result
    };
    node.allocate_results("p", json!([share("large", "gpu0", "3Gi"), share("small", "gpu1", "1Gi")]));
    let container = |name, claim| json!({"name": name, "resources": {"claims": [claim]}});
    let containers = [
        container("all", json!({"name": "cards"})),
        container("one", json!({"name": "cards", "request": "small"})),
    ];
    node.api.apply("pods/p", json!({"spec": {"containers": containers}}));
    driver.kubelet.prepare("p").unwrap();

    let expected = "example.com/accel (in units of 1024 MiB)\n\
                    \x20 gpu0  healthy  3 used, 5 free  4 lanes to gpu1\n\
                    \x20   held by pod default/p, container all, claim default/p, 3 of 8 shares\n\
                    \x20 gpu1  healthy  1 used, 7 free  4 lanes to gpu0\n\
                    \x20   held by pod default/p, container all, claim default/p, 1 of 8 shares\n\
                    \x20   held by pod default/p, container one, claim default/p, 1 of 8 shares\n";
    wait_for(|| node.rig.run("status"), |status| status.starts_with(expected));

    drop(driver);
    let alone =
        linkmap_tests::process::succeeds(node.rig.command(&dra_rule("share: {memory: 1Gi}")).arg("status"));
    assert_contains(
        alone,
        "3 used, 5 free  4 lanes to gpu1\n    held by pod p, claim default/p, 3 of 8 shares\n",
    );
}

#[test]
fn a_claims_cards_are_explained_and_its_pod_is_told_of_their_faults() {
    let node = Node::new();
    let driver = node.start(&dra_rule(""));
    for (name, ids) in [("single", "gpu3"), ("pair", "gpu1 gpu2")] {
        node.allocate(name, ids);
        driver.kubelet.prepare(name).unwrap();
    }
    driver.process.wait_for_log(&format!(
        "gpu1,gpu2 of {ACCEL}, which links do not connect, with 0 lanes (24 on an idle node) and width 0 (24 on an idle node); \
         to replay it: pick --resource {ACCEL} --size 2 --free gpu0,gpu1,gpu2\n"
    ));
    assert_contains(
        &wait_for_events(&node.api, 1)[0],
        "Pod pair UnlinkedCards the container main has gpu1,gpu2",
    );
    node.rig.edit_topology(|topology| topology["devices"][3]["healthy"] = false.into());
    assert_contains(&wait_for_events(&node.api, 3)[2], "Pod single CardFailed gpu3");
}

#[test]
fn clean_up_keeps_a_claims_spec_until_its_pod_has_gone() {
    let node = Node::new();
    let mut driver = node.start(&dra_rule(""));
    node.allocate("a", "gpu0");
    driver.kubelet.prepare("a").unwrap();
    driver.process.stop(Signal::KILL);
    let clean_up = || crate::clean_up::clean_up(&node.rig, &node.api);
    assert_contains(linkmap_tests::process::fails(&mut clean_up()), "use linkmap's files: default/a");
    assert_eq!(node.specs(), ["linkmap-a.json"]);

    let record = node.rig.path("features/.linkmap/plugin-claims/a.json");
    let whole = read(&record);
    write(&record, "{");
    assert_contains(linkmap_tests::process::fails(&mut clean_up()), "a.json");
    assert_eq!(node.specs(), ["linkmap-a.json"]);
    write(&record, whole);

    node.delete("a");
    linkmap_tests::process::succeeds(&mut clean_up());
    assert_eq!(node.specs(), [""; 0]);
    assert_eq!(std::fs::read_dir(node.rig.path("plugins_registry")).unwrap().count(), 0);
}

#[test]
fn a_node_group_without_dra_respects_another_groups_claims_and_leaves_them_alone() {
    let node = Node::new();
    let mut driver = node.start(&dra_rule(""));
    node.allocate("a", "gpu0");
    driver.kubelet.prepare("a").unwrap();
    driver.process.stop(Signal::TERM);
    std::fs::remove_dir_all(node.rig.path("cdi")).unwrap();

    let _other = Process::start(node.command(&file_rule("")).args(["--node-group", "plain"]));
    node.rig.kubelet.expect(ACCEL, "!gpu0 gpu1 gpu2 gpu3");
    assert_eq!(node.specs(), [""; 0]);
    assert_eq!(std::fs::read_dir(node.rig.path("plugins_registry")).unwrap().count(), 0);

    assert_eq!(node.start(&dra_rule("")).kubelet.unprepare("a"), "");
    node.rig.kubelet.expect(ACCEL, "gpu0 gpu1 gpu2 gpu3");
}

#[test]
fn clean_up_needs_no_checkpoint_on_a_node_that_has_only_served_dra() {
    let node = Node::new();
    let directory = node.rig.path("root/usr/local/vgpu/linkmap").join("0".repeat(32));
    std::fs::create_dir_all(&directory).unwrap();
    linkmap_tests::process::succeeds(&mut crate::clean_up::clean_up(&node.rig, &node.api));
    assert!(!directory.exists());
}
