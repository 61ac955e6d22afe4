//! Writes to the plugin's Node: the annotation that the manager reads, and kube-gpu's two counts.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{device::Device, graph::Graph, resource::Resource, settings::Limit, topology::DeviceInfo};
use linkmap_daemon::{backoff::Backoff, log::RetryLog};
use linkmap_k8s::{
    annotations::LINKMAP,
    api::Api,
    node_annotation::{self, AnnotatedDevice, AnnotatedResource},
    objects::NodeObject,
};
use serde_json::json;
use tokio::sync::{SetOnce, watch};

use crate::{api_server::ApiAccess, inventory::Inventory};

/// The Node is checked this often, since one that is deleted and registers again has lost what was written.
const RECHECK: Duration = Duration::from_secs(60);
const CORES_PER_CARD: usize = 100;

/// Keeps the Node up to date, from the time that there is API access.
pub async fn run(api: &SetOnce<ApiAccess>, mut inventory: watch::Receiver<Arc<Inventory>>) -> Infallible {
    let ApiAccess { client, node } = api.wait().await;
    let api = Api::nodes(client);
    let (mut retry_log, mut backoff, mut is_published) = (RetryLog::default(), Backoff::default(), false);
    // This is set from when kube-gpu's counts are first due until they have been zeroed.
    let mut has_counts = false;
    loop {
        let resources = inventory.borrow_and_update().resources.clone();
        let for_manager =
            resources.iter().filter(|resource| resource.allocation.assigned_by() == Some(LINKMAP));
        let annotated = for_manager.map(|resource| describe(resource)).collect_vec();
        let for_kube_gpu = resources.iter().filter(|resource| resource.allocation.replaces_kube_gpu());
        let cards = for_kube_gpu.map(|resource| resource.devices.len()).sum1::<usize>();
        let is_counted = cards.is_some();
        has_counts |= is_counted;
        // kube-gpu's scheduler keeps sending pods to a node until its counts are 0.
        let cards = cards.or(has_counts.then_some(0));
        is_published |= !annotated.is_empty();

        // Without either there may be no right to read the Node.
        if is_published || cards.is_some() {
            if let Err(error) = Box::pin(update(&api, node, is_published.then_some(&annotated), cards)).await
            {
                retry_log.fail(format!("cannot update the node {node}: {error:#}; will retry"));
                backoff.wait().await;
                continue;
            }
            retry_log.recover("recovered: the node is up to date again");
            backoff.reset();
            has_counts = is_counted;
        }
        let _ = tokio::time::timeout(RECHECK, inventory.changed()).await;
    }
}

/// Patches the Node where it differs.
async fn update(
    api: &Api,
    name: &str,
    annotated: Option<&Vec<AnnotatedResource>>,
    kube_gpu_cards: Option<usize>,
) -> Result<()> {
    let node: NodeObject = api.get(name).await?;
    if let Some(annotated) = annotated {
        let text = (!annotated.is_empty()).then(|| node_annotation::encode(annotated));
        if node.metadata.annotations.unwrap_or_default().get(node_annotation::ANNOTATION) != text.as_ref() {
            api.patch(name, json!({"metadata": {"annotations": {node_annotation::ANNOTATION: text}}}))
                .await?;
        }
    }
    if let Some(cards) = kube_gpu_cards {
        let counts = [("doslab.io/gpu-count", cards), ("doslab.io/gpu-core", cards * CORES_PER_CARD)];
        let capacity = node.status.and_then(|status| status.capacity).unwrap_or_default();
        let stated = |key| capacity.get(key).map(|quantity| quantity.units());
        if counts.iter().any(|&(key, count)| stated(key) != Some(count as u64)) {
            let counts: serde_json::Map<_, _> =
                counts.into_iter().map(|(key, count)| (key.into(), count.to_string().into())).collect();
            api.patch_status(name, json!({"status": {"capacity": counts, "allocatable": counts}})).await?;
        }
    }
    Ok(())
}

fn describe(resource: &Resource) -> AnnotatedResource {
    let card = |device: &Device| {
        let DeviceInfo { id, numa, pcie, healthy, .. } = device.info.clone();
        let unhealthy_functions =
            device.functions.iter().filter(|function| !function.info.healthy).count() as u32;
        let units = if healthy { resource.units_of(device) - unhealthy_functions } else { 0 };
        AnnotatedDevice { info: DeviceInfo { numa, pcie, healthy, ..DeviceInfo::new(id) }, units }
    };
    let allocation = &resource.allocation;
    AnnotatedResource {
        name: resource.name.clone(),
        policy: allocation.policy(),
        unit_mib: resource.unit_mib(),
        require_links: allocation.requires_links(),
        time_shared: allocation.limit() == Some(Limit::Gemini),
        devices: resource.devices.iter().map(card).collect(),
        links: Graph::new(&resource.topology()).links().collect(),
    }
}
