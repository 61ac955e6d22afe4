//! Reads pods and nodes with only the fields that linkmap uses.
//!
//! The code that reads whole ones is large, and most of the plugin's binary is resident.

use std::{borrow::Cow, collections::BTreeMap};

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, apimachinery::pkg::api::resource::Quantity};
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

/// Maps resource names to amounts.
pub type Quantities = BTreeMap<String, Quantity>;

/// Holds a pod as the API server sends it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    pub metadata: ObjectMeta,
    pub spec: Option<PodSpec>,
    pub status: Option<PodStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub init_containers: Option<Vec<ContainerSpec>>,
    pub containers: Option<Vec<ContainerSpec>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerSpec {
    pub name: Option<String>,
    pub restart_policy: Option<String>,
    pub resources: Option<ResourceRequirements>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ResourceRequirements {
    pub requests: Option<Quantities>,
    pub limits: Option<Quantities>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Option<String>,
    pub start_time: Option<String>,
}

/// Holds a node as the API server sends it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    pub metadata: ObjectMeta,
    pub status: Option<NodeStatus>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct NodeStatus {
    pub capacity: Option<Quantities>,
}

/// Tells kube where the objects of a kind in the core API are.
macro_rules! core_resource {
    ($object:ty, $kind:literal, $plural:literal, $scope:ty) => {
        impl Resource for $object {
            type DynamicType = ();
            type Scope = $scope;

            fn kind(_: &()) -> Cow<'_, str> {
                $kind.into()
            }

            fn group(_: &()) -> Cow<'_, str> {
                "".into()
            }

            fn version(_: &()) -> Cow<'_, str> {
                "v1".into()
            }

            fn plural(_: &()) -> Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

core_resource!(PodObject, "Pod", "pods", NamespaceResourceScope);
core_resource!(NodeObject, "Node", "nodes", ClusterResourceScope);
