//! How NVIDIA's and Cambricon's drivers reach our pods, and their cards a workload.

use linkmap_tests::{
    assert_contains,
    cluster::*,
    nfd::StandInNfd,
    read, testdata,
    vendor::{BRIDGED_PAIRS, Driver},
    wait_for, write,
};
use serde_json::json;

use super::{INSTALL, image_root, load_images, refusal, restrict, restricted, rolled_out};

/// Puts the fake NVML in the image, where NVIDIA's runtime would put the real one, and the fake
/// cndev in the host's /usr/lib64. The runtime class `nvidia` is plain runc.
pub fn install_fake_drivers(cards: &str) {
    let driver = Driver::with("nvml", "", cards);
    driver.install("cndev", "");
    sh(&format!(
        "cd {}; install -D cards $TESTBED_STATE/image/etc/fake-cards
         install -Dt $TESTBED_STATE/image/usr/lib libnvidia-ml.so.1
         install -Dt /usr/lib64 libcndev.so",
        driver.path("").display()
    ));
    sh("sed 's/handler: nvidia/handler: runc/' deploy/nvidia/runtime-class.yaml | kubectl apply -f-");
}

cluster_test!(nvml_is_found_in_usr_lib64_once_the_toolkit_has_run_ldconfig, NoCluster);
fn nvml_is_found_in_usr_lib64_once_the_toolkit_has_run_ldconfig() {
    let driver = Driver::with("nvml", "", BRIDGED_PAIRS);
    // What the update-ldcache hook of each version does in a container's root.
    let drop_in = "mkdir -p etc/ld.so.conf.d; echo /usr/lib64 >etc/ld.so.conf.d/00-nvcr-1.conf";
    let toolkit_1_17 = format!(
        "if test -e etc/ld.so.cache; then flags='-C /etc/ld.so.cache'; else flags=-N; fi
         if test -e etc/ld.so.conf.d; then {drop_in}; else flags+=' /usr/lib64'; fi"
    );
    let toolkit_1_18 = format!("flags='-C /etc/ld.so.cache'; {drop_in}");
    for hook in [toolkit_1_17, toolkit_1_18] {
        let root = image_root().display().to_string();
        sh(&format!(
            "cd {}; install -Dt {root}/usr/lib64 libnvidia-ml.so.1; cp cards {root}/etc/fake-cards",
            driver.path("").display()
        ));
        let show = format!("chroot {root} /usr/local/bin/linkmap-sidecar show --source nvidia");
        assert_contains(refusal(&show), "cannot load NVML");

        sh(&format!("cd {root}; {hook}; ldconfig -r . -f /etc/ld.so.conf $flags"));
        assert_contains(sh(&show), "nvidia.count=4");
        assert_contains(sh(&format!("chroot {root} /usr/local/bin/linkmap-plugin check")), "GPU-3  healthy");
        sh(&format!("rm -r {root}"));
    }
}

cluster_test!(a_pod_gets_its_card_through_a_cdi_spec);
fn a_pod_gets_its_card_through_a_cdi_spec() {
    install_fake_drivers(BRIDGED_PAIRS);
    load_images();
    sh("$TESTBED load-image docker.io/library/ubuntu:24.04 $TESTBED_STATE/busybox /bin/sh");
    restrict("default");
    sh("kubectl taint node node1 nvidia.com/gpu=present:NoSchedule");

    // As under a driver container, the nodes are not in the host's /dev, so only the spec can supply them.
    let (nodes, tool) = (scratch("driver/dev"), scratch("driver/nvidia-smi"));
    write(
        &tool,
        "#!/bin/sh\nhead -c1 /dev/nvidia? >/dev/null && echo /dev/nvidia? ${NVIDIA_VISIBLE_DEVICES-unset}\n",
    );
    sh(
        "cd $TESTBED_STATE/driver; chmod 755 nvidia-smi; mkdir dev; for n in 4 5 6 7; do mknod -m 666 dev/nvidia$n c 1 5; done",
    );
    let device = |card: u32| {
        let name = format!("nvidia{}", 7 - card);
        let node = json!({"path": format!("/dev/{name}"), "hostPath": nodes.join(name)});
        json!({"name": format!("GPU-{card}"), "containerEdits": {"deviceNodes": [node]}})
    };
    let mount = json!({"hostPath": tool, "containerPath": "/usr/bin/nvidia-smi", "options": ["ro", "bind"]});
    let spec = json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": ([0, 1, 2, 3].map(device)), "containerEdits": {"mounts": [mount]}});
    write("/var/run/cdi/nvidia.json", spec.to_string());

    sh(&format!("{INSTALL} -f deploy/values/nvidia-cdi.yaml"));
    rolled_out();
    sh("kubectl apply -f deploy/nvidia/pod.yaml");
    let held = holdings_of(&Pod::wait_for("gpu", "Succeeded"));
    assert_eq!((held.as_str(), sh("kubectl logs gpu").as_str()), ("GPU-2", "/dev/nvidia5 unset\n"));

    let mut pair = restricted(pod("pair", "nvidia.com/gpu", 2));
    pair["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    create([pair]);
    assert_eq!(holdings_of(&Pod::wait_for("pair", "Running")), "GPU-0,GPU-1");
    assert_eq!(sh("kubectl exec pair -- sh -c 'echo /dev/nvidia*'"), "/dev/nvidia6 /dev/nvidia7\n");

    create([
        json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia-legacy"}, "handler": "runc"}),
    ]);
    sh(
        "kubectl delete pod gpu; for pod in deploy/nvidia/pod-*; do kubectl create --dry-run=server -f $pod; done",
    );
}

fn holdings_of(pod: &Pod) -> String {
    holdings()[pod.uid()].join(",")
}

cluster_test!(without_nvml_the_rollout_stalls_and_under_the_operator_the_pods_leave_for_a_driver_upgrade);
fn without_nvml_the_rollout_stalls_and_under_the_operator_the_pods_leave_for_a_driver_upgrade() {
    load_images();
    sh("sed 's/handler: nvidia/handler: runc/' deploy/nvidia/runtime-class.yaml | kubectl apply -f-");
    let label = |value| {
        sh(&format!("kubectl label node node1 --overwrite nvidia.com/gpu.deploy.device-plugin={value}"))
    };
    label("true");
    sh(&format!("{INSTALL} -f deploy/values/nvidia-operator.yaml"));
    let plugin = || {
        sh("kubectl -n linkmap get pod -l app.kubernetes.io/component=plugin -o jsonpath={..status.podIP}")
    };
    wait_for(
        || linkmap_tests::http::get(&format!("{}:8080", plugin()), "/readyz"),
        |page| page.0 == 503 && page.1.contains("cannot load NVML"),
    );
    assert_contains(refusal("kubectl -n linkmap rollout status ds/linkmap-plugin --timeout=5s"), "timed out");

    label("paused-for-driver-upgrade");
    wait_for(|| sh("kubectl -n linkmap get pods -o name"), String::is_empty);
    install_fake_drivers("ok");
    load_images();
    label("true");
    wait_for_allocatable("nvidia.com/gpu", 1);
    rolled_out();
}

// Like NVIDIA's runtime in its mode jit-cdi, plain runc adds neither the monitor's node nor that of a card without instances.
cluster_test!(the_mig_values_reach_every_card_and_its_instances_without_the_runtimes_help);
fn the_mig_values_reach_every_card_and_its_instances_without_the_runtimes_help() {
    let monitor = "/dev/nvidia-caps/nvidia-cap2";
    install_fake_drivers(&format!(
        "mig monitor={monitor} instances=1:3g.24gb,2:3g.24gb\nmig monitor={monitor}"
    ));
    load_images();
    let nfd = StandInNfd::start();
    sh(&format!("mkdir /dev/nvidia-caps; mknod -m 444 {monitor} c 1 5; mknod /dev/nvidia6 c 1 5"));
    sh(&format!("{INSTALL} -f deploy/values/nvidia-mig.yaml"));
    rolled_out();
    wait_for_allocatable("nvidia.com/mig-3g.24gb", 2);
    nfd.wait_for_fact("nvidia.partitions", Some("2"));
    for program in ["linkmap-plugin", "linkmap-sidecar"] {
        sh(&format!("test -c /proc/$(busybox pidof {program})/root/dev/nvidia6"));
    }

    let spec = |name: &str| json!({"kind": "nvidia.com/gpu", "devices": [{"name": name}]}).to_string();
    write("/var/run/cdi/nvidia.json", spec("MIG-0-1-3g"));
    sh(&format!("{INSTALL} -f deploy/values/nvidia-mig.yaml --set 'sources[0].cdi-kind=nvidia.com/gpu'"));
    rolled_out();
    wait_for_allocatable("nvidia.com/mig-3g.24gb", 1);
    write("/etc/cdi/nvidia.json", spec("MIG-0-2-3g"));
    wait_for_allocatable("nvidia.com/mig-3g.24gb", 2);
}

cluster_test!(nvidias_config_file_brings_its_resources_and_the_rights_that_it_needs);
fn nvidias_config_file_brings_its_resources_and_the_rights_that_it_needs() {
    let monitor = "/dev/nvidia-caps/nvidia-cap2";
    install_fake_drivers(&format!("ok\nmig monitor={monitor} instances=9:1g.6gb"));
    load_images();
    let nfd = StandInNfd::start();
    sh(&format!("mkdir /dev/nvidia-caps; mknod -m 444 {monitor} c 1 5"));
    let config = read(testdata("vendors/nvidia/time-slicing.yaml"));
    let retyped = config.replace("migStrategy", "MigStrategy").replace('\n', "\r\n");
    write(scratch("config.yaml"), format!("\u{feff}{retyped}"));
    let install = format!("{INSTALL} -f deploy/values/nvidia.yaml");
    sh(&format!("{install} --set-file nvidia=$TESTBED_STATE/config.yaml"));
    rolled_out();
    wait_for_allocatable("nvidia.com/gpu.shared", 3);
    wait_for_allocatable("nvidia.com/mig-1g.6gb.shared", 2);
    nfd.wait_for_fact("nvidia.partitions", Some("1"));
    create([pod("one", "nvidia.com/gpu.shared", 1)]);
    Pod::wait_for("one", "Running");
    create([pod("two", "nvidia.com/gpu.shared", 2)]);
    Pod::wait_for("two", "Failed");
    assert_contains(sh("kubectl get pod two -o jsonpath={.status.message}"), "failRequestsGreaterThanOne");

    sh("kubectl delete pod one two");
    let file = json!({"sharing": {"timeSlicing": {"resources": [{"name": "gpu", "replicas": 5}]}}});
    sh(&format!("{install} --set-json 'nvidia={file}'"));
    wait_for_allocatable("nvidia.com/gpu", 5);
    assert!(!sh("kubectl -n linkmap get daemonsets -o yaml").contains("privileged: true"));
    let with_cdi = "--set nvidia.flags.migStrategy=single,nvidia.flags.plugin.deviceListStrategy=cdi-cri";
    assert_contains(sh(&format!("{install} --dry-run=client {with_cdi}")), "/var/run/cdi");
}

cluster_test!(a_node_whose_fabric_is_stuck_offers_no_card_unless_the_check_is_off);
fn a_node_whose_fabric_is_stuck_offers_no_card_unless_the_check_is_off() {
    install_fake_drivers(&["ok s s fabric=0,0,2,0"; 4].join("\n"));
    load_images();
    let nfd = StandInNfd::start();
    for (flags, count) in [("", 0), ("--set 'sources[0].fabric-check=false'", 4)] {
        sh(&format!("{INSTALL} -f deploy/values/nvidia.yaml {flags}"));
        rolled_out();
        wait_for_allocatable("nvidia.com/gpu", count);
        nfd.wait_for_fact("nvidia.mesh-size", Some(&count.to_string()));
    }
}

cluster_test!(both_cambricon_pods_find_cndev_in_usr_lib64_and_see_a_driver_that_starts_after_them);
fn both_cambricon_pods_find_cndev_in_usr_lib64_and_see_a_driver_that_starts_after_them() {
    install_fake_drivers("ok");
    load_images();
    let nfd = StandInNfd::start();
    sh(&format!("{INSTALL} -f deploy/values/cambricon.yaml"));
    rolled_out();
    nfd.wait_for_fact("cambricon.count", Some("1"));

    sh("mknod /dev/cambricon_ctl c 1 5; mknod /dev/cambricon_dev0 c 1 5");
    wait_for_allocatable("cambricon.com/mlu", 1);
    for program in ["linkmap-plugin", "linkmap-sidecar"] {
        sh(&format!("test -c /proc/$(busybox pidof {program})/root/dev/cambricon_ctl"));
    }
}

cluster_test!(the_example_job_stays_in_one_nvlink_clique, ControlPlane);
fn the_example_job_stays_in_one_nvlink_clique() {
    // Each fake node gets the labels that the real sidecar gives for its fabric. Its name starts with its clique.
    let driver = Driver::with("nvml", "", "ok");
    let env = driver.env().map(|(name, value)| format!("{name}={}", value.display())).join(" ");
    for name in (0..4).flat_map(|node| [1, 2, 0].map(|clique| format!("{clique}-{node}"))) {
        driver.set(&format!("ok fabric={0},{0},3,0", &name[..1]));
        create([fake_node(&name, "nvidia.com/gpu", 4)]);
        let sidecar = linkmap_tests::process::program("linkmap-sidecar");
        sh(&format!(
            "kubectl label node {name} $({env} {} --once --source nvidia --dst-file-path -)",
            sidecar.display()
        ));
    }
    sh("kubectl apply -f deploy/examples/clique-job.yaml");
    let nodes = || Pod::all().iter().filter_map(|pod| pod.node().chars().next()).collect::<String>();
    let cliques = wait_for(nodes, |placed| placed.len() == 4);
    assert!(["1111", "2222"].contains(&cliques.as_str()), "{cliques}");
}
