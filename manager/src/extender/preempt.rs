//! Serves the verb `preempt`.
//!
//! The scheduler evicts in the background. Before it chooses victims for another pod on any of the same nodes, the
//! manager waits until the previous pod is nominated and its victims are terminating. Asked about a node whose victims
//! are still terminating, it names no further victims on any node.

use std::collections::BTreeMap;

use axum::{Json, body::Bytes, http::StatusCode, response::IntoResponse};
use linkmap_daemon::status::Monitored;
use linkmap_k8s::{objects::PodObject, pod::Pod};
use serde::{Deserialize, Serialize};
use tokio::time::timeout_at;

use super::{Reply, StateParam, parse};
use crate::{
    ledger::Ledger,
    pod_request::PodRequest,
    preempt::{Preemption, Victims},
};

/// The request. The scheduler sends UIDs if it is told that we have a node cache, and whole pods if not.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ExtenderPreemptionArgs {
    pod: PodObject,
    node_name_to_victims: Option<ByNode<WholePod>>,
    node_name_to_meta_victims: Option<ByNode<MetaPod>>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ExtenderPreemptionResult {
    node_name_to_meta_victims: ByNode<MetaPod>,
}

type ByNode<P> = BTreeMap<String, Option<NodeVictims<P>>>;

#[derive(Serialize, Deserialize)]
struct NodeVictims<P> {
    #[serde(rename = "Pods")]
    pods: Option<Vec<P>>,
    #[serde(rename = "NumPDBViolations", default)]
    violations: i64,
}

#[derive(Serialize, Deserialize)]
struct MetaPod {
    #[serde(rename = "UID", alias = "uid")]
    uid: String,
}

#[derive(Deserialize)]
struct WholePod {
    metadata: MetaPod,
}

fn read<P>(nodes: Option<ByNode<P>>, uid: fn(P) -> String) -> impl Iterator<Item = (String, Victims)> {
    nodes.into_iter().flatten().map(move |(node, victims)| {
        let NodeVictims { pods, violations } = victims.unwrap_or(NodeVictims { pods: None, violations: 0 });
        (node, Victims { uids: pods.into_iter().flatten().map(uid).collect(), violations })
    })
}

pub async fn serve(state: StateParam, body: Bytes) -> Reply {
    let args: ExtenderPreemptionArgs = parse(&body)?;

    let whole = read(args.node_name_to_victims, |pod| pod.metadata.uid);
    let proposed: BTreeMap<_, _> = whole.chain(read(args.node_name_to_meta_victims, |pod| pod.uid)).collect();

    let pod = Pod::from(args.pod);
    let offered = proposed.len();
    let pending_until = |ledger: &Ledger| state.nominations().pending_until(ledger, &pod, &proposed);
    let deadline = pending_until(&state.ledger.borrow());
    if let Some(deadline) = deadline {
        let mut ledger = state.ledger.subscribe();
        let _ = timeout_at(deadline, ledger.wait_for(|ledger| pending_until(ledger).is_none())).await;
    }
    state.ready().map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason))?;
    let ledger = state.ledger.borrow();
    // A pod with an invalid annotation fits nowhere.
    let chosen = PodRequest::of(&pod).as_ref().map_or(BTreeMap::new(), |request| {
        Preemption { ledger: &ledger, placer: &mut state.placer(), clients: &state.clients(), request }
            .run(proposed, |node| state.waiting().was_just_refused(&pod.uid, node))
    });
    tracing::debug!("for {}, victims help on {} of {offered} nodes: {chosen:?}", pod.key(), chosen.len());
    state.nominations().note_answer(&pod, &chosen);
    let write = |(node, Victims { uids, violations })| {
        let pods = uids.into_iter().map(|uid| MetaPod { uid }).collect();
        (node, Some(NodeVictims { pods: Some(pods), violations }))
    };
    let node_name_to_meta_victims = chosen.into_iter().map(write).collect();
    Ok(Json(ExtenderPreemptionResult { node_name_to_meta_victims }).into_response())
}
