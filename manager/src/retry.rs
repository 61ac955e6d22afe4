//! Gets the scheduler to try a pod again once it fits.
//!
//! The scheduler retries when a pod ends, but may ask before our own watch has shown that, and
//! it never learns that a reservation has expired. It would then wait five minutes. It does retry a pod
//! that has changed, so such a pod gets an annotation.

use std::{
    collections::HashSet,
    convert::Infallible,
    time::{Duration, SystemTime},
};

use linkmap_daemon::retry::Retry;
use linkmap_k8s::{api::Api, client::ApiError, pod::Pod};
use tokio::time::sleep;

use crate::state::State;

const ANNOTATION: &str = "linkmap/retry";
/// This is long enough that the scheduler has usually asked again by itself.
const PERIOD: Duration = Duration::from_secs(1);

/// Annotates each waiting pod that has come to fit.
pub async fn run(state: &State) -> Infallible {
    let mut retry = Retry::default();
    loop {
        let changed_nodes = state.waiting().take_changed_nodes();
        sleep(PERIOD).await;
        for pod in next_to_prompt(state, changed_nodes) {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string();
            let patch = serde_json::json!({"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: now}}});
            let result = Api::pods_in(&state.client, &pod.namespace).patch(&pod.name, patch).await;
            let code = result.as_ref().err().and_then(ApiError::code_of);
            match &result {
                Ok(_) => retry.succeeded("recovered: waiting pods are prompted again"),
                Err(error) => retry.failed_with(
                    &format!("{code:?}"),
                    &format!("{} fits now, but cannot be prompted: {error:#}", pod.key()),
                ),
            }
            // A pod that the API server will not have patched waits for the scheduler's next round.
            if result.is_ok() || code.is_some_and(|code| code < 500 && code != ApiError::TOO_MANY_REQUESTS) {
                state.waiting().note_prompted(&pod.uid);
            }
        }
    }
}

fn next_to_prompt(state: &State, changed_nodes: HashSet<String>) -> Vec<Pod> {
    let ledger = state.ledger.borrow();
    state.waiting().next_to_prompt(&ledger, changed_nodes, |request, node| {
        let demands = state.clients().demands(&ledger, node, request);
        demands.is_ok_and(|demands| state.placer().place(&demands).is_ok())
    })
}
