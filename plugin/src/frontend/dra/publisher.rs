//! Keeps the node's ResourceSlice in step with the offer, and says why whenever it cannot.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use itertools::Itertools;
use linkmap_daemon::{backoff::Backoff, log::WarningLog};
use linkmap_k8s::{
    api::Api,
    client::minor_version,
    resource_slice::{DRIVER, ResourceSlice, SliceDevice},
    watch::{WatchEvent, watch as watch_objects},
};
use tokio::{
    sync::{SetOnce, mpsc, watch},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{
    offer::{DeviceState, Offer},
    registration::{Registrar, Registration},
    slice::{self, Features},
    writer::SliceWriter,
};
use crate::{
    api_server::ApiAccess,
    frontend::metrics::{Metrics, RegisteredGuard},
    pods::{Pods, WatchState},
};

/// This version of Kubernetes is the first with `resource.k8s.io/v1`.
const FIRST_MINOR: u32 = 34;
/// A scheduler may be one version behind its API server, and from 1.35 it can pack shares.
const FIRST_MINOR_TO_PACK: u32 = 36;
const VERSION_POLL: Duration = Duration::from_secs(60);
/// At the start, the last process's slice stays this long for a slow source, and the kubelet has this long to register.
const START_PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_secs(1);

const NO_API: &str =
    "`api: dra` needs access to the API server, with the rights to list and watch pods and ResourceSlices";
const NO_SHARES: &str = "memory shares under `api: dra` need the feature gate DRAConsumableCapacity; switch it on, or use `api: device-plugin`";

/// Holds the publisher's channels.
pub struct Publisher<'a> {
    pub offer: watch::Receiver<Arc<Offer>>,
    pub pods: watch::Receiver<Arc<Pods>>,
    pub registration: watch::Receiver<Registration>,
    pub registrar: &'a Registrar,
    pub metrics: &'a Metrics,
    pub problem: &'a watch::Sender<Option<String>>,
}

/// Says how an attempt to publish has ended.
enum Outcome {
    Published(Features),
    /// Another driver on the node keeps the slice.
    LeftToNewer,
    /// Something that it needs is on its way.
    Waiting,
    Failed(String),
}

/// Holds what the publisher remembers between attempts.
struct State<'a> {
    writer: SliceWriter<'a>,
    started: Instant,
    can_pack: bool,
    is_watch_down: bool,
    /// Is missing until they matter, and again after the API server may have restarted.
    features: Option<Features>,
    /// Holds the last slice that was worked out, with what it was worked out from.
    wanted: Option<(Arc<Offer>, Features, Vec<SliceDevice>)>,
}

/// Holds what has been said of each resource.
#[derive(Default)]
struct Reports {
    log: WarningLog,
    registered: HashMap<String, RegisteredGuard>,
}

impl Publisher<'_> {
    pub async fn run(mut self, api: &SetOnce<ApiAccess>) -> Result<Infallible> {
        let mut reports = Reports::default();
        let (access, minor) = self.wait_for_dra(api, &mut reports).await;
        let selector = format!("spec.nodeName={},spec.driver={DRIVER}", access.node);
        let (sender, events) = mpsc::unbounded_channel();
        let consequence = "the devices with `api: dra` may not be offered";
        let watch = watch_objects(Api::resource_slices(&access.client), &selector, consequence, |event| {
            drop(sender.send(event))
        });
        let state = State {
            writer: SliceWriter::new(access),
            started: Instant::now(),
            can_pack: minor.is_none_or(|minor| minor >= FIRST_MINOR_TO_PACK),
            is_watch_down: false,
            features: None,
            wanted: None,
        };
        tokio::select! {
            never = watch => match never {},
            never = self.keep_published(state, events, reports) => match never {},
        }
    }

    /// Waits until there is an API server with DRA, and returns its minor version if it states one.
    async fn wait_for_dra<'a>(
        &mut self,
        api: &'a SetOnce<ApiAccess>,
        reports: &mut Reports,
    ) -> (&'a ApiAccess, Option<u32>) {
        let mut backoff = Backoff::default();
        loop {
            let version = match timeout(POLL, api.wait()).await {
                Ok(access) => minor_version(&access.client).await.map(|minor| (access, minor)),
                Err(_) => Err(anyhow::anyhow!("set NODE_NAME, and give the plugin a service account")),
            };
            match version {
                Ok((_, Some(minor))) if minor < FIRST_MINOR => {
                    let cause = format!(
                        "`api: dra` needs Kubernetes 1.{FIRST_MINOR}, and this is 1.{minor}; use `api: device-plugin`"
                    );
                    self.report(&Outcome::Failed(cause), reports);
                    drop(timeout(VERSION_POLL, self.offer.changed()).await);
                }
                Ok(found) => return found,
                Err(error) => {
                    self.report(
                        &Outcome::Failed(format!("`api: dra` needs access to the API server: {error:#}")),
                        reports,
                    );
                    backoff.wait().await;
                }
            }
        }
    }

    async fn keep_published(
        &mut self,
        mut state: State<'_>,
        mut events: mpsc::UnboundedReceiver<WatchEvent<ResourceSlice>>,
        mut reports: Reports,
    ) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let outcome = match Box::pin(self.publish(&mut state)).await {
                Ok(outcome) => outcome,
                Err(error) if SliceWriter::is_behind(&error) => Outcome::Waiting,
                Err(error) => Outcome::Failed(format!("cannot write the node's ResourceSlice: {error:#}")),
            };
            self.report(&outcome, &mut reports);
            let retry = async {
                match outcome {
                    Outcome::Published(_) => {
                        backoff.reset();
                        std::future::pending().await
                    }
                    Outcome::LeftToNewer | Outcome::Waiting => sleep(POLL).await,
                    Outcome::Failed(_) => backoff.wait().await,
                }
            };
            tokio::select! {
                Some(event) = events.recv() => state.apply(event),
                Ok(()) = self.offer.changed() => {}
                Ok(()) = self.registration.changed() => {}
                () = retry => {}
            }
            while let Ok(event) = events.try_recv() {
                state.apply(event);
            }
        }
    }

    /// Writes the slice, if that is due.
    async fn publish(&mut self, state: &mut State<'_>) -> Result<Outcome> {
        let (offer, registration) =
            (self.offer.borrow_and_update().clone(), self.registration.borrow_and_update().clone());
        if !state.writer.is_listed() || !offer.knows_claims {
            let is_down = state.is_watch_down || self.pods.borrow().state == WatchState::Down;
            return Ok(if is_down { Outcome::Failed(NO_API.into()) } else { Outcome::Waiting });
        }
        let is_starting = state.started.elapsed() < START_PATIENCE;
        // Pods that were placed on a node whose kubelet lacks the driver would never start.
        let failure = match registration {
            Registration::Accepted if offer.is_scanned || !is_starting => None,
            Registration::Accepted => return Ok(Outcome::Waiting),
            Registration::Pending if is_starting => return Ok(Outcome::Waiting),
            Registration::Pending => Some(format!(
                "the kubelet has not found the driver's socket in {}",
                self.registrar.directory.display()
            )),
            Registration::Failed(cause) => Some(cause),
        };
        let (features, devices) =
            if failure.is_none() { state.wanted(offer).await? } else { Default::default() };
        if state.writer.is_due(&devices) {
            if self.registrar.has_newer_driver().await {
                return Ok(Outcome::LeftToNewer);
            }
            if !state.writer.write(&devices).await? {
                // The API servers of one cluster differ while a gate is being switched.
                state.features = Some(Features { can_pack: state.can_pack, ..Features::default() });
                return Box::pin(self.publish(state)).await;
            }
            tracing::debug!("the slice now has {devices:?}");
        }
        Ok(failure.map_or(Outcome::Published(features), Outcome::Failed))
    }

    /// Counts each resource as registered, or says why it is not offered.
    fn report(&self, outcome: &Outcome, Reports { log, registered }: &mut Reports) {
        let offer = self.offer.borrow().clone();
        let resources = || offer.resources.iter().map(|offered| &offered.resource);
        let (missing, cause) = match outcome {
            Outcome::Waiting => return,
            Outcome::LeftToNewer => (Vec::new(), ""),
            Outcome::Failed(cause) => (resources().collect(), cause.as_str()),
            Outcome::Published(features) => (
                resources().filter(|resource| !slice::is_supported(resource, *features)).collect(),
                NO_SHARES,
            ),
        };
        let missing = missing.into_iter().map(|resource| &resource.name).collect_vec();
        let problem =
            (!missing.is_empty()).then(|| format!("cannot offer {}: {cause}", missing.iter().join(" and ")));
        log.set(problem.clone());
        self.problem.send_replace(problem);

        let offered =
            resources().map(|resource| &resource.name).filter(|name| !missing.contains(name)).collect_vec();
        registered.retain(|name, _| offered.contains(&name));
        for name in offered {
            registered.entry(name.clone()).or_insert_with(|| {
                tracing::info!("{name} is offered through DRA");
                self.metrics.count_registration(name)
            });
        }
    }
}

impl State<'_> {
    fn apply(&mut self, event: WatchEvent<ResourceSlice>) {
        self.is_watch_down = matches!(event, WatchEvent::Disconnected);
        if matches!(event, WatchEvent::Listed(_) | WatchEvent::Resumed) {
            self.features = None;
        }
        self.writer.apply(event);
    }

    /// Returns the devices that the slice should have, and the features that they were chosen for.
    async fn wanted(&mut self, offer: Arc<Offer>) -> Result<(Features, Vec<SliceDevice>)> {
        let mut devices = offer.devices();
        let matters = devices
            .any(|(own, device)| own.resource.unit_mib().is_some() || device.state == DeviceState::Unhealthy);
        drop(devices);
        if matters && self.features.is_none() {
            self.features = Some(self.writer.probe(self.can_pack).await?);
        }
        let features = self.features.unwrap_or_default();
        let known = self.wanted.take().filter(|(old, then, _)| Arc::ptr_eq(old, &offer) && *then == features);
        let devices = match known {
            Some((.., devices)) => devices,
            None => {
                let offer = offer.clone();
                spawn_blocking(move || slice::devices(&offer, features))
                    .await
                    .context("cannot work out the slice")?
            }
        };
        self.wanted = Some((offer, features, devices.clone()));
        Ok((features, devices))
    }
}
