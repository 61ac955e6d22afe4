//! Keeps what decides whether a pod may be preempted, and what its end would free.

use std::{borrow::Cow, collections::BTreeMap};

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::objects::{PodSpec, Quantities, Quantity};

/// Names the resource of which each pod takes one.
const PODS: &str = "pods";
/// The scheduler counts these kinds of volume against a node's limit, or lets only one pod use them.
const ATTACHED_VOLUMES: [&str; 10] = [
    "persistentVolumeClaim",
    "ephemeral",
    "awsElasticBlockStore",
    "azureDisk",
    "cinder",
    "gcePersistentDisk",
    "iscsi",
    "portworxVolume",
    "rbd",
    "vsphereVolume",
];
/// A pod can have a megabyte of labels. Those after this many are not kept.
const MAX_LABELS: usize = 100;

/// What the scheduler looks at in a pod, beside its devices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scheduling {
    pub priority: i32,
    /// The whole pod's requests, as the scheduler counts them.
    pub requests: Amounts,
    pub labels: Labels,
    /// Lists the selectors of its required anti-affinity.
    pub anti_affinity: Box<[LabelSelector]>,
    /// Is true if a host port, anti-affinity or a spread constraint can keep it off a node.
    pub is_constrained: bool,
    /// Is true if it has a resource claim or a volume that is attached, which another pod may be using up.
    pub has_claims: bool,
}

impl Scheduling {
    pub(crate) fn new(spec: &PodSpec, labels: BTreeMap<String, String>) -> Self {
        let anti = spec.affinity.iter().flat_map(|affinity| &affinity.pod_anti_affinity);
        let terms = anti.flat_map(|anti| &anti.required).flatten();
        let anti_affinity: Box<[_]> = terms.filter_map(|term| term.label_selector.clone()).collect();
        let mut ports = spec.all_containers().flat_map(|(container, _)| &container.ports).flatten();
        let mut spread = spec.topology_spread_constraints.iter().flatten();
        let mut volumes = spec.volumes.iter().flatten();
        Self {
            priority: spec.priority.unwrap_or(0),
            requests: requests(spec).into(),
            labels: labels.into(),
            is_constrained: !anti_affinity.is_empty()
                || ports.any(|port| port.host_port.is_some_and(|port| port > 0))
                || spread.any(|rule| rule.when_unsatisfiable.as_deref() != Some("ScheduleAnyway")),
            has_claims: spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty())
                || volumes.any(|volume| ATTACHED_VOLUMES.iter().any(|&kind| volume.contains_key(kind))),
            anti_affinity,
        }
    }

    /// Lists the resources of which the pod takes any.
    pub fn resources(&self) -> impl Iterator<Item = &str> {
        self.requests.resources().chain([PODS])
    }

    /// Returns how much of a resource the pod takes, in thousandths.
    pub fn request(&self, resource: &str) -> u64 {
        if resource == PODS { 1000 } else { self.requests.get(resource).unwrap_or(0) }
    }
}

/// Returns the most that the containers take at one time, or what the pod states for all, with its overhead.
fn requests(spec: &PodSpec) -> Quantities {
    let (mut running, mut most) = (Quantities::new(), Quantities::new());
    for (container, is_init) in spec.all_containers() {
        for (name, amount) in container.requests() {
            let running = running.entry(name.into()).or_default();
            let now = Quantity(running.0.saturating_add(amount.0));
            *running = if is_init { *running } else { now };
            most.entry(name.into()).and_modify(|most| most.0 = most.0.max(now.0)).or_insert(now);
        }
    }
    most.extend(spec.resources.iter().flat_map(|whole| whole.requests.clone()).flatten());
    for (name, amount) in spec.overhead.iter().flatten() {
        let most = most.entry(name.clone()).or_default();
        most.0 = most.0.saturating_add(amount.0);
    }
    most.retain(|_, amount| amount.0 > 0);
    most
}

/// Maps resources to thousandths. It is smaller than a map, since the manager has one for every pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Amounts(Box<[(Cow<'static, str>, u64)]>);

impl From<Quantities> for Amounts {
    fn from(quantities: Quantities) -> Self {
        let common = ["cpu", "memory", "ephemeral-storage", PODS];
        let entry = |(name, amount): (String, Quantity)| {
            let known = common.into_iter().find(|known| *known == name);
            (known.map_or(Cow::Owned(name), Cow::Borrowed), amount.0)
        };
        let mut entries = Vec::with_capacity(quantities.len());
        entries.extend(quantities.into_iter().map(entry));
        Self(entries.into())
    }
}

impl Amounts {
    pub fn get(&self, resource: &str) -> Option<u64> {
        self.0.iter().find(|(name, _)| name == resource).map(|&(_, amount)| amount)
    }

    /// Lists the resources whose amount is not 0.
    pub fn resources(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|(_, amount)| *amount > 0).map(|(name, _)| &**name)
    }
}

/// A pod's labels in one string, as in `app=web,tier=front`. Kubernetes allows neither sign in a label.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels(Box<str>);

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        let labels = labels.iter().take(MAX_LABELS).map(|(key, value)| format!("{key}={value}"));
        Self(labels.format(",").to_string().as_str().into())
    }
}

impl Labels {
    pub fn matches(&self, selector: &LabelSelector) -> bool {
        let get = |key: &str| self.0.split(',').find_map(|label| label.strip_prefix(key)?.strip_prefix('='));
        selector.match_labels.iter().flatten().all(|(key, value)| get(key) == Some(value))
            && selector.match_expressions.iter().flatten().all(|term| {
                let value = get(&term.key);
                let is_listed = term.values.iter().flatten().any(|listed| Some(listed.as_str()) == value);
                match term.operator.as_str() {
                    "In" => is_listed,
                    "NotIn" => !is_listed,
                    "Exists" => value.is_some(),
                    "DoesNotExist" => value.is_none(),
                    _ => false,
                }
            })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn read(spec: Value) -> Scheduling {
        Scheduling::new(&from_value(spec).unwrap(), BTreeMap::new())
    }

    #[test]
    fn requests_are_summed_as_the_scheduler_sums_them() {
        let container = |cpu: &str| json!({"resources": {"requests": {"cpu": cpu}, "limits": {"cpu": "64"}}});
        let mut sidecar = container("100m");
        sidecar["restartPolicy"] = "Always".into();
        let mut spec = json!({"initContainers": [sidecar, container("1")], "containers": [container("0.2"), container("0.3")]});
        assert_eq!(["cpu", "memory", PODS].map(|name| read(spec.clone()).request(name)), [1100, 0, 1000]);
        spec["overhead"] = json!({"cpu": "5m"});
        assert_eq!(read(spec.clone()).request("cpu"), 1105);
        spec["resources"] = json!({"requests": {"cpu": "2"}});
        assert_eq!(read(spec).request("cpu"), 2005);
    }

    #[test]
    fn only_what_can_keep_a_pod_off_a_node_constrains_it() {
        let anti = |kind: &str| json!({"affinity": {"podAntiAffinity": {kind: [{"labelSelector": {}}]}}});
        let spread = |when: &str| json!({"topologySpreadConstraints": [{"whenUnsatisfiable": when}]});
        for (hard, soft) in [
            (
                json!({"containers": [{"ports": [{"hostPort": 80}]}]}),
                json!({"containers": [{"ports": [{"containerPort": 80}]}]}),
            ),
            (
                anti("requiredDuringSchedulingIgnoredDuringExecution"),
                anti("preferredDuringSchedulingIgnoredDuringExecution"),
            ),
            (spread("DoNotSchedule"), spread("ScheduleAnyway")),
        ] {
            assert_eq!([hard, soft].map(|spec| read(spec).is_constrained), [true, false]);
        }
    }

    #[test]
    fn selectors_match_as_in_kubernetes() {
        let labels = Labels::from(from_value::<BTreeMap<_, _>>(json!({"app": "web", "apple": ""})).unwrap());
        let term = |key, operator, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        for (selector, matches) in [
            (json!({}), true),
            (json!({"matchLabels": {"app": "web", "apple": ""}}), true),
            (json!({"matchLabels": {"app": "we"}}), false),
            (term("app", "In", &["db", "web"]), true),
            (term("app", "NotIn", &["web"]), false),
            (term("tier", "NotIn", &["web"]), true),
            (term("ap", "Exists", &[]), false),
            (term("apple", "DoesNotExist", &[]), false),
        ] {
            assert_eq!(labels.matches(&from_value(selector.clone()).unwrap()), matches, "{selector}");
        }
    }
}
