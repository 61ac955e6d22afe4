//! Checks that `clean-up` removes what is linkmap's, and nothing that is another's or in use.

use std::{os::unix::fs::symlink, process::Command};

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use linkmap_plugin::kubelet::proto::v1beta1::{ContainerAllocateResponse, Mount};
use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    process::{Process, Signal, fails, succeeds},
    wait_until, write,
};
use prost::Message;
use serde_json::{Value, json};

use crate::{ACCEL, Rig, add_pod, file_rule};

const UID: &str = "0a1b2c3d-0000-4000-8000-0123456789ab";

/// Makes the command, with the rig's whole directory as the host's root. `/var/run` is an absolute link, as on Debian.
pub fn clean_up(rig: &Rig, api: &ApiServer) -> Command {
    std::fs::create_dir_all(rig.path("var")).unwrap();
    for (link, target) in [("var/run", "/"), ("usr", "root/usr"), ("etc", "root/etc")] {
        drop(symlink(target, rig.path(link)));
    }
    let mut command = linkmap_tests::process::isolated(env!("CARGO_BIN_EXE_linkmap-plugin"));
    command
        .args("clean-up --plugin-dir /plugins --features-dir /features --root".split(' '))
        .arg(rig.path(""));
    command.env("NODE_NAME", "n").envs(api.env());
    command
}

fn files(rig: &Rig, directories: &str) -> String {
    let entries = directories.split(' ').flat_map(|name| walkdir::WalkDir::new(rig.path(name)).min_depth(1));
    entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).sorted().join(" ")
}

fn annotate(api: &ApiServer) {
    let counts = json!({"cpu": "2", "doslab.io/gpu-count": "2", "doslab.io/gpu-core": "200"});
    let metadata = json!({
        "labels": {"linkmap.feature.node.kubernetes.io/file.count": "4", "zone": "a"},
        "annotations": {"linkmap/topology": "{}", "kubeshare/gpu_info": "gpu0:1,", "note": "b"},
    });
    api.apply(
        "nodes/n",
        json!({"metadata": metadata, "status": {"capacity": counts, "allocatable": counts}}),
    );
}

/// Writes the kubelet's checkpoint, with what one pod was given.
fn record(rig: &Rig, uid: &str, grant: &ContainerAllocateResponse) {
    let grant = BASE64_STANDARD.encode(grant.encode_to_vec());
    let entry = json!({"PodUID": uid, "ContainerName": "c", "ResourceName": ACCEL, "DeviceIDs": {"-1": ["gpu0::0"]}, "AllocResp": grant});
    write(
        rig.path("plugins/kubelet_internal_checkpoint"),
        json!({"Data": {"PodDeviceEntries": [entry]}}).to_string(),
    );
}

fn keys(api: &ApiServer) -> String {
    let node = api.get("nodes/n");
    let maps = ["/metadata/labels", "/metadata/annotations", "/status/capacity"];
    maps.iter().flat_map(|map| node.pointer(map).unwrap().as_object().unwrap().keys()).join(" ")
}

#[test]
fn it_waits_for_the_plugin_and_for_shares_to_end_and_then_leaves_only_what_is_others() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    annotate(&api);
    rig.touch(&format!("/usr/local/vgpu/libvgpu.so /etc/kube-gpu/vm/{UID}/vcuda.config"));
    for name in [
        "features/linkmap-mine.txt",
        "cdi/linkmap-0a-1b.json",
        "cdi/.linkmap-0a-1b.json.staged-abcdef",
        "cdi/nvidia.yaml",
        "kubeshare/.linkmap/staged",
    ] {
        write(rig.path(name), "");
    }
    for name in ["xpum-sidecar-labels.txt", "linkmap-amd.txt", "linkmap-plugin_a.txt"] {
        write(rig.path("features").join(name), "linkmap.feature.node.kubernetes.io/a.count=1\n");
    }

    let mut plugin = rig.start(&file_rule("share: {memory: 1Gi, limit: hami}"));
    record(&rig, "p", &rig.kubelet.allocate(ACCEL, "gpu0::0").unwrap());
    add_pod(&api, "p");
    assert_contains(fails(&mut clean_up(&rig, &api)), "a linkmap plugin is still running on n");

    plugin.stop(Signal::KILL);
    assert_contains(fails(&mut clean_up(&rig, &api)), "since they use linkmap's files: default/p");
    api.refuse("GET pods", Some(403));
    assert_contains(fails(&mut clean_up(&rig, &api)), "cannot list the pods of n");
    api.refuse("GET pods", None);
    assert_contains(files(&rig, "features"), "linkmap-amd.txt");
    assert_contains(keys(&api), "linkmap/topology");

    api.apply("pods/p", Value::Null);
    for _ in 0..2 {
        succeeds(&mut clean_up(&rig, &api));
        assert_eq!(
            files(&rig, "features cdi plugins kubeshare root/usr/local/vgpu root/etc/kube-gpu/vm"),
            "kubelet.sock kubelet_internal_checkpoint ld.so.preload libvgpu.so linkmap-mine.txt nvidia.yaml"
        );
        assert_eq!(keys(&api), "zone note cpu");
    }
}

#[test]
fn what_intels_sidecar_kube_gpu_and_kubeshare_have_written_stays() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let theirs = "zone kubeshare/gpu_info note cpu doslab.io/gpu-core doslab.io/gpu-count";
    annotate(&api);
    rig.touch(&format!("/etc/kube-gpu/vm/{UID}/vcuda.config"));
    write(rig.path("features/xpum-sidecar-labels.txt"), "gpu.intel.com/xe-links=0.0-1.0\n");
    succeeds(&mut clean_up(&rig, &api));
    assert_eq!(keys(&api), theirs);

    // linkmap's sidecar has run beside kube-gpu's plugin.
    write(rig.path("features/.linkmap/nvidia.json"), "");
    api.apply("nodes/n", json!({"status": {"allocatable": {"doslab.io/gpu-memory": "64"}}}));
    let mut running = Process::start(clean_up(&rig, &api).args(["--listen", "127.0.0.1:0"]));
    wait_until(|| running.log().contains("nothing of linkmap's is left on n"));
    assert!(running.stop(Signal::TERM).success());
    assert_eq!((&*keys(&api), &*files(&rig, "features")), (theirs, "xpum-sidecar-labels.txt"));
    assert_contains(files(&rig, "root/etc"), "vcuda.config");
}

#[test]
fn a_pod_with_a_share_under_vcuda_is_waited_for() {
    let (rig, api, directory) = (Rig::new(), ApiServer::start(), format!("/etc/kube-gpu/vm/{UID}"));
    annotate(&api);
    add_pod(&api, UID);
    rig.touch(&format!("{directory}/vcuda.config"));
    write(rig.path("features/.linkmap/writers.lock"), "");
    let mounts = vec![Mount { host_path: directory, ..Mount::default() }];
    record(&rig, UID, &ContainerAllocateResponse { mounts, ..Default::default() });
    assert_contains(fails(&mut clean_up(&rig, &api)), &format!("use linkmap's files: default/{UID}"));
}

#[test]
fn a_loop_of_links_is_named() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    symlink("/../features", rig.path("features")).unwrap();
    assert_contains(fails(&mut clean_up(&rig, &api)), "/features leads through a loop of links");
}
