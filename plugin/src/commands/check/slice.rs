//! Shows the ResourceSlice that the plugin would publish for the node NODE_NAME.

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

pub fn to_json(offer: &Offer) -> Value {
    let spec = resource_slice::spec(&node(), 1, &slice::devices(offer, FEATURES));
    resource_slice::object(json!({"name": slice_name(&node())}), spec)
}

pub fn to_lines(offer: &Offer) -> Vec<String> {
    let devices = slice::devices(offer, FEATURES);
    let title = format!("ResourceSlice {} (devices: {})", slice_name(&node()), devices.len());
    [title].into_iter().chain(devices.iter().map(line)).collect()
}

fn node() -> String {
    node_name().unwrap_or("node".into())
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
