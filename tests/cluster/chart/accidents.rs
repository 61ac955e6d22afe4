//! The chart's pods through deleted directories, and through the removal of the last rule with `api: dra`.

use linkmap_tests::{
    assert_contains, cluster::*, dra::*, nfd::StandInNfd, wait_for, wait_for_text, wait_until, write,
};
use serde_json::json;

use super::{INSTALL, load_images, rolled_out};
use crate::ACCEL;

const PLUGIN: &str = "kubectl -n linkmap exec ds/linkmap-plugin -- linkmap-plugin";

/// Counts the restarts of a component's container, if that is ready.
fn restarts(component: &str) -> Option<u64> {
    let pods = api(&format!(
        "/api/v1/namespaces/linkmap/pods?labelSelector=app.kubernetes.io/component={component}"
    ));
    let status = &pods["items"][0]["status"]["containerStatuses"][0];
    status["restartCount"].as_u64().filter(|_| status["ready"] == true)
}

cluster_test!(the_pods_recover_from_deleted_directories_and_forget_nothing);
fn the_pods_recover_from_deleted_directories_and_forget_nothing() {
    load_images();
    sh(&format!("{INSTALL} -f deploy/values/dra-demo.yaml --set sidecar.interval=1"));
    rolled_out();
    create([class_of("accel", ACCEL), template("one", any("accel", 1)), pod_from_template("first", "one")]);
    Pod::wait_for("first", "Running").env("main");

    let specs = spec_files();
    sh(&format!("rm -r {CDI}"));
    wait_until(|| restarts("plugin") == Some(1));
    wait_for(spec_files, |now| *now == specs);
    restart_container("first");
    create([pod_from_template("second", "one")]);
    Pod::wait_for("second", "Running");

    // No program can write these records again before it has restarted.
    sh(&format!("{PLUGIN} cordon accel7 --reason fan"));
    wait_until(|| !ids_with(&slice(), "id").contains("accel7"));
    sh(&format!("mv {FEATURES} {FEATURES}.old; rm -r {FEATURES}.old"));
    wait_until(|| [restarts("plugin"), restarts("sidecar")] == [Some(2), Some(1)]);
    wait_for_text(format!("{FEATURES}/linkmap-file.txt"), "file.count=8");
    StandInNfd::start().wait_for_fact("file.count", Some("8"));
    let status = sh(&format!("{PLUGIN} status"));
    ["fan", "pod default/first", "pod default/second"].iter().for_each(|part| assert_contains(&status, part));
}

cluster_test!(pods_with_claims_end_after_the_last_dra_rule_is_removed_and_then_its_rights_go);
fn pods_with_claims_end_after_the_last_dra_rule_is_removed_and_then_its_rights_go() {
    load_images();
    let install = |api: &str| {
        let rule = json!({"source": "file", "file": "demo.json", "name": ACCEL, "api": api});
        let values =
            json!({"nodeGroups": [{"name": "all", "sources": [rule]}], "sidecar": {"enabled": false}});
        write(scratch("values.json"), values.to_string());
        let notes = sh(&format!("{INSTALL} -f $TESTBED_STATE/values.json"));
        rolled_out();
        notes.contains("The plugin keeps its rights for DRA")
    };
    assert!(!install("dra"));
    create([class_of("accel", ACCEL), template("one", any("accel", 1)), pod_from_template("holder", "one")]);
    Pod::wait_for("holder", "Running");

    assert!(install("device-plugin"));
    wait_for_allocatable(ACCEL, 7);
    wait_for_slice("id", "");
    assert!(install("device-plugin"));
    sh("kubectl delete pod holder --timeout=1m");
    wait_for_allocatable(ACCEL, 8);
    assert_eq!(spec_files(), [""; 0]);

    wait_until(|| sh("kubectl get resourceclaims -o name").is_empty());
    assert!(!install("device-plugin"));
    assert!(!sh("helm get manifest linkmap -n linkmap").contains("resourceslices"));

    // Without API access, the plugin mounts only its own directory of NFD's.
    sh(&format!("{} cordon accel7", PLUGIN.replace("ds/linkmap-plugin", "ds/linkmap-all-plugin")));
    wait_for_allocatable(ACCEL, 7);
    sh(&format!("rm -r {FEATURES}/.linkmap"));
    wait_until(|| restarts("plugin") == Some(1));
    assert_contains(sh(&format!("cat {FEATURES}/.linkmap/cordons/*")), "accel7");
}
