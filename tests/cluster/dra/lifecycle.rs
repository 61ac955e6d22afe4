//! Claims through restarts, reboots, upgrades and forced deletions.

use super::*;

fn force_delete(pod: &str) {
    sh(&format!("kubectl delete pod {pod} --force --grace-period=0 2>&1"));
}

fn containers_of(pod: &Pod) -> String {
    format!("$(ctr -n k8s.io containers ls -q 'labels.\"io.kubernetes.pod.uid\"=={}')", pod.uid())
}

cluster_test!(a_claim_outlives_restarts_a_lost_spec_an_upgrade_and_a_reboot);
fn a_claim_outlives_restarts_a_lost_spec_an_upgrade_and_a_reboot() {
    let mut first = start_with_pairs();
    let rule = rule("accel", "api: dra");
    create([pod_from_template("pair", "linked-2")]);
    let pair = Pod::wait_for("pair", "Running");
    wait_for_slice("group2", "gpu0 gpu1");
    let before = slice();
    assert_eq!(before["metadata"]["ownerReferences"][0]["uid"], real_node()["metadata"]["uid"]);

    first.stop(Signal::KILL);
    let mut older = start(&[&rule]);
    older.wait_for_log("is offered through DRA");
    assert_eq!(slice(), before, "a restart is no change");

    sh("$TESTBED restart-kubelet");
    let after = wait_for(slice, |now| now.is_object() && now["metadata"]["uid"] != before["metadata"]["uid"]);
    assert_eq!(devices(&after), devices(&before));
    pair.assert_undisturbed();

    let specs = spec_files();
    sh(&format!("rm -r {CDI}"));
    wait_for(spec_files, |now| *now == specs);

    // The newer driver has another config, so two writers would never come to rest.
    let nodes = "source: dev, api: dra, name: example.com/zero, match: ^zero$";
    let mut newer = start(&[&rule, nodes]);
    wait_for_slice("id", "gpu0 gpu1 gpu2 gpu3 zero");
    create([pod_from_template("second", "linked-2")]);
    assert_eq!(cards_of("second"), "gpu0,gpu1");
    wait_for_slice("group2", "");
    assert!(slice()["spec"]["pool"]["generation"].as_u64() < Some(8), "{}", slice());
    newer.stop(Signal::KILL);
    wait_for_slice("id", "gpu0 gpu1 gpu2 gpu3");
    sh("kubectl delete pod second");
    assert_eq!(spec_files(), specs);

    // A reboot ends the containers, wipes the specs and outdates the records.
    older.stop(Signal::KILL);
    sh(&format!(
        "$TESTBED stop-kubelet; for id in {}; do ctr -n k8s.io tasks kill -s KILL $id; done; rm -r {CDI}
         sed -i \"s/$(</proc/sys/kernel/random/boot_id)/earlier/\" {FEATURES}/.linkmap/plugin-claims/*",
        containers_of(&pair)
    ));
    let rebooted = Process::start(&mut plugin(&[&rule]));
    sh("$TESTBED restart-kubelet");
    wait_for(
        || {
            // The kubelet tries again after a minute, or when the pod changes.
            sh("kubectl annotate --overwrite pod pair nudge=$RANDOM");
            Pod::get("pair").0["status"]["containerStatuses"][0].take()
        },
        |status| status["restartCount"] == 1 && status["state"]["running"].is_object(),
    );
    assert_eq!(sh("kubectl exec pair -- sh -c 'echo /dev/accel-*'"), "/dev/accel-gpu2 /dev/accel-gpu3\n");
    rebooted.wait_for_log("gave the claim");
    assert_eq!(spec_files(), specs);
}

cluster_test!(a_card_goes_to_no_second_claim_until_the_first_is_unprepared);
fn a_card_goes_to_no_second_claim_until_the_first_is_unprepared() {
    let mut first = start_with_pairs();
    create([claim("all", any("accel", 4)), pod_with_claim("holder", "all")]);
    let holder = Pod::wait_for("holder", "Running");

    // This is what a scheduler does that allocates a card twice.
    let mut intruder = pod_with_claim("intruder", "twice");
    intruder["spec"]["schedulerName"] = "none".into();
    create([claim("twice", any("accel", 4)), intruder]);
    let reserved = json!([{"resource": "pods", "name": "intruder", "uid": Pod::get("intruder").uid()}]);
    let status = json!({"status": {"allocation": object("resourceclaim all")["status"]["allocation"], "reservedFor": reserved}});
    sh(&format!("kubectl patch resourceclaim twice --subresource=status --type=merge -p '{status}'"));
    create([
        json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "intruder"}, "target": {"name": NODE}}),
    ]);
    wait_for(|| sh("kubectl get events"), |events| events.contains("is held by the claim default/all"));
    sh("kubectl delete pod intruder; kubectl delete resourceclaim twice");
    holder.assert_undisturbed();
    assert_eq!(spec_files().len(), 1);

    // The scheduler gives the cards away at once, while the holder takes its time to stop.
    sh("kubectl delete pod holder");
    let mut slow = pod_from_template("slow", "all");
    slow["spec"]["containers"][0]["command"] = json!(["sh", "-c", "echo READY=1; sleep 86400"]);
    create([template("all", any("accel", 4)), slow]);
    Pod::wait_for("slow", "Running").env("main");
    create([pod_from_template("next", "all")]);
    wait_until_unschedulable("next");
    force_delete("slow");
    assert_eq!(cards_of("next"), "gpu0,gpu1,gpu2,gpu3");
    let log = first.log();
    assert!(
        log.find("unprepared the claim default/slow").unwrap()
            < log.find("gave the claim default/next").unwrap()
    );
    assert!(!log.contains("refused the claim default/next"));

    // Unprepare then comes when the claim is gone, and to a process that has not prepared it.
    first.signal(Signal::STOP);
    force_delete("next");
    wait_for(|| sh("kubectl get resourceclaims -o name"), |claims| !claims.contains("next"));
    first.stop(Signal::KILL);
    let _second = start(&[&rule("accel", "api: dra")]);
    super::churn::wait_until_all_is_unprepared();
    wait_for_slice("group2", "gpu2 gpu3 gpu0 gpu1");
}
