//! Reads and writes the ResourceSlice in which a node lists its devices for the scheduler.

use std::{collections::BTreeMap, ops::Not};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::objects::{Metadata, Watched, field};

/// This is the DRA driver's name, and the domain of its attributes.
pub const DRIVER: &str = "linkmap";
/// This starts the names of the attributes `group1`, `group2` and so on.
pub const GROUP: &str = "group";
/// This is the name of the one capacity.
pub const MEMORY: &str = "memory";
/// This is the key of the taint on an unhealthy device.
pub const UNHEALTHY: &str = "linkmap/unhealthy";

/// What linkmap uses of a slice.
#[derive(Clone, Debug, PartialEq)]
pub struct ResourceSlice {
    pub name: String,
    pub version: String,
    /// The generation of its pool. The scheduler looks only at a pool's highest.
    pub generation: i64,
    /// Is missing if the devices cannot be read.
    pub devices: Option<Vec<SliceDevice>>,
}

/// Describes one device to the scheduler.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceDevice {
    pub name: String,
    /// A name without a domain is in the driver's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, Attribute>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, Capacity>,
    #[serde(skip_serializing_if = "Not::not")]
    pub allow_multiple_allocations: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Attribute {
    Bool(bool),
    Int(i64),
    String(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    pub value: Size,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_policy: Option<RequestPolicy>,
}

/// Says how much of a capacity one share may have, and has if it names no amount.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestPolicy {
    pub default: Size,
    pub valid_range: ValidRange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValidRange {
    pub min: Size,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<Size>,
}

/// A quantity in MiB. It compares by value, since the API server respells `1024Mi` as `1Gi`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Taint {
    key: String,
    effect: String,
}

impl ResourceSlice {
    /// Reads the API server's answer to a write.
    pub fn parse(json: &str) -> Result<Self> {
        let object = serde_json::from_str::<SliceObject>(json);
        object.map(Self::from).context("the API server's answer is no ResourceSlice")
    }
}

impl Taint {
    /// Makes the taint that keeps new claims off a device, and leaves running pods alone.
    pub fn unhealthy() -> Self {
        Self { key: UNHEALTHY.into(), effect: "NoSchedule".into() }
    }
}

impl Capacity {
    /// Makes a capacity that is shared in whole units. A claim that names no amount gets all of it.
    pub fn of_units(unit_mib: u64, units: u32) -> Self {
        let (unit, value) = (Size(unit_mib), Size(unit_mib.saturating_mul(units.into())));
        // The API server refuses a step that leads past the capacity.
        let valid_range = ValidRange { min: unit, step: (units > 1).then_some(unit) };
        Self { value, request_policy: Some(RequestPolicy { default: value, valid_range }) }
    }
}

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = linkmap::model::quantity::parse(&text).filter(|bytes| bytes % (1 << 20) == 0);
        bytes.map(|bytes| Self(bytes >> 20)).ok_or("a capacity is no whole number of MiB")
    }
}

impl From<Size> for String {
    fn from(Size(mib): Size) -> Self {
        format!("{mib}Mi")
    }
}

/// Returns the spec of a node's only slice.
pub fn spec(node: &str, generation: i64, devices: &[SliceDevice]) -> Value {
    let pool = json!({"name": node, "generation": generation, "resourceSliceCount": 1});
    json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices})
}

/// Returns a whole slice.
pub fn object(metadata: Value, spec: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec})
}

/// A slice as the API server sends it.
#[derive(Deserialize)]
pub struct SliceObject {
    metadata: Metadata,
    spec: SliceSpec,
}

#[derive(Deserialize)]
struct SliceSpec {
    pool: Pool,
    devices: Option<Vec<SliceDevice>>,
}

#[derive(Deserialize)]
struct Pool {
    #[serde(default)]
    generation: i64,
}

impl From<SliceObject> for ResourceSlice {
    fn from(SliceObject { metadata, spec }: SliceObject) -> Self {
        Self {
            name: metadata.name.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            generation: spec.pool.generation,
            devices: Some(spec.devices.unwrap_or_default()),
        }
    }
}

impl Watched for ResourceSlice {
    type Object = SliceObject;

    fn salvage(json: &str) -> Self {
        let pool = Pool { generation: field(json, &["spec", "pool", "generation"]).unwrap_or(0) };
        let object =
            SliceObject { metadata: Metadata::salvage(json), spec: SliceSpec { pool, devices: None } };
        Self { devices: None, ..object.into() }
    }
}
