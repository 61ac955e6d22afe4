//! Keeps the little that linkmap needs to know of a pod.

use std::collections::BTreeSet;

use itertools::Itertools;
use linkmap::pick::share::pod::{ContainerRequest, most_units};
use litemap::LiteMap;

use crate::{
    annotations,
    objects::{
        ClaimReference, ContainerSpec, Metadata, PodObject, PodSpec, PodStatus, Quantity, Watched, field,
    },
    scheduling::Scheduling,
};

const STATIC_POD_UID: &str = "kubernetes.io/config.mirror";

/// The fields of a pod that linkmap uses. Its maps are sorted vectors, since the manager holds every pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub uid: String,
    /// The UID by which the kubelet knows the pod. A static pod's differs from its mirror's `uid`.
    pub kubelet_uid: String,
    pub namespace: String,
    pub name: String,
    pub version: String,
    /// The time of creation, in Unix seconds.
    pub created: u64,
    pub node: Option<String>,
    /// Names the node on which the scheduler has preempted pods for it.
    pub nominated_node: Option<String>,
    /// Is true while a scheduling gate keeps it from being bound.
    pub is_gated: bool,
    /// Is true once it is being deleted.
    pub is_terminating: bool,
    /// Is true once the kubelet has admitted or rejected it.
    pub started: bool,
    pub ended: bool,
    pub annotations: LiteMap<String, String>,
    /// Lists the containers that ask for an extended resource, in the order in which the kubelet serves them.
    pub containers: Vec<Container>,
    /// Lists its ResourceClaims, with those that Kubernetes has made for it.
    pub resource_claims: Box<[PodClaim]>,
    /// Is true if it could not be read, and may hold any device of its node. It then lists no containers.
    pub is_unreadable: bool,
    pub scheduling: Scheduling,
}

/// A container's requests for extended resources.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub name: String,
    /// Is true for an ordinary init container, whose devices later containers reuse.
    pub is_init: bool,
    pub requests: LiteMap<String, u32>,
}

/// Names one of a pod's ResourceClaims, and the containers that use it.
#[derive(Clone, Debug, PartialEq)]
pub struct PodClaim {
    pub name: String,
    /// Lists each container's name, with the one request that it uses, unless it uses all.
    containers: Vec<(String, Option<String>)>,
}

impl Pod {
    /// Lists the containers that get the devices of one request of a claim, which is given by its namespace and name.
    /// A pod that has the claim and no such container is listed once, with no name.
    pub fn containers_with(&self, claim: &str, request: &str) -> Vec<Option<&str>> {
        let is_meant = |used: &&PodClaim| claim.split_once('/') == Some((&self.namespace, &used.name));
        let claims = self.resource_claims.iter().filter(is_meant).collect_vec();
        let users = claims.iter().flat_map(|used| &used.containers);
        let names = users.filter(|(_, only)| only.as_deref().is_none_or(|only| only == request));
        names.map(|(name, _)| Some(name.as_str())).unique().pad_using(claims.len().min(1), |_| None).collect()
    }

    /// Lists each use of a claim as the container, the claim's namespace and name, and the request unless it uses all.
    /// A container's uses of one claim are in the order in which the kubelet applies them.
    pub fn claim_uses(&self) -> impl Iterator<Item = (&str, String, Option<&str>)> {
        self.resource_claims.iter().flat_map(|claim| {
            let key = format!("{}/{}", self.namespace, claim.name);
            claim
                .containers
                .iter()
                .map(move |(name, request)| (name.as_str(), key.clone(), request.as_deref()))
        })
    }

    /// Returns its namespace and name.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Says whether it is the mirror of a static pod.
    pub fn is_static(&self) -> bool {
        self.kubelet_uid != self.uid
    }

    /// Says whether it asks for an extended resource, or may do so.
    pub fn may_hold_devices(&self) -> bool {
        self.is_unreadable || !self.containers.is_empty()
    }

    pub fn resources(&self) -> BTreeSet<&str> {
        self.containers.iter().flat_map(|container| container.requests.keys()).map(String::as_str).collect()
    }

    /// Lists the containers that ask for `resource`, each with how many units.
    pub fn requests_for(&self, resource: &str) -> impl Iterator<Item = (&Container, u32)> {
        self.containers
            .iter()
            .filter_map(move |container| Some((container, *container.requests.get(resource)?)))
    }

    /// Returns the most units that it holds at one time, as Kubernetes counts them.
    pub fn units_of(&self, resource: &str) -> u32 {
        most_units(self.container_requests(resource))
    }

    /// Lists what the containers ask for of `resource`, in the order in which the kubelet serves them.
    pub fn container_requests(&self, resource: &str) -> impl Iterator<Item = ContainerRequest> {
        self.requests_for(resource)
            .map(|(container, units)| ContainerRequest { units, is_init: container.is_init })
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(|value| value.trim())
    }

    /// Returns the time at which the manager reserved cards for the pod.
    pub fn assume_time(&self) -> Option<&str> {
        self.annotation(&annotations::key(annotations::LINKMAP, annotations::ASSUME_TIME))
    }

    /// Sets annotations, and removes those without a value, as a merge patch would.
    pub fn annotate(&mut self, changes: impl IntoIterator<Item = (String, Option<String>)>) {
        for (key, value) in changes {
            match value {
                Some(value) => self.annotations.insert(key, value),
                None => self.annotations.remove(&key),
            };
        }
    }

    pub fn annotated_cards(&self, prefix: &str) -> Vec<&str> {
        let list = self.annotation(&annotations::key(prefix, annotations::CARDS)).unwrap_or_default();
        list.split(',').map(str::trim).filter(|card| !card.is_empty()).collect()
    }

    /// Returns those of the annotated cards that are for `resource`. Two resources may use the same card ids,
    /// so a list is split in the order of their names, if it has that shape. `offered` gives each resource of
    /// the prefix, and whether it is a memory share.
    pub fn annotated_cards_of<'a>(
        &self,
        prefix: &str,
        resource: &str,
        offered: impl Iterator<Item = (&'a str, bool)>,
        is_card: impl Fn(&str) -> bool,
    ) -> Vec<&str> {
        let mut cards = self.annotated_cards(prefix);
        let mut part = 0..0;
        let mut total = 0;
        for (name, is_memory) in offered.sorted() {
            let count = self.units_of(name).min(if is_memory { 1 } else { u32::MAX }) as usize;
            if name == resource {
                part = total..total + count;
            }
            total += count;
        }
        if cards.len() == total && cards[part.clone()].iter().all(|card| is_card(card)) {
            return cards[part].to_vec();
        }
        cards.retain(|card| is_card(card));
        // However long the list, a pod cannot hold more cards than it has units.
        cards.truncate(self.units_of(resource) as usize);
        cards
    }

    pub fn requires_links(&self) -> Result<bool, String> {
        match self.annotation(annotations::LINKS).map(str::to_ascii_lowercase).as_deref() {
            Some("require") => Ok(true),
            Some("prefer") | None => Ok(false),
            Some(other) => Err(format!("{} must be require or prefer, not {other:.40?}", annotations::LINKS)),
        }
    }
}

impl From<PodObject> for Pod {
    fn from(PodObject { metadata, spec, status }: PodObject) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let created = metadata.created();
        let uid = metadata.uid.unwrap_or_default();
        let mut annotations = metadata.annotations.unwrap_or_default();
        let kubelet_uid = annotations.remove(STATIC_POD_UID).unwrap_or_else(|| uid.clone());
        annotations.retain(|key, _| annotations::is_relevant(key));

        let containers = spec.all_containers().map(|(container, is_init)| Container::new(container, is_init));
        let mut containers = containers.filter(|container| !container.requests.is_empty()).collect_vec();
        containers.shrink_to_fit();
        let claims = spec.resource_claims.iter().chain(&status.resource_claim_statuses).flatten();
        let claims = claims.chain(&status.extended_resource_claim_status);
        let resource_claims = claims.filter_map(|claim| PodClaim::new(claim, &spec)).collect();
        let phase = status.phase.as_deref().unwrap_or("Pending");
        Self {
            uid,
            kubelet_uid,
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            created,
            scheduling: Scheduling::new(&spec, metadata.labels.unwrap_or_default()),
            is_gated: spec.scheduling_gates.is_some_and(|gates| !gates.is_empty()),
            is_terminating: metadata.deletion_timestamp.is_some(),
            nominated_node: status.nominated_node_name.filter(|node| !node.is_empty()),
            node: spec.node_name.filter(|node| !node.is_empty()),
            started: status.start_time.is_some() || phase != "Pending",
            ended: ["Succeeded", "Failed"].contains(&phase),
            annotations: annotations.into_iter().collect(),
            containers,
            resource_claims,
            is_unreadable: false,
        }
    }
}

impl Watched for Pod {
    type Object = PodObject;

    fn salvage(json: &str) -> Self {
        let lists = ["initContainers", "containers"].map(|key| field(json, &["spec", key]));
        let has_all_containers = lists.iter().all(Option::is_some);
        let [init_containers, containers] = lists.map(Option::flatten);
        let node_name = field(json, &["spec", "nodeName"]);
        let spec = Some(PodSpec { node_name, init_containers, containers, ..PodSpec::default() });
        let [phase, start_time] = ["phase", "startTime"].map(|key| field(json, &["status", key]));
        let status = Some(PodStatus { phase, start_time, ..PodStatus::default() });
        let pod = Self::from(PodObject { metadata: Metadata::salvage(json), spec, status });
        let is_unreadable = !has_all_containers || !pod.containers.is_empty();
        Self { is_unreadable, containers: Vec::new(), ..pod }
    }
}

impl PodClaim {
    fn new(claim: &ClaimReference, spec: &PodSpec) -> Option<Self> {
        let named = spec.all_containers().flat_map(|(container, _)| {
            let uses = container.resources.iter().flat_map(|resources| resources.claims.iter().flatten());
            uses.filter(|used| used.name == claim.name).map(|used| (&container.name, &used.request))
        });
        let mappings = claim.request_mappings.iter().flatten();
        let mapped = mappings.map(|mapping| (&mapping.container_name, &mapping.request_name));
        let user = |(name, request): (&Option<String>, &Option<String>)| {
            Some((name.clone()?, request.clone().filter(|request| !request.is_empty())))
        };
        let name = claim.resource_claim_name.clone()?;
        Some(Self { name, containers: named.chain(mapped).filter_map(user).collect() })
    }
}

impl Container {
    fn new(container: &ContainerSpec, is_init: bool) -> Self {
        let mut requests = container.requests();
        requests.retain(|name, quantity| name.contains('/') && quantity.0 > 0);
        let units = |(name, quantity): (&str, Quantity)| {
            (name.to_owned(), quantity.units().try_into().unwrap_or(u32::MAX))
        };
        let name = container.name.clone().unwrap_or_default();
        Self { name, is_init, requests: requests.into_iter().map(units).collect() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_sized_as_kubernetes_sizes_it() {
        let container =
            |units: &str| json!({"name": "c", "resources": {"limits": {"a/b": units, "cpu": "1"}}});
        let mut sidecar = container("2");
        sidecar["restartPolicy"] = "Always".into();
        let size = |init, main| {
            let pod = json!({"spec": {"initContainers": init, "containers": main}});
            Pod::from(serde_json::from_value::<PodObject>(pod).unwrap()).units_of("a/b")
        };
        assert_eq!(size(json!([]), json!([container("1k"), container("0"), container("2")])), 1002);
        assert_eq!(size(json!([container("5")]), json!([container("1"), container("2")])), 5);
        assert_eq!(size(json!([sidecar, container("5")]), json!([container("1")])), 7);
        assert_eq!(size(json!([container("5"), sidecar]), json!([container("4")])), 6);
    }
}
