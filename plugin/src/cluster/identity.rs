//! Which pod the kubelet is admitting. It does not say, but it admits one at a time, and lists
//! that pod in PodResources while those queued behind it are not listed yet. No I/O.

use std::collections::{HashMap, HashSet};

use linkmap_k8s::pod::Pod;

use crate::kubelet::pod_resources::ListedPod;

/// What the calls so far have shown.
#[derive(Debug, Default)]
pub struct Books {
    /// By pod UID and resource: how many containers have been served, and with which ids.
    served: HashMap<(String, String), (usize, Vec<String>)>,
    /// Pods whose admission is over, since a later call was another pod's.
    settled: HashSet<String>,
    pub current: Option<String>,
}

/// A pod, and the position of a container among those of it that ask for the resource.
pub type Turn<'a> = (&'a Pod, usize);

impl Books {
    pub fn attribute(&mut self, uid: &str) {
        self.settled.extend(self.current.replace(uid.to_owned()).filter(|last| last != uid));
    }

    pub fn record(&mut self, (pod, container): Turn, resource: &str, ids: &[String]) {
        let (served, given) = self.served.entry((pod.uid.clone(), resource.to_owned())).or_default();
        *served = container + 1;
        given.extend_from_slice(ids);
    }

    pub fn given(&self, pod: &Pod, resource: &str) -> &[String] {
        self.served.get(&(pod.uid.clone(), resource.to_owned())).map_or(&[], |(_, ids)| ids)
    }

    pub fn forget_resource(&mut self, resource: &str) {
        self.served.retain(|(_, served), _| served != resource);
        (self.settled, self.current) = Default::default();
    }

    pub fn forget_pods(&mut self, is_known: impl Fn(&str) -> bool) {
        self.served.retain(|(uid, _), _| is_known(uid));
        self.settled.retain(|uid| is_known(uid));
    }

    /// The listed pods whose turn it could be. `pods` are in the order first seen.
    pub fn candidates<'a>(
        &self,
        pods: &[&'a Pod],
        listed: &[ListedPod],
        resource: &str,
        size: u32,
    ) -> Vec<Turn<'a>> {
        let candidate = |entry: &ListedPod| {
            let namesakes: Vec<_> = pods.iter().filter(|pod| is_named(pod, entry)).collect();
            let over = namesakes.iter().rposition(|pod| pod.started || self.settled.contains(&pod.uid));
            namesakes[over.map_or(0, |at| at + 1)..].iter().find_map(|pod| {
                let holds = |name: &str| {
                    let mut holdings = entry
                        .containers
                        .iter()
                        .filter(|listed| listed.name == name)
                        .flat_map(|listed| &listed.devices);
                    holdings.any(|holding| holding.resource == resource)
                };
                // The list also covers containers that were served before this process started.
                let held = pod
                    .requests_for(resource)
                    .enumerate()
                    .filter(|(_, (container, _))| holds(&container.name))
                    .last();
                self.next(pod, resource, held.map_or(0, |(at, _)| at + 1), size)
            })
        };
        listed.iter().filter_map(candidate).collect()
    }

    /// Ids that an init container had are passed on without a word, so they name the pod.
    pub fn reusing<'a>(&self, pod: &'a Pod, resource: &str, ids: &[String], size: u32) -> Option<Turn<'a>> {
        let given = self.given(pod, resource);
        let has_init = pod.requests_for(resource).any(|(container, _)| container.is_init);
        self.next(pod, resource, 0, size)
            .filter(|_| has_init && !ids.is_empty() && ids.iter().all(|id| given.contains(id)))
    }

    /// The pod's first unserved container from `from` on, if that asks for `size`.
    fn next<'a>(&self, pod: &'a Pod, resource: &str, from: usize, size: u32) -> Option<Turn<'a>> {
        let served =
            self.served.get(&(pod.uid.clone(), resource.to_owned())).map_or(0, |(served, _)| *served);
        let at = served.max(from);
        pod.requests_for(resource).nth(at).filter(|(_, asked)| *asked == size).map(|_| (pod, at))
    }
}

pub fn is_named(pod: &Pod, entry: &ListedPod) -> bool {
    pod.name == entry.name && pod.namespace == entry.namespace
}

#[cfg(test)]
mod tests {
    use linkmap_k8s::pod::Container;

    use super::*;
    use crate::kubelet::pod_resources::{Holding, ListedContainer};

    const GPU: &str = "a.b/gpu";

    /// Named by the UID's first letter. A negative size is an init container's.
    fn pod(uid: &str, sizes: &[i32]) -> Pod {
        let container = |(at, size): (usize, &i32)| Container {
            name: at.to_string(),
            is_init: *size < 0,
            requests: [(GPU.into(), size.unsigned_abs())].into(),
        };
        Pod {
            uid: uid.into(),
            name: uid[..1].into(),
            containers: sizes.iter().enumerate().map(container).collect(),
            ..Pod::default()
        }
    }

    fn listed(name: &str, holding: &[&str]) -> ListedPod {
        let container = |name: &&str| ListedContainer {
            name: name.to_string(),
            devices: vec![Holding { resource: GPU.into(), ids: vec![] }],
        };
        ListedPod {
            name: name.into(),
            namespace: String::new(),
            containers: holding.iter().map(container).collect(),
        }
    }

    fn found(books: &Books, pods: &[&Pod], listed: &[ListedPod], size: u32) -> Vec<String> {
        books
            .candidates(pods, listed, GPU, size)
            .into_iter()
            .map(|(pod, at)| format!("{}:{at}", pod.uid))
            .collect()
    }

    #[test]
    fn it_is_the_listed_pod_that_is_next_served_with_that_size() {
        let (a, b, queued) = (pod("a", &[1]), pod("b", &[2, 1]), pod("c", &[1]));
        let (pods, books) = ([&queued, &a, &b], Books::default());
        assert_eq!(found(&books, &pods, &[listed("a", &[]), listed("b", &[])], 1), ["a:0"]);
        assert_eq!(found(&books, &pods, &[listed("a", &["0"]), listed("b", &["0"])], 1), ["b:1"]);
        assert_eq!(found(&books, &pods, &[listed("a", &[]), listed("c", &[])], 1), ["a:0", "c:0"]);
    }

    #[test]
    fn rejected_settled_and_init_only_pods_do_not_spoil_it() {
        let (init_only, failed_midway, new) = (pod("a", &[-1]), pod("b", &[1, 1]), pod("d", &[1]));
        let rejected = Pod { started: true, ..pod("c", &[1]) };
        let mut books = Books::default();
        for served in [&failed_midway, &init_only] {
            books.attribute(&served.uid);
            books.record((served, 0), GPU, &[]);
        }
        let all = ["a", "b", "c", "d"].map(|name| listed(name, &[]));
        assert_eq!(found(&books, &[&init_only, &failed_midway, &rejected, &new], &all, 1), ["d:0"]);
    }

    #[test]
    fn of_pods_with_one_name_it_is_the_oldest_after_the_last_admitted() {
        let pods =
            [&pod("a0", &[1]), &Pod { started: true, ..pod("a1", &[1]) }, &pod("a2", &[1]), &pod("a3", &[1])];
        assert_eq!(found(&Books::default(), &pods, &[listed("a", &[])], 1), ["a2:0"]);
    }

    #[test]
    fn reused_ids_belong_to_the_same_pod_only_if_it_had_them() {
        let (pod, mut books) = (pod("a", &[-2, 1]), Books::default());
        books.record((&pod, 0), GPU, &["x".into(), "y".into()]);
        assert_eq!(books.reusing(&pod, GPU, &["y".into()], 1), Some((&pod, 1)));
        assert_eq!(books.reusing(&pod, GPU, &["z".into()], 1), None);
    }
}
