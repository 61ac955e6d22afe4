//! Finds the pod that the kubelet is admitting, and the cards that were chosen for it under `assigned-by`.
//!
//! PodResources is asked only while no ids are in flight: in GetPreferredAllocation, and before a new kubelet's first
//! allocation. At any other moment that call can make the kubelet forget ids that it is just handing out.
//!
//! The kubelet's calls name no pod. But it admits one at a time, and PodResources lists that pod and not those queued
//! behind it. So it is the one listed pod that has not started, whose admission no other has followed, and whose next
//! unserved container asks for the units in the call. No API promises this, and a Topology Manager policy can keep the
//! call from the plugin. So the answer only steers a pick, and is no security boundary.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use linkmap::{model::Resource, state::lock};
use linkmap_daemon::retry::Retry;
use linkmap_k8s::pod::Pod;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::{
    admission_history::{AdmissionHistory, ContainerRef, is_named},
    prefer::PodHints,
};
use crate::{
    holders::Snapshot,
    kubelet::proto::{
        self,
        pod_resources::{
            ListPodResourcesRequest, PodResources, pod_resources_lister_client::PodResourcesListerClient,
        },
        v1beta1::ContainerPreferredAllocationRequest,
    },
    pods::{Pods, WatchState},
};

/// This limits the whole look-up, since every other pod on the node waits behind it.
const DEADLINE: Duration = Duration::from_secs(2);
const THROTTLED_WAIT: Duration = Duration::from_millis(15);
/// Allocate follows at once, or not at all.
const PENDING_LIFE: Duration = Duration::from_secs(10);
const MAX_LIST_BYTES: usize = 64 << 20;

/// What is known of the container that the kubelet is admitting.
#[derive(Default)]
pub struct Admission {
    pub pod: Option<Pod>,
    container: usize,
    pub hints: PodHints,
}

/// Follows the kubelet's admissions across its calls.
pub struct Admissions {
    pub socket: PathBuf,
    holders: watch::Receiver<Arc<Snapshot>>,
    pods: watch::Receiver<Arc<Pods>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    history: AdmissionHistory,
    /// Maps a resource to what GetPreferredAllocation found, for which size, and when.
    pending: HashMap<String, (Admission, u32, Instant)>,
    /// Lists the kubelet's pods that the API did not know in time, such as static ones. They are not waited for again.
    unknown_pods: HashSet<(String, String)>,
    retry: Retry,
}

impl Admissions {
    pub fn new(
        socket: PathBuf,
        holders: watch::Receiver<Arc<Snapshot>>,
        pods: watch::Receiver<Arc<Pods>>,
    ) -> Self {
        Self { socket, holders, pods, state: Mutex::default() }
    }

    /// Forgets the calls for a resource so far.
    pub fn forget(&self, resource: &str) {
        let mut state = lock(&self.state);
        state.history.forget_resource(resource);
        state.pending.remove(resource);
    }

    /// Finds the pod that a GetPreferredAllocation call is for, and keeps it for the Allocate that follows.
    pub async fn on_prefer(
        &self,
        resource: &Resource,
        request: &ContainerPreferredAllocationRequest,
    ) -> PodHints {
        let size = u32::try_from(request.allocation_size).ok();
        let Some(size) = resource.allocation.assigned_by().and(size) else { return PodHints::default() };
        let admission = if request.must_include_device_ids.is_empty() {
            self.look_up(resource, size).await
        } else {
            self.continuing(&lock(&self.state).history, resource, &request.must_include_device_ids, size)
        };
        let hints = admission.hints.clone();
        lock(&self.state).pending.insert(resource.name.clone(), (admission, size, Instant::now()));
        hints
    }

    /// Returns the container that an Allocate call is for, and records its ids.
    pub fn on_allocate(&self, resource: &Resource, ids: &[String]) -> Admission {
        if resource.allocation.assigned_by().is_none() {
            return Admission::default();
        }
        let size = ids.len() as u32;
        let mut state = lock(&self.state);
        let admission = match state.pending.remove(&resource.name) {
            Some((admission, asked, time)) if asked == size && time.elapsed() < PENDING_LIFE => admission,
            _ => self.continuing(&state.history, resource, ids, size),
        };
        if let Some(pod) = &admission.pod {
            state.history.record(ContainerRef { pod, index: admission.container }, &resource.name, ids);
        }
        admission
    }

    async fn look_up(&self, resource: &Resource, size: u32) -> Admission {
        let deadline = Instant::now() + DEADLINE;
        let listed = timeout_at(deadline, self.list()).await.context("it did not answer").flatten();
        let listed = listed.with_context(|| format!("cannot ask the kubelet at {}", self.socket.display()));
        let found = match &listed {
            Ok(listed) => self.identify(resource, size, listed, deadline).await,
            Err(error) => Err(anyhow!("{error:#}")),
        };

        let entries = || listed.iter().flatten();
        let ids_of = |entry: &PodResources| {
            let devices = entry.containers.iter().flat_map(|container| &container.devices);
            let of_resource = devices.filter(|device| device.resource_name == resource.name);
            of_resource.flat_map(|device| device.device_ids.clone()).collect_vec()
        };
        let mut state = lock(&self.state);
        let mut admission = match found {
            Ok((pod, index)) => {
                state.retry.succeeded("recovered: pods are identified again");
                state.history.set_current(&pod.uid);
                let mut admission =
                    self.admission(&state.history, resource, ContainerRef { pod: &pod, index });
                // This covers containers that were served before this process registered.
                admission
                    .hints
                    .earlier_ids
                    .extend(entries().filter(|entry| is_named(&pod, entry)).flat_map(ids_of));
                admission
            }
            Err(error) => {
                state.retry.failed(format!(
                    "cannot tell which pod is being admitted, so the plugin picks by itself: {error}"
                ));
                Admission::default()
            }
        };
        admission.hints.ids_in_use = entries().flat_map(ids_of).collect();
        admission
    }

    /// Asks the kubelet for its pods and their ids.
    pub async fn list(&self) -> Result<Vec<PodResources>> {
        let channel =
            proto::connect(&self.socket).await.map_err(|error| anyhow!("{}", error.root_cause()))?;
        let mut client = PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_LIST_BYTES);
        loop {
            match client.list(ListPodResourcesRequest {}).await {
                Ok(reply) => return Ok(reply.into_inner().pod_resources),
                Err(status) if status.code() == tonic::Code::ResourceExhausted => sleep(THROTTLED_WAIT).await,
                Err(status) => bail!("{}", status.message()),
            }
        }
    }

    /// Returns the one container that the call can be for. The watch may lag behind the kubelet's, so
    /// this waits for it to leave exactly one candidate.
    async fn identify(
        &self,
        resource: &Resource,
        size: u32,
        listed: &[PodResources],
        deadline: Instant,
    ) -> Result<(Pod, usize)> {
        let mut changes = self.pods.clone();
        let mut is_late = false;
        loop {
            {
                let pods = changes.borrow_and_update().clone();
                let mut state = lock(&self.state);
                ensure!(
                    pods.is_synced() || pods.state == WatchState::Starting && !is_late,
                    "the pod watch is down"
                );
                let known = pods.all().collect_vec();
                let unknown = listed.iter().filter(|entry| !known.iter().any(|pod| is_named(pod, entry)));
                let unknown: HashSet<_> =
                    unknown.map(|entry| (entry.namespace.clone(), entry.name.clone())).collect();
                let is_caught_up = pods.is_synced() && unknown.is_subset(&state.unknown_pods);
                if is_caught_up || is_late {
                    state.unknown_pods = unknown;
                }
                state.history.forget_pods(|uid| pods.get(uid).is_some());
                match state.history.candidates(&known, listed, &resource.name, size)[..] {
                    [ContainerRef { pod, index }] if is_caught_up => return Ok((pod.clone(), index)),
                    _ if !is_late => {}
                    _ if !is_caught_up => {
                        bail!("the kubelet lists a pod that the API server has not shown")
                    }
                    [] => bail!("no waiting pod asks for that much"),
                    _ => bail!("several pods could be meant"),
                }
            }
            is_late = timeout_at(deadline, changes.changed()).await.is_err() || Instant::now() >= deadline;
        }
    }

    /// Returns the current pod's next container, if `ids` show that the call is for that.
    fn continuing(
        &self,
        history: &AdmissionHistory,
        resource: &Resource,
        ids: &[String],
        size: u32,
    ) -> Admission {
        let pods = self.pods.borrow().clone();
        let pod = history.current.as_deref().and_then(|uid| pods.get(uid));
        let container = pod.and_then(|pod| history.reusing(pod, &resource.name, ids, size));
        container.map(|container| self.admission(history, resource, container)).unwrap_or_default()
    }

    fn admission(
        &self,
        history: &AdmissionHistory,
        resource: &Resource,
        ContainerRef { pod, index }: ContainerRef,
    ) -> Admission {
        let annotated = self.holders.borrow().served.annotated_cards(pod, resource);
        let hints = PodHints {
            ids_in_use: HashSet::new(),
            annotated_cards: annotated.into_iter().map(String::from).collect(),
            earlier_ids: history.ids_given(pod, &resource.name).to_vec(),
            pod_units: pod.units_of(&resource.name),
            containers: pod.container_requests(&resource.name).skip(index).collect(),
            requires_links: pod.requires_links() == Ok(true),
        };
        Admission { pod: Some(pod.clone()), container: index, hints }
    }
}
