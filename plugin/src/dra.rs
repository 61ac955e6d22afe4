//! Serves the inventory through Dynamic Resource Allocation.
//!
//! The [`offer`] names each device and says how far it is taken, by the claims that are `allocated` to the node's pods
//! and those that are prepared. The `publisher` keeps its [`slice`](mod@slice) in the API server, and the scheduler chooses
//! from that. The kubelet then calls the `service` to have each claim prepared.

mod admit;
mod allocated;
mod containers;
mod features;
mod health;
mod nodes;
pub mod offer;
mod prepare;
pub mod proto;
mod publisher;
mod registration;
mod report;
mod service;
pub mod slice;
pub mod specs;
mod upkeep;
mod writer;

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use futures::FutureExt;
use tokio::{
    sync::{SetOnce, watch},
    time::sleep,
};

use self::{offer::Offer, registration::Registrar, report::Reporter, service::Service, specs::SpecDir};
use crate::{
    api_server::ApiAccess,
    holders::{Holders, Snapshot},
    inventory::Inventory,
    pods::Pods,
    report::metrics::Metrics,
};

/// One event reaches the offer's inputs one after the other, and the states in between must not be published.
const SETTLE: Duration = Duration::from_millis(20);

/// The front end's flags and channels.
pub struct DraFrontend {
    pub registry_dir: PathBuf,
    pub specs: SpecDir,
    /// Is true if the kubelet may have claims to unprepare, whatever the config says.
    pub serves_earlier_claims: bool,
    pub api: Arc<SetOnce<ApiAccess>>,
    pub inventory: watch::Receiver<Arc<Inventory>>,
    pub pods: watch::Receiver<Arc<Pods>>,
    pub holders: Arc<Holders>,
    pub metrics: Arc<Metrics>,
    /// Says why some resources are not offered, if so.
    pub problem: watch::Sender<Option<String>>,
}

impl DraFrontend {
    /// Waits until a rule has `api: dra` or claims are left from an earlier config, and then runs all of the front end's tasks.
    ///
    /// They go on when the last such rule is removed, since the kubelet cannot end a pod without its claims' driver.
    pub async fn run(mut self) -> Result<Infallible> {
        self.inventory.wait_for(|inventory| inventory.uses_dra || self.serves_earlier_claims).await?;
        // Behind a trait object, the tasks take no memory until they are needed.
        Ok(self.run_tasks().boxed_local().await)
    }

    async fn run_tasks(self) -> Infallible {
        let Self { registry_dir, specs, api, inventory, pods, holders, metrics, problem, .. } = self;
        let offer = watch::Sender::new(Arc::default());
        let registrar = Registrar::new(registry_dir, inventory);
        let service = Service {
            api: api.clone(),
            holders: holders.clone(),
            specs,
            turn: Arc::default(),
            metrics: metrics.clone(),
        };
        let reporter = Reporter::new(&metrics, &problem);
        let unwritable = watch::Sender::new(None);
        tokio::select! {
            never = registrar.run(service.clone(), offer.subscribe()) => never,
            never = upkeep::run(&service, &unwritable) => never,
            never = allocated::follow(&api, pods.clone(), &holders) => never,
            never = keep_offer(holders.subscribe(), &offer) => never,
            never = publisher::run(&api, offer.subscribe(), pods, unwritable.subscribe(), &registrar, reporter) => never,
        }
    }
}

async fn keep_offer(
    mut holders: watch::Receiver<Arc<Snapshot>>,
    offer: &watch::Sender<Arc<Offer>>,
) -> Infallible {
    loop {
        sleep(SETTLE).await;
        let now = Offer::of(&holders.borrow_and_update().clone());
        if **offer.borrow() != now {
            offer.send_replace(Arc::new(now));
        }
        drop(holders.changed().await);
    }
}
