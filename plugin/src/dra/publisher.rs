//! Keeps the node's ResourceSlice in step with the offer.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use linkmap::host::next_poll;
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
    time::{Instant, timeout},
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

/// The publisher's channels, and what it remembers between attempts.
struct Publisher<'a> {
    pods: watch::Receiver<Arc<Pods>>,
    /// Says why no claim could be stored, if so.
    unwritable: watch::Receiver<Option<String>>,
    registration: watch::Receiver<Registration>,
    registrar: &'a Registrar,
    access: &'a ApiAccess,
    writer: SliceWriter<'a>,
    probe: FeatureProbe,
    started: Instant,
    is_watch_down: bool,
    /// Says since when the slices or the pods have not been watched.
    blind_since: Option<Instant>,
    /// Says since when the slice has been left to a newer driver.
    yielding_since: Option<Instant>,
    /// The last slice that was worked out, with what it was worked out from.
    wanted: Option<(Arc<Offer>, Features, Arc<[SliceDevice]>)>,
}

/// Publishes the `offers`, and tells the `reporter` how that goes.
pub async fn run(
    api: &SetOnce<ApiAccess>,
    mut offers: watch::Receiver<Arc<Offer>>,
    pods: watch::Receiver<Arc<Pods>>,
    unwritable: watch::Receiver<Option<String>>,
    registrar: &Registrar,
    mut reporter: Reporter<'_>,
) -> Infallible {
    let access = wait_for_dra(api, &mut offers, &mut reporter).await;
    let selector = format!("spec.nodeName={},spec.driver={DRIVER}", access.node);
    let (sender, events) = mpsc::unbounded_channel();
    let slices = Api::resource_slices(&access.client);
    let consequence = "a slice that is deleted is not written again";
    let mut publisher = Publisher {
        pods,
        unwritable,
        registration: registrar.state.subscribe(),
        registrar,
        access,
        writer: SliceWriter::new(access),
        probe: FeatureProbe::default(),
        started: Instant::now(),
        is_watch_down: false,
        blind_since: None,
        yielding_since: None,
        wanted: None,
    };
    tokio::select! {
        never = linkmap_k8s::watch::watch(slices, &selector, consequence, |event| drop(sender.send(event))) => never,
        never = publisher.keep_published(offers, events, reporter) => never,
    }
}

/// Waits until there is an API server with DRA.
async fn wait_for_dra<'a>(
    api: &'a SetOnce<ApiAccess>,
    offers: &mut watch::Receiver<Arc<Offer>>,
    reporter: &mut Reporter<'_>,
) -> &'a ApiAccess {
    let mut retry = Retry::default();
    loop {
        let version = match timeout(POLL, api.wait()).await {
            Ok(access) => minor_version(&access.client).await.map(|minor| (access, minor)),
            Err(_) => Err(anyhow!("set NODE_NAME, and give the plugin a service account")),
        };
        let offer = offers.borrow_and_update().clone();
        match version {
            Ok((_, Some(minor))) if minor < FIRST_MINOR => {
                let cause = format!(
                    "`api: dra` needs Kubernetes 1.{FIRST_MINOR}, and this is 1.{minor}; use `api: device-plugin`"
                );
                reporter.report(&offer, Err(cause), None);
                drop(timeout(VERSION_POLL, offers.changed()).await);
            }
            Ok((access, _)) => return access,
            Err(error) => {
                let cause = format!("`api: dra` needs access to the API server: {error:#}");
                reporter.report(&offer, Err(cause), None);
                retry.wait().await;
            }
        }
    }
}

impl Publisher<'_> {
    async fn keep_published(
        &mut self,
        mut offers: watch::Receiver<Arc<Offer>>,
        mut events: mpsc::UnboundedReceiver<WatchEvent<ResourceSlice>>,
        mut reporter: Reporter<'_>,
    ) -> Infallible {
        let mut retry = Retry::default();
        loop {
            let offer = offers.borrow_and_update().clone();
            let outcome = Box::pin(self.publish(&offer)).await.map_err(|error| format!("{error:#}"));
            let has_failed = outcome.is_err();
            if let Some(outcome) = outcome.transpose() {
                reporter.report(&offer, outcome, self.probe.failure.as_deref());
            }
            if !has_failed {
                retry.reset_delay();
            }
            tokio::select! {
                Some(event) = events.recv() => self.apply(event),
                Ok(()) = offers.changed() => {}
                Ok(()) = self.registration.changed() => {}
                Ok(()) = self.unwritable.changed() => {}
                () = retry.wait(), if has_failed => {}
                () = next_poll(POLL), if !has_failed => {}
            }
            while let Ok(event) = events.try_recv() {
                self.apply(event);
            }
        }
    }

    /// Writes the slice if that is due, and returns the features that it goes by. It returns nothing while something
    /// that it needs is still on its way.
    async fn publish(&mut self, offer: &Arc<Offer>) -> Result<Option<Features>> {
        let is_blind = self.is_watch_down || self.pods.borrow().state == WatchState::Down;
        let is_long_blind = has_lasted(&mut self.blind_since, is_blind);
        if !self.writer.is_listed() || !offer.knows_claims {
            ensure!(!is_blind, NO_WATCH);
            return Ok(None);
        }

        let registration = self.registration.borrow_and_update().clone();
        let is_starting = self.started.elapsed() < START_PATIENCE;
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
        let unwritable = self.unwritable.borrow().clone();
        if let Some(cause) =
            unregistered.or(unwritable.map(|cause| format!("no claim can be prepared: {cause}")))
        {
            // Pods that were placed on this node would never start.
            self.write_if_due(&[]).await?;
            bail!(cause);
        }

        self.probe.update(self.access, offer, self.writer.stored()).await;
        loop {
            let devices = self.wanted(offer).await?;
            match self.write_if_due(&devices).await? {
                Some(kept) if self.probe.note_dropped(&devices, &kept) => {}
                _ => break,
            }
        }
        ensure!(!is_long_blind, NO_WATCH);
        Ok(Some(self.probe.features))
    }

    /// Writes these devices unless the slice has them, or belongs to a newer driver. It returns those that were stored.
    async fn write_if_due(&mut self, devices: &[SliceDevice]) -> Result<Option<Vec<SliceDevice>>> {
        let is_due = self.writer.is_due(devices);
        let yields = is_due && self.registrar.has_newer_driver().await;
        if yields && self.yielding_since.is_none() {
            tracing::info!("a newer linkmap plugin runs on this node, and keeps the ResourceSlice");
        }
        ensure!(
            !has_lasted(&mut self.yielding_since, yields),
            "another linkmap plugin keeps this node's ResourceSlice; give one plugin all rules with `api: dra`"
        );
        if !is_due || yields {
            return Ok(None);
        }
        self.writer.write(devices).await.map(Some).context("cannot write the node's ResourceSlice")
    }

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
        let features = self.probe.features;
        let devices = match self.wanted.take().filter(|(old, then, _)| old == offer && *then == features) {
            Some((.., devices)) => devices,
            None => {
                let offer = offer.clone();
                spawn_blocking(move || slice::devices(&offer, features)).await?.into()
            }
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
