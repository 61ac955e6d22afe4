//! One release, upgraded through every values file and setting, and then rolled back step by step.

use std::collections::BTreeSet;

use linkmap_tests::{
    cluster::*,
    http::{Exporter, Reply},
    read_json, wait_for,
    xpum::Node,
};

use super::{
    INSTALL, STOCK_SCHEDULER, load_images, load_scheduler_image, restrict, restricted, rolled_out,
    root_with_every_kind_of_device, values_files, vendors::install_fake_drivers,
};
use crate::{ACCEL, I915, MEMORY};

const GPU: &str = "nvidia.com/gpu";
/// Every switch that leaves the ids as they are and the plugin running, away from its default.
const SWITCHES: &str = "--set plugin.watchPods=true,plugin.admissionPolicy=false,sidecar.enabled=false,\
    manager.enabled=true,manager.timeShares=true,logFormat=json,runtimeClassName=nvidia,seLinuxOptions.type=spc_t,\
    priorityClassName=system-node-critical,imagePullSecrets[0].name=pull,nodeSelector.kubernetes\\\\.io/os=linux,\
    tolerations[0].operator=Exists,plugin.extraArgs[0]=-v=3";

/// A values file, more arguments for Helm, and the resource and count that the node then offers.
type Step = (&'static str, &'static str, &'static str, u32);

/// The steps within one stage keep the ids of their resource.
const STAGES: &[&[Step]] = &[
    &[
        ("intel", "", I915, 4),
        ("intel", SWITCHES, I915, 4),
        ("fleet", "", I915, 4),
        ("replicas", "", I915, 16),
    ],
    &[("dra-intel", "", I915, 0)],
    &[("intel-tiles", "", "gpu.intel.com/tile", 4)],
    &[
        ("nvidia", "", GPU, 1),
        ("nvidia-cdi", "", GPU, 1),
        ("nvidia-operator", "", GPU, 1),
        ("nvidia-mig", "", GPU, 1),
        ("nvidia-nvlink", "--set sidecar.vendorLabels=true", GPU, 1),
    ],
    // This cluster serves no mutating policies.
    &[("ranking", "--set ranking.enabled=false", GPU, 0)],
    &[("nvidia-labels", "", GPU, 0)],
    &[("hami", "", "nvidia.com/gpu-memory", 48)],
    &[("older-sharing/kube-gpu", "", "doslab.io/gpu-memory", 192)],
    &[("older-sharing/gemini", "", "nvidia.com/gpu-memory", 48)],
    &[("manager", "", MEMORY, 128)],
    &[("amd", "", "amd.com/gpu", 1)],
    &[("cambricon", "", "cambricon.com/mlu", 1)],
    &[("older-sharing/split", "", "cambricon.com/mlu-mem", 16)],
    &[("sriov", "", "cambricon.com/mlu", 4)],
    &[("edge/serial", "", "example.com/serial", 1)],
    &[("edge/serial", "--set demo=true", ACCEL, 8)],
    &[("edge/usb", "", "devic.es/fuse", 10)],
    &[("dra-demo", "", ACCEL, 0)],
    &[("edge/smarter", "", "smarter-devices/fuse", 1000)],
];

/// The quick run's values files. Their steps change every switch under a holder, the API, and the host's directories.
const QUICK_FILES: &[&str] = &["intel", "dra-intel", "hami"];

/// Takes each step with `change`. Through a stage of several steps, a pod holds one of its devices.
fn walk(stages: impl Iterator<Item = Vec<Step>>, mut change: impl FnMut(&Step)) {
    for stage in stages {
        let mut holder = None;
        for step @ (_, _, resource, count) in &stage {
            eprintln!("step: {step:?}");
            change(step);
            rolled_out();
            wait_for_allocatable(resource, *count);
            if stage.len() > 1 {
                assert_still_holds(holder.get_or_insert_with(|| start_holder(resource)), resource);
            }
        }
        if holder.is_some() {
            sh("kubectl delete pod holder");
        }
    }
}

fn start_holder(resource: &str) -> Pod {
    create([restricted(pod("holder", resource, 1))]);
    Pod::wait_for("holder", "Running")
}

/// A kubelet that restarts kills a pod whose ids are no longer offered, so those are checked too.
fn assert_still_holds(holder: &Pod, resource: &str) {
    holder.assert_undisturbed();
    let id = holdings()[holder.uid()][0].as_str().into();
    wait_for(
        || {
            read_json(format!("{PLUGINS}/kubelet_internal_checkpoint"))["Data"]["RegisteredDevices"][resource]
                .take()
        },
        |offered| offered.as_array().is_some_and(|ids| ids.contains(&id)),
    );
}

cluster_test!(under_restricted_the_pods_come_back_after_each_upgrade_and_rollback);
fn under_restricted_the_pods_come_back_after_each_upgrade_and_rollback() {
    let walked: BTreeSet<_> =
        STAGES.concat().iter().map(|step| format!("deploy/values/{}.yaml", step.0)).collect();
    assert_eq!(values_files(), walked);

    install_fake_drivers("ok");
    load_images();
    load_scheduler_image();
    let root = root_with_every_kind_of_device();
    let _exporter = Exporter::on(&format!("{NODE_IP}:29999"), Reply::ok(Node::bridged_pairs().body()));
    sh("kubectl label node node1 nvidia.com/gpu.deploy.device-plugin=true; kubectl create namespace linkmap");
    sh("kubectl label node node1 feature.node.kubernetes.io/pci-0380_8086.present=true");
    ["default", "linkmap"].into_iter().for_each(restrict);

    let install = format!("{INSTALL} --history-max 0 {STOCK_SCHEDULER} --set host.root={}", root.display());
    sh(&install);
    wait_for(|| sh("kubectl -n linkmap get events"), |events| events.contains("violates PodSecurity"));
    sh("kubectl apply -f deploy/namespace.yaml");

    let is_taken = |step: &Step| quick_or_full(QUICK_FILES.contains(&step.0), true);
    let stages = STAGES.iter().map(|stage| stage.iter().copied().filter(is_taken));
    let mut revision = 1;
    walk(stages.clone().map(Iterator::collect), |(file, more, ..)| {
        sh(&format!("set -f; {install} -f deploy/values/{file}.yaml {more}"));
        revision += 1;
    });
    revision += 1;
    walk(stages.rev().map(|stage| stage.rev().collect()), |_| {
        revision -= 1;
        sh(&format!("helm rollback linkmap {revision} -n linkmap --history-max 0"));
    });
}
