//! Remembers the pods that fit on no node, and which nodes refused each. No I/O.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    time::Duration,
};

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use linkmap_k8s::pod::Pod;
use tokio::time::Instant;

use crate::{ledger::Ledger, pod_request::PodRequest};

/// The scheduler asks about every waiting pod more often than this.
const FORGET_AFTER: Duration = Duration::from_secs(600);
/// The watch is given this long to show a pod that the scheduler has asked about.
const WATCH_LAG: Duration = Duration::from_secs(10);
/// The scheduler's calls about one attempt follow each other within this time.
const ONE_ATTEMPT: Duration = Duration::from_secs(5);
/// This is as many pods as Kubernetes supports in a cluster.
const MAX_PODS: usize = 150_000;
/// Names pile up where nodes come and go. Past this many, the pods are left to the scheduler's next round.
const MAX_NODES: usize = 100_000;
/// One freed card can suit every waiting pod, so only this many are prompted before the next look.
const MAX_AT_ONCE: usize = 20;

/// The pods that the filter turned away from every node.
#[derive(Default)]
pub struct WaitingPods {
    pods: HashMap<String, Waiting>,
    /// Numbers the nodes that have refused a pod.
    numbers: HashMap<String, usize>,
    changed_nodes: HashSet<String>,
}

struct Waiting {
    /// Says when the pod was last turned away.
    since: Instant,
    /// The numbers of the nodes that refused it.
    nodes: FixedBitSet,
    /// Counts the attempts to prompt it.
    attempts: u32,
}

impl WaitingPods {
    /// Records the nodes that `refused` a pod. Pass none for a pod that fits somewhere.
    pub fn record<'a>(&mut self, uid: &str, refused: impl Iterator<Item = &'a String>) {
        self.pods.remove(uid);
        let mut nodes = FixedBitSet::new();
        for name in refused {
            let next = self.numbers.len();
            let known = self.numbers.get(name).copied();
            nodes.grow_and_insert(known.unwrap_or_else(|| *self.numbers.entry(name.clone()).or_insert(next)));
        }
        if !nodes.is_clear() && self.pods.len() < MAX_PODS {
            self.pods.insert(uid.to_owned(), Waiting { since: Instant::now(), nodes, attempts: 0 });
        }
    }

    /// Says whether the node refused the pod in the scheduler's current attempt.
    pub fn was_just_refused(&self, uid: &str, node: &str) -> bool {
        let found = self.pods.get(uid).zip(self.numbers.get(node));
        found.is_some_and(|(waiting, &node)| {
            waiting.since.elapsed() < ONE_ATTEMPT && waiting.nodes.contains(node)
        })
    }

    /// Notes that these nodes may have room now.
    pub fn note_changed_nodes(&mut self, nodes: impl IntoIterator<Item = String>) {
        if !self.pods.is_empty() {
            self.changed_nodes.extend(nodes);
        }
    }

    pub fn take_changed_nodes(&mut self) -> HashSet<String> {
        std::mem::take(&mut self.changed_nodes)
    }

    /// Returns the most urgent of the pods that now fit on one of `nodes` that refused them. Those nodes count as
    /// changed until no such pod is left.
    pub fn next_to_prompt(
        &mut self,
        ledger: &Ledger,
        nodes: HashSet<String>,
        mut fits_on: impl FnMut(&PodRequest, &str) -> bool,
    ) -> Vec<Pod> {
        self.pods.retain(|uid, waiting| match ledger.pod(uid) {
            Some(pod) => pod.node.is_none() && waiting.since.elapsed() < FORGET_AFTER,
            None => waiting.since.elapsed() < WATCH_LAG,
        });
        if self.pods.is_empty() || self.numbers.len() > MAX_NODES {
            self.pods.clear();
            self.numbers.clear();
        }
        let numbered = nodes.iter().filter_map(|name| Some((name, *self.numbers.get(name)?))).collect_vec();
        let is_affected = |waiting: &Waiting| numbered.iter().any(|(_, node)| waiting.nodes.contains(*node));
        let refused = self.pods.iter_mut().filter(|(_, waiting)| is_affected(waiting));
        let refused = refused.map(|(uid, waiting)| Some((ledger.pod(uid)?, waiting))).collect_vec();
        let has_unseen_pod = refused.iter().any(Option::is_none);

        let in_order = refused.into_iter().flatten().sorted_by_key(|(pod, waiting)| {
            (waiting.attempts, Reverse(pod.scheduling.priority), waiting.since)
        });
        let fitting = in_order.filter(|(pod, waiting)| {
            let has_room = |request| {
                numbered.iter().any(|(name, node)| waiting.nodes.contains(*node) && fits_on(&request, name))
            };
            PodRequest::of(pod).is_ok_and(has_room)
        });
        let mut due = Vec::new();
        for (pod, waiting) in fitting.take(MAX_AT_ONCE) {
            waiting.attempts += 1;
            due.push(Pod::clone(pod));
        }
        if has_unseen_pod || !due.is_empty() {
            self.changed_nodes.extend(nodes);
        }
        due
    }

    /// Forgets a pod that was prompted, unless it has been turned away again since.
    pub fn note_prompted(&mut self, uid: &str) {
        if self.pods.get(uid).is_some_and(|waiting| waiting.attempts > 0) {
            self.pods.remove(uid);
        }
    }
}
