//! Shows the ResourceSlice that the plugin would publish.

use itertools::Itertools;
use linkmap_k8s::resource_slice::{self, Attribute, SliceDevice};
use serde_json::{Value, json};

use crate::{
    api_server::node_name,
    dra::{
        offer::Offer,
        slice::{self, Features},
    },
    inventory::dra_names::slice_name,
};

/// `check` does not probe the cluster, so it shows memory shares as offered, and unhealthy devices as left out.
const FEATURES: Features = Features { has_consumable_capacity: true, has_taints: false, can_pack: true };

/// The slice of the node NODE_NAME.
pub struct Slice {
    node: String,
    devices: Vec<SliceDevice>,
}

impl Slice {
    pub fn new(offer: &Offer) -> Self {
        Self { node: node_name().unwrap_or("node".into()), devices: slice::devices(offer, FEATURES) }
    }

    pub fn to_json(&self) -> Value {
        let spec = resource_slice::spec(&self.node, 1, &self.devices);
        resource_slice::object(json!({"name": slice_name(&self.node)}), spec)
    }

    pub fn to_lines(&self) -> Vec<String> {
        let title = format!("ResourceSlice {} (devices: {})", slice_name(&self.node), self.devices.len());
        [title].into_iter().chain(self.devices.iter().map(line)).collect()
    }
}

fn line(SliceDevice { name, attributes, capacity, .. }: &SliceDevice) -> String {
    let attributes = attributes.iter().map(|(name, value)| match value {
        Attribute::Bool(value) => format!("{name}={value}"),
        Attribute::Int(value) => format!("{name}={value}"),
        Attribute::String(value) => format!("{name}={value:?}"),
    });
    let capacity = capacity.iter().map(|(name, capacity)| format!("{name}={}", String::from(capacity.value)));
    format!("  {name}  {}", attributes.chain(capacity).join(" "))
}
