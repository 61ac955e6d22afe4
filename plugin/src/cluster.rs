//! Everything that needs the API server. Allocation goes on without any of it.

mod admissions;
mod free_mesh;
mod identity;
mod node;
mod pods;
mod write_back;

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1;
use kube::{Api, Client};
use linkmap_daemon::log::RetryLog;
use linkmap_k8s::{annotations::VCUDA_READY, pod::Pod};
use tokio::{sync::watch, time::timeout};

pub use self::{admissions::Admissions, pods::Pods};
use crate::{resource::Resource, shared::Shared};

const RETRY: Duration = Duration::from_secs(5);
const VCUDA_DEADLINE: Duration = Duration::from_secs(20);
const STOPPED: &str =
    "devices are still served, but free-mesh-size expires and no scheduler's choice is followed";

/// Starts once the flags or the config call for it.
pub async fn run(shared: &Shared, expiry: Duration) -> Infallible {
    let _ = shared.wants_pods.subscribe().wait_for(|&wanted| wanted).await;
    tokio::select! {
        never = free_mesh::publish(shared, expiry) => never,
        never = Box::pin(talk(shared)) => never,
    }
}

async fn talk(shared: &Shared) -> Infallible {
    let mut retry_log = RetryLog::default();
    let (client, node) = loop {
        match connect().await {
            Ok(connected) => break connected,
            Err(error) => {
                retry_log.fail(format!("cannot watch pods: {error:#}. Until that is mended, {STOPPED}"))
            }
        }
        shared.pods.send_modify(|pods| pods.failed = true);
        tokio::time::sleep(RETRY).await;
    };
    let fields = format!("spec.nodeName={node}");
    let apply = |change| shared.pods.send_modify(|pods| pods.apply(change));
    tokio::select! {
        never = linkmap_k8s::watch::watch(Api::<v1::Pod>::all(client.clone()), &fields, STOPPED, apply) => never,
        never = write_back::run(shared, &client) => never,
        never = node::run(shared, &client, &node) => never,
    }
}

async fn connect() -> Result<(Client, String)> {
    let node =
        std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty()).context("NODE_NAME is not set")?;
    Ok((linkmap_k8s::client::connect().await?, node))
}

/// The cards of `resource` that the pod's annotation names.
fn annotated_cards<'a>(pod: &'a Pod, resource: &Resource, all: &[Arc<Resource>]) -> Vec<&'a str> {
    let siblings = all.iter().filter(|other| other.assigned_by() == resource.assigned_by());
    let offered = siblings.map(|other| (other.name(), other.unit_mib().is_some()));
    let is_card = |id: &str| resource.pool.cards.iter().any(|card| card.device.id == id);
    pod.annotated_cards_of(resource.assigned_by().unwrap_or_default(), resource.name(), offered, is_card)
}

/// Waits until vCUDA's node daemon has set up the pod.
pub async fn wait_for_vcuda(pod: &Pod, pods: &watch::Sender<Pods>) -> Result<()> {
    let is_ready = |pods: &Pods| {
        pods.get(&pod.uid).and_then(|pod| pod.annotation(VCUDA_READY)).is_some_and(|value| !value.is_empty())
    };
    let waited = timeout(VCUDA_DEADLINE, pods.subscribe().wait_for(is_ready)).await.map(drop);
    waited.ok().with_context(|| {
        format!("vCUDA's node daemon did not set {VCUDA_READY} on {} within 20 s", pod.key())
    })
}
