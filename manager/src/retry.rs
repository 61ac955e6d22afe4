//! Getting the scheduler to try a pod again once it fits.
//!
//! The scheduler retries when a pod ends, but may ask before our own watch has shown that, and
//! it never learns that a claim has expired. It would then wait five minutes. It does retry a pod
//! that has changed, so such a pod gets an annotation.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    time::{Duration, SystemTime},
};

use k8s_openapi::api::core::v1;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use linkmap_k8s::pod::Pod;
use tokio::time::{Instant, sleep};

use crate::{demand::Demand, state::State};

const ANNOTATION: &str = "linkmap/retry";
/// Long enough that the scheduler has usually asked again by itself.
const PERIOD: Duration = Duration::from_secs(1);
/// The scheduler asks about every waiting pod more often than this.
const FORGET_AFTER: Duration = Duration::from_secs(600);
const MAX_PODS: usize = 1000;
const MAX_AT_ONCE: usize = 20;

/// The pods that fit on no node.
#[derive(Default)]
pub struct Waiting {
    /// By UID: when it was turned away, and the hashed names of the nodes that were full.
    pods: HashMap<String, (Instant, HashSet<u64>)>,
    touched: HashSet<String>,
    hasher: RandomState,
}

impl Waiting {
    /// `full` is empty for a pod that fits somewhere.
    pub fn record<'a>(&mut self, uid: &str, full: impl Iterator<Item = &'a String>) {
        self.pods.remove(uid);
        let full: HashSet<_> = full.map(|node| self.hasher.hash_one(node)).collect();
        if !full.is_empty() && self.pods.len() < MAX_PODS {
            self.pods.insert(uid.to_owned(), (Instant::now(), full));
        }
    }

    pub fn touch(&mut self, nodes: Vec<String>) {
        if !self.pods.is_empty() {
            self.touched.extend(nodes);
        }
    }
}

pub async fn run(state: &State) -> Infallible {
    loop {
        let touched = std::mem::take(&mut state.waiting().touched);
        sleep(PERIOD).await;
        for pod in fitting(state, &touched) {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string();
            let patch = Patch::Merge(
                serde_json::json!({"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: now}}}),
            );
            let api = Api::<v1::Pod>::namespaced(state.client.clone(), &pod.namespace);
            if let Err(error) =
                linkmap_k8s::client::call(api.patch(&pod.name, &PatchParams::default(), &patch)).await
            {
                tracing::warn!("{} fits now, but waits for the scheduler's next round: {error:#}", pod.key());
            }
        }
    }
}

/// Takes out the waiting pods that now fit on one of `nodes` that was full for them.
fn fitting(state: &State, nodes: &HashSet<String>) -> Vec<Pod> {
    let (ledger, mut placer, mut waiting) = (state.ledger.borrow(), state.placer(), state.waiting());
    let peers = state.peers();
    let nodes: Vec<_> = nodes.iter().map(|node| (node, waiting.hasher.hash_one(node))).collect();
    let mut found = Vec::new();
    waiting.pods.retain(|uid, (since, full)| {
        let Some(pod) = ledger.pod(uid) else { return since.elapsed() < PERIOD * 10 };
        let has_room = |demand| {
            nodes.iter().any(|(node, hash)| {
                full.contains(hash) && peers.place(&mut placer, &ledger, node, &demand).is_ok()
            })
        };
        let fits = pod.node.is_none() && found.len() < MAX_AT_ONCE && Demand::of(pod).is_ok_and(has_room);
        found.extend(fits.then(|| Pod::clone(pod)));
        !fits && pod.node.is_none() && since.elapsed() < FORGET_AFTER
    });
    found
}
