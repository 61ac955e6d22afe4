//! Keeps the node's ResourceSlice in step with the offer.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use linkmap_daemon::retry::Retry;
use linkmap_k8s::{
    api::Api,
    client::minor_version,
    resource_slice::{DRIVER, ResourceSlice, SliceDevice},
    watch::WatchEvent,
};
use tokio::{
    sync::{SetOnce, mpsc, watch},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{
    features::FeatureProbe,
    offer::Offer,
    registration::{Registrar, Registration},
    report::Reporter,
    slice::{self, Features},
    writer::SliceWriter,
};
use crate::{
    api_server::ApiAccess,
    pods::{Pods, WatchState},
};

/// This version of Kubernetes is the first with `resource.k8s.io/v1`.
const FIRST_MINOR: u32 = 34;
const VERSION_POLL: Duration = Duration::from_secs(60);
/// At the start, the last process's slice stays this long for a slow source, and the kubelet has this long to register.
const START_PATIENCE: Duration = Duration::from_secs(10);
/// A watch may be down, or another driver may run beside this one, for this long before that counts as a fault.
const PATIENCE: Duration = Duration::from_secs(30);
/// Time alone, and another driver's exit, are looked at this often.
const POLL: Duration = Duration::from_secs(1);

const NO_WATCH: &str =
    "`api: dra` needs access to the API server, with the rights to list and watch pods and ResourceSlices";

/// Holds the publisher's channels.
pub struct Publisher<'a> {
    pub offer: watch::Receiver<Arc<Offer>>,
    pub pods: watch::Receiver<Arc<Pods>>,
    pub registration: watch::Receiver<Registration>,
    pub registrar: &'a Registrar,
    pub reporter: Reporter<'a>,
}

/// Holds what the publisher remembers between attempts.
struct State<'a> {
    access: &'a ApiAccess,
    writer: SliceWriter<'a>,
    probe: FeatureProbe,
    started: Instant,
    is_watch_down: bool,
    /// Says since when the slices or the pods have not been watched.
    blind_since: Option<Instant>,
    /// Says since when the slice has been left to a newer driver.
    yielding_since: Option<Instant>,
    /// Holds the last slice that was worked out, with what it was worked out from.
    wanted: Option<(Arc<Offer>, Features, Arc<[SliceDevice]>)>,
}

impl Publisher<'_> {
    pub async fn run(mut self, api: &SetOnce<ApiAccess>) -> Infallible {
        let access = self.wait_for_dra(api).await;
        let selector = format!("spec.nodeName={},spec.driver={DRIVER}", access.node);
        let (sender, events) = mpsc::unbounded_channel();
        let (slices, consequence) =
            (Api::resource_slices(&access.client), "a slice that is deleted is not written again");
        let state = State {
            access,
            writer: SliceWriter::new(access),
            probe: FeatureProbe::new(),
            started: Instant::now(),
            is_watch_down: false,
            blind_since: None,
            yielding_since: None,
            wanted: None,
        };
        tokio::select! {
            never = linkmap_k8s::watch::watch(slices, &selector, consequence, |event| drop(sender.send(event))) => never,
            never = self.keep_published(state, events) => never,
        }
    }

    /// Waits until there is an API server with DRA.
    async fn wait_for_dra<'a>(&mut self, api: &'a SetOnce<ApiAccess>) -> &'a ApiAccess {
        let mut retry = Retry::default();
        loop {
            let version = match timeout(POLL, api.wait()).await {
                Ok(access) => minor_version(&access.client).await.map(|minor| (access, minor)),
                Err(_) => Err(anyhow!("set NODE_NAME, and give the plugin a service account")),
            };
            let offer = self.offer.borrow_and_update().clone();
            match version {
                Ok((_, Some(minor))) if minor < FIRST_MINOR => {
                    let cause = format!(
                        "`api: dra` needs Kubernetes 1.{FIRST_MINOR}, and this is 1.{minor}; use `api: device-plugin`"
                    );
                    self.reporter.report(&offer, Err(cause), None);
                    drop(timeout(VERSION_POLL, self.offer.changed()).await);
                }
                Ok((access, _)) => return access,
                Err(error) => {
                    self.reporter.report(
                        &offer,
                        Err(format!("`api: dra` needs access to the API server: {error:#}")),
                        None,
                    );
                    retry.wait().await;
                }
            }
        }
    }

    async fn keep_published(
        &mut self,
        mut state: State<'_>,
        mut events: mpsc::UnboundedReceiver<WatchEvent<ResourceSlice>>,
    ) -> Infallible {
        let mut retry = Retry::default();
        loop {
            let offer = self.offer.borrow_and_update().clone();
            let outcome =
                Box::pin(self.publish(&mut state, &offer)).await.map_err(|error| format!("{error:#}"));
            let has_failed = outcome.is_err();
            if let Some(outcome) = outcome.transpose() {
                self.reporter.report(&offer, outcome, state.probe.failure.as_deref());
            }
            if !has_failed {
                retry.reset_delay();
            }
            tokio::select! {
                Some(event) = events.recv() => state.apply(event),
                Ok(()) = self.offer.changed() => {}
                Ok(()) = self.registration.changed() => {}
                () = retry.wait(), if has_failed => {}
                () = sleep(POLL), if !has_failed => {}
            }
            while let Ok(event) = events.try_recv() {
                state.apply(event);
            }
        }
    }

    /// Writes the slice if that is due, and returns the features that it goes by. It returns nothing while something
    /// that it needs is still on its way.
    async fn publish(&mut self, state: &mut State<'_>, offer: &Arc<Offer>) -> Result<Option<Features>> {
        let is_blind = state.is_watch_down || self.pods.borrow().state == WatchState::Down;
        let is_long_blind = has_lasted(&mut state.blind_since, is_blind);
        if !state.writer.is_listed() || !offer.knows_claims {
            ensure!(!is_blind, NO_WATCH);
            return Ok(None);
        }

        let (registration, is_starting) =
            (self.registration.borrow_and_update().clone(), state.started.elapsed() < START_PATIENCE);
        let unregistered = match registration {
            Registration::Accepted if offer.is_scanned || !is_starting => None,
            Registration::Accepted | Registration::StandingBy => return Ok(None),
            Registration::Pending if is_starting => return Ok(None),
            Registration::Pending => Some(format!(
                "the kubelet has not found the driver's socket in {}",
                self.registrar.directory.display()
            )),
            Registration::Failed(cause) => Some(cause),
        };
        if let Some(cause) = unregistered {
            // Pods that were placed on this node would never start.
            self.write_if_due(state, &[]).await?;
            bail!(cause);
        }

        state.probe.update(state.access, offer, state.writer.stored()).await;
        loop {
            let devices = state.wanted(offer).await?;
            match self.write_if_due(state, &devices).await? {
                Some(kept) if state.probe.note_dropped(&devices, &kept) => {}
                _ => break,
            }
        }
        ensure!(!is_long_blind, NO_WATCH);
        Ok(Some(state.probe.features))
    }

    /// Writes these devices unless the slice has them, or belongs to a newer driver. It returns those that were stored.
    async fn write_if_due(
        &self,
        state: &mut State<'_>,
        devices: &[SliceDevice],
    ) -> Result<Option<Vec<SliceDevice>>> {
        let is_due = state.writer.is_due(devices);
        let yields = is_due && self.registrar.has_newer_driver().await;
        if yields && state.yielding_since.is_none() {
            tracing::info!("a newer linkmap plugin runs on this node, and keeps the ResourceSlice");
        }
        ensure!(
            !has_lasted(&mut state.yielding_since, yields),
            "another linkmap plugin keeps this node's ResourceSlice; give one plugin all rules with `api: dra`"
        );
        if !is_due || yields {
            return Ok(None);
        }
        state.writer.write(devices).await.map(Some).context("cannot write the node's ResourceSlice")
    }
}

impl State<'_> {
    fn apply(&mut self, event: WatchEvent<ResourceSlice>) {
        self.is_watch_down = matches!(event, WatchEvent::Disconnected);
        // The API server may have restarted with other gates.
        if matches!(event, WatchEvent::Listed(_) | WatchEvent::Resumed) {
            self.probe.due = Some(Instant::now());
        }
        self.writer.apply(event);
    }

    /// Returns the devices that the slice should have.
    async fn wanted(&mut self, offer: &Arc<Offer>) -> Result<Arc<[SliceDevice]>> {
        let (own_offer, features) = (offer.clone(), self.probe.features);
        let devices = match self.wanted.take().filter(|(old, then, _)| old == offer && *then == features) {
            Some((.., devices)) => devices,
            None => spawn_blocking(move || slice::devices(&own_offer, features)).await?.into(),
        };
        self.wanted = Some((offer.clone(), features, Arc::clone(&devices)));
        Ok(devices)
    }
}

/// Notes whether a condition `holds` now, and says whether it has held for too long.
fn has_lasted(since: &mut Option<Instant>, holds: bool) -> bool {
    *since = holds.then(|| since.unwrap_or_else(Instant::now));
    since.is_some_and(|since| since.elapsed() > PATIENCE)
}
