//! Tells whether a holder's pod is still there, which the kubelet's checkpoint does not.

use std::collections::HashSet;

use linkmap::host::Host;
use walkdir::WalkDir;

use crate::{inventory::holders::HolderState, pods::Pods};

/// The deepest in use is `<controller>/kubelet.slice/kubelet-kubepods.slice/<QoS class>/<pod>`.
const MAX_DEPTH: usize = 6;
/// A static pod's UID is a hash of this length, and the others have dashes as well.
const SHORTEST_UID: usize = 32;

/// Holds the UIDs of the pods that have a cgroup, or nothing if the kubelet's cgroups cannot be seen.
pub type PodCgroups = Option<HashSet<String>>;

/// Finds the pods that have a cgroup.
///
/// The kubelet makes one before a pod's first container, and removes it after the last. It is named
/// `pod<UID>`, or under systemd `kubepods-<QoS class>-pod<UID>.slice`, with `_` for each dash.
pub fn pods_with_cgroups(host: &Host) -> PodCgroups {
    let (mut pods, mut walk) =
        (PodCgroups::None, WalkDir::new(host.path("sys/fs/cgroup")).max_depth(MAX_DEPTH).into_iter());
    while let Some(entry) = walk.next() {
        let Some(entry) = entry.ok().filter(|entry| entry.file_type().is_dir()) else { continue };
        let name = entry.file_name().to_str().unwrap_or_default().trim_end_matches(".slice");
        if name.ends_with("kubepods") {
            pods.get_or_insert_default();
        }
        let uid = name.rsplit_once("pod");
        let is_uid = |uid: &String| {
            uid.len() >= SHORTEST_UID && uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
        };
        if let Some(uid) = uid.map(|(_, uid)| uid.replace('_', "-")).filter(is_uid) {
            pods.get_or_insert_default().insert(uid);
            walk.skip_current_dir();
        }
    }
    pods
}

/// Names a pod for a warning, unless it is known to have ended.
pub fn describe_if_alive(uid: &str, pods: &Pods, with_cgroups: &PodCgroups) -> Option<String> {
    state_of(uid, pods, with_cgroups).may_be_alive().then(|| pods.describe(uid))
}

/// Says how a pod stands, by the watch or else by the cgroups. Either can lag behind a new pod.
pub fn state_of(uid: &str, pods: &Pods, with_cgroups: &PodCgroups) -> HolderState {
    let has_cgroup = with_cgroups.as_ref().is_some_and(|all| all.contains(uid));
    // A pod that was deleted by force leaves the watch before its containers have stopped.
    let may_run_on = has_cgroup && pods.all().any(|pod| pod.kubelet_uid == uid && !pod.ended);
    if pods.has_ended(uid) && !may_run_on {
        HolderState::Ended
    } else if pods.is_synced() && pods.is_alive(uid) || has_cgroup {
        HolderState::Running
    } else if pods.is_synced() || with_cgroups.is_some() {
        HolderState::Absent
    } else {
        HolderState::Unknown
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
        let cgroups = Some(["forced", "finished"].map(String::from).into());
        assert_eq!(state_of("forced", &pods, &cgroups), HolderState::Running);
        assert_eq!(state_of("finished", &pods, &cgroups), HolderState::Ended);
        assert_eq!(state_of("forced", &pods, &Some(HashSet::new())), HolderState::Ended);
    }

    #[test]
    fn pods_are_found_under_each_cgroup_driver() {
        let root = tempfile::tempdir().unwrap();
        let (host, uid) =
            (Host::new(root.path()).unwrap(), |n| format!("{n}0000000-aaaa-bbbb-cccc-0123456789ab"));
        assert_eq!(pods_with_cgroups(&host), None);
        std::fs::create_dir_all(host.path("sys/fs/cgroup/kubepods.slice")).unwrap();
        assert_eq!(pods_with_cgroups(&host), Some(HashSet::new()));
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
        assert_eq!(pods_with_cgroups(&host).unwrap().into_iter().sorted().collect_vec(), [1, 2, 3].map(uid));
    }
}
