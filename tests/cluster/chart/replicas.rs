//! Several replicas of the manager and its scheduler.

use linkmap_tests::{assert_contains, cluster::*, wait_for, write};
use serde_json::{Value, json};

use super::{INSTALL, STOCK_SCHEDULER, load_images, load_scheduler_image, refusal, rolled_out};
use crate::{
    MEMORY,
    manager::{Burst, assert_burst_fills_cards_of_10_gib},
};

const LEASE: &str = "lease -n kube-system linkmap-scheduler-linkmap";

/// Returns the command that installs the manager, with this many cards of 10 GiB.
fn install(cards: u32) -> String {
    load_images();
    load_scheduler_image();
    let devices: Value =
        (0..cards).map(|card| json!({"id": format!("gpu{card}"), "memory_mib": 10240})).collect();
    let files = json!({"demo.json": {"version": 1, "devices": devices}});
    write(scratch("values.json"), json!({"files": files, "sidecar": {"enabled": false}}).to_string());
    format!("{INSTALL} -f deploy/values/manager.yaml -f $TESTBED_STATE/values.json {STOCK_SCHEDULER}")
}

fn managed(name: &str, gib: u32) -> Value {
    let mut pod = pod(name, MEMORY, gib);
    pod["spec"]["schedulerName"] = "linkmap".into();
    pod
}

fn managers() -> Vec<Pod> {
    let list = api("/api/v1/pods?labelSelector=app.kubernetes.io/component=manager");
    list["items"].as_array().unwrap().iter().cloned().map(Pod).collect()
}

/// Returns the name of the pod that holds the lease.
fn leader() -> String {
    let holder = sh(&format!("kubectl get {LEASE} --ignore-not-found -o jsonpath={{.spec.holderIdentity}}"));
    holder.split('_').next().unwrap().into()
}

fn binds(manager: &str) -> usize {
    sh(&format!("cat /var/log/pods/*_{manager}_*/manager/*.log")).matches(" bound ").count()
}

/// Runs a script, and meanwhile keeps checking the manager's pods.
fn run_checking(script: &str, check: impl Fn(&[Pod])) {
    std::thread::scope(|scope| {
        let running = scope.spawn(|| {
            sh(script);
            rolled_out();
        });
        while !running.is_finished() {
            check(&managers());
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
}

fn scheduler_runs(pod: &&Pod) -> bool {
    pod.0.pointer("/status/containerStatuses/1/state/running").is_some()
}

cluster_test!(the_leader_is_killed_in_a_burst_and_no_pod_fails_and_no_card_is_given_twice);
fn the_leader_is_killed_in_a_burst_and_no_pod_fails_and_no_card_is_given_twice() {
    let burst = Burst::new(16);
    sh(&format!("{} --set manager.replicas=2", install(burst.cards)));
    rolled_out();
    wait_for_allocatable(MEMORY, 10 * burst.cards);
    let first = wait_for(leader, |name| !name.is_empty());
    let standby = managers().iter().find(|pod| pod.name() != first).unwrap().name().to_owned();
    // Stopped processes are not restarted, as if their node had died.
    let processes = sh(&format!(
        "grep -lz '^HOSTNAME={first}$' /proc/[0-9]*/environ 2>/dev/null | cut -d/ -f3 | xargs || true"
    ));
    assert_eq!(processes.split_whitespace().count(), 2);

    burst.create(managed, || {
        wait_for(|| binds(&first), |&count| count >= quick_or_full(3, 10));
        sh(&format!("kill -STOP {processes}"));
    });
    wait_for(leader, |name| *name == standby);
    sh(&format!("kill -KILL {processes}"));

    assert_burst_fills_cards_of_10_gib(burst.least_gib);
    assert!(binds(&standby) > 0, "the kill came too late to test anything");
}

cluster_test!(an_upgrade_always_leaves_a_scheduler_and_releases_share_one_leader);
fn an_upgrade_always_leaves_a_scheduler_and_releases_share_one_leader() {
    let install = install(1);
    assert_contains(
        refusal(&format!("{install} --set manager.replicas=2,manager.timeShares=true")),
        "must be 1 with time shares",
    );

    sh(&install);
    sh(&format!("{install} --set manager.replicas=2"));
    rolled_out();

    let before = wait_for(leader, |name| !name.is_empty());
    run_checking(&format!("{install} --set manager.replicas=2,logFormat=json"), |pods| {
        let staying = pods.iter().filter(|pod| pod.text("/metadata/deletionTimestamp").is_empty());
        assert!(staying.filter(scheduler_runs).count() >= 2, "{pods:?}");
    });
    wait_for(leader, |name| !name.is_empty() && *name != before);
    create([managed("after", 1)]);
    Pod::wait_for("after", "Running");

    // Another release with that scheduler's name waits for the same lease.
    sh(&format!(
        "{} --set plugin.enabled=false --wait",
        install.replace("linkmap deploy/helm/linkmap -n linkmap", "second deploy/helm/linkmap -n second")
    ));
    let second = managers().iter().find(|pod| pod.name().starts_with("second")).unwrap().name().to_owned();
    assert!(!leader().starts_with("second") && binds(&second) == 0);
    sh("kubectl -n linkmap scale deployment linkmap-manager --replicas 0");
    wait_for(leader, |name| *name == second);
}
