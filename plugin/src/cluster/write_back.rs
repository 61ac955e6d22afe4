//! Writing the cards that each pod really has into its annotations.
//!
//! It compares the checkpoint with the pods and patches what differs, so a restart, a failed
//! patch and a forged annotation all mend themselves.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;
use k8s_openapi::api::core::v1;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use linkmap_daemon::log::RetryLog;
use linkmap_k8s::{
    annotations::{ASSIGNED, CARDS, key},
    client::ApiError,
    pod::Pod,
};

use crate::{kubelet::checkpoint::Checkpoint, resource::Resource, shared::Shared};

const RETRY: Duration = Duration::from_secs(2);

pub async fn run(shared: &Shared, client: &Client) -> Infallible {
    let (mut changes, mut retry_log) = (shared.changes(), RetryLog::default());
    // The version of each pod that was patched, until the watch shows a later one.
    let mut patched = HashMap::new();
    loop {
        let due = match (&*shared.checkpoint.borrow(), shared.pods.borrow()) {
            (Ok(checkpoint), pods) if pods.synced => {
                let with_patch = |pod: &Pod| {
                    Some((corrections(pod, &shared.resources.borrow(), checkpoint)?, pod.clone()))
                };
                pods.alive().filter_map(with_patch).collect_vec()
            }
            _ => Vec::new(),
        };
        patched.retain(|uid, version| due.iter().any(|(_, pod)| pod.uid == *uid && pod.version == *version));

        let mut has_failed = false;
        for (annotations, pod) in due {
            if patched.contains_key(&pod.uid) {
                continue;
            }
            // The UID keeps the patch from landing on a new pod of the same name.
            let patch =
                Patch::Merge(serde_json::json!({"metadata": {"uid": pod.uid, "annotations": annotations}}));
            let api = Api::<v1::Pod>::namespaced(client.clone(), &pod.namespace);
            match linkmap_k8s::client::call(api.patch(&pod.name, &PatchParams::default(), &patch)).await {
                Err(error) if ApiError::code_of(&error) != Some(404) => {
                    retry_log.fail_with(
                        &format!("{:?}", ApiError::code_of(&error)),
                        &format!("cannot annotate {}: {error:#}; will retry", pod.key()),
                    );
                    has_failed = true;
                }
                _ => drop(patched.insert(pod.uid, pod.version)),
            }
        }
        if has_failed {
            tokio::time::sleep(RETRY).await;
        } else {
            retry_log.recover("recovered: pods are annotated again");
            changes.next(Duration::MAX).await;
        }
    }
}

/// The annotations to set, once the pod's last container has been served.
fn corrections(
    pod: &Pod,
    resources: &[Arc<Resource>],
    checkpoint: &Checkpoint,
) -> Option<BTreeMap<String, String>> {
    let mut by_prefix = BTreeMap::<_, (Vec<&str>, bool)>::new();
    for resource in resources
        .iter()
        .filter(|resource| pod.units_of(resource.name()) > 0)
        .sorted_by_key(|resource| resource.name())
    {
        let Some(prefix) = resource.assigned_by() else { continue };
        let mut ids = Vec::new();
        for (container, _) in pod.requests_for(resource.name()) {
            let entry = checkpoint
                .of(resource)
                .find(|entry| entry.pod == pod.kubelet_uid && entry.container == container.name)?;
            ids.extend(entry.ids.iter().sorted());
        }
        let cards: Vec<_> = ids
            .into_iter()
            .unique()
            .map(|id| Some(resource.card_of(id)?.device.id.as_str()))
            .collect::<Option<_>>()?;
        // A card is named once for each unit, but once only for a memory share.
        let cards: Vec<_> =
            if resource.unit_mib().is_some() { cards.into_iter().unique().collect() } else { cards };
        let (all, differs) = by_prefix.entry(prefix).or_default();
        *differs |=
            !cards.iter().sorted().eq(super::annotated_cards(pod, resource, resources).iter().sorted());
        all.extend(cards);
    }

    let mut annotations = BTreeMap::new();
    for (prefix, (cards, differs)) in by_prefix {
        if (differs || cards.len() != pod.annotated_cards(prefix).len())
            && cards != pod.annotated_cards(prefix)
        {
            annotations.insert(key(prefix, CARDS), cards.join(","));
        }
        if pod.annotation(&key(prefix, ASSIGNED)) != Some("true") {
            annotations.insert(key(prefix, ASSIGNED), "true".into());
        }
    }
    Some(annotations).filter(|annotations| !annotations.is_empty())
}
