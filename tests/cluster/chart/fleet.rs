//! One release for several kinds of node, from its install to the clean-up after it.

use std::{io::Write, process::Command};

use linkmap_tests::{
    assert_contains,
    cluster::*,
    http::{Exporter, Reply},
    nfd::StandInNfd,
    repository, wait_for, write,
    xpum::Node,
};
use serde_json::{Value, json};

use super::{INSTALL, STOCK_SCHEDULER, image::IMAGE, load_images, load_scheduler_image, refusal, rolled_out};
use crate::{ACCEL, I915, root_with_intel_cards};

const LAST_VERSION: &str = "0.2.0";
/// The chart of that version, as git names it.
const LAST_CHART: &str = "8c878c200c135d61203c77ff96a1461d9fc1d949:deploy/helm/linkmap";
const TEST: &str = "helm test linkmap -n linkmap";
const CLEAN_UP: &str = "deploy/clean-up linkmap";

/// Lists all that linkmap could leave: files on the node, keys of the Node, and objects.
fn traces() -> String {
    let node = real_node();
    let files = sh("for path in /etc/kubernetes /run/cdi /var/lib/kubelet/{device-plugins,plugins_registry}; do
          if test -e $path; then find $path -ignore_readdir_race -mindepth 1 ! -name kubelet_internal_checkpoint; fi
        done | sort");
    let objects = sh(
        "kubectl get -A -o name daemonsets,deployments,pods,configmaps,secrets,serviceaccounts,services,leases,\
        roles,rolebindings,clusterroles,clusterrolebindings,validatingadmissionpolicies,deviceclasses,resourceslices \
        | sed -n /linkmap/p",
    );
    format!("{:#}\n{:#}\n{files}{objects}", node["metadata"]["labels"], node["metadata"]["annotations"])
}

fn desired_pods() -> String {
    sh(
        "kubectl -n linkmap get daemonsets -o jsonpath='{range .items[*]}{.metadata.name}={.status.desiredNumberScheduled} {end}'",
    )
}

/// Sets up a node with Intel's cards, and returns the settings for it and the command that installs two groups.
fn intel_node() -> (StandInNfd, Exporter, String, String) {
    load_images();
    let root = root_with_intel_cards();
    let exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::ok(Node::bridged_pairs().body()));
    sh("kubectl apply -f deploy/namespace.yaml; kubectl label node node1 cards=intel");
    let group =
        |name: &str| json!({"name": name, "sources": [{"source": name}], "nodeSelector": {"cards": name}});
    write(scratch("groups.json"), json!({"nodeGroups": [group("intel"), group("amd")]}).to_string());
    let settings = format!("--set host.root={},plugin.watchPods=true --wait", root.display());
    let install_groups = format!("{INSTALL} {settings} -f $TESTBED_STATE/groups.json");
    (StandInNfd::start(), exporter, settings, install_groups)
}

cluster_test!(a_release_of_two_groups_installs_passes_its_test_and_leaves_nothing_but_a_running_pod);
fn a_release_of_two_groups_installs_passes_its_test_and_leaves_nothing_but_a_running_pod() {
    let (nfd, _exporter, _, install_groups) = intel_node();
    let before = traces();
    assert_contains(sh(&install_groups), "exec ds/linkmap-intel-plugin -- linkmap-plugin status");
    assert_contains(sh(TEST), "Phase:          Succeeded");
    assert_eq!(
        desired_pods(),
        "linkmap-amd-plugin=0 linkmap-amd-sidecar=0 linkmap-intel-plugin=1 linkmap-intel-sidecar=1 "
    );
    nfd.wait_for_fact("intel.free-mesh-size", Some("2"));
    create([pod("pair", I915, 2)]);
    let pair = Pod::wait_for("pair", "Running");
    assert_contains(refusal(CLEAN_UP), "uninstall every release of linkmap first");
    sh(&format!("helm uninstall linkmap -n linkmap; {CLEAN_UP}"));
    wait_for(traces, |now| *now == before);
    pair.assert_undisturbed();
}

#[test]
#[ignore = "needs root and a cluster: use tests/cluster/run"]
fn an_upgrade_from_the_last_releases_chart_drops_neither_a_pod_nor_a_label() {
    let mut git = Command::new("git");
    git.current_dir(repository()).args(["cat-file", "-e", LAST_CHART]);
    if git.output().is_ok_and(|output| output.status.success()) {
        in_cluster(upgrade_from_the_last_chart);
    } else {
        // The test harness would hide what `eprintln!` prints.
        let message = format!("skipped the upgrade from {LAST_VERSION}: git's history lacks {LAST_CHART}\n");
        std::io::stderr().write_all(message.as_bytes()).unwrap();
    }
}

/// The earlier chart runs the programs under test, under its own tag.
fn upgrade_from_the_last_chart() {
    let (nfd, _exporter, settings, install_groups) = intel_node();
    let before = traces();
    sh(&format!(
        "ctr -n k8s.io images tag {IMAGE} docker.io/library/linkmap:{LAST_VERSION}
         mkdir $TESTBED_STATE/last; git archive {LAST_CHART} | tar -xC $TESTBED_STATE/last
         {} {settings}",
        INSTALL.replace("deploy/helm/linkmap", "$TESTBED_STATE/last")
    ));
    let images = || sh("kubectl -n linkmap get daemonsets -o jsonpath={..image}");
    assert_contains(images(), LAST_VERSION);
    nfd.wait_for_fact("intel.mesh-lanes", Some("24"));
    create([pod("pair", I915, 2)]);
    let pair = Pod::wait_for("pair", "Running");
    nfd.wait_for_fact("intel.free-mesh-size", Some("2"));
    let removed = nfd.removed();
    for upgrade in
        [format!("{INSTALL} --reuse-values --wait"), format!("{INSTALL} {settings}"), install_groups]
    {
        sh(&format!("{upgrade}; {TEST}"));
        assert!(!images().contains(LAST_VERSION));
        wait_for_allocatable(I915, 4);
        pair.assert_undisturbed();
        assert_eq!(nfd.removed(), removed);
    }

    sh(&format!("helm uninstall linkmap -n linkmap; {CLEAN_UP}"));
    wait_for(traces, |now| *now == before);
    pair.assert_undisturbed();
}

cluster_test!(two_groups_share_a_node_and_a_manager_and_the_clean_up_waits_for_a_claim);
fn two_groups_share_a_node_and_a_manager_and_the_clean_up_waits_for_a_claim() {
    load_images();
    load_scheduler_image();
    let (nfd, root) = (StandInNfd::start(), root_with_intel_cards());
    let _exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::ok(Node::bridged_pairs().body()));
    let before = traces();
    let groups = json!([
        {"name": "managed", "sources": [{"source": "intel", "assigned-by": "linkmap"}]},
        {"name": "claims", "sources": [{"source": "file", "file": "demo.json", "name": ACCEL, "api": "dra"}]},
        {"name": "plain", "sources": [{"source": "dev", "match": "^zero$", "name": "example.com/zero"}]},
    ]);
    write(scratch("values.json"), json!({"nodeGroups": groups, "manager": {"enabled": true}}).to_string());
    sh(&format!(
        "{INSTALL} -f $TESTBED_STATE/values.json {STOCK_SCHEDULER} --set host.root={}; {TEST}",
        root.display()
    ));

    let may = |group: &str, action: &str| {
        let account = format!("system:serviceaccount:linkmap:linkmap-{group}-plugin");
        // kubectl fails when it says no, as it does when it cannot ask.
        let answer = sh(&format!("kubectl auth can-i {action} --as {account} || test $? = 1"));
        assert!(["yes\n", "no\n"].contains(&answer.as_str()), "{answer:?}");
        answer == "yes\n"
    };
    let rights =
        |group| ["patch nodes", "create resourceslices", "list pods"].map(|action| may(group, action));
    assert_eq!(
        ["managed", "claims", "plain"].map(rights),
        [[true, false, true], [false, true, true], [false; 3]]
    );

    let mut managed = pod("managed", I915, 3);
    managed["spec"]["schedulerName"] = "linkmap".into();
    create([managed]);
    sh("kubectl apply -f deploy/examples/dra-require.yaml -f deploy/examples/dra-demo-pod.yaml");
    ["managed", "dra-demo"].iter().for_each(|name| drop(Pod::wait_for(name, "Running")));
    nfd.wait_for_fact("intel.free-mesh-size", Some("1"));
    nfd.wait_for_fact("file.free-mesh-size", Some("2"));
    assert_eq!(nfd.removed(), [""; 0]);

    sh("helm uninstall linkmap -n linkmap");
    // On a busy machine, the time may be up before the clean-up's pod has said why it fails.
    wait_for(
        || refusal(&format!("TIMEOUT=1s {CLEAN_UP}")),
        |said| said.contains("use linkmap's files: default/dra-demo"),
    );
    assert_contains(traces(), "linkmap/topology");
    sh(&format!("kubectl delete pod dra-demo --force --grace-period=0; {CLEAN_UP}"));
    wait_for(traces, |now| *now == before);
}

cluster_test!(the_fleets_groups_find_their_nodes_by_nfds_labels_and_leave_the_others_alone, ControlPlane);
fn the_fleets_groups_find_their_nodes_by_nfds_labels_and_leave_the_others_alone() {
    sh("sed 's/handler: nvidia/handler: runc/' deploy/nvidia/runtime-class.yaml | kubectl apply -f-");
    let nodes = [
        ("0302_10de 0300_8086", "nvidia"),
        ("10de 8086", "nvidia"),
        ("0380_1002", "amd"),
        ("1200_1002", "amd"),
        ("0380_8086", "intel"),
        // These are integrated graphics, a network card, an NPU and a server's display controller.
        ("0300_8086 0300_1002 8086 1200_8086 0300_1a03", ""),
    ];
    let mut expected = Vec::new();
    for (number, (devices, group)) in nodes.into_iter().enumerate() {
        let mut node = fake_node(&format!("n{number}"), "a.b/c", 1);
        let label = |device| (format!("feature.node.kubernetes.io/pci-{device}.present"), "true");
        node["metadata"]["labels"] = devices.split(' ').map(label).collect::<Value>();
        create([node]);
        expected.extend(
            (!group.is_empty()).then(|| vec![format!("n{number} {group}\n"); 2]).into_iter().flatten(),
        );
    }
    sh(&format!("{INSTALL} -f deploy/values/fleet.yaml"));
    let columns = r#"{range .items[*]}{.spec.nodeName} {.metadata.labels.linkmap/node-group}{"\n"}{end}"#;
    wait_for(
        || sh(&format!("kubectl -n linkmap get pods -o jsonpath='{columns}' | sort")),
        |now| *now == expected.concat(),
    );
}

cluster_test!(the_options_for_pods_reach_all_three_programs);
fn the_options_for_pods_reach_all_three_programs() {
    load_images();
    load_scheduler_image();
    let listed = sh(&format!("ctr -n k8s.io images ls name=={IMAGE}"));
    let digest = listed.split_whitespace().find(|word| word.starts_with("sha256:")).unwrap();
    sh(&format!("ctr -n k8s.io images tag {IMAGE} docker.io/library/linkmap@{digest}"));
    let extras = json!({
        "extraEnv": [{"name": "MALLOC_ARENA_MAX", "value": "2"}],
        "extraVolumes": [{"name": "extra", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    });
    let linux =
        json!([{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]}]}]);
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": linux}}});
    let mut values = json!({
        "fullnameOverride": "links", "image": {"digest": digest}, "affinity": affinity, "updateStrategy": {"type": "OnDelete"},
        "podLabels": {"team": "1", "app.kubernetes.io/component": "mine"}, "podAnnotations": {"note": "a: b"},
        "plugin": extras, "sidecar": extras, "manager": extras,
    });
    values["manager"]["affinity"] = affinity.clone();
    write(scratch("values.json"), values.to_string());
    sh(&format!(
        "{INSTALL} -f deploy/values/manager.yaml -f $TESTBED_STATE/values.json {STOCK_SCHEDULER}; {TEST}"
    ));

    for (program, class) in
        [("plugin", "system-node-critical"), ("sidecar", "system-node-critical"), ("manager", "")]
    {
        let pods = object(&format!("pods -n linkmap -l team=1,app.kubernetes.io/component={program}"));
        let pod = Pod(pods["items"][0].clone());
        assert!(
            pod.name().starts_with(&format!("links-{program}-"))
                && pod.text("/spec/containers/0/image").ends_with(digest)
        );
        assert_eq!((pod.annotation("note"), pod.text("/spec/priorityClassName")), ("a: b", class));
        let process = format!("/proc/$(busybox pidof linkmap-{program})");
        assert_eq!(
            sh(&format!("test -d {process}/root/extra; grep -z ARENA {process}/environ")),
            "MALLOC_ARENA_MAX=2\0"
        );
    }
    assert_eq!(
        sh("kubectl -n linkmap get daemonsets -o jsonpath={..updateStrategy.type}"),
        "OnDelete OnDelete"
    );
    for workload in ["daemonset links-plugin", "daemonset links-sidecar", "deployment links-manager"] {
        assert_eq!(
            object(&format!("-n linkmap {workload}"))["spec"]["template"]["spec"]["affinity"],
            affinity
        );
    }
    sh(&format!(
        "{INSTALL} --set demo=true,nameOverride=links; kubectl -n linkmap get daemonset linkmap-links-plugin"
    ));
    rolled_out();
}

cluster_test!(the_notes_name_ignored_values_and_bad_ones_are_refused, ControlPlane);
fn the_notes_name_ignored_values_and_bad_ones_are_refused() {
    let warnings = |flags: &str| sh(&format!("{INSTALL} --dry-run=client {flags} | sed -n /WARNING/p"));
    let ignored = |value, by| format!("WARNING: your `{value}` is ignored, because `{by}` overrides it.\n");
    let [fleet, nvidia, smarter] =
        ["fleet", "nvidia", "edge/smarter"].map(|name| format!("-f deploy/values/{name}.yaml"));
    for flags in ["", &format!("{fleet} --set-json sources=[]"), "--set demo=true", &fleet, &nvidia, &smarter]
    {
        assert_eq!(warnings(flags), "");
    }
    assert_eq!(warnings(&format!("{nvidia} {fleet}")), ignored("sources", "nodeGroups"));
    assert_eq!(warnings(&format!("{nvidia} {smarter}")), ignored("sources", "smarter"));
    assert_eq!(warnings(&format!("{nvidia} --set nvidia.version=v1")), "");
    assert_eq!(warnings("-f deploy/values/amd.yaml --set nvidia.version=v1"), ignored("sources", "nvidia"));
    for (recipe, key, setting) in [
        ("cdi", "cdi-kind", "flags.plugin.deviceListStrategy=cdi-cri"),
        ("mig", "partitions", "flags.migStrategy=mixed"),
        ("nvlink", "imex", "imex.channelIDs={0}"),
    ] {
        let flags = format!("-f deploy/values/nvidia-{recipe}.yaml --set nvidia.version=v1");
        assert_contains(refusal(&format!("{INSTALL} {flags}")), &format!("`{key}` would be lost"));
        assert_eq!(warnings(&format!("{flags} --set 'nvidia.{setting}'")), "");
    }
    for flags in [
        "nvidia.fabric-check=false",
        "sources[0].source=nvidia,sources[1].source=nvidia,sources[1].fabric-check=false",
    ] {
        assert_contains(sh(&format!("{INSTALL} --dry-run=client --set '{flags}'")), "--fabric-check=false");
    }
    assert_eq!(
        warnings(&format!("{nvidia} {fleet} --set demo=true")),
        ignored("nodeGroups", "demo") + &ignored("sources", "demo")
    );

    let inherited = sh(&format!("{INSTALL} --dry-run=client {fleet} --set nodeSelector.pool=a"));
    assert_contains(
        inherited,
        r#"The group amd sets no `nodeSelector`, so it takes the top-level one: {"pool":"a"}"#,
    );

    let render = format!("helm template linkmap deploy/helm/linkmap {fleet}");
    sh(&format!(
        r#"{render} --set files=null,manager.tolerations=null,podLabels=null,monitoring=null \
           --set-json 'updateStrategy={{"type": "OnDelete", "rollingUpdate": null}}'"#
    ));
    assert_contains(
        refusal(&format!("{render} --set-json nodeGroups=[],sources=[]")),
        "give at least one rule",
    );
    for (setting, reason) in [
        ("nodeGroups[1].name=nvidia", "two groups have the name nvidia"),
        ("nodeGroups[1].name=AMD", "name"),
        ("nvidia.version=v1,generic.domain=a.b", "give only one of generic and nvidia"),
        ("nvidia=flags: [", "nvidia: error converting YAML"),
        ("generic=", "generic"),
        ("nvidia.kind=ConfigMap", "one entry of its `data`"),
        ("generic.resources[0].source=intel", "put its rules under `sources`"),
        ("nodeGroups[1].sources[0].source=file", "nodeGroups: amd: sources: the file"),
        ("updateStrategy.rollingUpdate.maxSurge=1", "maxSurge must be 0"),
    ] {
        assert_contains(refusal(&format!("{render} --set '{setting}'")), reason);
    }
    assert_contains(sh(&format!("{render} --kube-version v1.33.5-gke.1 | grep ^kind")), "ResourceQuota");
}

cluster_test!(the_pod_monitor_selects_every_port_and_the_rule_holds_the_alerts, ControlPlane);
fn the_pod_monitor_selects_every_port_and_the_rule_holds_the_alerts() {
    let definition = |kind: &str| {
        let (group, plural) = ("monitoring.coreos.com", format!("{}s", kind.to_lowercase()));
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
        let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions});
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")}, "spec": spec})
    };
    create(["PodMonitor", "PrometheusRule"].map(definition));
    create([fake_node("fake", "a.b/c", 1)]);
    sh(&format!(
        "kubectl wait --for=condition=Established crd --all
         {INSTALL} --set 'sources[0].source=intel,sources[1].source=amd,monitoring.prometheusRule.enabled=true' \
           --set monitoring.podMonitor.enabled=true,monitoring.podMonitor.labels.release=prometheus"
    ));
    let monitor = object("-n linkmap podmonitors -l release=prometheus")["items"][0]["spec"].take();
    let pairs = monitor["selector"]["matchLabels"].as_object().unwrap().iter();
    let selector: Vec<_> = pairs.map(|(key, value)| format!("{key}={}", value.as_str().unwrap())).collect();
    let ports = || {
        sh(&format!("kubectl -n linkmap get pods -l {} -o jsonpath={{..ports[*].name}}", selector.join(",")))
    };
    wait_for(ports, |now| now == "metrics metrics metrics-8081");
    assert_eq!(
        sh("kubectl -n linkmap get podmonitor linkmap -o jsonpath={.spec..port}"),
        "metrics metrics-8081"
    );
    let alerts = sh("kubectl -n linkmap get prometheusrule linkmap -o jsonpath={.spec..alert}");
    assert_eq!(alerts, sh("sed -n 's/.*- alert: //p' deploy/alerts/rules.yaml | xargs").trim());
}
