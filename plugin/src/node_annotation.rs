//! Writes to the plugin's Node: the annotation that the manager reads, and kube-gpu's two counts.

pub mod resources;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use itertools::Itertools;
use linkmap_daemon::{log::WarningLog, retry::Retry};
use linkmap_k8s::{
    api::Api,
    client::ApiError,
    node_annotation::{self, ANNOTATION, AnnotatedResource, LIFE},
    objects::{NodeObject, Quantities},
};
use serde_json::json;
use tokio::{
    sync::{Notify, SetOnce, watch},
    time::sleep,
};

use crate::{api_server::ApiAccess, inventory::Inventory};

/// The Node is checked this often, since others can change it.
const RECHECK: Duration = Duration::from_secs(60);
/// The annotation is renewed once it is this old, so at every third check.
const RENEW_AFTER: Duration = Duration::from_secs(170);
/// kube-gpu's scheduler reads a node's cards and cores from these entries of its capacity.
pub const KUBE_GPU_COUNTS: [&str; 2] = ["doslab.io/gpu-count", "doslab.io/gpu-core"];
const CORES_PER_CARD: usize = 100;

/// Keeps the Node up to date, from the time that there is API access.
///
/// A Node that was deleted has lost what was written. Only a kubelet that starts creates it again, so it is
/// checked whenever a resource has `registered`.
pub async fn run(
    api: &SetOnce<ApiAccess>,
    mut inventory: watch::Receiver<Arc<Inventory>>,
    registered: &Notify,
) -> Infallible {
    let ApiAccess { client, node } = api.wait().await;
    let mut writer = Writer { api: Api::nodes(client), node, warnings: WarningLog::default() };
    let mut retry = Retry::default();
    let mut is_published = false;
    // This is set from when kube-gpu's counts are first due until they have been zeroed.
    let mut has_counts = false;
    loop {
        let resources = inventory.borrow_and_update().resources.clone();
        let annotated = resources.iter().filter_map(|resource| resources::describe(resource)).collect_vec();
        let for_kube_gpu = resources.iter().filter(|resource| resource.allocation.replaces_kube_gpu());
        let cards = for_kube_gpu.map(|resource| resource.devices.len()).sum1::<usize>();
        let is_counted = cards.is_some();
        has_counts |= is_counted;
        // kube-gpu's scheduler keeps sending pods to a node until its counts are 0.
        let cards = cards.or(has_counts.then_some(0));
        is_published |= !annotated.is_empty();

        // Without either there may be no right to read the Node.
        if is_published || cards.is_some() {
            let is_withdrawn = annotated.is_empty();
            if let Err(error) = Box::pin(writer.update(is_published.then_some(annotated), cards)).await {
                // The right to patch may have gone with `assigned-by`. The annotation then expires.
                is_published &= !is_withdrawn || !matches!(ApiError::code_of(&error), Some(401 | 403));
                retry.failed(format!("cannot update the node {node}: {error:#}; will retry"));
                retry.wait().await;
                continue;
            }
            retry.succeeded("recovered: the node is up to date again");
            (has_counts, is_published) = (is_counted, !is_withdrawn);
        }
        tokio::select! {
            Ok(()) = inventory.changed() => {}
            () = registered.notified() => {}
            () = sleep(RECHECK) => {}
        }
    }
}

struct Writer<'a> {
    api: Api,
    node: &'a str,
    warnings: WarningLog,
}

impl Writer<'_> {
    /// Patches the Node where it differs.
    async fn update(
        &mut self,
        annotated: Option<Vec<AnnotatedResource>>,
        cards: Option<usize>,
    ) -> Result<()> {
        let NodeObject { metadata, status } = self.api.get(self.node).await?;
        if let Some(mut annotated) = annotated {
            let mut annotations = metadata.annotations.unwrap_or_default();
            let stored = annotations.remove(ANNOTATION);
            self.warnings.set(resources::fit(&mut annotated, &annotations));
            self.annotate(&annotated, stored).await?;
        }
        if let Some(cards) = cards {
            self.set_counts(cards, status.and_then(|status| status.capacity).unwrap_or_default()).await?;
        }
        Ok(())
    }

    async fn annotate(&self, resources: &[AnnotatedResource], stored: Option<String>) -> Result<()> {
        let now = SystemTime::now();
        let expires = stored.as_deref().and_then(|text| node_annotation::decode(text).ok()?.expires);
        let is_fresh = |expires: &SystemTime| (now + LIFE - RENEW_AFTER..=now + LIFE).contains(expires);
        let text = |expires| node_annotation::encode(resources, Some(expires));
        let set = |text: Option<String>| {
            self.api.patch(self.node, json!({"metadata": {"annotations": {ANNOTATION: text}}}))
        };
        if resources.is_empty() && stored.is_some() {
            // The manager takes an annotation that just vanishes for one that will be back.
            set(Some(text(now))).await?;
            set(None).await?;
        } else if !resources.is_empty()
            && stored != Some(text(expires.filter(is_fresh).unwrap_or(now + LIFE)))
        {
            set(Some(text(now + LIFE))).await?;
        }
        Ok(())
    }

    async fn set_counts(&self, cards: usize, capacity: Quantities) -> Result<()> {
        let counts = KUBE_GPU_COUNTS.into_iter().zip([cards, cards * CORES_PER_CARD]).collect_vec();
        let stated = |key| capacity.get(key).map(|quantity| quantity.units());
        if counts.iter().any(|&(key, count)| stated(key) != Some(count as u64)) {
            let counts: BTreeMap<_, _> = counts.iter().map(|(key, count)| (key, count.to_string())).collect();
            let patch = json!({"status": {"capacity": counts, "allocatable": counts}});
            self.api.patch_status(self.node, patch).await?;
        }
        Ok(())
    }
}
