//! Tells the owners of pods and of the node what has gone wrong, through Kubernetes Events.

mod limiter;
mod problems;

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures::FutureExt;
use linkmap_daemon::retry::Retry;
use linkmap_k8s::{api::Api, client::ApiError};
use serde_json::{Value, json};
use tokio::{
    sync::{SetOnce, watch},
    time::sleep,
};

use self::{limiter::Limiter, problems::Problem};
use crate::{api_server::ApiAccess, hash::short_name, holders::Snapshot};

const COMPONENT: &str = "linkmap-plugin";
const MAX_NAME_BYTES: usize = 200;
const MAX_MESSAGE_BYTES: usize = 1024;
/// A problem that had to wait is looked at again this often.
const RETRY: Duration = Duration::from_secs(5);

/// Creates an Event for each problem that is new, from the time that there is API access.
pub async fn run(api: &SetOnce<ApiAccess>, holders: watch::Receiver<Arc<Snapshot>>) -> Infallible {
    // Behind a trait object, it takes no memory until it is needed.
    report(api.wait().await, holders).boxed_local().await
}

async fn report(
    ApiAccess { client, node }: &ApiAccess,
    mut holders: watch::Receiver<Arc<Snapshot>>,
) -> Infallible {
    let mut limiter = Limiter::new(Instant::now());
    let mut retry = Retry::default();
    loop {
        let now = holders.borrow_and_update().clone();
        let problems = problems::find(&now);
        drop(now);
        limiter.set_standing(problems.iter().map(|problem| &problem.key), Instant::now());
        for problem in &problems {
            if !limiter.try_send(&problem.key, Instant::now()) {
                continue;
            }
            let created = Api::events_in(client, problem.namespace()).create(event(problem, node)).await;
            match created.map_err(|error| (ApiError::code_of(&error), error)) {
                // An Event is named after its problem, so a restarted plugin repeats none that still exists.
                Ok(_) | Err((Some(ApiError::CONFLICT), _)) => {
                    retry.succeeded("recovered: Events are created again")
                }
                Err((code, error)) => {
                    retry.failed_with(&format!("{code:?}"), &format!("cannot create an Event: {error:#}"));
                    if code.is_none_or(|code| code >= ApiError::TOO_MANY_REQUESTS) {
                        limiter.forget(&problem.key);
                    }
                }
            }
        }
        tokio::select! {
            Ok(()) = holders.changed() => {}
            () = sleep(RETRY), if !problems.is_empty() => {}
        }
    }
}

fn event(problem: &Problem, node: &str) -> Value {
    let (name, object) = match &problem.pod {
        Some(pod) => (
            pod.name.as_str(),
            json!({"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}),
        ),
        // The kubelet also gives the node's name as its UID, and `kubectl describe node` looks for that.
        None => (node, json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node})),
    };
    let cut = |text: &str, bytes| text[..text.floor_char_boundary(bytes)].to_owned();
    let hash = short_name(&format!("{node} {}", problem.key));
    let name = format!("{}.{hash}", cut(name, MAX_NAME_BYTES).trim_end_matches(['.', '-']));
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": problem.namespace()},
        "involvedObject": object,
        "type": "Warning",
        "reason": problem.reason,
        "message": cut(&problem.message, MAX_MESSAGE_BYTES),
        "source": {"component": COMPONENT, "host": node},
        "reportingComponent": COMPONENT,
        "reportingInstance": node,
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    })
}
