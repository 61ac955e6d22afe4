//! Implements `kubectl linkmap capture`, which merges the captures of a node's containers.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use linkmap::{
    capture::{CLUSTER, Capture, OTHER_PLUGINS, SIDECAR},
    report::printable_json,
};
use serde_json::{Value, json};

use crate::{
    kubectl::Kubectl,
    node_pods::{Container, NodePods, Program},
};

/// A label is about cards if its key has one of these in it.
const ABOUT_CARDS: [&str; 6] = ["linkmap", "/pci-", "nvidia.com/", "amd", "gpu.intel.com/", "cambricon"];

pub fn run(kubectl: &Kubectl, pods: &NodePods, file: Option<PathBuf>) -> Result<String> {
    let ask = |container: &Container, program| {
        container.check_running()?;
        let words: &[_] = match (program, container.program) {
            (Program::Sidecar, _) => &["capture"],
            (Program::Plugin, Program::Plugin) => &["capture", "--for-kubectl"],
            // The chart mounts the host's /sys and the config there too.
            (Program::Plugin, Program::Sidecar) => {
                &["capture", "--for-kubectl", "--root=/host", "--config=/etc/linkmap/config.yaml"]
            }
        };
        let json = container.run(kubectl, program, words)?;
        serde_json::from_str::<Capture>(&json)
            .with_context(|| format!("cannot read the answer of {}", container.pod))
    };
    pods.plugin_or_sidecar().map_err(|error| {
        anyhow!("{error}\nWithout a pod, run `linkmap-plugin capture` on the node itself.")
    })?;

    // The first container in which the plugin's command works gives the top level. Each has the whole image.
    let (mut first, mut errors) = (None, Vec::new());
    for container in pods.of(Program::Plugin).chain(pods.of(Program::Sidecar)) {
        first = ask(container, Program::Plugin).map_err(|error| errors.push(error)).ok();
        if first.is_some() {
            break;
        }
    }
    let Some(mut capture) = first else { return Err(errors.swap_remove(0)) };
    capture.missing.extend(errors.iter().map(|error| format!("{error:#}")));

    for container in pods.of(Program::Plugin).skip(errors.len() + 1).chain(pods.of(Program::Sidecar)) {
        let directory = match container.program {
            Program::Plugin => Path::new(OTHER_PLUGINS).join(&container.pod),
            // The chart names each of a sidecar's containers after its source.
            Program::Sidecar if capture.has(Path::new(SIDECAR).join(&container.name)) => {
                Path::new(SIDECAR).join(&container.pod)
            }
            Program::Sidecar => PathBuf::new(),
        };
        match ask(container, container.program) {
            Ok(part) => capture.merge(&directory, part),
            Err(error) => capture.missing.push(format!("{error:#}")),
        }
    }

    let node = kubectl.get(&format!("/api/v1/nodes/{}", pods.node), &[]);
    let node = node.map_err(|error| capture.missing.push(format!("the Node: {error:#}"))).unwrap_or_default();
    capture.add(CLUSTER, printable_json(&describe(&node, pods))?);
    capture.save(&file.unwrap_or_else(|| format!("linkmap-capture-{}.tar.gz", pods.node).into()))
}

/// Takes only chosen fields, since annotations and a pod's spec can have anything in them.
fn describe(node: &Value, pods: &NodePods) -> Value {
    let labels = node["metadata"]["labels"].as_object().into_iter().flatten();
    let labels = labels.filter(|(key, _)| ABOUT_CARDS.iter().any(|part| key.contains(part)));
    let info = &node["status"]["nodeInfo"];
    let container = |one: &Container| {
        json!({
            "pod": format!("{}/{}", one.namespace, one.pod), "container": one.name, "image": one.image,
            "ready": one.is_ready, "restarts": one.restarts, "outage": one.outage,
        })
    };
    json!({
        "kubectl_linkmap": env!("CARGO_PKG_VERSION"),
        "node": pods.node,
        "kubelet": info["kubeletVersion"],
        "runtime": info["containerRuntimeVersion"],
        "os": info["osImage"],
        "allocatable": node["status"]["allocatable"],
        "labels": labels.map(|(key, value)| (key.clone(), value.clone())).collect::<serde_json::Map<_, _>>(),
        "containers": pods.containers.iter().map(container).collect_vec(),
    })
}
