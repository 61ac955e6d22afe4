//! Binds a pod without a lock and without a leader.
//!
//! The cards are first reserved in the pod's annotations. The API server puts all writes in one order, so once
//! our own watch shows that reservation, it has shown every earlier one, whichever manager made it. The pod is
//! bound only if its cards have room even then. Of two reservations of one card, at least the later sees the
//! other and gives way.
//!
//! A card can still be reserved twice if a manager freezes just before its bind, or if two bind at the same moment and
//! one of the pods has used up its allowance. The kubelet then refuses one pod, so the card is still not handed out
//! twice.

use std::{
    collections::BTreeMap,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow, ensure};
use linkmap::labels::is_domain;
use linkmap_daemon::status::Monitored;
use linkmap_k8s::{annotations, api::Api, client::ApiError, objects::PodObject, pod::Pod};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    ledger::{Ledger, RESERVATION_LIFE},
    place::Rejection,
    pod_request::PodRequest,
    state::State,
};

const ATTEMPTS: usize = 4;
const WATCH_DEADLINE: Duration = Duration::from_secs(5);

/// The scheduler's request to bind a pod.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ExtenderBindingArgs {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

impl ExtenderBindingArgs {
    fn names(&self) -> [&str; 3] {
        [&self.pod_namespace, &self.pod_name, &self.node]
    }
}

impl fmt::Display for ExtenderBindingArgs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [namespace, name, node] = self.names().map(str::escape_debug);
        write!(f, "{namespace}/{name} to {node}")
    }
}

type Annotations = BTreeMap<String, Option<String>>;

/// Binds the pod, or else withdraws any reservation that was made for it.
pub async fn run(state: &State, request: &ExtenderBindingArgs) -> Result<()> {
    ensure!(request.names().into_iter().all(is_domain), "the pod's or the node's name is not valid");
    let mut binder =
        Binder { state, request, api: Api::pods_in(&state.client, &request.pod_namespace), written: None };
    let result = binder.keep_trying().await;
    state.expected_binds.remove(&request.pod_uid);
    if result.is_err() {
        binder.withdraw().await;
    }
    result
}

struct Binder<'a> {
    state: &'a State,
    request: &'a ExtenderBindingArgs,
    api: Api,
    written: Option<Annotations>,
}

/// Releases a pod's unconfirmed reservation when it is dropped, so also if the scheduler hangs up half way.
struct Unconfirmed<'a>(&'a State, &'a str);

impl Drop for Unconfirmed<'_> {
    fn drop(&mut self) {
        self.0.update(|ledger| ledger.release(self.1));
    }
}

impl Binder<'_> {
    async fn keep_trying(&mut self) -> Result<()> {
        let ExtenderBindingArgs { pod_name, pod_namespace, pod_uid, .. } = self.request;
        let is_usable = |pod: &Pod| {
            !pod.containers.is_empty() && pod.namespace == *pod_namespace && pod.name == *pod_name
        };
        let known = self.state.ledger.borrow().pod(pod_uid).map(|pod| Pod::clone(pod));
        let mut known = known.filter(is_usable);
        let mut last_error = anyhow!("other pods kept reserving its cards first");
        for _ in 0..ATTEMPTS {
            let pod = match known.take() {
                Some(pod) => pod,
                None => self.fetch().await?,
            };
            match self.attempt(pod).await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if ApiError::code_of(&error) == Some(ApiError::CONFLICT) => last_error = error,
                Err(error) => return Err(error),
            }
            self.state.expected_binds.add(pod_uid);
            // Two managers that both gave way must not meet again.
            sleep(Duration::from_millis(fastrand::u64(..50))).await;
        }
        Err(last_error)
    }

    async fn fetch(&self) -> Result<Pod> {
        let pod = Pod::from(self.api.get::<PodObject>(&self.request.pod_name).await?);
        ensure!(pod.uid == self.request.pod_uid, "the pod has been replaced by another of its name");
        Ok(pod)
    }

    /// Reserves cards for the pod and binds it. It returns false if another reservation came first.
    async fn attempt(&mut self, mut pod: Pod) -> Result<bool> {
        let ExtenderBindingArgs { pod_uid: uid, node, .. } = self.request;
        if let Some(bound) = &pod.node {
            ensure!(bound == node, "the pod is already bound to {bound}");
            return Ok(true);
        }
        self.state.ready().map_err(anyhow::Error::msg)?;
        if let Some(reservation) = self.reserve(&pod)? {
            let _unconfirmed = Unconfirmed(self.state, uid);
            let started = Instant::now();
            self.written = Some(reservation.clone());
            pod = self.annotate(&pod, &reservation).await?;
            let is_shown = self.wait_until(|ledger| !ledger.is_unconfirmed(uid)).await;
            ensure!(is_shown, "the watch did not show the reservation");
            let is_in_time = started.elapsed() < RESERVATION_LIFE / 2;
            ensure!(is_in_time, "the reservation took so long that others may count it as expired");
            let ledger = self.state.ledger.borrow();
            if !ledger.node(node).is_some_and(|node| node.has_room_for(&pod)) {
                return Ok(false);
            }
        }

        // The version makes sure that the pod is bound with the very reservation that was checked.
        let metadata = json!({"name": pod.name, "uid": uid, "resourceVersion": pod.version});
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"kind": "Node", "name": node}});
        self.api.create_binding(&pod.name, binding).await?;
        if self.written.is_some() {
            let cards = pod.annotated_cards(annotations::LINKMAP).join(",");
            tracing::info!("bound {}, on {cards}", self.request);
        }
        Ok(true)
    }

    /// Chooses cards and reserves them in the ledger. It returns nothing for a pod that asks for no resource
    /// of ours.
    fn reserve(&self, pod: &Pod) -> Result<Option<Annotations>> {
        let node = &self.request.node;
        let reservation = {
            let ledger = self.state.ledger.borrow();
            ensure!(!ledger.is_unconfirmed(&pod.uid), "the pod is already being bound");
            let wanted = PodRequest::of(pod).map_err(anyhow::Error::msg)?;
            let refusal = |rejection: Rejection| anyhow!(rejection.into_reason());
            let demands = self.state.clients().demands(&ledger, node, &wanted).map_err(refusal)?;
            if demands.all.is_empty() {
                return Ok(None);
            }
            let placement = self.state.placer().place(&demands).map_err(refusal)?;
            placement.reservation(node, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos())
        };
        let mut reserved = pod.clone();
        reserved.annotate(reservation.clone());
        self.state.update(|ledger| ledger.reserve(Arc::new(reserved)));
        self.state.expected_binds.remove(&pod.uid);
        Ok(Some(reservation))
    }

    /// Fails if the pod has changed since it was read, so a bound pod's cards are never touched.
    async fn annotate(&self, pod: &Pod, annotations: &Annotations) -> Result<Pod> {
        let patch = json!({"metadata": {"resourceVersion": pod.version, "annotations": annotations}});
        Ok(serde_json::from_str::<PodObject>(&self.api.patch(&pod.name, patch).await?)?.into())
    }

    async fn wait_until(&self, holds: impl Fn(&Ledger) -> bool) -> bool {
        timeout(WATCH_DEADLINE, self.state.ledger.subscribe().wait_for(holds)).await.is_ok()
    }

    /// Removes the reservation of a pod that was not bound. If this fails too, the reservation expires.
    async fn withdraw(&self) -> Option<()> {
        let removals = self.written.as_ref()?.keys().map(|key| (key.clone(), None)).collect();
        let pod = self.fetch().await.ok().filter(|pod| pod.node.is_none())?;
        self.annotate(&pod, &removals).await.ok()?;
        let has_no_node = |pod: &Arc<Pod>| pod.annotation(annotations::NODE).is_none();
        self.wait_until(|ledger| ledger.pod(&pod.uid).is_none_or(has_no_node)).await.then_some(())
    }
}
