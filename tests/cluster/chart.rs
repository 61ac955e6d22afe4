use std::process::Command;

use linkmap_tests::{
    assert_contains,
    cluster::*,
    http::{Exporter, Reply},
    nfd::StandInNfd,
    process::{fails, program},
    repository,
    vendor::Driver,
    wait_for, wait_for_text, write,
    xpum::Node,
};
use serde_json::json;

use crate::{I915, assert_has_the_wide_pair, root_with_intel_cards};

const INSTALL: &str =
    "helm upgrade --install linkmap deploy/helm/linkmap -n linkmap --create-namespace --timeout 2m";

/// Under the names that the chart and the examples use.
fn load_images() {
    let binaries = program("linkmap-plugin").with_file_name("");
    sh(&format!("deploy/image-root {} $TESTBED_STATE/image", binaries.display()));
    sh(
        "$TESTBED load-image docker.io/library/linkmap:0.1.0 $TESTBED_STATE/image /usr/local/bin/linkmap-sidecar",
    );
    sh("$TESTBED load-image docker.io/library/busybox:1.37 $TESTBED_STATE/busybox /bin/sh");
}

fn load_scheduler_image() {
    sh(
        r#"root=$TESTBED_STATE/scheduler; install -D "$(command -v kube-scheduler)" $root/usr/local/bin/kube-scheduler
          cp -r $TESTBED_STATE/image/lib* $root # for the loader
          $TESTBED load-image kube-scheduler.local/stock:1 $root /usr/local/bin/kube-scheduler"#,
    );
}

fn rolled_out() {
    sh(
        "kubectl -n linkmap get daemonset,deployment -o name | xargs -n1 kubectl -n linkmap rollout status --timeout=1m \
        || { kubectl -n linkmap get events; tail -n 20 /var/log/pods/linkmap_*/*/*; false; }",
    );
}

fn refusal(script: &str) -> String {
    fails(Command::new("bash").args(["-c", script]).current_dir(repository()))
}

cluster_test!(a_pod_gets_linked_cards_and_an_upgrade_drops_neither_it_nor_a_label);
fn a_pod_gets_linked_cards_and_an_upgrade_drops_neither_it_nor_a_label() {
    load_images();
    let (nfd, root) = (StandInNfd::start(), root_with_intel_cards());
    let _exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::ok(Node::bridged_pairs().body()));
    let install = format!(
        "{INSTALL} -f deploy/values/intel.yaml --set host.root={},plugin.watchPods=true",
        root.display()
    );
    sh(&install);
    rolled_out();
    nfd.wait_for_fact("intel.mesh-lanes", Some("24"));
    wait_for_allocatable("gpu.intel.com/i915_monitoring", 1);
    create([pod("pair", I915, 2)]);
    let pair = Pod::wait_for("pair", "Running");
    assert_has_the_wide_pair(&pair);

    let uids = || sh("kubectl -n linkmap get pods -o jsonpath={..metadata.uid}");
    let before = uids();
    sh(&format!("{install} --set logFormat=json"));
    rolled_out();
    assert!(before.split(' ').all(|uid| !uids().contains(uid)), "every pod was replaced");
    assert_eq!(nfd.removed(), [""; 0]);
    pair.assert_undisturbed();
    wait_for_allocatable(I915, 4);
    nfd.wait_for_fact("intel.free-mesh-size", Some("2"));

    for pod in ["plugin", "sidecar"] {
        let address = sh(&format!(
            "kubectl -n linkmap get pod -l app.kubernetes.io/component={pod} -o jsonpath={{..status.podIP}}"
        ));
        assert_contains(linkmap_tests::http::get(&format!("{address}:8080"), "/metrics").1, "# EOF");
    }
    sh("kubectl apply -f deploy/xpumanager/monitoring-quota.yaml");
    wait_for(|| object("resourcequota no-gpu-monitoring"), |quota| quota["status"]["used"].is_object());
    write(scratch("spy.json"), pod("spy", "gpu.intel.com/i915_monitoring", 1).to_string());
    assert_contains(refusal("kubectl create -f $TESTBED_STATE/spy.json"), "exceeded quota");

    sh(&format!("{install} --set 'sources[0].source=intel,sources[0].unit=tile'"));
    wait_for(
        || sh("kubectl -n linkmap get pods -o jsonpath={..terminated.message}"),
        |message| message.contains("needs a `name`"),
    );
}

cluster_test!(the_demo_runs_and_the_stock_scheduler_prefers_the_larger_mesh);
fn the_demo_runs_and_the_stock_scheduler_prefers_the_larger_mesh() {
    load_images();
    let nfd = StandInNfd::start();
    sh(&format!("{INSTALL} --set demo=true; kubectl apply -f deploy/examples/demo-pod.yaml"));
    wait_for(|| sh("kubectl logs demo || true"), |log| log == "LINKMAP_EXAMPLE_COM_ACCEL=accel2,accel3\n");
    nfd.wait_for_fact("file.mesh-size", Some("4"));

    // Each fake node gets the labels that the real sidecar gives for its wiring.
    let _plugin = linkmap_tests::process::Process::start(&mut plugin(&[&cards(I915, 4, 1)]));
    wait_for_allocatable(I915, 4);
    for (name, wiring) in [
        ("pairs-a", Node::bridged_pairs()),
        ("mesh", Node::planes(4, 8)),
        ("pairs-b", Node::bridged_pairs()),
        ("none", Node::new(4, 1, &[])),
    ] {
        write(scratch("body"), wiring.body());
        create([fake_node(name, I915, 4)]);
        let sidecar = program("linkmap-sidecar");
        sh(&format!(
            "kubectl label node {name} $({} --once --from $TESTBED_STATE/body --dst-file-path -)",
            sidecar.display()
        ));
    }
    for _ in 0..5 {
        sh("kubectl apply -f deploy/examples/linked-pod.yaml");
        assert_eq!(wait_for(|| Pod::get("linked"), |pod| !pod.node().is_empty()).node(), "mesh");
        sh("kubectl delete pod linked --force --grace-period=0");
    }
    sh("kubectl apply -f deploy/examples");
}

cluster_test!(the_manager_runs_as_a_second_scheduler_and_the_policy_confines_the_plugin);
fn the_manager_runs_as_a_second_scheduler_and_the_policy_confines_the_plugin() {
    load_images();
    load_scheduler_image();
    let image = "--set-string manager.scheduler.image.repository=kube-scheduler.local/stock,manager.scheduler.image.tag=1";
    let kube_gpu = json!({"source": "file", "file": "two.json", "name": "doslab.io/gpu-memory", "assigned-by": "doslab.io", "share": {"memory": "1Gi", "limit": "vcuda"}});
    let managed = json!({"source": "file", "file": "demo.json", "name": "example.com/memory", "assigned-by": "linkmap", "share": {"memory": "1Gi"}});
    let two =
        json!({"version": 1, "devices": [{"id": "a", "memory_mib": 1024}, {"id": "b", "memory_mib": 1024}]});
    write(
        scratch("values.json"),
        json!({"sources": [managed, kube_gpu], "files": {"two.json": two}}).to_string(),
    );
    sh(&format!("{INSTALL} -f deploy/values/manager.yaml -f $TESTBED_STATE/values.json {image}"));
    rolled_out();
    sh("kubectl apply -f deploy/examples/memory-share-pod.yaml");
    let placed = wait_for(
        || Pod::get("memory-share"),
        |pod| pod.phase() == "Running" && pod.annotation("linkmap/gpu-assigned") == "true",
    );
    assert_eq!(placed.annotation("linkmap/gpu-node"), NODE);
    wait_for_allocatable("doslab.io/gpu-count", 2);

    // With the token that the plugin's pod has.
    let mut elsewhere = pod("elsewhere", "cpu", 0);
    elsewhere["spec"]["nodeName"] = "other".into();
    create([fake_node("other", "a.b/c", 1), elsewhere]);
    let token =
        sh("cat $(dirname $(ls -d /var/lib/kubelet/pods/*/containers/plugin))/../volumes/*projected/*/token");
    let patch = |target: &str, body| {
        format!("kubectl --token={token} patch {target} --type=merge -p '{body}' --dry-run=server")
    };
    let metadata = |field: &str, key: &str| json!({"metadata": {field: {key: "x"}}});
    sh("kubectl create clusterrolebinding looks --clusterrole=view --serviceaccount=linkmap:linkmap-plugin");
    sh("kubectl create clusterrole statuses --verb=get --resource=nodes/status");
    sh(
        "kubectl create clusterrolebinding statuses --clusterrole=statuses --serviceaccount=linkmap:linkmap-plugin",
    );
    sh(&patch("pod memory-share", metadata("annotations", "linkmap/gpu-uuid")));
    sh(&patch("node node1", metadata("annotations", "linkmap/topology")));
    for (target, body, reason) in [
        ("pod elsewhere", metadata("annotations", "linkmap/gpu-uuid"), "only its own node"),
        ("node other", metadata("annotations", "linkmap/topology"), "only its own node"),
        ("pod memory-share", metadata("annotations", "other"), "only its own annotations"),
        (
            "pod memory-share",
            json!({"metadata": {"annotations": {"linkmap/gpu-node": null}}}),
            "only its own annotations",
        ),
        ("node node1", metadata("annotations", "linkmap/gpu-uuid"), "only its own annotations"),
        ("pod memory-share", metadata("labels", "app"), "may not change"),
        ("pod memory-share", json!({"spec": {"activeDeadlineSeconds": 1}}), "may not change"),
        ("node node1", json!({"spec": {"unschedulable": true}}), "may not change"),
        (
            "node node1 --subresource=status",
            json!({"status": {"capacity": {"cpu": "99"}}}),
            "only kube-gpu's counts",
        ),
        (
            "node node1 --subresource=status",
            json!({"status": {"conditions": null}}),
            "only kube-gpu's counts",
        ),
    ] {
        assert_contains(refusal(&patch(target, body)), reason);
    }
}

cluster_test!(the_defaults_are_tight_and_every_example_of_values_works);
fn the_defaults_are_tight_and_every_example_of_values_works() {
    let render = "helm template linkmap deploy/helm/linkmap";
    let default = sh(&format!("helm lint --strict deploy/helm/linkmap >&2; {render}"));
    assert_eq!(
        default.lines().filter_map(|line| line.strip_prefix("kind: ")).collect::<Vec<_>>(),
        ["ConfigMap", "DaemonSet", "DaemonSet"]
    );
    for setting in [
        "drop: [ALL]",
        "readOnlyRootFilesystem: true",
        "automountServiceAccountToken: false",
        "livenessProbe",
        "readinessProbe",
        "\"limits\"",
    ] {
        assert_eq!(default.matches(setting).count(), 2, "{setting}");
    }
    assert!(!default.contains("privileged") && !default.contains("hostNetwork"));
    assert_contains(refusal(&format!("{render} --set plugin.watchpods=true")), "watchpods");

    let root = root_with_intel_cards();
    sh("for node in fuse ttyUSB0 cambricon_dev0 cambricon_dev0vf{1..4}; do mknod /dev/$node c 1 5; done");
    for name in ["sriov_totalvfs", "sriov_numvfs"] {
        write(root.join("sys/bus/pci/devices/0000:1a:00.0").join(name), "4");
    }
    let driver = Driver::with("nvml", "", "ok");
    driver.install("cndev", "");
    let env = driver.env().map(|(name, value)| format!("{name}={}", value.display())).join(" ");
    for values in std::fs::read_dir(repository().join("deploy/values")).unwrap().flatten() {
        let render = format!("{render} -f {}", values.path().display());
        sh(&format!("{render} | kubectl create --dry-run=server -f-"));
        let data = sh(&format!(
            "{render} -s templates/config.yaml | kubectl create --dry-run=client -f- -o jsonpath={{.data}}"
        ));
        for (name, text) in serde_json::from_str::<std::collections::BTreeMap<String, String>>(&data).unwrap()
        {
            write(scratch("config").join(name), text);
        }
        let check = format!(
            "{env} {} check --root {} --config $TESTBED_STATE/config/config.yaml",
            program("linkmap-plugin").display(),
            root.display()
        );
        assert_contains(sh(&check), "  healthy");
    }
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
