//! The main job: from xpumanager's exporter to a node's labels.

use linkmap_tests::{
    assert_contains,
    cluster::*,
    http::{Exporter, Reply},
    nfd::StandInNfd,
    read, read_json, repository, sample_sets, wait_for, wait_for_text, write,
    xpum::Node,
};
use serde_json::{Value, json};

use super::{INSTALL, load_images, rolled_out};
use crate::{I915, root_with_intel_cards};

cluster_test!(xpumanagers_pod_gets_plain_device_nodes_and_its_links_become_labels);
fn xpumanagers_pod_gets_plain_device_nodes_and_its_links_become_labels() {
    load_images();
    let (_nfd, root) = (StandInNfd::start(), root_with_intel_cards());
    let values = "-f deploy/values/intel.yaml --set sidecar.interval=1";
    sh(&format!("{INSTALL} {values} --set host.root={}", root.display()));

    // In the order of a real node: the exporter can start only once it has the monitoring resource.
    let mut xpumanager = pod("xpumanager", "gpu.intel.com/i915_monitoring", 1);
    xpumanager["spec"]["hostNetwork"] = true.into();
    create([xpumanager]);
    Pod::wait_for("xpumanager", "Running");
    let nodes = "card1 card10 card3 card4 renderD150 renderD156 renderD157 renderD159";
    let listing: String = nodes.split(' ').map(|node| format!("{node}: character special file\n")).collect();
    assert_eq!(sh("kubectl exec xpumanager -- sh -c 'cd /dev/dri; stat -c \"%n: %F\" *'"), listing);
    assert!(!sh("kubectl exec xpumanager -- cat /proc/mounts").contains("/dev/dri"));

    let exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::status(503, ""));
    for samples in sample_sets("xpum") {
        let (cases, body) = (read_json(samples.join("expected.json")), "max1550-x4.prom");
        let case =
            cases.as_array().unwrap().iter().find(|case| case["file"] == body && case["args"] == json!([]));
        exporter.reply([Reply::ok(read(samples.join(body)))]);
        for label in case.unwrap()["sorted"].as_array().unwrap() {
            let (key, value) = label.as_str().unwrap().split_once('=').unwrap();
            assert!(value.contains('-'), "the sample has no links");
            wait_for(|| real_node()["metadata"]["labels"][key].clone(), |now| now == value);
        }
    }
    rolled_out();

    sh(&format!("{INSTALL} --reuse-values --set 'sources[0].source=intel,sources[0].by-path=single'"));
    rolled_out();
    create([pod("workload", I915, 1)]);
    Pod::wait_for("workload", "Running");
    let kinds = sh("kubectl exec workload -- sh -c 'stat -c %F /dev/dri/by-path/*'");
    assert_eq!(kinds, "character special file\n".repeat(2));
}

/// Returns what the API server says to a dry run of this pod.
fn admission(namespace: &str, pod: &Value) -> String {
    write(scratch("pod.json"), pod.to_string());
    sh(&format!("kubectl create -n {namespace} --dry-run=server -f $TESTBED_STATE/pod.json 2>&1 || true"))
}

cluster_test!(
    the_monitoring_resource_is_only_for_pods_that_baseline_refuses_and_named_namespaces,
    ControlPlane
);
fn the_monitoring_resource_is_only_for_pods_that_baseline_refuses_and_named_namespaces() {
    const DENIED: &str = "opens every card";
    const ADMITTED: &str = "pod/spy created";
    sh("for name in tenant metrics; do kubectl create namespace $name; done");
    sh("kubectl label namespace tenant pod-security.kubernetes.io/enforce=baseline");
    sh(&format!(
        "{INSTALL} -f deploy/values/fleet.yaml --set 'plugin.intelMonitoringNamespaces={{metrics}}'"
    ));
    let status = || object("validatingadmissionpolicy linkmap-linkmap-intel-monitoring")["status"].take();
    assert_eq!(wait_for(status, |status| status["typeChecking"].is_object())["typeChecking"], json!({}));
    let spy = pod("spy", "gpu.intel.com/i915_monitoring", 1);
    wait_for(|| admission("tenant", &spy), |answer| answer.contains(DENIED));
    assert_contains(admission("metrics", &spy), ADMITTED);

    let mut in_init_container = with_init_container(pod("spy", "gpu.intel.com/xe_monitoring", 1));
    in_init_container["spec"]["containers"][0]["resources"] = json!({});
    for denied in [in_init_container, pod("spy", "gpu.intel.com/monitoring", 1)] {
        assert_contains(admission("default", &denied), DENIED);
    }
    for admitted in [pod("spy", I915, 1), pod("spy", "gpu.intel.com/i915_monitoring", 0)] {
        assert_contains(admission("tenant", &admitted), ADMITTED);
    }

    // The real Pod Security is the judge of what baseline refuses.
    let of_container = |key: &str, value: Value| {
        let mut changed = spy["spec"]["containers"][0].clone();
        changed[key] = value;
        json!({"containers": [changed]})
    };
    let context = |value| of_container("securityContext", value);
    for (change, breaks_baseline) in [
        (json!({"hostNetwork": true}), true),
        (json!({"hostPID": true}), true),
        (json!({"hostIPC": true}), true),
        (json!({"volumes": [{"name": "a", "hostPath": {"path": "/dev"}}]}), true),
        (json!({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}), true),
        (of_container("ports", json!([{"containerPort": 1, "hostPort": 1}])), true),
        (context(json!({"privileged": true})), true),
        (context(json!({"capabilities": {"add": ["CHOWN", "SYS_ADMIN"]}})), true),
        (context(json!({"appArmorProfile": {"type": "Unconfined"}})), true),
        (context(json!({"seLinuxOptions": {"type": "spc_t"}})), true),
        (json!({"hostNetwork": false, "volumes": [{"name": "a", "emptyDir": {}}]}), false),
        (json!({"securityContext": {"runAsUser": 0, "seccompProfile": {"type": "RuntimeDefault"}}}), false),
        (of_container("ports", json!([{"containerPort": 1}])), false),
        (context(json!({"privileged": false, "capabilities": {"add": ["MKNOD", "SYS_CHROOT"]}})), false),
        (context(json!({"seLinuxOptions": {"type": "container_engine_t", "level": "s0"}})), false),
    ] {
        let mut changed = spy.clone();
        json_patch::merge(&mut changed["spec"], &change);
        let expected = if breaks_baseline { [ADMITTED, "violates PodSecurity"] } else { [DENIED; 2] };
        for (namespace, part) in ["default", "tenant"].into_iter().zip(expected) {
            assert_contains(format!("{change}: {}", admission(namespace, &changed)), part);
        }
    }

    // `helm template` prints no notes, so a copy of the chart has them in an object.
    let notes = read(repository().join("deploy/helm/linkmap/templates/NOTES.txt"));
    sh("cp -r deploy/helm/linkmap $TESTBED_STATE/chart");
    write(
        scratch("chart/templates/notes.yaml"),
        r#"{{ define "notes" }}NOTES{{ end }}notes: {{ include "notes" . | quote }}"#
            .replace("NOTES", &notes),
    );
    for (version, has_policy) in [("1.29.4", false), ("1.30.0", true)] {
        let rendered = sh(&format!(
            "helm template a $TESTBED_STATE/chart -f deploy/values/intel.yaml --kube-version {version}"
        ));
        assert_eq!(rendered.contains("AdmissionPolicy"), has_policy);
        assert_eq!(rendered.contains("monitoring-quota.yaml"), !has_policy);
    }
    sh("kubectl apply -n metrics -f deploy/xpumanager/monitoring-quota.yaml");
    wait_for(
        || object("-n metrics resourcequota no-gpu-monitoring"),
        |quota| quota["status"]["used"].is_object(),
    );
    assert_contains(admission("metrics", &spy), "exceeded quota");
}

cluster_test!(the_patch_replaces_intels_sidecar_in_xpumanagers_pod);
fn the_patch_replaces_intels_sidecar_in_xpumanagers_pod() {
    load_images();
    let _exporter = Exporter::on("127.0.0.1:29999", Reply::ok(Node::bridged_pairs().body()));
    let intels = json!({
        "name": "xelink-sidecar", "image": "intel/intel-xpumanager-sidecar:0.32.1", "args": ["-v=2", "-allow-subdeviceless-links"],
        "volumeMounts": [{"name": "features-d", "mountPath": format!("{FEATURES}/")}],
    });
    let spec = json!({"hostNetwork": true, "containers": [container("xpumd", "cpu", 0), intels], "volumes": [{"name": "features-d", "hostPath": {"path": FEATURES}}]});
    let (labels, metadata) = (json!({"app": "xpum"}), json!({"name": "intel-xpumanager"}));
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}});
    write(
        scratch("overlay/xpum.json"),
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}).to_string(),
    );
    write(scratch("overlay/kustomization.yaml"), "resources: [xpum.json]\ncomponents: [linkmap]\n");
    sh("cp -r deploy/xpumanager $TESTBED_STATE/overlay/linkmap; kubectl apply -k $TESTBED_STATE/overlay");
    wait_for_text(format!("{FEATURES}/xpum-sidecar-labels.txt"), "gpu.intel.com/xe-links=0.0-1.0_2.0-3.0\n");
    assert_eq!(Pod::all()[0].0["spec"]["containers"].as_array().unwrap().len(), 2);
}
