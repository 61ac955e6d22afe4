//! Follows which devices the scheduler has allocated to the pods of this node.
//!
//! Claims cannot be listed by node, so each is read when a pod that names it appears. Its allocation cannot change
//! while that pod lives.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use itertools::Itertools;
use linkmap_daemon::retry::Retry;
use linkmap_k8s::{client::ApiError, resource_claim::ResourceClaim};
use tokio::sync::{SetOnce, watch};

use crate::{api_server::ApiAccess, holders::Holders, pods::Pods};

/// Tells the holders of each change, from the time that the pods have been listed. A claim that cannot be read is
/// listed with only its name.
pub async fn follow(
    api: &SetOnce<ApiAccess>,
    mut pods: watch::Receiver<Arc<Pods>>,
    holders: &Holders,
) -> Infallible {
    let ApiAccess { client, node } = api.wait().await;
    drop(pods.wait_for(|pods| pods.is_synced()).await);
    // The first slice waits for the claims, and must not count the holders that this list shows to have ended.
    holders.refresh().await;
    let mut retry = Retry::default();
    // This maps a pod's UID and a claim's name to that claim.
    let mut known = BTreeMap::<(String, String), ResourceClaim>::new();
    loop {
        let now = pods.borrow_and_update().clone();
        let mut before = std::mem::take(&mut known);
        let mut unread = Vec::new();
        let named = now.active().flat_map(|pod| {
            pod.resource_claims.iter().map(|claim| &claim.name).unique().map(move |name| (pod, name))
        });
        for (pod, name) in named.collect_vec() {
            let key = (pod.uid.clone(), name.clone());
            let claim = match before.remove(&key) {
                Some(claim) => Ok(claim),
                None => Box::pin(ResourceClaim::get(client, &pod.namespace, name, node)).await,
            };
            match claim.map_err(|error| (ApiError::code_of(&error), error)) {
                Ok(claim) => drop(known.insert(key, claim)),
                Err((Some(ApiError::NOT_FOUND), _)) => drop(known.insert(key, ResourceClaim::default())),
                Err((code, error)) => {
                    let key = format!("{}/{name}", pod.namespace);
                    let message = format!("cannot read the claim {key}: {error:#}; will retry");
                    retry.failed_with(&format!("{code:?}"), &message);
                    unread.push(ResourceClaim { key, ..ResourceClaim::default() });
                }
            }
        }

        let has_failed = !unread.is_empty();
        let ours = known.values().filter(|claim| !claim.devices.is_empty()).unique_by(|claim| &claim.uid);
        holders.set_allocated(ours.cloned().chain(unread).collect());
        if !has_failed {
            retry.succeeded("recovered: claims can be read again");
        }
        tokio::select! {
            Ok(()) = pods.changed() => {}
            () = retry.wait(), if has_failed => {}
            else => std::future::pending().await,
        }
    }
}
