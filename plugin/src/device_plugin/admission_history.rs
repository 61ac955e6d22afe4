//! Works out which pod the kubelet is admitting. It does not say, but it admits one at a time, and
//! lists that pod in PodResources while those queued behind it are not listed yet. No I/O.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use linkmap_k8s::pod::Pod;

use crate::kubelet::proto::pod_resources::PodResources;

/// Records what the kubelet's calls so far have shown.
#[derive(Default)]
pub struct AdmissionHistory {
    /// Maps a pod's UID and a resource to how many containers have been served, and with which ids.
    served: HashMap<(String, String), (usize, Vec<String>)>,
    /// Lists the pods whose admission is over, since a later call was another pod's.
    finished: HashSet<String>,
    /// The UID of the pod that the last call was for.
    pub current: Option<String>,
}

/// Points at one container of a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ContainerRef<'a> {
    pub pod: &'a Pod,
    /// Its position among those of the pod's containers that ask for the resource.
    pub index: usize,
}

impl AdmissionHistory {
    /// Notes that this pod is being admitted, and so that the one before it no longer is.
    pub fn set_current(&mut self, uid: &str) {
        self.finished.extend(self.current.replace(uid.to_owned()).filter(|last| last != uid));
    }

    /// Notes that a container got these ids.
    pub fn record(&mut self, ContainerRef { pod, index }: ContainerRef, resource: &str, ids: &[String]) {
        let (served, ids_given) = self.served.entry((pod.uid.clone(), resource.to_owned())).or_default();
        *served = index + 1;
        ids_given.extend_from_slice(ids);
    }

    /// Returns the ids that the pod's containers have got so far.
    pub fn ids_given(&self, pod: &Pod, resource: &str) -> &[String] {
        self.served.get(&(pod.uid.clone(), resource.to_owned())).map_or(&[], |(_, ids)| ids)
    }

    pub fn forget_resource(&mut self, resource: &str) {
        self.served.retain(|(_, served), _| served != resource);
        (self.finished, self.current) = Default::default();
    }

    pub fn forget_pods(&mut self, is_known: impl Fn(&str) -> bool) {
        self.served.retain(|(uid, _), _| is_known(uid));
        self.finished.retain(|uid| is_known(uid));
    }

    /// Returns the containers of listed pods that a call for `size` could be for. `pods` are in the order first seen.
    pub fn candidates<'a>(
        &self,
        pods: &[&'a Pod],
        listed: &[PodResources],
        resource: &str,
        size: u32,
    ) -> Vec<ContainerRef<'a>> {
        let candidate = |entry: &PodResources| {
            let same_name: Vec<_> = pods.iter().filter(|pod| is_named(pod, entry)).collect();
            let over = same_name.iter().rposition(|pod| pod.started || self.finished.contains(&pod.uid));
            let holds = |name: &str| {
                let containers = entry.containers.iter().filter(|listed| listed.name == name);
                containers.flat_map(|listed| &listed.devices).any(|device| device.resource_name == resource)
            };
            same_name[over.map_or(0, |at| at + 1)..].iter().find_map(|pod| {
                // The list also covers containers that were served before this process started.
                let held = pod.requests_for(resource).positions(|(container, _)| holds(&container.name));
                self.next(pod, resource, held.max().map_or(0, |at| at + 1), size)
            })
        };
        listed.iter().filter_map(candidate).collect()
    }

    /// Returns the pod's next container, if `ids` are among those that an init container of the pod had.
    /// The kubelet passes such ids on without asking for a preference.
    pub fn reusing<'a>(
        &self,
        pod: &'a Pod,
        resource: &str,
        ids: &[String],
        size: u32,
    ) -> Option<ContainerRef<'a>> {
        let ids_given = self.ids_given(pod, resource);
        let has_init = pod.requests_for(resource).any(|(container, _)| container.is_init);
        self.next(pod, resource, 0, size)
            .filter(|_| has_init && !ids.is_empty() && ids.iter().all(|id| ids_given.contains(id)))
    }

    /// Returns the pod's first unserved container from `from` on, if that asks for `size`.
    fn next<'a>(&self, pod: &'a Pod, resource: &str, from: usize, size: u32) -> Option<ContainerRef<'a>> {
        let served =
            self.served.get(&(pod.uid.clone(), resource.to_owned())).map_or(0, |(served, _)| *served);
        let index = served.max(from);
        let (_, asked) = pod.requests_for(resource).nth(index)?;
        (asked == size).then_some(ContainerRef { pod, index })
    }
}

/// Says whether the kubelet's entry is about a pod of this name. It gives no UID.
pub fn is_named(pod: &Pod, entry: &PodResources) -> bool {
    pod.name == entry.name && pod.namespace == entry.namespace
}

#[cfg(test)]
mod tests {
    use linkmap_k8s::pod::Container;

    use super::*;
    use crate::kubelet::proto::pod_resources::{ContainerDevices, ContainerResources};

    const GPU: &str = "a.b/gpu";

    /// Makes a pod that is named by the UID's first letter. A negative size is an init container's.
    fn pod(uid: &str, sizes: &[i32]) -> Pod {
        let container = |(at, size): (usize, &i32)| Container {
            name: at.to_string(),
            is_init: *size < 0,
            requests: [(GPU.into(), size.unsigned_abs())].into_iter().collect(),
        };
        Pod {
            uid: uid.into(),
            name: uid[..1].into(),
            containers: sizes.iter().enumerate().map(container).collect(),
            ..Pod::default()
        }
    }

    fn listed(name: &str, device: &[&str]) -> PodResources {
        let container = |name: &&str| ContainerResources {
            name: name.to_string(),
            devices: vec![ContainerDevices { resource_name: GPU.into(), device_ids: vec![] }],
        };
        PodResources {
            name: name.into(),
            namespace: String::new(),
            containers: device.iter().map(container).collect(),
        }
    }

    fn found(history: &AdmissionHistory, pods: &[&Pod], listed: &[PodResources], size: u32) -> Vec<String> {
        history
            .candidates(pods, listed, GPU, size)
            .into_iter()
            .map(|ContainerRef { pod, index }| format!("{}:{index}", pod.uid))
            .collect()
    }

    #[test]
    fn it_is_the_listed_pod_that_is_next_served_with_that_size() {
        let (a, b, queued) = (pod("a", &[1]), pod("b", &[2, 1]), pod("c", &[1]));
        let pods = [&queued, &a, &b];
        let history = AdmissionHistory::default();
        assert_eq!(found(&history, &pods, &[listed("a", &[]), listed("b", &[])], 1), ["a:0"]);
        assert_eq!(found(&history, &pods, &[listed("a", &["0"]), listed("b", &["0"])], 1), ["b:1"]);
        assert_eq!(found(&history, &pods, &[listed("a", &[]), listed("c", &[])], 1), ["a:0", "c:0"]);
    }

    #[test]
    fn rejected_settled_and_init_only_pods_do_not_spoil_it() {
        let (init_only, failed_midway, new) = (pod("a", &[-1]), pod("b", &[1, 1]), pod("d", &[1]));
        let rejected = Pod { started: true, ..pod("c", &[1]) };
        let mut history = AdmissionHistory::default();
        for served in [&failed_midway, &init_only] {
            history.set_current(&served.uid);
            history.record(ContainerRef { pod: served, index: 0 }, GPU, &[]);
        }
        let all = ["a", "b", "c", "d"].map(|name| listed(name, &[]));
        assert_eq!(found(&history, &[&init_only, &failed_midway, &rejected, &new], &all, 1), ["d:0"]);
    }

    #[test]
    fn of_pods_with_one_name_it_is_the_oldest_after_the_last_admitted() {
        let pods =
            [&pod("a0", &[1]), &Pod { started: true, ..pod("a1", &[1]) }, &pod("a2", &[1]), &pod("a3", &[1])];
        assert_eq!(found(&AdmissionHistory::default(), &pods, &[listed("a", &[])], 1), ["a2:0"]);
    }

    #[test]
    fn reused_ids_belong_to_the_same_pod_only_if_it_had_them() {
        let pod = pod("a", &[-2, 1]);
        let mut history = AdmissionHistory::default();
        history.record(ContainerRef { pod: &pod, index: 0 }, GPU, &["x".into(), "y".into()]);
        assert_eq!(history.reusing(&pod, GPU, &["y".into()], 1), Some(ContainerRef { pod: &pod, index: 1 }));
        assert_eq!(history.reusing(&pod, GPU, &["z".into()], 1), None);
    }
}
