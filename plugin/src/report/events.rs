//! Tells the owners of pods and of the node what has gone wrong and when it is over, through Kubernetes Events.

mod limiter;
mod links;
mod notice;
mod problems;
mod unlinked;
mod unrecovered;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use futures::FutureExt;
use itertools::Itertools;
use linkmap::state::{Contents, Place, StateDir, Store};
use linkmap_daemon::retry::Retry;
use linkmap_k8s::{api::Api, client::ApiError};
use serde_json::{Value, json};
use tokio::{
    sync::{SetOnce, watch},
    time::sleep,
};

use self::{
    limiter::Limiter,
    notice::{Notice, Subject},
    problems::Node,
    unrecovered::Unrecovered,
};
use crate::{api_server::ApiAccess, hash::short_name, holders::Snapshot, inventory::cordons::CordonRecord};

const COMPONENT: &str = "linkmap-plugin";
const MAX_NAME_BYTES: usize = 200;
const MAX_MESSAGE_BYTES: usize = 1024;
/// An Event that had to wait is looked at again this often.
const RETRY: Duration = Duration::from_secs(5);

/// Creates an Event for each problem that is new or has ended, from the time that there is API access.
pub async fn run(
    api: &SetOnce<ApiAccess>,
    holders: watch::Receiver<Arc<Snapshot>>,
    cordons: &Store<CordonRecord>,
    state: &StateDir,
) -> Infallible {
    // Behind a trait object, it takes no memory until it is needed.
    report(api.wait().await, holders, cordons.subscribe(), state.open(Place::Events)).boxed_local().await
}

async fn report(
    api: &ApiAccess,
    mut holders: watch::Receiver<Arc<Snapshot>>,
    mut cordons: watch::Receiver<Arc<Contents<CordonRecord>>>,
    store: Store<Unrecovered>,
) -> Infallible {
    let mut inherited = unrecovered::load(&store).await;
    let mut limiter = Limiter::new(Instant::now());
    let mut retry = Retry::default();
    loop {
        let (now, stored) = (holders.borrow_and_update().clone(), cordons.borrow_and_update().clone());
        let news = news(&Node::new(&now, &stored), &mut limiter, &inherited);
        drop(now);
        let mut is_waiting = false;
        for notice in &news {
            let Notice { subject, reason, message, .. } = notice;
            if !limiter.may_send(subject, Instant::now()) {
                is_waiting = true;
                continue;
            }
            let was_told = limiter.last(subject).is_some() || reason.is_recovery();
            match create(api, notice, was_told).await {
                Ok(()) => retry.succeeded("recovered: Events are created again"),
                Err(error) => {
                    let code = ApiError::code_of(&error);
                    retry.failed_with(&format!("{code:?}"), &format!("cannot create an Event: {error:#}"));
                    if code.is_none_or(|code| code >= ApiError::TOO_MANY_REQUESTS) {
                        is_waiting = true;
                        break;
                    }
                }
            }
            limiter.note_sent(subject, (!reason.is_recovery()).then_some(message), Instant::now());
            inherited.remove(subject);
            let now = holders.borrow().clone();
            unrecovered::note(&store, notice, now).await;
        }
        tokio::select! {
            Ok(()) = holders.changed() => {}
            Ok(()) = cordons.changed() => {}
            () = sleep(RETRY), if is_waiting => {}
            else => std::future::pending().await,
        }
    }
}

/// Lists what the subjects have not been told yet. The `inherited` ones were told of a fault by an earlier plugin.
fn news(node: &Node, limiter: &mut Limiter<Subject>, inherited: &BTreeSet<Subject>) -> Vec<Notice> {
    limiter.retain(|subject| node.has(subject));
    let mut news = node.problems();
    let ended = limiter
        .unrecovered()
        .chain(inherited)
        .filter(|subject| news.iter().all(|problem| problem.subject != **subject));
    let recoveries = ended.filter_map(|subject| node.recovery(subject)).collect_vec();
    news.retain(|problem| limiter.last(&problem.subject).flatten() != Some(&problem.message));
    news.extend(recoveries);
    news
}

/// Creates an Event that is named after what it says, so that a restarted plugin repeats none that still exists.
///
/// If its subject `was_told` something else in between, it is no repetition, and gets another name.
async fn create(ApiAccess { client, node }: &ApiAccess, notice: &Notice, was_told: bool) -> Result<()> {
    let unique = was_told.then(|| format!("{:?}", SystemTime::now()));
    for salt in [String::new()].into_iter().chain(unique) {
        match Api::events_in(client, notice.namespace()).create(event(notice, node, &salt)).await {
            Err(error) if ApiError::code_of(&error) == Some(ApiError::CONFLICT) => {}
            created => return created.map(drop),
        }
    }
    Ok(())
}

fn event(notice: &Notice, node: &str, salt: &str) -> Value {
    let (name, object) = match &notice.pod {
        Some(pod) => (
            pod.name.as_str(),
            json!({"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}),
        ),
        // The kubelet also gives the node's name as its UID, and `kubectl describe node` looks for that.
        None => (node, json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node})),
    };
    let cut = |text: &str, bytes| text[..text.floor_char_boundary(bytes)].to_owned();
    let hash = short_name(&format!("{node} {:?} {}{salt}", notice.subject.pod, notice.message));
    let name = format!("{}.{hash}", cut(name, MAX_NAME_BYTES).trim_end_matches(['.', '-']));
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": notice.namespace()},
        "involvedObject": object,
        "type": notice.reason.kind(),
        "reason": format!("{:?}", notice.reason),
        "message": cut(&notice.message, MAX_MESSAGE_BYTES),
        "source": {"component": COMPONENT, "host": node},
        "reportingComponent": COMPONENT,
        "reportingInstance": node,
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    })
}
