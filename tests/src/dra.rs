//! Makes and reads the objects of Dynamic Resource Allocation.

use serde_json::{Value, json};

use crate::{
    cluster::{self, api},
    wait_for,
};

pub const CDI: &str = "/var/run/cdi";

/// Makes a class that selects by this CEL expression.
pub fn class(name: &str, expression: &str) -> Value {
    let spec = json!({"selectors": [{"cel": {"expression": expression}}]});
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec})
}

/// Makes a class for the devices of one of linkmap's resources.
pub fn class_of(name: &str, resource: &str) -> Value {
    class(
        name,
        &format!("device.driver == 'linkmap' && device.attributes['linkmap'].resource == '{resource}'"),
    )
}

pub fn request(name: &str, class: &str, count: usize) -> Value {
    json!({"name": name, "exactly": {"deviceClassName": class, "count": count}})
}

/// Makes the `devices` of a claim for any devices of a class.
pub fn any(class: &str, count: usize) -> Value {
    json!({"requests": [request("cards", class, count)]})
}

/// Makes the `devices` of a claim for a whole group.
pub fn linked(class: &str, count: usize) -> Value {
    let mut devices = any(class, count);
    devices["constraints"] = json!([{"matchAttribute": format!("linkmap/group{count}")}]);
    devices
}

pub fn claim(name: &str, devices: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": devices}})
}

pub fn template(name: &str, devices: Value) -> Value {
    let spec = json!({"spec": {"devices": devices}});
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": spec})
}

/// Makes a pod whose container uses the claim with this name.
pub fn pod_with_claim(name: &str, claim: &str) -> Value {
    pod(name, json!({"name": "cards", "resourceClaimName": claim}))
}

/// Makes a pod whose container uses a claim that is made from this template.
pub fn pod_from_template(name: &str, template: &str) -> Value {
    pod(name, json!({"name": "cards", "resourceClaimTemplateName": template}))
}

fn pod(name: &str, claim: Value) -> Value {
    let mut pod = cluster::pod(name, "cpu", 0);
    pod["spec"]["resourceClaims"] = json!([claim]);
    pod["spec"]["containers"][0]["resources"] = json!({"claims": [{"name": "cards"}]});
    pod
}

/// Lists the devices of a slice.
pub fn devices(slice: &Value) -> Vec<Value> {
    slice["spec"]["devices"].as_array().cloned().unwrap_or_default()
}

/// Returns the value of a device's attribute as text, or nothing if it has none.
pub fn attribute(device: &Value, name: &str) -> Option<String> {
    let value = device["attributes"][name].as_object()?.values().next()?;
    Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

/// Lists, in a slice's order, the ids of the devices that have this attribute. A tainted one has a `!` before it.
pub fn ids_with(slice: &Value, name: &str) -> String {
    let devices = devices(slice).into_iter().filter(|device| attribute(device, name).is_some());
    let id = |device: Value| {
        format!("{}{}", if device["taints"].is_array() { "!" } else { "" }, attribute(&device, "id").unwrap())
    };
    devices.map(id).collect::<Vec<_>>().join(" ")
}

/// Returns the slice of the cluster's real node, or `null`.
pub fn slice() -> Value {
    api("/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName=node1,spec.driver=linkmap")["items"][0].clone()
}

/// Waits until these are the devices that have an attribute, in this order.
#[track_caller]
pub fn wait_for_slice(attribute: &str, ids: &str) {
    wait_for(|| ids_with(&slice(), attribute), |seen| seen == ids);
}

/// Lists the files in the CDI directory.
pub fn spec_files() -> Vec<String> {
    let entries = std::fs::read_dir(CDI).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
}

/// Gives the pod's container one more claim, which is made from this template.
pub fn with_second_claim(mut pod: Value, template: &str) -> Value {
    let spec = &mut pod["spec"];
    spec["resourceClaims"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "more", "resourceClaimTemplateName": template}));
    spec["containers"][0]["resources"]["claims"].as_array_mut().unwrap().push(json!({"name": "more"}));
    pod
}
