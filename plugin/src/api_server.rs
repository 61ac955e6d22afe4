//! Connects to the API server and watches this node's pods. Allocation goes on without either.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use kube::Client;
use linkmap_daemon::{process::on_own_thread, retry::Retry};
use linkmap_k8s::{api::Api, watch::WatchEvent};
use tokio::{
    sync::{SetOnce, watch},
    time::timeout,
};

use crate::{
    inventory::Inventory,
    pods::{Pods, WatchState},
};

const WITHOUT_WATCH: &str = "the device plugin API is still served, but the labels of free cards expire and no scheduler's choice is followed";

const LIST_DEADLINE: Duration = Duration::from_secs(5);

/// A client, and the name of the node that this plugin serves.
pub struct ApiAccess {
    pub client: Client,
    pub node: String,
}

impl ApiAccess {
    /// Returns the pods' API, and the selector for this node's.
    fn pods(&self) -> (Api, String) {
        (Api::pods(&self.client), format!("spec.nodeName={}", self.node))
    }
}

/// Lists this node's pods once, for a command. The result is not synced if there is no access.
pub async fn list_pods() -> Pods {
    let Ok((api, selector)) = connect().await.map(|access| access.pods()) else { return Pods::default() };
    let pods = watch::Sender::new(Pods::default());
    let apply = |event| pods.send_modify(|pods| pods.apply(event));
    let mut changes = pods.subscribe();
    tokio::select! {
        never = linkmap_k8s::watch::watch(api, &selector, "pods are known only by their UIDs", apply) => match never {},
        _ = timeout(LIST_DEADLINE, changes.wait_for(|pods| pods.state != WatchState::Starting)) => {}
    }
    pods.borrow().clone()
}

/// Waits until the flags or the config call for the API server. Then it sets `api`, and keeps `pods` up to date.
pub async fn run(
    mut inventory: watch::Receiver<Arc<Inventory>>,
    api: &SetOnce<ApiAccess>,
    pods: watch::Sender<Arc<Pods>>,
) -> Result<Infallible> {
    inventory.wait_for(|inventory| inventory.needs_pods).await?;
    let apply = move |event| pods.send_modify(|pods| Arc::make_mut(pods).apply(event));
    let mut retry = Retry::default();
    let access = loop {
        match Box::pin(connect()).await {
            Ok(access) => break access,
            Err(error) => {
                retry.failed(format!("cannot watch pods: {error:#}. Until that is mended, {WITHOUT_WATCH}"))
            }
        }
        apply(WatchEvent::Disconnected);
        retry.wait().await;
    };
    let (all_pods, selector) = access.pods();
    let _ = api.set(access);
    // Parsing a list of pods takes long enough to hold up the kubelet's calls.
    let watch = async move { linkmap_k8s::watch::watch(all_pods, &selector, WITHOUT_WATCH, apply).await };
    on_own_thread("pods", Box::pin(watch)).await
}

pub fn node_name() -> Option<String> {
    std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty())
}

pub async fn connect() -> Result<ApiAccess> {
    let node = node_name().context("NODE_NAME is not set")?;
    Ok(ApiAccess { client: linkmap_k8s::client::connect().await?, node })
}
