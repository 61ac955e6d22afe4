//! Checks `api: dra` against a stand-in kubelet and a stand-in API server.

mod claims;
mod containers;
mod operations;
mod slices;
mod sources;
mod state;

use std::process::Command;

use itertools::Itertools;
use linkmap_plugin::dra::proto::v1::Device;
use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    dra::{attribute, devices, ids_with, pod_with_claim},
    process::{Process, Signal},
    read, read_json, wait_for, wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, Rig, check, dra_kubelet::DraKubelet, file_rule};

const SLICE: &str = "resourceslices/n-linkmap";

/// The node n, and its API server.
struct Node {
    rig: Rig,
    api: ApiServer,
}

/// A plugin that the kubelet has registered.
struct Driver {
    process: Process,
    kubelet: DraKubelet,
}

impl Node {
    fn new() -> Self {
        let node = Self { rig: Rig::new(), api: ApiServer::start() };
        std::fs::create_dir(node.rig.path("plugins_registry")).unwrap();
        node.api.apply("nodes/n", json!({}));
        node
    }

    /// Makes the plugin's command for one rule, or for several with `}, {` between them.
    fn command(&self, rule: &str) -> Command {
        let mut command = self.rig.command(rule);
        command.env("NODE_NAME", "n").envs(self.api.env());
        command
    }

    fn start(&self, rule: &str) -> Driver {
        self.start_with(&mut self.command(rule))
    }

    fn start_with(&self, command: &mut Command) -> Driver {
        let sockets = || {
            std::fs::read_dir(self.rig.path("plugins_registry"))
                .unwrap()
                .flatten()
                .map(|entry| entry.path())
                .max()
        };
        let (before, process) = (sockets(), Process::start(command));
        wait_until(|| sockets() > before);
        let kubelet = DraKubelet::find(&self.rig.path("plugins_registry"), &self.rig.kubelet.runtime);
        kubelet.register("");
        Driver { process, kubelet }
    }

    /// Waits until these are the devices that have an attribute, in this order.
    #[track_caller]
    fn expect(&self, attribute: &str, ids: &str) -> Value {
        wait_for(|| self.api.get(SLICE), |slice| slice.is_object() && ids_with(slice, attribute) == ids)
    }

    /// Counts the requests to write the slice, without dry runs.
    fn writes(&self) -> usize {
        let created = self.api.requests("POST resourceslices");
        created.iter().filter(|slice| slice["metadata"]["name"].is_string()).count()
            + self.api.requests(&format!("PATCH {SLICE}")).len()
    }

    /// Returns what the scheduler writes into a claim for the device with this id.
    #[track_caller]
    fn result(&self, request: &str, id: &str) -> Value {
        let find = || {
            devices(&self.api.get(SLICE)).into_iter().find(|device| attribute(device, "id").unwrap() == id)
        };
        json!({"request": request, "driver": "linkmap", "pool": "n", "device": wait_for(find, Option::is_some).unwrap()["name"]})
    }

    /// Allocates a claim the devices with these ids, and binds a pod of the same name that uses it.
    #[track_caller]
    fn allocate(&self, name: &str, ids: &str) {
        self.allocate_results(name, ids.split(' ').map(|id| self.result("cards", id)).collect());
    }

    fn allocate_results(&self, name: &str, results: Value) {
        let status = json!({"allocation": {"devices": {"results": results}}, "reservedFor": [{"uid": name}]});
        self.api.apply(&format!("resourceclaims/{name}"), json!({"status": status}));
        let mut pod = pod_with_claim(name, name);
        pod["spec"]["nodeName"] = "n".into();
        self.api.apply(&format!("pods/{name}"), pod);
    }

    /// Deletes a pod and its claim by force.
    fn delete(&self, name: &str) {
        ["pods", "resourceclaims"]
            .iter()
            .for_each(|kind| self.api.apply(&format!("{kind}/{name}"), Value::Null));
    }

    fn specs(&self) -> Vec<String> {
        linkmap::host::list_directory(self.rig.path("cdi")).unwrap()
    }

    /// Applies CDI devices of these claims as a runtime does, and lists what the container gets as `Kubelet::grant` does.
    fn grant<'a>(&self, claims: &str, devices: impl IntoIterator<Item = &'a Device>) -> Vec<String> {
        let spec = |claim| {
            read(self.rig.path(&format!("cdi/linkmap-{claim}.json"))).parse::<Value>().unwrap_or_default()
        };
        let specs = claims.split(' ').map(spec).collect_vec();
        let mut items = std::collections::BTreeMap::new();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let paths = |host: &Value, container: &Value| [text(host), text(container)].iter().dedup().join(">");
        for id in devices.into_iter().flat_map(|device| &device.cdi_device_ids) {
            let Some(name) = id.strip_prefix("linkmap/claim=") else {
                items.insert(id.clone(), format!("cdi:{id}"));
                continue;
            };
            let mut all = specs.iter().flat_map(|spec| spec["devices"].as_array().unwrap());
            let device = all.find(|device| device["name"] == name).unwrap();
            let each = |key: &str| device["containerEdits"][key].as_array().unwrap();
            items.extend(
                each("env").iter().map(|set| (text(set).split('=').next().unwrap().into(), text(set))),
            );
            for node in each("deviceNodes") {
                items.insert(
                    text(&node["path"]),
                    format!("{}:{}", text(&node["permissions"]), paths(&node["hostPath"], &node["path"])),
                );
            }
            for mount in each("mounts") {
                let item = format!(
                    "mount-{}:{}",
                    text(&mount["options"][2]),
                    paths(&mount["hostPath"], &mount["containerPath"])
                );
                items.insert(text(&mount["containerPath"]), item);
            }
        }
        items.into_values().sorted().collect()
    }
}

fn dra_rule(keys: &str) -> String {
    file_rule(&format!("api: dra, {keys}"))
}
