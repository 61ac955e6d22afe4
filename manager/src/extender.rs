//! Serves kube-scheduler's extender protocol.

mod preempt;

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{self, DefaultBodyLimit},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use itertools::Itertools;
use linkmap_daemon::status::Monitored;
use linkmap_k8s::{objects::PodObject, pod::Pod};
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};

use crate::{
    bind,
    place::{self, Rejection, Score},
    pod_request::PodRequest,
    state::State,
};

/// This leaves room for 5,000 whole Node objects.
const MAX_BODY: usize = 256 << 20;

type StateParam = extract::State<Arc<State>>;
type Reply = Result<Response, (StatusCode, String)>;

/// Routes the extender's verbs.
pub fn router(state: Arc<State>) -> Router {
    Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/preempt", post(preempt::serve))
        .route("/bind", post(bind))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(state)
}

/// A filter or prioritize request. The scheduler sends names if it is told that we have a node cache,
/// and whole objects if not.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ExtenderArgs<'a> {
    pod: PodObject,
    #[serde(borrow)]
    nodes: Option<NodeList<'a>>,
    node_names: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct NodeList<'a> {
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct NodeObject {
    metadata: ObjectMeta,
}

#[derive(Deserialize)]
struct ObjectMeta {
    name: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct ExtenderFilterResult<'a> {
    nodes: Option<NodeList<'a>>,
    node_names: Option<Vec<String>>,
    failed_nodes: BTreeMap<String, String>,
    /// Lists the nodes where preempting a pod would not help.
    failed_and_unresolvable_nodes: BTreeMap<String, String>,
    error: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct HostPriority {
    host: String,
    score: u64,
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, (StatusCode, String)> {
    serde_json::from_slice(json)
        .map_err(|error| (StatusCode::BAD_REQUEST, format!("malformed request: {error}\n")))
}

struct Candidates<'a> {
    pod: Pod,
    names: Vec<String>,
    objects: Option<Vec<&'a RawValue>>,
}

impl<'a> Candidates<'a> {
    fn parse(body: &'a [u8]) -> Result<Self, (StatusCode, String)> {
        let ExtenderArgs { pod, nodes, node_names } = parse(body)?;
        let objects = nodes.filter(|_| node_names.is_none()).map(|list| list.items.unwrap_or_default());
        let name_of =
            |object: &RawValue| parse(object.get().as_bytes()).map(|node: NodeObject| node.metadata.name);
        let named = objects.iter().flatten().copied().map(name_of);
        Ok(Self { pod: pod.into(), names: node_names.map_or_else(|| named.collect(), Ok)?, objects })
    }

    /// Places the pod on each node. If it gets cards on any, its bind is expected.
    fn evaluate(&self, state: &State) -> Vec<Result<Option<Score>, Rejection>> {
        let ledger = state.ledger.borrow();
        let mut placer = state.placer();
        let clients = state.clients();
        let request = PodRequest::of(&self.pod);
        let evaluate = |node: &String| {
            let request = request.as_ref().map_err(|reason| Rejection::Unresolvable(reason.clone()))?;
            Ok(placer.place(&clients.demands(&ledger, node, request)?)?.score())
        };
        let results = self.names.iter().map(evaluate).collect_vec();
        match results.iter().any(|result| matches!(result, Ok(Some(_)))) {
            true => state.expected_binds.add(&self.pod.uid),
            false => state.expected_binds.remove(&self.pod.uid),
        }
        results
    }
}

async fn filter(state: StateParam, body: Bytes) -> Reply {
    let candidates = Candidates::parse(&body)?;
    let mut reply = ExtenderFilterResult::default();
    if let Err(error) = state.ready() {
        return Ok(Json(ExtenderFilterResult { error, ..reply }).into_response());
    }
    let results = candidates.evaluate(&state);
    reply.nodes = candidates.objects.map(|objects| {
        let passed = results.iter().positions(Result::is_ok);
        NodeList { items: Some(passed.map(|at| objects[at]).collect()) }
    });

    let mut names = Vec::new();
    for (name, result) in candidates.names.into_iter().zip(results) {
        match result {
            Ok(_) => names.push(name),
            Err(Rejection::Unschedulable(reason)) => drop(reply.failed_nodes.insert(name, reason)),
            Err(Rejection::Unresolvable(reason)) => {
                drop(reply.failed_and_unresolvable_nodes.insert(name, reason))
            }
        }
    }
    let pod = &candidates.pod;
    tracing::debug!("{} fits on {} nodes, and not yet on {:?}", pod.key(), names.len(), reply.failed_nodes);
    let refused = reply.failed_nodes.keys().chain(reply.failed_and_unresolvable_nodes.keys());
    state.waiting().record(&pod.uid, refused.take_while(|_| names.is_empty()));
    state.nominations().note_attempt(pod);
    reply.node_names = reply.nodes.is_none().then_some(names);
    Ok(Json(reply).into_response())
}

async fn prioritize(state: StateParam, body: Bytes) -> Reply {
    let candidates = Candidates::parse(&body)?;
    if candidates.pod.resources().into_iter().any(|name| state.ledger.borrow().is_published(name)) {
        state.expected_binds.wait_for_earlier(&candidates.pod.uid).await;
    }
    state.ready().map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason))?;
    let scores = candidates.evaluate(&state).into_iter().map(|result| result.ok().flatten()).collect_vec();
    let scored = candidates.names.into_iter().zip(place::normalize_scores(&scores, state.packs));
    Ok(Json(scored.map(|(host, score)| HostPriority { host, score }).collect_vec()).into_response())
}

async fn bind(state: StateParam, body: Bytes) -> Reply {
    let request: bind::ExtenderBindingArgs = parse(&body)?;
    let error = match bind::run(&state, &request).await {
        Ok(()) => {
            state.binds.inc();
            String::new()
        }
        Err(error) => {
            state.bind_failures.inc();
            tracing::info!("did not bind {request}: {error:#}");
            format!("{error:#}")
        }
    };
    Ok(Json(json!({"Error": error})).into_response())
}

#[cfg(test)]
mod tests {
    use linkmap_tests::http::request;
    use serde_json::Value;

    use super::*;
    use crate::ledger::tests::{pairs, state_with};

    #[tokio::test]
    async fn it_answers_in_the_form_in_which_it_is_asked() {
        let state = state_with([
            ("narrow", pairs(4)),
            ("wide", pairs(24)),
            ("unlinked", pairs(0)),
            ("broken", "{".into()),
        ]);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(axum::serve(listener, router(state.clone())).into_future());
        let post = async |path: &'static str, body: &Value| {
            let (address, body) = (address.clone(), body.to_string());
            let (status, reply) =
                tokio::task::spawn_blocking(move || request(&address, "POST", path, &body).unwrap())
                    .await
                    .unwrap();
            serde_json::from_str(&reply).unwrap_or(json!(status))
        };

        let containers = json!([{"name": "c", "resources": {"limits": {"a.b/gpu": "2"}}}]);
        let pod = json!({"metadata": {"annotations": {"linkmap/links": "require"}}, "spec": {"containers": containers}});
        let names = ["narrow", "wide", "unlinked", "broken", "stranger"];
        let by_name = json!({"Pod": pod, "Nodes": null, "NodeNames": names});
        let reply = post("/filter", &by_name).await;
        assert_eq!((&reply["NodeNames"], &reply["Error"]), (&json!(["narrow", "wide"]), &json!("")));
        assert_eq!(reply["FailedNodes"], json!({"unlinked": "links connect no 2 of the free a.b/gpu"}));
        assert_eq!(reply["FailedAndUnresolvableNodes"].as_object().unwrap().len(), 2);

        let objects = names.map(|name| json!({"metadata": {"name": name, "labels": {"kept": "yes"}}}));
        let whole = json!({"Pod": pod, "Nodes": {"items": objects}, "NodeNames": null});
        assert_eq!(post("/filter", &whole).await["Nodes"]["items"], json!(objects[..2]));
        for args in [&by_name, &whole] {
            let scores =
                names.iter().zip([1, 10, 0, 0, 0]).map(|(name, score)| json!({"Host": name, "Score": score}));
            assert_eq!(post("/prioritize", args).await, scores.collect::<Value>());
        }
        assert_eq!(post("/bind", &json!([1])).await, 400);

        state.update(|ledger| {
            ledger.apply_pods(linkmap_k8s::watch::WatchEvent::Disconnected, tokio::time::Instant::now())
        });
        assert!(post("/filter", &by_name).await["Error"].as_str().unwrap().contains("not caught up"));
    }
}
