//! Serves the inventory through Dynamic Resource Allocation.
//!
//! The [`offer`] names each device and says how far it is taken, by the claims that are `allocated` to the node's pods
//! and those that are [`prepared`]. The `publisher` keeps its [`slice`](mod@slice) in the API server, and the scheduler chooses
//! from that. The kubelet then calls the `service` to have each claim prepared.

mod admit;
mod allocated;
mod cdi;
mod features;
mod health;
mod names;
pub mod offer;
mod prepare;
pub mod prepared;
pub mod proto;
mod publisher;
mod registration;
mod report;
mod service;
pub mod slice;
mod upkeep;
mod writer;

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use futures::FutureExt;
use tokio::{
    sync::{SetOnce, watch},
    time::sleep,
};

pub use self::names::slice_name;
use self::{
    offer::{Offer, OfferInputs},
    prepared::PreparedClaims,
    publisher::Publisher,
    registration::{Registrar, Registration},
    report::Reporter,
    service::Service,
};
use super::metrics::Metrics;
use crate::{
    api_server::ApiAccess,
    inventory::{Inventory, holders::Holder},
    pods::Pods,
};

/// One event reaches the offer's inputs one after the other, and the states in between must not be published.
const SETTLE: Duration = Duration::from_millis(20);

/// Holds the front end's flags and channels.
pub struct DraFrontend {
    pub registry_dir: PathBuf,
    /// Is true if the node's prepared claims may be those of another node group's plugin.
    pub shares_node: bool,
    pub api: Arc<SetOnce<ApiAccess>>,
    pub inventory: watch::Receiver<Arc<Inventory>>,
    pub pods: watch::Receiver<Arc<Pods>>,
    /// Lists the containers that have devices through the device plugin API.
    pub container_holders: watch::Receiver<Arc<Vec<Holder>>>,
    pub prepared: Arc<PreparedClaims>,
    pub metrics: Arc<Metrics>,
    pub offer: watch::Sender<Arc<Offer>>,
    /// Says why some resources are not offered, if so.
    pub problem: watch::Sender<Option<String>>,
}

impl DraFrontend {
    /// Waits until a rule has `api: dra` or a claim is prepared, and then runs all of the front end's tasks.
    ///
    /// They go on when the last such rule is removed, since the kubelet cannot end a pod without its claims' driver.
    /// A node group's plugin without such a rule only reads the claims, to keep their devices from its own pods.
    pub async fn run(mut self) -> Result<Infallible> {
        let has_claims = self.prepared.has_files();
        if !has_claims || self.shares_node {
            tokio::select! {
                inventory = self.inventory.wait_for(|inventory| inventory.uses_dra) => drop(inventory?),
                never = upkeep::follow(&self.prepared), if has_claims => match never {},
            }
        }
        // Behind a trait object, the tasks take no memory and their code is not mapped until they are needed.
        Ok(self.run_tasks().boxed_local().await)
    }

    async fn run_tasks(self) -> Infallible {
        let (allocated_sender, allocated) = watch::channel(None);
        let (registration_sender, registration) = watch::channel(Registration::Pending);
        let inputs = OfferInputs {
            inventory: self.inventory.clone(),
            container_holders: self.container_holders,
            prepared: self.prepared.subscribe(),
            allocated,
        };
        let registrar = Registrar::new(self.registry_dir, self.inventory.clone(), registration_sender);
        let service = Service {
            api: self.api.clone(),
            inputs: inputs.clone(),
            prepared: self.prepared.clone(),
            metrics: self.metrics.clone(),
        };
        let publisher = Publisher {
            offer: self.offer.subscribe(),
            pods: self.pods.clone(),
            registration,
            registrar: &registrar,
            reporter: Reporter::new(&self.metrics, &self.problem),
        };
        tokio::select! {
            never = registrar.run(service, self.offer.subscribe()) => never,
            never = upkeep::run(&self.prepared, inputs.clone(), self.pods.clone()) => never,
            never = allocated::follow(&self.api, self.pods.clone(),  allocated_sender) => never,
            never = keep_offer(inputs, &self.offer) => never,
            never = publisher.run(&self.api) => never,
        }
    }
}

async fn keep_offer(mut inputs: OfferInputs, offer: &watch::Sender<Arc<Offer>>) -> Infallible {
    loop {
        sleep(SETTLE).await;
        let now = inputs.offer();
        if **offer.borrow() != now {
            offer.send_replace(Arc::new(now));
        }
        inputs.changed().await;
    }
}
