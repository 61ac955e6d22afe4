//! Claims on the stock scheduler and the real kubelet.

pub mod churn;
mod gates;
mod lifecycle;
mod network;

use std::process::Command;

use linkmap_tests::{
    assert_contains,
    cluster::*,
    dra::*,
    nfd::StandInNfd,
    process::{Process, Signal, program, succeeds},
    read_json, testdata, wait_for, wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, I915, assert_has_the_wide_pair, make_node, root_with_intel_cards};

const VARIABLE: &str = "LINKMAP_EXAMPLE_COM_ACCEL";

/// Writes a topology of the test data to `file`, with a node in /dev for each card, and returns it.
fn install_topology(name: &str, file: &str, edit: impl FnOnce(&mut Value)) -> Value {
    let mut topology = read_json(testdata(&format!("topologies/{name}.json")));
    for device in topology["devices"].as_array_mut().unwrap() {
        let path = format!("/dev/{file}-{}", device["id"].as_str().unwrap());
        if !std::fs::exists(&path).unwrap() {
            make_node(path.as_ref());
        }
        device["paths"] = json!([path]);
    }
    edit(&mut topology);
    write(scratch(file), topology.to_string());
    topology
}

/// Makes a rule for the topology that was installed as `file`.
fn rule(file: &str, keys: &str) -> String {
    format!("source: file, name: example.com/{file}, file: {}, {keys}", scratch(file).display())
}

/// Offers the bridged pairs through DRA, with the class `accel` and a template `linked-N` for each size.
fn start_with_pairs() -> Process {
    install_topology("bridged-pairs", "accel", |_| {});
    create([class_of("accel", ACCEL)]);
    create((1..=8).map(|size| template(&format!("linked-{size}"), linked("accel", size))));
    let plugin = start(&[&rule("accel", "api: dra")]);
    wait_for_slice("group2", "gpu2 gpu3 gpu0 gpu1");
    plugin
}

fn start(rules: &[&str]) -> Process {
    let plugin = Process::start(&mut plugin(rules));
    plugin.wait_for_log("registered the DRA driver");
    plugin
}

/// Returns the ids that a pod's container was told of, once it runs.
#[track_caller]
fn cards_of(name: &str) -> String {
    Pod::wait_for(name, "Running").env("main")[VARIABLE].clone()
}

#[track_caller]
fn wait_until_unschedulable(name: &str) {
    wait_for(|| Pod::get(name), |pod| pod.message().contains("cannot allocate all claims"));
}

/// Waits until the slice gives groups only to these cards, which shows that the plugin knows the others as held.
#[track_caller]
fn wait_until_free(free: &[String]) {
    let is_current = |devices: &Vec<Value>| {
        let ids = devices.iter().map(|device| attribute(device, "id").unwrap());
        let has_group = |device: &&Value| device["attributes"].to_string().contains("\"group");
        ids.take(free.len()).filter(|id| free.contains(id)).count() == free.len()
            && devices.iter().filter(has_group).all(|device| free.contains(&attribute(device, "id").unwrap()))
    };
    wait_for(|| devices(&slice()), is_current);
}

cluster_test!(a_claim_can_wait_for_a_width_on_a_node_whose_cards_have_every_attribute);
fn a_claim_can_wait_for_a_width_on_a_node_whose_cards_have_every_attribute() {
    // Sixteen cards are in a ring, and the last four also in a mesh.
    let card = |at: usize| json!({"id": format!("gpu{at}"), "model": "M", "pci": format!("0:{at:x}:0.0"), "numa": 0, "pcie": ["pci0000:00"], "memory_mib": 1024});
    let link = |a: usize, b: usize| {
        let lanes = if a >= 12 { 8 } else { 10 * u32::from(b - a == 1 || b - a == 15) };
        json!({"a": format!("gpu{a}"), "b": format!("gpu{b}"), "lanes": lanes})
    };
    let links: Value = (0..16).flat_map(|b| (0..b).map(move |a| link(a, b))).collect();
    write(
        scratch("accel"),
        json!({"version": 1, "devices": (0..16).map(card).collect::<Value>(), "links": links}).to_string(),
    );
    create([class_of("linkmap", ACCEL)]);
    sh("kubectl apply -f deploy/examples/dra-lanes.yaml");
    let _plugin = start(&[&rule("accel", "api: dra")]);
    let listed = wait_for(|| devices(&slice()), |devices| devices.len() == 16);
    let counts = listed.iter().map(|device| device["attributes"].as_object().unwrap().len());
    assert_eq!(counts.max(), Some(31), "the API server takes no more beside the memory");

    create([pod_from_template("first", "wide-4")]);
    assert_eq!(cards_of("first"), "gpu12,gpu13,gpu14,gpu15");
    create([pod_from_template("second", "wide-4")]);
    wait_until_unschedulable("second");
    let widths = devices(&slice())
        .into_iter()
        .filter_map(|device| attribute(&device, "lanes4").zip(attribute(&device, "width4")));
    assert!(widths.collect::<Vec<_>>().contains(&("30".into(), "10".into())));
}

cluster_test!(each_claim_gets_the_pickers_set_or_waits_for_it);
fn each_claim_gets_the_pickers_set_or_waits_for_it() {
    let _plugin = start_with_pairs();
    for (name, sizes) in
        [("bridged-pairs", &[1, 2, 2][..]), ("cube-mesh", &[1, 3, 2, 4]), ("switch-dead-link", &[2, 1, 4, 3])]
    {
        let topology =
            install_topology(name, "accel", |topology| topology["devices"][0]["model"] = name.into());
        wait_for(|| slice().to_string(), |slice| slice.contains(name));
        let ids = topology["devices"]
            .as_array()
            .unwrap()
            .iter()
            .map(|device| device["id"].as_str().unwrap().to_owned());
        let all: Vec<_> = ids.collect();
        let pick = |free: &[String], size: usize| {
            let mut pick = Command::new(program("linkmap-plugin"));
            pick.args(["pick", "--json", "--require-links", "--from"]).arg(scratch("accel"));
            let picked: Value =
                succeeds(pick.args([format!("--size={size}"), format!("--free={}", free.join(","))]))
                    .parse()
                    .unwrap();
            serde_json::from_value::<Vec<String>>(picked["devices"].clone()).unwrap()
        };
        let assert_has = |pod: &str, cards: &[String]| {
            assert_eq!(cards_of(pod), cards.join(","), "{pod}");
            let nodes = sh(&format!(
                "kubectl exec {pod} -- sh -c 'cd /dev; head -qc1 accel-* >/dev/null && echo accel-*'"
            ));
            assert_eq!(nodes.trim().replace("accel-", ""), cards.join(" "), "{pod}");
        };

        let (mut free, mut held, (last, first)) = (all.clone(), Vec::new(), sizes.split_last().unwrap());
        for (at, &size) in first.iter().enumerate() {
            wait_until_free(&free);
            let (pod, expected) = (format!("{name}-{at}"), pick(&free, size));
            create([pod_from_template(&pod, &format!("linked-{size}"))]);
            assert_has(&pod, &expected);
            free.retain(|card| !expected.contains(card));
            held.push((pod, expected));
        }

        create([pod_from_template("waiting", &format!("linked-{last}"))]);
        wait_until_unschedulable("waiting");
        let (pod, cards) = held.pop().unwrap();
        sh(&format!("kubectl delete pod {pod}"));
        free.extend(cards);
        assert_has("waiting", &pick(&free, *last));
        sh("kubectl delete pods --all");
        wait_until_free(&all);
    }
    assert_eq!(spec_files(), [""; 0]);
}

cluster_test!(a_container_gets_the_requests_that_it_names_and_free_mesh_size_follows);
fn a_container_gets_the_requests_that_it_names_and_free_mesh_size_follows() {
    let nfd = StandInNfd::start();
    let _plugin = start_with_pairs();
    nfd.wait_for_fact("file.free-mesh-size", Some("2"));
    let choices = ["best", "any"].map(|name| json!({"name": name, "deviceClassName": "accel", "count": 2}));
    let constraints =
        ["first/best", "second"].map(|name| json!({"requests": [name], "matchAttribute": "linkmap/group2"}));
    let requests = json!([{"name": "first", "firstAvailable": choices}, request("second", "accel", 2)]);
    let mut pod = pod_with_claim("both", "pairs");
    for name in ["first", "second"] {
        let mut user = container(name, "cpu", 0);
        user["resources"] = json!({"claims": [{"name": "cards", "request": name}]});
        pod["spec"]["containers"].as_array_mut().unwrap().push(user);
    }
    create([claim("pairs", json!({"requests": requests, "constraints": constraints})), pod]);
    let both = Pod::wait_for("both", "Running");
    let cards = ["first", "second", "main"].map(|container| both.env(container)[VARIABLE].clone());
    assert_eq!(cards, ["gpu2,gpu3", "gpu0,gpu1", "gpu0,gpu1,gpu2,gpu3"]);
    nfd.wait_for_fact("file.free-mesh-size", Some("0"));

    // The claim stays prepared until the last of its pods has gone.
    create([pod_with_claim("sharer", "pairs")]);
    assert_eq!(cards_of("sharer"), cards[2]);
    sh("kubectl delete pod both");
    assert_eq!(spec_files().len(), 1);
    sh("kubectl delete pod sharer");
    assert_eq!(spec_files(), [""; 0]);
    nfd.wait_for_fact("file.free-mesh-size", Some("2"));
}

cluster_test!(intels_cards_align_with_another_drivers_device_and_links_and_directories_open);
fn intels_cards_align_with_another_drivers_device_and_links_and_directories_open() {
    let root = root_with_intel_cards();
    let cards = ["39", "49"].map(|bus| json!({"id": bus, "pci": format!("0000:{bus}:00.0")}));
    let snapshot = json!({"version": 1, "devices": cards, "links": [{"a": "39", "b": "49", "lanes": 24}]});
    write(format!("{FEATURES}/.linkmap/intel.json"), snapshot.to_string());
    sh(
        "mkdir -p /dev/snd/sub; mknod /dev/snd/sub/timer c 1 5; mknod /dev/ttyUSB0 c 188 0; ln -s ttyUSB0 /dev/modem",
    );
    let rules =
        ["source: intel, api: dra", "source: dev, api: dra, name: example.com/nodes, match: '^(snd|modem)$'"];
    let _plugin = Process::start(plugin(&rules).arg("--root").arg(&root));
    create([
        class_of("intel", I915),
        class_of("nodes", "example.com/nodes"),
        class("nic", "device.driver == 'nic.example'"),
    ]);
    create([claim("pair", linked("intel", 2)), pod_with_claim("pair", "pair")]);
    create([claim("nodes", any("nodes", 2)), pod_with_claim("nodes", "nodes")]);
    assert_has_the_wide_pair(&Pod::wait_for("pair", "Running"));
    Pod::wait_for("nodes", "Running");
    let opened =
        sh("kubectl exec nodes -- sh -c 'head -c2 /dev/snd/sub/timer | wc -c; stat -c %t:%T /dev/modem'");
    assert_eq!(opened, "2\nbc:0\n");
    sh("kubectl delete pod pair");

    let card =
        wait_for(|| devices(&slice()), |devices| attribute(&devices[0], "group2").is_some()).swap_remove(3);
    let standard = ["pcieRoot", "numaNode"].map(|name| format!("resource.kubernetes.io/{name}"));
    let nic = json!({"name": "nic", "attributes": standard.iter().map(|name| (name, card["attributes"][name].clone())).collect::<Value>()});
    let pool = json!({"name": NODE, "generation": 1, "resourceSliceCount": 1});
    let spec = json!({"driver": "nic.example", "nodeName": NODE, "pool": pool, "devices": [nic]});
    create([
        json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "nic"}, "spec": spec}),
    ]);
    let requests = [request("card", "intel", 1), request("nic", "nic", 1)];
    let aligned =
        json!({"requests": requests, "constraints": standard.map(|name| json!({"matchAttribute": name}))});
    create([claim("aligned", aligned), pod_with_claim("aligned", "aligned")]);
    let given = wait_for(
        || object("resourceclaim aligned")["status"]["allocation"]["devices"]["results"][0].take(),
        Value::is_object,
    );
    let given = devices(&slice()).into_iter().find(|device| device["name"] == given["device"]).unwrap();
    assert_eq!(
        attribute(&given, "resource.kubernetes.io/pcieRoot"),
        attribute(&card, "resource.kubernetes.io/pcieRoot")
    );
    assert_eq!(attribute(&given, "group2"), None, "the first cards of the slice are on another root");
}

cluster_test!(a_device_node_has_the_hosts_mode_and_group);
fn a_device_node_has_the_hosts_mode_and_group() {
    sh("for n in 0 1; do mknod -m 660 /dev/render$n c 1 5; chgrp 107 /dev/render$n; done");
    let _plugin = start(&["source: dev, api: dra, name: example.com/node, match: '^render[01]$'"]);
    let mut user = pod_from_template("user", "node");
    user["spec"]["securityContext"] =
        json!({"runAsUser": 1000, "runAsGroup": 1000, "supplementalGroups": [107]});
    create([class_of("node", "example.com/node"), template("node", any("node", 1))]);
    create([pod_from_template("root", "node"), user]);
    let inspect = "sh -c 'head -c1 /dev/render? >/dev/null && stat -c \"%a %u:%g\" /dev/render?'";
    for (name, expected) in [("root", "660 0:107\n"), ("user", "660 1000:107\n")] {
        Pod::wait_for(name, "Running");
        assert_eq!(sh(&format!("kubectl exec {name} -- {inspect}")), expected);
    }

    // The pod's own user owns the node, so only other users show that it is the group which lets them in.
    let open_as = |pod: &str| {
        let id = Pod::get(pod).text("/status/containerStatuses/0/containerID").replace("containerd://", "");
        let exec = format!("runc --root /run/containerd/runc/k8s.io exec --user 2000:2000 {id}");
        sh(&format!("{exec} sh -c 'head -c1 /dev/render? 2>&1 >/dev/null && echo opened || true'"))
    };
    assert_eq!(open_as("user"), "opened\n");
    assert_contains(open_as("root"), "Permission denied");
}

cluster_test!(a_card_that_is_held_one_way_is_withheld_the_other);
fn a_card_that_is_held_one_way_is_withheld_the_other() {
    install_topology("bridged-pairs", "accel", |_| {});
    let mut first = Process::start(&mut plugin(&[&rule("accel", "")]));
    wait_for_allocatable(ACCEL, 4);
    create([class_of("accel", ACCEL), pod("counted", ACCEL, 2)]);
    assert_eq!(cards_of("counted"), "gpu2,gpu3");

    // Without the plugin's own record, only the kubelet's checkpoint shows that pod, as after another plugin.
    first.stop(Signal::TERM);
    sh(&format!("rm -r {FEATURES}/.linkmap/plugin-holders"));
    let mut second = start(&[&rule("accel", "api: dra")]);
    wait_for_slice("id", "gpu0 gpu1");
    second.wait_for_log("whose device is now offered through DRA");
    create([claim("pair", linked("accel", 2)), pod_with_claim("claimed", "pair")]);
    assert_eq!(cards_of("claimed"), "gpu0,gpu1");
    sh("kubectl delete pod counted");
    wait_for_slice("id", "gpu2 gpu3 gpu0 gpu1");

    second.stop(Signal::KILL);
    let third = start(&[&rule("accel", "")]);
    wait_for_slice("id", "");
    wait_for_allocatable(ACCEL, 2);
    assert_contains(third.log(), "the claim default/pair holds the id \"gpu0\"");
    sh("kubectl delete pod claimed");
    wait_for_allocatable(ACCEL, 4);
    assert_eq!(spec_files(), [""; 0]);
}

cluster_test!(a_claims_deleted_record_comes_back_and_keeps_its_card_from_the_other_api);
fn a_claims_deleted_record_comes_back_and_keeps_its_card_from_the_other_api() {
    let card = cards(ACCEL, 1, 1);
    let mut first = start(&[&format!("{card}, api: dra")]);
    create([class_of("accel", ACCEL), claim("card", any("accel", 1)), pod_with_claim("holder", "card")]);
    assert_eq!(cards_of("holder"), "gpu0");
    let holder = Pod::get("holder");

    let records = format!("{FEATURES}/.linkmap/plugin-claims");
    let record =
        format!("{records}/{}.json", object("resourceclaim card")["metadata"]["uid"].as_str().unwrap());
    let stored = read_json(&record);
    // One step, so that the plugin cannot write into a directory that is half removed.
    sh(&format!("mv {records} {FEATURES}/.deleted; rm -r {FEATURES}/.deleted"));
    wait_until(|| std::fs::exists(&record).unwrap());
    assert_eq!(read_json(&record), stored);

    let assert_withheld = |name: &str| {
        wait_for(|| real_node()["status"]["capacity"][ACCEL].take(), |count| count == "1");
        // The scheduler would keep it waiting by the count alone.
        let mut intruder = pod(name, ACCEL, 1);
        intruder["spec"]["nodeName"] = NODE.into();
        create([intruder]);
        assert_eq!(wait_for(|| Pod::get(name), |pod| pod.phase() != "Pending").phase(), "Failed");
        wait_for_allocatable(ACCEL, 0);
        holder.assert_undisturbed();
    };
    plugin(&[&card]);
    first.signal(Signal::HUP);
    assert_withheld("after-reload");
    create([pod("next", ACCEL, 1)]);

    // A new process knows of the claim only from the record.
    first.stop(Signal::KILL);
    let second = start(&[&card]);
    second.wait_for_log(&format!("registered {ACCEL}"));
    second.wait_for_log("the claim default/card holds the id \"gpu0\"");
    assert_withheld("after-restart");
    assert_eq!(wait_for(|| Pod::get("next"), |pod| pod.message().contains("Insufficient")).node(), "");

    sh("kubectl delete pod holder");
    assert_eq!(cards_of("next"), "gpu0");
}
