//! Writes the cards that each pod really has into its annotations.
//!
//! It compares the checkpoint with the pods and patches what differs, so a restart, a failed
//! patch and a forged annotation all mend themselves.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
};

use itertools::Itertools;
use linkmap_daemon::retry::Retry;
use linkmap_k8s::{
    annotations::{ASSIGNED, CARDS, key},
    api::Api,
    client::ApiError,
    pod::Pod,
};
use tokio::sync::{SetOnce, watch};

use crate::{
    api_server::ApiAccess,
    holders::{Snapshot, checkpoint::Checkpoint},
    inventory::units::Served,
};

/// Keeps the annotations of this node's pods true, from the time that there is API access.
pub async fn run(mut holders: watch::Receiver<Arc<Snapshot>>, api: &SetOnce<ApiAccess>) -> Infallible {
    let client = &api.wait().await.client;
    let mut retry = Retry::default();
    // This has the version of each pod that was patched, until the watch shows a later one.
    let mut patched = HashMap::new();
    loop {
        let now = holders.borrow_and_update().clone();
        let mut due = Vec::new();
        if let Ok(checkpoint) = &now.checkpoint
            && now.pods().is_synced()
        {
            let with_corrections = |pod| Some((corrections(pod, &now.served, checkpoint)?, pod));
            due.extend(now.pods().active().filter_map(with_corrections));
        }
        patched.retain(|uid, version| due.iter().any(|(_, pod)| pod.uid == *uid && pod.version == *version));

        let mut has_failed = false;
        for (annotations, pod) in due {
            if patched.contains_key(&pod.uid) {
                continue;
            }
            // The UID keeps the patch from landing on a new pod of the same name.
            let patch = serde_json::json!({"metadata": {"uid": pod.uid, "annotations": annotations}});
            match Box::pin(Api::pods_in(client, &pod.namespace).patch(&pod.name, patch)).await {
                Err(error) if ApiError::code_of(&error) != Some(ApiError::NOT_FOUND) => {
                    retry.failed_with(
                        &format!("{:?}", ApiError::code_of(&error)),
                        &format!("cannot annotate {}: {error:#}; will retry", pod.key()),
                    );
                    has_failed = true;
                }
                _ => drop(patched.insert(pod.uid.clone(), pod.version.clone())),
            }
        }
        if has_failed {
            retry.wait().await;
        } else {
            retry.succeeded("recovered: pods are annotated again");
            drop(holders.changed().await);
        }
    }
}

/// Returns the annotations to set, once the pod's last container has been served.
fn corrections(pod: &Pod, served: &Served, checkpoint: &Checkpoint) -> Option<BTreeMap<String, String>> {
    let mut by_prefix = BTreeMap::<_, (Vec<&str>, bool)>::new();
    let requested = served.tables.iter().filter(|table| pod.units_of(table.name()) > 0);
    for table in requested.sorted_by_key(|table| table.name()) {
        let Some(prefix) = table.resource.allocation.assigned_by() else { continue };
        let mut ids = Vec::new();
        for (container, _) in pod.requests_for(table.name()) {
            let entry = checkpoint
                .entries_of(table.name())
                .find(|entry| entry.pod == pod.kubelet_uid && entry.container == container.name)?;
            ids.extend(entry.ids.iter().sorted());
        }
        let cards = ids.into_iter().unique().map(|id| Some(table.device_of(id)?.info.id.as_str()));
        let mut cards: Vec<_> = cards.collect::<Option<_>>()?;
        // A card is named once for each unit, but once only for a memory share.
        if table.resource.allocation.memory().is_some() {
            cards = cards.into_iter().unique().collect();
        }
        let (all, differs) = by_prefix.entry(prefix).or_default();
        *differs |= !cards.iter().sorted().eq(served.annotated_cards(pod, &table.resource).iter().sorted());
        all.extend(cards);
    }

    let mut annotations = BTreeMap::new();
    for (prefix, (cards, differs)) in by_prefix {
        let annotated = pod.annotated_cards(prefix);
        if (differs || cards.len() != annotated.len()) && cards != annotated {
            annotations.insert(key(prefix, CARDS), cards.join(","));
        }
        if pod.annotation(&key(prefix, ASSIGNED)) != Some("true") {
            annotations.insert(key(prefix, ASSIGNED), "true".into());
        }
    }
    Some(annotations).filter(|annotations| !annotations.is_empty())
}
