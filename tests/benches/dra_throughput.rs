//! Pods a second that the real scheduler places on fake nodes, with linkmap's slices and with plain ones. Each figure
//! is the median of three runs. Needs root.

use linkmap_tests::{
    cluster::*,
    dra::{any, claim, class, devices, linked, pod_with_claim},
    process::succeeds,
    scheduler_rate::{delete_pods, measure, median, request_limits},
    write,
};
use serde_json::{Value, json};

const NODES: usize = 500;
const PODS: usize = 400;
/// Each variant's name, whether its slices have linkmap's attributes, and whether its claims ask for a group.
const VARIANTS: [(&str, bool, bool); 3] = [
    ("plain slices", false, false),
    ("ours, any two cards", true, false),
    ("ours, a linked pair", true, true),
];

fn main() {
    in_cluster(|| {
        create((0..NODES).map(|number| fake_node(&format!("fake{number}"), "example.com/none", 0)));
        create([class("gpu", "device.driver == 'linkmap'")]);
        let (slices, mut runs) = ([2, 4, 8].map(slice_for_meshes_of), 0..);
        for (limit, connection) in request_limits() {
            let mut run = |(_, has_attributes, is_linked): (&str, bool, bool)| {
                // The pods' names are new in each run, and so are those of their claims.
                let name = format!("run{}-", runs.next().unwrap());
                let names = (0..PODS).map(|number| format!("{name}{number}"));
                create((0..NODES).map(|number| slice(number, &slices[number % 3], has_attributes)));
                create(
                    names
                        .clone()
                        .map(|name| claim(&name, if is_linked { linked("gpu", 2) } else { any("gpu", 2) })),
                );
                let pods = names.map(|name| pod_with_claim(&name, &name)).collect();
                let rate = measure(&name, pods, json!({"clientConnection": connection}));
                delete_pods();
                for kind in ["resourceslices", "namespaces/default/resourceclaims"] {
                    sh(&format!("kubectl delete --raw /apis/resource.k8s.io/v1/{kind}"));
                }
                sh("until [[ -z $(kubectl get resourceclaims -o name) ]]; do sleep 2; done");
                rate
            };
            let rounds = [(); 3].map(|()| VARIANTS.map(&mut run));
            let rates = [0, 1, 2].map(|variant| median(rounds.map(|round| round[variant])));
            println!("scheduler with {limit}; all runs: {rounds:.1?}");
            for ((name, ..), rate) in VARIANTS.iter().zip(rates) {
                println!("  {name:<22} {rate:.1} pods/s ({:.0}%)", 100.0 * rate / rates[0]);
            }
        }
    });
}

/// Has the plugin make the slice of eight cards in meshes of this size.
fn slice_for_meshes_of(size: usize) -> Value {
    let pairs = (0..8).flat_map(|a| (a + 1..8).map(move |b| (a, b))).filter(|(a, b)| a / size == b / size);
    let links: Value =
        pairs.map(|(a, b)| json!({"a": format!("gpu{a}"), "b": format!("gpu{b}"), "lanes": 4})).collect();
    let card = |at: usize| {
        let (pci, root) = (format!("0000:{at}9:00.0"), format!("pci0000:{at}0"));
        json!({"id": format!("gpu{at}"), "model": "Max 1100", "pci": pci, "pcie": [root], "numa": at / 4, "memory_mib": 48 << 10})
    };
    write(
        scratch("cards"),
        json!({"version": 1, "devices": (0..8).map(card).collect::<Value>(), "links": links}).to_string(),
    );
    let rule = format!("source: file, api: dra, name: example.com/gpu, file: {}", scratch("cards").display());
    succeeds(plugin(&[&rule]).args(["check", "--json"])).parse::<Value>().unwrap()["slice"].take()
}

/// Makes a node's slice. A plain one has only the devices' names and memory.
fn slice(number: usize, of_plugin: &Value, has_attributes: bool) -> Value {
    let (mut slice, node) = (of_plugin.clone(), json!(format!("fake{number}")));
    (slice["metadata"]["name"], slice["spec"]["nodeName"], slice["spec"]["pool"]["name"]) =
        (node.clone(), node.clone(), node);
    if !has_attributes {
        let plain = |device: Value| json!({"name": device["name"], "capacity": device["capacity"]});
        slice["spec"]["devices"] = devices(of_plugin).into_iter().map(plain).collect();
    }
    slice
}
