//! What the plugin says on its Node: the manager's annotation, and kube-gpu's two counts.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use linkmap::topology::DeviceInfo;
use linkmap_daemon::log::RetryLog;
use linkmap_k8s::{
    annotations::LINKMAP,
    client::call,
    node_annotation::{self, AnnotatedDevice, AnnotatedResource},
};
use serde_json::json;

use crate::{config::Limit, resource::Resource, shared::Shared};

/// A Node that is made anew has lost both.
const RECHECK: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);
const CORES_PER_CARD: usize = 100;

pub async fn run(shared: &Shared, client: &Client, node: &str) -> Infallible {
    let api = Api::<Node>::all(client.clone());
    let (mut changes, mut retry_log, mut is_published) =
        (shared.resources.subscribe(), RetryLog::default(), false);
    // Set from when kube-gpu's counts are first due until they have been zeroed.
    let mut has_counts = false;
    loop {
        let resources = changes.borrow_and_update().clone();
        let offers = resources
            .iter()
            .filter(|resource| resource.assigned_by() == Some(LINKMAP))
            .map(describe)
            .collect_vec();
        let kube_gpu = resources
            .iter()
            .filter(|resource| resource.assigned_by().is_some() && resource.rule.stands_in_for_kube_gpu());
        let cards = kube_gpu.map(|resource| resource.pool.cards.len()).sum1::<usize>();
        let is_counted = cards.is_some();
        has_counts |= is_counted;
        // kube-gpu's scheduler keeps sending pods to a node until its counts are 0.
        let cards = cards.or(has_counts.then_some(0));
        is_published |= !offers.is_empty();

        // Without either there may be no right to read the Node.
        let wait = match is_published || cards.is_some() {
            false => Duration::MAX,
            true => match update(&api, node, is_published.then_some(&offers), cards).await {
                Ok(()) => {
                    retry_log.recover("recovered: the node is up to date again");
                    has_counts = is_counted;
                    RECHECK
                }
                Err(error) => {
                    retry_log.fail(format!("cannot update the node {node}: {error:#}; will retry"));
                    RETRY
                }
            },
        };
        let _ = tokio::time::timeout(wait, changes.changed()).await;
    }
}

/// Writes only what differs.
async fn update(
    api: &Api<Node>,
    name: &str,
    offers: Option<&Vec<AnnotatedResource>>,
    kube_gpu_cards: Option<usize>,
) -> Result<()> {
    let node = call(api.get(name)).await?;
    if let Some(offers) = offers {
        let text = (!offers.is_empty()).then(|| node_annotation::encode(offers));
        if node.annotations().get(node_annotation::ANNOTATION) != text.as_ref() {
            let patch =
                Patch::Merge(json!({"metadata": {"annotations": {node_annotation::ANNOTATION: text}}}));
            call(api.patch(name, &PatchParams::default(), &patch)).await?;
        }
    }
    if let Some(cards) = kube_gpu_cards {
        let counts = [("doslab.io/gpu-count", cards), ("doslab.io/gpu-core", cards * CORES_PER_CARD)];
        let capacity = node.status.and_then(|status| status.capacity).unwrap_or_default();
        let stated = |key| capacity.get(key).and_then(|quantity| linkmap::quantity::parse(&quantity.0));
        if counts.iter().any(|&(key, count)| stated(key) != Some(count as u64)) {
            let counts: serde_json::Map<_, _> =
                counts.into_iter().map(|(key, count)| (key.into(), count.to_string().into())).collect();
            let patch = Patch::Merge(json!({"status": {"capacity": counts, "allocatable": counts}}));
            call(api.patch_status(name, &PatchParams::default(), &patch)).await?;
        }
    }
    Ok(())
}

fn describe(resource: &Arc<Resource>) -> AnnotatedResource {
    let healthy = resource.units.iter().filter(|unit| unit.healthy).counts_by(|unit| unit.card);
    let card = |(at, card): (usize, &crate::source::Card)| {
        let DeviceInfo { id, numa, pcie, healthy: is_healthy, .. } = card.device.clone();
        AnnotatedDevice {
            device: DeviceInfo { numa, pcie, healthy: is_healthy, ..DeviceInfo::new(id) },
            units: healthy.get(&at).map_or(0, |&units| units as u32),
        }
    };
    let pairs = (0..resource.graph.size()).tuple_combinations();
    AnnotatedResource {
        name: resource.name().to_owned(),
        policy: resource.policy(),
        unit_mib: resource.unit_mib(),
        require_links: resource.requires_links(),
        time_shared: resource.limit() == Limit::Gemini,
        cards: resource.pool.cards.iter().enumerate().map(card).collect(),
        links: pairs.map(|(a, b)| (a, b, resource.graph.lanes(a, b))).filter(|link| link.2 > 0).collect(),
    }
}
