//! Keeps what linkmap needs to know of a ResourceClaim: which of a node's devices the scheduler has allocated to it.

use anyhow::Result;
use itertools::Itertools;
use kube::Client;
use serde::{Deserialize, Serialize};

use crate::{
    api::Api,
    objects::{Metadata, Quantities},
    resource_slice::{DRIVER, GROUP, MEMORY, UNHEALTHY},
};

/// A claim, with those of its devices that are linkmap's on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceClaim {
    pub uid: String,
    /// Its namespace and name.
    pub key: String,
    pub devices: Vec<AllocatedDevice>,
    /// Lists the UIDs of the pods that it is reserved for.
    #[serde(skip)]
    pub pods: Vec<String>,
    /// Lists the sets of devices, by name, that it takes only if links connect them.
    #[serde(skip)]
    pub linked_sets: Vec<Vec<String>>,
}

/// Says that one request of a claim has a device, or a share of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllocatedDevice {
    /// The name by which containers ask for the request, which is never that of a subrequest.
    pub request: String,
    /// The device's name in the ResourceSlice.
    pub name: String,
    pub share_id: Option<String>,
    pub memory_bytes: Option<u64>,
    /// Is true if the request only monitors the device, and so keeps nobody from it.
    pub has_admin_access: bool,
    pub tolerates_unhealthy: bool,
}

impl ResourceClaim {
    pub async fn get(client: &Client, namespace: &str, name: &str, node: &str) -> Result<Self> {
        Ok(Self::on_node(Api::resource_claims_in(client, namespace).get(name).await?, node))
    }

    fn on_node(ClaimObject { metadata, spec, status }: ClaimObject, node: &str) -> Self {
        let mut results = status.allocation.devices.results;
        results.retain(|result| result.driver == DRIVER && result.pool == node);
        let constraints = spec.devices.constraints.iter();
        let linked_sets = constraints.filter_map(|constraint| spec.devices.linked_set(constraint, &results));
        Self {
            uid: metadata.uid.unwrap_or_default(),
            key: metadata.namespace.into_iter().chain(metadata.name).join("/"),
            linked_sets: linked_sets.collect(),
            pods: status.reserved_for.into_iter().map(|consumer| consumer.uid).collect(),
            devices: results.into_iter().map(AllocatedDevice::from).collect(),
        }
    }
}

impl From<AllocationResult> for AllocatedDevice {
    fn from(result: AllocationResult) -> Self {
        let covers_unhealthy = |Toleration { key }: &Toleration| key.is_empty() || key == UNHEALTHY;
        Self {
            request: parent_of(&result.request).into(),
            name: result.device,
            share_id: result.share_id,
            memory_bytes: result.consumed_capacity.get(MEMORY).map(|bytes| bytes.units()),
            has_admin_access: result.admin_access,
            tolerates_unhealthy: result.tolerations.iter().any(covers_unhealthy),
        }
    }
}

/// Cuts the subrequest off a name such as `cards/best`.
fn parent_of(request: &str) -> &str {
    request.split_once('/').map_or(request, |(parent, _)| parent)
}

impl DeviceClaim {
    /// Returns the devices that a constraint covers, if they are one whole group and the claim would take no less.
    fn linked_set(&self, constraint: &Constraint, results: &[AllocationResult]) -> Option<Vec<String>> {
        let covered = results.iter().filter(|result| constraint.covers(&result.request)).collect_vec();
        let has_group = |name: &str| {
            self.constraints.iter().any(|other| other.group_size().is_some() && other.covers(name))
        };
        let is_preference = |result: &&AllocationResult| {
            let parent = parent_of(&result.request);
            let requests = self.requests.iter().filter(|request| request.name == parent);
            let mut choices = requests.flat_map(|request| &request.first_available);
            choices.any(|choice| !has_group(&format!("{parent}/{}", choice.name)))
        };
        (covered.len() == constraint.group_size()? && !covered.iter().any(is_preference))
            .then(|| covered.iter().map(|result| result.device.clone()).collect())
    }
}

impl Constraint {
    fn group_size(&self) -> Option<usize> {
        self.match_attribute.strip_prefix(DRIVER)?.strip_prefix('/')?.strip_prefix(GROUP)?.parse().ok()
    }

    fn covers(&self, request: &str) -> bool {
        self.requests.is_empty()
            || self.requests.iter().any(|name| name == request || name == parent_of(request))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimObject {
    metadata: Metadata,
    spec: ClaimSpec,
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimSpec {
    devices: DeviceClaim,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeviceClaim {
    requests: Vec<Request>,
    constraints: Vec<Constraint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    name: String,
    first_available: Vec<Request>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Constraint {
    requests: Vec<String>,
    match_attribute: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimStatus {
    allocation: Allocation,
    reserved_for: Vec<Consumer>,
}

#[derive(Default, Deserialize)]
struct Consumer {
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Allocation {
    devices: DeviceAllocation,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeviceAllocation {
    results: Vec<AllocationResult>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AllocationResult {
    request: String,
    driver: String,
    pool: String,
    device: String,
    #[serde(rename = "shareID")]
    share_id: Option<String>,
    consumed_capacity: Quantities,
    admin_access: bool,
    tolerations: Vec<Toleration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Toleration {
    key: String,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn linked_sets(request: &str, constraints: Value) -> Vec<Vec<String>> {
        let result = |device| json!({"request": request, "driver": DRIVER, "pool": "n", "device": device});
        let requests = json!([{"name": "cards", "firstAvailable": [{"name": "best"}, {"name": "any"}]}, {"name": "pair"}]);
        let object = json!({
            "spec": {"devices": {"requests": requests, "constraints": constraints}},
            "status": {"allocation": {"devices": {"results": [result("a"), result("b")]}}},
        });
        ResourceClaim::on_node(serde_json::from_value(object).unwrap(), "n").linked_sets
    }

    #[test]
    fn a_set_must_be_linked_only_if_it_is_a_whole_group_and_the_claim_has_no_fallback() {
        let on = |request: &str, attribute: &str| json!({"requests": [request], "matchAttribute": attribute});
        for (request, constraints, is_linked) in [
            ("pair", json!([{"matchAttribute": "linkmap/group2"}]), true),
            ("pair", json!([on("pair", "linkmap/group2")]), true),
            ("pair", json!([on("cards", "linkmap/group2")]), false),
            ("pair", json!([on("pair", "linkmap/group4")]), false),
            ("pair", json!([on("pair", "other.example/group2"), {"distinctAttribute": "linkmap/id"}]), false),
            ("cards/best", json!([on("cards/best", "linkmap/group2")]), false),
            ("cards/best", json!([on("cards", "linkmap/group2")]), true),
            (
                "cards/any",
                json!([on("cards/best", "linkmap/group4"), on("cards/any", "linkmap/group2")]),
                true,
            ),
        ] {
            let expected = Vec::from_iter(is_linked.then_some(["a", "b"]));
            assert_eq!(linked_sets(request, constraints.clone()), expected, "{request} {constraints}");
        }
    }
}
