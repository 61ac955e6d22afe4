//! Removes linkmap's labels, annotations and counts from a Node.
//!
//! Some of those have the names that kube-gpu and KubeShare use, and stay on a node where they may be theirs.

use anyhow::{Context, Result};
use linkmap::{atomic_file::hidden_directory, host::Host, labels::facts};
use linkmap_k8s::{api::Api, kubeshare::GPU_INFO, node_annotation::ANNOTATION, objects::NodeObject};
use serde_json::{Map, Value, json};

use super::files::Directories;
use crate::{api_server::ApiAccess, frontend::node::KUBE_GPU_COUNTS, prepare::gemini};

pub async fn clean_up(access: &ApiAccess, host: &Host, directories: &Directories) -> Result<()> {
    let (api, node) = (Api::nodes(&access.client), &access.node);
    let failed = || format!("cannot clean up the node {node}");
    let NodeObject { metadata, status } = api.get(node).await.with_context(failed)?;

    let has_served_time_shares = gemini::staging_directory(host).exists();
    let labels = deletions(metadata.labels.unwrap_or_default().into_keys(), |key| {
        key.split_once('/').is_some_and(|(namespace, _)| namespace == facts::NAMESPACE)
    });
    let annotations = deletions(metadata.annotations.unwrap_or_default().into_keys(), |key| {
        key == ANNOTATION || key == GPU_INFO && has_served_time_shares
    });
    if !labels.is_empty() || !annotations.is_empty() {
        let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
        api.patch(node, patch).await.with_context(failed)?;
    }

    let status = status.unwrap_or_default();
    let is_count = |key: &str| KUBE_GPU_COUNTS.contains(&key);
    let runs_kube_gpu = (status.allocatable.iter().flatten())
        .any(|(key, amount)| key.starts_with("doslab.io/") && !is_count(key) && amount.units() > 0);
    let counts = deletions(status.capacity.unwrap_or_default().into_keys(), is_count);
    if !counts.is_empty() && hidden_directory(&directories.features).exists() && !runs_kube_gpu {
        let patch = json!({"status": {"capacity": counts, "allocatable": counts}});
        api.patch_status(node, patch).await.with_context(failed)?;
    }
    Ok(())
}

/// Returns the merge patch that deletes the keys that are linkmap's.
fn deletions(keys: impl Iterator<Item = String>, is_ours: impl Fn(&str) -> bool) -> Map<String, Value> {
    keys.filter(|key| is_ours(key)).map(|key| (key, Value::Null)).collect()
}
