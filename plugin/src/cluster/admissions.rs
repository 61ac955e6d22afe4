//! The look-up behind `assigned-by`: who is being admitted, and what has been chosen for them.
//!
//! PodResources is asked in GetPreferredAllocation only, and only while no ids are in flight. At
//! any other moment that call can make the kubelet forget ids that it is just handing out.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use linkmap_daemon::log::RetryLog;
use linkmap_k8s::pod::Pod;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use super::{
    Pods, annotated_cards,
    identity::{Books, Turn, is_named},
};
use crate::{
    kubelet::{
        self,
        pod_resources::{ListRequest, ListedPod, pod_resources_lister_client::PodResourcesListerClient},
        proto::Wish,
    },
    resource::{Hint, Resource},
    shared::Shared,
};

/// For the whole look-up. Every other pod on the node waits behind it.
const DEADLINE: Duration = Duration::from_secs(2);
const THROTTLED_WAIT: Duration = Duration::from_millis(15);
/// Allocate follows at once, or not at all.
const PENDING_LIFE: Duration = Duration::from_secs(10);
const MAX_LIST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Admission {
    pub pod: Option<Pod>,
    container: usize,
    pub hint: Hint,
}

pub struct Admissions {
    socket: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    books: Books,
    /// By resource: what GetPreferredAllocation found, for which size, and when.
    pending: HashMap<String, (Admission, u32, Instant)>,
    /// Listed pods that the API did not know in time, such as static ones. Not waited for again.
    strangers: HashSet<(String, String)>,
    retry_log: RetryLog,
}

impl Admissions {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, state: Mutex::default() }
    }

    pub fn forget(&self, resource: &str) {
        let mut state = self.state();
        state.books.forget_resource(resource);
        state.pending.remove(resource);
    }

    pub async fn preferring(&self, resource: &Resource, wish: &Wish, shared: &Shared) -> Hint {
        let (Some(_), Ok(size)) = (resource.assigned_by(), u32::try_from(wish.size)) else {
            return Hint::default();
        };
        let admission = if wish.must_include.is_empty() {
            self.look_up(resource, size, shared).await
        } else {
            self.state().continuing(resource, &wish.must_include, size, shared)
        };
        let hint = admission.hint.clone();
        self.state().pending.insert(resource.name().to_owned(), (admission, size, Instant::now()));
        hint
    }

    pub fn allocating(&self, resource: &Resource, ids: &[String], shared: &Shared) -> Admission {
        if resource.assigned_by().is_none() {
            return Admission::default();
        }
        let (mut state, size) = (self.state(), ids.len() as u32);
        let admission = match state.pending.remove(resource.name()) {
            Some((admission, asked, time)) if asked == size && time.elapsed() < PENDING_LIFE => admission,
            _ => state.continuing(resource, ids, size, shared),
        };
        if let Some(pod) = &admission.pod {
            state.books.record((pod, admission.container), resource.name(), ids);
        }
        admission
    }

    async fn look_up(&self, resource: &Resource, size: u32, shared: &Shared) -> Admission {
        let deadline = Instant::now() + DEADLINE;
        let listed = timeout_at(deadline, self.list()).await.context("it did not answer").flatten();
        let listed = listed.with_context(|| format!("cannot ask the kubelet at {}", self.socket.display()));
        let found = match &listed {
            Ok(listed) => self.identify(resource, size, listed, shared.pods.subscribe(), deadline).await,
            Err(error) => Err(anyhow!("{error:#}")),
        };

        let ids = |of: &dyn Fn(&ListedPod) -> bool| {
            let containers =
                listed.iter().flatten().filter(|entry| of(entry)).flat_map(|entry| &entry.containers);
            let holdings = containers
                .flat_map(|container| &container.devices)
                .filter(|holding| holding.resource == resource.name());
            holdings.flat_map(|holding| holding.ids.clone()).collect_vec()
        };
        let mut state = self.state();
        let mut admission = match found {
            Ok((pod, container)) => {
                state.retry_log.recover("recovered: pods are identified again");
                state.books.attribute(&pod.uid);
                let mut admission = state.admission(resource, (&pod, container), shared);
                // For containers that were served before this process registered.
                admission.hint.given.extend(ids(&|entry| is_named(&pod, entry)));
                admission
            }
            Err(error) => {
                state.retry_log.fail(format!(
                    "cannot tell which pod is being admitted, so the plugin picks by itself: {error}"
                ));
                Admission::default()
            }
        };
        admission.hint.held = ids(&|_| true).into_iter().collect();
        admission
    }

    async fn list(&self) -> Result<Vec<ListedPod>> {
        let channel =
            kubelet::connect(&self.socket).await.map_err(|error| anyhow!("{}", error.root_cause()))?;
        let mut client = PodResourcesListerClient::new(channel).max_decoding_message_size(MAX_LIST_BYTES);
        loop {
            match client.list(ListRequest {}).await {
                Ok(reply) => return Ok(reply.into_inner().pods),
                Err(status) if status.code() == tonic::Code::ResourceExhausted => sleep(THROTTLED_WAIT).await,
                Err(status) => anyhow::bail!("{}", status.message()),
            }
        }
    }

    /// The watch may lag behind the kubelet's, so this waits for it to leave exactly one candidate.
    async fn identify(
        &self,
        resource: &Resource,
        size: u32,
        listed: &[ListedPod],
        mut changes: watch::Receiver<Pods>,
        deadline: Instant,
    ) -> Result<(Pod, usize)> {
        let key = |entry: &ListedPod| (entry.namespace.clone(), entry.name.clone());
        let mut is_late = false;
        loop {
            {
                let (pods, mut state) = (changes.borrow_and_update(), self.state());
                anyhow::ensure!(pods.synced || !(pods.failed || is_late), "the pod watch is down");
                let known = pods.all().collect_vec();
                let unknown: HashSet<_> = listed
                    .iter()
                    .filter(|entry| !known.iter().any(|pod| is_named(pod, entry)))
                    .map(key)
                    .collect();
                let is_caught_up = pods.synced && unknown.is_subset(&state.strangers);
                if is_caught_up || is_late {
                    state.strangers = unknown;
                }
                state.books.forget_pods(|uid| pods.get(uid).is_some());
                match state.books.candidates(&known, listed, resource.name(), size)[..] {
                    [(pod, container)] if is_caught_up => return Ok((pod.clone(), container)),
                    _ if !is_late => {}
                    _ if !is_caught_up => {
                        anyhow::bail!("the kubelet lists a pod that the API server has not shown")
                    }
                    [] => anyhow::bail!("no waiting pod asks for that much"),
                    _ => anyhow::bail!("several pods could be meant"),
                }
            }
            is_late = timeout_at(deadline, changes.changed()).await.is_err() || Instant::now() >= deadline;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// The current pod's next container, if `ids` show that it is that.
    fn continuing(&self, resource: &Resource, ids: &[String], size: u32, shared: &Shared) -> Admission {
        let pods = shared.pods.borrow();
        let pod = self.books.current.as_deref().and_then(|uid| pods.get(uid));
        let turn = pod.and_then(|pod| self.books.reusing(pod, resource.name(), ids, size));
        turn.map(|turn| self.admission(resource, turn, shared)).unwrap_or_default()
    }

    fn admission(&self, resource: &Resource, (pod, container): Turn, shared: &Shared) -> Admission {
        let cards = annotated_cards(pod, resource, &shared.resources.borrow());
        let hint = Hint {
            held: HashSet::new(),
            cards: cards.into_iter().map(String::from).collect(),
            given: self.books.given(pod, resource.name()).to_vec(),
            pod_size: pod.units_of(resource.name()),
            requires_links: pod.requires_links() == Ok(true),
        };
        Admission { pod: Some(pod.clone()), container, hint }
    }
}
