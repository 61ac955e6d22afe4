//! Remembers the pods that fit on no node, and which nodes were full for each. No I/O.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use linkmap_k8s::pod::Pod;
use tokio::time::Instant;

use crate::{ledger::Ledger, pod_request::PodRequest};

/// The scheduler asks about every waiting pod more often than this.
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// The watch is given this long to show a pod that the scheduler has asked about.
const WATCH_LAG: Duration = Duration::from_secs(10);
const MAX_PODS: usize = 1000;
const MAX_AT_ONCE: usize = 20;

/// Holds the pods that the filter turned away from every node.
#[derive(Default)]
pub struct WaitingPods {
    /// Maps a pod's UID to when it was turned away, and to the hashed names of the nodes that were full.
    pods: HashMap<String, (Instant, HashSet<u64>)>,
    changed_nodes: HashSet<String>,
    hasher: RandomState,
}

impl WaitingPods {
    /// Records the nodes that were `full` for a pod. Pass none for a pod that fits somewhere.
    pub fn record<'a>(&mut self, uid: &str, full: impl Iterator<Item = &'a String>) {
        self.pods.remove(uid);
        let full: HashSet<_> = full.map(|node| self.hasher.hash_one(node)).collect();
        if !full.is_empty() && self.pods.len() < MAX_PODS {
            self.pods.insert(uid.to_owned(), (Instant::now(), full));
        }
    }

    /// Notes that these nodes may have room now.
    pub fn note_changed_nodes(&mut self, nodes: Vec<String>) {
        if !self.pods.is_empty() {
            self.changed_nodes.extend(nodes);
        }
    }

    pub fn take_changed_nodes(&mut self) -> HashSet<String> {
        std::mem::take(&mut self.changed_nodes)
    }

    /// Removes and returns the pods that now fit on one of `nodes` that was full for them.
    pub fn take_fitting(
        &mut self,
        ledger: &Ledger,
        nodes: &HashSet<String>,
        mut fits_on: impl FnMut(&PodRequest, &str) -> bool,
    ) -> Vec<Pod> {
        let nodes: Vec<_> = nodes.iter().map(|node| (node, self.hasher.hash_one(node))).collect();
        let mut found = Vec::new();
        self.pods.retain(|uid, (since, full)| {
            let Some(pod) = ledger.pod(uid) else { return since.elapsed() < WATCH_LAG };
            let has_room =
                |request| nodes.iter().any(|(node, hash)| full.contains(hash) && fits_on(&request, node));
            let fits =
                pod.node.is_none() && found.len() < MAX_AT_ONCE && PodRequest::of(pod).is_ok_and(has_room);
            found.extend(fits.then(|| Pod::clone(pod)));
            !fits && pod.node.is_none() && since.elapsed() < FORGET_AFTER
        });
        found
    }
}
