//! Checks what does and does not end a claim's hold on its devices.

use std::fs;

use super::*;
use crate::state::{entries, wait_for_sweep};

const UID: &str = "0123456789abcdef0123456789abcdef";

#[test]
fn a_claim_whose_record_was_lost_keeps_its_card_from_the_other_api() {
    let node = Node::new();
    let mut driver = node.start(&dra_rule(""));
    node.allocate("a", "gpu0");
    driver.kubelet.prepare("a").unwrap();
    let record = node.rig.path("features/.linkmap/plugin-claims/a.json");
    let whole = read(&record);
    write(&record, &whole[..whole.len() / 2]);
    wait_until(|| read(&record) == whole);

    // The plugin may be writing into it.
    wait_until(|| fs::remove_dir_all(record.parent().unwrap()).is_ok());
    node.rig.reload(&driver.process, &format!("{{{}}}", file_rule("")));
    node.rig.kubelet.expect(ACCEL, "!gpu0 gpu1 gpu2 gpu3");
    driver.process.stop(Signal::TERM);
    assert_eq!(read(&record), whole);

    let driver = node.start(&file_rule(""));
    wait_until(|| node.rig.kubelet.lists(ACCEL).len() > 1);
    assert_contains(node.rig.kubelet.allocate(ACCEL, "gpu0").unwrap_err(), "is unhealthy");
    assert_eq!(driver.kubelet.unprepare("a"), "");
    node.rig.kubelet.expect(ACCEL, "gpu0 gpu1 gpu2 gpu3");
}

#[test]
fn a_node_group_sees_the_claims_that_are_prepared_after_its_start() {
    let node = Node::new();
    node.api.set_cluster(36, true);
    node.rig.touch("/usr/local/vgpu/libvgpu.so");
    let hami = "share: {memory: 1Gi, limit: hami}";
    let mut other =
        node.command(&format!("source: file, file: topology.json, name: a.b/c, only: [3], {hami}"));
    let _other = Process::start(other.args(["--node-group", "plain"]));
    node.rig.kubelet.wait_for_list("a.b/c");

    let driver = node.start(&dra_rule(&format!("only: [0], {hami}")));
    let mut share = node.result("cards", "gpu0");
    (share["shareID"], share["consumedCapacity"]) = (json!("s"), json!({"memory": "1Gi"}));
    node.allocate_results("a", json!([share]));
    driver.kubelet.prepare("a").unwrap();
    drop(driver);
    let directory = entries(node.rig.path("root/usr/local/vgpu/linkmap")).remove(0);
    node.rig.checkpoint(&[]);
    wait_for_sweep(&node.rig);
    wait_for_sweep(&node.rig);
    assert!(directory.exists());
}

#[test]
fn only_intels_monitoring_resource_holds_no_card() {
    let node = Node::new();
    node.api.apply("pods/p", json!({"spec": {"nodeName": "n"}}));
    node.rig.checkpoint(&[["p", "main", "a.b/gpu-monitoring", "gpu0"]]);
    let _driver = node.start(&dra_rule(""));
    node.expect("id", "gpu2 gpu3 gpu1");
}

#[test]
fn a_claim_is_not_unprepared_while_its_deleted_pod_has_processes() {
    for (file, running, stopped) in
        [("cgroup.events", "populated 1\n", "populated 0\n"), ("pids.current", "2\n", "0\n")]
    {
        let node = Node::new();
        let driver = node.start(&dra_rule(""));
        node.allocate(UID, "gpu0");
        driver.kubelet.prepare(UID).unwrap();
        let file = node.rig.path(&format!("root/sys/fs/cgroup/kubepods/pod{UID}/{file}"));
        write(&file, running);
        node.delete(UID);
        wait_until(|| !ids_with(&node.api.get(SLICE), "id").contains("gpu0"));
        assert_contains(driver.kubelet.unprepare(UID), "still has processes");
        assert_eq!(node.specs().len(), 1);

        write(&file, stopped);
        assert_eq!(driver.kubelet.unprepare(UID), "");
        assert_eq!(node.specs(), [""; 0]);
    }
}

#[test]
fn a_claim_that_the_kubelet_has_forgotten_is_released_once_its_pod_has_no_cgroup() {
    let node = Node::new();
    let driver = node.start_with(node.command(&dra_rule("")).arg("--clock-speed=100"));
    node.allocate(UID, "gpu0");
    driver.kubelet.prepare(UID).unwrap();
    let cgroup = node.rig.path(&format!("root/sys/fs/cgroup/kubepods/pod{UID}"));
    fs::create_dir_all(&cgroup).unwrap();
    node.delete(UID);
    driver.process.wait_for_log("was deleted and has not stopped");
    assert_contains(node.rig.run("status"), &format!("claim default/{UID}"));

    fs::remove_dir(cgroup).unwrap();
    driver.process.wait_for_log("released the claim");
    wait_until(|| {
        entries(node.rig.path("features/.linkmap/plugin-claims")).is_empty() && node.specs().is_empty()
    });
    node.allocate("b", "gpu0");
    driver.kubelet.prepare("b").unwrap();
}

#[test]
fn a_record_that_was_deleted_while_no_plugin_ran_is_made_again_from_its_claim() {
    let node = Node::new();
    let mut first = node.start(&dra_rule(""));
    node.allocate("a", "gpu0");
    first.kubelet.prepare("a").unwrap();
    first.process.stop(Signal::KILL);
    let record = node.rig.path("features/.linkmap/plugin-claims/a.json");
    let whole = read(&record);
    fs::remove_file(&record).unwrap();
    let _second = node.start(&dra_rule(""));
    wait_for(|| read(&record), |now| *now == whole);
}

#[test]
fn a_record_of_the_last_release_follows_its_link_too() {
    let node = Node::new();
    node.rig.touch("/dev/t0 /dev/t1");
    node.rig.link("cam", "t0");
    let rule = "source: dev, api: dra, name: example.com/camera, match: ^cam";
    let mut first = node.start(rule);
    node.allocate("a", "cam");
    let devices = first.kubelet.prepare("a").unwrap();
    first.process.stop(Signal::KILL);
    let path = node.rig.path("features/.linkmap/plugin-claims/a.json");
    let mut record = read_json(&path);
    record["state"]["spec"]["devices"][0].as_object_mut().unwrap().remove("givenNodes").unwrap();
    write(path, record.to_string());

    node.rig.link("cam", "t1");
    let _second = node.start(rule);
    wait_for(|| node.grant("a", &devices), |grant| grant[1] == "rw:/dev/t1>/dev/cam");
}
