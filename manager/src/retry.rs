//! Gets the scheduler to try a pod again once it fits.
//!
//! The scheduler retries when a pod ends, but may ask before our own watch has shown that, and
//! it never learns that a claim has expired. It would then wait five minutes. It does retry a pod
//! that has changed, so such a pod gets an annotation.

use std::{
    collections::HashSet,
    convert::Infallible,
    time::{Duration, SystemTime},
};

use linkmap_k8s::{api::Api, pod::Pod};
use tokio::time::sleep;

use crate::state::State;

const ANNOTATION: &str = "linkmap/retry";
/// This is long enough that the scheduler has usually asked again by itself.
const PERIOD: Duration = Duration::from_secs(1);

/// Annotates each waiting pod that has come to fit.
pub async fn run(state: &State) -> Infallible {
    loop {
        let changed_nodes = state.waiting().take_changed_nodes();
        sleep(PERIOD).await;
        for pod in fitting(state, &changed_nodes) {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string();
            let patch = serde_json::json!({"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: now}}});
            if let Err(error) = Api::pods_in(&state.client, &pod.namespace).patch(&pod.name, patch).await {
                tracing::warn!("{} fits now, but waits for the scheduler's next round: {error:#}", pod.key());
            }
        }
    }
}

/// Takes out the waiting pods that now fit on one of `nodes` that was full for them.
fn fitting(state: &State, nodes: &HashSet<String>) -> Vec<Pod> {
    let (ledger, mut placer, mut waiting) = (state.ledger.borrow(), state.placer(), state.waiting());
    let clients = state.clients();
    waiting.take_fitting(&ledger, nodes, |request, node| {
        clients.place(&mut placer, &ledger, node, request).is_ok()
    })
}
