mod accidents;
mod amd;
mod dra;
mod fleet;
mod image;
mod intel;
mod kubectl;
mod night_call;
mod ranking;
mod rdma;
mod release;
mod replicas;
mod vendors;
mod walk;
mod week;

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
};

use linkmap_tests::{
    amd::Machine,
    assert_contains,
    cluster::*,
    http::{Exporter, Reply},
    nfd::StandInNfd,
    process::{fails, program},
    ranking::GATE,
    repository,
    vendor::Driver,
    wait_for, write,
    xpum::Node,
};
use serde_json::json;

use self::image::{image_root, load_images, load_scheduler_image};
use crate::{I915, assert_has_the_wide_pair, root_with_intel_cards};

const INSTALL: &str =
    "helm upgrade --install linkmap deploy/helm/linkmap -n linkmap --create-namespace --timeout 2m";

const STOCK_SCHEDULER: &str = "--set-string manager.scheduler.image.repository=kube-scheduler.local/stock,manager.scheduler.image.tag=1";

/// Makes the namespace refuse pods that do not meet the Pod Security level `restricted`.
fn restrict(namespace: &str) {
    sh(&format!("kubectl label namespace {namespace} pod-security.kubernetes.io/enforce=restricted"));
}

/// Gives the pod what the level `restricted` demands.
fn restricted(mut pod: serde_json::Value) -> serde_json::Value {
    pod["spec"]["containers"][0]["securityContext"] = json!({
        "runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"},
        "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
    });
    pod
}

fn rolled_out() {
    sh(
        "kubectl -n linkmap get daemonset,deployment -o name | xargs -n1 kubectl -n linkmap rollout status --timeout=1m \
        || { kubectl -n linkmap get events; tail -n 20 /var/log/pods/linkmap_*/*/*; false; }",
    );
}

/// Makes a root that has something to offer under each values file, given one fake card of each library.
fn root_with_every_kind_of_device() -> std::path::PathBuf {
    let root = root_with_intel_cards();
    Machine::mi300x(&scratch("amd"), &["SPX"]);
    sh(&format!("cp -r $TESTBED_STATE/amd/sys {}", root.display()));
    sh(
        "for node in kfd dri/renderD128 fuse ttyUSB0 cambricon_dev0 cambricon_dev0vf{1..4}; do mknod /dev/$node c 1 5; done",
    );
    for file in [
        "usr/local/vgpu/libvgpu.so",
        "etc/kube-gpu/vdriver/nvidia/libcuda.so",
        "kubeshare/library/libgemhook.so.1",
        "usr/bin/smlu-containerd",
        "dev/cambricon-split",
    ] {
        // The chart mounts the sharing runtimes from the node itself.
        [root.join(file), format!("/{file}").into()].iter().for_each(|path| write(path, ""));
    }
    for name in ["sriov_totalvfs", "sriov_numvfs"] {
        write(root.join("sys/bus/pci/devices/0000:1a:00.0").join(name), "4");
    }
    root
}

fn values_files() -> BTreeSet<String> {
    sh("find deploy/values -type f").lines().map(String::from).collect()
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
    restrict("default");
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
    // A Job whose pods would be refused draws only a warning.
    sh("kubectl label namespace default pod-security.kubernetes.io/warn=restricted");
    sh("kubectl apply --warnings-as-errors -f deploy/examples");
}

cluster_test!(the_manager_runs_as_a_second_scheduler_and_the_policy_confines_the_plugin);
fn the_manager_runs_as_a_second_scheduler_and_the_policy_confines_the_plugin() {
    load_images();
    load_scheduler_image();
    let kube_gpu = json!({"source": "file", "file": "two.json", "name": "doslab.io/gpu-memory", "assigned-by": "doslab.io", "share": {"memory": "1Gi", "limit": "vcuda"}});
    let managed = json!({"source": "file", "file": "demo.json", "name": "example.com/memory", "assigned-by": "linkmap", "share": {"memory": "1Gi"}});
    let two =
        json!({"version": 1, "devices": [{"id": "a", "memory_mib": 1024}, {"id": "b", "memory_mib": 1024}]});
    write(
        scratch("values.json"),
        json!({"sources": [managed, kube_gpu], "files": {"two.json": two}}).to_string(),
    );
    sh(&format!("{INSTALL} -f deploy/values/manager.yaml -f $TESTBED_STATE/values.json {STOCK_SCHEDULER}"));
    rolled_out();
    sh("kubectl apply -f deploy/examples/memory-share-pod.yaml");
    let placed = wait_for(
        || Pod::get("memory-share"),
        |pod| pod.phase() == "Running" && pod.annotation("linkmap/gpu-assigned") == "true",
    );
    assert_eq!(placed.annotation("linkmap/gpu-node"), NODE);
    wait_for_allocatable("doslab.io/gpu-count", 2);

    let policy = wait_for(
        || object("validatingadmissionpolicy linkmap-linkmap-plugin")["status"].clone(),
        |status| status["typeChecking"].is_object(),
    );
    assert_eq!(policy["typeChecking"], json!({}));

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

cluster_test!(the_defaults_are_tight_and_every_example_of_values_works, ControlPlaneWith(GATE));
fn the_defaults_are_tight_and_every_example_of_values_works() {
    let render = "helm template linkmap deploy/helm/linkmap";
    let default = sh(&format!("helm lint --strict deploy/helm/linkmap >&2; {render} --skip-tests"));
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

    let root = root_with_every_kind_of_device();
    let driver = Driver::with("nvml", "", "ok");
    driver.install("cndev", "");
    let env = driver.env().map(|(name, value)| format!("{name}={}", value.display())).join(" ");
    let policies = "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy";
    for values in values_files() {
        let render = format!("{render} --api-versions {policies} -f {values}");
        // A dry run makes no service account, so the server would refuse the pod of `helm test`.
        sh(&format!("{render} --skip-tests | kubectl create --dry-run=server -f-"));
        let configs = sh(&format!(
            "{render} -s templates/config.yaml | kubectl create --dry-run=client -f- -o jsonpath={{.data}}"
        ));
        let check = format!(
            "{env} {} check --root {} --config $TESTBED_STATE/config/config.yaml",
            program("linkmap-plugin").display(),
            root.display()
        );
        assert!(!configs.is_empty());
        for files in serde_json::Deserializer::from_str(&configs).into_iter::<BTreeMap<String, String>>() {
            files.unwrap().into_iter().for_each(|(name, text)| write(scratch("config").join(name), text));
            assert_contains(sh(&check), "  healthy");
        }
    }
}

cluster_test!(another_plugins_config_may_be_one_string_and_a_group_gives_a_pod_its_paths);
fn another_plugins_config_may_be_one_string_and_a_group_gives_a_pod_its_paths() {
    load_images();
    sh("mknod -m 666 /dev/fuse c 1 5; mknod -m 666 /dev/cam7 c 1 5");
    write(scratch("conf.yaml"), "# As it was.\r\n- devicematch: ^fuse$\r\n  nummaxdevices: 20\r\n");
    sh(&format!("{INSTALL} --set-file smarter=$TESTBED_STATE/conf.yaml"));
    wait_for_allocatable("smarter-devices/fuse", 20);
    let generic = "devices:\n- name: fuse\n  groups:\n  - {count: 7, paths: [{path: /dev/fuse}]}\n";
    write(scratch("generic.yaml"), generic);
    sh(&format!("{INSTALL} --set-file generic=$TESTBED_STATE/generic.yaml"));
    wait_for_allocatable("devic.es/fuse", 7);
    write(scratch("values.yaml"), format!("generic:\n  {}", generic.replace('7', "9").replace('\n', "\n  ")));
    sh(&format!("{INSTALL} -f $TESTBED_STATE/values.yaml"));
    wait_for_allocatable("devic.es/fuse", 9);

    write(scratch("firmware/blob"), "blob\n");
    let mount =
        json!({"path": scratch("firmware"), "mountPath": "/firmware", "type": "Mount", "readOnly": true});
    let group = json!({"count": 2, "paths": [{"path": "/dev/cam*", "mountPath": "/dev/video0"}, mount]});
    write(
        scratch("values.json"),
        json!({"sources": [{"source": "dev", "name": "devic.es/cam", "groups": [group, {"usb": [{"vendor": "0483", "product": "5740", "serial": "208E35554853"}]}]}]}).to_string(),
    );
    sh(&format!("{INSTALL} -f $TESTBED_STATE/values.json"));
    wait_for_allocatable("devic.es/cam", 2);
    create([pod("camera", "devic.es/cam", 1)]);
    Pod::wait_for("camera", "Running");
    assert_eq!(
        sh("kubectl exec camera -- sh -c 'head -c1 /dev/video0 >/dev/null && cat /firmware/blob'"),
        "blob\n"
    );
}

cluster_test!(it_renders_for_any_spelling_of_a_version_and_as_a_subchart, ControlPlane);
fn it_renders_for_any_spelling_of_a_version_and_as_a_subchart() {
    let render = "helm template linkmap deploy/helm/linkmap -f deploy/values/manager.yaml --kube-version";
    for (version, tag) in [
        ("1.34", "v1.34.0"),
        ("1.30+", "v1.30.0"),
        ("v1.30.3", "v1.30.3"),
        ("v1.33.5-eks-113cf36", "v1.33.5"),
    ] {
        assert_contains(sh(&format!("{render} {version}")), &format!("/kube-scheduler:{tag}\""));
    }
    assert_contains(refusal(&format!("{render} 1.29.4")), "set plugin.admissionPolicy=false");
    sh(&format!("{render} 1.29.4 --set plugin.admissionPolicy=false"));

    let dependency = json!({"name": "linkmap", "version": "*", "condition": "linkmap.enabled"});
    let parent =
        json!({"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]});
    write(scratch("parent/Chart.yaml"), parent.to_string());
    sh("mkdir $TESTBED_STATE/parent/charts; cp -r deploy/helm/linkmap $TESTBED_STATE/parent/charts");
    let render =
        "helm template platform $TESTBED_STATE/parent --set global.team=a,linkmap.demo=true,linkmap.enabled";
    let made = sh(&format!("{render}=true --skip-tests | kubectl create --dry-run=server -f- -o name"));
    assert_contains(made, "daemonset.apps/platform-linkmap-plugin");
    assert_eq!(sh(&format!("{render}=false")).trim(), "");
}
