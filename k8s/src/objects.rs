//! Reads pods, nodes and disruption budgets with only the fields that linkmap uses.
//!
//! The others may hold what no Rust type for them takes, such as a time in the year 9999. The code that reads
//! whole objects is also large, and most of the plugin's binary is resident.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::{api::resource, apis::meta::v1::LabelSelector};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::value::RawValue;

/// Is implemented by what linkmap keeps of a watched object.
pub trait Watched: From<Self::Object> {
    /// Names the type that holds the object as the API server sends it.
    type Object: DeserializeOwned;

    /// Makes a stand-in for an object that cannot be read, from those of its fields that can.
    fn salvage(json: &str) -> Self;
}

/// Reads the value at `path`, whatever the rest of the object holds. A missing one is read as `null`.
pub fn field<T: DeserializeOwned>(json: &str, path: &[&str]) -> Option<T> {
    let Some((key, rest)) = path.split_first() else { return serde_json::from_str(json).ok() };
    let fields: Option<BTreeMap<String, &RawValue>> = serde_json::from_str(json).ok()?;
    field(fields.and_then(|fields| fields.get(*key).copied()).map_or("null", RawValue::get), rest)
}

/// An amount of a resource, in thousandths.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "resource::Quantity")]
pub struct Quantity(pub u64);

impl TryFrom<resource::Quantity> for Quantity {
    type Error = String;

    fn try_from(resource::Quantity(text): resource::Quantity) -> Result<Self, String> {
        linkmap::model::quantity::thousandths(&text)
            .map(Self)
            .ok_or_else(|| format!("{text:.40?} is no quantity"))
    }
}

impl Quantity {
    /// Rounds it up to whole units.
    pub fn units(self) -> u64 {
        self.0.div_ceil(1000)
    }
}

/// Maps resource names to amounts.
pub type Quantities = BTreeMap<String, Quantity>;

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub name: Option<String>,
    pub namespace: Option<String>,
    pub uid: Option<String>,
    pub resource_version: Option<String>,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<IgnoredAny>,
    pub labels: Option<BTreeMap<String, String>>,
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Metadata {
    /// Reads the metadata of an object that cannot be read whole.
    pub fn salvage(json: &str) -> Self {
        let text = |key| field(json, &["metadata", key]);
        Self {
            name: text("name"),
            namespace: text("namespace"),
            uid: text("uid"),
            resource_version: text("resourceVersion"),
            annotations: field(json, &["metadata", "annotations"]),
            ..Self::default()
        }
    }

    /// Returns the time of creation, in Unix seconds.
    pub fn created(&self) -> u64 {
        let time = self.creation_timestamp.as_deref().and_then(|text| humantime::parse_rfc3339(text).ok());
        time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok()).map_or(0, |age| age.as_secs())
    }
}

/// A pod as the API server sends it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    pub metadata: Metadata,
    pub spec: Option<PodSpec>,
    pub status: Option<PodStatus>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub init_containers: Option<Vec<ContainerSpec>>,
    pub containers: Option<Vec<ContainerSpec>>,
    pub resources: Option<ResourceRequirements>,
    pub overhead: Option<Quantities>,
    pub priority: Option<i32>,
    pub scheduling_gates: Option<Vec<IgnoredAny>>,
    pub affinity: Option<Affinity>,
    pub topology_spread_constraints: Option<Vec<SpreadConstraint>>,
    /// The keys of each volume, one of which names its kind.
    pub volumes: Option<Vec<BTreeMap<String, IgnoredAny>>>,
    pub resource_claims: Option<Vec<ClaimReference>>,
}

impl PodSpec {
    /// Lists the containers in the order in which the kubelet serves them, each with whether it is an ordinary
    /// init container, which ends before the next starts.
    pub fn all_containers(&self) -> impl Iterator<Item = (&ContainerSpec, bool)> {
        let init = self.init_containers.iter().flatten();
        let init = init.map(|container| (container, container.restart_policy.as_deref() != Some("Always")));
        init.chain(self.containers.iter().flatten().map(|container| (container, false)))
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerSpec {
    pub name: Option<String>,
    pub restart_policy: Option<String>,
    pub resources: Option<ResourceRequirements>,
    pub ports: Option<Vec<Port>>,
}

impl ContainerSpec {
    /// Returns its requests. A limit stands in for one that is missing.
    pub fn requests(&self) -> BTreeMap<&str, Quantity> {
        let all =
            self.resources.iter().flat_map(|resources| resources.limits.iter().chain(&resources.requests));
        all.flatten().map(|(name, amount)| (name.as_str(), *amount)).collect()
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub host_port: Option<i32>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Affinity {
    pub pod_anti_affinity: Option<PodAntiAffinity>,
}

#[derive(Debug, Deserialize)]
pub struct PodAntiAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Option<Vec<AffinityTerm>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AffinityTerm {
    pub label_selector: Option<LabelSelector>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SpreadConstraint {
    pub when_unsatisfiable: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
pub struct ResourceRequirements {
    pub requests: Option<Quantities>,
    pub limits: Option<Quantities>,
    pub claims: Option<Vec<ContainerClaim>>,
}

/// Says that a container uses one of its pod's claims, or one request of it.
#[derive(Debug, Deserialize)]
pub struct ContainerClaim {
    pub name: Option<String>,
    pub request: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Option<String>,
    pub start_time: Option<String>,
    pub nominated_node_name: Option<String>,
    #[serde(rename = "podIP")]
    pub pod_ip: Option<String>,
    #[serde(rename = "podIPs")]
    pub pod_ips: Option<Vec<PodIp>>,
    pub resource_claim_statuses: Option<Vec<ClaimReference>>,
    pub extended_resource_claim_status: Option<ClaimReference>,
}

/// Names a ResourceClaim. In a pod's spec it has no name if it is made from a template.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimReference {
    /// The name by which the pod's containers ask for it.
    pub name: Option<String>,
    pub resource_claim_name: Option<String>,
    /// Lists its users, if Kubernetes has made it for the pod's extended resources.
    pub request_mappings: Option<Vec<RequestMapping>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestMapping {
    pub container_name: Option<String>,
    pub request_name: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct PodIp {
    pub ip: Option<String>,
}

/// A node as the API server sends it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    pub metadata: Metadata,
    pub status: Option<NodeStatus>,
}

#[derive(Debug, Default, Deserialize)]
pub struct NodeStatus {
    pub capacity: Option<Quantities>,
    pub allocatable: Option<Quantities>,
    pub conditions: Option<Vec<Condition>>,
}

#[derive(Debug, Deserialize)]
pub struct Condition {
    pub r#type: Option<String>,
    pub status: Option<String>,
}

/// A PodDisruptionBudget as the API server sends it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct BudgetObject {
    pub metadata: Metadata,
    pub spec: Option<BudgetSpec>,
    pub status: Option<BudgetStatus>,
}

#[derive(Debug, Deserialize)]
pub struct BudgetSpec {
    pub selector: Option<LabelSelector>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetStatus {
    pub disruptions_allowed: Option<i32>,
    pub disrupted_pods: Option<BTreeMap<String, IgnoredAny>>,
}
