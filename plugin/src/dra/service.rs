//! Answers the kubelet's calls to prepare and unprepare claims.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use itertools::Itertools;
use linkmap::{model::Graph, pick::share::UnitCounts, state::Locked};
use linkmap_k8s::resource_claim::ResourceClaim;
use tokio::{
    sync::{Mutex, SetOnce},
    task::spawn_blocking,
    time::{Instant, timeout, timeout_at},
};
use tonic::{Request, Response, Status};

use super::{
    admit::{self, AdmittedDevice, Refusal},
    containers,
    nodes::CurrentNodes,
    offer::{DeviceState, Offer},
    prepare,
    proto::v1::{dra_plugin_server::DraPlugin, *},
    specs::{self, SpecDir},
};
use crate::{
    api_server::{self, ApiAccess},
    holders::{HeldUnit, Holder, Holders, KubeletDevice, Owner, PreparedClaim, Snapshot, UnitIndex},
    report::{
        grant::{Choice, Grant},
        metrics::Metrics,
    },
};

/// A refusal stands only after this long, since the scan or the pod watch may be behind the kubelet.
const SHORT_WAIT: Duration = Duration::from_secs(2);
/// This is spent on a cause that is about to pass. The kubelet waits 45 s, and tries again only after a minute.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// Implements the gRPC service.
#[derive(Clone)]
pub struct Service {
    pub api: Arc<SetOnce<ApiAccess>>,
    pub holders: Arc<Holders>,
    pub specs: SpecDir,
    /// Makes changes happen in the order in which the kubelet has asked for them.
    pub turn: Arc<Mutex<()>>,
    pub metrics: Arc<Metrics>,
}

#[tonic::async_trait]
impl DraPlugin for Service {
    async fn node_prepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<PrepareResponse>, Status> {
        let results = request.into_inner().claims.into_iter().map(|claim| async move {
            let result = match Box::pin(self.prepare(&claim)).await {
                Ok(devices) => PrepareResult { devices, error: String::new() },
                Err(error) => {
                    tracing::warn!("refused the claim {}/{}: {error:#}", claim.namespace, claim.name);
                    PrepareResult { devices: Vec::new(), error: format!("{error:#}") }
                }
            };
            (claim.uid, result)
        });
        Ok(Response::new(PrepareResponse { claims: join_all(results).await.into_iter().collect() }))
    }

    /// Works from the UID alone, since the claim may be gone, or may never have been prepared.
    async fn node_unprepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<UnprepareResponse>, Status> {
        let mut response = UnprepareResponse::default();
        for Claim { namespace, name, uid } in request.into_inner().claims {
            let claim = uid.clone();
            let unprepare = move |service: &Self, claims: &mut Locked<_>| {
                service.holders.check_stopped(&claim)?;
                service.specs.remove(claims, &claim)?;
                prepare::release(&claim, &service.holders.host)
            };
            let error = self.change(unprepare).await.err().map(|error| format!("{error:#}"));
            match &error {
                Some(error) => tracing::warn!("cannot unprepare the claim {namespace}/{name}: {error}"),
                None => tracing::info!("unprepared the claim {namespace}/{name}"),
            }
            response.claims.insert(uid, UnprepareResult { error: error.unwrap_or_default() });
        }
        Ok(Response::new(response))
    }
}

impl Service {
    async fn prepare(&self, Claim { namespace, name, uid }: &Claim) -> Result<Vec<Device>> {
        let started = Instant::now();
        specs::check_uid(uid)?;
        let ApiAccess { client, node } = timeout(SHORT_WAIT, self.api.wait())
            .await
            .ok()
            .context("linkmap's plugin has no access to the API server")?;
        let claim = ResourceClaim::get(client, namespace, name, node).await.context("cannot read it")?;
        ensure!(claim.uid == *uid, "it was replaced by another claim of that name");
        ensure!(!claim.devices.is_empty(), "it is allocated none of linkmap's devices on {node}");
        self.wait_for_pods(&claim, started).await?;

        let devices = self.prepare_when_admitted(&claim, started).await.inspect_err(|_| {
            let offer = Offer::of(&self.holders.now());
            let resources =
                claim.devices.iter().filter_map(|device| Some(&offer.find(&device.name)?.0.resource.name));
            resources.unique().for_each(|name| self.metrics.count_refusal(name));
        })?;
        let device = |KubeletDevice { request, name, share_id, cdi_devices }| Device {
            request_names: vec![request],
            pool_name: node.clone(),
            device_name: name,
            cdi_device_ids: cdi_devices,
            share_id,
        };
        Ok(devices.into_iter().map(device).collect())
    }

    /// Waits until the pod watch shows the claim's pods, since the claim's spec depends on their containers.
    async fn wait_for_pods(&self, claim: &ResourceClaim, started: Instant) -> Result<()> {
        let now = self.holders.refresh_in_time().await;
        let mut unseen = claim.pods.iter().filter(|uid| now.pods().get(uid).is_none()).collect_vec();
        if !unseen.is_empty() {
            // A pod may be reserved the claim without being bound yet.
            let listed = Box::pin(api_server::list_pods()).await;
            unseen.retain(|uid| !listed.is_synced() || listed.get(uid).is_some());
        }
        let has_all = |now: &Arc<Snapshot>| unseen.iter().all(|uid| now.pods().get(uid).is_some());
        let waited =
            timeout_at(started + LONG_WAIT, self.holders.subscribe().wait_for(has_all)).await.map(drop);
        waited
            .ok()
            .context("linkmap's plugin has not seen its pod, since its watch of the node's pods is down")
    }

    /// Runs `change` on another thread, under the claims' lock. Once begun, it runs to its end even if the kubelet gives up.
    async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Self, &mut Locked<PreparedClaim>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turn.clone().lock_owned().await;
        let service = self.clone();
        spawn_blocking(move || (change(&service, &mut service.holders.claims.lock()), turn).0).await?
    }

    /// Tries again at each change, for as long as the refusal may pass.
    async fn prepare_when_admitted(
        &self,
        claim: &ResourceClaim,
        started: Instant,
    ) -> Result<Vec<KubeletDevice>> {
        let mut snapshots = self.holders.subscribe();
        loop {
            let now = snapshots.borrow_and_update().clone();
            let wanted = claim.clone();
            let error = match self.change(move |service, claims| service.try_prepare(claims, &wanted)).await {
                Ok(prepared) => return Ok(prepared.kubelet_devices),
                Err(error) => error,
            };
            let live = self.holders.now().allocated.clone().unwrap_or_default();
            let patience = match error.downcast_ref::<Refusal>() {
                None => return Err(error),
                Some(_) if !now.inventory().is_complete || now.allocated.is_none() => LONG_WAIT,
                // After a forced deletion, the scheduler gives the device away while the kubelet still stops its pod.
                Some(Refusal::Held { uids, .. })
                    if uids.iter().any(|uid| live.iter().all(|claim| claim.uid != *uid)) =>
                {
                    LONG_WAIT
                }
                Some(_) => SHORT_WAIT,
            };
            if timeout_at(started + patience, snapshots.changed()).await.is_err() {
                return Err(error);
            }
        }
    }

    /// Prepares the claim, unless it is refused. One that is prepared already keeps what it has, healthy or not.
    pub(super) fn try_prepare(
        &self,
        claims: &mut Locked<PreparedClaim>,
        claim: &ResourceClaim,
    ) -> Result<PreparedClaim> {
        if let Some(prepared) =
            claims.contents().records.get(&claim.uid).filter(|stored| stored.claim.uid == claim.uid)
        {
            // After a forced deletion, a claim can be allocated anew before it is unprepared. The kubelet then goes on
            // giving its containers the earlier devices.
            if !prepared.is_of(claim) {
                tracing::warn!(
                    "the claim {} was allocated anew, and keeps the devices that it was prepared with",
                    claim.key
                );
            }
            return self.specs.save(claims, prepared).map(|()| prepared.clone());
        }
        let now = self.holders.now();
        let offer = Offer::with_allocated(&now, None);
        let devices = admit::admit(claim, &offer, &now.claims().collect_vec())?;

        let host = &self.holders.host;
        let mut nodes =
            devices.iter().flat_map(|admitted| &admitted.resource.handed_out(admitted.device).nodes);
        if let Some(node) = nodes.find(|scanned| host.moved(scanned).is_some()) {
            return Err(Refusal::Moved(node.path.clone()).into());
        }

        let held = devices.iter().filter(|admitted| !admitted.allocated.has_admin_access);
        let held =
            held.filter_map(|admitted| Some((admitted.device.name.clone(), holder(&now, claim, admitted)?)));
        // What is not stored must not make the record differ from itself when it is read again.
        let stored = ResourceClaim { pods: Vec::new(), linked_sets: Vec::new(), ..claim.clone() };
        let mut prepared = PreparedClaim { held: held.collect(), claim: stored, ..PreparedClaim::default() };
        // Its devices count as held ahead of any slow write.
        claims.set(&claim.uid, prepared.clone());
        let saved = prepare::prepare(&mut prepared, &devices, host)
            .and_then(|()| self.fit_and_save(claims, &prepared));
        saved.inspect_err(|_| claims.remove(&claim.uid))?;
        self.report(claim, &devices);
        Ok(prepared)
    }

    /// Stores a new claim, with a spec that suits its containers. It fails if one would not get exactly its devices.
    fn fit_and_save(&self, claims: &mut Locked<PreparedClaim>, new: &PreparedClaim) -> Result<()> {
        let uid = &new.claim.uid;
        claims.set(uid, new.clone());
        let now = self.holders.now();
        let host = &self.holders.host;
        let containers::Fitted { claims: mut changed, unserved } = containers::fit(uid, &now, host)?;
        ensure!(unserved.is_empty(), "{}", unserved.join("; "));
        if changed.iter().all(|other| other.claim.uid != *uid) {
            changed.push(new.clone());
        }
        let nodes = CurrentNodes::read(&now, host);
        for prepared in &mut changed {
            nodes.update(prepared);
            self.specs.save(claims, prepared)?;
            tracing::debug!("the claim {} gets {:?}", prepared.claim.key, prepared.spec);
        }
        Ok(())
    }

    /// Logs and counts what each request was given.
    fn report(&self, claim: &ResourceClaim, devices: &[AdmittedDevice]) {
        let is_one_set = |a: &AdmittedDevice, b: &AdmittedDevice| {
            a.allocated.request == b.allocated.request && a.resource_name() == b.resource_name()
        };
        for (at, set) in devices.chunk_by(is_one_set).enumerate() {
            let offered = set[0].resource;
            let resource = &offered.resource;
            // The scheduler does not say what it chose from, so this goes by the claims that are prepared.
            let mut units = vec![UnitCounts::default(); resource.devices.len()];
            for device in offered
                .devices
                .iter()
                .filter(|device| device.state == DeviceState::Healthy && !offered.is_cordoned(device))
            {
                let earlier = devices
                    .chunk_by(is_one_set)
                    .take(at)
                    .flatten()
                    .filter(|other| other.device.name == device.name);
                units[device.card].free +=
                    offered.free_units(device).saturating_sub(earlier.map(|other| other.units).sum());
            }
            let requires_links = claim.linked_sets.iter().flatten().contains(&set[0].device.name);
            let choice = Choice { units, requires_links, is_steered: false };
            let given = set
                .iter()
                .map(|admitted| (admitted.device.card, admitted.units))
                .into_grouping_map()
                .sum()
                .into_iter()
                .sorted();
            let grant =
                Grant::new(resource, &Graph::new(&resource.topology()), given.collect(), Some(choice));
            self.metrics.count_grant(&grant);
            let ids = set.iter().map(|admitted| &offered.handed_out(admitted.device).info.id).join(",");
            tracing::info!("gave the claim {} {ids} of {}{}", claim.key, resource.name, grant.explain());
        }
    }
}

fn holder(now: &Snapshot, claim: &ResourceClaim, admitted: &AdmittedDevice) -> Option<Holder> {
    let resource = &admitted.resource.resource;
    let device = admitted.resource.handed_out(admitted.device);
    let unit = HeldUnit { index: UnitIndex::At(0), id: resource.unit_id(device.offered_id(), 0) };
    let pod = claim.pods.first().cloned().unwrap_or_default();
    let owner = Owner::Claim { uid: claim.uid.clone(), key: claim.key.clone(), pod };
    Some(Holder { owner, ..Holder::of_each(&now.served.resources, resource, &[(device, unit)]).pop()? })
}
