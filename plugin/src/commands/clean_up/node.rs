//! Removes linkmap's labels, annotations and counts from a Node.
//!
//! Some of those have the names that kube-gpu and KubeShare use, and stay on a node where they may be theirs.

use anyhow::Result;
use linkmap::labels::facts;
use linkmap_k8s::{api::Api, kubeshare::GPU_INFO, node_annotation::ANNOTATION, objects::NodeObject};
use serde_json::{Map, Value, json};

use crate::node_annotation::KUBE_GPU_COUNTS;

/// Says which other projects linkmap has stood in for on a node.
pub struct Replaced {
    pub kube_gpu: bool,
    pub kubeshare: bool,
}

/// Says whether a plugin offers one of kube-gpu's resources on the node.
pub fn runs_kube_gpu(node: &NodeObject) -> bool {
    let mut allocatable = node.status.iter().flat_map(|status| &status.allocatable).flatten();
    allocatable.any(|(key, amount)| key.starts_with("doslab.io/") && !is_count(key) && amount.units() > 0)
}

pub async fn clean_up(api: &Api, name: &str, node: NodeObject, replaced: &Replaced) -> Result<()> {
    let labels = deletions(node.metadata.labels.unwrap_or_default().into_keys(), |key| {
        key.split_once('/').is_some_and(|(namespace, _)| namespace == facts::NAMESPACE)
    });
    let annotations = deletions(node.metadata.annotations.unwrap_or_default().into_keys(), |key| {
        key == ANNOTATION || key == GPU_INFO && replaced.kubeshare
    });
    if !labels.is_empty() || !annotations.is_empty() {
        api.patch(name, json!({"metadata": {"labels": labels, "annotations": annotations}})).await?;
    }
    let capacity = node.status.and_then(|status| status.capacity).unwrap_or_default();
    let counts = deletions(capacity.into_keys(), |key| is_count(key) && replaced.kube_gpu);
    if !counts.is_empty() {
        api.patch_status(name, json!({"status": {"capacity": counts, "allocatable": counts}})).await?;
    }
    Ok(())
}

fn is_count(key: &str) -> bool {
    KUBE_GPU_COUNTS.contains(&key)
}

/// Returns the merge patch that deletes the keys that are linkmap's.
fn deletions(keys: impl Iterator<Item = String>, is_ours: impl Fn(&str) -> bool) -> Map<String, Value> {
    keys.filter(|key| is_ours(key)).map(|key| (key, Value::Null)).collect()
}
