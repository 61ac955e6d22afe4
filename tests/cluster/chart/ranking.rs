//! The chart's policies, from the plugin's labels to the node that a pod gets.

use linkmap_tests::{
    assert_contains,
    cluster::*,
    nfd::StandInNfd,
    process::Process,
    ranking::{GATE, GPU, PREFERRED, admitted, apply_policy, job, labelled_node, node_of, wait_for_policy},
    wait_for, wait_until, write,
};
use serde_json::{Value, json};

use super::{INSTALL, load_images, refusal, rolled_out};
use crate::ACCEL;

/// Returns the name of the first label that the policy has a pod prefer, if it has changed the pod's affinity.
fn first_label(pod: &Value) -> String {
    let key = admitted(pod).pointer(&format!("{PREFERRED}/0/preference/matchExpressions/0/key")).cloned();
    key.map_or(String::new(), |key| key.as_str().unwrap().replace(&format!("{FACTS}/"), ""))
}

fn with(mut pod: Value, section: &str, key: &str, value: Value) -> Value {
    pod[section][key] = value;
    pod
}

cluster_test!(pods_get_the_widest_node_with_our_plugin_and_beside_another, Gates(GATE));
fn pods_get_the_widest_node_with_our_plugin_and_beside_another() {
    load_images();
    let nfd = StandInNfd::start();
    // Its pairs have 12 lanes, where the real node's have 24, 8 and 4.
    let mut other = fake_node("other", ACCEL, 8);
    other["metadata"]["labels"] =
        json!({format!("{FACTS}/file.free-width-2"): "12", format!("{FACTS}/file.free-count"): "8"});
    create([other]);
    let install = |api: &str, more: &str| {
        let rule = json!({"source": "file", "file": "demo.json", "name": ACCEL, "api": api});
        let values = json!({"sources": [rule], "ranking": {"enabled": true}, "nodeSelector": {"kubernetes.io/hostname": NODE}});
        write(scratch("values.json"), values.to_string());
        sh(&format!("{INSTALL} -f $TESTBED_STATE/values.json {more}"));
        rolled_out();
    };
    let place = |name: &str| {
        create([pod(name, ACCEL, 2)]);
        node_of(name)
    };
    let run_two_pairs = || {
        wait_for_policy(ACCEL, true);
        wait_for_allocatable(ACCEL, 8);
        nfd.wait_for_fact("file.free-width-2", Some("24"));
        assert_eq!(place("first"), NODE);
        let first = Pod::wait_for("first", "Running");
        nfd.wait_for_fact("file.free-count", Some("6"));
        assert_eq!(first.env("main")["LINKMAP_EXAMPLE_COM_ACCEL"], "accel2,accel3");
        wait_until(|| real_node()["metadata"]["labels"][format!("{FACTS}/file.free-width-2")] != "24");
        assert_eq!(place("second"), "other");
        sh("kubectl delete pod second --force --grace-period=0");
        first
    };
    let upgrade_and_roll_back = |api, holder: Pod| {
        install(api, "--set ranking.enabled=false");
        wait_for_policy(ACCEL, false);
        sh("helm rollback linkmap -n linkmap");
        rolled_out();
        wait_for_policy(ACCEL, true);
        nfd.wait_for_fact("file.free-count", Some("6"));
        holder.assert_undisturbed();
        sh("kubectl delete pod first");
        nfd.wait_for_fact("file.free-count", Some("8"));
    };
    install("device-plugin", "");
    upgrade_and_roll_back("device-plugin", run_two_pairs());

    install("none", "");
    wait_for_allocatable(ACCEL, 0);
    let rule = format!(
        "source: file, name: {ACCEL}, file: {}/deploy/helm/linkmap/files/demo.json",
        sh("pwd").trim()
    );
    let vendor = Process::start(plugin(&[&rule]).arg("--features-dir").arg(scratch("vendor")));
    let first = run_two_pairs();
    let exec = "kubectl -n linkmap exec ds/linkmap-plugin -- linkmap-plugin";
    assert_contains(sh(&format!("{exec} status")), "held by pod default/first");
    assert_contains(refusal(&format!("{exec} cordon accel0")), "another plugin hands out");
    let mounts = sh(
        "kubectl -n linkmap get ds/linkmap-plugin -o jsonpath='{..volumeMounts[?(@.name==\"plugins\")].readOnly}'",
    );
    assert_eq!(mounts, "true");
    upgrade_and_roll_back("none", first);

    assert_eq!(place("last"), NODE);
    let last = Pod::wait_for("last", "Running");
    sh("helm uninstall linkmap -n linkmap --wait");
    wait_for_policy(ACCEL, false);
    assert_eq!(sh("kubectl get mutatingadmissionpolicies,mutatingadmissionpolicybindings -o name"), "");
    last.assert_undisturbed();
    wait_for_allocatable(ACCEL, 8);
    assert_eq!(vendor.log().matches(" registered ").count(), 1);
}

cluster_test!(each_pod_is_counted_as_kubernetes_does_and_odd_ones_are_unchanged, ControlPlaneWith(GATE));
fn each_pod_is_counted_as_kubernetes_does_and_odd_ones_are_unchanged() {
    let values = json!({
        "sources": [
            {"source": "nvidia", "api": "none"},
            {"source": "amd", "api": "dra"},
            {"source": "intel", "api": "dra"},
            {"source": "file", "file": "demo.json", "name": "a.b/wide", "only": [2, 3]},
            {"source": "file", "file": "demo.json", "name": "a.b/rest", "only": [0, 1], "api": "dra"},
            {"source": "cambricon", "share": {"memory": "1Gi"}, "assigned-by": "linkmap"},
        ],
        "dra": {"classes": [
            {"name": "amd", "resource": "amd.com/gpu", "extendedResourceName": "amd.com/gpu"},
            {"name": "xe", "resource": "gpu.intel.com/xe", "extendedResourceName": "gpu.intel.com/xe"},
        ]},
        "ranking": {"enabled": true, "namespaceSelector": {"matchExpressions": [{"key": "skip", "operator": "DoesNotExist"}]}},
        "manager": {"enabled": true, "adoptPods": true},
    });
    write(scratch("values.json"), values.to_string());
    let install = format!("{INSTALL} -f $TESTBED_STATE/values.json");
    sh(&install);
    wait_for_policy(GPU, true);
    let of = |cards| pod("p", GPU, cards);
    let init = |cards, policy: Value| {
        with(json!({"c": container(&format!("init{cards}"), GPU, cards)}), "c", "restartPolicy", policy)["c"]
            .take()
    };
    let (once, sidecar) = (|cards| init(cards, Value::Null), |cards| init(cards, "Always".into()));
    let limited = |limit: &str| {
        with(
            of(1),
            "spec",
            "containers",
            json!([{"name": "c", "image": "i", "resources": {"limits": {GPU: limit}}}]),
        )
    };
    let claiming = |template: &str| {
        with(
            pod("p", "cpu", 1),
            "spec",
            "resourceClaims",
            json!([{"name": "c", "resourceClaimTemplateName": template}]),
        )
    };
    for (pod, label) in [
        (of(1), "nvidia.free-lanes-lost"),
        (of(3), "nvidia.free-width-3"),
        (of(12), "nvidia.free-width-8"),
        (limited("1k"), "nvidia.free-width-16"),
        (with(of(2), "spec", "initContainers", json!([once(4), once(3)])), "nvidia.free-width-4"),
        (with(of(2), "spec", "initContainers", json!([sidecar(1)])), "nvidia.free-width-3"),
        (
            with(of(1), "spec", "initContainers", json!([sidecar(1), once(5), sidecar(2)])),
            "nvidia.free-width-6",
        ),
        (with(of(0), "spec", "initContainers", json!([once(2)])), "nvidia.free-width-2"),
        (
            with(
                of(0),
                "spec",
                "containers",
                json!([container("a", GPU, 2), {"name": "b", "image": "i"}, container("c", GPU, 2)]),
            ),
            "nvidia.free-width-4",
        ),
        (with(of(2), "spec", "affinity", json!({"nodeAffinity": {}})), "nvidia.free-width-2"),
        (pod("p", "a.b/wide", 2), "a.b_wide.free-width-2"),
        (pod("p", "amd.com/gpu", 2), "amd.free-width-2"),
        (pod("p", "gpu.intel.com/xe", 2), "gpu.intel.com_xe.free-width-2"),
        (claiming("best-4"), "amd.free-width-4"),
        (of(0), ""),
        (limited("9E"), "nvidia.free-width-16"),
        (pod("p", "a.b/other", 2), ""),
        (pod("p", "cambricon.com/mlu-mem", 2), ""),
        (claiming("best-of-all"), ""),
        (with(of(2), "spec", "nodeName", "n".into()), ""),
        (with(of(2), "metadata", "labels", json!({"linkmap/ranking": "off"})), ""),
        // The sum overflows.
        (
            with(
                limited("9E"),
                "spec",
                "initContainers",
                json!([{"name": "s", "image": "i", "restartPolicy": "Always", "resources": {"limits": {GPU: "9E"}}}]),
            ),
            "",
        ),
    ] {
        assert_eq!(first_label(&pod), label, "{pod}");
    }
    assert_contains(admitted(&claiming("linked-2")).to_string(), "intel.free-width-2");
    assert_contains(admitted(&claiming("wide-2")).to_string(), "a.b_rest.free-width-2");

    let zone = json!({"matchExpressions": [{"key": "zone", "operator": "Exists"}]});
    let own = json!({"nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [zone]},
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": zone}, {"weight": 1, "preference": {}}],
    }});
    let mut ranked = admitted(&with(of(2), "spec", "affinity", own.clone()));
    let again = admitted(&with(of(2), "spec", "affinity", ranked["spec"]["affinity"].clone()));
    assert_eq!(again["spec"]["affinity"], ranked["spec"]["affinity"]);
    let added = ranked.pointer_mut(PREFERRED).unwrap().as_array_mut().unwrap().split_off(2);
    assert_eq!(ranked["spec"]["affinity"], own);
    assert_eq!(admitted(&of(2)).pointer(PREFERRED), Some(&json!(added)));

    let examples = sh("kubectl create --dry-run=client -f deploy/examples/ranked-pods.yaml -o json");
    let examples = serde_json::Deserializer::from_str(&examples)
        .into_iter::<Value>()
        .map(Result::unwrap)
        .collect::<Vec<_>>();
    assert_eq!(examples.len(), 4);
    for example in examples {
        let bare = with(example.clone(), "spec", "affinity", Value::Null);
        assert_eq!(admitted(&bare)["spec"]["affinity"], example["spec"]["affinity"]);
    }

    let scheduler = |pod: &Value| admitted(pod)["spec"]["schedulerName"].take();
    let share = pod("p", "cambricon.com/mlu-mem", 2);
    wait_for(|| scheduler(&share), |name| name == "linkmap");
    assert_eq!(scheduler(&with(share.clone(), "spec", "schedulerName", "volcano".into())), "volcano");
    assert_eq!(scheduler(&of(2)), "default-scheduler");

    sh(&format!("{install} --set ranking.pack=false"));
    wait_until(|| !admitted(&of(2)).to_string().contains("free-count"));
    assert_eq!(first_label(&of(2)), "nvidia.free-width-2");
    assert_contains(object("-n linkmap deployment/linkmap-manager").to_string(), "--no-pack");
    sh("kubectl label namespace default skip=1");
    wait_for_policy(GPU, false);
    assert_eq!(scheduler(&share), "default-scheduler");

    let render = "helm template linkmap deploy/helm/linkmap -f $TESTBED_STATE/values.json";
    let unserved = refusal(&format!("{render} --kube-version 1.35"));
    assert!(
        unserved.contains("MutatingAdmissionPolicy=true") && unserved.contains("ranked-pods.yaml"),
        "{unserved}"
    );
    assert_contains(
        sh(&format!("{render} --kube-version 1.36")),
        "k8s.io/v1\nkind: MutatingAdmissionPolicy\n",
    );
    let overridden =
        "helm template a deploy/helm/linkmap -f deploy/values/ranking.yaml --set nvidia.version=v1";
    assert_contains(refusal(overridden), "would override a rule with `api: none`");
    let renamed = format!("{render} --kube-version 1.36 --set manager.scheduler.name=default-scheduler");
    assert_contains(refusal(&renamed), "must not be default-scheduler");
}

cluster_test!(a_pod_is_ranked_by_the_labels_of_just_the_resources_that_it_can_get, ControlPlaneWith(GATE));
fn a_pod_is_ranked_by_the_labels_of_just_the_resources_that_it_can_get() {
    let two_of = |resource: &str| pod("p", resource, 2);
    let claims = json!([{"name": "c", "resourceClaimTemplateName": "best-2"}]);
    let claiming = with(pod("p", "cpu", 1), "spec", "resourceClaims", claims);
    let (nvidia, intel) = (json!({"source": "nvidia"}), json!({"source": "intel"}));
    let named = |source: &str, name: &str, api: &str| json!({"source": source, "name": name, "api": api});
    let shared = |name: &str| json!({"source": "nvidia", "name": name, "share": {"replicas": 2}});
    let mixed = json!({"source": "amd", "partitions": "mixed"});
    let long = format!("a.b/{}", "c".repeat(44));
    // Each row has the rules of two node groups. It differs from the row before in its result, which shows that the policy is new.
    for (first, second, pod, expected) in [
        (&nvidia, &shared("a.b/shared"), two_of(GPU), "nvidia"),
        (&nvidia, &shared(GPU), two_of(GPU), "nvidia.com_gpu"),
        (&nvidia, &named("nvidia", "a.b/dra", "dra"), two_of(GPU), "nvidia"),
        (&nvidia, &named("amd", GPU, "none"), two_of(GPU), "nvidia.com_gpu"),
        (&nvidia, &named("amd", "a.b/dra", "dra"), two_of(GPU), "nvidia amd"),
        (&nvidia, &named("nvidia", &long, "none"), two_of(&long), "nvidia"),
        (&nvidia, &mixed, two_of("amd.com/spx_nps1"), "amd.com_spx_nps1"),
        (&intel, &json!({"source": "intel", "api": "dra"}), claiming, "intel"),
    ] {
        let group =
            |name: &str, rule| json!({"name": name, "nodeSelector": {"group": name}, "sources": [rule]});
        let values = json!({
            "nodeGroups": [group("a", first), group("b", second)],
            "dra": {"classes": [{"name": "c", "resource": "a.b/dra", "extendedResourceName": GPU}]},
            "ranking": {"enabled": true},
        });
        write(scratch("values.json"), values.to_string());
        sh(&format!("{INSTALL} -f $TESTBED_STATE/values.json"));
        let prefixes = || {
            let terms =
                admitted(&pod).pointer(PREFERRED).and_then(Value::as_array).cloned().unwrap_or_default();
            let keys =
                terms.iter().filter_map(|term| term["preference"]["matchExpressions"][0]["key"].as_str());
            let mut all: Vec<_> =
                keys.filter_map(|key| key.split_once('/')?.1.split(".free-").next()).collect();
            all.dedup();
            all.join(" ")
        };
        wait_for(prefixes, |now| now == expected);
    }
}

cluster_test!(small_jobs_pack_and_a_deployment_can_give_up_its_spreading, ControlPlaneWith(GATE));
fn small_jobs_pack_and_a_deployment_can_give_up_its_spreading() {
    let node = |name: &str, width: u64, free: u64| {
        let facts = [
            ("free-width-2", width),
            ("free-lanes-lost", width),
            ("free-count", free),
            ("free-percent", 100 * free / 8),
        ];
        labelled_node(name, &facts.map(|(fact, value)| (fact.into(), value)))
    };
    apply_policy();
    create([node("idle", 18, 8), node("used", 18, 5), node("narrow", 8, 2)]);
    create([with(job("holder", 3), "spec", "nodeName", "used".into())]);
    create([job("pair", 2)]);
    assert_eq!(node_of("pair"), "used");
    sh("kubectl delete node narrow");
    create([job("single", 1)]);
    assert_eq!(node_of("single"), "used");

    sh("kubectl delete pods --all --force --grace-period=0; kubectl delete nodes --all");
    create([node("wide", 24, 8), node("narrow", 18, 8)]);
    sh(&format!("{INSTALL} -f deploy/values/ranking.yaml --set ranking.overrideSpreading=true"));
    sh("kubectl delete mutatingadmissionpolicy default-linkmap-ranking");
    wait_until(|| admitted(&job("p", 2))["spec"]["topologySpreadConstraints"].is_array());
    let labels = json!({"app": "a"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod("p", GPU, 2)["spec"]});
    let spec = json!({"replicas": 4, "selector": {"matchLabels": labels}, "template": template});
    create([json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a"}, "spec": spec})]);
    let nodes = || {
        Pod::all().iter().map(|pod| pod.node().to_owned()).filter(|node| !node.is_empty()).collect::<Vec<_>>()
    };
    assert_eq!(wait_for(nodes, |nodes| nodes.len() == 4), ["wide"; 4]);
}
