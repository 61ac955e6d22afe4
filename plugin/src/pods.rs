//! Keeps track of the pods of this node.

use std::time::{Duration, Instant};

use linkmap_k8s::{pod::Pod, watch::WatchEvent};

/// The kubelet still admits a queued pod after it has been deleted by force.
const KEEP_DELETED: Duration = Duration::from_secs(300);

/// Says how the pod watch stands.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum WatchState {
    /// The first list has yet to arrive.
    #[default]
    Starting,
    Synced,
    /// The watch is known to be down, so waiting for it is pointless.
    Down,
}

/// The node's pods as the watch has shown them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pods {
    pub state: WatchState,
    /// Lists the pods in the order first seen, each with the time of its deletion.
    entries: Vec<(Pod, Option<Instant>)>,
}

impl Pods {
    pub fn apply(&mut self, event: WatchEvent<Pod>) {
        match event {
            WatchEvent::Listed(pods) => {
                for (_, deleted) in &mut self.entries {
                    deleted.get_or_insert_with(Instant::now);
                }
                pods.into_iter().for_each(|pod| self.put(pod, None));
                self.state = WatchState::Synced;
            }
            WatchEvent::Applied(pod) => self.put(pod, None),
            WatchEvent::Deleted(pod) => self.put(pod, Some(Instant::now())),
            WatchEvent::Disconnected => self.state = WatchState::Down,
            WatchEvent::Resumed => self.state = WatchState::Synced,
        }
        self.entries.retain(|(_, deleted)| deleted.is_none_or(|time| time.elapsed() < KEEP_DELETED));
    }

    fn put(&mut self, pod: Pod, deleted: Option<Instant>) {
        match self.entries.iter_mut().find(|(old, _)| old.uid == pod.uid) {
            Some(entry) => *entry = (pod, deleted),
            None => self.entries.push((pod, deleted)),
        }
    }

    pub fn is_synced(&self) -> bool {
        self.state == WatchState::Synced
    }

    /// Lists the pods, with those that were deleted a short while ago.
    pub fn all(&self) -> impl Iterator<Item = &Pod> {
        self.entries.iter().map(|(pod, _)| pod)
    }

    pub fn get(&self, uid: &str) -> Option<&Pod> {
        self.all().find(|pod| pod.uid == uid)
    }

    pub fn by_kubelet_uid(&self, uid: &str) -> Option<&Pod> {
        self.all().filter(|pod| pod.kubelet_uid == uid).last()
    }

    /// Names a pod for a message, by its namespace and name if they are known.
    pub fn describe(&self, kubelet_uid: &str) -> String {
        self.by_kubelet_uid(kubelet_uid).map_or(kubelet_uid.into(), Pod::key)
    }

    /// Lists the pods that the API server has, and that have not finished. `holders` says which still run.
    pub fn active(&self) -> impl Iterator<Item = &Pod> {
        self.entries.iter().filter(|(pod, deleted)| !pod.ended && deleted.is_none()).map(|(pod, _)| pod)
    }
}
