//! Puts the chart's ranking policy, and fake nodes with labels, on a real control plane.

use serde_json::{Value, json};

use crate::{
    cluster::{FACTS, PROXY, api, call, fake_node, pod, sh},
    wait_for,
};

pub const GATE: &str = "MutatingAdmissionPolicy=true";
pub const GPU: &str = "nvidia.com/gpu";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const PREFERRED: &str = "/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution";

/// Returns the pod as the API server would store it.
#[track_caller]
pub fn admitted(pod: &Value) -> Value {
    call("POST", &format!("{PODS}?dryRun=All"), pod)
}

/// Waits until the API server ranks pods that ask for this resource, or until it does not.
#[track_caller]
pub fn wait_for_policy(resource: &str, is_on: bool) {
    // A server that has just started refuses the pods that a policy matches.
    let body = pod("probe", resource, 2).to_string();
    let probe = || crate::http::request(PROXY, "POST", &format!("{PODS}?dryRun=All"), &body).unwrap();
    wait_for(probe, |(status, pod)| *status == 201 && pod.contains("free-width-2") == is_on);
}

/// Applies the chart's policy for NVIDIA's cards, and nothing else of the chart.
pub fn apply_policy() {
    sh("helm template linkmap deploy/helm/linkmap -f deploy/values/ranking.yaml -s templates/ranking.yaml \
        --api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy | kubectl apply -f-");
    wait_for_policy(GPU, true);
}

/// Makes a fake node of eight cards, with these facts as its labels.
pub fn labelled_node(name: &str, facts: &[(String, u64)]) -> Value {
    let mut node = fake_node(name, GPU, 8);
    node["metadata"]["labels"] = json!({"kubernetes.io/hostname": name});
    for (fact, value) in facts {
        node["metadata"]["labels"][format!("{FACTS}/nvidia.{fact}")] = value.to_string().into();
    }
    node
}

/// Makes a pod that gives only its cards, and for each of them 7 of a fake node's 64 CPUs and as much of its memory.
pub fn job(name: &str, cards: u32) -> Value {
    let mut job = pod(name, GPU, cards);
    job["spec"]["containers"][0]["resources"]["requests"] =
        json!({"cpu": 7 * cards, "memory": format!("{}Gi", 56 * cards)});
    job
}

/// Returns the name of the pod's node, once it has one.
#[track_caller]
pub fn node_of(name: &str) -> String {
    let node = || api(&format!("{PODS}/{name}"))["spec"]["nodeName"].as_str().map(String::from);
    wait_for(node, Option::is_some).unwrap()
}
