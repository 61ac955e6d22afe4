//! Clears the nominations whose room has gone.
//!
//! The scheduler keeps a nomination when the manager names no victims any more. That would keep other pods off
//! the node.

use std::{convert::Infallible, time::Duration};

use linkmap_daemon::retry::Retry;
use linkmap_k8s::{api::Api, client::ApiError, pod::Pod};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{pod_request::PodRequest, state::State};

const PERIOD: Duration = Duration::from_secs(1);

/// Clears the nomination of each pod that the scheduler has tried, and that will not fit on its node.
pub async fn clear(state: &State) -> Infallible {
    let mut retry = Retry::default();
    loop {
        sleep(PERIOD).await;
        let due = state.nominations().take_due(Instant::now());
        for pod in due.iter().filter_map(|uid| with_stale_nomination(state, uid)) {
            let patch =
                json!({"metadata": {"resourceVersion": pod.version}, "status": {"nominatedNodeName": null}});
            match Api::pods_in(&state.client, &pod.namespace).patch_status(&pod.name, patch).await {
                Ok(()) => tracing::info!("{} is no longer nominated, since its room has gone", pod.key()),
                Err(error) if ApiError::code_of(&error) == Some(ApiError::CONFLICT) => {
                    state.nominations().note_attempt(&pod)
                }
                Err(error) => retry.failed_with(
                    &format!("{:?}", ApiError::code_of(&error)),
                    &format!("cannot clear the nomination of {}, whose room has gone: {error:#}", pod.key()),
                ),
            }
        }
    }
}

fn with_stale_nomination(state: &State, uid: &str) -> Option<Pod> {
    let ledger = state.ledger.borrow();
    let pod = ledger.pod(uid).filter(|pod| ledger.is_synced() && pod.node.is_none())?;
    let request = PodRequest::of(pod).ok()?;
    let demands = state.clients().demands(&ledger, pod.nominated_node.as_deref()?, &request);
    // A node that takes no pods for now, as while its annotation is on its way, may still have the room.
    let demands = demands.ok()?;
    let fits = demands.node?.has_totals_for(pod) && state.placer().fits_soon(&demands);
    (!fits).then(|| Pod::clone(pod))
}
