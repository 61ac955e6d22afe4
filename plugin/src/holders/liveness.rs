//! Tells whether a pod is still there, which the kubelet's checkpoint does not. This is the only rule for that.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use linkmap::host::Host;
use linkmap_k8s::pod::Pod;
use walkdir::WalkDir;

use crate::{pods::Pods, prepare::is_uid};

/// The deepest in use is `<controller>/kubelet.slice/kubelet-kubepods.slice/<QoS class>/<pod>`.
const MAX_DEPTH: usize = 6;

/// Says whether a pod is still there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodState {
    Running,
    Unknown,
    /// There is no sign of the pod, but the signs can lag behind a new one. So nothing of its may be removed.
    Absent,
    Ended,
}

impl PodState {
    pub fn may_be_alive(self) -> bool {
        matches!(self, Self::Running | Self::Unknown)
    }
}

/// Joins the pod watch and the pods' cgroups.
#[derive(Clone, Default, PartialEq)]
pub struct Liveness {
    pub pods: Arc<Pods>,
    /// Lists the UIDs of the pods that have a cgroup, unless the cgroups cannot be seen or make no difference.
    pub cgroups: Option<HashSet<String>>,
}

impl Liveness {
    /// Says how the pod stands that the kubelet knows by this UID.
    pub fn of(&self, uid: &str) -> PodState {
        let has_cgroup = self.cgroups.as_ref().is_some_and(|all| all.contains(uid));
        let is_active = self.pods.active().any(|pod| pod.kubelet_uid == uid);
        let shown = || self.pods.all().filter(|pod| pod.kubelet_uid == uid);
        // A pod that was deleted by force leaves the watch before its containers have stopped.
        let may_run_on = has_cgroup && shown().any(|pod| !pod.ended);
        if shown().next().is_some() && !is_active && !may_run_on {
            PodState::Ended
        } else if self.pods.is_synced() && is_active || has_cgroup {
            PodState::Running
        } else if self.pods.is_synced() || self.cgroups.is_some() {
            PodState::Absent
        } else {
            PodState::Unknown
        }
    }

    /// Lists the pods that the watch has shown, and that may be alive.
    pub fn live_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.all().filter(|pod| self.of(&pod.kubelet_uid).may_be_alive())
    }
}

/// Finds the pods that have a cgroup. It remembers where the kubelet's cgroups are, since a node has many others.
///
/// The kubelet makes one before a pod's first container, and removes it after the last. It is named
/// `pod<UID>`, or under systemd `kubepods-<QoS class>-pod<UID>.slice`, with `_` for each dash.
#[derive(Clone, Default)]
pub struct CgroupReader {
    roots: Vec<PathBuf>,
}

impl CgroupReader {
    /// Returns the pods' UIDs, or nothing if the kubelet's cgroups cannot be seen.
    pub fn read(&mut self, host: &Host) -> Option<HashSet<String>> {
        let pods: HashSet<_> = self.find(host).into_iter().map(|(uid, _)| uid).collect();
        (!pods.is_empty() || !self.roots.is_empty()).then_some(pods)
    }

    /// Says whether the pod's cgroup has a process, by a file of cgroup v2 or of v1.
    pub fn has_processes(&mut self, host: &Host, pod: &str) -> bool {
        self.find(host).iter().filter(|(uid, _)| uid == pod).any(|(_, cgroup)| {
            let read = |name| std::fs::read_to_string(cgroup.join(name)).unwrap_or_default();
            read("cgroup.events").contains("populated 1")
                || read("pids.current").trim().parse().unwrap_or(0) > 0
        })
    }

    /// Lists each pod's cgroups by its UID.
    fn find(&mut self, host: &Host) -> Vec<(String, PathBuf)> {
        let mut pods = Vec::new();
        std::mem::take(&mut self.roots).iter().for_each(|root| self.walk(root, &mut pods));
        if pods.is_empty() {
            self.roots.clear();
            self.walk(&host.path("sys/fs/cgroup"), &mut pods);
        }
        pods
    }

    fn walk(&mut self, directory: &Path, pods: &mut Vec<(String, PathBuf)>) {
        let mut walk = WalkDir::new(directory).max_depth(MAX_DEPTH).into_iter();
        while let Some(entry) = walk.next() {
            let Some(entry) = entry.ok().filter(|entry| entry.file_type().is_dir()) else { continue };
            let name = entry.file_name().to_str().unwrap_or_default().trim_end_matches(".slice");
            if name.ends_with("kubepods") && !self.roots.iter().any(|root| entry.path().starts_with(root)) {
                self.roots.push(entry.path().into());
            }
            if let Some(uid) =
                name.rsplit_once("pod").map(|(_, uid)| uid.replace('_', "-")).filter(|uid| is_uid(uid))
            {
                pods.push((uid, entry.path().into()));
                walk.skip_current_dir();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use linkmap_k8s::{pod::Pod, watch::WatchEvent};

    use super::*;

    #[test]
    fn a_pod_that_was_deleted_by_force_runs_for_as_long_as_it_has_a_cgroup() {
        let mut pods = Pods::default();
        for (uid, ended) in [("forced", false), ("finished", true)] {
            pods.apply(WatchEvent::Deleted(Pod {
                uid: uid.into(),
                kubelet_uid: uid.into(),
                ended,
                ..Pod::default()
            }));
        }
        let mut liveness =
            Liveness { pods: pods.into(), cgroups: Some(["forced", "finished"].map(String::from).into()) };
        assert_eq!(liveness.of("forced"), PodState::Running);
        assert_eq!(liveness.of("finished"), PodState::Ended);
        liveness.cgroups = Some(HashSet::new());
        assert_eq!(liveness.of("forced"), PodState::Ended);
    }

    #[test]
    fn pods_are_found_under_each_cgroup_driver() {
        let root = tempfile::tempdir().unwrap();
        let (host, uid) =
            (Host::new(root.path()).unwrap(), |n| format!("{n}0000000-aaaa-bbbb-cccc-0123456789ab"));
        let mut reader = CgroupReader::default();
        assert_eq!(reader.read(&host), None);
        std::fs::create_dir_all(host.path("sys/fs/cgroup/kubepods.slice")).unwrap();
        assert_eq!(reader.read(&host), Some(HashSet::new()));
        for path in [
            format!("kubepods/pod{}/container", uid(1)),
            format!("memory/kubepods/burstable/pod{}", uid(2)),
            format!(
                "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{}.slice",
                uid(3).replace('-', "_")
            ),
            "system.slice/podman.service".into(),
        ] {
            std::fs::create_dir_all(host.path("sys/fs/cgroup").join(path)).unwrap();
        }
        let mut reader = CgroupReader::default();
        for _ in 0..2 {
            assert_eq!(reader.read(&host).unwrap().into_iter().sorted().collect_vec(), [1, 2, 3].map(uid));
        }
    }
}
