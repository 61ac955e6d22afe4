//! The chart with `api: dra`: its classes, its examples and its rights.

use linkmap_tests::{assert_contains, cluster::*, dra::*, wait_for, write};
use serde_json::{Value, json};

use super::{INSTALL, load_images, refusal, restrict, restricted, rolled_out};

cluster_test!(the_demo_and_each_template_get_their_cards_and_the_policy_confines_the_plugin);
fn the_demo_and_each_template_get_their_cards_and_the_policy_confines_the_plugin() {
    load_images();
    restrict("default");
    let values = json!({
        "sources": [{"source": "dev", "api": "dra", "name": "example.com/zero", "match": "^zero$"},
                    {"source": "file", "api": "dra", "name": "example.com/accel", "file": "demo.json"}],
        "dra": {"classes": [{"name": "zero", "resource": "example.com/zero", "extendedResourceName": "example.com/zero"}]},
    });
    sh(&format!("{INSTALL} -f deploy/values/dra-demo.yaml"));
    sh("kubectl apply -f deploy/examples/dra-require.yaml -f deploy/examples/dra-demo-pod.yaml");
    let cards = "LINKMAP_EXAMPLE_COM_ACCEL=accel4,accel5,accel6,accel7\n";
    wait_for(|| sh("kubectl logs dra-demo || true"), |log| log == cards);

    write(scratch("values.json"), values.to_string());
    sh(&format!("{INSTALL} -f $TESTBED_STATE/values.json"));
    rolled_out();
    sh("kubectl apply -f deploy/examples/dra-prefer.yaml -f deploy/examples/dra-lanes.yaml");
    create([template("zero", any("zero", 1))]);
    let run = |name: &str, template: &str, variable: &str| {
        create([restricted(pod_from_template(name, template))]);
        Pod::wait_for(name, "Running").env("main")[&format!("LINKMAP_EXAMPLE_COM_{variable}")].clone()
    };
    assert_eq!(run("unlinked", "best-4", "ACCEL"), "accel0,accel1,accel2,accel3");
    // The class for whole cards must not take the node under /dev.
    create([restricted(pod_from_template("single", "best-1"))]);
    wait_for(|| Pod::get("single"), |pod| pod.message().contains("cannot allocate all claims"));
    assert_eq!(run("zero", "zero", "ZERO"), "zero");
    sh("kubectl delete pod single unlinked");
    assert_eq!(run("wide", "wide-2", "ACCEL"), "accel2,accel3");
    create([restricted(pod_from_template("too-narrow", "wide-2"))]);
    wait_for(|| Pod::get("too-narrow"), |pod| pod.message().contains("cannot allocate all claims"));

    assert_policy_confines_the_plugin();
    sh(
        "helm install second deploy/helm/linkmap -n linkmap -f deploy/values/dra-intel.yaml --set nodeSelector.kind=other",
    );
    assert_eq!(sh("kubectl get deviceclasses -o jsonpath={..metadata.name}"), "intel-i915 linkmap zero");

    sh("helm uninstall linkmap -n linkmap; kubectl get deviceclass linkmap");

    let old =
        sh("helm template linkmap deploy/helm/linkmap -f deploy/values/dra-intel.yaml --kube-version 1.29.4");
    assert!(!old.contains("DeviceClass") && !old.contains("Policy\n") && !old.contains("resourceslices"));
}

fn assert_policy_confines_the_plugin() {
    let policy = wait_for(
        || object("validatingadmissionpolicy linkmap-linkmap-slices")["status"].take(),
        |status| status["typeChecking"].is_object(),
    );
    assert_eq!(policy["typeChecking"], json!({}));

    let pod =
        sh("kubectl -n linkmap get pod -l app.kubernetes.io/component=plugin -o jsonpath={..metadata.uid}");
    let token = sh(&format!("cat /var/lib/kubelet/pods/{pod}/volumes/*projected/*/token"));
    let slice_with = |name: &str, changes: Value| {
        let mut slice = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": slice()["spec"]});
        json_patch::merge(&mut slice["spec"], &changes);
        slice
    };
    let elsewhere = json!({"nodeName": "other", "pool": {"name": "other"}});
    create([fake_node("other", "a.b/c", 1), slice_with("other-linkmap", elsewhere.clone())]);
    for (name, changes, reason) in [
        ("node1-linkmap", elsewhere, "for its own node"),
        ("node1-linkmap", json!({"pool": {"name": "other"}}), "for its own node"),
        ("node1-linkmap", json!({"driver": "nic.example"}), "for its own node"),
        ("node1-linkmap", json!({"nodeName": null, "allNodes": true}), "for its own node"),
        ("third-linkmap", json!({}), "must name its slice after its node"),
    ] {
        write(scratch("slice.json"), slice_with(name, changes).to_string());
        assert_contains(
            refusal(&format!("kubectl --token={token} create -f $TESTBED_STATE/slice.json")),
            reason,
        );
    }

    write(scratch("slice.json"), json!({"spec": {"devices": []}}).to_string());
    sh("kubectl create clusterrole looks --verb=get --resource=resourceslices");
    sh("kubectl create clusterrolebinding looks --clusterrole=looks --serviceaccount=linkmap:linkmap-plugin");
    let patch = format!(
        "kubectl --token={token} patch resourceslice other-linkmap --type=merge --patch-file $TESTBED_STATE/slice.json"
    );
    assert_contains(refusal(&patch), "for its own node");
    assert_contains(
        refusal(&format!("kubectl --token={token} delete resourceslice other-linkmap")),
        "forbidden",
    );
}
